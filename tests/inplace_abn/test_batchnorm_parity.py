"""The layers take nn.BatchNorm's arguments and behave as it does."""

import pytest
import torch
from torch import nn

from inplace_abn import ABN, InPlaceABN, InPlaceABNSync, to_batchnorm
from tests.support import assert_close

every_layer = pytest.mark.parametrize("kind", [ABN, InPlaceABN, InPlaceABNSync])


@every_layer
def test_device_and_dtype(kind):
    state = kind(3, device="meta", dtype=torch.float64).state_dict()
    expected = nn.BatchNorm2d(3, device="meta", dtype=torch.float64).state_dict()
    assert {key: (value.device, value.dtype) for key, value in state.items()} == {
        key: (value.device, value.dtype) for key, value in expected.items()
    }


@every_layer
def test_skip_init(kind):
    layer = nn.utils.skip_init(kind, 3)
    layer.reset_parameters()
    torch.testing.assert_close(layer.state_dict(), nn.BatchNorm2d(3).state_dict())


def test_timm_builds_a_model_with_abn():
    timm = pytest.importorskip("timm")
    model = timm.create_model("resnet10t", norm_layer=ABN, num_classes=5)
    assert isinstance(model.bn1, ABN) and model(torch.randn(2, 3, 32, 32)).shape == (2, 5)


@every_layer
def test_without_bias(target, kind):
    layer = kind(3, activation="identity", bias=False, device=target.device)
    assert [name for name, _ in layer.named_parameters()] == ["weight"]
    nn.init.uniform_(layer.weight, 0.5, 1)
    reference = to_batchnorm(layer)
    x = torch.randn(4, 3, 5, 5, device=target.device)
    for model in (layer, reference):
        model(x.clone()).sin().sum().backward()
    assert reference[0].bias is None
    assert_close(layer.weight.grad, reference[0].weight.grad, 1e-5)


@every_layer
def test_the_constructor_rejects_an_unknown_activation(kind):
    with pytest.raises(ValueError, match=r"activation: expected leaky_relu.* got 'swish'"):
        kind(3, activation="swish")


@every_layer
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_empty_batch_keeps_its_strides(target, kind, training, layout):
    x = torch.empty(0, 2, 3, 4, device=target.device, memory_format=layout, requires_grad=True)
    output = kind(2, device=target.device).train(training)(x.clone())
    assert output.stride() == x.stride()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["nn.BatchNorm1d", "nn.BatchNorm2d", "nn.BatchNorm3d"])
def test_torchs_own_samples(target, name, training):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_modules import module_db

    info = next(each for each in module_db if each.name == name)
    samples = info.module_inputs_func(info, target.device, torch.float64, True, training)
    assert samples
    for sample in samples:
        arguments, (x,) = sample.constructor_input, sample.forward_input.args
        options = {**arguments.kwargs, "device": target.device, "dtype": torch.float64}
        results = []
        for layer in (
            ABN(*arguments.args, **options, activation="identity"),
            info.module_cls(*arguments.args, **options),
        ):
            output = layer.train(training)(x)
            gradients = torch.autograd.grad(output.sin().sum(), [x, *layer.parameters()])
            results.append((output, gradients, layer.state_dict()))
        torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)
