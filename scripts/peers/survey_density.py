"""The joint posterior of a richness-selected survey as one flat, hand-written JAX density.

Each cluster contributes, given its redshift,

    dn/dlnM  p(richness | M)  p(c, M_lens | M, richness)  p(shear | c, M_lens) / P(selected).

That richness is the measured one: the true is integrated out. The centring offset is summed over a grid.
A position is the coordinates of `NAMES`, then three a cluster that are nearly standard normals: of the
halo mass given the richness, and of the concentration and the lensing mass given both.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, logsumexp, sigmoid
from jax.scipy.special import ndtr

from . import survey_problem as problem
from .survey_problem import Survey, to_unit_interval

# Each parameter's prior (family and two numbers), where its chain starts, and its rough posterior sd in the
# unconstrained coordinate for 2,000 clusters. A prior's numbers are its mean and sd; for "gamma" they are
# its shape and rate. The prior of norm_lnrichness comes from the catalogue.
PARAMETERS = {
    "norm_lnrichness": ("normal", None, None, 3.5, 0.05),
    "slope_lnrichness_lnM": ("positive normal", 0.0, 2.0, 0.9, 0.05),
    "slope_lnrichness_ln1pz": ("normal", 0.0, 3.0, 0.0, 0.2),
    "scatter_lnrichness": ("gamma", 2.0, 3.0, 0.25, 0.15),
    "norm_lnc": ("normal", 1.0, 1.0, 1.2, 0.1),
    "slope_lnc_lnM": ("normal", 0.0, 0.3, 0.0, 0.1),
    "slope_lnc_ln1pz": ("normal", 0.0, 1.0, 0.0, 0.5),
    "scatter_lnc": ("gamma", 2.0, 3.0, 0.3, 0.3),
    "corr_lnc_lnrichness": ("correlation", 0.0, 0.2**0.5, 0.0, 1.0),  # Beta(2, 2) on (-1, 1)
    "lensing_mass_correlation_richness": ("correlation", 0.2, 0.2, 0.2, 0.4),
    "lensing_mass_bias": ("lognormal", 0.938, 0.028, 0.938, 0.03),
    "lensing_mass_scatter": ("lognormal", 0.214, 0.04, 0.214, 0.2),
    "miscentring_fraction": ("beta", 0.25, 0.08, 0.25, 0.4),
    "miscentring_scale_mpc": ("lognormal", 0.2, 0.05, 0.2, 0.2),
    "boost_amplitude": ("lognormal", 0.05, 0.01, 0.05, 0.2),
    "calibration_shear_bias": ("normal", 0.0, 0.002, 0.0, 0.002),
    "calibration_distance_bias": ("normal", 0.0, 0.01, 0.0, 0.01),
}
NAMES = tuple(PARAMETERS)


def start(survey: Survey, key):
    return jax.random.normal(key, (len(NAMES) + 3 * survey.ln1pz.size,))


def _log_beta(fraction, mean, sd):
    """The log density of the beta distribution with this mean and sd, up to a constant."""
    count = mean * (1 - mean) / sd**2 - 1
    return (mean * count - 1) * jnp.log(fraction) + ((1 - mean) * count - 1) * jnp.log1p(-fraction)


def _constrain(family, origin, step):
    """The value that is `step` from `origin` in the unconstrained coordinate, and the log Jacobian."""
    if family == "normal":
        return origin + step, 0.0
    if family in ("beta", "correlation"):
        fraction = origin if family == "beta" else (1 + origin) / 2
        logit = np.log(fraction / (1 - fraction)) + step
        value = sigmoid(logit) if family == "beta" else 2 * sigmoid(logit) - 1
        return value, log_sigmoid(logit) + log_sigmoid(-logit)
    return origin * jnp.exp(step), step


def _log_prior(family, value, first, second):
    """Up to a constant."""
    if family == "gamma":
        return (first - 1) * jnp.log(value) - second * value
    if family == "beta":
        return _log_beta(value, first, second)
    if family == "correlation":
        return _log_beta((1 + value) / 2, (1 + first) / 2, second / 2)
    if family == "lognormal":
        variance = np.log1p((second / first) ** 2)
        return -0.5 * (jnp.log(value / first) + variance / 2) ** 2 / variance - jnp.log(value)
    return -0.5 * ((value - first) / second) ** 2


def _parameters(survey: Survey, position):
    """The parameters by name, and the log of their prior density in the position's coordinates."""
    values, total = {}, 0.0
    for i, (name, (family, _, _, origin, width)) in enumerate(PARAMETERS.items()):
        values[name], log_jacobian = _constrain(family, origin, width * position[i])
        total += log_jacobian

    # The residuals of c and lensing mass are uncorrelated, so their correlations with the richness's must
    # lie within the unit circle. One is scaled to the room that the other leaves, and no step can hit a wall.
    room = jnp.sqrt(1 - values["lensing_mass_correlation_richness"] ** 2)
    values["corr_lnc_lnrichness"] *= room
    total += jnp.log(room)

    for name, (family, first, second, _, _) in PARAMETERS.items():
        if name == "norm_lnrichness":
            first, second = survey.ln_richness.mean(), 1 + 2 * survey.ln_richness.std()
        total += _log_prior(family, values[name], first, second)
    return values, total


