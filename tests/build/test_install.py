"""Real builds in new environments, outside the checkout: make test-install.

They need Linux, the network, and a CUDA 13 build of torch in the environment that runs them.
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import time
from pathlib import Path

import pytest
import torch

from tests.support import ROOT
from triops.toolchain import Machine
from triops.toolchain.compilers import find_compilers

pytestmark = pytest.mark.install

README_EXAMPLES = "\n".join(
    re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.S | re.M)
)
CLEARED_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "LIBRARY_PATH", "TRIOPS_BACKEND")
CLEARED_VARIABLES += ("FORCE_CUDA", "MAKEFLAGS", "TRIOPS_WERROR")
CONDA_CUDA_12 = ("cuda-nvcc", "cuda-cudart-static", "cuda-version=12.8")
MOUNT_NAMESPACE = ("unshare", "--map-root-user", "--mount", "sh", "-c")


def list_source_files():
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    return subprocess.check_output(command, cwd=ROOT, text=True).splitlines()


def list_system_toolkits():
    return {home.resolve() for home in Path("/usr/local").glob("cuda*")}


def list_compilers(keep=lambda compiler: False):
    """Return the executables of the compilers on PATH, except those that `keep` accepts."""
    compilers = [compiler for compiler in find_compilers(Machine()) if not keep(compiler)]
    return {Path(compiler.command).resolve() for compiler in compilers}


class Environment:
    """A new virtual environment, and a copy of the source as a zip download has it."""

    def __init__(self, directory, torch_requirement):
        self.directory = directory
        self.source = directory / "triops main"
        for name in list_source_files():
            (self.source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, self.source / name)
        prefix = directory / "an environment"
        subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
        self.python = prefix / "bin/python"
        self.site_packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
        self.environ = {
            name: value for name, value in os.environ.items() if name not in CLEARED_VARIABLES
        }
        self.environ.update(PATH=f"{prefix}/bin:{os.environ['PATH']}", TORCH_CUDA_ARCH_LIST="9.0")
        if torch_requirement is None:
            self.share_packages()
        elif torch_requirement:
            numpy_requirement = "numpy<2" if "2.3" in torch_requirement else "numpy"
            self.run_pip("install", torch_requirement, numpy_requirement)

    def share_packages(self):
        """Link to the running interpreter's packages, which saves downloading gigabytes.

        Its triops and its nvcc are left out, so that a build has to find or fetch a toolkit.
        """
        shared, original = self.directory / "shared packages", Path(torch.__file__).parents[1]
        targets = [path for path in original.iterdir() if path.name != "nvidia"]
        for target in [*targets, *original.glob("nvidia/*/lib")]:
            if "triops" not in target.name:
                link = shared / target.relative_to(original)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
        (self.site_packages / "shared.pth").write_text(str(shared))

    def run_command(self, *command, cwd=None, check=True, hidden=(), **environ):
        """Run `command` where each path in `hidden` is an empty directory or /dev/null."""
        if hidden:
            script = "".join(
                f"mount {'-t tmpfs none' if path.is_dir() else '--bind /dev/null'} '{path}' && "
                for path in hidden
            )
            command = (*MOUNT_NAMESPACE, script + 'exec "$@"', "sh", *command)
        result = subprocess.run(
            command,
            cwd=cwd or self.directory,
            env={**self.environ, **environ},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == 0 or not check, result.stdout[-6000:]
        return result

    def run_python(self, *arguments, **options):
        return self.run_command(self.python, *arguments, **options)

    def run_pip(self, *arguments, **options):
        return self.run_python("-m", "pip", *arguments, **options)

    def create_conda_prefix(self, name, *packages):
        if shutil.which("micromamba") is None:
            pytest.skip("needs micromamba")
        prefix = self.directory / name
        options = ("--yes", "--prefix", prefix, "--channel", "conda-forge")
        self.run_command("micromamba", "create", *options, *packages)
        return prefix

    def create_conda_gcc(self, version):
        prefix = self.create_conda_prefix(f"gcc-{version}", f"gxx={version}")
        return prefix / "bin/g++"

    def build_sdist(self):
        options = ("--sdist", "--outdir", self.directory)
        self.run_command(sys.executable, "-m", "build", *options, self.source)
        return next(self.directory.glob("*.tar.gz"))

    def read_build_info(self):
        code = "from _triops_build import BUILD_INFO; print(BUILD_INFO)"
        return ast.literal_eval(self.run_python("-c", code).stdout)

    def assert_examples_use_kernels(self, cuda=True, **options):
        arguments = ("-W", "error::UserWarning", "-c", README_EXAMPLES)
        self.run_python(*arguments, TRIOPS_BACKEND="native", **options)
        doctor = self.run_python("-m", "triops", "doctor", check=cuda, **options)
        assert ("CUDA kernels:           loaded" in doctor.stdout) == cuda

    def assert_examples_fall_back(self, *causes):
        output = self.run_python("-c", README_EXAMPLES).stdout
        assert output.count("FallbackWarning") == 1 and all(cause in output for cause in causes)
        doctor = self.run_python("-m", "triops", "doctor", check=False)
        assert doctor.returncode == 1 and doctor.stdout.count("cpu: portable, ran") == 4


@pytest.fixture
def create_environment(tmp_path):
    """The default has this torch. Pass "torch==..." for another, or "" for none."""
    yield lambda torch_requirement=None: Environment(tmp_path, torch_requirement)
    shutil.rmtree(tmp_path)


def test_sdist_has_every_source_file_and_pep_639_metadata(create_environment):
    with tarfile.open(create_environment().build_sdist()) as archive:
        members = {member.name.partition("/")[2]: member for member in archive}
        metadata = archive.extractfile(members["PKG-INFO"]).read().decode().splitlines()
    assert {name for name in list_source_files() if not name.startswith(".")} <= set(members)
    expected = {"License-Expression: MIT", "License-File: LICENSE", "Requires-Python: >=3.10"}
    assert expected <= set(metadata)


def test_sdist_with_only_gcc_16(create_environment):
    env = create_environment()
    hidden = list_compilers(
        keep=lambda compiler: (compiler.family, compiler.version) == ("gcc", 16)
    )
    if hidden == list_compilers():
        pytest.skip("needs GCC 16 on PATH")
    env.run_pip("install", env.build_sdist(), hidden=hidden, TORCH_CUDA_ARCH_LIST="7.5")
    build_info = env.read_build_info()
    assert build_info["compiler"].startswith("gcc 16") and build_info["torch"] == torch.__version__
    assert build_info["nvcc_host"] == build_info["compiler"]
    assert build_info["architectures"] == ["7.5"]
    env.assert_examples_use_kernels()
    env.assert_examples_use_kernels(cwd=env.source)

    # Many ranks at once, with read-only packages. Only a mount stops root from writing.
    script = 'mount --bind -o ro "$0" "$0" && seq 6 | xargs -P 6 -n 1 "$1" -c "$2"'
    arguments = (env.site_packages, env.python, README_EXAMPLES)
    env.run_command(*MOUNT_NAMESPACE, script, *arguments, TRIOPS_BACKEND="native")


def test_git_url_with_a_malformed_cuda_home_and_a_separate_nvcc_host(create_environment):
    env = create_environment()
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "-m", "test")):
        env.run_command("git", *arguments, cwd=env.source)
    home, host = max(list_system_toolkits()), env.create_conda_gcc(13)
    variables = {"CUDA_HOME": f":/missing:{home}/bin", "CUDAHOSTCXX": str(host)}
    env.run_pip("install", f"git+{env.source.as_uri()}", **variables)
    build_info = env.read_build_info()
    assert build_info["toolkit"].endswith(f"{home} (from CUDA_HOME)")
    assert build_info["nvcc_host"] == f"gcc 13 ({host})" != build_info["compiler"]
    env.assert_examples_use_kernels()


def test_gcc_13_without_nvcc_fetches_the_release_of_torch(create_environment):
    env = create_environment()
    gcc = env.create_conda_gcc(13)
    env.run_pip("install", env.source, hidden=list_system_toolkits(), CXX=str(gcc))
    assert env.read_build_info()["toolkit"].endswith("(from NVIDIA's wheels)")
    assert env.read_build_info()["cuda_version"] == torch.version.cuda
    env.assert_examples_use_kernels()


def test_no_torch_and_no_nvcc(create_environment):
    env = create_environment("")
    env.run_pip("install", env.source, "numpy", hidden=list_system_toolkits())
    env.assert_examples_use_kernels()


def test_no_cpp_compiler(create_environment):
    env = create_environment()
    env.run_pip("install", env.source, hidden=list_compilers())
    env.assert_examples_fall_back("no C++ compiler", "apt install g++")


def test_force_cuda_fails_before_compiling(create_environment):
    env = create_environment()
    arguments = ("install", "--no-build-isolation", env.source)
    result = env.run_pip(*arguments, hidden=list_system_toolkits(), check=False, FORCE_CUDA="1")
    assert result.returncode != 0 and len(result.stdout.splitlines()) < 30
    assert "FORCE_CUDA=1, but the build found no CUDA 13 toolkit" in result.stdout
    assert not list(env.source.rglob("*.o"))


def test_conda_cuda_12_with_a_gcc_that_is_too_new_for_nvcc(create_environment):
    env = create_environment("torch==2.10.0")
    prefix, gcc = env.create_conda_prefix("toolkit", *CONDA_CUDA_12), env.create_conda_gcc(15)
    variables = {"CONDA_PREFIX": str(prefix), "PATH": f"{env.environ['PATH']}:{prefix}/bin"}
    env.run_pip("install", env.source, CXX=str(gcc), TORCH_CUDA_ARCH_LIST="6.1;7.0", **variables)
    build_info = env.read_build_info()
    assert build_info["toolkit"].startswith(f"CUDA 12.8 in {prefix} ")
    assert build_info["compiler"] == f"gcc 15 ({gcc})" and str(prefix) in build_info["nvcc_host"]
    env.assert_examples_use_kernels()


def test_another_major_version_first_on_the_path(create_environment):
    env = create_environment()
    prefix = env.create_conda_prefix("toolkit", *CONDA_CUDA_12)
    env.run_pip("install", env.source, PATH=f"{prefix}/bin:{env.environ['PATH']}")
    assert env.read_build_info()["cuda_version"].startswith("13")
    assert "it is CUDA 12.8" in env.read_build_info()["notes"][0]
    env.assert_examples_use_kernels()


def test_torch_without_cuda(create_environment):
    env = create_environment("")
    python = "python={}.{}".format(*sys.version_info)
    prefix = env.create_conda_prefix("cpu", python, "pip", "numpy", "pytorch-cpu>=2.10")
    env.python = prefix / "bin/python"
    env.run_pip("install", env.source)
    assert "which has no CUDA" in env.read_build_info()["problems"]["cuda"][0]
    env.assert_examples_use_kernels(cuda=False)
    env.run_python("-m", "triops", "doctor")


def test_compile_error_fails_the_install(create_environment):
    env = create_environment()
    for source in (env.source / "csrc").rglob("*.cpp"):
        source.write_text("#error injected")
    result = env.run_pip("install", env.source, check=False)
    assert result.returncode != 0 and "#error injected" in result.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ("-m", "pip", "install", "--no-build-isolation", "."),
        ("-m", "pip", "install", "--editable", "."),
        ("setup.py", "install"),
    ],
    ids=["no_isolation", "editable", "setup_py"],
)
def test_other_install_commands(create_environment, arguments):
    env = create_environment()
    env.run_pip("install", "wheel")  # The setuptools of a new Python 3.11 environment needs it.
    env.run_python(*arguments, cwd=env.source, CUDAHOSTCXX=str(env.create_conda_gcc(13)))
    assert not (env.site_packages / "torch").exists()
    assert env.read_build_info()["torch"] == torch.__version__
    env.assert_examples_use_kernels()


def test_make_install_is_incremental(create_environment):
    env = create_environment()
    env.environ["CUDAHOSTCXX"] = str(env.create_conda_gcc(13))
    env.run_pip("install", "wheel")

    def list_compiled_sources():
        output = env.run_command("make", "install", "PYTHON=python", cwd=env.source).stdout
        return sorted(re.findall(r"^\[\d+/\d+\] (csrc/\S+)$", output, re.M))

    sources = [path.relative_to(env.source).as_posix() for path in env.source.glob("csrc/**/*.c*")]
    sources = sorted(source for source in sources if source.endswith((".cpp", ".cu")))
    assert set(list_compiled_sources()) == set(sources)
    commands = json.loads((env.source / "compile_commands.json").read_text())
    assert sorted(entry["file"] for entry in commands) == [f"{env.source}/{s}" for s in sources]
    start = time.perf_counter()
    assert list_compiled_sources() == []
    assert time.perf_counter() - start < 10
    kernel = next(source for source in sources if source.endswith(".cu"))
    (env.source / kernel).touch()
    assert list_compiled_sources() == [kernel]
    env.assert_examples_use_kernels()


def test_uv(create_environment):
    env = create_environment("torch==2.11.0")
    env.run_command(
        sys.executable, "-m", "uv", "pip", "install", "--python", env.python, env.source
    )
    assert (env.site_packages / "torch-2.11.0.dist-info").exists()
    env.assert_examples_use_kernels()


@pytest.mark.skipif(shutil.which("clang++-22") is None, reason="needs clang++-22")
def test_clang(create_environment):
    env = create_environment()
    env.run_pip("install", env.source, CXX="clang++-22")
    assert env.read_build_info()["compiler"].startswith("clang 22")
    env.assert_examples_use_kernels()
    env.run_python("-m", "pytest", "-q", "-k", "test_kernels", cwd=env.source)


def test_torch_for_cuda_12_without_a_toolkit_and_then_upgraded(create_environment):
    env = create_environment("torch==2.10.0")
    env.run_pip("install", env.source)
    cause, fix = env.read_build_info()["problems"]["cuda"]
    assert cause == "the build found no CUDA 12 toolkit" and fix.startswith("conda install")
    env.assert_examples_use_kernels(cuda=False)
    env.run_pip("install", "--upgrade", "torch")
    env.assert_examples_use_kernels(cuda=False)


def test_release_wheel_runs_without_a_compiler_on_the_oldest_and_newest_torch(create_environment):
    env = create_environment("torch==2.10.0")
    env.run_command(
        "make", "wheel", f"PYTHON={sys.executable}", cwd=env.source, TORCH_CUDA_ARCH_LIST=""
    )
    (wheel,) = env.source.glob("dist/*-manylinux_*.whl")
    hidden = list_compilers() | list_system_toolkits()
    env.run_pip("install", wheel, hidden=hidden)
    assert env.read_build_info()["architectures"] == ["7.5", "8.0", "9.0", "10.0", "12.0+PTX"]
    env.assert_examples_use_kernels(hidden=hidden)
    env.run_pip("install", "--upgrade", "torch")
    env.assert_examples_use_kernels(hidden=hidden)


def test_old_torch(create_environment):
    env = create_environment("torch==2.3.1")
    env.run_pip("install", env.source)
    env.assert_examples_fall_back("torch 2.10 or newer", "torch 2.3.1")
