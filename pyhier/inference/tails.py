"""Finding posterior mass that lies far from the guide's peak.

Under a wide prior there may be much of it on a plateau, where the data have stopped changing: no mass is too
small for a faint cluster, and below c = 0.01 every halo has the same profile. `find_tails` walks out along
each coordinate j in growing steps. The other coordinates follow the ridge, and at each step

    mass = p(ridge) / p(peak)  x  step's length / (sqrt(2 pi) sd_j)  x  prod_k (width_k on the ridge / sd_k).

A step that holds enough mass to change a parameter's variance becomes one `Tail` of the proposal. These
estimates only set how often each is drawn from; the importance weights give the true masses.

Data that allow no lens at all also allow a huge, diffuse one: far inside its critical curve, the reduced
shear is again near zero. No walk crosses that curve, so a further tail then covers the whole prior.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.inference.model import Model
from pyhier.inference.skewed_guide import SkewedGuide
from pyhier.population.population import Population

_FIRST_STEP, _GROWTH, _MOST_STEPS = 5.0, 2**0.5, 16  # the first is in the guide's sd
_FAR = 7.0  # sd; the guide's own wide draws reach anything nearer
_MATTERS = 0.01  # share of a parameter's variance, for a whole walk; a tenth of it for one step
_OFF_RIDGE = 5.0  # how much higher the log density may be on the ridge than at a step's first try
_ARM, _MOST_WIDENING = 1.5, 3.0  # of a parabola, and of a ridge in one step, in the ridge's widths
_MOST_RIDGES = 4  # the budget: at each step, only so many of the highest walks look across their way
_LEAST_SHARE = 0.03  # of the draws, for all tails together
_NO_LENS, _PRIOR_SHARE = 4.0, 0.25  # a fall in the mean ln M, and the share of the tail over the prior


class Tail(NamedTuple):
    """A Student-t distribution with no correlations, and its share of the draws, relative to the guide's."""

    share: Tensor
    loc: Tensor
    scale: Tensor


