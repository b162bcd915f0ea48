"""The original extension's two functions, which GRNet, SpareNet and PoinTr wrap themselves."""

from __future__ import annotations

import torch
from torch import Tensor

from cubic_feature_sampling import _ops, _portable
from cubic_feature_sampling._validation import MAX_INDEX_COUNT, validate_arguments
from triops import backend
from triops.validation import (
    check_float_tensor,
    make_argument_error,
    make_shape_error,
    parse_positive_int,
)


def forward(
    scale: int,
    neighborhood_size: int,
    ptcloud: Tensor,  # (B, N, 3), in grid units
    cubic_features: Tensor,  # (B, C, scale, scale, scale)
) -> tuple[Tensor, Tensor]:
    """Return the rows (B, N, (2n)^3, C) and each one's flat vertex or -1, as int32 (B, N, (2n)^3).

    Like backward(), it records nothing for autograd.
    """
    neighborhood_size = validate_arguments(ptcloud, cubic_features, neighborhood_size)
    grid_size = cubic_features.shape[2:]
    if grid_size != (scale,) * 3:
        raise make_shape_error(
            "cubic_features", f"(B, C, {scale}, {scale}, {scale})", cubic_features
        )
    points, grid = ptcloud.detach(), cubic_features.detach()
    if backend.select_backend(grid) != backend.EAGER:
        indexes = _portable.compute_vertex_indices(points, grid_size, neighborhood_size, False)
        return _portable.sample(points, grid, neighborhood_size, False), indexes.int()
    shape = (*points.shape[:2], 8 * neighborhood_size**3)
    rows, indexes = (
        grid.new_empty((*shape, grid.shape[1])),
        grid.new_empty(shape, dtype=torch.int32),
    )
    _ops.gather_into(rows, indexes, points, grid, neighborhood_size, False, False)
    return rows, indexes


def backward(
    scale: int,
    neighborhood_size: int,
    grad_output: Tensor,  # (B, N, (2n)^3, C)
    indexes: Tensor,  # (B, N, (2n)^3), from forward()
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the points, zeros (B, N, 3), and of the grid, (B, C, S, S, S)."""
    scale = parse_positive_int("scale", scale)
    neighborhood_size = parse_positive_int("neighborhood_size", neighborhood_size)
    check_float_tensor("grad_output", grad_output)
    if scale**3 >= MAX_INDEX_COUNT:
        raise make_argument_error("scale", "a grid of fewer than 2^31 vertices", scale)
    if grad_output.dim() != 4 or grad_output.shape[2] != 8 * neighborhood_size**3:
        raise make_shape_error("grad_output", f"(B, N, {8 * neighborhood_size**3}, C)", grad_output)
    if indexes.shape != grad_output.shape[:3]:
        raise make_shape_error("indexes", str(tuple(grad_output.shape[:3])), indexes)
    if indexes.dtype != torch.int32 or indexes.device != grad_output.device:
        expected = f"torch.int32 on {grad_output.device}"
        raise make_argument_error("indexes", expected, f"{indexes.dtype} on {indexes.device}")

    grad, grid_size = grad_output.detach(), (scale,) * 3
    selected = backend.select_backend(grad)
    # The CPU kernel makes the same check.
    if selected == backend.PORTABLE and indexes.is_cpu and indexes.numel():
        largest = int(indexes.max())
        if largest >= scale**3:
            raise make_argument_error("indexes", f"values below {scale**3}", largest)
    if selected in (backend.EAGER, backend.GRAPH):
        gradient = _ops.backward(grad, indexes, None, *grid_size, False, neighborhood_size, False)
    else:
        gradient = _portable.scatter(grad, indexes, grid_size)
    return grad.new_zeros((*grad.shape[:2], 3)), gradient
