"""The error of the marginal likelihood, and the one loop that reduces it.

Each integrator measures its error in every ln Z_i at P *probes*, which are draws of the posterior. Summed
over clusters, they give the error e of the log posterior at each probe. To first order, e moves the mean of
any quantity by its covariance with e, which is at most sd(e) posterior sd. So sd(e) over the probes bounds
the shift of every parameter at once. It is what a fit reports as its ``quadrature_error``.

Each error comes with remedies and their costs. `refine` takes the step that removes most error for its
cost, until the error passes or the budget is spent. Costs are estimates in ns, never clock times, so the
steps are the same on every machine.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.runtime.processes import ProcessGroup

MOST_STEPS = 30
_RANKS = 24  # the clusters' errors are sorted into so many ranks, each sqrt(2) smaller than the one before
_HUGE = 1e3  # stands for an error that is not finite


class Remedy(NamedTuple):
    """A way to reduce an error. Its cost is negative if it makes the whole fit faster."""

    name: str
    cost: Tensor  # (n,) if clusters can take it singly, infinite for those that cannot; () if all must
    take: Callable[[Tensor], None]  # given flags for the clusters
    keeps: Tensor | float = 0.0  # the share of the error that it leaves, or that of each cluster's, (n, 1)


class Error(NamedTuple):
    """One cause of error in the ln Z_i of n clusters."""

    cause: str
    by_cluster: Tensor  # (n, P)
    remedies: Sequence[Remedy]


class Step(NamedTuple):
    """A remedy for some clusters."""

    name: str
    cause: str
    removes: float  # of the square of the error
    cost: float
    take: Callable[[Tensor], None]
    clusters: Callable[[], Tensor]  # makes the flags to take it for


class Assessment(NamedTuple):
    error: float  # in posterior sd
    causes: dict[str, float]
    steps: list[Step]


class Goal(NamedTuple):
    """The error is brought to what is ``needed`` at any cost, and on to what is ``wanted`` cheaply."""

    needed: float
    wanted: float
    cheap: float  # ns, for one step
    overhead: float  # ns to measure the error again, which every step bears


class _Summed(NamedTuple):
    """The errors of n clusters at P probes."""

    by_cluster: Tensor  # (n, P), finite
    variance: Tensor  # (n,), of each over the probes
    whole: Tensor  # (P + 1,): over all processes, the sum at each probe, and then that of the variances

    @classmethod
    def of(cls, errors: Tensor, processes: ProcessGroup) -> "_Summed":
        if not errors.sum().isfinite():
            errors = errors.nan_to_num(_HUGE, _HUGE, -_HUGE)
        count = errors.shape[1]
        variance = ((errors.norm(dim=1) ** 2 - errors.sum(1) ** 2 / count) / (count - 1)).clamp(min=0)
        return cls(errors, variance, processes.sum(torch.cat([errors.sum(0), variance.sum()[None]]).double()))


def _size(sums: Tensor) -> Tensor:
    """The sd of a summed error. Errors that happen to cancel count as if they were independent."""
    return torch.maximum(sums[..., :-1].std(-1), sums[..., -1].clamp(min=0).sqrt())


def extrapolate(last: Tensor, before: Tensor, processes: ProcessGroup) -> tuple[Tensor, Tensor]:
    """What remains after two refinements that changed each ln Z_i by ``before`` and then by ``last``, (n, P).

    If each change is r times the one before, all further ones add up to r / (1 - r) times the last. Here r
    is the cluster's own ratio or the whole sample's, whichever is worse. From r = 1/2 the last change counts
    in full. Returns the remainder and r, (n, 1).
    """
    later, earlier = _Summed.of(last, processes), _Summed.of(before, processes)
    overall = _size(later.whole) / _size(earlier.whole)
    own = (later.variance / earlier.variance).sqrt()[:, None]
    ratio = torch.fmax(own, overall.to(own.dtype)).nan_to_num(0).clamp(max=1)
    return last * (ratio / (1 - ratio)).clamp(max=1), ratio


def _steps(error: Error, summed: _Summed, processes: ProcessGroup) -> Iterable[Step]:
    """Each remedy for all clusters, or for ever more of the worst, or for those where it saves time."""
    errors, variance, whole = summed
    before, largest = (
        float(_size(whole)) ** 2,
        max(processes.gather(float(variance.max()) if len(variance) else 0.0)),
    )
    rank = (largest / variance).log2().nan_to_num(_RANKS, _RANKS).clamp(0, _RANKS - 1).long()
    for name, cost, take, keeps in error.remedies:
        step = partial(Step, name, error.cause)
        if not cost.ndim:
            left = float(_size(_Summed.of(errors * keeps, processes).whole))
            yield step(before - left**2, float(processes.sum(cost)), take, lambda: rank >= 0)
            continue
        saving = float(processes.sum(cost.clamp(max=0).sum()))
        yield step(0.0, saving, take, partial(cost.lt, 0))

        own_rank = rank.masked_fill(~cost.isfinite(), _RANKS)
        at_probes, of_variances, costs = (
            values.new_zeros(_RANKS + 1, *values.shape[1:]).index_add_(0, own_rank, values)[:-1].double()
            for values in (errors, variance, cost)
        )
        by_rank = processes.sum(torch.column_stack([at_probes, of_variances]))
        remaining = _size(whole - by_rank.cumsum(0)).tolist()
        for k, spent in enumerate(processes.sum(costs).cumsum(0).tolist()):
            yield step(before - remaining[k] ** 2, spent, take, partial(own_rank.le, k))


def assess(errors: Iterable[Error], processes: ProcessGroup) -> Assessment:
    """The bound on the shift of every posterior mean, in sd, with its causes and the steps that are open."""
    totals = {}
    steps: list[Step] = []
    for error in errors:
        summed = _Summed.of(error.by_cluster, processes)
        totals[error.cause] = summed.whole
        steps += _steps(error, summed, processes)
    causes = {cause: float(_size(total)) for cause, total in totals.items()}
    together = float(_size(torch.stack(list(totals.values())).sum(0)))
    return Assessment(max(together, sum(size**2 for size in causes.values()) ** 0.5), causes, steps)


def _best_step(found: Assessment, goal: Goal, budget: float) -> Step | None:
    """Any step that pays for itself; or else, while the error is too large, the best value for its cost."""
    overhead, cheapest = goal.overhead, min(found.steps, key=lambda step: step.cost, default=None)
    if cheapest is not None and cheapest.cost < -overhead:
        return cheapest
    most = budget if found.error > goal.needed else min(budget, goal.cheap)
    useful = [s for s in found.steps if s.cost + overhead < most and s.removes > found.error**2 / 100]
    if found.error <= goal.wanted or not useful:
        return None
    # A small cause is left alone until the large ones, which must come down anyway, have done so.
    largest = max(found.causes[step.cause] for step in useful)
    useful = [step for step in useful if found.causes[step.cause] > 0.7 * largest]
    # Aim a little under what is wanted, and give no credit for going further.
    excess = found.error**2 - (0.8 * goal.wanted) ** 2
    return max(useful, key=lambda step: min(step.removes, excess) / (max(step.cost, 0) + overhead))


def refine(
    measure: Callable[[], Assessment],
    goal: Goal,
    budget: float,
    report: Callable[[Assessment, Step | None], None],
) -> tuple[Assessment, float]:
    """Take steps until the goal is met, or no useful step fits in the budget.

    Returns the last assessment and what is left of the budget.
    """
    for taken in range(MOST_STEPS + 1):
        found = measure()
        step = None if taken == MOST_STEPS else _best_step(found, goal, budget)
        report(found, step)
        if step is None:
            break
        step.take(step.clusters())
        budget -= max(step.cost, 0) + goal.overhead
    return found, budget
