"""Gradients stay right where the output no longer tells what the input was."""

import itertools
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.measure import get_peak_memory
from inplace_abn import InPlaceABN, inplace_abn
from tests.comparisons import (
    assert_gradients_within_bounds,
    compute_abn_reference,
    make_non_invertible,
)
from tests.support import (
    assert_close,
    assert_identical,
    both_layouts,
    get_saved_channels,
    to_layout,
)

LOW_PRECISION_DTYPES = [torch.float16, torch.bfloat16, torch.float32]
WEIGHTS = [0, 1e-4, -1e-3, 0.01, 0.03, -0.1, 0.3, 1, 3, 6]
BIASES = [0, 0.01, -0.01, 0.3, -0.3, 1, -1, 4, -4]


def make_layer(pairs, device, **options):
    layer = InPlaceABN(len(pairs), **options)
    layer.weight.data, layer.bias.data = torch.tensor(pairs, dtype=torch.float32).T.contiguous()
    return layer.to(device)


@pytest.mark.parametrize("dtype", LOW_PRECISION_DTYPES, ids=str)
@pytest.mark.parametrize("upstream", ["random", "correlated", "ones"])
@pytest.mark.parametrize(
    ("activation", "param"),
    [
        ("identity", 1),
        ("leaky_relu", 0.01),
        ("leaky_relu", 1e-3),
        ("leaky_relu", 1e-6),
        ("elu", 1.0),
    ],
)
def test_each_channel_is_within_its_bound(kernels, dtype, upstream, activation, param):
    pairs = list(itertools.product(WEIGHTS, BIASES))
    layer = make_layer(pairs, kernels.device, activation=activation, activation_param=param)
    x = torch.randn(16, len(pairs), 20, 20).to(kernels.device, dtype).requires_grad_()
    grad = {"random": torch.randn_like(x), "correlated": x.detach(), "ones": torch.ones_like(x)}[
        upstream
    ]
    layer(x.clone()).backward(grad)
    assert_gradients_within_bounds(layer, x, grad)


