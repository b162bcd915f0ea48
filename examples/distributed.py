"""Training with InPlaceABNSync: torchrun --nproc-per-node 2 -m examples.distributed"""

import os

import torch
import torch.distributed as dist
from torch import nn

from inplace_abn import InPlaceABNSync


def main() -> None:
    has_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu_each else "cpu")
    if has_gpu_each:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpu_each else "gloo")
    network = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), InPlaceABNSync(16), nn.Conv2d(16, 1, 1))
    model = nn.parallel.DistributedDataParallel(network.to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    torch.manual_seed(dist.get_rank())
    for step in range(41):
        images = torch.randn(2 + dist.get_rank(), 3, 32, 32, device=device)  # Batches may differ.
        loss = nn.functional.mse_loss(model(images), images.amax(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
