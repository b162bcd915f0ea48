"""Tells the layers whether Dynamo is capturing them for fuse_batchnorm, or for another compiler."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from triops._torch_compat import assume_constant_result

_is_active = ContextVar("is_fused_call_active", default=False)


@assume_constant_result
def is_fused_call_active() -> bool:
    return _is_active.get()


@contextmanager
def mark_fused_call() -> Iterator[None]:
    token = _is_active.set(True)
    try:
        yield
    finally:
        _is_active.reset(token)
