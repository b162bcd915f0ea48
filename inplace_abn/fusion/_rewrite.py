"""Replaces the nodes of each match with one call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from inplace_abn.fusion._graph import EXAMPLE_VALUE, get_tensor, is_only_read
from inplace_abn.fusion._matching import VECTOR_NAMES, Match

# Takes x, the four vectors, num_batches_tracked, the momentum and the residual. A deferred layer's
# call returns a pair, which its consumer takes whole as the residual.
LayerFunction = Callable[..., Any]


@dataclass
class FusedLayer:
    match: Match
    call: Node


def _has_two_consumers(match: Match) -> bool:
    """Whether a block's output goes to the next block and to a shortcut."""
    result = match.get_result()
    return match.addition is not None and len(result.users) > 1 and is_only_read(result)


def _needs_conversion(x: Node, memory_format: torch.memory_format) -> bool:
    example = get_tensor(x)
    assert example is not None
    return memory_format != torch.preserve_format and not example.is_contiguous(
        memory_format=memory_format
    )


def replace_matches(
    matches: list[Match], make_function: Callable[[Match, int], LayerFunction], returns_tuple: bool
) -> list[FusedLayer]:
    """Each call is to make_function(match, output_count). With two outputs, or `returns_tuple`, it
    returns a tuple that starts with them."""
    # Before any replacement, because a call that returns a tuple doesn't count as a consumer.
    output_counts = [2 if _has_two_consumers(match) else 1 for match in matches]
    layers = []
    for match, output_count in zip(matches, output_counts, strict=True):
        graph, arguments, result = match.norm.graph, match.get_arguments(), match.get_result()
        x, update = arguments["input"], match.batch_count_update
        with graph.inserting_before(match.addition or match.norm):
            if _needs_conversion(x, match.memory_format):
                x = graph.call_method("contiguous", (x,), {"memory_format": match.memory_format})
            vectors = (arguments[name] for name in VECTOR_NAMES)
            batch_count = None if update is None else update.args[0]
            call = graph.call_function(
                make_function(match, output_count),
                (x, *vectors, batch_count, arguments["momentum"], match.get_residual()),
            )
            outputs = [call]
            if (returns_tuple and match.deferred_to is None) or output_count > 1:
                outputs = [
                    graph.call_function(operator.getitem, (call, i)) for i in range(output_count)
                ]
        for output in outputs:
            output.meta[EXAMPLE_VALUE] = result.meta[EXAMPLE_VALUE]
        if output_count > 1:
            max(result.users).replace_input_with(result, outputs[1])
        result.replace_all_uses_with(outputs[0])
        layers.append(FusedLayer(match, call))
    # Last, because a match reads its arguments from its nodes.
    for match in reversed(matches):
        for node in (match.activation_node, match.addition, match.norm, match.batch_count_update):
            if node is not None:
                node.graph.erase_node(node)
    return layers
