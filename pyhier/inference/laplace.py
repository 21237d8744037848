"""The mode of the population's posterior and the curvature there, where everything else starts.

Newton's method needs the gradient and Hessian of sum_i ln Z_i. A short `Expansion` about the current point
gives both from one pass over the clusters: with Z_i / Z_i(here) = 1 + a_i . c,

    sum_i ln Z_i = constant + (sum_i a_i) . c - c . (sum_i a_i a_i^T) . c / 2 + O(c^3).

It leaves out second derivatives of L_i in the nuisance parameters, whose mean over clusters is zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhier.marginal import placement as placing
from pyhier.marginal.closed_terms import ClosedTerms
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.expansion import Expansion
from pyhier.marginal.placement import Placement
from pyhier.marginal.sparse_grid import SparseGrid
from pyhier.population.population import Population
from pyhier.runtime.context import RunContext
from pyhier.runtime.processes import ProcessGroup

_SMALLEST_SUBSAMPLE = 1000
_MOST_ROUNDS = 60
_LONGEST_STEP = 0.7  # along any coordinate
_NUISANCE_STEP = 0.03  # at most, for derivatives with respect to the nuisance parameters


class Mode(NamedTuple):
    peak: Tensor  # (size,), in the population's coordinates
    root: Tensor  # the lower Cholesky factor of the inverse curvature
    placement: Placement
    height: float  # the log posterior at the peak


def derivatives(
    function: Callable[[Tensor], Tensor], u: Tensor, processes: ProcessGroup
) -> tuple[Tensor, Tensor]:
    """The gradient and minus the Hessian of a sum over processes, by differences of gradients."""
    delta = 1e-5 * torch.eye(len(u), dtype=u.dtype)
    points = torch.cat([u[None], u + delta, u - delta]).requires_grad_()
    gradients = processes.sum(torch.autograd.grad(function(points).sum(), points)[0])
    ahead, behind = gradients[1:].chunk(2)
    hessian = (behind - ahead) / (2 * delta[0, 0])
    return gradients[0], (hessian + hessian.T) / 2


class LocalSeries:
    """This process's clusters as an `Expansion` of two generations about the coordinates u."""

    def __init__(
        self, population: Population, clusters: Clusters, placement: Placement, u: Tensor, level: int = 2
    ) -> None:
        self._population, self._survey, reference = population, clusters.shear.survey, population.at(u)
        steps = (0.3 * population.nuisance.profile_widths()).clamp(max=_NUISANCE_STEP)
        self.expansion = Expansion(
            clusters,
            reference,
            2,
            SparseGrid.about(reference.nuisance, steps, population.nuisance.room(reference.nuisance)),
        )
        self.averages, self._log_evidence = self.expansion.averages(clusters, placement, level)
        self.closed = ClosedTerms(clusters)

    def quadratic(self, processes: ProcessGroup) -> Callable[[Tensor], Tensor]:
        """A cheap function with the gradient and Hessian of this process's share of the log posterior."""
        groups = self._population.nuisance.groups
        by_survey = (
            [self.averages] if groups == 1 else [self.averages[self._survey == g] for g in range(groups)]
        )
        first = torch.stack([rows.sum(0, keepdim=True, dtype=torch.float64) for rows in by_survey]).cpu()
        second = torch.stack([rows.T @ rows for rows in by_survey]).double().cpu()
        constant, device = self._log_evidence.sum().cpu(), self.averages.device

        def log_density(points: Tensor) -> Tensor:
            draws = self._population.at(points)
            c = self.expansion.coefficients(draws)
            lensing = constant + (first @ c).sum((0, 1)) - (second @ c * c).sum((0, 1)) / 2
            closed = self.closed.log_prob(draws.to(device)).cpu()
            return lensing + closed + self._population.log_prior(points) / processes.size

        return log_density


