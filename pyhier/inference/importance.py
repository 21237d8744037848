"""Correct a guide by importance sampling, until every parameter has the effective sample size asked for."""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.inference.flow import Flow
from pyhier.inference.job import Job, seeded
from pyhier.inference.proposal import Proposal, adapt
from pyhier.inference.weights import PARETO_K_LIMIT, Weights, smooth
from pyhier.model.population import Population

# The log density of draws, given their log density under the proposal, which tells the draws that matter.
CheckedDensity = Callable[[Tensor, Tensor], Tensor]

_PILOT = 1200
_GOOD_EFFICIENCY = (0.6, 0.85, 0.35)  # usually; for a long run; for a flow, which is slow to refit
_POOR_EFFICIENCY = 0.25
_LIGHT_TAIL = 0.55  # a pilot's Pareto k that leaves the whole run a margin
_MOST_FOR_MIXTURE = 9  # parameters; beyond them, a pilot has too few draws to fit a mixture
_PATIENCE = 3  # poor mixtures before a flow is tried
_LONG_RUN = 100_000  # an ESS that repays tuning for the last few per cent
_MOST_ADAPTATIONS = 12
_BATCH = 8192
_LOWEST_EFFICIENCY = 0.02  # below this, more draws are no cure


class Sample(NamedTuple):
    """Draws from one proposal."""

    u: Tensor
    log_density: Tensor
    log_ratio: Tensor

    def join(self, other: "Sample") -> "Sample":
        return Sample(*(torch.cat(pair) for pair in zip(self, other, strict=True)))

    def weights(self) -> Weights:
        return smooth(self.log_ratio)


class ImportanceSampler:
    """A proposal and the draws made from it.

    ``floor`` is the least sd of a proposal, and ``name`` sets the random streams and the checkpoints.
    """

    def __init__(
        self,
        log_density: CheckedDensity,
        proposal: Proposal | Flow,
        floor: Tensor,
        population: Population,
        job: Job,
        name: str,
    ) -> None:
        self.proposal, self._floor = proposal, floor
        self._log_density, self._population, self._job, self._name = log_density, population, job, name
        self._steps, self._wide = 0, population.size > _MOST_FOR_MIXTURE
        self._history: list[Sample] = []
        self._restart(_PILOT)

    def _next_name(self) -> str:
        self._steps += 1
        return f"{self._name}-{self._steps}"

    def _draw(self, count: int) -> Sample:
        @torch.no_grad()
        def work() -> tuple[Tensor, ...]:
            parts = []
            for start in range(0, count, _BATCH):
                u = self.proposal.sample(min(_BATCH, count - start))
                # Unlike machines can fit unlike proposals, so all take the first one's draws.
                u, log_proposal = self._job.team.deal([(u, self.proposal.log_prob(u))] * self._job.team.size)
                log_density = self._log_density(u, log_proposal)
                parts.append((u, log_density, log_density - log_proposal))
                self._job.report("Importance sampling", (start + len(u)) / count)
            return tuple(torch.cat(column) for column in zip(*parts, strict=True))

        return Sample(*self._job.step(self._next_name(), work))

    def _restart(self, count: int) -> None:
        self._take(self._draw(count))

    def _take(self, sample: Sample) -> None:
        self.sample, self.weights = sample, sample.weights()
        mean, sd, ess = self.weights.moments(self._population.parameters(sample.u).nan_to_num(0, 0, 0))
        self.ess = float(ess.min())
        scalars = {"importance/pareto_k": self.weights.pareto_k, "importance/ess": self.ess}
        for kind, values in (("mean", mean), ("sd", sd)):
            scalars |= {
                f"{kind}/{n}": x for n, x in zip(self._population.names, values.tolist(), strict=True)
            }
        self._job.report("Importance sampling", None, scalars)

    @property
    def efficiency(self) -> float:
        return self.ess / len(self.sample.u)

    def _adapt(self, count: int, *, curved: bool = False) -> None:
        """Refit the proposal: as a mixture until the posterior seems ``curved``, and then as a flow."""
        self._history.append(latest := Sample(*(field[:20_000] for field in self.sample)))
        with seeded(self._job.seed, self._next_name()):
            if curved and isinstance(self.proposal, Proposal):
                self.proposal = Flow(self.proposal.loc[-1], self.proposal.root[-1])
            if isinstance(self.proposal, Flow):
                self.proposal.fit(*reduce(Sample.join, self._history))
            else:
                self.proposal = adapt(latest.u, self.weights.values[:20_000], self._floor)
        self._restart(count)

    def tune(self, ess: int, mend: Callable[[], bool]) -> None:
        """Adapt the proposal while that pays. A larger target repays a larger pilot.

        Poor weights may be the density's fault. ``mend`` then refines it, and says whether it had to.
        """
        long = ess >= _LONG_RUN
        for round_ in range(_MOST_ADAPTATIONS):
            before, flows = self.efficiency, isinstance(self.proposal, Flow)
            if before > _GOOD_EFFICIENCY[1 if long else 2 * flows] and self.weights.pareto_k < _LIGHT_TAIL:
                break
            count = min(_PILOT * 2 ** (round_ + 1), max(2 * _PILOT, ess // 4), 20_000)
            curved = flows or self._wide or (round_ >= _PATIENCE and before < _POOR_EFFICIENCY)
            if curved and self.weights.pareto_k < _LIGHT_TAIL and 0 < ess < 3 * count * before:
                break  # drawing the rest costs less than fitting a flow
            mended = curved and mend()
            self._adapt(count, curved=curved)
            if mended:
                self._history.clear()
            stalled = round_ and self.efficiency < (1.02 if long else 1.1) * before
            usable = min(before, self.efficiency) > _POOR_EFFICIENCY and self.weights.pareto_k < _LIGHT_TAIL
            if stalled and usable:
                break

    def run(self, ess: int) -> None:
        """Draw until the ESS is reached. If that shows a heavy tail, adapt to it and start again."""
        for attempt in range(4):
            if attempt:
                self._adapt(2 * _PILOT, curved=self._wide or attempt > 1)
            while self.ess < ess and self.efficiency > _LOWEST_EFFICIENCY:
                # In round numbers, so that any number of processes makes the same draws.
                missing = 256 * math.ceil(1.02 * (ess - self.ess) / self.efficiency / 256)
                self._take(self.sample.join(self._draw(min(missing, max(10 * len(self.sample.u), 100_000)))))
                if (
                    attempt < 3
                    and self.weights.pareto_k > PARETO_K_LIMIT
                    and self.efficiency < _POOR_EFFICIENCY
                ):
                    break
            if self.ess >= ess and self.weights.pareto_k < PARETO_K_LIMIT:
                break
