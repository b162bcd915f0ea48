"""python -m triops doctor: what is installed, what each operator will use, and what is wrong."""

from __future__ import annotations

import importlib
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triops import __version__, toolchain
from triops.toolchain import REBUILD, Problem

if TYPE_CHECKING:
    from torch import Tensor

OPERATOR_PACKAGES = ("cubic_feature_sampling", "prroi_pool", "inplace_abn", "point_cloud_ops")
PACKAGES = (*OPERATOR_PACKAGES, "chamfer", "gridding", "gridding_distance")
_SIMD_LEVELS = ("the baseline instruction set", "AVX2", "AVX-512")


def find_conflicting_packages(search_path: Sequence[str]) -> Iterator[Problem]:
    """Yield a problem for each other distribution on `search_path` that has one of PACKAGES."""
    for distribution in metadata.distributions(path=list(search_path)):
        name = distribution.metadata["Name"]
        import_names = {
            name.replace("-", "_").lower(),
            *(distribution.read_text("top_level.txt") or "").split(),
        }
        if name != "triops" and (conflicts := import_names.intersection(PACKAGES)):
            yield Problem(
                f"{name} {distribution.version} in {distribution.locate_file('')} also provides "
                f"{' and '.join(sorted(conflicts))}",
                f"pip uninstall {name}, then {REBUILD}",
            )


def _check_package_origin(name: str) -> Problem | None:
    try:
        package = importlib.import_module(name)
    except Exception as error:  # A conflicting package can raise any exception.
        return Problem(
            f"import {name} fails ({error!r})", f"remove any other {name}, then {REBUILD}"
        )
    if getattr(package, "__version__", None) == __version__:
        return None
    return Problem(
        f"import {name} finds {package.__file__}, which is not part of triops",
        f"remove it, then {REBUILD}",
    )


def _run_operator(name: str, device: str) -> list[Tensor]:
    """Return the output and input gradient of package `name`, for small fixed inputs."""
    import torch

    package: Any = importlib.import_module(name)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 4, 6, 6, 6, generator=generator).to(device).requires_grad_()
    if name == "cubic_feature_sampling":
        output = package.CubicFeatureSampling()(x.detach()[:, :, 0, 0, :3].tanh(), x)
    elif name == "prroi_pool":
        output = package.PrRoIPool2D(2, 2, 1.0)(x[..., 0], x.new_tensor([[1, 0.5, 1.2, 4.1, 3.3]]))
    elif name == "point_cloud_ops":
        points = package.GriddingReverse(6)(x[:, 0].abs())
        output = package.Gridding(4)(points) / 8 + package.ChamferDistance()(
            points, x[:, 1, 0, :, :3]
        )
    else:
        output = package.InPlaceABN(4).to(device)(x.clone())
    # Autograd's GPU thread can abort the process if it is still releasing tensors as Python exits.
    with torch.autograd.set_multithreading_enabled(False):
        return [output, *torch.autograd.grad(output.exp().sum(), x)]


def _run_smoke_test(name: str, device: str, backend: str) -> Problem | None:
    import torch

    previous_backend = os.environ.get("TRIOPS_BACKEND", "")
    try:
        os.environ["TRIOPS_BACKEND"] = "portable"
        expected = _run_operator(name, "cpu")
        os.environ["TRIOPS_BACKEND"] = backend
        torch.testing.assert_close(
            _run_operator(name, device), expected, rtol=1e-3, atol=1e-3, check_device=False
        )
    except (AssertionError, RuntimeError) as error:
        cause = f"{name} fails on {device} ({str(error).splitlines()[0]})"
        return Problem(cause, f"{REBUILD}; if it persists, report it with this output")
    finally:
        os.environ["TRIOPS_BACKEND"] = previous_backend
    return None


def _print_field(label: str, value: object) -> None:
    print(f"{label + ':':<24}{value}")


def _print_machine() -> list[str]:
    """Print torch, the GPUs and the available toolchain, and return the devices to test."""
    import torch

    torch_info = toolchain.get_torch_info()
    selected = toolchain.select_toolchain(torch_info, toolchain.Machine())
    cuda = f"CUDA {torch_info.cuda_version}" if torch_info.cuda_version else "no CUDA"
    _print_field("torch", f"{torch_info.version}, {cuda}")
    _print_field("compiler", selected.compiler or "none")
    _print_field("toolkit", selected.toolkit or "none")
    gpu_count = torch.cuda.device_count() if torch_info.gpu_capabilities else 0
    gpus = [f"cuda:{index}" for index in range(gpu_count)]
    for gpu in gpus:
        capability = "{}.{}".format(*torch.cuda.get_device_capability(gpu))
        _print_field("GPU", f"{gpu}, {torch.cuda.get_device_name(gpu)}, capability {capability}")
    if not gpus:
        _print_field("GPU", "none that torch can use")
    return ["cpu", *gpus]


def _collect_diagnostics() -> Iterator[Problem]:
    import torch

    from triops import native

    devices = _print_machine()
    for key in ("torch", "compiler", "toolkit", "nvcc_host"):
        _print_field(f"built with {key.replace('_', ' ')}", native.BUILD_INFO.get(key) or "none")
    for note in native.BUILD_INFO["notes"]:
        _print_field("build note", note)
    for kind, module in native.MODULES.items():
        if isinstance(module, Problem):
            state = f"none: {module.cause}"
            # With a CUDA build of torch, this is a problem even if no GPU is visible here.
            if kind == "cpu" or torch.version.cuda:
                yield module
        elif kind == "cpu":
            state = f"loaded, using {_SIMD_LEVELS[module.simd_level()]}"
        else:
            state = f"loaded, for {' '.join(native.BUILD_INFO['architectures'])}"
        _print_field(f"{kind.upper()} kernels", state)

    yield from find_conflicting_packages(sys.path)
    is_portable_forced = os.environ.get("TRIOPS_BACKEND") == "portable"
    for name in PACKAGES:
        if problem := _check_package_origin(name):
            yield problem
            continue
        for device in devices if name in OPERATOR_PACKAGES else ():
            device_problem = native.check_device(torch.device(device))
            backend = "portable" if is_portable_forced or device_problem else "native"
            failure = _run_smoke_test(name, device, backend)
            _print_field(name, f"{device}: {backend}, {'FAILED' if failure else 'ran'}")
            yield from filter(None, (device_problem, failure))


def main() -> int:
    """Print the report, and return the exit status."""
    _print_field("triops", f"{__version__} in {Path(__file__).parent}")
    _print_field("Python", f"{platform.python_version()} on {platform.platform()}")
    try:
        problems = list(dict.fromkeys(_collect_diagnostics()))
    except (ImportError, OSError) as error:
        problems = [
            Problem(f"torch does not import ({error})", "pip install --force-reinstall torch")
        ]
    for problem in problems:
        print(f"\nProblem: {problem.cause}\nFix: {problem.fix}")
    if not problems:
        print("\nNo problems found.")
    return 1 if problems else 0
