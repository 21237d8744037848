"""Mocks with mass proxies: missing values, selection, and populations that are not one Gaussian."""

import numpy as np
from scipy.special import ndtr

from . import gaussian, parents, survey
from .mock import PIVOTS, Mock, keep_rows

POPULATIONS = (
    "observable", "two_observables", "missing", "selection", "smooth_selection",
    "mass_function", "mixture", "held_concentration",
)  # fmt: skip
RELATIONS = {
    "lnrichness": {"normalisation": 3.4, "slope_lnM": 0.8, "slope_ln1pz": -0.3, "scatter": 0.25},
    "lnT": {"normalisation": 1.0, "slope_lnM": 0.6, "slope_ln1pz": 0.5, "scatter": 0.18},
}
SCATTER_CORRELATION = 0.4  # of richness and T, given M and z
REDSHIFT_CUT = (0.3, 0.7)  # of the smooth selection

_PARENTS = {
    "mass_function": parents.mass_function,
    "mixture": parents.mixture,
    "held_concentration": parents.held_concentration,
}
_SHAPES = {
    "mass_function": {"shape": "mass_function", "mass_function": "tinker08"},
    "mixture": {"shape": "mixture", "components": 2},
    "held_concentration": {"concentration": "diemer15"},
}


def _correlated(rng, correlation, n):
    first, second = rng.normal(size=(2, n))
    return first, correlation * first + np.sqrt(1 - correlation**2) * second


def _measure(rng, clusters):
    """The clusters with their true proxies, and with the catalogue's columns for them."""
    n = len(clusters["lnM"])
    deviates = zip(RELATIONS, _correlated(rng, SCATTER_CORRELATION, n), strict=True)
    true = {name: gaussian.follow(RELATIONS[name], clusters, deviate) for name, deviate in deviates}
    sd, correlation = rng.uniform(0.05, 0.2, (2, n)), rng.uniform(0.1, 0.7, n)
    richness, temperature = np.exp(np.array(list(true.values())) + sd * _correlated(rng, correlation, n))
    lean = rng.uniform(-0.1, 0.5, n)  # the interval leans upwards; half its width in the logarithm is sd
    measured = {
        "richness": richness,
        "richness_err": sd[0] * richness,
        "T": temperature,
        "T_err_low": -temperature * np.expm1(-sd[1] * (1 - lean)),
        "T_err_high": temperature * np.expm1(sd[1] * (1 + lean)),
        "richness_T_corr": correlation,
    }
    return clusters | true | measured, list(measured)


def _selection(case, mu):
    """The config's table. The threshold is the richness of the mean cluster."""
    middle = float(np.exp(gaussian.follow(RELATIONS["lnrichness"], {"lnM": mu[0], "ln1pz": mu[2]}, 0)))
    if case == "smooth_selection":
        thresholds = [factor * middle for factor in (0.75, 1.0, 1.4)]
        return {
            "observable": "richness",
            "threshold": thresholds,
            "redshifts": [0.35, 0.5, 0.65],
            "width": 0.2,
        }
    return {"observable": "richness", "threshold": middle} if case in ("selection", "mass_function") else None


def _selected(rng, clusters, selection):
    if "width" not in selection:
        return clusters["richness"] > selection["threshold"]
    z = np.expm1(clusters["ln1pz"])
    excess = np.log(clusters["richness"]) - np.interp(
        z, selection["redshifts"], np.log(selection["threshold"])
    )
    detected = rng.random(len(z)) < ndtr(excess / selection["width"])
    return detected & (z > REDSHIFT_CUT[0]) & (z < REDSHIFT_CUT[1])


def _sample(rng, case, mu, n, selection):
    """The first n clusters that pass the selection, and the names of their measured columns."""
    batches = []
    while sum(len(batch["lnM"]) for batch in batches) < n:
        batch, measured = _measure(rng, _PARENTS.get(case, gaussian.draw)(rng, mu, 1000))
        batches.append(keep_rows(batch, _selected(rng, batch, selection)) if selection else batch)
    return {name: np.concatenate([batch[name] for batch in batches])[:n] for name in batch}, measured


def _moments(mu, proxies):
    """mu, tau and rho of the three components and the proxies."""
    count, relations = len(proxies), [RELATIONS[name] for name in proxies]
    slopes = np.vstack([np.eye(3), [[r["slope_lnM"], 0, r["slope_ln1pz"]] for r in relations]])
    covariance, scatter = slopes @ gaussian.COVARIANCE @ slopes.T, [r["scatter"] for r in relations]
    covariance[3:, 3:] += np.outer(scatter, scatter) * np.where(np.eye(count), 1, SCATTER_CORRELATION)
    centre = [gaussian.follow(r, {"lnM": mu[0], "ln1pz": mu[2]}, 0) for r in relations]
    return gaussian.parameters([*gaussian.COMPONENTS, *proxies], [*mu, *centre], covariance)


