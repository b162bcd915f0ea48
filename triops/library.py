"""Declares operators under torch.ops.triops. Python owns the schemas; C++ implements them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta

from triops.toolchain import check_torch_version

# An older torch lacks parts of torch.library, and has only the portable form anyway.
_library = (
    None if check_torch_version(torch.__version__) else torch.library.Library("triops", "FRAGMENT")
)


def define_operator(schema: str, fake: Callable[..., Any] | None = None) -> Any:
    """Declare a kernel's operator, which autograd passes by, and return it."""
    if _library is None:
        return None
    name = _library.define(schema)
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    operator = getattr(torch.ops.triops, name).default
    if fake is not None:
        torch.library.register_fake(operator, fake, lib=_library)
    return operator


def register_kernel(operator: Any, kernel: Callable[..., Any], *dispatch_keys: str) -> None:
    """Implement an operator from define_operator() in Python, for each of `dispatch_keys`."""
    if _library is not None:
        for key in dispatch_keys:
            _library.impl(operator, kernel, key)


def define_differentiable_operator(schema: str, apply: Callable[..., Any]) -> Any:
    """Declare an operator that calls `apply` of an autograd.Function, and return it.

    Dynamo takes it whole, and AOTAutograd keeps only the kernels' operators that it calls. With
    register_autograd instead, a compiled graph would still go through Python on every call.
    """
    if _library is None:
        return None
    name = _library.define(schema)
    _library.impl(name, apply, "CompositeImplicitAutograd")
    return getattr(torch.ops.triops, name).default


class _TracedAsPython(FunctionMeta):
    """Under FunctionMeta itself, Dynamo would trace `forward` and skip an overridden `apply`."""


class PublicFunction(torch.autograd.Function, metaclass=_TracedAsPython):
    """A Function whose `apply` is overridden, to validate the arguments and select the backend."""

    @classmethod
    def apply_kernels(cls, *arguments: Any) -> Any:
        """The standard Function.apply, which runs `forward` and records `backward`."""
        return super().apply(*arguments)


def compute_portable_gradients(
    portable: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needs_input_grad: Sequence[bool],
    grad_output: Tensor,
) -> list[Tensor | None]:
    """The requested gradients of portable(*inputs). In grad mode they are differentiable again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that where one input was computed from another, that path isn't counted twice.
        views = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        output = portable(*views)
    leaves = [
        view
        for view, is_needed in zip(views, needs_input_grad, strict=False)
        if is_needed and view is not None
    ]
    gradients = iter(
        torch.autograd.grad(
            output, leaves, grad_output, create_graph=create_graph, materialize_grads=True
        )
    )
    return [
        next(gradients) if is_needed else None
        for _, is_needed in zip(inputs, needs_input_grad, strict=False)
    ]


def is_channels_last(tensor: Tensor) -> bool:
    """Whether the kernels take a map or a grid as channels-last, and lay its gradient out so."""
    return not tensor.is_contiguous() and tensor.is_contiguous(
        memory_format=get_channels_last_format(tensor.dim())
    )


def get_channels_last_format(rank: int) -> torch.memory_format:
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def make_empty_gradient(reference: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """What a backward kernel returns for a map or a grid, for the fakes."""
    layout = get_channels_last_format(len(shape)) if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=reference.dtype, device=reference.device, memory_format=layout)
