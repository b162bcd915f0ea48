"""Precise RoI pooling (IoU-Net): each bin is the exact mean of the map's bilinear interpolant."""

from prroi_pool.functional import PrRoIPool2DFunction, prroi_pool2d
from prroi_pool.prroi_pool import PrRoIPool2D
from triops import __version__ as __version__

__all__ = ["PrRoIPool2D", "PrRoIPool2DFunction", "prroi_pool2d"]
