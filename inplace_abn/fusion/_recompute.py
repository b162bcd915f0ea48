"""save_memory=True: which tensors backward recomputes, and how it does so with no compiler."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from inplace_abn.fusion._graph import CONVOLUTIONS, bind_arguments, get_tensor, is_only_read
from inplace_abn.fusion._matching import ADDITIONS, Match
from triops._torch_compat import (
    get_size_hint,
    get_version,
    has_saved_tensors_hooks,
    is_any_autocast_enabled,
)
from triops.validation import make_argument_error

# A pointwise convolution that multiplies its channels by this much costs little for its output.
_MIN_CHANNEL_EXPANSION = 2
# A result below this fraction of the candidates' mean size saves too little for its launches.
_MIN_RELATIVE_SIZE = 1 / 8


class Recomputation(NamedTuple):
    function: Callable[..., Tensor]
    inputs: Sequence[Any]  # Nodes, or None. The first is a tensor.


def parse_save_memory(save_memory: Any) -> bool:
    if save_memory not in (True, False):
        raise make_argument_error("save_memory", "True or False", repr(save_memory))
    return bool(save_memory)


def _is_expanding_convolution(node: Node) -> bool:
    if node.target not in CONVOLUTIONS:
        return False
    arguments = bind_arguments(node, "input", "weight")
    x, weight = get_tensor(arguments["input"]), get_tensor(arguments["weight"])
    return (
        x is not None
        and weight is not None
        and all(size == 1 for size in weight.shape[2:])
        and weight.shape[0] >= _MIN_CHANNEL_EXPANSION * x.shape[1]
    )


def _is_gate(node: Node) -> bool:
    """A product that saves both of its factors, as in squeeze-and-excitation."""
    factors = [get_tensor(argument) for argument in node.args]
    return node.target in (operator.mul, torch.mul) and all(
        factor is not None and factor.requires_grad for factor in factors
    )


def _is_concatenation(node: Node) -> bool:
    """Of tensors that nothing modifies, since cat itself doesn't save them."""
    return node.target is torch.cat and all(
        each.op != "placeholder" and is_only_read(each) for each in node.all_input_nodes
    )


def select_recomputed_nodes(graph: Graph, matches: Sequence[Match]) -> list[Node]:
    """The cheap results whose inputs are saved anyway. For a match it is get_result()."""
    results = {
        match.get_result()
        for match in matches
        if match.addition is None and match.get_arguments().get("layer_key") is None
    }
    sizes = {
        node: get_size_hint(tensor.numel()) * tensor.element_size()
        for node in graph.nodes
        if (tensor := get_tensor(node)) is not None
        and not node.kwargs.get("out")
        and (
            node in results
            or _is_expanding_convolution(node)
            or _is_gate(node)
            or _is_concatenation(node)
        )
        and is_only_read(node)
        and not all(user.target in ADDITIONS for user in node.users)  # They save nothing.
    }
    threshold = _MIN_RELATIVE_SIZE * sum(sizes.values()) / max(len(sizes), 1)
    return [node for node, size in sizes.items() if size >= threshold]


def _check_version(tensor: Tensor, expected_version: int) -> Tensor:
    """Autograd's check for in-place modifications, which saved-tensor hooks turn off."""
    if (version := get_version(tensor)) != expected_version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: expected version {expected_version} of a tensor of shape "
            f"{tuple(tensor.shape)}, got {version}"
        )
    return tensor


class _RecomputedTensor:
    """Computes its value on first use. Autograd frees that with the last node that saved it."""

    __slots__ = ("function", "inputs", "value")

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Any]) -> None:
        self.function = function
        self.inputs = [(it, get_version(it) if isinstance(it, Tensor) else None) for it in inputs]
        self.value: Tensor | None = None

    def get_value(self) -> Tensor:
        if self.value is None:
            inputs = [_unpack(each) for each in self.inputs]
            if torch.is_grad_enabled() or is_any_autocast_enabled():
                with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
                    self.value = self.function(*inputs)
            else:
                self.value = self.function(*inputs)
            self.inputs = []
        return self.value


def _unpack(saved: tuple[Any, int | None]) -> Any:
    """`saved` is a tensor and its version, or else any other value and None."""
    value, version = saved
    if version is not None:
        return _check_version(value, version)
    return value.get_value() if isinstance(value, _RecomputedTensor) else value


def _defer_call(function: Callable[..., Tensor], *inputs: Any) -> _RecomputedTensor | None:
    # Other hooks, such as those of an activation checkpoint, keep control of what is saved.
    if not torch.is_grad_enabled() or has_saved_tensors_hooks():
        return None
    return _RecomputedTensor(function, inputs)


def _call_with_substitutes(
    function: Callable[..., Any], substitutes: list[Any], *args: Any, **kwargs: Any
) -> Any:
    """`substitutes` are pairs of a tensor and what to save in its place, if anything."""
    if substitutes[0][1] is None:
        return function(*args, **kwargs)
    by_identity = {id(tensor): (substitute, None) for tensor, substitute in substitutes}

    def pack(tensor: Tensor) -> tuple[Any, int | None]:
        return by_identity.get(id(tensor)) or (tensor.detach(), get_version(tensor))

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            return function(*args, **kwargs)
    finally:
        by_identity.clear()  # Autograd keeps the hook, and through it every substitute.


def make_stock_recomputation(node: Node) -> Recomputation:
    """It repeats a call of a stock operator, with the casts that autocast made."""
    result: Any = get_tensor(node)
    target: Any = node.target
    dtype, inputs = result.dtype, node.all_input_nodes
    # The call as a graph of its own, for the code that torch.fx generates.
    graph = Graph()
    values = {each: graph.placeholder(each.name) for each in inputs}
    for each in inputs:
        if (
            target in CONVOLUTIONS
            and (tensor := get_tensor(each)) is not None
            and tensor.dtype != dtype
        ):
            values[each] = graph.call_method("to", (values[each], dtype))
    graph.output(graph.call_function(target, *map_arg((node.args, node.kwargs), values.get)))
    return Recomputation(GraphModule({}, graph).forward, inputs)


def _call_method(name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _bind_function(function: Callable[..., Any], *leading: Any) -> Callable[..., Any]:
    """functools.partial, with the name that a graph's target needs."""
    return functools.update_wrapper(functools.partial(function, *leading), function)


def insert_recomputation(graph: Graph, recomputations: dict[Node, Recomputation]) -> None:
    """Make the users of each node save a way to recompute it."""
    deferred: dict[Node, Node] = {}
    for node in list(graph.nodes):
        substitutes = [(each, deferred[each]) for each in node.all_input_nodes if each in deferred]
        if node in recomputations:
            function, inputs = recomputations[node]
            with graph.inserting_after(node):
                deferred[node] = graph.call_function(
                    _bind_function(_defer_call, function),
                    tuple(deferred.get(each, each) for each in inputs),
                )
        if substitutes:
            target: Any = node.target
            function = _bind_function(_call_method, target) if node.op == "call_method" else target
            node.op, node.target = "call_function", _bind_function(_call_with_substitutes, function)
            node.args = (substitutes, *node.args)
