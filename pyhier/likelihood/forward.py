"""The forward model: from haloes to reduced shear and chi^2 (eqs. 11 and 27 of Lieu et al. 2017).

A halo of mass M, concentration c and scale radius r_s has, at x = R / r_s,

    kappa = A beta f(x),    gamma = A beta g(x),    A = M / (2 pi r_s^2 m(c) Sigma_cr),

where f, g and the enclosed mass m belong to its profile, and beta is the sources' mean D_ls/D_s. Effects
may multiply beta by an efficiency e, and the result by a response r. A bin's model is the mean over its
rings of

    r gamma / (1 - kappa <beta^2> / <beta>^2) = r beta g / (1 / (e A) - beta f <beta^2> / <beta>^2).

The costly f and g depend on the halo through r_s alone. So haloes come in M x R blocks: M masses at each
of R scale radii. The shapes are then found R times, and each halo costs one division for each ring.

Every function here is pure, and runs on any device, eagerly or compiled. The axes are Q rings, B bins,
D offsets of the centre, M masses, R scale radii and n clusters. Masses are in Msun and lengths in Mpc.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyhier.lensing import nfw, projection
from pyhier.lensing.profiles import NFW, Profile
from pyhier.likelihood.bins import Bins
from pyhier.likelihood.geometry import Lens

_LN_RANGE = 30.0  # products of two numbers within e^+-30 stay finite in float32
_LN_LARGEST_INVERSE_SCALE = 20.0  # its square must leave room for the gradient beside a pole
# torch.compile takes a float for a symbol, and then fails on its logarithm.
_LN_SPHERE, _LN_TWO_PI = math.log(4 / 3 * math.pi * nfw.OVERDENSITY), math.log(2 * math.pi)


class Haloes(NamedTuple):
    """The latent variables of haloes. The fields broadcast to (M, R, n)."""

    ln_mass: Tensor  # of the lensing mass
    ln_size: Tensor  # ln(M^(1/3) / c): ln r_s, but for a function of redshift. Best of shape (1, R, n)
    ln1pz: Tensor | None = None  # only where the redshift is uncertain

    @classmethod
    def of(cls, ln_mass: Tensor, ln_c: Tensor, ln1pz: Tensor | None = None) -> "Haloes":
        """From mass and concentration."""
        return cls(ln_mass, ln_mass / 3 - ln_c, ln1pz)

    @property
    def ln_c(self) -> Tensor:
        return self.ln_mass / 3 - self.ln_size


class Signal(NamedTuple):
    """The three terms of the reduced shear, shear / (inverse_amplitude - convergence)."""

    shear: Tensor  # (Q, B, D, 1, R, n), beta g
    convergence: Tensor  # (Q, B, D, 1, R, n), beta f <beta^2> / <beta>^2
    inverse_amplitude: Tensor  # (M, R, n), 1 / A


def ln_scale_radius(haloes: Haloes, lens: Lens) -> Tensor:
    """ln r_s, from M = (4 pi / 3) 200 density (c r_s)^3."""
    return haloes.ln_size - (lens.ln_density + _LN_SPHERE) / 3


def centred_shapes(profile: Profile, ln_radius: Tensor, ln_scale: Tensor, expansion: Tensor) -> list[Tensor]:
    """f and g about the halo's centre, times 1 + 1 / r_s^2, which keeps them in range for any r_s."""
    inverse_scale = (-ln_scale).clamp(-_LN_RANGE, _LN_LARGEST_INVERSE_SCALE).exp()
    if isinstance(profile, NFW):
        shapes = nfw.profile(ln_radius.exp() * inverse_scale, ln_radius - ln_scale, expansion)
    else:
        shapes = projection.centred(profile, ln_radius + inverse_scale.log())
    return [shape * (1 + inverse_scale**2) for shape in shapes]


def signal(
    profile: Profile,
    haloes: Haloes,
    lens: Lens,
    bins: Bins,
    expansion: Tensor,
    offset_shapes: list[Tensor] | None = None,
) -> Signal:
    """The lensing signal on every ring: for a centred halo, and then for any ``offset_shapes``."""
    ln_scale = ln_scale_radius(haloes, lens)
    ln_radius = bins.ln_radius[:, :, None, None, None]
    f, g = centred_shapes(profile, ln_radius + lens.ln_stretch, ln_scale, expansion)
    if offset_shapes:
        f, g = (torch.cat(pair, 2) for pair in zip((f, g), offset_shapes, strict=True))
    beta = (lens.cosine - by_bin(bins.source) * lens.distance).clamp(min=0)

    # The last term takes back the factor that the shapes were given.
    ln_inverse = projection.ln_enclosed(profile, haloes.ln_c) - haloes.ln_mass
    ln_inverse = ln_inverse + (lens.ln_critical + _LN_TWO_PI + softplus(2 * ln_scale))
    inverse_amplitude = ln_inverse.clamp(-_LN_RANGE, _LN_RANGE).exp()
    return Signal(beta * g, beta * by_bin(bins.kappa_ratio) * f, inverse_amplitude)


