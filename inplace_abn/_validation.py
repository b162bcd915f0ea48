"""Argument checks of activated batch norm. They all run before anything is overwritten."""

from __future__ import annotations

import torch
from torch import Tensor

from triops import _torch_compat
from triops.validation import (
    FLOAT_DTYPES,
    check_float_tensor,
    make_argument_error,
    make_shape_error,
)

_VECTORS = ("weight", "bias", "running_mean", "running_var")
_ALTERNATIVES = "Pass x.clone(), or use ABN"
_CHECKPOINT_INPUT = "the input of a checkpointed function, which its recomputation needs"
# By autograd's CreationMeta.
_READ_ONLY_VIEWS = {
    "IN_CUSTOM_FUNCTION": (
        "a view that a custom autograd.Function returned, such as the one that a full backward "
        "hook or FSDP2 applies to a module's inputs and outputs"
    ),
    "MULTI_OUTPUT_NODE": "one of several views from one call, such as chunk(), split() or unbind()",
    "NO_GRAD_MODE": "a view that was created under no_grad()",
    "INFERENCE_MODE": "a view that was created under inference_mode()",
}


def check_tensors(x: Tensor, vectors: tuple[Tensor | None, ...], training: bool) -> None:
    """`vectors` is the weight, the bias, the running mean and the running variance."""
    shape, device = x.shape, x.device
    if len(shape) < 2:
        raise make_shape_error("x", "(N, C, ...)", x)
    expected = (shape[1],)
    for vector in vectors:
        if vector is not None and not (
            isinstance(vector, Tensor)
            and vector.shape == expected
            and vector.dtype in FLOAT_DTYPES
            and vector.device == device
        ):
            name = next(name for name, it in zip(_VECTORS, vectors, strict=True) if it is vector)
            check_float_tensor(name, vector, device)
            raise make_shape_error(name, f"({shape[1]},), for x of shape {tuple(shape)}", vector)
    if (vectors[2] is None) != (vectors[3] is None) or (vectors[2] is None and not training):
        name = _VECTORS[2 if vectors[2] is None else 3]
        raise make_argument_error(name, "both running statistics, or in training neither", None)


def check_residual(x: Tensor, residual: Tensor) -> None:
    check_float_tensor("residual", residual, x.device)
    if residual.shape != x.shape:
        raise make_shape_error("residual", f"{tuple(x.shape)}, that of x", residual)


def check_batch(x: Tensor) -> None:
    if x.numel() == x.shape[1] > 0:
        raise make_argument_error(
            "x", "more than 1 value per channel when training", f"shape {tuple(x.shape)}"
        )


def _overlaps_itself(x: Tensor) -> bool:
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last) or not x.numel():
        return False
    extent = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= extent:
            return True
        extent += stride * (size - 1)
    return False


def _describe_autograd_conflict(x: Tensor) -> str | None:
    """Why autograd can't record an in-place modification of `x`, if it can't."""
    base = _torch_compat.get_view_base(x)
    if base is not None and (context := _torch_compat.get_view_creation_context(x)) != "DEFAULT":
        return _READ_ONLY_VIEWS.get(context, "a view that autograd can't modify")
    if x.requires_grad and (x.is_leaf or (base is not None and base.is_leaf)):
        leaf = "a leaf" if base is None else "a view of a leaf"
        # A reentrant checkpoint recomputes from detached inputs.
        cause = f", such as {_CHECKPOINT_INPUT}" if _torch_compat.is_in_backward() else ""
        return f"{leaf} that needs a gradient{cause}"
    return None


def prepare_overwrite(x: Tensor, records_gradient: bool) -> None:
    """Reject what autograd would reject only after the data is gone, or would not detect."""
    got = None
    if _overlaps_itself(x):
        got = f"one whose elements share memory (strides {x.stride()})"
    elif x.is_inference() and not torch.is_inference_mode_enabled():
        got = "an inference tensor outside inference mode"
    elif records_gradient:
        got = _describe_autograd_conflict(x)
    if got is None and _torch_compat.has_saved_tensors_hooks():
        if records_gradient and _torch_compat.is_checkpoint_input(x):
            got = _CHECKPOINT_INPUT
        else:
            _torch_compat.clone_recomputed_aliases(x)
    if got is not None:
        raise make_argument_error(
            "x", "a tensor that can be overwritten", f"{got}. {_ALTERNATIVES}"
        )
