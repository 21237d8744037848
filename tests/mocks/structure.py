"""Noise in a tangential shear profile from uncorrelated structure along the line of sight."""

from pathlib import Path

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import j0, j1

from . import halo

MULTIPOLES = (1.0, 1e6)
DISTANCES = 48


def spectrum(ell):
    """A smooth fit to pyccl's halofit C_kappa, for sources at z = 1.6: within 4% for l from 10 to 10^5."""
    fall, shoulder, tail = (1 + (ell / knee) ** 2 for knee in (40.93, 535.9, 6441.4))
    return 6.088e-08 * fall**-0.712 * shoulder**0.116 * tail**-0.546


def write_spectrum(folder):
    path, ell = Path(folder).absolute() / "convergence_spectrum.csv", np.geomspace(*MULTIPOLES, 601)
    np.savetxt(path, np.stack([ell, spectrum(ell)], 1), delimiter=",", header="l,C_kappa", comments="")
    return str(path)


def covariance(edges):
    """Between annuli whose edges are in radians: Int l dl / (2 pi) C_kappa J_i J_j."""
    ell = np.geomspace(*MULTIPOLES, 30_000)
    x = np.outer(ell, edges)
    bessel = 2 * np.diff(-2 * j0(x) - x * j1(x)) / np.diff(x**2)  # J2, averaged over each annulus
    weight = ell**2 * spectrum(ell) / (2 * np.pi) * np.log(ell[1] / ell[0])
    return (bessel.T * weight) @ bessel


def draw(rng, edges_mpc, z):
    """One realisation for each cluster, (clusters, bins)."""
    ln_distance = np.log(halo.distance(z))
    grid = np.linspace(ln_distance.min() - 0.01, ln_distance.max() + 0.01, DISTANCES)
    factors = np.linalg.cholesky([covariance(edges_mpc / distance) for distance in np.exp(grid)])
    deviates = rng.normal(size=(len(z), len(edges_mpc) - 1))
    return np.einsum("nij,nj->ni", CubicSpline(grid, factors)(ln_distance), deviates)
