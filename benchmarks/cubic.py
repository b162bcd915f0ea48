"""Rows of cubic feature sampling. The plain baseline is advanced indexing."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, float16, float32

from benchmarks.case import (
    DTYPE_NAMES,
    Case,
    Operation,
    format_case_name,
    get_tolerance,
    make_random_tensor,
)
from cubic_feature_sampling import CubicFeatureSampling, sample_grids

GRNET_GRIDS = ((32, 32), (64, 16), (128, 8))  # channels, side


def plain_sample(points: Tensor, grid: Tensor, neighborhood_size: int = 1) -> Tensor:
    batch_size, _, side = grid.shape[:3]
    steps = torch.arange(1 - neighborhood_size, neighborhood_size + 1, device=grid.device)
    offsets = torch.stack(torch.meshgrid(steps, steps, steps, indexing="ij"), -1).view(-1, 3)
    vertices = (points * (side / 2) + side / 2).floor().long()[:, :, None] + offsets
    inside = ((vertices >= 0) & (vertices < side)).all(-1, keepdim=True)
    x, y, z = vertices.clamp(0, side - 1).unbind(-1)
    # Indexing a channel-minor view makes the gradient's atomic additions land side by side.
    table = grid.flatten(2).transpose(1, 2)
    return (
        table[
            torch.arange(batch_size, device=grid.device)[:, None, None], (x * side + y) * side + z
        ]
        * inside
    )


def _wrap_function_pair(package: ModuleType, neighborhood_size: int) -> Operation:
    """The module that clients build on `forward` and `backward`, which is all the original has."""

    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, points: Tensor, grid: Tensor) -> Tensor:
            ctx.side = grid.shape[2]
            rows, ctx.indexes = package.forward(ctx.side, neighborhood_size, points, grid)
            return rows

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
            return tuple(
                package.backward(ctx.side, neighborhood_size, grad.contiguous(), ctx.indexes)
            )

    return lambda points, grid: Pair.apply(points * (grid.shape[2] / 2) + grid.shape[2] / 2, grid)


def sample_surface(batch_size: int, points: int, radius: float, device: str) -> Tensor:
    """Points on an ellipsoid for each cloud."""
    directions = torch.nn.functional.normalize(
        torch.randn(batch_size, points, 3, device=device), dim=-1
    )
    return directions * radius * torch.empty(batch_size, 1, 3, device=device).uniform_(0.5, 1)


def make_case(
    group: str,
    batch_size: int,
    channels: int,
    side: int,
    neighborhood_size: int = 1,
    points: int = 2048,
    dtype: torch.dtype = float32,
    channels_last: bool = False,
    mode: str = "",
) -> Case:
    """`mode` is "", "forward", "clustered" (into a few cells) or "pair" (forward and backward)."""
    shape = (batch_size, channels, side, side, side)

    def inputs(device: str) -> list[Tensor]:
        grid = make_random_tensor(shape, dtype, channels_last, device).requires_grad_(
            mode != "forward"
        )
        return [
            sample_surface(batch_size, points, 0.02 if mode == "clustered" else 0.9, device),
            grid,
        ]

    def library(package: ModuleType) -> Operation:
        if mode == "pair" or not hasattr(package, "CubicFeatureSampling"):
            return _wrap_function_pair(package, neighborhood_size)
        layer = package.CubicFeatureSampling()
        return lambda cloud, grid: layer(cloud, grid, neighborhood_size)

    def through_function(cloud: Tensor, grid: Tensor) -> Tensor:
        return sample_grids(cloud, [grid], neighborhood_size).unflatten(2, (-1, channels))

    rows = batch_size * points * 8 * neighborhood_size**3 * channels * dtype.itemsize
    return Case(
        group,
        format_case_name(
            shape, dtype, channels_last, f"{points} points", f"n={neighborhood_size}", mode
        ),
        inputs,
        "cubic_feature_sampling",
        library,
        lambda: lambda cloud, grid: plain_sample(cloud, grid, neighborhood_size),
        (rows, rows if mode == "forward" else 2 * rows + math.prod(shape) * dtype.itemsize),
        mode != "forward",
        get_tolerance(dtype),
        lambda: through_function,
    )


def _make_three_grid_case(batch_size: int) -> Case:
    def concatenate_grids(sample: Operation) -> Operation:
        return lambda points, *grids: torch.cat(
            [sample(points, grid).flatten(2) for grid in grids], 2
        )

    def library(package: ModuleType) -> Operation:
        if not hasattr(package, "sample_grids"):
            return concatenate_grids(_wrap_function_pair(package, 1))
        return lambda points, *grids: package.sample_grids(points, grids)

    def three_calls() -> Operation:
        return concatenate_grids(CubicFeatureSampling())

    parts = [make_case("", batch_size, channels, side) for channels, side in GRNET_GRIDS]
    return Case(
        "cubic-more",
        f"sample_grids, GRNet's three grids, batch {batch_size}",
        lambda device: [
            sample_surface(batch_size, 2048, 0.9, device),
            *(part.inputs(device)[1] for part in parts),
        ],
        "cubic_feature_sampling",
        library,
        lambda: concatenate_grids(plain_sample),
        (sum(part.min_bytes[0] for part in parts), sum(part.min_bytes[1] for part in parts)),
        references={"three calls and cat": three_calls},
    )


def list_cases(shrink: int) -> Iterator[Case]:
    batch_size = max(32 // shrink, 1)
    few = max(batch_size // 4, 1)
    for channels, side in GRNET_GRIDS:
        yield make_case("cubic", batch_size, channels, side)
    yield make_case("cubic", few, 32, 32, neighborhood_size=2)
    yield make_case("cubic", 1, 32, 32)
    yield _make_three_grid_case(batch_size)
    yield make_case("cubic-more", 1, 32, 32, mode="forward")
    yield make_case("cubic-more", batch_size, 64, 16, mode="pair")
    yield make_case("cubic-more", 1, 32, 32, points=10**6 // shrink)
    yield make_case("cubic-more", batch_size, 32, 32, mode="clustered")
    yield make_case("cubic-more", few, 32, 16, neighborhood_size=3)
    yield make_case("cubic-more", batch_size, 35, 16)
    yield make_case("cubic-more", batch_size, 64, 16, channels_last=True)
    yield make_case("cubic-more", batch_size, 64, 16, dtype=float16)


def make_random_case(rng: random.Random, size: float) -> Case:
    """A shape of about `size` times a usual one."""
    channels = rng.choice([rng.randint(1, 40), 8 * rng.randint(2, 24)])
    side, neighborhood_size = rng.randint(3, 48), rng.choice([1, 1, 1, 2, 3])
    points = max(round(2 ** rng.uniform(8, 14) * min(size, 1) ** 0.5 / neighborhood_size**3), 1)
    batch_size = max(
        round(3e7 * size / (channels * (side**3 + points * 8 * neighborhood_size**3))), 1
    )
    layout, mode = rng.random() < 0.5, rng.choice(["", "", "forward"])
    return make_case(
        "random-cubic",
        batch_size,
        channels,
        side,
        neighborhood_size,
        points,
        rng.choice(list(DTYPE_NAMES)),
        layout,
        mode,
    )
