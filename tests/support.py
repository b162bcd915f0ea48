"""Backends, layouts and comparisons that all the tests share."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from triops import native

ROOT = Path(__file__).parents[1]


@dataclass
class Target:
    name: str
    device: str
    native: bool

    def __str__(self):
        return self.name


CPU = Target("cpu", "cpu", True)
CUDA = Target("cuda", "cuda", True)
PORTABLE = Target("portable", "cpu", False)
PORTABLE_CUDA = Target("portable_on_gpu", "cuda", False)

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPE_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
LAYOUTS = ["contiguous", "channels_last", "transposed", "sliced", "odd_offset"]

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
both_layouts = pytest.mark.parametrize("layout", LAYOUTS[:2])

# The multiprocessors and the shared memory of each, as overrides. They stand in for smaller GPUs.
A100 = {"multiprocessors": 108, "shared_per_multiprocessor": 164 * 1024}
T4 = {"multiprocessors": 40, "shared_per_multiprocessor": 64 * 1024}
TINY_GPU = {"multiprocessors": 3, "shared_per_multiprocessor": 64 * 1024}
every_smaller_gpu = pytest.mark.parametrize("limits", [A100, T4], ids=["A100", "T4"])


def to_layout(tensor, layout):
    """A differentiable copy of `tensor` with the same values and other strides."""
    if layout == "contiguous":
        return tensor.clone(memory_format=torch.contiguous_format)
    if layout == "channels_last":
        return to_layout(tensor.movedim(1, -1), "contiguous").movedim(-1, 1)
    if layout == "transposed":
        return to_layout(tensor.transpose(-1, -2), "contiguous").transpose(-1, -2)
    if layout == "sliced":
        return torch.stack([tensor, torch.full_like(tensor, torch.nan)], dim=-1)[..., 0]
    padding = tensor.new_full((1,), torch.nan)
    return torch.cat([padding, tensor.flatten()])[1:].view(tensor.shape)


def to_float64_leaf(tensor):
    """A float64 leaf on the CPU, for a reference."""
    return tensor.detach().to("cpu", torch.float64, copy=True).requires_grad_(tensor.requires_grad)


def compute_relative_error(actual, expected):
    actual, expected = (each.detach().to("cpu", torch.float64) for each in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_close(actual, expected, tolerance=None):
    """Compare in relative norm. A half type gets twice the error of rounding the exact result."""
    if tolerance is None and actual.dtype in (torch.float16, torch.bfloat16):
        tolerance = 2 * compute_relative_error(expected.to(actual.dtype), expected) + 1e-6
    elif tolerance is None:
        tolerance = 2e-6 if actual.dtype == torch.float32 else 1e-12
    error = compute_relative_error(actual, expected)
    assert error <= tolerance, f"relative error {error:.3g} is above {tolerance:.3g}"


def assert_identical(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def make_random_rois(count, images, height, width, device="cpu", dtype=torch.float32):
    """Boxes of all sizes in any order, some of them partly or wholly off the map."""
    size = torch.tensor([width, height])
    corners = (torch.rand(count, 2) * 1.3 - 0.25) * size
    sizes = torch.rand(count, 2) ** 2 * size + 0.05
    index = torch.randint(images, (count, 1))
    return torch.cat([index, corners, corners + sizes], dim=1).to(device, dtype)


@contextmanager
def trace_kernels(device):
    """Yields a list that, after the block, has the name of each kernel that it ran on `device`."""
    module, names = native.MODULES[device], []
    module.start_kernel_trace()
    try:
        yield names
    finally:
        names += module.stop_kernel_trace()


def count_kernel_calls(device, function):
    with trace_kernels(device) as names:
        function()
    return len(names)


@contextmanager
def expect_kernels(device, *expected):
    """Assert that the block runs each of the `expected` kernels on `device`."""
    with trace_kernels(device) as actual:
        yield
    assert set(expected) <= set(actual), f"expected the kernels {expected}, got {actual}"


def get_saved_channels(output):
    """The channels of which backward has the input."""
    source, _, _, _, _, *chunks = output.grad_fn.saved_tensors
    if source.data_ptr() != output.data_ptr():
        return list(range(output.shape[1]))
    return [index for indices in chunks[::2] for index in indices.tolist()]


def merge_kernel_overrides(defaults, overrides_by_kernel, kernels):
    """The tuning overrides that force each of `kernels`, and otherwise keep `defaults`."""
    merged = dict(defaults)
    for kernel in kernels:
        merged |= overrides_by_kernel[kernel]
    return merged
