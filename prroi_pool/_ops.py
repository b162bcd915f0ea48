"""The kernels of precise RoI pooling as torch operators."""

from __future__ import annotations

from torch import Tensor

from triops.library import define_operator, make_empty_gradient


def _fake_pool(features: Tensor, rois: Tensor, height: int, width: int, scale: float) -> Tensor:
    return features.new_empty(rois.shape[0], features.shape[1], height, width)


def _fake_backward_features(
    grad: Tensor,
    rois: Tensor,
    batch_size: int,
    height: int,
    width: int,
    channels_last: bool,
    scale: float,
) -> Tensor:
    return make_empty_gradient(grad, (batch_size, grad.shape[1], height, width), channels_last)


POOLING_SIGNATURE = (
    "(Tensor features, Tensor rois, SymInt height, SymInt width, float scale) -> Tensor"
)
forward = define_operator(f"prroi_forward{POOLING_SIGNATURE}", _fake_pool)
backward_features = define_operator(
    "prroi_backward_features(Tensor grad, Tensor rois, SymInt batch_size, SymInt height, "
    "SymInt width, bool channels_last, float scale) -> Tensor",
    _fake_backward_features,
)
backward_rois = define_operator(
    "prroi_backward_rois(Tensor grad, Tensor features, Tensor rois, float scale) -> Tensor",
    lambda grad, features, rois, scale: rois.new_empty(rois.shape),
)
