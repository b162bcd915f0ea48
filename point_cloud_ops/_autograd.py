"""The autograd Functions of the point cloud operators, and the dispatch to a backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from point_cloud_ops import _ops, _portable
from triops import backend
from triops._torch_compat import get_direct_apply
from triops.library import compute_portable_gradients, define_differentiable_operator

Gradients = tuple[Tensor | None, ...]


def compute_chamfer_gradients(
    saved: tuple[Tensor, ...], grads: tuple[Tensor, Tensor], needs_input_grad: tuple[bool, ...]
) -> Gradients:
    """In plain PyTorch. `saved` is both clouds and both indexes."""
    indexes1, indexes2 = saved[2:]

    def compute_distances(xyz1: Tensor, xyz2: Tensor) -> Tensor:
        first = _portable.compute_distances(xyz1, xyz2, indexes1)
        return torch.cat([first, _portable.compute_distances(xyz2, xyz1, indexes2)], 1)

    grad = torch.cat(grads, 1)
    return tuple(compute_portable_gradients(compute_distances, saved[:2], needs_input_grad, grad))


class _Chamfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, xyz1: Tensor, xyz2: Tensor, *padding: Any) -> tuple[Tensor, ...]:
        results = _ops.chamfer_forward(xyz1, xyz2, *padding)
        ctx.save_for_backward(xyz1, xyz2, *results[2:])
        ctx.mark_non_differentiable(*results[2:])
        return results

    @staticmethod
    def backward(ctx: Any, grad1: Tensor, grad2: Tensor, *_: Tensor) -> Gradients:
        needs = ctx.needs_input_grad[:2]
        if torch.is_grad_enabled():
            results = compute_chamfer_gradients(ctx.saved_tensors, (grad1, grad2), needs)
        else:
            results = _ops.chamfer_backward(*ctx.saved_tensors, grad1, grad2, *needs)
        return results[0] if needs[0] else None, results[1] if needs[1] else None, None, None, None


class _Gridding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, cells: Tensor | None, *grid: Any) -> tuple[Tensor, ...]:
        results = _ops.gridding_forward(points, cells, *grid)
        ctx.grid = grid
        ctx.save_for_backward(points, cells, *results[1:])
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Gradients:
        points, cells, weights, indexes = ctx.saved_tensors
        if grad is not None and torch.is_grad_enabled():
            (grad,) = compute_portable_gradients(
                lambda it: _portable.compute_grid(it, cells, *ctx.grid)[0], [points], [True], grad
            )
        elif grad is not None:
            grad = _ops.gridding_backward(weights, indexes, grad)
        return grad, None, None, None, None, None


def compute_reverse_gradient(grid: Tensor, grad: Tensor, factor: float) -> Tensor | None:
    """In plain PyTorch."""
    return compute_portable_gradients(
        lambda it: _portable.compute_cell_points(it, factor), [grid], [True], grad
    )[0]


class _GriddingReverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grid: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        ctx.save_for_backward(grid)
        return _ops.reverse_forward(grid, factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        function = compute_reverse_gradient if torch.is_grad_enabled() else _ops.reverse_backward
        return function(ctx.saved_tensors[0], grad, ctx.factor), None


def _make_dispatcher(
    schema: str,
    function: type[torch.autograd.Function],
    kernel: Callable[..., Any],
    portable: Callable[..., Any],
) -> Callable[..., Any]:
    operator = define_differentiable_operator(schema, function.apply)
    apply = get_direct_apply(function)

    def dispatch(first: Tensor, *others: Any) -> Any:
        selected = backend.select_backend(first)
        if selected == backend.EAGER:
            return (apply if torch.is_grad_enabled() else kernel)(first, *others)
        return (operator if selected == backend.GRAPH else portable)(first, *others)

    return dispatch


# Each takes the checked arguments of its kernel.
run_chamfer = _make_dispatcher(
    f"chamfer_differentiable{_ops.CHAMFER_SIGNATURE}",
    _Chamfer,
    _ops.chamfer_forward,
    _portable.compute_chamfer,
)
run_gridding = _make_dispatcher(
    f"gridding_differentiable{_ops.GRIDDING_SIGNATURE}",
    _Gridding,
    _ops.gridding_forward,
    _portable.compute_grid,
)
run_reverse = _make_dispatcher(
    f"gridding_reverse_differentiable{_ops.REVERSE_SIGNATURE}",
    _GriddingReverse,
    _ops.reverse_forward,
    _portable.compute_cell_points,
)
