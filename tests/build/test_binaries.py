"""Properties of the built modules: their dynamic dependencies, and the CUDA probe."""

import re
import shutil
import subprocess
import sys

import pytest

from triops import native
from triops.toolchain import Machine, Problem
from triops.toolchain.compilers import find_compilers

GREEN_CONTEXT_SCRIPT = """
import ctypes
import torch
from torch.cuda.green_contexts import GreenContext
from triops import native

def get_current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value

torch.zeros(1, device="cuda:0")
primary_context = get_current_context()
green_context = GreenContext.create(num_sms=16, device_id=0)
green_context.set_context()
expected_context = get_current_context()
assert expected_context != primary_context
assert native.check_device(torch.device("cuda:0")) is None
assert get_current_context() == expected_context
green_context.pop_context()
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nm"), reason="needs GNU nm")
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_module_needs_no_symbol_from_the_system_libstdcxx(kind):
    if isinstance(native.MODULES[kind], Problem):
        pytest.skip(native.MODULES[kind].cause)
    if not all(compiler.has_static_libstdcxx() for compiler in find_compilers(Machine())[:1]):
        pytest.skip("libstdc++.a is not installed")
    command = ["nm", "--dynamic", "--undefined-only", native.MODULES[kind].__file__]
    imports = subprocess.check_output(command, text=True)
    assert "@GLIBC_" in imports
    assert "@GLIBCXX_" not in imports and "@CXXABI_" not in imports
    # A newer libgcc_s would also raise the wheel's manylinux tag.
    assert max(map(int, re.findall(r"@GCC_(\d+)", imports)), default=0) <= 7


@pytest.mark.skipif(sys.platform != "linux", reason="loads libcuda.so.1")
def test_cuda_probe_keeps_a_green_context_current(cuda):
    # In a subprocess, so that a failure leaves no other test in the wrong context.
    command = [sys.executable, "-c", GREEN_CONTEXT_SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
