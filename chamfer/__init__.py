"""The functions of GRNet's Chamfer distance extension, under its import name."""

from point_cloud_ops._extension_api import chamfer_backward as backward
from point_cloud_ops._extension_api import chamfer_forward as forward
from triops import __version__ as __version__

__all__ = ["backward", "forward"]
