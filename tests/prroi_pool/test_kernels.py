"""Forces each CUDA kernel and launch plan, on inputs small enough for compute-sanitizer."""

import pytest
import torch

from tests.comparisons import compare_prroi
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

GENERAL_KERNELS = dict.fromkeys(
    [
        "prroi_large_bin",
        "prroi_lanes_per_bin",
        "prroi_column_tile",
        "prroi_single_bin",
    ],
    0,
)
KERNEL_OVERRIDES = {
    "separable": {},
    "rois_separable": {},
    "channel_tile": {},
    "separable_global": {"prroi_global_workspace": 1},
    "rois_separable_global": {"prroi_global_workspace": 1},
    "direct_subwarp": {"prroi_lanes_per_bin": 8},
    "direct_warp": {"prroi_lanes_per_bin": 32},
    "large_bin": {"prroi_large_bin": 1},
    "rois_large_bin": {"prroi_large_bin": 1},
    "column_tile": {"prroi_column_tile": 1},
    "single_bin": {"prroi_single_bin": 1},
}
SEPARABLE = "separable rois_separable channel_tile"
GLOBAL = "separable_global rois_separable_global"
LARGE_BIN = "large_bin rois_large_bin"

# "<kernels>: <description>": map shape, RoI count, pooled size, further overrides.
CUDA_CASES = {
    f"{SEPARABLE}: default plan": ((2, 40, 9, 21), 7, (5, 3), {}),
    f"{SEPARABLE}: several batches": (
        (1, 70, 6, 150),
        5,
        (9, 2),
        {**TINY_GPU, "prroi_threads": 64},
    ),
    f"{SEPARABLE}: one warp per tile": ((2, 33, 10, 70), 40, (6, 6), {"prroi_split": 1}),
    f"{SEPARABLE}: large map": ((2, 9, 66, 67), 20, (3, 3), {"prroi_split": 2, "prroi_tiles": 3}),
    f"{SEPARABLE}: few warps per block": ((2, 9, 12, 21), 20, (3, 2), TINY_GPU),
    f"{SEPARABLE}: bands of bin rows": ((2, 11, 12, 21), 6, (7, 3), {"prroi_bands": 3}),
    f"{SEPARABLE}: long sums": ((1, 8, 60, 60), 4, (1, 1), {}),
    f"{GLOBAL}: several tasks per block": ((2, 16, 9, 9), 9, (2, 2), TINY_GPU),
    f"{GLOBAL}: bands of bin rows": ((2, 3, 9, 9), 5, (5, 2), {"prroi_bands": 9}),
    f"{SEPARABLE}: RoI ranges": ((40, 9, 6, 6), 70, (2, 2), {"prroi_roi_ranges": 1}),
    f"{SEPARABLE}: more RoIs than a block lists": ((1, 2, 6, 6), 600, (1, 1), {}),
    "direct_subwarp: default plan": ((3, 7, 30, 21), 13, (2, 3), {}),
    "direct_warp: default plan": ((2, 2, 70, 75), 5, (2, 1), {}),
    "direct_warp single_bin: one warp per plane": ((3, 3, 40, 70), 11, (1, 1), {}),
    f"{LARGE_BIN}: one warp per task": ((2, 5, 70, 75), 5, (2, 3), {"prroi_warps_per_task": 1}),
    f"{LARGE_BIN}: one block per task": ((2, 2, 230, 45), 5, (1, 2), {"prroi_warps_per_task": 3}),
    f"{LARGE_BIN}: several blocks per task": ((2, 3, 300, 210), 4, (1, 1), {}),
    f"{LARGE_BIN}: several channel chunks": ((1, 37, 70, 40), 3, (2, 1), {}),
    f"{LARGE_BIN}: several tasks per block": ((2, 35, 40, 9), 3, (3, 2), TINY_GPU),
    "column_tile: one warp per tile": ((3, 7, 19, 70), 40, (11, 9), {"prroi_split": 1}),
    "column_tile: several warps per tile": ((2, 3, 9, 21), 70, (3, 2), {}),
}


@pytest.fixture(params=CUDA_CASES)
def case(request, override_tuning, layout):
    """The kernels, map shape, RoI count and pooled size of a case, with its overrides applied."""
    kernels = request.param.split(":")[0].split()
    *sizes, overrides = CUDA_CASES[request.param]
    override_tuning(
        **merge_kernel_overrides(GENERAL_KERNELS, KERNEL_OVERRIDES, kernels), **overrides
    )
    if layout == "channels_last":  # The single-bin kernel needs contiguous planes.
        kernels = ["channel_tile" if kernel == "single_bin" else kernel for kernel in kernels]
    return kernels, *sizes


@every_dtype
@both_layouts
def test_case_selects_its_kernels(case, dtype, layout):
    expected, *sizes = case
    module = native.MODULES["cpu"]
    actual = module.select_prroi_kernels(*sizes, DTYPE_CODES[dtype], layout == "channels_last")
    assert set(expected) <= set(actual)


@every_dtype
@both_layouts
def test_cuda_kernel(cuda, case, dtype, layout):
    expected, *sizes = case
    with expect_kernels("cuda", *expected):
        compare_prroi("cuda", dtype, layout, *sizes)


def test_map_too_wide_for_shared_memory(kernels, override_tuning):
    override_tuning(**GENERAL_KERNELS)
    expected = GLOBAL.split() if kernels.device == "cuda" else ["transposed"]
    with expect_kernels(kernels.device, *expected):
        compare_prroi(kernels.device, torch.float32, "contiguous", (1, 2, 2, 8000), 3, (1, 4))


@every_dtype
@both_layouts
@every_smaller_gpu
@pytest.mark.parametrize("channel_count", [3, 40])
def test_cuda_plans_of_smaller_gpus(cuda, override_tuning, dtype, layout, limits, channel_count):
    override_tuning(**limits)
    compare_prroi("cuda", dtype, layout, (1, channel_count, 20, 70), 20, (5, 5))
