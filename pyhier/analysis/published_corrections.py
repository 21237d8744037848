"""What a mass function or a held c-M relation adds to a prediction from the stored Gaussian."""

import numpy as np
import torch
from numpy.polynomial.hermite_e import hermegauss

from pyhier.analysis.conditioning import Tilt
from pyhier.inference.posterior import Posterior
from pyhier.population.published import HeldRelation, MassFunction, published

_NODES, _WEIGHTS = hermegauss(8)
_WEIGHTS /= _WEIGHTS.sum()
_NEWTON_STEPS = 3
_FLATTEST = 0.02  # the least curvature of a log posterior, as a share of that under the stored Gaussian


def _published(posterior: Posterior) -> tuple[MassFunction | None, HeldRelation | None]:
    return published(posterior.config, "ln1pz" in posterior.components, "cpu")


def mass_function_tilt(posterior: Posterior, scale: float) -> Tilt:
    """The mass function's factor, for ln M in units of ``scale``. A row's place is its ln M and ln(1+z)."""
    function = _published(posterior)[0]
    assert function is not None

    def tilt(offset: np.ndarray, sd: np.ndarray, place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, ln1pz = place[:, 0] + scale * offset, torch.tensor(place[:, 1])

        def log_density(u: np.ndarray) -> np.ndarray:
            return function.log_factor(torch.from_numpy(mean + scale * sd * u), ln1pz).numpy() - u * u / 2

        peak, probes = np.zeros_like(mean), np.array([-1.0, 0.0, 1.0])[:, None, None]
        for _ in range(_NEWTON_STEPS):
            below, at, above = log_density(peak + probes)
            curvature = (2 * at - below - above).clip(min=_FLATTEST)
            peak = peak + ((above - below) / (2 * curvature)).clip(-5, 5)
        nodes = _NODES[:, None, None]
        u = peak + nodes / np.sqrt(curvature)
        log_weights = log_density(u) + nodes**2 / 2
        weights = np.exp(log_weights - log_weights.max(0)) * _WEIGHTS[:, None, None]
        shift = np.average(u, 0, weights)
        return shift, np.average((u - shift) ** 2, 0, weights)

    return tilt


def held_concentration(posterior: Posterior, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """``lnc_mean`` and ``lnc_sd``, with what the published relation has beyond the population's plane."""
    relation, zero = _published(posterior)[1], 0 * columns["lnM_mean"]
    assert relation is not None
    nodes, weights = hermegauss(3)
    across, along = (axis.reshape(-1, 1) for axis in np.meshgrid(nodes, nodes))
    weights = np.outer(weights, weights).ravel() / weights.sum() ** 2
    ln_mass = columns["lnM_mean"] + across * columns["lnM_sd"]
    ln1pz = columns.get("ln1pz_mean", zero + relation.pivot.ln1pz) + along * columns.get("ln1pz_sd", zero)
    rest = relation.rest(torch.tensor(ln_mass), torch.tensor(ln1pz)).numpy()
    plane = relation.mass_slope * ln_mass + relation.redshift_slope * ln1pz
    shift = weights @ rest
    added = weights @ ((rest - shift) * (rest - shift + 2 * (plane - weights @ plane)))
    return {"lnc_mean": columns["lnc_mean"] + shift, "lnc_sd": np.sqrt(columns["lnc_sd"] ** 2 + added)}
