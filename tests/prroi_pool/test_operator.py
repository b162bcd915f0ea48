import os
import re
from pathlib import Path

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from prroi_pool import PrRoIPool2D, PrRoIPool2DFunction, _portable, mmcv, prroi_pool2d
from tests import references
from tests.comparisons import compare_prroi
from tests.support import (
    assert_close,
    assert_identical,
    both_layouts,
    every_dtype,
    every_layout,
    make_random_rois,
    to_float64_leaf,
    to_layout,
)

KERNELS = {
    "separable": {
        "prroi_lanes_per_bin": 0,
        "prroi_bands": 2,
        "prroi_column_tile": 0,
    },
    "column_tile": {
        "prroi_lanes_per_bin": 0,
        "prroi_roi_ranges": 1,
        "prroi_column_tile": 1,
    },
    "direct_subwarp": {"prroi_lanes_per_bin": 8},
    "direct_warp": {"prroi_lanes_per_bin": 32},
    "large_bins": {"prroi_large_bin": 1, "prroi_warps_per_task": 3, "prroi_single_bin": 0},
    "large_bins_in_parts": {"prroi_large_bin": 1, "prroi_warps_per_task": 20, "prroi_bands": 3},
}


@pytest.fixture(params=KERNELS)
def kernel_overrides(request, override_tuning):
    override_tuning(**{"prroi_large_bin": 0, **KERNELS[request.param]})


each_kernel = pytest.mark.usefixtures("kernel_overrides")


def run(features, rois, bins=(3, 2)):
    """The output and both gradients, for an upstream gradient that is the same in every RoI."""
    features, rois = features.clone().requires_grad_(), rois.to(features.device).requires_grad_()
    output = prroi_pool2d(features, rois, *bins, 1.0)
    grad = torch.linspace(-1, 2, output.shape[1:].numel()).view(output.shape[1:])
    return output, *torch.autograd.grad(output, (features, rois), grad.to(output).expand_as(output))


@every_dtype
@every_layout
def test_matches_quadrature(target, dtype, layout):
    compare_prroi(target.device, dtype, layout, (3, 5, 11, 19), 12, scale=0.5)


@both_layouts
@pytest.mark.parametrize(
    ("shape", "count", "bins"),
    [
        ((2, 40, 18, 18), 20, (5, 5)),
        ((1, 64, 32, 32), 3, (1, 1)),
        ((2, 3, 70, 90), 30, (7, 7)),
        ((2, 3, 400, 310), 3, (1, 1)),
        ((1, 1, 1, 1), 6, (2, 2)),
        ((2, 9, 5, 4), 4, (13, 17)),
    ],
)
def test_shapes(target, layout, shape, count, bins):
    compare_prroi(target.device, torch.float32, layout, shape, count, bins)


def test_gradcheck(target):
    features = torch.randn(
        2, 2, 5, 4, dtype=torch.float64, device=target.device, requires_grad=True
    )
    rois = make_random_rois(4, 2, 10, 8, target.device, torch.float64).requires_grad_()
    tolerance = {"nondet_tol": 0 if target.native else 1e-12}
    assert gradcheck(PrRoIPool2DFunction.apply, (features, rois, 2, 3, 0.5), **tolerance)
    for boxes in (rois, rois.detach()):
        assert gradgradcheck(
            prroi_pool2d, (features, boxes, 2, 3, 0.5), fast_mode=True, nondet_tol=1e-12
        )


@pytest.mark.parametrize("side", [1e-2, 1e-3, 1e-4])
@pytest.mark.parametrize("across_a_boundary", [False, True])
@each_kernel
def test_thin_boxes(target, side, across_a_boundary):
    start = 40 - side * 0.4 if across_a_boundary else 40.3
    rois = torch.tensor([[0, start, start, start + side, start + side]])
    ones = run(torch.ones(1, 1, 48, 48, device=target.device), rois, (7, 7))[0]
    assert (ones - 1).abs().max() <= 1e-5

    features = torch.randn(1, 4, 48, 48, device=target.device)
    output, _, grad_rois = run(features, rois, (7, 7))
    boxes = to_float64_leaf(rois)
    expected = references.prroi(to_float64_leaf(features), boxes.requires_grad_(), 7, 7, 1.0)
    expected.backward(torch.linspace(-1, 2, expected.numel()).view_as(expected).double())
    assert_close(output, expected, 1e-5)
    assert_close(grad_rois, boxes.grad, 1e-5)


