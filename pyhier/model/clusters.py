"""Each cluster's own posterior, averaged over draws of the population.

Each draw gets a block of quasi-random nodes that follow it, and the blocks count equally. The nodes have
heavier tails than a Gaussian, and unlike a product rule they project densely onto both axes, which
quantiles need. Other mass definitions, and the halo mass behind a lensing mass, are found node by node.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.lensing.masses import convert
from pyhier.model.chunks import each_chunk
from pyhier.model.gaussian import Gaussian, Site, total
from pyhier.model.likelihood import ShearLikelihood
from pyhier.model.population import Populations
from pyhier.model.quantiles import QUANTILES
from pyhier.model.rules import Rule
from pyhier.model.sites import place_nodes

COLUMNS = (
    *(f"{name}_{kind}" for name in ("lnM", "lnc") for kind in ("mean", "sd", *QUANTILES)),
    "rho_lnM_lnc",
)
_BINS, _SPAN = 80, 4.0  # the histogram for quantiles covers the mean +- 4 sd
_BLOCK, _FEWEST_DRAWS = 128, 4
_ENOUGH = 55  # effective nodes in a block
_MOST_NODES = 2**18
_POOLED_FROM, _LEAN_FROM = 1000, 3000  # clusters
_WORK = 2**21  # nodes x clusters that a small catalogue can have for the asking
_SHARP = 4.5  # a signal-to-noise that tells close offsets apart


def draws_for(count: int) -> int:
    """The fewest population draws that each cluster gets. A larger sample pins its population down."""
    return 2 ** min(max(int(math.log2(_WORK / _BLOCK / count)), 4), 8)


def columns(likelihood: ShearLikelihood) -> list[str]:
    """`COLUMNS` for each mass definition, as "500c lnM_mean", and then whatever else the model has."""
    names = [f"{definition} {column}" for definition in likelihood.geometry.definitions for column in COLUMNS]
    names += [f"{name}_{kind}" for name in likelihood.observables.names for kind in ("mean", "sd")]
    return names + ["p_miscentred"] * _has_offsets(likelihood)


def _has_offsets(likelihood: ShearLikelihood) -> bool:
    return likelihood.optics is not None and likelihood.optics.offset_count > 1


@cache
def spread_nodes(count: int, d: int, device: torch.device) -> tuple[Rule, Tensor]:
    """A rule whose consecutive nodes are evenly spread too, and a further standard normal for each node."""
    uniform = torch.quasirandom.SobolEngine(d + 1, scramble=True, seed=1).draw(count, dtype=torch.float64).T
    *normals, spare = torch.special.ndtri(((uniform * count).floor() + 0.5) / count).to(device)
    normal = torch.stack(normals)
    nodes = 1.05 * (normal + normal**3 / 15)
    return Rule(nodes, ((normal**2 - nodes**2) / 2 + (normal**2 / 5).log1p()).sum(0)), spare


def _quantiles(x: Tensor, weights: Tensor) -> Tensor:
    """Of standardised values, from a histogram, which spares sorting a million clusters' nodes."""
    width = 2 * _SPAN / _BINS
    cell = ((x + _SPAN) / width).nan_to_num().clamp(0, _BINS - 1).long()
    mass = weights.new_zeros(len(x), _BINS).scatter_add_(1, cell, weights)
    below = mass.cumsum(1)
    levels = x.new_tensor(list(QUANTILES.values())).expand(len(x), -1).contiguous()
    cell = torch.searchsorted(below, levels).clamp(max=_BINS - 1)
    return (cell + 1 - (below.gather(1, cell) - levels) / mass.gather(1, cell)) * width - _SPAN


