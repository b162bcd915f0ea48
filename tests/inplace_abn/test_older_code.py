"""What code and pickles from before version 1.1 of the original need."""

import io

import pytest
import torch

import inplace_abn
from inplace_abn import ABN, GlobalAvgPool2d, InPlaceABN
from tests.comparisons import compute_abn_reference
from tests.support import ROOT, assert_close

# For each version, its three layers with a slope of 0.2, as torch.save wrote them.
PICKLES = torch.load(ROOT / "tests/data/original_modules.pt")


@pytest.mark.parametrize("version", PICKLES)
def test_a_pickle_of_the_original_runs(target, version):
    file = io.BytesIO(PICKLES[version].numpy().tobytes())
    for layer in torch.load(file, weights_only=False).to(target.device):
        x = torch.randn(4, 3, 5, device=target.device, requires_grad=True)
        expected, leaves = compute_abn_reference(layer, x)
        output = layer(x.clone())
        for each in (output, expected):
            each.sin().sum().backward()
        assert layer.slope == 0.2 and layer.num_batches_tracked == 1
        assert_close(output, expected)
        assert_close(x.grad, leaves[0].grad, 1e-4)
        assert list(layer.state_dict()) == list(ABN(3).state_dict())


def test_assigning_the_slope_takes_effect(cpu):
    layer = InPlaceABN(1, affine=False)
    layer.slope = 0.5
    assert_close(layer(torch.tensor([[-9.0], [9.0]])), torch.tensor([[-0.5], [1.0]]))
    assert ABN(1, activation=inplace_abn.ACT_ELU, slope=0.5).activation_param == 1


def test_the_constants_name_activations():
    names = {}
    exec("from inplace_abn.functions import *", names)
    constants = [names[f"ACT_{name}"] for name in ("RELU", "LEAKY_RELU", "ELU", "NONE")]
    assert [ABN(1, activation=name).activation for name in constants] == [
        "relu",
        "leaky_relu",
        "elu",
        "none",
    ]


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (2, 3, 4, 5), (2, 3, 4, 5, 6)])
def test_global_average_pooling(shape):
    x = torch.randn(shape)
    expected = x.double().reshape(2, 3, -1).mean(2)
    assert_close(GlobalAvgPool2d()(x), expected)
    assert_close(GlobalAvgPool2d()(x.movedim(1, -1).contiguous().movedim(-1, 1)), expected)
