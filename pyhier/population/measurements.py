"""What is measured of each cluster besides its shear: its redshift, and any further observables.

The population is Gaussian and so are these measurements, so they are taken in by Bayes' theorem in closed
form, before any quadrature:

    p(x, measurements | theta) = p(x | measurements, theta) p(measurements | theta).

An uncertain redshift is Gaussian in z. Its Gaussian in ln(1+z) is taken in here, and the small remainder
joins the shear's likelihood.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhier.population.draws import REDSHIFT
from pyhier.population.gaussian import Gaussian, GaussianFactor
from pyhier.specification import SelectionConfig

if TYPE_CHECKING:
    from pyhier.catalog import Catalog

_EXACT_REDSHIFT = 1e-5  # the error that stands for an exact redshift among uncertain ones
_EXACT_OBSERVABLE = 1e-7  # and the variance for an exact observable


def ln_thresholds(catalog: "Catalog", selection: SelectionConfig) -> np.ndarray:
    """Each cluster's threshold, (N,): linear in redshift between those listed, and constant beyond."""
    return np.interp(catalog.z_lens, selection.redshifts or [0.0], np.log(np.atleast_1d(selection.threshold)))


class Cut(NamedTuple):
    """The selection of each cluster. The tensors have shape (n,)."""

    observable: str
    ln_threshold: Tensor
    blur: Tensor  # the sd of the measurement and the cut's own width together
    log_chance: Tensor  # of being selected, given the measured value

    @classmethod
    def of(cls, catalog: "Catalog", selection: SelectionConfig, device: torch.device | str) -> "Cut":
        assert catalog.observed is not None and catalog.observed_covariance is not None
        j, width = catalog.observables.index(selection.observable), selection.width
        arrays = (
            catalog.observed[:, j],
            catalog.observed_covariance[:, j, j],
            ln_thresholds(catalog, selection),
        )
        value, variance, threshold = (torch.tensor(array, device=device) for array in arrays)
        chance = torch.special.log_ndtr((value - threshold) / width) if width else torch.zeros_like(threshold)
        blur = (variance.nan_to_num(1.0) + _EXACT_OBSERVABLE + width**2).sqrt()
        return cls(f"ln{selection.observable}", threshold, blur, chance.nan_to_num())


class Measurements(NamedTuple):
    """The redshifts and the logarithms of k observables of n clusters, in float64."""

    ln1pz: Tensor  # (n,)
    ln1pz_error: Tensor  # (n,)
    redshift: str  # "exact" or "uncertain", or "absent" if the population has no redshift component
    observables: tuple[str, ...]  # such as "lnT"
    value: Tensor  # (k, n)
    precision: Tensor  # (k, k, n); zero for a missing value

    @classmethod
    def of(cls, catalog: "Catalog", with_redshift: bool, device: torch.device | str) -> "Measurements":
        count, k = len(catalog), len(catalog.observables)
        value, precision = np.zeros((count, k)), np.zeros((count, k, k))
        if catalog.observed is not None and catalog.observed_covariance is not None:
            seen = ~np.isnan(catalog.observed)
            both_seen = seen[:, :, None] & seen[:, None]
            covariance = np.where(both_seen, catalog.observed_covariance, np.eye(k))
            precision = np.linalg.inv(covariance + _EXACT_OBSERVABLE * np.eye(k)) * both_seen
            value = np.nan_to_num(catalog.observed)
        redshift = "absent" if not with_redshift else "uncertain" if catalog.z_lens_err.any() else "exact"
        error = catalog.z_lens_err.clip(min=_EXACT_REDSHIFT) / (1 + catalog.z_lens)

        def tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(np.ascontiguousarray(np.moveaxis(array, 0, -1)), device=device)

        names = tuple(f"ln{name}" for name in catalog.observables)
        return cls(
            tensor(np.log1p(catalog.z_lens)), tensor(error), redshift, names, tensor(value), tensor(precision)
        )

    def select(self, index: Tensor | slice) -> "Measurements":
        fields = ("ln1pz", "ln1pz_error", "value", "precision")
        return self._replace(**{name: getattr(self, name)[..., index] for name in fields})

    @property
    def known(self) -> dict[str, Tensor]:
        """The variables of the population that are measured exactly."""
        return {REDSHIFT: self.ln1pz} if self.redshift == "exact" else {}

    def condition(self, population: Gaussian) -> tuple[Gaussian, Tensor | float]:
        """The unknown variables given these measurements, and the log density of the inexact ones."""
        population = population.given(self.known)
        if not self.observables and self.redshift != "uncertain":
            return population, 0.0
        size = len(population.names)
        centre = self.ln1pz.new_zeros(size, *self.ln1pz.shape)
        precision = centre.new_zeros(size, *centre.shape)
        if self.observables:
            first = population.names.index(self.observables[0])
            rows = slice(first, first + len(self.observables))
            centre[rows], precision[rows, rows] = self.value, self.precision
        if self.redshift == "uncertain":
            row = population.names.index(REDSHIFT)
            centre[row], precision[row, row] = self.ln1pz, self.ln1pz_error**-2
        return population.times(GaussianFactor(centre, torch.zeros_like(centre), precision))

    def redshift_remainder(self, ln1pz: Tensor) -> Tensor:
        """The log-likelihood of an uncertain redshift, less the Gaussian in ln(1+z) that stood for it."""
        offset = (ln1pz - self.ln1pz).clamp(max=10)
        return (offset**2 - offset.expm1() ** 2) / (2 * self.ln1pz_error**2)
