"""Support for torch.fx.symbolic_trace, which passes proxies in place of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Proxy


def record_call(proxy: Proxy, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Add function(*args, **kwargs) to the graph of `proxy` as one node, and return its proxy.

    A pickled graph refers to `function` by name, so it must be public.
    """
    return proxy.tracer.create_proxy("call_function", function, args, kwargs)
