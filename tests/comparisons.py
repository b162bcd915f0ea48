"""One run of each operator, forward and backward, compared with its reference."""

import torch

from cubic_feature_sampling import CubicFeatureSamplingFunction
from inplace_abn import ABN, InPlaceABN
from prroi_pool import prroi_pool2d
from tests import references
from tests.support import (
    assert_close,
    assert_identical,
    make_random_rois,
    to_float64_leaf,
    to_layout,
)


def compare_cubic(
    device, dtype, layout, shape, points, neighborhood_size=1, spread=1.4, dense_rows=False
):
    """`spread` is the part of the grid's extent that the points cover."""
    sides = torch.tensor(shape[2:])
    cloud = (((torch.rand(shape[0], points, 3) - 0.5) * spread + 0.5) * sides).to(device)
    grid = torch.randn(shape).to(device, dtype).requires_grad_()
    output = CubicFeatureSamplingFunction.apply(cloud, to_layout(grid, layout), neighborhood_size)
    grad = torch.randn(output.shape).to(device, dtype)
    output.backward(grad if dense_rows else to_layout(grad, layout))

    reference = to_float64_leaf(grid)
    expected = references.cubic(to_float64_leaf(cloud), reference, neighborhood_size)
    expected.backward(to_float64_leaf(grad))
    assert output.is_contiguous()
    assert_identical(output, expected.to(dtype))
    assert_close(grid.grad, reference.grad)


def compare_prroi(device, dtype, layout, shape, count, bins=(3, 2), scale=1.0):
    features = torch.randn(shape).to(device, dtype).requires_grad_()
    box_dtype = torch.promote_types(dtype, torch.float32)
    rois = make_random_rois(count, shape[0], shape[2] / scale, shape[3] / scale, device, box_dtype)
    rois.requires_grad_()
    output = prroi_pool2d(to_layout(features, layout), rois, *bins, scale)
    grad = torch.randn(output.shape).to(device, dtype)
    output.backward(to_layout(grad, layout))

    leaves = to_float64_leaf(features), to_float64_leaf(rois)
    expected = references.prroi(*leaves, *bins, scale)
    expected.backward(to_float64_leaf(grad))
    assert output.is_contiguous() and output.dtype == dtype
    assert_close(output, expected)
    assert_close(features.grad, leaves[0].grad)
    assert_close(rois.grad, leaves[1].grad, 1e-10 if dtype == torch.float64 else 1e-5)


def make_random_layer(kind, channels, device, dtype=torch.float32, **options):
    """A layer whose weights have both signs, with parameters that suit inputs of `dtype`."""
    layer = kind(channels, **options)
    with torch.no_grad():
        if layer.affine:
            layer.weight.uniform_(0.5, 1).mul_(torch.randn(channels).sign())
            layer.bias.uniform_(-0.5, 0.5)
        if layer.track_running_stats:
            layer.running_mean.uniform_(0.5, 1.5)
            layer.running_var.uniform_(3, 5)
    return layer.to(device, torch.promote_types(dtype, torch.float32))


def compute_abn_reference(layer, x, residual=None):
    """The expected output, and the float64 copies (x, weight, bias, mean, variance) behind it."""
    tensors = (x, layer.weight, layer.bias, layer.running_mean, layer.running_var)
    copies = [None if each is None else to_float64_leaf(each) for each in tensors]
    training = layer.training or layer.running_mean is None
    absolute = isinstance(layer, InPlaceABN) and not layer.signed_weight
    return references.abn(
        *copies, training, layer.activation, layer.activation_param, absolute, residual=residual
    ), copies


def assert_gradients_within_bounds(layer, x, grad):
    """Check each channel of all three gradients against the documented bound."""
    inputs = [to_float64_leaf(each).requires_grad_() for each in (x, layer.weight, layer.bias)]
    running = [None if layer.training else to_float64_leaf(each) for each in layer.buffers()][:2]
    z = references.abn(*inputs, *running, layer.training, "identity", 0, absolute=True)
    y = references.ACTIVATIONS[layer.activation](z, layer.activation_param)
    g, grad_x, grad_weight, grad_bias = torch.autograd.grad(y, [z, *inputs], to_float64_leaf(grad))
    dims = [0, *range(2, x.dim())]

    def compute_norms(tensor):
        return tensor.square().sum(dims).sqrt()

    bound = {torch.float16: 0.02, torch.bfloat16: 0.05, torch.float32: 0.01}[x.dtype]
    variance = inputs[0].var(dims, correction=0) if layer.training else running[1]
    scale = (inputs[1].abs() + 1e-5) / (variance + 1e-5).sqrt()
    underflow = compute_norms(grad_x.to(x.dtype) - grad_x)
    error = compute_norms(to_float64_leaf(x.grad) - grad_x)
    assert (error <= bound * scale * compute_norms(g) + 2 * underflow).all()
    size = compute_norms(g) + grad_weight.abs() + grad_bias.abs()
    assert ((to_float64_leaf(layer.weight.grad) - grad_weight).abs() <= bound * size).all()
    assert ((to_float64_leaf(layer.bias.grad) - grad_bias).abs() <= bound * size).all()


