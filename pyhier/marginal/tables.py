"""Z_i by nodes that follow the population, and read the likelihood from a table.

With a cluster's Gaussian stand-in s (see `placement`),

    Int prior(x) factor(x) dx = [Int prior(x) s(x) dx] E[factor(x) / s(x)],

where the first term is in closed form, and the mean is over the normalised product of prior and s. The log
of factor / s is smooth, so it is tabulated once. A draw then costs the same whatever the bins or the lens
model. A table's range is that of its stand-in, within the table's edges.

This serves small samples, whose populations range widely, and the few unusual clusters of a large one. A
table has two axes, so it cannot serve uncertain redshifts, nuisance parameters that act on profiles, or
`hidden` factors.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from pyhier.marginal import direct
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.integrator import Quadrature, Tile, Workspace
from pyhier.marginal.placement import Placement
from pyhier.marginal.rules import ORDERS, rule
from pyhier.population.draws import PopulationDraws
from pyhier.population.gaussian import Gaussian, identity
from pyhier.runtime.chunks import each_chunk, in_chunks

_REACH = 5.5  # a table covers this many sd of the nodes' frame, for each population that it was made for
_NEEDED = 2.5  # and must cover this many for any other
_MOST_SIDE = 640
_RETRY_LEVEL = 3  # what is out of range is mostly too rough for the first rule, so that is not tried again


def can_tabulate(clusters: Clusters) -> bool:
    return len(clusters.latents) == 2 and not (
        clusters.shear.nuisance.profile_size or clusters.hidden_factors
    )


def _side(level: int) -> int:
    return min(8 * ORDERS[level][0], _MOST_SIDE)


class _Table(NamedTuple):
    """The tables of n clusters that share a level."""

    rows: Tensor
    box: Gaussian  # the map from the square [-1, 1]^2 to each cluster's latent variables
    values: Tensor  # (n, 1, size, mass): ln(factor / stand-in)

    def select(self, index: Tensor) -> "_Table":
        return _Table(self.rows[index], self.box.map(lambda field: field[..., index]), self.values[index])

    def join(self, other: "_Table") -> "_Table":
        box = self.box.join(other.box)
        return _Table(torch.cat([self.rows, other.rows]), box, torch.cat([self.values, other.values]))


def _frames(
    clusters: Clusters, placement: Placement, draws: PopulationDraws
) -> tuple[Gaussian, Gaussian, Tensor, Tensor]:
    """Prior times stand-in, the prior, the log of the former's integral, and that of all else in Z_i.

    Each is (K, n, S). The clusters and their placement have been selected by an index of shape (1, n, 1).
    """
    prior, log_density = clusters.condition(draws.parts.map(lambda field: field.unsqueeze(-2)))
    frame, log_integral = prior.times(placement.stand_in)
    return frame, prior, log_integral, draws.log_weights[:, None] + log_density


def _tabulate(workspace: Workspace, rows: Tensor, level: int, covered: PopulationDraws) -> _Table:
    """Tables that are aligned with each cluster's posterior, and wide enough for the ``covered`` draws."""
    clusters, placement = workspace.clusters.at_level(level), workspace.placement
    frames = _frames(clusters.select(rows[None, :, None]), placement.select(rows[None, :, None]), covered)[0]
    frames = frames.map(
        lambda field: field.expand(*field.shape[:-3], *frames.mean.shape[1:]).mT.flatten(-3, -2)
    )
    typical = frames.pooled(torch.full_like(frames.mean[0], 1 / frames.mean.shape[1]))
    relative = frames.relative_to(typical.map(lambda field: field.unsqueeze(-2)))
    reach = _REACH * relative.root.square().sum(1).sqrt()
    low, high = (relative.mean - reach).amin(1), (relative.mean + reach).amax(1)
    box = Gaussian(typical.names, (high + low) / 2, identity(2, low) * (high - low) / 2).within(typical)
    line = torch.linspace(-1, 1, _side(level), dtype=low.dtype, device=low.device)

    def work(some: slice) -> Tensor:
        x = box.map(lambda field: field[..., some]).points([line[:, None, None], line[None, :, None]])
        ratio = clusters.select(rows[some]).log_factor(x) - placement.stand_in.select(rows[some]).log_value(x)
        values = ratio.permute(2, 1, 0).clamp(min=-1e6).to(clusters.shear.dtype).contiguous()
        # Chords lie on one side of a curve. This shift makes them cross it, except at a cliff.
        for axis in (1, 2):
            bend = values.diff(2, axis) / 12
            values.narrow(axis, 1, bend.shape[axis]).sub_(bend.clamp(-0.2, 0.2))
        return values[:, None]

    return _Table(rows, box, in_chunks(work, len(rows), len(line) ** 2, clusters.device))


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


