"""InPlaceABNSync in real processes equals one process on the joined batch."""

import copy
import datetime
import gc
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # If DDP imported it later, its default arguments would hold the world.
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from inplace_abn import (
    ABN,
    InPlaceABN,
    InPlaceABNSync,
    active_group,
    batch_norm_act,
    inplace_abn_sync,
    set_active_group,
)
from tests.comparisons import compute_abn_reference, make_non_invertible, make_random_layer
from tests.support import assert_close, assert_identical, to_float64_leaf, to_layout

CHANNELS = 6
BATCHES = {
    "uneven batches and images": [(3, 5, 7), (2, 40, 40), (1, 2, 2), (5, 3, 1)],
    "one value a channel": [(1, 1, 1)] * 4,
    "an empty batch": [(0, 4, 4), (3, 4, 4), (2, 0, 4), (1, 4, 4)],
}


def join(tensors):
    return torch.cat([each.transpose(0, 1).flatten(1) for each in tensors], 1).T


def check_against_one_process(device, shapes, ranks, group=None, dtype=torch.float32, wrap=None):
    """Every rank draws the batches of all, so each can work out the whole result for itself."""
    torch.manual_seed(0)
    layer = make_random_layer(InPlaceABNSync, CHANNELS, device, activation_param=0.1)
    if dtype == torch.float16:
        layer.weight.data[2] = 1e-4  # A channel that has to be kept.
    set_active_group(nn.Sequential(layer), group)
    shapes = [(n, CHANNELS, h, w) for n, h, w in shapes[: len(ranks)]]
    inputs = [(torch.randn(shape) + index).to(device, dtype) for index, shape in enumerate(shapes)]
    grads = [torch.randn_like(x) + x for x in inputs]
    expected, references = compute_abn_reference(layer, join(inputs).requires_grad_())
    expected.backward(to_float64_leaf(join(grads)))

    own = ranks.index(dist.get_rank())
    first = sum(x[:, 0].numel() for x in inputs[:own])
    rows = slice(first, first + inputs[own][:, 0].numel())
    x = inputs[own].requires_grad_()
    model = wrap(layer) if wrap else layer
    output = model(to_layout(x, "channels_last" if own % 2 else "contiguous"))
    output.backward(grads[own])

    tolerance = 2e-3 if dtype == torch.float16 else 1e-4
    assert_close(join([output]), expected[rows], tolerance)
    # With two values in a channel the exact gradient is nearly zero, hence this yardstick.
    assert (to_float64_leaf(join([x.grad])) - references[0].grad[rows]).norm() <= tolerance * grads[
        own
    ].double().norm()
    assert_close(layer.running_mean, references[3], 1e-5)
    assert_close(layer.running_var, references[4], 1e-5)
    for parameter, reference in ((layer.weight, references[1]), (layer.bias, references[2])):
        dist.all_reduce(parameter.grad, group=group)  # Each rank's own part, or under DDP the mean.
        assert_close(parameter.grad, reference.grad, tolerance)


def check_collectives(device):
    layer = InPlaceABNSync(CHANNELS).to(device)
    x = torch.randn(2, CHANNELS, device=device, requires_grad=True)
    with mock.patch.object(
        dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor
    ) as gather:
        output = layer(x.clone())
        assert gather.call_count == 1
        output.sum().backward()
        assert gather.call_count == 2
        layer.eval()(x.clone()).sum().backward()
        assert gather.call_count == 2
    output = inplace_abn_sync(
        x.detach().clone(), None, None, None, None, activation="identity"
    ).sum(0)
    dist.all_reduce(output)
    assert output.abs().max() < 1e-4


def check_subgroups(device, world):
    ranks = list(range(1, world))
    group = active_group(dist.get_rank() in ranks)
    assert active_group(dist.get_rank() in ranks) is group
    assert active_group(False) is None
    if dist.get_rank() in ranks:
        check_against_one_process(device, BATCHES["uneven batches and images"], ranks, group)
        layer = InPlaceABNSync(CHANNELS, group=group)
        copied = copy.deepcopy(layer)
        assert copied.group is group and copied.weight is not layer.weight
    else:
        x = torch.randn(4, CHANNELS, device=device)
        layers = (InPlaceABNSync(CHANNELS, group=group), InPlaceABN(CHANNELS))
        assert_identical(*(layer.to(device)(x.clone()) for layer in layers))


def check_nothing_waits(device):
    layer = InPlaceABNSync(CHANNELS, keep_input=False).to(device)
    x = torch.randn(8, CHANNELS, device=device)
    layer(x.clone())
    torch.cuda.set_sync_debug_mode("error")
    layer(x).sum().backward()
    torch.cuda.set_sync_debug_mode("default")


def check_second_derivatives(device, world):
    torch.manual_seed(0)
    layer = make_random_layer(InPlaceABNSync, CHANNELS, device, torch.float64, keep_input=True)
    batches = torch.randn(world, 5, CHANNELS, device=device, dtype=torch.float64)
    expected, references = compute_abn_reference(layer, batches.flatten(0, 1).requires_grad_())
    x = batches[dist.get_rank()].requires_grad_()
    for output, source in ((expected, references[0]), (layer(x.clone()), x)):
        (gradient,) = torch.autograd.grad(output.sin().sum(), source, create_graph=True)
        gradient.square().sum().backward()
    assert_close(x.grad, references[0].grad.view_as(batches)[dist.get_rank()], 1e-9)
    dist.all_reduce(layer.weight.grad)
    assert_close(layer.weight.grad, references[1].grad, 1e-9)


