"""Fused models in two real processes."""

import copy
import datetime
import pickle

import torch
import torch.distributed as dist
import torch.distributed.nn  # If DDP imported it later, its default arguments would hold the world.
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from inplace_abn import explain_fusion, fuse_batchnorm
from tests.fusion.models import assert_same_results, make_images, make_resnet, run_step
from tests.support import assert_close, count_kernel_calls

WORLD_SIZE = 2


def check_data_parallel(device, model, x):
    fused = fuse_batchnorm(copy.deepcopy(model), save_memory=True)
    wrapped = [nn.parallel.DistributedDataParallel(m) for m in (fused, model)]
    for _ in range(2):
        assert_same_results(*(run_step(each, x) for each in wrapped))
    assert count_kernel_calls(device, lambda: wrapped[0](x)) == 7


def check_synchronized(device, model, batches):
    """It equals one process on the joined batch."""
    fused = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    fuse_batchnorm(fused, save_memory=True)
    x = batches[dist.get_rank()]
    assert [row.fused_operations for row in explain_fusion(fused, x).rows[:3]] == [
        ("relu",),
        ("silu",),
        ("add", "relu"),
    ]
    output, _, *buffers = run_step(fused, x)
    expected, _, *expected_buffers = run_step(model, torch.cat(batches))
    assert_same_results(
        [output, *buffers], [expected.chunk(WORLD_SIZE)[dist.get_rank()], *expected_buffers]
    )
    for parameter, expected_parameter in zip(fused.parameters(), model.parameters(), strict=True):
        dist.all_reduce(parameter.grad)
        assert_close(parameter.grad, expected_parameter.grad, 1e-9)
    assert count_kernel_calls(device, lambda: fused(x)) == 2 * 7
    assert b"inplace_abn" not in pickle.dumps(fused)


def check_fully_sharded(device, model, x):
    fused, mesh = copy.deepcopy(model), init_device_mesh(device, (WORLD_SIZE,))
    for each in (fused, model):
        for module in (each[0], each[1], each):
            fully_shard(module, mesh=mesh)
    fuse_batchnorm(fused, save_memory=True)
    for _ in range(2):
        for each in (fused, model):
            each.zero_grad()
            each(x).sin().sum().backward()
        for actual, expected in zip(fused.parameters(), model.parameters(), strict=True):
            assert_close(actual.grad.to_local(), expected.grad.to_local(), 1e-9)
    assert count_kernel_calls(device, lambda: fused(x)) == 7


def run_rank(rank, store, device):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD_SIZE, rank)
    batches = [make_images(device) for _ in range(WORLD_SIZE)]
    check_data_parallel(device, make_resnet(device), batches[rank])
    check_synchronized(device, make_resnet(device), batches)
    if device == "cpu":  # On CUDA it needs NCCL, and so a GPU for each process.
        check_fully_sharded(device, make_resnet(device), batches[rank])
    dist.barrier()
    dist.destroy_process_group()


def test_ddp_sync_batchnorm_and_fsdp2(kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", kernels.device), WORLD_SIZE)
