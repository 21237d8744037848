"""Published concentrations and mass functions, from colossus. Masses are in Msun, without h."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pyhier.errors import InputError
from pyhier.lensing import spheres
from pyhier.lensing.cosmology import Cosmology
from pyhier.lensing.masses import check_definition, ln_reference_density
from pyhier.lensing.profiles import NFW

PUBLISHED = {
    "duffy08": "Duffy et al. 2008",
    "dutton14": "Dutton & Macciò 2014",
    "diemer15": "Diemer & Kravtsov 2015",
}
MASS_FUNCTIONS = {
    "tinker08": "Tinker et al. 2008",
    "despali16": "Despali et al. 2016",
    "bocquet16": "Bocquet et al. 2016",
    "watson13": "Watson et al. 2013",
}
_MOST_REDSHIFTS = 24  # colossus takes one at a time; more than these are interpolated
_LN_MASS_GRID = np.linspace(16.0, 39.0, 231)
_REDSHIFT_RANGE = (1e-8, 30.0)  # watson13 jumps to another fit at exactly z = 0
_LEAST_ABUNDANCE = 1e-250
_BISECTIONS = 10


@lru_cache(maxsize=4)
def _for_colossus(cosmology: Cosmology) -> Any:
    from colossus.cosmology.cosmology import Cosmology as Colossus

    evolving = (cosmology.w0, cosmology.wa) != (-1, 0)
    return Colossus(
        name="pyhier",
        flat=not cosmology.Ok0,
        H0=cosmology.H0,
        Om0=cosmology.Om0,
        Ode0=1 - cosmology.Om0 - cosmology.Ok0,
        Ob0=cosmology.baryons,
        sigma8=cosmology.sigma8,
        ns=cosmology.ns,
        relspecies=bool(cosmology.Tcmb0),
        persistence="",  # else it keeps tables in the home folder
        **({"de_model": "w0wa", "w0": cosmology.w0, "wa": cosmology.wa} if evolving else {}),
    )


@contextmanager
def colossus_cosmology(cosmology: Cosmology) -> Iterator[None]:
    """colossus reads a global cosmology. Set it for a block, and put back the user's."""
    from colossus.cosmology import cosmology as module

    previous = module.current_cosmo
    module.setCurrent(_for_colossus(cosmology))
    try:
        yield
    finally:
        module.setCurrent(previous)


def _concentration(
    name: str, mass: np.ndarray, z: float, cosmology: Cosmology, definition: str
) -> np.ndarray:
    """At one redshift. colossus would convert to a definition that was not fitted one mass at a time."""
    from colossus.halo.concentration import concentration, models

    if definition in models[name].mdefs:
        return concentration(mass * cosmology.h, definition, z, model=name, range_warning=False)
    new, old = (ln_reference_density(each, cosmology, np.array(z)) for each in (definition, "200c"))
    reach = 1 + 2 * abs(new - old)
    ln_mass = np.arange(np.log(mass.min()) - reach, min(np.log(mass.max()) + reach, 45), 0.05)
    ln_c = np.log(_concentration(name, np.exp(ln_mass), z, cosmology, "200c"))
    table = spheres.tabulate(NFW())
    converted = np.interp(np.interp(ln_c, table.ln_x, table.dilution) - new + old, table.dilution, table.ln_x)
    return np.exp(np.interp(np.log(mass), ln_mass + new - old + 3 * (converted - ln_c), converted))


def published_concentration(
    name: str, mass: ArrayLike, z: ArrayLike, cosmology: Cosmology | None = None, definition: str = "200c"
) -> np.ndarray:
    """The median concentration of a published relation, from colossus, continued beyond its fitted range.

    Parameters
    ----------
    name
        A key of `PUBLISHED`. "diemer15" has colossus's updated coefficients.
    mass, z
        The mass in Msun (no little h), and the redshift. They broadcast.
    cosmology
        By default, the paper's.
    definition
        Of both mass and concentration. One that the authors did not fit is converted from 200c, as NFW.
    """
    if name not in PUBLISHED:
        raise InputError(f"unknown relation {name!r}; the published ones are {', '.join(PUBLISHED)}")
    from scipy.interpolate import RectBivariateSpline

    cosmology, definition = cosmology or Cosmology(), check_definition(definition)
    mass, z = np.broadcast_arrays(np.asarray(mass, float), np.asarray(z, float))
    if not ((mass >= 1e6) & (mass <= 1e18) & (z >= 0) & (z <= 30)).all():
        raise InputError("a published concentration needs masses of 1e6 to 1e18 Msun, and z from 0 to 30")

    def at(masses: np.ndarray, redshift: float) -> np.ndarray:
        return _concentration(name, masses, redshift, cosmology, definition)

    redshifts = np.unique(z)
    with colossus_cosmology(cosmology):
        if len(redshifts) <= _MOST_REDSHIFTS:
            result = np.empty(mass.shape)
            for redshift in redshifts:
                result[z == redshift] = at(mass[z == redshift], redshift)
            return result
        ln_mass = np.linspace(np.log(mass.min()) - 0.1, np.log(mass.max()) + 0.1, 96)
        ln1pz = np.linspace(np.log1p(redshifts[0]), np.log1p(redshifts[-1]) + 1e-3, _MOST_REDSHIFTS)
        table = np.log([at(np.exp(ln_mass), redshift) for redshift in np.expm1(ln1pz)])
    return np.exp(RectBivariateSpline(ln1pz, ln_mass, table).ev(np.log1p(z), np.log(mass)))


