"""Activated batch norm in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from inplace_abn._settings import (
    ELU,
    GELU,
    HARDSWISH,
    LEAKY_RELU,
    RELU,
    RELU6,
    SILU,
    Settings,
    compute_scale,
)
from inplace_abn.group import all_gather, all_gather_differentiable
from triops.library import compute_portable_gradients


def _activate(z: Tensor, settings: Settings) -> Tensor:
    if settings.activation == RELU:
        # Stock ReLU saves its output, which callers may edit in place.
        return torch.where(z <= 0, 0, z)
    if settings.activation == ELU:
        return functional.elu(z, settings.activation_param)
    if settings.activation == LEAKY_RELU:
        return functional.leaky_relu(z, settings.activation_param)
    if settings.activation == RELU6:
        return functional.relu6(z)
    if settings.activation == SILU:
        return functional.silu(z)
    if settings.activation == GELU:
        return functional.gelu(z)
    if settings.activation == HARDSWISH:
        return z * functional.relu6(z + 3) / 6  # On CUDA, the stock one rounds 1/6 to float32.
    return z


def _to_acc_dtype(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _expand_channels(vector: Tensor, x: Tensor) -> Tensor:
    """View (C,) so that it broadcasts against `x`, in the dtype of `x`."""
    return vector.to(x.dtype).view([-1] + [1] * (x.dim() - 2))


def _sum_channels(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())])


def _pack_local_stats(x: Tensor, *values: Tensor) -> Tensor:
    """What a rank sends on every backend: float64 (C, 4), a count and up to three values."""
    count = torch.full_like(values[0], x[:, :1].numel(), dtype=torch.float64)
    columns = [count, *(value.double() for value in values)]
    return functional.pad(torch.stack(columns, 1), (0, 4 - len(columns)))


def _compute_moments(x: Tensor, group: ProcessGroup | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's count, mean and biased variance. With a group they have no gradient."""
    x = x if group is None else x.detach()
    count = torch.ones_like(x[:, :1], dtype=torch.int64).sum().to(x.dtype)
    # The correction makes the mean of a constant channel exact.
    estimate = _sum_channels(x.detach()) / count.clamp(min=1)
    mean = estimate + _sum_channels(x - _expand_channels(estimate, x)) / count.clamp(min=1)
    squares = _sum_channels((x - _expand_channels(mean, x)).square())
    if group is not None:
        counts, means, squares, _ = all_gather(_pack_local_stats(x, mean, squares), group).unbind(2)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count.clamp(min=1)
        squares = (squares + counts * (means - mean).square()).sum(0)
    return count.to(x.dtype), mean.to(x.dtype), (squares / count.clamp(min=1)).to(x.dtype)


class _SyncNormalize(torch.autograd.Function):
    """Returns the normalized input and the inverse standard deviation, given the group's moments.

    It only serves second derivatives, so its collective runs only in double backward.
    """

    @staticmethod
    def forward(
        ctx: Any, centered: Tensor, invstd: Tensor, group: ProcessGroup
    ) -> tuple[Tensor, Tensor]:
        outputs = centered * _expand_channels(invstd, centered), invstd.clone()
        ctx.save_for_backward(*outputs)
        ctx.group = group
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_invstd: Tensor) -> tuple[Tensor, None, None]:
        normalized, invstd = ctx.saved_tensors
        correlation = _sum_channels(grad * normalized) + grad_invstd * invstd
        return _compute_input_gradient(grad, normalized, correlation, invstd, ctx.group), None, None


def _compute_input_gradient(
    grad: Tensor, normalized: Tensor, correlation: Tensor, factor: Tensor, group: ProcessGroup
) -> Tensor:
    """The input gradient over a group. `correlation` is this rank's sum of grad * normalized."""
    local = _pack_local_stats(grad, _sum_channels(normalized), correlation, _sum_channels(grad))
    totals = all_gather_differentiable(local, group).sum(0)
    _, mean, mean_correlation, mean_grad = (totals / totals[:, :1].clamp(min=1)).unbind(1)
    # `mean` is zero, except for the rounding errors of ranks that inverted their output.
    slope = _expand_channels(mean_correlation - mean * mean_grad, grad)
    centered_grad = grad - _expand_channels(mean_grad, grad)
    return (centered_grad - slope * normalized) * _expand_channels(factor, grad)


