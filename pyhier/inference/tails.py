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

_FIRST_STEP, _GROWTH, _MOST_STEPS = 5.0, 2**0.5, 16  # the first is in the guide's sd
_FAR = 7.0  # sd; the guide's own wide draws reach anything nearer
_MATTERS = 1e-3  # share of a parameter's variance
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
    going = (torch.arange(len(point)) != held).expand(2, -1)
    for step in range(_MOST_STEPS):
        if going.any():
            heights[step, going] = model.log_density(point + offsets[step].diag_embed()[going], "rough")
            going = heights[step] > height - _RIDGE_DEPTH
    offsets = offsets.flatten(0, 1)
    weights = (heights.flatten(0, 1).nan_to_num(-torch.inf) + offsets.abs().log()).softmax(0)
    mean = (weights * offsets).sum(0)
    sd = (weights * (offsets - mean) ** 2).sum(0).sqrt()
    movable = torch.arange(len(point)) != held
    return point + (mean * movable).nan_to_num(), (sd * movable).nan_to_num()


def _follow_ridges(model: Model, guide: SkewedGuide) -> Iterator[Tail]:
    """Each far step of a walk both ways along every coordinate. Its ``share`` is that of a variance."""
    population, sd, size = model.population, guide.sd, len(guide.loc)
    arms = torch.cat([guide.root.T, -guide.root.T])
    centre = population.parameters(guide.loc)
    spread = ((population.parameters(guide.loc + arms) - centre).square().sum(0) / 2).sqrt()
    peak = model.log_density(guide.loc[None], "rough")[0]
    # A plateau's share of a variance goes as its height times the cube of its length, which the prior sets.
    longest = (3 * population.coordinate_widths() / sd).clamp(min=_FIRST_STEP)
    lowest = (peak - (longest**3 / _MATTERS).log()).repeat(2)

    directions = torch.cat([-sd.diag(), sd.diag()])  # one row for each walk
    points, scales = guide.loc.repeat(2 * size, 1), sd.repeat(2 * size, 1)
    log_room = torch.zeros_like(lowest)
    walks = torch.arange(2 * size)
    for step in range(_MOST_STEPS):
        length = _FIRST_STEP * _GROWTH**step
        points = torch.where(directions != 0, guide.loc + length * directions, points)
        heights = torch.full_like(lowest, -torch.inf)
        heights[walks] = model.log_density(points[walks], "rough")
        walks = walks[(heights + log_room + _OFF_RIDGE > lowest)[walks]]
        distances = ((population.parameters(points) - centre) / spread).nan_to_num(0, 0, 0).abs().amax(1)

        for walk in walks[distances[walks] > _FAR].tolist():
            j = walk % size
            moved, widths = _cross_section(model, points[walk], heights[walk], scales[walk], j)
            # Each coordinate has moved as if alone, and together they can overshoot.
            if (height := model.log_density(moved[None], "rough")[0]) > heights[walk] - size / 2:
                points[walk], heights[walk] = moved, height
            scales[walk] = torch.maximum(widths, sd)
            log_room[walk] = (scales[walk] / sd).log().sum()
            span = length * math.log(_GROWTH)
            mass = (heights[walk] - peak + log_room[walk]).exp() * span / math.sqrt(2 * math.pi)
            scale = scales[walk].where(directions[walk] == 0, span / 2 * sd)
            yield Tail(mass * distances[walk] ** 2, points[walk].clone(), scale)

        walks = walks[(heights + log_room > lowest)[walks]]
        if not len(walks):
            break


@torch.no_grad()
def find_tails(model: Model, guide: SkewedGuide) -> list[Tail]:
    """The tails, beyond the reach of a guide, that hold enough mass to change a parameter's variance."""
    tails = [tail for tail in _follow_ridges(model, guide) if tail.share > _MATTERS]
    if not tails:
        return []
    estimates = torch.stack([tail.share for tail in tails]).clamp(max=1e100)
    total = (estimates.sum() / (1 + estimates.sum())).clamp(min=_LEAST_SHARE)
    # The estimates are rough, so the shares are made more even than they are.
    shares = total * estimates.sqrt() / estimates.sqrt().sum()
    return [tail._replace(share=share) for tail, share in zip(tails, shares, strict=True)]
