"""Parent populations of (ln M, ln c, ln(1+z)), before any selection."""

import numpy as np

from . import gaussian, theory

MIXTURE = {"weights": np.array([0.7, 0.3]), "means": np.array([-0.3, 0.7]), "sds": np.array([0.3, 0.55])}
SCATTER_LNC = 0.3  # about the published relation
DEPTH = 2.6  # how far below the selection's ln M the mass function is drawn; over 6 sd of the proxy


def _with_concentration(rng, mu, ln_mass, ln1pz):
    clusters, relation = {"lnM": ln_mass, "ln1pz": ln1pz}, gaussian.conditional(mu, "lnc", ("lnM", "ln1pz"))
    return clusters | {"lnc": gaussian.follow(relation, clusters, rng.normal(size=len(ln_mass)))}


def mixture(rng, mu, n):
    """The Gaussian population's means and covariance, but M given z is skewed."""
    weights, means, sds = MIXTURE.values()
    part = rng.choice(2, n, p=weights)
    deviate = (rng.normal(means[part], sds[part]) - weights @ means) / np.sqrt(
        weights @ (sds**2 + (means - weights @ means) ** 2)
    )
    clusters = gaussian.draw(rng, mu, n)
    ln_mass = gaussian.follow(gaussian.conditional(mu, "lnM", ("ln1pz",)), clusters, deviate)
    return _with_concentration(rng, mu, ln_mass, clusters["ln1pz"])


def mass_function(rng, mu, n):
    """Those of 100 n candidates, flat in ln M, that survive rejection by the mass function."""
    ln1pz, lowest = gaussian.draw(rng, mu, 100 * n)["ln1pz"], mu[0] - DEPTH
    ln_mass, density = rng.uniform(lowest, theory.LN_MASS[-1], len(ln1pz)), theory.tinker08()
    keep = np.log(rng.random(len(ln1pz))) < density.ev(ln1pz, ln_mass) - density(theory.LN1PZ, lowest).max()
    return _with_concentration(rng, mu, ln_mass[keep], ln1pz[keep])


def held_concentration(rng, mu, n):
    clusters = gaussian.draw(rng, mu, n)
    median = theory.diemer15().ev(clusters["ln1pz"], clusters["lnM"])
    return clusters | {"lnc": median + SCATTER_LNC * rng.normal(size=n)}
