"""Tensors of more than 2^31 elements. The part that is checked lies past that offset."""

import pytest
import torch

from cubic_feature_sampling import CubicFeatureSampling
from inplace_abn import InPlaceABN
from prroi_pool import prroi_pool2d
from tests.support import assert_close, assert_identical, both_layouts, make_random_rois

HALF = {"dtype": torch.float16, "device": "cuda"}


@pytest.fixture(autouse=True)
def _require_memory(cuda):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def random_tensor(shape, layout):
    if layout == "contiguous":
        return torch.randn(shape, **HALF).requires_grad_()
    return torch.randn(shape[0], *shape[2:], shape[1], **HALF).movedim(-1, 1).requires_grad_()


def run(function, x):
    output = function(x)
    return output, torch.autograd.grad(output, x, output.detach())[0]


@both_layouts
def test_abn(layout):
    x = random_tensor((33, 64, 1023, 1025), layout)
    assert x.numel() > 2**31
    output, gradient = run(lambda x: InPlaceABN(64, activation_param=0.3).cuda()(x.clone()), x)
    last = x[:, -1:].detach().double().requires_grad_()
    normalized = (last - last.mean()) / (last.var(correction=0) + 1e-5).sqrt() * (1 + 1e-5)
    expected = torch.nn.functional.leaky_relu(normalized, 0.3)
    expected.backward(output[:, -1:].detach().double())
    assert_close(output[-1, -1], expected[-1, 0])
    assert_close(gradient[-1, -1], last.grad[-1, 0], 4e-3)


@both_layouts
@pytest.mark.parametrize(
    "overrides",
    [
        {"prroi_lanes_per_bin": 0},
        {"prroi_lanes_per_bin": 8, "prroi_column_tile": 1},
        {"prroi_large_bin": 1},
    ],
    ids=["tables", "few channels", "large bins"],
)
def test_prroi_on_a_large_map(override_tuning, layout, overrides):
    override_tuning(**overrides)
    features = random_tensor((130, 64, 512, 512), layout)
    assert features.numel() > 2**31
    rois = make_random_rois(9, 1, 512, 512, "cuda")
    last = rois + rois.new_tensor([129, 0, 0, 0, 0])
    output, gradient = run(lambda x: prroi_pool2d(x, last, 30, 30, 1.0), features)
    expected = run(
        lambda x: prroi_pool2d(x, rois, 30, 30, 1.0), features[-1:].detach().requires_grad_()
    )
    assert_close(output, expected[0], 1e-3)
    assert_close(gradient[-1:], expected[1], 2e-3)
    assert not gradient[:-1].any()


def test_prroi_with_a_large_output():
    features = random_tensor((1, 512, 16, 16), "contiguous")
    rois = make_random_rois(4200, 1, 16, 16, "cuda").requires_grad_()
    output = prroi_pool2d(features, rois, 32, 32, 1.0)
    assert output.numel() > 2**31
    grad = torch.zeros_like(output)
    grad[-9:] = 1
    expected = prroi_pool2d(features, rois[-9:], 32, 32, 1.0)
    assert_close(output[-9:], expected, 1e-3)
    inputs = (features, rois)
    for actual, expected_value in zip(
        torch.autograd.grad(output, inputs, grad),
        torch.autograd.grad(expected.sum(), inputs),
        strict=True,
    ):
        assert_close(actual, expected_value, 1e-3)


@both_layouts
@pytest.mark.parametrize(("clouds", "channels"), [(130, 64), (2060, 4)])
def test_cubic(layout, clouds, channels):
    grid = random_tensor((clouds, channels, 64, 64, 64), layout)
    points = torch.rand(clouds, 33000, 3, device="cuda") * 2 - 1
    sample = CubicFeatureSampling()
    output, gradient = run(lambda x: sample(points, x), grid)
    assert min(grid.numel(), output.numel()) > 2**31
    expected = run(lambda x: sample(points[-1:], x), grid[-1:].detach().requires_grad_())
    assert_identical(output[-1:], expected[0])
    assert_close(gradient[-1:], expected[1], 1e-3)


@both_layouts
def test_cubic_with_few_points(layout):
    grid = random_tensor((130, 64, 64, 64, 64), layout)
    points = torch.rand(130, 100, 3, device="cuda") * 2 - 1
    sample = CubicFeatureSampling()
    output, gradient = run(lambda x: sample(points, x), grid)
    expected = run(lambda x: sample(points[-1:], x), grid[-1:].detach().requires_grad_())
    assert_identical(output[-1:], expected[0])
    assert_identical(gradient[-1:], expected[1])
