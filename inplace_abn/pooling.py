"""The pooling layer that segmentation code imports beside the batch norm layers."""

from __future__ import annotations

from torch import Tensor, nn

__all__ = ["GlobalAvgPool2d"]


class GlobalAvgPool2d(nn.Module):
    """The mean over all dimensions after the channels."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Take (N, C, ...), and return (N, C)."""
        return inputs.unsqueeze(-1).flatten(2).mean(2)
