"""A run's model and parameters, in words."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from pyhier.analysis.prediction import has_depths
from pyhier.config import Config
from pyhier.inference.posterior import Posterior
from pyhier.lensing.literature import PUBLISHED
from pyhier.specification import RelationConfig

_COMPONENTS = {"lnM": "ln M", "lnc": "ln c", "ln1pz": "ln(1+z)"}
_SHARED = {
    "calibration_shear_bias": "m in (1 + m) g",
    "calibration_distance_bias": "relative bias of the source distances",
    "boost_amplitude": "boost less 1, at its pivot",
    "boost_slope": "fall of the boost with radius",
    "miscentring_fraction": "share of clusters offset",
    "miscentring_scale_mpc": "scale of the offsets, in Mpc",
    "lensing_mass_bias": "lensing mass over halo mass",
    "lensing_mass_scatter": "sd of ln(lensing mass) at fixed M",
    "lensing_mass_mass_slope": "slope of ln(bias) on ln M",
    "lensing_mass_redshift_slope": "slope of ln(bias) on ln(1+z)",
}
_NOISES = {
    "lognormal": "lognormal errors",
    "normal": "normal errors",
    "poisson": "Poisson counts",
    "sz": "SZ significances",
}
_PARTS = {"weight": "share of", "offset": "offset in ln M of", "width": "sd in ln M of"}


def misfit(posterior: Posterior) -> str:
    """What to say in place of "trusted" where the population's shape is wrong. Otherwise empty."""
    if posterior.trusted and posterior.shape and not posterior.shape.passed:
        return "The computation passed its checks, but the model does not describe these clusters."
    return ""


def meanings(posterior: Posterior) -> dict[str, str]:
    """The meaning, in words, of each parameter that pyhier itself defines."""
    words = {name: _COMPONENTS.get(name, f"ln {name.removeprefix('ln')}") for name in posterior.components}
    result = dict(_SHARED)
    for a, word in words.items():
        result |= {f"mu_{a}": f"mean of {word}", f"tau_{a}": f"sd of {word}"}
        result[f"norm_{a}"] = f"mean of {word} at the pivot"
        result[f"lensing_mass_correlation_{a[2:]}"] = (
            f"correlation of {word} and ln(lensing mass) at fixed M and z"
        )
        result[f"scatter_{a}"] = f"sd of {word} at fixed M and z"
        for b, other in words.items():
            result[f"rho_{a}_{b}"] = f"correlation of {word} and {other}"
            result[f"corr_{a}_{b}"] = f"correlation of {word} and {other} at fixed M and z"
            result[f"slope_{a}_{b}"] = f"slope of {word} on {other}"
    for survey in posterior.catalog.surveys:
        result |= {f"{name}_{survey}": f"{text}, in {survey}" for name, text in _SHARED.items()}
    for k in range(1, posterior.config.population.components + 1):
        result |= {f"mixture_{kind}_{k}": f"{text} part {k}" for kind, text in _PARTS.items()}
    return result


def _setting(value: Any) -> str:
    if isinstance(value, Mapping):
        return (
            f"{value['mean']:g} ± {value['sd']:g}"
            if set(value) == {"mean", "sd"}
            else f"({_settings(value)})"
        )
    if isinstance(value, list | tuple):
        return ", ".join(map(_setting, value)) if len(value) <= 8 else f"({len(value)} values)"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _settings(table: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {_setting(value)}" for key, value in table.items())


def _selection(config: Config) -> str:
    if (cut := config.selection) is None:
        return ""
    limit = "each cluster's own threshold"
    if cut.threshold is not None:
        pairs = zip(np.atleast_1d(cut.threshold), cut.redshifts, strict=False)
        limit = ", ".join(f"{value:g} at z = {z:g}" for value, z in pairs) or _setting(cut.threshold)
    edge = f", over a width of {cut.width:g} in its logarithm" if cut.width else ""
    return f"measured {cut.observable} above {limit}{edge}"


def _relation(posterior: Posterior, table: RelationConfig) -> list[str]:
    """The priors and fixed numbers of a relation. Those of an earlier release are not in its table."""
    if posterior.earlier_priors:
        return []
    keys = ["ln_normalisation", "mass_slope", "redshift_slope", "scatter", "correlation"]
    if "ln1pz" not in posterior.components:
        keys.remove("redshift_slope")
    stated = msgspec.to_builtins(table)
    return [_settings({key: stated[key] for key in keys if stated.get(key) not in (None, {})})]


def _concentration(posterior: Posterior) -> str:
    held, table = PUBLISHED.get(posterior.config.population.concentration), posterior.config.concentration
    law = f"held at {held}" if held else "a power law with scatter"
    return "; ".join([law, *([] if table is None else _relation(posterior, table))])


def _observable(posterior: Posterior, name: str) -> str:
    table = posterior.config.observables[name]
    measured = [_NOISES[table.noise], *["some limits"] * table.limits]
    measured += ["a depth for each cluster"] * has_depths(posterior.catalog, name)
    return "; ".join([", ".join(measured), *_relation(posterior, table)])


def statement(posterior: Posterior) -> dict[str, str]:
    """The model, by topic. It reads only the config's tables, so it needs no class of the user's."""
    config, catalog = posterior.config, posterior.catalog
    model, population = config.model, config.population
    own = {"name": model.profile} if isinstance(model.profile, str) else dict(model.profile)
    name = str(own.pop("name"))
    lens = ["NFW" if name == "nfw" else name, _settings(own)]
    lens += ["averaged over each annulus"] * (model.average_bins and catalog.radius_min is not None)
    lens += ["with the catalogue's boost"] * (catalog.boost is not None)
    lens += ["at the catalogue's known offsets"] * (catalog.offset is not None)
    shapes = {
        "gaussian": "Gaussian in ln M",
        "mixture": f"a mixture of {population.components} Gaussians in ln M",
        "mass_function": f"the halo mass function {population.mass_function}",
    }
    effects = {
        key.replace("_", " ").capitalize(): _settings(table) or "included"
        for key, table in config.effects.items()
    }
    return {
        "Profile": ", ".join(filter(None, lens)),
        **(effects or {"Effects": "none"}),
        "Masses": shapes[population.shape],
        "Concentration": _concentration(posterior),
        **{f"Observable {name}": _observable(posterior, name) for name in catalog.observables},
        "Selection": _selection(config) or "none modelled",
    }


def simulated(config: Config) -> str:
    """What a simulation under ``config`` has beyond its preset's haloes and noise, in one line."""
    parts = {
        "Effects": ", ".join(config.effects),
        "Observables": ", ".join((config.simulate or {}).get("observables", ())),
        "Selection": _selection(config),
    }
    line = " ".join(f"{topic}: {text or 'none'}." for topic, text in parts.items())
    return line if any(parts.values()) else f"{line} To add them, use --config, as with configs/euclid.toml."
