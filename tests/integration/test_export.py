"""torch.export, ONNX, torch.jit.trace and torch.func give what eager mode gives."""

import copy
import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from prroi_pool import PrRoIPool2D
from tests.integration.models import (
    MODELS,
    assert_all_close,
    compute_results,
    every_model,
    make_inputs,
)
from tests.support import assert_close, make_random_rois

pytestmark = pytest.mark.usefixtures("reset_compiler")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_exported_pooling_confines_a_value_that_is_not_finite(kernels, value, batch_size):
    layer = PrRoIPool2D(5, 5, 1.0)
    features = torch.randn(batch_size, 2, 12, 12, device=kernels.device)
    features[batch_size // 2, 1, 3, 7] = value
    rois = features.new_tensor([[image, 0, 0, 10, 10] for image in range(batch_size)])
    actual = torch.export.export(layer, (features, rois)).module()(features, rois)
    finite = actual.isfinite()
    assert (~finite).nonzero().tolist() == [[batch_size // 2, 1, 1, 3]]
    assert_close(actual[finite], layer(features, rois)[finite])


def test_exported_pooling_has_work_linear_in_the_rois(cpu):
    def count_work(batch_size, roi_count):
        """The floating-point operations, and the elements of all intermediate results."""
        inputs = torch.randn(batch_size, 4, 9, 9), make_random_rois(roi_count, batch_size, 9, 9)
        program = torch.export.export(PrRoIPool2D(3, 3, 1.0), inputs)
        values = tree_leaves([node.meta.get("val") for node in program.graph.nodes])
        with FlopCounterMode(display=False) as counter:
            program.module()(*inputs)
        return counter.get_total_flops() + sum(each.numel() for each in values if each is not None)

    assert count_work(2, 20) - count_work(2, 10) == count_work(50, 20) - count_work(50, 10)


@every_model
def test_export(kernels, name):
    model = MODELS[name]().to(kernels.device)
    example = tuple(make_inputs(model, 3, kernels.device))
    program = torch.export.export(copy.deepcopy(model), example, dynamic_shapes=model.dynamic)
    assert "triops" not in program.graph_module.code
    exported, inputs = program.module(), make_inputs(model, 5, kernels.device)
    assert_all_close(
        compute_results(exported, exported, inputs), compute_results(model, model, inputs)
    )


@every_model
def test_onnx(cpu, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = MODELS[name]().eval()
    program = torch.onnx.export(
        model, tuple(model.inputs(3)), dynamic_shapes=model.dynamic, verbose=False
    )
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    inputs = model.inputs(5)
    feed = {
        given.name: each.numpy() for given, each in zip(session.get_inputs(), inputs, strict=True)
    }
    assert_close(torch.from_numpy(session.run(None, feed)[0]), model(*inputs), 2e-5)


@every_model
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_trace_can_be_saved(kernels, name):
    model = MODELS[name]().to(kernels.device).eval()
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, make_inputs(model, 3, kernels.device)), file)
    inputs = make_inputs(model, 5, kernels.device)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(*inputs), model(*inputs), 2e-5)


@pytest.mark.parametrize("name", ["inplace_abn_eval", "prroi", "cubic"])
def test_function_transforms_and_dual_tensors(kernels, name):
    model = MODELS[name]().to(kernels.device)
    x, *rest = make_inputs(model, 2, kernels.device)
    tangent, gradient = torch.randn_like(x), compute_results(model, model, [x, *rest])[1]

    def loss(x):
        return model(x, *rest).sin().sum()

    assert_close(torch.func.grad(loss)(x), gradient, 2e-5)
    assert_close(torch.func.jvp(loss, (x,), (tangent,))[1], (gradient * tangent).sum(), 1e-3)
    with forward_ad.dual_level():
        dual = loss(forward_ad.make_dual(x, tangent))
        assert_close(forward_ad.unpack_dual(dual).tangent, (gradient * tangent).sum(), 1e-3)
    assert_close(
        torch.func.vmap(loss)(torch.stack([x, tangent])),
        torch.stack([loss(x), loss(tangent)]),
        2e-5,
    )
