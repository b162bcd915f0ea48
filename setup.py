"""Builds what the machine's toolchain allows, and records what it selected and why."""

from __future__ import annotations

import json
import logging
import os
import pprint
import subprocess
import sys
from pathlib import Path
from typing import Any, ClassVar

from setuptools import Command, Extension, setup
from setuptools.command.build_py import build_py

from build_backend import add_target_torch_to_path
from triops.toolchain import Machine, Toolchain, TorchInfo, get_torch_info, select_toolchain
from triops.toolchain.flags import (
    get_build_environment,
    get_cxx_flags,
    get_link_flags,
    get_nvcc_flags,
)

BUILD_INFO_MODULE = "_triops_build"
STABLE_ABI_OF_TORCH_2_10 = "0x020a000000000000"
MACHINE = Machine()


def list_sources(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc").rglob(pattern))


def is_cpu_kernel(source: str) -> bool:
    """A CPU kernel is in a cpu/ directory. Other .cpp files are bindings."""
    return "cpu" in Path(source).parts


def create_extensions(toolchain: Toolchain) -> list[Extension]:
    from torch.utils import cpp_extension

    def create_extension(name: str, sources: list[str], **options: Any) -> Extension:
        return Extension(
            name,
            sources,
            include_dirs=[str(Path("csrc").resolve())],
            depends=list_sources("*.h") + list_sources("*.cuh"),  # For a build without ninja.
            library_dirs=cpp_extension.library_paths(),
            extra_link_args=get_link_flags(toolchain),
            language="c++",
            **options,
        )

    host_sources = list_sources("*.cpp")
    macros = [("TORCH_TARGET_VERSION", STABLE_ABI_OF_TORCH_2_10)]
    cxx_flags = get_cxx_flags(cpp_extension.include_paths(), MACHINE)
    cpu = create_extension(
        "_triops_cpu",
        host_sources,
        define_macros=macros,
        libraries=["torch_cpu"],
        extra_compile_args={"cxx": cxx_flags},
    )
    if toolchain.toolkit is None:
        return [cpu]
    cuda = create_extension(
        "_triops_cuda",
        [source for source in host_sources if not is_cpu_kernel(source)] + list_sources("*.cu"),
        define_macros=[*macros, ("USE_CUDA", None)],
        libraries=["torch_cpu", "torch_cuda", *([] if MACHINE.is_windows else ["rt", "dl"])],
        extra_objects=[str(toolchain.toolkit.static_runtime)],
        extra_compile_args={"cxx": cxx_flags, "nvcc": get_nvcc_flags(toolchain, MACHINE)},
    )
    return [cpu, cuda]


def create_build_ext(toolchain: Toolchain) -> type:
    from torch.utils import cpp_extension

    os.environ.update(get_build_environment(toolchain, MACHINE))
    if toolchain.toolkit is not None:
        cpp_extension.CUDA_HOME = str(toolchain.toolkit.home)

    class PerExtensionBuildExt(cpp_extension.BuildExtension):
        """Both modules compile the bindings, so each has its own object directory."""

        build_temp: str

        def build_extensions(self) -> None:
            # setuptools gives an editable build a temporary directory, and ninja needs a lasting
            # one.
            self.object_root = Path(self.build_temp)
            if self.editable_mode:
                self.object_root = Path("build", f"editable.{sys.implementation.cache_tag}")
            super().build_extensions()
            if self.editable_mode and self.use_ninja:
                write_compile_commands([self.object_root / ext.name for ext in self.extensions])

        def build_extension(self, extension: Extension) -> None:
            self.build_temp = str(self.object_root / extension.name)
            super().build_extension(extension)

    return PerExtensionBuildExt


def write_compile_commands(ninja_directories: list[Path]) -> None:
    """Write compile_commands.json, with the first command that compiles each source file."""
    entries: dict[str, dict[str, str]] = {}
    for directory in ninja_directories:
        for entry in json.loads(subprocess.check_output(["ninja", "-t", "compdb"], cwd=directory)):
            entries.setdefault(entry["file"], entry)
    Path("compile_commands.json").write_text(json.dumps(list(entries.values()), indent=2))


def write_build_info(directory: Path, torch: TorchInfo, toolchain: Toolchain) -> None:
    """Write the module that tells the loader what was built, and print it, if it has changed."""
    build_info = {
        "torch": torch.version,
        "compiler": toolchain.compiler and str(toolchain.compiler),
        "toolkit": toolchain.toolkit and str(toolchain.toolkit),
        "nvcc_host": toolchain.nvcc_host_compiler and str(toolchain.nvcc_host_compiler),
        "cuda_version": toolchain.toolkit and toolchain.toolkit.version,
        "architectures": toolchain.architectures,
        "problems": {kind: tuple(problem) for kind, problem in toolchain.problems.items()},
        "notes": toolchain.notes,
    }
    text = f"BUILD_INFO = {pprint.pformat(build_info, width=100, sort_dicts=False)}\n"
    path = directory / f"{BUILD_INFO_MODULE}.py"
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.write_text(text, encoding="utf-8")
        print(text, end="")


def create_commands(torch: TorchInfo, toolchain: Toolchain) -> dict[str, type]:
    class BuildPyWithInfo(build_py):
        def find_modules(self) -> list[tuple[str, str, str]]:
            return []  # The build info is the only top-level module, and has no source file.

        def run(self) -> None:
            super().run()
            write_build_info(Path("." if self.editable_mode else self.build_lib), torch, toolchain)

    class BuildEditable(Command):
        description = "update the modules of an editable install, without pip's start-up time"
        user_options: ClassVar[list[Any]] = []

        def initialize_options(self) -> None:
            pass

        def finalize_options(self) -> None:
            pass

        def run(self) -> None:
            self.reinitialize_command("build_ext", editable_mode=True)
            self.run_command("build_ext")
            write_build_info(Path(), torch, toolchain)

    return {"build_py": BuildPyWithInfo, "build_editable": BuildEditable}


def get_build_options() -> dict[str, Any]:
    if "sdist" in sys.argv:
        return {}
    if not add_target_torch_to_path():
        sys.exit("triops: torch must be installed first when build isolation is off.")
    torch = get_torch_info()
    toolchain = select_toolchain(torch, MACHINE)
    if os.environ.get("FORCE_CUDA") == "1" and "cuda" in toolchain.problems:
        lines = [f"triops: FORCE_CUDA=1, but {toolchain.problems['cuda']}", *toolchain.notes]
        sys.exit("\n  ".join(lines))
    # Its warnings name a CUDA_HOME that the build doesn't use, and harmless version differences.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    commands = create_commands(torch, toolchain)
    options = {"cmdclass": commands, "py_modules": [BUILD_INFO_MODULE]}
    if "cpu" in toolchain.problems:
        return options
    commands["build_ext"] = create_build_ext(toolchain)
    return {**options, "ext_modules": create_extensions(toolchain)}


setup(
    # PEP 639's form in pyproject.toml would stop a build without isolation on setuptools before 77.
    # Those versions read `license`, and later ones write `license_expression` alone.
    license="MIT",
    license_expression="MIT",
    # `setup.py install` would otherwise zip the egg, and the kernels with it.
    zip_safe=False,
    **get_build_options(),
)
