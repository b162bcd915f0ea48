"""Finds the channels whose input can't be recovered from the rounded output.

That depends on the values of the parameters, which the host has to read.
"""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from inplace_abn import _ops
from inplace_abn._settings import Settings
from triops._torch_compat import get_version, has_saved_tensors_hooks

# The error of the recovered input, relative to its standard deviation, at which a channel is
# non-invertible.
_TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.05, torch.float32: 1e-3, torch.float64: 1e-6}
# A change that takes a channel past its tolerance by less than this factor is not reported.
_VERIFICATION_MARGIN = 2.0
# The first layers, up to this share of all layers' input bytes, may run before a read has arrived.
# With twice as much, their copies of the input would raise a ResNet-50's peak memory.
_DEFERRED_SHARE = 0.25

_STALE_READ_MESSAGE = (
    "The weight or bias of an InPlaceABN layer was modified through .data after the forward pass "
    "had read it, and a channel became non-invertible, so the gradients of that pass are wrong. "
    "Modify parameters before calling the model, or set keep_input=True on that layer."
)


def evaluate_parameters(
    weight: Tensor | None,
    bias: Tensor | None,
    channel_count: int,
    dtype: torch.dtype,
    settings: Settings,
    margin: float = 1.0,
) -> list[int]:
    """The non-invertible channels of an output of `dtype`, for parameters on the CPU."""
    info = torch.finfo(dtype)
    return _ops.find_non_invertible_channels(
        weight,
        bias,
        channel_count,
        info.eps / 2,
        info.smallest_normal * info.eps / (3 * settings.activation_param),
        _TOLERANCES[dtype] * margin,
        settings.eps,
        settings.scale,
    )


def get_state(weight: Tensor | None, bias: Tensor | None) -> tuple[int, ...]:
    """A value that changes when a parameter is reallocated, or modified under autograd."""
    state = () if weight is None else (weight.data_ptr(), get_version(weight))
    return state if bias is None else (*state, bias.data_ptr(), get_version(bias))


class Query:
    """All that decides which channels of a layer are non-invertible."""

    def __init__(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings
    ) -> None:
        # Detached, because a parameter's hooks may refer to the module.
        self.weight = None if weight is None else weight.detach()
        self.bias = None if bias is None else bias.detach()
        self.storages = [each.untyped_storage() for each in (weight, bias) if each is not None]
        self.channel_count, self.device = x.shape[1], x.device
        # Queries with equal criteria differ only in their values, and are evaluated as one.
        self.criterion = (weight is not None, bias is not None, x.dtype, settings)
        self.last_pass_index = 0
        self.input_bytes = x.nbytes  # Of the first call. Only its ratio to other queries' matters.
        self.was_invertible = False  # In every channel, at the latest read.

    def is_allocated(self) -> bool:
        """FSDP frees the storage of a parameter between its uses."""
        return self.storages[0].nbytes() > 0 and self.storages[-1].nbytes() > 0


class _Snapshot:
    """A copy on the CPU of the parameters of several queries, made in one transfer."""

    def __init__(self, queries: Iterable[Query], non_blocking: bool = False) -> None:
        self._groups: dict[tuple[Any, ...], list[Query]] = defaultdict(list)
        for query in queries:
            self._groups[query.criterion].append(query)
        parameters = []
        for group in self._groups.values():
            parameters += [query.weight for query in group if query.weight is not None]
            parameters += [query.bias for query in group if query.bias is not None]
        values = torch.cat(parameters)
        self._values = values.to("cpu", non_blocking=non_blocking)
        self._event = None
        if non_blocking and values.is_cuda:
            self._event = torch.cuda.current_stream(values.device).record_event()

    def is_ready(self) -> bool:
        return self._event is None or self._event.query()

    def evaluate(self, margin: float = 1.0) -> dict[Query, list[int]]:
        """The non-invertible channels of each query that has any."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        results: dict[Query, list[int]] = defaultdict(list)
        offset = 0
        for (has_weight, has_bias, dtype, settings), group in self._groups.items():
            starts = [0, *itertools.accumulate(query.channel_count for query in group)]
            total = starts[-1]
            weight = self._values.narrow(0, offset, total) if has_weight else None
            offset += has_weight * total
            bias = self._values.narrow(0, offset, total) if has_bias else None
            offset += has_bias * total
            for channel in evaluate_parameters(weight, bias, total, dtype, settings, margin):
                index = bisect.bisect_right(starts, channel) - 1
                results[group[index]].append(channel - starts[index])
        return results


def read_one(query: Query) -> Sequence[int]:
    channels = _Snapshot([query]).evaluate().get(query, ())
    query.was_invertible = not channels
    return channels


def _select_deferrable_queries(queries: Sequence[Query]) -> set[Query]:
    """The previous pass's leading queries, within _DEFERRED_SHARE, that kept no channel."""
    pass_index = max((query.last_pass_index for query in queries), default=0)
    queries = [query for query in queries if query.last_pass_index >= pass_index - 1]
    remaining_bytes = _DEFERRED_SHARE * sum(query.input_bytes for query in queries)
    selected = set()
    for query in queries:
        remaining_bytes -= query.input_bytes
        if remaining_bytes < 0 or not query.was_invertible:
            break
        selected.add(query)
    return selected


