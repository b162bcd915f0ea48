"""The functions of GRNet's three extensions, which its own autograd Functions call.

The top-level modules `chamfer`, `gridding` and `gridding_distance` export them. They record nothing
for autograd.
"""

from __future__ import annotations

import torch
from torch import Tensor

from point_cloud_ops import _autograd, _ops, _portable
from point_cloud_ops._validation import (
    parse_bounds,
    validate_clouds,
    validate_floats,
    validate_grid,
    validate_integers,
)
from point_cloud_ops.chamfer import chamfer_distance
from triops import backend
from triops.validation import make_argument_error

Bound = float | Tensor


def _uses_kernels(tensor: Tensor) -> bool:
    return backend.select_backend(tensor) in (backend.EAGER, backend.GRAPH)


def _validate_indexes(name: str, indexes: Tensor, reference: Tensor) -> Tensor:
    indexes = validate_integers(name, indexes, reference.shape[:-1], torch.int32)
    if indexes.device != reference.device:
        raise make_argument_error(
            name, f"a tensor on {reference.device}", f"one on {indexes.device}"
        )
    return indexes


@torch.no_grad()
def chamfer_forward(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, ...]:
    """Return dist1, dist2, idx1 and idx2, as point_cloud_ops.chamfer_distance does."""
    return tuple(chamfer_distance(xyz1, xyz2))


@torch.no_grad()
def chamfer_backward(
    xyz1: Tensor, xyz2: Tensor, idx1: Tensor, idx2: Tensor, grad_dist1: Tensor, grad_dist2: Tensor
) -> tuple[Tensor | None, ...]:
    """Return the gradients of both clouds. An index that is out of range adds nothing."""
    xyz1, xyz2 = validate_clouds(("xyz1", "xyz2"), xyz1, xyz2)
    indexes = _validate_indexes("idx1", idx1, xyz1), _validate_indexes("idx2", idx2, xyz2)
    grad1 = validate_floats("grad_dist1", grad_dist1, xyz1.shape[:2], xyz1)
    grad2 = validate_floats("grad_dist2", grad_dist2, xyz2.shape[:2], xyz2)
    if _uses_kernels(xyz1):
        return _ops.chamfer_backward(xyz1, xyz2, *indexes, grad1, grad2, True, True)
    leaves = xyz1.detach().requires_grad_(), xyz2.detach().requires_grad_()
    return _autograd.compute_chamfer_gradients((*leaves, *indexes), (grad1, grad2), (True, True))


@torch.no_grad()
def _compute_grid(
    bounds: tuple[Bound, ...], ptcloud: Tensor, slots_per_vertex: int
) -> list[Tensor]:
    points = validate_floats("ptcloud", ptcloud, ("B", "N", 3))
    origin, grid_size = parse_bounds(bounds, slots_per_vertex)
    return list(
        _autograd.run_gridding(points, None, origin, grid_size, slots_per_vertex > 1, False)
    )


def gridding_forward(
    min_x: Bound,
    max_x: Bound,
    min_y: Bound,
    max_y: Bound,
    min_z: Bound,
    max_z: Bound,
    ptcloud: Tensor,
) -> list[Tensor]:
    """Return the grid (B, V), the weights (B, N, 8, 3) and the vertices' indexes (B, N, 8).

    The bounds are inclusive. A vertex outside them gets nothing, and has the index -1.
    """
    return _compute_grid((min_x, max_x, min_y, max_y, min_z, max_z), ptcloud, 1)


def gridding_distance_forward(
    min_x: Bound,
    max_x: Bound,
    min_y: Bound,
    max_y: Bound,
    min_z: Bound,
    max_z: Bound,
    ptcloud: Tensor,
) -> list[Tensor]:
    """The same as gridding.forward, with a slot for each corner: the grid is (B, V, 8)."""
    grid, weights, indexes = _compute_grid((min_x, max_x, min_y, max_y, min_z, max_z), ptcloud, 8)
    return [grid.unflatten(1, (-1, 8)).detach(), weights, indexes]


@torch.no_grad()
def gridding_backward(weights: Tensor, indexes: Tensor, grad_grid: Tensor) -> Tensor:
    """Return the points' gradient (B, N, 3). An index that is out of range adds nothing."""
    weights = validate_floats("weights", weights, ("B", "N", 8, 3))
    indexes = _validate_indexes("indexes", indexes, weights)
    has_corners = isinstance(grad_grid, Tensor) and grad_grid.dim() == 3
    shape = (weights.shape[0], "V", 8) if has_corners else (weights.shape[0], "V")
    grad_grid = validate_floats("grad_grid", grad_grid, shape, weights).flatten(1)
    function = (
        _ops.gridding_backward if _uses_kernels(weights) else _portable.compute_point_gradient
    )
    return function(weights, indexes, grad_grid)


@torch.no_grad()
def reverse_forward(scale: int, grid: Tensor) -> Tensor:
    """Return each cell's point (B, scale^3, 3), in grid units about the grid's center."""
    return _autograd.run_reverse(validate_grid("grid", grid, scale), 1.0)


@torch.no_grad()
def reverse_backward(ptcloud: Tensor, grid: Tensor, grad_ptcloud: Tensor) -> Tensor:
    """Return the grid's gradient, (B, scale^3). It recomputes `ptcloud` from the grid."""
    grid = validate_floats("grid", grid, ("B", "S", "S", "S"))
    side = grid.shape[1]
    grid = validate_grid("grid", grid, side)
    grad = validate_floats("grad_ptcloud", grad_ptcloud, (grid.shape[0], side**3, 3), grid)
    if _uses_kernels(grid):
        return _ops.reverse_backward(grid, grad, 1.0).flatten(1)
    gradient = _autograd.compute_reverse_gradient(grid.detach().requires_grad_(), grad, 1.0)
    assert gradient is not None
    return gradient.flatten(1)