@pytest.mark.parametrize("side", [1e4, 1e30, 3e38])
@each_kernel
def test_huge_boxes(target, side):
    features = torch.rand(1, 2, 16, 16, device=target.device)
    output, *gradients = run(features, torch.tensor([[0, -side, -side, side, side]]), (1, 1))
    assert all(each.isfinite().all() for each in gradients)
    expected = features.double().sum((2, 3), keepdim=True) / (2 * side) ** 2
    torch.testing.assert_close(output.double(), expected, rtol=1e-5, atol=1e-37)


@each_kernel
def test_boxes_without_area_give_zeros(target):
    rois = torch.tensor([[0, 2, 1, 2, 5], [0, 1, 3.3, 5, 3.3], [0, 4, 1, 2, 5], [0, 5, 5, 1, 1.0]])
    rois = torch.cat([rois, torch.tensor([[0, 1, 1, -1e30, 5]])])
    for result in run(torch.randn(1, 3, 8, 8, device=target.device), rois):
        assert not result.any()


@pytest.mark.parametrize("column", range(5))
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@each_kernel
def test_an_undefined_box_gives_nan_and_no_gradient(target, column, value):
    if column == 0 and target.name in ("cpu", "portable"):
        with pytest.raises(RuntimeError, match="batch index"):
            run(torch.zeros(2, 1, 4, 4), torch.tensor([[value, 0, 0, 1, 1]]))
        return
    features, rois = torch.randn(2, 3, 8, 8, device=target.device), make_random_rois(4, 2, 8, 8)
    expected = run(features, rois[1:].clone())
    rois[0, column] = value
    output, grad_features, grad_rois = run(features, rois)
    assert output[0].isnan().all() and not grad_rois[0].any()
    for actual, expected_value in zip(
        (output[1:], grad_features, grad_rois[1:]), expected, strict=True
    ):
        assert_close(actual, expected_value)


@pytest.mark.parametrize("index", [2, -1, 1.6, 1e20])
@each_kernel
def test_a_batch_index_out_of_range(target, index):
    features = torch.ones(2, 1, 4, 4, device=target.device)
    rois = torch.tensor([[1.4, 0, 0, 2, 2], [index, 0, 0, 2, 2]])
    if target.name in ("cpu", "portable"):
        with pytest.raises(
            RuntimeError, match=r"rois: expected a batch index in \[0, 2\).* in row 1"
        ):
            run(features, rois)
    else:
        output, grad_features, _ = run(features, rois)
        assert output[1].isnan().all() and not grad_features[0].any()
        assert_close(output[0], torch.ones(1, 3, 2))


@both_layouts
@each_kernel
def test_a_nan_in_the_map_reaches_only_its_bins(target, layout):
    features = torch.zeros(1, 8, 12, 12, device=target.device)
    features[0, 1, 3, 7] = torch.nan
    rois = torch.tensor([[0, 0, 0, 10, 10.0]], device=target.device)
    output = prroi_pool2d(to_layout(features, layout), rois, 5, 5, 1.0)
    assert output.isnan().nonzero().tolist() == [[0, 1, 1, 3]]


@both_layouts
@each_kernel
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("channel_count", [2, 40])
@pytest.mark.parametrize(("bins", "single"), [(1, 0), (1, 1), (3, 0)])
def test_a_gradient_that_is_not_finite_stays_in_its_bin(
    kernels, override_tuning, layout, value, channel_count, bins, single
):
    override_tuning(prroi_single_bin=single)
    features = torch.zeros(2, channel_count, 20, 45, device=kernels.device, requires_grad=True)
    rois = features.new_tensor([[1, 2.5, 3.5, 2.5 + 3 * bins, 3.5 + 4 * bins], [1, 0, 0, 44, 19]])
    output = prroi_pool2d(to_layout(features, layout), rois, bins, bins, 1.0)
    grad = torch.randn_like(output)
    (expected,) = torch.autograd.grad(output, features, grad, retain_graph=True)
    grad[0, 1, 0, 0] = expected[1, 1, 3:9, 2:7] = value
    torch.testing.assert_close(
        torch.autograd.grad(output, features, grad)[0], expected, equal_nan=True
    )


@pytest.mark.parametrize(("dtype", "max_images"), [(torch.bfloat16, 257), (torch.float16, 2049)])
def test_half_precision_rois_must_hold_every_batch_index(target, dtype, max_images):
    features = torch.arange(max_images + 1.0, device=target.device).view(-1, 1, 1, 1)
    features = features.expand(-1, 1, 2, 2)
    rois = torch.tensor([[max_images - 1, 0, 0, 1, 1]], device=target.device, dtype=dtype)
    assert prroi_pool2d(features[:-1], rois, 1, 1, 1.0).item() == max_images - 1
    with pytest.raises(ValueError, match=f"rois: expected a dtype .* of {max_images + 1} images"):
        prroi_pool2d(features, rois, 1, 1, 1.0)


