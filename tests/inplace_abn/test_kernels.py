"""Forces each CUDA kernel and launch plan, on inputs small enough for compute-sanitizer."""

import math

import pytest
import torch
from torch.nn import functional as F

from inplace_abn import ABN, InPlaceABN, _ops
from inplace_abn._autograd import CallOptions, defer_normalization, normalize_eagerly
from inplace_abn._settings import RAW_WEIGHT, make_settings
from tests.comparisons import compare_abn, compare_abn_residual, compare_half_conversions
from tests.support import (
    DTYPE_CODES,
    TINY_GPU,
    assert_close,
    both_layouts,
    every_dtype,
    every_smaller_gpu,
    expect_kernels,
    to_layout,
)
from triops import native

KERNEL_OVERRIDES = {
    "fused_nchw": {"abn_register": 0, "abn_nhwc": 0},
    "fused_nhwc": {"abn_register": 0, "abn_nhwc": 1},
    "register": {"abn_register": 1},
}
ONE_SM = {**TINY_GPU, "multiprocessors": 1}

# "<kernel>: <description>": shape, layout, further overrides.
CUDA_CASES = {
    "fused_nchw: one block per tile": ((3, 5, 16, 16), "contiguous", {}),
    "fused_nchw: unaligned planes": ((3, 5, 17, 19), "contiguous", {}),
    "fused_nchw: small unaligned planes": ((9, 3, 7, 7), "contiguous", {}),
    "fused_nchw: planes of one element": ((70, 3), "contiguous", {}),
    "fused_nchw: odd offset": ((3, 2, 700), "odd_offset", {}),
    "fused_nchw: block group": ((6, 3, 64, 64), "contiguous", {"abn_blocks_per_tile": 5}),
    "fused_nchw: two-stage reduction": (
        (7, 2, 33, 33),
        "contiguous",
        {"abn_blocks_per_tile": 40, "abn_threads": 32},
    ),
    "fused_nchw: several tiles per group": (
        (4, 11, 63, 63),
        "contiguous",
        {**TINY_GPU, "abn_blocks_per_tile": 2},
    ),
    "fused_nchw: many small channels": ((3, 9, 404), "contiguous", {"multiprocessors": 2}),
    "fused_nchw: larger than shared memory": ((5, 2, 131, 131), "contiguous", ONE_SM),
    "fused_nhwc: one block per tile": ((9, 80, 2, 2), "channels_last", {}),
    "fused_nhwc: unaligned rows": ((9, 13, 5, 5), "channels_last", {}),
    "fused_nhwc: unaligned rows, block group": (
        (7, 6, 21, 21),
        "channels_last",
        {"abn_blocks_per_tile": 3},
    ),
    "fused_nhwc: unaligned rows of planes": ((21, 5, 3), "contiguous", {}),
    "fused_nhwc: long unaligned rows": ((19, 301), "contiguous", {}),
    "fused_nhwc: odd offset": ((40, 24), "odd_offset", {}),
    "fused_nhwc: small planes": ((11, 24, 7, 7), "contiguous", {}),
    "fused_nhwc: block group": ((4, 16, 20, 20), "channels_last", {"abn_blocks_per_tile": 3}),
    "fused_nhwc: two-stage reduction": (
        (4, 72, 15, 15),
        "channels_last",
        {"abn_blocks_per_tile": 23, "abn_threads": 64},
    ),
    "fused_nhwc: several tiles per group": (
        (3, 200, 16, 16),
        "channels_last",
        {**TINY_GPU, "abn_blocks_per_tile": 3},
    ),
    "fused_nhwc: larger than shared memory": ((3, 40, 33, 33), "channels_last", ONE_SM),
    "fused_nhwc: rows of several cache lines": ((5, 192, 9, 7), "channels_last", {}),
    "register: vectors": ((3, 5, 16, 16), "contiguous", {}),
    "register: most vectors": ((7, 2, 560), "contiguous", {}),
    "register: most scalars": ((25, 3, 17, 19), "contiguous", {}),
    "register: odd offset": ((3, 2, 64), "odd_offset", {}),
    "register: channels-last": ((9, 5, 3, 5), "channels_last", {}),
    "register: several channels per block": ((9, 37, 3, 5), "channels_last", TINY_GPU),
    "register: several short planes per block": ((50, 7, 3), "contiguous", TINY_GPU),
}


@pytest.fixture(params=CUDA_CASES)
def case(request, override_tuning):
    """The kernel, shape and layout of a case, with its overrides applied."""
    kernel = request.param.split(":")[0]
    shape, layout, overrides = CUDA_CASES[request.param]
    override_tuning(**KERNEL_OVERRIDES[kernel], **overrides)
    return kernel, shape, layout


