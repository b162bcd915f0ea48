"""setuptools' build backend, with requirements that follow the torch of the target environment."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from typing import Any

from setuptools.build_meta import *  # noqa: F403

from triops.toolchain import Machine, get_torch_info, select_toolchain
from triops.toolchain.compilers import find_compilers
from triops.toolchain.toolkits import get_toolkit_requirements


def add_target_torch_to_path() -> bool:
    """Make the target environment's torch importable, and return whether there is one.

    pip isolates a build through environment variables, so a subprocess without them sees the
    target. Building against its torch saves downloading a second one, which may not be on PyPI.
    """
    if importlib.util.find_spec("torch") is None:
        isolation = ("PYTHONPATH", "PYTHONNOUSERSITE")
        environ = {name: value for name, value in os.environ.items() if name not in isolation}
        command = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.path))"]
        target_path = subprocess.check_output(command, env=environ, text=True).splitlines()[-1]
        build_path = list(sys.path)
        sys.path += [
            entry for entry in json.loads(target_path) if entry and entry not in build_path
        ]
        if importlib.util.find_spec("torch") is None:
            sys.path[:] = build_path
            return False
    return True


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    if add_target_torch_to_path():
        return select_toolchain(get_torch_info(), Machine()).missing_requirements
    # pip is about to install the newest torch, which on Linux is a CUDA build.
    compilers = [compiler for compiler in find_compilers(Machine()) if compiler.is_supported()]
    needs_toolkit = compilers and sys.platform == "linux"
    return ["torch", *(get_toolkit_requirements(None, compilers) if needs_toolkit else [])]


get_requires_for_build_editable = get_requires_for_build_wheel  # type: ignore[assignment]


def get_requires_for_build_sdist(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return []
