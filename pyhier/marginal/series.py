"""The `Expansion` as an integrator: its range, its errors, and the ways to reduce them.

A pair of a cluster and a draw is in range if the last terms are a small share of the sum. Within the range
there are three errors: from the rule that found the averages, from the generations left out, and from the
orders in the nuisance parameters left out. Each is the end of a sequence of refinements, and is estimated
from the last two of them by `refinement.extrapolate`.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from pyhier.marginal.expansion import Expansion, contract, term_count
from pyhier.marginal.integrator import FIRST_LEVEL, SAMPLING_DOUBT, Quadrature, Tile, Workspace
from pyhier.marginal.refinement import Error, Remedy, extrapolate
from pyhier.marginal.rules import FINEST, level_for_degree
from pyhier.marginal.sparse_grid import HIGHEST_ORDER, SparseGrid, powers
from pyhier.population.draws import PopulationDraws
from pyhier.population.gaussian import GaussianFactor
from pyhier.runtime.chunks import each_chunk

_RANGE = 0.03  # the largest share of Z that the last terms may have
_SAMPLE = 512  # clusters on which the sum of the terms left out is estimated
_FIRST_LEVEL = 2  # of the rule; the two below it measure its error
_MOST_TERMS, _MOST_AVERAGES = 20_000, 10**9  # memory: for one cluster, and for all of a process's
_TERM_COST = 60  # ns for one term's coefficient at one draw


class Series:
    """An `Integrator` that starts with every cluster, and gives those it suits badly to a ``fallback``."""

    def __init__(
        self,
        workspace: Workspace,
        fallback: Quadrature,
        reference: PopulationDraws,
        grid: SparseGrid,
        focus: GaussianFactor | None,
    ) -> None:
        self._workspace, self._fallback, clusters = workspace, fallback, workspace.clusters
        self.rows = torch.arange(len(clusters), device=clusters.device)
        workspace.levels[:] = _FIRST_LEVEL
        self.expansion = Expansion(clusters, reference, 2, grid.of_order(1), focus)
        self._short = self.expansion  # its few terms carry the error of the rule
        self._coarser = [
            self._short.averages(clusters, workspace.placement, _FIRST_LEVEL - k)[0] for k in (1, 2)
        ]
        self._expand(first_generations(reference), 2)

    def _expand(self, generations: int, order: int) -> None:
        """Find every cluster's averages for a series of this length."""
        old, clusters = self.expansion, self._workspace.clusters
        self.expansion = Expansion(clusters, old.reference, generations, old.grid.of_order(order), old.focus)
        place = {key: i for i, key in enumerate(map(tuple, self.expansion.keys.T.tolist()))}
        self._short_terms = self.rows.new_tensor([place[tuple(key)] for key in self._short.keys.T.tolist()])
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

    def _coefficients(self, draws: PopulationDraws) -> Tensor:
        # A far draw must not overflow. It is out of range whatever its coefficients.
        return self.expansion.coefficients(draws).nan_to_num(1e9).clamp(-1e9, 1e9).to(self._averages.dtype)

    def _sum(self, rows: slice, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Z / Z(reference) - 1, (n, S), and flags for where that is out of range."""
        averages, last = self._averages[rows], self.expansion.thirds[2]
        survey, earlier = self._workspace.clusters.shear.catalogue.survey[self.rows[rows]], slice(last.start)
        last_terms = contract(averages[:, last], survey, coefficients[:, last])
        change = contract(averages[:, earlier], survey, coefficients[:, earlier]).add_(last_terms)
        return change, last_terms.detach().abs().sub_(change.detach(), alpha=_RANGE) >= _RANGE

    def _doubt(self, coefficients: Tensor) -> Tensor:
        """How much the terms left out may add to the sum over the clusters that are in range, (S,).

        The last terms of a draw can be small in each cluster, and yet fall slowly and add up.
        """
        expansion, coefficients, count = self.expansion, coefficients.detach(), len(self.rows)
        sample = slice(None, None, count // _SAMPLE + 1)
        averages, survey = self._averages[sample], self._workspace.clusters.shear.survey[self.rows[sample]]
        earlier, before, last = (
            contract(averages[:, k], survey, coefficients[:, k]) for k in expansion.thirds
        )
        ratio = (1 + earlier + before + last).clamp(min=1e-3)
        in_range = last.abs() < _RANGE * ratio
        terms = (torch.stack([before, last]) / ratio).where(in_range, 0)
        sizes = terms.norm(dim=1)
        decay = (sizes[1] / sizes[0]).nan_to_num(0).clamp(max=0.9)
        # The sum over all clusters: what the sample shows beyond its own noise.
        noise = sizes * ((1 - len(last) / count) ** 0.5 / len(last))
        sums = count * (terms.mean(1).abs() - 2 * noise).clamp(min=0)
        # The last terms may cancel by chance, so those before them have a say.
        left_out = torch.maximum(sums[1], decay * sums[0]) * decay / (1 - decay)
        # Where most clusters are out of range the series diverges, and the rest pass only by chance.
        return left_out.where(in_range.double().mean(0) >= 0.5, torch.inf)

    def log_evidence(self, draws: PopulationDraws) -> Iterator[Tile]:
        def tiles(some: slice) -> Iterator[Tile]:
            coefficients = self._coefficients(draws.select(some))
            doubt = self._doubt(coefficients)

            def work(rows: slice) -> Tile:
                change, outside = self._sum(rows, coefficients)
                values, outside = change.clamp(min=-0.999999).log1p(), outside.logical_or_(doubt.isinf())
                share = doubt.nan_to_num(0, 0) * (len(change) / len(self.rows))
                return Tile(self.rows[rows], some, values, outside, self._log_reference[rows], doubt=share)

            return each_chunk(work, len(self.rows), 2 * coefficients.shape[2], self.rows.device)

        step = max(2**19 // self.expansion.size, 64) * (1 if self.rows.device.type == "cpu" else 64)
        for start in range(0, draws.size if len(self.rows) else 0, step):
            yield from tiles(slice(start, start + step))

    def _cost(self, generations: int, order: int, levels: Tensor) -> tuple[Tensor, float]:
        """About how many ns each cluster takes on a series: once for its averages, and over all draws."""
        workspace, reference = self._workspace, self.expansion.reference
        size, points = term_count(reference, generations, order), len(powers(len(reference.nuisance), order))
        once = workspace.direct_cost(self.rows, levels) * len(reference.log_weights) * (0.8 + points / 5)
        shared = _TERM_COST * size / max(len(self.rows), 1)
        return once + workspace.nodes(levels) * size / 4, workspace.expected_draws * (3 + size / 40 + shared)

    def draw_cost(self) -> Tensor:
        expansion, levels = self.expansion, self._workspace.levels[self.rows]
        each = (
            self._cost(expansion.generations, expansion.grid.order, levels)[1]
            / self._workspace.expected_draws
        )
        return torch.tensor(each * len(self.rows), dtype=torch.float64, device=self.rows.device)

    def _handing_over(self, last: Tensor, doubt: Tensor) -> Tensor:
        """About how many ns each cluster spends out of range, if the probes have these last terms."""
        workspace = self._workspace
        outside = ~(last.abs() < _RANGE) | (doubt > SAMPLING_DOUBT)
        each = workspace.direct_cost(self.rows, workspace.levels[self.rows])
        return workspace.expected_draws * outside.double().mean(1) * each

    def _longer(self, generations: int, order: int) -> Tensor | None:
        """About how many ns another series would take for each cluster, if it is within the limits."""
        workspace, least = self._workspace, level_for_degree(2 * generations)
        if order > HIGHEST_ORDER or least > FINEST[len(workspace.clusters.latents)]:
            return None
        size = term_count(self.expansion.reference, generations, order)
        if size >= _MOST_TERMS or workspace.processes.count(size * len(self.rows) > _MOST_AVERAGES):
            return None
        once, later = self._cost(generations, order, workspace.levels[self.rows].clamp(min=least))
        return once + later

    def errors(self, probes: PopulationDraws) -> Iterator[Error]:
        workspace, expansion, processes = self._workspace, self.expansion, self._workspace.processes
        generations, order, levels = expansion.generations, expansion.grid.order, workspace.levels[self.rows]
        coefficients, survey = self._coefficients(probes), workspace.clusters.shear.survey[self.rows]
        change, outside = self._sum(slice(None), coefficients)
        doubt = self._doubt(coefficients) if len(self.rows) else change.sum(0)
        scale = 1 / (1 + change).clamp(min=1e-6)
        in_range = ~(outside | (doubt > SAMPLING_DOUBT))  # the rest is integrated directly

        def of_terms(flags: Tensor) -> Tensor:
            """The share of Z in some terms, (n, P)."""
            return contract(self._averages[:, flags], survey, coefficients[:, flags]) * scale

        short, weight = coefficients[:, self._short_terms], scale * in_range
        last = contract(self._averages[:, self._short_terms] - self._coarser[0], survey, short) * weight
        before = contract(self._coarser[0] - self._coarser[1], survey, short) * weight
        finer = Remedy("a finer rule", self._cost(generations, order, levels + 1)[0], self._raise_level)
        yield Error("the series' rule", extrapolate(last, before, processes)[0], [finer])

        ending = of_terms(torch.arange(expansion.size) >= expansion.thirds[2].start)
        now = self._cost(generations, order, levels)[1] + self._handing_over(ending, doubt)
        elsewhere = self._fallback.cost(self.rows, levels - 1)
        leave = Remedy("fewer clusters on the series", elsewhere - now, self._give_up)

        # A series that has every order of its generations goes on doing so.
        longer = generations + 1, min(order + (order == generations), HIGHEST_ORDER)
        ends = [("length", "a longer series", expansion.generation - generations, longer)]
        if 0 < order < generations:  # otherwise the last generation holds the highest order
            ends.append(("order", "a higher order", expansion.order - order, (generations, order + 1)))
        for cause, name, place, longer in ends:
            last, before = of_terms(place == 0), of_terms(place == -1)
            error, keeps = extrapolate(last * in_range, before * in_range, processes)
            remedies = [leave]
            if (cost := self._longer(*longer)) is not None:
                # Each pair's new last terms fall as its present ones did. If those rose, it gains nothing.
                predicted = ending - last + last * (last / before).abs().nan_to_num(1).clamp(max=1)
                fall = ((predicted * ~outside).norm(dim=0) / (ending * ~outside).norm(dim=0)).nan_to_num(1)
                cost = cost + self._handing_over(predicted, doubt * fall.clamp(1e-3, 1))
                remedies.append(Remedy(name, (cost - now).sum(), partial(self._lengthen, *longer), keeps))
            yield Error(f"the series' {cause}", error, remedies)

    def _lengthen(self, generations: int, order: int, _: Tensor) -> None:
        self._expand(generations, order)


def first_generations(reference: PopulationDraws) -> int:
    """The length that a series starts with: three generations, unless those already have many terms."""
    return 3 if term_count(reference, 3, 2 * bool(len(reference.nuisance))) < _MOST_TERMS / 4 else 2


def worthwhile(workspace: Workspace, fallback: Quadrature, reference: PopulationDraws) -> bool:
    """Whether the clusters would cost more on the ``fallback`` than the coefficients of a long series do.

    It is a long one, because the smaller the sample, the more widely its population ranges.
    """
    rows = torch.arange(len(workspace.clusters), device=workspace.clusters.device)
    without = workspace.processes.sum(fallback.cost(rows, torch.full_like(rows, FIRST_LEVEL)).sum())
    size = term_count(reference, first_generations(reference) + 2, 2 * bool(len(reference.nuisance)))
    return bool(without > 3 * _TERM_COST * min(size, _MOST_TERMS) * workspace.expected_draws)
