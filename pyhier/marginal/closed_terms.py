"""The terms of the log-likelihood that need no integral over a cluster's shear.

    sum_i ln p(z_i | theta) - sum_i ln P_i(selected | z_i, theta)

The first depends on exact redshifts only through their mean and variance. The second is smooth in what sets
clusters apart, so it is summed over a few points that stand for cells of similar clusters.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.marginal.clusters import Clusters
from pyhier.marginal.refinement import Error, Remedy
from pyhier.population.draws import HALO_MASS, REDSHIFT, PopulationDraws
from pyhier.population.gaussian import GaussianFactor
from pyhier.population.selection import MASS_NODES, SimpleCuts, describe_clusters, log_selection
from pyhier.runtime.processes import ProcessGroup

_FIRST_HALVINGS = 3  # of the sample, into cells
_FINER_CELLS = 4  # further halvings, for single clusters' terms and to measure the error of the sum
_NODE_COST = 40  # ns for one point, draw and node in mass


def _cells(points: Tensor, index: Tensor, halvings: int) -> list[Tensor]:
    """The ``index`` of some points (d, N) in equal cells, each time halved along its widest axis."""
    if not halvings:
        return [index]
    own = points[:, index]
    ordered = index[own[own.std(1).argmax()].argsort(stable=True)]
    return [cell for half in ordered.chunk(2) for cell in _cells(points, half, halvings - 1)]


class _Cells(NamedTuple):
    """C cells of similar clusters. Each has 2 d points with its clusters' mean and covariance.

    The points are its centre, plus and minus each of d arms.
    """

    points: Tensor  # (5, C x 2 d)
    weights: Tensor  # how many clusters each stands for
    cell: Tensor  # (N,), of each cluster
    along_arms: Tensor  # (N, d): where each cluster lies in its cell. If d is 0, a cell has one point

    @classmethod
    def of(cls, clusters: Tensor, halvings: int) -> "_Cells":
        """For clusters as `describe_clusters` gives them. If they are few, each is a cell."""
        device, clusters, count = clusters.device, clusters.cpu(), clusters.shape[1]
        varies = (clusters.std(1, correction=0) > 1e-4).nonzero()[:, 0]
        size, cell, centre = len(varies), torch.zeros(count, dtype=torch.long), clusters.mean(1, keepdim=True)
        along_arms = clusters.new_zeros(count, size)
        if not size:
            fields = centre, clusters.new_tensor([count]), cell, along_arms
        elif count <= 2 * size * 2**halvings:
            fields = clusters, torch.ones_like(clusters[0]), torch.arange(count), along_arms[:, :0]
        else:
            varying, points, weights = clusters[varies], [], []
            for k, index in enumerate(_cells(varying, torch.arange(count), halvings)):
                own = varying[:, index]
                mean = own.mean(1, keepdim=True)
                variance, axes = torch.linalg.eigh(torch.atleast_2d(own.cov(correction=0)))
                lengths = (size * variance).clamp(min=1e-18).sqrt()
                cell[index], along_arms[index] = k, (own - mean).T @ axes / lengths
                arms = axes * lengths
                points.append(
                    centre.repeat(1, 2 * size).index_copy(0, varies, mean + torch.cat([arms, -arms], 1))
                )
                weights += [len(index) / (2 * size)] * (2 * size)
            fields = torch.cat(points, 1), clusters.new_tensor(weights), cell, along_arms
        return cls(*(field.to(device) for field in fields))

    def at_clusters(self, values: Tensor, rows: Tensor | slice) -> Tensor:
        """From values at the points, (points, S), those of some clusters, (n, S): linear within each cell."""
        cell, size = self.cell[rows], self.along_arms.shape[1]
        if not size:
            return values[cell]
        ahead, behind = values.unflatten(0, (-1, 2, size)).unbind(1)
        mean, slopes = (ahead + behind).mean(1) / 2, (ahead - behind) / 2
        return mean[cell] + (self.along_arms[rows, :, None] * slopes[cell]).sum(1)


class ClosedTerms:
    """The closed terms of this process's clusters."""

    def __init__(self, clusters: Clusters, expected_draws: int = 0) -> None:
        self._clusters, self._expected_draws = clusters, expected_draws
        ln1pz = clusters.measurements.ln1pz
        self._two_redshifts = ln1pz.mean() + ln1pz.std(correction=0) * ln1pz.new_tensor([[1], [-1]])
        self._halvings, self._nodes = _FIRST_HALVINGS, MASS_NODES
        self._known: dict[tuple[int, int], tuple[_Cells, SimpleCuts]] = {}

    def _selection(self, further_halvings: int = 0, finer: int = 1) -> tuple[_Cells, SimpleCuts]:
        key = halvings, nodes = self._halvings + further_halvings, finer * self._nodes
        if key not in self._known:
            cut = self._clusters.cut
            assert cut is not None
            cells = _Cells.of(describe_clusters(self._clusters.measurements, cut), halvings)
            self._known[key] = cells, SimpleCuts.of(cut, cells.points, nodes)
        return self._known[key]

    def few_cuts(self) -> tuple[SimpleCuts, Tensor] | None:
        """Cuts that stand for those of all the clusters, and how many each stands for; if there are any."""
        if self._clusters.cut is None:
            return None
        cells, cuts = self._selection()
        return cuts, cells.weights

    def _log_selection(self, draws: PopulationDraws, further_halvings: int = 0, finer: int = 1) -> Tensor:
        """The sum of ln P_i, (S,)."""
        cells, cuts = self._selection(further_halvings, finer)
        return cells.weights @ log_selection(draws, cuts, self._clusters.mass_function, finer * self._nodes)

    def log_selection(self, draws: PopulationDraws) -> Callable[[Tensor | slice], Tensor]:
        """A function that gives ln P_i for some clusters, (n, S). With no selection it is zero."""
        if self._clusters.cut is None:
            return lambda _: torch.zeros_like(draws.log_weights[:1])
        cells, cuts = self._selection(_FINER_CELLS)
        return partial(
            cells.at_clusters, log_selection(draws, cuts, self._clusters.mass_function, self._nodes)
        )

    def log_redshift(self, draws: PopulationDraws, rows: Tensor | slice) -> Tensor:
        """ln p(z_i | theta) for exact redshifts, (n, S). Otherwise it is part of Z_i, and this is zero."""
        if not self._clusters.measurements.known:
            return torch.zeros_like(draws.log_weights[:1])
        return draws.part(0).from_name(REDSHIFT).log_prob([self._clusters.measurements.ln1pz[rows, None]])

    def of_clusters(self, draws: PopulationDraws) -> Tensor:
        """Each cluster's terms, which broadcast to (N, S)."""
        return self.log_redshift(draws, slice(None)) - self.log_selection(draws)(slice(None))

    def log_prob(self, draws: PopulationDraws) -> Tensor:
        """The sum over the clusters, (S,)."""
        value = torch.zeros_like(draws.log_weights[0])
        if self._clusters.measurements.known:
            value = len(self._clusters) * draws.part(0).from_name(REDSHIFT).log_prob(
                [self._two_redshifts]
            ).mean(0)
        if self._clusters.cut is not None:
            value = value - self._log_selection(draws)
        return value

    def errors(self, probes: PopulationDraws) -> Iterator[Error]:
        """Those of the sum of the selection: against 16 times as many cells, and against finer nodes."""
        if self._clusters.cut is None:
            return
        found, cuts = self._log_selection(probes), self._selection()[1]
        nodes = self._nodes if self._clusters.mass_function else 1
        doubling = found.new_tensor(_NODE_COST * nodes * cuts.threshold.numel() * self._expected_draws)

        def more_nodes(_: Tensor) -> None:
            self._nodes *= 2

        def more_cells(_: Tensor) -> None:
            self._halvings += 1

        error = self._log_selection(probes, _FINER_CELLS) - found
        yield Error("the selection's cells", error[None], [Remedy("more cells", doubling, more_cells, 0.3)])
        if self._clusters.mass_function or len(cuts.threshold) > 1:
            error = self._log_selection(probes, finer=2) - found
            yield Error("the selection's nodes", error[None], [Remedy("more nodes", doubling, more_nodes)])


def focus_on_sample(
    clusters: Clusters, parent: PopulationDraws, processes: ProcessGroup
) -> GaussianFactor | None:
    """The factor that gives a parent population the sample's mean and variance in the cut's observable."""
    if clusters.cut is None or clusters.mass_function:  # whose Gaussian lies on the sample already
        return None
    name, gaussian, measurements = clusters.cut.observable, parent.overall(), clusters.measurements
    mean, variance = gaussian.mean_of(name), gaussian.variance(name)
    j = measurements.observables.index(name)
    _, centre, spread = processes.moments(measurements.value[j, measurements.precision[j, j] > 0])
    spread = spread.clamp(variance / 100, variance)
    along = mean.new_tensor([other == name for other in gaussian.names if other != HALO_MASS])[:, None, None]
    precision = along * along[:, None] * (1 / spread - 1 / variance)
    return GaussianFactor(along * centre, along * (centre - mean) / variance, precision)
