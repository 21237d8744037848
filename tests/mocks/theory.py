"""The halo mass function and a published c(M, z), from colossus, as splines in (ln(1+z), ln M200c)."""

from functools import cache

import numpy as np
from colossus.cosmology import cosmology
from colossus.halo.concentration import concentration
from colossus.lss.mass_function import massFunction
from scipy.interpolate import RectBivariateSpline

H = 0.7
LN_MASS = np.linspace(np.log(1e12), np.log(1e16), 160)
LN1PZ = np.linspace(0, 0.85, 35)


def _spline(function):
    """Of ln function(M in Msun/h, z). colossus's global cosmology is put back afterwards."""
    ours = cosmology.Cosmology(
        name="mocks", flat=True, H0=100 * H, Om0=0.28, Ob0=0.28 * 0.0463 / 0.2865, sigma8=0.82, ns=0.965,
        relspecies=False, persistence="",
    )  # fmt: skip
    previous = cosmology.current_cosmo
    cosmology.setCurrent(ours)
    try:
        table = [function(H * np.exp(LN_MASS), z) for z in np.expm1(LN1PZ)]
    finally:
        cosmology.setCurrent(previous)
    return RectBivariateSpline(LN1PZ, LN_MASS, np.log(table))


@cache
def tinker08():
    """ln dn / dln M."""
    return _spline(lambda mass, z: massFunction(mass, z, mdef="200c", model="tinker08", q_out="dndlnM"))


@cache
def diemer15():
    """ln c200c."""
    return _spline(lambda mass, z: concentration(mass, "200c", z, model="diemer15", range_warning=False))
