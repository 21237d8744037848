"""Finding posterior mass that lies far from the guide's peak.

Under a wide prior there may be much of it on a plateau, where the data have stopped changing: no mass is too
small for a faint cluster, and below c = 0.01 every halo has the same profile. `find_tails` walks out along
each coordinate j in growing steps. The other coordinates follow the ridge, and at each step

    mass = p(ridge) / p(peak)  x  step's length / (sqrt(2 pi) sd_j)  x  prod_k (width_k on the ridge / sd_k).

A step that holds enough mass to change a parameter's variance becomes one `Tail` of the proposal. These
estimates only set how often each is drawn from; the importance weights give the true masses.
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
_RIDGE_DEPTH = 6.0  # a ridge's width is measured until the log density has dropped so far
_LEAST_SHARE = 0.03  # of the draws, for all tails together


class Tail(NamedTuple):
    """A Student-t distribution with no correlations, and its share of the draws, relative to the guide's."""

    share: Tensor
    loc: Tensor
    scale: Tensor


def _cross_section(
    model: Model, point: Tensor, height: Tensor, scale: Tensor, held: int
) -> tuple[Tensor, Tensor]:
    """The density's mean and sd along each coordinate's axis through a point, whose log density is given."""
    lengths = _GROWTH ** torch.arange(_MOST_STEPS, dtype=point.dtype) / 2
    offsets = lengths[:, None, None] * torch.stack([-scale, scale])  # (steps, 2, size)
    heights = torch.full_like(offsets, -torch.inf)
    movable = torch.arange(len(point)) != held
    going = movable.expand(2, -1)
    for steps in torch.arange(_MOST_STEPS).view(4, -1):  # a call costs much the same for several
        if going.any():
            tried = point + offsets[steps].diag_embed()[:, going]
            found = model.log_density(tried.flatten(0, 1), "rough")
            heights[steps] = heights[steps].masked_scatter(going, found)
            going = heights[steps[-1]] > height - _RIDGE_DEPTH
    offsets = offsets.flatten(0, 1)
    weights = (heights.flatten(0, 1).nan_to_num(-torch.inf) + offsets.abs().log()).softmax(0)
    mean = (weights * offsets).sum(0)
    sd = (weights * (offsets - mean) ** 2).sum(0).sqrt()
    return point + (mean * movable).nan_to_num(), (sd * movable).nan_to_num()


def _distances(population: Population, guide: SkewedGuide, points: Tensor) -> Tensor:
    """How many of its sd the reported parameter that moves most has moved from the guide's centre."""
    arms, centre = torch.cat([guide.root.T, -guide.root.T]), population.parameters(guide.loc)
    sd = ((population.parameters(guide.loc + arms) - centre).square().sum(0) / 2).sqrt()
    return ((population.parameters(points) - centre) / sd).nan_to_num(0, 0, 0).abs().amax(-1)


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

        for walk in (going & (distances[step] > _FAR)).nonzero()[:, 0].tolist():
            moved, widths = _cross_section(model, points[walk], heights[walk], scales[walk], walk % size)
            # Each coordinate has moved as if alone, and together they can overshoot.
            if (height := model.log_density(moved[None], "rough")[0]) > heights[walk] - size / 2:
                points[walk], heights[walk] = moved, height
            scales[walk] = torch.maximum(widths, sd)
            log_room[walk] = (scales[walk] / sd).log().sum()
            log_mass = heights[walk] - peak + log_room[walk]
            going[walk] = log_mass > lowest[step, walk]
            scale = scales[walk].where(directions[walk] == 0, spans[step] / 2 * sd)
            yield Tail((log_mass + log_worth[step, walk]).exp(), points[walk].clone(), scale)


@torch.no_grad()
def find_tails(model: Model, guide: SkewedGuide) -> list[Tail]:
    """The tails, beyond the reach of a guide, that hold enough mass to change a parameter's variance."""
    tails = [tail for tail in _follow_ridges(model, guide) if tail.share > _MATTERS / 10]
    if not tails:
        return []
    estimates = torch.stack([tail.share for tail in tails]).clamp(max=1e100)
    total = (estimates.sum() / (1 + estimates.sum())).clamp(min=_LEAST_SHARE)
    # The estimates are rough, so the shares are made more even than they are.
    shares = total * estimates.sqrt() / estimates.sqrt().sum()
    return [tail._replace(share=share) for tail, share in zip(tails, shares, strict=True)]
