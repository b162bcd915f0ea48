"""Argument checks of precise RoI pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from triops.validation import (
    check_float_tensor,
    make_argument_error,
    make_shape_error,
    parse_positive_int,
)

_MAX_BINS = 2**24


def _join_boxes(boxes: Sequence[Tensor], batch_size: int) -> Tensor:
    """torchvision's list of one (L, 4) tensor for each image, as (R, 5)."""
    if not isinstance(boxes, (list, tuple)) or not all(isinstance(one, Tensor) for one in boxes):
        raise make_argument_error(
            "rois", "a tensor, or a list of one tensor for each image", repr(type(boxes))
        )
    if not 0 < len(boxes) <= batch_size:
        raise make_argument_error(
            "rois", f"one tensor for each of {batch_size} images", f"{len(boxes)} tensors"
        )
    rows = []
    for image, one in enumerate(boxes):
        if one.dim() != 2 or one.shape[1] != 4:
            raise make_shape_error(f"rois[{image}]", "(L, 4)", one)
        # A half type can't hold every batch index.
        wide = one.to(torch.promote_types(one.dtype, torch.float32))
        rows.append(torch.nn.functional.pad(wide, (1, 0), value=image))
    return torch.cat(rows)


def validate_arguments(
    features: Tensor,
    rois: Tensor | Sequence[Tensor],
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> tuple[Tensor, Tensor, int, int, float]:
    """Check one call, and return its arguments in the types that the backends take."""
    check_float_tensor("features", features)
    if features.dim() != 4:
        raise make_shape_error("features", "(B, C, H, W)", features)
    if not isinstance(rois, Tensor):
        rois = _join_boxes(rois, features.shape[0])
    elif not rois.is_floating_point() and not rois.is_complex() and rois.dtype != torch.bool:
        rois = rois.float()
    check_float_tensor("rois", rois, features.device)
    if rois.dim() != 2 or not (torch.jit.is_tracing() or rois.shape[1] == 5):
        raise make_shape_error("rois", "(R, 5)", rois)
    if rois.element_size() == 2 and not torch.jit.is_tracing():
        max_index = int(2 / torch.finfo(rois.dtype).eps)
        if features.shape[0] - 1 > max_index:
            expected = f"a dtype that holds every batch index of {features.shape[0]} images"
            raise make_argument_error(
                "rois", expected, f"{rois.dtype}, which is exact up to {max_index}"
            )
    height = parse_positive_int("pooled_height", pooled_height)
    width = parse_positive_int("pooled_width", pooled_width)
    if height * width > _MAX_BINS:
        raise make_argument_error(
            "pooled_height * pooled_width", "at most 2^24 bins", f"{height} * {width}"
        )
    scale = float(spatial_scale)
    if not 0 < scale < math.inf:
        raise make_argument_error("spatial_scale", "a positive, finite number", scale)
    return features, rois, height, width, scale
