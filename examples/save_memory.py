"""A training step of the same ResNet-50 with BatchNorm and with in-place ABN: time and memory."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn

from benchmarks import measure
from benchmarks.network import PreActResNet50, make_stock_norm
from inplace_abn import InPlaceABN


def step(model: nn.Module, images: Tensor) -> None:
    model(images).square().mean().backward()


def main(batch: int = 0) -> dict[str, float]:
    device, usual_batch = ("cuda", 64) if torch.cuda.is_available() else ("cpu", 4)
    images = torch.randn(batch or usual_batch, 3, 224, 224, device=device)
    steps = {}
    for name, norm in (("BatchNorm and LeakyReLU", make_stock_norm), ("InPlaceABN", InPlaceABN)):
        layers = PreActResNet50(norm, channels_last=False).layers  # In float32, without autocast.
        steps[name] = functools.partial(step, layers.to(device), images)
    times = measure.time_steps(steps, device, seconds=1.0)
    memory = {name: measure.get_peak_memory(each, device) for name, each in steps.items()}

    print(f"{f'batch {len(images)}, {device}':25}{'ms a step':>10}{'peak MiB':>10}")
    for name in steps:
        print(f"{name:25}{times[name] / 1000:10.1f}{memory[name]:10.0f}")
    return memory


if __name__ == "__main__":
    main()
