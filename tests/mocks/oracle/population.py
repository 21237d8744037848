"""The Gaussian population of (ln M, ln c, ln(1+z)), and the prior on its nine parameters.

A population is a dict by the names in `NAMES`, of numbers or of arrays of one shape.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import ndtr

from ..gaussian import COMPONENTS

NAMES = (
    "mu_lnM", "mu_lnc", "mu_ln1pz", "tau_lnM", "tau_lnc", "tau_ln1pz",
    "rho_lnM_lnc", "rho_lnM_ln1pz", "rho_lnc_ln1pz",
)  # fmt: skip
_DEFAULT_MEANS = {"lnM": 32.0, "lnc": 1.0, "ln1pz": 0.3}


class AtRedshift(NamedTuple):
    """The population at one redshift, in terms of two independent standard normals u and v:

    ln M = mass + mass_u u
    ln c = c + c_u u + c_v v
    """

    mass: np.ndarray
    c: np.ndarray
    mass_u: np.ndarray
    c_u: np.ndarray
    c_v: np.ndarray

    def point(self, u, v):
        """ln M and ln c."""
        return self.mass + self.mass_u * u, self.c + self.c_u * u + self.c_v * v

    def density(self, ln_mass, ln_c):
        """The probability density in ln M and ln c. It needs both scatters to be positive."""
        u = (ln_mass - self.mass) / self.mass_u
        v = (ln_c - self.c - self.c_u * u) / self.c_v
        return np.exp(-0.5 * (u * u + v * v)) / (2 * np.pi * self.mass_u * self.c_v)

    def pick(self, index):
        """Every field, indexed in the same way."""
        return AtRedshift(*(field[index] for field in self))


def at_redshift(values, ln1pz):
    """The population given ln(1+z). tau_lnM and tau_lnc may be 0, since nothing is divided by them."""
    rho_mc, rho_mz, rho_cz = values["rho_lnM_lnc"], values["rho_lnM_ln1pz"], values["rho_lnc_ln1pz"]
    deviate = (ln1pz - values["mu_ln1pz"]) / values["tau_ln1pz"]
    # The Cholesky factor of the correlations, in the order z, M, c.
    mass_u = np.sqrt(1 - rho_mz**2)
    c_u = (rho_mc - rho_mz * rho_cz) / mass_u
    c_v_squared = 1 - rho_cz**2 - c_u**2
    if np.any(c_v_squared < -1e-12):
        raise ValueError("no population has these three correlations together")
    fields = np.broadcast_arrays(
        values["mu_lnM"] + values["tau_lnM"] * rho_mz * deviate,
        values["mu_lnc"] + values["tau_lnc"] * rho_cz * deviate,
        values["tau_lnM"] * mass_u,
        values["tau_lnc"] * c_u,
        values["tau_lnc"] * np.sqrt(np.maximum(c_v_squared, 0)),
    )
    return AtRedshift(*fields)


def correlations(rho_mz, rho_cz, partial):
    """The three rho, from those with redshift and from `partial`, that of ln M and ln c at fixed redshift.

    Any three numbers between -1 and 1 give a valid matrix.
    """
    rho_mc = rho_mz * rho_cz + partial * np.sqrt((1 - rho_mz**2) * (1 - rho_cz**2))
    return {"rho_lnM_lnc": rho_mc, "rho_lnM_ln1pz": rho_mz, "rho_lnc_ln1pz": rho_cz}


class Prior:
    """mu ~ Normal, tau ~ Gamma and Omega ~ LKJ(eta), from a dict like pyhier's table [priors].

    Under LKJ(eta) in three dimensions, the arguments of `correlations` are independent. On (-1, 1), the two
    with redshift are Beta(eta + 1/2, eta + 1/2), and the partial one is Beta(eta, eta).
    """

    def __init__(self, priors=None):
        priors = priors or {}
        self.mu, self.tau = {}, {}
        for name in COMPONENTS:
            table = priors.get(name, {})
            self.mu[name] = stats.norm(table.get("mu_mean", _DEFAULT_MEANS[name]), table.get("mu_sd", 1.0))
            self.tau[name] = stats.gamma(table.get("tau_shape", 2.0), scale=1 / table.get("tau_rate", 3.0))
        eta = priors.get("lkj_concentration", 10.0)
        self.rho = [stats.beta(shape, shape, loc=-1, scale=2) for shape in (eta + 0.5, eta + 0.5, eta)]

    def from_scores(self, scores):
        """All parameters but the redshifts' own two, from (..., 7) scores that the prior makes N(0, 1).

        The scores are of mu_lnM, mu_lnc, tau_lnM, tau_lnc, and the arguments of `correlations`.
        """
        scores = np.moveaxis(scores, -1, 0)
        levels = ndtr(np.clip(scores, -7, 7))  # further out, a level would round to 1
        values = {}
        for i, name in enumerate(("lnM", "lnc")):
            values[f"mu_{name}"] = self.mu[name].mean() + self.mu[name].std() * scores[i]
            values[f"tau_{name}"] = self.tau[name].ppf(levels[2 + i])
        return values | correlations(*(rho.ppf(x) for rho, x in zip(self.rho, levels[4:], strict=True)))

    def draw(self, rng, size=()):
        """Exact draws of all nine parameters. `size` is a tuple."""
        values = self.from_scores(rng.normal(size=(*size, 7)))
        values["mu_ln1pz"] = self.mu["ln1pz"].rvs(size, random_state=rng)
        values["tau_ln1pz"] = self.tau["ln1pz"].rvs(size, random_state=rng)
        return {name: values[name] for name in NAMES}

    def given_redshifts(self, scores, ln1pz):
        """mu_ln1pz and tau_ln1pz, from (draws, 2) scores that are N(0, 1) given the redshifts alone."""
        n, centre, spread = len(ln1pz), self.mu["ln1pz"].mean(), self.mu["ln1pz"].std()
        # With mu integrated out, the density of ln tau is
        # tau p(tau) tau^-(n - 1) exp(-n var / 2 tau^2) N(mean | centre, spread^2 + tau^2 / n).
        grid = np.geomspace(1e-5, 1e2, 20_000)
        log_density = self.tau["ln1pz"].logpdf(grid) - (n - 2) * np.log(grid)
        log_density -= n * ln1pz.var() / (2 * grid**2)
        log_density += stats.norm.logpdf(ln1pz.mean(), centre, np.sqrt(spread**2 + grid**2 / n))
        density = np.exp(log_density - log_density.max())
        levels = (density.cumsum() - density / 2) / density.sum()
        tau = np.interp(ndtr(np.clip(scores[:, 1], -7, 7)), levels, grid)
        # Given tau, mu is normal.
        precision = 1 / spread**2 + n / tau**2
        mean = (centre / spread**2 + ln1pz.sum() / tau**2) / precision
        return {"mu_ln1pz": mean + scores[:, 0] / np.sqrt(precision), "tau_ln1pz": tau}
