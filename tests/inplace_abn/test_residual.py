"""ABN and batch_norm_act with a residual, and with each activation."""

import copy

import pytest
import torch
from torch import nn

from inplace_abn import ABN, batch_norm_act, to_batchnorm
from tests import references
from tests.comparisons import compare_abn, compare_abn_residual, make_random_layer
from tests.support import (
    assert_close,
    assert_identical,
    both_layouts,
    every_dtype,
    every_layout,
    to_layout,
)

every_activation = pytest.mark.parametrize("activation", references.ACTIVATIONS)
# ReLU's mask, no saved tensor, and the saved residual.
every_saved_tensor = pytest.mark.parametrize("activation", ["relu", "identity", "silu"])


@every_dtype
@both_layouts
@every_activation
def test_values_and_gradients(target, dtype, layout, activation):
    for training, affine in ((True, True), (False, True), (False, False)):
        options = {"training": training, "affine": affine}
        arguments = (target.device, dtype, layout, (5, 6, 9, 7))
        compare_abn_residual(*arguments, activation, **options)
        compare_abn(*arguments, ABN, activation=activation, **options)


@every_layout
@pytest.mark.parametrize("residual_layout", ["contiguous", "channels_last", "sliced", "odd_offset"])
def test_residual_in_another_layout(kernels, layout, residual_layout):
    for activation in ("relu", "gelu"):
        arguments = (kernels.device, torch.bfloat16, layout, (3, 16, 6, 8), activation)
        compare_abn_residual(*arguments, residual_layout=residual_layout)


@pytest.mark.parametrize("shape", [(64, 3, 37, 41), (9001, 24), (3, 700, 5), (2, 5, 3, 4, 5)])
def test_mask_over_several_threads_and_blocks(kernels, threads, shape):
    threads(3)
    compare_abn_residual(kernels.device, torch.float32, "contiguous", shape, "relu")


