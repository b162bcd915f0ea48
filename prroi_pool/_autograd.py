"""One call of precise RoI pooling: validation, backend selection and the gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from prroi_pool import _ops, _portable
from prroi_pool._validation import validate_arguments
from triops import backend
from triops.fx import record_call
from triops.library import (
    PublicFunction,
    compute_portable_gradients,
    define_differentiable_operator,
    is_channels_last,
)


class PrRoIPool2DFunction(PublicFunction):
    """`apply` is prroi_pool2d. In a subclass it always runs `forward`, which needs the kernels."""

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Tensor:
        if cls is PrRoIPool2DFunction:
            return prroi_pool2d(*args, **kwargs)
        return cls.apply_kernels(*args, **kwargs)

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        rois: Tensor,
        pooled_height: int,
        pooled_width: int,
        spatial_scale: float,
    ) -> Tensor:
        # Only the RoIs' gradient reads the feature map.
        ctx.save_for_backward(rois, features if ctx.needs_input_grad[1] else None)
        ctx.scale = spatial_scale
        if ctx.needs_input_grad[0]:
            batch_size, _, height, width = features.shape
            ctx.layout = (batch_size, height, width, is_channels_last(features))
        return _ops.forward(features, rois, pooled_height, pooled_width, spatial_scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rois, features = ctx.saved_tensors
        needs_input_grad = ctx.needs_input_grad
        if torch.is_grad_enabled():
            if features is None:  # Pooling is linear, so any feature map has the same gradient.
                shape = (ctx.layout[0], grad.shape[1], *ctx.layout[1:3])
                features = grad.new_zeros(shape, requires_grad=True)
            sizes = {"height": grad.shape[2], "width": grad.shape[3], "scale": ctx.scale}
            pooling = functools.partial(_portable.pool_in_chunks, **sizes)
            gradients = compute_portable_gradients(
                pooling, (features, rois), needs_input_grad, grad
            )
            return *gradients, None, None, None
        grad_features = grad_rois = None
        if needs_input_grad[0]:
            grad_features = _ops.backward_features(grad, rois, *ctx.layout, ctx.scale)
        if needs_input_grad[1]:
            grad_rois = _ops.backward_rois(grad, features, rois, ctx.scale)
        return grad_features, grad_rois, None, None, None


_pool_in_graph = define_differentiable_operator(
    f"prroi_pool_differentiable{_ops.POOLING_SIGNATURE}", PrRoIPool2DFunction.apply_kernels
)


def prroi_pool2d(
    features: Tensor,  # (B, C, H, W)
    rois: Tensor | Sequence[Tensor],  # (R, 5): batch index, x1, y1, x2, y2; or B tensors (L, 4)
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> Tensor:
    """Return (R, C, pooled_height, pooled_width): the mean of the interpolated map over each bin.

    Coordinates times `spatial_scale` are in pixels, with pixel (i, j) at y = i, x = j. The map is
    zero outside. Gradients flow to the features and to the four coordinates.
    """
    sizes = (pooled_height, pooled_width, spatial_scale)
    for each in (features, rois):
        if isinstance(each, Proxy):
            return record_call(each, prroi_pool2d, features, rois, *sizes)
    arguments = validate_arguments(features, rois, *sizes)
    selected = backend.select_backend(features)
    if selected == backend.EAGER:
        if (features.requires_grad or arguments[1].requires_grad) and torch.is_grad_enabled():
            return PrRoIPool2DFunction.apply_kernels(*arguments)
        return _ops.forward(*arguments)
    if selected == backend.GRAPH:
        return _pool_in_graph(*arguments)
    if selected == backend.PORTABLE:
        return _portable.pool_in_chunks(*arguments)
    return _portable.pool(*arguments)


prroi_pool2d.__module__ = "prroi_pool.functional"  # The public name, for pickles.
