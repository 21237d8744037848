"""Draws of the population, in the form in which the clusters' integrals take them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.population.gaussian import Gaussian

# The variables of a cluster, in the order of every Gaussian here: the halo mass if the lensing mass differs
# from it, any observables (such as "lnT"), and then those of `forward.Haloes`, on which the shear depends.
# Those with a factor that is not Gaussian come just before the last: see `marginal.hidden`.
HALO_MASS, LENSING_MASS, SIZE, REDSHIFT = "lnM", "ln_mass", "ln_size", "ln1pz"


class PopulationDraws(NamedTuple):
    """S draws of a mixture of K Gaussians, each with its nuisance parameters. Often K is 1."""

    parts: Gaussian  # with a batch of shape (K, S)
    log_weights: Tensor  # (K, S)
    nuisance: Tensor  # (size, groups, S): see `NuisanceParameters.on_profiles`

    @classmethod
    def of(cls, gaussian: Gaussian, nuisance: Tensor) -> "PopulationDraws":
        """From single Gaussians, with a batch of shape (S,)."""
        parts = gaussian.map(lambda field: field.unsqueeze(-2))
        return cls(parts, torch.zeros_like(parts.mean[0]), nuisance)

    @property
    def size(self) -> int:
        """S."""
        return self.log_weights.shape[-1]

    def are_possible(self) -> Tensor:
        """Flags, (S,), for all draws but those whose correlations contradict each other."""
        return self.parts.root.sum((0, 1, 2)).isfinite()

    def map(self, function: Callable[[Tensor], Tensor]) -> "PopulationDraws":
        return PopulationDraws(self.parts.map(function), function(self.log_weights), function(self.nuisance))

    def select(self, index: Tensor | slice) -> "PopulationDraws":
        return self.map(lambda field: field[..., index])

    def to(self, device: torch.device) -> "PopulationDraws":
        return self.map(lambda field: field.to(device))

    def part(self, k: int) -> Gaussian:
        """One of the K Gaussians, with a batch of shape (S,)."""
        return self.parts.map(lambda field: field[..., k, :])

    def overall(self) -> Gaussian:
        """The Gaussian with each draw's mean and covariance, with a batch of shape (S,)."""
        return self.part(0) if len(self.log_weights) == 1 else self.parts.pooled(self.log_weights.exp())

    def average(self) -> "PopulationDraws":
        """One draw, whose parts have the mean and covariance of a new cluster's over all the draws."""
        weights = self.log_weights.exp()
        by_draw = self.parts.map(lambda field: field.transpose(-1, -2))
        parts = by_draw.pooled((weights / weights.sum(1, keepdim=True)).T).map(lambda field: field[..., None])
        return PopulationDraws(
            parts, weights.mean(1, keepdim=True).log(), self.nuisance.mean(-1, keepdim=True)
        )