def _ln_abundance(survey: Survey, m):
    """Each cluster's ln dn/dlnM, and its first and second derivatives by m. Horner's rule."""
    t, scale = to_unit_interval(m, problem.MASS_RANGE), 2 / np.ptp(problem.MASS_RANGE)
    inside = t.clip(-1, 1)
    value, slope, half_curvature = survey.mass_function[-1], 0.0, 0.0
    for coefficient in survey.mass_function[-2::-1]:
        half_curvature = half_curvature * inside + slope
        slope = slope * inside + value
        value = value * inside + coefficient
    wall = 1e3 * (t - inside) ** 2
    return value - wall, scale * slope, 2 * scale**2 * half_curvature


def _halo_mass(survey: Survey, values, deviate):
    """Each m, the measured richness's residual in units of its sd, that sd, and the log density of both."""
    slope = values["slope_lnrichness_lnM"]
    sd = jnp.sqrt(values["scatter_lnrichness"] ** 2 + survey.richness_error**2)
    at_pivot = values["norm_lnrichness"] + values["slope_lnrichness_ln1pz"] * survey.ln1pz
    naive_mass, naive_width = (survey.ln_richness - at_pivot) / slope, sd / slope

    # Laplace's approximation to the mass given the richness takes out the Eddington bias.
    _, gradient, curvature = _ln_abundance(survey, naive_mass)
    variance = 1 / (naive_width**-2 + jnp.maximum(-curvature, 0))
    m = naive_mass + variance * gradient + jnp.sqrt(variance) * deviate

    residual = (naive_mass - m) / naive_width
    log_density = _ln_abundance(survey, m)[0] - 0.5 * residual**2 + 0.5 * jnp.log(variance / sd**2)
    return m, residual, sd, log_density


def _log_selection(survey: Survey, values):
    """The sum over clusters of ln Int dn/dlnM P(measured richness > threshold | M) dlnM."""
    at_pivot = values["norm_lnrichness"] + values["slope_lnrichness_ln1pz"] * survey.node_ln1pz
    mean = at_pivot[:, None] + values["slope_lnrichness_lnM"] * problem.MASS_NODES
    sd = jnp.sqrt(values["scatter_lnrichness"] ** 2 + survey.node_error**2)
    chance = ndtr((mean - np.log(problem.THRESHOLD)) / sd[:, None])
    return survey.node_weight @ jnp.log((survey.node_abundance * chance).sum(1))


