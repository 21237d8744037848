"""Distances and densities from astropy, tabulated once so that a million redshifts cost little.

Distances are in Mpc, densities in Msun/Mpc^3 and surface densities in Msun/Mpc^2.
"""

from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike

from pyhier.errors import InputError

MAX_REDSHIFT = 1100.0
_TABLE_SIZE = 16385  # linear interpolation of logarithms is then good to 2e-8
_BARYON_FRACTION = 0.0463 / 0.2865


class Background(NamedTuple):
    """The expansion history on an even grid in ln(1+z)."""

    ln1pz: np.ndarray
    ln_distance_ratio: np.ndarray  # ln of (transverse comoving distance / ln(1+z)), smooth through z = 0
    ln_critical_density: np.ndarray
    curvature: float  # Ok0 / (Hubble distance)^2
    lensing_constant: float  # c^2 / (4 pi G), Msun/Mpc


class Cosmology(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A cosmology, with astropy's names for its parameters. The default is the paper's."""

    H0: Annotated[float, Meta(ge=20, le=200)] = 70.0
    Om0: Annotated[float, Meta(gt=0, le=1.5)] = 0.28
    Ok0: Annotated[float, Meta(ge=-0.2, le=1)] = 0.0
    w0: Annotated[float, Meta(ge=-3, le=0)] = -1.0
    wa: Annotated[float, Meta(ge=-5, le=2)] = 0.0
    Tcmb0: Annotated[float, Meta(ge=0, le=10)] = 0.0
    m_nu: Annotated[float, Meta(ge=0, le=5)] = 0.0  # eV, in one massive species; needs Tcmb0
    # These three serve only published relations, mass functions and large-scale structure.
    sigma8: Annotated[float, Meta(ge=0.1, le=2)] = 0.82
    ns: Annotated[float, Meta(ge=0.5, le=1.5)] = 0.965
    Ob0: Annotated[float, Meta(gt=0, le=1)] | None = None  # by default, WMAP9's share of Om0

    def __post_init__(self) -> None:
        if self.m_nu and not self.Tcmb0:
            raise InputError("m_nu has no effect without radiation: set Tcmb0 = 2.7255 too")
        if self.Ob0 is not None and self.Ob0 >= self.Om0:
            raise InputError(f"Ob0 = {self.Ob0:g} must be less than Om0 = {self.Om0:g}, which includes it")

    @property
    def h(self) -> float:
        return self.H0 / 100

    @property
    def baryons(self) -> float:
        """Ob0, or its default."""
        return _BARYON_FRACTION * self.Om0 if self.Ob0 is None else self.Ob0

    @classmethod
    def from_astropy(cls, model: Any) -> "Cosmology":
        """The parameters of an astropy cosmology, which must give the same distances."""
        values = {
            name: float(getattr(model, name)) for name in ("Om0", "Ok0", "w0", "wa") if hasattr(model, name)
        }
        if model.Ob0:
            values["Ob0"] = float(model.Ob0)
        m_nu = 0.0 if model.m_nu is None else float(model.m_nu.to_value("eV").sum())
        result = cls(H0=float(model.H0.value), Tcmb0=float(model.Tcmb0.value), m_nu=m_nu, **values)
        z = np.array([0.3, 1.0, 3.0])
        if not np.allclose(
            result.transverse_distance(z), model.comoving_transverse_distance(z).value, rtol=1e-4
        ):
            raise InputError(f"this cosmology is not described by {', '.join(cls.__struct_fields__)}")
        return result

    def to_astropy(self) -> Any:
        """The same cosmology as an astropy object."""
        from astropy import cosmology

        common: dict[str, Any] = {"H0": self.H0, "Om0": self.Om0, "Tcmb0": self.Tcmb0, "Neff": 3.046}
        common["m_nu"] = np.array([0, 0, self.m_nu])
        common["Ob0"] = self.Ob0 or 0.0
        flat = cosmology.FlatLambdaCDM(**common)
        if (self.Ok0, self.w0, self.wa) == (0, -1, 0):
            return flat  # astropy has closed forms for this one
        return cosmology.w0waCDM(**common, Ode0=flat.Ode0 - self.Ok0, w0=self.w0, wa=self.wa)

    @property
    def background(self) -> Background:
        return _tabulate(self)

    def transverse_distance(self, z: ArrayLike) -> np.ndarray:
        """Transverse comoving distance."""
        table, ln1pz = self.background, np.log1p(np.asarray(z))
        return ln1pz * np.exp(np.interp(ln1pz, table.ln1pz, table.ln_distance_ratio))

    def angular_diameter_distance(self, z: ArrayLike) -> np.ndarray:
        return self.transverse_distance(z) / np.add(1, z)

    def critical_density(self, z: ArrayLike) -> np.ndarray:
        table = self.background
        return np.exp(np.interp(np.log1p(np.asarray(z)), table.ln1pz, table.ln_critical_density))

    def beta(self, z_lens: ArrayLike, z_source: ArrayLike) -> np.ndarray:
        """D_ls / D_s, continued to negative values for a source in front of the lens."""
        lens, source = self.transverse_distance(z_lens), self.transverse_distance(z_source)
        curvature = self.background.curvature
        return np.sqrt(1 + curvature * lens**2) - lens * np.sqrt(source**-2.0 + curvature)

    def critical_surface_density(self, z_lens: ArrayLike, beta: ArrayLike = 1.0) -> np.ndarray:
        """Sigma_cr of eq. 28, per proper area."""
        return self.background.lensing_constant / (self.angular_diameter_distance(z_lens) * np.asarray(beta))


@lru_cache(maxsize=16)
def _tabulate(cosmology: Cosmology) -> Background:
    from astropy import constants

    model = cosmology.to_astropy()
    ln1pz = np.linspace(0, np.log1p(MAX_REDSHIFT), _TABLE_SIZE)
    z = np.expm1(ln1pz)
    hubble_distance = model.hubble_distance.to_value("Mpc")
    with np.errstate(invalid="ignore"):
        ratio = model.comoving_transverse_distance(z[1:]).to_value("Mpc") / ln1pz[1:]
        ln_ratio = np.log(np.r_[hubble_distance, ratio])
        ln_density = np.log(model.critical_density(z).to_value("Msun/Mpc3"))
    if not np.isfinite(ln_ratio + ln_density).all():
        raise InputError("[cosmology] has no big bang: check Om0, Ok0, w0 and wa")
    constant = (constants.c**2 / (4 * np.pi * constants.G)).to_value("Msun/Mpc")
    return Background(ln1pz, ln_ratio, ln_density, cosmology.Ok0 / hubble_distance**2, float(constant))
