"""The differentiable interfaces of cubic feature sampling."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn
from torch.fx import Proxy

from cubic_feature_sampling._autograd import sample_and_concatenate, sample_grid
from triops.fx import record_call
from triops.validation import make_argument_error


class CubicFeatureSampling(nn.Module):
    """Gathers the feature vectors at the (2n)^3 grid vertices around each point."""

    def forward(
        self,
        ptcloud: Tensor,  # (B, N, 3), in [-1, 1]
        cubic_features: Tensor,  # (B, C, X, Y, Z)
        neighborhood_size: int = 1,
    ) -> Tensor:
        """Return (B, N, (2 * neighborhood_size)^3, C), with zeros for vertices outside the grid."""
        if isinstance(ptcloud, Proxy) or isinstance(cubic_features, Proxy):
            rows = sample_grids(ptcloud, [cubic_features], neighborhood_size)
            return rows.unflatten(2, (8 * neighborhood_size**3, cubic_features.shape[1]))
        return sample_grid(ptcloud, cubic_features, neighborhood_size, True)


def sample_grids(
    ptcloud: Tensor,  # (B, N, 3), in [-1, 1]
    grids: Sequence[Tensor],  # each (B, C_i, X_i, Y_i, Z_i)
    neighborhood_size: int = 1,
) -> Tensor:
    """Sample each grid, flatten and concatenate, with no copy: (B, N, sum of (2n)^3 * C_i)."""
    for each in (ptcloud, *grids) if isinstance(grids, (list, tuple)) else (ptcloud, grids):
        if isinstance(each, Proxy):
            return record_call(each, sample_grids, ptcloud, grids, neighborhood_size)
    if isinstance(grids, Tensor) or len(grids) == 0:
        got = "a tensor" if isinstance(grids, Tensor) else "none"
        raise make_argument_error("grids", "a sequence of one or more tensors", got)
    return sample_and_concatenate(ptcloud, grids, neighborhood_size)
