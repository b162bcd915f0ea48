"""The inputs of toolchain selection: the machine to search and the torch to build for."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class TorchInfo:
    version: str
    cuda_version: str | None
    gpu_capabilities: Sequence[str] = ()  # Of the visible GPUs, such as "9.0".


@dataclass(frozen=True)
class Machine:
    """The search locations. The defaults describe this process; tests pass fake ones."""

    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)
    python_path: Sequence[str] = field(default_factory=lambda: sys.path)
    prefix: Path = Path(sys.prefix)
    root: Path = Path("/")
    python_include_directory: Path = Path(sysconfig.get_paths()["include"])
    is_windows: bool = sys.platform == "win32"

    @property
    def path_directories(self) -> list[Path]:
        return [Path(entry) for entry in self.environ.get("PATH", "").split(os.pathsep) if entry]


def get_torch_info() -> TorchInfo:
    """Describe the torch that this process imports."""
    import torch

    devices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    capabilities = {"{}.{}".format(*torch.cuda.get_device_capability(index)) for index in devices}
    return TorchInfo(str(torch.__version__), torch.version.cuda, sorted(capabilities))


def parse_version(text: str) -> tuple[int, ...]:
    """Return the first two integers in `text`: (2, 11) for "2.11.0+cu130"."""
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])


def capture_stdout(*command: str | Path) -> str:
    """Return the standard output of `command`, or "" if it can't start or exits with an error."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=True,
        ).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
