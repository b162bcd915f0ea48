"""The Dynamo backend "triops": the fusion pass, and then Inductor for the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from inplace_abn import _autograd, _ops
from inplace_abn.fusion._graph import get_storages, get_tensor, is_barrier, list_graph_modules
from inplace_abn.fusion._matching import Match, find_matches
from inplace_abn.fusion._max_pool import replace_max_pools
from inplace_abn.fusion._recompute import parse_save_memory, select_recomputed_nodes
from inplace_abn.fusion._rewrite import FusedLayer, LayerFunction, replace_matches
from triops._torch_compat import compile_with_inductor, mark_recomputed

_STRIDE_DEPENDENT_CALLS = ("view", "view_as", "as_strided", "stride", torch.as_strided)


def _make_layer_function(match: Match, output_count: int) -> LayerFunction:
    call = _autograd.CallOptions(None, None, None, None, match.get_settings())

    def fused_batch_norm(x: Tensor, weight: Any, bias: Any, *others: Any) -> tuple[Tensor, ...]:
        """Return the outputs, and then the statistics."""
        if match.deferred_to is not None:
            return _autograd.defer_normalization(x, weight, bias, call, True)
        residual, statistics = others[-1] if match.has_deferred_residual else (others[-1], None)
        options = call._replace(residual_statistics=statistics)
        return _autograd.normalize_functionally(x, weight, bias, residual, options, output_count)

    return fused_batch_norm


def _update_statistics(updates: list[tuple[Any, ...]], momentum: float) -> None:
    """Each update is a layer's results, its running mean and variance, and its batch count."""
    running, targets = [], []
    for results, running_mean, running_var, _ in updates:
        if running_mean is not None:
            running += [running_mean.detach(), running_var.detach()]
            rows = results[-1].to(running_mean.dtype)
            targets += [rows[_ops.MEAN], rows[_ops.UNBIASED_VARIANCE]]
    if running:
        torch._foreach_lerp_(running, targets, momentum)
    if batch_counts := [update[-1] for update in updates if update[-1] is not None]:
        torch._foreach_add_(batch_counts, 1)


def _insert_statistics_updates(graph: Graph, layers: list[FusedLayer]) -> None:
    """Updates that nothing in the graph reads are made together at its end, in a few launches."""
    updates_by_momentum = defaultdict(list)
    for layer in layers:
        *state, momentum, _ = layer.call.args[3:]
        update = (layer.call, *state)
        tensors = [each for each in state if isinstance(each, Node)]
        if all(each.op == "placeholder" and len(each.users) == 1 for each in tensors):
            updates_by_momentum[momentum].append(update)
            continue
        with graph.inserting_after(layer.call):
            graph.call_function(_update_statistics, ([update], momentum))
    with graph.inserting_before(graph.output_node()):
        for momentum, updates in updates_by_momentum.items():
            graph.call_function(_update_statistics, (updates, momentum))


def _select_channels_last(graph: Graph, matches: list[Match]) -> None:
    """Inductor runs convolutions channels-last, and would transpose around a contiguous layer."""
    convertible = [
        match
        for match in matches
        if match.get_arguments()["input"].target is torch.conv2d
        and match.memory_format == torch.contiguous_format
    ]
    tensors = {node: get_tensor(node) for node in graph.nodes}
    images = {
        node: tensor
        for node, tensor in tensors.items()
        if tensor is not None and tensor.dim() == 4 and node.op != "placeholder"
    }
    depends_on_strides = any(
        user.target in _STRIDE_DEPENDENT_CALLS or (is_barrier(user) and user.op != "output")
        for node, tensor in images.items()
        if not tensor.is_contiguous(memory_format=torch.channels_last)
        for user in node.users
    )
    output = graph.output_node()
    results = [node for node in output.all_input_nodes if node in images]
    has_aliased_results = len(get_storages(results)) < len(results)
    if not convertible or depends_on_strides or has_aliased_results:
        return
    for match in convertible:
        match.memory_format = torch.channels_last
    with graph.inserting_before(output):
        for node in results:
            if images[node].is_contiguous():
                output.replace_input_with(node, graph.call_method("contiguous", (node,)))


def _fuse_graph(module: GraphModule, save_memory: bool, may_change_layout: bool) -> None:
    graph = module.graph
    # Without a reduction a layer is element-wise, and Inductor fuses it with more than we do.
    matches = [
        match
        for match in find_matches(graph)
        if match.is_supported and match.get_settings().training
    ]
    recomputed = select_recomputed_nodes(graph, matches) if save_memory else []
    if may_change_layout:
        _select_channels_last(graph, matches)
    replace_max_pools(matches)
    layers = replace_matches(matches, _make_layer_function, returns_tuple=True)
    calls = {layer.match.get_result(): layer.call for layer in layers}
    for node in recomputed:
        mark_recomputed(calls.get(node, node))
        for user in node.users:
            if user.target == "contiguous":  # Backward would save this copy instead.
                mark_recomputed(user)
    _insert_statistics_updates(graph, layers)
    module.recompile()


def compile_graph(
    module: GraphModule,
    example_inputs: list[Tensor],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` may have "save_memory". The other options, and `mode`, are Inductor's."""
    options = dict(options or {})
    save_memory = parse_save_memory(options.pop("save_memory", False))
    graphs = list_graph_modules(module)
    for each in graphs:
        _fuse_graph(each, save_memory and each is module, may_change_layout=len(graphs) == 1)
    return compile_with_inductor(module, example_inputs, mode, options)
