"""The values and gradients of activated batch norm."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

from inplace_abn import ABN, InPlaceABN
from tests import references
from tests.comparisons import compare_abn, compute_abn_reference, make_random_layer
from tests.support import (
    assert_close,
    assert_identical,
    both_layouts,
    every_dtype,
    every_layout,
    to_float64_leaf,
    to_layout,
)

both_kinds = pytest.mark.parametrize("kind", [InPlaceABN, ABN])
both_modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
every_activation = pytest.mark.parametrize(
    ("kind", "activation"),
    [(kind, name) for kind in (InPlaceABN, ABN) for name in ("leaky_relu", "elu", "identity")]
    + [(ABN, "relu")],
)


@every_dtype
@every_layout
@both_kinds
def test_matches_batch_norm(target, dtype, layout, kind):
    compare_abn(target.device, dtype, layout, (4, 8, 13, 11), kind)


@every_dtype
@both_layouts
@both_modes
@every_activation
def test_activations(target, dtype, layout, training, kind, activation):
    compare_abn(target.device, dtype, layout, (3, 6, 12, 12), kind, training, activation=activation)


@both_layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "shape",
    [
        (37, 5),
        (9, 600),
        (6, 3, 50),
        (8, 24, 1, 1),
        (5, 16, 7, 7),
        (1, 1, 40, 41),
        (2, 3, 4, 5, 9),
        (3, 2, 2, 3, 2, 3),
    ],
    ids=str,
)
def test_shapes(target, dtype, layout, shape):
    compare_abn(target.device, dtype, layout, shape)


@both_kinds
@both_modes
@pytest.mark.parametrize("options", [{"affine": False}, {"track_running_stats": False}], ids=str)
def test_without_parameters_or_running_statistics(target, kind, training, options):
    compare_abn(target.device, torch.float32, "contiguous", (4, 3, 9), kind, training, **options)


@pytest.mark.parametrize(
    "options", [{"signed_weight": True}, {"keep_input": True}, {"keep_input": False}], ids=str
)
def test_options_of_the_in_place_layer(target, options):
    compare_abn(target.device, torch.float32, "contiguous", (4, 6, 9), **options)


def as_function(layer):
    return lambda x, weight, bias: functional_call(
        layer, {"weight": weight, "bias": bias}, x.clone()
    )


@both_modes
@every_activation
def test_gradcheck(target, training, kind, activation):
    layer = make_random_layer(
        kind, 3, target.device, torch.float64, activation=activation, activation_param=0.3
    )
    x = torch.randn(3, 3, 2, dtype=torch.float64, device=target.device, requires_grad=True)
    inputs = (x, layer.weight, layer.bias)
    assert gradcheck(as_function(layer.train(training)), inputs)
    if kind is ABN:
        assert gradgradcheck(as_function(layer), inputs, fast_mode=True)


def test_second_derivatives_in_place_are_right_or_raise(kernels):
    layer = make_random_layer(InPlaceABN, 3, kernels.device, torch.float64)
    x = torch.randn(5, 3, dtype=torch.float64, device=kernels.device, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(x.clone()).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="does not support double backward"):
        torch.autograd.grad(gradient.square().sum(), x)
    layer.keep_input = True
    assert gradgradcheck(as_function(layer), (x, layer.weight, layer.bias))


@both_kinds
@both_modes
@pytest.mark.parametrize("index", range(3))
def test_each_gradient_alone(target, kind, training, index):
    layer = make_random_layer(kind, 4, target.device).train(training).requires_grad_(False)
    x = torch.randn(6, 4, 50, device=target.device)
    tensor = (x, layer.weight, layer.bias)[index].requires_grad_()
    expected, references = compute_abn_reference(layer, x)
    expected.square().sum().backward()
    layer(x.clone()).square().sum().backward()
    assert_close(tensor.grad, references[index].grad, 1e-5)


@both_kinds
@both_layouts
@pytest.mark.parametrize("grad_layout", ["contiguous", "channels_last", "expanded"])
def test_the_upstream_gradient_has_any_layout_and_is_unchanged(target, kind, layout, grad_layout):
    layer = make_random_layer(kind, 8, target.device)
    x = torch.randn(4, 8, 5, 6, device=target.device, requires_grad=True)
    grad = (
        x.new_ones(()).expand_as(x)
        if grad_layout == "expanded"
        else to_layout(torch.randn_like(x), grad_layout)
    )
    before = grad.clone()
    expected, references = compute_abn_reference(layer, x)
    expected.backward(to_float64_leaf(grad))
    layer(to_layout(x, layout)).backward(grad)
    assert_close(x.grad, references[0].grad, 1e-5)
    assert_identical(grad, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_parameters_in_a_half_type(target, dtype):
    layer = make_random_layer(InPlaceABN, 8, target.device).to(dtype)
    x = torch.randn(16, 8, 9, device=target.device).to(dtype)
    expected, references = compute_abn_reference(layer, x)
    output = layer(x)
    output.backward(torch.ones_like(x))
    expected.sum().backward()
    assert_close(output, expected)
    assert_close(layer.running_var, references[4])
    assert_close(layer.bias.grad, references[2].grad)


def test_a_zero_weight_has_the_gradient_of_a_positive_one(target):
    layer = InPlaceABN(2, activation="identity").to(target.device)
    layer.weight.data = torch.tensor([0.0, -0.0], device=target.device)
    x = torch.randn(50, 2, device=target.device)
    layer(x.clone()).backward(x)
    assert (layer.weight.grad > 25).all()


@both_layouts
@pytest.mark.parametrize("outlier", [False, True])
def test_a_mean_far_above_the_deviation(target, layout, outlier):
    x = torch.randn(16, 2, 256, 256) + 1e4
    if outlier:
        x[0, :, 0, 0] = 0
    layer = InPlaceABN(2, momentum=1.0).to(target.device)
    layer(to_layout(x.to(target.device), layout))
    assert_close(layer.running_var, x.double().var((0, 2, 3)), 1e-4)


def test_a_constant_channel_gives_the_bias(target):
    layer = make_random_layer(InPlaceABN, 4, target.device, activation="identity")
    output = layer(torch.full((8, 4, 16), 3.0, device=target.device))
    assert_identical(output, layer.bias[:, None].expand(8, 4, 16))


@every_dtype
@both_layouts
@pytest.mark.parametrize("activation", ["leaky_relu", "elu"])
@pytest.mark.parametrize("keep_input", ["auto", True, False])
def test_zero_preactivation_takes_stock_branch(target, dtype, layout, activation, keep_input):
    layer = InPlaceABN(8, activation=activation, keep_input=keep_input).to(target.device)
    x = torch.full((4, 8, 5, 5), 0.1, device=target.device, dtype=dtype)
    layer(to_layout(x, layout)).sum().backward()
    z = torch.zeros(100, 8, requires_grad=True)
    references.ACTIVATIONS[activation](z, 0.01).sum().backward()
    assert_close(layer.bias.grad, z.grad.sum(0), 1e-3)


@pytest.mark.parametrize("kind", [InPlaceABN, ABN])
@pytest.mark.parametrize("frozen", [False, True])
def test_in_eval_mode_an_infinite_input_has_a_finite_gradient(kernels, kind, frozen):
    layer = kind(2, eps=0.0).to(kernels.device).eval().requires_grad_(not frozen)
    x = torch.tensor([[torch.inf, 1], [-torch.inf, -1]], device=kernels.device).requires_grad_()
    layer(x.clone()).backward(torch.ones_like(x))
    assert_close(x.grad, torch.tensor([[1, 1], [0.01, 0.01]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elu_is_exact_to_a_few_roundings_over_its_range(kernels, dtype):
    layer = ABN(1, 0.0, activation="elu", activation_param=1.0).to(kernels.device, dtype).eval()
    x = -torch.logspace(-20, 1.9, 2000, dtype=dtype, device=kernels.device)[:, None]
    y = layer(x.requires_grad_())
    y.backward(torch.ones_like(y))
    for actual, expected in ((y, to_float64_leaf(x).expm1()), (x.grad, to_float64_leaf(x).exp())):
        assert (to_float64_leaf(actual) / expected - 1).abs().max() < 4 * torch.finfo(dtype).eps


@both_layouts
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_affects_only_its_channel(target, layout, value):
    x = torch.randn(64, 8, 15, 15, device=target.device)
    x[5, 3, 0, 0] = value
    output = InPlaceABN(8).to(target.device)(to_layout(x, layout))
    assert output.isnan().sum((0, 2, 3)).tolist() == [0, 0, 0, 64 * 225, 0, 0, 0, 0]


@both_kinds
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0), (2, 0, 4)])
def test_empty_inputs(target, kind, shape):
    layer = kind(shape[1]).to(target.device)
    x = torch.zeros(shape, device=target.device, requires_grad=True)
    layer(x.clone()).sum().backward()
    assert x.grad.shape == shape
    for zeros in (layer.weight.grad, layer.bias.grad, layer.running_mean, layer.running_var - 1):
        assert_identical(zeros, torch.zeros(shape[1]))


def test_elu_is_accurate_for_every_magnitude(kernels):
    x = -torch.logspace(-30, 3, 5000).view(1, 1, -1)
    layer = ABN(1, eps=0, activation="elu", activation_param=1.0).eval().to(kernels.device)
    torch.testing.assert_close(layer(x.to(kernels.device)).cpu(), x.expm1(), rtol=3e-7, atol=0)
