"""The Chamfer distance against brute force, and on every kind of input."""

import math

import pytest
import torch

import chamfer
from point_cloud_ops import ChamferDistance, chamfer_distance
from tests import references
from tests.point_cloud_ops.clouds import DISTRIBUTIONS, both_precisions, compare_chamfer
from tests.support import assert_close, assert_identical, every_layout


@pytest.mark.parametrize("dtype", both_precisions)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_values_and_gradients(target, dtype, distribution):
    compare_chamfer(target.device, dtype, (2, 700, 300), distribution)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (300, 5, 17), (1, 9000, 40), (2, 16, 32)])
def test_sizes(target, threads, sizes):
    threads(3)
    compare_chamfer(target.device, torch.float32, sizes)


@pytest.mark.parametrize("simd_level", [0, 1, 2])
def test_cpu_instruction_sets(cpu, override_tuning, simd_level):
    override_tuning(simd_level=simd_level)
    for distribution in ("surface", "ties on a lattice"):
        compare_chamfer("cpu", torch.float32, (1, 900, 800), distribution)


@every_layout
def test_layouts(kernels, layout):
    compare_chamfer(kernels.device, torch.float32, (3, 50, 70), layout=layout)


def check_padding_and_special_values(device):
    xyz1, xyz2 = torch.randn(4, 300, 3), torch.randn(4, 70, 3)
    xyz1[0, 5, 1], xyz1[0, 6, 0], xyz1[1, 299] = math.nan, math.inf, math.nan
    xyz1[3], xyz2[3] = xyz1[3] * 1e30, xyz2[3] * 1e30  # Their distances overflow.
    lengths = torch.tensor([[300, 100, 20, 300], [70, 33, 0, 70]], device=device)
    xyz1, xyz2 = (each.to(device).requires_grad_() for each in (xyz1, xyz2))
    dist1, dist2, idx1, idx2 = chamfer_distance(xyz1, xyz2, *lengths)
    torch.autograd.backward([dist1, dist2], [torch.ones_like(dist1), torch.ones_like(dist2)])

    assert dist1[0, 5:7].isnan().all() and (idx1[0, 5:7] == -1).all()
    finite = xyz1[:1].detach().cpu().double().index_fill(1, torch.tensor([5, 6]), 1e9)
    assert torch.equal(idx2[:1].cpu().long(), references.chamfer(xyz2[:1].cpu(), finite)[1])
    expected, indexes = references.chamfer(xyz1[1:2, :100].cpu(), xyz2[1:2, :33].cpu())
    assert_close(dist1[1:2, :100], expected)
    assert torch.equal(idx1[1:2, :100].cpu().long(), indexes)
    assert not dist1[1, 100:].any() and (idx1[1, 100:] == -1).all()
    assert (dist1[2, :20] == math.inf).all() and (idx1[2] == -1).all() and not dist2[2].any()
    assert (dist1[3] == math.inf).all() and not idx1[3].any()
    assert xyz1.grad.isfinite().all() and xyz2.grad.isfinite().all()
    assert not (xyz1.grad[0, 5:7].any() or xyz1.grad[1, 100:].any() or xyz1.grad[2].any())


def test_padding_and_special_values(target):
    check_padding_and_special_values(target.device)


@pytest.mark.parametrize("sizes", [(0, 4, 5), (2, 0, 5), (2, 3000, 0), (2, 0, 0)])
def test_empty_clouds(target, sizes):
    xyz1, xyz2 = (
        torch.randn(sizes[0], count, 3, device=target.device, requires_grad=True)
        for count in sizes[1:]
    )
    dist1, dist2, idx1, idx2 = chamfer_distance(xyz1, xyz2)
    (dist1.sum() + dist2.sum()).backward()
    assert dist1.shape == idx1.shape == xyz1.shape[:2] and dist2.shape == xyz2.shape[:2]
    assert dist1.isinf().all() and dist2.isinf().all() and (idx1 == -1).all() and (idx2 == -1).all()
    assert not xyz1.grad.any() and not xyz2.grad.any()


def test_a_million_identical_points(kernels):
    xyz1 = torch.full((1, 10**6, 3), 0.3, device=kernels.device, requires_grad=True)
    xyz2 = torch.zeros_like(xyz1, requires_grad=True)
    dist1, _, idx1, idx2 = chamfer_distance(xyz1, xyz2)
    dist1.sum().backward()
    assert not idx1.any() and not idx2.any() and not xyz2.grad[0, 1:].any()
    assert_close(xyz2.grad[0, 0], torch.full((3,), -0.6e6))


