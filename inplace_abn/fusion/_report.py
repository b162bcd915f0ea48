"""explain_fusion, which tells what the pass does to each batch norm of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from inplace_abn.fusion import _sync
from inplace_abn.fusion._eager import skip_custom_functions
from inplace_abn.fusion._graph import list_graph_modules
from inplace_abn.fusion._matching import Match, find_matches
from inplace_abn.fusion._model import check_model, compile_model
from triops._torch_compat import get_uncompiled_call

_NOT_CAPTURED = (
    "it is outside Dynamo's graphs, beside a custom autograd.Function, or has momentum=None"
)


class LayerCall(NamedTuple):
    name: str
    shape: tuple[int, ...]
    byte_count: int


class ReportRow(NamedTuple):
    call: LayerCall
    uses_kernels: bool
    fused_operations: tuple[str, ...]  # Those after the batch norm.
    reason: str  # Why no more is fused.


@dataclass
class FusionReport:
    """One row for each call of a batch norm. Printing it gives a table."""

    rows: list[ReportRow]

    @property
    def fused_fraction(self) -> float:
        """The share of the layers' output bytes that is fused with what follows."""
        total = sum(row.call.byte_count for row in self.rows)
        return sum(row.call.byte_count for row in self.rows if row.fused_operations) / max(total, 1)

    def __str__(self) -> str:
        if not self.rows:
            return "Nothing is fused: the model calls no batch norm."
        table = [("layer", "input", "kernel", "why not more")]
        for call, uses_kernels, operations, reason in self.rows:
            kernel = " + ".join(("batch norm", *operations)) if uses_kernels else "stock"
            table.append((call.name, "x".join(map(str, call.shape)), kernel, reason))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        summary = (
            f"{sum(row.uses_kernels for row in self.rows)} of {len(self.rows)} calls run on the "
            f"fused kernels, and {self.fused_fraction:.0%} of their output bytes are fused with "
            "what follows."
        )
        return "\n".join([*lines, summary])

    __repr__ = __str__


class _Inspector(nn.Module):
    """Runs a model twice: as it is, to see every batch norm, and then under Dynamo."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.calls: list[LayerCall] = []
        self.rows: list[ReportRow] = []

    def describe_call(self, x: Tensor, *vectors: Tensor | None) -> LayerCall:
        names = (self.names[id(vector)] for vector in vectors if id(vector) in self.names)
        return LayerCall(next(names, "(functional)"), tuple(x.shape), x.numel() * x.element_size())

    def make_recorder(self, match: Match) -> Callable[..., None]:
        fused = match.deferred_to or match
        operations: tuple[str, ...] = ("add",) if fused.addition else ()
        operations += (fused.activation,) if fused.activation_node else ()
        is_supported, reason = match.is_supported, match.reason

        def record_call(*tensors: Any) -> None:
            self.rows.append(
                ReportRow(self.describe_call(*tensors), is_supported, operations, reason)
            )

        return record_call

    def insert_recorders(self, module: GraphModule, _: list[Tensor]) -> Callable[..., Any]:
        skip_custom_functions(module)
        for each in list_graph_modules(module):
            for match in find_matches(each.graph):
                arguments = match.get_arguments()
                tensors = tuple(arguments[name] for name in ("input", "running_mean", "weight"))
                with each.graph.inserting_before(match.norm):
                    each.graph.call_function(self.make_recorder(match), tensors)
            each.recompile()
        return module.forward

    def forward(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.names = {
            id(tensor): name or type(layer).__name__
            for name, layer in self.model.named_modules()
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
        }
        with _BatchNormObserver(self):
            _call_on_copies(get_uncompiled_call(self.model), inputs, keywords)
        _call_on_copies(compile_model(self.model, backend=self.insert_recorders), inputs, keywords)


class _BatchNormObserver(TorchFunctionMode):
    def __init__(self, inspector: _Inspector) -> None:
        self.inspector = inspector

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.batch_norm:
            call = self.inspector.describe_call(*args[:2], kwargs.get("weight"))
            self.inspector.calls.append(call)
        return function(*args, **kwargs)


def _call_on_copies(function: Callable[..., Any], inputs: Any, keywords: Any) -> None:
    args, kwargs = torch.fx.node.map_aggregate(
        (inputs, keywords), lambda each: each.clone() if isinstance(each, Tensor) else each
    )
    function(*args, **kwargs)


def explain_fusion(model: nn.Module, *inputs: Any, **keywords: Any) -> FusionReport:
    """Return what fuse_batchnorm fuses in model(*inputs, **keywords), what it doesn't, and why.

    It runs the model on copies of the inputs and the buffers, and restores the random state.
    """
    check_model(model)
    inspector = _Inspector(model)
    buffers = {name: buffer.clone() for name, buffer in inspector.named_buffers()}
    devices = {
        tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda
    }
    overridden_layers = _sync.override_sync_layers(model)
    try:
        with torch.random.fork_rng(devices):
            torch.func.functional_call(inspector, buffers, (inputs, keywords))
    finally:
        for layer in overridden_layers:
            del layer.forward
    uncaptured = Counter(inspector.calls) - Counter(row.call for row in inspector.rows)
    stock_rows = [ReportRow(call, False, (), _NOT_CAPTURED) for call in uncaptured.elements()]
    return FusionReport(inspector.rows + stock_rows)
