"""Mocks of observables as they are measured: with linear noise, as counts, as significances, or as limits."""

from functools import partial
from typing import NamedTuple

import numpy as np

from . import scaling, survey
from .mock import Mock

LUMINOSITY = scaling.Relation(norm=0.0, slope_lnM=1.5, slope_ln1pz=1.0, scatter=0.4)
ZETA = scaling.Relation(norm=0.95, slope_lnM=1.5, slope_ln1pz=0.6, scatter=0.2)  # in a field of depth 1
LOWEST_ZETA = 2.0
DEPTHS = (0.8, 1.0, 1.3, 1.7)  # of the SZ survey's fields

LINEAR_ERRORS = (0.2, 0.6)  # the range of L_err; a sixth of the Gaussian population is then negative
# Under a mass function the cut has to stand well clear of the noise. Otherwise the countless light haloes
# scatter into the sample, and its make-up depends on where the mass function is taken to end.
LINEAR_ERRORS_UNDER_MASS_FUNCTION = (0.03, 0.06)
FRACTIONAL_ERRORS = (0.1, 0.3)
COUNT_ERRORS = (0.0, 0.0, 1.0, 2.0)

THRESHOLD_FACTORS = (0.9, 1.3)  # the range of a cluster's own threshold, over the usual one
LIMIT_FACTORS = (0.9, 1.1)  # likewise of its limits
PILOT_SIZE = 4000


# Each noise takes the true values. It returns the columns by their suffix, and which haloes are detectable.
def _normal(rng, true, errors=LINEAR_ERRORS):
    error = rng.uniform(*errors, len(true))
    return {"": rng.normal(true, error), "_err": error}, True


def _lognormal(rng, true):
    fractional_error = rng.uniform(*FRACTIONAL_ERRORS, len(true))
    value = rng.lognormal(np.log(true), fractional_error)
    return {"": value, "_err": fractional_error * value}, True


def _poisson(rng, true):
    error = rng.choice(COUNT_ERRORS, len(true))
    return {"": rng.normal(rng.poisson(true), error), "_err": error}, True


def _sz(rng, true):
    depth = rng.choice(DEPTHS, len(true))
    zeta = depth * true
    xi = rng.normal(np.sqrt(zeta**2 + 3), 1)
    return {"": xi, "_err": np.ones(len(true)), "_depth": depth}, zeta > LOWEST_ZETA


NOISES = {"normal": _normal, "lognormal": _lognormal, "poisson": _poisson, "sz": _sz}


class Kind(NamedTuple):
    name: str  # of the observable
    relation: scaling.Relation
    noise: str
    threshold: float
    lowest_mass: float = 4e12  # a lighter halo never passes the cut
    upper_share: float = 0.0  # of the sample, that has only an upper limit
    lower_share: float = 0.0


MEASUREMENTS = {
    "normal": Kind("L", LUMINOSITY, "normal", 0.5),
    "upper_limits": Kind("L", LUMINOSITY, "normal", 0.5, upper_share=0.25),
    "lognormal_limits": Kind("L", LUMINOSITY, "lognormal", 0.5, upper_share=0.2, lower_share=0.1),
    "poisson": Kind("richness", scaling.RICHNESS, "poisson", 19.5),
    "sz": Kind("xi", ZETA, "sz", 5.0, lowest_mass=4e13),
}


def _own_thresholds(rng, kind, n):
    thresholds = kind.threshold * rng.uniform(*THRESHOLD_FACTORS, n)
    return np.floor(thresholds) + 0.5 if kind.noise == "poisson" else thresholds  # no count ties with it