def read_peak_resident_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc")
@both_layouts
@pytest.mark.parametrize("large", [0, 1])
def test_cpu_scratch_memory_follows_the_box(cpu, override_tuning, layout, large):
    override_tuning(prroi_large_bin=large)
    features = to_layout(torch.ones(1, 9, 1, 10**6), layout).requires_grad_()
    rois = torch.tensor([[0, 500, 0, 508, 1.0]], requires_grad=True)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = read_peak_resident_bytes()
    gradient, _ = torch.autograd.grad(
        prroi_pool2d(features, rois, 2, 2, 1.0).sum(), (features, rois)
    )
    assert read_peak_resident_bytes() - before < 1.5 * gradient.nbytes
    assert float(gradient.sum()) == pytest.approx(9 * 4 * 0.5)


@pytest.mark.parametrize("sizes", [(2, 3, 4, 0), (0, 3, 4, 0), (2, 0, 4, 5), (2, 3, 0, 5)])
@each_kernel
def test_empty_inputs(target, sizes):
    images, channels, side, count = sizes
    features = torch.ones(images, channels, side, side, device=target.device)
    results = run(features, make_random_rois(count, 2, 4, 4))
    for result, shape in zip(
        results, [(count, channels, 3, 2), features.shape, (count, 5)], strict=True
    ):
        assert_identical(result, torch.zeros(shape))


def test_other_ways_to_give_boxes(target):
    features = torch.randn(3, 2, 9, 9, device=target.device)
    rois = torch.tensor([[0, 1, 2, 7, 8], [2, 0, 0, 3, 5], [2, 4, 4, 6, 9]], device=target.device)
    layer = PrRoIPool2D(2, 3, 1.0)
    expected = layer(features, rois.float())
    lists = [rois[:1, 1:], rois[:0, 1:], rois[1:, 1:]]
    for boxes in (rois, rois.int(), rois.half(), rois.bfloat16(), rois.double(), lists):
        assert_identical(layer(features, boxes), expected)
    assert_identical(layer(features, to_layout(rois.float(), "transposed")), expected)
    assert_identical(mmcv.PrRoIPool((2, 3))(features, rois), expected)
    assert_identical(
        mmcv.prroi_pool(features, rois, 2, 0.5), prroi_pool2d(features, rois, 2.0, 2, 0.5)
    )


def test_training_does_not_keep_the_map(kernels):
    features = torch.randn(1, 2, 6, 6, device=kernels.device, requires_grad=True)
    output = prroi_pool2d(features, make_random_rois(3, 1, 6, 6, kernels.device), 2, 2, 1.0)
    assert [each.shape for each in output.grad_fn.saved_tensors if each is not None] == [(3, 5)]


def test_the_portable_form_in_several_chunks(monkeypatch):
    monkeypatch.setenv("TRIOPS_BACKEND", "portable")
    monkeypatch.setattr(_portable, "_CHUNK_ELEMENTS", 1000)
    compare_prroi("cpu", torch.float32, "contiguous", (3, 5, 11, 19), 25)


@pytest.mark.parametrize(
    ("features", "rois", "rest", "message"),
    [
        ((3, 4, 4), (2, 5), (2, 2, 1), r"features: expected shape \(B, C, H, W\), got \(3, 4, 4\)"),
        ((1, 3, 4, 4), (2, 4), (2, 2, 1), r"rois: expected shape \(R, 5\), got \(2, 4\)"),
        ((1, 3, 4, 4), (2, 5), (0, 2, 1), "pooled_height: expected a positive integer, got 0"),
        ((1, 3, 4, 4), (2, 5), (2, "a", 1), "pooled_width: expected a positive integer, got 'a'"),
        ((1, 3, 4, 4), (2, 5), (2**31, 2, 1), r"pooled_height \* pooled_width: expected at most"),
        ((1, 3, 4, 4), (2, 5), (2, 2, torch.nan), "spatial_scale: expected a positive.* got nan"),
    ],
)
def test_wrong_arguments(target, features, rois, rest, message):
    with pytest.raises(ValueError, match=message):
        prroi_pool2d(
            *(torch.zeros(shape, device=target.device) for shape in (features, rois)), *rest
        )


def test_the_originals_import_paths():
    names = {}
    exec("from prroi_pool import *", names)
    exec("from prroi_pool.prroi_pool import PrRoIPool2D as Layer", names)
    exec("from prroi_pool.functional import prroi_pool2d, PrRoIPool2DFunction", names)
    assert names["PrRoIPool2D"] is names["Layer"] is PrRoIPool2D
    assert PrRoIPool2D(7, 7, 0.5).state_dict() == {}
