"""The `Expansion` as an integrator: its range, its errors, and the ways to reduce them.

A pair of a cluster and a draw is in range if the last terms are a small share of the sum. Within the range
there are two errors: from the rule that found the averages, and from the generations left out. Each is the
end of a sequence of refinements, and is estimated from the last two of them by `refinement.extrapolate`.
Under a selection, the mean of the terms left out is foreseen by `selected_series`, and added.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from pyhier.marginal.expansion import Expansion, contract, term_count
from pyhier.marginal.integrator import FIRST_LEVEL, SAMPLING_DOUBT, Quadrature, Tile, Workspace
from pyhier.marginal.refinement import Error, Remedy, extrapolate
from pyhier.marginal.rules import FINEST, level_for_degree
from pyhier.marginal.selected_series import FURTHER, SelectedSeries
from pyhier.marginal.sparse_grid import HIGHEST_ORDER, SparseGrid
from pyhier.population.draws import PopulationDraws
from pyhier.population.gaussian import GaussianFactor
from pyhier.population.selection import SimpleCuts
from pyhier.runtime.chunks import each_chunk

_RANGE = 0.03  # the largest share of Z that the last terms may have
_SAMPLE = 512  # clusters on which the sum of the terms left out is estimated
_FIRST_LEVEL = 2  # of the rule; the two below it measure its error
_MOST_TERMS, _MOST_AVERAGES = 20_000, 10**9  # memory: for one cluster, and for all of a process's
_PILOT = 200  # clusters, from which the first length is chosen
_PILOT_ERROR = 0.025  # in posterior sd, that this length is expected to leave
_WEAK = 0.5  # see `Series._plan`; stronger parameters must keep their cross terms, which cancel
_TERM_COST = 60  # ns for one term's coefficient at one draw


class Series:
    """An `Integrator` that starts with every cluster, and gives those it suits badly to a ``fallback``."""

    def __init__(
        self,
        workspace: Workspace,
        fallback: Quadrature,
        reference: PopulationDraws,
        probes: PopulationDraws,
        focus: GaussianFactor | None,
        cuts: tuple[SimpleCuts, Tensor] | None,
    ) -> None:
        self._cuts = cuts
        self._workspace, self._fallback, clusters = workspace, fallback, workspace.clusters
        self.rows = torch.arange(len(clusters), device=clusters.device)
        workspace.levels[:] = _FIRST_LEVEL
        self._choose_sample()
        width = (probes.nuisance - reference.nuisance).square().mean(-1, keepdim=True).sqrt()
        grid = SparseGrid.about(reference.nuisance, width, clusters.shear.nuisance.room(reference.nuisance))
        self._short = Expansion(clusters, reference, 2, grid, focus)  # its few terms carry the rule's error
        self._coarser = [
            self._short.averages(clusters, workspace.placement, _FIRST_LEVEL - k)[0] for k in (1, 2)
        ]
        self._weak: tuple[int, ...] = ()
        self._expand(self._plan(probes.to(clusters.device)) if self._is_allowed(3) else 2)

    def _plan(self, probes: PopulationDraws) -> int:
        """Find the weak parameters and the length to start with, from a few clusters' series."""
        workspace, processes, pilot = self._workspace, self._workspace.processes, self._expansion(3)
        stride = self._count // max(_PILOT, 2 * processes.size) + 1
        rows = self.rows[processes.every(stride, len(self.rows))]
        clusters, coefficients = workspace.clusters.select(rows), pilot.coefficients(probes)
        averages = pilot.averages(clusters, workspace.placement.select(rows), _FIRST_LEVEL)[0].double()

        def size(terms: Tensor) -> float:
            """The rms share of Z in some terms. No single cluster can make it large."""
            share = contract(averages[:, terms], clusters.shear.survey, coefficients[:, terms])
            total = share.nan_to_num(1).clamp(-3 * _RANGE, 3 * _RANGE).square().mean(1).sum()
            return (float(processes.sum(total)) / processes.count(len(rows))) ** 0.5

        second, third = (size(pilot.generation == k) for k in (2, 3))
        # A parameter is weak if its first two powers are as small as the second and fourth generations.
        self._weak = tuple(
            j
            for j, power in enumerate(pilot.grid.powers[pilot.keys[1]].T)
            if size((power == 1) & (pilot.generation == 1)) < _WEAK * second
            and size((power == 2) & (pilot.generation == 2)) * second < _WEAK * third**2
        )
        left_out = self._count**0.5 * third  # by two generations
        if left_out < _PILOT_ERROR and second < _RANGE / 10:
            return 2
        return 4 if left_out * third > _PILOT_ERROR * second and self._is_allowed(4) else 3

    def _grid(self, generations: int) -> SparseGrid:
        """With two generations none is weak, or its first term would count among the last."""
        return self._short.grid._replace(weak=self._weak * (generations > 2)).of_order(generations)

    def _expansion(self, generations: int) -> Expansion:
        short = self._short
        return Expansion(
            self._workspace.clusters, short.reference, generations, self._grid(generations), short.focus
        )

    def _is_allowed(self, generations: int) -> bool:
        """Whether a series of this length is within the limits."""
        workspace, finest = self._workspace, FINEST[len(self._workspace.clusters.latents)]
        if generations > HIGHEST_ORDER or level_for_degree(2 * generations) > finest:
            return False
        size = term_count(self._short.reference, generations, self._grid(generations))
        return size < _MOST_TERMS and not workspace.processes.count(size * len(self.rows) > _MOST_AVERAGES)

    def _expand(self, generations: int) -> None:
        """Find every cluster's averages for a series of this length."""
        clusters, self.expansion = self._workspace.clusters, self._expansion(generations)
        self._selected = self._cuts and SelectedSeries(self.expansion, clusters, *self._cuts)
        self._short_terms = self.expansion.places_of(self._short).to(clusters.device)
        self._averages = self._coarser[0].new_empty(len(self.rows), self.expansion.size)
        self._log_reference = self._averages.new_empty(len(self.rows), dtype=torch.float64)
        for level in range(_FIRST_LEVEL, level_for_degree(2 * generations)):
            if (chosen := self._workspace.levels[self.rows] == level).any():
                part = clusters.select(self.rows[chosen]), self._workspace.placement.select(self.rows[chosen])
                self._step_up(chosen, self._short.averages(*part, level)[0])
        self._average(torch.ones_like(self.rows, dtype=torch.bool))

    def _average(self, chosen: Tensor) -> None:
        workspace, levels = self._workspace, self._workspace.levels[self.rows]
        for level in levels[chosen].unique().tolist():
            index = (chosen & (levels == level)).nonzero()[:, 0]
            part = workspace.clusters.select(self.rows[index]), workspace.placement.select(self.rows[index])
            self._averages[index], self._log_reference[index] = self.expansion.averages(*part, level)

    def _step_up(self, chosen: Tensor, short_averages: Tensor) -> None:
        """Move some clusters to the next rule, and keep what the present one gave them."""
        self._coarser[1][chosen] = self._coarser[0][chosen]
        self._coarser[0][chosen] = short_averages
        self._workspace.levels[self.rows[chosen]] += 1

    def _raise_level(self, chosen: Tensor) -> None:
        self._step_up(chosen, self._averages[:, self._short_terms][chosen])
        self._average(chosen)

    def _give_up(self, chosen: Tensor) -> None:
        leaving, kept = self.rows[chosen], ~chosen
        self._fallback.assign(leaving, self._workspace.levels[leaving] - 1)
        self.rows, self._averages, self._log_reference = (
            x[kept] for x in (self.rows, self._averages, self._log_reference)
        )
        self._coarser = [averages[kept] for averages in self._coarser]
        self._choose_sample()

    def _choose_sample(self) -> None:
        """Count the clusters of all processes, and pick those for `_doubt`."""
        processes = self._workspace.processes
        self._count = processes.count(len(self.rows))
        self._sample = processes.every(self._count // _SAMPLE + 1, len(self.rows))
        self._sampled = processes.count(len(self.rows[self._sample]))

    def _coefficients(self, draws: PopulationDraws) -> Tensor:
        # A far draw must not overflow. It is out of range whatever its coefficients.
        return self.expansion.coefficients(draws).nan_to_num(1e9).clamp(-1e9, 1e9).to(self._averages.dtype)

    def _foreseen(self, draws: PopulationDraws) -> Tensor:
        """The mean share of Z in the last two generations and in those after, (2 + FURTHER, S)."""
        if not self._selected:
            return self._averages.new_zeros(2 + FURTHER, draws.size)
        return self._selected.shares(draws)[-2 - FURTHER :].to(self._averages.dtype)

    def _sum(self, rows: slice, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Z / Z(reference) - 1, (n, S), and flags for where that is out of range."""
        averages, last = self._averages[rows], self.expansion.thirds[2]
        survey, earlier = self._workspace.clusters.shear.catalogue.survey[self.rows[rows]], slice(last.start)
        last_terms = contract(averages[:, last], survey, coefficients[:, last])
        change = contract(averages[:, earlier], survey, coefficients[:, earlier]).add_(last_terms)
        return change, last_terms.detach().abs().sub_(change.detach(), alpha=_RANGE) >= _RANGE

    def _doubt(self, coefficients: Tensor, foreseen: Tensor) -> Tensor:
        """How much the terms left out may add to the sum over the clusters that are in range, (S,).

        The last terms of a draw can be small in each cluster, and yet fall slowly and add up. The sum is over
        all processes, and is estimated from a sample of the clusters.
        """
        expansion, coefficients, count = self.expansion, coefficients.detach(), self._count
        averages = self._averages[self._sample]
        survey = self._workspace.clusters.shear.survey[self.rows[self._sample]]
        earlier, before, last = (
            contract(averages[:, k], survey, coefficients[:, k]) for k in expansion.thirds
        )
        ratio = (1 + earlier + before + last).clamp(min=1e-3)
        in_range = last.abs() < _RANGE * ratio
        terms = (torch.stack([before, last]) / ratio - foreseen[:2, None].detach()).where(in_range, 0)
        moments = torch.cat([terms.sum(1), terms.square().sum(1), in_range.sum(0, keepdim=True)])
        means, squares, (share_in_range,) = (self._workspace.processes.sum(moments) / self._sampled).split(2)
        decay = (squares[1] / squares[0]).sqrt().nan_to_num(0).clamp(max=0.9)
        # The sum over all clusters: what the sample shows beyond its own noise.
        noise = (squares * (1 / self._sampled - 1 / count)).sqrt()
        sums = count * (means.abs() - 2 * noise).clamp(min=0)
        # The last terms may cancel by chance, so those before them have a say.
        left_out = torch.maximum(sums[1], decay * sums[0]) * decay / (1 - decay)
        left_out = left_out + count * foreseen[-1].detach().abs()
        # Where most clusters are out of range the series diverges, and the rest pass only by chance.
        return left_out.where(share_in_range >= 0.5, torch.inf)

    def log_evidence(self, draws: PopulationDraws) -> Iterator[Tile]:
        def tiles(some: slice) -> Iterator[Tile]:
            coefficients, foreseen = (
                self._coefficients(draws.select(some)),
                self._foreseen(draws.select(some)),
            )
            doubt, left_out = self._doubt(coefficients, foreseen), foreseen[2:].sum(0)

            def work(rows: slice) -> Tile:
                change, outside = self._sum(rows, coefficients)
                values, outside = change.clamp(min=-0.999999).log1p(), outside.logical_or_(doubt.isinf())
                values = values + left_out if self._selected else values
                share = doubt.nan_to_num(0, 0) * (len(change) / len(self.rows))
                return Tile(self.rows[rows], some, values, outside, self._log_reference[rows], doubt=share)

            return each_chunk(work, len(self.rows), 2 * coefficients.shape[2], self.rows.device)

        step = max(2**19 // self.expansion.size, 64) * (1 if self.rows.device.type == "cpu" else 64)
        for start in range(0, draws.size if self._count else 0, step):
            yield from tiles(slice(start, start + step))

    def _cost(self, generations: int, levels: Tensor) -> tuple[Tensor, float]:
        """About how many ns each cluster takes on a series: once for its averages, and over all draws."""
        workspace, reference, grid = self._workspace, self._short.reference, self._grid(generations)
        size, points = term_count(reference, generations, grid), len(grid.orders)
        once = workspace.direct_cost(self.rows, levels) * len(reference.log_weights) * (0.9 + points / 10)
        shared = _TERM_COST * size / max(self._count, 1)
        return once + workspace.nodes(levels) * size / 4, workspace.expected_draws * (3 + size / 40 + shared)

    def draw_cost(self) -> Tensor:
        over_all_draws = self._cost(self.expansion.generations, self._workspace.levels[self.rows])[1]
        each = over_all_draws / self._workspace.expected_draws
        return torch.tensor(each * len(self.rows), dtype=torch.float64, device=self.rows.device)

    def _handing_over(self, outside: Tensor, doubt: Tensor) -> Tensor:
        """About how many ns each cluster spends out of range, given its share of the probes that are."""
        workspace, whole_draws = self._workspace, (doubt > SAMPLING_DOUBT).double().mean()
        each = workspace.direct_cost(self.rows, workspace.levels[self.rows])
        return workspace.expected_draws * (outside + whole_draws) * each

    def errors(self, probes: PopulationDraws) -> Iterator[Error]:
        workspace, expansion, processes = self._workspace, self.expansion, self._workspace.processes
        generations, levels = expansion.generations, workspace.levels[self.rows]
        coefficients, survey = self._coefficients(probes), workspace.clusters.shear.survey[self.rows]
        foreseen = self._foreseen(probes)
        doubt = self._doubt(coefficients, foreseen) if self._count else coefficients.new_zeros(probes.size)
        short, is_read = coefficients[:, self._short_terms], doubt <= SAMPLING_DOUBT

        # As shares of Z: the last two generations, and what the last two rules changed.
        shares = coefficients.new_empty(4, len(self.rows), probes.size)
        outside = coefficients.new_empty(2, len(self.rows))  # the share of the probes: now, and if longer

        def work(rows: slice) -> None:
            averages, own = self._averages[rows], survey[rows]
            earlier, before, last = (
                contract(averages[:, k], own, coefficients[:, k]) for k in expansion.thirds
            )
            scale = earlier.add_(before).add_(last).add_(1).clamp_(min=1e-6).reciprocal_()
            size = (last * scale).abs_()
            # Each pair's next terms fall as its last ones did. If those rose, a longer series gains nothing.
            next_size = size * (last / before).abs_().clamp_(max=1)
            outside[:, rows] = (
                (torch.stack([size, next_size]) >= _RANGE).float().mean(2) if size.max() >= _RANGE else 0
            )
            if self._selected:
                before, last = before - foreseen[0] / scale, last - foreseen[1] / scale
            weight = scale.mul_(size.lt_(_RANGE)).mul_(is_read)  # the rest is integrated directly
            rules = averages[:, self._short_terms], self._coarser[0][rows], self._coarser[1][rows]
            changes = [contract(finer - coarser, own, short) for finer, coarser in pairwise(rules)]
            for share, value in zip(shares, (last, before, *changes), strict=True):
                torch.mul(value, weight, out=share[rows])

        list(each_chunk(work, len(self.rows), 4 * probes.size, self.rows.device))
        finer = Remedy("a finer rule", self._cost(generations, levels + 1)[0], self._raise_level)
        yield Error("the series' rule", extrapolate(shares[2], shares[3], processes)[0], [finer])

        error, keeps = extrapolate(shares[0], shares[1], processes)
        if self._selected:
            error += foreseen[-1] * is_read
        now = self._cost(generations, levels)[1] + self._handing_over(outside[0], doubt)
        elsewhere = self._fallback.cost(self.rows, levels - 1)
        remedies = [Remedy("fewer clusters on the series", elsewhere - now, self._give_up)]
        if self._is_allowed(generations + 1):
            once, later = self._cost(generations + 1, levels.clamp(min=level_for_degree(2 * generations + 2)))
            cost = once + later + self._handing_over(outside[1], doubt * keeps.mean().clamp(min=0.1)) - now
            remedies.append(
                Remedy("a longer series", cost.sum(), lambda _: self._expand(generations + 1), keeps)
            )
        yield Error("the series' length", error, remedies)


def worthwhile(workspace: Workspace, fallback: Quadrature, reference: PopulationDraws) -> bool:
    """Whether the clusters would cost more on the ``fallback`` than the coefficients of a long series do.

    It is a long one, because the smaller the sample, the more widely its population ranges.
    """
    rows = torch.arange(len(workspace.clusters), device=workspace.clusters.device)
    without = workspace.processes.sum(fallback.cost(rows, torch.full_like(rows, FIRST_LEVEL)).sum())
    grid = SparseGrid(reference.nuisance, reference.nuisance).of_order(2)
    generations = 5 if term_count(reference, 3, grid) < _MOST_TERMS / 4 else 4
    size = term_count(reference, generations, grid)
    return bool(without > 3 * _TERM_COST * min(size, _MOST_TERMS) * workspace.expected_draws)
