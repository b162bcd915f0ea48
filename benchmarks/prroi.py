"""Rows of precise RoI pooling. The plain baseline is two einsums with dense weights."""

from __future__ import annotations

import importlib.util
import math
import random
from collections.abc import Iterator

import torch
from torch import Tensor, float16, float32

from benchmarks.case import (
    DTYPE_NAMES,
    Case,
    Operation,
    format_case_name,
    get_tolerance,
    make_random_tensor,
)
from prroi_pool import prroi_pool2d


def _compute_weights(start: Tensor, end: Tensor, bins: int, size: int) -> Tensor:
    length = ((end - start) / bins)[..., None]
    edges = start[..., None] + length * torch.arange(bins + 1, device=start.device)
    offsets = (edges[..., None] - torch.arange(size, device=start.device)).clamp(-1, 1)
    return (offsets - offsets * offsets.abs() / 2).diff(dim=-2) / length[..., None]


def plain_pool(features: Tensor, rois: Tensor, bins: int) -> Tensor:
    """It relies on each image having the same number of RoIs, in the order of the images."""
    images, _, height, width = features.shape
    _, x1, y1, x2, y2 = rois.view(images, -1, 5).unbind(-1)
    along_y = _compute_weights(y1, y2, bins, height).to(features.dtype)
    along_x = _compute_weights(x1, x2, bins, width).to(features.dtype)
    lines = torch.einsum("bnph,bchw->bnpcw", along_y, features)
    return torch.einsum("bnpcw,bnqw->bncpq", lines, along_x).flatten(0, 1).contiguous()


def _roi_align(bins: int) -> Operation | None:
    if importlib.util.find_spec("torchvision") is None:
        return None
    from torchvision.ops import roi_align

    return lambda features, rois: roi_align(features, rois.detach().to(features.dtype), bins)


def make_case(
    group: str,
    client: str,
    shape: tuple[int, ...],
    per_image: int,
    sides: tuple[float, float],
    bins: int,
    gradients: str = "features",
    dtype: torch.dtype = float32,
    channels_last: bool = False,
    shuffled: bool = False,
) -> Case:
    """`gradients` is "features", "boxes", "both" or "no"."""
    count = shape[0] * per_image

    def inputs(device: str) -> list[Tensor]:
        limits = torch.tensor([shape[3], shape[2]])
        sizes = torch.empty(count, 2).uniform_(*sides).minimum(limits)
        corners = torch.rand(count, 2) * (limits - sizes)
        index = (torch.randperm(count) if shuffled else torch.arange(count))[:, None] // per_image
        rois = torch.cat([index, corners, corners + sizes], 1).to(
            device, torch.promote_types(dtype, float32)
        )
        features = make_random_tensor(shape, dtype, channels_last, device)
        return [
            features.requires_grad_(gradients in ("features", "both")),
            rois.requires_grad_(gradients in ("boxes", "both")),
        ]

    def plain(features: Tensor, rois: Tensor) -> Tensor:
        if not shuffled:
            return plain_pool(features, rois, bins)
        order = rois[:, 0].argsort()
        return plain_pool(features, rois[order], bins)[order.argsort()]

    one_way = (math.prod(shape) + count * shape[1] * bins**2) * dtype.itemsize
    notes = (
        f"{count} RoIs",
        f"{bins}x{bins}",
        "" if gradients == "features" else f"{gradients} gradient",
    )
    return Case(
        group,
        f"{client} {format_case_name(shape, dtype, channels_last, *notes)}".strip(),
        inputs,
        "prroi_pool",
        lambda package: package.PrRoIPool2D(bins, bins, 1.0),
        lambda: plain,
        (one_way, one_way * (1 if gradients == "no" else 2)),
        gradients != "no",
        get_tolerance(dtype),
        lambda: lambda features, rois: prroi_pool2d(features, rois, bins, bins, 1.0),
        {} if gradients == "boxes" else {"roi_align": lambda: _roi_align(bins)},
    )


def list_cases(shrink: int) -> Iterator[Case]:
    def shrink_shape(*shape: int) -> tuple[int, ...]:
        return (max(shape[0] // shrink, 1), *shape[1:])

    detection = (2, 256, 200, 304)
    yield make_case("prroi", "ATOM", shrink_shape(64, 256, 36, 36), 16, (4, 14), 5)
    yield make_case("prroi", "ATOM", shrink_shape(64, 256, 18, 18), 16, (2, 7), 3)
    yield make_case("prroi", "PrDiMP", shrink_shape(30, 256, 36, 36), 128, (4, 12), 5)
    yield make_case("prroi", "AiATrack", shrink_shape(15, 256, 20, 20), 16, (3, 8), 4)
    yield make_case("prroi", "DiMP filter", shrink_shape(30, 512, 18, 18), 1, (2, 7), 4)
    yield make_case("prroi", "UPerNet", (2, 2048, 32, 32), 1, (32, 32), 1)
    yield make_case("prroi", "UPerNet", (2, 2048, 32, 32), 1, (32, 32), 6)
    yield make_case(
        "prroi", "detection", detection, 512 // shrink, (7, 28), 7, "both", shuffled=True
    )
    yield make_case("prroi", "tracking", (1, 256, 36, 36), 10, (4, 14), 5, "boxes")
    yield make_case(
        "prroi-more",
        "MixFormer",
        shrink_shape(32, 384, 20, 20),
        1,
        (4, 12),
        4,
        "no",
        channels_last=True,
    )
    yield make_case(
        "prroi-more", "ATOM", shrink_shape(64, 256, 36, 36), 16, (4, 14), 5, dtype=float16
    )
    yield make_case(
        "prroi-more", "ATOM", shrink_shape(64, 256, 36, 36), 16, (4, 14), 5, channels_last=True
    )
    yield make_case("prroi-more", "many images", shrink_shape(2048, 8, 36, 36), 64, (4, 14), 2)
    yield make_case("prroi-more", "whole map", detection, 1, (304, 304), 1)
    yield make_case("prroi-more", "UPerNet", (2, 2048, 32, 32), 1, (32, 32), 1, channels_last=True)
    yield make_case("prroi-more", "photograph", (1, 3, 1024, 1024), 1, (1024, 1024), 1, "boxes")
    yield make_case("prroi-few-channels", "", (40, 2, 20, 20), 100, (5, 15), 1, "both")
    for per_image in (512, 5120):
        yield make_case(
            "prroi-more", "detection", detection, per_image // shrink, (7, 28), 7, shuffled=True
        )


def make_random_case(rng: random.Random, size: float) -> Case:
    """A shape of about `size` times a usual one."""
    height, width, bins = rng.randint(5, 80), rng.randint(5, 80), rng.randint(1, 9)
    channels = rng.choice([rng.randint(1, 40), 8 * rng.randint(2, 48)])
    per_image = round(2 ** rng.uniform(0, 7))
    images = max(round(2e7 * size / (channels * (height + per_image * bins) * width)), 1)
    longest = rng.uniform(2, min(height, width))
    return make_case(
        "random-prroi",
        "",
        (images, channels, height, width),
        per_image,
        (longest / 3, longest),
        bins,
        rng.choice(["features", "features", "boxes", "both", "no"]),
        rng.choice(list(DTYPE_NAMES)),
        rng.random() < 0.5,
    )
