"""Argument checks that the operators share. They run before any backend is called."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


class ArgumentError(ValueError, RuntimeError):
    """A wrong shape, dtype, device or value. The originals raise either base class."""


def make_argument_error(name: str, expected: str, got: object) -> ArgumentError:
    """The error for an argument, which names it, what was expected and what came."""
    return ArgumentError(f"{name}: expected {expected}, got {got}")


def make_shape_error(name: str, expected: str, tensor: Tensor) -> ArgumentError:
    return make_argument_error(name, f"shape {expected}", tuple(tensor.shape))


def check_float_tensor(name: str, tensor: Tensor, device: torch.device | None = None) -> None:
    """Require a dense floating-point tensor, on `device` if one is given."""
    if not isinstance(tensor, Tensor):
        raise make_argument_error(name, "a tensor", type(tensor).__name__)
    if tensor.dtype not in FLOAT_DTYPES:
        raise make_argument_error(name, "dtype float16, bfloat16, float32 or float64", tensor.dtype)
    if device is not None and tensor.device != device:
        raise make_argument_error(name, f"a tensor on {device}", f"one on {tensor.device}")


def parse_positive_int(name: str, value: Any) -> int:
    """`value` as an int. Whole floats pass, because the originals call int() on them."""
    if not isinstance(value, int):
        try:
            value = int(value) if float(value).is_integer() else operator.index(value)
        except (TypeError, ValueError):
            raise make_argument_error(name, "a positive integer", repr(value)) from None
    if value < 1:
        raise make_argument_error(name, "a positive integer", value)
    return value
