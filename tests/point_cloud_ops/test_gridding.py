"""Gridding, its reverse and the gridding loss against their references."""

import math

import pytest
import torch

import gridding
import gridding_distance
from point_cloud_ops import Gridding, GriddingLoss, GriddingReverse
from tests import references
from tests.point_cloud_ops.clouds import both_precisions
from tests.support import assert_close, every_layout, to_float64_leaf, to_layout


def compare_with_reference(function, reference, *inputs, layout="contiguous"):
    """`inputs` need gradients, and `reference` takes float64 copies of them."""
    leaves = [to_float64_leaf(each) for each in inputs]
    output, expected = function(*(to_layout(each, layout) for each in inputs)), reference(*leaves)
    grad = torch.randn(output.shape).to(output)
    output.backward(grad)
    expected.backward(to_float64_leaf(grad))
    assert output.dtype == inputs[0].dtype and output.is_contiguous()
    assert_close(output, expected)
    for tensor, leaf in zip(inputs, leaves, strict=True):
        assert_close(tensor.grad, leaf.grad)


def make_points(device, dtype, count=200):
    """Some lie outside the grid, some on its vertices, and some are padding."""
    points = torch.rand(3, count, 3) * 2.6 - 1.3
    points[:, :20] = (points[:, :20] * 4).round() / 4
    points[1, count // 2 :] = 0
    points[2, count // 4 :] = points[2, -1].clone() / 2
    return points.to(device, dtype).requires_grad_()


def compute_dense_grids(points, lows, highs):
    is_padding = points.sum(2, keepdim=True) == 0
    return references.gridding(points.masked_fill(is_padding, 1e9), lows, highs)


def compute_gridding_reference(points):
    return compute_dense_grids(points * 4, [-4] * 3, [3] * 3).sum(-1).flatten(1)


def make_grid(device, dtype, side):
    grid = torch.rand(2, side, side, side) * (torch.rand(2, side, side, side) < 0.3)
    return grid.to(device, dtype).requires_grad_()


@pytest.mark.parametrize("dtype", both_precisions)
def test_gridding(target, dtype):
    compare_with_reference(
        Gridding(8), compute_gridding_reference, make_points(target.device, dtype, 900)
    )


@pytest.mark.parametrize("dtype", both_precisions)
@pytest.mark.parametrize("side", [2, 7, 12])
def test_reverse(target, dtype, side):
    grid = make_grid(target.device, dtype, side)
    compare_with_reference(
        GriddingReverse(side), lambda it: references.gridding_reverse(it) * 2 / side, grid
    )


@pytest.mark.parametrize("dtype", both_precisions)
def test_loss_equals_that_of_dense_grids(target, dtype):
    def compute_reference(predicted, expected):
        loss = 0
        for scale, alpha in ((8, 0.1), (4, 2.0)):
            points = torch.cat([predicted, expected], 1).detach().flatten(0, 1) * scale / 2
            bounds = (points.amin(0).floor() - 1).tolist(), (points.amax(0).ceil() + 1).tolist()
            grids = [compute_dense_grids(it * scale / 2, *bounds) for it in (predicted, expected)]
            loss = loss + alpha * torch.nn.functional.l1_loss(*grids)
        return loss

    clouds = make_points(target.device, dtype), make_points(target.device, dtype, 90)
    compare_with_reference(GriddingLoss([8, 4], [0.1, 2.0]), compute_reference, *clouds)


@every_layout
def test_layouts(kernels, layout):
    points = make_points(kernels.device, torch.float32)
    compare_with_reference(Gridding(8), compute_gridding_reference, points, layout=layout)
    grid = make_grid(kernels.device, torch.float32, 4)
    compare_with_reference(
        GriddingReverse(4), lambda it: references.gridding_reverse(it) / 2, grid, layout=layout
    )


def test_gradcheck(target):
    def make_tensor(*shape):
        return torch.rand(shape, device=target.device, dtype=torch.float64, requires_grad=True)

    for function, inputs in (
        (Gridding(4), [make_tensor(2, 5, 3)]),
        (GriddingReverse(3), [make_tensor(2, 3, 3, 3)]),
        (GriddingLoss([4], [1.0]), [make_tensor(2, 5, 3), make_tensor(2, 4, 3)]),
    ):
        assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("value", [math.nan, math.inf, -1e30, 1.5])
def test_a_point_that_is_outside_or_not_finite_adds_nothing(target, value):
    points = torch.rand(1, 5, 3, device=target.device) / 2
    points[0, 2, 1] = value
    grid = Gridding(8)(points.requires_grad_())
    grid.square().sum().backward()
    assert_close(grid, Gridding(8)(points[:, [0, 1, 3, 4]]))
    assert points.grad.isfinite().all() and not points.grad[0, 2].any()
    loss = GriddingLoss([8], [1.0])(points, torch.rand_like(points))
    assert loss.isnan() == (not math.isfinite(value))


def test_nan_in_a_grid_reaches_only_its_cells(target):
    grid = torch.ones(1, 5, 5, 5, device=target.device)
    grid[0, 2, 2, 0] = math.nan
    is_nan = GriddingReverse(5)(grid).isnan().any(2).view(5, 5, 5)
    assert is_nan[2:4, 2:4, 1].all() and is_nan.sum() == 4


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3)])
def test_empty_clouds(target, shape):
    points = torch.zeros(shape, device=target.device, requires_grad=True)
    grid, loss = Gridding(4)(points), GriddingLoss([4], [1.0])(points, points)
    (grid.sum() + loss).backward()
    assert grid.shape == (shape[0], 64) and not grid.any() and loss == 0
    assert points.grad.shape == shape
    assert GriddingReverse(4)(grid.view(-1, 4, 4, 4)).shape == (shape[0], 64, 3)


