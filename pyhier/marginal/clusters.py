"""The integrand of Z_i: a Gaussian in each cluster's latent variables, times a factor.

    L_i(x) p(x, observables_i | z_i, theta) = p(observables_i | z_i, theta) prior_i(x) factor_i(x)

`Clusters.condition` gives the first two in closed form. `Clusters.log_factor` is the shear's likelihood,
times whatever of the population is not Gaussian. The latent variables x are `Clusters.latents`.
Any other variable that is not Gaussian adds `Clusters.log_hidden`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.marginal.hidden import Factor, hidden_nodes, node_count
from pyhier.population.cut import Cut
from pyhier.population.draws import HALO_MASS, LENSING_MASS, REDSHIFT, SIZE
from pyhier.population.gaussian import Gaussian
from pyhier.population.measurements import Measurements
from pyhier.population.published import HeldRelation, MassFunction, published
from pyhier.specification import COMPONENTS, Specification

if TYPE_CHECKING:
    from pyhier.catalog import Catalog

Points = Sequence[Tensor]  # one tensor for each latent variable; they broadcast to (M, R, n)


@dataclass(frozen=True)
class Clusters:
    """All the data of n clusters, and the parts of the model that have no free parameter."""

    shear: ShearLikelihood
    measurements: Measurements
    cut: Cut | None
    mass_function: MassFunction | None
    relation: HeldRelation | None
    joint: Gaussian | None = None  # see `under`

    @classmethod
    def from_catalog(
        cls,
        catalog: "Catalog",
        specification: Specification,
        with_redshift: bool = True,
        device: torch.device | str = "cpu",
    ) -> "Clusters":
        """For a resolved specification. Without a redshift component, each lens stays at its stated one."""
        return cls(
            ShearLikelihood.from_catalog(catalog, specification, device),
            Measurements.of(catalog, specification, with_redshift, device),
            Cut.of(catalog, specification, device),
            *published(specification, with_redshift, device),
        )

    def __len__(self) -> int:
        return len(self.shear)

    @property
    def device(self) -> torch.device:
        return self.shear.device

    @property
    def components(self) -> tuple[str, ...]:
        """Those of the population, as users see them."""
        core = COMPONENTS[:2] if self.measurements.redshift == "absent" else COMPONENTS
        return (*core, *self.measurements.observables)

    @property
    def latents(self) -> tuple[str, ...]:
        """The variables that are integrated numerically."""
        return (LENSING_MASS, SIZE, REDSHIFT)[: 2 + (self.measurements.redshift == "uncertain")]

    def select(self, index: Tensor | slice) -> "Clusters":
        cut = self.cut and self.cut.select(index)
        joint = self.joint and self.joint.map(lambda field: field[..., index])
        shear, measurements = self.shear.select(index), self.measurements.select(index)
        return replace(self, shear=shear, measurements=measurements, cut=cut, joint=joint)

    def at(self, nuisance: Tensor) -> "Clusters":
        """At other nuisance parameters, as `ShearLikelihood.at` takes them."""
        return replace(self, shear=self.shear.at(nuisance))

    def at_level(self, level: int) -> "Clusters":
        """With as many unknown offsets as suit one level of `rules`."""
        return replace(self, shear=self.shear.at_level(level))

    def condition(self, population: Gaussian) -> tuple[Gaussian, Tensor | float]:
        """The prior of each cluster's latent variables, and the log density of its inexact measurements."""
        joint, log_density = self.measurements.condition(population)
        return joint.from_name(LENSING_MASS), log_density

    def prior(self, population: Gaussian) -> Gaussian:
        """The first result of `condition` for one population, with an entry for every cluster."""
        return self.condition(population)[0].map(lambda field: field.expand(*field.shape[:-1], len(self)))

    @property
    def hides_halo_mass(self) -> bool:
        """Whether a mass function acts on a halo mass that differs from the lensing mass."""
        return self.mass_function is not None and bool(self.shear.nuisance.acting("lensing_mass"))

    @property
    def hidden_factors(self) -> list[Factor]:
        """In the order of the population's variables."""
        factors = [Factor(x.name, x.log_remainder, x.support()) for x in self.measurements.remainders]
        if self.mass_function and self.hides_halo_mass:
            log_factor = partial(self.mass_function.log_factor, ln1pz=self.measurements.ln1pz)
            factors.append(Factor(HALO_MASS, log_factor))
        return factors

    def under(self, population: Gaussian) -> "Clusters":
        """With what `log_hidden` must know of a population: one draw, or one for each cluster."""
        if not self.hidden_factors:
            return self
        joint = self.measurements.condition(population)[0]
        return replace(self, joint=joint.map(lambda field: field.expand(*field.shape[:-1], len(self))))

    def log_hidden(self, u: Points) -> Tensor | float:
        """The log of the `hidden` variables' factor, at points in units of the prior."""
        if not (factors := self.hidden_factors):
            return 0.0
        assert self.joint is not None
        return hidden_nodes(factors, self.joint, u, self.shear.level).log_weight.logsumexp(0)

    def haloes(self, x: Points) -> Haloes:
        """The haloes at some points. Under a held relation, a point's ln c lacks the relation's curvature."""
        haloes = Haloes(*x)
        if self.relation is None:
            return haloes
        return haloes._replace(
            ln_size=haloes.ln_size - self.relation.rest(haloes.ln_mass, self.measurements.ln1pz)
        )

    def log_other_factors(self, x: Points) -> Tensor | None:
        """`log_factor` less the shear's likelihood, if there is anything else."""
        terms = []
        if self.mass_function and not self.hides_halo_mass:
            terms.append(self.mass_function.log_factor(x[0], self.measurements.ln1pz))
        if len(x) > 2:
            terms.append(self.measurements.redshift_remainder(x[2]))
        return sum(terms[1:], terms[0]).to(self.shear.dtype) if terms else None

    def log_factor(self, x: Points, nuisance: Tensor | None = None) -> Tensor:
        """(M, R, n); or (J, M, R, n) at J nearby values of the ``nuisance`` parameters, (size, groups, J)."""
        haloes, others = self.haloes(x), self.log_other_factors(x)
        value = self.shear.log_prob(haloes) if nuisance is None else self.shear.log_probs(haloes, nuisance)
        return value if others is None else value + others

    def hidden_cost(self, level: int) -> int:
        """About how many ns `log_hidden` takes for one node."""
        return 25 * len(self.hidden_factors) * (3 + node_count(self.hidden_factors, level))

    def node_cost(self, level: int) -> Tensor:
        """About how many ns `log_factor` and `log_hidden` take for one node of each cluster, (n,)."""
        rings = self.shear.at_level(level).rings_per_bin * self.shear.bin_counts.double()
        return 15 + self.hidden_cost(level) + 4 * rings