def _lens(survey: Survey, values, m, residual, sd, deviates):
    """ln c and the lensing mass's m, given the halo mass and the measured richness's residual."""
    intrinsic_share = values["scatter_lnrichness"] / sd
    c_correlation = values["corr_lnc_lnrichness"] * intrinsic_share
    lens_correlation = values["lensing_mass_correlation_richness"] * intrinsic_share

    # The Cholesky factor of the three residuals' correlations.
    c_own = jnp.sqrt(1 - c_correlation**2)
    lens_on_c = -c_correlation * lens_correlation / c_own
    lens_own = jnp.sqrt(1 - lens_correlation**2 - lens_on_c**2)
    c_residual = c_correlation * residual + c_own * deviates[0]
    lens_residual = lens_correlation * residual + lens_on_c * deviates[0] + lens_own * deviates[1]

    mean_ln_c = values["norm_lnc"] + values["slope_lnc_lnM"] * m + values["slope_lnc_ln1pz"] * survey.ln1pz
    ln_c = mean_ln_c + values["scatter_lnc"] * c_residual
    m_lens = m + jnp.log(values["lensing_mass_bias"]) + values["lensing_mass_scatter"] * lens_residual
    return ln_c, m_lens


def reduced_shear(survey: Survey, values, ln_c, m_lens):
    """As measured: a list with an array (offsets, clusters) for each annulus.

    It is <gamma> / (1 - <kappa>), of the means over the annulus. XLA differentiates this loop twice as fast
    as one array with an axis of annuli.
    """
    ln_r_s = (survey.ln_r200 + m_lens / 3 - ln_c).clip(*problem.LN_SCALE_RADIUS_RANGE)
    t = to_unit_interval(ln_r_s, problem.LN_SCALE_RADIUS_RANGE)
    terms = [jnp.ones_like(t), t]
    while len(terms) < problem.SCALE_RADIUS_TERMS:
        terms.append(2 * t * terms[-1] - terms[-2])

    c = jnp.exp(ln_c)
    flattening = 1 + jnp.exp(2 * ln_r_s) / problem.FLATTENING_RADIUS**2
    strength = (1 + values["calibration_distance_bias"]) * survey.strength
    amplitude = strength * jnp.exp(m_lens) / (jnp.log1p(c) - c / (1 + c)) / flattening
    scaled_terms = amplitude * jnp.stack(terms)
    boost = 1 + values["boost_amplitude"] * survey.inverse_radius
    response = (1 + values["calibration_shear_bias"]) / boost
    shears = []
    for i, (sigma, delta_sigma) in enumerate(survey.profiles):
        kappa = jnp.dot(sigma, scaled_terms)
        measured_gamma = jnp.dot(response[i] * delta_sigma, scaled_terms)
        shears.append(measured_gamma / (1 - kappa))
    return shears


def shear_log_likelihood(survey: Survey, values, ln_c, m_lens):
    """Of each cluster, summed over offsets. Those too small for the grid count as centred."""
    x = np.exp(problem.LN_OFFSETS) / values["miscentring_scale_mpc"]
    spacing = problem.LN_OFFSETS[1] - problem.LN_OFFSETS[0]
    weights = values["miscentring_fraction"] * x**2 * jnp.exp(-x) * spacing
    log_weights = jnp.log(jnp.append(1 - weights.sum(), weights))
    chi_square = 0.0
    for i, model in enumerate(reduced_shear(survey, values, ln_c, m_lens)):
        chi_square += ((model - survey.shear[i]) * survey.inverse_error[i]) ** 2
    return logsumexp(log_weights[:, None] - chi_square / 2, axis=0)


def log_density(survey: Survey, position):
    values, log_prior = _parameters(survey, position)
    deviates = position[len(NAMES) :].reshape(3, -1)
    m, residual, sd, log_mass_density = _halo_mass(survey, values, deviates[0])
    ln_c, m_lens = _lens(survey, values, m, residual, sd, deviates[1:])
    log_lens_density = -0.5 * (deviates[1:] ** 2).sum(0)
    clusters = log_mass_density + log_lens_density + shear_log_likelihood(survey, values, ln_c, m_lens)
    return log_prior + clusters.sum() - _log_selection(survey, values)


def population(survey: Survey, position):
    """The parameters, in the order of `NAMES`."""
    values, _ = _parameters(survey, position)
    return jnp.stack([values[name] for name in NAMES])
