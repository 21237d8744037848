"""The Gaussian population of a survey, its redshifts, and the true values of its parameters."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from pyhier.errors import InputError
from pyhier.regression import regress
from pyhier.simulation.presets import Survey
from pyhier.specification import COMPONENTS, RelationConfig, Specification, parameter_names

_LOWEST_REDSHIFT = 0.01
_NO_SCATTER = 1e-6
_SOURCE_GAP = 0.05  # the least redshift between a lens and its sources


class Moments(NamedTuple):
    """Of (ln M, ln c, ln(1+z)), and then of any observables."""

    mu: np.ndarray
    tau: np.ndarray
    omega: np.ndarray

    @property
    def covariance(self) -> np.ndarray:
        return self.omega * np.outer(self.tau, self.tau)

    def regress(self, target: int, on: list[int]) -> tuple[np.ndarray, float]:
        """The slopes of one component on others, and its scatter about them."""
        slopes, variance = regress(self.covariance, on)
        return slopes[:, target], float(variance[target]) ** 0.5

    def expected(self, target: int, on: list[int], x: np.ndarray) -> np.ndarray:
        """The mean of one component given those others, for each row of ``x``."""
        return self.mu[target] + (x[:, on] - self.mu[on]) @ self.regress(target, on)[0]


def draw_gaussian(model: Survey, rng: np.random.Generator) -> tuple[np.ndarray, Moments]:
    """Draws (n, 3) and their true moments. A Gaussian in ln(1+z) reaches z < 0, so its ends are cut."""
    from scipy.stats import truncnorm

    mu, tau, correlation = np.array(model.mu), np.array(model.tau), model.correlation
    limits = np.log1p([_LOWEST_REDSHIFT, model.z_source - _SOURCE_GAP])
    if not limits[0] < mu[2] < limits[1]:
        raise InputError("the mean redshift in mu must lie between 0.01 and z_source - 0.05")
    redshift = truncnorm(*((limits - mu[2]) / max(tau[2], 1e-3 * np.ptp(limits))))
    slope = correlation[2]
    rest = correlation - np.outer(slope, slope)
    standard = redshift.rvs(model.n, random_state=rng)[:, None] * slope
    standard[:, :2] += rng.standard_normal((model.n, 2)) @ np.linalg.cholesky(rest[:2, :2]).T
    covariance = rest + redshift.var() * np.outer(slope, slope)
    sd = np.sqrt(covariance.diagonal())
    moments = Moments(mu + tau * slope * redshift.mean(), tau * sd, covariance / sd[:, None] / sd)
    return mu + tau * standard, moments


def concentration_residuals(x: np.ndarray, moments: Moments, rng: np.random.Generator) -> np.ndarray:
    """How far the ln c of each Gaussian draw, (n, 3), lies from its relation, in units of the scatter."""
    scatter = moments.regress(1, [0, 2])[1]
    if not scatter > _NO_SCATTER:  # other residuals may still be built on this one
        return rng.spawn(1)[0].standard_normal(len(x))
    return (x[:, 1] - moments.expected(1, [0, 2], x)) / scatter


def measure_redshifts(model: Survey, z: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The catalogue's columns of redshifts, with one value for each cluster."""
    columns = {"z_lens": z, "z_source": np.full(model.n, model.z_source)}
    if not model.z_lens_err:
        return columns
    from scipy.stats import truncnorm

    # The error is that at the mean redshift: one that followed the true redshift would give it away.
    scale = model.z_lens_err * np.exp(model.mu[2])
    ends = ((limit - z) / scale for limit in (_LOWEST_REDSHIFT / 2, model.z_source - _SOURCE_GAP / 2))
    measured = truncnorm.rvs(*ends, loc=z, scale=scale, random_state=rng)
    return columns | {"z_lens": np.atleast_1d(measured), "z_lens_err": np.full(model.n, scale)}


def _with_observables(moments: Moments, model: Survey, correlation: np.ndarray) -> Moments:
    if not (laws := model.observables.values()):
        return moments
    linear = np.r_[np.eye(3), [[law.mass_slope, 0, law.redshift_slope] for law in laws]]
    scatters = np.array([moments.regress(1, [0, 2])[1], *(law.scatter for law in laws)])
    of_residuals = correlation * np.outer(scatters, scatters)
    of_residuals[0, 0] = 0  # the moments have the concentration's own scatter already
    scattered = [1, *range(3, len(linear))]
    covariance = linear @ moments.covariance @ linear.T
    covariance[np.ix_(scattered, scattered)] += of_residuals
    tau = np.sqrt(covariance.diagonal())
    mu = np.r_[moments.mu, [law.median(*moments.mu[::2]) for law in laws]]
    return Moments(mu, tau, covariance / np.outer(tau, tau).clip(min=1e-300))


def _pivots(table: RelationConfig | None, model: Survey, config: Specification) -> tuple[float, float] | None:
    """The ln M and ln(1+z) at which a fit quotes a relation, or None if the catalogue would decide them."""
    table, population = table or RelationConfig(), config.population
    mass = table.pivot_mass or population.pivot_mass
    redshift = population.pivot_redshift if table.pivot_redshift is None else table.pivot_redshift
    if mass is None or redshift is None:
        return None
    one_redshift = not model.tau[2] and not model.z_lens_err  # the fit's relations then do not evolve
    return math.log(mass), model.mu[2] if one_redshift else math.log1p(redshift)


def _concentration_relation(moments: Moments, model: Survey, config: Specification) -> dict[str, float]:
    """The parameters of the relation of ln c that a fit leaves free."""
    slopes, scatter = moments.regress(1, [0, 2])
    if config.population.concentration != "free":
        return {"scatter_lnc": scatter}
    if config.concentration is None and config.population.shape != "mass_function":
        return {}
    truth = {"slope_lnc_lnM": float(slopes[0]), "slope_lnc_ln1pz": float(slopes[1]), "scatter_lnc": scatter}
    if pivots := _pivots(config.concentration, model, config):
        truth["norm_lnc"] = float(moments.mu[1] + (pivots - moments.mu[::2]) @ slopes)
    return truth


def true_parameters(
    moments: Moments, model: Survey, config: Specification, correlation: np.ndarray
) -> dict[str, float]:
    """Under the fit's names. Moments that a mass function or a published relation replaces are left out.

    ``correlation`` is that between the residuals of ln c and of the k observables, (k + 1, k + 1).
    """
    components = [*COMPONENTS, *(f"ln{name}" for name in model.observables)]
    mu, tau, omega = _with_observables(moments, model, correlation)
    rho = [omega[pair] for pair in combinations(range(len(components)), 2)]
    truth = dict(zip(parameter_names(components), np.r_[mu, tau, rho].tolist(), strict=True))
    if config.population.needs_pivot:
        mass_function = config.population.shape == "mass_function"
        gaussian = ["ln1pz"] if mass_function else [name for name in components if name != "lnc"]
        truth = {name: truth[name] for name in parameter_names(gaussian)}
    truth |= _concentration_relation(moments, model, config)
    for name, law in model.observables.items():
        if pivots := _pivots(config.observables.get(name), model, config):
            truth[f"norm_ln{name}"] = law.median(*pivots)
        truth |= {f"slope_ln{name}_lnM": law.mass_slope, f"slope_ln{name}_ln1pz": law.redshift_slope}
        truth[f"scatter_ln{name}"] = law.scatter
    return truth