def test_results_are_the_same_for_any_thread_count(kernels, threads):
    clouds = [torch.randn(3, 5000, 3, device=kernels.device, requires_grad=True) for _ in range(2)]
    runs = []
    for count in (1, 3):
        threads(count)
        results = chamfer_distance(clouds[0], clouds[1] + 4)
        runs.append([*results, *torch.autograd.grad(results.dist1.sum(), clouds)])
    assert all(map(torch.equal, *runs))


def test_gradcheck(target):
    clouds = [
        torch.randn(2, count, 3, device=target.device, dtype=torch.float64, requires_grad=True)
        for count in (5, 7)
    ]
    lengths = torch.tensor([5, 3], device=target.device)

    def function(xyz1, xyz2):
        return chamfer_distance(xyz1, xyz2, lengths)[:2]

    assert torch.autograd.gradcheck(function, clouds, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, clouds)
    assert torch.autograd.gradcheck(lambda xyz2: function(clouds[0].detach(), xyz2), clouds[1:])


@pytest.mark.parametrize("batch_size", [1, 2])
def test_module_ignores_zeros_in_a_batch_of_one(target, batch_size):
    xyz1, xyz2 = torch.randn(2, batch_size, 40, 3, dtype=torch.float64)
    xyz1[:, 30:], xyz2[:, 0] = 0, torch.tensor([1, -1, 0])
    loss = ChamferDistance(ignore_zeros=True)(xyz1.to(target.device), xyz2.to(target.device))
    if batch_size == 1:
        xyz1, xyz2 = xyz1[:, :30], xyz2[:, 1:]
    assert_close(
        loss, references.chamfer(xyz1, xyz2)[0].mean() + references.chamfer(xyz2, xyz1)[0].mean()
    )


def test_half_precision_runs_in_float32(target):
    xyz1, xyz2 = torch.randn(2, 2, 30, 3, device=target.device)
    xyz1 = xyz1.bfloat16().requires_grad_()
    with torch.autocast(target.device, torch.bfloat16):
        distances = chamfer_distance(xyz1, xyz2).dist1
    assert_identical(distances, chamfer_distance(xyz1.float(), xyz2).dist1)
    assert torch.autograd.grad(distances.sum(), xyz1)[0].dtype == torch.bfloat16


def test_extension_functions(target):
    clouds = [
        torch.randn(2, count, 3, device=target.device, requires_grad=True) for count in (9, 6)
    ]
    results = chamfer.forward(*clouds)
    expected = chamfer_distance(*clouds)
    assert all(map(torch.equal, results, expected)) and not results[0].requires_grad
    grads = [torch.randn_like(distances) for distances in results[:2]]
    gradients = chamfer.backward(*clouds, *results[2:], *grads)
    for pair in zip(gradients, torch.autograd.grad(expected[:2], clouds, grads), strict=True):
        assert_close(*pair)
    out_of_range = results[2] + 6, results[3] - 2**30
    assert not any(each.any() for each in chamfer.backward(*clouds, *out_of_range, *grads))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"xyz1": torch.zeros(2, 4, 2)}, r"xyz1: expected shape \(B, N, 3\), got \(2, 4, 2\)"),
        ({"xyz2": torch.zeros(3, 4, 3)}, r"xyz2: expected shape \(2, M, 3\), got \(3, 4, 3\)"),
        ({"xyz2": torch.zeros(2, 4, 3, dtype=torch.int32)}, "xyz2: expected dtype"),
        ({"xyz2": torch.zeros(2, 4, 3, device="meta")}, "xyz2: expected a tensor on cpu"),
        ({"lengths1": torch.tensor([4, 5])}, "lengths1: expected values from 0 to 4, got 5"),
        ({"lengths2": torch.ones(2)}, "lengths2: expected an int32 or int64 tensor, got torch.f"),
        ({"lengths2": torch.tensor([1])}, r"lengths2: expected shape \(2\), got \(1,\)"),
    ],
)
def test_invalid_arguments(cpu, changes, message):
    with pytest.raises(ValueError, match=message):
        chamfer_distance(**{"xyz1": torch.zeros(2, 4, 3), "xyz2": torch.zeros(2, 4, 3), **changes})
