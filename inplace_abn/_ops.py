"""The kernels of activated batch norm as torch operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triops.library import define_operator, register_kernel

# The rows of the statistics that forward returns.
MEAN, INVSTD, UNBIASED_VARIANCE, SLOPE, INTERCEPT = _STATISTICS_ROWS = range(5)
# Where forward writes its result.
NEW_TENSOR, INPUT, NOWHERE = range(3)


def _empty_dense_like(x: Tensor) -> Tensor:
    """An uninitialized tensor with the strides of the binding's get_dense_strides_like()."""
    strides = x.stride()
    dims = list(range(x.dim()))
    is_contiguous = x.is_contiguous() and x.numel() > 0
    if not is_contiguous and all(strides[dim] != 0 or x.shape[dim] <= 1 for dim in dims):
        dims.sort(key=lambda dim: -strides[dim])
    return torch.empty_permuted(x.shape, dims, dtype=x.dtype, device=x.device)


def _fake_statistics(x: Tensor, *_: Any) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty((len(_STATISTICS_ROWS), x.shape[1]), dtype=dtype)


def _fake_normalize(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_dense_like(x), _fake_statistics(x)


def _fake_normalize_residual(_: Any, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    saves_mask = arguments[5]
    # As get_relu_mask_bytes() of each device.
    if x.is_cuda:
        mask_bytes = (x.numel() * x.element_size() + 63) // 64 * 4
    else:
        mask_bytes = x.numel() // 64 * 8 + 16
    return *_fake_normalize(x), x.new_empty(mask_bytes if saves_mask else 0, dtype=torch.uint8)


def _fake_backward(
    grad: Tensor,
    source: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    gathered_stats: Tensor | None,
    rank: int,
    output_mask: int,
    *_: Any,
) -> tuple[Tensor | None, ...]:
    return tuple(
        _empty_dense_like(like) if like is not None and output_mask >> bit & 1 else None
        for bit, like in enumerate((source, weight, bias))
    )


def _fake_backward_residual(*arguments: Any) -> tuple[Tensor, ...]:
    x, weight, bias, statistics, output_mask = arguments[3:8]
    _, *parameter_grads = _fake_backward(x, x, weight, bias, statistics, None, 0, output_mask)
    results = [x.new_empty(0) if each is None else each for each in parameter_grads]
    return _empty_dense_like(x), *results, _empty_dense_like(x)


_SETTINGS = "bool training, float eps, int scale, int activation, float activation_param"
_SAVED = "Tensor source, Tensor? weight, Tensor? bias, Tensor statistics"
FUNCTIONAL_SIGNATURE = (
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, "
    f"bool from_output, {_SETTINGS}) -> (Tensor, Tensor)"
)
forward_functional = define_operator(f"abn{FUNCTIONAL_SIGNATURE}", _fake_normalize)
forward = define_operator(
    "abn_forward(Tensor(a!) x, Tensor? weight, Tensor? bias, Tensor(b!)? running_mean, "
    "Tensor(c!)? running_var, Tensor(d!)? num_batches_tracked, Tensor? gathered_stats, "
    "Tensor? residual, Tensor? residual_statistics, bool saves_mask, int destination, "
    f"float? momentum, {_SETTINGS}) -> (Tensor?, Tensor, Tensor?)"
)
compute_batch_statistics = define_operator(
    "abn_batch_statistics(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    _fake_statistics,
)
RESIDUAL_ARGUMENTS = (
    "Tensor x, Tensor residual, Tensor? weight, Tensor? bias, Tensor? running_mean, "
    f"Tensor? running_var, bool saves_mask, {_SETTINGS}"
)
# Returns the output, the statistics and ReLU's mask.
forward_residual_functional = define_operator(
    f"abn_residual(Tensor? residual_statistics, {RESIDUAL_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _fake_normalize_residual,
)
_BACKWARD = (
    f"{_SAVED}, Tensor? gathered_stats, int rank, int output_mask, bool from_output, {_SETTINGS})"
)
_GRADIENTS = "(Tensor?, Tensor?, Tensor?)"
backward = define_operator(f"abn_backward(Tensor grad, {_BACKWARD} -> {_GRADIENTS}", _fake_backward)
# Overwrites `grad` with the input's gradient, and returns None in that position.
backward_in_place = define_operator(f"abn_backward_(Tensor(a!) grad, {_BACKWARD} -> {_GRADIENTS}")
# One rank's sums, for a synchronized layer to gather and pass on as `gathered_stats`.
forward_local_stats = define_operator("abn_forward_local_stats(Tensor x) -> Tensor")
backward_local_stats = define_operator(
    f"abn_backward_local_stats(Tensor grad, {_SAVED}, bool from_output, {_SETTINGS}) -> Tensor"
)
_BACKWARD_RESIDUAL = f"Tensor grad, Tensor? second_grad, Tensor? residual_or_mask, {_SAVED}"
backward_residual = define_operator(
    f"abn_backward_residual({_BACKWARD_RESIDUAL}, int output_mask, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _fake_backward_residual,
)
backward_residual_local_stats = define_operator(
    f"abn_backward_residual_local_stats({_BACKWARD_RESIDUAL}, {_SETTINGS}) -> (Tensor, Tensor)"
)
find_non_invertible_channels = define_operator(
    "abn_find_non_invertible_channels(Tensor? weight, Tensor? bias, int channels, float rounding, "
    "float underflow, float tolerance, float eps, int scale) -> int[]"
)


# A batched upstream gradient, as in jacobian(vectorize=True), needs torch's loop over the batch.
# That loop takes no optional results, so it runs this operator, which returns empty ones instead.
_backward_per_sample = define_operator(
    f"abn_backward_per_sample(Tensor grad, {_BACKWARD} -> (Tensor, Tensor, Tensor)"
)


def _run_backward_per_sample(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(grad.new_empty(0) if each is None else each for each in backward(grad, *arguments))


def _run_batched_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    output_mask = arguments[7]
    results = _backward_per_sample(*arguments)
    return tuple(each if output_mask >> bit & 1 else None for bit, each in enumerate(results))


def _run_batched_backward_in_place(grad: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    grad_input, *parameter_grads = backward(grad, *arguments)
    if grad_input is not None:
        grad.copy_(grad_input)
    return None, *parameter_grads


register_kernel(_backward_per_sample, _run_backward_per_sample, "CompositeExplicitAutograd")
register_kernel(backward, _run_batched_backward, "Batched", "FuncTorchBatched")
register_kernel(backward_in_place, _run_batched_backward_in_place, "Batched", "FuncTorchBatched")
