"""Selects the GPU architectures to compile for, written as in TORCH_CUDA_ARCH_LIST."""

from __future__ import annotations

import re
from collections.abc import Sequence

from triops.toolchain.machine import Machine, TorchInfo, parse_version
from triops.toolchain.toolkits import Toolkit

MIN_CAPABILITY = (6, 0)
# Machine code for X.0 also runs on X.y, and the driver compiles the PTX for newer GPUs.
DEFAULT_ARCHITECTURES = ("7.5", "8.0", "9.0", "10.0", "12.0+PTX")
# The names that torch.utils.cpp_extension accepts.
NAMED_ARCHITECTURES = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0 5.2+PTX",
    "Pascal": "6.0 6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Rubin": "10.7+PTX",
}


def select_architectures(
    torch: TorchInfo, toolkit: Toolkit, machine: Machine, notes: list[str]
) -> list[str]:
    """Return entries such as "8.6" or "9.0+PTX": the requested, visible or default ones."""
    visible = sorted(torch.gpu_capabilities, key=parse_version)
    requested = _parse_architecture_list(machine.environ.get("TORCH_CUDA_ARCH_LIST", ""), visible)
    selected = []
    for entry in requested or visible or DEFAULT_ARCHITECTURES:
        compatible = _find_compatible_architecture(entry, toolkit)
        if compatible != entry:
            action = f"replaced {entry} with {compatible}" if compatible else f"omitted {entry}"
            notes.append(f"{action}: not an architecture that CUDA {toolkit.version} can build")
        if compatible:
            selected.append(compatible)
    if selected and not requested:
        selected[-1] = selected[-1].removesuffix("+PTX") + "+PTX"
    return [entry for entry in dict.fromkeys(selected) if f"{entry}+PTX" not in selected]


def get_gencode_flags(architectures: Sequence[str]) -> list[str]:
    flags = []
    for entry in architectures:
        name = entry.removesuffix("+PTX").replace(".", "")
        targets = ["sm", "compute"] if entry.endswith("+PTX") else ["sm"]
        flags += [f"-gencode=arch=compute_{name},code={target}_{name}" for target in targets]
    return flags


def _parse_architecture_list(text: str, visible: Sequence[str]) -> list[str]:
    for name, entries in {**NAMED_ARCHITECTURES, "native": " ".join(visible)}.items():
        text = text.replace(name, entries)
    return re.findall(r"[^\s;,\"']+", text.replace("+PTX+PTX", "+PTX"))


def _find_compatible_architecture(entry: str, toolkit: Toolkit) -> str | None:
    """Return `entry`, or else the nearest older architecture whose code runs on such a GPU."""
    match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
    if match is None:
        return None
    capability = (int(match[1]), int(match[2]))
    candidates = [known for known in toolkit.capabilities if MIN_CAPABILITY <= known <= capability]
    if not candidates:
        return None
    # Machine code runs within its major version. PTX runs on every later GPU.
    return entry if candidates[-1] == capability else "{}.{}+PTX".format(*candidates[-1])