@pytest.mark.parametrize("dtype", LOW_PRECISION_DTYPES, ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_channels_at_the_threshold_are_within_the_bound(kernels, dtype, sign):
    tolerance = {torch.float16: 0.02, torch.bfloat16: 0.05, torch.float32: 1e-3}[dtype]
    ratio = 0.99 * tolerance / (torch.finfo(dtype).eps / 2)
    pairs = [(bias / ratio, sign * bias) for bias in (1.03, 1.1, 1.3, 1.6, 1.9, 2.1)]
    layer = make_layer(pairs, kernels.device)
    x = torch.randn(16, len(pairs), 20, 20).to(kernels.device, dtype).requires_grad_()
    output = layer(x.clone())
    assert get_saved_channels(output) == []
    output.backward(x.detach())
    assert_gradients_within_bounds(layer, x, x)


def test_elu_saturated_by_an_outlier(target):
    layer = InPlaceABN(1, activation="elu", activation_param=1.0).to(target.device)
    x = torch.linspace(-1, 1, 4096, device=target.device)[:, None]
    x[0] = -20
    expected, references = compute_abn_reference(layer, x.requires_grad_())
    (expected.square().sum() / 2).backward()
    (layer(x.clone()).square().sum() / 2).backward()
    assert float(x.grad[0]) == pytest.approx(21.52, abs=0.01)
    assert_close(x.grad, references[0].grad, 1e-4)


def test_eval_mode_with_a_running_variance_far_above_the_batch(target):
    layer = make_layer([(0.15, 1)], target.device).eval()
    layer.running_var.fill_(1e4)
    x = torch.randn(4096, 1, device=target.device).bfloat16().requires_grad_()
    layer(x.clone()).backward(x.detach())
    assert_gradients_within_bounds(layer, x, x)


@pytest.mark.parametrize(
    ("keep_input", "expected"), [(1, [0, 1]), (numpy.True_, [0, 1]), (0, []), (numpy.False_, [])]
)
def test_keep_input_takes_any_boolean(kernels, keep_input, expected):
    x = torch.randn(9, 2, device=kernels.device, requires_grad=True)
    constructed, assigned = InPlaceABN(2, keep_input=keep_input), InPlaceABN(2)
    assigned.keep_input = keep_input
    for layer in (constructed, assigned):
        assert get_saved_channels(layer.to(kernels.device)(x.clone())) == expected
    output = inplace_abn(x.clone(), None, None, None, None, keep_input=keep_input)
    assert get_saved_channels(output) == expected


@pytest.mark.parametrize("slope", [1e-3, 1e-6])
def test_outputs_that_round_to_minus_zero_count_as_negative(kernels, slope):
    layer = InPlaceABN(8, activation_param=slope, keep_input=False).to(kernels.device)
    x = torch.randn(16, 8, 20, 20).to(kernels.device, torch.float16)
    expected, references = compute_abn_reference(layer, x)
    expected.sum().backward()
    layer(x).sum().backward()
    assert_close(layer.bias.grad, references[2].grad, 1e-3)


def test_saturated_elu_stays_finite_without_the_input(kernels):
    layer = make_layer(
        [(30, 0)], kernels.device, activation="elu", activation_param=0.7, keep_input=False
    )
    x = torch.randn(500, 1).to(kernels.device, torch.float16).requires_grad_()
    layer(x.clone()).sum().backward()
    assert x.grad.isfinite().all() and layer.weight.grad.isfinite().all()


@both_layouts
def test_only_non_invertible_channels_are_saved(kernels, layout):
    x = to_layout(torch.randn(4, 4, 3, 3, device=kernels.device), layout)
    layer = make_layer([(1, 0), (1e-3, 1), (0.5, 0.5), (0, 0)], kernels.device)
    assert get_saved_channels(layer(x.half())) == [1, 3]
    assert get_saved_channels(layer(x.clone())) == []
    layer.load_state_dict(InPlaceABN(4).state_dict())
    assert get_saved_channels(layer(x.half())) == []


@pytest.mark.parametrize("activation", ["leaky_relu", "identity", "elu"])
def test_a_frozen_layer_keeps_channels_only_for_elu(kernels, activation):
    pairs = [(1, 0), (1e-3, 1), (0, 0), (0.3, -8)]
    layer = make_layer(pairs, kernels.device, activation=activation, activation_param=0.5).eval()
    layer.weight.requires_grad_(False)
    x = torch.randn(500, 4, device=kernels.device).bfloat16().requires_grad_()
    expected, references = compute_abn_reference(layer, x)
    expected.sum().backward()
    output = layer(x.clone())
    assert bool(get_saved_channels(output)) == (activation == "elu")
    output.sum().backward()
    for channel in range(len(pairs)):
        assert_close(x.grad[:, channel], references[0].grad[:, channel], 0.01)
    assert_close(layer.bias.grad, references[2].grad, 0.01)


def test_a_bias_gradient_alone_saves_no_input(kernels):
    layer = make_layer([(1, 0), (1e-4, 1)], kernels.device)
    layer.weight.requires_grad_(False)
    assert get_saved_channels(layer(torch.randn(9, 2, device=kernels.device).half())) == []


@pytest.mark.parametrize(
    ("weight", "bias", "expected"),
    [([1, 1e-4], [0.0, 1], [1]), ([0, 1.0], None, [0]), (None, [0.0, 99], [1]), (None, None, [])],
)
def test_the_function_saves_channels_too(kernels, weight, bias, expected):
    parameters = [each and torch.tensor(each, device=kernels.device) for each in (weight, bias)]
    x = torch.randn(9, 2, device=kernels.device).half().requires_grad_()
    assert get_saved_channels(inplace_abn(x.clone(), *parameters, None, None)) == expected


def test_saved_channels_last_for_a_retained_graph_and_no_longer(kernels):
    layer = make_layer([(1, 0), (1e-3, 1)], kernels.device)
    x = torch.randn(50, 2, device=kernels.device).half()
    grad = torch.randn_like(x)
    output = layer(x)
    values = weakref.ref(output.grad_fn.saved_tensors[-1].untyped_storage())
    (first,) = torch.autograd.grad(output, layer.weight, grad, retain_graph=True)
    assert values() is not None
    assert_identical(torch.autograd.grad(output, layer.weight, grad)[0], first)
    assert values() is None


@both_layouts
@pytest.mark.parametrize("saved_count", [0, 1, 32, 63, 64])
def test_backward_allocates_one_input_sized_tensor(kernels, layout, saved_count):
    layer = InPlaceABN(64).to(kernels.device)
    make_non_invertible(layer, slice(saved_count))
    x = torch.randn(32, 64, 32, 32, device=kernels.device).bfloat16()
    x = to_layout(x, layout).requires_grad_()
    output, grad = layer(x.clone()), x.detach().clone()
    assert len(get_saved_channels(output)) == saved_count

    def run_backward():
        torch.autograd.grad(output, [x, *layer.parameters()], grad, retain_graph=True)

    assert get_peak_memory(run_backward, kernels.device) * 2**20 < 1.2 * x.nbytes


def test_activation_checkpointing_frees_saved_channels(kernels):
    layer = InPlaceABN(64).to(kernels.device)
    make_non_invertible(layer, slice(48))
    x = torch.randn(32, 64, 32, 32, device=kernels.device).bfloat16().requires_grad_()
    losses = []

    def run_forward():
        for _ in range(8):
            loss = checkpoint(
                lambda x: (layer(x.clone()) * x.detach()).sum(), x, use_reentrant=False
            )
            losses.append(loss)

    assert get_peak_memory(run_forward, kernels.device) * 2**20 < 5 * x.nbytes
    losses[0].backward()
    assert_gradients_within_bounds(layer, x, x)


def apply_after_relu(layer, conv, x):
    return layer(conv(x).relu())


def apply_after_relu_to_view(layer, conv, x):
    return layer(conv(x).relu().flatten(2))


def apply_beside_convolution(layer, conv, x):
    hidden = x * 2
    return conv(hidden) + layer(hidden)


@pytest.mark.parametrize(
    "block", [apply_after_relu, apply_after_relu_to_view, apply_beside_convolution]
)
def test_checkpointed_layer_overwrites_a_tensor_that_another_operator_saved(target, block):
    layer, conv = (each.to(target.device).double() for each in (InPlaceABN(4), nn.Conv2d(4, 4, 1)))
    x = torch.randn(8, 4, 5, 5, device=target.device, dtype=torch.float64, requires_grad=True)
    outputs = [
        checkpoint(block, layer, conv, x, use_reentrant=False),
        block(lambda hidden: layer(hidden.clone()), conv, x),
    ]
    gradients = [torch.autograd.grad(each.sin().sum(), [x, conv.weight]) for each in outputs]
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected, 1e-9)
