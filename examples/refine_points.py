"""Trains a point refiner in the style of GRNet, which moves noisy points back onto their surface.

The cloud becomes a grid, a 3-D network turns that into features at three scales, each point samples
all three, and an MLP predicts its offset. The surfaces are random ellipsoids.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from cubic_feature_sampling import sample_grids
from inplace_abn import InPlaceABN

SIDE = 16
CHANNELS = (8, 16, 16)


def occupancy(points: Tensor) -> Tensor:
    """How many points lie nearest to each vertex: (B, 1, SIDE, SIDE, SIDE)."""
    x, y, z = ((points + 1) * SIDE / 2).round().long().clamp(0, SIDE - 1).unbind(-1)
    grid = points.new_zeros(len(points), SIDE**3)
    grid.scatter_add_(1, (x * SIDE + y) * SIDE + z, torch.ones_like(points[..., 0]))
    return grid.view(-1, 1, SIDE, SIDE, SIDE)


class Refiner(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv3d(before, after, 3, stride, 1, bias=False), InPlaceABN(after))
            for before, after, stride in zip((1, *CHANNELS), CHANNELS, (1, 2, 2), strict=False)
        )
        self.head = nn.Sequential(nn.Linear(8 * sum(CHANNELS) + 3, 64), nn.ReLU(), nn.Linear(64, 3))

    def forward(self, points: Tensor) -> Tensor:
        grids = [occupancy(points)]
        for stage in self.stages:
            grids.append(stage(grids[-1]))
        within_cell = ((points + 1) * SIDE / 2).frac() - 0.5
        features = torch.cat([sample_grids(points, grids[1:]), 4 * within_cell], dim=-1)
        return points + self.head(features) / SIDE


def noisy_ellipsoids(clouds: int, device: str) -> tuple[Tensor, Tensor]:
    """Points (B, 1024, 3), and the radii (B, 1, 3) of the surfaces that they were on."""
    radii = torch.empty(clouds, 1, 3, device=device).uniform_(0.4, 0.8)
    clean = functional.normalize(torch.randn(clouds, 1024, 3, device=device), dim=-1) * radii
    return clean + 0.06 * torch.randn_like(clean), radii


def distance(points: Tensor, radii: Tensor) -> Tensor:
    """The mean distance to the surface, along the ray from its centre."""
    return (points.norm(dim=-1) * (1 - 1 / (points / radii).norm(dim=-1))).abs().mean()


def main(steps: int = 300) -> float:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Refiner().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(steps):
        points, radii = noisy_ellipsoids(8, device)
        loss = distance(model(points), radii)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step:3}: distance {loss.item():.4f}")

    points, radii = noisy_ellipsoids(32, device)
    with torch.no_grad():
        before, after = distance(points, radii), distance(model.eval()(points), radii)
    print(f"On new clouds, the distance to the surface falls from {before:.4f} to {after:.4f}.")
    return float(after / before)


if __name__ == "__main__":
    main()
