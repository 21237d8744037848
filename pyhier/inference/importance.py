"""Importance sampling: weigh draws of a proposal by posterior / proposal, until they are enough.

The weights correct whatever the guide has wrong, and their tail says whether they can be trusted to.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.inference.marginal_model import MarginalModel
from pyhier.inference.proposal import Proposal
from pyhier.inference.weights import smooth
from pyhier.runtime.context import RunContext

PILOT = 1200
_BATCH = 32_768
MOST_DRAWS_PER_ESS = 50  # the budget: a proposal that needs more is no good


class Sample(NamedTuple):
    """Draws from one proposal."""

    u: Tensor
    log_density: Tensor
    log_ratio: Tensor
    cost: Tensor  # about how many ns each took

    def join(self, other: "Sample") -> "Sample":
        return Sample(*(torch.cat(pair) for pair in zip(self, other, strict=True)))


class ImportanceSampler:
    """The draws of one proposal so far, which begin with a pilot. ``name`` sets their random streams.

    Attributes
    ----------
    ess
        The smallest effective sample size of any reported parameter.
    """

    def __init__(
        self, model: MarginalModel, proposal: Proposal, context: RunContext, name: str, pilot: int = PILOT
    ) -> None:
        self.proposal, self._model, self._context, self._name = proposal, model, context, name
        self._rounds = 0
        self.sample = self._draw(pilot)
        self._parameters = self._reported(self.sample)
        self._assess()

    def _draw(self, count: int) -> Sample:
        processes = self._context.processes

        @torch.no_grad()
        def work() -> tuple[Tensor, ...]:
            parts = []
            for start in range(0, count, _BATCH):
                u = self.proposal.sample(min(_BATCH, count - start))
                # Unlike machines can fit unlike proposals, so all take the first one's draws.
                u, log_proposal = processes.deal([(u, self.proposal.log_prob(u))] * processes.size)
                parts.append((u, *self._model.weigh(u, log_proposal)))
                self._context.report("Importance sampling", (start + len(u)) / count)
            return tuple(torch.cat(column) for column in zip(*parts, strict=True))

        self._rounds += 1
        return Sample(*self._context.step(f"{self._name}-{self._rounds}", work))

    def _reported(self, sample: Sample) -> Tensor:
        batches = map(self._model.population.parameters, sample.u.split(_BATCH))
        return torch.cat(list(batches)).nan_to_num(0, 0, 0)

    def _assess(self) -> None:
        population, self.weights = self._model.population, smooth(self.sample.log_ratio)
        mean, sd, ess = self.weights.moments(self._parameters)
        self.ess = float(ess.min())
        scalars = {"importance/pareto_k": self.weights.pareto_k, "importance/ess": self.ess}
        for kind, values in (("mean", mean), ("sd", sd)):
            scalars |= {f"{kind}/{n}": x for n, x in zip(population.names, values.tolist(), strict=True)}
        self._context.report("Importance sampling", None, scalars)

    @property
    def efficiency(self) -> float:
        return self.ess / len(self.sample.u)

    def draw_more(self, ess: int) -> bool:
        """Take one step towards this ESS for every parameter, unless it or the budget is reached.

        A step at most triples the sample, so that a poor proposal shows before much is spent on it.
        """
        done, budget = len(self.sample.u), MOST_DRAWS_PER_ESS * max(ess, 1000)
        if self.ess >= ess or done >= budget:
            return False
        wanted = min(max(1.02 * (ess - self.ess) / self.efficiency, done / 50), 2 * done, budget - done)
        # In round numbers, so that any number of processes makes the same draws.
        more = self._draw(256 * math.ceil(wanted / 256))
        self.sample = self.sample.join(more)
        self._parameters = torch.cat([self._parameters, self._reported(more)])
        self._assess()
        return True
