"""Chooses, for each call, between the kernels and the portable form."""

from __future__ import annotations

import os
import warnings

import torch
from torch import Tensor

from triops import _torch_compat, native
from triops.toolchain import Problem
from triops.validation import make_argument_error

# The backends, of which the kernels and the portable form each have two.
EAGER = 0  # The kernels, through a torch.autograd.Function.
GRAPH = 1  # The kernels, as a functional operator that compilers and dispatch modes can see.
PORTABLE = 2  # Plain PyTorch.
TRACED = 3  # Plain PyTorch that doesn't look at tensors' values, for export and transforms.

_problems: dict[torch.device, Problem | None] = {}
_warned_problems: set[Problem] = set()


class FallbackWarning(UserWarning):
    """The kernels can't serve a device, so the slower portable form does."""


@_torch_compat.assume_constant_result
def uses_kernels(device: torch.device) -> bool:
    """Whether the kernels serve `device`. Falling back warns once, or raises if it is ruled out."""
    setting = os.environ.get("TRIOPS_BACKEND") or "auto"
    if setting == "portable":
        return False
    if setting not in ("auto", "native"):
        raise make_argument_error("TRIOPS_BACKEND", "auto, native or portable", repr(setting))
    try:
        problem = _problems[device]
    except KeyError:
        problem = _problems[device] = native.check_device(device)
    if problem is None:
        native.update_gpu_sharing()
        return True
    if setting == "native":
        raise RuntimeError(f"TRIOPS_BACKEND=native, but on {device} {problem}")
    if problem not in _warned_problems:
        _warned_problems.add(problem)
        message = f"triops uses its slower portable form on {device}, because {problem}"
        warnings.warn(message, FallbackWarning, stacklevel=4)
    return False


@_torch_compat.assume_constant_result
def _is_exporting() -> bool:
    # Some versions of Dynamo take is_exporting() to be always true, so they mustn't trace this.
    exporting = hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()
    return exporting or torch.onnx.is_in_onnx_export()


def select_backend(tensor: Tensor) -> int:
    """The backend for a call whose main argument is `tensor`."""
    if tensor.is_meta or _torch_compat.is_func_transform_active():
        return TRACED
    if torch.compiler.is_compiling():
        return GRAPH if not _is_exporting() and uses_kernels(tensor.device) else TRACED
    if torch.jit.is_tracing() or _torch_compat.is_forward_ad_active():
        return TRACED
    if _torch_compat.is_dispatch_mode_active():
        return GRAPH if uses_kernels(tensor.device) else TRACED
    return EAGER if uses_kernels(tensor.device) else PORTABLE
