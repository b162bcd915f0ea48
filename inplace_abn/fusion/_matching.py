"""Finds each batch norm in a graph, and the addition and the activation that can fuse with it."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from inplace_abn._settings import ACTIVATIONS, RAW_WEIGHT, Settings
from inplace_abn.fusion._graph import (
    bind_arguments,
    get_call_name,
    get_storages,
    get_tensor,
    is_barrier,
    is_new_tensor,
    is_temporary,
    iterate_between,
)
from inplace_abn.fusion._sync import sync_batch_norm
from triops import backend

VECTOR_NAMES = ("weight", "bias", "running_mean", "running_var")
_MEMORY_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_IN_PLACE_ADDITIONS = (operator.iadd, "add_")
ADDITIONS = (operator.add, torch.add, "add", *_IN_PLACE_ADDITIONS)
_IN_PLACE_ACTIVATIONS = (torch.relu_, "relu_", functional.leaky_relu_, functional.elu_)
# A target's activation, and its parameters after the input with their defaults.
_ACTIVATIONS: dict[Any, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(
        (functional.relu, torch.relu, torch.relu_, "relu", "relu_"), ("relu", {"inplace": False})
    ),
    **dict.fromkeys(
        (functional.leaky_relu, functional.leaky_relu_),
        ("leaky_relu", {"negative_slope": 0.01, "inplace": False}),
    ),
    **dict.fromkeys((functional.elu, functional.elu_), ("elu", {"alpha": 1.0, "inplace": False})),
    functional.relu6: ("relu6", {"inplace": False}),
    functional.hardtanh: ("relu6", {"min_val": -1.0, "max_val": 1.0, "inplace": False}),
    functional.silu: ("silu", {"inplace": False}),
    functional.hardswish: ("hardswish", {"inplace": False}),
    functional.gelu: ("gelu", {"approximate": "none"}),
}


@dataclass
class Match:
    """A batch norm and what fuses with it. Unless it `is_supported`, it stays as it is."""

    norm: Node
    is_supported: bool = True
    reason: str = ""  # Why it isn't supported, or why the next operation doesn't fuse.
    batch_count_update: Node | None = None
    addition: Node | None = None
    residual_index: int = 0  # In the addition's arguments.
    activation_node: Node | None = None
    activation: str = "identity"
    activation_param: float = 1.0
    memory_format: torch.memory_format = torch.contiguous_format
    # Of two layers whose results are added, the deferred one computes only its statistics. The
    # other's kernel normalizes both inputs.
    deferred_to: Match | None = None
    has_deferred_residual: bool = False

    def get_arguments(self) -> dict[str, Any]:
        """By the names of functional.batch_norm, and `layer_key` for a synchronized layer."""
        if self.norm.target is torch.batch_norm:
            return bind_arguments(self.norm, "input", *VECTOR_NAMES, "training", "momentum", "eps")
        names = ("input", "running_mean", "running_var")
        defaults = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}
        return bind_arguments(self.norm, *names, **defaults, layer_key=None)

    def get_residual(self) -> Any:
        return None if self.addition is None else self.addition.args[self.residual_index]

    def get_result(self) -> Node:
        return self.activation_node or self.addition or self.norm

    def get_settings(self) -> Settings:
        arguments, code = self.get_arguments(), ACTIVATIONS[self.activation]
        training, eps = bool(arguments["training"]), float(arguments["eps"])
        return Settings(training, eps, RAW_WEIGHT, code, self.activation_param)


def _parse_activation(node: Node) -> tuple[str, float] | None:
    """The name and the parameter of an activation that the kernels have."""
    if node.target not in _ACTIVATIONS or not node.args:
        return None
    name, defaults = _ACTIVATIONS[node.target]
    arguments = bind_arguments(node, "input", **defaults)
    param = arguments.get("negative_slope", arguments.get("alpha", 1.0))
    is_supported = (
        len(arguments) == len(defaults) + 1 >= len(node.args)
        and isinstance(param, (int, float))
        and (arguments.get("min_val", 0), arguments.get("max_val", 6)) == (0, 6)
        and arguments.get("approximate", "none") == "none"
    )
    return (name, float(param)) if is_supported else None


def _is_in_place(node: Node) -> bool:
    if node.target in (*_IN_PLACE_ADDITIONS, *_IN_PLACE_ACTIVATIONS):
        return True
    return node.target in _ACTIVATIONS and (
        bind_arguments(node, "input", **_ACTIVATIONS[node.target][1]).get("inplace") is True
    )


def _redirect_in_place_uses(graph: Graph) -> None:
    """After `y.relu_()`, make the later users of `y` use the result, which is the same tensor."""
    for node in graph.nodes:
        if _is_in_place(node) and node.args and get_tensor(target := node.args[0]) is not None:
            for user in [user for user in target.users if user > node]:
                user.replace_input_with(target, node)


def _find_problem(match: Match) -> str:
    """Why the kernels can't take the batch norm itself, or nothing."""
    arguments = match.get_arguments()
    x = get_tensor(arguments["input"])
    vectors = [get_tensor(arguments[name]) for name in VECTOR_NAMES if arguments[name] is not None]
    if x is None or get_tensor(match.norm) is None or any(each is None for each in vectors):
        return "an argument is a tensor subclass"
    if not isinstance(arguments["eps"], (int, float)) or arguments["eps"] <= 0:
        return "eps is not a positive constant"
    if not isinstance(arguments["training"], bool):
        return "the training flag is not a constant"
    if x.numel() == 0:
        return "the input is empty"
    if x.is_meta or not backend.uses_kernels(x.device):
        return f"there are no kernels for {x.device}"
    return ""


