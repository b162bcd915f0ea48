import pytest
import torch

from tests.support import CPU, CUDA, PORTABLE, PORTABLE_CUDA
from triops import native


def _select_target(target, monkeypatch):
    if target.device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    # "native" makes a fall-back an error, so that one can't pass for a kernel.
    monkeypatch.setenv("TRIOPS_BACKEND", "native" if target.native else "portable")
    return target


@pytest.fixture(params=[CPU, CUDA, PORTABLE, PORTABLE_CUDA], ids=str)
def target(request, monkeypatch):
    """Every backend."""
    return _select_target(request.param, monkeypatch)


@pytest.fixture(params=[CPU, CUDA], ids=str)
def kernels(request, monkeypatch):
    """The compiled backends."""
    return _select_target(request.param, monkeypatch)


@pytest.fixture
def cpu(monkeypatch):
    return _select_target(CPU, monkeypatch)


@pytest.fixture
def cuda(monkeypatch):
    return _select_target(CUDA, monkeypatch)


@pytest.fixture
def override_tuning():
    """override_tuning(name=value) overrides a decision of the heuristics for one test."""
    modules = [
        module for module in native.MODULES.values() if hasattr(module, "set_tuning_override")
    ]
    overridden_names = set()

    def set_overrides(**overrides):
        overridden_names.update(overrides)
        for module in modules:
            for name, value in overrides.items():
                module.set_tuning_override(name, value)

    yield set_overrides
    set_overrides(**dict.fromkeys(overridden_names, -1))


@pytest.fixture
def threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)