def _ln_abundance(
    name: str, ln_mass: np.ndarray, z: float, cosmology: Cosmology, definition: str
) -> np.ndarray:
    from colossus.lss.mass_function import massFunction
    from scipy.interpolate import CubicSpline

    mass, h = np.exp(_LN_MASS_GRID), cosmology.h
    try:
        with np.errstate(all="ignore"):
            abundance = massFunction(mass * h, z, mdef=definition, model=name, q_out="dndlnM") * h**3
    except Exception as error:  # colossus raises nothing narrower
        raise InputError(
            f"mass function {name} does not cover {definition} at z = {z:.3g}: {error}"
        ) from None
    usable = np.logical_and.accumulate(np.isfinite(abundance) & (abundance > _LEAST_ABUNDANCE))
    if usable.sum() < 4:
        raise InputError(f"mass function {name} has no haloes of {definition} at z = {z:.3g}")
    spline = CubicSpline(_LN_MASS_GRID[usable], np.log(abundance[usable]))
    held = np.clip(ln_mass, spline.x[0], spline.x[-1])
    return spline(held) + spline(held, 1) * (ln_mass - held)


def _checked(name: str, definition: str) -> str:
    """The mass definition in its usual spelling, if colossus can take it and the mass function's name."""
    if name not in MASS_FUNCTIONS:
        raise InputError(f"unknown mass function {name!r}; choose from {', '.join(MASS_FUNCTIONS)}")
    definition = check_definition(definition)
    if "." in definition:
        raise InputError(f"mass function {name} needs a whole overdensity, not {definition}")
    return definition


def covered_range(name: str, ln1pz: np.ndarray, cosmology: Cosmology, definition: str) -> tuple[float, float]:
    """The ends of the part of an increasing grid in ln(1+z) over which colossus has a mass function.

    Tinker et al. 2008 fitted overdensities of 200 to 3200 times the mean. A definition such as vir or 2500c
    leaves that range at some redshift, which is found here by bisection.
    """
    definition = _checked(name, definition)

    def covers(point: float) -> bool:
        try:
            ln_mass_function(name, _LN_MASS_GRID[:1], np.array([point]), cosmology, definition)
        except InputError:
            return False
        return True

    def edge(inside: float, outside: float) -> float:
        for _ in range(_BISECTIONS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if covers(middle) else (inside, middle)
        return float(inside)

    first = next((i for i in range(len(ln1pz)) if covers(ln1pz[i])), None)
    if first is None:
        raise InputError(f"mass function {name} does not cover {definition} at any redshift")
    last = next(i for i in reversed(range(len(ln1pz))) if covers(ln1pz[i]))
    low = edge(ln1pz[first], ln1pz[first - 1]) if first else float(ln1pz[0])
    high = edge(ln1pz[last], ln1pz[last + 1]) if last + 1 < len(ln1pz) else float(ln1pz[-1])
    return low, high


def ln_mass_function(
    name: str, ln_mass: np.ndarray, ln1pz: np.ndarray, cosmology: Cosmology, definition: str
) -> np.ndarray:
    """ln(dn / dln M) per comoving Mpc^3, (redshifts, masses), for a key of `MASS_FUNCTIONS`.

    It continues as a power law where colossus underflows, and holds still outside z = 0 to 30.
    """
    definition = _checked(name, definition)
    redshifts = np.expm1(ln1pz).clip(*_REDSHIFT_RANGE)
    with colossus_cosmology(cosmology):
        return np.array([_ln_abundance(name, ln_mass, float(z), cosmology, definition) for z in redshifts])
