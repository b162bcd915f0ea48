"""The max pooling that follows a fused layer, against stock PyTorch's."""

import functools
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from inplace_abn import fuse_batchnorm
from inplace_abn.fusion import _max_pool
from inplace_abn.fusion._max_pool import PoolOptions, make_pool_function
from tests.fusion.models import compare_with_stock, make_images, randomize_layers
from tests.support import assert_close, assert_identical, to_layout

STEM_OPTIONS = PoolOptions([3, 3, 2, 2, 1, 1], False)
GEOMETRIES = [
    STEM_OPTIONS.geometry,
    [2, 2, 2, 2, 0, 0],
    [5, 5, 1, 1, 2, 2],
    [1, 4, 3, 1, 0, 2],
    [2, 3, 5, 4, 1, 0],  # Some inputs are in no window.
    [16, 16, 3, 3, 8, 8],
]


def pool_with_stock(x, options):
    return torch.max_pool2d(x, *options.get_stock_arguments())


def compare_pool(x, options):
    x = x.detach().requires_grad_()
    reference = x.detach().cpu().double().contiguous().requires_grad_()
    output, expected = make_pool_function(options)(x), pool_with_stock(reference, options)
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert_identical(output.cpu(), expected.to(x.dtype))
    assert_identical(make_pool_function(options)(x.detach()), output)
    grad = torch.randint_like(expected, -4, 5)  # Small integers, so that every sum is exact.
    output.backward(grad.to(x))
    expected.backward(grad)
    assert_identical(x.grad.cpu(), reference.grad.to(x.dtype))


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_geometries_with_ties(kernels, dtype):
    shapes = [(2, 8, 7, 10), (1, 24, 2, 150), (3, 16, 12, 5)]
    for geometry, ceil_mode, shape in itertools.product(GEOMETRIES, (False, True), shapes):
        x = torch.randint(-3, 4, shape, device=kernels.device).to(dtype)
        compare_pool(to_layout(x, "channels_last"), PoolOptions(geometry, ceil_mode))


def test_special_values(kernels):
    values = torch.tensor([torch.nan, torch.inf, -1, 0, *[-torch.inf] * 12], device=kernels.device)
    x = values[torch.randint(len(values), (2, 4, 15, 15))]
    compare_pool(to_layout(x, "channels_last"), STEM_OPTIONS)


def test_contiguous_unaligned_and_tall_inputs(kernels):
    x = torch.randn(2 * 8 * 6 * 6 + 1, device=kernels.device)[1:]
    compare_pool(x.view(2, 8, 6, 6), STEM_OPTIONS)
    compare_pool(x.view(2, 6, 6, 8).permute(0, 3, 1, 2), STEM_OPTIONS)
    compare_pool(torch.randn(90, 8, 100, 70, device=kernels.device), STEM_OPTIONS)


