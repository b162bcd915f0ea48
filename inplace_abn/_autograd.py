"""One call of activated batch norm, on each backend that triops.backend can select."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from inplace_abn import _ops, _portable
from inplace_abn._forward_pass import find_non_invertible_channels
from inplace_abn._fused_calls import is_fused_call_active
from inplace_abn._gradients import (
    Gradients,
    SavedChannels,
    compute_gradients,
    compute_residual_gradients,
)
from inplace_abn._input_copy import copy_input
from inplace_abn._invertibility import BatchedRead
from inplace_abn._settings import ELU, IDENTITY, RAW_WEIGHT, RELU, Settings
from inplace_abn._validation import check_batch, check_residual, check_tensors, prepare_overwrite
from inplace_abn.group import all_gather
from triops import backend
from triops._torch_compat import call_uncompiled, get_direct_apply, get_version, make_version_alias
from triops.library import define_differentiable_operator
from triops.validation import check_float_tensor

# Backward processes the saved channels in chunks, which bounds its temporary tensor.
_CHUNKS_PER_INPUT = 8
_MODIFIED_OUTPUT_MESSAGE = (
    "The output of InPlaceABN (or InPlaceABNSync, or inplace_abn) was modified by an inplace "
    "operation, and backward needs it. Write `y = y + skip` for `y += skip`, set inplace=False on "
    "the activation or dropout that follows, or use ABN."
)


class CallOptions(NamedTuple):
    """All that a call has beside its differentiable inputs."""

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    momentum: float | None  # None: a cumulative average over `num_batches_tracked`.
    settings: Settings
    keep_input: bool | str = True
    group: ProcessGroup | None = None
    may_batch_read: bool = True  # False where the parameters may be modified just before the call.
    # From defer_normalization(). That layer is applied to the residual before it is added.
    residual_statistics: Tensor | None = None


def _run_forward_kernel(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    call: CallOptions,
    residual: Tensor | None = None,
    saves_mask: bool = False,
    destination: int = _ops.NEW_TENSOR,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the output or else `x`, the statistics and ReLU's mask."""
    running_mean, running_var, num_batches_tracked, momentum, settings, _, group, _, _ = call
    gathered_stats = None if group is None else all_gather(_ops.forward_local_stats(x), group)
    if momentum is None and num_batches_tracked is not None and settings.training:
        num_batches_tracked.add_(1)  # Here, because every block of the kernel reads it.
    output, statistics, mask = _ops.forward(
        x,
        weight,
        bias,
        running_mean,
        running_var,
        num_batches_tracked,
        gathered_stats,
        residual,
        call.residual_statistics,
        saves_mask,
        destination if settings.scale == RAW_WEIGHT else _ops.INPUT,
        momentum,
        *settings,
    )
    return x if output is None else output, statistics, mask