def select_kernels(shape, dtype, layout):
    """The forward and backward kernels that an H100 runs in training."""
    batch_size, channel_count, plane_size = shape[0], shape[1], math.prod(shape[2:])
    sizes = (batch_size, channel_count, plane_size)
    if layout == "channels_last":
        sizes = (batch_size * plane_size, channel_count, 1)
    return native.MODULES["cpu"].select_abn_kernels(
        sizes, DTYPE_CODES[dtype], layout != "odd_offset"
    )


@every_dtype
def test_case_selects_its_kernel(case, dtype):
    kernel, shape, layout = case
    assert select_kernels(shape, dtype, layout) == [kernel, kernel]


@every_dtype
@pytest.mark.parametrize("kind", [InPlaceABN, ABN])
def test_cuda_kernel(cuda, case, dtype, kind):
    kernel, shape, layout = case
    with expect_kernels("cuda", kernel):
        compare_abn("cuda", dtype, layout, shape, kind)
    with expect_kernels("cuda", "elementwise"):
        compare_abn("cuda", dtype, layout, shape, kind, training=False)
        compare_abn("cuda", dtype, layout, shape, kind, training=False, affine=False)


@every_dtype
@pytest.mark.parametrize("activation", ["relu", "silu"], ids=["from the mask", "from the residual"])
def test_cuda_kernel_with_a_residual(cuda, case, override_tuning, dtype, activation):
    kernel, shape, layout = case
    if kernel == "register":  # It takes no residual.
        override_tuning(abn_register=0)
        kernel = select_kernels(shape, dtype, layout)[0]
        override_tuning(abn_register=1)
    with expect_kernels("cuda", kernel):
        compare_abn_residual("cuda", dtype, layout, shape, activation)
    with expect_kernels("cuda", "elementwise", kernel):
        compare_abn_residual("cuda", dtype, layout, shape, activation, training=False)
    with expect_kernels("cuda", "elementwise"):
        compare_abn_residual("cuda", dtype, layout, shape, activation, training=False, affine=False)


@every_dtype
@both_layouts
@pytest.mark.parametrize("kind", [InPlaceABN, ABN])
@pytest.mark.parametrize("batch_size", [3, 8], ids=["scalar tail", "whole vectors"])
def test_cuda_elementwise_elu(cuda, dtype, layout, kind, batch_size):
    options = {"activation": "elu", "affine": False, "training": False}
    with expect_kernels("cuda", "elementwise"):
        compare_abn("cuda", dtype, layout, (batch_size, 5, 15, 17), kind, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("training", [True, False])
def test_cuda_kernel_with_a_deferred_layer(cuda, case, dtype, training):
    kernel, shape, layout = case
    inputs = [to_layout(torch.randn(shape, device="cuda").to(dtype) + 1, layout) for _ in range(2)]
    layers = torch.rand(2, 4, shape[1], device="cuda") + 0.5  # Parameters and running statistics.
    calls = [
        CallOptions(*layer[2:], None, 0.1, make_settings(training, 1e-5, RAW_WEIGHT, name, 0))
        for layer, name in zip(layers, ("identity", "relu"), strict=True)
    ]
    expected = sum(
        F.batch_norm(x.double(), *layer[2:], *layer[:2], training)
        for x, layer in zip(inputs, layers.double(), strict=True)
    )
    with expect_kernels("cuda", kernel if training else "elementwise"):
        residual, statistics = defer_normalization(inputs[0], *layers[0, :2], calls[0], False)
    call = calls[1]._replace(residual_statistics=statistics)
    output = normalize_eagerly(inputs[1], *layers[1, :2], residual, call, False)
    assert_close(output, expected.relu())


def test_cuda_local_statistics(cuda, case):
    kernel, shape, layout = case
    x = torch.randn(shape, device="cuda") + 3
    given = to_layout(x, layout)
    with expect_kernels("cuda", kernel):
        count, mean, squares, _ = _ops.forward_local_stats(given).unbind(1)

    values = x.double().movedim(1, 0).flatten(1)
    assert torch.equal(given, x) and (count == values.shape[1]).all()
    assert_close(mean, values.mean(1), 1e-6)
    assert_close(squares, values.var(1, correction=0) * values.shape[1], 1e-5)


@every_dtype
def test_cuda_rows_not_aligned_to_cache_lines(cuda, dtype):
    with expect_kernels("cuda", "fused_nhwc"):
        compare_abn("cuda", dtype, "contiguous", (21000, 280))


@every_dtype
@both_layouts
@every_smaller_gpu
def test_cuda_plans_of_smaller_gpus(cuda, override_tuning, dtype, layout, limits):
    override_tuning(**limits)
    compare_abn("cuda", dtype, layout, (16, 24, 57, 56))
    override_tuning(abn_register=0)
    compare_abn("cuda", dtype, layout, (28, 245))  # Its partial sums are larger than its ring.


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cuda_converts_every_half_value_as_torch_does(cuda, dtype):
    compare_half_conversions("cuda", dtype)
