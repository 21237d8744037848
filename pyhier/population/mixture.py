"""Mass as a mixture of K Gaussians about the population's mean at each redshift.

    p(ln M | z) = sum_k weight_k N(mean(z) + offset_k, width_k^2)

The mixture is scaled to a mean of zero and the population's own variance. So mu, tau and rho stay the
moments of the whole population, whatever the labels, and its parts are numbered by rising mean.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# The mean and sd of normal priors on each part's ln weight and ln width, relative to the first part's, and
# on the ln gap in mean to the part before, in units of the first part's width.
_PRIORS = {"ln_weight": (0.0, 1.0), "ln_width": (0.0, 0.5), "ln_gap": (0.4, 0.5)}


class Mixture(NamedTuple):
    """The shape of a mixture. Each field is (..., K); offsets and widths are in ln M."""

    weight: Tensor
    offset: Tensor
    width: Tensor

    @classmethod
    def of(cls, values: Tensor, sd: Tensor) -> "Mixture":
        """From values in the order of `priors`, (..., 3 (K - 1)), and the sd of the whole, (...)."""
        ln_weight, ln_width, ln_gap = values.chunk(3, -1)
        weight, width = pad(ln_weight, (1, 0)).softmax(-1), pad(ln_width, (1, 0)).exp()
        offset = pad(ln_gap.exp(), (1, 0)).cumsum(-1)
        offset = offset - (weight * offset).sum(-1, keepdim=True)
        scale = sd[..., None] * (weight * (offset**2 + width**2)).sum(-1, keepdim=True).rsqrt()
        return cls(weight, offset * scale, width * scale)

    @classmethod
    def from_reported(cls, values: Mapping[str, Tensor], count: int) -> "Mixture":
        """From the parameters that `names` lists."""
        return cls(*torch.stack([values[name] for name in names(count)], -1).chunk(3, -1))

    def reported(self) -> dict[str, Tensor]:
        return dict(zip(names(self.weight.shape[-1]), torch.cat(self, -1).unbind(-1), strict=False))


def names(count: int) -> list[str]:
    """The reported parameters of a mixture of so many parts."""
    return [f"mixture_{kind}_{k + 1}" for kind in Mixture._fields for k in range(count)] if count > 1 else []


def priors(count: int) -> dict[str, tuple[float, float]]:
    """The mean and sd of each normal prior, by name."""
    return {f"mixture_{kind}_{k + 1}": prior for kind, prior in _PRIORS.items() for k in range(1, count)}