class BatchedRead:
    """The non-invertible channels of the layers that a forward pass is expected to call.

    A wait at the first layer would leave the GPU idle until the host has launched more work. So
    until the read arrives, the first layers are deferred: they save a copy of their input, and
    their list of channels is filled later.
    """

    def __init__(self, queries: Iterable[Query], device: torch.device) -> None:
        self._states = {
            query: get_state(query.weight, query.bias)
            for query in queries
            if query.device == device and query.is_allocated()
        }
        # For each query, whether user code ran between the read and its use.
        self.served: dict[Query, bool] = {}
        self._verification: _Snapshot | None = None
        self.is_open = True
        self._channels: dict[Query, list[int]] = {}
        self._deferrable = _select_deferrable_queries(list(self._states))
        # Weak, because the copies belong to the autograd graph.
        self._deferred_calls: list[tuple[Query, list[int], weakref.ref[Tensor]]] = []
        self._pending = _Snapshot(self._states, bool(self._deferrable)) if self._states else None

    def look_up(
        self, query: Query, x: Tensor, state: tuple[int, ...], is_new: bool = False
    ) -> tuple[Sequence[int], BatchedRead, Tensor | None] | None:
        """The channels, this read and a deferred layer's copy of `x`, if the read saw this `state`.

        With `is_new`, the caller has just made this read, so its result needs no verification.
        """
        if self._states.get(query) != state:
            return None
        self.served[query] = not is_new
        if (pending := self._pending) is not None:
            # A saved-tensor hook may keep the copy's memory.
            if query in self._deferrable and not (pending.is_ready() or has_saved_tensors_hooks()):
                self._deferrable.remove(query)
                channels: list[int] = []
                input_copy = x.clone()
                self._deferred_calls.append((query, channels, weakref.ref(input_copy)))
                return channels, self, input_copy
            self._wait_for_result()
        return self._channels.get(query, ()), self, None

    def _wait_for_result(self) -> None:
        """Evaluate the read, and empty the copies of the inputs that can be recovered."""
        if (snapshot := self._pending) is None:
            return
        self._channels = snapshot.evaluate()
        for query in self._states:
            query.was_invertible = query not in self._channels
        for query, channels, get_copy in self._deferred_calls:
            channels[:] = self._channels.get(query, ())
            if not channels and (input_copy := get_copy()) is not None:
                input_copy.data = input_copy.new_empty(0)
        self._pending = None  # Last, so that no backward pass sees a list that is still unfilled.

    def verify(self, blocking: bool = False) -> None:
        """Raise if a write through .data, which no version counter records, made the read wrong.

        The first call, from backward, closes the read and starts copying the parameters again.
        The first call after that copy has arrived evaluates it.
        """
        if self.is_open:
            self._wait_for_result()
            self.is_open = False
            served = [
                it for it, may_be_stale in self.served.items() if may_be_stale and it.is_allocated()
            ]
            self._verification = _Snapshot(served, non_blocking=True) if served else None
        snapshot = self._verification
        if snapshot is None or not (blocking or snapshot.is_ready()):
            return
        self._verification = None
        for query, channels in snapshot.evaluate(_VERIFICATION_MARGIN).items():
            if not set(channels).issubset(self._channels.get(query, ())):
                raise RuntimeError(_STALE_READ_MESSAGE)
