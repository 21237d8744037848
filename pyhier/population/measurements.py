"""What is measured of each cluster besides its shear: its redshift, and any further observables.

The population is Gaussian and so are these measurements, so they are taken in by Bayes' theorem in closed
form, before any quadrature:

    p(x, measurements | theta) = p(x | measurements, theta) p(measurements | theta).

An uncertain redshift is Gaussian in z. Its Gaussian in ln(1+z) is taken in here, and the small remainder
joins the shear's likelihood. So it is with an observable that has other `noise`, whose remainder is one of
the factors of `marginal.hidden`.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhier.population.draws import REDSHIFT
from pyhier.population.gaussian import Gaussian, GaussianFactor
from pyhier.population.noise import Measured
from pyhier.specification import Specification

if TYPE_CHECKING:
    from pyhier.catalog import Catalog

_EXACT_REDSHIFT = 1e-5  # the error that stands for an exact redshift among uncertain ones
EXACT_OBSERVABLE = 1e-7  # and the variance for an exact observable


def rough_logarithms(catalog: "Catalog", j: int) -> np.ndarray:
    """The logarithms of one observable, for the clusters that have one."""
    assert catalog.observed is not None
    values = catalog.observed[:, j] - np.nan_to_num(np.log(catalog.column("depth", catalog.observables[j])))
    return values[~np.isnan(values)]


class Measurements(NamedTuple):
    """The redshifts and the logarithms of k observables of n clusters, in float64."""

    ln1pz: Tensor  # (n,)
    ln1pz_error: Tensor  # (n,)
    redshift: str  # "exact" or "uncertain", or "absent" if the population has no redshift component
    observables: tuple[str, ...]  # such as "lnT"
    value: Tensor  # (k, n)
    precision: Tensor  # (k, k, n); zero for a missing value
    remainders: tuple[Measured, ...]  # those observables of which this Gaussian is only a part

    @classmethod
    def of(
        cls, catalog: "Catalog", specification: Specification, with_redshift: bool, device: torch.device | str
    ) -> "Measurements":
        def tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(np.ascontiguousarray(np.moveaxis(array, 0, -1)), device=device)

        count, k = len(catalog), len(catalog.observables)
        value, precision = np.zeros((count, k)), np.zeros((count, k, k))
        if catalog.observed is not None and catalog.observed_covariance is not None:
            seen = ~np.isnan(catalog.observed)
            both_seen = seen[:, :, None] & seen[:, None]
            covariance = np.where(both_seen, catalog.observed_covariance, np.eye(k))
            precision = np.linalg.inv(covariance + EXACT_OBSERVABLE * np.eye(k)) * both_seen
            ln_depth = 0.0 if catalog.depth is None else np.nan_to_num(np.log(catalog.depth))
            value = np.nan_to_num(catalog.observed - ln_depth)
        values, precisions, remainders = tensor(value), tensor(precision), []
        for j, name in enumerate(catalog.observables):
            config = specification.observables[name]
            if not config.is_gaussian:
                remainders.append(Measured.of(catalog, name, config, device))
            if config.noise != "lognormal":
                values[j], precisions[j, j] = remainders[-1].centre, remainders[-1].precision

        redshift = "absent" if not with_redshift else "uncertain" if catalog.z_lens_err.any() else "exact"
        error = catalog.z_lens_err.clip(min=_EXACT_REDSHIFT) / (1 + catalog.z_lens)
        names = tuple(f"ln{name}" for name in catalog.observables)
        ln1pz = tensor(np.log1p(catalog.z_lens))
        return cls(ln1pz, tensor(error), redshift, names, values, precisions, tuple(remainders))

    def select(self, index: Tensor | slice) -> "Measurements":
        fields = ("ln1pz", "ln1pz_error", "value", "precision")
        selected = self._replace(**{name: getattr(self, name)[..., index] for name in fields})
        return selected._replace(remainders=tuple(each.select(index) for each in self.remainders))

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
            rows = torch.tensor([population.names.index(name) for name in self.observables])
            centre[rows], precision[rows[:, None], rows] = self.value, self.precision
        if self.redshift == "uncertain":
            row = population.names.index(REDSHIFT)
            centre[row], precision[row, row] = self.ln1pz, self.ln1pz_error**-2
        return population.times(GaussianFactor(centre, torch.zeros_like(centre), precision))

    def redshift_remainder(self, ln1pz: Tensor) -> Tensor:
        """The log-likelihood of an uncertain redshift, less the Gaussian in ln(1+z) that stood for it."""
        offset = (ln1pz - self.ln1pz).clamp(max=10)
        return (offset**2 - offset.expm1() ** 2) / (2 * self.ln1pz_error**2)
