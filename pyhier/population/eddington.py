"""Coordinates that take Eddington bias out of the relations, under a mass function.

Near the pivot, ln dn/dlnM = -alpha x - beta x^2 / 2, for x = ln(M / pivot). Of the haloes with one value of
the selected observable, more have scattered up from below than down from above. Each residual r then has the
mean (Evrard et al. 2014)

    <r> = (alpha + beta x) Cov(r, r_selected) / slope_selected.

Data fix each relation with that bias in it, so its own normalisation and slope lie along a curve in the
scatters and correlations. With the bias as part of their coordinates, the posterior is nearly Gaussian.
Any such shift has a Jacobian of 1, so it need not be exact.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.population.draws import LENSING_MASS
from pyhier.population.published import MassFunction

_STEP = 0.3  # in ln M, for the mass function's derivatives
_FLAT = 0.2  # a slope below which the bias is no longer followed


class EddingtonBias(NamedTuple):
    """That of a sample selected on one component, such as "lnrichness"."""

    selected: str
    alpha: float
    beta: float

    @classmethod
    def of(cls, function: MassFunction, selected: str) -> "EddingtonBias":
        ln_mass = function.pivot.ln_mass + _STEP * torch.tensor([-1.0, 0.0, 1.0], dtype=torch.float64)
        below, at, above = function.ln_abundance(ln_mass, ln_mass.new_tensor(function.pivot.ln1pz)).tolist()
        return cls(selected, (below - above) / (2 * _STEP), (2 * at - above - below) / _STEP**2)

    def _in_selected(self, covariances: Mapping[str, Tensor], slope: Tensor | float) -> Tensor:
        """The bias of the selected observable at a fixed lensing mass, over alpha."""
        return covariances[self.selected] * slope / (slope**2 + _FLAT**2) - covariances[LENSING_MASS]

    def in_slope(self, covariances: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The bias of the selected observable's slope, from each residual's covariance with its own."""
        return {f"slope_{self.selected}_lnM": self.beta * self._in_selected(covariances, 1.0)}

    def in_normalisations(self, covariances: Mapping[str, Tensor], slope: Tensor) -> dict[str, Tensor]:
        """The bias of each relation's normalisation, given the selected observable's slope."""
        others = {name: value for name, value in covariances.items() if name != LENSING_MASS}
        biases = {name: value * slope / (slope**2 + _FLAT**2) for name, value in others.items()}
        biases[self.selected] = self._in_selected(covariances, slope)
        return {f"norm_{name}": self.alpha * bias for name, bias in biases.items()}
