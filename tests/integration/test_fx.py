"""torch.fx.symbolic_trace records each operator as one call."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn

from cubic_feature_sampling import CubicFeatureSampling, sample_grids
from inplace_abn import ABN, InPlaceABN, InPlaceABNSync, inplace_abn, inplace_abn_sync
from prroi_pool import PrRoIPool2D, prroi_pool2d
from tests.support import assert_identical, make_random_rois


class DoubledABN(ABN):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("kind", [ABN, InPlaceABN, InPlaceABNSync, DoubledABN])
@pytest.mark.parametrize("is_root", [False, True])
def test_a_traced_layer_follows_train_and_eval(target, kind, is_root):
    model = (kind(3) if is_root else nn.Sequential(nn.Linear(5, 5), kind(3))).to(target.device)
    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(model)))
    for training in (True, False, True):
        x = torch.randn(4, 3, 5, device=target.device, requires_grad=True)
        outputs = [each.train(training)(x.clone()) for each in (traced, model)]
        assert_identical(*outputs)
        assert_identical(*(torch.autograd.grad(each.sin().sum(), x)[0] for each in outputs))
    assert is_root or traced.state_dict().keys() == model.state_dict().keys()


def test_a_hook_applies_once(cpu):
    model = nn.Sequential(ABN(3))
    model[0].register_forward_hook(lambda layer, inputs, output: output + 1)
    x = torch.randn(4, 3)
    assert_identical(fx.symbolic_trace(model)(x), model(x))


class AllInterfaces(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.sample = PrRoIPool2D(2, 3, 0.5), CubicFeatureSampling()
        self.register_buffer("features", torch.randn(2, 3, 6, 6))

    def forward(self, features, rois, points, grid):
        return (
            self.pool(features, rois),
            prroi_pool2d(features, [rois[:2, 1:], rois[2:, 1:]], 2, 2, 1.0),
            prroi_pool2d(self.features, rois, 2, 2, 1.0),
            self.sample(points, grid, 2),
            sample_grids(points, [grid, 2 * grid]),
            inplace_abn(features.clone(), None, None, None, None, activation="elu"),
            inplace_abn_sync(features.clone(), None, None, None, None, keep_input=True),
        )


def test_the_other_interfaces(target):
    model = AllInterfaces().to(target.device)
    traced = fx.symbolic_trace(model)
    assert b"._autograd" not in pickle.dumps(traced)
    inputs = (
        torch.randn(2, 3, 6, 6),
        make_random_rois(5, 2, 6, 6),
        torch.rand(2, 7, 3),
        torch.randn(2, 3, 4, 4, 4),
    )
    inputs = [each.to(target.device) for each in inputs]
    for each in (copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        torch.testing.assert_close(each(*inputs), model(*inputs), rtol=0, atol=0)
