"""The proposal for importance sampling: the fitted guide with heavier tails, and any mass that it lacks.

A guide that SVI has fitted is narrower than the posterior's tails, so its normals are replaced by Student-t
variables. It also sits on one peak. Under a wide prior there may be more mass on a plateau far from that,
where the data have stopped changing: no mass is too small for a faint cluster, for example. `find_tails`
walks out along every coordinate to look, and each tail that it finds joins the proposal.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pyhier.inference.model import Model
from pyhier.inference.skewed_guide import SkewedGuide

# The guide's own draws: nearly normal ones, and a share of wide ones that keep the weights bounded.
_CORE_FREEDOM, _WIDE_FREEDOM, _WIDE_SHARE, _WIDE_SCALE = 40.0, 5.0, 0.15, 1.15

_FIRST_STEP, _MOST_STEPS = 5.0, 16  # a walk's first step in the guide's sd; each is sqrt(2) times the last
_MATTERS = 1e-3  # a tail that adds this share to any parameter's variance joins the proposal
_FAR = 8.0  # sd; the guide's own wide draws reach any tail that is nearer


class Approximation(Protocol):
    """A transform of standard normals: the guide, or a flow on top of it."""

    @property
    def loc(self) -> Tensor: ...

    def transform(self, eps: Tensor) -> Tensor: ...

    def inverse(self, u: Tensor) -> tuple[Tensor, Tensor]: ...


class Tail(NamedTuple):
    """A Student-t distribution with no correlations, and its share of the draws."""

    share: Tensor
    loc: Tensor
    scale: Tensor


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


def _walk(model: Model, start: Tensor, first: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """Walk both ways along each coordinate, until the log density has dropped by that coordinate's ``depth``.

    Returns the offsets and the log density relative to the start, each (steps, 2, size); -inf after the end.
    """
    size = len(start)
    lengths = 2 ** (torch.arange(_MOST_STEPS, dtype=start.dtype) / 2)
    offsets = lengths[:, None, None] * torch.stack([-first, first])
    heights, height = torch.full_like(offsets, -torch.inf), model.log_density(start[None], "rough")
    going = torch.ones(2, size, dtype=torch.bool)
    for step in range(_MOST_STEPS):
        if going.any():
            points = start + offsets[step].diag_embed()[going]
            heights[step, going] = model.log_density(points, "rough") - height
            going = heights[step] > -depth
    return offsets, heights.nan_to_num(-torch.inf)


def _moments(offsets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and sd along the first axis."""
    mean = (weights * offsets).sum(0) / weights.sum(0)
    return mean, ((weights * (offsets - mean) ** 2).sum(0) / weights.sum(0)).sqrt()


@torch.no_grad()
def find_tails(model: Model, guide: SkewedGuide) -> list[Tail]:
    """The tails, beyond the reach of a guide, that hold enough mass to change a parameter's variance."""
    population, sd = model.population, guide.sd
    # A plateau's share of a variance goes as its height times the cube of its length, which the prior sets.
    lengths = (3 * population.coordinate_widths() / sd).clamp(min=_FIRST_STEP)
    offsets, heights = _walk(
        model, guide.loc, _FIRST_STEP * sd, 3 * lengths.log() - torch.tensor(_MATTERS).log()
    )
    mass = (
        heights.exp() * (offsets / sd).abs() * 0.35 / 2.5
    )  # each step's, over the peak's; 2.5 is sqrt(2 pi)

    arms = torch.cat([guide.root.T, -guide.root.T])
    centre, near = population.parameters(guide.loc), population.parameters(guide.loc + arms)
    moved = population.parameters(guide.loc + offsets.diag_embed()) - centre
    distance = (moved / ((near - centre).square().sum(0) / 2).sqrt()).nan_to_num(0, 0, 0).abs().amax(-1)
    added = (mass * distance**2).sum(0)

    tails = []
    for side, j in (added > _MATTERS / 10).nonzero().tolist():
        weights = mass[:, side, j] * distance[:, side, j]  # between the mass, and its share of the variance
        if _moments(distance[:, side, j], weights)[0] < _FAR:
            continue
        # The other coordinates are free of the data out there, and may spread over their priors.
        shift, width = _moments(offsets[:, side, j], weights)
        there = guide.loc + shift * (torch.arange(len(sd)) == j)
        around, drops = _walk(model, there, sd / 2, torch.full_like(sd, 6.0))
        means, widths = _moments(around.flatten(0, 1), (drops.exp() * around.abs()).flatten(0, 1))
        means[j], widths[j] = 0.0, sd[j]
        scale = torch.fmax(widths, sd)
        importance = (added[side, j] + mass[:, side, j].sum()) * (scale / sd).prod()
        scale[j] = torch.maximum(width, shift.abs() / 3)
        if importance > _MATTERS:
            tails.append(
                Tail((importance / (1 + importance)).clamp(min=0.02), there + means.nan_to_num(), scale)
            )
    return tails
