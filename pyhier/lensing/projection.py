"""Sigma and DeltaSigma of any `Profile`, centred or offset, as differentiable tensor functions.

With x = R / r_s, f and g are Sigma and DeltaSigma in units of 2 rho_s r_s, where the 3-D density is
rho_s times the profile's. Tensor arguments broadcast. Results are finite for any finite input.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyhier.lensing import nfw, offsets, spheres
from pyhier.lensing.lookup import Lookup, blend, constant
from pyhier.lensing.profiles import NFW, Profile

_NFW = NFW()
LN_LARGEST_OFFSET = 6.9  # ln(d / r_s) at the end of the tables of offset haloes
_LN_X_MAX = 40.0
_LN_RANGE = (-80.0, 80.0)  # of a normal float32
_LEAST_REUSE = 4  # points for each looked-up vector; with fewer, the whole table is faster than its factors
_NEGLIGIBLE_OFFSET = 1e-3  # as a share of R; it changes the profile by about its square


@lru_cache(maxsize=32)
def _centred_tables(profile: Profile, dtype: torch.dtype, device: torch.device) -> tuple[Lookup, ...]:
    table = spheres.tabulate(profile)
    columns = table.ln_enclosed, table.ln_surface, table.ln_mean_surface, table.excess_share
    return tuple(Lookup.of(table.ln_x, column, dtype, device) for column in columns)


@lru_cache(maxsize=8)
def _offset_tables(
    profile: Profile, dtype: torch.dtype, device: torch.device
) -> tuple[Lookup, Lookup, Tensor]:
    rows, ln_offset, table, coefficients, basis = offsets.tabulate(profile)
    factors = Lookup.of(rows, coefficients, dtype, device), Lookup.of(ln_offset, basis, dtype, device)
    return *factors, constant(table.swapaxes(1, 2).reshape(-1, 2), dtype, device)


def enclosed(profile: Profile, ln_c: Tensor) -> Tensor:
    """m(c), the integral of density x^2 dx out to c. It holds c still where `nfw.scales` does."""
    ln_c = ln_c.clamp(*nfw._LN_CONCENTRATION_RANGE)
    if profile == _NFW:
        c = ln_c.exp()
        return c.log1p() - c / (1 + c)
    return _centred_tables(profile, ln_c.dtype, ln_c.device)[0](ln_c).clamp(*_LN_RANGE).exp()


def centred(profile: Profile, ln_x: Tensor) -> tuple[Tensor, Tensor]:
    """f and g about the halo's centre."""
    ln_x = ln_x.clamp(-_LN_X_MAX, _LN_X_MAX)
    if profile == _NFW:
        return nfw.profile(ln_x.exp(), ln_x, nfw.expansion(ln_x.dtype, ln_x.device))
    _, ln_surface, ln_mean, excess_share = _centred_tables(profile, ln_x.dtype, ln_x.device)
    surface, mean = (table(ln_x, _LN_X_MAX).clamp(*_LN_RANGE).exp() for table in (ln_surface, ln_mean))
    return surface, mean * excess_share(ln_x)


def _crossed(left: Tensor, right: Tensor) -> bool:
    """Whether the shapes are (..., rows, D, 1) and (..., 1, D, K), with enough to share."""
    if min(left.ndim, right.ndim) < 3 or left.shape[-1] != 1 or right.shape[-3] != 1:
        return False
    return min(left.shape[-3], right.shape[-1]) >= _LEAST_REUSE


def offset(profile: Profile, ln_ratio: Tensor, ln_offset: Tensor) -> tuple[Tensor, Tensor]:
    """f and g averaged over a ring of radius R whose centre is d from the halo's.

    ``ln_ratio`` is ln(R / d), held still outside 6e-4 to 1e6, and ``ln_offset`` is ln(d / r_s), held
    still outside 1e-5 to 1e3. Shapes (..., rows, D, 1) and (..., 1, D, K) are ten times faster than others.
    """
    coefficients, basis, table = _offset_tables(profile, ln_ratio.dtype, ln_ratio.device)
    warped = (ln_ratio.abs().clamp(max=_LN_X_MAX) / offsets.CUSP_WIDTH + 1).log() * ln_ratio.sign()
    row = ln_ratio / offsets.ROW_STEP + offsets.CUSP_ROWS * warped
    if basis.values.numel() and _crossed(row, ln_offset):
        left = coefficients(row[..., 0].mT).flatten(-3, -2)
        logs = (left @ basis(ln_offset[..., 0, :, :]).mT).unflatten(-2, (row.shape[-3], 2)).transpose(-4, -3)
        surface, mean = logs.exp2_().unbind(-2)
    else:
        (i, down), (j, across), width = coefficients.locate(row), basis.locate(ln_offset), len(basis.values)
        index, across = torch.broadcast_tensors(i * width + j, across)
        logs = blend(table, index, across).lerp(blend(table, index + width, across), down[..., None])
        surface, mean = logs.exp2().unbind(-1)
    return surface, mean - surface


_offset = offset  # `surface_density` has an argument of that name


def surface_density(
    radius: Tensor,
    mass: Tensor,
    concentration: Tensor,
    density: Tensor | float,
    offset: Tensor | float | None = None,
    profile: Profile = _NFW,
) -> tuple[Tensor, Tensor]:
    """Surface density and excess surface density of haloes. The arguments broadcast.

    Parameters
    ----------
    radius
        Projected radius, in proper Mpc.
    mass, concentration
        Of the sphere whose mean density is 200 times ``density``; mass in Msun.
    density
        The reference density, in Msun/Mpc^3: the critical density at the lens for M200c.
    offset
        The projected distance from the halo to the centre of the rings, in proper Mpc.

    Returns
    -------
    Sigma and DeltaSigma, averaged over the ring, in Msun/Mpc^2.
    """
    density = torch.as_tensor(density, dtype=radius.dtype, device=radius.device)
    ln_c, ln_radius = concentration.log(), radius.log()
    ln_scale, _, amplitude = nfw.scales(mass.log(), ln_c, density.log())
    amplitude = amplitude * enclosed(_NFW, ln_c) / enclosed(profile, ln_c)
    f, g = centred(profile, ln_radius - ln_scale)
    if offset is not None:
        offset = torch.as_tensor(offset, dtype=radius.dtype, device=radius.device).abs()
        ln_d = offset.clamp(min=1e-20).log()
        moved = _offset(profile, ln_radius - ln_d, ln_d - ln_scale)
        matters = offset > _NEGLIGIBLE_OFFSET * radius
        f, g = torch.where(matters, moved[0], f), torch.where(matters, moved[1], g)
    return amplitude * f * density, amplitude * g * density


def ln_enclosed(profile: Profile, ln_c: Tensor) -> Tensor:
    """ln m(c), where m is the integral of density x^2 dx out to c, for any concentration."""
    if not isinstance(profile, NFW):
        return _centred_tables(profile, ln_c.dtype, ln_c.device)[0](ln_c, _LN_X_MAX)
    # m = ln(1 + c) - c / (1 + c) cancels at small c, where it goes as c^2.
    held = ln_c.clamp(min=-7.0)
    return (softplus(held) - held.sigmoid()).log() + 2 * (ln_c - held)
