"""Z_i by nodes that follow the population, and read the likelihood from a table.

With a cluster's Gaussian stand-in s (see `placement`),

    Int prior(x) factor(x) dx = [Int prior(x) s(x) dx] E[factor(x) / s(x)],

where the first term is in closed form, and the mean is over the normalised product of prior and s. The log
of factor / s is smooth, so it is tabulated once. A draw then costs the same whatever the bins or the lens
model. A table's range is that of its stand-in, within the table's edges.

Any `hidden` factor is evaluated at each node. Where nuisance parameters act on the profiles, a coarser table
for each point of a `SparseGrid` in them says how they change Z_i, and a polynomial joins those changes.

This serves small samples, whose populations range widely, and the few unusual clusters of a large one. A
table has two axes, so it cannot serve uncertain redshifts.
"""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from pyhier.marginal import direct
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.hidden import hidden_nodes, node_count
from pyhier.marginal.integrator import FIRST_LEVEL, Quadrature, Tile, Workspace
from pyhier.marginal.nodes import rule_for
from pyhier.marginal.placement import Placement
from pyhier.marginal.rules import ORDERS, rule
from pyhier.marginal.sparse_grid import HIGHEST_ORDER, SparseGrid
from pyhier.population.draws import LENSING_MASS, PopulationDraws
from pyhier.population.gaussian import Gaussian, identity
from pyhier.runtime.chunks import each_chunk, in_chunks

_REACH = 5.5  # a table covers this many sd of the nodes' frame, for each population that it was made for
_NEEDED = 2.5  # and must cover this many for any other
_MOST_SIDE = 640
_MOST_NUISANCE, _MOST_POINTS = 8, 130  # parameters that act on a profile, and points of their grid
_MOST_WITH_EFFECTS = 1000  # clusters. Each has 0.3 MB of tables, and a larger sample suits the series
# The polynomial's range: the largest share of Z in its last terms, and the farthest parameter, in sd.
_LAST_TERMS, _FARTHEST = 0.1, 4.5
_RETRY_LEVEL = 3  # what is out of range is mostly too rough for the first rule, so that is not tried again


def can_tabulate(clusters: Clusters, count: int) -> bool:
    """Whether tables suit these clusters, of ``count`` in the whole sample."""
    size = clusters.shear.nuisance.profile_size
    plain = not (size or clusters.hidden_factors)
    return len(clusters.latents) == 2 and (plain or (size <= _MOST_NUISANCE and count <= _MOST_WITH_EFFECTS))


def _side(level: int) -> int:
    return min(8 * ORDERS[level][0], _MOST_SIDE)


def _coarser(level: int) -> int:
    """The level of the tables for the nuisance parameters. A ratio of two integrals needs fewer nodes."""
    return max(level - 2, 0)


class _Table(NamedTuple):
    """The tables of ln(factor / stand-in) for n clusters that share a level."""

    rows: Tensor
    box: Gaussian  # the map from the square [-1, 1]^2 to each cluster's latent variables
    values: Tensor  # (n, 1, size, mass)
    varied: Tensor  # (n, J, size, mass): at each point of the nuisance parameters' grid; or empty

    def select(self, index: Tensor) -> "_Table":
        box = self.box.map(lambda field: field[..., index])
        return _Table(self.rows[index], box, self.values[index], self.varied[index])

    def join(self, other: "_Table") -> "_Table":
        values, varied = (torch.cat(pair) for pair in zip(self[2:], other[2:], strict=True))
        return _Table(torch.cat([self.rows, other.rows]), self.box.join(other.box), values, varied)


def _frames(
    clusters: Clusters, placement: Placement, draws: PopulationDraws
) -> tuple[Gaussian, Gaussian, Tensor, Tensor]:
    """Prior times stand-in, the prior, the log of the former's integral, and that of all else in Z_i.

    Each is (K, n, S). The clusters and their placement have been selected by an index of shape (1, n, 1).
    """
    prior, log_density = clusters.condition(draws.parts.map(lambda field: field.unsqueeze(-2)))
    frame, log_integral = prior.times(placement.stand_in)
    return frame, prior, log_integral, draws.log_weights[:, None] + log_density


