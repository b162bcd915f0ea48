"""One call of cubic feature sampling: validation, backend selection and the gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cubic_feature_sampling import _ops, _portable
from cubic_feature_sampling._validation import validate_arguments
from triops import backend
from triops.library import PublicFunction, define_differentiable_operator, is_channels_last


def _save_context(
    ctx: Any,
    points: Tensor,
    grids: Sequence[Tensor],
    all_sorted_keys: Sequence[Tensor | None],
    *settings: Any,
) -> None:
    ctx.save_for_backward(points, *all_sorted_keys)
    ctx.layouts = [(*grid.shape[2:], is_channels_last(grid)) for grid in grids]
    ctx.settings = settings


def _compute_gradients(
    ctx: Any, grads: Sequence[Tensor], needs_grid_grad: Sequence[bool]
) -> list[Tensor | None]:
    """Those of the points and of each grid, from the gradient of each grid's rows."""
    points, *all_sorted_keys = ctx.saved_tensors
    gradients = [torch.zeros_like(points) if ctx.needs_input_grad[0] else None]
    for grad, sorted_keys, layout, is_needed in zip(
        grads, all_sorted_keys, ctx.layouts, needs_grid_grad, strict=False
    ):
        if not is_needed:
            gradients.append(None)
        elif torch.is_grad_enabled():
            indexes = _portable.compute_vertex_indices(points, layout[:3], *ctx.settings)
            gradients.append(_portable.scatter(grad, indexes, layout[:3]))
        else:
            gradients.append(_ops.backward(grad, points, sorted_keys, *layout, *ctx.settings))
    return gradients


class CubicFeatureSamplingFunction(PublicFunction):
    """The module's sampling for points in grid units, under the original's name.

    apply(ptcloud, cubic_features, neighborhood_size=1) returns (B, N, (2n)^3, C). In a subclass it
    always runs `forward`, which needs the kernels.
    """

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Tensor:
        if cls is CubicFeatureSamplingFunction:
            return _sample_in_grid_units(*args, **kwargs)
        return cls.apply_kernels(*args, **kwargs)

    @staticmethod
    def forward(
        ctx: Any,
        ptcloud: Tensor,
        cubic_features: Tensor,
        neighborhood_size: int = 1,
        normalized: bool = False,
    ) -> Tensor:
        settings = (neighborhood_size, normalized)
        rows, sorted_keys = _ops.forward(
            ptcloud, cubic_features, *settings, ctx.needs_input_grad[1]
        )
        _save_context(ctx, ptcloud, [cubic_features], [sorted_keys], *settings)
        return rows

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor) -> tuple[Tensor | None, ...]:
        return *_compute_gradients(ctx, [grad_rows], ctx.needs_input_grad[1:]), None, None


class _SampleInGraph(torch.autograd.Function):
    """Keeps no order of the rows, because a tracer can't know its size."""

    @staticmethod
    def forward(
        ctx: Any, points: Tensor, grid: Tensor, neighborhood_size: int, normalized: bool
    ) -> Tensor:
        _save_context(ctx, points, [grid], [None], neighborhood_size, normalized)
        return _ops.sample(points, grid, neighborhood_size, normalized)

    backward = staticmethod(CubicFeatureSamplingFunction.backward)


_sample_in_graph = define_differentiable_operator(
    f"cubic_sample_differentiable({_ops.SAMPLING_ARGUMENTS}) -> Tensor", _SampleInGraph.apply
)


def _split_rows_by_grid(
    concatenated: Tensor, channels: Sequence[int], neighborhood_size: int
) -> list[Tensor]:
    """Views (B, N, neighbor_count, C) of each grid's part of a concatenated tensor."""
    neighbor_count = 8 * neighborhood_size**3
    parts = concatenated.split([neighbor_count * count for count in channels], dim=2)
    return [
        part.view(*part.shape[:2], neighbor_count, count)
        for part, count in zip(parts, channels, strict=True)
    ]


class _SampleGrids(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, neighborhood_size: int, *grids: Tensor) -> Tensor:
        ctx.channels = [grid.shape[1] for grid in grids]
        concatenated = grids[0].new_empty(
            *points.shape[:2], 8 * neighborhood_size**3 * sum(ctx.channels)
        )
        all_sorted_keys = [
            _ops.gather_into(rows, None, points, grid, neighborhood_size, True, grid.requires_grad)
            for rows, grid in zip(
                _split_rows_by_grid(concatenated, ctx.channels, neighborhood_size),
                grids,
                strict=True,
            )
        ]
        _save_context(ctx, points, grids, all_sorted_keys, neighborhood_size, True)
        return concatenated

    @staticmethod
    def backward(ctx: Any, grad_concatenated: Tensor) -> tuple[Tensor | None, ...]:
        grads = _split_rows_by_grid(grad_concatenated, ctx.channels, ctx.settings[0])
        grad_points, *grad_grids = _compute_gradients(ctx, grads, ctx.needs_input_grad[2:])
        return grad_points, None, *grad_grids


def sample_grid(
    points: Tensor,
    grid: Tensor,
    neighborhood_size: int,
    normalized: bool,
    grid_name: str = "cubic_features",
) -> Tensor:
    """`normalized` says that the points are in [-1, 1]. Errors call the grid `grid_name`."""
    neighborhood_size = validate_arguments(points, grid, neighborhood_size, grid_name)
    return _dispatch(backend.select_backend(grid), points, grid, neighborhood_size, normalized)


def _sample_in_grid_units(
    ptcloud: Tensor, cubic_features: Tensor, neighborhood_size: int = 1
) -> Tensor:
    return sample_grid(ptcloud, cubic_features, neighborhood_size, False)


def sample_and_concatenate(
    points: Tensor, grids: Sequence[Tensor], neighborhood_size: int
) -> Tensor:
    for index, grid in enumerate(grids):
        neighborhood_size = validate_arguments(points, grid, neighborhood_size, f"grids[{index}]")
    selected = backend.select_backend(grids[0])
    if len(grids) == 1:
        return _dispatch(selected, points, grids[0], neighborhood_size, True).flatten(2)
    if selected == backend.EAGER and len({grid.dtype for grid in grids}) == 1:
        return _SampleGrids.apply(points, neighborhood_size, *grids)
    return torch.cat(
        [_dispatch(selected, points, grid, neighborhood_size, True).flatten(2) for grid in grids], 2
    )


def _dispatch(
    selected: int, points: Tensor, grid: Tensor, neighborhood_size: int, normalized: bool
) -> Tensor:
    if selected == backend.GRAPH:
        return _sample_in_graph(points, grid, neighborhood_size, normalized)
    if selected != backend.EAGER:
        return _portable.sample(points, grid, neighborhood_size, normalized)
    if (grid.requires_grad or points.requires_grad) and torch.is_grad_enabled():
        return CubicFeatureSamplingFunction.apply_kernels(
            points, grid, neighborhood_size, normalized
        )
    return _ops.forward(points, grid, neighborhood_size, normalized, False)[0]