def _onto_the_ridge(
    model: Model, points: Tensor, heights: Tensor, widths: Tensor, movable: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Better points, log densities and widths, from a parabola along each movable coordinate's axis."""
    arms = _ARM * torch.stack([-widths, widths]).diag_embed()  # (2, walks, size, size)
    tried = (points[:, None] + arms)[:, movable]
    drops = heights[:, None].repeat(2, 1, len(points.T))
    drops[:, movable] -= model.log_density(tried.flatten(0, 1), "rough").view(2, -1)
    left, right = (drops * movable).nan_to_num(1e3, 1e3, -1e3)
    curvature = ((left + right) / _ARM**2).clamp(min=_MOST_WIDENING**-2)
    shifts = ((left - right) / (2 * _ARM) / curvature).clamp(-2 * _MOST_WIDENING, 2 * _MOST_WIDENING)

    # Each coordinate has moved as if alone, and together they can overshoot. So shorter moves are tried too.
    moved = points + points.new_tensor([0.0, 0.25, 0.5, 1.0])[:, None, None] * shifts * widths
    found = model.log_density(moved[1:].flatten(0, 1), "rough").view(3, -1).nan_to_num(-torch.inf)
    heights, best = torch.cat([heights[None], found]).max(0)
    return moved[best, torch.arange(len(best))], heights, (widths * curvature.rsqrt()).where(movable, widths)


def _distances(population: Population, guide: SkewedGuide, points: Tensor) -> Tensor:
    """How many of its sd the reported parameter that moves most has moved from the guide's centre."""
    arms, centre = torch.cat([guide.root.T, -guide.root.T]), population.parameters(guide.loc)
    sd = ((population.parameters(guide.loc + arms) - centre).square().sum(0) / 2).sqrt()
    moves = ((population.parameters(points) - centre) / sd).nan_to_num(0, 0, 0)
    return moves.abs().amax(-1).clamp(max=1e100)  # so that its square is finite


def _follow_ridges(model: Model, guide: SkewedGuide) -> Iterator[Tail]:
    """Each far step of a walk both ways along every coordinate. Its ``share`` is that of a variance."""
    population, sd, size = model.population, guide.sd, len(guide.loc)
    directions = torch.cat([-sd.diag(), sd.diag()])  # one row for each walk
    lengths = _FIRST_STEP * _GROWTH ** torch.arange(_MOST_STEPS, dtype=sd.dtype)
    spans = lengths * math.log(_GROWTH)
    on_axis = guide.loc + lengths[:, None, None] * directions  # (steps, walks, size)

    # Each step's share of a variance, were it as high as the peak and as wide.
    distances = _distances(population, guide, on_axis)
    log_worth = (spans[:, None] / math.sqrt(2 * math.pi) * distances**2 * (distances > _FAR)).log()
    # A walk ends when the rest of it could not matter, even if the likelihood fell no further.
    log_prior = population.log_prior(on_axis.flatten(0, 1)).view_as(log_worth).nan_to_num(-torch.inf)
    log_rest = (log_worth + log_prior).flip(0).logcumsumexp(0).flip(0) - log_prior
    lowest = math.log(_MATTERS) - log_rest

    peak = model.log_density(guide.loc[None], "rough")[0]
    points, scales = guide.loc.repeat(2 * size, 1), sd.repeat(2 * size, 1)
    log_room, going = sd.new_zeros(2 * size), torch.ones(2 * size, dtype=torch.bool)
    for step in range(_MOST_STEPS):
        going &= lowest[step] < 0
        if not going.any():
            break
        points = on_axis[step].where(directions != 0, points)
        heights = torch.full_like(log_room, -torch.inf)
        heights[going] = model.log_density(points[going], "rough")
        going &= heights - peak + log_room + _OFF_RIDGE > lowest[step]

        far = (going & (distances[step] > _FAR)).nonzero()[:, 0]
        best = far[(heights + log_room - lowest[step])[far].argsort(descending=True)[:_MOST_RIDGES]]
        if len(best):
            points[best], heights[best], widths = _onto_the_ridge(
                model, points[best], heights[best], scales[best], directions[best] == 0
            )
            scales[best] = widths.minimum(population.coordinate_widths()).maximum(sd)
            log_room = (scales / sd).log().sum(1)
        log_mass = heights - peak + log_room
        going[far] = (log_mass > lowest[step])[far]
        for walk in far.tolist():
            scale = scales[walk].where(directions[walk] == 0, spans[step] / 2 * sd)
            yield Tail((log_mass[walk] + log_worth[step, walk]).exp(), points[walk].clone(), scale)


def _with_shares(tails: list[Tail]) -> list[Tail]:
    """From each tail's share of a variance, its share of the draws."""
    estimates = torch.stack([tail.share for tail in tails]).clamp(max=1e100)
    total = (estimates.sum() / (1 + estimates.sum())).clamp(min=_LEAST_SHARE)
    # The estimates are rough, so the shares are made more even than they are.
    shares = total * estimates.sqrt() / estimates.sqrt().sum()
    return [tail._replace(share=share) for tail, share in zip(tails, shares, strict=True)]


def _allows_no_lens(population: Population, guide: SkewedGuide, tails: list[Tail]) -> bool:
    """Whether the guide or a tail reaches masses so much lower than the guide's that they do not lens."""
    if "mu_lnM" not in population.coordinates:
        return False
    j = population.coordinates.index("mu_lnM")
    return bool(max([3 * guide.sd[j], *(guide.loc[j] - tail.loc[j] for tail in tails)]) > _NO_LENS)


def _over_the_prior(population: Population, guide: SkewedGuide) -> Tail:
    """The guide, but with the mean mass and concentration spread over their priors."""
    spread = torch.tensor([name in ("mu_lnM", "mu_lnc", "norm_lnc") for name in population.coordinates])
    loc = population.prior_mean().where(spread, guide.loc)
    return Tail(loc.new_tensor(_PRIOR_SHARE), loc, population.coordinate_widths().where(spread, guide.sd))


@torch.no_grad()
def find_tails(model: Model, guide: SkewedGuide) -> list[Tail]:
    """The tails, beyond the reach of a guide, that may hold enough mass to change a parameter's variance."""
    tails = [tail for tail in _follow_ridges(model, guide) if tail.share > _MATTERS / 10]
    tails = _with_shares(tails) if tails else []
    if _allows_no_lens(model.population, guide, tails):
        tails.append(_over_the_prior(model.population, guide))
    return tails
