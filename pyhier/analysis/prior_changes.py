"""Changes to a run's priors: the config that each gives, and its ratio of densities at the stored draws."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pyhier.analysis.components import positions
from pyhier.config import Config, load_config
from pyhier.errors import InputError
from pyhier.inference.engine import population_of
from pyhier.inference.posterior import Posterior
from pyhier.regression import regress
from pyhier.specification import COMPONENTS

Change = Mapping[str, float]


def _idle(posterior: Posterior, key: str) -> str | None:
    """Why a key of ``[priors]`` plays no part in the run's model, if it plays none."""
    population, evolves = posterior.config.population, "ln1pz" in posterior.components
    function, held = population.shape == "mass_function", population.concentration != "free"
    if function and key.startswith("lnM."):
        return "its masses follow a mass function"
    if held and (key.startswith("lnc.mu_") or (key == "lkj_concentration" and (function or not evolves))):
        return "its concentrations follow a published relation"
    return "it has no redshift component" if ".redshift_slope_" in key and not evolves else None


def _path(posterior: Posterior, key: str) -> list[str]:
    """Where a key is in the config."""
    path = key.removeprefix("priors.").split(".")
    if path[0] == "effects":
        place: Any = posterior.config.effects
        for part in path[1:]:
            place = place.get(part) if isinstance(place, dict) else None
        if path[-1] not in ("mean", "sd") or place is None:
            raise InputError(f"{key} is not the mean or sd of a prior in this run's config")
        return path
    if path[0] == "observables":
        if len(path) != 3 or path[1] not in posterior.catalog.observables:
            names = ", ".join(posterior.catalog.observables) or "none"
            raise InputError(f"{key}: write observables.NAME.KEY; this run's observables are {names}")
    elif len(path) > 1:
        positions(posterior.components, path[:1])
        if path[0] not in COMPONENTS:
            raise InputError(f"{key}: an observable's priors are under observables.{path[0][2:]}")
    if reason := _idle(posterior, ".".join(path)):
        raise InputError(f"{key} has no effect on this run: {reason}")
    return ["priors", *path]


def changed(posterior: Posterior, change: Change) -> Config:
    """The run's config under a change of prior."""
    nested: dict[str, Any] = {}
    for key, value in change.items():
        if not np.isfinite(value):
            raise InputError(f"the prior's {key} must be finite")
        *tables, field = _path(posterior, key)
        table = nested
        for name in tables:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise InputError(f"{name} is a table of priors, and takes no number")
        table[field] = value
    config = load_config(posterior.config, **nested)
    population_of(replace(posterior, config=config))  # refuses an impossible prior on an effect
    return config


def standard_changes(posterior: Posterior) -> list[Change]:
    """Table 1 of the paper about the run's own priors, then those on scatters, correlations and slopes."""
    priors = posterior.config.priors
    pairs = [("lnM.mu_mean", x) for step in (-2, -1, 1, 2) if 22 <= (x := priors.lnM.mu_mean + step) <= 40]
    pairs += [("lnc.mu_mean", x) for step in (-2, -1, 1) if -3 <= (x := priors.lnc.mu_mean + step) <= 5]
    for name in ("lnM", "lnc"):
        pairs += [(f"{name}.tau_rate", getattr(priors, name).tau_rate * factor) for factor in (0.5, 2)]
    pairs.append(("lkj_concentration", 1.0 if priors.lkj_concentration != 1 else 10.0))
    for name, prior in priors.observables.items():
        pairs += [(f"observables.{name}.scatter_rate", prior.scatter_rate * factor) for factor in (0.5, 2)]
        pairs.append((f"observables.{name}.mass_slope_sd", 2 * prior.mass_slope_sd))
    return [{key: value} for key, value in pairs if not _idle(posterior, key)]


def _sites(posterior: Posterior) -> dict[str, np.ndarray]:
    """The stored draws, each (S,), and the partial correlations and regressions that priors are placed on."""
    sites, components = posterior.thinned(), posterior.components
    if "ln1pz" in components:
        mass_z, c_z = sites["rho_lnM_ln1pz"], sites["rho_lnc_ln1pz"]
        unexplained = np.sqrt((1 - mass_z**2) * (1 - c_z**2))
        sites["partial_rho_lnM_lnc"] = (sites["rho_lnM_lnc"] - mass_z * c_z) / unexplained
    sigma = posterior.population()[1]
    for i, name in enumerate(components):
        if name not in COMPONENTS:  # an observable, which is regressed on all the components before it
            slopes, variance = regress(sigma, range(i))
            sites[f"partial_scatter_{name}"] = np.sqrt(variance[:, i])
            for j, other in enumerate(components[:i]):
                sites[f"partial_slope_{name}_{other}"] = slopes[:, j, i]
    return sites


def log_prior(posterior: Posterior, config: Config) -> np.ndarray:
    """A config's log prior density at each stored draw, (S,), less the terms that no `changed` one alters."""
    sites = _sites(posterior)
    priors = population_of(replace(posterior, config=config)).priors
    terms = [
        prior.log_prob(torch.tensor(sites[name]))
        for name, prior in priors.items()
        if not name.startswith("mixture_")
    ]
    return torch.stack(terms).sum(0).numpy()
