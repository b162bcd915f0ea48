"""The operators' schemas and fakes describe their kernels."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

# Importing these defines their operators.
import cubic_feature_sampling  # noqa: F401
import inplace_abn  # noqa: F401
import prroi_pool  # noqa: F401
from tests.support import both_layouts, make_random_rois, to_layout

pytestmark = pytest.mark.usefixtures("reset_compiler")

UNUSUAL_STRIDES = {
    "empty_channels_last": lambda x: to_layout(x, "channels_last")[:0],
    "expanded_batch": lambda x: x[:1].expand(6, -1, -1, -1),
    "expanded_channels": lambda x: x[:, :1].expand(-1, 4, -1, -1),
    "expanded_channels_last": lambda x: to_layout(x, "channels_last")[:, :, :1].expand_as(x),
    "overlapping": lambda x: x.flatten(2).unfold(2, 3, 1),
    "permuted_slice": lambda x: x.permute(3, 1, 0, 2)[:, :, ::2],
}


@pytest.mark.parametrize("name", UNUSUAL_STRIDES)
def test_fakes_have_the_strides_of_the_kernels(kernels, name):
    x = UNUSUAL_STRIDES[name](torch.randn(6, 4, 5, 3, device=kernels.device))
    weight = x.new_ones(1).expand(4)
    settings = (True, 1e-5, 0, 1, 0.1)
    arguments = (x, weight, weight, None, None, False, *settings)
    output, statistics = torch.ops.triops.abn(*arguments)
    relu = (True, 1e-5, 0, 3, 1.0)
    residual_arguments = (statistics, x, x, weight, weight, None, None, True, *relu)
    mask = torch.ops.triops.abn_residual(*residual_arguments)[2]
    rois, points = make_random_rois(3, 1, 5, 3, kernels.device), x.new_zeros(len(x), 7, 3)
    operators = torch.ops.triops
    for operator, operands in [
        (operators.abn, arguments),
        (
            operators.abn_backward,
            (output, x, weight, weight, statistics, None, 0, 7, False, *settings),
        ),
        (operators.abn_batch_statistics, (x, weight, weight, 1e-5)),
        (operators.abn_residual, residual_arguments),
        (operators.abn_backward_residual, (x, x, mask, x, weight, weight, statistics, 3, *relu)),
        (operators.prroi_forward, (x, rois, 2, 2, 1.0)),
        (operators.prroi_backward_features, (x[:3], rois, 1, 5, 3, True, 1.0)),
        (operators.prroi_backward_rois, (x[:3], x, rois[:1].expand(3, -1), 1.0)),
        (operators.cubic_sample, (points, x[..., None], 1, True)),
    ][: None if len(x) else 5]:  # RoIs need an image.
        with FakeTensorMode() as mode:
            fakes = operator(*tree_map_only(torch.Tensor, mode.from_tensor, operands))
        for fake, real in zip(tree_leaves(fakes), tree_leaves(operator(*operands)), strict=True):
            assert (fake.shape, fake.stride()) == (real.shape, real.stride())


@both_layouts
def test_opcheck(kernels, layout):
    def tensor(*shape):
        values = torch.rand(shape, device=kernels.device)
        return (to_layout(values, layout) if len(shape) > 3 else values).requires_grad_()

    operators = torch.ops.triops
    rois = make_random_rois(5, 2, 6, 6, kernels.device).requires_grad_()
    vectors = (tensor(3), tensor(3), None, None)
    for operator, arguments in [
        (operators.prroi_pool_differentiable, (tensor(2, 3, 6, 6), rois, 2, 3, 1.0)),
        (operators.cubic_sample_differentiable, (tensor(2, 7, 3), tensor(2, 3, 4, 4, 4), 1, True)),
        (
            operators.abn_differentiable,
            (tensor(2, 3, 4, 4), *vectors, True, True, 1e-5, 1, 1, 0.1),
        ),
        (
            operators.abn_differentiable,
            (tensor(2, 3, 4, 4), *vectors, False, True, 1e-5, 0, 3, 1.0),
        ),
        (
            operators.abn_residual_differentiable,
            (tensor(2, 3, 4, 4), tensor(2, 3, 4, 4), *vectors, True, True, 1e-5, 0, 3, 1.0),
        ),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("in_place", [False, True])
def test_schemas_declare_what_the_operators_mutate(kernels, in_place):
    def make_tensor(*shape):
        return torch.rand(shape, device=kernels.device)

    operators = torch.ops.triops
    x, vectors = make_tensor(2, 3, 4, 4), [make_tensor(3) for _ in range(4)]
    batch_count = torch.zeros((), dtype=torch.int64, device=kernels.device)
    settings = (True, 1e-5, 1, 1, 0.1)
    saved = (x, *vectors[:2], make_tensor(5, 3), None, 0, 7, True, *settings)
    rows = make_tensor(2, 7, 8, 3)
    indexes = rows.new_empty((2, 7, 8), dtype=torch.int32) if in_place else None
    sampling = (make_tensor(2, 7, 3), make_tensor(2, 3, 4, 4, 4), 1, True, True)
    for operator, arguments in [
        (
            operators.abn_forward,
            (x, *vectors, batch_count, None, None, None, False, int(in_place), 0.1, *settings),
        ),
        (operators.abn_backward_ if in_place else operators.abn_backward, (x + 1, *saved)),
        (operators.cubic_gather_into, (rows, indexes, *sampling)),
    ]:
        result = torch.library.opcheck(operator.default, arguments, test_utils="test_schema")
        assert result == {"test_schema": "SUCCESS"}
