"""The NFW lens in closed form (Wright & Brainerd 2000), averaged around rings. Msun and proper Mpc."""

import numpy as np
from astropy import constants, units
from astropy.cosmology import FlatLambdaCDM

COSMOLOGY = FlatLambdaCDM(H0=70, Om0=0.28, Tcmb0=0)
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(64)


def distance(z):
    return COSMOLOGY.angular_diameter_distance(z).value


def critical_surface_density(z, z_source):
    beta = 1 - COSMOLOGY.comoving_distance(z).value / COSMOLOGY.comoving_distance(z_source).value
    return (constants.c**2 / (4 * np.pi * constants.G)).to_value("Msun/Mpc") / (distance(z) * beta)


def scales(mass, c, z, overdensity=200):
    """r_s, and 2 rho_s r_s, for a mass within `overdensity` times the critical density."""
    density = overdensity * COSMOLOGY.critical_density(z).to_value(units.Msun / units.Mpc**3)
    r_s = np.cbrt(3 * mass / (4 * np.pi * density)) / c
    return r_s, mass / (2 * np.pi * r_s**2 * (np.log1p(c) - c / (1 + c)))


def centred(x):
    """Sigma and DeltaSigma at x = R / r_s, in units of 2 rho_s r_s."""
    x = np.where(np.abs(x - 1) < 1e-6, 1 + 1e-6, np.maximum(x, 1e-4))  # both forms cancel there
    root = np.sqrt(np.abs(x**2 - 1))
    f = np.where(x < 1, np.log((1 + root) / x), np.arctan(root)) / root
    sigma = (1 - f) / (x**2 - 1)
    return sigma, 2 * (np.log(x / 2) + f) / x**2 - sigma


def displaced(x, offset):
    """The means of Sigma and of the tangential shear around rings x, of a halo `offset` from their centre."""
    t = (_NODES + 1) / 2
    phi, weights = np.pi * t**2, _WEIGHTS * t  # crowded where the ring passes the halo
    x = np.asarray(x)[..., None]
    outward, sideways = x - offset * np.cos(phi), offset * np.sin(phi)  # from the halo to a point of the ring
    square = outward**2 + sideways**2
    sigma, shear = centred(np.sqrt(square))
    return sigma @ weights, (shear * (outward**2 - sideways**2) / square) @ weights


def rings(radius, r_s, strength, offset):
    """<kappa> and <gamma_t>, (clusters, *radius.shape). `strength` is 2 rho_s r_s / Sigma_cr."""
    x = np.multiply.outer(1 / r_s, radius)
    kappa, gamma = centred(x)
    for i in np.flatnonzero(offset):
        kappa[i], gamma[i] = displaced(x[i], offset[i] / r_s[i])
    strength = strength.reshape(-1, *[1] * radius.ndim)
    return strength * kappa, strength * gamma
