"""Configs of earlier releases, in today's keys. Nothing here needs torch."""

from collections.abc import Mapping
from typing import Any

from pyhier.errors import InputError

# The defaults of release 0.2.0, for a table that states only half of a prior.
_SLOPES = {"mass_slope": {"mean": 0.0, "sd": 2.0}, "redshift_slope": {"mean": 0.0, "sd": 3.0}}
_SCATTER = {"mean": 2 / 3, "sd": 2**0.5 / 3}


def _prior(table: Mapping[str, Any], key: str, default: Mapping[str, float]) -> dict[str, Any]:
    return dict(table[key] if isinstance(table.get(key), Mapping) else default)


def _relation(old: dict[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """A table [observables.NAME], with the keys of an earlier [priors.observables.NAME] laid over it."""
    new = dict(new)
    for key, stem, default in [("ln_normalisation", "mu", {}), *((k, k, v) for k, v in _SLOPES.items())]:
        for part in ("mean", "sd"):
            if f"{stem}_{part}" in old:
                new[key] = _prior(new, key, default) | {part: old.pop(f"{stem}_{part}")}
    if "scatter_shape" in old or "scatter_rate" in old:
        mean, sd = (_prior(new, "scatter", _SCATTER)[part] for part in ("mean", "sd"))
        shape, rate = old.pop("scatter_shape", (mean / sd) ** 2), old.pop("scatter_rate", mean / sd**2)
        if not min(shape, rate) > 0:
            raise ValueError
        new["scatter"] = {"mean": shape / rate, "sd": shape**0.5 / rate}
    old.pop("other_slope_sd", None)  # the residual correlations have taken the place of those slopes
    if old:
        raise KeyError
    return new


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with each table [priors.observables.NAME] moved into [observables.NAME]."""
    priors = settings.get("priors")
    if not isinstance(priors, Mapping) or "observables" not in priors:
        return settings
    priors = dict(priors)
    try:
        observables = dict(settings.get("observables", {}))
        for name, table in priors.pop("observables").items():
            observables[name] = _relation(dict(table), observables.get(name, {}))
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            "[priors.observables] has an unknown key or an impossible value. State each relation in "
            "[observables.NAME], as in scatter = { mean = 0.2, sd = 0.05 }"
        ) from None
    return settings | {"priors": priors, "observables": observables}
