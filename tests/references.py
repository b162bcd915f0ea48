"""Slow references that share no code and no formula with the library. All take float64."""

import itertools
import math

import torch
from torch.nn import functional


def cubic(points, grid, neighborhood_size):
    """A plain loop over points, in grid units, and their neighbors."""
    batch_size, channels, *sizes = grid.shape
    indices = []
    for cloud, point in itertools.product(range(batch_size), range(points.shape[1])):
        cells = [
            math.floor(p) if math.isfinite(p) else -(10**9) for p in points[cloud, point].tolist()
        ]
        for vertex in itertools.product(
            *(range(c - neighborhood_size + 1, c + neighborhood_size + 1) for c in cells)
        ):
            x, y, z = vertex
            inside = all(0 <= at < side for at, side in zip(vertex, sizes, strict=True))
            indices.append(((cloud * sizes[0] + x) * sizes[1] + y) * sizes[2] + z if inside else -1)
    table = torch.cat([grid.movedim(1, -1).flatten(0, 3), grid.new_zeros(1, channels)])
    rows = table[torch.tensor(indices, dtype=torch.int64)]
    return rows.view(batch_size, points.shape[1], 8 * neighborhood_size**3, channels)


def _make_midpoint_rule(start, end, bins, size):
    """Nodes and weights that are exact for a function that is linear between integers."""
    nodes, weights, bin_indices = [], [], []
    for index in range(bins):
        low, high = (start + (end - start) * step / bins for step in (index, index + 1))
        integers = range(max(math.floor(low.item()) + 1, -1), min(math.ceil(high.item()), size + 1))
        breakpoints = torch.stack([low, *(low.new_tensor(at) for at in integers), high])
        nodes.append((breakpoints[1:] + breakpoints[:-1]) / 2)
        weights.append(breakpoints.diff() / (high - low))
        bin_indices += [index] * (len(breakpoints) - 1)
    return torch.cat(nodes), functional.one_hot(torch.tensor(bin_indices), bins).T * torch.cat(
        weights
    )


def prroi(features, rois, height, width, scale):
    """Quadrature of the interpolant that grid_sample gives."""
    _, channels, rows, columns = features.shape
    images = functional.pad(features, (1, 1, 1, 1)).split(1)
    pooled = [features.new_zeros(0, channels, height, width) + features.sum() + rois.sum()]
    for roi in rois:
        x1, y1, x2, y2 = roi[1:] * scale
        if x2 <= x1 or y2 <= y1:
            pooled.append(features.new_zeros(1, channels, height, width))
            continue
        ys, y_weights = _make_midpoint_rule(y1, y2, height, rows)
        xs, x_weights = _make_midpoint_rule(x1, x2, width, columns)
        grid = torch.meshgrid(
            2 * (xs + 1) / (columns + 1) - 1, 2 * (ys + 1) / (rows + 1) - 1, indexing="xy"
        )
        values = functional.grid_sample(
            images[round(roi[0].item())], torch.stack(grid, -1)[None], align_corners=True
        )
        pooled.append(y_weights @ values @ x_weights.T)
    return torch.cat(pooled)


def chamfer(queries, targets):
    """Each query's squared distance to its nearest target, and the lowest index of one."""
    distances = (queries[:, :, None] - targets[:, None]).square().sum(3)
    indexes = torch.from_numpy(distances.detach().numpy().argmin(2))
    return distances.gather(2, indexes[..., None])[..., 0], indexes


def gridding(points, lows, highs):
    """Hat functions at every vertex. Returns (B, X, Y, Z, 8), by the corner that a vertex is."""
    hats = []
    for axis, (low, high) in enumerate(zip(lows, highs, strict=True)):
        offsets = points[..., axis, None] - torch.arange(low, high + 1)
        lower = (1 - offsets) * ((offsets >= 0) & (offsets < 1))
        hats.append(torch.stack([lower, (1 + offsets) * ((offsets >= -1) & (offsets < 0))], -1))
    return torch.einsum("bnxi,bnyj,bnzk->bxyzijk", *hats).flatten(-3)


def gridding_reverse(grid):
    """Ratios of box filters, in grid units."""
    side = grid.shape[1]
    steps = torch.arange(side, dtype=grid.dtype) - side // 2
    moments = grid[:, None] * torch.stack(torch.meshgrid(steps, steps, steps, indexing="ij"))
    sums, total = (8 * functional.avg_pool3d(each, 2, 1) for each in (moments, grid[:, None]))
    points = sums / total.clamp(min=1e-6) * (total >= 1e-6)
    return functional.pad(points, (1, 0, 1, 0, 1, 0)).flatten(2).transpose(1, 2)


ACTIVATIONS = {
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "identity": lambda z, _: z,
    "relu": lambda z, _: functional.relu(z),
    "relu6": lambda z, _: functional.relu6(z),
    "silu": lambda z, _: functional.silu(z),
    "gelu": lambda z, _: functional.gelu(z),
    "hardswish": lambda z, _: functional.hardswish(z),
}


def abn(
    x,
    weight,
    bias,
    running_mean,
    running_var,
    training,
    activation,
    param,
    absolute,
    eps=1e-5,
    residual=None,
):
    """Stock batch norm and a stock activation. It updates the running statistics."""
    if absolute and weight is not None:
        weight = weight * (1 - 2 * (weight < 0)) + eps
    z = functional.batch_norm(
        x.contiguous(), running_mean, running_var, weight, bias, training, 0.1, eps
    )
    return ACTIVATIONS[activation](z if residual is None else z + residual, param)
