"""The gradients of activated batch norm, from the backward kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from inplace_abn import _ops, _portable
from inplace_abn._settings import IDENTITY, RELU, Settings
from inplace_abn.group import all_gather
from triops.library import compute_portable_gradients

Gradients = tuple[Tensor | None, ...]  # Of the input, the weight, the bias and any residual.


class SavedChannels(NamedTuple):
    """The input of some of the channels that can't be recovered from the output."""

    indices: Tensor  # (K,)
    values: Tensor  # (N, K, ...)


def _make_output_mask(needs_input_grad: tuple[bool, ...]) -> int:
    return needs_input_grad[0] + 2 * needs_input_grad[1] + 4 * needs_input_grad[2]


def compute_gradients(
    grad: Tensor,
    saved: tuple[Tensor, Tensor | None, Tensor | None, Tensor],
    from_output: bool,
    chunks: Sequence[SavedChannels],
    needs_input_grad: tuple[bool, ...],
    settings: Settings,
    group: ProcessGroup | None,
) -> Gradients:
    """`saved` is the input or the output, the weight, the bias and the statistics."""
    output_mask = _make_output_mask(needs_input_grad)
    if not torch.is_grad_enabled():
        return _compute_first_order(grad, saved, from_output, chunks, output_mask, settings, group)
    if not from_output:
        return _compute_differentiable(grad, saved, None, needs_input_grad[:3], settings, group)
    with torch.no_grad():
        results = _compute_first_order(
            grad, saved, from_output, chunks, output_mask, settings, group
        )
    return tuple(
        each if each is None else _NoSecondDerivative.apply(each, *saved[:3], grad)
        for each in results
    )


def _compute_first_order(
    grad: Tensor,
    saved: tuple[Any, ...],
    from_output: bool,
    chunks: Sequence[SavedChannels],
    output_mask: int,
    settings: Settings,
    group: ProcessGroup | None,
) -> Gradients:
    """Computes all channels from `saved`, and then each chunk again from its saved input."""
    if not chunks and group is None:
        return _ops.backward(grad, *saved, None, 0, output_mask, from_output, *settings)
    subsets = [
        (indices, (values, *(it if it is None else it[..., indices] for it in saved[1:])))
        for indices, values in chunks
    ]
    gathered_stats, rank = None, 0
    if group is not None:
        local_stats = _ops.backward_local_stats(grad, *saved, from_output, *settings)
        for indices, subset in subsets:
            local_stats[indices] = _ops.backward_local_stats(
                grad[:, indices], *subset, False, *settings
            )
        gathered_stats, rank = all_gather(local_stats, group), group.rank()
    results = _ops.backward(grad, *saved, gathered_stats, rank, output_mask, from_output, *settings)
    for indices, subset in subsets:
        # Unlike index_select, indexing never makes a contiguous copy of its whole source.
        chunk_grad = grad[:, indices]
        chunk_stats = None if gathered_stats is None else gathered_stats[:, indices]
        _, *parameter_grads = _ops.backward_in_place(
            chunk_grad, *subset, chunk_stats, rank, output_mask, False, *settings
        )
        if results[0] is not None:
            results[0][:, indices] = chunk_grad
        del chunk_grad
        for result, parameter_grad in zip(results[1:], parameter_grads, strict=True):
            if result is not None:
                result[indices] = parameter_grad
    return results


def compute_residual_gradients(
    grad: Tensor,
    second_grad: Tensor | None,
    saved: tuple[Tensor, Tensor | None, Tensor | None, Tensor],
    residual_or_mask: Tensor | None,
    needs_input_grad: tuple[bool, ...],
    settings: Settings,
    group: ProcessGroup | None,
) -> Gradients:
    """The upstream gradient is `grad` plus `second_grad`. `saved` starts with the input."""
    linear = settings._replace(activation=IDENTITY)
    if torch.is_grad_enabled() or (residual_or_mask is None and second_grad is None):
        grad = grad if second_grad is None else grad + second_grad
        if settings.activation == RELU:
            with torch.no_grad():
                derivative = _ops.backward_residual(
                    torch.ones_like(saved[0]), None, residual_or_mask, *saved, 0, *settings
                )[3]
            grad = torch.where(derivative != 0, grad, 0)
        elif settings.activation != IDENTITY:
            return _compute_differentiable(
                grad, saved, residual_or_mask, needs_input_grad[:4], settings, group
            )
        if not any(needs_input_grad[:3]):
            return None, None, None, grad
        return *compute_gradients(grad, saved, False, (), needs_input_grad, linear, group), grad
    output_mask = _make_output_mask(needs_input_grad)
    arguments = (grad, second_grad, residual_or_mask, *saved)
    if group is None:
        results = _ops.backward_residual(*arguments, output_mask, *settings)
        return tuple(
            each if is_needed else None
            for each, is_needed in zip(results, needs_input_grad, strict=False)
        )
    local_stats, grad = _ops.backward_residual_local_stats(*arguments, *settings)
    gathered_stats = all_gather(local_stats, group)
    results = _ops.backward(grad, *saved, gathered_stats, group.rank(), output_mask, False, *linear)
    return *results, grad


def _compute_differentiable(
    grad: Tensor,
    saved: tuple[Tensor, Tensor | None, Tensor | None, Tensor],
    residual: Tensor | None,
    needs_input_grad: tuple[bool, ...],
    settings: Settings,
    group: ProcessGroup | None,
) -> Gradients:
    statistics = saved[3].detach()
    moments = statistics[_ops.MEAN], statistics[_ops.INVSTD] ** -2 - settings.eps

    def compute_output(
        x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        if settings.training and group is None:
            return _portable.normalize(x, weight, bias, residual, None, None, settings)[0]
        return _portable.normalize_with_moments(
            x, weight, bias, residual, *moments, settings, group
        )

    inputs = (*saved[:3], residual)
    return tuple(compute_portable_gradients(compute_output, inputs, needs_input_grad, grad))


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to all that it depends on, so that differentiating it raises."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError(
            "InPlaceABN does not support double backward with keep_input='auto' or False, because "
            "the input is overwritten. Set keep_input=True or use ABN."
        )
