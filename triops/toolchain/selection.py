"""Selects the compiler, and the pair of CUDA toolkit and nvcc host compiler, for a build."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from triops.toolchain.architectures import MIN_CAPABILITY, select_architectures
from triops.toolchain.compilers import (
    MIN_COMPILER_VERSIONS,
    Compiler,
    find_compilers,
    find_requested_nvcc_hosts,
)
from triops.toolchain.machine import Machine, TorchInfo, parse_version
from triops.toolchain.problem import REBUILD, Problem, check_torch_version
from triops.toolchain.toolkits import Toolkit, find_toolkits, get_toolkit_requirements


@dataclass
class Toolchain:
    """What to build with. `problems` has a key, "cpu" or "cuda", for each module that can't be."""

    compiler: Compiler | None = None  # For the .cpp files, and for linking.
    toolkit: Toolkit | None = None
    nvcc_host_compiler: Compiler | None = None
    architectures: list[str] = field(default_factory=list)
    problems: dict[str, Problem] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    missing_requirements: list[str] = field(default_factory=list)  # Wheels with a usable toolkit.


def select_toolchain(torch: TorchInfo, machine: Machine) -> Toolchain:
    """Return the toolchain that builds the most kernels for `torch` on `machine`."""
    toolchain = Toolchain()
    compilers = find_compilers(machine)
    if problem := check_torch_version(torch.version) or _check_host_tools(compilers, machine):
        toolchain.problems = {"cpu": problem, "cuda": problem}
        return toolchain
    supported = [compiler for compiler in compilers if compiler.is_supported()]
    toolchain.compiler = supported[0]
    if supported[0] != compilers[0]:
        toolchain.notes.append(f"skipped {compilers[0]}: it is too old")
    requested = [host for host in find_requested_nvcc_hosts(machine) if host in supported]
    if problem := _select_cuda(toolchain, torch, requested + supported, machine):
        toolchain.problems["cuda"] = problem
    return toolchain


def _check_host_tools(compilers: Sequence[Compiler], machine: Machine) -> Problem | None:
    if not any(compiler.is_supported() for compiler in compilers):
        found = f"only {compilers[0]}" if compilers else "no C++ compiler"
        if machine.is_windows:
            required, example = "Visual Studio 2022", "its Build Tools, with the C++ workload"
        else:
            required = "gcc {gcc} or clang {clang}".format_map(MIN_COMPILER_VERSIONS)
            example = "conda install -c conda-forge gxx" if compilers else "apt install g++"
        return Problem(
            f"the build found {found}, and needs {required} or newer",
            f"install one (for example: {example}), then {REBUILD}",
        )
    if not (machine.python_include_directory / "Python.h").exists():
        return Problem(
            f"Python.h is not in {machine.python_include_directory}",
            f"install Python's headers (for example: apt install python3-dev), then {REBUILD}",
        )
    return None


def _select_cuda(
    toolchain: Toolchain, torch: TorchInfo, hosts: Sequence[Compiler], machine: Machine
) -> Problem | None:
    """Store in `toolchain` the first toolkit that accepts one of `hosts`, or return the problem."""
    if torch.cuda_version is None:
        return Problem(
            f"triops was built for torch {torch.version}, which has no CUDA",
            f"with a CUDA build of torch installed, {REBUILD}",
        )
    compiler_conflict = architecture_problem = None
    for toolkit in find_toolkits(torch.cuda_version, machine, toolchain.notes):
        host = next((host for host in hosts if host.is_within(toolkit.max_compiler_versions)), None)
        if host is None:
            limit = f"{hosts[0].family} {toolkit.max_compiler_versions[hosts[0].family]}"
            toolchain.notes.append(f"skipped {toolkit}: it accepts up to {limit}")
            compiler_conflict = compiler_conflict or (
                f"CUDA {toolkit.version} accepts up to {limit}, and the build found {hosts[0]}"
            )
        elif architectures := select_architectures(torch, toolkit, machine, toolchain.notes):
            if host != hosts[0]:
                toolchain.notes.append(
                    f"nvcc uses {host}: {hosts[0]} is too new for CUDA {toolkit.version}"
                )
            toolchain.toolkit, toolchain.nvcc_host_compiler = toolkit, host
            toolchain.architectures = architectures
            return None
        else:
            architecture_problem = architecture_problem or _describe_architecture_problem(toolkit)
    if architecture_problem:
        return architecture_problem

    toolchain.missing_requirements = get_toolkit_requirements(torch.cuda_version, hosts)
    major = parse_version(torch.cuda_version)[0]
    fix = _describe_toolkit_fix(toolchain.missing_requirements, torch.cuda_version, machine)
    return Problem(compiler_conflict or f"the build found no CUDA {major} toolkit", fix)


def _describe_architecture_problem(toolkit: Toolkit) -> Problem:
    known = ["{}.{}".format(*known) for known in toolkit.capabilities if known >= MIN_CAPABILITY]
    return Problem(
        f"CUDA {toolkit.version} can build none of the requested GPU architectures",
        f"set TORCH_CUDA_ARCH_LIST to some of {' '.join(known)}, then {REBUILD}",
    )


def _describe_toolkit_fix(requirements: Sequence[str], cuda_version: str, machine: Machine) -> str:
    if requirements:
        command = "pip install " + " ".join(f'"{requirement}"' for requirement in requirements)
    else:
        # On Linux, conda's cuda-nvcc depends on a GCC that it accepts.
        command = (
            f"conda install -c conda-forge cuda-nvcc cuda-cudart-static cuda-version={cuda_version}"
        )
        if machine.is_windows:
            command += ", and open a developer prompt of Visual Studio 2022"
    return f"{command}, then {REBUILD}"
