"""The activated batch norm layers.

The annotations are not postponed, because torch 2.11 can't pickle a traced `forward` with those.
"""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.fx import Proxy
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.types import Device

from inplace_abn import _autograd, _checkpoints
from inplace_abn._settings import (
    ABSOLUTE_WEIGHT,
    RAW_WEIGHT,
    SIGNED_WEIGHT,
    make_settings,
    parse_activation,
    parse_keep_input,
)
from inplace_abn.group import resolve_group
from triops._torch_compat import get_norm_tensors, has_forward_pre_hooks
from triops.fx import record_call
from triops.validation import make_argument_error

__all__ = ["ABN", "InPlaceABN", "InPlaceABNSync"]

_Layer = TypeVar("_Layer", bound="ABN")
STATE_NAMES = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


class ABN(nn.Module):
    """nn.BatchNorm and an activation in one kernel, for inputs (N, C, ...). Not in place.

    Args:
        num_features, eps, momentum, affine, track_running_stats: As for nn.BatchNorm2d.
        activation: "leaky_relu", "elu", "identity" (or "none"), "relu", "relu6", "silu", "gelu"
            or "hardswish".
        activation_param: The leaky slope, or ELU's alpha.
        slope: Older code's name for the leaky slope. With it, ELU's alpha is 1.
        device, dtype: Of the parameters and the running statistics.
        bias: False leaves out the bias of an affine layer.
    """

    __jit_unused_properties__ = ("slope", "traced_layer")
    _version = 2
    # Of the latest call. They decide which stock layers to_batchnorm() makes.
    input_rank = 4
    takes_residual = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool | str = True,
        activation: str | float = "leaky_relu",
        activation_param: float = 0.01,
        *,
        slope: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if isinstance(track_running_stats, str):  # Version 1.0 has no such argument in its order.
            param = activation_param if isinstance(activation, str) else activation
            track_running_stats, activation, activation_param = True, track_running_stats, param
        parse_activation(str(activation))
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        self.activation = str(activation)
        self.activation_param = activation_param
        if slope is not None:
            self.slope = slope

        def make_vector(value: float) -> Tensor:
            return torch.full((num_features,), value, device=device, dtype=dtype)

        self.weight = nn.Parameter(make_vector(1.0)) if affine else None
        self.bias = nn.Parameter(make_vector(0.0)) if affine and bias else None
        tracks = track_running_stats
        self.running_mean: Tensor | None
        self.running_var: Tensor | None
        self.num_batches_tracked: Tensor | None
        self.register_buffer("running_mean", make_vector(0.0) if tracks else None)
        self.register_buffer("running_var", make_vector(1.0) if tracks else None)
        self.register_buffer(
            "num_batches_tracked", torch.tensor(0, device=device) if tracks else None
        )
        self.reset_parameters()  # Subclasses override it.

    @property
    def slope(self) -> float:
        """Older code's name for the leaky slope. Assigning it sets ELU's alpha to 1."""
        return self.activation_param

    @slope.setter
    def slope(self, value: float) -> None:
        self.activation_param = 1.0 if self.activation == "elu" else value

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes the layers of every version of the original package."""
        super().__setstate__({"track_running_stats": True, **state})
        if "slope" in state:
            slope = self.__dict__.pop("slope")
            if "activation_param" not in state:
                self.slope = slope
        if not hasattr(self, "num_batches_tracked"):
            count = torch.tensor(0, device=state["_buffers"]["running_mean"].device)
            self.register_buffer("num_batches_tracked", count)

    def reset_running_stats(self) -> None:
        """Set the running mean to 0, the running variance to 1 and the batch count to 0."""
        buffers = (self.running_mean, self.running_var, self.num_batches_tracked)
        for buffer, value in zip(buffers, (0, 1, 0), strict=True):
            if buffer is not None:
                buffer.fill_(value)

    def reset_parameters(self) -> None:
        """Reset the running statistics, and set the weight to 1 and the bias to 0."""
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    @classmethod
    def from_batchnorm(
        cls: type[_Layer],
        bn: _BatchNorm,
        activation: str = "leaky_relu",
        activation_param: float = 0.01,
    ) -> _Layer:
        """A layer that gives what `bn` followed by the activation gives, and shares its tensors."""
        if not isinstance(bn, _BatchNorm):
            raise make_argument_error("bn", "an nn.BatchNorm layer", type(bn).__name__)
        check_convertible("bn", bn, (_BatchNorm, nn.SyncBatchNorm))
        sizes = (bn.num_features, bn.eps, bn.momentum, bn.affine, bn.track_running_stats)
        layer = cls(*sizes, activation, activation_param)
        for name in STATE_NAMES:
            setattr(layer, name, getattr(bn, name))
        layer.train(bn.training)
        ranks = {nn.BatchNorm1d: 2, nn.BatchNorm3d: 5}
        layer.input_rank = next((rank for kind, rank in ranks.items() if isinstance(bn, kind)), 4)
        if isinstance(layer, InPlaceABN):
            layer.signed_weight = True
        if isinstance(layer, InPlaceABNSync):
            layer.set_group(getattr(bn, "process_group", None))
        return layer

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return act(bn(x) + residual). All three are (N, C, ...)."""
        if torch.jit.is_scripting():
            return self._forward_scripted(x, residual)
        return self._normalize(x, residual)

    @property
    def traced_layer(self) -> "ABN":
        """The name by which a graph from torch.fx refers to a layer that was traced by itself."""
        return self

    def _get_call_mode(self) -> tuple[int, bool | str, ProcessGroup | None]:
        """The scale mode, `keep_input` and the process group of a call."""
        return RAW_WEIGHT, True, None

    @torch.jit.unused
    def _normalize(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(x, Proxy):
            # The graph keeps the layer itself, so train() and eval() apply to it.
            path = x.tracer.path_of_module(self) or "traced_layer"
            layer = x.tracer.create_proxy("get_attr", path, (), {})
            return record_call(x, apply_layer, layer, x, residual)
        scale, keep_input, group = self._get_call_mode()
        # Clients assign these attributes after construction, so they are read on every call.
        weight, bias, running_mean, running_var, batch_count = get_norm_tensors(self)
        if not self.training:
            batch_count = None
        elif not self.track_running_stats:
            running_mean = running_var = batch_count = None
        training = self.training or running_mean is None
        settings = make_settings(training, self.eps, scale, self.activation, self.activation_param)
        may_batch_read = not has_forward_pre_hooks(self)  # Such a hook may mask the weight.
        call = _autograd.CallOptions(
            running_mean,
            running_var,
            batch_count,
            self.momentum,
            settings,
            keep_input,
            group,
            may_batch_read,
        )
        output = _autograd.normalize(x, weight, bias, call, residual)
        if not torch.compiler.is_compiling():
            signature = output.dim(), residual is not None
            if signature != (self.input_rank, self.takes_residual):
                self.input_rank, self.takes_residual = signature
        return output

    def _forward_scripted(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """The same from stock operators, for torch.jit.script."""
        momentum, step, batch_count = self.momentum, 0.0, self.num_batches_tracked
        if self.eps <= 0 and (self.training or self.running_mean is None):
            raise ValueError("eps: expected a positive number in training")
        tracks = self.training and self.track_running_stats
        if batch_count is not None and tracks:
            batch_count.add_(1)
            step = 1.0 / float(batch_count)
        if momentum is not None:
            step = float(momentum)
        uses_running = tracks or not self.training
        x = functional.batch_norm(
            x,
            self.running_mean if uses_running else None,
            self.running_var if uses_running else None,
            self.weight,
            self.bias,
            self.training or self.running_mean is None,
            step,
            self.eps,
        )
        if residual is not None:
            x = x + residual
        if self.activation == "leaky_relu":
            return functional.leaky_relu(x, float(self.activation_param))
        if self.activation == "elu":
            return functional.elu(x, float(self.activation_param))
        if self.activation == "relu":
            return functional.threshold(x, 0.0, 0.0)  # ReLU would save its output.
        if self.activation == "relu6":
            return functional.relu6(x)
        if self.activation == "silu":
            return functional.silu(x)
        if self.activation == "gelu":
            return functional.gelu(x)
        if self.activation == "hardswish":
            return functional.hardswish(x)
        if self.activation not in ("identity", "none"):
            raise ValueError(f"activation: expected one that ABN supports, got {self.activation}")
        return x

    def _get_scale_mode(self) -> int:
        return RAW_WEIGHT

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        _checkpoints.fill_batch_count(state_dict, prefix, self.num_batches_tracked)
        mode = self._get_scale_mode()
        if mode != ABSOLUTE_WEIGHT:
            _checkpoints.fold_absolute_weight(state_dict, prefix, metadata, self.eps)
        if mode == RAW_WEIGHT:  # A raw weight has its sign already.
            state_dict.pop(prefix + _checkpoints.SIGNED_KEY, None)
        elif mode == SIGNED_WEIGHT:
            state_dict.setdefault(prefix + _checkpoints.SIGNED_KEY, torch.tensor(True))
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def extra_repr(self) -> str:
        param = f"[{self.activation_param}]" if self.activation in ("leaky_relu", "elu") else ""
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, "
            f"affine={self.affine}, activation={self.activation}{param}"
        )


class InPlaceABN(ABN):
    """Overwrites its input (N, C, ...) with act((|weight| + eps) * normalized input + bias).

    Backward inverts the output, so the activation must be "leaky_relu", "elu" or "identity", and
    the output must not be edited in place. It takes ABN's arguments, and:

    Args:
        signed_weight: True makes the scale the weight itself, held at least eps from zero, as a
            BatchNorm checkpoint needs. Otherwise the layer is signed only while the latest
            checkpoint that it loaded is. None warns of a checkpoint that could be either.
        keep_input: True saves the input and False never does. "auto" saves it for the channels
            that can't be inverted accurately.
    """

    # A buffer that is None unless the layer is signed. Assigning a bool sets or removes it.
    signed_weight: Any

    def __init__(
        self,
        *args: Any,
        signed_weight: bool | None = None,
        keep_input: bool | str = "auto",
        device: Device = None,  # nn.utils.skip_init looks for it in the signature.
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, device=device, **kwargs)
        self._initialize_sign(signed_weight)
        self.keep_input = parse_keep_input(keep_input)

    def _initialize_sign(self, signed_weight: bool | None) -> None:
        self.register_buffer(_checkpoints.SIGNED_KEY, None)
        self._requested_sign: bool | None = None
        self.signed_weight = signed_weight

    def _set_signed(self, is_signed: bool) -> None:
        if not is_signed:
            self.signed_weight = None
        elif self.signed_weight is None:
            device = None if self.weight is None else self.weight.device
            self.signed_weight = torch.tensor(True, device=device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _checkpoints.SIGNED_KEY and value is not None and not isinstance(value, Tensor):
            self._requested_sign = bool(value)
            self._set_signed(self._requested_sign)
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"keep_input": "auto", **state})
        # Format 1 has a bool attribute, and the original has none.
        if _checkpoints.SIGNED_KEY not in self._buffers:
            self.__dict__.pop("_watch", None)
            self._initialize_sign(self.__dict__.pop(_checkpoints.SIGNED_KEY, None) or None)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Overwrite and return `x`, (N, C, ...)."""
        return self._normalize(x)

    def _get_scale_mode(self) -> int:
        is_signed = self._buffers.get(_checkpoints.SIGNED_KEY) is not None
        return SIGNED_WEIGHT if is_signed else ABSOLUTE_WEIGHT

    def _get_call_mode(self) -> tuple[int, bool | str, ProcessGroup | None]:
        return self._get_scale_mode(), parse_keep_input(self.keep_input), None

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.signed_weight is None:
            _checkpoints.mark_absolute_weight(destination, prefix)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        key = prefix + _checkpoints.SIGNED_KEY
        if key in state_dict or prefix + "weight" in state_dict:
            self._set_signed(key in state_dict or bool(self._requested_sign))
        if self.signed_weight is None and self._requested_sign is None:
            _checkpoints.warn_of_ambiguous_sign(state_dict, prefix, metadata, load_token=args[1])
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.signed_weight is None else ", signed_weight=True")


class InPlaceABNSync(InPlaceABN):
    """InPlaceABN whose batch statistics, in training, are those of all processes in a group.

    It takes InPlaceABN's arguments, and `group`, which is the world by default. Where
    torch.distributed is not initialized it is InPlaceABN.
    """

    def __init__(
        self, *args: Any, group: ProcessGroup | None = None, device: Device = None, **kwargs: Any
    ) -> None:
        before_group = 6 if len(args) > 4 and isinstance(args[4], str) else 7
        if len(args) == before_group + 1:
            args, group = args[:-1], args[-1]
        super().__init__(*args, device=device, **kwargs)
        self.group = group

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"group": None, **state})

    def __deepcopy__(self, memo: dict[int, Any]) -> "InPlaceABNSync":
        memo[id(self.group)] = self.group  # A process group can't be copied, so it is shared.
        layer = memo[id(self)] = type(self).__new__(type(self))
        layer.__setstate__(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return layer

    def set_group(self, group: ProcessGroup | None) -> None:
        """Synchronize over `group` from now on, or over the world if it is None."""
        self.group = group

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Overwrite and return `x`, (N, C, ...). In training, every rank of the group must call."""
        return self._normalize(x)

    def _get_call_mode(self) -> tuple[int, bool | str, ProcessGroup | None]:
        scale, keep_input, _ = super()._get_call_mode()
        return scale, keep_input, resolve_group(self.group) if self.training else None


def apply_layer(layer: ABN, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """What a graph from torch.fx calls. It has traced the layer's hooks and overrides."""
    return layer._normalize(x, residual)


def check_convertible(name: str, layer: nn.Module, known_classes: tuple[Any, ...]) -> None:
    """Reject a layer that computes anything other than what one of `known_classes` does."""
    forward = getattr(layer.forward, "__func__", None)
    got = None
    if not any(forward is known.forward for known in known_classes):
        got = "which overrides forward()"
    elif not all(
        each is None or isinstance(each, nn.Parameter) for each in (layer.weight, layer.bias)
    ):
        got = "whose weight or bias is computed, as by pruning or a parametrization"
    if got is not None:
        expected = "a layer whose behavior the conversion preserves"
        raise make_argument_error(name, expected, f"{type(layer).__name__}, {got}")