def _sampler(kind, mass_function, own_thresholds):
    """A function of (rng, n) that draws selected haloes, with their catalogue's columns."""
    noise = NOISES[kind.noise]
    if mass_function and kind.noise == "normal":
        noise = partial(noise, errors=LINEAR_ERRORS_UNDER_MASS_FUNCTION)

    def measure(rng, haloes):
        n = len(haloes["lnM"])
        ln_true = kind.relation.at(haloes, rng.normal(size=n))
        by_suffix, detectable = noise(rng, np.exp(ln_true))
        threshold = kind.threshold if mass_function else -np.inf
        if own_thresholds:
            threshold = by_suffix["_threshold"] = _own_thresholds(rng, kind, n)
        columns = {kind.name + suffix: column for suffix, column in by_suffix.items()}
        return columns | {f"ln{kind.name}": ln_true}, detectable & (columns[kind.name] > threshold)

    if mass_function:
        return partial(scaling.from_mass_function, measure=measure, lowest_mass=kind.lowest_mass)
    return partial(scaling.from_gaussian, measure=measure)


def _with_limits(rng, kind, columns, pilot):
    """The columns, with a limit in place of each value beyond it.

    The limits come from `pilot`, the values of another sample, so they know nothing of these clusters.
    """
    name, value = kind.name, columns[kind.name]
    sides = {"upper": (kind.upper_share, np.less), "lower": (kind.lower_share, np.greater)}
    columns = dict(columns)
    for side, (share, is_beyond) in sides.items():
        if not share:
            continue
        usual_limit = np.quantile(pilot, share if side == "upper" else 1 - share)
        limit = usual_limit * rng.uniform(*LIMIT_FACTORS, len(value))
        censored = is_beyond(value, limit)
        columns[name] = np.where(censored, np.nan, columns[name])
        columns[f"{name}_{side}"] = np.where(censored, limit, np.nan)
        if kind.noise == "lognormal":  # the error is then a fraction of the limit
            columns[f"{name}_err"] = columns[f"{name}_err"] * np.where(censored, limit / value, 1)
    return columns


def _config(kind, mass_function, own_thresholds):
    config = {
        "catalog": {"observables": [kind.name]},
        "observables": {kind.name: {"noise": kind.noise}},
        "population": scaling.population_table(mass_function),
    }
    if own_thresholds:
        config["selection"] = {"observable": kind.name}
    elif mass_function:
        config["selection"] = {"observable": kind.name, "threshold": kind.threshold}
    return config


def measured(
    kind, n, seed=0, *, mass_function=False, own_thresholds=False, source_density=12.0, radii=(0.2, 3.0)
):
    """A mock of n clusters with one observable, measured in one of the ways in `MEASUREMENTS`.

    With `mass_function`, which "sz" always has, the sample is cut on the measured value. With
    `own_thresholds` it is cut whatever the population, and each cluster has its threshold in a column.
    The cut comes before the limits, so a value with an upper limit is also known to be above its threshold.
    """
    if kind not in MEASUREMENTS:
        raise ValueError(f"unknown measurement {kind!r}; choose from {', '.join(MEASUREMENTS)}")
    mass_function = mass_function or kind == "sz"
    rng, kind = np.random.default_rng(seed), MEASUREMENTS[kind]
    draw = _sampler(kind, mass_function, own_thresholds)

    sample = draw(rng, n)
    clusters = {name: sample.pop(name) for name in ("lnM", "ln1pz", f"ln{kind.name}")}
    clusters["lnc"] = scaling.CONCENTRATION.at(clusters, rng.normal(size=n))
    if kind.upper_share or kind.lower_share:
        sample = _with_limits(rng, kind, sample, pilot=draw(rng, PILOT_SIZE)[kind.name])

    z, bins = np.expm1(clusters["ln1pz"]), survey.Bins(radii, 8, averaged=False)
    signal, clusters["largest_kappa"] = survey.reduced_shear(bins, clusters["lnM"], clusters["lnc"], z)
    columns = survey.observe(rng, bins, z, signal, source_density)
    clusters["signal_to_noise"] = np.linalg.norm(signal / columns["gt_err"], axis=1)
    return Mock(
        columns=survey.rows(columns | {name: column[:, None] for name, column in sample.items()}),
        clusters={"cluster_id": columns["cluster_id"][:, 0], **clusters},
        parameters=kind.relation.parameters(kind.name) | scaling.CONCENTRATION.parameters("c"),
        config=_config(kind, mass_function, own_thresholds),
        ignored={},
    )
