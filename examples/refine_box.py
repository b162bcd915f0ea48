"""Follows a face from one frame to the next by gradient ascent on its box, and saves the picture.

The photograph is the US Navy's portrait of Grace Hopper, in the public domain, which comes with
matplotlib. The second frame is the first, zoomed, shifted and with noise.
"""

from __future__ import annotations

import sys

import torch
from matplotlib import cbook, image
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor
from torch.nn import functional

from prroi_pool import prroi_pool2d

FACE = torch.tensor([170.0, 110.0, 360.0, 330.0])  # x1, y1, x2, y2
ZOOM, SHIFT = 0.8, torch.tensor([85.0, 70.0])


def next_frame(frame: Tensor) -> Tensor:
    height, width = frame.shape[2:]
    pixels = torch.stack(torch.meshgrid(*map(torch.arange, (width, height)), indexing="xy"), -1)
    sources = (pixels - SHIFT) / ZOOM / torch.tensor([width - 1, height - 1]) * 2 - 1
    moved = functional.grid_sample(frame, sources[None], padding_mode="border", align_corners=True)
    return (moved + 0.05 * torch.randn_like(moved)).clamp(0, 1)


def describe(frame: Tensor, box: Tensor, bins: int) -> Tensor:
    """The box's colours in bins x bins, as a unit vector."""
    pooled = prroi_pool2d(frame, [box[None]], bins, bins, 1.0).flatten()
    return functional.normalize(pooled - pooled.mean(), dim=0)


def refine(first: Tensor, second: Tensor) -> Tensor:
    box = FACE.clone().requires_grad_()
    # Large bins see far, and small ones see sharply.
    for bins, step in ((3, 2.0), (6, 1.0), (12, 0.3)):
        template = describe(first, FACE, bins)
        optimizer = torch.optim.Adam([box], step, maximize=True)
        for _ in range(60):
            optimizer.zero_grad()
            (describe(second, box, bins) @ template).backward()
            optimizer.step()
    return box.detach()


def overlap(a: Tensor, b: Tensor) -> float:
    shared = (a[2:].minimum(b[2:]) - a[:2].maximum(b[:2])).clamp(min=0).prod()
    return float(shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared))


def draw(frames: list[tuple[Tensor, dict[str, Tensor]]], path: str) -> None:
    figure = Figure(figsize=(7, 4.2), layout="tight")
    for axes, (frame, boxes) in zip(figure.subplots(1, len(frames)), frames, strict=True):
        axes.imshow(frame[0].permute(1, 2, 0))
        for color, (label, box) in zip(("orange", "lime"), boxes.items(), strict=False):
            x1, y1, x2, y2 = box.tolist()
            axes.add_patch(
                Rectangle(
                    (x1, y1), x2 - x1, y2 - y1, fill=False, color=color, linewidth=2, label=label
                )
            )
        axes.legend(loc="lower left")
        axes.axis("off")
    figure.savefig(path)


def main(path: str = "refined_box.png") -> float:
    torch.manual_seed(0)
    photograph = image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    first = torch.tensor(photograph).permute(2, 0, 1)[None] / 255
    second, truth = next_frame(first), FACE * ZOOM + SHIFT.repeat(2)
    box = refine(first, second)
    draw([(first, {"target": FACE}), (second, {"start": FACE, "refined": box})], path)
    before, after = overlap(FACE, truth), overlap(box, truth)
    print(f"IoU with the true box: {before:.2f} before, {after:.2f} after. Saved {path}.")
    return after


if __name__ == "__main__":
    main(*sys.argv[1:])
