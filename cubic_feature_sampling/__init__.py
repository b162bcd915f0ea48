"""Cubic feature sampling (GRNet): the feature vectors at the grid vertices around each point."""

from cubic_feature_sampling._autograd import CubicFeatureSamplingFunction
from cubic_feature_sampling.functional import CubicFeatureSampling, sample_grids
from cubic_feature_sampling.pair import backward, forward
from triops import __version__

__all__ = [
    "CubicFeatureSampling",
    "CubicFeatureSamplingFunction",
    "__version__",
    "backward",
    "forward",
    "sample_grids",
]
