"""Precise RoI pooling as a layer."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from prroi_pool.functional import prroi_pool2d
from triops.validation import parse_positive_int

__all__ = ["PrRoIPool2D"]


class PrRoIPool2D(nn.Module):
    """Pools each box into pooled_height x pooled_width bins. See prroi_pool2d."""

    def __init__(self, pooled_height: int, pooled_width: int, spatial_scale: float) -> None:
        super().__init__()
        self.pooled_height = parse_positive_int("pooled_height", pooled_height)
        self.pooled_width = parse_positive_int("pooled_width", pooled_width)
        self.spatial_scale = float(spatial_scale)

    def forward(
        self,
        features: Tensor,  # (B, C, H, W)
        rois: Tensor | Sequence[Tensor],  # (R, 5), or one (L, 4) for each image
    ) -> Tensor:
        """Return (R, C, pooled_height, pooled_width)."""
        return prroi_pool2d(
            features, rois, self.pooled_height, self.pooled_width, self.spatial_scale
        )

    def extra_repr(self) -> str:
        return f"{self.pooled_height}, {self.pooled_width}, spatial_scale={self.spatial_scale}"
