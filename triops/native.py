"""Loads the compiled kernels, or records why they are unavailable."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from triops.toolchain import REBUILD, Problem, check_torch_version


def _read_build_info() -> dict[str, Any]:
    try:
        build_info: dict[str, Any] = importlib.import_module("_triops_build").BUILD_INFO
    except ModuleNotFoundError:
        problem = ("triops was imported from its source directory and never built", "pip install .")
        return {"notes": [], "problems": {"cpu": problem, "cuda": problem}}
    return build_info


BUILD_INFO = _read_build_info()
"""The toolchain that the build selected, and why it omitted any module."""


def _load_module(kind: str) -> ModuleType | Problem:
    if problem := check_torch_version(torch.__version__):
        return problem
    if kind in BUILD_INFO["problems"]:
        return Problem(*BUILD_INFO["problems"][kind])
    try:
        return importlib.import_module(f"_triops_{kind}")
    except ImportError as error:
        return Problem(f"the {kind.upper()} kernels do not load ({error})", REBUILD)


MODULES = {kind: _load_module(kind) for kind in ("cpu", "cuda")}


_shares_gpu = False


def update_gpu_sharing() -> None:
    """Make the CUDA kernels leave multiprocessors to collectives, while there can be any."""
    global _shares_gpu
    if (dist.is_available() and dist.is_initialized()) != _shares_gpu:
        _shares_gpu = not _shares_gpu
        if not isinstance(module := MODULES["cuda"], Problem):
            module.set_shares_gpu(_shares_gpu)


def check_device(device: torch.device) -> Problem | None:
    """Return why the kernels can't run on `device`, or None if they can."""
    module = MODULES.get(device.type)
    if module is None or (device.type == "cuda" and torch.version.hip):
        return Problem(
            f"triops has no kernels for this kind of device ({device.type})",
            "set TRIOPS_BACKEND=portable to select the portable form without this message",
        )
    if isinstance(module, Problem):
        return module
    if device.type == "cuda" and torch.cuda.is_available():
        with torch.cuda.device(device):
            cause = module.device_problem(torch.cuda.current_device())
        if cause:
            major, minor = torch.cuda.get_device_capability(device)
            return Problem(
                f"the CUDA kernels, built with CUDA {BUILD_INFO['cuda_version']} for "
                f"{' '.join(BUILD_INFO['architectures'])}, can't run on this GPU of capability "
                f"{major}.{minor} ({cause})",
                f"TORCH_CUDA_ARCH_LIST={major}.{minor} {REBUILD}",
            )
    return None
