"""The backends agree on drawn shapes, strides, offsets, dtypes and special values."""

import os
from unittest import mock

import pytest
import torch

from cubic_feature_sampling import CubicFeatureSampling
from inplace_abn import ABN, InPlaceABN
from prroi_pool import prroi_pool2d
from tests.comparisons import make_random_layer
from tests.support import DTYPES, make_random_rois

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

SPECIAL = [torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 1e-30, -0.0, 1.0, -1.0, 2.0**31]


def property_test(test):
    quick = hypothesis.settings(
        max_examples=60,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return quick(hypothesis.given(data=st.data())(test))


def draw_sizes(data, *limits):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    return [data.draw(st.integers(1, limit)) for limit in limits]


def draw_layout(data, rank):
    """A function that copies a tensor into drawn strides, with gaps and an offset."""
    order = data.draw(st.permutations(range(rank)))
    gaps = data.draw(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=rank, max_size=rank))
    offset = data.draw(st.sampled_from([0, 0, 1, 2, 8]))

    def apply_layout(tensor):
        strides, extent = [0] * rank, 1
        for dim, gap in zip(order, gaps, strict=True):
            strides[dim] = extent
            extent *= tensor.shape[dim] + gap
        storage = tensor.new_full((offset + extent,), torch.nan)
        return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)

    return apply_layout


def inject_special_values(data, tensor):
    for value in data.draw(st.lists(st.sampled_from(SPECIAL), max_size=3)):
        tensor[tuple(torch.randint(size, ()) for size in tensor.shape)] = value


def compare_backends(data, device, function, inputs, dtype):
    """function(*inputs) and its gradients. The portable form is the reference."""
    apply_layout, results = draw_layout(data, inputs[0].dim()), []
    grad, apply_grad_layout = None, None
    for backend, target_device in (("native", device), ("portable", "cpu")):
        with mock.patch.dict(os.environ, TRIOPS_BACKEND=backend):
            leaves = [each.detach().to(target_device).requires_grad_() for each in inputs]
            output = function(
                leaves[0].clone() if results else apply_layout(leaves[0]), *leaves[1:]
            )
            if grad is None:
                grad, apply_grad_layout = (
                    torch.randn(output.shape).to(dtype),
                    draw_layout(data, output.dim()),
                )
            results.append(
                [
                    output,
                    *torch.autograd.grad(output, leaves, apply_grad_layout(grad.to(target_device))),
                ]
            )
    for actual, expected in zip(*results, strict=True):
        tolerance = max(8 * torch.finfo(dtype).eps, 1e-9 if dtype == torch.float64 else 1e-4)
        scale = 1 + float(expected.detach().nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(
            actual.cpu(), expected, rtol=0, atol=tolerance * scale, equal_nan=True
        )


@property_test
def test_cubic(kernels, override_tuning, data):
    override_tuning(cubic_slabs=data.draw(st.booleans()))
    batch_size, channels, points, neighborhood_size, *sides = draw_sizes(
        data, 3, 70, 300, 2, 9, 9, 9
    )
    dtype = data.draw(st.sampled_from(DTYPES))
    cloud = torch.rand(batch_size, points, 3) * 2.6 - 1.3
    inject_special_values(data, cloud)
    inputs = [torch.randn(batch_size, channels, *sides).to(dtype), cloud]
    sample = CubicFeatureSampling()
    compare_backends(
        data,
        kernels.device,
        lambda grid, cloud: sample(cloud, grid, neighborhood_size),
        inputs,
        dtype,
    )


@property_test
def test_prroi(kernels, override_tuning, data):
    *shape, count, height, width = draw_sizes(data, 3, 45, 30, 30, 40, 9, 9)
    override_tuning(prroi_column_tile=data.draw(st.integers(0, 1)))
    override_tuning(prroi_lanes_per_bin=data.draw(st.sampled_from([0, 0, 8, 32])))
    override_tuning(prroi_large_bin=data.draw(st.sampled_from([0, 0, 0, 1])))
    dtype = data.draw(st.sampled_from(DTYPES))
    rois = make_random_rois(
        count, shape[0], *shape[2:], dtype=torch.promote_types(dtype, torch.float32)
    )
    inject_special_values(data, rois[:, 1:])
    inputs = [torch.randn(shape).to(dtype), rois]
    compare_backends(
        data,
        kernels.device,
        lambda *each: prroi_pool2d(*each, height, width, 1.0),
        inputs,
        dtype,
    )


@property_test
def test_abn(kernels, override_tuning, data):
    batch, channels, *rest = draw_sizes(
        data, 20, 70, *data.draw(st.sampled_from([[], [300], [20, 20], [6, 6, 6]]))
    )
    override_tuning(
        abn_register=data.draw(st.integers(0, 1)),
        abn_nhwc=data.draw(st.sampled_from([-1, 0, 1])),
        abn_blocks_per_tile=data.draw(st.sampled_from([-1, 2, 9])),
    )
    dtype = data.draw(st.sampled_from(DTYPES))
    # ELU with alpha 1 has no kink, at which two right results could take different sides.
    activation = data.draw(st.sampled_from(["identity", "elu"]))
    layer = make_random_layer(
        data.draw(st.sampled_from([ABN, InPlaceABN])),
        channels,
        "cpu",
        dtype,
        activation=activation,
        activation_param=1.0,
    )
    layer.train(data.draw(st.booleans()))
    x = torch.randn(batch + 7, channels, *rest).to(dtype)
    inputs = [x, layer.weight, layer.bias]
    if layer.training and data.draw(st.booleans()):
        x.view(-1)[torch.randint(x.numel(), ())] = torch.nan
        # Stock ELU's derivative at NaN is 1 or NaN, depending on the tensor's size and on torch's
        # version. Only the bias's gradient shows which.
        if activation == "elu":
            inputs.pop()

    def function(x, weight, bias=layer.bias):
        state = {name: buffer.to(x.device, copy=True) for name, buffer in layer.named_buffers()}
        return torch.func.functional_call(
            layer, {**state, "weight": weight, "bias": bias.to(x.device)}, x
        )

    compare_backends(data, kernels.device, function, inputs, dtype)
