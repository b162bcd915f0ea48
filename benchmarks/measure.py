"""Kernel time, wall time, peak memory and copy bandwidth."""

from __future__ import annotations

import itertools
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile

Step = Callable[[], object]


def describe_device(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} CPU with {instructions}, {torch.get_num_threads()} threads"


def time_call(step: Step, call_count: int, device: str) -> float:
    """Return the mean wall-clock seconds of a call, including the wait for `device`."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        step()
    synchronize()
    return (time.perf_counter() - start) / call_count


def _warm_up(step: Step, device: str) -> float:
    """Return the seconds of a call, once the allocators' pools have grown."""
    times = [time_call(step, 1, device)]
    while len(times) < (4 if device == "cuda" else 16) and sum(times) < 1.5:
        times.append(time_call(step, 1, device))
    return min(times)


def time_steps(
    steps: Mapping[Any, Step], device: str, seconds: float, round_count: int = 5
) -> dict[Any, float]:
    """Return each step's median microseconds. Steps are interleaved, as the host's speed drifts."""
    call_counts = {
        name: max(round(seconds / round_count / _warm_up(step, device)), 1)
        for name, step in steps.items()
    }
    rounds = [
        {name: time_call(step, call_counts[name], device) for name, step in steps.items()}
        for _ in range(round_count)
    ]
    return {name: 1e6 * statistics.median(times[name] for times in rounds) for name in steps}


def _record_events(step: Step, call_count: int, **options: Any) -> list[Any]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Above every message that Kineto logs.
    with profile(use_kineto=True, **options) as profiler:
        for _ in range(call_count):
            step()
    return profiler.kineto_results.events()


def time_kernels(step: Step, call_count: int) -> float:
    """Return the mean GPU microseconds of one step, copies and memsets included."""
    torch.cuda.synchronize()
    events = _record_events(step, call_count, use_device="cuda", use_cpu=False)
    durations = (event.duration_ns() for event in events if event.device_type() == DeviceType.CUDA)
    return sum(durations) / call_count / 1000


def get_peak_memory(step: Step, device: str) -> float:
    """Return the peak MiB that one step allocates above the level at its start."""
    if device == "cuda":
        baseline = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        return (torch.cuda.max_memory_allocated() - baseline) / 2**20
    events = sorted(
        _record_events(step, 1, profile_memory=True), key=lambda event: event.start_ns()
    )
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0)) / 2**20


def get_copy_bandwidth(device: str) -> float:
    """Return the bytes read and written per microsecond by a copy far larger than the caches."""
    source = torch.rand(2**28 if device == "cuda" else 2**26, device=device)
    destination = source.clone()
    return 2 * source.nbytes / time_steps({0: lambda: destination.copy_(source)}, device, 0.2)[0]
