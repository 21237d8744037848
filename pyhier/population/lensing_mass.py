"""The mass that a halo lenses as, which the effects make a linear function of the halo's, with scatter:

    ln M_lens = ln M + intercept + mass_slope ln M + redshift_slope ln(1+z) + scatter xi

The residual xi may be correlated with those of the concentration and the observables.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyhier.likelihood.nuisance import NuisanceParameters
from pyhier.population.relations import Residual, Stated, correlation_prior

Values = Mapping[str, Tensor]


class LensingMass:
    """That of some effects, beside the residuals of ``others``, such as ("lnc", "lnT").

    ``only_ln1pz`` is the ln(1+z) of all clusters, if the population has no redshift.

    Attributes
    ----------
    stated
        The sites of its correlations. It has none unless an effect states one; any others are then zero.
    """

    def __init__(self, nuisance: NuisanceParameters, others: Sequence[str], only_ln1pz: float | None) -> None:
        self._nuisance, self._only_ln1pz = nuisance, only_ln1pz
        given = {
            name: x for effect in nuisance.effects for name, x in effect.lensing_mass_correlation().items()
        }
        names = [other.removeprefix("ln") for other in others] if given else []
        self.stated: Stated = {
            f"lensing_mass_correlation_{name}": correlation_prior(given.get(name, 0.0)) for name in names
        }

    def _moments(self, values: Values) -> tuple[Tensor, Tensor]:
        """The mean of ln(M_lens / M) at the origin and one step along ln M and ln(1+z), and its scatter."""
        at_mass, at_redshift = torch.tensor([[0, 1, 0], [0, 0, 1]], dtype=torch.float64)[..., None]
        if self._only_ln1pz is not None:
            at_redshift = torch.full_like(at_redshift, self._only_ln1pz)
        mean, variance = torch.zeros_like(at_mass), torch.zeros_like(at_mass)
        for effect in self._nuisance.acting("lensing_mass"):
            moments = effect.lensing_mass(at_mass, at_redshift, self._nuisance.for_population(effect, values))
            assert moments is not None
            mean, variance = mean + moments[0], variance + moments[1] ** 2
        return mean, (variance[0] + 1e-300).sqrt()

    def noise(self, residuals: Tensor, values: Values) -> Tensor:
        """Its residual's row, (k + 1, S), after the root of the k other residuals, (S, k, k)."""
        direction = pad(residuals.new_ones(len(residuals), 1), (residuals.shape[1], 0))
        if self.stated:
            direction = Residual(tuple(self.stated)).direction(residuals, values)
        return self._moments(values)[1] * direction.T

    def row(self, rows: Values, residuals: Tensor, values: Values) -> Tensor:
        """Its mean and its loading on each normal, (1 + normals, K, S), from those of the covariates."""
        mean, noise = self._moments(values)[0], self.noise(residuals, values)
        intercept, mass_slope, redshift_slope = mean[0], mean[1] - mean[0], mean[2] - mean[0]
        result = (1 + mass_slope) * rows["lnM"] + redshift_slope * rows.get("ln1pz", 0)
        noise = pad(noise, (0, 0, len(result) - len(noise), 0))[:, None]
        return torch.cat([result[:1] + intercept, result[1:]]) + noise
