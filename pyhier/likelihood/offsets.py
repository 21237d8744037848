"""Haloes that lie a distance d from the adopted centre.

Where d is not known, the likelihood is a mixture over it,

    L = (1 - Int p(d) dd) L(0) + Int p(d) L(d) dd,

with the density p of the effects. The integral is a sum over d = unit sinh(t), for evenly spaced t.
L(d) has a cusp wherever d equals a ring's radius. Each cluster's grid has its own phase, so that the errors
which the cusps cause cancel between clusters. The grid gets finer with the level of the quadrature over
the halo, and so shares the measurement of its error. Lengths are in proper Mpc.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.lensing import projection
from pyhier.lensing.profiles import Profile
from pyhier.likelihood.bins import Bins
from pyhier.likelihood.effects import Effect

_STEPS = (0.8, 0.56, 0.4, 0.28, 0.2, 0.14, 0.1, 0.07, 0.05, 0.035, 0.025)  # in t, at each level
_BEYOND = 4.0  # in t: how far past the grid the density is followed, to be added to the last offset
_CENTRED = 1e-4  # a smaller known offset is none


class OffsetGrid(NamedTuple):
    """The offsets d = unit sinh(step (k + phase)), for k below ``size``."""

    unit: float
    step: float
    size: int

    @classmethod
    def of(cls, effects: Sequence[Effect], level: int) -> "OffsetGrid":
        """The grid for some effects' ``offset_range``. It is empty if they have none."""
        ranges = [ends for effect in effects if (ends := effect.offset_range())]
        if not ranges:
            return cls(1.0, 1.0, 0)
        smallest, largest = min(low for low, _ in ranges), max(high for _, high in ranges)
        reach = math.asinh(largest / smallest * (0.5 + level / 8))
        return cls(smallest, _STEPS[level], math.ceil(reach / _STEPS[level]))

    def nodes(self, phase: Tensor, density: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The offsets, (size, n), and the probability of no offset and of each, (J, 1 + size, n).

        ``density`` takes offsets, (1, any, n), to p(d) at J values of the nuisance parameters.
        """
        count = self.size + math.ceil(_BEYOND / self.step)
        t = self.step * (torch.arange(count, device=phase.device)[:, None] + phase)
        offsets = self.unit * t.sinh()
        weights = density(offsets[None]) * (self.unit * self.step * t.cosh())
        centred = (1 - weights.sum(1, keepdim=True)).clamp(min=0)
        last = weights[:, self.size - 1 :].sum(1, keepdim=True)
        weights = torch.cat([centred, weights[:, : self.size - 1], last], 1)
        return offsets[: self.size], weights / weights.sum(1, keepdim=True)


def with_known(known: Tensor, offsets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """`OffsetGrid.nodes`, with all the weight on the ``known`` offset, (n,), wherever that is not NaN."""
    if not len(offsets):
        offsets, weights = torch.ones_like(known)[None], torch.cat([weights, 0 * weights], 1)
    displaced = known > _CENTRED
    place = torch.arange(weights.shape[1], device=known.device)[:, None]
    offsets = torch.where(displaced & (place[1:] == 1), known, offsets)
    certain = (place == displaced.long()).to(weights.dtype)
    return offsets, torch.where(known.isnan(), weights, certain)


def shapes(
    profile: Profile, bins: Bins, ln_offset: Tensor, ln_scale: Tensor, ln_stretch: Tensor
) -> list[Tensor]:
    """f and g, (Q, B, D, 1, R, n), about centres at ``ln_offset``, (D, n), for scale radii (1, R, n).

    They carry the factor of `forward.centred_shapes`. An offset keeps its ratio to the bins' radii when
    an uncertain redshift stretches those.
    """
    radii = bins.ln_radius if bins.ln_edges is None else torch.cat([bins.ln_edges, bins.ln_radius])
    # The tables want clusters first: (n, radii, D, 1) and (n, 1, D, R).
    ln_d = ln_offset.T[:, None, :, None]
    ln_ratio = radii.flatten(0, 1).T[:, :, None, None] - ln_d
    ln_stretched_d = ln_d + ln_stretch.expand_as(ln_scale)[0].T[:, None, None]
    ln_d_over_scale = (ln_stretched_d - ln_scale[0].T[:, None, None]).clamp(max=projection.LN_LARGEST_OFFSET)
    factor = 1 + (2 * (ln_d_over_scale - ln_stretched_d)).exp()
    f, g = (
        (shape * factor).permute(1, 2, 3, 0).contiguous().unflatten(0, radii.shape[:2]).unsqueeze(3)
        for shape in projection.offset(profile, ln_ratio, ln_d_over_scale)
    )
    if bins.ln_edges is None:
        return [f, g]

    # Where a ring crosses the halo's centre, f has a cusp that a few rings average badly. But its mean
    # over the annulus follows from the mass inside the two edges, whose mean density is f + g.
    inner, outer = bins.ln_edges[:, :, None, None, None]
    share_of_outer = -1 / (2 * (inner - outer).clamp(max=-0.05)).expm1()
    exact_mean = torch.lerp(f[0] + g[0], f[1] + g[1], share_of_outer)
    f, g = f[2:], g[2:]
    missed = exact_mean - (f * bins.ring_weight[:, :, None, None, None]).sum(0)
    ln_d = ln_offset[:, None, None]
    crosses = (ln_d > inner - 0.3) & (ln_d < outer + 0.3) & (outer - inner > 0.05)
    missed = missed * crosses
    return [f + missed, g - missed]
