"""The part of a run that concerns the shear alone, for the fits that do without its population."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from pyhier.catalog import Catalog
from pyhier.catalog.catalog import AS_MEASURED
from pyhier.config import Config
from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior
from pyhier.likelihood.effects import Effect, effects_from
from pyhier.likelihood.nuisance import NuisanceParameters
from pyhier.specification import PopulationConfig

_ON_SHEAR = ("efficiency", "response", "offset_density", "covariance")


def shear_only(catalog: Catalog, config: Config) -> tuple[Catalog, Config]:
    """The clusters that have a profile, with no observables, and a Gaussian population of lensing masses."""
    if not catalog.has_profile.all():
        catalog = catalog.select(catalog.has_profile)
    kept = [effect.name for effect in effects_from(config.effects) if effect.does(*_ON_SHEAR)]
    config = msgspec.structs.replace(
        config,
        concentration=None,
        observables={},
        model=msgspec.structs.replace(config.model, also_report=()),
        population=PopulationConfig(),
        selection=None,
        effects={name: config.effects[name] for name in kept},
    )
    no_observables: dict[str, Any] = dict.fromkeys(("observed", "observed_covariance", *AS_MEASURED))
    return replace(catalog, observables=(), **no_observables), config


def _fixed(effect: Effect, table: Mapping[str, Any], posterior: Posterior) -> dict[str, Any]:
    """An effect's table, with each free parameter at its posterior mean."""

    def means(suffix: str) -> dict[str, float]:
        found = {key: posterior.parameters.get(f"{effect.name}_{key}{suffix}") for key in effect.parameters()}
        return {key: parameter.mean for key, parameter in found.items() if parameter}

    surveys, fixed = posterior.catalog.surveys, {**table, **means("")}
    if effect.for_surveys(surveys) and "surveys" in effect.__struct_fields__:
        own = table.get("surveys", {})
        fixed["surveys"] = {survey: own.get(survey, {}) | means(f"_{survey}") for survey in surveys}
    return fixed


def lenses_of(posterior: Posterior) -> tuple[Catalog, Config]:
    """A run's catalogue and config for the shear alone, with its effects fixed at their posterior means."""
    catalog, config = shear_only(posterior.catalog, posterior.config)
    effects = {e.name: _fixed(e, config.effects[e.name], posterior) for e in effects_from(config.effects)}
    if free := list(NuisanceParameters(effects_from(effects), catalog.surveys).free):
        raise InputError(f"{free[0]} cannot be held at its mean: its effect needs a table of surveys")
    return catalog, msgspec.structs.replace(config, effects=effects)
