"""Finds the installed CUDA toolkits, and names the wheels that provide one."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from triops.toolchain.compilers import Compiler
from triops.toolchain.machine import Machine, capture_stdout, parse_version

TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
# An installed toolkit states its own limits. These choose between wheels, before any download.
CUDA_13_0_MAX_COMPILER_VERSIONS = {"gcc": 15, "clang": 20, "msvc": 1949}


@dataclass(frozen=True)
class Toolkit:
    home: Path
    origin: str  # Where the search found it.
    version: str  # nvcc's release.
    runtime_version: str
    static_runtime: Path
    capabilities: Sequence[tuple[int, int]]  # Those that nvcc compiles for, in ascending order.
    max_compiler_versions: Mapping[str, int]  # By family. torch's table of these lags behind.

    def __str__(self) -> str:
        return f"CUDA {self.version} in {self.home} (from {self.origin})"


def find_toolkits(cuda_version: str, machine: Machine, notes: list[str]) -> Iterator[Toolkit]:
    """Yield each complete toolkit of `cuda_version`'s major version, and note the others."""
    visited = set()
    for home, origin in _list_candidate_homes(machine):
        is_candidate = origin in TOOLKIT_VARIABLES or shutil.which("nvcc", path=home / "bin")
        if home.resolve() in visited or not is_candidate:
            continue
        visited.add(home.resolve())
        result = _inspect_toolkit(home, origin)
        if isinstance(result, Toolkit):
            if parse_version(result.version)[0] == parse_version(cuda_version)[0]:
                yield result
                continue
            result = f"is CUDA {result.version}, and torch is built for CUDA {cuda_version}"
        notes.append(f"skipped {home} (from {origin}): it {result}")


def get_toolkit_requirements(cuda_version: str | None, compilers: Sequence[Compiler]) -> list[str]:
    """Return the requirements for NVIDIA's wheels of an nvcc that accepts one of `compilers`.

    `cuda_version` is torch's, or None if pip is about to resolve torch together with them.
    """
    release_pin = major_pin = ""
    if cuda_version is not None:
        major, minor = parse_version(cuda_version)
        if major < 13:
            return []  # CUDA 12's wheels have no nvcc.
        release_pin, major_pin = f"=={major}.{minor}.*", f",<{major + 1}"
    if any(compiler.is_within(CUDA_13_0_MAX_COMPILER_VERSIONS) for compiler in compilers):
        return [f"cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]{release_pin}"]
    # torch pins the cuda-toolkit metapackage, so a newer nvcc is requested by component. The
    # runtime stays at torch's release where the two share an environment.
    min_versions = {
        "nvidia-cuda-nvcc": "13.4",
        "nvidia-cuda-crt": "13.4",
        "nvidia-nvvm": "13.4",
        "nvidia-cuda-cccl": "13.3",
        "nvidia-cuda-runtime": "13.0",
    }
    return [f"{name}>={version}{major_pin}" for name, version in min_versions.items()]


def _list_candidate_homes(machine: Machine) -> Iterator[tuple[Path, str]]:
    for variable in TOOLKIT_VARIABLES:
        # A value may be a list like PATH, or point at bin/ or at nvcc itself.
        for entry in filter(None, machine.environ.get(variable, "").split(os.pathsep)):
            home = Path(entry.strip().strip('"'))
            while home.stem in ("bin", "nvcc"):
                home = home.parent
            yield home, variable
    for directory in machine.path_directories:
        if nvcc := shutil.which("nvcc", path=directory):
            yield directory.parent, "PATH"
            yield Path(nvcc).resolve().parents[1], "PATH"
    for prefix in filter(None, (machine.environ.get("CONDA_PREFIX"), str(machine.prefix))):
        yield Path(prefix, "Library" if machine.is_windows else ""), "the Python environment"
    if machine.is_windows:
        program_files = Path(machine.environ.get("PROGRAMFILES", "C:/Program Files"))
        searches = [(program_files, "NVIDIA GPU*/CUDA/v*")]
    else:
        searches = [(machine.root, "usr/local/cuda*"), (machine.root, "opt/cuda*")]
    for directory, pattern in searches:
        for home in sorted(directory.glob(pattern), reverse=True):
            yield home, "a standard directory"
    for entry in machine.python_path:
        for home in sorted(Path(entry).glob("nvidia/cu[0-9]*")):
            yield home, "NVIDIA's wheels"


def _inspect_toolkit(home: Path, origin: str) -> Toolkit | str:
    """Return the toolkit in `home`, or a description of its defect."""
    nvcc = home / "bin" / "nvcc"
    release = re.search(r"release (\d+\.\d+)", capture_stdout(nvcc, "--version"))
    if release is None:
        return "has no working bin/nvcc"
    # conda keeps the files under targets/, and Debian keeps libraries under the machine's triplet.
    roots = [home, *sorted(home.glob("targets/*"))]

    def find_file(*patterns: str) -> Path | None:
        paths = (path for root in roots for pattern in patterns for path in root.glob(pattern))
        return next(paths, None)

    host_config = find_file("include/crt/host_config.h")
    runtime_header = find_file("include/cuda_runtime_api.h")
    static_runtime = find_file(
        "lib*/libcudart_static.a", "lib/*/libcudart_static.a", "lib/**/cudart_static.lib"
    )
    if host_config is None or runtime_header is None:
        return "lacks the CUDA runtime's headers"
    if find_file("include/cub/cub.cuh", "include/cccl/cub/cub.cuh") is None:
        return "lacks the CCCL headers"
    if static_runtime is None:
        return "lacks the static CUDA runtime"
    numbers = re.findall(r"compute_(\d+)", capture_stdout(nvcc, "--list-gpu-arch"))
    return Toolkit(
        home=home,
        origin=origin,
        version=release[1],
        runtime_version=_read_runtime_version(runtime_header) or release[1],
        static_runtime=static_runtime,
        capabilities=sorted({divmod(int(number), 10) for number in numbers}),
        max_compiler_versions=_read_max_compiler_versions(host_config),
    )


def _read_runtime_version(header: Path) -> str | None:
    match = re.search(r"#define CUDART_VERSION\s+(\d+)", header.read_text(errors="replace"))
    return match and f"{int(match[1]) // 1000}.{int(match[1]) % 1000 // 10}"


def _read_max_compiler_versions(host_config: Path) -> dict[str, int]:
    text = host_config.read_text(errors="replace")
    patterns = {
        "gcc": r"#if __GNUC__ (>=?) (\d+)",
        "clang": r"#if \(?__clang_major__ (>=?) (\d+)",
        "msvc": r"#if _MSC_VER < \d+ \|\| _MSC_VER (>=?) (\d+)",
    }
    max_versions = {}
    for family, pattern in patterns.items():
        if matches := re.findall(pattern, text):
            # The header checks clang for special platforms first, and for Linux last.
            operator, limit = matches[-1]
            max_versions[family] = int(limit) - (operator == ">=")
    return max_versions
