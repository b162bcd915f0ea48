"""Conversion, fusion and non-invertible channels on pretrained ResNets, which are downloaded."""

import copy

import pytest
import torch
from torch import nn

from inplace_abn import ABN, InPlaceABN, fuse_batchnorm, to_batchnorm
from tests.support import assert_close, get_saved_channels

pytestmark = pytest.mark.pretrained


def pretrained(name):
    import timm

    return timm.create_model(name, pretrained=True)


class Copy(nn.Module):
    def forward(self, x):
        return x.clone()


def converted(model, kind, activation="identity"):
    """The ResNets edit each norm's output in place, so a copy follows it."""
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            model.set_submodule(
                name, nn.Sequential(kind.from_batchnorm(module, activation), Copy())
            )
    return model


@pytest.mark.parametrize("kind", [ABN, InPlaceABN])
@pytest.mark.parametrize("negated", [False, True])
def test_logits_match_after_conversion(cpu, kind, negated):
    model = pretrained("resnet18.a1_in1k").eval().requires_grad_(False)
    if negated:
        for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.weight[::7] *= -1
    images = torch.randn(2, 3, 128, 128)
    expected, ours = model(images), converted(model, kind)
    # Dead channels have scales below eps, which the in-place layers hold at eps.
    tolerance = 1e-5 if kind is ABN else 1e-3
    assert_close(ours(images), expected, tolerance)
    assert_close(to_batchnorm(ours)(images), expected, tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_saved_channels_are_a_small_fraction(cpu, dtype):
    model = converted(pretrained("resnet50.a1_in1k"), InPlaceABN, "leaky_relu").train()
    counts = torch.zeros(2, 2)  # Channels and values: saved, and all.

    def count(layer, inputs, output):
        saved_count = len(get_saved_channels(output))
        counts[:, 0] += torch.tensor([saved_count, saved_count * output[:, 0].numel()])
        counts[:, 1] += torch.tensor([output.shape[1], output.numel()])

    for layer in (module for module in model.modules() if isinstance(module, InPlaceABN)):
        layer.register_forward_hook(count)
    with torch.autocast("cpu", dtype):
        model(torch.randn(2, 3, 64, 64))
    print(
        f"{dtype}: {counts[0].tolist()} channels, {counts[1, 0] / counts[1, 1]:.1%} of the values"
    )
    assert 0 < counts[1, 0] <= 0.1 * counts[1, 1]


@pytest.mark.parametrize("name", ["timm/resnet50.a1_in1k", "microsoft/resnet-50"])
def test_fuse_batchnorm_keeps_the_logits(kernels, name):
    from transformers import ResNetForImageClassification

    is_timm = name.startswith("timm/")
    model = pretrained(name[5:]) if is_timm else ResNetForImageClassification.from_pretrained(name)
    images = torch.randn(2, 3, 96, 96, device=kernels.device, dtype=torch.float64)
    model.to(images)
    fused = fuse_batchnorm(copy.deepcopy(model))
    for training in (False, True):
        outputs = [each.train(training)(images) for each in (fused, model)]
        assert_close(*(output if is_timm else output.logits for output in outputs), 1e-10)
