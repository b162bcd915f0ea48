"""Finds the C++ compilers."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from triops.toolchain.machine import Machine, capture_stdout, parse_version

# The first releases with enough of C++23. MSVC 1930 is Visual Studio 2022.
MIN_COMPILER_VERSIONS = {"gcc": 13, "clang": 17, "Apple clang": 16, "msvc": 1930}
NVCC_HOST_VARIABLES = ("CUDAHOSTCXX", "NVCC_CCBIN")


@dataclass(frozen=True)
class Compiler:
    command: str
    family: str
    version: int  # The major version, or _MSC_VER.

    def __str__(self) -> str:
        return f"{self.family} {self.version} ({self.command})"

    def is_supported(self) -> bool:
        return self.version >= MIN_COMPILER_VERSIONS[self.family]

    def is_within(self, max_versions: Mapping[str, int]) -> bool:
        return self.version <= max_versions.get(self.family, self.version)

    def has_static_libstdcxx(self) -> bool:
        """Return whether libstdc++.a is installed. Fedora, for one, packages it separately."""
        path = capture_stdout(self.command, "-print-file-name=libstdc++.a").strip()
        return Path(path).is_absolute()


def find_compilers(machine: Machine) -> list[Compiler]:
    """Return every working compiler in order of preference: CXX, the default, then the others."""
    if machine.is_windows:
        return _find_msvc(machine)
    paths = [path for directory in machine.path_directories for path in directory.glob("*++*")]
    versioned_pattern = r"(g|clang)\+\+-\d+|.*-conda-linux-gnu-g\+\+"
    versioned = [path for path in paths if re.fullmatch(versioned_pattern, path.name)]
    versioned.sort(
        key=lambda path: ("clang" not in path.name, parse_version(path.name)), reverse=True
    )
    shadowed = [path for path in paths if path.name == "g++"]
    names = [
        *_read_compiler_names(machine, ["CXX"]),
        "c++",
        "g++",
        *map(str, versioned + shadowed),
        "clang++",
        *_read_compiler_names(machine, NVCC_HOST_VARIABLES),
    ]
    return _identify_compilers(names, machine)


def find_requested_nvcc_hosts(machine: Machine) -> list[Compiler]:
    """Return the compilers that CUDAHOSTCXX and NVCC_CCBIN name."""
    return _identify_compilers(_read_compiler_names(machine, NVCC_HOST_VARIABLES), machine)


def _read_compiler_names(machine: Machine, variables: Iterable[str]) -> list[str]:
    # Each word is a candidate too, because a value may hold a launcher such as ccache, or flags.
    values = [machine.environ.get(variable, "") for variable in variables]
    return [name for value in values for name in (value, *value.split()) if name]


def _identify_compilers(names: Iterable[str], machine: Machine) -> list[Compiler]:
    commands = (shutil.which(name, path=machine.environ.get("PATH", "")) for name in names)
    compilers = map(_identify_compiler, dict.fromkeys(filter(None, commands)))
    return list(filter(None, compilers))


def _identify_compiler(command: str) -> Compiler | None:
    macros = capture_stdout(command, "-dM", "-E", "-x", "c++", "-")
    clang_family = "Apple clang" if "__apple_build_version__" in macros else "clang"
    for family, macro in ((clang_family, "__clang_major__"), ("gcc", "__GNUC__")):
        if match := re.search(rf"#define {macro} (\d+)", macros):
            return Compiler(command, family, int(match[1]))
    return None


def _find_msvc(machine: Machine) -> list[Compiler]:
    """Return the toolset that setuptools uses: the developer prompt's, or the newest default."""
    toolset = machine.environ.get("VCTOOLSVERSION") or _read_default_msvc_toolset(machine)
    # Toolset 14.44 has _MSC_VER 1944.
    return [Compiler("cl", "msvc", 1900 + parse_version(toolset)[1])] if toolset else []


def _read_default_msvc_toolset(machine: Machine) -> str:
    program_files = Path(machine.environ.get("PROGRAMFILES(X86)", "C:/Program Files (x86)"))
    installation = capture_stdout(
        program_files / "Microsoft Visual Studio/Installer/vswhere.exe",
        *("-latest", "-prerelease", "-products", "*", "-property", "installationPath"),
        *("-requires", "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"),
    ).strip()
    version_file = Path(installation, "VC/Auxiliary/Build/Microsoft.VCToolsVersion.default.txt")
    return version_file.read_text() if installation and version_file.exists() else ""
