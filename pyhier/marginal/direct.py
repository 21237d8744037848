"""Z_i by quadrature of the lens model itself: right at any population, and the truth for the caches.

Each pair of a cluster and a population is first integrated on the nodes that the cluster's stand-in gives.
That suffices unless the population is far from the one that the stand-in was matched to. The likelihood is
then no longer like its stand-in: it levels off towards no lens, and has a cliff at the critical curve. Such
pairs are found by `out_of_range`, and integrated on frames that move until they sit on the integrand.

There are three of those frames, since the integrand may peak under the population, at the likelihood's own
peak, or between them. They share it out in proportion to their densities q_f:

    Int F(u) du = sum_f Int q_f(u) F(u) / (q_1 + q_2 + q_3)(u) du.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.marginal.clusters import Clusters
from pyhier.marginal.hidden import node_count
from pyhier.marginal.nodes import moments, rule_for, weigh
from pyhier.marginal.placement import Placement
from pyhier.marginal.rules import Rule
from pyhier.population.draws import PopulationDraws
from pyhier.population.gaussian import Gaussian, identity
from pyhier.runtime.chunks import in_chunks

# The range of a stand-in: how far the log integral may fall from where it was matched, by how much the
# stand-in may mispredict it, and the largest mean wiggle. The rule's error is then a few per cent at most.
_DEEPEST, _MOST_UNLIKE, _ROUGHEST = 8.0, 0.7, 0.85
_WIDE = 1.6  # a scatter in ln M or ln c
_NEGLIGIBLE = 12.0  # a part of a mixture this far below another, in ln Z, need not be right

_LEVELS = (1, 2, 1, 2, 3, 2, 3, 4, 3, 4, 5)  # of the moving frames, round by round: the budget
_TOLERANCE = 0.005  # on a pair's ln Z: this much, plus this share of its fall below a typical good fit
_SCAN = 13  # points along each side of the search for the third frame


def out_of_range(
    prior: Gaussian, log_integral: Tensor, log_ratio: Tensor, mean_wiggles: Tensor, placement: Placement
) -> Tensor:
    """Flags for the integrals that nodes from a stand-in cannot be trusted with. A NaN is flagged.

    ``log_ratio`` is that of the integral to the stand-in's own.
    """
    near = log_integral > placement.log_integral - _DEEPEST
    alike = (log_ratio - placement.log_ratio).abs() < _MOST_UNLIKE
    # A very wide population reaches the likelihood's cliffs, where the same wiggle hides a larger error.
    variance = prior.root.detach().square().sum(1).amax(0)
    smooth = mean_wiggles.abs().amax(0) * (variance / _WIDE**2).clamp(1, 3) < _ROUGHEST
    return ~(near & alike & smooth)


def _scan(clusters: Clusters, prior: Gaussian, radius: Tensor, ln_mass: Tensor) -> Gaussian:
    """A frame on the best of some points, in units of the prior.

    They are a square grid of half-width ``radius`` about its mean, and its likeliest haloes near ``ln_mass``.
    """
    steps = torch.linspace(-1, 1, _SCAN, dtype=radius.dtype, device=radius.device)[:, None]
    grid = [steps[:, None] * radius, steps[None] * radius, torch.zeros_like(radius)][: len(prior.names)]
    mass_sd = prior.variance(prior.names[0]).sqrt()
    along_mass = ((ln_mass + 3 * steps - prior.mean[0]) / mass_sd).nan_to_num(0, 0, 0).clamp(-1e3, 1e3)
    line = [along_mass[None] * (loading / mass_sd).nan_to_num(0) for loading in prior.root[0]]

    heights, points = [], []
    for u in (grid, line):
        heights.append((clusters.log_factor(prior.points(u)) - sum(x**2 for x in u) / 2).flatten(0, 1))
        points.append(torch.stack(torch.broadcast_tensors(*u)).flatten(1, 2))
    best = torch.cat(heights).argmax(0)
    mean = torch.cat(points, 1).gather(1, best.expand(len(grid), 1, -1))[:, 0]
    width = torch.where(best < _SCAN**2, radius / _SCAN, (3 / _SCAN / mass_sd).clamp(max=1))
    return Gaussian(
        prior.names, mean, identity(len(grid), mean) * torch.stack([width, width, width**0][: len(grid)])
    )


def _weigh_frames(clusters: Clusters, prior: Gaussian, frames: Gaussian, rule: Rule) -> Tensor:
    """The log of each node's share of the integral, (K, F, n), for F frames with a batch of shape (F, n)."""
    count, size = frames.mean.shape[1:]
    copies = torch.arange(size, device=clusters.device).repeat(count)
    at_once = frames.map(lambda field: field.flatten(-2))
    log_shares = weigh(clusters.select(copies), prior.select(copies), at_once, rule)
    log_shares = log_shares.view(*rule.log_volumes.shape[:2], count, size)

    # Each frame's log density at the nodes of every frame: the axes are (M, R, at whose nodes, whose, n).
    own, others = (frames.map(lambda field, axis=axis: field.unsqueeze(axis)) for axis in (-2, -3))  # type: ignore[misc]
    seen = own.relative_to(others).map(lambda field: field.to(log_shares.dtype))
    log_density = seen.log_det_root()
    for xi in reversed(seen.points([axis[..., None, None] for axis in rule.nodes])):
        log_density = torch.addcmul(log_density, xi, xi, value=-0.5)
    log_own = log_density.diagonal(0, 2, 3).mT
    return (log_shares + (log_own - log_density.logsumexp(3))).flatten(0, 1)


