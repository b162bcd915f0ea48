"""Finds and checks the C++ compilers and the CUDA toolkit, for the build and for the doctor.

This package imports only the standard library at module level: it runs before torch is installed.
"""

from triops.toolchain.machine import Machine, TorchInfo, get_torch_info
from triops.toolchain.problem import REBUILD, Problem, check_torch_version
from triops.toolchain.selection import Toolchain, select_toolchain

__all__ = [
    "REBUILD",
    "Machine",
    "Problem",
    "Toolchain",
    "TorchInfo",
    "check_torch_version",
    "get_torch_info",
    "select_toolchain",
]
