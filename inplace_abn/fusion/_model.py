"""fuse_batchnorm, which routes a model's calls through Dynamo."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from inplace_abn._fused_calls import mark_fused_call
from inplace_abn.fusion import _eager, _sync
from inplace_abn.fusion._recompute import parse_save_memory
from triops import _torch_compat, native
from triops.validation import make_argument_error

_Model = TypeVar("_Model", bound=nn.Module)
_model_indices = itertools.count()


def compile_model(model: nn.Module, **compile_options: Any) -> Callable[..., Any]:
    """Like Module.compile(), which skips the containers of torch.nn in some versions."""
    call_stock = _torch_compat.get_uncompiled_call(model)

    def call_model(progress: list[bool], /, *args: Any, **kwargs: Any) -> Any:
        progress.append(True)  # Dynamo repeats this when the captured code runs.
        return call_stock(*args, **kwargs)

    # Dynamo counts recompilations and tracks sizes for each code object and name.
    name = f"call_{type(model).__name__}_{next(_model_indices)}"
    call_model.__code__ = call_model.__code__.replace(co_name=name)
    call_compiled = torch.compile(call_model, **compile_options)
    layers = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
    is_capturable = True

    def call_fused(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_capturable
        # A cumulative average, as in update_bn, would break the graph at every layer.
        if (
            _is_being_traced()
            or not is_capturable
            or any(each.training and each.momentum is None for each in layers)
        ):
            return call_stock(*args, **kwargs)
        native.update_gpu_sharing()
        progress: list[bool] = []
        try:
            with mark_fused_call(), _torch_compat.configure_eager_capture():
                return call_compiled(progress, *args, **kwargs)
        except _torch_compat.get_capture_error_type() as error:
            if progress:  # The code before a graph break has run, and must not run twice.
                raise
            cause = str(error)
        result = call_stock(*args, **kwargs)  # Bad input raises the stock error here.
        is_capturable = False
        warnings.warn(
            f"Dynamo failed to capture this {type(model).__name__}, so it runs as stock code from "
            f"now on. The cause: {cause}",
            stacklevel=3,
        )
        return result

    return call_fused


def _is_being_traced() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or _torch_compat.is_func_transform_active()
        or _torch_compat.is_forward_ad_active()
        or _torch_compat.is_dispatch_mode_active()
    )


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise make_argument_error("model", "an nn.Module", type(model).__name__)


def fuse_batchnorm(model: _Model, *, save_memory: bool = False) -> _Model:
    """Run the BatchNorm layers of `model` on fused kernels from now on, and return `model`.

    Each layer fuses with the residual addition and the activation that follow it. The model's
    modules, parameters and results stay the same. Its first call takes a few seconds to capture.

    Args:
        save_memory: Backward recomputes cheap tensors, such as these layers' outputs, instead of
            saving them.
    """
    check_model(model)
    options = {"save_memory": parse_save_memory(save_memory)}
    _sync.override_sync_layers(model)
    call_fused = compile_model(model, backend=_eager.compile_graph, options=options)

    def call_first(*args: Any, **kwargs: Any) -> Any:
        if _is_being_traced():
            return call_fused(*args, **kwargs)
        count_before = _eager.fused_call_count
        result = call_fused(*args, **kwargs)
        _torch_compat.set_compiled_call(model, call_fused)
        if _eager.fused_call_count == count_before:
            warnings.warn(
                f"fuse_batchnorm fused no layer of this {type(model).__name__}. "
                "print(explain_fusion(model, *inputs)) gives the reasons.",
                stacklevel=3,
            )
        return result

    _torch_compat.set_compiled_call(model, call_first)
    return model
