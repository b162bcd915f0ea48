"""A fused model behaves as it did before."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.measure import get_peak_memory
from inplace_abn import InPlaceABN, explain_fusion, fuse_batchnorm
from tests.fusion.models import (
    assert_same_results,
    compare_with_stock,
    make_images,
    make_resnet,
    run_step,
)
from tests.support import (
    ROOT,
    assert_close,
    assert_identical,
    compute_relative_error,
    count_kernel_calls,
    get_saved_channels,
    to_layout,
)

both_memory_modes = pytest.mark.parametrize("save_memory", [False, True])


@both_memory_modes
def test_training_eval_frozen_layers_and_changing_sizes(kernels, save_memory):
    model, x = make_resnet(kernels.device), make_images(kernels.device)
    fused = copy.deepcopy(model)
    assert fuse_batchnorm(fused, save_memory=save_memory) is fused

    def compare_step(x):
        assert_same_results(run_step(fused, x), run_step(model, x))

    compare_step(x)
    assert count_kernel_calls(kernels.device, lambda: compare_step(x)) >= 2 * 7
    for each in (model, fused):
        each[0].eval().requires_grad_(False)
    compare_step(to_layout(x, "channels_last"))
    compare_step(make_images(kernels.device, shape=(3, 3, 5, 7)))
    with torch.no_grad():
        assert_close(fused.eval()(x), model.eval()(x))


@pytest.mark.parametrize(
    "register_hook",
    [
        lambda layer: layer.register_forward_pre_hook(lambda _, inputs: inputs[0].sin()),
        lambda layer: layer.register_forward_hook(lambda _, __, y: y.sin()),
        lambda layer: layer.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,)),
    ],
    ids=["forward pre-hook", "forward hook", "backward hook"],
)
def test_hook_registered_after_the_capture(kernels, register_hook):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    x = make_images(kernels.device)
    fused = compare_with_stock(model.to(x), [x], fuse_batchnorm)
    handles = [register_hook(each[1]) for each in (fused, model)]
    assert_same_results(run_step(fused, x), run_step(model, x))
    for handle in handles:
        handle.remove()
    assert_same_results(run_step(fused, x), run_step(model, x))


def test_parameter_frozen_after_the_capture(kernels):
    class Model(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x) * (2 if self.bias.requires_grad else 3)

    x = make_images(kernels.device)
    model = Model(3).to(x)
    fused = compare_with_stock(model, [x, x], fuse_batchnorm)
    for each in (fused, model):
        each.bias.requires_grad_(False)
    assert_same_results(run_step(fused, x), run_step(model, x))


def test_structure_hooks_optimizers_and_copies(kernels):
    model, x = make_resnet(kernels.device, block_count=1), make_images(kernels.device)
    fused, features = copy.deepcopy(model), []
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, fused)]
    handles = [
        each[0].body[1].register_forward_hook(lambda _, __, y: features.append(y.clone()))
        for each in (model, fused)
    ]
    fuse_batchnorm(fused)
    for each, optimizer in zip((model, fused) * 2, optimizers * 2, strict=True):
        run_step(each, x)
        optimizer.step()
    assert len(features) == 4 and features[3].min() < 0
    assert_close(features[3], features[2])
    assert repr(fused) == repr(model) and list(fused.state_dict()) == list(model.state_dict())
    for handle in handles:
        handle.remove()
    assert b"inplace_abn" not in pickle.dumps(fused)
    copies, expected = [copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))], run_step(model, x)
    for each in (*copies, fused):
        assert_same_results(run_step(each, x), expected)


def test_update_bn_and_a_changing_momentum(kernels):
    model = make_resnet(kernels.device, block_count=1)
    fused = fuse_batchnorm(copy.deepcopy(model))
    batches = [make_images(kernels.device) for _ in range(3)]
    for momentum in (0.1, 0.2, 0.3):
        for each in (model, fused):
            each[0].body[1].momentum = momentum
        assert_same_results(run_step(fused, batches[0]), run_step(model, batches[0]))
    for each in (model, fused):
        torch.optim.swa_utils.update_bn(batches, each)
    assert_same_results(list(fused.buffers()), list(model.buffers()))


@both_memory_modes
def test_half_precision_is_within_twice_the_stock_error(kernels, save_memory):
    exact, x = make_resnet(kernels.device), make_images(kernels.device, shape=(8, 3, 12, 12))
    models = [copy.deepcopy(exact).float() for _ in range(2)]
    fuse_batchnorm(models[1], save_memory=save_memory)
    expected = run_step(exact, x)
    errors = []
    for model in models:
        call = torch.autocast(kernels.device, torch.bfloat16)(model.__call__)
        results = zip(run_step(model, x.float(), call)[:2], expected, strict=False)
        errors.append(torch.tensor([compute_relative_error(*pair) for pair in results]))
    assert (errors[1] <= 2 * errors[0]).all()


def test_gradient_scaler(kernels):
    model = fuse_batchnorm(make_resnet(kernels.device, torch.float32, 1), save_memory=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(kernels.device, init_scale=2.0**24, backoff_factor=2.0**-16)
    x, weight = make_images(kernels.device, torch.float32), model[0].body[0].weight
    for overflows in (True, False):
        before = weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(kernels.device, torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(weight, before) == overflows and weight.isfinite().all()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0] ** 2


class CubedOutput(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, x):
        return Cube.apply(self.backbone(x))


@both_memory_modes
@pytest.mark.parametrize("has_custom_function", [False, True])
def test_second_derivatives(kernels, save_memory, has_custom_function):
    model, x = make_resnet(kernels.device), make_images(kernels.device).requires_grad_()
    if has_custom_function:
        model = CubedOutput(model)
        assert all(row.uses_kernels for row in explain_fusion(model, x).rows)
    results = []
    for each in (fuse_batchnorm(copy.deepcopy(model), save_memory=save_memory), model):
        (gradient,) = torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), x)[0])
    assert_close(*results, 1e-9)


def test_in_place_layers_in_a_fused_model_save_no_input(kernels):
    head = nn.Sequential(nn.Linear(16, 8), InPlaceABN(8))
    model = nn.Sequential(make_resnet("cpu", block_count=1), head)
    x = make_images(kernels.device)
    assert all(row.uses_kernels for row in explain_fusion(model.to(x), x).rows)
    fused = compare_with_stock(model, [x], fuse_batchnorm)
    assert get_saved_channels(fused(x)) == []


def test_save_memory_has_the_same_bits_in_less_memory(kernels):
    stock = make_resnet(kernels.device, torch.float32, block_count=10, width=8)
    fused, saving = (fuse_batchnorm(copy.deepcopy(stock), save_memory=it) for it in (False, True))
    x = make_images(kernels.device, torch.float32, (8, 3, 24, 24))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for actual, expected in zip(run_step(saving, x), run_step(fused, x), strict=True):
            assert_identical(actual, expected)
    peaks = [get_peak_memory(lambda m=m: run_step(m, x), kernels.device) for m in (saving, stock)]
    assert peaks[0] < 0.65 * peaks[1]


@pytest.mark.parametrize(("pooled_size", "recomputed_count"), [(16, 2), (2, 1)])
def test_save_memory_saves_a_small_result(kernels, pooled_size, recomputed_count):
    def make_block():
        return nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)

    model = nn.Sequential(*make_block(), nn.AdaptiveAvgPool2d(pooled_size), *make_block())
    fuse_batchnorm(model.to(kernels.device), save_memory=True)
    loss = model(torch.randn(2, 4, 16, 16, device=kernels.device)).sum()
    assert count_kernel_calls(kernels.device, loss.backward) == 2 + recomputed_count


def test_save_memory_detects_a_modified_parameter(kernels):
    model = fuse_batchnorm(make_resnet(kernels.device, block_count=1), save_memory=True)
    loss = model(make_images(kernels.device)).sum()
    with torch.no_grad():
        model[0].body[3].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_save_memory_inside_a_checkpoint(kernels, use_reentrant):
    model, x = make_resnet(kernels.device, block_count=1), make_images(kernels.device)
    fused = fuse_batchnorm(copy.deepcopy(model), save_memory=True)
    results = [
        run_step(each, x, lambda x, each=each: checkpoint(each, x, use_reentrant=use_reentrant))
        for each in (fused, model)
    ]
    assert_same_results(*results)


@both_memory_modes
def test_cuda_graph(cuda, save_memory):
    model, x = make_resnet("cuda"), make_images("cuda")
    fused = fuse_batchnorm(copy.deepcopy(model), save_memory=save_memory)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            fused(x).sin().sum().backward()
    torch.cuda.synchronize()
    fused.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fused(x).sin().sum().backward()
    model.load_state_dict(fused.state_dict())
    x.normal_()
    graph.replay()
    model(x).sin().sum().backward()
    assert_close(fused[0].body[0].weight.grad, model[0].body[0].weight.grad, 1e-9)
    assert_same_results(list(fused.buffers()), list(model.buffers()))


def test_export_has_standard_operators_only(kernels):
    model, x = make_resnet(kernels.device, block_count=1).eval(), make_images(kernels.device)
    expected = fuse_batchnorm(model)(x)
    program = torch.export.export(model, (x,))
    assert "batch_norm" in str(program.graph) and "triops" not in str(program.graph)
    assert_close(program.module()(x), expected)


def test_explain_fusion_changes_no_state(kernels):
    model = nn.Sequential(
        nn.ReLU(inplace=True),
        make_resnet("cpu", block_count=1),
        nn.BatchNorm1d(16).double(),
        nn.Dropout(),
    )
    model, x = model.to(kernels.device), make_images(kernels.device)
    before = copy.deepcopy([x, torch.get_rng_state(), *model.state_dict().values()])
    text = str(explain_fusion(model, x))
    after = [x, torch.get_rng_state(), *model.state_dict().values()]
    assert all(map(torch.equal, before, after))
    assert "1.0.body.7      4x16x6x6  batch norm + add + relu" in text
    assert "2               4x16      batch norm               dropout follows" in text
    assert "5 of 5 calls run on the fused kernels, and 99% of their" in text


def test_bad_input_raises_the_stock_error_and_leaves_the_model_fused(kernels):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()).to(kernels.device)
    fused, x = fuse_batchnorm(copy.deepcopy(model)), torch.randn(4, 3, device=kernels.device)
    for each in (model, fused):
        with pytest.raises(ValueError, match="Expected more than 1 value per channel") as caught:
            each(x[:1])
        assert caught.value.__context__ is None
    assert_same_results(list(fused.buffers()), list(model.buffers()))
    assert "Normalize" in fused(x).grad_fn.name()


def fail_to_compile(*_, **__):
    raise ZeroDivisionError("the backend's error")


def test_a_model_that_fails_to_be_captured_runs_as_stock_code(kernels, monkeypatch):
    monkeypatch.setattr("inplace_abn.fusion._eager.compile_graph", fail_to_compile)
    model, x = make_resnet(kernels.device, block_count=1), make_images(kernels.device)
    with pytest.warns(UserWarning) as caught:
        compare_with_stock(model, [x, x], fuse_batchnorm)
    assert sum("the backend's error" in str(each.message) for each in caught) == 1


def test_an_error_after_a_graph_break_repeats_no_update(kernels):
    class Model(nn.BatchNorm1d):
        def forward(self, x):
            y = super().forward(x)
            torch._dynamo.graph_break()
            return y @ y

    model = fuse_batchnorm(Model(3, device=kernels.device))
    with pytest.raises(RuntimeError):
        model(torch.randn(4, 3, device=kernels.device))
    assert model.num_batches_tracked == 1


def test_a_model_with_nothing_to_fuse_says_so(kernels):
    x = torch.randn(4, 3, device=kernels.device)
    for layer, reason in (
        (nn.LayerNorm(3), "calls no batch norm"),
        (nn.BatchNorm1d(3, momentum=None), "momentum=None"),
    ):
        model = nn.Sequential(nn.Linear(3, 3), layer).to(kernels.device)
        assert reason in str(explain_fusion(model, x))
        with pytest.warns(UserWarning, match="fused no layer of this Sequential"):
            fuse_batchnorm(model)(x)


def test_without_kernels_the_layers_stay_stock(monkeypatch):
    monkeypatch.setenv("TRIOPS_BACKEND", "portable")
    with pytest.warns(UserWarning, match="fused no layer"):
        compare_with_stock(make_resnet("cpu", block_count=1), [make_images("cpu")], fuse_batchnorm)


def test_invalid_arguments():
    with pytest.raises(ValueError, match=r"model: expected an nn\.Module, got builtin_function"):
        fuse_batchnorm(torch.relu)
    with pytest.raises(ValueError, match="save_memory: expected True or False, got 'yes'"):
        fuse_batchnorm(nn.ReLU(), save_memory="yes")


def test_import_does_not_import_dynamo():
    code = "import sys, inplace_abn; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
