import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import cubic_feature_sampling as cubic
from cubic_feature_sampling import CubicFeatureSampling, CubicFeatureSamplingFunction, sample_grids
from tests import references
from tests.comparisons import compare_cubic
from tests.support import (
    assert_close,
    assert_identical,
    both_layouts,
    every_dtype,
    every_layout,
    to_float64_leaf,
    to_layout,
)

sample = CubicFeatureSampling()


@every_dtype
@every_layout
def test_matches_a_plain_loop(target, dtype, layout):
    compare_cubic(target.device, dtype, layout, (2, 5, 4, 7, 6), 33)


@pytest.mark.parametrize(("neighborhood_size", "channels"), [(1, 1), (1, 64), (2, 19), (3, 8)])
def test_neighborhoods_and_channel_counts(target, neighborhood_size, channels):
    compare_cubic(
        target.device, torch.float32, "contiguous", (2, channels, 7, 7, 7), 21, neighborhood_size
    )


@pytest.mark.parametrize("neighborhood_size", [1, 2])
def test_gradcheck(target, neighborhood_size):
    options = {"dtype": torch.float64, "device": target.device, "requires_grad": True}
    points = (torch.rand(2, 2, 3) * 2 - 1).to(target.device, torch.float64).requires_grad_()
    inputs = (points, torch.randn(2, 2, 3, 2, 3, **options), neighborhood_size)
    assert gradcheck(
        sample, inputs, fast_mode=neighborhood_size > 1, nondet_tol=0 if target.native else 1e-12
    )
    inputs = (points.detach(), *inputs[1:])
    assert gradgradcheck(lambda *each: sample(*each) ** 2, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_points_on_cell_boundaries_round_the_product_first(target, dtype):
    sides = torch.tensor([6, 10, 14])
    points = (torch.arange(15)[:, None] / sides * 2 - 1).to(dtype)[None]
    grid = torch.randn(1, 2, *sides)
    expected = references.cubic(points.float() * (sides / 2) + sides / 2, grid, 1)
    assert_identical(sample(points.to(target.device), grid.to(target.device)), expected)


@pytest.mark.parametrize("kernel", ["cubic_tiled", "cubic_slabs"])
def test_points_at_the_edge_outside_infinite_and_nan(target, override_tuning, kernel):
    override_tuning(**{kernel: 1})
    values = [1, -1, 1.6, -1.3, 3e9, -3e9, 1e38, torch.inf, -torch.inf]
    points = torch.zeros(1, len(values) + 1, 3)
    points[0, :, 1] = torch.tensor([*values, torch.nan])
    grid = torch.randn(1, 3, 4, 4, 4, device=target.device, requires_grad=True)
    output = sample(points.to(target.device), grid)
    output.backward(torch.ones_like(output))

    reference = to_float64_leaf(grid)
    expected = references.cubic(points[:, :-1].double() * 2 + 2, reference, 1)
    expected.sum().backward()
    assert_identical(output[:, :-1], expected.float())
    assert output[:, -1].isnan().all()
    assert_close(grid.grad, reference.grad)


def test_gradient_of_a_sum_and_of_the_points(target):
    points = (torch.rand(2, 9, 3, device=target.device) - 0.6).requires_grad_()
    grid = torch.randn(2, 3, 8, 8, 8, device=target.device, requires_grad=True)
    sample(points, grid).sum().backward()
    assert grid.grad.sum() == 2 * 9 * 8 * 3
    assert_identical(points.grad, torch.zeros(2, 9, 3))


@pytest.mark.parametrize("sizes", [(0, 5, 3, 4), (2, 0, 3, 4), (2, 5, 0, 4), (2, 5, 3, 0)])
def test_empty_inputs(target, sizes):
    clouds, points, channels, side = sizes
    grid = torch.ones(clouds, channels, side, side, side, device=target.device, requires_grad=True)
    output = sample(torch.zeros(clouds, points, 3, device=target.device), grid)
    output.sum().backward()
    assert_identical(output, torch.zeros(clouds, points, 8, channels))
    assert_identical(grid.grad, torch.zeros(grid.shape))


@pytest.mark.parametrize("binned", [0, 1])
def test_forward_and_backward_pair(target, override_tuning, binned):
    override_tuning(cubic_tiled=binned)
    points = torch.rand(2, 300, 3, device=target.device) * 7 - 1
    points[1, 2, 0] = torch.nan
    grid = torch.randn(2, 6, 5, 5, 5, device=target.device, requires_grad=True)
    rows, indexes = cubic.forward(5, 1, points, grid)
    grad = torch.randn_like(rows)
    grad_points, grad_grid = cubic.backward(5, 1, grad, indexes)

    numbered = torch.arange(1.0, 126).view(1, 1, 5, 5, 5).expand(2, -1, -1, -1, -1)
    assert_identical(indexes, references.cubic(points.cpu(), numbered, 1)[..., 0].int() - 1)
    expected = CubicFeatureSamplingFunction.apply(points, grid)
    assert_identical(rows, expected)
    assert_close(grad_grid, torch.autograd.grad(expected, grid, grad)[0])
    assert_identical(grad_points, torch.zeros(2, 300, 3))


def test_an_index_past_the_grid_raises_on_the_cpu_and_is_skipped_on_a_gpu(target):
    indexes = torch.tensor([[[0, 1, 8, 2**31 - 1, -1, -7, 7, 7]]], dtype=torch.int32)
    arguments = (2, 1, torch.ones(1, 1, 8, 1, device=target.device), indexes.to(target.device))
    if target.name in ("cpu", "portable"):
        with pytest.raises(RuntimeError, match="indexes: expected values below 8, got 2147483647"):
            cubic.backward(*arguments)
    else:
        assert cubic.backward(*arguments)[1].flatten().tolist() == [1, 1, 0, 0, 0, 0, 0, 2]


@every_dtype
@both_layouts
@pytest.mark.parametrize("binned", [0, 1])
def test_sample_grids_equals_three_calls_and_cat(target, override_tuning, dtype, layout, binned):
    override_tuning(cubic_tiled=binned)
    points = torch.rand(2, 40, 3, device=target.device) * 2.2 - 1.1
    shapes = [(2, 3, 8, 8, 8), (2, 16, 4, 5, 6), (2, 40, 2, 2, 2)]
    grids = [torch.randn(shape).to(target.device, dtype).requires_grad_() for shape in shapes]
    grids[1].requires_grad_(False)
    output = sample_grids(points, [to_layout(grid, layout) for grid in grids])
    calls = [sample(points, to_layout(grid, layout)).flatten(2) for grid in grids]
    expected = torch.cat(calls, dim=2)
    assert_identical(output, expected)
    grad = torch.randn_like(output)
    for actual, expected_value in zip(
        *(torch.autograd.grad(each, grids[::2], grad) for each in (output, expected)), strict=True
    ):
        assert_close(actual, expected_value, 0 if target.native else torch.finfo(dtype).eps * 2)


@pytest.mark.parametrize(
    ("points", "grid", "neighborhood_size", "message"),
    [
        ((2, 5, 2), (2, 3, 4, 4, 4), 1, r"ptcloud: expected shape \(2, N, 3\), got \(2, 5, 2\)"),
        ((1, 5, 3), (2, 3, 4, 4, 4), 1, r"ptcloud: expected shape \(2, N, 3\), got \(1, 5, 3\)"),
        ((2, 5, 3), (2, 3, 4, 4), 1, r"cubic_features: expected shape \(B, C, X, Y, Z\)"),
        ((2, 5, 3), (2, 3, 4, 4, 4), 0, "neighborhood_size: expected a positive integer, got 0"),
        (
            (2, 5, 3),
            (2, 3, 4, 4, 4),
            1.5,
            "neighborhood_size: expected a positive integer, got 1.5",
        ),
        ((2, 5, 3), (2, 3, 4, 4, 4), 10**6, "neighborhood_size: expected .* got 1000000"),
    ],
)
def test_wrong_arguments(target, points, grid, neighborhood_size, message):
    with pytest.raises(ValueError, match=message):
        sample(
            torch.zeros(points, device=target.device),
            torch.zeros(grid, device=target.device),
            neighborhood_size,
        )


def test_wrong_dtypes_devices_and_scales(target):
    points, grid = torch.zeros(1, 2, 3), torch.zeros(1, 1, 2, 2, 3, device=target.device)
    with pytest.raises(ValueError, match=r"cubic_features: expected dtype .* got torch\.int64"):
        sample(points, grid.long())
    with pytest.raises(ValueError, match=r"ptcloud: expected a tensor on .* got one on meta"):
        sample(points.to("meta"), grid)
    with pytest.raises(ValueError, match=r"cubic_features: expected shape \(B, C, 2, 2, 2\)"):
        cubic.forward(2, 1, points.to(target.device), grid)
    with pytest.raises(ValueError, match="grids: expected a sequence"):
        sample_grids(points, [])