def _find_memory_format(x: Tensor, result: Node) -> torch.memory_format | None:
    """The layout of the stock result, which a later view() may depend on."""
    tensor = get_tensor(result)
    if tensor is None or tensor.shape != x.shape or tensor.dtype != x.dtype:
        return None
    formats = (each for each in _MEMORY_FORMATS if tensor.is_contiguous(memory_format=each))
    return next(formats, torch.preserve_format if tensor.stride() == x.stride() else None)


def _find_batch_count_update(match: Match, x: Tensor) -> Node | None:
    """`num_batches_tracked.add_(1)`, which the stock layers call just before."""
    node = match.norm.prev
    if node.target != "add_" or node.args[1:] != (1,) or node.kwargs or node.users:
        return None
    count = get_tensor(node.args[0])
    if count is None or (count.dtype, count.dim(), count.device) != (torch.int64, 0, x.device):
        return None
    return node if match.get_arguments()["training"] else None


def _get_only_user(match: Match, x: Tensor) -> Node | None:
    """The operation that follows, if nothing else needs its input. Otherwise it sets `reason`."""
    node = match.get_result()
    users = list(node.users)
    if any(user.op == "output" for user in users):
        match.reason = "the result leaves the graph"
    elif len(users) != 1:
        match.reason = f"the result is used {len(users)} times"
    elif users[0].target in (*ADDITIONS, *_ACTIVATIONS) and any(
        map(is_barrier, iterate_between(node, users[0]))
    ):
        match.reason = f"a mode may change before {get_call_name(users[0])}"
    else:
        match.reason = f"{get_call_name(users[0])} follows"
        return users[0] if _find_memory_format(x, users[0]) is not None else None
    return None


def _may_modify_input(match: Match, addition: Node) -> bool:
    """Whether a node between the batch norm and `addition` may modify the batch norm's input."""
    storages = get_storages([match.get_arguments()["input"]])
    return any(
        storages & get_storages(node.all_input_nodes) and not is_new_tensor(node, storages)
        for node in iterate_between(match.norm, addition)
    )


def _overwrites_residual(addition: Node, residual_index: int) -> bool:
    return residual_index == 0 and addition.target in _IN_PLACE_ADDITIONS


def _requires_grad(node: Node) -> bool:
    tensor = get_tensor(node)
    return tensor is not None and tensor.requires_grad