def make_non_invertible(layer, channel=1):
    """Give `layer` a channel that bfloat16 can't invert, without advancing a version counter."""
    layer.weight.data[channel], layer.bias.data[channel] = 1e-4, 0.5


class TwoBranches(torch.nn.Module):
    """Two in-place layers, the second of which is under test."""

    def __init__(self, channel_count=4):
        super().__init__()
        self.first, self.layer = InPlaceABN(channel_count), InPlaceABN(channel_count)

    def forward(self, x):
        return self.first(x.detach().clone()), self.layer(x.clone())


def check_step(model, call=None):
    """Run TwoBranches in bfloat16, with an upstream gradient that is correlated with the input."""
    model.zero_grad()
    shape = (16, model.layer.num_features, 6, 6)
    x = torch.randn(shape, device=model.layer.weight.device).bfloat16().requires_grad_()
    torch.autograd.backward((model if call is None else call)(x), [x.detach()] * 2)
    assert_gradients_within_bounds(model.layer, x, x)


def compare_abn(device, dtype, layout, shape, kind=InPlaceABN, training=True, **options):
    if options.get("activation") == "elu":
        options.setdefault("activation_param", 1.0)
    layer = make_random_layer(kind, shape[1], device, dtype, **options).train(training)
    x = (torch.randn(shape) * 2 + 1).to(device, dtype).requires_grad_()
    expected, leaves = compute_abn_reference(layer, x)
    given = to_layout(x, layout)
    output = layer(given)
    # Correlated with the input and not centred, or the statistics' terms would hardly count.
    grad = (torch.randn(shape) + to_float64_leaf(x).detach() / 2).to(device, dtype)
    output.backward(to_layout(grad, layout))
    expected.backward(to_float64_leaf(grad))

    assert (output is given) == (kind is not ABN)
    assert_close(output, expected)
    if layer.track_running_stats:
        assert_close(layer.running_mean, leaves[3])
        assert_close(layer.running_var, leaves[4])
    # The in-place layers work from the rounded output, which costs a few roundings more.
    roundings = 0 if kind is ABN else 4 * torch.finfo(dtype).eps
    tolerance = max(roundings, 1e-11 if dtype == torch.float64 else 1e-5)
    assert_close(x.grad, leaves[0].grad, max(tolerance, torch.finfo(dtype).eps / 2))
    if layer.affine:
        assert_close(layer.weight.grad, leaves[1].grad, tolerance)
        assert_close(layer.bias.grad, leaves[2].grad, tolerance)


def compare_abn_residual(
    device, dtype, layout, shape, activation, training=True, residual_layout=None, **options
):
    layer = make_random_layer(ABN, shape[1], device, dtype, activation=activation, **options)
    x = (torch.randn(shape) * 2 + 1).to(device, dtype).requires_grad_()
    residual = (torch.randn(shape) * 3).to(device, dtype).requires_grad_()
    expected_residual = to_float64_leaf(residual)
    expected, leaves = compute_abn_reference(layer.train(training), x, expected_residual)
    output = layer(to_layout(x, layout), to_layout(residual, residual_layout or layout))
    grad = (torch.randn(shape) + to_float64_leaf(x).detach() / 2).to(device, dtype)
    output.backward(to_layout(grad, layout))
    expected.backward(to_float64_leaf(grad))

    assert_close(output, expected)
    assert_close(layer.running_var, leaves[4])
    assert_close(residual.grad, expected_residual.grad)
    tolerance = 1e-11 if dtype == torch.float64 else 1e-5
    # The input's gradient is computed from the residual's, which has been rounded.
    assert_close(x.grad, leaves[0].grad, max(tolerance, torch.finfo(dtype).eps / 2))
    if layer.affine:
        assert_close(layer.weight.grad, leaves[1].grad, tolerance)
        assert_close(layer.bias.grad, leaves[2].grad, tolerance)


def compare_half_conversions(device, dtype):
    """Multiply every value of `dtype` by several factors, and compare the rounding with torch's."""
    # Three times a value is exact in float32, and often halfway between two values of `dtype`.
    factors = torch.tensor([1, 3, 1 / 3, 1e-3])
    x = torch.arange(-(2**15), 2**15).short().view(dtype).repeat(1, len(factors), 1)
    layer = ABN(len(factors), eps=0, activation="identity").eval()
    layer.weight.data = factors.clone()
    assert_identical(layer.to(device)(x.to(device)), (x.float() * factors[:, None]).to(dtype))
