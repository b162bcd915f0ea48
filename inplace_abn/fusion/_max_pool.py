"""Replaces the max pooling of a fused layer's channels-last result, as in a ResNet's stem.

The kernels give stock's values. They save one byte for each output, where stock saves the input
and an int64 index.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from inplace_abn.fusion._graph import bind_arguments, get_tensor
from inplace_abn.fusion._matching import Match
from triops.library import define_operator, make_empty_gradient

# These two are those of the kernels.
_MAX_WINDOW_AREA = 256
_VECTOR_BYTES = 16
# On the CPU, stock's kernel is faster.
DEVICE_TYPES = ("cuda",)


class PoolOptions(NamedTuple):
    geometry: Sequence[int]  # The height and width of the window, of the stride and of the padding.
    ceil_mode: bool

    def get_stock_arguments(self) -> tuple[Any, ...]:
        return self.geometry[:2], self.geometry[2:4], self.geometry[4:], (1, 1), self.ceil_mode


def _fake_forward(
    x: Tensor, geometry: Sequence[int], ceil_mode: bool, saves_positions: bool
) -> tuple[Tensor, Tensor]:
    shape = torch.max_pool2d(x, *PoolOptions(geometry, ceil_mode).get_stock_arguments()).shape
    empty = x.new_empty(0, dtype=torch.uint8)
    positions = make_empty_gradient(empty, shape, True) if saves_positions else empty
    return make_empty_gradient(x, shape, True), positions


def _fake_backward(grad: Tensor, positions: Tensor, height: int, width: int, *_: Any) -> Tensor:
    return make_empty_gradient(grad, (*grad.shape[:2], height, width), True)


_forward_op = define_operator(
    "max_pool(Tensor x, int[] geometry, bool ceil_mode, bool saves_positions) -> (Tensor, Tensor)",
    _fake_forward,
)
_backward_op = define_operator(
    "max_pool_backward(Tensor grad, Tensor positions, SymInt height, SymInt width, "
    "int[] geometry, bool ceil_mode) -> Tensor",
    _fake_backward,
)


def _compute_differentiable_gradient(
    grad: Tensor, positions: Tensor, size: Sequence[int], options: PoolOptions
) -> Tensor:
    """Stock's backward, from the indices into an input plane that `positions` stand for."""
    arguments = options.get_stock_arguments()
    (_, window_width), strides, paddings = arguments[:3]
    tops, lefts = (
        torch.arange(count, device=grad.device) * stride - padding
        for count, stride, padding in zip(grad.shape[2:], strides, paddings, strict=True)
    )
    positions = positions.long()
    rows, columns = tops[:, None] + positions // window_width, lefts + positions % window_width
    x = make_empty_gradient(grad, (*grad.shape[:2], *size), True)
    indices = rows * size[1] + columns
    return torch.ops.aten.max_pool2d_with_indices_backward(grad, x, *arguments, indices)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, options: PoolOptions) -> Tensor:
        output, positions = _forward_op(x, *options, True)
        ctx.size, ctx.options = x.shape[2:], options
        ctx.save_for_backward(positions)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (positions,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _compute_differentiable_gradient(grad, positions, ctx.size, ctx.options), None
        return _backward_op(grad, positions, *ctx.size, *ctx.options), None


def make_pool_function(options: PoolOptions) -> Callable[[Tensor], Tensor]:
    def max_pool(x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _MaxPool.apply(x, options)
        return _forward_op(x, *options, False)[0]

    return max_pool


def _expand_to_pair(value: Any) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    return values * 2 if len(values) == 1 else values


def _parse_pool(node: Node) -> PoolOptions | None:
    """The options of a max pooling that the kernels have."""
    if node.target not in (functional.max_pool2d, torch.max_pool2d) or get_tensor(node) is None:
        return None
    arguments = bind_arguments(
        node, "input", "kernel_size", stride=None, padding=0, dilation=1, ceil_mode=False
    )
    window, ceil_mode = arguments["kernel_size"], arguments["ceil_mode"]
    pairs = window, arguments["stride"] or window, arguments["padding"]
    geometry = [value for pair in pairs for value in _expand_to_pair(pair)]
    is_supported = (
        all(isinstance(value, int) for value in (*geometry, ceil_mode))
        and geometry[0] * geometry[1] <= _MAX_WINDOW_AREA
        and _expand_to_pair(arguments["dilation"]) == [1, 1]
    )
    return PoolOptions(geometry, bool(ceil_mode)) if is_supported else None


def replace_max_pools(matches: Iterable[Match]) -> None:
    for match in matches:
        result = match.get_result()
        x = get_tensor(result)
        assert x is not None
        if match.memory_format != torch.channels_last or x.device.type not in DEVICE_TYPES:
            continue
        for node in list(result.users):
            options = _parse_pool(node)
            if options is not None and x.shape[1] * x.element_size() % _VECTOR_BYTES == 0:
                node.target, node.args, node.kwargs = make_pool_function(options), (result,), {}
