"""Trains a small GRNet to complete ellipsoids of which a part is cut off, and saves a picture."""

from __future__ import annotations

import sys

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks.cubic import sample_surface
from cubic_feature_sampling import sample_grids
from inplace_abn import ABN
from point_cloud_ops import ChamferDistance, Gridding, GriddingReverse

GRID_SIDE = 16
POINT_COUNT = 1024


def make_shapes(batch_size: int) -> tuple[Tensor, Tensor]:
    """The partial clouds, padded with zeros, and the complete ones."""
    complete = sample_surface(batch_size, POINT_COUNT, 0.8, "cpu")
    return complete * (complete[..., 2:] < 0.05), complete


class Completer(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.gridding, self.reverse = Gridding(GRID_SIDE), GriddingReverse(GRID_SIDE)
        self.network = nn.Sequential(
            nn.Conv3d(1, width, 4, 4, bias=False),
            ABN(width),
            nn.Flatten(),
            nn.Linear(64 * width, 64 * width),
            nn.Unflatten(1, (width, 4, 4, 4)),
            nn.ConvTranspose3d(width, width, 2, 2, bias=False),
            ABN(width),
        )
        self.to_grid = nn.ConvTranspose3d(width, 1, 2, 2)
        self.to_offset = nn.Sequential(nn.Linear(8 * width, 32), nn.ReLU(), nn.Linear(32, 3))

    def forward(self, partial: Tensor) -> tuple[Tensor, Tensor]:
        """Return the completed grid's logits, and a point in each of its densest cells."""
        features = self.network(self.to_voxels(partial))
        logits = self.to_grid(features)
        grid = logits[:, 0].sigmoid()
        density = nn.functional.avg_pool3d(nn.functional.pad(grid, (1, 0) * 3), 2, 1)
        cells = density.flatten(1).topk(POINT_COUNT // 2).indices[..., None].expand(-1, -1, 3)
        coarse = self.reverse(grid).gather(1, cells)
        return logits, coarse + 0.1 * self.to_offset(sample_grids(coarse, [features]))

    def to_voxels(self, cloud: Tensor) -> Tensor:
        return self.gridding(cloud).view(-1, 1, *[GRID_SIDE] * 3).clamp(max=1)


def main(path: str, step_count: int = 300) -> float:
    """Return the completed clouds' Chamfer distance over that of the partial ones."""
    torch.manual_seed(0)
    model, chamfer = Completer(), ChamferDistance(ignore_zeros=True)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(step_count):
        partial, complete = make_shapes(8)
        logits, completed = model(partial)
        grid_loss = nn.functional.binary_cross_entropy_with_logits(
            logits, model.to_voxels(complete)
        )
        optimizer.zero_grad()
        (grid_loss + 10 * chamfer(completed, complete)).backward()
        optimizer.step()

    partial, complete = make_shapes(1)
    completed = model.eval()(partial)[1].detach()
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    distances = []
    clouds = {"input": partial, "completed": completed, "ground truth": complete}
    for index, (title, cloud) in enumerate(clouds.items(), 1):
        distances.append(float(chamfer(cloud, complete)))
        points = cloud[0, cloud[0].any(1)]
        axes = figure.add_subplot(1, 3, index, projection="3d")
        axes.scatter(*points.T, c=points[:, 2], s=3, vmin=-0.8, vmax=0.8)
        axes.set(xlim=(-0.8, 0.8), ylim=(-0.8, 0.8), zlim=(-0.8, 0.8), title=title)
        axes.view_init(elev=8)
        axes.set_box_aspect((1, 1, 1), zoom=1.6)
        axes.set_axis_off()
    figure.savefig(path)
    print(f"Chamfer distance: {distances[0]:.4f} for the input, {distances[1]:.4f} completed")
    print(f"Saved {path}")
    return distances[1] / distances[0]


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "complete_shape.png")
