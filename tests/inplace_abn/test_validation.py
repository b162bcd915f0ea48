"""What the in-place layers reject, and that they do so before anything changes."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from inplace_abn import InPlaceABN, inplace_abn
from tests.support import assert_identical


def assert_rejected(layer, x, message):
    before = [x.clone(), *(buffer.clone() for buffer in layer.buffers())]
    with pytest.raises(ValueError, match=message):
        layer(x)
    for tensor, copy in zip([x, *layer.buffers()], before, strict=True):
        assert_identical(tensor, copy)


def view_from_no_grad(leaf):
    computed = leaf * 2
    with torch.no_grad():
        return computed[:3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda leaf: leaf, "a leaf that needs a gradient"),
        (lambda leaf: leaf[:4], "a view of a leaf"),
        (lambda leaf: (leaf * 2).chunk(2)[0], "chunk"),
        (view_from_no_grad, "no_grad"),
        (lambda leaf: (leaf * 2)[:1].expand(4, -1), "share memory"),
        (lambda leaf: (leaf * 2).flatten().unfold(0, 3, 1), "share memory"),
        (lambda leaf: (leaf * 2)[:1], "more than 1 value per channel"),
        (lambda leaf: (leaf * 2)[0], r"x: expected shape \(N, C, ...\), got \(3,\)"),
        (lambda leaf: (leaf * 2).T, r"weight: expected shape \(6,\), for x of shape \(3, 6\)"),
        (lambda leaf: leaf.long(), "x: expected dtype"),
    ],
)
def test_inputs(target, make, message):
    leaf = torch.randn(6, 3, device=target.device, requires_grad=True)
    assert_rejected(InPlaceABN(3).to(target.device), make(leaf), message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "relu"}, "can't be inverted.*ABN"),
        ({"activation_param": 0.0}, "can't be inverted.*ABN"),
        ({"activation": "elu", "activation_param": -1.0}, "can't be inverted.*ABN"),
        ({"activation": "mish"}, "activation: expected .* got 'mish'"),
        ({"activation": "gelu"}, "activation: expected .* got gelu, which can't be inverted"),
        ({"eps": -1.0}, "eps: expected"),
        ({"keep_input": "yes"}, "keep_input: expected"),
        ({"keep_input": 2}, "keep_input: expected"),
    ],
)
def test_settings(target, options, message):
    layer = InPlaceABN(3).to(target.device)
    vars(layer).update(options)
    assert_rejected(layer, torch.randn(4, 3, device=target.device), message)


def test_parameters_on_another_device(target):
    layer = InPlaceABN(3, track_running_stats=False).to("meta")
    assert_rejected(layer, torch.randn(4, 3, device=target.device), "weight: expected a tensor on")


@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_var"])
@pytest.mark.parametrize("wrong", [torch.ones(4), torch.ones(3, 1), torch.ones(3).long()], ids=str)
def test_a_layer_works_again_once_a_rejected_tensor_is_replaced(target, name, wrong):
    layer = InPlaceABN(3).to(target.device)
    right = getattr(layer, name)
    setattr(layer, name, torch.nn.Parameter(wrong.to(target.device), requires_grad=False))
    x = torch.randn(4, 3, device=target.device, requires_grad=True)
    assert_rejected(layer, x.clone(), f"{name}: expected")
    setattr(layer, name, torch.nn.Parameter(right, requires_grad=False))
    assert layer(x.clone()).isfinite().all()


def test_one_running_statistic_is_not_enough(target):
    x, mean = torch.randn(4, 3, device=target.device), torch.zeros(3, device=target.device)
    with pytest.raises(ValueError, match="running_var: expected"):
        inplace_abn(x, None, None, mean, None)


def test_eval_needs_running_statistics(target):
    with pytest.raises(ValueError, match="running_mean: expected"):
        inplace_abn(torch.randn(4, 3, device=target.device), None, None, None, None, training=False)


@pytest.mark.parametrize("edit", [lambda y: y.add_(1), torch.relu_])
@pytest.mark.parametrize("wrapping", ["plain", "checkpoint", "reentrant", "offloaded"])
def test_editing_the_output_is_reported(kernels, edit, wrapping):
    layer = InPlaceABN(3).to(kernels.device)
    x = torch.randn(5, 3, device=kernels.device, requires_grad=True)

    def block(x):
        return edit(layer(x.clone())) * x

    if wrapping == "offloaded":
        with torch.autograd.graph.save_on_cpu():
            output = block(x)
    else:
        output = (
            block(x)
            if wrapping == "plain"
            else checkpoint(block, x, use_reentrant=wrapping == "reentrant")
        )
    with pytest.raises(RuntimeError, match=r"InPlaceABN.*y = y \+ skip"):
        output.sum().backward()


def test_a_backward_hook_is_named_as_the_cause(target):
    layer = InPlaceABN(3).to(target.device)
    layer.register_full_backward_hook(lambda *_: None)
    x = torch.randn(5, 3, device=target.device, requires_grad=True).clone()
    assert_rejected(layer, x, "got a view that a custom autograd.Function.*backward hook or FSDP2")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_boundary_is_named_as_the_cause(target, reentrant):
    block = torch.nn.Sequential(InPlaceABN(3), torch.nn.Linear(3, 3)).to(target.device)
    x = torch.randn(5, 3, device=target.device, requires_grad=True)
    with pytest.raises(ValueError, match="the input of a checkpointed function"):
        checkpoint(block, x.clone(), use_reentrant=reentrant).sum().backward()


def test_an_edited_parameter_is_not_reported_as_an_edited_output(kernels):
    layer = InPlaceABN(3).to(kernels.device)
    output = layer(torch.randn(5, 3, device=kernels.device))
    layer.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation.*\[3\]"):
        output.sum().backward()


def test_overwriting_a_saved_tensor_without_autograd_is_detected(target):
    saved = torch.randn(5, 3, device=target.device, requires_grad=True).exp()
    with torch.no_grad():
        InPlaceABN(3).to(target.device)(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
