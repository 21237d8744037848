"""Changes to a run's priors: the config that each gives, and its ratio of densities at the stored draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pyhier.analysis.components import positions
from pyhier.config import Config, load_config
from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior
from pyhier.likelihood.effects import effects_from
from pyhier.likelihood.nuisance import FreeParameter, NuisanceParameters
from pyhier.specification import COMPONENTS, ObservablePrior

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


def _scalars(posterior: Posterior, config: Config) -> dict[str, FreeParameter]:
    return NuisanceParameters(effects_from(config.effects), posterior.catalog.surveys).free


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
    _scalars(posterior, config)  # refuses an impossible prior on an effect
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


def _normal(x: np.ndarray, mean: Any, sd: Any) -> np.ndarray:
    return -(((x - mean) / sd) ** 2) / 2


def _gamma(x: np.ndarray, shape: float, rate: float) -> np.ndarray:
    return (shape - 1) * np.log(x) - rate * x


def _on_observable(
    prior: ObservablePrior, components: tuple[str, ...], mu: np.ndarray, sigma: np.ndarray
) -> np.ndarray:
    """For the last of some components: on its mean, and on its regression on the others."""
    precision = np.linalg.inv(sigma)[:, -1]
    slopes, scatter = -precision[:, :-1] / precision[:, -1:], precision[:, -1] ** -0.5
    own = {
        "lnM": (prior.mass_slope_mean, prior.mass_slope_sd),
        "ln1pz": (prior.redshift_slope_mean, prior.redshift_slope_sd),
    }
    means, widths = np.transpose([own.get(name, (0, prior.other_slope_sd)) for name in components[:-1]])
    on_scatter = _gamma(scatter, prior.scatter_shape, prior.scatter_rate)
    return _normal(mu, prior.mu_mean, prior.mu_sd) + _normal(slopes, means, widths).sum(1) + on_scatter


def log_prior(posterior: Posterior, config: Config) -> np.ndarray:
    """At each stored draw, (S,), less any terms that no `changed` config alters."""
    priors, components, draws = config.priors, posterior.components, posterior.thinned()
    (mu, sigma), held = posterior.population(), config.population.concentration != "free"
    free = [i for i, name in enumerate(components) if name in COMPONENTS and not (held and name == "lnc")]
    block = sigma[:, free][:, :, free]
    ln_det_omega = np.linalg.slogdet(block)[1] - np.log(np.diagonal(block, 0, 1, 2)).sum(1)
    total = (priors.lkj_concentration - 1) * ln_det_omega
    for i, name in enumerate(components):
        if name not in COMPONENTS:
            total += _on_observable(
                priors.observables[name[2:]], components[: i + 1], mu[:, i], sigma[:, : i + 1, : i + 1]
            )
            continue
        prior = getattr(priors, name)
        total += _normal(mu[:, i], prior.mu_mean, prior.mu_sd) * (i in free)
        total += _gamma(draws[f"tau_{name}" if i in free else "scatter_lnc"], prior.tau_shape, prior.tau_rate)
    for name, scalar in _scalars(posterior, config).items():
        total += scalar.distribution().log_prob(torch.tensor(draws[name])).numpy()
    return total
