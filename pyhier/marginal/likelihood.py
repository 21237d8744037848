"""The likelihood of the population, with every cluster integrated out.

    ln p(data | theta) = sum_i ln Z_i(theta) + closed terms

Each cluster is on one integrator: the `Series` where that is worthwhile and converges, and otherwise
`Tables` or plain `Quadrature`. Whatever an integrator flags as out of its range is integrated directly, so
the sum is right at any population. `MarginalLikelihood.refine` makes it precise where the posterior is.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pyhier.marginal import direct, refinement, series
from pyhier.marginal.closed_terms import ClosedTerms, focus_on_sample
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.integrator import (
    FIRST_LEVEL,
    SAMPLING_DOUBT,
    Integrator,
    Quadrature,
    Tile,
    Workspace,
    allowed_doubt,
)
from pyhier.marginal.placement import Placement, match
from pyhier.marginal.refinement import Assessment, Goal, Step
from pyhier.marginal.series import Series
from pyhier.marginal.tables import Tables, can_tabulate
from pyhier.population.draws import PopulationDraws
from pyhier.runtime.processes import ProcessGroup

# What is integrated directly, rather than read from a cache:
# - "exact": each pair of a cluster and a draw that is out of range, and every cluster of a draw whose sum
#   may be wrong by more than `allowed_doubt`.
# - "sampling": the same, but a sum may be wrong by up to `SAMPLING_DOUBT`. A fit measures at its own draws
#   what that does to the posterior, as part of its quadrature error.
# - "traceable": nothing; a draw that "sampling" would hand over gets a NaN. No step then depends on the
#   numbers, so the function can be compiled.
# - "rough": only draws that have more than a few clusters out of range. This serves to fit a proposal.
Mode = Literal["exact", "sampling", "traceable", "rough"]

# Refinement may cost this many ns, about ten minutes, plus so many passes over the clusters.
BUDGET, _BUDGET_PASSES = 6e11, 300
# Refine to these shares of the tolerance, so that a check at other draws passes.
_NEEDED, _WANTED = 0.8, 0.6
_FEW = 0.05  # of the clusters
_WIDEST = 1.3  # no probe may be more times wider than the series' reference; it diverges at sqrt(2)


class Reading(NamedTuple):
    """What the caches say of S draws, and the pairs of a cluster and a draw that are out of their range."""

    draws: PopulationDraws
    in_range: Tensor  # (S,): the log-likelihood without the values of those pairs
    estimate: Tensor  # (S,): with them as the caches have them
    doubtful: Tensor  # (S,): flags for the draws whose pairs are in range singly, but not in their sum
    pairs: direct.Pairs
    cached: Tensor  # each pair's value
    baseline: Tensor  # and its `Tile.baseline`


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
        self._rows = rows = torch.arange(len(clusters), device=clusters.device)
        levels = torch.full_like(rows, FIRST_LEVEL)
        self._workspace = workspace = Workspace(clusters, self.placement, levels, expected_draws, processes)
        self._closed = ClosedTerms(clusters, expected_draws)
        self.budget = BUDGET + _BUDGET_PASSES * float(
            processes.sum(workspace.direct_cost(rows, levels).sum())
        )

        tabulated = can_tabulate(clusters, processes.count(len(clusters)))
        fallback = Tables(workspace, probes.to(clusters.device)) if tabulated else Quadrature(workspace)
        self.integrators: list[Integrator] = [fallback]
        if series.worthwhile(workspace, fallback, reference):
            focus = focus_on_sample(clusters, reference, processes)
            self.integrators.append(
                Series(workspace, fallback, reference, probes, focus, self._closed.few_cuts())
            )
        else:
            fallback.assign(rows, levels.clone())
        self._peak = torch.zeros((), dtype=torch.float64, device=clusters.device)
        self._find_peak(probes)

    def _find_peak(self, probes: PopulationDraws) -> None:
        """Note this process's log-likelihood at the best probe. Drops are measured from there."""
        values = self.estimate(probes)
        self._peak.copy_(values[self._processes.sum(values).nan_to_num(-torch.inf).argmax()].nan_to_num(0))

    def _tiles(self, draws: PopulationDraws) -> Iterator[Tile]:
        return chain.from_iterable(integrator.log_evidence(draws) for integrator in self.integrators)

    def read(self, draws: PopulationDraws, mode: Mode) -> Reading:
        """What the caches say of S draws."""
        draws = draws.to(self.clusters.device)
        total = self._closed.log_prob(draws) + torch.where(draws.are_possible(), 0.0, torch.nan)
        positions, doubt = torch.arange(draws.size, device=total.device), torch.zeros_like(total)
        beyond = [(total[:0].detach(), total[:0].detach(), *[positions[:0]] * 3)]
        for tile in self._tiles(draws):
            values = tile.values
            if tile.outside is not None and mode == "traceable":
                values = values + torch.where(tile.outside, torch.nan, 0.0)
            elif tile.outside is not None and tile.outside.any():
                places, pairs = self._workspace.beyond(tile)
                baseline = total.new_zeros(len(tile.rows)) if tile.baseline is None else tile.baseline
                beyond.append((values[places].double(), baseline[places[0]], *pairs))
                values = values.masked_fill(tile.outside, 0)
            sums = values.sum(0).double() + (0 if tile.baseline is None else tile.baseline.sum())
            total = total.index_add(0, positions[tile.draws], sums)
            if tile.doubt is not None:
                doubt = doubt.index_add(0, positions[tile.draws], tile.doubt.double())
        cached, baseline, *columns = map(torch.cat, zip(*beyond, strict=True))
        pairs = direct.Pairs(*columns)
        estimate = total.index_add(0, pairs.draw, cached).detach()
        allowed = allowed_doubt((self._peak - estimate).abs() * self._processes.size)
        doubtful = doubt > (allowed if mode == "exact" else allowed.clamp(min=SAMPLING_DOUBT))
        return Reading(draws, total, estimate, doubtful, pairs, cached, baseline)

    def hand_over_cost(self, reading: Reading) -> Tensor:
        """About how many ns it takes to make each draw of a reading exact, (S,)."""
        workspace, pairs = self._workspace, reading.pairs
        cost = torch.zeros_like(reading.estimate)
        cost.index_add_(0, pairs.draw, workspace.direct_cost(pairs.cluster, pairs.level))
        if reading.doubtful.any():
            cost += reading.doubtful * workspace.direct_cost(self._rows, workspace.levels).sum()
        return cost.cpu()

    def hand_over(self, reading: Reading, chosen: Tensor) -> Tensor:
        """The log-likelihood, (S,): exact for the chosen draws, and from the caches for the rest."""
        workspace, draws, pairs = self._workspace, reading.draws, reading.pairs
        chosen = chosen.to(self.clusters.device) & draws.are_possible()  # the rest stay NaN
        whole = chosen & reading.doubtful
        single = (chosen & ~whole)[pairs.draw]
        values = workspace.of_pairs(draws, direct.Pairs(*(column[single] for column in pairs)))
        values = reading.cached.index_put((single,), values - reading.baseline[single])
        total = reading.in_range.index_add(0, pairs.draw, values)
        if whole.any():
            some = draws.select(whole)
            values = self._closed.log_prob(some) + workspace.directly(self._rows, some).sum(0)
            total = total.index_put((whole,), values)
        return total.cpu()

    def log_prob(self, draws: PopulationDraws, mode: Mode = "exact") -> Tensor:
        """The log-likelihood of S draws, (S,), in float64."""
        reading = self.read(draws, mode)
        if mode == "traceable":
            return (reading.in_range + torch.where(reading.doubtful, torch.nan, 0.0)).cpu()
        if mode != "rough":
            return self.hand_over(reading, torch.ones_like(reading.doubtful))
        # The coarsest rule serves for so far a draw.
        pairs = reading.pairs._replace(level=reading.pairs.level.clamp(max=FIRST_LEVEL))
        return self.hand_over(reading._replace(pairs=pairs), self._is_far(reading))

    def _is_far(self, reading: Reading) -> Tensor:
        outside = reading.pairs.draw.bincount(minlength=reading.draws.size)
        excess = (outside - _FEW * len(self.clusters)).where(reading.estimate.isfinite(), torch.inf)
        return self._processes.sum(excess) > 0

    @torch.no_grad()
    def estimate(self, draws: PopulationDraws) -> Tensor:
        """The log-likelihood from the caches alone, (S,), with a NaN for a draw that is far out of range."""
        reading = self.read(draws, "rough")
        return reading.estimate.masked_fill(self._is_far(reading), torch.nan).cpu()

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
        """Bring the error at the probes under the tolerance, if the ``budget`` allows, and return it."""
        probes = probes.to(self.clusters.device)
        overhead = 5e7 + 100 * probes.size * self._processes.count(len(self.clusters))
        cheap = 3 * overhead + self.draw_cost() * self._workspace.expected_draws / 2
        goal = Goal(_NEEDED * tolerance, _WANTED * tolerance, cheap, overhead)
        found, self.budget = refinement.refine(
            lambda: self.assess(probes), goal, self.budget, report or (lambda *_: None)
        )
        self._find_peak(probes)
        return found.error

    def draw_cost(self) -> float:
        """About how many ns one draw takes, over all processes."""
        return float(self._processes.sum(torch.stack([x.draw_cost() for x in self.integrators]).sum()))

    @property
    def traceable(self) -> bool:
        """Whether `log_prob` in that mode is free of steps that depend on the numbers."""
        fallback = self.integrators[0]
        return not len(fallback.rows) or (isinstance(fallback, Tables) and not self.clusters.hidden_factors)

    def census(self) -> dict[str, int]:
        """How the clusters are being integrated, over all processes."""
        counts = {f"clusters_on_{name}": 0 for name in ("series", "tables", "quadrature")}
        counts |= {f"clusters_on_{type(x).__name__.lower()}": len(x.rows) for x in self.integrators}
        counts["nodes"] = int(self._workspace.nodes(self._workspace.levels).sum())
        return {name: self._processes.count(count) for name, count in counts.items()}
