"""The Gaussian population of (ln M, ln c, ln(1+z)), as moments and as relations."""

from itertools import combinations

import numpy as np

from .mock import PIVOTS

COMPONENTS = ("lnM", "lnc", "ln1pz")
TAU = np.array([0.6, 0.35, 0.08])
COVARIANCE = np.outer(TAU, TAU) * np.array([[1, -0.2, 0.2], [-0.2, 1, -0.2], [0.2, -0.2, 1]])
LOWEST_LN1PZ = 0.02  # one cluster in a million is raised to this


def means(ln_mass, ln_c=1.3):
    return np.array([ln_mass, ln_c, 0.4])


def parameters(names, mu, covariance):
    """mu, tau and rho under pyhier's names."""
    tau = np.sqrt(np.diag(covariance))
    values = {f"mu_{name}": mu[i] for i, name in enumerate(names)}
    values |= {f"tau_{name}": tau[i] for i, name in enumerate(names)}
    for (i, a), (j, b) in combinations(enumerate(names), 2):
        values[f"rho_{a}_{b}"] = covariance[i, j] / (tau[i] * tau[j])
    return {name: float(value) for name, value in values.items()}


def conditional(mu, y, on):
    """The relation of the component y to those in `on`."""
    i, given = COMPONENTS.index(y), [COMPONENTS.index(name) for name in on]
    slopes = np.linalg.solve(COVARIANCE[np.ix_(given, given)], COVARIANCE[given, i])
    return {
        "normalisation": mu[i] + slopes @ (np.array([PIVOTS[name] for name in on]) - mu[given]),
        **{f"slope_{name}": slope for name, slope in zip(on, slopes, strict=True)},
        "scatter": np.sqrt(COVARIANCE[i, i] - slopes @ COVARIANCE[given, i]),
    }


def follow(relation, clusters, deviate):
    """y on the relation, `deviate` scatters from its mean."""
    on = [name for name in PIVOTS if f"slope_{name}" in relation]
    trend = sum(relation[f"slope_{name}"] * (clusters[name] - PIVOTS[name]) for name in on)
    return relation["normalisation"] + trend + relation["scatter"] * deviate


def draw(rng, mu, n):
    ln_mass, ln_c, ln1pz = rng.multivariate_normal(mu, COVARIANCE, n, method="cholesky").T
    return {"lnM": ln_mass, "lnc": ln_c, "ln1pz": np.maximum(ln1pz, LOWEST_LN1PZ)}
