"""Precise RoI pooling as a function, under the original's module name."""

from prroi_pool._autograd import PrRoIPool2DFunction, prroi_pool2d

__all__ = ["PrRoIPool2DFunction", "prroi_pool2d"]
