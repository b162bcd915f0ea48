"""Argument checks of the point cloud operators. They return what the kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from triops.validation import (
    check_float_tensor,
    make_argument_error,
    make_shape_error,
    parse_positive_int,
)

_MAX_SLOT_COUNT = 2**31 - 2  # Slots have 32-bit indexes.


def validate_floats(
    name: str, tensor: Tensor, shape: Sequence[int | str], reference: Tensor | None = None
) -> Tensor:
    """In `shape`, a string is any size. The result has at least float32, or `reference`'s dtype."""
    check_float_tensor(name, tensor, None if reference is None else reference.device)
    _check_shape(name, tensor, shape)
    dtype = (
        torch.promote_types(tensor.dtype, torch.float32) if reference is None else reference.dtype
    )
    return _convert_dtype(tensor, dtype)


def _convert_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Tensor.to takes microseconds even where it returns its argument."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _check_shape(name: str, tensor: Tensor, shape: Sequence[int | str]) -> None:
    if torch.jit.is_tracing():  # Sizes are tensors there.
        return
    if tensor.dim() != len(shape) or any(
        not isinstance(expected, str) and size != expected
        for size, expected in zip(tensor.shape, shape, strict=True)
    ):
        raise make_shape_error(name, f"({', '.join(map(str, shape))})", tensor)


def validate_clouds(names: tuple[str, str], first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    first = validate_floats(names[0], first, ("B", "N", 3))
    check_float_tensor(names[1], second, first.device)
    first = _convert_dtype(first, torch.promote_types(first.dtype, second.dtype))
    return first, validate_floats(names[1], second, (first.shape[0], "M", 3), first)


def validate_integers(
    name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        got = getattr(tensor, "dtype", type(tensor).__name__)
        raise make_argument_error(name, "an int32 or int64 tensor", got)
    _check_shape(name, tensor, shape)
    return _convert_dtype(tensor, dtype)


def validate_grid(name: str, grid: Tensor, scale: int) -> Tensor:
    scale = parse_positive_int("scale", scale)
    check_slot_count("scale", (scale,) * 3, 1)
    return validate_floats(name, grid, ("B", scale, scale, scale))


def check_slot_count(name: str, grid_size: Sequence[int], slots_per_vertex: int) -> None:
    if math.prod(grid_size) * slots_per_vertex > _MAX_SLOT_COUNT:
        expected = f"a grid of at most {_MAX_SLOT_COUNT // slots_per_vertex} vertices"
        raise make_argument_error(name, expected, " x ".join(map(str, grid_size)))


def parse_bounds(
    bounds: Sequence[float | Tensor], slots_per_vertex: int
) -> tuple[list[int], list[int]]:
    """The origin and the size of a grid, from its lowest and highest coordinate on each axis."""
    values = [float(bound.detach() if isinstance(bound, Tensor) else bound) for bound in bounds]
    lows, highs = values[::2], values[1::2]
    if not all(value.is_integer() and abs(value) < 2**31 for value in values) or any(
        low > high for low, high in zip(lows, highs, strict=True)
    ):
        raise make_argument_error(
            "bounds", "32-bit integers, with each min at most its max", values
        )
    grid_size = [int(high - low) + 1 for low, high in zip(lows, highs, strict=True)]
    check_slot_count("bounds", grid_size, slots_per_vertex)
    return [int(low) for low in lows], grid_size