def _match_addition(match: Match, node: Node, x: Tensor) -> None:
    if node.target not in ADDITIONS or len(node.args) != 2 or node.kwargs:
        return
    residual_index = int(node.args[0] is match.norm)
    residual = get_tensor(node.args[residual_index])
    # The fused call goes where the addition is, so the batch norm moves down to there.
    inputs = [match.get_arguments()[name] for name in VECTOR_NAMES]
    if match.batch_count_update is not None:
        inputs += match.batch_count_update.all_input_nodes
    storages = get_storages(inputs)
    if residual is None or node.args[0] is node.args[1]:
        match.reason = "what is added is not another tensor"
    elif (residual.shape, residual.dtype, residual.device) != (x.shape, x.dtype, x.device):
        match.reason = "the residual has another shape or dtype"
    elif residual.requires_grad and not _requires_grad(match.norm):
        match.reason = "only the residual needs a gradient, so stock saves no input"
    elif _overwrites_residual(node, residual_index) and not is_temporary(node.all_input_nodes[0]):
        match.reason = "the addition overwrites a residual that is used elsewhere"
    elif _may_modify_input(match, node) or any(
        storages & get_storages(each.all_input_nodes) for each in iterate_between(match.norm, node)
    ):
        match.reason = "the layer's tensors are used before the addition"
    else:
        match.addition, match.residual_index = node, residual_index


def _may_save_residual(match: Match) -> bool:
    """Whether nothing can modify the residual after the addition, in the graph or outside it."""
    assert match.addition is not None
    if _overwrites_residual(match.addition, match.residual_index):
        return True  # It is a temporary, which the fused call leaves intact.
    storages = get_storages([match.get_residual()])
    return not any(
        storages & get_storages([node] if node.op == "placeholder" else node.all_input_nodes)
        for node in match.addition.graph.nodes
        if node.op == "placeholder" or node > match.addition
    )


def _match_activation(match: Match, node: Node) -> None:
    activation = _parse_activation(node)
    if activation is None:
        return
    if match.addition is not None and activation[0] != "relu" and not _may_save_residual(match):
        match.reason = f"{activation[0]} needs the residual, which may be modified later"
        return
    match.activation_node, match.reason = node, ""
    match.activation, match.activation_param = activation


def _match_layer(norm: Node, fused_additions: set[Node | None]) -> Match:
    match = Match(norm)
    x = get_tensor(match.get_arguments()["input"])
    if (problem := _find_problem(match)) or x is None:
        return Match(norm, False, problem)
    match.batch_count_update = _find_batch_count_update(match, x)
    # On the CPU the stock result of a transposed input is contiguous, unlike its example value.
    has_wrong_example = x.is_cpu and _find_memory_format(x, norm) == torch.preserve_format
    user = _get_only_user(match, x)
    if user is not None and user not in fused_additions:
        if not has_wrong_example:
            _match_addition(match, user, x)
        if match.addition is not None:
            user = _get_only_user(match, x)
        if user is not None:
            _match_activation(match, user)
    memory_format = _find_memory_format(x, match.get_result())
    if memory_format is None:
        return Match(norm, False, "the result has strides that the kernels can't give")
    match.memory_format = torch.contiguous_format if has_wrong_example else memory_format
    return match


def _defer_layer(match: Match, consumer: Match) -> None:
    """`consumer` has fused the addition that follows `match`."""
    assert consumer.addition is not None
    if consumer.activation not in ("identity", "relu"):
        match.reason = f"{consumer.activation} needs the result in backward"
    elif match.get_settings().training != consumer.get_settings().training:
        match.reason = "only one of the layers that are added is in training"
    elif _may_modify_input(match, consumer.addition) or any(
        map(is_barrier, iterate_between(match.norm, consumer.addition))
    ):
        match.reason = "the input or a mode may change before the addition"
    else:
        match.deferred_to, match.reason, consumer.has_deferred_residual = consumer, "", True


def find_matches(graph: Graph) -> list[Match]:
    """One Match for each batch norm, in the graph's order."""
    _redirect_in_place_uses(graph)
    matches: list[Match] = []
    fused_additions: set[Node | None] = set()
    # Of two layers whose results are added, the later one takes the addition and need not move.
    for node in reversed(graph.nodes):
        if node.target in (functional.batch_norm, torch.batch_norm, sync_batch_norm):
            matches.append(_match_layer(node, fused_additions))
            fused_additions.add(matches[-1].addition)
    consumers = {match.get_residual(): match for match in matches if match.addition is not None}
    for match in matches:
        if match.is_supported and len(match.norm.users) == 1 and match.norm in consumers:
            _defer_layer(match, consumers[match.norm])
    return matches[::-1]
