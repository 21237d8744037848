"""Scaling relations as papers state them. For the concentration, or any observable, y:

    ln y = norm + slope_M (ln M - pivot) + slope_z (ln(1+z) - pivot) + scatter xi

The residuals xi of the relations, and that of the lensing mass, are standard normals that may be correlated.
The priors are on these numbers, and any of them can be fixed.

A population is built up one component at a time, as a mean, (S, d), and a lower-triangular root, (S, d, d).
The *covariates* come first: ln(1+z), if the population has it, and ln M.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyro.distributions as dist
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from pyhier.population import priors
from pyhier.population.published import published
from pyhier.specification import OpenPrior, Prior, RelationConfig, Specification, Value

Values = Mapping[str, Tensor]
Stated = dict[str, dist.TorchDistribution | float]  # each site's prior, or the number that it is held at

_NO_SCATTER = 1e-3  # stands for a scatter that is fixed at zero


class Residual(NamedTuple):
    """A residual's correlation with each of those before it, by the names of their sites.

    A site whose name begins with "partial_" is the correlation at fixed values of still earlier residuals.
    Any such values are possible together, and Beta priors on them make the LKJ distribution. Plain
    correlations can be impossible together, and the result is then NaN.
    """

    sites: tuple[str, ...]

    def direction(self, earlier: Tensor, values: Values) -> Tensor:
        """Its row of the residuals' root, of length 1, (S, k + 1), given the earlier rows, (S, k, k)."""
        earlier = earlier + 1e-100 * torch.eye(earlier.shape[1], dtype=earlier.dtype)  # for no scatter
        earlier = earlier / earlier.norm(dim=2, keepdim=True)
        row, unexplained = earlier.new_zeros(len(earlier), 0), earlier.new_ones(len(earlier))
        for j, site in enumerate(self.sites):
            if site.startswith("partial_"):
                entry = values[site] * unexplained.sqrt()
            else:
                entry = (values[site] - (row * earlier[:, j, :j]).sum(1)) / earlier[:, j, j]
            row, unexplained = torch.cat([row, entry[:, None]], 1), unexplained - entry**2
        return torch.cat([row, unexplained.sqrt()[:, None]], 1)

    def values(self, rows: Tensor) -> dict[str, Tensor]:
        """The inverse of `direction`: the sites of the last of some rows of any length, (S, k + 1, k + 1)."""
        rows = rows / rows.norm(dim=2, keepdim=True)
        plain = (rows @ rows[:, -1, :, None])[..., 0]
        partial = rows[:, -1] / _unexplained(rows[:, -1])
        return {
            site: (partial if site.startswith("partial_") else plain)[:, j]
            for j, site in enumerate(self.sites)
        }


def _unexplained(loadings: Tensor) -> Tensor:
    """The sd that is left before each loading is taken away, (S, k)."""
    return loadings.square().flip(1).cumsum(1).flip(1).sqrt()


def correlation_prior(value: Value) -> dist.TorchDistribution | float:
    return priors.correlation(value) if isinstance(value, Prior) else value


class Relation(NamedTuple):
    """The relation of one component, such as "lnT", to the covariates."""

    name: str
    pivots: dict[str, float]  # of the covariates, in their order
    residual: Residual
    stated: Stated

    @classmethod
    def of(
        cls,
        name: str,
        config: RelationConfig,
        covariates: Sequence[str],
        correlations: Mapping[str, Value | None],
        lkj_shape: float,
    ) -> "Relation":
        """From a resolved config, and what is stated of its correlation with each earlier residual.

        ``lkj_shape`` is that of a correlation with the first residual, under the default prior.
        """
        assert config.pivot_mass is not None and config.pivot_redshift is not None
        pivots = {"lnM": math.log(config.pivot_mass), "ln1pz": math.log1p(config.pivot_redshift)}
        slopes = {"lnM": config.mass_slope, "ln1pz": config.redshift_slope}
        linear: dict[str, Value | OpenPrior | None] = {f"norm_{name}": config.ln_normalisation}
        linear |= {f"slope_{name}_{covariate}": slopes[covariate] for covariate in covariates}
        stated: Stated = {}
        for site, given in linear.items():
            assert given is not None
            stated[site] = priors.normal(given) if isinstance(given, Prior | OpenPrior) else given
        scatter = config.scatter
        assert scatter is not None
        stated[f"scatter_{name}"] = (
            priors.gamma(scatter) if isinstance(scatter, Prior) else max(scatter, _NO_SCATTER)
        )

        residual: Stated = {}
        for j, (other, value) in enumerate(correlations.items()):
            if value is not None:
                residual[f"corr_{other}_{name}"] = correlation_prior(value)
            else:
                residual[f"{'partial_' if j else ''}corr_{other}_{name}"] = priors.lkj(lkj_shape - j / 2)
        return cls(name, {x: pivots[x] for x in covariates}, Residual(tuple(residual)), stated | residual)

    def _from_pivots(self, mean: Tensor) -> Tensor:
        return mean[:, : len(self.pivots)] - mean.new_tensor(list(self.pivots.values()))

    def extend(self, mean: Tensor, root: Tensor, values: Values) -> tuple[Tensor, Tensor]:
        """The mean and root of the components before this one, with it added."""
        name, count = self.name, len(self.pivots)
        slopes = torch.stack([values[f"slope_{name}_{covariate}"] for covariate in self.pivots], 1)
        own_mean = values[f"norm_{name}"] + (slopes * self._from_pivots(mean)).sum(1)
        on_covariates = (slopes[:, :, None] * root[:, :count, :count]).sum(1)
        on_residuals = values[f"scatter_{name}"][:, None] * self.residual.direction(
            root[:, count:, count:], values
        )
        return appended(mean, root, own_mean, torch.cat([on_covariates, on_residuals], 1))

    def values(self, mean: Tensor, root: Tensor) -> dict[str, Tensor]:
        """The inverse of `extend`: the sites of this relation, from a mean and root that end with it."""
        name, count = self.name, len(self.pivots)
        covariates, loadings = root[:, :count, :count], root[:, -1:, :count]
        slopes = torch.linalg.solve_triangular(covariates, loadings, upper=False, left=False)[:, 0]
        values = {f"norm_{name}": mean[:, -1] - (slopes * self._from_pivots(mean)).sum(1)}
        values |= {f"slope_{name}_{covariate}": slopes[:, j] for j, covariate in enumerate(self.pivots)}
        values[f"scatter_{name}"] = root[:, -1, count:].norm(dim=1)
        return values | self.residual.values(root[:, count:, count:])


