"""What every way of computing Z_i provides, and the plainest one: direct quadrature of every pair."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pyhier.marginal import direct
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.placement import Placement
from pyhier.marginal.refinement import Error, Remedy
from pyhier.marginal.rules import FINEST, node_count
from pyhier.population.draws import PopulationDraws
from pyhier.runtime.processes import ProcessGroup

FIRST_LEVEL = 1
SAMPLING_DOUBT = 0.4  # in the log-likelihood of one draw: see `likelihood.Mode`


class Tile(NamedTuple):
    """ln Z_i = baseline + values, for some clusters and draws, except where it is ``outside`` the range."""

    rows: Tensor  # (n,), the clusters' positions
    draws: slice
    values: Tensor  # (n, S)
    outside: Tensor | None = None  # (n, S) flags
    baseline: Tensor | None = None  # (n,), in float64, so that the values can be in float32
    least_level: int = 0  # of the rule for what is outside
    doubt: Tensor | None = None  # (S,): the most error expected in the sum of the values within the range


def allowed_doubt(drop: Tensor) -> Tensor:
    """The log-likelihood is right to 0.1 plus 2% of its drop from the peak. Half is left for the rules."""
    return (0.1 + 0.02 * drop) / 2


class Integrator(Protocol):
    """Z_i for the clusters at ``rows``."""

    rows: Tensor

    def log_evidence(self, draws: PopulationDraws) -> Iterator[Tile]:
        """Tiles that cover all its clusters and all the draws."""
        ...

    def errors(self, probes: PopulationDraws) -> Iterator[Error]:
        """Its error at some draws of the posterior, by cause, each with the ways to reduce it."""
        ...

    def draw_cost(self) -> Tensor:
        """About how many ns one draw takes."""
        ...


@dataclass
class Workspace:
    """What the integrators of one catalogue share."""

    clusters: Clusters  # this process's
    placement: Placement
    levels: Tensor  # (N,), of each cluster's rule
    expected_draws: int  # how many populations the fit will ask for; it sets what a faster draw is worth
    processes: ProcessGroup

    def directly(self, rows: Tensor, draws: PopulationDraws, finer: int = 0) -> Tensor:
        """ln Z_i, (n, S), by direct quadrature, on a rule so many levels ``finer`` than each cluster's."""
        cluster = rows.repeat_interleave(draws.size)
        draw = torch.arange(draws.size, device=rows.device).repeat(len(rows))
        return self.of_pairs(draws, direct.Pairs(cluster, draw, self.levels[cluster] + finer)).view(
            -1, draws.size
        )

    def of_pairs(self, draws: PopulationDraws, pairs: direct.Pairs) -> Tensor:
        return direct.log_evidence(self.clusters, self.placement, draws, pairs)

    def beyond(self, tile: Tile) -> tuple[tuple[Tensor, Tensor], direct.Pairs]:
        """The places in a tile that are outside its range, and the pairs that they stand for."""
        assert tile.outside is not None
        row, draw = tile.outside.nonzero().T
        levels = self.levels[tile.rows[row]].clamp(min=tile.least_level)
        return (row, draw), direct.Pairs(tile.rows[row], draw + tile.draws.start, levels)

    def filled(self, tile: Tile, draws: PopulationDraws) -> Tensor:
        """A tile's ln Z_i in float64, with whatever is outside its range integrated directly."""
        values = tile.values.double() + (0 if tile.baseline is None else tile.baseline[:, None])
        if tile.outside is None:
            return values
        places, pairs = self.beyond(tile)
        return values.index_put(places, self.of_pairs(draws, pairs))

    def nodes(self, levels: Tensor) -> Tensor:
        """The size of the rule at each level. Past the finest it is infinite."""
        dimensions = len(self.clusters.latents)
        sizes = [node_count(level, dimensions) for level in range(FINEST[dimensions] + 1)] + [torch.inf]
        return torch.tensor(sizes, dtype=torch.float64, device=levels.device)[
            levels.clamp(max=len(sizes) - 1)
        ]

    def direct_cost(self, rows: Tensor, levels: Tensor) -> Tensor:
        """About how many ns direct quadrature takes for one draw of each of some clusters."""
        cost = self.nodes(levels)
        for level in levels[cost.isfinite()].unique().tolist():
            chosen = levels == level
            cost[chosen] *= self.clusters.select(rows[chosen]).node_cost(level)
        return cost


class Quadrature:
    """An `Integrator` with no cache. Its error is the change that the next finer rule makes."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.rows = workspace, workspace.levels[:0]
        self._probes: PopulationDraws | None = None
        self._known_errors: dict[int, Tensor] = {}  # at those probes, by cluster

    def cost(self, rows: Tensor, levels: Tensor) -> Tensor:
        """About how many ns some clusters would take here, over the whole fit."""
        return self.workspace.expected_draws * self.workspace.direct_cost(rows, levels)

    def draw_cost(self) -> Tensor:
        return self.cost(self.rows, self.workspace.levels[self.rows]).sum() / self.workspace.expected_draws

    def assign(self, rows: Tensor, levels: Tensor) -> None:
        """Take on some clusters, or change the level of their rule."""
        self.workspace.levels[rows] = levels
        self.rows = torch.cat([self.rows, rows]).unique()
        for row in rows.tolist():
            self._known_errors.pop(row, None)

    def log_evidence(self, draws: PopulationDraws) -> Iterator[Tile]:
        step = max(2**18 // max(len(self.rows), 1), 1)
        for start in range(0, draws.size if len(self.rows) else 0, step):
            some = slice(start, start + step)
            yield Tile(self.rows, some, self.workspace.directly(self.rows, draws.select(some)))

    def _values(self, rows: Tensor, probes: PopulationDraws) -> Tensor:
        return self.workspace.directly(rows, probes)

    def errors(self, probes: PopulationDraws) -> Iterator[Error]:
        if probes is not self._probes:
            self._probes, self._known_errors = probes, {}
        rows, known = self.rows, self._known_errors
        fresh = rows.new_tensor([row for row in rows.tolist() if row not in known])
        if len(fresh):
            errors = self._values(fresh, probes) - self.workspace.directly(fresh, probes, finer=1)
            known |= dict(zip(fresh.tolist(), errors, strict=True))
        errors = torch.stack([known[row] for row in rows.tolist()]) if len(rows) else probes.log_weights[:0]
        levels = self.workspace.levels[rows]
        # A finer rule is dearer for every draw, and its own error must then be measured.
        cost = self.cost(rows, levels + 1) - self.cost(rows, levels)
        cost = cost + 2 * probes.size * self.workspace.direct_cost(rows, levels + 1)
        finer = Remedy("a finer rule", cost, lambda chosen: self.assign(rows[chosen], levels[chosen] + 1))
        yield Error("rule", errors, [finer])
