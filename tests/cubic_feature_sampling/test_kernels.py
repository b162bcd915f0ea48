"""Forces each kernel and launch plan, on inputs small enough for compute-sanitizer."""

import pytest
import torch

from tests.comparisons import compare_cubic
from tests.support import (
    DTYPE_CODES,
    TINY_GPU,
    both_layouts,
    every_dtype,
    every_smaller_gpu,
    expect_kernels,
    merge_kernel_overrides,
)
from triops import native

GENERAL_KERNELS = dict.fromkeys(["cubic_tiled", "cubic_transposed", "cubic_slabs"], 0)
KERNEL_OVERRIDES = {
    "forward_rows": {},
    "forward_transposed_rows": {"cubic_transposed": 1},
    "forward_tiles": {"cubic_tiled": 1},
    "backward_tiles": {},
    "backward_slabs": {"cubic_slabs": 1},
}
ROWS = "forward_rows backward_tiles"
TILES = "forward_tiles backward_tiles"

# "<kernels>: <description>": grid shape, point count, neighborhood size, further overrides.
CUDA_CASES = {
    f"{ROWS}: vectors": ((2, 16, 4, 5, 6), 70, 1, {}),
    f"{ROWS}: scalars": ((2, 7, 4, 5, 6), 70, 1, {}),
    f"{ROWS}: many narrow rows per block": ((2, 3, 4, 5, 6), 75, 2, TINY_GPU),
    f"{ROWS}: two lane groups": ((2, 13, 4, 5, 6), 90, 1, {"cubic_split": 1}),
    f"{ROWS}: few channels, mostly empty tiles": ((2, 9, 8, 8, 9), 3, 1, {}),
    f"{ROWS}: two lane groups, two channels per lane": ((2, 22, 4, 5, 6), 90, 1, {"cubic_pack": 2}),
    f"{ROWS}: four lane groups, two channels per lane": (
        (2, 16, 4, 5, 6),
        90,
        1,
        {"cubic_pack": 2},
    ),
    "forward_transposed_rows: many channels": ((2, 37, 4, 5, 7), 70, 1, {}),
    "forward_transposed_rows: few channels": ((2, 5, 9, 8, 11), 70, 1, {}),
    f"{TILES}: mostly empty": ((2, 40, 8, 8, 9), 3, 1, {}),
    f"{TILES}: one warp per tile": ((2, 37, 4, 5, 6), 300, 1, {"cubic_split": 1}),
    f"{TILES}: two channels per lane": ((2, 70, 4, 5, 6), 90, 1, {"cubic_split": 2}),
    f"{TILES}: several warps per tile": ((2, 5, 3, 4, 5), 80, 2, {"cubic_split": 16}),
    f"{TILES}: several tiles per bin": ((1, 3, 9, 9, 9), 300, 1, {"cubic_bins": 3}),
    "backward_slabs: default plan": ((2, 2, 40, 41, 42), 600, 1, {}),
    "backward_slabs: whole planes": ((7, 2, 9, 4, 5), 70, 1, {"multiprocessors": 1}),
    "backward_slabs: one line": ((2, 13, 5, 19, 7), 90, 1, {}),
    "backward_slabs: uneven bands": ((3, 12, 11, 19, 7), 90, 1, TINY_GPU),
    "backward_slabs: mostly empty": ((2, 3, 9, 8, 7), 3, 1, {}),
    "backward_slabs: wide neighborhood": ((1, 3, 4, 30, 5), 20, 3, {}),
    "backward_slabs: wide bins": ((1, 4, 9, 8, 7), 200, 1, {"cubic_bins": 3}),
    "backward_slabs: several segments": ((1, 1, 11, 6, 7), 2200, 1, {}),
}

uniform_and_clustered = pytest.mark.parametrize("spread", [1.2, 0.01], ids=["uniform", "clustered"])
both_slab_schedules = pytest.mark.parametrize(
    "heavy_threshold", [0, 10**6], ids=["one block per slab", "one warp per slab"]
)


@pytest.fixture
def force_kernels(override_tuning):
    """force_kernels(device, *kernels, **overrides) is a context in which those kernels must run."""

    def apply_overrides(device, *kernels, **overrides):
        override_tuning(
            **merge_kernel_overrides(GENERAL_KERNELS, KERNEL_OVERRIDES, kernels), **overrides
        )
        return expect_kernels(device, *kernels)

    return apply_overrides


@pytest.fixture(params=CUDA_CASES)
def case(request, override_tuning, layout):
    """The kernels, grid shape, point count and neighborhood size of a case, with its overrides."""
    kernels = request.param.split(":")[0].split()
    *sizes, overrides = CUDA_CASES[request.param]
    override_tuning(
        **merge_kernel_overrides(GENERAL_KERNELS, KERNEL_OVERRIDES, kernels), **overrides
    )
    if layout == "channels_last":  # Its rows are contiguous, so it has one forward kernel.
        kernels = ["forward_rows" if kernel.startswith("forward") else kernel for kernel in kernels]
    return kernels, *sizes


