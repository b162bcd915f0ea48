"""InPlaceABNSync beside nn.SyncBatchNorm: torchrun --nproc-per-node 2 -m benchmarks.sync"""

from __future__ import annotations

import os
import statistics

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import measure
from inplace_abn import InPlaceABNSync

SHAPES = [(12, 256, 32, 32), (2, 256, 193, 193), (64, 256, 56, 56)]


def make_step(layer: nn.Module, shape: tuple[int, ...]) -> measure.Step:
    x = torch.randn(shape, device="cuda", dtype=torch.float16, requires_grad=True)
    grad, leaves = torch.randn_like(x), [x, *layer.cuda().parameters()]
    alias = torch.ops.aten._unsafe_view.default  # Not a leaf, and not a copy.
    return lambda: torch.autograd.grad(layer(alias(x, shape)), leaves, grad)


def main() -> None:
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    lines = [f"{dist.get_world_size()} processes over {dist.get_backend()}, fp16, wall µs"]
    for shape in SHAPES:
        stock = nn.Sequential(nn.SyncBatchNorm(shape[1]), nn.LeakyReLU(inplace=True))
        steps = [make_step(layer, shape) for layer in (InPlaceABNSync(shape[1]), stock)]
        # A fixed number of calls, because every rank has to make the same ones.
        rounds = [[measure.time_call(step, 20, "cuda") for step in steps] for _ in range(7)]
        ours, theirs = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
        lines.append(f"{shape}: ours {ours:.0f}, nn.SyncBatchNorm and LeakyReLU {theirs:.0f}")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