def check_residual(device, world, activation, create_graph):
    torch.manual_seed(0)
    layer = make_random_layer(ABN, CHANNELS, device, torch.float64, activation=activation)
    batches = torch.randn(2, world * 5, CHANNELS, 3, device=device, dtype=torch.float64)
    expected_residual = to_float64_leaf(batches[1]).requires_grad_()
    expected, references = compute_abn_reference(
        layer, batches[0].clone().requires_grad_(), expected_residual
    )
    x, residual = (each.chunk(world)[dist.get_rank()].requires_grad_() for each in batches)
    state = (layer.weight, layer.bias, layer.running_mean, layer.running_var)
    output = batch_norm_act(
        x, *state, activation=activation, residual=residual, group=dist.group.WORLD
    )
    for result, source in ((expected, references[0]), (output, x)):
        loss = result.sin().sum()
        if create_graph:
            loss = torch.autograd.grad(loss, source, create_graph=True)[0].square().sum()
        loss.backward()
    dist.all_reduce(layer.weight.grad)
    assert_close(layer.weight.grad, references[1].grad, 1e-9)
    assert_close(layer.running_var, references[4])
    for actual, whole in (
        (output, expected),
        (x.grad, references[0].grad),
        (residual.grad, expected_residual.grad),
    ):
        assert_close(actual, whole.chunk(world)[dist.get_rank()], 1e-9)


def check_fully_sharded(device):
    """FSDP2 frees each block's parameters between uses, and restores them without a new version."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), InPlaceABN(8), nn.Tanh()) for _ in range(3)]
    model = nn.Sequential(*blocks).to(device, torch.bfloat16)
    make_non_invertible(model[1][1])
    reference_model, mesh = copy.deepcopy(model), init_device_mesh(device, (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    x = torch.randn(64, 8, device=device, dtype=torch.bfloat16)
    for _ in range(3):
        for each in (model, reference_model):
            each.zero_grad()
            each(x).backward(x)
        for sharded, expected in zip(model.parameters(), reference_model.parameters(), strict=True):
            assert_identical(sharded.grad.full_tensor(), expected.grad)


def work(rank, world, backend, file, device, portable_rank):
    if rank == portable_rank:
        os.environ["TRIOPS_BACKEND"] = "portable"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{file}", timeout, world, rank)
    everyone, usual = list(range(world)), BATCHES["uneven batches and images"]
    for shapes in BATCHES.values() if world > 1 else [usual]:
        check_against_one_process(device, shapes, everyone)
        check_against_one_process(
            device, shapes, everyone, wrap=nn.parallel.DistributedDataParallel
        )
    check_against_one_process(device, usual, everyone, dtype=torch.float16)
    check_against_one_process(
        device, usual, everyone, wrap=lambda layer: torch.compile(layer, backend="aot_eager")
    )
    check_collectives(device)
    check_second_derivatives(device, world)
    for activation in ("relu", "gelu", "identity"):
        check_residual(device, world, activation, create_graph=False)
        check_residual(device, world, activation, create_graph=True)
    if world > 1:
        check_subgroups(device, world)
    else:
        check_nothing_waits(device)
    # A group that lives on keeps gloo's threads, which can abort the process as Python exits.
    world_group = weakref.ref(dist.group.WORLD)
    dist.destroy_process_group()
    gc.collect()
    assert world_group() is None


def spawn(world, backend, directory, device, portable_rank=None):
    arguments = (world, backend, directory / "store", device, portable_rank)
    torch.multiprocessing.spawn(work, arguments, world)


def run_fully_sharded(rank, file, device):
    dist.init_process_group("nccl", f"file://{file}", world_size=1, rank=rank)
    check_fully_sharded(device)
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _use_loopback(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")


def test_two_processes(target, tmp_path):
    spawn(2, "gloo", tmp_path, target.device)


def test_one_rank_on_the_portable_backend(kernels, tmp_path):
    spawn(2, "gloo", tmp_path, kernels.device, portable_rank=1)


def test_fsdp2_with_a_non_invertible_channel(cuda, tmp_path):
    torch.multiprocessing.spawn(run_fully_sharded, (tmp_path / "store", "cuda"))


def test_four_processes(cpu, tmp_path):
    spawn(4, "gloo", tmp_path, "cpu")


def test_nccl_in_a_group_of_one(cuda, tmp_path):
    spawn(1, "nccl", tmp_path, "cuda")


def test_without_a_process_group_it_is_inplace_abn(target):
    layer = make_random_layer(InPlaceABNSync, 3, target.device)
    alone = InPlaceABN(3).to(target.device)
    alone.load_state_dict(copy.deepcopy(layer.state_dict()))
    x = torch.randn(5, 3, device=target.device)
    assert_identical(layer(x.clone()), alone(x.clone()))
