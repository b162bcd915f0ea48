"""The Dynamo backend of fuse_batchnorm. Its graph runs as it is, with no further compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from inplace_abn import _autograd, _ops
from inplace_abn.fusion import _recompute
from inplace_abn.fusion._checkpointing import restore_checkpoints
from inplace_abn.fusion._graph import get_call_name, list_graph_modules
from inplace_abn.fusion._matching import Match, find_matches
from inplace_abn.fusion._max_pool import replace_max_pools
from inplace_abn.fusion._rewrite import FusedLayer, LayerFunction, replace_matches
from inplace_abn.fusion._sync import get_layer_group
from triops._torch_compat import skip_frame

fused_call_count = 0


def _make_layer_function(match: Match, output_count: int) -> LayerFunction:
    settings, layer_key = match.get_settings(), match.get_arguments().get("layer_key")
    is_deferred, has_deferred_residual = match.deferred_to is not None, match.has_deferred_residual

    # The pass has checked the arguments and selected the backend.
    def fused_batch_norm(
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        batch_count: Tensor | None,
        momentum: float,
        residual: Any,
    ) -> Any:
        global fused_call_count
        fused_call_count += 1
        group = None if layer_key is None else get_layer_group(layer_key)
        residual, statistics = residual if has_deferred_residual else (residual, None)
        call = _autograd.CallOptions(
            running_mean,
            running_var,
            batch_count,
            momentum,
            settings,
            True,
            group,
            True,
            statistics,
        )
        if is_deferred:
            return _autograd.defer_normalization(x, weight, bias, call, False)
        inputs = x, weight, bias, residual
        records_gradient = _autograd.is_gradient_recorded(*inputs)
        return _autograd.normalize_eagerly(*inputs, call, records_gradient, output_count)

    return fused_batch_norm


def _make_recomputation(layer: FusedLayer) -> _recompute.Recomputation:
    """The same kernel on the same input, so the same bits, with no update of the statistics."""
    settings = layer.match.get_settings()

    def recompute_batch_norm(
        x: Tensor, weight: Any, bias: Any, running_mean: Any = None, running_var: Any = None
    ) -> Tensor:
        return _ops.forward_functional(
            x, weight, bias, running_mean, running_var, False, *settings
        )[0]

    inputs = layer.call.args[: 3 if settings.training else 5]
    return _recompute.Recomputation(recompute_batch_norm, inputs)


def _fuse_graph(module: GraphModule, save_memory: bool) -> None:
    graph = module.graph
    matches = [match for match in find_matches(graph) if match.is_supported]
    recomputed = _recompute.select_recomputed_nodes(graph, matches) if save_memory else []
    replace_max_pools(matches)
    layers = replace_matches(matches, _make_layer_function, returns_tuple=False)
    fused = {layer.match.get_result(): layer for layer in layers}
    recomputations = {}
    for node in recomputed:
        if node in fused:
            recomputations[fused[node].call] = _make_recomputation(fused[node])
        else:
            recomputations[node] = _recompute.make_stock_recomputation(node)
    _recompute.insert_recomputation(graph, recomputations)
    restore_checkpoints(module)
    module.recompile()


def skip_custom_functions(module: GraphModule) -> None:
    """Dynamo's copy of a custom autograd.Function silently drops its second derivatives."""
    nodes = (node for each in list_graph_modules(module) for node in each.graph.nodes)
    if any(get_call_name(node) == "autograd_function_apply" for node in nodes):
        skip_frame("the graph has a custom autograd.Function")


def compile_graph(
    module: GraphModule, example_inputs: list[Tensor], options: dict[str, bool]
) -> Callable[..., Any]:
    skip_custom_functions(module)
    for each in list_graph_modules(module):
        _fuse_graph(each, options["save_memory"] and each is module)
    return module.forward
