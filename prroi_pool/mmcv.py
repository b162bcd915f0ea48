"""Precise RoI pooling as mmcv.ops spells it."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from prroi_pool.functional import prroi_pool2d
from triops.validation import make_argument_error

__all__ = ["PrRoIPool", "prroi_pool"]


def _parse_output_size(output_size: int | Sequence[int]) -> tuple[int, int]:
    sizes = tuple(output_size) if isinstance(output_size, Sequence) else (output_size,) * 2
    if len(sizes) != 2:
        raise make_argument_error("output_size", "one size or (height, width)", output_size)
    return sizes[0], sizes[1]


def prroi_pool(
    features: Tensor,  # (B, C, H, W)
    rois: Tensor | Sequence[Tensor],  # (R, 5)
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    """Return (R, C, *output_size). See prroi_pool2d."""
    return prroi_pool2d(features, rois, *_parse_output_size(output_size), spatial_scale)


class PrRoIPool(nn.Module):
    """Pools each box into bins of `output_size`, one size or (height, width)."""

    def __init__(self, output_size: int | Sequence[int], spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size = _parse_output_size(output_size)
        self.spatial_scale = float(spatial_scale)

    def forward(self, features: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        """Take (B, C, H, W) and (R, 5), and return (R, C, *output_size)."""
        return prroi_pool(features, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"
