"""Inputs and results recorded from the originals' CUDA kernels, in float32.

original_kernels.npz is from an H100, and original_point_cloud_kernels.npz from an H200.
"""

import numpy as np
import pytest
import torch

import chamfer
import gridding
import gridding_distance
from cubic_feature_sampling import CubicFeatureSampling
from inplace_abn import inplace_abn
from prroi_pool import PrRoIPool2D
from tests.support import ROOT, assert_close, assert_identical

RECORDED = {
    **np.load(ROOT / "tests/data/original_kernels.npz"),
    **np.load(ROOT / "tests/data/original_point_cloud_kernels.npz"),
}


def load(case, device):
    fields = {key.split("/")[1]: RECORDED[key] for key in RECORDED if key.startswith(f"{case}/")}
    return {
        name: value.item() if value.ndim == 0 else torch.tensor(value, device=device)
        for name, value in fields.items()
    }


@pytest.mark.parametrize("name", ["cubic0", "cubic1", "cubic2"])
def test_cubic(target, name):
    case = load(name, target.device)
    grid = case["features"].requires_grad_()
    output = CubicFeatureSampling()(case["points"], grid, case["neighborhood_size"])
    output.backward(case["grad_output"])
    assert_identical(output, case["output"])
    assert_close(grid.grad, case["grad_features"])


@pytest.mark.parametrize("name", ["prroi0", "prroi1", "prroi2"])
def test_prroi(target, name):
    case = load(name, target.device)
    features, rois = case["features"].requires_grad_(), case["rois"].requires_grad_()
    layer = PrRoIPool2D(case["pooled_height"], case["pooled_width"], case["spatial_scale"])
    output = layer(features, rois)
    output.backward(case["grad_output"])
    assert_close(output, case["output"])
    assert_close(features.grad, case["grad_features"])
    assert_close(rois.grad, case["grad_rois"])


@pytest.mark.parametrize("name", ["abn0", "abn1", "abn2", "abn3"])
def test_abn(target, name):
    case = load(name, target.device)
    x, weight, bias = (case[field].requires_grad_() for field in ("input", "weight", "bias"))
    rest = (
        "running_mean",
        "running_var",
        "training",
        "momentum",
        "eps",
        "activation",
        "activation_param",
    )
    output = inplace_abn(x.clone(), weight, bias, *(case[field] for field in rest))
    output.backward(case["grad_output"])
    assert_close(output, case["output"])
    for field in ("running_mean", "running_var"):
        assert_close(case[field], case[f"new_{field}"])
    for field in ("input", "weight", "bias"):
        assert_close(case[field].grad, case[f"grad_{field}"])


def test_chamfer(target):
    case = load("chamfer", target.device)
    clouds = case["xyz1"], case["xyz2"]
    dist1, dist2, idx1, idx2 = chamfer.forward(*clouds)
    gradients = chamfer.backward(*clouds, idx1, idx2, case["grad_dist1"], case["grad_dist2"])
    assert_identical(idx1, case["idx1"])
    assert_identical(idx2, case["idx2"])
    for actual, field in zip(
        (dist1, dist2, *gradients), ("dist1", "dist2", "grad_xyz1", "grad_xyz2"), strict=True
    ):
        assert_close(actual, case[field])


@pytest.mark.parametrize("module", [gridding, gridding_distance], ids=lambda each: each.__name__)
def test_gridding(target, module):
    case = load(module.__name__, target.device)
    grid, weights, indexes = module.forward(*case["bounds"].tolist(), case["points"])
    assert_identical(indexes, case["indexes"])
    assert_close(weights, case["weights"])
    assert_close(grid, case["grid"])
    assert_close(module.backward(weights, indexes, case["grad_grid"]), case["grad_points"])


@pytest.mark.parametrize("side", [5, 6])
def test_gridding_reverse(target, side):
    case = load(f"reverse{side}", target.device)
    points = gridding.rev_forward(side, case["grid"])
    assert_close(points, case["points"])
    assert_close(
        gridding.rev_backward(points, case["grid"], case["grad_points"]), case["grad_grid"]
    )
