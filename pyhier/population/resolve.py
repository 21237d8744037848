"""Check a specification against a catalogue, and fill in the settings that the catalogue decides.

The resolved one is what a run stores, so every process, and every later analysis, has the same model.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from msgspec.structs import replace

from pyhier.catalog import read_table
from pyhier.catalog.table import listing
from pyhier.errors import InputError
from pyhier.lensing.profiles import profile_from
from pyhier.likelihood.effects import LargeScaleStructure, effects_from
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.nuisance import NuisanceParameters
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.population.cut import ln_thresholds
from pyhier.population.published import check_redshifts, published
from pyhier.population.resolve_relations import check_measurements, check_relations, with_relations
from pyhier.specification import (
    PopulationConfig,
    Specification,
)

if TYPE_CHECKING:
    from pyhier.catalog import Catalog

_MOST_ON_PROFILE = 16


def _check_selection(catalog: "Catalog", specification: Specification) -> None:
    selection = specification.selection
    if selection is None:
        if specification.population.shape == "mass_function":
            raise InputError(
                "a mass function has ever more small haloes, so it needs a [selection] to end it"
            )
        return
    name = selection.observable
    if name not in catalog.observables or catalog.observed is None:
        raise InputError(
            f"the selection is on {name}, which is not an observable of this fit: add --observable {name}"
        )
    values, own = catalog.column("measured", name), catalog.column("threshold", name)
    if np.isnan(values).any():
        raise InputError(f"the selection needs a {name} for {listing(catalog.ids[np.isnan(values)], 5)}")
    if selection.threshold is None and np.isnan(own).any():
        raise InputError(
            f"the selection needs a threshold, or a column {name}_threshold with a value for "
            f"{listing(catalog.ids[np.isnan(own)], 5)}"
        )
    if selection.threshold is not None and not np.isnan(own).all():
        raise InputError(f"there is both a threshold in [selection] and a column {name}_threshold; keep one")
    above = np.log(values.clip(min=1e-300)) - ln_thresholds(catalog, selection)
    if (below := above < -1e-3 - 6 * selection.width).any():
        raise InputError(
            f"{name} is below the selection's threshold for {listing(catalog.ids[below], 5)}. "
            "Remove those clusters, check the threshold's unit, or give the selection a width"
        )


def _check_effects(catalog: "Catalog", specification: Specification, with_redshift: bool) -> None:
    nuisance = NuisanceParameters(effects := effects_from(specification.effects), catalog.surveys)
    if (
        nuisance.by_survey
        and catalog.survey_index is not None
        and (lost := np.isnan(catalog.survey_index)).any()
    ):
        raise InputError(
            f"calibration is by survey, but there is no one survey for {listing(catalog.ids[lost], 5)}"
        )
    if nuisance.profile_size > _MOST_ON_PROFILE:
        raise InputError(
            f"{nuisance.profile_size} free parameters act on each profile; the limit is {_MOST_ON_PROFILE}"
        )
    if "boost" in specification.effects and catalog.boost is not None:
        raise InputError(
            "the catalogue has a boost column, so effects.boost would count it twice; remove one"
        )
    hidden = any(effect.does("lensing_mass") for effect in effects)
    evolves = hidden or specification.selection or specification.population.needs_pivot
    if evolves and not with_redshift and np.ptp(catalog.z_lens) > 0.01:
        raise InputError(
            "this model depends on redshift, so model.redshift cannot be false for these clusters"
        )


def _with_spectrum(effects: dict) -> dict:
    """A spectrum's numbers take the place of its file, so that a run needs nothing outside itself."""
    settings = effects.get(LargeScaleStructure.name, {})
    if not settings.get("table"):
        return effects
    columns = {name.lower(): values for name, values in read_table(settings["table"]).items()}
    multipoles, power = (columns.get(name, np.array([np.nan])) for name in ("l", "c_kappa"))
    if not all(x.dtype.kind == "f" and x.ndim == 1 and (x >= 0).all() for x in (multipoles, power)):
        raise InputError(
            f"{settings['table']} needs the columns l and C_kappa, of numbers that are not negative"
        )
    kept = (multipoles > 0) & (power > 0)
    if kept.sum() < 2 or power.max() > 1e-5:
        raise InputError(
            f"{settings['table']}: C_kappa is 1e-12 to 1e-7, without any factor of l (l + 1) / 2 pi"
        )
    order = np.flatnonzero(kept)[multipoles[kept].argsort()]
    return effects | {
        LargeScaleStructure.name: {"multipoles": multipoles[order].tolist(), "power": power[order].tolist()}
    }


def _rough_masses(catalog: "Catalog", specification: Specification) -> tuple[float, float]:
    """The mean and sd of ln M, by EM on a grid for some clusters of a typical concentration."""
    rows = np.flatnonzero(catalog.used.any(1))
    plain = Specification(cosmology=specification.cosmology, model=specification.model)
    likelihood = ShearLikelihood.from_catalog(catalog.select(rows[:: len(rows) // 2000 + 1]), plain)
    grid = torch.arange(28, 37, 0.1, dtype=torch.float64)
    log_like = likelihood.log_prob(Haloes.of(grid[:, None], grid.new_tensor(1.2)))[0].T
    mean, sd = 32.5, 1.0
    for _ in range(100):
        weights = (log_like - ((grid - mean) / sd) ** 2 / 2).softmax(1).mean(0)
        mean = float(weights @ grid)
        sd = min(max(float(weights @ (grid - mean) ** 2) ** 0.5, 0.5), 1.2)
    return mean, sd


def _with_pivot(catalog: "Catalog", specification: Specification, with_redshift: bool) -> PopulationConfig:
    config = specification.population
    needed = config.needs_pivot or bool(catalog.observables) or specification.concentration is not None
    # Without a redshift component, the effects are evaluated at this one: it must be the catalogue's.
    if (config.pivot_redshift is None and needed) or (specification.effects and not with_redshift):
        config = replace(config, pivot_redshift=float(f"{np.expm1(np.log1p(catalog.z_lens).mean()):.4g}"))
    if needed and not (config.pivot_mass and config.pivot_width):
        mean, sd = _rough_masses(catalog, specification)
        mass = config.pivot_mass or float(f"{math.exp(mean):.2g}")
        config = replace(config, pivot_mass=mass, pivot_width=config.pivot_width or round(sd, 1))
    return config


def resolve_model[S: Specification](catalog: "Catalog", specification: S, with_redshift: bool) -> S:
    """The specification with nothing left open. Resolving it again changes nothing.

    Raises
    ------
    InputError
        If the model is impossible, or does not suit the catalogue.
    """
    profile_from(specification.model.profile)
    check_relations(catalog, specification)
    for name in (kind + definition for definition in specification.model.also_report for kind in "Mc"):
        if name in catalog.observables:
            raise InputError(
                f"the observable {name} and model.also_report would both write ln{name}_mean; "
                "give the observable another name in [catalog.columns]"
            )
    _check_selection(catalog, specification)
    _check_effects(catalog, specification, with_redshift)
    population = _with_pivot(catalog, specification, with_redshift)
    result = replace(specification, population=population, effects=_with_spectrum(specification.effects))
    result = with_relations(catalog, result)
    check_measurements(catalog, result)
    published(result, with_redshift, "cpu")
    check_redshifts(result, catalog.z_lens)
    for effect in effects_from(result.effects):
        if effect.does("covariance"):
            effect.covariance(catalog.select(slice(1)).profiles(result.cosmology), result.cosmology)
    return result
