"""Coordinates in which a skewed posterior is nearly standard normal, so that NUTS needs fewer steps."""

from typing import NamedTuple

import torch
from torch import Tensor

_REACH = 2.0  # the warp matches the median, and the quantiles this many sd to either side
_SOFTNESS = 2.0


def _hinge(v: Tensor) -> Tensor:
    return (v * v + _SOFTNESS).sqrt() - _SOFTNESS**0.5


class Warp(NamedTuple):
    """u = loc + slope v + bend hinge(v), for correlated standard normals v."""

    loc: Tensor
    slope: Tensor
    bend: Tensor
    root: Tensor

    @classmethod
    def fitted(cls, u: Tensor) -> "Warp":
        """To equally weighted draws, (S, size)."""
        reach = u.new_tensor([-_REACH, 0, _REACH])
        low, loc, high = u.quantile(torch.special.ndtr(reach), 0)
        slope = (high - low) / (2 * _REACH)
        bend = ((high + low) / 2 - loc) / _hinge(reach[2])
        scores = torch.special.ndtri((u.argsort(0).argsort(0).to(u.dtype) + 0.5) / len(u))
        return cls(
            loc, slope, bend.clamp(-0.6 * slope, 0.6 * slope), torch.linalg.cholesky(scores.T.corrcoef())
        )

    def transform(self, w: Tensor) -> Tensor:
        """Standard normals, (..., size), to the coordinates of the density."""
        v = w @ self.root.T
        return self.loc + self.slope * v + self.bend * _hinge(v)

    def log_jacobian(self, w: Tensor) -> Tensor:
        """The log Jacobian of `transform`, up to a constant."""
        v = w @ self.root.T
        return (self.slope + self.bend * v / (v * v + _SOFTNESS).sqrt()).log().sum(-1)
