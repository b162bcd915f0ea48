"""Toolchain selection and flags, on fake machines."""

import ast
import inspect
import sys

import pytest
from torch.utils import cpp_extension

from triops.toolchain import Machine, TorchInfo, select_toolchain
from triops.toolchain.architectures import NAMED_ARCHITECTURES, get_gencode_flags
from triops.toolchain.compilers import Compiler
from triops.toolchain.flags import (
    get_build_environment,
    get_cxx_flags,
    get_link_flags,
    get_nvcc_flags,
)
from triops.toolchain.toolkits import get_toolkit_requirements

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fake tools are shell scripts")

TORCH_CUDA_13, TORCH_CUDA_12 = TorchInfo("2.11.0+cu130", "13.0"), TorchInfo("2.10.0+cu128", "12.8")
WHEEL_HOME = "python/site/nvidia/cu13"
HOST_CONFIG = """\
#if (__GRCO_CLANG_COMPILER__ == 1) && ((__clang_major__ < 16) || (__clang_major__ > 18))
#if __GNUC__ > {max_gcc}
#if (__clang_major__ >= 20) || horizon
#if (__clang_major__ >= 21) || (__clang_major__ < 3)
#if _MSC_VER < 1920 || _MSC_VER >= 1950
#if _MSC_VER >= 1500
"""


