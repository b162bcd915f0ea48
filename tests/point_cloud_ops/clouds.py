"""Clouds that stress the nearest-neighbor search, and its comparison with brute force."""

import torch

from point_cloud_ops import chamfer_distance
from tests import references
from tests.support import assert_close, to_float64_leaf, to_layout


def _add_outlier(points):
    points[:, points.shape[1] // 2] = 1e6
    return points


def _pad_with_zeros(points):
    points[:, points.shape[1] // 4 :] = 0
    return points


# From normal samples, and the index of the side.
DISTRIBUTIONS = {
    "volume": lambda points, side: points,
    "surface": lambda points, side: points / points.norm(dim=2, keepdim=True),
    "far apart": lambda points, side: points + 50 * side,
    "zero-padded": lambda points, side: _pad_with_zeros(points),
    "one outlier": lambda points, side: _add_outlier(points),
    "ties on a lattice": lambda points, side: (2 * points).round() + side / 2,
    "identical points": lambda points, side: points * 0 + side,
    "a line": lambda points, side: points[..., :1] * torch.tensor([0, 1, 0]),
}
both_precisions = (torch.float32, torch.float64)


def compare_chamfer(device, dtype, sizes, distribution="volume", layout="contiguous"):
    """`sizes` is the batch size and both point counts."""
    clouds = [
        DISTRIBUTIONS[distribution](torch.randn(sizes[0], sizes[1 + side], 3), side)
        .to(device, dtype)
        .requires_grad_()
        for side in (0, 1)
    ]
    results = chamfer_distance(*(to_layout(cloud, layout) for cloud in clouds))
    grads = [torch.randn(distances.shape).to(distances) for distances in results[:2]]
    torch.autograd.backward(results[:2], grads)

    leaves = [to_float64_leaf(cloud) for cloud in clouds]
    for own, other in ((0, 1), (1, 0)):
        expected, expected_indexes = references.chamfer(leaves[own], leaves[other])
        indexes = results[2 + own].cpu().long()
        neighbors = leaves[other].gather(1, indexes[..., None].expand(-1, -1, 3))
        distances = (leaves[own] - neighbors).square().sum(2)
        # Between different distances that round alike, either neighbor is right.
        tolerance = 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(distances, expected, rtol=tolerance, atol=0)
        torch.testing.assert_close(results[own].cpu().double(), expected, rtol=tolerance, atol=0)
        assert (indexes == expected_indexes)[distances == expected].all()
        distances.backward(to_float64_leaf(grads[own]))
    for cloud, leaf in zip(clouds, leaves, strict=True):
        assert_close(cloud.grad, leaf.grad)
