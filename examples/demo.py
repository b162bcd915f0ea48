"""Trains a fused ResNet, and a small model with each operator, beside plain PyTorch."""

import torch

from benchmarks import measure
from examples import fine_tune
from examples.models import TASKS, trainer
from triops.backend import uses_kernels

STEP_COUNT = 40


def main() -> None:
    device, batch_size = ("cuda", 512) if torch.cuda.is_available() else ("cpu", 16)
    backend = f"{device.upper()} kernels" if uses_kernels(torch.device(device)) else "portable form"
    device_name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"Device: {device_name}. Backend: {backend}.\n")
    fine_tune.main()
    for task in TASKS:
        steps = {
            name: trainer(task, name == "triops", batch_size, device)
            for name in ("triops", "plain PyTorch")
        }
        losses = {
            name: [float(step()) for _ in range(STEP_COUNT + 1)] for name, step in steps.items()
        }
        times = measure.time_steps(steps, device, seconds=0.5)
        memory = {name: measure.get_peak_memory(step, device) for name, step in steps.items()}
        print(f"\n{task.title}")
        print(f"{'':15}{'loss, every 10 steps':40}{'ms a step':>10}{'peak MiB':>10}")
        for name in steps:
            curve = "".join(f"{loss:<8.4f}" for loss in losses[name][::10])
            print(f"{name:15}{curve}{times[name] / 1000:10.2f}{memory[name]:10.1f}")


if __name__ == "__main__":
    main()