def _read(table: _Table, level: int, frames: Gaussian) -> tuple[Tensor, Tensor, Tensor]:
    """ln E[factor / stand-in] over frames (K, n, S), the mean wiggles, and flags for frames past an edge."""
    values, box = table.values, table.box.map(lambda field: field[..., None, :, None])
    seen = frames.relative_to(box).map(lambda field: field.to(values.dtype))
    beyond = (seen.mean.abs() + _NEEDED * seen.root.abs().sum(1)).amax(0) > 1
    parts, count, draws = beyond.shape
    packed = torch.cat([seen.mean, seen.root.expand(2, *seen.mean.shape).flatten(0, 1)]).permute(2, 1, 3, 0)
    packed = packed.nan_to_num().clamp(-1e4, 1e4)  # at a NaN, grid_sample reads out of bounds and crashes
    to_nodes, weights = _reading_rule(level, values.dtype, values.device)

    def work(rows: slice) -> Tensor:
        grid = (packed[rows] @ to_nodes).view(-1, parts * draws, len(weights), 2)
        read = grid_sample(values[rows], grid, padding_mode="border", align_corners=True)[:, 0]
        highest = read.detach().amax(-1, keepdim=True)
        sums = read.sub_(highest).exp_() @ weights
        return torch.cat([sums[..., :1].log() + highest, (sums[..., 1:] / sums[..., :1]).detach()], -1)

    found = in_chunks(work, count, 2 * parts * draws * len(weights), values.device)
    found = found.unflatten(1, (parts, draws)).permute(3, 1, 0, 2)
    return found[0], found[1:], beyond


class Tables(Quadrature):
    """An `Integrator` that reads tables. Its error is measured against the lens model under a finer rule.

    The tables are made wide enough for the ``covered`` draws.
    """

    def __init__(self, workspace: Workspace, covered: PopulationDraws) -> None:
        super().__init__(workspace)
        self._covered = covered
        self._tables: dict[int, _Table] = {}

    def cost(self, rows: Tensor, levels: Tensor) -> Tensor:
        workspace, parts = self.workspace, len(self._covered.log_weights)
        reading = workspace.expected_draws * parts * (150 + 7 * workspace.nodes(levels))
        return reading + 81 * workspace.direct_cost(rows, levels)

    def assign(self, rows: Tensor, levels: Tensor) -> None:
        super().assign(rows, levels)
        tables = {level: table.select(~torch.isin(table.rows, rows)) for level, table in self._tables.items()}
        for level in levels.unique().tolist():
            new = _tabulate(self.workspace, rows[levels == level], level, self._covered)
            tables[level] = tables[level].join(new) if level in tables else new
        self._tables = {level: table for level, table in sorted(tables.items()) if len(table.rows)}

    def _tiles(self, table: _Table, level: int, draws: PopulationDraws) -> Iterator[Tile]:
        index = table.rows[None, :, None]
        clusters, placement = self.workspace.clusters.select(index), self.workspace.placement.select(index)

        def work(some: slice) -> Tile:
            frames, prior, log_integral, log_rest = _frames(clusters, placement, draws.select(some))
            log_mean, wiggles, beyond = _read(table, level, frames)
            log_integral = log_integral + log_mean
            outside = beyond | direct.out_of_range(prior, log_integral, log_mean, wiggles, placement)
            log_terms = log_integral + log_rest
            values = log_terms[0] if len(log_terms) == 1 else log_terms.logsumexp(0)
            return Tile(
                table.rows, some, values, direct.that_matter(outside, log_terms).any(0), None, _RETRY_LEVEL
            )

        return each_chunk(work, draws.size, 16 * len(table.rows) * len(draws.log_weights), clusters.device)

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
