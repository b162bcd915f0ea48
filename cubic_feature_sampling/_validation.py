"""Argument checks of cubic feature sampling."""

from __future__ import annotations

import torch
from torch import Tensor

from triops.validation import (
    check_float_tensor,
    make_argument_error,
    make_shape_error,
    parse_positive_int,
)

MAX_INDEX_COUNT = 2**31 - 2**17  # Rows of a cloud and vertices of a grid are counted in 32 bits.


def validate_arguments(
    ptcloud: Tensor, grid: Tensor, neighborhood_size: int, grid_name: str = "cubic_features"
) -> int:
    """Check one call, and return the neighborhood size as an int."""
    check_float_tensor(grid_name, grid)
    check_float_tensor("ptcloud", ptcloud, grid.device)
    neighborhood_size = parse_positive_int("neighborhood_size", neighborhood_size)
    if torch.jit.is_tracing():  # Sizes are tensors there.
        return neighborhood_size
    points, sizes = ptcloud.shape, grid.shape
    if len(sizes) != 5:
        raise make_shape_error(grid_name, "(B, C, X, Y, Z)", grid)
    if len(points) != 3 or points[2] != 3 or points[0] != sizes[0]:
        raise make_shape_error("ptcloud", f"({sizes[0]}, N, 3)", ptcloud)
    if torch.compiler.is_compiling():  # A comparison would bound the dynamic sizes.
        return neighborhood_size
    if 8 * neighborhood_size**3 * max(points[1], 1) >= MAX_INDEX_COUNT:
        got = f"{neighborhood_size}, with {points[1]} points"
        raise make_argument_error(
            "neighborhood_size", "N * (2 * neighborhood_size)^3 to be below 2^31", got
        )
    if sizes[2] * sizes[3] * sizes[4] >= MAX_INDEX_COUNT:
        raise make_shape_error(grid_name, "with fewer than 2^31 vertices", grid)
    return neighborhood_size