@every_dtype
@both_layouts
def test_case_selects_its_kernels(case, dtype, layout):
    expected, *sizes = case
    module = native.MODULES["cpu"]
    actual = module.select_cubic_kernels(*sizes, DTYPE_CODES[dtype], layout == "channels_last")
    assert set(expected) <= set(actual)


@every_dtype
@both_layouts
def test_cuda_kernel(cuda, case, dtype, layout):
    expected, *sizes = case
    with expect_kernels("cuda", *expected):
        compare_cubic("cuda", dtype, layout, *sizes)


@every_dtype
@pytest.mark.parametrize("kernel", ["forward_points", "forward_tiles"])
@pytest.mark.parametrize("thread_count", [1, 2, 4])
@pytest.mark.parametrize(
    "sizes",
    [
        ((3, 53, 9, 10, 11), 77, 1),
        ((2, 40, 8, 8, 9), 3, 1),
        ((2, 5, 3, 4, 5), 80, 2),
        ((2, 2, 3, 2, 5), 33, 3),
    ],
    ids=["many channels", "few points", "few channels", "neighborhood wider than the grid"],
)
def test_cpu_kernel(cpu, override_tuning, threads, dtype, kernel, thread_count, sizes):
    override_tuning(cubic_tiled=kernel == "forward_tiles")
    threads(thread_count)
    backward_kernel = "backward_tiles" if kernel == "forward_tiles" else "backward_sparse"
    with expect_kernels("cpu", kernel, backward_kernel):
        compare_cubic("cpu", dtype, "contiguous", *sizes)
    with expect_kernels("cpu", "forward_points", "backward_tiles"):
        compare_cubic("cpu", dtype, "channels_last", *sizes)


@pytest.mark.parametrize(
    ("point_count", "dtype", "expected"),
    [
        (10, torch.float32, ("forward_points", "backward_sparse")),
        (50, torch.float32, ("forward_tiles", "backward_tiles")),
        (50, torch.float64, ("forward_points", "backward_tiles")),
        (200, torch.float64, ("forward_tiles", "backward_tiles")),
    ],
)
def test_cpu_selection_follows_the_density(cpu, point_count, dtype, expected):
    with expect_kernels("cpu", *expected):
        compare_cubic("cpu", dtype, "contiguous", (2, 16, 12, 12, 12), point_count, 1)


@uniform_and_clustered
@pytest.mark.parametrize("split_count", [1, 2])
@pytest.mark.parametrize("bin_count", [20, 1024])
def test_cuda_tiles_with_heavy_bins(cuda, force_kernels, spread, split_count, bin_count):
    with force_kernels("cuda", *TILES.split(), cubic_split=split_count, cubic_bins=bin_count):
        compare_cubic("cuda", torch.float64, "contiguous", (2, 35, 23, 12, 11), 900, 1, spread)


@uniform_and_clustered
@pytest.mark.parametrize("split_count", [1, 2])
def test_tiles_with_many_segments(kernels, force_kernels, spread, split_count):
    with force_kernels(kernels.device, "forward_tiles", cubic_split=split_count):
        compare_cubic(kernels.device, torch.float64, "contiguous", (1, 2, 8, 8, 8), 2200, 2, spread)


@every_dtype
@both_layouts
@both_slab_schedules
@pytest.mark.parametrize("channel_count", [1, 6, 8, 31])
def test_cuda_slabs_with_a_clustered_cloud(
    cuda, force_kernels, dtype, layout, channel_count, heavy_threshold
):
    shape = (2, channel_count, 9, 8, 7)
    with force_kernels("cuda", "backward_slabs", cubic_heavy_threshold=heavy_threshold):
        compare_cubic("cuda", dtype, layout, shape, 700, 1, 0.3, dense_rows=True)


@both_slab_schedules
def test_cuda_slabs_with_many_segments(cuda, force_kernels, heavy_threshold):
    with force_kernels("cuda", "backward_slabs", **TINY_GPU, cubic_heavy_threshold=heavy_threshold):
        compare_cubic("cuda", torch.float64, "contiguous", (1, 1, 5, 4, 6), 35000, 1, 1.2)


@pytest.mark.parametrize("names", [TILES, "backward_slabs"])
def test_cuda_more_vertices_than_a_sorted_key_holds(cuda, force_kernels, names):
    with force_kernels("cuda", *names.split()):
        compare_cubic("cuda", torch.float32, "contiguous", (1, 1, 170, 150, 160), 3000)


@every_dtype
@both_layouts
@every_smaller_gpu
def test_cuda_plans_of_smaller_gpus(cuda, override_tuning, dtype, layout, limits):
    override_tuning(**limits, cubic_tiled=1)
    compare_cubic("cuda", dtype, layout, (1, 20, 14, 14, 14), 70)
    compare_cubic("cuda", dtype, layout, (1, 20, 4, 4, 4), 700)
