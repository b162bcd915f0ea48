"""GRNet's layers between point clouds and grids (Xie et al., ECCV 2020).

A point whose coordinates sum to zero is padding, and adds nothing to a grid.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from point_cloud_ops._autograd import run_gridding, run_reverse
from point_cloud_ops._validation import (
    check_slot_count,
    validate_clouds,
    validate_floats,
    validate_grid,
)
from triops.validation import make_argument_error, parse_positive_int

__all__ = ["Gridding", "GriddingLoss", "GriddingReverse"]


class Gridding(nn.Module):
    """Adds each point's trilinear weights to the vertices of its cell, in a grid of scale^3."""

    def __init__(self, scale: int = 1) -> None:
        super().__init__()
        self.scale = parse_positive_int("scale", scale) // 2  # GRNet's attribute is half the side.

    def forward(self, ptcloud: Tensor) -> Tensor:
        """Take (B, N, 3) in [-1, 1), and return (B, scale^3) with z varying fastest."""
        if self.scale < 1:
            raise make_argument_error("scale", "at least 2", 1)
        origin, grid_size = [-self.scale] * 3, [2 * self.scale] * 3
        check_slot_count("scale", grid_size, 1)
        points = validate_floats("ptcloud", ptcloud, ("B", "N", 3)) * self.scale
        return run_gridding(points, None, origin, grid_size, False, True)[0]


class GriddingReverse(nn.Module):
    """Gives each cell of a grid a point: the mean of its vertices, weighted by their values."""

    def __init__(self, scale: int = 1) -> None:
        super().__init__()
        self.scale = parse_positive_int("scale", scale)

    def forward(self, grid: Tensor) -> Tensor:
        """Take (B, scale, scale, scale), and return (B, scale^3, 3). An empty cell gives zeros."""
        return run_reverse(validate_grid("grid", grid, self.scale), 2 / self.scale)


def _compute_grid_distance(predicted: Tensor, expected: Tensor) -> Tensor:
    """The mean absolute difference of two grids with a slot for each corner of each cell.

    The grids span both clouds and are mostly zeros, so only the cells with a point are built.
    """
    points = torch.cat([predicted, expected], 1).detach()
    batch_size, point_count, _ = points.shape
    if batch_size == 0 or point_count == 0:
        return predicted.sum() + expected.sum()
    origin = points.amin((0, 1)).floor() - 1
    grid_size = points.amax((0, 1)).ceil() + 2 - origin
    (x, y, z), sides = (points.floor() - origin).long().unbind(2), grid_size.long()
    keys, order = ((x * sides[1] + y) * sides[2] + z).sort(1)
    ranks = (keys != torch.cat([keys[:, :1], keys[:, :-1]], 1)).cumsum(1)
    cells = ranks.scatter(1, order, ranks).int().split([predicted.shape[1], expected.shape[1]], 1)
    first, second = (
        run_gridding(cloud, cloud_cells, [0, 0, 0], [point_count, 1, 1], True, True)[0]
        for cloud, cloud_cells in zip((predicted, expected), cells, strict=True)
    )
    # The last term is NaN if a coordinate is infinite.
    slot_count = 8 * batch_size * grid_size.prod() + 0 * grid_size.sum()
    return (first - second).abs().sum() / slot_count


class GriddingLoss(nn.Module):
    """The L1 distance between two clouds' grids at each of `scales`, weighted by `alphas`."""

    def __init__(self, scales: Sequence[float] = (), alphas: Sequence[float] = ()) -> None:
        super().__init__()
        if len(alphas) < len(scales):
            raise make_argument_error(
                "alphas", f"a weight for each of {len(scales)} scales", alphas
            )
        self.scales, self.alphas = scales, alphas

    def forward(self, pred_cloud: Tensor, gt_cloud: Tensor) -> Tensor:
        """Take (B, N, 3) and (B, M, 3), and return a scalar."""
        predicted, expected = validate_clouds(("pred_cloud", "gt_cloud"), pred_cloud, gt_cloud)
        loss = predicted.new_zeros(())
        for scale, alpha in zip(self.scales, self.alphas, strict=False):
            loss = loss + alpha * _compute_grid_distance(
                predicted * (scale / 2), expected * (scale / 2)
            )
        return loss
