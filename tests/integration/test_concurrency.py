"""Determinism, threads, streams and leaks."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from cubic_feature_sampling import CubicFeatureSampling
from inplace_abn import InPlaceABN
from prroi_pool import prroi_pool2d
from tests.comparisons import compare_abn, compare_cubic, compare_prroi
from tests.support import ROOT, assert_identical, make_random_rois, to_layout


def make_workload(device, size):
    """A function that runs every operator both ways, on inputs whose sums have many terms."""
    features = torch.randn(size, 40, 6 * size, 6 * size, device=device, requires_grad=True)
    rois = make_random_rois(20 * size, size, 6 * size, 6 * size, device).requires_grad_()
    large_map = torch.randn(1, 3, 80 + size, 80 + size, device=device)
    large_box = torch.tensor([[0, 3.5, 9.2, 79, 77]], device=device, requires_grad=True)
    grid = torch.randn(2, 40, 4, 4, 4, device=device, requires_grad=True)
    points = torch.rand(2, 50 * size**2, 3, device=device) * 2 - 1
    layer = InPlaceABN(40, track_running_stats=False).to(device)

    def run():
        outputs = [layer(to_layout(features, layout)) for layout in ("contiguous", "channels_last")]
        outputs += [prroi_pool2d(features, rois, 3, 3, 1.0), CubicFeatureSampling()(points, grid)]
        outputs.append(prroi_pool2d(features[:, :3], rois, 2, 2, 1.0))  # Few channels.
        outputs.append(prroi_pool2d(large_map, large_box, 1, 1, 1.0))
        outputs.append(CubicFeatureSampling()(points[:, :30], to_layout(grid, "channels_last")))
        inputs = [features, rois, large_box, grid, *layer.parameters()]
        return [
            *outputs,
            *torch.autograd.grad(outputs, inputs, [each.detach().sin() for each in outputs]),
        ]

    return run


def assert_all_identical(runs, expected):
    for results in runs:
        for actual, expected_value in zip(results, expected, strict=True):
            assert torch.equal(actual, expected_value)


def test_results_are_the_same_bit_for_bit(kernels):
    run = make_workload(kernels.device, 16 if kernels.device == "cuda" else 4)
    assert_all_identical([run() for _ in range(5)], run())


def test_slabs_of_uniform_and_clustered_clouds_repeat_bit_for_bit(cuda, override_tuning):
    override_tuning(cubic_slabs=1)
    grid = torch.randn(6, 2, 24, 24, 24, device="cuda", requires_grad=True)
    points = torch.randn(6, 9000, 3, device="cuda") * torch.logspace(-2, 0, 6).view(6, 1, 1).cuda()
    output = CubicFeatureSampling()(points, grid)
    grad = torch.randn_like(output)
    first, *others = [torch.autograd.grad(output, grid, grad, retain_graph=True) for _ in range(6)]
    assert_all_identical(others, first)


def test_several_python_threads(kernels):
    run = make_workload(kernels.device, 3)
    with ThreadPoolExecutor(4) as pool:
        assert_all_identical(pool.map(lambda _: run(), range(24)), run())


def test_kernels_run_on_the_current_stream(cuda):
    x = torch.randn(64, 8, 99, 99, device="cuda")
    layer = InPlaceABN(8).cuda().requires_grad_(False)
    expected, late = layer(x.clone()), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        output = layer(late.copy_(x))
    torch.cuda.synchronize()
    assert_identical(output, expected)


def race_two_streams_and_a_matrix_product():
    streams = [torch.cuda.Stream() for _ in range(3)]
    matrix = torch.randn(8192, 8192, device="cuda")
    runs, expected = [], []
    for stream in streams[1:]:
        with torch.cuda.stream(stream):
            runs.append(make_workload("cuda", 24))
            expected.append(runs[-1]())
    torch.cuda.synchronize()
    results = []
    for _ in range(15):
        with torch.cuda.stream(streams[0]):
            matrix @ matrix
        for stream, run in zip(streams[1:], runs, strict=True):
            with torch.cuda.stream(stream):
                results.append(run())
    torch.cuda.synchronize()
    for index in range(2):
        assert_all_identical(results[index::2], expected[index])


def test_no_deadlock_beside_other_streams(cuda):
    # In a process of its own, because a deadlock can only be ended by killing it.
    code = f"import {__name__} as tests; tests.race_two_streams_and_a_matrix_product()"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=120, check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_thousand_steps_leak_nothing(kernels):
    def get_memory_usage():
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
        return resident, torch.cuda.memory_allocated() if kernels.device == "cuda" else 0

    run = make_workload(kernels.device, 1)
    for _ in range(500):
        run()
    # A leak grows in every interval, whereas the heap also grows in isolated steps.
    samples = [get_memory_usage()]
    for _ in range(5):
        for _ in range(2000):
            run()
        samples.append(get_memory_usage())
    resident_growth, gpu_growth = torch.tensor(samples).diff(dim=0).T
    assert resident_growth.median() < 2000 * 64  # Less than one small allocation for each operator.
    assert gpu_growth.sum() <= 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current(cuda):
    with torch.cuda.device(0):
        compare_abn("cuda:1", torch.float32, "contiguous", (16, 24, 57, 56))
        compare_prroi("cuda:1", torch.float32, "contiguous", (2, 40, 9, 21), 7)
        compare_cubic("cuda:1", torch.float32, "contiguous", (2, 16, 4, 5, 6), 70)
        assert torch.cuda.current_device() == 0
