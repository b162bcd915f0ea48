"""Rows of activated batch norm. The plain baseline is BatchNorm and an in-place activation."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, nn

import inplace_abn
from benchmarks.case import (
    DTYPE_NAMES,
    NO_READ,
    Case,
    format_case_name,
    get_tolerance,
    make_random_tensor,
)

CLIENT_SHAPES = [
    (128, 64, 56, 56),  # TResNet
    (64, 64, 112, 112),  # ResNet
    (64, 256, 56, 56),
    (64, 512, 28, 28),
    (64, 1024, 14, 14),
    (64, 2048, 7, 7),
    (2, 256, 193, 193),  # segmentation
    (12, 256, 32, 32),  # DeepLabV3
    (1, 8, 48, 128, 160),  # MVSNet
    (4096, 1024),  # a RoI head
]
_STOCK = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "leaky_relu": lambda: nn.LeakyReLU(inplace=True),
    "elu": lambda: nn.ELU(inplace=True),
    "identity": nn.Identity,
    "relu": lambda: nn.ReLU(inplace=True),
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "hardswish": nn.Hardswish,
}


class _ThroughFunction(nn.Module):
    """Passes a layer's tensors to inplace_abn(), as a client's own layer does."""

    def __init__(self, layer: inplace_abn.ABN) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        return inplace_abn.inplace_abn(
            x,
            layer.weight,
            layer.bias,
            layer.running_mean,
            layer.running_var,
            layer.training,
            activation=layer.activation,
            activation_param=layer.activation_param,
        )


class _InFloat64(nn.Module):
    """On a CPU, BatchNorm's float32 sums over millions of values are off by more than 0.1%."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.double()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*(each.double() for each in inputs)).to(inputs[0].dtype)


class _StockLayer(nn.Module):
    def __init__(self, norm: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.norm, self.activation = norm, activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.norm(x)
        return self.activation(x if residual is None else x.add_(residual))


def make_case(
    group: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    channels_last: bool = False,
    activation: str = "leaky_relu",
    mode: str = "",
    has_residual: bool = False,
) -> Case:
    """`mode` is "" (training), "forward" (its first half), "eval" or "frozen" (eval, backward)."""

    def configure(model: nn.Module) -> nn.Module:
        model.train(mode in ("", "forward")).requires_grad_(mode == "")
        return model.double() if dtype == torch.float64 else model

    in_place = activation in ("leaky_relu", "elu", "identity") and not has_residual

    def library(package: ModuleType, **options: Any) -> Any:
        kind = package.InPlaceABN if in_place else package.ABN
        param = 1.0 if activation == "elu" else 0.01
        return configure(kind(shape[1], activation=activation, activation_param=param, **options))

    def plain() -> nn.Module:
        return configure(_StockLayer(_STOCK[len(shape)](shape[1]), _ACTIVATIONS[activation]()))

    size = math.prod(shape) * dtype.itemsize
    backward = mode in ("", "frozen")
    notes = ("" if activation == "leaky_relu" else activation, "residual" * has_residual, mode)
    return Case(
        group,
        format_case_name(shape, dtype, channels_last, *notes),
        lambda device: [
            make_random_tensor(shape, dtype, channels_last, device).requires_grad_(backward)
            for _ in range(1 + has_residual)
        ],
        "inplace_abn",
        library,
        plain,
        ((2 + has_residual) * size, (2 + has_residual + backward * (3 + has_residual)) * size),
        backward,
        get_tolerance(dtype),
        lambda: _ThroughFunction(library(inplace_abn)) if in_place else None,
        {NO_READ: lambda: library(inplace_abn, keep_input=False)} if in_place and not mode else {},
        ground_truth=lambda: _InFloat64(plain()) if dtype == float32 else None,
    )


def list_cases(shrink: int) -> Iterator[Case]:
    def shrink_shape(*shape: int) -> tuple[int, ...]:
        return (max(shape[0] // shrink, 1), *shape[1:])

    for shape in CLIENT_SHAPES:
        yield make_case("abn", shrink_shape(*shape), float32)
        yield make_case("abn", shrink_shape(*shape), float16)
        if len(shape) > 2:
            yield make_case("abn-channels-last", shrink_shape(*shape), float16, True)
    # ResNet-50's block outputs, and layers of EfficientNet-B0 and MobileNetV3.
    for channels, side in ((256, 56), (512, 28), (1024, 14), (2048, 7)):
        shape = shrink_shape(128, channels, side, side)
        yield make_case("abn-fused", shape, bfloat16, True, "relu", has_residual=True)
    shape = shrink_shape(128, 512, 28, 28)
    yield make_case("abn-fused", shape, bfloat16, False, "relu", has_residual=True)
    for channels, side, activation in (
        (144, 56, "silu"),
        (240, 28, "silu"),
        (672, 14, "silu"),
        (240, 28, "gelu"),
        (480, 14, "hardswish"),
    ):
        shape = shrink_shape(128, channels, side, side)
        yield make_case("abn-fused", shape, bfloat16, True, activation)
    yield make_case("abn-more", (1, 512, 192, 256), float32, mode="eval")
    yield make_case("abn-more", shrink_shape(32, 256, 28, 28), float32)
    yield make_case("abn-more", shrink_shape(32, 256, 28, 28), float32, True)
    yield make_case("abn-more", shrink_shape(64, 256, 56, 56), bfloat16, True)
    yield make_case("abn-more", shrink_shape(64, 256, 56, 56), float16, activation="relu")
    yield make_case("abn-more", shrink_shape(64, 512, 28, 28), float16, True, "relu")
    yield make_case("abn-more", shrink_shape(64, 512, 28, 28), float32, activation="elu")
    yield make_case("abn-more", shrink_shape(64, 512, 28, 28), bfloat16, activation="identity")
    yield make_case("abn-more", shrink_shape(8, 256, 97, 97), bfloat16)
    yield make_case("abn-more", shrink_shape(8, 256, 97, 97), float16, True, mode="frozen")
    yield make_case("abn-more", shrink_shape(256, 2048, 1, 1), float16)
    yield make_case("abn-more", (2, 3, 1024, 2048), float32)


def make_random_case(rng: random.Random, size: float) -> Case:
    """A shape of about `size` times a usual one."""
    rank = rng.choice([0, 1, 2, 2, 2, 3])
    sides = [rng.randint(1, (0, 900, 90, 24)[rank]) for _ in range(rank)]
    channels = rng.choice([rng.randint(1, 40), 8 * rng.randint(1, 64), 2 ** rng.randint(4, 11)])
    batch = max(round(2e7 * size / (channels * math.prod(sides))), 4)
    return make_case(
        "random-abn",
        (batch, channels, *sides),
        rng.choice(list(DTYPE_NAMES)),
        bool(sides) and rng.random() < 0.5,
        rng.choice(["leaky_relu", "relu", *_ACTIVATIONS]),
        rng.choice(["", "", "", "forward", "eval", "frozen"]),
        rng.random() < 0.25,
    )
