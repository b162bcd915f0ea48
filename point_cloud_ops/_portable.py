"""The point cloud operators in plain PyTorch. They take the arguments of their kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from triops import backend

_PAIRS_PER_CHUNK = 2**22
_CORNERS = list(itertools.product((0, 1), repeat=3))


def _find_padding(points: Tensor, lengths: Tensor | None, skips_zero_sum: bool) -> Tensor:
    x, y, z = points.unbind(2)
    is_padding = x + y + z == 0 if skips_zero_sum else torch.zeros_like(x, dtype=torch.bool)
    if lengths is None:
        return is_padding
    return is_padding | (torch.arange(points.shape[1], device=points.device) >= lengths[:, None])


def _find_neighbors(queries: Tensor, targets: Tensor, is_target_valid: Tensor) -> Tensor:
    """The index of each query's nearest valid target, or -1."""
    # An invalid target comes first, and so wins only where there is no valid one.
    targets = functional.pad(targets, (0, 0, 1, 0))[:, None]
    is_valid = functional.pad(is_target_valid, (1, 0))[:, None]
    chunks: Sequence[Tensor] = [queries]
    if backend.select_backend(queries) == backend.PORTABLE:
        chunks = queries.split(max(_PAIRS_PER_CHUNK // max(is_valid.numel(), 1), 1), 1)
    largest = torch.finfo(queries.dtype).max
    distances = ((chunk[:, :, None] - targets).square().sum(3) for chunk in chunks)
    indexes = [each.clamp(max=largest).where(is_valid, math.inf).argmin(2) for each in distances]
    return torch.cat(indexes, 1) - 1


def compute_distances(queries: Tensor, targets: Tensor, indexes: Tensor) -> Tensor:
    """Squared distances, which are 0 with no gradient where an index is out of range."""
    exists = ((indexes >= 0) & (indexes < targets.shape[1]))[..., None]
    positions = (indexes.long()[..., None] + 1).where(exists, 0).expand(-1, -1, 3)
    neighbors = functional.pad(targets, (0, 0, 1, 0)).gather(1, positions)
    return (queries.where(exists, 0) - neighbors).square().sum(2)


def compute_chamfer(
    xyz1: Tensor,
    xyz2: Tensor,
    lengths1: Tensor | None,
    lengths2: Tensor | None,
    skips_zero_sum: bool,
) -> tuple[Tensor, ...]:
    clouds = xyz1, xyz2
    padding = [
        _find_padding(xyz1, lengths1, skips_zero_sum),
        _find_padding(xyz2, lengths2, skips_zero_sum),
    ]
    valid = [clouds[side].isfinite().all(2) & ~padding[side] for side in (0, 1)]
    distances, indexes = [], []
    for own, other in ((0, 1), (1, 0)):
        nearest = _find_neighbors(clouds[own].detach(), clouds[other].detach(), valid[other])
        indexes.append(nearest.where(valid[own], -1).int())
        distance = compute_distances(clouds[own], clouds[other], indexes[-1])
        distance = distance.where(nearest >= 0, math.inf).where(valid[own], math.nan)
        distances.append(distance.masked_fill(padding[own], 0))
    return *distances, *indexes


def compute_grid(
    points: Tensor,
    cells: Tensor | None,
    origin: Sequence[int],
    grid_size: Sequence[int],
    has_slot_per_corner: bool,
    skips_zero_sum: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    is_valid = (points.isfinite().all(2) & ~_find_padding(points, None, skips_zero_sum))[..., None]
    points = points.where(is_valid, 0)[:, :, None]
    corners = torch.tensor(_CORNERS, device=points.device)
    lower = points.detach().floor()
    weights = (points - lower).where(corners == 1, 1 - (points - lower))
    weights = weights.where(is_valid[..., None], 0)
    if cells is None:
        slots = corners[:, 0] * 0
        for axis, vertices in enumerate((lower.clamp(-(2**32), 2**32).long() + corners).unbind(3)):
            offsets = vertices - origin[axis]
            is_valid = is_valid & (offsets >= 0) & (offsets < grid_size[axis])
            slots = slots * grid_size[axis] + offsets
    else:
        slots = cells.long()[..., None]
    slot_count = math.prod(grid_size)
    if has_slot_per_corner:
        slots, slot_count = 8 * slots + torch.arange(8, device=points.device), 8 * slot_count
    x, y, z = weights.unbind(3)
    # A long serial sum loses digits in float32, and MPS has no float64.
    products = (x * y * z).where(is_valid, 0).to(torch.float32 if points.is_mps else torch.float64)
    # Unlike scatter_add, this is deterministic on CUDA.
    clouds = torch.arange(points.shape[0], device=points.device)[:, None, None]
    grid = products.new_zeros(points.shape[0], slot_count).index_put(
        (clouds, slots.where(is_valid, 0)), products, accumulate=True
    )
    return grid.to(points.dtype), weights, slots.where(is_valid, -1).int()


def compute_point_gradient(weights: Tensor, indexes: Tensor, grad_grid: Tensor) -> Tensor:
    exists = (indexes >= 0) & (indexes < grad_grid.shape[1])
    grads = grad_grid.gather(1, indexes.where(exists, 0).flatten(1).long()).view_as(indexes)
    signs = 2 * torch.tensor(_CORNERS, device=weights.device) - 1
    terms = grads[..., None] * signs * weights.roll(1, 3) * weights.roll(2, 3)
    return terms.where(exists[..., None], 0).sum(2)


def compute_cell_points(grid: Tensor, factor: float) -> Tensor:
    side = grid.shape[1]
    padded = functional.pad(grid, (1, 0, 1, 0, 1, 0))
    weights = torch.stack(
        [padded[:, x : x + side, y : y + side, z : z + side] for x, y, z in _CORNERS], -1
    )
    steps = torch.arange(side, device=grid.device)
    positions = torch.stack(torch.meshgrid(steps, steps, steps, indexing="ij"), -1)
    total = weights.sum(-1, keepdim=True)
    exists = (positions > 0).all(-1, keepdim=True) & ~(total < 1e-6)
    corners = torch.tensor(_CORNERS, device=grid.device)
    uppers = (weights.where(exists, 0)[..., None] * corners).sum(-2)
    points = (positions - 1 - side // 2 + uppers / total.where(exists, 1)) * factor
    return points.where(exists, 0).flatten(1, 3)
