"""The proposal for importance sampling: the fitted guide with heavier tails, and any mass that it lacks.

A guide that SVI has fitted is narrower than the posterior's tails, so its normals are replaced by Student-t
variables. It also sits on one peak, so any `tails` that have been found far from that join the mixture.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pyhier.inference.tails import Tail

# The guide's own draws: nearly normal ones, and a share of wide ones that keep the weights bounded.
_CORE_FREEDOM, _WIDE_FREEDOM, _WIDE_SHARE, _WIDE_SCALE = 40.0, 5.0, 0.15, 1.15


class Approximation(Protocol):
    """A transform of standard normals: the guide, or a flow on top of it."""

    @property
    def loc(self) -> Tensor: ...

    def transform(self, eps: Tensor) -> Tensor: ...

    def inverse(self, u: Tensor) -> tuple[Tensor, Tensor]: ...


class _Student(NamedTuple):
    """A multivariate Student-t with no correlations. Making Pyro's imports sympy, which is slow."""

    freedom: float
    loc: Tensor
    scale: Tensor

    def sample(self, count: int) -> Tensor:
        chi_square = torch.distributions.Chi2(self.loc.new_tensor(self.freedom)).sample((count, 1))
        normals = torch.randn(count, len(self.loc), dtype=self.loc.dtype)
        return self.loc + self.scale * normals * (self.freedom / chi_square).sqrt()

    def log_prob(self, x: Tensor) -> Tensor:
        size, half = len(self.loc), (self.freedom + len(self.loc)) / 2
        constant = (
            math.lgamma(half) - math.lgamma(self.freedom / 2) - size / 2 * math.log(self.freedom * math.pi)
        )
        distance = ((x - self.loc) / self.scale).square().sum(1)
        return constant - self.scale.log().sum() - half * (distance / self.freedom).log1p()


class Proposal:
    """A mixture of an approximation with heavy tails and any `Tail`s."""

    def __init__(self, approximation: Approximation, tails: list[Tail]) -> None:
        self.approximation, origin = approximation, torch.zeros_like(approximation.loc)
        self._normals = [
            _Student(_CORE_FREEDOM, origin, origin + 1),
            _Student(_WIDE_FREEDOM, origin, origin + _WIDE_SCALE),
        ]
        self._tails = [_Student(_WIDE_FREEDOM, tail.loc, tail.scale) for tail in tails]
        shares = origin.new_tensor([1 - _WIDE_SHARE, _WIDE_SHARE, *(tail.share for tail in tails)])
        self._shares = shares / shares.sum()

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        component = torch.multinomial(self._shares, count, replacement=True)
        u = self._shares.new_empty(count, len(self.approximation.loc))
        for k, source in enumerate(self._normals + self._tails):
            if number := int((component == k).sum()):
                draws = source.sample(number)
                u[component == k] = self.approximation.transform(draws) if k < len(self._normals) else draws
        return u

    @torch.no_grad()
    def log_prob(self, u: Tensor) -> Tensor:
        eps, log_jacobian = self.approximation.inverse(u)
        terms = [source.log_prob(eps) - log_jacobian for source in self._normals]
        terms += [tail.log_prob(u) for tail in self._tails]
        return (torch.stack(terms, 1).nan_to_num(-torch.inf) + self._shares.log()).logsumexp(1)
