"""Configs of earlier releases, in today's keys. Nothing here needs torch."""

from collections.abc import Mapping
from typing import Any

from pyhier.errors import InputError

# Each key of an earlier table [priors.observables.NAME], and the prior in [observables.NAME] that it sets.
EARLIER_KEYS = {
    "mu_mean": "ln_normalisation",
    "mu_sd": "ln_normalisation",
    "mass_slope_mean": "mass_slope",
    "mass_slope_sd": "mass_slope",
    "redshift_slope_mean": "redshift_slope",
    "redshift_slope_sd": "redshift_slope",
    "scatter_shape": "scatter",
    "scatter_rate": "scatter",
}
DROPPED_KEY = "other_slope_sd"  # the residual correlations have taken the place of those slopes

# The defaults of release 0.2.0, for a table that states only half of a prior.
_DEFAULTS: dict[str, dict[str, float]] = {
    "ln_normalisation": {},
    "mass_slope": {"mean": 0.0, "sd": 2.0},
    "redshift_slope": {"mean": 0.0, "sd": 3.0},
    "scatter": {"mean": 2 / 3, "sd": 2**0.5 / 3},
}


def _changed_gamma(prior: Mapping[str, float], key: str, value: float) -> dict[str, float]:
    """The mean and sd of a Gamma distribution whose "shape" or "rate" is given another value."""
    numbers = {"shape": (prior["mean"] / prior["sd"]) ** 2, "rate": prior["mean"] / prior["sd"] ** 2}
    shape, rate = (numbers | {key: value}).values()
    if not min(shape, rate) > 0:
        raise InputError(f"the {key} of a scatter's prior must be positive")
    return {"mean": shape / rate, "sd": shape**0.5 / rate}


def with_earlier_key(table: Mapping[str, Any], key: str, value: float) -> dict[str, Any]:
    """The table of a relation, with one of the `EARLIER_KEYS` laid over it."""
    field, part = EARLIER_KEYS[key], key.rpartition("_")[2]
    stated = table.get(field)
    prior = stated if isinstance(stated, Mapping) else _DEFAULTS[field]
    changed = _changed_gamma(prior, part, value) if field == "scatter" else {**prior, part: value}
    return {**table, field: changed}


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with each table [priors.observables.NAME] moved into [observables.NAME]."""
    priors = settings.get("priors")
    if not isinstance(priors, Mapping) or "observables" not in priors:
        return settings
    priors = dict(priors)
    try:
        observables = dict(settings.get("observables", {}))
        for name, earlier in priors.pop("observables").items():
            table = observables.get(name, {})
            for key, value in earlier.items():
                if key != DROPPED_KEY:
                    table = with_earlier_key(table, key, value)
            observables[name] = table
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            "[priors.observables] has an unknown key or an impossible value. State each relation in "
            "[observables.NAME], as in scatter = { mean = 0.2, sd = 0.05 }"
        ) from None
    return settings | {"priors": priors, "observables": observables}
