"""Trains one ResNet on scikit-learn's handwritten digits: stock, fused, and with save_memory."""

from __future__ import annotations

import copy
import functools
import sys

import timm
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import measure
from inplace_abn import fuse_batchnorm

BATCH_SIZE = 32


def run_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor
) -> Tensor:
    loss = functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def load_batches(side: int, device: str) -> list[tuple[Tensor, Tensor]]:
    pixels, labels = (torch.tensor(each, device=device) for each in load_digits(return_X_y=True))
    images = functional.interpolate(pixels.view(-1, 1, 8, 8) / 8 - 1, side, mode="bilinear")
    images = images.to(torch.get_default_dtype()).expand(-1, 3, -1, -1)
    images = images.contiguous(memory_format=torch.channels_last)
    return list(zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True))


def main(name: str = "", step_count: int = 21, side: int = 0) -> dict[str, list[float]]:
    """`name` is a pretrained model of timm's, to download. Returns the loss curves."""
    device, usual_side = ("cuda", 224) if torch.cuda.is_available() else ("cpu", 64)
    side = side or usual_side
    torch.manual_seed(0)
    stock = timm.create_model(name or "resnet10t", pretrained=bool(name), num_classes=10)
    stock.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    models = {
        "stock": stock,
        "fuse_batchnorm": fuse_batchnorm(copy.deepcopy(stock)),
        "with save_memory": fuse_batchnorm(copy.deepcopy(stock), save_memory=True),
    }
    batches = load_batches(side, device)[:step_count]
    losses, steps = {}, {}
    for form, model in models.items():
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        losses[form] = [float(run_step(model, optimizer, *batch)) for batch in batches]
        steps[form] = functools.partial(run_step, model, optimizer, *batches[0])
    times = measure.time_steps(steps, device, seconds=0.5)

    print(f"{name or 'resnet10t'} on {side}x{side} digits, batch {BATCH_SIZE}")
    print(f"{'':17}{'loss, every 5 steps':40}{'ms a step':>10}{'peak MiB':>10}")
    for form, step in steps.items():
        curve = "".join(f"{loss:<8.4f}" for loss in losses[form][::5])
        memory = measure.get_peak_memory(step, device)
        print(f"{form:17}{curve:40}{times[form] / 1000:10.1f}{memory:10.1f}")
    return losses


if __name__ == "__main__":
    main("".join(sys.argv[1:2]))