class _SyncAffine(torch.autograd.Function):
    """The affine step, whose backward exchanges the same sums as the kernels' does."""

    @staticmethod
    def forward(
        ctx: Any, centered: Tensor, invstd: Tensor, scale: Tensor, bias: Tensor, group: ProcessGroup
    ) -> Tensor:
        ctx.save_for_backward(centered, invstd, scale)
        ctx.group = group
        factor = _expand_channels(invstd * scale, centered)
        return centered * factor + _expand_channels(bias, centered)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        centered, invstd, scale = ctx.saved_tensors
        normalized, invstd = _SyncNormalize.apply(centered, invstd, ctx.group)
        correlation = _sum_channels(grad * normalized)
        grad_input = _compute_input_gradient(
            grad, normalized, correlation, invstd * scale, ctx.group
        )
        return grad_input, None, correlation, _sum_channels(grad), None


def normalize_with_moments(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    settings: Settings,
    group: ProcessGroup | None,
) -> Tensor:
    """With a group, `mean` and `variance` are constants that hold its batch statistics."""
    centered = _to_acc_dtype(x)
    centered = centered - _expand_channels(mean, centered)
    invstd = (variance.to(centered.dtype) + settings.eps).rsqrt()
    scale = torch.ones_like(invstd)
    if weight is not None:
        scale = compute_scale(weight.to(invstd.dtype), settings.scale, settings.eps)
    bias = torch.zeros_like(invstd) if bias is None else bias.to(invstd.dtype)
    if group is None:
        z = centered * _expand_channels(invstd * scale, centered) + _expand_channels(bias, centered)
    else:
        z = _SyncAffine.apply(centered, invstd, scale, bias, group)
    return _activate(z if residual is None else z + residual, settings).to(x.dtype)


class _SyncLayer(torch.autograd.Function):
    """A synchronized layer as one autograd node, like the kernels' Function.

    Ranks on different backends then make the same collective calls in double backward too.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, residual, mean, variance, settings, _ = inputs
        ctx.save_for_backward(x, weight, bias, residual)
        ctx.constants = inputs[4:]
        return normalize_with_moments(x, weight, bias, residual, mean, variance, settings, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = compute_portable_gradients(
            lambda *inputs: normalize_with_moments(*inputs, *ctx.constants),
            ctx.saved_tensors,
            ctx.needs_input_grad,
            grad,
        )
        return *gradients, None, None, None, None


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    settings: Settings,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """Return the output and, in training, what the running statistics are to move toward."""
    x_acc = _to_acc_dtype(x)
    batch_stats = None
    if settings.training:
        count, mean, variance = _compute_moments(x_acc, group)
        if running_mean is not None and running_var is not None:
            unbiased = variance.detach() * (count / (count - 1).clamp(min=1))
            batch_stats = (
                torch.where(count > 0, mean.detach(), running_mean),
                torch.where(count > 0, unbiased, running_var),
            )
    else:
        assert running_mean is not None and running_var is not None
        mean, variance = running_mean, running_var
    if group is None:
        output = normalize_with_moments(
            x_acc, weight, bias, residual, mean, variance, settings, None
        )
    else:  # The caller may overwrite `x` and the residual.
        residual = None if residual is None else residual.clone()
        output = _SyncLayer.apply(
            x.clone(), weight, bias, residual, mean, variance, settings, group
        )
    if isinstance(element_count := x.numel(), int) and element_count == 0:
        output = torch.empty_like(x).copy_(output)  # Elementwise operators drop these strides.
    return output.to(x.dtype), batch_stats
