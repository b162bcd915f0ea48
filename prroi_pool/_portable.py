"""Precise RoI pooling in plain PyTorch: out = Wy @ F @ Wx^T, with dense weights."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from triops._torch_compat import is_any_autocast_enabled
from triops.validation import make_argument_error

_CHUNK_ELEMENTS = 2**24
_MIN_BIN_LENGTH = 1e-7  # Below this, the difference of two integrals loses its digits.
_EDGE_TOLERANCE = 2**-36  # A bin that passes a pixel's center by less doesn't reach the next pixel.


class _Bins(NamedTuple):
    """The bins of each RoI along one axis, in float64."""

    edges: Tensor  # (R, bins + 1)
    length: Tensor  # (R, 1)


def _make_bins(start: Tensor, end: Tensor, bins: int) -> _Bins:
    length = (end - start)[:, None] / bins
    length = length.detach().clamp(min=_MIN_BIN_LENGTH) + (length - length.detach())
    steps = torch.arange(bins + 1, dtype=start.dtype, device=start.device)
    return _Bins(start[:, None] + length * steps, length)


def _integrate_hat(offsets: Tensor) -> Tensor:
    """The integral of a pixel's hat function from its center to each offset."""
    offsets = offsets.clamp(-1, 1)
    return offsets - offsets * offsets.abs() / 2


def _compute_weights(bins: _Bins, size: int) -> Tensor:
    """The mean of each pixel's hat function over each bin: (R, bins, size)."""
    integrals = _integrate_hat(
        bins.edges[:, :, None] - torch.arange(size, device=bins.edges.device)
    )
    return (integrals[:, 1:] - integrals[:, :-1]) / bins.length[:, :, None]


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """A product in the dtype and on the device of `right`, under autocast too."""
    device_type = right.device.type
    autocasts = device_type != "meta" and is_any_autocast_enabled()
    with torch.autocast(device_type, enabled=False) if autocasts else contextlib.nullcontext():
        return left.to(right.dtype).to(right.device) @ right


def _pool_rows(maps: Tensor, images: Tensor, bins: _Bins) -> Tensor:
    """Pools (B, H, K) along H, for RoIs on `images`: (R, bins, K). Its work is linear in R."""
    batch_size, rows, _ = maps.shape
    if isinstance(batch_size, int) and batch_size == 1:
        return _multiply_matrices(_compute_weights(bins, rows), maps[0])
    # The integral up to an edge is a prefix sum of rows, and parts of the two rows around the edge.
    padded = functional.pad(maps.to(bins.edges.device).double(), (0, 0, 2, 2))
    edges = torch.minimum(bins.edges.clamp(min=-1), bins.edges.new_ones(()) * rows)
    above = edges.detach().floor()
    fraction = (edges - above)[:, :, None]
    index = images[:, None] * (rows + 4) + above.long() + 2
    values, prefix_sums = padded.flatten(0, 1), padded.cumsum(1).flatten(0, 1)
    integrals = (
        prefix_sums[index - 1]
        + values[index] * (0.5 + fraction - fraction.square() / 2)
        + values[index + 1] * (fraction.square() / 2)
    )
    means = (integrals[:, 1:] - integrals[:, :-1]) / bins.length[:, :, None]
    return means.to(maps.dtype).to(maps.device)


def _find_support(bins: _Bins, size: int) -> tuple[Tensor, Tensor]:
    """The half-open range of the pixels that have weight in each bin: twice (R, bins)."""
    edges, limit = bins.edges.detach(), bins.edges.new_ones(()) * size
    begin = (edges[:, :-1] + _EDGE_TOLERANCE).floor()
    end = (edges[:, 1:] - _EDGE_TOLERANCE).ceil() + 1
    return begin.clamp(min=0).minimum(limit).long(), end.clamp(min=0).minimum(limit).long()


def _count_in_bins(mask: Tensor, images: Tensor, along_y: _Bins, along_x: _Bins) -> Tensor:
    """How many pixels of `mask` (B, C, H, W) are set in each bin's support: (R, h, w, C)."""
    rows, columns = mask.shape[2:]
    counts = functional.pad(mask.to(images.device).int(), (1, 0, 1, 0))
    counts = counts.cumsum(2, dtype=torch.int32).cumsum(3, dtype=torch.int32)
    table = counts.permute(0, 2, 3, 1).flatten(0, 2)
    top, bottom = (
        ((images[:, None] * (rows + 1) + bound) * (columns + 1))[:, :, None]
        for bound in _find_support(along_y, rows)
    )
    left, right = (bound[:, None] for bound in _find_support(along_x, columns))
    return table[bottom + right] - table[bottom + left] - table[top + right] + table[top + left]