def _tabulate(
    workspace: Workspace, rows: Tensor, level: int, covered: PopulationDraws, grid: SparseGrid
) -> _Table:
    """Tables that are aligned with each cluster's posterior, and wide enough for the ``covered`` draws."""
    clusters, placement = workspace.clusters, workspace.placement
    frames = _frames(clusters.select(rows[None, :, None]), placement.select(rows[None, :, None]), covered)[0]
    frames = frames.map(
        lambda field: field.expand(*field.shape[:-3], *frames.mean.shape[1:]).mT.flatten(-3, -2)
    )
    typical = frames.pooled(torch.full_like(frames.mean[0], 1 / frames.mean.shape[1]))
    relative = frames.relative_to(typical.map(lambda field: field.unsqueeze(-2)))
    reach = _REACH * relative.root.square().sum(1).sqrt()
    low, high = (relative.mean - reach).amin(1), (relative.mean + reach).amax(1)
    box = Gaussian(typical.names, (high + low) / 2, identity(2, low) * (high - low) / 2).within(typical)

    def work(level: int, nuisance: Tensor, some: slice) -> Tensor:
        line = torch.linspace(-1, 1, _side(level), dtype=low.dtype, device=low.device)
        x = box.map(lambda field: field[..., some]).points([line[:, None, None], line[None, :, None]])
        log_factor = clusters.select(rows[some]).at_level(level).log_factor(x, nuisance)
        ratio = log_factor - placement.stand_in.select(rows[some]).log_value(x)
        values = ratio.permute(3, 0, 2, 1).clamp(min=-1e6).to(clusters.shear.dtype).contiguous()
        # Chords lie on one side of a curve. This shift makes them cross it, except at a cliff.
        for axis in (2, 3):
            bend = values.diff(2, axis) / 12
            values.narrow(axis, 1, bend.shape[axis]).sub_(bend.clamp(-0.2, 0.2))
        return values

    def tables(level: int, nuisance: Tensor) -> Tensor:
        cost = _side(level) ** 2 * nuisance.shape[2]
        return in_chunks(partial(work, level, nuisance), len(rows), cost, clusters.device)

    values = tables(level, grid.centre)
    return _Table(rows, box, values, tables(_coarser(level), grid.points) if grid.order else values[:, :0])


