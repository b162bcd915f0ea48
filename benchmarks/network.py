"""Whole steps with activated batch norm: a pre-activation ResNet-50, and a host-bound chain."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.case import NO_READ, Case, format_case_name, make_random_tensor
from inplace_abn import InPlaceABN

Norm = Callable[[int], nn.Module]
CHAIN_LAYERS = 50


def make_stock_norm(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(0.01, inplace=True))


def _make_norm_without_read(channels: int) -> nn.Module:
    return InPlaceABN(channels, keep_input=False)


class Bottleneck(nn.Module):
    def __init__(self, norm: Norm, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.norm = norm(channels)
        self.body = nn.Sequential(
            nn.Conv2d(channels, width, 1, bias=False),
            norm(width),
            nn.Conv2d(width, width, 3, stride, 1, bias=False),
            norm(width),
            nn.Conv2d(width, 4 * width, 1, bias=False),
        )
        reshapes = stride != 1 or channels != 4 * width
        self.projection = (
            nn.Conv2d(channels, 4 * width, 1, stride, bias=False) if reshapes else None
        )
        self.overwrites = norm is not make_stock_norm

    def forward(self, x: Tensor) -> Tensor:
        if self.projection is not None:
            x = self.norm(x)
            return self.body(x).add_(self.projection(x))
        shortcut = x.clone() if self.overwrites else x
        return self.body(self.norm(x)).add_(shortcut)


class PreActResNet50(nn.Module):
    def __init__(self, norm: Norm, channels_last: bool) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.MaxPool2d(3, 2, 1)]
        channels = 64
        for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for block in range(blocks):
                layers.append(
                    Bottleneck(norm, channels, width, 2 if block == 0 and width > 64 else 1)
                )
                channels = 4 * width
        head = (norm(channels), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
        self.layers = nn.Sequential(*layers, *head)
        if channels_last:
            self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type):
            return self.layers(images)


def _make_resnet_case(batch: int, channels_last: bool) -> Case:
    shape = (batch, 3, 224, 224)
    return Case(
        "network",
        "pre-activation ResNet-50, autocast, "
        + format_case_name(shape, torch.float32, channels_last),
        lambda device: [make_random_tensor(shape, torch.float32, channels_last, device)],
        "inplace_abn",
        lambda package: PreActResNet50(package.InPlaceABN, channels_last),
        lambda: PreActResNet50(make_stock_norm, channels_last),
        tolerance=0.05,
        references={NO_READ: lambda: PreActResNet50(_make_norm_without_read, channels_last)},
    )


def _make_chain(norm: Norm) -> nn.Module:
    # An in-place layer can't follow another directly, so both chains have a cheap step between.
    return nn.Sequential(*(each for _ in range(CHAIN_LAYERS) for each in (norm(16), Negate())))


class Negate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return -x


def list_cases(shrink: int) -> Iterator[Case]:
    yield _make_resnet_case(max(128 // shrink, 2), False)
    yield _make_resnet_case(max(128 // shrink, 2), True)
    yield _make_resnet_case(max(32 // shrink, 2), True)
    yield Case(
        "host",
        f"{CHAIN_LAYERS} layers on 8x16x8x8 fp32, each followed by a negation",
        lambda device: [torch.randn(8, 16, 8, 8, device=device, requires_grad=True)],
        "inplace_abn",
        lambda package: _make_chain(package.InPlaceABN),
        lambda: _make_chain(make_stock_norm),
        tolerance=0.05,
        references={
            NO_READ: lambda: _make_chain(_make_norm_without_read),
            "negations alone": lambda: _make_chain(lambda _: nn.Sequential()),
        },
    )
