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
from pyhier.specification import COMPONENTS, Prior, RelationConfig, check_correlation
from pyhier.upgrade import DROPPED_KEY, EARLIER_KEYS, with_earlier_key

Change = Mapping[str, float]

_RELATIONS = ("observables", "concentration")
_RESIDUAL_LKJ = "residual_lkj_concentration"


def _path(posterior: Posterior, key: str) -> list[str]:
    """The tables of the config that lead to a key, and then its own name."""
    path = key.removeprefix("priors.").split(".")
    if path[0] == "observables" and (len(path) < 3 or path[1] not in posterior.catalog.observables):
        names = ", ".join(posterior.catalog.observables) or "none"
        raise InputError(f"{key}: write observables.NAME.KEY; this run's observables are {names}")
    if path[0] in (*_RELATIONS, "effects"):
        return path
    if len(path) > 1:
        positions(posterior.components, path[:1])
        if path[0] not in COMPONENTS:
            raise InputError(f"{key}: an observable's priors are under observables.{path[0][2:]}")
    if path[0] == "lnc" and len(path) == 2 and posterior.config.concentration is not None:
        # The paper's priors on ln c have become those of its relation's normalisation and scatter.
        return ["concentration", path[1].replace("tau_", "scatter_")]
    return ["priors", *path]


def _idle(posterior: Posterior, path: list[str]) -> str | None:
    """Why the key at a `_path` plays no part in the run's model, if it plays none."""
    config, evolves = posterior.config, "ln1pz" in posterior.components
    function = config.population.shape == "mass_function"
    if posterior.earlier_priors and (path[0] in _RELATIONS or path[-1] == _RESIDUAL_LKJ):
        return "an earlier release fitted it, with other priors on its relations. Fit it again first"
    if path[0] in _RELATIONS:
        field = "".join(path[2:3] if path[0] == "observables" else path[1:2])
        if field == DROPPED_KEY:
            return f"the residuals' correlations have replaced those slopes. See {_RESIDUAL_LKJ}"
        if path[0] == "concentration" and config.concentration is None:
            return "its concentration has the paper's priors, such as lnc.mu_mean"
        held = path[0] == "concentration" and config.population.concentration != "free"
        if held and not field.startswith("scatter"):
            return "its concentrations follow a published relation"
        if field.startswith("redshift_slope") and not evolves:
            return "it has no redshift component"
    if function and path[:2] == ["priors", "lnM"]:
        return "its masses follow a mass function"
    if path[-1] == "lkj_concentration" and config.concentration is not None and (function or not evolves):
        return "no correlation in its model has that prior"
    if path[-1] == _RESIDUAL_LKJ:
        count = len(config.observables)
        stated = sum(len(table.correlation) for table in config.observables.values())
        if stated == count * (count + 1) // 2:
            return "no correlation in its model has that prior"
    return None


def _table(settings: dict[str, Any], path: list[str]) -> dict[str, Any]:
    """The table at a path through the settings, or an empty one if something else is there."""
    place: Any = settings
    for name in path:
        place = place.get(name) if isinstance(place, dict) else None
    return place if isinstance(place, dict) else {}


def _set(settings: dict[str, Any], path: list[str], key: str, value: float) -> None:
    """Change one number of a prior. A fixed parameter has none, and no draws to reweight."""
    table, name = _table(settings, path[:-1]), path[-1]
    if path[0] in _RELATIONS and isinstance(table.get(EARLIER_KEYS.get(name, "")), dict):
        table.update(with_earlier_key(table, name, value))
    elif table and (path[0] == "priors" or (name in ("mean", "sd") and name in table)):
        table[name] = value
    else:
        raise InputError(
            f"{key} is not the mean or sd of a prior in this run's config, as in "
            "observables.NAME.scatter.mean or effects.boost.amplitude.sd. What is fixed has no prior"
        )


def changed(posterior: Posterior, change: Change) -> Config:
    """The run's config under a change of prior."""
    settings = posterior.config.to_dict()
    for key, value in change.items():
        if not np.isfinite(value):
            raise InputError(f"the prior's {key} must be finite")
        path = _path(posterior, key)
        if reason := _idle(posterior, path):
            raise InputError(f"{key} has no effect on this run: {reason}")
        _set(settings, path, key, value)
    config = load_config(settings)
    for name, table in config.observables.items():
        for other, prior in table.correlation.items():
            check_correlation(prior, f"observables.{name}.correlation.{other}")
    population_of(replace(posterior, config=config))  # refuses an impossible prior on an effect
    return config


def _of_relation(prefix: str, table: RelationConfig) -> list[tuple[str, float]]:
    """Half and twice the rate of a relation's prior on its scatter, and a wider prior on its mass slope."""
    pairs = []
    if isinstance(table.scatter, Prior):
        rate = table.scatter.mean / table.scatter.sd**2
        pairs += [(f"{prefix}.scatter_rate", rate * factor) for factor in (0.5, 2)]
    if isinstance(table.mass_slope, Prior):
        pairs.append((f"{prefix}.mass_slope.sd", 2 * table.mass_slope.sd))
    return pairs


def standard_changes(posterior: Posterior) -> list[Change]:
    """Table 1 of the paper about the run's own priors, then those on scatters, correlations and slopes."""
    config, priors = posterior.config, posterior.config.priors
    pairs = [("lnM.mu_mean", x) for step in (-2, -1, 1, 2) if 22 <= (x := priors.lnM.mu_mean + step) <= 40]
    key, mean = "lnc.mu_mean", priors.lnc.mu_mean
    if config.concentration is not None:
        key = "concentration.ln_normalisation.mean"
        mean = getattr(config.concentration.ln_normalisation, "mean", np.nan)
    pairs += [(key, x) for step in (-2, -1, 1) if -3 <= (x := mean + step) <= 5]
    pairs += [("lnM.tau_rate", priors.lnM.tau_rate * factor) for factor in (0.5, 2)]
    if config.concentration is None:
        pairs += [("lnc.tau_rate", priors.lnc.tau_rate * factor) for factor in (0.5, 2)]
    else:
        pairs += _of_relation("concentration", config.concentration)
    pairs.append(("lkj_concentration", 1.0 if priors.lkj_concentration != 1 else 10.0))
    for name, table in config.observables.items():
        pairs += _of_relation(f"observables.{name}", table)
    pairs.append((_RESIDUAL_LKJ, 1.0 if priors.residual_lkj_concentration != 1 else 2.0))
    return [{key: value} for key, value in pairs if not _idle(posterior, _path(posterior, key))]


def log_prior(posterior: Posterior, config: Config) -> np.ndarray:
    """A config's log prior density at each stored draw, (S,), less the terms that no `changed` one alters."""
    population = population_of(replace(posterior, config=config))
    reported = {name: torch.tensor(values) for name, values in posterior.thinned().items()}
    sites = population.sites_of_reported(reported)
    terms = [population.priors[site].log_prob(values) for site, values in sites.items()]
    return torch.stack(terms).sum(0).numpy()
