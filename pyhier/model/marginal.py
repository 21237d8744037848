"""The error of the clusters' `Integrals`, and spending nodes to reduce it.

The error is measured at a set of probe populations: for the series, by its last terms and by the rule
one level coarser; for a table, by the lens model itself under the rule one level finer.

Summed over clusters, these give the error e in the log posterior at each probe. To first order, e
moves the mean of any quantity by its covariance with e, which is at most sd(e) posterior sd. So
sd(e), over probes drawn from the posterior, bounds the shift of every parameter at once.
"""

import torch
from torch import Tensor

from pyhier.model.chunks import each_chunk
from pyhier.model.gaussian import total
from pyhier.model.integrals import FIRST_LEVEL, Integrals
from pyhier.model.population import Populations
from pyhier.model.rules import FINEST, rule
from pyhier.model.series import log_ratio

_MOST_ROUNDS = 40
_SHARED_ERROR, _CONVERGING = 0.2, 0.005
# Tables for so large a share and number of clusters make each draw several times slower. They are not worth
# the last of the tolerance, and otherwise a longer series comes first.
_MANY, _FEW, _NEAR_ENOUGH = 0.03, 60, 1.35
_COSTLY = 500  # clusters; for fewer, tables are cheap, and safer in the posterior's long tails
_MOST_TO_ABANDON = 5000  # clusters, for which tables can replace the series
_TABLE_BUDGET = 1_500_000  # nodes of all tabled clusters together: about 5 ms a draw, and up to 1 GB


def _spread(errors: Tensor) -> Tensor:
    return errors.std(-1).nan_to_num(1e3, 1e3).clamp(max=1e3)


