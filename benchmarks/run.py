"""Builds, checks and measures the implementations of one row."""

from __future__ import annotations

import importlib
import itertools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn

from benchmarks import measure
from benchmarks.case import Case, Operation

INTERFACES = OURS, OURS_FUNCTION, OURS_COMPILED = "ours", "ours function", "ours compiled"
BASELINES = ("original", "eager", "compile")
_MIN_WORKING_SET_BYTES = 200 * 2**20


@dataclass
class Row:
    """Microseconds and MiB. A pair is forward alone, and then with backward if the row has one."""

    group: str
    name: str
    bandwidth_bound: tuple[float, float]
    kernel: dict[str, tuple[float, float]] = field(default_factory=dict)
    wall: dict[str, float] = field(default_factory=dict)
    memory: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def import_originals(directory: Path) -> dict[str, ModuleType]:
    """Import the originals from `directory`, and leave their names free for ours."""

    def unload(package: str) -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.split(".")[0] == package]
        return {name: sys.modules.pop(name) for name in names}

    originals = {}
    for package in ("cubic_feature_sampling", "prroi_pool", "inplace_abn", "chamfer"):
        if any(directory.glob(f"{package}*")):
            ours = unload(package)
            sys.path.insert(0, str(directory))
            originals[package] = importlib.import_module(package)
            sys.path.remove(str(directory))
            unload(package)
            sys.modules.update(ours)
    return originals


def build_operation(
    case: Case, implementation: str, originals: Mapping[str, ModuleType], device: str
) -> Operation | None:
    torch.manual_seed(0)
    if implementation in case.references:
        operation = case.references[implementation]()
    elif implementation == "original":
        operation = case.library(originals[case.package]) if case.package in originals else None
    elif implementation == OURS_FUNCTION:
        operation = case.function()
    elif implementation == "ground truth":
        operation = case.ground_truth() or case.plain()
    elif implementation in BASELINES:
        operation = case.plain()
    else:
        operation = case.library(importlib.import_module(case.package))
    if isinstance(operation, nn.Module):
        operation.to(device)
    if operation is not None and implementation in ("compile", OURS_COMPILED):
        return torch.compile(operation, dynamic=False)
    return operation


class Runner:
    """Calls one implementation, on each set of inputs in turn."""

    def __init__(self, case: Case, operation: Operation, sets: list[list[Tensor]]) -> None:
        self.case, self.operation = case, operation
        self.set_indices: Iterator[int] = itertools.cycle(range(len(sets)))
        self.sets = sets
        parameters = operation.parameters() if isinstance(operation, nn.Module) else ()
        self.parameters = [each for each in parameters if each.requires_grad]
        self.overwrites = case.package == "inplace_abn"

    def call(self, inputs: list[Tensor]) -> Tensor:
        if self.overwrites:
            # An in-place layer rejects a leaf. This is not one, and costs no copy.
            return self.operation(
                torch.ops.aten._unsafe_view.default(inputs[0], inputs[0].shape), *inputs[1:]
            )
        return self.operation(*inputs)

    def compute_results(self, inputs: list[Tensor], grad: Tensor | None) -> list[Tensor]:
        output = self.call(inputs)
        if not self.case.backward:
            return [output]
        leaves = [each for each in inputs if each.requires_grad]
        gradients = torch.autograd.grad(output, leaves + self.parameters, grad, allow_unused=True)
        return [output, *gradients[: len(leaves)]]

    def forward(self) -> None:
        self.call(self.sets[next(self.set_indices)])

    def step(self, grads: list[Tensor]) -> None:
        index = next(self.set_indices)
        self.compute_results(self.sets[index], grads[index])


def _copy_inputs(inputs: list[Tensor]) -> list[Tensor]:
    return [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]


def _check_results(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    for one, other in zip(actual, expected, strict=True):
        error = float(((one - other).double().norm() / other.double().norm()).detach())
        if not error <= tolerance:
            raise ArithmeticError(f"differs from plain PyTorch by {error:.2g}")


def run_case(
    case: Case,
    implementations: list[str],
    originals: Mapping[str, ModuleType],
    device: str,
    bandwidth: float,
    seconds: float,
    profiles: bool,
) -> Row:
    torch.compiler.reset()
    torch.manual_seed(0)
    original_inputs = case.inputs(device)
    ground_truth = build_operation(case, "ground truth", originals, device)
    assert ground_truth is not None
    output = (
        Runner(case, ground_truth, [original_inputs]).call(_copy_inputs(original_inputs)).detach()
    )
    count = min(
        _MIN_WORKING_SET_BYTES // sum(each.nbytes for each in (output, *original_inputs)) + 1, 64
    )
    sets = [case.inputs(device) for _ in range(count)]
    # Batch norm's gradient comes in the layout of its input.
    keeps_layout = output.shape == original_inputs[0].shape
    grads = [
        torch.randn_like(original_inputs[0] if keeps_layout else output.contiguous())
        for _ in range(count)
    ]
    # Within a rounding of an activation's kink, two right results can take different sides.
    grads[0].masked_fill_((output != 0) & (output.abs() < 1e-6), 0)
    expected = [
        each.detach()
        for each in Runner(case, ground_truth, sets).compute_results(
            _copy_inputs(original_inputs), grads[0]
        )
    ]

    row = Row(case.group, case.name, (case.min_bytes[0] / bandwidth, case.min_bytes[1] / bandwidth))
    runners = {}
    for name in [*implementations, *case.references]:
        if (operation := build_operation(case, name, originals, device)) is None:
            continue
        runner = Runner(case, operation, sets)
        try:
            actual = runner.compute_results(_copy_inputs(original_inputs), grads[0].clone())
            if name not in case.references:
                _check_results(actual, expected, case.tolerance)
        except Exception as error:
            if name in INTERFACES:
                raise
            row.skipped[name] = str(error).splitlines()[0]  # The originals lack some dtypes.
            continue
        runners[name] = runner
    del expected, actual

    steps = {name: (lambda runner=runner: runner.step(grads)) for name, runner in runners.items()}
    row.wall = measure.time_steps(steps, device, seconds)
    for name, step in steps.items():
        row.memory[name] = measure.get_peak_memory(step, device)
        if device == "cuda" and profiles:
            calls = min(max(round(seconds * 1e6 / row.wall[name]), 2), 20)
            whole = measure.time_kernels(step, calls)
            forward = measure.time_kernels(runners[name].forward, calls) if case.backward else whole
            row.kernel[name] = (forward, whole)
    return row
