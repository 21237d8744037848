"""What a series leaves out on average, in a selected sample.

Over all the data that a cluster could have, each term of an `Expansion` has a mean of zero. So the terms
that a series leaves out add up as a random walk. Over the data that pass a selection they do not: they have
the mean of the same terms in the series of the selection's own probability,

    mean of (term of Z_i / Z_i) = term of P / P,

for any population that fits the sample. Their sum then grows as N. But P depends on two or three variables
alone, so its series can be taken much further, and gives the part of that sum which can be foreseen.
"""

import numpy as np
import torch
from torch import Tensor

from pyhier.marginal import hermite
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.expansion import Expansion
from pyhier.marginal.sparse_grid import powers
from pyhier.population.cut import legendre
from pyhier.population.draws import HALO_MASS, LENSING_MASS, REDSHIFT, PopulationDraws
from pyhier.population.gaussian import Gaussian, identity
from pyhier.population.selection import SimpleCuts

FURTHER = 3  # generations beyond those of the clusters' series
_REACH = 7.0  # sd
_MASS_NODES, _OBSERVABLE_NODES, _REDSHIFT_NODES = 81, 40, 7


class SelectedSeries:
    """The series of P about an expansion's reference, at some ``cuts`` that stand for ``counts`` clusters."""

    def __init__(self, expansion: Expansion, clusters: Clusters, cuts: SimpleCuts, counts: Tensor) -> None:
        self._expansion, self._shares = expansion, counts / counts.sum()
        self._mass_function, self._redshift = clusters.mass_function, clusters.measurements.redshift
        reference = expansion.reference.to(clusters.device)
        mass = HALO_MASS if clusters.hides_halo_mass else LENSING_MASS
        self._names = (cuts.observable, mass, REDSHIFT)[: 3 - (self._redshift == "absent")]
        if not self._mass_function:
            self._names = tuple(name for name in self._names if name != mass)
        self._degree = 2 * (expansion.generations + FURTHER)
        self._axes = expansion.axes.marginal(self._names).map(lambda field: field.to(clusters.device))
        exponents = powers(len(self._names), self._degree)
        generation = (exponents.sum(1) + 1) // 2
        self._in_generation = torch.nn.functional.one_hot(generation).T.to(clusters.device)

        parts = range(len(reference.log_weights))
        sums = [self._sums(reference.part(k).marginal(self._names), k, cuts) for k in parts]
        weighted = (
            torch.stack([table[tuple(exponents.T)] for table in sums])
            * reference.log_weights.exp()[..., None]
        )
        self._averages = weighted / weighted[:, :1].sum(0)  # (K, terms, points)

    def _sums(self, population: Gaussian, k: int, cuts: SimpleCuts) -> Tensor:
        """Int population(x) P(selected | x) He_a(u) dx. The axes are each variable's power, and the cuts."""
        # The nodes have the axes (observable, mass, redshift, T, points). The last variable comes first.
        x: dict[str, Tensor] = {}
        log_weight = cuts.log_weight[None, None, None]
        population = population.map(lambda field: field[..., None, None, None, None])
        if self._redshift != "absent":
            rule = np.polynomial.hermite_e.hermegauss(1 if self._redshift == "exact" else _REDSHIFT_NODES)
            normals, weights = log_weight.new_tensor(np.stack(rule)).view(2, 1, 1, -1, 1, 1)
            x[REDSHIFT] = cuts.ln1pz + cuts.ln1pz_error * normals
            log_weight = log_weight + weights.log() + population.from_name(REDSHIFT).log_prob([x[REDSHIFT]])
        if self._mass_function:
            normals = torch.linspace(-_REACH, _REACH, _MASS_NODES).to(log_weight).view(1, -1, 1, 1, 1)
            (ln_mass,) = population.from_name(self._names[1]).given(x).points([normals])
            log_weight = log_weight - normals**2 / 2 + self._mass_function.log_factor(ln_mass, cuts.ln1pz)
            x = {self._names[1]: ln_mass, **x}
        given = population.given(x)
        edge, blur = (cuts.threshold - given.mean[0]) / given.root[0, 0], cuts.blur / given.root[0, 0]
        first = (edge - _REACH * blur / (1 + blur**2) ** 0.5) / (1 + blur**2)
        first = first.clamp(min=-_REACH)
        length = (edge.clamp(min=0) ** 2 / (1 + blur**2) + _REACH**2).sqrt() - first
        nodes, weights = legendre(_OBSERVABLE_NODES, edge.device).view(2, -1, 1, 1, 1, 1)
        normals = first + length * nodes
        log_weight = log_weight + (length * weights).log() - normals**2 / 2
        log_weight = log_weight + torch.special.log_ndtr((normals - edge) / blur)

        axes = self._axes.map(lambda field: field[..., k, :, None, None, None, None])
        values, sums = [given.points([normals])[0], *x.values()], log_weight.exp()
        # Each variable's polynomials depend on no node before its own, which can then be summed at once.
        places = {0: 0, 1: 1 if self._mass_function else 2, 2: 2}
        for j, name in enumerate(self._names):
            u = axes.from_name(name).whiten(values[j:])[0]
            lines = hermite.line(u, self._degree)
            sums = (sums.unsqueeze(j) * lines).sum(j + 1 + places[j], keepdim=True)
        return sums.flatten(len(self._names), -2).sum(-2)

    def shares(self, draws: PopulationDraws) -> Tensor:
        """The mean share of Z_i in each generation, up to `FURTHER` past the last: (generations, S)."""
        focused, log_scale = self._expansion.comparable(draws)
        relative = focused.marginal(self._names).relative_to(self._axes)
        excess = relative.covariance - identity(len(self._names), relative.mean)
        coefficients = hermite.taylor(relative.mean, excess, self._degree) * log_scale.exp()
        by_generation = self._in_generation[:, None, :, None] * self._averages
        terms = by_generation.permute(0, 3, 2, 1).flatten(2) @ coefficients.flatten(
            0, 1
        )  # (generations, points, S)
        return (self._shares @ (terms / terms.sum(0))).nan_to_num(0).clamp(-1, 1)
