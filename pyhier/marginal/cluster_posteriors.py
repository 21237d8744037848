"""Each cluster's own posterior, averaged over draws of the population.

    p(x | all data) = mean over draws of prior_i(x | theta) factor_i(x) / Z_i(theta)

Each draw gets a block of quasi-random nodes that follow it. The nodes have heavier tails than a Gaussian,
and unlike a product rule they project densely onto every axis, which quantiles need. Other mass definitions,
and the halo mass behind a lensing mass, are found node by node.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.lensing.masses import convert
from pyhier.marginal import direct
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.hidden import hidden_nodes
from pyhier.marginal.integrator import FIRST_LEVEL
from pyhier.marginal.nodes import place
from pyhier.marginal.placement import PRECISE, Placement
from pyhier.marginal.rules import Rule
from pyhier.population.draws import HALO_MASS, LENSING_MASS, PopulationDraws
from pyhier.population.gaussian import Gaussian
from pyhier.quantiles import QUANTILES
from pyhier.runtime.chunks import in_chunks

COLUMNS = (
    *(f"{name}_{kind}" for name in ("lnM", "lnc") for kind in ("mean", "sd", *QUANTILES)),
    "rho_lnM_lnc",
)
FEWEST_NODES = 50  # effective ones for each draw, behind a row that is trusted
_BINS, _SPAN = 80, 4.0  # the histogram for quantiles covers the mean +- 4 sd
_BLOCK, _FEWEST_DRAWS = 128, 4
_MASSES = 4  # at each scale radius of a block, which share the costly part of the forward model
_MOST_NODES = 2**18  # of one cluster
_POOLED_FROM = 1000  # clusters, of which no single one can tell the draws apart
_WORK = 2**21  # nodes x clusters that a small catalogue can have for the asking
_OFFSET_LEVELS = (2, 4)  # of the grid of unknown offsets: at first, and for a cluster that needs more


class WeightedNodes(NamedTuple):
    """K nodes for each of S draws of n clusters. Each tensor is (K, S, n)."""

    x: list[Tensor]  # the latent variables
    log_weight: Tensor  # of the node's share of that draw's Z_i
    hidden: dict[str, tuple[Tensor, Tensor]]  # the mean and variance of each other variable, given the node
    log_centred: Tensor | None  # the probability that the halo is centred, if the model has offsets
    spare: Tensor  # (K, S, 1), a standard normal for each node


def draws_for(count: int) -> int:
    """The fewest draws of the population that each cluster gets. A larger sample pins its population down."""
    return 2 ** min(max(int(math.log2(_WORK / _BLOCK / count)), 4), 8)


def columns(clusters: Clusters) -> list[str]:
    """The rows of `summarise`: `COLUMNS` for each mass definition, as in "500c lnM_mean", and any others."""
    names = [
        f"{definition} {column}" for definition in clusters.shear.geometry.definitions for column in COLUMNS
    ]
    names += [f"{name}_{kind}" for name in clusters.measurements.observables for kind in ("mean", "sd")]
    return names + ["p_miscentred"] * (clusters.shear.offset_count > 1)


@cache
def spread_nodes(
    masses: int, sizes: int, draws: int, dimensions: int, dtype: torch.dtype, device: torch.device
) -> tuple[Rule, Tensor]:
    """Nodes (M, R, S, 1) that are evenly spread for each draw and for all together, and a spare normal each.

    Every scale radius has its own evenly spaced masses.
    """
    count = sizes * draws
    engine = torch.quasirandom.SobolEngine(dimensions + 1, scramble=True, seed=1)
    uniform = ((engine.draw(count, dtype=torch.float64).T * count).floor() + 0.5) / count
    mass, *others, spare = uniform.view(-1, 1, draws, sizes, 1).transpose(2, 3).contiguous()
    strata = torch.arange(masses).view(-1, 1, 1, 1)
    mass, spare = (strata + mass) / masses, (spare + strata / masses) % 1
    *normals, spare = (torch.special.ndtri(x).to(device, dtype) for x in (mass, *others, spare))
    nodes = [1.05 * (normal + normal**3 / 15) for normal in normals]
    log_volumes = sum((x**2 / 2 + (1.05 * (1 + x**2 / 5)).log() for x in normals), spare.new_zeros(()))
    return Rule(nodes, log_volumes - math.log(masses * sizes), *[spare[:0]] * 3), spare.flatten(0, 1)


def _quantiles(x: Tensor, weights: Tensor) -> Tensor:
    """Of standardised values (K, n), from a histogram, which spares sorting a million clusters' nodes."""
    width = 2 * _SPAN / _BINS
    cell = ((x + _SPAN) / width).nan_to_num().clamp(0, _BINS - 1).long()
    mass = weights.new_zeros(_BINS, x.shape[1]).scatter_add_(0, cell, weights).T
    below = mass.cumsum(1).contiguous()
    levels = x.new_tensor(list(QUANTILES.values())).expand(len(below), -1).contiguous()
    cell = torch.searchsorted(below, levels).clamp(max=_BINS - 1)
    return ((cell + 1 - (below.gather(1, cell) - levels) / mass.gather(1, cell)) * width - _SPAN).T


