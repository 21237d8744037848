"""The shear of simulated haloes. Every effect acts through the fit's own model of a lens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from pyhier.catalog import Catalog
from pyhier.errors import InputError
from pyhier.lensing.cosmology import Cosmology
from pyhier.likelihood.effects import effects_from
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.nuisance import NuisanceParameters
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.population.resolve import resolve_model
from pyhier.runtime.chunks import in_chunks
from pyhier.simulation.residuals import LensingResidual
from pyhier.specification import Specification

_CPU = torch.device("cpu")
_OFFSETS = 8192  # points of the table from which offsets are drawn


class Lenses(NamedTuple):
    signal: np.ndarray  # (n, B), the reduced shear
    noise: np.ndarray | float  # what the effects add to the shape noise
    clusters: dict[str, np.ndarray]  # any lensing masses and offsets
    parameters: dict[str, float]  # the effects' free ones


def free_parameters(specification: Specification, catalog: Catalog) -> list[str]:
    """The names of the effects' free parameters."""
    return list(NuisanceParameters(effects_from(specification.effects), catalog.surveys).free)


def _true_values(nuisance: NuisanceParameters, stated: Mapping[str, float]) -> dict[str, float]:
    limits = {f"{e.name}_{key}": ends for e in nuisance.effects for key, ends in e.limits.items()}
    for name, value in ((name, stated[name]) for name in nuisance.free if name in stated):
        widest = {"fraction": (0, 1), "positive": (0, 1e18)}.get(nuisance.free[name].kind, (-1e18, 1e18))
        low, high = next((ends for key, ends in limits.items() if f"{name}_".startswith(f"{key}_")), widest)
        if not low <= value <= high:
            raise InputError(f"simulate.truth.{name} = {value:g}: it must lie between {low:g} and {high:g}")
    return {name: stated.get(name, parameter.prior.mean) for name, parameter in nuisance.free.items()}


def _as_one_draw(truth: Mapping[str, float]) -> dict[str, Tensor]:
    return {name: torch.tensor([value], dtype=torch.float64) for name, value in truth.items()}


def _lensing_masses(
    x: np.ndarray,
    nuisance: NuisanceParameters,
    u: Mapping[str, Tensor],
    residual: LensingResidual,
    rng: np.random.Generator,
) -> np.ndarray:
    """ln(lensing mass) of haloes (n, 3). The effects' scatters add up to one residual."""
    ln_mass, _, ln1pz = torch.tensor(x).unbind(1)
    mean, noise, variance = ln_mass, torch.zeros_like(ln_mass), torch.zeros_like(ln_mass)
    for effect in nuisance.effects:
        if (moments := effect.lensing_mass(ln_mass, ln1pz, nuisance.for_population(effect, u))) is not None:
            bias, scatter = moments
            mean, variance = mean + bias, variance + scatter**2
            noise = noise + scatter * torch.tensor(rng.standard_normal(len(x)))
    return (mean + residual.own * noise + variance.sqrt() * torch.from_numpy(residual.shared)).numpy()


def _offsets(
    catalog: Catalog, nuisance: NuisanceParameters, u: Mapping[str, Tensor], rng: np.random.Generator
) -> np.ndarray:
    """The range is wider than the effects ask, since theirs suits the prior and the truth may not."""
    acting = [effect for effect in nuisance.effects if effect.does("offset_density")]
    ranges = [ends for effect in acting if (ends := effect.offset_range())]
    if not ranges:
        raise InputError(f"effects.{acting[0].name} has an offset_density, so it needs an offset_range")
    grid = torch.tensor(np.geomspace(np.min(ranges) / 1000, np.max(ranges) * 30, _OFFSETS))
    values = [
        nuisance.for_profiles(e, nuisance.on_profiles(u).mT, torch.arange(nuisance.groups)) for e in acting
    ]
    density = grid.new_zeros(1, _OFFSETS, nuisance.groups)
    for effect, own in zip(acting, values, strict=True):
        if (part := effect.offset_density(grid[None, :, None], own)) is not None:
            density += part
    level, offsets = rng.random(len(catalog)), np.zeros(len(catalog))
    for group, below in enumerate(torch.cumulative_trapezoid(density[0].T, grid).numpy()):
        chosen = (level < below[-1]) & (catalog.survey_index == group if nuisance.by_survey else True)
        offsets[chosen] = np.interp(level[chosen], below, grid[1:].numpy())
    return offsets


