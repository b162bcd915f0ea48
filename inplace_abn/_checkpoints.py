"""How a layer reads a state_dict that another kind of layer, or another release, has written.

A weight means one of two scales: itself (nn.BatchNorm, ABN and signed layers), or its absolute
value (the other in-place layers). A signed layer says so with a key. An unsigned one has to keep
nn.BatchNorm's keys, so it says so in the state_dict's metadata, which some formats drop.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from inplace_abn._settings import ABSOLUTE_WEIGHT, compute_scale

SIGNED_KEY = "signed_weight"
_ABSOLUTE_METADATA_KEY = "absolute_weight"
_AMBIGUOUS_SIGN_MESSAGE = (
    "This checkpoint has negative batch norm weights, which can be read in two ways. InPlaceABN "
    "is using abs(weight), which is right if the checkpoint comes from an InPlaceABN. If it comes "
    "from nn.BatchNorm or ABN, that flips those channels: construct the layers with "
    "signed_weight=True. Pass signed_weight=False to keep abs(weight) without this warning."
)

_last_warned_load: object = None


def fill_batch_count(state_dict: dict[str, Any], prefix: str, current: Tensor | None) -> None:
    """Make num_batches_tracked optional. The original has it only from version 1.1."""
    key = prefix + "num_batches_tracked"
    if current is None:
        state_dict.pop(key, None)
    elif key not in state_dict:
        state_dict[key] = torch.tensor(0, device="cpu") if current.is_meta else current


def mark_absolute_weight(state_dict: dict[str, Any], prefix: str) -> None:
    if (metadata := getattr(state_dict, "_metadata", {}).get(prefix[:-1])) is not None:
        metadata[_ABSOLUTE_METADATA_KEY] = True


def _has_negative_weight(state_dict: dict[str, Any], prefix: str) -> bool:
    weight = state_dict.get(prefix + "weight")
    return isinstance(weight, Tensor) and not weight.is_meta and bool((weight < 0).any())


def fold_absolute_weight(
    state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], eps: float
) -> None:
    """Replace an unsigned layer's weight with its scale, for a layer that uses the sign."""
    is_absolute = metadata.get(_ABSOLUTE_METADATA_KEY) and prefix + SIGNED_KEY not in state_dict
    if is_absolute and _has_negative_weight(state_dict, prefix):
        key = prefix + "weight"
        state_dict[key] = compute_scale(state_dict[key].detach(), ABSOLUTE_WEIGHT, eps)


def warn_of_ambiguous_sign(
    state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], load_token: object
) -> None:
    """Warn once for each `load_token`: an object that all layers of one load_state_dict share."""
    global _last_warned_load
    if load_token is _last_warned_load or metadata.get(_ABSOLUTE_METADATA_KEY):
        return
    if _has_negative_weight(state_dict, prefix):
        _last_warned_load = load_token
        warnings.warn(_AMBIGUOUS_SIGN_MESSAGE, stacklevel=1)
