"""Turns Dynamo's operator for an activation checkpoint back into torch.utils.checkpoint.

That operator leaves the random state to a compiler to preserve.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from inplace_abn.fusion._graph import get_checkpointed_graph, get_storages
from inplace_abn.fusion._matching import find_matches
from triops._torch_compat import get_checkpoint_context


def _modifies_first_argument(node: Node) -> bool:
    is_in_place_method = node.op == "call_method" and str(node.target).endswith("_")
    return is_in_place_method or node.target is operator.iadd


def _find_updated_inputs(body: GraphModule) -> set[int]:
    """The indices of the inputs that `body` updates, such as running statistics."""
    graph = body.graph
    updated = [node.args[0] for node in graph.nodes if _modifies_first_argument(node)]
    for match in find_matches(graph):
        updated += [match.get_arguments()[name] for name in ("running_mean", "running_var")]
    for node in graph.nodes:
        if (inner_body := get_checkpointed_graph(body, node)) is not None:
            updated += [node.args[1 + index] for index in _find_updated_inputs(inner_body)]
    storages, inputs = get_storages(updated), graph.find_nodes(op="placeholder")
    return {index for index, node in enumerate(inputs) if storages & get_storages([node])}


def _make_checkpointed_call(body: GraphModule) -> Callable[..., Any]:
    """Dynamo makes inputs of the buffers that `body` uses, and checkpoint() would reject their
    updates as modifications of saved tensors. They go back into a closure."""
    context_fn, updated_indices = get_checkpoint_context(body), _find_updated_inputs(body)
    options: dict[str, Any] = {} if context_fn is None else {"context_fn": context_fn}

    def run_checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        buffers = {index: args[index] for index in updated_indices if not args[index].requires_grad}

        def call_with_buffers(*others: Any) -> Any:
            return function(*(buffers.get(index, each) for index, each in enumerate(others)))

        others = (None if index in buffers else each for index, each in enumerate(args))
        return checkpoint(call_with_buffers, *others, **kwargs, **options)

    return run_checkpoint


def restore_checkpoints(module: GraphModule) -> None:
    """Call it before the checkpoints' own graphs are fused."""
    for node in module.graph.nodes:
        if (body := get_checkpointed_graph(module, node)) is not None:
            node.target = _make_checkpointed_call(body)