def _save_channels(x: Tensor, channels: Sequence[int]) -> list[Tensor]:
    """The fields of the SavedChannels that hold `channels` of `x`, one chunk after the other."""
    indices = torch.tensor(channels, device="cpu", pin_memory=x.is_cuda)
    chunks = indices.to(x.device, non_blocking=True).split(max(x.shape[1] // _CHUNKS_PER_INPUT, 1))
    return [field for chunk in chunks for field in (chunk, x[:, chunk])]


class _Normalize(torch.autograd.Function):
    """Backward works from `saved_input` if it is given, and otherwise from the output.

    With `is_deferred` it saves both. The read then fills the list of channels, or empties the copy.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        saved_input: Tensor | None,
        context: tuple[CallOptions, Sequence[int], BatchedRead | None, bool],
    ) -> Tensor:
        call, non_invertible, ctx.read, is_deferred = context
        ctx.settings, ctx.group, ctx.version_alias = call.settings, call.group, None
        chunks = _save_channels(x, non_invertible) if non_invertible else ()
        output, statistics, _ = _run_forward_kernel(x, weight, bias, call)
        if output is x:
            ctx.mark_dirty(x)
        ctx.deferred_channels = non_invertible if is_deferred else ()
        source, deferred_input = (None, saved_input) if is_deferred else (saved_input, None)
        if source is None:
            # Autograd's own check doesn't name the cause, and is skipped under saved-tensor hooks.
            ctx.version_alias, ctx.version = make_version_alias(x), get_version(x) + 1
            source = x
        ctx.save_for_backward(source, weight, bias, statistics, deferred_input, *chunks)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from_output = ctx.version_alias is not None
        if from_output and get_version(ctx.version_alias) != ctx.version:
            raise RuntimeError(_MODIFIED_OUTPUT_MESSAGE)
        saved = ctx.saved_tensors
        if ctx.read is not None:
            ctx.read.verify()
        fields = saved[5:]
        # Deferral depends on timing, so it must lead to the same kernels on the same values.
        if ctx.deferred_channels and len(ctx.deferred_channels) == grad.shape[1]:
            saved, from_output = (saved[4], *saved[1:4]), False
        elif ctx.deferred_channels:
            fields = _save_channels(saved[4].detach(), ctx.deferred_channels)
        chunks = list(map(SavedChannels, fields[::2], fields[1::2])) if fields else ()
        gradients = compute_gradients(
            grad, saved[:4], from_output, chunks, ctx.needs_input_grad, ctx.settings, ctx.group
        )
        return *gradients, None, None


_apply_normalize = get_direct_apply(_Normalize)


class _NormalizeInGraph(torch.autograd.Function):
    """Returns the output and the statistics, and modifies nothing."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        x, weight, bias, _, _, ctx.from_output, *settings = inputs
        ctx.settings = Settings(*settings)
        output, statistics = _ops.forward_functional(*inputs)
        ctx.mark_non_differentiable(statistics)
        ctx.save_for_backward(output if ctx.from_output else x, weight, bias, statistics)
        return output, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> Gradients:
        saved, needs_input_grad = ctx.saved_tensors, ctx.needs_input_grad
        results = compute_gradients(
            grad, saved, ctx.from_output, (), needs_input_grad, ctx.settings, None
        )
        return *results, *[None] * (len(needs_input_grad) - len(results))


_differentiable_op = define_differentiable_operator(
    f"abn_differentiable{_ops.FUNCTIONAL_SIGNATURE}", _NormalizeInGraph.apply
)


class _NormalizeResidual(torch.autograd.Function):
    """Returns the output `output_count` times, which is once or twice, and the statistics.

    With two consumers of the output, backward adds their gradients as it loads them. With
    `in_graph` it modifies nothing.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor,
        context: tuple[CallOptions, bool, int],
    ) -> tuple[Tensor, ...]:
        call, in_graph, output_count = context
        ctx.settings, ctx.group = call.settings, call.group
        saves_mask = call.settings.activation == RELU
        if in_graph:
            output, statistics, mask = _ops.forward_residual_functional(
                call.residual_statistics,
                x,
                residual,
                weight,
                bias,
                call.running_mean,
                call.running_var,
                saves_mask,
                *call.settings,
            )
        else:
            output, statistics, mask = _run_forward_kernel(
                x, weight, bias, call, residual, saves_mask
            )
        saved = mask if saves_mask else None if call.settings.activation == IDENTITY else residual
        ctx.save_for_backward(x, weight, bias, statistics, saved)
        ctx.mask_strides = output.stride() if saves_mask and not in_graph else None
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return (output, statistics) if output_count == 1 else (output, output.detach(), statistics)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Gradients:
        x, weight, bias, statistics, saved = ctx.saved_tensors
        grads = [grad for grad in upstream[:-1] if grad is not None] or [torch.zeros_like(x)]
        # The mask is in forward's memory order, which a saved-tensor hook may have changed.
        if ctx.mask_strides is not None and x.stride() != ctx.mask_strides:
            x = x.new_empty_strided(x.shape, ctx.mask_strides).copy_(x)
        gradients = compute_residual_gradients(
            grads[0],
            grads[1] if len(grads) > 1 else None,
            (x, weight, bias, statistics),
            saved,
            ctx.needs_input_grad,
            ctx.settings,
            ctx.group,
        )
        return *gradients, None


_apply_normalize_residual = get_direct_apply(_NormalizeResidual)


def _apply_residual_in_graph(x: Tensor, residual: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    weight, bias, running_mean, running_var, records_gradient, *settings = arguments
    if not records_gradient:
        return _ops.forward_residual_functional(None, x, residual, *arguments)[:2]
    call = CallOptions(running_mean, running_var, None, None, Settings(*settings))
    return normalize_functionally(x, weight, bias, residual, call, 1)


_differentiable_residual_op = define_differentiable_operator(
    f"abn_residual_differentiable({_ops.RESIDUAL_ARGUMENTS}) -> (Tensor, Tensor)",
    _apply_residual_in_graph,
)


class _NormalizeDeferred(torch.autograd.Function):
    """Returns the input and its statistics. Backward takes the normalized input's gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        context: tuple[CallOptions, bool],
    ) -> tuple[Tensor, Tensor]:
        call, in_graph = context
        ctx.settings, ctx.group = call.settings, call.group
        if in_graph:
            statistics = _ops.compute_batch_statistics(x, weight, bias, call.settings.eps)
        else:
            statistics = _run_forward_kernel(x, weight, bias, call, destination=_ops.NOWHERE)[1]
        ctx.save_for_backward(x, weight, bias, statistics)
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return x.detach(), statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> Gradients:
        saved, needs_input_grad = ctx.saved_tensors, ctx.needs_input_grad
        return *compute_gradients(
            grad, saved, False, (), needs_input_grad, ctx.settings, ctx.group
        ), None


_apply_normalize_deferred = get_direct_apply(_NormalizeDeferred)


def defer_normalization(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, call: CallOptions, in_graph: bool
) -> tuple[Tensor, Tensor]:
    """Return the residual and the `residual_statistics` with which another call adds bn(x).

    That saves writing bn(x). The other call's activation must be ReLU or the identity, whose
    backward passes don't read the residual.
    """
    return _apply_normalize_deferred(x, weight, bias, (call, in_graph))


def _needs_only_sign(x: Tensor, weight: Tensor | None, call: CallOptions) -> bool:
    """Whether backward needs nothing but the sign of the output, which is always exact."""
    if call.settings.activation == ELU or (weight is not None and weight.requires_grad):
        return False
    return not call.settings.training or (not x.requires_grad and call.group is None)


def _normalize_in_graph(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: CallOptions,
    records_gradient: bool,
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """A graph may be run with any parameters, so "auto" inverts nothing here."""
    settings = call.settings
    is_auto = (
        records_gradient and call.keep_input == "auto" and not _needs_only_sign(x, weight, call)
    )
    from_output = not is_auto and call.keep_input is not True
    running = (None, None) if settings.training else (call.running_mean, call.running_var)
    # The operator may save its input, which the in-place layers are about to overwrite.
    source = (
        copy_input(x)
        if records_gradient and not from_output and settings.scale != RAW_WEIGHT
        else x
    )

    def apply(source: Tensor) -> tuple[Tensor, Tensor]:
        return _differentiable_op(source, weight, bias, *running, from_output, *settings)

    if residual is not None:
        output, statistics = _differentiable_residual_op(
            x, residual, weight, bias, *running, records_gradient, *settings
        )
    elif is_auto and torch.compiler.is_dynamo_compiling():
        # The graph saves the input, and recomputes the output for the operators that save that.
        output, statistics = checkpoint(apply, source, use_reentrant=False)
    else:
        output, statistics = apply(source)
    if not settings.training or x.numel() == 0:
        return output, None
    return output, (statistics[_ops.MEAN], statistics[_ops.UNBIASED_VARIANCE])


def _update_running_stats(call: CallOptions, batch_stats: tuple[Tensor, Tensor] | None) -> None:
    """What the forward kernel does to the running statistics, in plain PyTorch."""
    if call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(1)
    if batch_stats is None or call.running_mean is None or call.running_var is None:
        return
    step: Tensor | float = call.momentum or 0.0
    if call.momentum is None and call.num_batches_tracked is not None:
        step = 1 / call.num_batches_tracked.to(batch_stats[0].dtype)
    for running, target in zip((call.running_mean, call.running_var), batch_stats, strict=True):
        running.detach().copy_(running.detach().to(target.dtype) * (1 - step) + target * step)


def is_gradient_recorded(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    )


def normalize_functionally(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: CallOptions,
    output_count: int,
) -> tuple[Tensor, ...]:
    """Return the outputs and then the statistics, for AOTAutograd to trace."""
    if residual is not None:
        return _NormalizeResidual.apply(x, weight, bias, residual, (call, True, output_count))
    running = call.running_mean, call.running_var
    return _NormalizeInGraph.apply(x, weight, bias, *running, False, *call.settings)


def normalize_eagerly(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: CallOptions,
    records_gradient: bool,
    output_count: int = 1,
) -> Any:
    """Run the kernels on checked arguments. With a residual, `output_count` may be 2."""
    settings = call.settings
    in_place = settings.scale != RAW_WEIGHT
    if not records_gradient:
        output = _run_forward_kernel(x, weight, bias, call, residual)[0]
        if in_place:
            torch.autograd.graph.increment_version(x)
        return output if output_count == 1 else (output, output)
    if residual is not None:
        results = _apply_normalize_residual(x, weight, bias, residual, (call, False, output_count))
        return results[0] if output_count == 1 else results[:2]
    channels: Sequence[int] = ()
    saves_input, read, saved_input = call.keep_input is True, None, None
    if call.keep_input == "auto" and not _needs_only_sign(x, weight, call):
        # ELU's saturation, and the size of the normalized input in eval mode, depend on the data.
        saves_input = settings.activation == ELU or not settings.training
        if not saves_input:
            channels, read, saved_input = find_non_invertible_channels(
                x, weight, bias, settings, call.may_batch_read
            )
            if len(channels) == x.shape[1]:
                saves_input, channels = True, ()
    context = (call, channels, read, saved_input is not None)
    if saves_input:
        saved_input = x.clone() if in_place else x
    return _apply_normalize(x, weight, bias, saved_input, context)


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    call: CallOptions,
    residual: Tensor | None = None,
) -> Tensor:
    """Check the arguments, and normalize and activate `x`, in place unless the weight is raw."""
    settings = call.settings
    in_place = settings.scale != RAW_WEIGHT
    # In a graph, an in-place layer relies on AOTAutograd to remove its copies of the input.
    if torch.compiler.is_dynamo_compiling() and (
        call.group is not None or (in_place and is_fused_call_active())
    ):
        return call_uncompiled(normalize, x, weight, bias, call, residual)
    check_float_tensor("x", x)
    selected = backend.select_backend(x)
    is_eager = selected == backend.EAGER
    if is_eager or not torch.jit.is_tracing():  # Sizes are tensors there.
        check_tensors(x, (weight, bias, call.running_mean, call.running_var), settings.training)
        # A process can't know the others' num_batches_tracked, and must not leave them waiting.
        if settings.training and call.group is None:
            check_batch(x)
        if residual is not None:
            check_residual(x, residual)
    if residual is not None and residual.dtype != x.dtype:
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)
    records_gradient = is_gradient_recorded(x, weight, bias, residual)
    if in_place and (is_eager or not torch.compiler.is_compiling()):
        prepare_overwrite(x, records_gradient)
    if is_eager and x.shape[1] > 0:
        return normalize_eagerly(x, weight, bias, residual, call, records_gradient)
    if selected == backend.GRAPH and call.group is None:
        output, batch_stats = _normalize_in_graph(x, weight, bias, residual, call, records_gradient)
    else:
        output, batch_stats = _portable.normalize(
            x, weight, bias, residual, call.running_mean, call.running_var, settings, call.group
        )
    if settings.training:
        _update_running_stats(call, batch_stats)
    return x.copy_(output) if in_place else output
