"""torch.compile and dispatch modes give what eager mode gives."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from cubic_feature_sampling import CubicFeatureSamplingFunction
from inplace_abn import ABN, InPlaceABN, InPlaceABNSync, inplace_abn
from prroi_pool import PrRoIPool2DFunction
from tests.comparisons import TwoBranches, check_step, make_non_invertible, make_random_layer
from tests.integration.models import (
    MODELS,
    Pooling,
    Sampling,
    assert_all_close,
    compute_results,
    every_model,
    make_inputs,
)
from tests.support import assert_close, both_layouts, every_layout, to_layout

pytestmark = pytest.mark.usefixtures("reset_compiler")


def make_recording_backend(graphs):
    """A backend that lists each graph's code."""

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return backend


def wrap_function(function):
    """Gives `function` a tensor to overwrite, and uses that tensor again."""

    def run(x):
        hidden = x * 2
        return function(hidden).square() + hidden

    return run


@every_model
def test_inductor_with_dynamic_sizes(kernels, name):
    model = MODELS[name]().to(kernels.device)
    reference_model = copy.deepcopy(model)
    compiled = torch.compile(reference_model, fullgraph=True, dynamic=True)
    for size, stance in ((7, "default"), (9, "fail_on_recompile")):
        inputs = make_inputs(model, size, kernels.device)
        with torch.compiler.set_stance(stance):
            assert_all_close(
                compute_results(compiled, reference_model, inputs),
                compute_results(model, model, inputs),
            )


@every_model
@both_layouts
def test_the_traced_graphs(target, name, layout):
    model = MODELS[name]().to(target.device)
    reference_model = copy.deepcopy(model)
    graphs = []
    compiled = torch.compile(
        reference_model, fullgraph=True, backend=make_recording_backend(graphs)
    )
    inputs = make_inputs(model, 3, target.device, layout)
    assert_all_close(
        compute_results(compiled, reference_model, inputs), compute_results(model, model, inputs)
    )
    assert ("torch.ops.triops" in graphs[0]) == target.native


every_grad_mode = pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode]
)


@every_model
@every_grad_mode
def test_a_lowered_graph_calls_the_kernels_without_python(kernels, name, mode):
    model = MODELS[name]().to(kernels.device)
    reference_model = copy.deepcopy(model)
    called = []

    def compiler(graph, inputs):
        called.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(
        reference_model, fullgraph=True, backend=aot_autograd(fw_compiler=compiler)
    )
    inputs = [each.requires_grad_() for each in make_inputs(model, 3, kernels.device)]
    with mode():
        assert_close(compiled(*inputs), model(*inputs), 2e-5)
    ours = {target for target in called if target.startswith("triops.")}
    assert ours and not any("differentiable" in target for target in ours)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.namespaces.add(operator.namespace)
        return operator(*args, **(kwargs or {}))


@every_model
@every_grad_mode
def test_a_dispatch_mode_sees_the_kernels(kernels, name, mode):
    model = MODELS[name]().to(kernels.device)
    reference_model, inputs = copy.deepcopy(model), make_inputs(model, 3, kernels.device)

    def run(model):
        with mode():
            return (
                compute_results(model, model, inputs)
                if torch.is_grad_enabled()
                else [model(*inputs)]
            )

    with OperatorRecorder() as watching:
        actual = run(reference_model)
    assert_all_close(actual, run(model))
    assert "triops" in watching.namespaces


