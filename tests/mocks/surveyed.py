"""The model that surveys fit: a mass function, a cut on richness, a lensing mass, and lensing systematics."""

import numpy as np

from . import halo, offset_table, scaling, survey
from .mock import Mock

THRESHOLD = 20.0  # on the measured richness
LOWEST_MASS = 4e12  # a halo this light is over 7 sd below the threshold
RICHNESS_ERRORS = (0.1, 0.2)  # the range of the sd of the measured logarithm
CONCENTRATION_CORRELATION = -0.2  # of the residuals of ln c and ln richness
CORRELATION_PRIOR = {"mean": 0.2, "sd": 0.2}  # likewise, of ln(lensing mass) and ln richness
CHUNK = 128  # clusters whose rings are worked out together

# Each parameter's prior (family, mean and sd), and its true value unless that is drawn from the prior.
PARAMETERS = {
    "calibration": {
        "shear_bias": ("normal", 0.0, 0.002, 0.002),
        "distance_bias": ("normal", 0.0, 0.01, -0.01),
    },
    "boost": {"amplitude": ("lognormal", 0.05, 0.01, 0.06)},
    "miscentring": {
        "fraction": ("beta", 0.25, 0.08, 0.32),
        "scale_mpc": ("lognormal", 0.2, 0.05, 0.16),
    },
    "lensing_mass": {
        "bias": ("lognormal", 0.938, 0.028, 0.91),
        "scatter": ("lognormal", 0.214, 0.04, 0.25),
    },
}


def draw_from_prior(rng, family, mean, sd):
    """A draw of the given mean and sd. The family "correlation" is a beta distribution on (-1, 1)."""
    if family == "correlation":
        return 2 * draw_from_prior(rng, "beta", (1 + mean) / 2, sd / 2) - 1
    if family == "beta":
        count = mean * (1 - mean) / sd**2 - 1
        return rng.beta(mean * count, (1 - mean) * count)
    if family == "lognormal":
        variance = np.log1p((sd / mean) ** 2)
        return rng.lognormal(np.log(mean) - variance / 2, np.sqrt(variance))
    return rng.normal(mean, sd)


def _effects(rng, names, truth, correlation):
    """The config's [effects], and the true values of their parameters."""
    tables, true = {name: {} for name in names}, {}
    for name in names:
        for key, (family, mean, sd, value) in PARAMETERS[name].items():
            tables[name][key] = {"mean": mean, "sd": sd}
            true[f"{name}_{key}"] = draw_from_prior(rng, family, mean, sd) if truth == "prior" else value
    if "boost" in names:
        tables["boost"]["slope"] = 1.0
    tables["lensing_mass"]["correlation"] = {"richness": dict(CORRELATION_PRIOR)}
    if truth == "prior":
        correlation = draw_from_prior(rng, "correlation", **CORRELATION_PRIOR)
    return tables, true | {"lensing_mass_correlation_richness": correlation}


def _measure_richness(rng, haloes):
    n = len(haloes["lnM"])
    residual = rng.normal(size=n)
    ln_true = scaling.RICHNESS.at(haloes, residual)
    fractional_error = rng.uniform(*RICHNESS_ERRORS, n)
    measured = np.exp(ln_true + fractional_error * rng.normal(size=n))
    columns = {
        "residual": residual,
        "lnrichness": ln_true,
        "richness": measured,
        "richness_err": fractional_error * measured,
    }
    return columns, measured > THRESHOLD


def _other_residuals(rng, richness_residual, correlation):
    """Those of ln c and ln(lensing mass), given the richness's. In the parent the two are uncorrelated."""
    with_richness = np.array([CONCENTRATION_CORRELATION, correlation])
    covariance = np.eye(2) - np.outer(with_richness, with_richness)
    remainder = rng.multivariate_normal([0, 0], covariance, len(richness_residual), method="cholesky")
    return np.outer(with_richness, richness_residual) + remainder.T


