"""The cut on a measured observable that put each cluster in the sample."""

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhier.population import noise
from pyhier.population.measurements import EXACT_OBSERVABLE
from pyhier.specification import SelectionConfig, Specification

if TYPE_CHECKING:
    from pyhier.catalog import Catalog

_FAINTEST = 1e-3  # true value, as a share of the threshold, below which the chance of selection is constant
_COUNT_BLUR = 0.6  # counts; noise of this sd leaves a thousandth of the steps between whole counts
_STEP = 1e-6  # in ln O, for a derivative


def ln_thresholds(catalog: "Catalog", selection: SelectionConfig) -> np.ndarray:
    """Each cluster's threshold, (N,): its own, or else linear in redshift between those that are listed."""
    if selection.threshold is None:
        return np.log(catalog.column("threshold", selection.observable))
    return np.interp(catalog.z_lens, selection.redshifts or [0.0], np.log(np.atleast_1d(selection.threshold)))


@cache
def legendre(count: int, device: torch.device) -> Tensor:
    """Gauss-Legendre nodes on (0, 1) and their weights, (2, count)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return torch.tensor(np.stack([(nodes + 1) / 2, weights / 2]), device=device)


class Cut(NamedTuple):
    """The selection of each cluster. The tensors have shape (n,)."""

    observable: str
    noise: str
    width: float
    ln_threshold: Tensor
    error: Tensor  # of ln(measured value) under lognormal noise; and otherwise as a share of the threshold
    ln_depth: Tensor
    log_chance: Tensor  # of being selected, given the measured value

    @classmethod
    def of(cls, catalog: "Catalog", specification: Specification, device: torch.device | str) -> "Cut | None":
        if (selection := specification.selection) is None:
            return None
        name, width = selection.observable, selection.width
        kind = specification.observables[name].noise
        threshold = torch.tensor(ln_thresholds(catalog, selection), device=device)
        value, error, depth = (
            torch.tensor(catalog.column(field, name), device=device)
            for field in ("measured", "measured_err", "depth")
        )
        error = (error / (value if kind == "lognormal" else threshold.exp())).nan_to_num(1.0)
        chance = torch.special.log_ndtr((value.log() - threshold) / width) if width else 0 * threshold
        return cls(
            f"ln{name}", kind, width, threshold, error, depth.nan_to_num(1.0).log(), chance.nan_to_num()
        )

    def select(self, index: Tensor | slice) -> "Cut":
        return Cut(self.observable, self.noise, self.width, *(field[index] for field in self[3:]))

    def on_true_value(self, ln_threshold: Tensor, error: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The cut as a sum of T simple ones on the true value O, for n clusters:

            P(selected | O) = sum_t weight_t Phi((ln O - edge_t) / blur)

        Returns the edges and the log weights, (T, n), and the blur, (n,). Lognormal noise needs one term. Any
        other takes ``count`` sharp cuts, weighted by the slope of P(selected | O), and one at the faint end.
        """
        if self.noise == "lognormal":
            blur = (error**2 + self.width**2 + EXACT_OBSERVABLE).sqrt()
            return ln_threshold[None], torch.zeros_like(ln_threshold)[None], blur
        sigma = noise.with_least_error(ln_threshold.exp(), error.abs() * ln_threshold.exp())
        # A smooth cut is a sharp one at a threshold that is drawn at random.
        rule = np.polynomial.hermite_e.hermegauss(count // 3 if self.width else 1)
        normals, shares = ln_threshold.new_tensor(np.stack(rule))[..., None]
        width = torch.full_like(sigma, self.width)
        if self.noise == "poisson":
            # Precise counts make the chance a staircase in the threshold, which no rule resolves. So a
            # little of the width is moved into the noise, with the same mean and variance.
            moved = ((_COUNT_BLUR**2 - sigma**2) / (2 * ln_threshold).exp()).clamp(0, self.width**2)
            sigma = (sigma**2 + moved * (2 * ln_threshold).exp()).sqrt()
            width, ln_threshold = (width**2 - moved).clamp(min=0).sqrt(), ln_threshold + moved / 2
        threshold = (ln_threshold + width * normals).exp()

        def chance(ln_true: Tensor) -> Tensor:
            return noise.log_beyond(self.noise, threshold, sigma, ln_true, torch.ones_like(sigma)).exp()

        low, high = noise.ln_true_range(self.noise, threshold, sigma)
        low = low.maximum((_FAINTEST * threshold).log())
        nodes, weights = legendre(count, threshold.device)[..., None, None]
        first, last = (low / 2).exp(), (high / 2).exp()  # the nodes are even in sqrt(O)
        root = first + (last - first) * nodes
        edges, spacing = 2 * root.log(), 2 * (last - first) * weights / root
        slopes = (chance(edges + _STEP) - chance(edges - _STEP)) / (2 * _STEP)
        sizes = torch.cat([chance(low[None]), slopes * spacing]) * shares / shares.sum()
        blur = torch.full_like(sigma, EXACT_OBSERVABLE**0.5)
        return torch.cat([low[None], edges]).flatten(0, 1), sizes.flatten(0, 1).clamp(min=1e-300).log(), blur