def _moved(frames: Gaussian, log_shares: Tensor, rule: Rule) -> Gaussian:
    """Each frame on the moments of its share. One that has far to go stretches along its way."""
    mean, covariance = (
        field.unflatten(-1, log_shares.shape[1:]) for field in moments(log_shares.flatten(1), rule)
    )
    covariance = 0.9 * covariance + 0.1 * identity(len(mean), mean) + 0.3 * mean[:, None] * mean
    return Gaussian.from_covariance(frames.names, mean, covariance).within(frames)


def _on_moving_frames(
    clusters: Clusters, prior: Gaussian, first: Gaussian, estimate: Tensor, ln_mass: Tensor
) -> tuple[Tensor, Gaussian]:
    """The log integrals, and one frame on each whole posterior, from a first frame and its estimate.

    ``ln_mass`` is where each cluster's stand-in lies.
    """
    with torch.no_grad():
        # The factor is hardly above 1, so nothing farther out than this can beat what has been found.
        under_prior = clusters.log_factor(list(prior.mean))[0, 0].double()
        radius = (-2 * torch.fmax(estimate, under_prior)).nan_to_num(0).clamp(16, 1e6).sqrt()
        starts = (
            first,
            Gaussian.standard(first),
            _scan(clusters.at_level(0), prior.map(Tensor.detach), radius, ln_mass),
        )
        frames = Gaussian.stack(starts).map(Tensor.detach)

    result, whole = torch.zeros_like(radius), first.map(lambda field: field.detach().clone())
    active = torch.arange(len(clusters), device=clusters.device)
    previous = torch.full_like(frames.mean[0], -torch.inf)
    for level in _LEVELS:
        rule = rule_for(clusters, level)

        def work(rows: slice, rule: Rule = rule, index: Tensor = active, frames: Gaussian = frames) -> Tensor:
            """Each frame's log integral and its next mean and root, as rows."""
            own = frames.map(lambda field: field[..., rows])
            log_shares = _weigh_frames(clusters.select(index[rows]), prior.select(index[rows]), own, rule)
            moved = _moved(own, log_shares, rule)
            return torch.cat([log_shares.logsumexp(0).double()[None], moved.mean, moved.root.flatten(0, 1)])

        size = len(first.names)
        found = in_chunks(work, len(active), 9 * rule.size, clusters.device, -1)
        result = result.index_put((active,), found[0].logsumexp(0))
        found = found.detach()
        by_frame, total = found[0], found[0].logsumexp(0)
        frames = Gaussian(first.names, found[1 : 1 + size], found[1 + size :].unflatten(0, (size, size)))
        whole.mean[:, active], whole.root[:, :, active] = frames.pooled(by_frame.softmax(0))[1:]

        tolerance = _TOLERANCE * (1 + (-total - clusters.shear.bin_counts[active]).clamp(min=0))
        gain = by_frame - previous
        could_matter = (gain > 1) & (by_frame + 3 * gain > total + tolerance.log().clamp(max=0))
        unsettled = ((total - previous.logsumexp(0)).abs() > tolerance) | could_matter.any(0)
        active, previous = active[unsettled], by_frame[:, unsettled]
        frames = frames.map(lambda field, kept=unsettled: field[..., kept])  # type: ignore[misc]
        if not len(active):
            break
    return result, whole


