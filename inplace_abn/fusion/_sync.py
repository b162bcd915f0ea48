"""Lets Dynamo capture nn.SyncBatchNorm as one node, which the pass treats as a batch norm."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from inplace_abn._fused_calls import is_fused_call_active
from inplace_abn.functions import batch_norm_act
from inplace_abn.group import resolve_group
from triops._torch_compat import is_fake_tensor

# By key, because a graph's arguments can't be modules or process groups.
_layers: weakref.WeakValueDictionary[str, nn.SyncBatchNorm] = weakref.WeakValueDictionary()


def get_layer_group(layer_key: str) -> dist.ProcessGroup | None:
    return resolve_group(_layers[layer_key].process_group)


def sync_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    layer_key: str,
) -> Tensor:
    """functional.batch_norm over the process group of a layer."""
    group = None if is_fake_tensor(x) else get_layer_group(layer_key)
    vectors = (weight, bias, running_mean, running_var)
    return batch_norm_act(x, *vectors, training, momentum, eps, "identity", group=group)


class _SyncForward:
    """The `forward` of one nn.SyncBatchNorm. A copy or a pickle of the layer gets the stock one."""

    def __init__(self, layer: nn.SyncBatchNorm) -> None:
        self.layer, self.layer_key = layer, str(id(layer))
        _layers[self.layer_key] = layer

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.layer, "forward")

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer
        if (
            not (layer.training and dist.is_available() and dist.is_initialized())
            or layer.momentum is None
            or (torch.compiler.is_compiling() and not is_fused_call_active())
        ):
            return nn.SyncBatchNorm.forward(layer, input)
        running = layer.running_mean, layer.running_var
        if not layer.track_running_stats:
            running = None, None
        elif layer.num_batches_tracked is not None:
            layer.num_batches_tracked.add_(1)
        return sync_batch_norm(
            input,
            running[0],
            running[1],
            layer.weight,
            layer.bias,
            True,
            layer.momentum,
            layer.eps,
            self.layer_key,
        )


def override_sync_layers(model: nn.Module) -> list[nn.SyncBatchNorm]:
    """Return the layers that had their stock `forward` until now."""
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.SyncBatchNorm)
        and getattr(layer.forward, "__func__", None) is nn.SyncBatchNorm.forward
    ]
    torch.compiler.allow_in_graph(sync_batch_norm)
    for layer in layers:
        layer.forward = _SyncForward(layer)  # type: ignore[method-assign]
    return layers