class FakeMachine:
    """A directory that acts as a machine's root. It starts with gcc 13 and Python's headers."""

    def __init__(self, root):
        self.root = root
        self.environ = {"PATH": str(root / "usr/bin")}
        self.is_windows = False
        self.write_file("python/include/Python.h")
        self.add_compiler("c++", 13)

    def write_file(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def add_program(self, path, script):
        self.write_file(path, f"#!/bin/sh\n{script}\n").chmod(0o755)

    def add_compiler(self, name, version, directory="usr/bin"):
        macro = "__clang_major__" if "clang" in name else "__GNUC__"
        self.add_program(f"{directory}/{name}", f"echo '#define {macro} {version}'")

    def add_toolkit(self, home, version="13.0", target="", lib="lib64", max_gcc=15):
        # nvcc doesn't list them in order.
        numbers = "75 80 86 87 90 100 110 103 120" if version >= "13" else "50 70 75 80 86 90"
        listing = " ".join(f"compute_{number}" for number in numbers.split())
        self.add_program(f"{home}/bin/nvcc", f"echo 'release {version}, V{version}.88' {listing}")
        major, minor = map(int, version.split("."))
        for path, text in {
            "include/crt/host_config.h": HOST_CONFIG.format(max_gcc=max_gcc),
            "include/cuda_runtime_api.h": f"#define CUDART_VERSION  {major * 1000 + minor * 10}",
            "include/cub/cub.cuh": "",
            f"{lib}/libcudart_static.a": "",
        }.items():
            self.write_file(f"{home}/{target}/{path}", text)
        return self.root / home

    def add_visual_studio(self, toolset):
        """Make this a Windows machine whose programs are on another drive than its root."""
        self.is_windows = True
        self.environ["PROGRAMFILES(X86)"] = str(self.root / "D/Program Files (x86)")
        self.environ["PROGRAMFILES"] = str(self.root / "D/Program Files")
        vswhere = "D/Program Files (x86)/Microsoft Visual Studio/Installer/vswhere.exe"
        self.add_program(vswhere, f"echo '{self.root}/E/VS'")
        self.write_file("E/VS/VC/Auxiliary/Build/Microsoft.VCToolsVersion.default.txt", toolset)
        return self.add_toolkit("D/Program Files/NVIDIA GPU Computing Toolkit/CUDA/v13.0")

    def create_machine(self, **environ):
        prefix = self.root / "python"
        return Machine(
            environ={**self.environ, **environ},
            python_path=[str(prefix / "site")],
            prefix=prefix,
            root=self.root,
            python_include_directory=prefix / "include",
            is_windows=self.is_windows,
        )

    def select_toolchain(self, torch=TORCH_CUDA_13, **environ):
        return select_toolchain(torch, self.create_machine(**environ))


@pytest.fixture
def machine(tmp_path):
    return FakeMachine(tmp_path / "a machine")


def test_cuda_13_without_nvcc_requires_the_wheels_of_its_release(machine):
    toolchain = machine.select_toolchain()
    requirement = "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.*"
    assert list(toolchain.problems) == ["cuda"] and toolchain.compiler.version == 13
    assert toolchain.missing_requirements == [requirement]
    assert f'pip install "{requirement}"' in toolchain.problems["cuda"].fix
    home = machine.add_toolkit(WHEEL_HOME, lib="lib")
    toolchain = machine.select_toolchain()
    assert toolchain.toolkit.static_runtime == home / "lib/libcudart_static.a"
    assert toolchain.missing_requirements == []


def test_cuda_12_without_nvcc_reports_the_conda_command(machine):
    toolchain = machine.select_toolchain(TORCH_CUDA_12)
    assert toolchain.missing_requirements == [] and list(toolchain.problems) == ["cuda"]
    assert toolchain.problems["cuda"].fix.startswith("conda install -c conda-forge cuda-nvcc")


@pytest.mark.parametrize("has_system_toolkit", [False, True])
def test_gcc_16_alone_requires_newer_wheels_and_then_selects_them(machine, has_system_toolkit):
    machine.add_compiler("c++", 16)
    if has_system_toolkit:
        machine.add_toolkit("usr/local/cuda")
    toolchain = machine.select_toolchain()
    assert "nvidia-cuda-nvcc>=13.4,<14" in toolchain.missing_requirements
    assert '"nvidia-cuda-nvcc>=13.4,<14"' in toolchain.problems["cuda"].fix
    home = machine.add_toolkit(WHEEL_HOME, "13.5", max_gcc=16)
    toolchain = machine.select_toolchain()
    assert toolchain.toolkit.home == home and not toolchain.problems
    assert toolchain.compiler.version == toolchain.nvcc_host_compiler.version == 16
    assert any("accepts up to gcc 15" in note for note in toolchain.notes) == has_system_toolkit


def test_requirements_resolved_with_torch_do_not_conflict_with_its_toolkit_pin():
    requirements = get_toolkit_requirements(None, [Compiler("c++", "gcc", 16)])
    assert "nvidia-cuda-nvcc>=13.4" in requirements
    assert not any(requirement.startswith("cuda-toolkit") for requirement in requirements)
    assert get_toolkit_requirements(None, [Compiler("c++", "gcc", 15)]) == [
        "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]"
    ]


@pytest.mark.parametrize(
    "template", ["{}", "{}/", "{}/bin", "{}/bin/nvcc", ":{}", "/missing:{}", '"{}"']
)
def test_cuda_home_formats(machine, template):
    machine.add_toolkit("usr/local/cuda")
    expected_home = machine.add_toolkit("my/cuda-13.0")
    toolkit = machine.select_toolchain(CUDA_HOME=template.format(expected_home)).toolkit
    assert (toolkit.home, toolkit.origin) == (expected_home, "CUDA_HOME")


@pytest.mark.parametrize(("cuda_home", "note_count"), [("", 0), ("/a missing/directory", 1)])
def test_invalid_cuda_home_falls_back_to_the_next_toolkit(machine, cuda_home, note_count):
    expected_home = machine.add_toolkit("usr/local/cuda")
    toolchain = machine.select_toolchain(CUDA_HOME=cuda_home)
    assert toolchain.toolkit.home == expected_home and len(toolchain.notes) == note_count


def test_toolkit_matching_torch_precedes_the_first_on_the_path(machine):
    old_home = machine.add_toolkit("opt/old", "12.4")
    new_home = machine.add_toolkit("usr/local/cuda-13.1", "13.1")
    path = f"{old_home}/bin:{machine.environ['PATH']}"
    assert machine.select_toolchain(TORCH_CUDA_12, PATH=path).toolkit.home == old_home
    toolchain = machine.select_toolchain(PATH=path)
    assert toolchain.toolkit.home == new_home
    assert "is CUDA 12.4, and torch is built for CUDA 13.0" in toolchain.notes[0]


@pytest.mark.parametrize(
    "file", ["include/cuda_runtime_api.h", "include/cub/cub.cuh", "lib64/libcudart_static.a"]
)
def test_incomplete_toolkit_is_skipped(machine, file):
    (machine.add_toolkit("usr/local/cuda") / file).unlink()
    toolchain = machine.select_toolchain()
    assert toolchain.toolkit is None and "it lacks the" in toolchain.notes[0]


@pytest.mark.parametrize("home", ["conda/envs/a", "python"])
def test_toolkit_in_a_conda_environment(machine, home):
    prefix = machine.add_toolkit(home, target="targets/x86_64-linux", lib="lib")
    toolkit = machine.select_toolchain(CONDA_PREFIX=str(machine.root / "conda/envs/a")).toolkit
    assert toolkit.home == prefix
    assert toolkit.static_runtime == prefix / "targets/x86_64-linux/lib/libcudart_static.a"


def test_compiler_limits_come_from_the_toolkit_header(machine):
    machine.add_toolkit("usr/local/cuda")
    max_versions = machine.select_toolchain().toolkit.max_compiler_versions
    assert max_versions == {"gcc": 15, "clang": 20, "msvc": 1949}


@pytest.mark.parametrize(
    ("default_version", "expected_version", "expected_note"),
    [(16, 16, "nvcc uses gcc 14"), (12, 15, "skipped gcc 12")],
)
def test_nvcc_host_is_selected_separately(
    machine, default_version, expected_version, expected_note
):
    machine.add_toolkit("usr/local/cuda", max_gcc=14)
    machine.add_compiler("c++", default_version)
    machine.add_compiler("clang++-19", 19)
    for version in (9, 13, 14, 15):
        machine.add_compiler(f"g++-{version}", version)
    toolchain = machine.select_toolchain()
    assert toolchain.compiler.version == expected_version and not toolchain.problems
    assert toolchain.nvcc_host_compiler.command.endswith("g++-14")
    assert expected_note in toolchain.notes[0]


def test_shadowed_gcc_can_be_the_nvcc_host(machine):
    machine.add_toolkit("usr/local/cuda")
    machine.add_compiler("g++", 13)
    for name in ("c++", "g++"):
        machine.add_compiler(name, 16, "opt/bin")
    toolchain = machine.select_toolchain(PATH=f"{machine.root}/opt/bin:{machine.environ['PATH']}")
    assert (toolchain.compiler.version, toolchain.nvcc_host_compiler.version) == (16, 13)


@pytest.mark.parametrize("variable", ["CUDAHOSTCXX", "NVCC_CCBIN"])
def test_nvcc_host_variables_do_not_change_the_compiler(machine, variable):
    machine.add_toolkit("usr/local/cuda")
    machine.add_compiler("other-g++", 14)
    toolchain = machine.select_toolchain(**{variable: "other-g++"})
    assert (toolchain.compiler.version, toolchain.nvcc_host_compiler.version) == (13, 14)


def test_compilers_below_the_minimum_are_never_selected(machine):
    machine.add_toolkit("usr/local/cuda")
    machine.add_compiler("g++-12", 12)
    machine.add_compiler("clang++", 14)
    machine.add_compiler("c++", 16)
    toolchain = machine.select_toolchain()
    assert toolchain.compiler.version == 16 and list(toolchain.problems) == ["cuda"]
    assert (
        "CUDA 13.0 accepts up to gcc 15, and the build found gcc 16"
        in toolchain.problems["cuda"].cause
    )
    machine.add_compiler("c++", 12)
    cause = machine.select_toolchain().problems["cpu"].cause
    assert "only gcc 12" in cause and "needs gcc 13 or clang 17 or newer" in cause


@pytest.mark.parametrize("cxx", ["clang++", "ccache clang++"])
def test_cxx_selects_the_compiler(machine, cxx):
    machine.add_compiler("clang++", 17)
    assert machine.select_toolchain(CXX=cxx).compiler.family == "clang"


def test_apple_clang_has_its_own_version_numbers(machine):
    macros = "#define __apple_build_version__ 16000026\n#define __clang_major__ 16"
    machine.add_program("usr/bin/c++", f"echo '{macros}'")
    assert machine.select_toolchain().compiler.family == "Apple clang"


@pytest.mark.parametrize(
    ("gpus", "arch_list", "expected"),
    [
        ((), "", ["7.5", "8.0", "9.0", "10.0", "12.0+PTX"]),
        (("9.0", "10.0", "8.6"), "", ["8.6", "9.0", "10.0+PTX"]),
        (("13.0",), "", ["12.0+PTX"]),
        (("10.7",), "", ["10.3+PTX"]),
        (("10.3", "10.7", "12.0"), "", ["10.3+PTX", "12.0+PTX"]),
        (("9.0",), "8.0;8.6+PTX", ["8.0", "8.6+PTX"]),
        ((), "7.0 7.5 9.0a", ["7.5", "9.0a"]),
        ((), "10.7", ["10.3+PTX"]),
        ((), "Turing;Hopper+PTX", ["7.5+PTX", "9.0+PTX"]),
        ((), "Rubin", ["10.3+PTX"]),
        ((), "Ampere+Tegra;Blackwell+Tegra+PTX", ["8.7", "11.0+PTX"]),
        ((), "Maxwell Ampere", ["8.0", "8.6+PTX"]),
        (("8.6",), "native", ["8.6"]),
    ],
)
def test_architecture_selection(machine, gpus, arch_list, expected):
    machine.add_toolkit("usr/local/cuda")
    torch = TorchInfo("2.11.0", "13.0", gpus)
    assert machine.select_toolchain(torch, TORCH_CUDA_ARCH_LIST=arch_list).architectures == expected


def test_every_architecture_name_of_torch_is_known():
    function = ast.parse(inspect.getsource(cpp_extension._get_cuda_arch_flags))
    (table,) = (
        node.value.args[0]
        for node in ast.walk(function)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "named_arches"
    )
    for name, entries in ast.literal_eval(table):
        assert NAMED_ARCHITECTURES[name].split() == entries.split(";")


def test_gencode_flags():
    assert get_gencode_flags(["8.0", "12.0+PTX"]) == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_120,code=sm_120",
        "-gencode=arch=compute_120,code=compute_120",
    ]


