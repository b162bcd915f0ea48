"""Process groups for InPlaceABNSync, and its one collective."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

# For each default group, so that none outlives destroy_process_group().
_subgroups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


def resolve_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The group to synchronize over, or None if this process is on its own."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if group is None:
        return dist.group.WORLD
    return None if group == dist.GroupMember.NON_GROUP_MEMBER else group


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local_stats: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return all_gather(local_stats, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_gather_differentiable(grad, ctx.group).sum(0)[ctx.group.rank()], None


def all_gather(local_stats: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's `local_stats`, stacked in rank order. It does not wait for the GPU."""
    gathered_stats = local_stats.new_empty((group.size(), *local_stats.shape))
    dist.all_gather_into_tensor(gathered_stats.flatten(0, 1), local_stats.contiguous(), group)
    return gathered_stats


def all_gather_differentiable(local_stats: Tensor, group: dist.ProcessGroup) -> Tensor:
    """all_gather() with a gradient."""
    return _AllGather.apply(local_stats, group)


def active_group(active: bool) -> dist.ProcessGroup | None:
    """Return a cached group of the ranks that passed True, or None if none did.

    Every rank must call this. A rank that passed False gets a handle that it is not a member of;
    layers given that handle don't synchronize.
    """
    flags: list[bool | None] = [None] * dist.get_world_size()
    dist.all_gather_object(flags, bool(active))
    ranks = tuple(rank for rank, flag in enumerate(flags) if flag)
    if not ranks:
        return None
    groups = _subgroups.setdefault(dist.group.WORLD, {})
    if ranks not in groups:
        groups[ranks] = dist.new_group(list(ranks))
    return groups[ranks]


def set_active_group(module: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Call set_group(group) on every submodule that has that method."""
    for layer in module.modules():
        if callable(set_group := getattr(layer, "set_group", None)):
            set_group(group)
