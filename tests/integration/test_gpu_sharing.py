"""Cooperative launches beside other kernels, and in a green context.

Each scenario runs in a process of its own, because a deadlock can only be ended by killing it.
"""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from inplace_abn import ABN
from prroi_pool import prroi_pool2d
from tests.comparisons import compare_abn, compare_abn_residual, compare_prroi
from tests.support import ROOT, assert_identical, expect_kernels, to_layout

# Each block takes all of a multiprocessor's shared memory, and runs until the host releases it.
# Only one thread polls the host's memory, because pending reads of it delay all other reads.
SPIN_SOURCE = """
extern "C" __global__ void spin(volatile int* flags) {
  if (threadIdx.x == 0) {
    flags[1 + blockIdx.x] = 1;
    while (flags[0] == 0) __nanosleep(1000000);
  }
  __syncthreads();
}
"""


def run_in_subprocess(scenario, *arguments):
    code = f"import {__name__} as tests; tests.{scenario.__name__}(*{arguments!r})"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=120, check=True)


def start_spinning_blocks(block_count, stream):
    """Return once they all run. Setting element 0 of the result releases them."""
    flags = torch.zeros(1 + block_count, dtype=torch.int32).pin_memory()
    shared_bytes = torch.cuda.get_device_properties().shared_memory_per_block_optin
    kernel = torch.cuda._compile_kernel(SPIN_SOURCE, "spin")
    kernel.set_shared_memory_config(shared_bytes)
    kernel((block_count, 1, 1), (512, 1, 1), [flags], shared_mem=shared_bytes, stream=stream)
    while not flags[1:].all():
        pass
    return flags


def make_cooperative_workload():
    x = torch.randn(32, 64, 96, 96, device="cuda", requires_grad=True)
    layer = ABN(64, track_running_stats=False, activation="relu").cuda()
    image = torch.randn(1, 3, 1024, 1024, device="cuda")
    rois = torch.tensor([[0, 3.5, 9.2, 900, 1000]], device="cuda", requires_grad=True)

    def run():
        outputs = [layer(x), layer(to_layout(x, "channels_last"), x)]
        outputs += [prroi_pool2d(image, rois, 1, 1, 1.0), prroi_pool2d(x, rois / 64, 7, 7, 1.0)]
        return [*outputs, *torch.autograd.grad(outputs, (x, rois), [y.detach() for y in outputs])]

    return run


def run_beside_spinning_blocks(store):
    dist.init_process_group("gloo", f"file://{store}", world_size=1, rank=0)
    block_count = min(32, torch.cuda.get_device_properties().multi_processor_count // 3)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        run = make_cooperative_workload()
        with expect_kernels("cuda", "fused_nchw", "fused_nhwc", "large_bin", "rois_separable"):
            expected = run()
        run()  # Fills the allocator's cache, because cudaMalloc may wait for every stream.
        stream.synchronize()
        flags = start_spinning_blocks(block_count, torch.cuda.Stream())
        results = run()
        stream.synchronize()
        flags[0] = 1
        for actual, expected_value in zip(results, expected, strict=True):
            assert_identical(actual, expected_value)
    dist.destroy_process_group()


def run_in_green_context():
    from torch.cuda.green_contexts import GreenContext

    torch.zeros(1, device="cuda")
    context = GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    compare_abn("cuda", torch.float32, "contiguous", (32, 8, 128, 128), ABN, activation="silu")
    compare_abn_residual("cuda", torch.float32, "channels_last", (32, 64, 48, 48), "silu")
    compare_prroi("cuda", torch.float32, "contiguous", (1, 3, 1024, 1024), 2, (1, 1))
    context.pop_context()


def test_no_wait_for_a_collective(cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run_in_subprocess(run_beside_spinning_blocks, str(tmp_path / "store"))


@pytest.mark.skipif(sys.platform != "linux", reason="torch has green contexts only on Linux")
def test_green_context(cuda):
    run_in_subprocess(run_in_green_context)