def test_gpu_older_than_the_toolkit_is_reported(machine):
    machine.add_toolkit("usr/local/cuda")
    toolchain = machine.select_toolchain(TorchInfo("2.11.0", "13.0", ["6.1"]))
    assert "none of the requested GPU architectures" in toolchain.problems["cuda"].cause
    assert toolchain.missing_requirements == []


def test_torch_without_cuda_gets_the_cpu_kernels(machine):
    machine.add_toolkit("usr/local/cuda")
    toolchain = machine.select_toolchain(TorchInfo("2.11.0+cpu", None))
    assert toolchain.toolkit is None and list(toolchain.problems) == ["cuda"]
    assert not toolchain.notes and not toolchain.missing_requirements


@pytest.mark.parametrize(
    ("file", "cause"),
    [("usr/bin/c++", "no C++ compiler"), ("python/include/Python.h", "Python.h is not in")],
)
def test_missing_host_tool_disables_both_modules(machine, file, cause):
    (machine.root / file).unlink()
    toolchain = machine.select_toolchain()
    assert toolchain.compiler is None and not toolchain.missing_requirements
    assert all(cause in toolchain.problems[kind].cause for kind in ("cpu", "cuda"))


def test_old_torch_reports_both_versions(machine):
    cause = machine.select_toolchain(TorchInfo("2.9.1+cu128", "12.8")).problems["cpu"].cause
    assert cause == "the kernels need torch 2.10 or newer, and this is torch 2.9.1+cu128"


