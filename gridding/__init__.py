"""The functions of GRNet's gridding extension, under its import name."""

from point_cloud_ops._extension_api import gridding_backward as backward
from point_cloud_ops._extension_api import gridding_forward as forward
from point_cloud_ops._extension_api import reverse_backward as rev_backward
from point_cloud_ops._extension_api import reverse_forward as rev_forward
from triops import __version__ as __version__

__all__ = ["backward", "forward", "rev_backward", "rev_forward"]
