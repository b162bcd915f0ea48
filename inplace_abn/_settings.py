"""The settings of one call of activated batch norm, as the kernels take them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triops.validation import make_argument_error

# These numbers are those of csrc/inplace_abn/params.h.
IDENTITY, LEAKY_RELU, ELU, RELU, RELU6, SILU, GELU, HARDSWISH = range(8)
RAW_WEIGHT, ABSOLUTE_WEIGHT, SIGNED_WEIGHT = range(3)

ACTIVATIONS = {
    "identity": IDENTITY,
    "none": IDENTITY,
    "leaky_relu": LEAKY_RELU,
    "elu": ELU,
    "relu": RELU,
    "relu6": RELU6,
    "silu": SILU,
    "gelu": GELU,
    "hardswish": HARDSWISH,
}


class Settings(NamedTuple):
    training: bool
    eps: float
    scale: int  # How the weight becomes the scale. The in-place layers keep it away from zero.
    activation: int
    activation_param: float


def parse_activation(activation: str) -> int:
    code = ACTIVATIONS.get(activation)
    if code is None:
        expected = "leaky_relu, elu, identity, relu, relu6, silu, gelu or hardswish"
        raise make_argument_error("activation", expected, repr(activation))
    return code


def make_settings(
    training: bool, eps: float, scale: int, activation: str, activation_param: float
) -> Settings:
    code = parse_activation(activation)
    if not 0 <= eps < math.inf:
        raise make_argument_error("eps", "a finite number that is not negative", eps)
    if training and eps == 0:
        raise make_argument_error("eps", "a positive number in training", eps)
    param = float(activation_param) if code in (LEAKY_RELU, ELU) else 1.0
    if scale != RAW_WEIGHT and (code >= RELU or not 0 < param < math.inf):
        name, got = ("activation", activation) if code >= RELU else ("activation_param", str(param))
        expected = "leaky_relu or elu with a positive parameter, or identity"
        raise make_argument_error(
            name, expected, f"{got}, which can't be inverted in place. ABN takes it"
        )
    return Settings(bool(training), float(eps), scale, code, param)


def parse_keep_input(keep_input: Any) -> bool | str:
    """Return "auto" or a bool. 0, 1 and NumPy's booleans count as bools."""
    if keep_input not in ("auto", True, False):
        raise make_argument_error("keep_input", "'auto', True or False", repr(keep_input))
    return keep_input if isinstance(keep_input, (bool, str)) else bool(keep_input)


def compute_scale(weight: Tensor, scale: int, eps: float) -> Tensor:
    """What multiplies the normalized input. Its derivative is +1 at a weight of zero."""
    if scale == RAW_WEIGHT:
        return weight
    if scale == ABSOLUTE_WEIGHT:
        return torch.where(weight < 0, -weight, weight) + eps
    held = torch.where(weight < 0, weight.clamp(max=-eps), weight.clamp(min=eps))
    return held.detach() + (weight - weight.detach())
