"""The likelihood of the population, with every cluster integrated out.

    ln p(data | theta) = sum_i ln Z_i(theta) + closed terms

Each cluster is on one integrator: the `Series` where that is worthwhile and converges, and otherwise
`Tables` or plain `Quadrature`. Whatever an integrator flags as out of its range is integrated directly, so
the sum is right at any population. `MarginalLikelihood.refine` makes it precise where the posterior is.
"""

from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import Tensor

from pyhier.marginal import direct, refinement, series
from pyhier.marginal.closed_terms import ClosedTerms, focus_on_sample
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.integrator import FIRST_LEVEL, Integrator, Quadrature, Tile, Workspace
from pyhier.marginal.placement import Placement, match
from pyhier.marginal.refinement import Assessment, Step
from pyhier.marginal.series import Series
from pyhier.marginal.sparse_grid import SparseGrid
from pyhier.marginal.tables import Tables, can_tabulate
from pyhier.population.draws import PopulationDraws
from pyhier.runtime.processes import ProcessGroup

# Refinement may cost this many ns, about ten minutes, plus so many passes over the clusters.
BUDGET, _BUDGET_PASSES = 6e11, 300
_WIDEST = 1.3  # no probe may be more times wider than the series' reference; it diverges at sqrt(2)


def _reference(probes: PopulationDraws) -> PopulationDraws:
    """One population in the midst of the probes, and nearly as wide as the widest."""
    average = probes.average()
    widths = probes.parts.relative_to(average.parts).root.square().sum(1).sqrt().amax(-1, keepdim=True)
    root = average.parts.root * (widths / _WIDEST).clamp(min=1)
    return average._replace(parts=average.parts._replace(root=root))


class MarginalLikelihood:
    """The marginal log-likelihood of this process's clusters, up to a constant.

    Parameters
    ----------
    placement
        The clusters' stand-ins, under any population near the posterior.
    probes
        Rough draws of the posterior, on the CPU as all draws here are. The caches are made for their range.
    expected_draws
        About how many populations will be asked for.
    """

    @torch.no_grad()
    def __init__(
        self,
        clusters: Clusters,
        placement: Placement,
        probes: PopulationDraws,
        expected_draws: int,
        processes: ProcessGroup,
    ) -> None:
        self.clusters, self._processes, reference = clusters, processes, _reference(probes)
        self.placement = match(clusters, reference.to(clusters.device), placement)
        rows = torch.arange(len(clusters), device=clusters.device)
        levels = torch.full_like(rows, FIRST_LEVEL)
        self._workspace = workspace = Workspace(clusters, self.placement, levels, expected_draws, processes)
        self._closed = ClosedTerms(clusters, expected_draws)
        self.budget = BUDGET + _BUDGET_PASSES * float(
            processes.sum(workspace.direct_cost(rows, levels).sum())
        )

        fallback = (
            Tables(workspace, probes.to(clusters.device)) if can_tabulate(clusters) else Quadrature(workspace)
        )
        self.integrators: list[Integrator] = [fallback]
        if series.worthwhile(workspace, fallback, reference):
            grid = SparseGrid(
                reference.nuisance, (probes.nuisance - reference.nuisance).square().mean(-1, True).sqrt(), 0
            )
            focus = focus_on_sample(clusters, reference, processes)
            self.integrators.append(Series(workspace, fallback, reference, grid, focus))
        else:
            fallback.assign(rows, levels.clone())

    def _tiles(self, draws: PopulationDraws) -> Iterator[Tile]:
        return chain.from_iterable(integrator.log_evidence(draws) for integrator in self.integrators)

    def log_prob(self, draws: PopulationDraws, *, hand_over: bool = True) -> Tensor:
        """The log-likelihood of S draws, (S,), in float64.

        Without the ``hand_over`` to direct quadrature, a draw that would need it gets a NaN. No step then
        depends on the numbers, so the function can be traced and compiled.
        """
        draws = draws.to(self.clusters.device)
        total, beyond = self._closed.log_prob(draws), []
        positions = torch.arange(draws.size, device=total.device)
        for tile in self._tiles(draws):
            values = tile.values
            if tile.outside is not None and not hand_over:
                values = values + torch.where(tile.outside, torch.nan, 0.0)
            elif tile.outside is not None and tile.outside.any():
                (row, _), pairs = self._workspace.beyond(tile)
                values = values.masked_fill(tile.outside, 0)
                beyond.append(
                    (total.new_zeros(len(row)) if tile.baseline is None else tile.baseline[row], *pairs)
                )
            sums = values.sum(0).double() + (0 if tile.baseline is None else tile.baseline.sum())
            total = total.index_add(0, positions[tile.draws], sums)
        if beyond:
            baseline, *columns = map(torch.cat, zip(*beyond, strict=True))
            pairs = direct.Pairs(*columns)
            values = self._workspace.of_pairs(draws, pairs) - baseline
            total = total.index_put((pairs.draw,), values, accumulate=True)
        return total.cpu()

    @torch.no_grad()
    def of_clusters(self, draws: PopulationDraws) -> Tensor:
        """Each cluster's term of `log_prob`, (N, S), with the constants in which models may differ."""
        draws, cut = draws.to(self.clusters.device), self.clusters.cut
        constant = self.clusters.shear.log_normalisation() + (0 if cut is None else cut.log_chance)
        values = (constant[:, None] + self._closed.of_clusters(draws)).expand(-1, draws.size).contiguous()
        for tile in self._tiles(draws):
            values[tile.rows, tile.draws] += self._workspace.filled(tile, draws)
        return values

    @torch.no_grad()
    def assess(self, probes: PopulationDraws) -> Assessment:
        """The error at some draws of the posterior, and the steps that could reduce it."""
        errors = [error for integrator in self.integrators for error in integrator.errors(probes)]
        return refinement.assess([*errors, *self._closed.errors(probes)], self._processes)

    @torch.no_grad()
    def refine(
        self,
        probes: PopulationDraws,
        tolerance: float,
        report: Callable[[Assessment, Step | None], None] | None = None,
    ) -> float:
        """Reduce the error at the probes to the tolerance, as far as the ``budget`` allows, and return it."""
        probes = probes.to(self.clusters.device)
        overhead = 5e7 + 100 * probes.size * self._processes.count(len(self.clusters))
        found, self.budget = refinement.refine(
            lambda: self.assess(probes), tolerance, self.budget, overhead, report or (lambda *_: None)
        )
        return found.error

    def draw_cost(self) -> float:
        """About how many ns one draw takes, over all processes."""
        return float(self._processes.sum(torch.stack([x.draw_cost() for x in self.integrators]).sum()))

    @property
    def traceable(self) -> bool:
        """Whether `log_prob` with no hand-over is free of steps that depend on the numbers."""
        return isinstance(self.integrators[0], Tables) or not len(self.integrators[0].rows)

    def census(self) -> dict[str, int]:
        """How the clusters are being integrated, over all processes."""
        counts = {f"clusters_on_{name}": 0 for name in ("series", "tables", "quadrature")}
        counts |= {f"clusters_on_{type(x).__name__.lower()}": len(x.rows) for x in self.integrators}
        counts["nodes"] = int(self._workspace.nodes(self._workspace.levels).sum())
        return {name: self._processes.count(count) for name, count in counts.items()}
