"""A small learning task for each operator, on made-up data, with ours or with plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.cubic import plain_sample
from benchmarks.prroi import plain_pool
from cubic_feature_sampling import CubicFeatureSampling
from inplace_abn import InPlaceABN
from prroi_pool import PrRoIPool2D


class Task(nn.Module):
    """Holds its own batch. Calling it gives the loss."""

    title: str


class StripeClassifier(Task):
    title = "in-place ABN: tell the direction of noisy stripes"

    def __init__(self, ours: bool, batch: int) -> None:
        super().__init__()
        labels = torch.arange(batch) % 4
        angles = labels.view(-1, 1, 1, 1) * torch.pi / 4
        steps = torch.arange(48.0)
        waves = (
            steps * angles.cos() + steps[:, None] * angles.sin() + 6 * torch.rand(batch, 1, 1, 1)
        ).sin()
        self.images, self.labels = nn.Buffer(waves + 2 * torch.randn_like(waves)), nn.Buffer(labels)
        layers: list[nn.Module] = []
        for before, kernel in ((1, 5), (32, 1), (32, 1), (32, 1)):
            layers.append(nn.Conv2d(before, 32, kernel, padding="same", bias=False))
            layers += [InPlaceABN(32)] if ours else [nn.BatchNorm2d(32), nn.LeakyReLU(inplace=True)]
        self.network = nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)
        )

    def forward(self) -> Tensor:
        return functional.cross_entropy(self.network(self.images), self.labels)


class OverlapPredictor(Task):
    title = "PrRoI pooling: predict how much a box overlaps a bright square"

    def __init__(self, ours: bool, batch: int) -> None:
        super().__init__()
        corners = torch.randint(4, 20, (batch, 1, 2)).float()
        steps = torch.arange(36.0)
        inside = (steps >= corners.mT) & (steps <= corners.mT + 12)
        images = (inside[:, 1, :, None] & inside[:, 0, None]).float()[:, None]
        starts = corners + 4 * torch.randn(batch, 32, 2)
        shared = (12 - (starts - corners).abs()).clamp(min=0).prod(-1)
        index = torch.arange(batch).view(-1, 1, 1).expand(-1, 32, 1)
        self.images = nn.Buffer(images + 0.3 * torch.randn_like(images))
        self.rois = nn.Buffer(torch.cat([index, starts, starts + 12], -1).flatten(0, 1))
        self.overlaps = nn.Buffer((shared / (288 - shared)).flatten())
        self.backbone = nn.Sequential(nn.Conv2d(1, 64, 3, padding=1), nn.ReLU(inplace=True))
        self.pool: Callable[[Tensor, Tensor], Tensor]
        self.pool = (
            PrRoIPool2D(5, 5, 1.0) if ours else lambda features, rois: plain_pool(features, rois, 5)
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(64 * 25, 1), nn.Sigmoid(), nn.Flatten(0))

    def forward(self) -> Tensor:
        pooled = self.pool(self.backbone(self.images), self.rois)
        return functional.mse_loss(self.head(pooled / 8), self.overlaps)


class PointRefiner(Task):
    title = "cubic sampling: move noisy points back onto a sphere, as GRNet refines a cloud"

    def __init__(self, ours: bool, batch: int) -> None:
        super().__init__()
        radii = torch.empty(batch, 1, 1).uniform_(0.4, 0.8)
        clean = functional.normalize(torch.randn(batch, 1024, 3), dim=-1) * radii
        self.clean, self.noisy = (
            nn.Buffer(clean),
            nn.Buffer(clean * (1 + 0.15 * torch.randn(batch, 1024, 1))),
        )
        vertices = torch.cartesian_prod(*[torch.arange(16) / 8 - 1] * 3)
        distances = (vertices.norm(dim=-1) - radii[:, 0]).clamp(-0.3, 0.3)
        self.volumes = nn.Buffer(distances.view(batch, 1, 16, 16, 16) * 4)
        self.encoder = nn.Conv3d(1, 32, 1)
        self.sample: Callable[[Tensor, Tensor], Tensor] = (
            CubicFeatureSampling() if ours else plain_sample
        )
        self.head = nn.Sequential(nn.Flatten(2), nn.Linear(8 * 32, 1))

    def forward(self) -> Tensor:
        shift = self.head(self.sample(self.noisy, self.encoder(self.volumes))) / 16
        refined = self.noisy + shift * functional.normalize(self.noisy, dim=-1)
        return 100 * functional.mse_loss(refined, self.clean)


TASKS = (StripeClassifier, OverlapPredictor, PointRefiner)


def trainer(
    kind: Callable[[bool, int], Task], ours: bool, batch: int, device: str
) -> Callable[[], Tensor]:
    """A function that takes one training step and returns the loss. Both twins start alike."""
    torch.manual_seed(0)
    task = kind(ours, batch).to(device)
    optimizer = torch.optim.Adam(task.parameters(), 5e-3)

    def step() -> Tensor:
        loss = task()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
