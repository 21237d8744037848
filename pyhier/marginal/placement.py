"""Where each cluster's posterior lies, so that nodes can be put there.

Each likelihood gets a Gaussian stand-in: the factor which, times the cluster's prior, has the mean and
covariance of its posterior. Times any nearby population's prior, it then gives the frame for that
population's nodes. A stand-in of the wrong shape costs only a finer rule. One on the wrong peak would give
a wrong answer, so `look_again` searches afresh for the clusters that fit badly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.marginal.clusters import Clusters
from pyhier.marginal.nodes import moments, rule_for, weigh
from pyhier.marginal.peaks import find_peaks, poor_fit
from pyhier.population.draws import PopulationDraws
from pyhier.population.gaussian import Gaussian, GaussianFactor, dot, eigh, identity, matmul, solve_upper
from pyhier.runtime.chunks import each_chunk

PRECISE = 4.0  # above this signal-to-noise, nodes spread over the population can miss a likelihood
_SEPARATE = 5.0  # sd between two peaks, beyond which nodes about one do not reach the other
_LEVEL = 1
_MOST_ROUNDS = 10


class Placement(NamedTuple):
    """The stand-ins of n clusters, and the log of each integral under the population that they match."""

    stand_in: GaussianFactor
    log_integral: Tensor
    log_ratio: Tensor  # of that integral to the stand-in's own

    @classmethod
    def of_tensors(cls, tensors: list[Tensor]) -> "Placement":
        return cls(GaussianFactor(*tensors[:3]), *tensors[3:])

    def tensors(self) -> list[Tensor]:
        return [*self.stand_in, self.log_integral, self.log_ratio]

    def select(self, index: Tensor | slice) -> "Placement":
        return Placement(self.stand_in.select(index), self.log_integral[index], self.log_ratio[index])

    def copy(self) -> "Placement":
        return Placement.of_tensors([field.clone() for field in self.tensors()])

    def assign(self, index: Tensor, new: "Placement") -> None:
        for field, value in zip(self.tensors(), new.tensors(), strict=True):
            field[..., index] = value

    def frame(self, prior: Gaussian) -> Gaussian:
        """Where the nodes go under any prior, in that prior's units."""
        return prior.update(self.stand_in)[0]


def _stand_in(prior: Gaussian, posterior: Gaussian) -> GaussianFactor:
    """The factor that turns a prior into a posterior, given in its units, but never widens it."""
    variances, axes = eigh(posterior.covariance)
    gain = (1 / variances.clamp(min=1e-14) - 1).clamp(min=0)
    inverse = solve_upper(prior.root, identity(len(prior.names), prior.mean)).transpose(0, 1)
    axes = matmul(inverse, axes)
    centre = prior.mean + dot(prior.root, posterior.mean)
    return GaussianFactor(centre, dot(inverse, posterior.mean), matmul(axes * gain, axes.transpose(0, 1)))


def _match_moments(clusters: Clusters, population: Gaussian, old: Placement) -> tuple[Placement, Tensor]:
    """Better stand-ins, and flags for those that are still far from the old ones."""
    prior, rule = clusters.prior(population), rule_for(clusters, _LEVEL)
    frame = old.frame(prior)
    log_shares = weigh(clusters.at_level(_LEVEL).under(population), prior, frame, rule)
    mean, covariance = moments(log_shares, rule)
    # The tenth kept from the old frame stops one heavy node from collapsing the new one.
    unit = identity(len(mean), mean)
    matched = Gaussian.from_covariance(prior.names, mean, 0.9 * covariance + 0.1 * unit).within(frame)
    stand_in, log_integral = _stand_in(prior, matched), log_shares.logsumexp(0).double()
    new_frame, log_own_integral = prior.update(stand_in)
    new, change = (
        Placement(stand_in, log_integral, log_integral - log_own_integral),
        new_frame.relative_to(frame),
    )
    return new, (change.mean.abs().amax(0) > 0.4) | ((change.root - unit).abs().amax((0, 1)) > 0.2)


@torch.no_grad()
def match(clusters: Clusters, population: PopulationDraws, start: Placement) -> Placement:
    """Match the stand-ins to the posteriors under one population."""
    clusters, gaussian, placement = clusters.at(population.nuisance), population.overall(), start.copy()
    active = torch.arange(len(clusters), device=clusters.device)

    def work(rows: slice) -> Tensor:
        index = active[rows]
        new, unsettled = _match_moments(clusters.select(index), gaussian, placement.select(index))
        placement.assign(index, new)
        return index[unsettled]

    for _ in range(_MOST_ROUNDS):
        if len(active):
            cost = 2 * rule_for(clusters, _LEVEL).size
            active = torch.cat(list(each_chunk(work, len(active), cost, clusters.device)))
    return placement


@torch.no_grad()
def locate(clusters: Clusters, population: PopulationDraws) -> Placement:
    """Stand-ins for every cluster under one population, from scratch."""
    prior = clusters.prior(population.overall())
    flat = GaussianFactor(prior.mean.clone(), *(field.new_zeros(field.shape) for field in prior[1:]))
    placement = Placement(flat, *prior.mean.new_zeros(2, len(clusters)))
    precise = (clusters.shear.signal_to_noise() > PRECISE).nonzero()[:, 0]
    if len(precise):
        own = prior.select(precise)
        peaks = find_peaks(clusters.select(precise).at(population.nuisance), own)
        placement.assign(precise, placement.select(precise)._replace(stand_in=_stand_in(own, peaks)))
    return match(clusters, population, placement)


@torch.no_grad()
def look_again(clusters: Clusters, population: PopulationDraws, old: Placement) -> tuple[Placement, float]:
    """Search afresh where a stand-in may sit on the wrong peak, which no finer rule about it would reveal.

    Returns the placement, moved where a separate peak holds more, and the largest share of any cluster's
    posterior that was found on such a peak.
    """
    clusters, centre = clusters.at(population.nuisance).at_level(_LEVEL), list(old.stand_in.centre)
    prior = clusters.prior(population.overall())
    chi_square = (
        prior.whiten(centre).square().sum(0) - 2 * clusters.shear.log_prob(clusters.haloes(centre))[0, 0]
    )
    index = poor_fit(clusters, chi_square, 3).nonzero()[:, 0]
    if not len(index):
        return old, 0.0
    part, prior, rule = clusters.select(index), prior.select(index), rule_for(clusters, _LEVEL)
    fresh = locate(part, population)
    before, after = old.select(index).frame(prior), fresh.frame(prior)
    separate = after.relative_to(before).mean.square().sum(0) > _SEPARATE**2
    share = (
        fresh.log_integral - weigh(part.under(population.overall()), prior, before, rule).logsumexp(0)
    ).sigmoid() * separate
    placement = old.copy()
    placement.assign(index[share > 0.5], fresh.select(share > 0.5))
    return placement, float(share.max())
