"""Where the search for a population begins."""

import torch
from torch import Tensor

from pyhier.model.likelihood import ShearLikelihood
from pyhier.model.population import Population
from pyhier.model.team import Team


def starting_point(population: Population, likelihood: ShearLikelihood, team: Team) -> Tensor:
    """The prior's mean, but for the redshifts and observables, which are in plain sight."""
    u, place = population.prior_mean(), population.free.index
    u[population.scatters] = u[population.scatters].clamp(max=0.0)
    redshift, observables, seen = likelihood.redshift, likelihood.observables, {}
    if "ln1pz" in population.components:
        seen["ln1pz"] = redshift.ln1pz[:, 0], redshift.error[:, 0] ** 2
    for j, name in enumerate(observables.names):
        precision = observables.precision[:, j, j]
        seen[name] = observables.value[precision > 0, j], 1 / precision[precision > 0]
        u[place(f"partial_{name}_{int('ln1pz' in seen)}")] = 2.0  # most grow with mass, and so with the first
    for name, (value, variance) in seen.items():
        count, mean, spread = team.moments(value, variance)
        if count > 1:
            u[place(f"mu_{name}")] = mean
            u[place(f"tau_{name}")] = spread.clamp(min=1e-12).log() / 2
    return u


def variants(population: Population, u: Tensor) -> list[Tensor]:
    """A mixture's posterior can have a peak for each tail, so its heavier parts start at either end."""
    places = [i for i, name in enumerate(population.free) if name.startswith("mixture_")]
    weights = places[: len(places) // 3]
    tilt = torch.zeros_like(u)
    tilt[weights] = 1.2 * torch.arange(1, len(weights) + 1, dtype=u.dtype) / len(weights or [0])
    return [u + tilt, u - tilt] if weights else [u]
