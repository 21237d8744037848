"""The guide of the marginal model: a full-rank Gaussian, with each coordinate skewed.

    u_j = loc_j + sd_j (z_j + skew_j hinge(z_j)),    z = correlated standard normals

The logarithm of a scatter that may be near zero has a long tail on one side and a cliff on the other, which
no Gaussian can cover. The hinge, a smooth |z|, stretches one side and squeezes the other.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.inference.guide import log_prob_of

_SOFTNESS = 2.0
_MEAN_HINGE = 1.694  # of sqrt(z^2 + _SOFTNESS) for a standard normal z
_MOST_SKEW = 0.8  # at 1, one side would be flat


def _hinge(z: Tensor) -> Tensor:
    return (z * z + _SOFTNESS).sqrt() - _MEAN_HINGE


class SkewedGuide(NamedTuple):
    loc: Tensor  # (size,)
    root: Tensor  # (size, size): the lower Cholesky factor of the Gaussian's covariance
    skew: Tensor  # (size,)

    @classmethod
    def gaussian(cls, loc: Tensor, root: Tensor) -> "SkewedGuide":
        return cls(loc, root, torch.zeros_like(loc))

    @classmethod
    def of_draws(cls, u: Tensor) -> "SkewedGuide":
        """The one with the median, the quantiles at 2 sd and the rank correlations of draws (S, size)."""
        z = u.new_tensor([-2.0, 0.0, 2.0])
        low, median, high = u.quantile(torch.special.ndtr(z), 0)
        sd = (high - low) / 4
        skew = (((high + low) / 2 - median) / (sd * (_hinge(z[2]) - _hinge(z[1])))).clamp(-0.6, 0.6)
        scores = torch.special.ndtri((u.argsort(0).argsort(0).to(u.dtype) + 0.5) / len(u))
        return cls(
            median - sd * skew * _hinge(z[1]), sd[:, None] * torch.linalg.cholesky(scores.T.corrcoef()), skew
        )

    @property
    def sd(self) -> Tensor:
        return self.root.norm(dim=1)

    def transform(self, eps: Tensor) -> Tensor:
        """Standard normals, (..., size), to draws."""
        offset, sd = eps @ self.root.T, self.sd
        return self.loc + offset + sd * self.skew * _hinge(offset / sd)

    def _log_jacobian(self, z: Tensor) -> Tensor:
        slopes = 1 + self.skew * z / (z * z + _SOFTNESS).sqrt()
        return slopes.log().sum(-1) + self.root.diagonal().log().sum()

    def log_jacobian(self, eps: Tensor) -> Tensor:
        """Of `transform`."""
        return self._log_jacobian(eps @ self.root.T / self.sd)

    def inverse(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The normals that `transform` takes to u, and the log Jacobian of `transform` there."""
        sd, skew = self.sd, self.skew
        y = (u - self.loc) / sd + skew * _MEAN_HINGE  # y = z + skew sqrt(z^2 + softness) is a quadratic in z
        z = (y - skew * (y * y + (1 - skew**2) * _SOFTNESS).sqrt()) / (1 - skew**2)
        eps = torch.linalg.solve_triangular(self.root.T, z * sd, upper=True, left=False)
        return eps, self._log_jacobian(z)

    def log_prob(self, u: Tensor) -> Tensor:
        return log_prob_of(*self.inverse(u))

    def sample(self, count: int) -> Tensor:
        return self.transform(torch.randn(count, len(self.loc), dtype=self.loc.dtype))

    def detached(self) -> "SkewedGuide":
        return SkewedGuide(*(part.detach() for part in self))

    def adjusted(self, loc: Tensor, root: Tensor, skew: Tensor) -> "SkewedGuide":
        """This Gaussian after changes that are of order one in its own units, and zero for no change."""
        root = root.tril(-1) + root.diagonal().exp().diag()
        return SkewedGuide(self.loc + self.root @ loc, self.root @ root, _MOST_SKEW * skew.tanh())
