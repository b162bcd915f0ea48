"""The Chamfer distance, and GRNet's gridding, gridding reverse and gridding loss."""

from point_cloud_ops.chamfer import ChamferDistance, NearestNeighbors, chamfer_distance
from point_cloud_ops.gridding import Gridding, GriddingLoss, GriddingReverse
from triops import __version__ as __version__

__all__ = [
    "ChamferDistance",
    "Gridding",
    "GriddingLoss",
    "GriddingReverse",
    "NearestNeighbors",
    "chamfer_distance",
]
