"""The kernels of cubic feature sampling as torch operators."""

from __future__ import annotations

from torch import Tensor

from triops.library import define_operator, make_empty_gradient


def _fake_sample(points: Tensor, grid: Tensor, neighborhood_size: int, normalized: bool) -> Tensor:
    return grid.new_empty(grid.shape[0], points.shape[1], 8 * neighborhood_size**3, grid.shape[1])


def _fake_backward(
    grad_rows: Tensor,
    points_or_indices: Tensor,
    sorted_keys: Tensor | None,
    size_x: int,
    size_y: int,
    size_z: int,
    channels_last: bool,
    neighborhood_size: int,
    normalized: bool,
) -> Tensor:
    shape = (grad_rows.shape[0], grad_rows.shape[3], size_x, size_y, size_z)
    return make_empty_gradient(grad_rows, shape, channels_last)


SAMPLING_ARGUMENTS = "Tensor points, Tensor grid, int neighborhood_size, bool normalized"
sample = define_operator(f"cubic_sample({SAMPLING_ARGUMENTS}) -> Tensor", _fake_sample)
# These two also return the rows' order by vertex, if they made one, which saves backward a sort.
forward = define_operator(
    f"cubic_forward({SAMPLING_ARGUMENTS}, bool for_backward) -> (Tensor, Tensor?)"
)
gather_into = define_operator(
    f"cubic_gather_into(Tensor(a!) rows, Tensor(b!)? indexes, {SAMPLING_ARGUMENTS}, "
    "bool for_backward) -> Tensor?"
)
backward = define_operator(
    "cubic_backward(Tensor grad_rows, Tensor points_or_indices, Tensor? sorted_keys, "
    "SymInt size_x, SymInt size_y, SymInt size_z, bool channels_last, "
    "int neighborhood_size, bool normalized) -> Tensor",
    _fake_backward,
)
