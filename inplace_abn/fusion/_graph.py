"""Queries on a graph from Dynamo, whose nodes carry fake tensors as their example values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from triops._torch_compat import is_fake_tensor

EXAMPLE_VALUE = "example_value"
CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


def get_tensor(value: Any) -> Tensor | None:
    """The example value of a node that computes one dense tensor, not of a subclass."""
    example = value.meta.get(EXAMPLE_VALUE) if isinstance(value, Node) else None
    return example if is_fake_tensor(example) and example.layout == torch.strided else None


def get_storages(nodes: Sequence[Any]) -> set[StorageWeakRef]:
    tensors = (get_tensor(node) for node in nodes)
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if tensor is not None}


def get_call_name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def bind_arguments(node: Node, *names: str, **defaults: Any) -> dict[str, Any]:
    """A call's arguments by name. `names` and then `defaults` are in the signature's order."""
    return defaults | dict(zip((*names, *defaults), node.args, strict=False)) | dict(node.kwargs)


def iterate_between(first: Node, last: Node) -> Iterator[Node]:
    """The nodes after `first` and before `last`."""
    node = first.next
    while node is not last:
        yield node
        node = node.next


def is_barrier(node: Node) -> bool:
    """Whether `node` may change a mode, such as that of autograd, autocast or a stream."""
    return node.op.startswith("call") and node.meta.get(EXAMPLE_VALUE) is None


def is_new_tensor(node: Node, other_storages: set[StorageWeakRef]) -> bool:
    """Whether `node` computes a tensor that is in none of `other_storages`."""
    return get_tensor(node) is not None and not other_storages & get_storages([node])


def is_only_read(node: Node) -> bool:
    """Whether each user computes a new tensor, so that none modifies, aliases or returns it."""
    storages = get_storages([node])
    return all(is_new_tensor(user, storages) for user in node.users)


def is_temporary(node: Node) -> bool:
    """Whether the graph allocates the result of `node`, and only one node can see it."""
    earlier = [each for each in node.graph.nodes if each < node]
    return (
        node.op.startswith("call")
        and len(node.users) == 1
        and is_new_tensor(node, get_storages(earlier))
    )


def list_graph_modules(module: GraphModule) -> list[GraphModule]:
    """`module`, and the subgraphs of its activation checkpoints."""
    subgraphs = [get_checkpointed_graph(module, node) for node in module.graph.nodes]
    return [module, *(each for sub in subgraphs if sub for each in list_graph_modules(sub))]


def get_checkpointed_graph(module: GraphModule, node: Node) -> GraphModule | None:
    if get_call_name(node) != "tag_activation_checkpoint":
        return None
    body: Any = node.args[0]
    return getattr(module, body.target)