class MarginalLikelihood(Integrals):
    """`Integrals` that can refine themselves."""

    def _series_errors(self, probes: Populations) -> tuple[Tensor, Tensor]:
        """From the rule and from truncation: the summed error, (2, P), and each cluster's spread, (2, N)."""
        coefficients, first = self._coefficients(probes), slice(0, self._series.last_terms.start)

        def work(rows: slice) -> tuple[Tensor, Tensor]:
            value, group = self._log_ratio(rows, coefficients), self._group[rows]
            coarser = log_ratio(self._coarse[rows], group, coefficients)
            shorter = log_ratio(self._averages[rows, first], group, coefficients[..., first])
            # Where both series have turned negative they agree, but are wrong.
            errors = torch.stack([value - coarser, value - shorter + value * (value < -10)])
            return errors.sum(1).double(), _spread(errors)

        sums, spreads = zip(*each_chunk(work, len(self.level), 2 * probes.count, self.device), strict=True)
        return total(sums), torch.cat(spreads, 1)

    def _assess(self, probes: Populations, exact: dict[int, Tensor]) -> tuple[float, Tensor, Tensor]:
        """The bound on the shift; its parts from the rule, truncation and tables; and each cluster's, (3, N).

        ``exact`` remembers `integrate` for the tables of each level, whose newest clusters come last.
        """
        summed = torch.zeros(3, probes.count, dtype=torch.float64, device=self.device)
        spread = summed.new_zeros(3, len(self.level))
        if self._uses_series:
            summed[:2], spread[:2] = self._series_errors(probes)
        for level, group in self._tables.items():
            known = exact.setdefault(level, summed[:0])
            if len(fresh := group.cluster[len(known) :]):
                exact[level] = torch.cat([known, self.integrate(fresh, probes, level + 1)])
        if self._tables:
            errors = self._read_tables(probes.to(self.device))[0] - torch.cat(
                [exact[k] for k in self._tables]
            )
            summed[2], spread[2, self._tabled] = errors.sum(0), _spread(errors)
        if self._closed.selection:
            summed[0] += self._closed.selection.error(probes)
        summed = self.team.sum(summed)
        if self.likelihood.mixed:
            # The series' two differences are the errors of the coarser rule and the shorter series. What all
            # clusters share of them is smooth, and falls 8 to 12 times with the next step. A finer rule
            # costs too much here to spend on that, so a fifth of it counts. The offsets' own errors count
            # in full, and so does any series whose last terms are not small.
            large = torch.stack([spread[0], spread[1] * (spread[1] > _CONVERGING)])
            own = self.team.sum(large.square().sum(1)).sqrt()
            summed[:2] *= (own / _spread(summed[:2]).clamp(min=1e-12)).clamp(_SHARED_ERROR, 1)[:, None]
        parts = _spread(summed)
        # Parts that happen to cancel are no evidence of accuracy.
        return float(torch.maximum(_spread(summed.sum(0)), parts.norm())), parts, spread

    def error(self, probes: Populations) -> float:
        """The most that quadrature moves any posterior mean, in sd, for probes drawn from the posterior."""
        return self._assess(probes, {})[0]

    def refine(self, probes: Populations, tolerance: float) -> float:
        """Spend nodes on the worst clusters until the `error` is under ``tolerance``, and return it.

        It gives up, with a larger error, where the finest rule or the budget for tables is not enough.
        """
        exact: dict[int, Tensor] = {}
        mixed = self.likelihood.mixed  # each level then has more offsets too, and costs three times as much
        if self._closed.selection:
            self._closed.selection.refine(probes, tolerance / 5 / self.team.size)
        for round_ in range(_MOST_ROUNDS + 1):
            error, parts, spread = self._assess(probes, exact)
            if error < tolerance * (_NEAR_ENOUGH if mixed else 1) or round_ == _MOST_ROUNDS:
                break
            can_rise = self.level < min(FINEST[self.likelihood.dimensions], 6 if mixed else 99)
            spread[0] *= can_rise
            spread[2] *= can_rise
            first, second, third = self.team.sum(torch.stack([(spread**k).sum(1) for k in (1, 2, 3)]))
            # A part that is small in total is left alone, however large its clusters' own errors.
            open_ = (parts > (parts.max() / 3).clamp(min=tolerance / 2)) & (first > parts / 4)
            # A finer rule costs less than a table, and with offsets a hundred times less.
            open_[1] &= (parts[1] > (parts[0] / 1.5).clamp(min=1.3 * tolerance * mixed)) | ~open_[0]
            if self._tabled_nodes() > _TABLE_BUDGET + 2 * self._count:
                open_[1:] = False
            if not open_.any():
                break
            # Errors that add up are spread over many clusters. Independent ones are mostly in the worst few.
            worst = torch.where(parts > 1.5 * second.sqrt(), second / first / 2, third / second / 4)
            worst[1:] *= 3 if mixed else 1
            rises, leaves, sharpens = open_[:, None] & (spread > worst[:, None])
            many = max(_MANY * self._count, _FEW) / (4 if mixed else 1)
            if (mixed or self._count >= _COSTLY) and self.team.count(int(leaves.sum())) > many:
                if error < _NEAR_ENOUGH * tolerance:
                    leaves &= False
                elif self._lengthen():
                    continue
                elif not mixed and self._count <= _MOST_TO_ABANDON and self._mostly_leaves(leaves):
                    leaves, self._uses_series = self.on_series.clone(), False
            changed = rises | leaves | sharpens
            if not self.team.count(int(changed.sum())):
                break
            self.on_series &= ~leaves
            self.level += (rises & ~leaves) | sharpens
            self.level[leaves] = FIRST_LEVEL + (self._series.design.order > 2)
            exact = {level: exact[level][~changed[group.cluster]] for level, group in self._tables.items()}
            self._rebuild(changed, probes)
        if round_:
            self._measure_last_terms()
        return error

    def _mostly_leaves(self, leaves: Tensor) -> bool:
        """If so the series has failed as a whole, and the rest would follow at the next draws."""
        return 2 * self.team.count(int((self.on_series & ~leaves).sum())) < self._count

    def _tabled_nodes(self) -> int:
        sizes = {
            level: rule(level, self.likelihood.dimensions, self.device).size
            * (1 + group.values.shape[1] // 4)
            for level, group in self._tables.items()
        }
        return self.team.count(
            sum(len(group.cluster) * sizes[level] for level, group in self._tables.items())
        )