@every_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("has_residual", [False, True])
def test_kinks_and_extreme_values_equal_stock(target, activation, dtype, has_residual):
    points = [-1e4, -100, -20, -6, -3, -1e-3, -0.0, 0, 1e-3, 3, 6, 20, 100, 1e4]
    z = torch.cat([torch.tensor(points), torch.linspace(-9, 9, 1001)]).to(target.device, dtype)
    z = z[:, None].requires_grad_()
    statistics = z.new_zeros(1), z.new_ones(1)
    x, residual = (torch.zeros_like(z), z) if has_residual else (z, None)
    output = batch_norm_act(
        x, None, None, *statistics, False, 0, 0, activation, 0.5, residual=residual
    )
    expected = references.ACTIVATIONS[activation](z.double().cpu(), 0.5).to(z)
    gradients = [torch.autograd.grad(each.sum(), z)[0] for each in (output, expected)]
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(output, expected, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


@every_activation
def test_nan_stays_in_its_element_in_eval_mode(target, activation):
    layer = ABN(2, activation=activation).to(target.device).eval()
    x, residual = torch.randn(2, 3, 2, 20, device=target.device)
    x[0, 0, 3] = residual[1, 1, 5] = torch.nan
    assert torch.equal(layer(x, residual).isnan(), (x + residual).isnan())


@every_activation
@pytest.mark.parametrize("training", [True, False])
def test_gradcheck(kernels, activation, training):
    def make_tensor(*shape):
        return torch.randn(shape, device=kernels.device, dtype=torch.float64, requires_grad=True)

    inputs = make_tensor(3, 2, 3), make_tensor(2), make_tensor(2), make_tensor(3, 2, 3)
    running = [None if training else torch.rand_like(inputs[1]) + 0.5 for _ in range(2)]

    def function(x, weight, bias, residual):
        arguments = (x, weight, bias, *running, training)
        return batch_norm_act(*arguments, activation=activation, residual=residual)

    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@every_saved_tensor
@pytest.mark.parametrize("index", range(4), ids=["x", "weight", "bias", "residual"])
def test_one_gradient_alone(target, activation, index):
    inputs = [torch.randn(shape, device=target.device) for shape in ((4, 3, 50), 3, 3, (4, 3, 50))]
    x, weight, bias, residual = inputs
    inputs[index].requires_grad_()
    output = batch_norm_act(x, weight, bias, None, None, activation=activation, residual=residual)
    expected = references.abn(
        x, weight, bias, None, None, True, activation, 0, False, 1e-5, residual
    )
    grad = torch.randn_like(x)
    assert_close(
        *(torch.autograd.grad(y, inputs[index], grad)[0] for y in (output, expected)), 1e-5
    )


@pytest.mark.parametrize("activation", ["relu6", "silu", "gelu", "hardswish", "relu with residual"])
def test_only_the_input_is_saved(kernels, activation):
    x = torch.randn(8, 4, 32, 32, device=kernels.device).half().requires_grad_()
    layer = ABN(4, activation=activation.split()[0]).to(kernels.device)
    output = layer(x, x.detach() + 1 if "residual" in activation else None)
    saved = [each for each in output.grad_fn.saved_tensors if each is not None]
    mask_bytes = x.numel() // 8 if "residual" in activation else 0
    assert (
        x.nbytes + mask_bytes <= sum(each.nbytes for each in saved) <= x.nbytes + mask_bytes + 128
    )
    output.mul_(2).sum().backward()


def test_saved_tensor_hooks_that_change_the_layout(kernels):
    layer = make_random_layer(ABN, 8, kernels.device, activation="relu")
    x, residual = (
        torch.randn(4, 8, 5, 5, device=kernels.device, requires_grad=True) for _ in range(2)
    )
    expected = layer(to_layout(x, "channels_last"), residual)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        output = layer(to_layout(x, "channels_last"), residual)
    assert_identical(*(torch.autograd.grad(y, x, x)[0] for y in (output, expected)))


@pytest.mark.parametrize(
    ("residual", "message"),
    [
        (torch.zeros(4, 1), r"residual: expected shape \(4, 3\), that of x, got \(4, 1\)"),
        (torch.zeros(4, 3, dtype=torch.int64), "residual: expected dtype"),
        (1.0, "residual: expected a tensor, got float"),
    ],
)
def test_invalid_residual_modifies_nothing(cpu, residual, message):
    layer = ABN(3)
    with pytest.raises(ValueError, match=message):
        layer(torch.randn(4, 3), residual)
    assert layer.num_batches_tracked == 0 and not layer.running_mean.any()


def test_dtypes_are_promoted_as_by_an_addition(target):
    x, residual = torch.randn(2, 4, 3, device=target.device)
    layer = ABN(3, activation="relu").to(target.device)
    assert_identical(layer(x.bfloat16(), residual), layer(x.bfloat16().float(), residual))


def test_empty_batch(target):
    x, residual = (torch.zeros(0, 3, 4, device=target.device, requires_grad=True) for _ in range(2))
    layer = ABN(3, activation="relu").to(target.device)
    layer(x, residual).sum().backward()
    assert residual.grad.shape == x.grad.shape == x.shape and not layer.weight.grad.any()


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.layer = make_random_layer(ABN, 4, "cpu", activation=activation)

    def forward(self, x):
        return self.layer(x.sin(), x)


CONVERSIONS = {
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "script": lambda model, x: torch.jit.script(model),
    "to_batchnorm": lambda model, x: to_batchnorm(model),
}


@pytest.mark.parametrize("activation", ["relu", "hardswish"])
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_converted_model_gives_the_same(kernels, conversion, activation):
    if conversion == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    x = torch.randn(6, 4, 5, 5, device=kernels.device, requires_grad=True)
    model = Block(activation).to(kernels.device)
    expected = model(x)
    output = CONVERSIONS[conversion](copy.deepcopy(model), x)(x)
    assert_close(output, expected, 1e-5)
    assert_close(*(torch.autograd.grad(y, x, x)[0] for y in (output, expected)), 1e-5)
