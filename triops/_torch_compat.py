"""Wrappers of private torch interfaces. A missing one does not fail the import."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NoReturn, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import checkpoint

_NO_STORAGE = torch.empty(0, device="cpu")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def assume_constant_result(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# torch.compiler.disable imports Dynamo at once, and the private form only on the first call.
@getattr(torch, "_disable_dynamo", torch.compiler.disable)
def call_uncompiled(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return function(*arguments)


def is_func_transform_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_dispatch_mode_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_any_autocast_enabled() -> bool:
    """torch.is_autocast_enabled takes no device type before torch 2.4."""
    return torch._C._is_any_autocast_enabled()


def get_uncompiled_call(module: torch.nn.Module) -> Callable[..., Any]:
    """What calling `module` does, hooks included, if it has not been compiled."""
    return module._call_impl


def set_compiled_call(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """As Module.compile() does. A copy or a pickle of `module` leaves `call` out."""
    module._compiled_call_impl = call


def configure_eager_capture() -> AbstractContextManager[Any]:
    """Dynamo's settings for graphs that run with no further compiler.

    Autograd runs node by node, so DDP overlaps its all-reduces without split graphs. By default
    Dynamo would ignore a later hook, and a later change to a parameter's shape or requires_grad.
    """
    return torch._dynamo.config.patch(
        optimize_ddp=False,
        skip_nnmodule_hook_guards=False,
        skip_tensor_guards_with_matching_dict_tags=False,
    )


def skip_frame(reason: str) -> NoReturn:
    """From a backend: run the captured function as Python, and capture those that it calls."""
    raise torch._dynamo.exc.SkipFrame(reason)


def get_capture_error_type() -> type[Exception]:
    """The base class of what Dynamo raises where it, or its backend, fails on a frame."""
    return torch._dynamo.exc.TorchDynamoException


def is_fake_tensor(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, torch._subclasses.FakeTensor)


def get_size_hint(size: int | torch.SymInt) -> int:
    """The value of `size` in the call being captured, or 0 if it depends on data. Adds no guard."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def get_checkpoint_context(body: torch.fx.GraphModule) -> Callable[[], Any] | None:
    """The `context_fn` of the activation checkpoint for which Dynamo made `body`."""
    return body.meta.get("_checkpoint_context_fn")


def mark_recomputed(node: torch.fx.Node) -> None:
    """Make AOTAutograd recompute a node of Dynamo's graph in backward, instead of saving it."""
    node.meta.update(recompute=checkpoint.CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)


def compile_with_inductor(
    module: torch.fx.GraphModule, inputs: list[Tensor], mode: str | None, options: dict[str, Any]
) -> Callable[..., Any]:
    """What torch.compile(mode=mode, options=options) does with a graph from Dynamo."""
    return torch._TorchCompileInductorWrapper(mode, options, None)(module, inputs)


def get_norm_tensors(layer: torch.nn.Module) -> tuple[Any, ...]:
    """The weight, the bias, the running statistics and the batch count of a batch norm layer.

    Module.__getattr__ runs only after an exception, and so costs a sixth of a layer's host time.
    """
    parameters: dict[str, Any] = layer._parameters
    buffers = layer._buffers
    if "weight" in parameters and "bias" in parameters:
        weight, bias = parameters["weight"], parameters["bias"]
    else:  # They are absent, parametrized or pruned.
        weight, bias = layer.weight, layer.bias
    if "running_mean" in buffers and "running_var" in buffers and "num_batches_tracked" in buffers:
        return (
            weight,
            bias,
            buffers["running_mean"],
            buffers["running_var"],
            buffers["num_batches_tracked"],
        )
    return weight, bias, layer.running_mean, layer.running_var, layer.num_batches_tracked


def has_forward_pre_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


# The number of in-place modifications of a tensor that autograd has recorded.
get_version: Callable[[Tensor], int] = operator.attrgetter("_version")


def get_direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """function.apply without its Python wrapper, which takes a twentieth of a layer's host time.

    The wrapper serves `setup_context` and torch.func, so neither may be in use.
    """
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def make_version_alias(tensor: Tensor) -> Tensor:
    """A tensor that shares the version counter of `tensor`, but not its memory."""
    alias = tensor.detach()
    alias.data = _NO_STORAGE
    return alias


def get_view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def get_view_creation_context(view: Tensor) -> str:
    """The name of autograd's CreationMeta. Only a "DEFAULT" view may be modified in place."""
    return str(torch._C._autograd._get_creation_meta(view).name)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def has_saved_tensors_hooks() -> bool:
    """True on an older torch, which can't tell."""
    get_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return get_hooks is None or get_hooks(True) is not None


def _iterate_checkpoint_locals() -> Iterator[Any]:
    """The local variables of each call in progress of a function of torch.utils.checkpoint."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            yield frame.f_locals
        frame = frame.f_back


def _shares_storage(candidate: object, tensor: Tensor) -> bool:
    return (
        isinstance(candidate, Tensor)
        and candidate.layout == torch.strided
        and torch._C._is_alias_of(candidate, tensor)  # type: ignore[attr-defined]
    )


def is_checkpoint_input(tensor: Tensor) -> bool:
    """Whether a running checkpoint(use_reentrant=False) has saved the storage of `tensor`."""
    return any(
        _shares_storage(argument, tensor)
        for variables in _iterate_checkpoint_locals()
        if "gen" in variables
        for argument in variables["args"]
    )


def clone_recomputed_aliases(tensor: Tensor) -> None:
    """Replace with copies the aliases of `tensor` that a running recomputation has saved.

    checkpoint(use_reentrant=False) doesn't check the versions of these saved tensors, so backward
    would silently use overwritten values.
    """
    for variables in _iterate_checkpoint_locals():
        if "gid" in variables and "frame" in variables:
            recomputed = variables["frame"].recomputed[variables["gid"]]
            for handle, saved in list(recomputed.items()):
                if _shares_storage(saved, tensor):
                    recomputed[handle] = saved.detach().clone()
