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
from pyhier.marginal.nodes import moments, place, rule_for, weigh
from pyhier.marginal.placement import Placement
from pyhier.marginal.rules import Rule
from pyhier.population.draws import PopulationDraws
from pyhier.population.gaussian import Gaussian, identity
from pyhier.runtime.chunks import in_chunks

# The range of a stand-in: how far the log integral may fall from where it was matched, and the largest mean
# wiggle. The rule's error is then a few per cent at most.
_DEEPEST, _ROUGHEST = 8.0, 0.6
_NEGLIGIBLE = 12.0  # a part of a mixture this far below another, in ln Z, need not be right

_LEVELS = (1, 2, 1, 2, 3, 2, 3, 4, 3, 4, 5)  # of the moving frames, round by round: the budget
_TOLERANCE = 0.005  # on a pair's ln Z: this much, plus this share of its fall below a typical good fit
_SCAN = 13  # points along each side of the search for the third frame


def out_of_range(log_integral: Tensor, mean_wiggles: Tensor, placement: Placement) -> Tensor:
    """Flags for the integrals that nodes from a stand-in cannot be trusted with. A NaN is flagged."""
    return ~((log_integral > placement.log_integral - _DEEPEST) & (mean_wiggles.abs().amax(0) < _ROUGHEST))


def _scan(clusters: Clusters, prior: Gaussian, radius: Tensor) -> Gaussian:
    """A frame on the best cell of a square grid about the prior's mean, of half-width ``radius``."""
    line = torch.linspace(-1, 1, _SCAN, dtype=radius.dtype, device=radius.device)[:, None] * radius
    u = [line[:, None], line[None], torch.zeros_like(radius)][: len(prior.names)]
    height = clusters.log_factor(prior.points(u)) - (u[0] ** 2 + u[1] ** 2) / 2
    best = height.flatten(0, 1).argmax(0, keepdim=True)
    mean = torch.stack([line.gather(0, best // _SCAN)[0], line.gather(0, best % _SCAN)[0], *u[2:]])
    widths = torch.stack([radius / _SCAN, radius / _SCAN, *(1 + zero for zero in u[2:])])
    return Gaussian(prior.names, mean, identity(len(u), mean) * widths)


def _weigh_frames(clusters: Clusters, prior: Gaussian, frames: Gaussian, rule: Rule) -> Tensor:
    """The log of each node's share of the integral, (K, F, n), for F frames with a batch of shape (F, n)."""
    count, size = frames.mean.shape[1:]
    copies = torch.arange(size, device=clusters.device).repeat(count)
    nodes = place(prior.select(copies), frames.map(lambda field: field.flatten(-2)), rule)
    log_shares = (nodes.log_weight + clusters.select(copies).log_factor(nodes.x)).unflatten(-1, (count, size))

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
    clusters: Clusters, prior: Gaussian, first: Gaussian, estimate: Tensor
) -> tuple[Tensor, Gaussian]:
    """The log integrals, and one frame on each whole posterior, from a first frame and its estimate."""
    with torch.no_grad():
        # The factor is hardly above 1, so nothing farther out than this can beat what has been found.
        under_prior = clusters.log_factor(list(prior.mean))[0, 0].double()
        radius = (-2 * torch.fmax(estimate, under_prior)).nan_to_num(0).clamp(16, 1e6).sqrt()
        starts = first, Gaussian.standard(first), _scan(clusters, prior.map(Tensor.detach), radius)
        frames = Gaussian(first.names, *(torch.stack([s[i].detach() for s in starts], -2) for i in (1, 2)))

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
    frames = [placement.frame(prior.map(Tensor.detach)) for prior in priors]
    log_shares = torch.stack([weigh(clusters, *pair, rule) for pair in zip(priors, frames, strict=True)])
    log_integrals = log_shares.logsumexp(1)
    wiggles = (rule.wiggles @ (log_shares - log_integrals[:, None]).detach().exp()).transpose(0, 1)
    log_integrals = log_integrals.double()

    needed = that_matter(out_of_range(log_integrals, wiggles, placement), log_integrals + log_rest)
    for k, index in enumerate(flags.nonzero()[:, 0] for flags in needed):
        if len(index):
            start = frames[k].select(index), log_integrals[k, index].detach()
            values, found = _on_moving_frames(clusters.select(index), priors[k].select(index), *start)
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
        values = in_chunks(partial(work, chosen, level), len(chosen), cost, clusters.device)
        result = result.index_put((chosen,), values)
    return result
