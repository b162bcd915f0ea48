"""Activated batch norm as functions."""

from __future__ import annotations

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.fx import Proxy

from inplace_abn import _autograd
from inplace_abn._settings import ABSOLUTE_WEIGHT, RAW_WEIGHT, make_settings, parse_keep_input
from inplace_abn.group import resolve_group
from triops.fx import record_call
from triops.validation import make_argument_error

__all__ = [
    "ACT_ELU",
    "ACT_LEAKY_RELU",
    "ACT_NONE",
    "ACT_RELU",
    "batch_norm_act",
    "inplace_abn",
    "inplace_abn_sync",
]

# The activations' names before version 1.0 of the original.
ACT_RELU, ACT_LEAKY_RELU, ACT_ELU, ACT_NONE = "relu", "leaky_relu", "elu", "none"


def _apply(
    tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None],
    training: bool,
    momentum: float,
    eps: float,
    activation: str,
    activation_param: float,
    keep_input: bool | str,
    group: ProcessGroup | None,
    scale: int = ABSOLUTE_WEIGHT,
    residual: Tensor | None = None,
) -> Tensor:
    x, weight, bias, running_mean, running_var = tensors
    settings = make_settings(training, eps, scale, activation, activation_param)
    if momentum is None and training and running_mean is not None:
        raise make_argument_error("momentum", "a number (only the layers count batches)", None)
    keep_input = parse_keep_input(keep_input)
    call = _autograd.CallOptions(
        running_mean, running_var, None, momentum, settings, keep_input, group
    )
    return _autograd.normalize(x, weight, bias, call, residual)


def batch_norm_act(
    x: Tensor,  # (N, C, ...)
    weight: Tensor | None,  # (C,)
    bias: Tensor | None,  # (C,)
    running_mean: Tensor | None,  # (C,)
    running_var: Tensor | None,  # (C,)
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
    *,
    residual: Tensor | None = None,  # (N, C, ...)
    group: ProcessGroup | None = None,
) -> Tensor:
    """Return act(weight * normalized x + bias + residual) as a new tensor.

    The arguments are those of ABN. In training the running statistics are updated, and with a
    `group` the batch statistics are those of all its processes.
    """
    tensors = (x, weight, bias, running_mean, running_var)
    settings = (training, momentum, eps, activation, activation_param)
    if isinstance(x, Proxy):
        return record_call(x, batch_norm_act, *tensors, *settings, residual=residual, group=group)
    group = resolve_group(group) if training and group is not None else None
    return _apply(tensors, *settings, True, group, RAW_WEIGHT, residual)


def inplace_abn(
    x: Tensor,  # (N, C, ...)
    weight: Tensor | None,  # (C,)
    bias: Tensor | None,  # (C,)
    running_mean: Tensor | None,  # (C,)
    running_var: Tensor | None,  # (C,)
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
    *,
    keep_input: bool | str = "auto",
) -> Tensor:
    """Overwrite `x` with act((|weight| + eps) * normalized x + bias), and return it.

    The arguments are those of InPlaceABN. In training, the running statistics are updated.
    """
    tensors = (x, weight, bias, running_mean, running_var)
    settings = (training, momentum, eps, activation, activation_param)
    if isinstance(x, Proxy):
        return record_call(x, inplace_abn, *tensors, *settings, keep_input=keep_input)
    return _apply(tensors, *settings, keep_input, None)


def inplace_abn_sync(
    x: Tensor,  # (N, C, ...)
    weight: Tensor | None,  # (C,)
    bias: Tensor | None,  # (C,)
    running_mean: Tensor | None,  # (C,)
    running_var: Tensor | None,  # (C,)
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
    group: ProcessGroup | None = None,
    *,
    keep_input: bool | str = "auto",
) -> Tensor:
    """inplace_abn with the batch statistics of all processes in `group`, by default the world."""
    tensors = (x, weight, bias, running_mean, running_var)
    settings = (training, momentum, eps, activation, activation_param)
    if isinstance(x, Proxy):
        return record_call(x, inplace_abn_sync, *tensors, *settings, group, keep_input=keep_input)
    return _apply(tensors, *settings, keep_input, resolve_group(group) if training else None)
