"""Runs a model's stock BatchNorm layers, and what follows them, on the fused kernels.

Dynamo captures the model, `_matching` finds the patterns and `_rewrite` replaces them. The graph
then runs as it is (`_eager`), or goes on to Inductor (`_inductor`).
"""

from inplace_abn.fusion._model import fuse_batchnorm
from inplace_abn.fusion._report import FusionReport, explain_fusion

__all__ = ["FusionReport", "explain_fusion", "fuse_batchnorm"]
