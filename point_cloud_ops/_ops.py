"""The kernels of the point cloud operators as torch operators."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from triops.library import define_operator


def _fake_chamfer(xyz1: Tensor, xyz2: Tensor, *_: Any) -> tuple[Tensor, ...]:
    dtypes = (xyz1.dtype, torch.int32)
    return tuple(xyz.new_empty(xyz.shape[:2], dtype=it) for it in dtypes for xyz in (xyz1, xyz2))


def _fake_chamfer_backward(*arguments: Any) -> tuple[Tensor, ...]:
    pairs = zip(arguments[:2], arguments[-2:], strict=True)
    return tuple(
        xyz.new_empty(xyz.shape[0] if is_needed else 0, *xyz.shape[1:]) for xyz, is_needed in pairs
    )


def _fake_gridding(points: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    grid_size, has_slot_per_corner = arguments[2:4]
    batch_size, point_count, _ = points.shape
    return (
        points.new_empty(batch_size, math.prod(grid_size) * (8 if has_slot_per_corner else 1)),
        points.new_empty(batch_size, point_count, 8, 3),
        points.new_empty(batch_size, point_count, 8, dtype=torch.int32),
    )


CHAMFER_SIGNATURE = (
    "(Tensor xyz1, Tensor xyz2, Tensor? lengths1, Tensor? lengths2, bool skips_zero_sum) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
chamfer_forward = define_operator(f"chamfer_forward{CHAMFER_SIGNATURE}", _fake_chamfer)
chamfer_backward = define_operator(
    "chamfer_backward(Tensor xyz1, Tensor xyz2, Tensor indexes1, Tensor indexes2, Tensor grad1, "
    "Tensor grad2, bool needs_grad1, bool needs_grad2) -> (Tensor, Tensor)",
    _fake_chamfer_backward,
)
GRIDDING_SIGNATURE = (
    "(Tensor points, Tensor? cells, SymInt[] origin, SymInt[] grid_size, "
    "bool has_slot_per_corner, bool skips_zero_sum) -> (Tensor, Tensor, Tensor)"
)
gridding_forward = define_operator(f"gridding_forward{GRIDDING_SIGNATURE}", _fake_gridding)
gridding_backward = define_operator(
    "gridding_backward(Tensor weights, Tensor indexes, Tensor grad_grid) -> Tensor",
    lambda weights, indexes, grad_grid: weights.new_empty(*weights.shape[:2], 3),
)
REVERSE_SIGNATURE = "(Tensor grid, float factor) -> Tensor"
reverse_forward = define_operator(
    f"gridding_reverse_forward{REVERSE_SIGNATURE}",
    lambda grid, factor: grid.new_empty(grid.shape[0], math.prod(grid.shape[1:]), 3),
)
reverse_backward = define_operator(
    "gridding_reverse_backward(Tensor grid, Tensor grad_points, float factor) -> Tensor",
    lambda grid, grad_points, factor: grid.new_empty(grid.shape),
)
