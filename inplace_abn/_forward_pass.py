"""Shares one read of the parameters among the layers of a forward pass.

A forward pass is one call of an outermost module. On a GPU each read waits for the stream.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from inplace_abn._invertibility import BatchedRead, Query, evaluate_parameters, get_state, read_one
from inplace_abn._settings import Settings

# A layer that this many forward passes have not called is left out of the batched read.
_MAX_IDLE_PASSES = 16
_MODULE_CALL_CODE = nn.Module.__call__.__code__

# The non-invertible channels in ascending order, the batched read that backward must verify, and a
# deferred layer's copy of its input.
Lookup = tuple[Sequence[int], BatchedRead | None, Tensor | None]


class _ModelState:
    """The queries that the recent forward passes of one outermost module have made."""

    def __init__(self) -> None:
        self.queries: dict[tuple[Any, ...], Query] = {}
        self.pass_count = 0
        self.last_read: BatchedRead | None = None


class _ThreadState(threading.local):
    # A weak reference to the pass that this thread found last, which dies with its frame.
    get_last_pass: Callable[[], _ForwardPass | None] = staticmethod(lambda: None)


_thread_state = _ThreadState()
_model_states: weakref.WeakKeyDictionary[nn.Module, _ModelState] = weakref.WeakKeyDictionary()


class _ForwardPass:
    """One call of an outermost module."""

    def __init__(self, module: nn.Module) -> None:
        self._reads: dict[torch.device, BatchedRead] = {}
        self._latest_read: BatchedRead | None = None
        self._model = model = _model_states.get(module) or _ModelState()
        _model_states[module] = model
        model.pass_count += 1
        oldest = model.pass_count - _MAX_IDLE_PASSES
        model.queries = {
            key: query
            for key, query in list(model.queries.items())
            if query.last_pass_index >= oldest
        }

    def find_in_open_read(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings
    ) -> Lookup | None:
        """The result of find() for a layer's first call under the latest read, or None.

        A traceback keeps the frame of a failed pass alive. The next pass then repeats a layer that
        the read has served, so it gets None and searches the stack.
        """
        read = self._latest_read
        query = self._model.queries.get((id(weight), id(bias), x.dtype, settings))
        if read is None or query is None or not read.is_open or query in read.served:
            return None
        query.last_pass_index = self._model.pass_count
        return read.look_up(query, x, get_state(weight, bias))

    def find(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings
    ) -> Lookup:
        model = self._model
        key = (id(weight), id(bias), x.dtype, settings)
        if (query := model.queries.get(key)) is not None:
            query.last_pass_index = model.pass_count
            read, is_new = self._reads.get(query.device), False
            if read is None or not read.is_open:
                if model.last_read is not None and not model.last_read.is_open:
                    model.last_read.verify(blocking=True)
                read, is_new = BatchedRead(list(model.queries.values()), query.device), True
                self._reads[query.device] = self._latest_read = model.last_read = read
            if result := read.look_up(query, x, get_state(weight, bias), is_new):
                return result
        query = model.queries[key] = Query(x, weight, bias, settings)
        query.last_pass_index = model.pass_count
        return read_one(query), None, None


def _get_forward_pass() -> _ForwardPass | None:
    """The pass in progress. It is stored in the outermost module call's frame, and ends with it."""
    outermost = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _MODULE_CALL_CODE:
            outermost = frame
        frame = frame.f_back
    if outermost is None:
        return None
    variables = outermost.f_locals
    if (forward_pass := variables.get(__name__)) is None:
        forward_pass = variables[__name__] = _ForwardPass(variables["self"])
    _thread_state.get_last_pass = weakref.ref(forward_pass)
    return forward_pass


def needs_transfer(x: Tensor) -> bool:
    """Whether reading the parameters of a call on `x` waits for a device."""
    return not x.is_cpu


def find_non_invertible_channels(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings, may_batch: bool
) -> Lookup:
    if not needs_transfer(x) or (weight is None and bias is None):
        return evaluate_parameters(weight, bias, x.shape[1], x.dtype, settings), None, None
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return range(x.shape[1]), None, None  # A replay may see any parameters.
    last_pass = _thread_state.get_last_pass() if may_batch else None
    if last_pass and (result := last_pass.find_in_open_read(x, weight, bias, settings)):
        return result
    # A computed parameter is a new tensor on each call.
    may_batch = may_batch and (weight is None or weight.is_leaf) and (bias is None or bias.is_leaf)
    if may_batch and (forward_pass := _get_forward_pass()) is not None:
        return forward_pass.find(x, weight, bias, settings)
    return read_one(Query(x, weight, bias, settings)), None, None
