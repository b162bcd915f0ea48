"""A small model around each operator, for the tests of compilers and tracers."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from cubic_feature_sampling import CubicFeatureSampling, sample_grids
from inplace_abn import ABN, InPlaceABN, InPlaceABNSync
from prroi_pool import PrRoIPool2D
from tests.comparisons import make_random_layer
from tests.support import assert_close, make_random_rois, to_layout


class Normalizing(nn.Module):
    def __init__(self, kind=InPlaceABN, **options):
        super().__init__()
        self.layer = make_random_layer(kind, 4, "cpu", **options)

    def forward(self, x):
        hidden = x * 2
        # The old name of an overwritten tensor has the new values.
        return self.layer(hidden).square() + hidden

    @staticmethod
    def inputs(size):
        return [torch.randn(size, 4, 5, 3)]

    dynamic = ({0: Dim("batch", min=2)},)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = PrRoIPool2D(3, 2, 0.5)

    def forward(self, features, rois):
        return self.layer(features, rois).square()

    @staticmethod
    def inputs(size):
        return [torch.randn(size, 4, 11, 13), make_random_rois(3 * size + 1, size, 22, 26)]

    dynamic = ({0: Dim("batch")}, {0: Dim("rois")})


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = CubicFeatureSampling()

    def forward(self, grid, points):
        joined = sample_grids(points, [grid, grid[:, :2, ::2]])
        return torch.cat([self.layer(points, grid, 2).flatten(2), joined], 2).square()

    @staticmethod
    def inputs(size):
        return [torch.randn(size, 3, 4, 4, 4), torch.rand(size, 5 * size, 3) * 2.4 - 1.2]

    dynamic = ({0: Dim("batch")}, {0: Dim("batch"), 1: Dim("points")})


MODELS = {
    "inplace_abn": Normalizing,
    "inplace_abn_eval": lambda: Normalizing(activation="elu", activation_param=1.0).eval(),
    "inplace_abn_cumulative": lambda: Normalizing(InPlaceABNSync, momentum=None, keep_input=True),
    "abn": lambda: Normalizing(ABN, activation="relu"),
    "prroi": Pooling,
    "cubic": Sampling,
}
every_model = pytest.mark.parametrize("name", MODELS)


def make_inputs(model, size, device, layout="contiguous"):
    first, *rest = (each.to(device) for each in model.inputs(size))
    return [to_layout(first, layout), *rest]


def compute_results(function, model, inputs):
    """The output, all gradients and all buffers."""
    inputs = [each.clone().requires_grad_() for each in inputs]
    output = function(*inputs)
    expected_value = [*inputs, *model.parameters()]
    gradients = torch.autograd.grad(output.sin().sum(), expected_value, materialize_grads=True)
    return [output, *gradients, *(buffer.double() for buffer in model.buffers())]


def assert_all_close(actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        assert_close(one, other, 2e-5)
