"""The terms of the log-likelihood that need no integral over a cluster's shear.

    sum_i ln p(z_i | theta) - sum_i ln P_i(selected | z_i, theta)

The first depends on exact redshifts only through their mean and variance. The second is smooth in what sets
clusters apart, so it is summed over a few points that stand for cells of similar clusters.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyhier.marginal.clusters import Clusters
from pyhier.marginal.refinement import Error, Remedy
from pyhier.population.draws import HALO_MASS, REDSHIFT, PopulationDraws
from pyhier.population.gaussian import GaussianFactor
from pyhier.population.selection import MASS_NODES, describe_clusters, log_selection
from pyhier.runtime.processes import ProcessGroup

_FIRST_HALVINGS = 3  # of the sample, into cells
_NODE_COST = 40  # ns for one point, draw and node in mass


def _sigma_points(values: Tensor) -> Tensor:
    """2 d points, (d, 2 d), with the mean and covariance of some points (d, n)."""
    variance, axes = torch.linalg.eigh(torch.atleast_2d(values.cov(correction=0)))
    arms = axes * (len(values) * variance.clamp(min=0)).sqrt()
    return values.mean(1, keepdim=True) + torch.cat([arms, -arms], 1)


def _cells(points: Tensor, halvings: int) -> list[Tensor]:
    """Points (d, n) in cells of equal numbers, each time halved along its widest axis."""
    if not halvings:
        return [points]
    order = points[points.std(1).argmax()].argsort(stable=True)
    return [cell for half in points[:, order].chunk(2, 1) for cell in _cells(half, halvings - 1)]


class ClosedTerms:
    """The closed terms of this process's clusters."""

    def __init__(self, clusters: Clusters, expected_draws: int = 0) -> None:
        self._clusters, self._expected_draws = clusters, expected_draws
        ln1pz = clusters.measurements.ln1pz
        self._two_redshifts = ln1pz.mean() + ln1pz.std(correction=0) * ln1pz.new_tensor([[1], [-1]])
        if clusters.cut is not None:
            self._points = describe_clusters(clusters.measurements, clusters.cut)
            self._mass_nodes = MASS_NODES
            self._halvings = _FIRST_HALVINGS
            self._few, self._weights = self._compress(self._halvings)

    def _compress(self, halvings: int) -> tuple[Tensor, Tensor]:
        """Points that stand for all the clusters, (4, few), and how many each stands for."""
        points = self._points.cpu()
        few, weights = points, torch.ones_like(points[0])
        varies = (points.std(1, correction=0) > 1e-4).nonzero()[:, 0]
        each = 2 * len(varies)
        if not each:
            few, weights = points.mean(1, keepdim=True), weights.sum()[None]
        elif points.shape[1] > each * 2**halvings:
            cells = _cells(points[varies], halvings)
            few = points.mean(1, keepdim=True).repeat(1, each * len(cells))
            few[varies] = torch.cat([_sigma_points(cell) for cell in cells], 1)
            weights = points.new_tensor([cell.shape[1] / each for cell in cells]).repeat_interleave(each)
        return few.to(self._points.device), weights.to(self._points.device)

    def _log_selection(self, draws: PopulationDraws, points: Tensor, finer: int = 1) -> Tensor:
        cut, mass_function = self._clusters.cut, self._clusters.mass_function
        assert cut is not None
        return log_selection(draws, points, cut.observable, mass_function, finer * self._mass_nodes)

    def log_selection(self, draws: PopulationDraws, rows: Tensor | slice) -> Tensor:
        """ln P_i for some clusters, (n, S). With no selection it is zero."""
        if self._clusters.cut is None:
            return torch.zeros_like(draws.log_weights[:1])
        return self._log_selection(draws, self._points[:, rows])

    def of_clusters(self, draws: PopulationDraws, rows: Tensor | slice = slice(None)) -> Tensor:
        """Each cluster's terms, which broadcast to (n, S)."""
        value = -self.log_selection(draws, rows)
        if self._clusters.measurements.known:
            ln1pz = self._clusters.measurements.ln1pz[rows, None]
            value = value + draws.part(0).from_name(REDSHIFT).log_prob([ln1pz])
        return value

    def log_prob(self, draws: PopulationDraws) -> Tensor:
        """The sum over the clusters, (S,)."""
        value = torch.zeros_like(draws.log_weights[0])
        if self._clusters.measurements.known:
            value = len(self._clusters) * draws.part(0).from_name(REDSHIFT).log_prob(
                [self._two_redshifts]
            ).mean(0)
        if self._clusters.cut is not None:
            value = value - self._weights @ self._log_selection(draws, self._few)
        return value

    def errors(self, probes: PopulationDraws) -> Iterator[Error]:
        """Those of the sum of the selection: against 16 times as many cells, and against finer nodes."""
        if self._clusters.cut is None:
            return
        found = self._weights @ self._log_selection(probes, self._few)
        nodes = self._mass_nodes if self._clusters.mass_function else 1
        doubling = found.new_tensor(_NODE_COST * nodes * len(self._weights) * self._expected_draws)

        def more_nodes(_: Tensor) -> None:
            self._mass_nodes *= 2

        def more_cells(_: Tensor) -> None:
            self._halvings += 1
            self._few, self._weights = self._compress(self._halvings)

        points, weights = self._compress(self._halvings + 4)
        finer = weights @ self._log_selection(probes, points)
        yield Error(
            "the selection's cells", (finer - found)[None], [Remedy("more cells", doubling, more_cells, 0.3)]
        )
        if self._clusters.mass_function:
            finer = self._weights @ self._log_selection(probes, self._few, finer=2)
            yield Error(
                "the selection's nodes", (finer - found)[None], [Remedy("more nodes", doubling, more_nodes)]
            )


def focus_on_sample(
    clusters: Clusters, parent: PopulationDraws, processes: ProcessGroup
) -> GaussianFactor | None:
    """The factor that gives a parent population the sample's mean and variance in the cut's observable."""
    if clusters.cut is None or clusters.mass_function:  # whose Gaussian lies on the sample already
        return None
    name, gaussian, measurements = clusters.cut.observable, parent.overall(), clusters.measurements
    mean, variance = gaussian.mean_of(name), gaussian.variance(name)
    _, centre, spread = processes.moments(measurements.value[measurements.observables.index(name)])
    spread = spread.clamp(variance / 100, variance)
    along = mean.new_tensor([other == name for other in gaussian.names if other != HALO_MASS])[:, None, None]
    precision = along * along[:, None] * (1 / spread - 1 / variance)
    return GaussianFactor(along * centre, along * (centre - mean) / variance, precision)