def _truth(case, mu, proxies, selected):
    """The parameters and the relations that a fit can be held to."""
    parameters = {} if selected else _moments(mu, proxies)
    relations = {name: dict(RELATIONS[name]) for name in proxies}
    for name in proxies:
        parameters |= {f"slope_{name}_{on}": RELATIONS[name][f"slope_{on}"] for on in PIVOTS}
        parameters[f"scatter_{name}"] = RELATIONS[name]["scatter"]
    if case != "mass_function":
        relations["lnM"] = gaussian.conditional(mu, "lnM", ("ln1pz",))
    if case == "held_concentration":
        parameters = {name: value for name, value in parameters.items() if "lnc" not in name}
        parameters["scatter_lnc"] = parents.SCATTER_LNC
    else:
        relations["lnc"] = gaussian.conditional(mu, "lnc", ("lnM", "ln1pz"))
    return parameters, relations


def _with_gaps(rng, columns):
    """Rows in which a fifth of the clusters have no richness, and another tenth no profile."""
    n, bins = columns["gt"].shape
    share = rng.permutation(n)[:, None] / n
    no_proxy, no_profile = share < 0.2, share >= 0.9
    gaps = {name: np.where(no_proxy, np.nan, columns[name]) for name in ("richness", "richness_err")}
    gaps |= {name: np.where(no_profile, np.nan, columns[name]) for name in ("radius_mpc", "gt", "gt_err")}
    return keep_rows(survey.rows(columns | gaps), (~no_profile | (np.arange(bins) == 0)).ravel())


def _simpler_fits(case, columns, config):
    plain = {"catalog": config["catalog"]}
    if case == "missing":
        complete = np.isfinite(columns["richness"] + columns["gt"])
        return {"incomplete clusters dropped": (keep_rows(columns, complete), plain)}
    if case == "two_observables":
        independent = {name: column for name, column in columns.items() if name != "richness_T_corr"}
        return {"errors taken as independent": (independent, plain)}
    if case == "mass_function":
        selected = plain | {"selection": config["selection"]}
        return {"Gaussian, no selection": (columns, plain), "Gaussian, with selection": (columns, selected)}
    labels = {"mixture": "one Gaussian", "held_concentration": "free concentration"}
    return {labels.get(case, "no selection"): (columns, plain)} if config != plain else {}


def population(case="observable", n=5000, *, seed=0, source_density=12.0, ln_mass=32.5, radii=(0.2, 3.0)):
    """A mock of one of `POPULATIONS`, with n clusters after selection.

    `ln_mass` is the parent's mean ln M200c, and the mass whose richness is the selection's threshold.
    """
    if case not in POPULATIONS:
        raise ValueError(f"unknown population {case!r}; choose from {', '.join(POPULATIONS)}")
    rng, mu = np.random.default_rng(seed), gaussian.means(ln_mass)
    observables = ["richness", "T"] if case == "two_observables" else ["richness"]
    proxies, selection = [f"ln{name}" for name in observables], _selection(case, mu)
    tables = {
        "catalog": {"observables": observables},
        "selection": selection,
        "population": _SHAPES.get(case),
    }
    config = {name: dict(table) for name, table in tables.items() if table}

    sample, measured = _sample(rng, case, mu, n, selection)
    clusters = {name: sample[name] for name in (*gaussian.COMPONENTS, *proxies)}
    z, bins = np.expm1(clusters["ln1pz"]), survey.Bins(radii, 8, averaged=False)
    signal, clusters["largest_kappa"] = survey.reduced_shear(bins, clusters["lnM"], clusters["lnc"], z)
    columns = survey.observe(rng, bins, z, signal, source_density)
    clusters["signal_to_noise"] = np.linalg.norm(signal / columns["gt_err"], axis=1)
    clusters["cluster_id"] = columns["cluster_id"][:, 0]
    columns |= {name: sample[name][:, None] for name in measured if "T" in observables or "T" not in name}
    columns = _with_gaps(rng, columns) if case == "missing" else survey.rows(columns)
    parameters, relations = _truth(case, mu, proxies, selection is not None)
    return Mock(columns, clusters, parameters, config, _simpler_fits(case, columns, config), relations)