@pytest.mark.parametrize("werror", ["", "1"])
def test_standards_and_warning_flags(machine, werror):
    machine.add_toolkit("usr/local/cuda")
    configured = machine.create_machine(TRIOPS_WERROR=werror)
    cxx_flags = get_cxx_flags([], configured)
    nvcc_flags = get_nvcc_flags(machine.select_toolchain(), configured)
    assert "-std=c++23" in cxx_flags and "-std=c++20" in nvcc_flags
    assert ("-Werror" in cxx_flags) == ("--Werror=all-warnings" in nvcc_flags) == bool(werror)


def test_cccl_version_check_is_disabled_only_for_a_mixed_toolkit(machine):
    flag = "-DCCCL_DISABLE_CTK_COMPATIBILITY_CHECK"
    machine.add_toolkit(WHEEL_HOME, "13.5")
    assert flag not in get_nvcc_flags(machine.select_toolchain(), machine.create_machine())
    machine.write_file(f"{WHEEL_HOME}/include/cuda_runtime_api.h", "#define CUDART_VERSION 13020")
    assert flag in get_nvcc_flags(machine.select_toolchain(), machine.create_machine())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux links libstdc++")
@pytest.mark.parametrize(
    ("archive", "expected"), [("/lib/libstdc++.a", True), ("libstdc++.a", False)]
)
def test_libstdcxx_is_static_where_the_archive_is_installed(machine, archive, expected):
    script = f"case $1 in -print*) echo {archive};; *) echo '#define __GNUC__ 16';; esac"
    machine.add_program("usr/bin/c++", script)
    assert ("-static-libstdc++" in get_link_flags(machine.select_toolchain())) == expected


def test_windows_tools_are_found_on_another_drive(machine):
    home = machine.add_visual_studio("14.44.35207\n")
    toolchain = machine.select_toolchain()
    assert str(toolchain.compiler) == "msvc 1944 (cl)" and toolchain.toolkit.home == home
    assert "-Xcompiler=/Zc:preprocessor" in get_nvcc_flags(toolchain, machine.create_machine())


def test_msvc_newer_than_the_toolkit_requires_newer_wheels(machine):
    machine.add_visual_studio("14.50.35717\n")
    toolchain = machine.select_toolchain()
    assert (
        "accepts up to msvc 1949, and the build found msvc 1950" in toolchain.problems["cuda"].cause
    )
    assert "nvidia-cuda-nvcc>=13.4,<14" in toolchain.missing_requirements


def test_msvc_below_the_minimum_is_reported(machine):
    machine.add_visual_studio("14.29.30133\n")
    assert "needs Visual Studio 2022" in machine.select_toolchain().problems["cpu"].cause


def test_developer_prompt_selects_its_toolset_and_sets_distutils_use_sdk(machine):
    machine.add_visual_studio("14.50.35717\n")
    prompt = machine.create_machine(VCTOOLSVERSION="14.44.35207", VSCMD_ARG_TGT_ARCH="x64")
    toolchain = select_toolchain(TORCH_CUDA_13, prompt)
    assert toolchain.compiler.version == 1944 and not toolchain.problems
    assert get_build_environment(toolchain, prompt)["DISTUTILS_USE_SDK"] == "1"
    assert "DISTUTILS_USE_SDK" not in get_build_environment(toolchain, machine.create_machine())