def _moments(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of weighted values (K, n): the mean, the variance, and x less its mean."""
    origin = x[0]
    x = x - origin
    offset = (x * weights).sum(0)
    x = x - offset
    return origin + offset, (x * x * weights).sum(0), x


def describe(ln_mass: Tensor, ln_c: Tensor, weights: Tensor) -> Tensor:
    """The `COLUMNS` of weighted points (K, n), as rows. Each cluster's weights sum to one."""
    rows, standard = [], []
    for x in (ln_mass, ln_c):
        mean, variance, x = _moments(x, weights)
        sd = variance.sqrt().clamp(min=1e-12)
        standard.append(x / sd)
        rows += [mean, sd, *(mean + sd * _quantiles(standard[-1], weights))]
    return torch.stack([*rows, (standard[0] * standard[1] * weights).sum(0)])


def halo_masses(nodes: WeightedNodes, spare: Tensor | None = None) -> Tensor:
    """ln M of the halo at each node: a draw given the lensing mass, where the two differ."""
    if HALO_MASS not in nodes.hidden:
        return nodes.x[0]
    mean, variance = nodes.hidden[HALO_MASS]
    return mean + variance.sqrt() * (nodes.spare if spare is None else spare)


def tabulate(clusters: Clusters, nodes: WeightedNodes, weights: Tensor) -> Tensor:
    """The `columns` as rows, for weights (K, S, n) that sum to one for each cluster."""

    def flat(values: Tensor) -> Tensor:
        return values.expand_as(nodes.log_weight).flatten(0, 1).to(weights.dtype)

    weights, shear, haloes = weights.flatten(0, 1), clusters.shear, clusters.haloes(nodes.x)
    ln_mass, ln_c = flat(halo_masses(nodes)), flat(haloes.ln_c)
    rows = [describe(ln_mass, ln_c, weights)]
    if len(shear.geometry.definitions) > 1:
        ln1pz = clusters.measurements.ln1pz if haloes.ln1pz is None else flat(haloes.ln1pz)
        for ratio in shear.geometry.density_ratios(ln1pz):
            rows.append(describe(*convert(shear.profile, ln_mass, ln_c, ratio.to(ln_c.dtype)), weights))
    for name in clusters.measurements.observables:
        means, variances = map(flat, nodes.hidden[name])
        mean, variance, _ = _moments(means, weights)
        rows.append(torch.stack([mean, (variance + (variances * weights).sum(0)).sqrt()]))
    if nodes.log_centred is not None:
        rows.append((flat(nodes.log_centred).expm1() * weights).sum(0, keepdim=True).abs().clamp(max=1))
    return torch.cat(rows).double()


def log_factors(clusters: Clusters, x: list[Tensor], nuisance: Tensor) -> tuple[Tensor, Tensor | None]:
    """`Clusters.log_factor` at points (M, R, S, n), each under its own draw, and the log of being centred.

    Both results are (M R, S, n).
    """
    shape = (-1, *x[0].shape[2:])
    # Each pair of a draw and a cluster can be a cluster of its own. Operations along few clusters are slow.
    if len(nuisance) or shape[2] < _BLOCK:
        clusters = clusters.select(torch.arange(shape[2], device=clusters.device).repeat(shape[1]))
        clusters = clusters.at(nuisance.repeat_interleave(shape[2], -1))
    x = [value.reshape(len(value), -1, len(clusters)) for value in x]
    if clusters.shear.offset_count == 1:
        return clusters.log_factor(x).view(shape), None
    value, log_centred = clusters.shear.log_prob_and_centred(clusters.haloes(x))
    others = clusters.log_other_factors(x)
    return (value if others is None else value + others).view(shape), log_centred.view(shape)


def hidden_variables(
    clusters: Clusters, joint: Gaussian, u: list[Tensor]
) -> tuple[dict[str, tuple[Tensor, Tensor]], Tensor | float]:
    """The mean and variance of the halo mass and the observables, and the log of any `hidden` factors.

    They are given the latent variables, whose values in units of the prior are u.
    """
    count, factors = len(joint.names) - len(u), clusters.hidden_factors
    if not count:
        return {}, 0.0
    gaussian, zero = count - len(factors), u[0].new_zeros(())
    variances = joint.root[:count, :gaussian].square().sum(1)
    if not factors:
        means = joint.points([*[zero] * count, *u])
        return {joint.names[i]: (means[i], variances[i].expand_as(means[i])) for i in range(count)}, 0.0
    nodes = hidden_nodes(factors, joint, u, clusters.shear.level)
    weights, moments = nodes.log_weight.softmax(0).nan_to_num(0), {}
    for name, values, own in zip(
        joint.names, joint.points([*[zero] * gaussian, *nodes.normals, *u]), variances, strict=False
    ):
        mean, variance, _ = _moments(values.expand_as(weights), weights)
        moments[name] = mean, variance + own
    return moments, nodes.log_weight.logsumexp(0)


def joined(parts: list[WeightedNodes]) -> WeightedNodes:
    """The nodes of all the parts of a mixture, one after another along the first axis."""
    if len(parts) == 1:
        return parts[0]
    x, log_weight, hidden, log_centred, spare = zip(*parts, strict=True)
    return WeightedNodes(
        [torch.cat(values) for values in zip(*x, strict=True)],
        torch.cat(log_weight),
        {name: tuple(torch.cat([part[name][i] for part in hidden]) for i in (0, 1)) for name in hidden[0]},  # type: ignore[misc]
        None if log_centred[0] is None else torch.cat(log_centred),
        torch.cat(spare),
    )


def _weigh(
    clusters: Clusters, placement: Placement, draws: PopulationDraws, block: int, careful: bool
) -> WeightedNodes:
    """A block of nodes for each draw and part. If ``careful``, far draws get frames of their own."""
    count, shear, block = len(clusters), clusters.shear, max(block, _MASSES)
    rule, spare = spread_nodes(
        _MASSES, block // _MASSES, draws.size, len(clusters.latents), shear.dtype, clusters.device
    )
    index = torch.arange(count, device=clusters.device)
    frames = None
    if careful:
        cluster, draw = (
            index.repeat(draws.size),
            torch.arange(draws.size, device=index.device).repeat_interleave(count),
        )
        frames = direct.integrate(
            clusters.select(cluster), placement.select(cluster), draws.select(draw), FIRST_LEVEL
        )[1]

    parts = []
    for k, log_weight in enumerate(draws.log_weights):
        population = draws.part(k).map(lambda field: field[..., None])
        joint, log_density = clusters.measurements.select(index[None]).condition(population)
        prior = joint.from_name(LENSING_MASS)
        if frames is None:
            frame = placement.select(index[None]).frame(prior)
        else:
            frame = frames[k].map(lambda field: field.unflatten(-1, (-1, count)))
        nodes = place(prior, frame, rule)
        log_factor, log_centred = log_factors(clusters, nodes.x, draws.nuisance)
        log_rest = (log_weight[:, None] + log_density).to(shear.dtype)
        x, u = ([value.expand_as(nodes.log_weight).flatten(0, 1) for value in each] for each in nodes[:2])
        hidden, log_hidden = hidden_variables(clusters, joint.map(lambda field: field.to(shear.dtype)), u)
        log_weights = nodes.log_weight.flatten(0, 1) + log_factor + log_rest + log_hidden
        parts.append(WeightedNodes(x, log_weights, hidden, log_centred, spare))
    return joined(parts)


@torch.no_grad()
def resolve(
    clusters: Clusters,
    placement: Placement,
    draws: PopulationDraws,
    block: int,
    enough: float,
    reduce: Callable[[Tensor, WeightedNodes], Tensor],
    *,
    thin: bool = False,
) -> Tensor:
    """Rows of results, (any, N), which ``reduce`` makes from some clusters' positions and their nodes.

    The last row is an effective number of nodes. Each draw gets a ``block`` of nodes, and more for any
    cluster where that number is not ``enough``. To afford them, the draws may be ``thin``ned.
    """
    draws, index = draws.to(clusters.device), torch.arange(len(clusters), device=clusters.device)

    def reduced(index: Tensor, draws: PopulationDraws, block: int, careful: bool) -> Tensor:
        def work(rows: slice) -> Tensor:
            part = clusters.select(index[rows]).at_level(_OFFSET_LEVELS[careful])
            return reduce(index[rows], _weigh(part, placement.select(index[rows]), draws, block, careful))

        return in_chunks(work, len(index), 4 * block * draws.log_weights.numel(), clusters.device, -1)

    result = reduced(index, draws, block, careful=False)
    again = ~(result[-1] >= enough)
    if clusters.shear.unknown_offsets:  # a precise profile tells close offsets apart
        again |= clusters.shear.signal_to_noise() > PRECISE + 0.5
    while again.any() and 2 * block * (_FEWEST_DRAWS if thin else draws.size) <= _MOST_NODES:
        block = max(2 * block, _BLOCK if thin else 0) * (1 if block < 2 * _BLOCK else 2)
        stride = math.ceil(draws.size / max(2**15 // block, _FEWEST_DRAWS)) if thin else 1
        result[:, again] = reduced(
            index[again], draws.select(slice(stride // 2, None, stride)), block, careful=True
        )
        again = ~(result[-1] >= enough)
    return result


def by_evidence(clusters: Clusters, nodes: WeightedNodes) -> Tensor:
    """The `columns` when each draw counts by its Z_i, then the effective numbers of draws and of nodes."""
    weights = nodes.log_weight.flatten(0, 1).softmax(0).view_as(nodes.log_weight)
    effective = 1 / torch.stack([weights.sum(0).square().sum(0), weights.square().sum((0, 1))])
    return torch.cat([tabulate(clusters, nodes, weights), effective])


def summarise(
    clusters: Clusters, placement: Placement, draws: PopulationDraws, sample: int = 0
) -> tuple[Tensor, float]:
    """The `columns` of every cluster as rows, and the fewest effective nodes that any has for one draw.

    The draws count evenly. In a large ``sample`` they do so by themselves, and can share their nodes.
    """
    block = _BLOCK * max(_FEWEST_DRAWS // draws.size, 1)
    if sample >= _POOLED_FROM:
        affordable = sample * clusters.shear.offset_count < 3 * _POOLED_FROM
        block = max((16 if affordable else 2) * _BLOCK // draws.size, 8)

    def reduce(index: Tensor, nodes: WeightedNodes) -> Tensor:
        part, (size, count, _) = clusters.select(index), nodes.log_weight.shape
        if size < _BLOCK * len(draws.log_weights):
            rows = by_evidence(part, nodes)
            return torch.cat([rows[:-2], rows[-1:]])
        weights = nodes.log_weight.softmax(0) / count
        return torch.cat([tabulate(part, nodes, weights), 1 / (count * weights.square().sum((0, 1)))[None]])

    result = resolve(clusters, placement, draws, block, 1.1 * FEWEST_NODES, reduce, thin=True)
    return result[:-1].cpu(), float(result[-1].nan_to_num(0).min())