def integrate(
    clusters: Clusters, placement: Placement, draws: PopulationDraws, level: int
) -> tuple[Tensor, list[Gaussian]]:
    """ln Z_i of n clusters, each under its own one of n draws, and the frames that each part needed."""
    clusters, rule = clusters.at(draws.nuisance).at_level(level), rule_for(clusters, level)
    priors, log_densities = zip(
        *(clusters.condition(draws.part(k)) for k in range(len(draws.log_weights))), strict=True
    )
    log_rest = torch.stack(
        [weight + density for weight, density in zip(draws.log_weights, log_densities, strict=True)]
    )
    updated = [prior.map(Tensor.detach).update(placement.stand_in) for prior in priors]
    frames, log_predicted = [frame for frame, _ in updated], torch.stack([value for _, value in updated])
    parts = [clusters.under(draws.part(k)) for k in range(len(priors))]
    log_shares = torch.stack([weigh(*each, rule) for each in zip(parts, priors, frames, strict=True)])
    log_integrals = log_shares.logsumexp(1)
    wiggles = (rule.wiggles @ (log_shares - log_integrals[:, None]).detach().exp()).transpose(0, 1)
    log_integrals = log_integrals.double()

    prior = Gaussian.stack(priors)
    outside = out_of_range(prior, log_integrals, log_integrals - log_predicted, wiggles, placement)
    needed = that_matter(outside, log_integrals + log_rest)
    for k, index in enumerate(flags.nonzero()[:, 0] for flags in needed):
        if len(index):
            start = (
                frames[k].select(index),
                log_integrals[k, index].detach(),
                placement.stand_in.centre[0, index],
            )
            values, found = _on_moving_frames(parts[k].select(index), priors[k].select(index), *start)
            log_integrals = log_integrals.index_put((torch.full_like(index, k), index), values)
            frames[k] = Gaussian(found.names, *(frames[k][i].index_copy(-1, index, found[i]) for i in (1, 2)))
    return (log_integrals + log_rest).logsumexp(0), frames


def that_matter(outside: Tensor, log_terms: Tensor) -> Tensor:
    """Of the flagged parts of a mixture, (K, ...), all but those far below one that is in range."""
    if len(outside) == 1:
        return outside
    best = log_terms.detach().masked_fill(outside, -torch.inf).amax(0)
    return outside & ~(log_terms < best - _NEGLIGIBLE)


class Pairs(NamedTuple):
    """Pairs of a cluster and a draw, by their positions, each with the level of its rule."""

    cluster: Tensor
    draw: Tensor
    level: Tensor


def log_evidence(clusters: Clusters, placement: Placement, draws: PopulationDraws, pairs: Pairs) -> Tensor:
    """ln Z_i of each pair, in float64."""

    def work(chosen: Tensor, level: int, rows: slice) -> Tensor:
        cluster, draw = pairs.cluster[chosen[rows]], pairs.draw[chosen[rows]]
        return integrate(clusters.select(cluster), placement.select(cluster), draws.select(draw), level)[0]

    result = torch.zeros(len(pairs.level), dtype=torch.float64, device=clusters.device)
    for level in pairs.level.unique().tolist():
        chosen, cost = (pairs.level == level).nonzero()[:, 0], 2 * rule_for(clusters, level).size
        cost *= node_count(clusters.hidden_factors, level)
        values = in_chunks(partial(work, chosen, level), len(chosen), cost, clusters.device)
        result = result.index_put((chosen,), values)
    return result