def relations_of(
    specification: Specification, covariates: Sequence[str], observables: Sequence[str]
) -> list[Relation]:
    """Those of a resolved specification: the concentration's, if it has one, and then each observable's."""
    relations, config = [], specification.concentration
    if config is not None:
        if held := published(specification, len(covariates) > 1, "cpu")[1]:
            config = replace(
                config,
                ln_normalisation=held.ln_c,
                mass_slope=held.mass_slope,
                redshift_slope=held.redshift_slope,
                pivot_mass=specification.population.pivot_mass,
                pivot_redshift=specification.population.pivot_redshift,
            )
        relations.append(Relation.of("lnc", config, covariates, {}, 0.0))
    tables, earlier = specification.observables, ["c"]
    lkj_shape = specification.priors.residual_lkj_concentration + (len(observables) - 1) / 2
    for name in (component.removeprefix("ln") for component in observables):
        stated = {
            other: table.correlation[name] for other, table in tables.items() if name in table.correlation
        }
        correlations = {f"ln{other}": (stated | tables[name].correlation).get(other) for other in earlier}
        relations.append(Relation.of(f"ln{name}", tables[name], covariates, correlations, lkj_shape))
        earlier.append(name)
    return relations


def appended(mean: Tensor, root: Tensor, own_mean: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    """A mean and a lower-triangular root, with one more component."""
    return torch.cat([mean, own_mean[:, None]], 1), torch.cat([pad(root, (0, 1)), row[:, None]], 1)


class TotalCoordinates(NamedTuple):
    """Coordinates in which an observable's relation is easy to fit, if all of it is free.

    In a Gaussian population the data fix ln O's mean, its total sd and its partial correlations with the
    components before it almost independently, where slopes and scatter trade off along a curve. So the
    coordinates are (mu, ln tau, 2 artanh of each partial correlation).
    """

    relation: Relation
    on: tuple[str, ...]  # the components before it

    @property
    def names(self) -> list[str]:
        name = self.relation.name
        return [f"mu_{name}", f"tau_{name}", *(f"partial_rho_{name}_{self.on[j]}" for j in self._order)]

    @property
    def _order(self) -> list[int]:
        """Each correlation is given those before it. What is measured best is first, or it would tie them."""
        return sorted(range(len(self.on)), key=lambda j: self.on[j] in ("lnM", "lnc"))

    def _rotation(self, root: Tensor) -> Tensor:
        """The normals of the components in that order, as sums over those of the root: (S, d, d)."""
        rows = root[:, self._order]
        return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(rows @ rows.mT).L, rows, upper=False)

    def constrain(self, u: Tensor, mean: Tensor, root: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The relation's sites at some coordinates, and the log Jacobian, given the components before it."""
        ln_tau, partial = u[:, 1:2], (u[:, 2:] / 2).tanh()
        ln_unexplained = ln_tau + pad(((-partial * partial).log1p() / 2).cumsum(1), (1, 0))
        loadings = (ln_unexplained[:, None, :-1].exp() * partial[:, None]) @ self._rotation(root)
        row = torch.cat([loadings[:, 0], ln_unexplained[:, -1:].exp()], 1)

        # The Jacobian is that from the coordinates to the row, over that from the sites to the row.
        count = len(self.relation.pivots)
        of_coordinates = ln_unexplained.sum(1) - len(self.on) * math.log(2)
        ln_residuals = _unexplained(row[:, count:]).log()
        of_sites = root.diagonal(0, 1, 2)[:, :count].log().sum(1) + ln_residuals[:, :-1].sum(1)
        of_sites = of_sites + ln_residuals[:, 0] - ln_residuals[:, -1]
        return self.relation.values(*appended(mean, root, u[:, 0], row)), of_coordinates - of_sites

    def unconstrain(self, mean: Tensor, root: Tensor) -> Tensor:
        """The coordinates of the last component of a mean and root."""
        loadings = (self._rotation(root[:, :-1, :-1]) @ root[:, -1, :-1, None])[..., 0]
        unexplained = _unexplained(torch.cat([loadings, root[:, -1, -1:]], 1))
        partial = loadings / unexplained[:, :-1]
        return torch.cat([mean[:, -1:], unexplained[:, :1].log(), 2 * partial.atanh()], 1)
