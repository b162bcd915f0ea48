"""Why kernels are unavailable, in the form that the build, the loader and the doctor report."""

from __future__ import annotations

from typing import NamedTuple

from triops.toolchain.machine import parse_version

MIN_TORCH_VERSION = (2, 10)
REBUILD = (
    "pip install --force-reinstall --no-deps --no-cache-dir <the triops source directory or URL>"
)


class Problem(NamedTuple):
    """The cause of missing kernels, and the fix."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}. To fix it: {self.fix}"


def check_torch_version(version: str) -> Problem | None:
    """Return a problem if torch `version` predates the stable ABI that the kernels target."""
    if parse_version(version) >= MIN_TORCH_VERSION:
        return None
    min_version = ".".join(map(str, MIN_TORCH_VERSION))
    return Problem(
        f"the kernels need torch {min_version} or newer, and this is torch {version}",
        f"upgrade torch, then {REBUILD}",
    )
