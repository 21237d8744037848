"""Z_i as a series about a reference population: one matrix product for all clusters and draws.

Let u be a cluster's variables, whitened by the reference population, and He_a(u) the products of Hermite
polynomials. A nearby population is the reference times sum_a c_a He_a(u), where c_a are the Taylor
coefficients of exp(m . t + t . (C - I) . t / 2) for its mean m and covariance C in u. So

    Z(population) / Z(reference) = sum_a c_a <He_a(u)>,

with the average over the cluster's posterior under the reference. Those averages are found once, by
quadrature. The terms shrink with the change in what the data can tell apart, which is of order 1/sqrt(N)
within the posterior. Unlike reweighted nodes, the series survives a population much narrower than the
reference. It diverges for one of more than twice the variance.

Z is linear in the likelihood and in the parts of a mixture. So each term of a polynomial in the nuisance
parameters, and each part, only adds a block of terms. A term's *generation* is its order in the nuisance
parameters plus half its Hermite degree, rounded up. The series holds every term up to one generation.

A selected sample fixes the population only where its clusters are. Both populations are then multiplied
by one Gaussian ``focus`` on that region, which leaves their ratio as it was and makes its series short.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

from pyhier.marginal import hermite
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.hidden import HiddenNodes, hidden_nodes, node_count
from pyhier.marginal.nodes import place, rule_for
from pyhier.marginal.placement import Placement
from pyhier.marginal.rules import Rule
from pyhier.marginal.sparse_grid import SparseGrid, powers, weighted_powers
from pyhier.population.draws import HALO_MASS, LENSING_MASS, PopulationDraws
from pyhier.population.gaussian import Gaussian, GaussianFactor, identity
from pyhier.runtime.chunks import each_chunk


def _without_halo_mass(gaussian: Gaussian) -> Gaussian:
    """Z_i depends on the halo mass only through the others, unless a mass function has put it later."""
    return gaussian.from_name(gaussian.names[gaussian.names[0] == HALO_MASS])


def _expected(given: Gaussian, hidden: HiddenNodes | None, degree: int, dtype: torch.dtype) -> Tensor:
    """The mean of each He_a of the variables that the shear does not see, at each node: (terms, M, R, n).

    That is in closed form for those that are Gaussian, and a sum over the ``hidden`` nodes for the rest.
    """
    mean, root = given.mean.to(dtype), given.root.to(dtype)
    if hidden is not None:
        first = len(mean) - len(hidden.normals)
        mean = mean[:, None] + sum(root[:, None, first + j] * xi for j, xi in enumerate(hidden.normals))
        root = root[:, :first, None]
    excess = (root[:, None] * root).sum(2) - identity(len(mean), mean)
    expected = hermite.expected(mean, excess, degree)
    return expected if hidden is None else (expected * hidden.log_weight.softmax(0).nan_to_num(0)).sum(1)


def term_count(reference: PopulationDraws, generations: int, grid: SparseGrid) -> int:
    """The size of an `Expansion`, without listing its terms."""
    variables = len(_without_halo_mass(reference.parts).names)
    by_order = weighted_powers(len(grid.centre), grid.order, grid.weak)[1].bincount().tolist()
    sizes = [
        count * math.comb(variables + 2 * (generations - k), variables) for k, count in enumerate(by_order)
    ]
    return len(reference.log_weights) * sum(sizes)


class Expansion:
    """The terms of the series for the model of some clusters, about a reference of one draw.

    Attributes
    ----------
    keys
        Each term's part of the mixture, its term of the sparse grid, and its Hermite term, (3, size).
    generation
        Each term's generation, (size,). The terms are sorted by it.
    thirds
        Three slices of the terms: the earlier ones, those of the generation before the last, and the last.
    """

    def __init__(
        self,
        clusters: Clusters,
        reference: PopulationDraws,
        generations: int,
        grid: SparseGrid,
        focus: GaussianFactor | None = None,
    ) -> None:
        self.reference, self.generations, self.grid, self.focus = reference, generations, grid, focus
        self._degree, self._redshift_known = 2 * generations, bool(clusters.measurements.known)
        self.axes, self._log_focus = self._focused(_without_halo_mass(reference.parts))
        self._powers = powers(len(self.axes.names), self._degree)

        generation = grid.orders[:, None] + (self._powers.sum(1) + 1) // 2
        in_series = (generation <= generations).expand(len(reference.log_weights), -1, -1)
        keys = in_series.nonzero().T
        self.generation, sorting = generation[keys[1], keys[2]].sort(stable=True)
        self.keys, self.size = keys[:, sorting], len(sorting)
        starts = [int((self.generation < generations - k).sum()) for k in (1, 0)]
        self.thirds = [slice(*pair) for pair in pairwise([0, *starts, self.size])]
        self._plan_sums(self.axes.names.index(LENSING_MASS), len(clusters.latents), clusters.device)

    def places_of(self, other: "Expansion") -> Tensor:
        """Where each term of a shorter expansion about the same reference is in this one."""

        def named(expansion: Expansion) -> list[tuple[int, ...]]:
            part, point, term = expansion.keys
            return list(map(tuple, torch.column_stack([part, expansion.grid.powers[point], term]).tolist()))

        place = {name: i for i, name in enumerate(named(self))}
        return torch.tensor([place[name] for name in named(other)])

    def _focused(self, gaussian: Gaussian) -> tuple[Gaussian, Tensor | float]:
        """The product with the focus, and the log of that product's integral."""
        if self.focus is None:
            return gaussian, 0.0
        return gaussian.times(GaussianFactor(*(field.to(gaussian.mean.device) for field in self.focus)))

    def comparable(self, draws: PopulationDraws) -> tuple[Gaussian, Tensor]:
        """The draws' parts as the series sets them against its ``axes``, and the log of each one's factor."""
        device = draws.log_weights.device
        reference = self.reference.to(device)
        parts = _without_halo_mass(draws.parts)
        if self._redshift_known:
            # Z is conditional on the redshift, so its own distribution can be taken as the reference's.
            mean, sd = reference.parts.mean[-1], reference.parts.root[-1, -1]
            slopes = parts.root[:, -1] / parts.root[-1, -1]
            root = torch.cat([parts.root[:, :-1], (slopes * sd)[:, None]], 1)
            parts = Gaussian(parts.names, parts.mean + slopes * (mean - parts.mean[-1]), root)
        focused, log_focus = self._focused(parts)
        return focused, draws.log_weights + log_focus - (self.reference.log_weights + self._log_focus).to(
            device
        )

    def coefficients(self, draws: PopulationDraws) -> Tensor:
        """Those of Z / Z(reference) - 1 for S draws, (groups, size, S), in float64."""
        device, (focused, log_scale) = draws.log_weights.device, self.comparable(draws)
        relative = focused.relative_to(self.axes.map(lambda field: field.to(device)))
        excess = relative.covariance - identity(len(relative.names), relative.mean)
        taylor = hermite.taylor(relative.mean, excess, self._degree) * log_scale.exp()

        part, point, term = self.keys.to(device)
        result = taylor[term, part][None]
        if self.grid.order:
            result = result * self.grid.terms(draws.nuisance)[point].transpose(0, 1)
        return result - (self.generation == 0).to(result)[:, None]

    def _plan_sums(self, observables: int, latents: int, device: torch.device) -> None:
        """Index the distinct factors of the terms, so that `_average` forms each product once.

        A term is a product of five: the sparse grid's, a polynomial in the observables, one in the mass, one
        in the other latent variables, and one in a known redshift. The first three are summed along the mass.
        """
        _, point, term = self.keys
        split = self._powers[term].split([observables, 1, latents - 1, int(self._redshift_known)], 1)

        def position(columns: Tensor) -> Tensor:
            place = {tuple(a): i for i, a in enumerate(powers(columns.shape[1], self._degree).tolist())}
            return torch.tensor([place[tuple(a)] for a in columns.tolist()])

        along_mass, which = torch.stack([split[1][:, 0], point, position(split[0])]).unique(
            dim=1, return_inverse=True
        )
        self._along_mass = [along_mass[1:, along_mass[0] == a].to(device) for a in range(self._degree + 1)]
        self._factors = torch.stack([which, position(split[2]), split[3].sum(1), self.keys[0]]).to(device)

    def _average(self, clusters: Clusters, placement: Placement, k: int, rule: Rule) -> tuple[Tensor, Tensor]:
        """Under part k of the reference: every term's average, (size, n), and ln Z."""
        measurements, dtype, degree = clusters.measurements, clusters.shear.dtype, self._degree
        joint, log_density = measurements.condition(
            _without_halo_mass(self.reference.to(clusters.device).part(k))
        )
        prior = joint.from_name(LENSING_MASS)
        frame = placement.frame(prior)
        nodes = place(prior, frame, rule)
        log_shares = nodes.log_weight + clusters.log_factor(nodes.x, self.grid.points)
        hidden = None
        if factors := clusters.hidden_factors:
            hidden = hidden_nodes(factors, joint, nodes.u, clusters.shear.level)
            log_shares = log_shares + hidden.log_weight.logsumexp(0)
        log_integral = log_shares[0].logsumexp((0, 1))
        weights = (log_shares - log_integral).clamp(max=15).exp()
        if self.grid.order:
            weights = torch.tensordot(self.grid.to_coefficients.to(weights), weights, 1)

        whole_axes = self.axes.map(lambda field: field[..., k, :].to(clusters.device))
        axes, posterior = whole_axes.given(measurements.known), frame.within(prior)
        in_axes = posterior.relative_to(axes.from_name(LENSING_MASS)).map(lambda field: field.to(dtype))
        of_mass, *of_others = (hermite.line(u, degree) for u in in_axes.points(rule.nodes))
        of_observables = None
        if measurements.observables:
            x = dict(zip(prior.names, posterior.points([axis.double() for axis in rule.nodes]), strict=True))
            of_observables = _expected(joint.given(x).relative_to(axes.given(x)), hidden, degree, dtype)

        sums = []
        for polynomial, (point, observed) in zip(of_mass, self._along_mass, strict=True):
            product = (weights[point] if self.grid.order else weights) * polynomial
            sums.append((product if of_observables is None else product * of_observables[observed]).sum(1))
        exponents = powers(len(of_others), degree).T.to(clusters.device)
        others = math.prod(line[a, 0] for line, a in zip(of_others, exponents, strict=True))
        first, second, redshift_power, _ = self._factors
        averages = torch.einsum("irn,jrn->ijn", torch.cat(sums), others)[first, second]
        if self._redshift_known:
            u = whole_axes.from_name(whole_axes.names[-1]).whiten([measurements.ln1pz])[0]
            averages = averages * hermite.line(u.to(dtype), degree)[redshift_power]
        return averages, log_integral.double() + log_density

    @torch.no_grad()
    def averages(self, clusters: Clusters, placement: Placement, level: int) -> tuple[Tensor, Tensor]:
        """Each cluster's average of each term, (n, size), and its ln Z under the reference, (n,)."""
        rule, log_weights = rule_for(clusters, level), self.reference.log_weights.to(clusters.device)
        averages = torch.empty(len(clusters), self.size, dtype=clusters.shear.dtype, device=clusters.device)

        def work(rows: slice) -> Tensor:
            part, own = clusters.select(rows).at_level(level), placement.select(rows)
            by_part, logs = zip(
                *(self._average(part, own, k, rule) for k in range(len(log_weights))), strict=True
            )
            log_terms = torch.stack(logs) + log_weights
            if len(by_part) > 1:
                shares, k = log_terms.softmax(0).to(averages.dtype), self._factors[3]
                by_part = (torch.stack(by_part)[k, torch.arange(self.size, device=k.device)] * shares[k],)
            averages[rows] = by_part[0].T
            return log_terms.logsumexp(0)

        hidden = node_count(clusters.hidden_factors, level) * len(self.axes.names)
        cost = rule.size * max(4, self._along_mass[0].shape[1] // 2, hidden * bool(clusters.hidden_factors))
        return averages, torch.cat(list(each_chunk(work, len(clusters), cost, clusters.device)))


def contract(averages: Tensor, survey: Tensor, coefficients: Tensor) -> Tensor:
    """Each cluster's averages, (n, size), times its own survey's coefficients, (groups, size, S): (n, S)."""
    if len(coefficients) == 1:
        return averages @ coefficients[0]
    return (averages @ coefficients)[survey, torch.arange(len(survey), device=survey.device)]
