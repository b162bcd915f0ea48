"""Cubic feature sampling in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def compute_vertex_indices(
    points: Tensor, grid_size: Sequence[int], neighborhood_size: int, normalized: bool
) -> Tensor:
    """The flat vertex of each neighbor of each point, or -1: (B, N, (2 * neighborhood_size)^3)."""
    points = points.detach().to(torch.promote_types(points.dtype, torch.float32))
    steps = torch.arange(1 - neighborhood_size, neighborhood_size + 1, device=points.device)
    flat = torch.zeros_like(points[..., :1], dtype=torch.int64)
    for axis, side in enumerate(grid_size):
        position = points[..., axis : axis + 1]
        if normalized:
            position = position * (side / 2) + side / 2
        # NaN fails the comparison too.
        cell = torch.where(position.abs() < 2.0**31, position, -(2.0**31)).floor().long()
        vertex = (cell + steps).unsqueeze(-2)
        before = flat.unsqueeze(-1)
        inside = (before >= 0) & (vertex >= 0) & (vertex < side)
        flat = torch.where(inside, before * side + vertex, -1).flatten(-2)
    return flat


def gather(grid: Tensor, indexes: Tensor) -> Tensor:
    """The rows (B, N, K, C) at `indexes`, with zeros where an index is not a vertex."""
    # Sums in the backward pass must not be kept in a half type.
    table = grid.flatten(2).transpose(1, 2).to(torch.promote_types(grid.dtype, torch.float32))
    vertices = table.shape[1]
    table = torch.nn.functional.pad(table, (0, 0, 0, 1))
    batch_indices = torch.arange(grid.shape[0], device=grid.device).view(-1, 1, 1)
    inside = (indexes >= 0) & (indexes < vertices)
    return table[batch_indices, torch.where(inside, indexes, vertices)].to(grid.dtype)


def sample(points: Tensor, grid: Tensor, neighborhood_size: int, normalized: bool) -> Tensor:
    rows = gather(
        grid, compute_vertex_indices(points, grid.shape[2:], neighborhood_size, normalized)
    )
    # NaN where a coordinate is. floor() gives the points their gradient of zero.
    undefined = torch.where(points.isnan(), points.floor(), 0).sum(-1)
    undefined = undefined[..., None, None].to(rows.dtype)
    return torch.where(undefined.isnan(), undefined, rows).contiguous()


def scatter(grad_rows: Tensor, indexes: Tensor, grid_size: Sequence[int]) -> Tensor:
    """The gradient of gather() for a grid of size `grid_size`."""
    batch_size, _, _, channels = grad_rows.shape
    vertices = grid_size[0] * grid_size[1] * grid_size[2]
    rows = grad_rows.flatten(1, 2).to(torch.promote_types(grad_rows.dtype, torch.float32))
    targets = torch.where((indexes >= 0) & (indexes < vertices), indexes, vertices).long()
    table = rows.new_zeros(batch_size, vertices + 1, channels).scatter_add(
        1, targets.flatten(1).unsqueeze(-1).expand_as(rows), rows
    )
    gradient = table[:, :vertices].transpose(1, 2).to(grad_rows.dtype)
    return gradient.reshape(batch_size, channels, *grid_size).contiguous()
