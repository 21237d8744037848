"""The projected NFW profile (appendix A of Lieu et al. 2017), as pure tensor functions.

With x = R / r_s, the surface density is ``A f(x)`` and its excess ``A g(x)``, where A = 2 rho_s r_s.
The closed forms of f and g are 0/0 at x = 1, cancel at small x, and spend their time in atan and
log. So both are evaluated from one branch-free expansion in v = 1 / (1 + x) and w = 2v - 1,

    f = v^2 (P_f(w) + v ln(x) Q_f(w)),        g = v^2 (P_g(w) + (1 - v) ln(x) Q_g(w)),

which has their limits at both ends. The polynomials are fitted on first use to the closed forms in
50-digit arithmetic, with as many terms as the dtype can use. x and ln(x) are a product and a sum of
per-halo and per-bin numbers, so a point costs one division and no transcendental function.

Masses are in Msun, lengths in proper Mpc, and densities in Msun/Mpc^3 or Msun/Mpc^2.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

OVERDENSITY = 200.0
_TERMS = {torch.float32: 9, torch.float64: 18}
# No halo is outside these ranges. Holding the profile still beyond them keeps everything finite.
_LN_MASS_RANGE = (12.0, 48.0)
_LN_CONCENTRATION_RANGE = (-7.0, 9.0)


def _closed_form(ln_x: float) -> tuple[float, float]:
    """f and g from eqs. 29 to 32."""
    import mpmath

    with mpmath.workdps(50):
        x = mpmath.exp(ln_x)
        xi = abs(mpmath.acos(1 / x) / mpmath.sqrt(x**2 - 1))
        f = (1 - xi) / (x**2 - 1)
        return float(f), float(2 * (xi + mpmath.log(x / 2)) / x**2 - f)


@cache
def expansion(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Coefficients of P_f, Q_f, P_g and Q_g, highest power first: shape (4, terms)."""
    terms = _TERMS[dtype]
    ln_x = 1.5 * np.sinh(np.linspace(-3.0, 2.9, 12 * terms))  # dense where the profile bends
    v = 1 / (1 + np.exp(ln_x))
    powers = np.vander(2 * v - 1, terms)
    rows = []
    for exact, end in zip(np.transpose([_closed_form(t) for t in ln_x]), (v, 1 - v), strict=True):
        basis = np.hstack([powers, (end * ln_x)[:, None] * powers]) * (v**2 / exact)[:, None]
        rows.append(np.linalg.lstsq(basis, np.ones_like(v), rcond=1e-15)[0].reshape(2, terms))
    return torch.tensor(np.vstack(rows), dtype=dtype, device=device)


def _polynomial(coefficients: Tensor, w: Tensor) -> Tensor:
    value, *rest = coefficients.unbind()
    for coefficient in rest:
        value = torch.addcmul(coefficient, value, w)
    return value


def profile(x: Tensor, ln_x: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """f(x) and g(x): the surface density and its excess in units of 2 rho_s r_s."""
    v = (1 + x).reciprocal()
    w = 2 * v - 1
    p_f, q_f, p_g, q_g = (_polynomial(row, w) for row in coefficients.unbind())
    inner, v2 = v * ln_x, v * v
    return v2 * torch.addcmul(p_f, inner, q_f), v2 * torch.addcmul(p_g, inner * x, q_g)


def scales(ln_mass: Tensor, ln_concentration: Tensor, ln_density: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """ln(r_s), 1 / r_s, and 2 rho_s r_s / density, for a halo of 200 times that density."""
    ln_concentration = ln_concentration.clamp(*_LN_CONCENTRATION_RANGE)
    c = ln_concentration.exp()
    ln_r200 = (ln_mass.clamp(*_LN_MASS_RANGE) - ln_density - math.log(4 / 3 * math.pi * OVERDENSITY)) / 3
    r200, enclosed = ln_r200.exp(), c.log1p() - c / (1 + c)
    return ln_r200 - ln_concentration, c / r200, 2 / 3 * OVERDENSITY * r200 * c * c / enclosed


def reduce_shear(shear: Tensor, convergence: Tensor) -> Tensor:
    """gamma / (1 - kappa), eq. 27: large but finite on the critical curve."""
    # Near zero, 1 - kappa is a multiple of eps / 2, so this sum never vanishes.
    return shear / (1 - convergence).add_(torch.finfo(convergence.dtype).eps / 8)


def nfw_surface_density(
    radius: Tensor, mass: Tensor, concentration: Tensor, density: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Sigma and DeltaSigma of centred NFW haloes, in Msun/Mpc^2. The arguments broadcast.

    ``radius`` is projected, in proper Mpc. ``mass``, in Msun, and ``concentration`` are of the sphere
    whose mean density is 200 times ``density``, in Msun/Mpc^3: the critical density at the lens for M200c.
    """
    from pyhier.lensing import projection  # which imports this module

    return projection.surface_density(radius, mass, concentration, density)


def nfw_shear(
    radius: Tensor, mass: Tensor, concentration: Tensor, density: Tensor | float, sigma_crit: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """Convergence, tangential shear and reduced shear of NFW haloes.

    ``sigma_crit`` is the critical surface density in Msun/Mpc^2. The other arguments are those of
    `nfw_surface_density`.
    """
    sigma, excess = nfw_surface_density(radius, mass, concentration, density)
    convergence, shear = sigma / sigma_crit, excess / sigma_crit
    return convergence, shear, reduce_shear(shear, convergence)
