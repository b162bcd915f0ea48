"""Turns activated batch norm layers back into stock PyTorch layers."""

from __future__ import annotations

import copy

import torch
from torch import fx, nn

from inplace_abn._settings import (
    ABSOLUTE_WEIGHT,
    ELU,
    GELU,
    HARDSWISH,
    LEAKY_RELU,
    RAW_WEIGHT,
    RELU,
    RELU6,
    SIGNED_WEIGHT,
    SILU,
    compute_scale,
    make_settings,
)
from inplace_abn.abn import ABN, STATE_NAMES, InPlaceABN, InPlaceABNSync, check_convertible

_BY_RANK = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def _make_stock_layers(layer: ABN) -> nn.Module:
    check_convertible("model", layer, (ABN, InPlaceABN, InPlaceABNSync))
    sizes = (layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
    if isinstance(layer, InPlaceABNSync):
        norm: nn.Module = nn.SyncBatchNorm(*sizes, process_group=layer.group)
    else:
        # Of the stock layers, only SyncBatchNorm takes more than five dimensions.
        norm = _BY_RANK.get(layer.input_rank, nn.SyncBatchNorm)(*sizes)
    for name in STATE_NAMES:
        setattr(norm, name, copy.deepcopy(getattr(layer, name)))
    if isinstance(layer, InPlaceABN) and layer.weight is not None:
        scale = ABSOLUTE_WEIGHT if layer.signed_weight is None else SIGNED_WEIGHT
        with torch.no_grad():
            norm.get_parameter("weight").copy_(compute_scale(layer.weight, scale, layer.eps))

    *_, code, param = make_settings(
        layer.training, layer.eps, RAW_WEIGHT, layer.activation, layer.activation_param
    )
    activations = {
        LEAKY_RELU: nn.LeakyReLU(param),
        ELU: nn.ELU(param),
        RELU: nn.ReLU(),
        RELU6: nn.ReLU6(),
        SILU: nn.SiLU(),
        GELU: nn.GELU(),
        HARDSWISH: nn.Hardswish(),
    }
    layers = nn.Sequential(norm, activations.get(code, nn.Identity())).train(layer.training)
    if not layer.takes_residual:
        return layers
    graph = fx.Graph()
    x, residual = graph.placeholder("x"), graph.placeholder("residual")
    total = graph.call_function(torch.add, (graph.call_module("0", (x,)), residual))
    graph.output(graph.call_module("1", (total,)))
    return fx.GraphModule(layers, graph)


def to_batchnorm(model: nn.Module) -> nn.Module:
    """Return a copy of `model` with each of our layers as nn.Sequential(BatchNorm, activation).

    The BatchNorm class suits the layer's latest input, or the layer that it was made from, and is
    otherwise BatchNorm2d. InPlaceABNSync becomes nn.SyncBatchNorm. A layer whose latest call had a
    residual becomes an fx.GraphModule of the same two layers, which adds it between them.
    """
    layers = (module for module in model.modules() if isinstance(module, ABN))
    # deepcopy takes these as already copied, so a layer that is used twice stays shared.
    return copy.deepcopy(model, {id(layer): _make_stock_layers(layer) for layer in layers})
