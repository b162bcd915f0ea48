"""The operators inside the rest of PyTorch: autocast, checkpointing, CUDA graphs and whole runs."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cubic_feature_sampling import CubicFeatureSampling
from examples.models import TASKS, trainer
from inplace_abn import ABN, InPlaceABN
from prroi_pool import PrRoIPool2D
from tests.support import assert_close, assert_identical, make_random_rois


class AllThree(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 16, 1, bias=False),
            InPlaceABN(16),
            nn.Conv2d(16, 8, 1, bias=False),
            ABN(8, activation="elu"),
        )
        self.body[1].weight.data[3] = 0  # So that a channel is kept in the half types.
        self.pool, self.sample = PrRoIPool2D(4, 4, 1.0), CubicFeatureSampling()
        self.rois = make_random_rois(6, 4, 48, 48)
        self.points = torch.rand(6, 50, 3) * 2 - 1

    def to_device(self, device):
        self.rois, self.points = self.rois.to(device), self.points.to(device)
        return self.to(device)

    def forward(self, images):
        return self.sample(
            self.points, self.pool(self.body(images), self.rois).unflatten(1, (2, 4))
        )


def model_and_images(device):
    return AllThree().to_device(device), torch.randn(4, 3, 48, 48, device=device)


def gradients(output, model):
    flat = torch.autograd.grad(output.float().square().mean(), list(model.parameters()))
    return torch.cat([each.flatten() for each in flat])


@pytest.mark.parametrize("task", TASKS)
def test_the_loss_matches_the_reference_model(target, task):
    steps = [trainer(task, ours, 4, target.device) for ours in (True, False)]
    ours, plain = (torch.stack([step() for _ in range(25)]) for step in steps)
    assert ours[-1] < 0.7 * ours[0]
    assert_close(ours, plain, 1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("how", ["autocast", "converted"])
def test_half_precision(target, dtype, how):
    model, images = model_and_images(target.device)
    expected = gradients(model(images), model)
    if how == "converted":
        model, images = model.to(dtype), images.to(dtype)
    with torch.autocast(target.device, dtype, enabled=how == "autocast"):
        output = model(images)
    scaler = torch.amp.GradScaler(target.device, init_scale=1024)
    scaler.scale(output.float().square().mean()).backward()
    assert output.dtype == dtype
    actual = torch.cat([each.grad.float().flatten() for each in model.parameters()])
    assert_close(actual / 1024, expected, 0.1)


def test_grad_scaler_sees_an_overflow(kernels):
    model, images = model_and_images(kernels.device)
    scaler = torch.amp.GradScaler(kernels.device, init_scale=2.0**40)
    with torch.autocast(kernels.device, torch.float16):
        scaler.scale(model(images).float().square().mean()).backward()
    scaler.step(torch.optim.SGD(model.body[0].parameters(), 0.1))
    scaler.update()
    assert scaler.get_scale() == 2.0**39


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, reentrant):
    model, images = model_and_images(target.device)
    (expected,) = torch.autograd.grad(model(images.requires_grad_()).square().sum(), images)
    checkpoint(model, images, use_reentrant=reentrant).square().sum().backward()
    assert_close(images.grad, expected, 1e-5)


@pytest.mark.parametrize("training", [True, False])
def test_inference_mode(target, training):
    model, images = model_and_images(target.device)
    expected = model.train(training)(images)
    with torch.inference_mode():
        assert_close(model(images), expected)


def test_the_meta_device(target):
    model, images = model_and_images("meta")
    output = model(images)
    output.sum().backward()
    assert output.shape == (6, 50, 8, 2) and model.body[0].weight.grad.is_meta


def test_under_a_dispatch_mode(target):
    model, images = model_and_images(target.device)
    expected = gradients(model(images), model)
    with FlopCounterMode(display=False):
        assert_close(gradients(model(images), model), expected, 1e-3)


@pytest.mark.parametrize("warm_up", [0, 3])
def test_a_whole_step_in_a_cuda_graph(cuda, warm_up):
    model, images = model_and_images("cuda")
    reference_model = copy.deepcopy(model)

    def step(model):
        with torch.autocast("cuda", cache_enabled=False):
            loss = model(images).float().square().mean()
        with torch.no_grad():
            parameters = list(model.parameters())
            torch._foreach_add_(parameters, torch.autograd.grad(loss, parameters), alpha=-0.1)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(warm_up + 3):
            step(reference_model)
        for _ in range(warm_up):
            step(model)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step(model)
    for _ in range(3):
        graph.replay()
    assert_identical(model.body[1].num_batches_tracked, reference_model.body[1].num_batches_tracked)
    for actual, expected in zip(model.parameters(), reference_model.parameters(), strict=True):
        assert_close(actual, expected, 2e-2)


@pytest.mark.parametrize(("keep_input", "expected_waits"), [("auto", 1), (False, 0), (True, 0)])
def test_a_step_waits_for_the_gpu_at_most_once(cuda, keep_input, expected_waits):
    model, images = model_and_images("cpu")
    model.body.extend([nn.Conv2d(8, 8, 1), InPlaceABN(8), nn.Conv2d(8, 8, 1), InPlaceABN(8)])
    for layer in model.body:
        layer.keep_input = keep_input
    model, images = model.to_device("cuda").half(), images.cuda().half()
    gradients(model(images), model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(10):
                gradients(model(images), model)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [each for each in caught if "called a synchronizing" in str(each.message)]
    assert len(waits) == 10 * expected_waits