def _offsets(rng, n, true):
    if "miscentring_fraction" not in true:
        return np.zeros(n)
    is_offset = rng.random(n) < true["miscentring_fraction"]
    return np.where(is_offset, rng.gamma(2, true["miscentring_scale_mpc"], n), 0.0)


def _measured_shear(bins, clusters, z, true):
    """The shear without noise, (clusters, bins), and each cluster's largest convergence."""
    r_s, density = halo.scales(np.exp(clusters["lnM_lens"]), np.exp(clusters["lnc"]), z)
    efficiency = 1 + true.get("calibration_distance_bias", 0)
    strength = efficiency * density / halo.critical_surface_density(z, survey.Z_SOURCE)
    shear, largest_kappa = np.empty((len(z), len(bins.centres))), np.empty(len(z))
    for start in range(0, len(z), CHUNK):
        rows = slice(start, start + CHUNK)
        kappa, gamma = offset_table.rings(bins.rings, r_s[rows], strength[rows], clusters["offset_mpc"][rows])
        shear[rows] = bins.mean(gamma / (1 - kappa))
        largest_kappa[rows] = kappa.max((1, 2))
    response = 1 + true.get("calibration_shear_bias", 0)
    boost = bins.mean(1 + true.get("boost_amplitude", 0) / bins.rings)
    return response * shear / boost, largest_kappa


def survey_model(
    n,
    seed=0,
    *,
    truth="offset",
    correlation=0.3,
    miscentring=True,
    boost=True,
    calibration=True,
    source_density=12.0,
    radii=(0.2, 3.0),
):
    """A mock of n clusters with a measured richness above 20, in a survey like Euclid's.

    With `truth="offset"` each effect's parameter lies about one sd from its prior's mean, and the residuals
    of lensing mass and richness have the given `correlation`. With `truth="prior"` all of those are drawn
    from their priors. The relations of richness and concentration are the same either way.
    """
    if truth not in ("offset", "prior"):
        raise ValueError(f"unknown truth {truth!r}; choose from offset, prior")
    rng = np.random.default_rng(seed)
    switches = {"calibration": calibration, "boost": boost, "miscentring": miscentring, "lensing_mass": True}
    effects, true = _effects(rng, [name for name, on in switches.items() if on], truth, correlation)

    clusters = scaling.from_mass_function(rng, n, _measure_richness, LOWEST_MASS)
    richness = {name: clusters.pop(name)[:, None] for name in ("richness", "richness_err")}
    correlation = true["lensing_mass_correlation_richness"]
    concentration_residual, lensing_residual = _other_residuals(rng, clusters.pop("residual"), correlation)
    clusters["lnc"] = scaling.CONCENTRATION.at(clusters, concentration_residual)
    ln_mass_ratio = np.log(true["lensing_mass_bias"]) + true["lensing_mass_scatter"] * lensing_residual
    clusters["lnM_lens"] = clusters["lnM"] + ln_mass_ratio
    clusters["offset_mpc"] = _offsets(rng, n, true)

    z, bins = np.expm1(clusters["ln1pz"]), survey.Bins(radii, 8, averaged=True)
    signal, clusters["largest_kappa"] = _measured_shear(bins, clusters, z, true)
    columns = survey.observe(rng, bins, z, signal, source_density)
    clusters["signal_to_noise"] = np.linalg.norm(signal / columns["gt_err"], axis=1)

    relations = scaling.RICHNESS.parameters("richness") | scaling.CONCENTRATION.parameters("c")
    return Mock(
        columns=survey.rows(columns | richness),
        clusters={"cluster_id": columns["cluster_id"][:, 0], **clusters},
        parameters=relations | {"corr_lnc_lnrichness": CONCENTRATION_CORRELATION} | true,
        config={
            "catalog": {"observables": ["richness"]},
            "selection": {"observable": "richness", "threshold": THRESHOLD},
            "population": scaling.population_table(mass_function=True),
            "effects": effects,
        },
        ignored={},
    )