@pytest.mark.parametrize("geometry", GEOMETRIES[::3], ids=str)
def test_gradcheck(kernels, geometry):
    x = make_images(kernels.device, shape=(1, 2, 5, 6)).requires_grad_()
    pool = make_pool_function(PoolOptions(geometry, True))
    assert torch.autograd.gradcheck(pool, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(pool, x)
    grad = torch.randn_like(pool(x))
    first_order, differentiable = (
        torch.autograd.grad(pool(x), x, grad, create_graph=each)[0] for each in (False, True)
    )
    assert_close(differentiable, first_order)


def test_opcheck(kernels):
    x = to_layout(make_images(kernels.device, shape=(2, 4, 7, 6)), "channels_last")
    operators, tests = torch.ops.triops, ("test_schema", "test_faketensor")
    output, positions = operators.max_pool(x, *STEM_OPTIONS, True)
    for saves_positions in (False, True):
        arguments = (x, *STEM_OPTIONS, saves_positions)
        torch.library.opcheck(operators.max_pool, arguments, test_utils=tests)
    arguments = (output, positions, 7, 6, *STEM_OPTIONS)
    torch.library.opcheck(operators.max_pool_backward, arguments, test_utils=tests)


@pytest.mark.parametrize(
    ("channel_count", "geometry", "message"),
    [
        (3, STEM_OPTIONS.geometry, "multiple of 16 bytes"),
        (4, [3, 3], "geometry of 6 values"),
        (4, [3, 3, 0, 1, 0, 0], "stride 0"),
        (4, [3, 3, 1, 1, 2, 0], "padding 2"),
        (4, [21, 1, 1, 1, 0, 0], "size 20, window 21"),
        (4, [17, 16, 1, 1, 0, 0], "at most 256 pixels"),
    ],
)
def test_invalid_operator_arguments(kernels, channel_count, geometry, message):
    x = torch.zeros(1, channel_count, 20, 20, device=kernels.device)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.triops.max_pool(x, geometry, False, True)


class Stem(nn.Module):
    def __init__(self, pool, channel_count=4):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, channel_count, 1), nn.BatchNorm2d(channel_count)
        self.pool = pool

    def forward(self, x):
        # In float64, cuDNN's result is contiguous whatever the layout of the input.
        y = self.bn(self.conv(x).contiguous(memory_format=torch.channels_last)).relu()
        pooled = self.pool(y)
        return (pooled[0] if isinstance(pooled, tuple) else pooled) * 2, y.mean()


@pytest.fixture
def device(kernels, monkeypatch):
    """The pass takes the CPU too, so that it is tested where there is no GPU."""
    monkeypatch.setattr(_max_pool, "DEVICE_TYPES", (*_max_pool.DEVICE_TYPES, "cpu"))
    return kernels.device


def make_stem(device, *arguments):
    return randomize_layers(Stem(*arguments)).to(device, torch.float64)


def make_stem_input(device, size=20):
    return make_images(device, shape=(2, 3, size, size + 1))


def count_pool_calls(function):
    with torch.autograd.profiler.profile() as profiler:
        function()
    return sum(event.name == "triops::max_pool" for event in profiler.function_events)


@pytest.mark.parametrize(
    ("arguments", "is_replaced"),
    [
        ((nn.MaxPool2d(3, 2, 1),), True),
        ((nn.MaxPool2d((2, 3), ceil_mode=True),), True),
        ((functools.partial(F.max_pool2d, kernel_size=[2]),), True),
        ((lambda y: torch.max_pool2d(y, 3, [], (1, 0)),), True),
        ((lambda y: F.max_pool2d(y, y.shape[2:]),), False),
        ((nn.MaxPool2d(3, dilation=2),), False),
        ((nn.MaxPool2d(2, return_indices=True),), False),
        ((nn.MaxPool2d(2), 3), False),
    ],
)
def test_which_pools_are_replaced(device, arguments, is_replaced):
    inputs = [make_stem_input(device, size) for size in (20, 23)]
    fused = compare_with_stock(make_stem(device, *arguments), inputs, fuse_batchnorm)
    assert count_pool_calls(lambda: fused(inputs[0])) == is_replaced


def test_saving_memory_and_inference(device):
    model, x = make_stem(device, nn.MaxPool2d(3, 2, 1)), make_stem_input(device)
    fused = compare_with_stock(model, [x], functools.partial(fuse_batchnorm, save_memory=True))
    with torch.no_grad():
        assert_close(fused.eval()(x)[0], model.eval()(x)[0])
        assert count_pool_calls(lambda: fused(x)) == 1


def test_inductor_with_changing_sizes(device):
    model = make_stem(device, nn.MaxPool2d(3, 2, 1))
    inputs = [make_stem_input(device, size) for size in (20, 23)]
    compile_model = functools.partial(torch.compile, backend="triops", fullgraph=True, dynamic=True)
    call = compile_model(compare_with_stock(model, inputs, compile_model))
    assert count_pool_calls(lambda: call(inputs[0].requires_grad_().clone())) == 1


def test_cpu_keeps_the_stock_kernel(cpu):
    model = fuse_batchnorm(make_stem("cpu", nn.MaxPool2d(2)))
    assert count_pool_calls(lambda: model(make_stem_input("cpu"))) == 0