@pytest.mark.parametrize("name", ["inplace_abn_eval", "prroi", "cubic"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_checkpointing_inside_a_graph(kernels, name, backend):
    model = MODELS[name]().to(kernels.device)
    compiled = torch.compile(
        lambda *inputs: checkpoint(model, *inputs, use_reentrant=False),
        fullgraph=True,
        backend=backend,
    )
    inputs = make_inputs(model, 3, kernels.device)
    assert_all_close(
        compute_results(compiled, model, inputs), compute_results(model, model, inputs)
    )


@pytest.mark.parametrize("kind", [ABN, InPlaceABN, InPlaceABNSync])
def test_a_layer_alone_is_one_graph(kernels, kind):
    layer = make_random_layer(kind, 4, kernels.device)
    reference_model = copy.deepcopy(layer)
    graphs = []
    compiled = torch.compile(reference_model, backend=make_recording_backend(graphs))
    inputs = [torch.randn(6, 4, 3, device=kernels.device)]
    assert_all_close(
        compute_results(wrap_function(compiled), reference_model, inputs),
        compute_results(wrap_function(layer), layer, inputs),
    )
    assert len(graphs) == 1


class ApplyingFunctions(nn.Module):
    def forward(self, features, rois):
        pooled = PrRoIPool2DFunction.apply(features, rois, 4, 4, 0.5)
        points = rois[:, None, 1:4] / 8
        return CubicFeatureSamplingFunction.apply(points, pooled.unflatten(1, (2, 2))).square()


@pytest.mark.parametrize("tracer", ["compile", "export", "strict_export"])
def test_the_public_functions_apply_under_tracers(target, tracer):
    model = ApplyingFunctions()
    inputs = tuple(each.to(target.device) for each in Pooling.inputs(3))
    if tracer == "compile":
        traced = torch.compile(model, fullgraph=True, backend="aot_eager")
    else:
        program = torch.export.export(model, inputs, strict=tracer == "strict_export")
        assert "triops" not in program.graph_module.code
        traced = program.module()
    assert_all_close(compute_results(traced, model, inputs), compute_results(model, model, inputs))


@pytest.mark.parametrize("base", [PrRoIPool2DFunction, CubicFeatureSamplingFunction])
def test_the_public_functions_can_be_subclassed(kernels, base):
    class NegatedGradient(base):
        @staticmethod
        def backward(ctx, grad):
            return base.backward(ctx, -grad)

    if base is PrRoIPool2DFunction:
        features, rois = (each.to(kernels.device) for each in Pooling.inputs(3))
        arguments = (features, rois, 2, 2, 0.5)
    else:
        features, points = (each.to(kernels.device) for each in Sampling.inputs(3))
        arguments = (points + 2, features)
    features.requires_grad_()
    negated, plain = (
        torch.autograd.grad(function.apply(*arguments).sum(), features)[0]
        for function in (NegatedGradient, base)
    )
    assert issubclass(base, torch.autograd.Function) and plain.any()
    assert_close(negated, -plain)


@pytest.mark.parametrize("functional", [False, True])
def test_overwriting_a_graph_input(kernels, functional):
    layer = make_random_layer(InPlaceABN, 4, kernels.device)
    reference_model = copy.deepcopy(layer)

    def call(x):
        return (
            inplace_abn(
                x,
                reference_model.weight,
                reference_model.bias,
                reference_model.running_mean,
                reference_model.running_var,
            )
            if functional
            else reference_model(x)
        )

    inputs = [torch.randn(6, 4, 3, device=kernels.device)]
    compiled = torch.compile(call, fullgraph=True)
    assert_all_close(
        compute_results(wrap_function(compiled), reference_model, inputs)[:-1],
        compute_results(wrap_function(layer), layer, inputs)[:-1],
    )


@every_layout
@pytest.mark.parametrize("training", [False, True])
def test_inductor_without_gradients(kernels, layout, training):
    layer = make_random_layer(InPlaceABN, 4, kernels.device).train(training)
    reference_model = copy.deepcopy(layer)
    x = torch.randn(6, 4, 3, 5, device=kernels.device)

    def wrap_function(layer):
        def run(x):
            before = x * 2
            return layer(x) + layer(before[1:]).sum() + before

        return run

    given, expected = to_layout(x, layout), to_layout(x, layout)
    with torch.no_grad():
        outputs = (
            torch.compile(wrap_function(reference_model), fullgraph=True, dynamic=training)(given),
            wrap_function(layer)(expected),
        )
    assert_all_close(
        [outputs[0], given, *reference_model.buffers()], [outputs[1], expected, *layer.buffers()]
    )


def count_saved_activations(model, x):
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = model(x)
    assert output.requires_grad
    return sum(sizes.values()) / x.nbytes


def test_inductor_keeps_one_activation_for_each_layer(kernels):
    layers = [each for _ in range(8) for each in (nn.Conv2d(4, 4, 1), InPlaceABN(4))]
    model = nn.Sequential(*layers).to(kernels.device)
    x = torch.randn(8, 4, 32, 32, device=kernels.device)
    assert count_saved_activations(torch.compile(model, fullgraph=True), x) < 1 + 8 + 0.1


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_one_compilation_serves_any_parameters(kernels, backend):
    models = [TwoBranches().to(kernels.device) for _ in range(2)]
    compiled = [torch.compile(model, fullgraph=True, backend=backend) for model in models]
    check_step(models[0], compiled[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        make_non_invertible(models[1].layer)
        check_step(models[1], compiled[1])
        make_non_invertible(models[0].layer, 2)
        check_step(models[0], compiled[0])
        for _ in range(10):
            models[0].load_state_dict(models[1].state_dict())
            check_step(models[0], compiled[0])


def test_compiled_timm_layer_loads_a_non_invertible_channel(kernels):
    model, source = TwoBranches(), InPlaceABN(4)
    model.layer = pytest.importorskip("timm.layers").InplaceAbn(4)
    model.layer.activation, model.layer.activation_param = "leaky_relu", 0.01
    compiled = torch.compile(model.to(kernels.device), fullgraph=True, backend="aot_eager")
    check_step(model, compiled)
    make_non_invertible(source)
    model.layer.load_state_dict(source.state_dict(), strict=False)
    check_step(model, compiled)


def test_inductor_on_an_expanded_input(kernels):
    layer = make_random_layer(ABN, 4, kernels.device)

    def run(x):
        return layer(x.expand(6, -1, -1, -1))

    reference_model, inputs = copy.deepcopy(layer), [torch.randn(1, 4, 5, 3, device=kernels.device)]
    expected = compute_results(
        lambda x: reference_model(x.repeat(6, 1, 1, 1)), reference_model, inputs
    )
    assert_all_close(compute_results(torch.compile(run, fullgraph=True), layer, inputs), expected)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_overwriting_a_view_of_a_graph_input(kernels, requires_grad):
    layers = [InPlaceABN(4).to(kernels.device) for _ in range(2)]
    x = torch.randn(6, 4, 3, device=kernels.device, requires_grad=requires_grad)
    torch.compile(lambda x: layers[0](x[1:]), fullgraph=True)(x.clone()).sin().sum().backward()
    layers[1](x[1:].clone()).sin().sum().backward()
    torch.testing.assert_close(layers[0].weight.grad, layers[1].weight.grad)