@cache
def _reading_rule(level: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The matrix that takes a frame's mean and root to all its nodes, and columns of weights and wiggles."""
    nodes = rule(level, 2, torch.float64, device)
    mass, size = nodes.flat
    zero, one = 0 * mass, 1 + 0 * mass
    rows = [(one, zero), (zero, one), (mass, zero), (size, zero), (zero, zero), (zero, size)]
    to_nodes = torch.stack([torch.stack(pair, 1).flatten() for pair in rows])
    return to_nodes.to(dtype), (nodes.weights * torch.cat([one[None], nodes.wiggles])).T.contiguous().to(
        dtype
    )


def _log_hidden(
    clusters: Clusters, placement: Placement, draws: PopulationDraws, level: int
) -> Tensor | None:
    """Any `hidden` factor at the nodes of the `_frames`, (n, K x S, nodes)."""
    if not (factors := clusters.hidden_factors):
        return None
    joint = clusters.measurements.condition(draws.parts.map(lambda field: field.unsqueeze(-2)))[0]
    frame = placement.frame(joint.from_name(LENSING_MASS)).map(lambda field: field.to(clusters.shear.dtype))
    u = frame.points([axis[..., None, None] for axis in rule_for(clusters, level).nodes])  # (M, R, K, n, S)
    values = hidden_nodes(factors, joint, u, level).log_weight.logsumexp(0)
    return values.flatten(0, 1).permute(2, 1, 3, 0).flatten(1, 2)


def _read(
    values: Tensor, box: Gaussian, level: int, frames: Gaussian, log_hidden: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Over frames (K, n, S): ln E[factor / stand-in] in each of J tables, (J, K, n, S); the mean wiggles in
    the first; and flags for the frames that pass an edge.
    """
    box = box.map(lambda field: field[..., None, :, None])
    seen = frames.relative_to(box).map(lambda field: field.to(values.dtype))
    beyond = (seen.mean.abs() + _NEEDED * seen.root.abs().sum(1)).amax(0) > 1
    (parts, count, draws), points = beyond.shape, values.shape[1]
    packed = torch.cat([seen.mean, seen.root.expand(2, *seen.mean.shape).flatten(0, 1)]).permute(2, 1, 3, 0)
    packed = packed.nan_to_num().clamp(-1e4, 1e4)  # at a NaN, grid_sample reads out of bounds and crashes
    to_nodes, weights = _reading_rule(level, values.dtype, values.device)

    def work(rows: slice) -> Tensor:
        grid = (packed[rows] @ to_nodes).view(-1, parts * draws, len(weights), 2)
        read = grid_sample(values[rows], grid, padding_mode="border", align_corners=True)
        if log_hidden is not None:
            read = read.add_(log_hidden[rows, None])
        highest = read.detach().amax(-1, keepdim=True)
        sums = read.sub_(highest).exp_() @ weights
        wiggles = (sums[:, 0, :, 1:] / sums[:, 0, :, :1]).detach()
        return torch.cat([(sums[..., 0].log() + highest[..., 0]).mT, wiggles], -1)

    found = in_chunks(work, count, (1 + points) * parts * draws * len(weights), values.device)
    found = found.unflatten(1, (parts, draws)).permute(3, 1, 0, 2)
    return found[:points], found[points:], beyond


def _at_nuisance(
    log_means: Tensor, grid: SparseGrid, nuisance: Tensor, survey: Tensor
) -> tuple[Tensor, Tensor]:
    """From log means at the grid's points, (J, K, n, S): each draw's change, and flags for divergence."""
    changes = (log_means - log_means[0]).clamp(max=15).expm1()
    coefficients = torch.tensordot(grid.to_coefficients.to(changes), changes, 1)
    terms = coefficients * grid.terms(nuisance).to(changes.dtype)[:, None, survey]
    ratio, last = 1 + terms.sum(0), terms[-int((grid.orders == grid.order).sum()) :].sum(0)
    return ratio.clamp(min=1e-6).log(), ~(last.detach().abs() < _LAST_TERMS * ratio.detach())


class Tables(Quadrature):
    """An `Integrator` that reads tables. Its error is measured against the lens model under a finer rule.

    The tables are made wide enough for the ``covered`` draws.
    """

    def __init__(self, workspace: Workspace, covered: PopulationDraws) -> None:
        super().__init__(workspace)
        self._covered = covered
        self._tables: dict[int, _Table] = {}
        self._centre = covered.nuisance.mean(-1, keepdim=True).cpu()
        self._sd = (covered.nuisance.cpu() - self._centre).square().mean(-1, keepdim=True).sqrt()

    def _grid(self, level: int) -> SparseGrid:
        """Its order rises with the rule's level, so that a finer rule mends the polynomial's error too."""
        size, nuisance = len(self._centre), self.workspace.clusters.shear.nuisance
        orders = range(2, min(2 + _coarser(level), HIGHEST_ORDER) + 1)
        order = max(k for k in orders if math.comb(size + k, k) <= _MOST_POINTS)
        return SparseGrid.about(self._centre, self._sd, nuisance.room(self._centre)).of_order(order)

    def cost(self, rows: Tensor, levels: Tensor) -> Tensor:
        workspace, parts = self.workspace, len(self._covered.log_weights)
        hidden = workspace.clusters.hidden_cost(FIRST_LEVEL)
        reading, making = 150 + (7 + hidden) * workspace.nodes(levels), workspace.direct_cost(rows, levels)
        if len(self._centre):
            sizes = levels.new_tensor([len(self._grid(level).orders) for level in range(len(ORDERS))])
            points, coarser = sizes[levels.clamp(max=len(sizes) - 1)], (levels - 2).clamp(min=0)
            reading = reading + (5 * points + hidden) * workspace.nodes(coarser)
            making = making + (0.9 + points / 10) * workspace.direct_cost(rows, coarser)
        return workspace.expected_draws * parts * reading + 81 * making

    def assign(self, rows: Tensor, levels: Tensor) -> None:
        super().assign(rows, levels)
        tables = {level: table.select(~torch.isin(table.rows, rows)) for level, table in self._tables.items()}
        for level in levels.unique().tolist():
            new = _tabulate(self.workspace, rows[levels == level], level, self._covered, self._grid(level))
            tables[level] = tables[level].join(new) if level in tables else new
        self._tables = {level: table for level, table in sorted(tables.items()) if len(table.rows)}

    def _tiles(self, table: _Table, level: int, draws: PopulationDraws) -> Iterator[Tile]:
        index = table.rows[None, :, None]
        clusters, placement = self.workspace.clusters.select(index), self.workspace.placement.select(index)

        grid, survey = self._grid(level), self.workspace.clusters.shear.survey[table.rows]

        def work(some: slice) -> Tile:
            own = draws.select(some)
            frames, prior, log_integral, log_rest = _frames(clusters, placement, own)

            def read(values: Tensor, level: int) -> tuple[Tensor, Tensor, Tensor]:
                return _read(values, table.box, level, frames, _log_hidden(clusters, placement, own, level))

            (log_mean,), wiggles, beyond = read(table.values, level)
            if grid.order:
                log_means = read(table.varied, _coarser(level))[0]
                change, diverging = _at_nuisance(log_means, grid, own.nuisance, survey)
                log_mean = log_mean + change
                distance = (own.nuisance - self._centre.to(own.nuisance)) / self._sd.to(own.nuisance)
                beyond = beyond | diverging | (distance.abs().amax(0) > _FARTHEST)[survey]
            log_integral = log_integral + log_mean
            outside = beyond | direct.out_of_range(prior, log_integral, log_mean, wiggles, placement)
            log_terms = log_integral + log_rest
            values = log_terms[0] if len(log_terms) == 1 else log_terms.logsumexp(0)
            return Tile(
                table.rows, some, values, direct.that_matter(outside, log_terms).any(0), None, _RETRY_LEVEL
            )

        cost = 15 + len(grid.orders)
        if factors := clusters.hidden_factors:
            cost += rule_for(clusters, level).size * node_count(factors, level)
        return each_chunk(work, draws.size, cost * len(table.rows) * len(draws.log_weights), clusters.device)

    def log_evidence(self, draws: PopulationDraws) -> Iterator[Tile]:
        for level, table in self._tables.items():
            yield from self._tiles(table, level, draws)

    def _values(self, rows: Tensor, probes: PopulationDraws) -> Tensor:
        result = probes.log_weights.new_empty(len(rows), probes.size)
        for level, table in self._tables.items():
            if (wanted := torch.isin(table.rows, rows)).any():
                for tile in self._tiles(table.select(wanted), level, probes):
                    result[torch.searchsorted(rows, tile.rows), tile.draws] = self.workspace.filled(
                        tile, probes
                    )
        return result
