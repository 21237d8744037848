"""The convergence power of source planes, by Limber's approximation from CAMB's matter power.

With D the transverse comoving distance and q = sqrt(1 / D^2 + curvature), a lens has the efficiency
D (q - q_source). So the cross-spectrum of a near and a far plane is linear in q_near - q_far, and two
functions of the near plane give every pair.
"""

from collections.abc import Callable

import numpy as np

from pyhier.errors import InputError
from pyhier.lensing.cosmology import Cosmology

_LN1PZ = np.linspace(0, np.log(11), 24)  # at earlier times, the power grows as a^2
_K_MAX = 100.0  # per Mpc; beyond it, the power continues as a power law
_LENSES = 48


def _matter_power(cosmology: Cosmology) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """The non-linear power of (3 / 2) Om0 (H0 / c)^2 (1 + z) delta, on rising grids in ln(1+z) and ln k."""
    try:
        import camb
    except ImportError:
        raise InputError("large-scale structure needs CAMB: pip install camb") from None
    from scipy.interpolate import RectBivariateSpline

    try:
        settings = camb.set_params(
            H0=cosmology.H0,
            ombh2=cosmology.baryons * cosmology.h**2,
            omch2=(cosmology.Om0 - cosmology.baryons) * cosmology.h**2,
            omk=cosmology.Ok0,
            mnu=cosmology.m_nu,
            TCMB=cosmology.Tcmb0 or 2.7255,
            w=cosmology.w0,
            wa=cosmology.wa,
            dark_energy_model="ppf",
            ns=cosmology.ns,
            halofit_version="mead2020",
            WantCls=False,
        )
        settings.set_matter_power(np.expm1(_LN1PZ[::-1]), kmax=_K_MAX, nonlinear=False, silent=True)
        results = camb.get_results(settings)
        results.Params.InitPower.As *= (cosmology.sigma8 / results.get_sigma8_0()) ** 2
        results.Params.NonLinear = "NonLinear_pk"
        results.calc_power_spectra()
        k, _, power = results.get_nonlinear_matter_power_spectrum(hubble_units=False, k_hunit=False)
    except (camb.CAMBError, camb.CAMBValueError) as error:
        raise InputError(f"CAMB cannot compute this cosmology: {' '.join(str(error).split())}") from None
    strength = 1.5 * settings.omegam * (cosmology.H0 / 299792.458) ** 2
    spline = RectBivariateSpline(_LN1PZ, np.log(k), np.log(strength**2 * power) + 2 * _LN1PZ[:, None])

    def at(ln1pz: np.ndarray, ln_k: np.ndarray) -> np.ndarray:
        ln1pz, held = ln1pz.clip(max=_LN1PZ[-1]), ln_k.clip(*np.log(k[[0, -1]]))
        return np.exp(spline(ln1pz, held) + spline(ln1pz, held, dy=1) * (ln_k - held))

    return at


def convergence_power(cosmology: Cosmology, distance: np.ndarray, ln_k: np.ndarray) -> np.ndarray:
    """A and B in C(l) = D (A + D (q - q_far) B) at l = k D, for near planes D: (2, planes, wavenumbers)."""
    power, table = _matter_power(cosmology), cosmology.background
    distances = cosmology.transverse_distance(np.expm1(table.ln1pz))
    nodes, weights = np.polynomial.legendre.leggauss(_LENSES)
    root = (nodes + 1) / 2
    result = np.zeros((2, len(distance), len(ln_k)))
    for share, weight in zip(root**2, weights * root, strict=True):
        lens, source = (np.sqrt(1 + table.curvature * d**2) for d in (share * distance, distance))
        beta = lens - share * source
        spectrum = power(np.interp(share * distance, distances, table.ln1pz), ln_k - np.log(share))
        result += (weight * beta / lens * [beta, np.full_like(beta, share)])[..., None] * spectrum
    return result