def pool(
    features: Tensor, rois: Tensor, height: int, width: int, scale: float, is_finite: bool = False
) -> Tensor:
    """Pools all RoIs at once, with no look at their values.

    `is_finite` says that all of `features` is known to be finite.
    """
    batch_size, channels, _, columns = features.shape
    device, dtype = features.device, torch.promote_types(features.dtype, torch.float32)
    boxes = rois.to("cpu" if device.type == "mps" else device).double()  # MPS has no float64.
    index, corners = boxes[:, 0].detach().round(), boxes[:, 1:]
    defined = corners.isfinite().all(1) & (index >= 0) & (index < batch_size)
    images = torch.where(defined, index, 0).long()
    x1, y1, x2, y2 = (torch.where(defined[:, None], corners, 0) * scale).unbind(1)
    along_y, along_x = _make_bins(y1, y2, height), _make_bins(x1, x2, width)
    if isinstance(batch_size, int) and batch_size == 0:  # Undefined RoIs read the first image.
        features = functional.pad(features, (0, 0, 0, 0, 0, 0, 0, 1))

    # A value that is not finite would spread through zero weights and prefix sums.
    finite = None if is_finite else features.isfinite()
    maps = (features if finite is None else torch.where(finite, features, 0)).to(dtype)
    lines = _pool_rows(maps.transpose(1, 2).flatten(2), images, along_y)
    lines = lines.reshape(rois.shape[0], height * channels, columns)
    pooled = _multiply_matrices(_compute_weights(along_x, columns), lines.transpose(1, 2))
    pooled = pooled.reshape(rois.shape[0], width, height, channels).permute(0, 3, 2, 1)
    if finite is not None:
        counts = _count_in_bins(~finite, images, along_y, along_x).permute(0, 3, 1, 2)
        pooled = pooled + torch.where(counts.to(device) > 0, torch.nan, 0.0).to(dtype)
    has_area = (x2 > x1) & (y2 > y1)
    pooled = torch.where(has_area.to(device)[:, None, None, None], pooled, 0)
    pooled = torch.where(defined.to(device)[:, None, None, None], pooled, torch.nan)
    return pooled.to(features.dtype).contiguous()


def pool_in_chunks(features: Tensor, rois: Tensor, height: int, width: int, scale: float) -> Tensor:
    """Pools a few RoIs of one image at a time, which bounds the work and the memory."""
    images, channels, rows, columns = features.shape
    index = rois[:, 0].detach().to(torch.promote_types(rois.dtype, torch.float32)).round()
    in_batch = (index >= 0) & (index < images)
    if rois.is_cpu and not in_batch.all():
        row = int((~in_batch).nonzero()[0])
        raise make_argument_error(
            "rois", f"a batch index in [0, {images})", f"{index[row]:g} in row {row}"
        )
    if images == 0 or len(rois) == 0:
        return pool(features, rois, height, width, scale)

    sorted_images, order = torch.where(in_batch, index, 0).long().sort(stable=True)
    local = torch.cat([torch.where(in_batch, 0, -1).to(rois.dtype)[:, None], rois[:, 1:]], dim=1)
    groups = local[order].split(sorted_images.bincount(minlength=images).tolist())
    step = max(_CHUNK_ELEMENTS // max(height * (channels * columns + rows) + width * columns, 1), 1)
    # Only the box gradient needs the large intermediate, and it can compute it again.
    recomputes = rois.requires_grad and len(rois) > step
    features_acc = features.to(torch.promote_types(features.dtype, torch.float32))
    is_finite = bool(features_acc.isfinite().all())
    parts = []
    for image, group in zip(features_acc.split(1), groups, strict=True):
        if len(group) == 0:
            continue
        image = image.transpose(1, 2).contiguous().transpose(1, 2)  # As pool() reads it.
        for chunk in group.split(step):
            arguments = (image, chunk, height, width, scale, is_finite)
            parts.append(
                checkpoint(pool, *arguments, use_reentrant=False)
                if recomputes
                else pool(*arguments)
            )
    return torch.cat(parts)[order.argsort()].to(features.dtype)
