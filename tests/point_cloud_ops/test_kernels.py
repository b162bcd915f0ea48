"""Forces each CUDA kernel, on inputs small enough for compute-sanitizer."""

import pytest
import torch

from tests.point_cloud_ops.clouds import DISTRIBUTIONS, both_precisions, compare_chamfer
from tests.point_cloud_ops.test_chamfer import check_padding_and_special_values
from tests.support import expect_kernels

BACKWARD_KERNELS = {"brute_force": "brute_force", "box_tree": "sorted_gradient"}


@pytest.fixture(params=BACKWARD_KERNELS)
def kernel(cuda, request, override_tuning):
    override_tuning(chamfer_brute_force=request.param == "brute_force")
    return request.param


@pytest.mark.parametrize("dtype", both_precisions)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_cuda_kernel(kernel, dtype, distribution):
    with expect_kernels("cuda", kernel, BACKWARD_KERNELS[kernel]):
        compare_chamfer("cuda", dtype, (2, 1100, 333), distribution)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (40, 3, 33), (1, 32, 64), (3, 700, 1), (9000, 20, 9)])
def test_cuda_sizes(kernel, sizes):
    with expect_kernels("cuda", kernel, BACKWARD_KERNELS[kernel]):
        compare_chamfer("cuda", torch.float32, sizes)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("sizes", [(2, 3, 20000), (2, 30000, 300)])
def test_cuda_brute_force_in_slices(cuda, sizes, distribution):
    with expect_kernels("cuda", "brute_force"):
        compare_chamfer("cuda", torch.float32, sizes, distribution)


def test_cuda_padding_and_special_values(kernel):
    with expect_kernels("cuda", kernel):
        check_padding_and_special_values("cuda")