def starting_point(population: Population, clusters: Clusters, processes: ProcessGroup) -> Tensor:
    """The priors' means, but for the redshifts and observables, which are in plain sight."""
    u, measurements = population.prior_mean(), clusters.measurements
    u[population.scatters] = u[population.scatters].clamp(max=0.0)
    start: dict[str, Any] = {}
    if "ln1pz" in population.components:
        count, mean, variance = processes.moments(measurements.ln1pz, measurements.ln1pz_error**2)
        start |= (
            {"mu_ln1pz": mean, "tau_ln1pz": variance.clamp(min=1e-12).log() / 2}
            if count > 1
            else {"tau_ln1pz": -0.5}
        )
    for j, name in enumerate(measurements.observables):
        precision = measurements.precision[j, j]
        count, mean, variance = processes.moments(
            measurements.value[j, precision > 1], 1 / precision[precision > 1]
        )
        ln_sd = variance.clamp(min=1e-12).log() / 2 if count > 1 else torch.tensor(-0.5)
        start |= {key: 0.0 for key in population.coordinates if key.startswith(f"partial_rho_{name}_")}
        # Most observables grow with mass, and so with the first observable.
        start[f"partial_rho_{name}_{measurements.observables[0] if j else 'lnM'}"] = 2.0
        start |= {f"tau_{name}": ln_sd} | ({f"mu_{name}": mean} if count > 1 else {})
        # Where the coordinates are the relation's own numbers, a vague prior gives way to these.
        own = {f"slope_{name}_lnM": 1.5 * ln_sd.exp(), f"scatter_{name}": ln_sd - 0.7}
        start |= {
            site: x
            for site, x in own.items()
            if site in population.priors and population.priors[site].stddev > 0.3
        }
    for i, name in enumerate(population.coordinates):
        u[i] = start.get(name, u[i])
    return u


def _starts(population: Population, u: Tensor) -> list[Tensor]:
    """A mixture's posterior can have a peak for each tail, so its heavier parts start at either end."""
    weights = [i for i, name in enumerate(population.coordinates) if name.startswith("mixture_ln_weight")]
    if not weights:
        return [u]
    tilt = torch.zeros_like(u)
    tilt[weights] = 1.2 * torch.arange(1, len(weights) + 1, dtype=u.dtype) / len(weights)
    return [u + tilt, u - tilt]


def _climb(population: Population, clusters: Clusters, u: Tensor, context: RunContext, close: float) -> Mode:
    """Newton's method, until a step is shorter than ``close`` posterior sd."""
    processes, placement, reach, best, step = (
        context.processes,
        None,
        _LONGEST_STEP,
        -torch.inf,
        torch.zeros_like(u),
    )
    noise = 0.5 + processes.count(len(clusters)) / 1000  # in the log posterior, from so coarse a rule
    flattest = (
        population.coordinate_widths().max().clamp(min=1.4) ** -2
    )  # nothing is much wider than its prior
    for round_ in range(_MOST_ROUNDS):
        context.report("Finding the mode", round_ / _MOST_ROUNDS)
        here = population.at(u).to(clusters.device)
        placement = (
            placing.locate(clusters, here) if placement is None else placing.match(clusters, here, placement)
        )
        model = LocalSeries(population, clusters, placement, u, level=1).quadratic(processes)
        value = float(processes.sum(model(u[None])))
        if not value > best - noise and step.abs().max() > 1e-3:  # too far: go half-way back
            step = step / 2
            u, reach = u - step, max(float(step.abs().max()), _LONGEST_STEP / 8)
            continue
        gradient, hessian = derivatives(model, u, processes)
        curvature, axes = torch.linalg.eigh(hessian.nan_to_num())
        concave = bool(curvature[0] > 0)
        curvature = curvature.abs().clamp(min=flattest)
        slope = axes.T @ gradient.nan_to_num()
        distance = float((slope**2 / curvature).sum().sqrt())
        dampings = torch.cat([u.new_zeros(1), 0.1 * 2.0 ** torch.arange(80)])
        steps = slope / (curvature + dampings[:, None]) @ axes.T
        step = steps[(steps.abs().amax(1) <= reach).long().argmax()]  # the least damped that is short enough
        root = torch.linalg.cholesky(axes / curvature @ axes.T)
        mode = Mode(u + step, root, placement, value + float(gradient @ step) / 2)
        if (distance < close and concave) or distance < 0.1:
            placement, missed = placing.look_again(clusters, here, placement)
            if not processes.count(missed > 0.5):
                break
        u, best, reach = u + step, value, min(1.5 * reach, _LONGEST_STEP)
    return mode


def find_mode(population: Population, clusters: Clusters, context: RunContext) -> Mode:
    """Climb on growing subsamples, so that the whole of a large catalogue needs only a round or two."""
    count = context.processes.count(len(clusters))
    starts = _starts(population, starting_point(population, clusters, context.processes))
    for stride in (512, 64, 8):
        if count // stride >= max(_SMALLEST_SUBSAMPLE, 2 * context.processes.size):
            some = clusters.select(context.processes.every(stride, len(clusters)))
            starts = [_climb(population, some, u, context, close=2.0).peak for u in starts]
    modes = (_climb(population, clusters, u, context, close=0.5 if count < 5000 else 2.0) for u in starts)
    return max(modes, key=lambda mode: mode.height)