def _signal(
    x: Tensor, catalog: Catalog, specification: Specification, truth: Mapping[str, float]
) -> np.ndarray:
    """Of haloes (n, 2), whose offsets are known: the effect that drew those has no more to do."""
    acting = [e.name for e in effects_from(specification.effects) if e.does("efficiency", "response")]
    specification = msgspec.structs.replace(
        specification, effects={n: specification.effects[n] for n in acting}
    )

    def work(rows: slice) -> Tensor:
        likelihood = ShearLikelihood.from_catalog(catalog.select(rows), specification)
        likelihood = likelihood.at(likelihood.nuisance.on_profiles(_as_one_draw(truth)))
        return likelihood.predict(Haloes.of(*x[rows].T))[:, 0, 0].T

    return in_chunks(work, len(x), 8 * catalog.radius.shape[1], _CPU).numpy()


def _noise(
    catalog: Catalog, nuisance: NuisanceParameters, cosmology: Cosmology, rng: np.random.Generator
) -> np.ndarray:
    def work(rows: slice) -> Tensor:
        data = catalog.select(rows).profiles(cosmology)
        noise = np.zeros_like(data.shear)
        for effect in nuisance.effects:
            if (covariance := effect.covariance(data, cosmology)) is not None:
                variance, axes = np.linalg.eigh(covariance)
                along = np.sqrt(variance.clip(min=0)) * rng.standard_normal(noise.shape)
                noise += (axes @ along[..., None])[..., 0]
        return torch.from_numpy(noise)

    return in_chunks(work, len(catalog), catalog.radius.shape[1] ** 2, _CPU).numpy()


def needs_edges(specification: Specification) -> bool:
    return any(effect.does("covariance") for effect in effects_from(specification.effects))


def _of_lenses(catalog: Catalog, specification: Specification) -> Specification:
    """The part of a specification that describes the lenses, resolved, so that any spectrum is read."""
    model = msgspec.structs.replace(specification.model, average_bins=True)
    # A correlation names observables, which this catalogue does not have yet.
    alone = [e.name for e in effects_from(specification.effects) if not e.lensing_mass_correlation()]
    effects = {name: specification.effects[name] for name in alone}
    part = Specification(cosmology=specification.cosmology, model=model, effects=effects)
    part = resolve_model(catalog, part, with_redshift=True)
    return msgspec.structs.replace(part, effects=specification.effects | part.effects)


def draw_lenses(
    x: np.ndarray,
    catalog: Catalog,
    specification: Specification,
    stated: Mapping[str, float],
    residual: LensingResidual,
    rng: np.random.Generator,
) -> Lenses:
    """For haloes (n, 3), in the bins of a catalogue with their true redshifts."""
    specification = _of_lenses(catalog, specification)
    nuisance = NuisanceParameters(effects_from(specification.effects), catalog.surveys)
    truth, cosmology = _true_values(nuisance, stated), specification.cosmology

    def wanted(method: str) -> bool:
        return any(effect.does(method) for effect in nuisance.effects)

    clusters = {}
    u, haloes = _as_one_draw(truth), x[:, :2].copy()
    if wanted("lensing_mass"):
        haloes[:, 0] = clusters["lnM_lens"] = _lensing_masses(x, nuisance, u, residual, rng)
    if wanted("offset_density"):
        clusters["offset_mpc"] = _offsets(catalog, nuisance, u, rng)
        catalog = replace(catalog, offset=clusters["offset_mpc"].copy(), offset_unit="Mpc")
    noise = _noise(catalog, nuisance, cosmology, rng) if wanted("covariance") else 0.0
    return Lenses(_signal(torch.from_numpy(haloes), catalog, specification, truth), noise, clusters, truth)
