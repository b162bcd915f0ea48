"""Choosing a backend, the fall-back warning, the binaries' imports and the doctor."""

import importlib
import shutil
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from inplace_abn import ABN
from prroi_pool import _ops
from tests.support import ROOT, assert_close
from triops import backend, doctor, native
from triops.toolchain import Problem


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.delenv("TRIOPS_BACKEND", raising=False)
    monkeypatch.setitem(native.MODULES, "cpu", Problem("the cause", "the fix"))
    monkeypatch.setattr(backend, "_problems", {})
    monkeypatch.setattr(backend, "_warned_problems", set())


def test_falling_back_warns_once_with_the_cause_and_the_fix(no_kernels):
    x = torch.randn(5, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = [ABN(3, activation="identity")(x) for _ in range(3)]
    assert [str(each.message) for each in caught] == [
        "triops uses its slower portable form on cpu, because the cause. To fix it: the fix"
    ]
    assert_close(outputs[0], torch.nn.BatchNorm1d(3)(x))


def test_native_makes_falling_back_an_error(no_kernels, monkeypatch):
    monkeypatch.setenv("TRIOPS_BACKEND", "native")
    with pytest.raises(RuntimeError, match="TRIOPS_BACKEND=native, but on cpu the cause"):
        ABN(3)(torch.randn(5, 3))


def test_an_unknown_backend(monkeypatch):
    monkeypatch.setenv("TRIOPS_BACKEND", "fast")
    with pytest.raises(ValueError, match="TRIOPS_BACKEND: expected auto, native or portable"):
        ABN(3)(torch.randn(5, 3))


def test_a_module_that_does_not_load_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "_triops_cpu", None)
    assert (
        "the CPU kernels do not load (import of _triops_cpu halted"
        in native._load_module("cpu").cause
    )


def test_a_gpu_without_code_gets_the_rebuild_command(cuda, monkeypatch):
    module = SimpleNamespace(device_problem=lambda _: "no kernel image is available")
    monkeypatch.setitem(native.MODULES, "cuda", module)
    problem = native.check_device(torch.device("cuda:0"))
    assert problem.fix.startswith(
        "TORCH_CUDA_ARCH_LIST={}.{} pip".format(*torch.cuda.get_device_capability())
    )


@pytest.mark.skipif(shutil.which("nm") is None, reason="needs nm")
def test_the_binaries_import_only_the_stable_abi():
    files = [
        module.__file__ for module in native.MODULES.values() if not isinstance(module, Problem)
    ]
    imports = subprocess.check_output(["nm", "-DuC", *files], text=True).splitlines()
    assert any("aoti_torch_empty_strided" in line for line in imports)
    assert [
        line for line in imports if any(name in line for name in ("at::", "c10::", "torch::"))
    ] == []


def test_a_direct_call_with_wrong_sizes_is_rejected(kernels):
    features, grad = (
        torch.zeros(shape, device=kernels.device) for shape in [(1, 3, 4, 4), (2, 2, 2, 2)]
    )
    with pytest.raises(RuntimeError, match=r"expected rois of shape \[2, 5\], got \[2, 4\]"):
        _ops.forward(features, features.new_zeros(2, 4), 2, 2, 1.0)
    with pytest.raises(
        RuntimeError, match=r"grad_output of shape \[2, 3, 2, 2\], got \[2, 2, 2, 2\]"
    ):
        _ops.backward_rois(grad, features, features.new_zeros(2, 5), 1.0)


def test_a_failed_allocation_raises_torchs_own_error(kernels):
    features = torch.zeros(1, 1, 1, 1, device=kernels.device).expand(1, 2**20, 1, 1)
    with pytest.raises(RuntimeError) as expected:
        features.new_empty(2**10, 2**20, 2**12, 2**12)
    with pytest.raises(RuntimeError) as actual:
        torch.ops.triops.prroi_forward(features, features.new_zeros(2**10, 5), 2**12, 2**12, 1.0)
    assert actual.type is expected.type
    assert actual.type is torch.OutOfMemoryError or kernels.device == "cpu"
    assert str(actual.value)[:60] == str(expected.value)[:60]


def test_the_doctor_runs_each_operator(capsys):
    status = doctor.main()
    report = capsys.readouterr().out
    assert status == ("Problem:" in report)
    assert status == 0 or isinstance(native.MODULES["cuda"], Problem)
    assert report.count("cpu: native, ran") == 4 and "FAILED" not in report


def test_the_doctor_works_without_the_kernels(no_kernels, capsys):
    assert doctor.main() == 1
    report = capsys.readouterr().out
    assert report.count("cpu: portable, ran") == 4
    assert report.count("Problem: the cause\nFix: the fix") == 1


@pytest.mark.parametrize("name", ["chamfer", "gridding"])
def test_the_doctor_finds_a_module_that_shadows_ours(name, tmp_path, monkeypatch, capsys):
    (tmp_path / f"{name}.py").touch()
    importlib.import_module(name)  # So that monkeypatch restores it.
    monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path)
    assert doctor.main() == 1
    assert f"import {name} finds {tmp_path / name}.py" in capsys.readouterr().out


def test_the_doctor_finds_the_original_and_an_old_egg(tmp_path):
    egg = tmp_path / "cubic_feature_sampling-1.1.0-py3.7-linux-x86_64.egg"
    for file, name in [
        (tmp_path / "inplace_abn-1.1.0.dist-info/METADATA", "inplace-abn"),
        (egg / "EGG-INFO/PKG-INFO", "cubic-feature-sampling"),
    ]:
        file.parent.mkdir(parents=True)
        file.write_text(f"Name: {name}\nVersion: 1.1.0\n")
    (egg / "cubic_feature_sampling.py").write_text("import a_library_that_is_gone\n")
    paths = [str(egg), str(tmp_path), str(ROOT)]
    code = f"import sys; sys.path[:0] = {paths}; from triops import doctor; sys.exit(doctor.main())"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 1
    for text in (
        "pip uninstall inplace-abn",
        "pip uninstall cubic-feature-sampling",
        "import cubic_feature_sampling fails",
    ):
        assert text in result.stdout
