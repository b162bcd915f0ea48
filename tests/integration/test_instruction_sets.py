"""The CPU kernels under each instruction set that the processor has."""

import pytest
import torch

from inplace_abn import ABN, InPlaceABN
from tests.comparisons import (
    compare_abn,
    compare_cubic,
    compare_half_conversions,
    compare_prroi,
    compute_abn_reference,
    make_random_layer,
)
from tests.support import assert_close, both_layouts, every_dtype, expect_kernels
from triops import native


@pytest.fixture(params=range(3), ids=["baseline", "avx2", "avx512"])
def level(request, cpu, override_tuning):
    override_tuning(simd_level=request.param)
    if native.MODULES["cpu"].simd_level() != request.param:
        pytest.skip("the processor lacks this instruction set")
    return request.param


@every_dtype
@both_layouts
def test_abn_and_cubic(level, threads, dtype, layout):
    threads(level + 1)
    for kind, activation in (
        (InPlaceABN, "leaky_relu"),
        (InPlaceABN, "elu"),
        (ABN, "relu"),
        (ABN, "silu"),
    ):
        with expect_kernels("cpu", "nchw" if layout == "contiguous" else "nhwc"):
            compare_abn("cpu", dtype, layout, (5, 5, 150, 150), kind, activation=activation)
    for shape in ((3, 1100, 2, 3), (1031, 7), (9, 5, 7, 7), (70, 21, 3)):
        compare_abn("cpu", dtype, layout, shape, activation="elu")
    compare_cubic("cpu", dtype, layout, (2, 35, 12, 13, 14), 9)
    compare_cubic("cpu", dtype, layout, (2, 35, 7, 7, 7), 99)


# "<kernel>: <description>": overrides.
PRROI_CASES = {
    "transposed: default plan": {"prroi_large_bin": 0},
    "rows: default plan": {"prroi_large_bin": 1},
    "rows: several bands": {"prroi_large_bin": 1, "prroi_bands": 5},
}
SINGLE_BIN_SIZES = [((6, 3, 37, 45), 12, (1, 1)), ((3, 301, 11, 13), 5, (1, 1))]


@every_dtype
@both_layouts
@pytest.mark.parametrize("case", PRROI_CASES)
def test_prroi(level, threads, override_tuning, dtype, layout, case):
    threads(level + 1)
    override_tuning(prroi_single_bin=0, **PRROI_CASES[case])
    for sizes in [
        ((1, 19, 40, 40), 9, (5, 5)),
        ((2, 3, 21, 19), 9, (5, 4)),
        ((2, 7, 9, 38), 30, (3, 4)),
        *SINGLE_BIN_SIZES,
    ]:
        with expect_kernels("cpu", case.split(":")[0]):
            compare_prroi("cpu", dtype, layout, *sizes)


@every_dtype
@pytest.mark.parametrize("sizes", SINGLE_BIN_SIZES)
def test_prroi_single_bin(level, threads, dtype, sizes):
    threads(level + 1)
    with expect_kernels("cpu", "single_bin"):
        compare_prroi("cpu", dtype, "contiguous", *sizes)


@pytest.mark.parametrize(
    ("channel_count", "pooled_size", "expected"),
    [(2, (1, 1), ["single_bin", "rows"]), (1, (3, 3), ["rows"]), (40, (3, 3), ["transposed"])],
)
def test_prroi_selection_follows_the_channel_count(cpu, channel_count, pooled_size, expected):
    with expect_kernels("cpu", *expected):
        compare_prroi(
            "cpu", torch.float32, "contiguous", (1, channel_count, 20, 20), 200, pooled_size
        )


@every_dtype
@pytest.mark.parametrize("shape", [(67, 37, 16), (61, 53, 17), (9, 125, 7, 7), (1, 2, 40001)])
@pytest.mark.parametrize("kind, activation", [(InPlaceABN, "elu"), (ABN, "relu")])
def test_planes_are_streamed_across_channels_and_threads(
    level, threads, dtype, shape, kind, activation
):
    threads(3)
    # Without parameters, backward has nothing to sum either.
    for affine in (False, True):
        options = {"activation": activation, "affine": affine, "training": False}
        with expect_kernels("cpu", "stream"):
            compare_abn("cpu", dtype, "contiguous", shape, kind, **options)


@every_dtype
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("rest", range(1, 16))
def test_a_partly_filled_register_does_not_write_past_the_end(level, dtype, rest, training):
    for shape in ((3, 2, 48 + rest), (9, 16 + rest)):
        layer = make_random_layer(InPlaceABN, shape[1], "cpu", dtype).train(training)
        values = torch.randn(shape).to(dtype)
        expected = compute_abn_reference(layer, values)[0]
        buffer = torch.cat([values.flatten(), values.new_full((16,), torch.inf)])
        with torch.no_grad():
            assert_close(layer(buffer[:-16].view(shape)), expected)
        assert (buffer[-16:] == torch.inf).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_converts_as_torch_does(level, dtype):
    compare_half_conversions("cpu", dtype)
