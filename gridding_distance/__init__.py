"""The functions of GRNet's gridding loss extension, under its import name."""

from point_cloud_ops._extension_api import gridding_backward as backward
from point_cloud_ops._extension_api import gridding_distance_forward as forward
from triops import __version__ as __version__

__all__ = ["backward", "forward"]