def by_bin(values: Tensor) -> Tensor:
    """(B, n) as (B, 1, 1, 1, n), to broadcast over offsets and haloes."""
    return values[:, None, None, None]


def reduced_shear(signal: Signal, ring_weight: Tensor, efficiency: Tensor | None = None) -> Tensor:
    """The mean over each bin's rings, (B, D, M, R, n), for weights and any efficiency of shape (Q, B, n)."""
    model = None
    for q, (shear, convergence) in enumerate(zip(signal.shear, signal.convergence, strict=True)):
        weight = by_bin(ring_weight[q])
        if efficiency is not None:
            weight, convergence = weight * by_bin(efficiency[q]), convergence * by_bin(efficiency[q])
        numerator, denominator = weight * shear, signal.inverse_amplitude - convergence
        model = numerator / denominator if model is None else torch.addcdiv(model, numerator, denominator)
    assert model is not None
    return model


def whiten(difference: Tensor, bins: Bins) -> Tensor:
    """Differences in shear, (B, D, M, R, n), in units of the errors. A padded bin gets zero."""
    if bins.whitening is None:
        return difference * by_bin(bins.inverse_error)
    return torch.einsum("nij,j...n->i...n", bins.whitening, difference)


def residuals(model: Tensor, bins: Bins) -> Tensor:
    """The model, (B, D, M, R, n), less the data, whitened. A critical bin is compared in 1 / g."""
    data = by_bin(bins.shear)
    difference = model - data
    if bins.critical is not None:
        inverse = by_bin(bins.critical) * (1 - data / torch.where(model.abs() < 1e-6, 1e-6, model))
        difference = torch.where(by_bin(bins.critical) == 0, difference, inverse)
    return whiten(difference, bins)


def log_likelihood(model: Tensor, bins: Bins) -> Tensor:
    """-chi^2 / 2, (D, M, R, n), of a model of shape (B, D, M, R, n)."""
    whitened = residuals(model, bins)
    return (whitened * whitened).sum(0) / -2


def log_likelihoods(model: Tensor, responses: Tensor, bins: Bins) -> Tensor:
    """`log_likelihood` of a model times each of J nearby responses (J, B, n): (J, D, M, R, n).

    For a change s of the response, a residual rho at the first one, and the whitening W,

        chi^2 = rho . rho + 2 (W^T rho) . (s model) + (s model) . W^T W . (s model),

    so all J are one matrix product of terms in s with terms in the model.
    """
    count, width = responses.shape[:2]
    if count == 1 or bins.critical is not None or (bins.whitening is not None and count < width):
        return torch.stack([log_likelihood(model * by_bin(response), bins) for response in responses])
    shape, change = model.shape[1:], (responses - responses[0]).permute(2, 0, 1)
    rho = residuals(model * by_bin(responses[0]), bins).flatten(1, 3).permute(2, 0, 1).contiguous()
    model = model.flatten(1, 3).permute(2, 0, 1).contiguous()  # (n, B, haloes), as matrix products need
    if bins.whitening is None:
        change = change * bins.inverse_error.T[:, None]
        of_model, of_change = [rho * model, model * model], [change, change * change / 2]
    else:
        i, j = torch.triu_indices(width, width, device=model.device)
        precision = (bins.whitening.mT @ bins.whitening)[:, i, j] * torch.where(i == j, 0.5, 1.0)
        of_model = [
            (bins.whitening.mT @ rho) * model,
            *(model[:, k, None] * model[:, k:] for k in range(width)),
        ]
        of_change = [change, change[..., i] * change[..., j] * precision[:, None]]
    first = (rho * rho).sum(1, keepdim=True)
    result = torch.baddbmm(first, torch.cat(of_change, 2), torch.cat(of_model, 1), beta=-0.5, alpha=-1)
    return result.permute(1, 2, 0).unflatten(1, shape[:3])
