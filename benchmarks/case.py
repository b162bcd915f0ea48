"""What one row of a benchmark is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor

# The name of the reference that has in-place layers without their parameter read.
NO_READ = "keep_input=False"
Operation = Callable[..., Tensor]


@dataclass
class Case:
    group: str
    name: str
    inputs: Callable[[str], list[Tensor]]  # From a device. Those that need gradients say so.
    package: str  # The import name of the operator, ours and the original's.
    library: Callable[[ModuleType], Operation | None]  # The operation from either package.
    plain: Callable[[], Operation]  # The same in plain PyTorch.
    min_bytes: tuple[int, int] = (0, 0)  # That must move: forward, and forward plus backward.
    backward: bool = True
    tolerance: float = 1e-4
    function: Callable[[], Operation | None] = lambda: None  # Ours, without the module.
    # Shown beside the baselines, but not counted as baselines and not checked.
    references: Mapping[str, Callable[[], Operation | None]] = field(default_factory=dict)
    ground_truth: Callable[[], Operation | None] = lambda: None  # To check against, if not `plain`.


DTYPE_NAMES = {
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}


def format_case_name(
    shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, *notes: str
) -> str:
    layout = "channels-last" if channels_last else ""
    return " ".join(filter(None, ["x".join(map(str, shape)), DTYPE_NAMES[dtype], layout, *notes]))


def get_tolerance(dtype: torch.dtype) -> float:
    """Loose enough for the baselines, some of which sum in half precision."""
    return max(1e-3, 16 * torch.finfo(dtype).eps)


def make_random_tensor(
    shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, device: str
) -> Tensor:
    # Drawn in a half type, one value in a thousand would be zero, right on the activations' kink.
    if not channels_last:
        return torch.randn(shape, device=device).to(dtype)
    return torch.randn((shape[0], *shape[2:], shape[1]), device=device).to(dtype).movedim(-1, 1)