def test_a_million_identical_points(kernels):
    point = torch.tensor([[[0.1, 0.2, 0.3]]], device=kernels.device)
    assert_close(Gridding(8)(point.expand(1, 10**6, 3)), Gridding(8)(point).double() * 10**6)


def test_extension_functions(target):
    points = (torch.rand(2, 50, 3, device=target.device) * 7 - 3).requires_grad_()
    leaf = to_float64_leaf(points)
    per_corner = references.gridding(leaf, (-2, 0, -3), (2, 3, 4)).flatten(1, 3)
    bounds = (-2, 2, 0, 3, -3, 4)
    for module, arguments, expected in (
        (gridding, bounds, per_corner.sum(2)),
        (gridding_distance, torch.tensor(bounds, device=target.device).float(), per_corner),
    ):
        grid, weights, indexes = module.forward(*arguments, points)
        assert_close(grid, expected)
        assert not grid.requires_grad and indexes.dtype == torch.int32 and indexes.min() == -1
        grad = torch.randn_like(grid)
        (expected_gradient,) = torch.autograd.grad(expected, leaf, to_float64_leaf(grad), True)
        assert_close(module.backward(weights, indexes, grad), expected_gradient)
        assert not module.backward(weights, indexes + 2**30, grad).any()

    grid = make_grid(target.device, torch.float32, 6)
    leaf = to_float64_leaf(grid)
    cloud, expected = gridding.rev_forward(6, grid), references.gridding_reverse(leaf)
    assert_close(cloud, expected)
    expected.backward(to_float64_leaf(cloud))
    assert_close(gridding.rev_backward(cloud, grid, cloud), leaf.grad.flatten(1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: Gridding(2048)(x), "scale: expected a grid of at most 2147483646 vertices"),
        (lambda x: Gridding()(x), "scale: expected at least 2, got 1"),
        (lambda x: Gridding(4)(x[0]), r"ptcloud: expected shape \(B, N, 3\), got \(4, 3\)"),
        (lambda x: GriddingReverse(4)(x[None]), r"grid: expected shape \(B, 4, 4, 4\)"),
        (lambda x: GriddingLoss([4, 8], [1]), "alphas: expected a weight for each of 2 scales"),
        (lambda x: gridding.forward(0, 1, 0, 1, 3, 1, x), "bounds: expected .* min at most"),
        (lambda x: gridding.forward(0, 1, 0, 1, 0, math.nan, x), "bounds: expected 32-bit int"),
        (lambda x: gridding_distance.forward(*[0, 999] * 3, x), "got 1000 x 1000 x 1000"),
    ],
)
def test_invalid_arguments(cpu, function, message):
    with pytest.raises(ValueError, match=message):
        function(torch.zeros(2, 4, 3))


def test_a_grid_too_large_to_allocate_is_refused(kernels):
    with pytest.raises(RuntimeError, match="allocate"):
        Gridding(1024)(torch.zeros(10**5, 1, 3, device=kernels.device))
