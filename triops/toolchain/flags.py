"""The compiler flags, linker flags and environment variables for a selected toolchain."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence

from triops.toolchain.architectures import get_gencode_flags
from triops.toolchain.machine import Machine
from triops.toolchain.selection import Toolchain

# The launch plans are aggregates that are initialized in part, and filled in afterwards.
WARNING_FLAGS = ("-Wall", "-Wextra", "-Wno-missing-field-initializers")


def get_cxx_flags(system_include_directories: Sequence[str], machine: Machine) -> list[str]:
    """Return the flags for the .cpp files."""
    extra_flags = shlex.split(machine.environ.get("TRIOPS_CXXFLAGS", ""))
    if machine.is_windows:
        includes = [f"/I{directory}" for directory in system_include_directories]
        flags = ["/std:c++latest", "/O2", "/bigobj", "/permissive-", "/Zc:preprocessor"]
        return [*flags, *includes, *extra_flags]
    includes = [f"-isystem{directory}" for directory in system_include_directories]
    # None of these changes a result.
    vectorization = ["-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
    warnings = [*WARNING_FLAGS, *(["-Werror"] if _are_warnings_errors(machine) else [])]
    flags = ["-std=c++23", "-O3", "-g0", "-fvisibility=hidden", *vectorization, *warnings]
    return [*flags, *includes, *extra_flags]


def get_nvcc_flags(toolchain: Toolchain, machine: Machine) -> list[str]:
    """Return the flags for the .cu files."""
    toolkit, host = toolchain.toolkit, toolchain.nvcc_host_compiler
    assert toolkit is not None and host is not None
    # Explicit architectures also keep torch from detecting them, which needs a GPU.
    flags = ["-std=c++20", "-O3", *get_gencode_flags(toolchain.architectures)]
    if toolkit.runtime_version != toolkit.version:
        # A newer nvcc wheel beside the runtime wheel that torch pins.
        flags.append("-DCCCL_DISABLE_CTK_COMPATIBILITY_CHECK")
    if _are_warnings_errors(machine):
        flags.append("--Werror=all-warnings")
    if machine.is_windows:
        return [*flags, "-Xcompiler=/Zc:preprocessor"]  # CCCL rejects the traditional one.
    host_flags = ",".join(["-fvisibility=hidden", *WARNING_FLAGS])
    return [*flags, "-ccbin", host.command, f"-Xcompiler={host_flags}"]


def get_link_flags(toolchain: Toolchain) -> list[str]:
    """Return the flags that let a module load beside a libstdc++ older than the compiler's."""
    assert toolchain.compiler is not None
    if sys.platform == "linux" and toolchain.compiler.has_static_libstdcxx():
        # std::format calls arithmetic helpers that libgcc_s has only from GCC 13 on. They come from
        # libgcc.a, after the archive that needs them. -static-libgcc would add a second unwinder.
        return ["-static-libstdc++", "-l:libstdc++.a", "-lgcc", "-Wl,--exclude-libs,ALL"]
    return []


def get_build_environment(toolchain: Toolchain, machine: Machine) -> dict[str, str]:
    """Return the variables that make torch's BuildExtension and setuptools use `toolchain`."""
    assert toolchain.compiler is not None
    # torch would check the compiler against its own table, which lags behind the toolkits.
    environ = {"TORCH_DONT_CHECK_COMPILER_ABI": "1"}
    if machine.is_windows:
        if "VSCMD_ARG_TGT_ARCH" in machine.environ:
            environ["DISTUTILS_USE_SDK"] = "1"  # torch raises in a developer prompt without it.
        return environ
    environ["CC"] = environ["CXX"] = toolchain.compiler.command
    if sys.platform == "linux" and "LDSHARED" not in machine.environ:
        # Python's own link command may name another compiler, and adds its prefix as an RPATH.
        environ["LDSHARED"] = environ["LDCXXSHARED"] = f"{toolchain.compiler.command} -shared"
    if toolchain.toolkit is not None and "PYTORCH_NVCC" not in machine.environ:
        environ["PYTORCH_NVCC"] = shlex.quote(str(toolchain.toolkit.home / "bin/nvcc"))
    return environ


def _are_warnings_errors(machine: Machine) -> bool:
    return machine.environ.get("TRIOPS_WERROR") == "1"
