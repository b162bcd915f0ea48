"""Rows of the Chamfer distance and of gridding. The plain baselines are brute force and scatter."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, float32, float64

import point_cloud_ops
from benchmarks.case import Case, Operation, format_case_name, get_tolerance
from benchmarks.cubic import sample_surface
from point_cloud_ops import _portable

DISTRIBUTIONS = ("surface", "volume", "far apart", "zero-padded", "one outlier")
_PAIRS_PER_CHUNK = 2**28


def sample_clouds(
    batch_size: int, counts: tuple[int, int], distribution: str, device: str
) -> list[Tensor]:
    """Two samples of the same ellipsoids, unless `distribution` says otherwise."""
    points = sample_surface(batch_size, sum(counts), 0.9, device)
    if distribution == "volume":
        points = torch.rand_like(points) * 1.8 - 0.9
    first, second = (each.contiguous() for each in points.split(counts, 1))
    if distribution == "far apart":
        first += 5
    elif distribution == "zero-padded":
        first[:, counts[0] // 2 :] = second[:, counts[1] // 2 :] = 0
    elif distribution == "one outlier":
        first[:, 0] = second[:, 0] = 1e6
    return [first, second]


def _search_by_brute_force(queries: Tensor, targets: Tensor) -> Tensor:
    def search(queries: Tensor, targets: Tensor) -> Tensor:
        x, y, z = (queries[:, :, None, axis] - targets[:, None, :, axis] for axis in range(3))
        return (x * x + y * y + z * z).argmin(2)

    if torch.compiler.is_compiling():  # The compiler never stores the pairs.
        return search(queries, targets)
    chunks = queries.split(max(_PAIRS_PER_CHUNK // targets.numel(), 1), 1)
    return torch.cat([search(chunk, targets) for chunk in chunks], 1)


def _search_kd_trees(queries: Tensor, targets: Tensor) -> Tensor:
    from scipy.spatial import cKDTree

    pairs = zip(queries.numpy(), targets.numpy(), strict=True)
    indexes = [cKDTree(cloud).query(it, workers=torch.get_num_threads())[1] for it, cloud in pairs]
    return torch.stack([torch.from_numpy(each) for each in indexes])


def _make_plain_chamfer(search: Callable[[Tensor, Tensor], Tensor]) -> Operation:
    def compute_distances(queries: Tensor, targets: Tensor) -> Tensor:
        indexes = search(queries.detach(), targets.detach())[..., None].expand(-1, -1, 3)
        return (queries - targets.gather(1, indexes)).square().sum(2)

    return lambda a, b: torch.cat([compute_distances(a, b), compute_distances(b, a)], 1)


def _wrap_chamfer_pair(package: ModuleType) -> Operation:
    """As clients wrap `forward` and `backward`, which is all that the original has."""

    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, ...]:
            *distances, idx1, idx2 = package.forward(xyz1, xyz2)
            ctx.save_for_backward(xyz1, xyz2, idx1, idx2)
            return tuple(distances)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
            return tuple(package.backward(*ctx.saved_tensors, *(it.contiguous() for it in grads)))

    return lambda xyz1, xyz2: torch.cat(Pair.apply(xyz1, xyz2), 1)


def make_case(
    group: str,
    batch_size: int,
    counts: tuple[int, int],
    distribution: str = "surface",
    dtype: torch.dtype = float32,
) -> Case:
    def make_inputs(device: str) -> list[Tensor]:
        clouds = sample_clouds(batch_size, counts, distribution, device)
        return [cloud.to(dtype).requires_grad_() for cloud in clouds]

    def make_kd_tree_search() -> Operation | None:
        return None if torch.cuda.is_available() else _make_plain_chamfer(_search_kd_trees)

    return Case(
        group,
        format_case_name((batch_size, *counts), dtype, False, distribution),
        make_inputs,
        "chamfer",
        _wrap_chamfer_pair,
        lambda: _make_plain_chamfer(_search_by_brute_force),
        # Far apart, many distances round alike, and each choice among them has another gradient.
        tolerance=0.1 if distribution == "far apart" else 10 * get_tolerance(dtype),
        function=lambda: (
            lambda *clouds: torch.cat(point_cloud_ops.chamfer_distance(*clouds)[:2], 1)
        ),
        references={"cKDTree": make_kd_tree_search},
        # A k-d tree breaks the ties between padded points in another way.
        ground_truth=(lambda: None) if distribution == "zero-padded" else make_kd_tree_search,
    )


def _make_gridding_cases(batch_size: int, side: int) -> Iterator[Case]:
    def plain_gridding(points: Tensor) -> Tensor:
        grid = ([-side // 2] * 3, [side] * 3, False, True)
        return _portable.compute_grid(points * (side // 2), None, *grid)[0]

    def select_ours(layer: Operation) -> Callable[[ModuleType], Operation | None]:
        return lambda package: layer if hasattr(package, "__version__") else None

    grid_bytes = 4 * batch_size * side**3
    yield Case(
        "gridding",
        f"Gridding, {batch_size}x2048 points, side {side}",
        lambda device: [sample_surface(batch_size, 2048, 0.9, device).requires_grad_()],
        "gridding",
        select_ours(point_cloud_ops.Gridding(side)),
        lambda: plain_gridding,
        (grid_bytes, grid_bytes),
    )
    yield Case(
        "gridding",
        f"GriddingReverse, batch {batch_size}, side {side}",
        lambda device: [torch.rand(batch_size, side, side, side, device=device).requires_grad_()],
        "gridding",
        select_ours(point_cloud_ops.GriddingReverse(side)),
        lambda: lambda grid: _portable.compute_cell_points(grid, 2 / side),
        (4 * grid_bytes, 9 * grid_bytes),
    )


def list_cases(shrink: int) -> Iterator[Case]:
    batch_size = max(32 // shrink, 1)
    for distribution in DISTRIBUTIONS:
        yield make_case("chamfer", batch_size, (16384, 16384), distribution)
    yield make_case("chamfer", batch_size, (2048, 16384))
    yield make_case("chamfer", 1, (10**6, 10**6))
    yield make_case("chamfer-more", batch_size, (2048, 2048))
    yield make_case("chamfer-more", 4096 // shrink, (32, 32))
    yield make_case("chamfer-more", 1, (100, 200_000))
    yield from _make_gridding_cases(batch_size, 64)


def make_random_case(rng: random.Random, size: float) -> Case:
    """A shape of about `size` times a usual one."""
    first, second = (round(2 ** rng.uniform(3, 15)) for _ in range(2))
    batch_size = max(round(2e5 * size / (first + second)), 1)
    distribution, dtype = rng.choice(DISTRIBUTIONS), rng.choice([float32, float32, float64])
    return make_case("random-chamfer", batch_size, (first, second), distribution, dtype)
