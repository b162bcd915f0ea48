"""Backward takes a batch of upstream gradients, as jacobian(vectorize=True) passes it."""

import pytest
import torch
from torch.autograd.functional import jacobian

from cubic_feature_sampling import CubicFeatureSampling, sample_grids
from inplace_abn import ABN, InPlaceABN
from prroi_pool import prroi_pool2d
from tests.comparisons import make_random_layer
from tests.support import make_random_rois


def assert_vectorized_jacobian(function, *inputs):
    torch.testing.assert_close(
        jacobian(function, inputs, vectorize=True), jacobian(function, inputs)
    )


@pytest.mark.parametrize("kind", [ABN, InPlaceABN])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("smallest_weight", [0.5, 1e-7], ids=["invertible", "non-invertible"])
def test_abn(target, kind, training, smallest_weight):
    layer = make_random_layer(kind, 2, target.device, momentum=0).train(training)
    layer.weight.data[0], layer.bias.data[0] = smallest_weight, 1
    x = torch.randn(3, 2, 2, device=target.device)

    def normalize(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, x.clone())

    assert_vectorized_jacobian(normalize, x, layer.weight.detach())


def test_prroi(target):
    features = torch.randn(1, 2, 4, 4, device=target.device)
    rois = make_random_rois(2, 1, 4, 4, target.device)
    assert_vectorized_jacobian(lambda *each: prroi_pool2d(*each, 2, 2, 1.0), features, rois)


def test_cubic(target):
    points, grid = (
        torch.rand(shape, device=target.device) for shape in [(1, 2, 3), (1, 2, 3, 3, 3)]
    )
    assert_vectorized_jacobian(lambda grid: CubicFeatureSampling()(points, grid), grid)
    assert_vectorized_jacobian(lambda grid: sample_grids(points, [grid, 2 * grid]), grid)
