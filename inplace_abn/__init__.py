"""Batch norm fused with its activation: for any model, or as layers that work in place."""

from inplace_abn.abn import ABN, InPlaceABN, InPlaceABNSync
from inplace_abn.convert import to_batchnorm
from inplace_abn.functions import (
    ACT_ELU,
    ACT_LEAKY_RELU,
    ACT_NONE,
    ACT_RELU,
    batch_norm_act,
    inplace_abn,
    inplace_abn_sync,
)
from inplace_abn.fusion import explain_fusion, fuse_batchnorm
from inplace_abn.group import active_group, set_active_group
from inplace_abn.pooling import GlobalAvgPool2d
from triops import __version__ as __version__

__all__ = [
    "ABN",
    "ACT_ELU",
    "ACT_LEAKY_RELU",
    "ACT_NONE",
    "ACT_RELU",
    "GlobalAvgPool2d",
    "InPlaceABN",
    "InPlaceABNSync",
    "active_group",
    "batch_norm_act",
    "explain_fusion",
    "fuse_batchnorm",
    "inplace_abn",
    "inplace_abn_sync",
    "set_active_group",
    "to_batchnorm",
]
