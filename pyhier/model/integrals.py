"""The likelihood of the population with every cluster integrated out.

Each cluster is on the `series` where that converges and on `tables` where it does not, and has its
own level in the ladder of `rules`. `marginal` measures the error of those choices, and improves them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.model import tables
from pyhier.model.chunks import each_chunk, in_chunks
from pyhier.model.design import Design
from pyhier.model.gaussian import Site, total
from pyhier.model.likelihood import ShearLikelihood
from pyhier.model.population import Populations
from pyhier.model.rules import rule
from pyhier.model.selection import ClosedTerms, focus_on_sample
from pyhier.model.series import Series, grams, log_ratio
from pyhier.model.sites import weigh_nodes
from pyhier.model.team import Team

FIRST_LEVEL = 1
_FEWEST_FOR_SERIES = 100  # in a smaller sample the population ranges too widely
_LARGE = 30_000  # from here the series can be shorter, and the rule must be finer
_MOST_TERMS, _MOST_AVERAGES = 3500, 600_000_000  # of the series; the averages are held twice
_MOST_TERMS_IN_NEED = 10_000  # where the other choice is tables for a good part of the sample
_STRAY = 1.5  # the root sum of squares, over clusters, of the series' last terms


class _Expansions(NamedTuple):
    """The series that are possible about one reference."""

    reference: Populations
    known: int
    design: Design
    focus: Site | None

    def of_degree(self, degree: int, most: int) -> Series | None:
        """None if it has more than ``most`` terms, and a shorter one can serve."""
        if degree > 4 and math.comb(len(self.reference.parts[0].mean) + degree, degree) > most + degree:
            return None  # even listing so many terms can take minutes and gigabytes
        design = self.design.of_order(min(degree // 2, 4 if self.design.centre.shape[1] < 3 else 3))
        series = Series(self.reference, self.known, degree, design, self.focus)
        return series if degree == 4 or series.size <= most else None

    def first(self, count: int) -> Series:
        """The highest degree that is worth its terms for so many clusters, and fits in memory."""
        mixture = bool(self.reference.log_weights)  # which is poorly known, so that its draws range further
        plain = len(self.reference.parts[0].mean) <= 3 and not self.design.centre.shape[1] and not mixture
        degrees = range(12 if mixture else 6 if plain and count >= _LARGE else 8, 3, -2)
        most = _MOST_TERMS if plain else min(_MOST_TERMS, _MOST_AVERAGES // count)
        return next(filter(None, (self.of_degree(degree, most) for degree in degrees)))


class Integrals:
    """This process's clusters, integrated out. `Populations` come on the CPU, with S draws.

    The ``reference`` is one draw, and the ``design`` covers the posterior of the shared parameters.
    """

    def __init__(
        self, likelihood: ShearLikelihood, site: Site, reference: Populations, design: Design, team: Team
    ) -> None:
        self.likelihood, self.site, self.team = likelihood, site, team
        self.device, self._group = likelihood.device, likelihood.group
        self._count = count = team.count(len(likelihood))
        self._closed = ClosedTerms(likelihood)
        focus = focus_on_sample(likelihood, reference.overall(), team)
        self._expansions = _Expansions(reference, likelihood.measured, design, focus)
        self._series = self._expansions.first(count)
        self._tables: dict[int, tables.Tables] = {}
        first = FIRST_LEVEL + (count >= _LARGE // (1 if likelihood.observables.names else 4))
        self.level = torch.full((len(likelihood),), first, device=self.device)
        self.on_series = torch.full_like(self.level, count >= _FEWEST_FOR_SERIES, dtype=torch.bool)
        self._uses_series = count >= _FEWEST_FOR_SERIES
        if self._uses_series:
            self._coarse, _ = self._series.averages(likelihood, site, first)
            self._averages, self._log_reference = self._series.averages(likelihood, site, first + 1)

    def _lengthen(self) -> bool:
        """Add two degrees to the series, if they fit, and cost under half as much as tables for all."""
        old, count = self._series, self._count
        # In ns a draw: a term's coefficient and its products, and a table for each part and shared value.
        term, table = 100 + count / 40, 650 * len(old.reference.parts) * (1 + len(old.design.orders) // 4)
        most = min(_MOST_TERMS_IN_NEED, _MOST_AVERAGES // count, int(count * table / term / 2))
        series = self._expansions.of_degree(old.degree + 2, most)
        if series is None or series.design.order != old.design.order:  # which the tables share
            return False
        self._series = series
        self._coarse, self._averages = self._averages.new_zeros(2, len(self.level), series.size)
        for level in self.level[self.on_series].unique().tolist():
            cluster = (self.on_series & (self.level == level)).nonzero()[:, 0]
            part = self.likelihood.select(cluster), self.site.select(cluster)
            self._coarse[cluster], self._averages[cluster] = (
                series.averages(*part, k)[0] for k in (level, level + 1)
            )
        return True

    def _design(self, level: int) -> Design:
        """That of the tables at one level."""
        return self._series.design.of_order(min(2 + level // 2, 4))

    def _coefficients(self, populations: Populations) -> Tensor:
        coefficients = self._series.coefficients(populations).clamp(-1e6, 1e6)  # far draws must not overflow
        return coefficients.to(self.device, self.likelihood.dtype)

    def _log_ratio(self, rows: slice, coefficients: Tensor) -> Tensor:
        return log_ratio(self._averages[rows], self._group[rows], coefficients)

    def _on_series(self, populations: Populations) -> Tensor:
        coefficients = self._coefficients(populations)

        def work(rows: slice) -> Tensor:
            return self._log_ratio(rows, coefficients).sum(0).double()

        value = total(each_chunk(work, len(self.level), max(populations.count, 16), self.device))
        last = coefficients[..., self._series.last_terms]
        size = ((last @ self._last_gram * last).sum((0, 2)).double().clamp(min=_STRAY**2)).sqrt() / _STRAY
        # Summed over the clusters, the last terms can add at most sqrt(N) times their root sum of squares.
        return torch.stack([value + self._series_constant, (size - 1) * self._count**0.5 / self.team.size], 1)

    def _on_tables(self, populations: Populations) -> Tensor:
        values, beyond = self._read_tables(populations)
        return torch.stack(
            [values.sum(0), (10 * beyond.sum(0).double()).view(-1, populations.count).sum(0)], 1
        )

    def log_prob(self, populations: Populations) -> tuple[Tensor, Tensor]:
        """The log-likelihood, (S,), in float64, and the doubt of it.

        The doubt is zero wherever the posterior is. Far outside it, a polynomial or the edge of a table can
        be wildly too high, and the doubt is then about the most that it can be too high by.
        """
        parts, count = [], populations.count
        if self._uses_series:
            cost = self._series.size // 2
            parts += [
                in_chunks(lambda draws: self._on_series(populations.select(draws)), count, cost, self.device)
            ]
        if self._tables:
            here, cost = populations.to(self.device), 8 * len(self._tabled) * len(populations.whole)
            parts += [in_chunks(lambda draws: self._on_tables(here.select(draws)), count, cost, self.device)]
        value, doubt = total(parts).cpu().unbind(1)
        if self._series.design.centre.shape[1]:
            doubt = doubt + self._series.design.excess(populations.local) / self.team.size
        return value + self._closed.log_prob(populations), doubt

    def of_clusters(self, populations: Populations) -> Tensor:
        """Each cluster's term of `log_prob`, (N, S), with the constants that models may differ in."""
        here = populations.to(self.device)
        values = self.likelihood.log_normalisation()[:, None].repeat(1, here.count)
        coefficients = self._coefficients(populations) if self._uses_series else None

        def work(rows: slice) -> None:
            values[rows] += self._closed.of_clusters(here, rows)
            if coefficients is not None:
                values[rows] += (
                    self._log_ratio(rows, coefficients) + (self._log_reference * self.on_series)[rows, None]
                )

        list(each_chunk(work, len(values), here.count, self.device))
        if self._tables:
            read = lambda draws: self._read_tables(here.select(draws))[0].T  # noqa: E731
            values[self._tabled] += in_chunks(read, here.count, 8 * len(self._tabled), self.device).T
        return values

    def direct_log_prob(self, populations: Populations) -> Tensor:
        """`log_prob` with no series or table: for a few populations only, as it is a hundred times slower."""
        levels = self.level + self.on_series
        parts = (
            self.integrate((levels == k).nonzero()[:, 0], populations, k) for k in levels.unique().tolist()
        )
        return total(part.sum(0) for part in parts).cpu() + self._closed.log_prob(populations)

    def _read_tables(self, populations: Populations) -> tuple[Tensor, Tensor]:
        """The log integral of each cluster in ``_tabled``, (n, S), and `tables.beyond` for each part."""
        likelihood, (gaussian, local) = self._tabled_likelihood, populations.stacked()
        joint, evidence = likelihood.condition(gaussian)
        product, log_integral = joint.tail(likelihood.dimensions).times(self._tabled_site)
        packed = tables.pack(product.relative_to(self._tabled_frame), likelihood.dtype)
        pieces, averages = packed.split([len(group.cluster) for group in self._tables.values()]), []
        for (level, group), piece in zip(self._tables.items(), pieces, strict=True):
            values, design = tables.log_average(group.values, piece, level), self._design(level)
            if design.order:
                weights = (design.terms(local.cpu()) @ design.to_terms).mT.to(self.device)
                averages.append(
                    (values * (weights if len(weights) == 1 else weights[self._group[group.cluster]])).sum(1)
                )
            else:
                averages.append(values[:, 0])
        return populations.mix(log_integral + evidence + torch.cat(averages)), tables.beyond(
            packed, likelihood.dimensions
        )

    def integrate(self, cluster: Tensor, populations: Populations, level: int) -> Tensor:
        """The log integral of some clusters by the lens model itself, with no series or table: (n, S)."""
        d, here = self.likelihood.dimensions, populations.to(self.device)
        nodes, (gaussian, local) = rule(level, d, self.device), here.stacked()

        def work(rows: slice) -> Tensor:
            part, site = (
                self.likelihood.select(cluster[rows]).at_level(level),
                self.site.select(cluster[rows]),
            )

            def some(chosen: slice) -> Tensor:
                joint, evidence = part.condition(gaussian.select(chosen))
                log_share = weigh_nodes(part, joint.tail(d), site, nodes, part.dtype, local[chosen])[2]
                return (log_share.logsumexp(-1).double() + evidence).T

            return here.mix(in_chunks(some, len(local), nodes.size * len(part), self.device).T)

        return in_chunks(work, len(cluster), nodes.size * len(local), self.device)

    def prepare(self, probes: Populations) -> None:
        """Make the first tables, wide enough for the probes. Nothing else can be called before."""
        self._rebuild(~self.on_series, probes)
        self._measure_last_terms()

    def _measure_last_terms(self) -> None:
        if self._uses_series:
            last = self._averages[:, self._series.last_terms]
            self._last_gram = self.team.sum(grams(last, self._group, len(self._series.design.centre))).to(
                self.device, last.dtype
            )

    def _rebuild(self, changed: Tensor, probes: Populations) -> None:
        groups = {level: group.select(~changed[group.cluster]) for level, group in self._tables.items()}
        for level in self.level[changed].unique().tolist():
            chosen = changed & (self.level == level)
            cluster = (chosen & self.on_series).nonzero()[:, 0]
            if len(cluster):
                self._coarse[cluster] = self._averages[cluster]
                part = self.likelihood.select(cluster), self.site.select(cluster)
                self._averages[cluster], self._log_reference[cluster] = self._series.averages(
                    *part, level + 1
                )
            cluster = (chosen & ~self.on_series).nonzero()[:, 0]
            if len(cluster):
                frames = self._series.reference.to(self.device).overall(), probes.to(self.device).stacked()[0]
                new = tables.tabulate(
                    self.likelihood, self.site, cluster, level, *frames, self._design(level)
                )
                groups[level] = groups[level].join(new) if level in groups else new
        self._tables = {level: group for level, group in sorted(groups.items()) if len(group.cluster)}
        if self._tables:
            self._tabled = torch.cat([group.cluster for group in self._tables.values()])
            self._tabled_site = self.site.select(self._tabled)
            self._tabled_likelihood = self.likelihood.select(self._tabled)
            self._tabled_frame = tables.as_frame(torch.cat([group.box for group in self._tables.values()]))
        if self._uses_series:
            tabled = (changed & ~self.on_series).nonzero()[:, 0]
            self._averages[tabled], self._coarse[tabled] = 0, 0
            self._series_constant = self._log_reference[self.on_series].sum()

    def census(self) -> dict[str, int]:
        """How the clusters are being integrated, over all processes."""
        nodes = [
            rule(level, self.likelihood.dimensions, self.device).size
            for level in range(int(self.level.max()) + 2)
        ]
        used = torch.tensor(nodes, device=self.device)[self.level + self.on_series]
        return {
            "clusters_on_series": self.team.count(int(self.on_series.sum())),
            "clusters_on_tables": self.team.count(int((~self.on_series).sum())),
            "nodes": self.team.count(int(used.sum())),
        }
