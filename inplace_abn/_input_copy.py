"""The copy of its input that an in-place layer saves in a compiled graph.

Inductor removes a clone and saves its source. That is free and right for an intermediate, but torch
2.11 also does so for a graph's input, which the layer then overwrites. That needs an opaque copy.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triops._torch_compat import get_view_base
from triops.library import define_differentiable_operator, define_operator, register_kernel

_opaque_copy = define_operator("abn_opaque_copy(Tensor x) -> Tensor", torch.clone)
register_kernel(_opaque_copy, torch.clone, "CompositeExplicitAutograd")


class _OpaqueCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _opaque_copy(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _may_be_graph_input(x: Tensor) -> bool:
    """Whether autograd has recorded nothing but clones, which AOTAutograd adds to an input."""
    base = get_view_base(x)
    node = (x if base is None else base).grad_fn
    while node is not None and node.name() == "CloneBackward0":
        node = node.next_functions[0][0]
    return node is None or not node.next_functions


def _copy_input(x: Tensor) -> Tensor:
    return _OpaqueCopy.apply(x) if _may_be_graph_input(x) else x.clone()


copy_input = define_differentiable_operator("abn_copy_input(Tensor x) -> Tensor", _copy_input)