def _moments(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance, and x less its mean."""
    origin = x[:, :1]
    x = x - origin
    offset = (x * weights).sum(1, keepdim=True)
    x = x - offset
    return origin + offset, (x * x * weights).sum(1, keepdim=True), x


def describe(ln_mass: Tensor, ln_c: Tensor, weights: Tensor) -> Tensor:
    """The `COLUMNS` of weighted points (N, K). Each row of weights sums to one."""
    parts, standard = [], []
    for x in (ln_mass, ln_c):
        mean, variance, x = _moments(x, weights)
        sd = variance.sqrt().clamp(min=1e-12)
        standard.append(x / sd)
        parts += [mean, sd, mean + sd * _quantiles(standard[-1], weights)]
    return torch.cat([*parts, (standard[0] * standard[1] * weights).sum(1, keepdim=True)], 1)


class Points(NamedTuple):
    """Points (n, S, K) under one part of S populations."""

    x: list[Tensor]
    joint: Gaussian  # that part given all but the shear, (n, S)
    log_weight: Tensor
    centred: Tensor  # the log probability that the lens is centred


def tabulate(likelihood: ShearLikelihood, parts: list[Points], weights: Tensor, spare: Tensor) -> Tensor:
    """The `columns`, for weights (n, S, parts x K) that sum to one, and standard normals (S, K)."""

    def joined(values: list[Tensor]) -> Tensor:
        values = [value.expand_as(parts[0].log_weight).to(weights.dtype) for value in values]
        return (values[0] if len(values) == 1 else torch.cat(values, 2)).flatten(1)

    weights, d, k = weights.flatten(1), likelihood.dimensions, len(likelihood.observables.names)
    ln_mass, ln_c, *ln1pz = (joined([part.x[j] for part in parts]) for j in range(d))
    ln_c, rest = likelihood.concentration(ln_mass, ln_c), []
    if extra := len(parts[0].joint.mean) - d:
        given = [
            part.joint.map(lambda entry: entry[..., None].to(weights.dtype)).given(part.x) for part in parts
        ]
        means = [joined([g.mean[j] for g in given]) for j in range(extra)]
        variances = [joined([total(u * u for u in g.root[j]) for g in given]) for j in range(extra)]
        if extra > k:
            ln_mass = means[0] + variances[0].sqrt() * joined([spare] * len(parts))
        for j in range(extra - k, extra):
            mean, variance, _ = _moments(means[j], weights)
            rest += [mean, (variance + (variances[j] * weights).sum(1, keepdim=True)).sqrt()]
    if _has_offsets(likelihood):
        rest.append(
            (-joined([part.centred for part in parts]).expm1() * weights)
            .sum(1, keepdim=True)
            .abs()
            .clamp(max=1)
        )
    haloes = [(ln_mass, ln_c)]
    if len(likelihood.geometry.definitions) > 1:
        ratios = likelihood.geometry.density_ratios(ln1pz[0] if ln1pz else likelihood.redshift.ln1pz)
        haloes += [convert(likelihood.profile, ln_mass, ln_c, ratio.to(ln_c.dtype)) for ratio in ratios]
    return torch.cat([*(describe(*halo, weights) for halo in haloes), *rest], 1).double()


def weigh(
    likelihood: ShearLikelihood, site: Site, populations: Populations, block: int
) -> tuple[list[Points], Tensor]:
    """A block of nodes for each draw and part, with each one's log share of that draw's integral."""
    dtype, d, split = likelihood.dtype, likelihood.dimensions, _has_offsets(likelihood)
    nodes, spare = spread_nodes(populations.count * block, d, likelihood.device)
    nodes, parts = Rule(nodes.nodes.view(d, -1, block), nodes.log_weights.view(-1, block)), []
    for i, gaussian in enumerate(populations.whole):
        joint, evidence = likelihood.condition(gaussian)
        _, x, log_weight = place_nodes(joint.tail(d), site, nodes, dtype)
        factor = likelihood.log_factor_of_draws(x, populations.local, split=split)
        log_weight += factor[0] if split else factor
        if isinstance(evidence, Tensor):
            log_weight += evidence[..., None].to(dtype)
        if populations.log_weights:
            log_weight += populations.log_weights[i][:, None].to(dtype)
        parts.append(Points(x, joint, log_weight, factor[1] - factor[0] if split else factor))
    return parts, spare.view(-1, block)


def _summarise(likelihood: ShearLikelihood, site: Site, populations: Populations, block: int) -> Tensor:
    """The `columns`, and the effective number of nodes for a draw. Blocks under `_BLOCK` are pooled."""
    draws = populations.count

    def work(rows: slice) -> Tensor:
        part = likelihood.select(rows)
        parts, spare = weigh(part, site.select(rows), populations, block)
        weights = torch.cat([points.log_weight for points in parts], 2)
        weights = (
            weights.softmax(2) / draws if block >= _BLOCK else weights.flatten(1).softmax(1).view_as(weights)
        )
        effective = 1 / (weights.square().sum((1, 2)) * (draws if block >= _BLOCK else 1))
        return torch.cat([tabulate(part, parts, weights, spare), effective[:, None]], 1)

    cost = 2 * draws * block * len(populations.whole)
    return torch.cat(list(each_chunk(work, len(likelihood), cost, likelihood.device)))


def summarise(
    likelihood: ShearLikelihood, site: Site, populations: Populations, sample: int = 0
) -> tuple[Tensor, float]:
    """The `columns` of every cluster, and the fewest effective nodes that any has for one draw.

    In a large ``sample`` no cluster tells the draws apart, so they are pooled, with few nodes each. Clusters
    whose weight falls on few nodes, such as those with a bin on the critical curve, get more.
    """
    populations = populations.to(likelihood.device)
    block = _BLOCK * max(_FEWEST_DRAWS // populations.count, 1)
    if sample >= _POOLED_FROM:
        lean = sample >= _LEAN_FROM or likelihood.mixed
        block = max((2 if lean else 16) * _BLOCK // populations.count, 8)
    result, finer = _summarise(likelihood.at_level(1), site, populations, block), likelihood.at_level(3)
    again, block = ~(result[:, -1] >= _ENOUGH), max(block, _BLOCK // 2)
    if likelihood.mixed:
        again |= likelihood.signal_to_noise() > _SHARP
    while block * _FEWEST_DRAWS < _MOST_NODES and len(index := again.nonzero()[:, 0]):
        block *= 2 if block <= _BLOCK else 4
        stride = math.ceil(populations.count / max(2**15 // block, _FEWEST_DRAWS))
        result[index] = _summarise(
            finer.select(index),
            site.select(index),
            populations.select(slice(stride // 2, None, stride)),
            block,
        )
        again = ~(result[:, -1] >= _ENOUGH)
    return result[:, :-1].cpu(), float(result[:, -1].nan_to_num(0).min())
