"""The Chamfer distance between two batches of point clouds."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from point_cloud_ops._autograd import run_chamfer
from point_cloud_ops._validation import validate_clouds, validate_integers
from triops import backend
from triops.validation import make_argument_error

__all__ = ["ChamferDistance", "NearestNeighbors", "chamfer_distance"]


class NearestNeighbors(NamedTuple):
    dist1: Tensor  # (B, N): the squared distance to the nearest point of xyz2
    dist2: Tensor  # (B, M)
    idx1: Tensor  # (B, N), int32: that point's index, or -1
    idx2: Tensor  # (B, M)


def _validate_lengths(name: str, lengths: Tensor | None, points: Tensor) -> Tensor | None:
    if lengths is None:
        return None
    lengths = validate_integers(name, lengths, points.shape[:1], torch.int64)
    # On a GPU the check would wait, so there a length is clamped.
    if lengths.is_cpu and backend.select_backend(points) in (backend.EAGER, backend.PORTABLE):
        invalid = lengths[(lengths < 0) | (lengths > points.shape[1])]
        if len(invalid):
            raise make_argument_error(name, f"values from 0 to {points.shape[1]}", int(invalid[0]))
    return lengths.to(points.device)


def chamfer_distance(
    xyz1: Tensor,  # (B, N, 3)
    xyz2: Tensor,  # (B, M, 3)
    lengths1: Tensor | None = None,  # (B,)
    lengths2: Tensor | None = None,  # (B,)
) -> NearestNeighbors:
    """For each point, return the squared distance to its nearest neighbor in the other cloud.

    It is exact, and a tie takes the lowest index. Points from a cloud's length on are padding: they
    have a distance of 0, an index of -1 and no gradient, and are no one's neighbor.
    """
    xyz1, xyz2 = validate_clouds(("xyz1", "xyz2"), xyz1, xyz2)
    lengths1 = _validate_lengths("lengths1", lengths1, xyz1)
    lengths2 = _validate_lengths("lengths2", lengths2, xyz2)
    return NearestNeighbors(*run_chamfer(xyz1, xyz2, lengths1, lengths2, False))


class ChamferDistance(nn.Module):
    """The mean squared distance from each cloud to the other, summed over both directions.

    Args:
        ignore_zeros: Leaves out the points whose coordinates sum to zero. As in GRNet, it applies
            only to a batch of one.
    """

    def __init__(self, ignore_zeros: bool = False) -> None:
        super().__init__()
        self.ignore_zeros = ignore_zeros

    def forward(self, xyz1: Tensor, xyz2: Tensor) -> Tensor:
        """Take (B, N, 3) and (B, M, 3), and return a scalar."""
        xyz1, xyz2 = validate_clouds(("xyz1", "xyz2"), xyz1, xyz2)
        skips_zero_sum = bool(self.ignore_zeros and xyz1.shape[0] == 1)
        dist1, dist2, idx1, idx2 = run_chamfer(xyz1, xyz2, None, None, skips_zero_sum)
        if skips_zero_sum:
            return dist1.sum() / (idx1 >= 0).sum() + dist2.sum() / (idx2 >= 0).sum()
        return dist1.mean() + dist2.mean()
