"""The default route: integrate the clusters out, and infer the population alone.

1. `MarginalModel` finds the mode, and makes the integrals precise about it.
2. Pyro's SVI fits a full-rank guide, and a flow on top of it if a pilot run shows that one is needed.
3. Importance sampling corrects and checks that, or NUTS samples in its coordinates.
4. The integrals' error is measured again at the final draws. If it is too large, they are refined there,
   and the draws are made afresh.
"""

from functools import partial, reduce

import torch
from torch import Tensor

from pyhier.config import Config
from pyhier.inference import checks, cross_validation, flow, nuts
from pyhier.inference.estimate import Draws, Estimate, summarise_guide
from pyhier.inference.flow import Flow
from pyhier.inference.herding import representatives
from pyhier.inference.importance import PILOT, ImportanceSampler, Sample
from pyhier.inference.marginal_model import PROBES, MarginalModel
from pyhier.inference.optimisers import GradientDescent
from pyhier.inference.posterior import Check
from pyhier.inference.proposal import Proposal
from pyhier.inference.skewed_guide import SkewedGuide
from pyhier.inference.svi import Schedule, fit_guide
from pyhier.inference.tails import Tail, find_tails
from pyhier.inference.weights import PARETO_K_LIMIT
from pyhier.marginal import cluster_posteriors
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.placement import look_again
from pyhier.population.population import Population
from pyhier.runtime import compiling
from pyhier.runtime.context import RunContext

_MOST_ROUNDS = 4  # of drawing afresh, after a finer quadrature
_MOST_FLOWS, _MOST_TRAINING_DRAWS = 6, 20_000  # fits of the flow, and draws for it from each proposal
_NUTS_PILOT_ESS = 300  # of the draws that set its coordinates
_GUIDE_DRAWS = 400  # for the Pareto k of the uncorrected guide
_LARGE = 30_000  # clusters beyond which the posterior is so nearly Gaussian that few particles serve
_NUTS_ESS_TO_COMPILE, _PAPERS_SIZE = 300, 9  # with more parameters, even the warm-up repays a compile


def _run_nuts(
    model: MarginalModel, pilot: Draws, config: Config, context: RunContext, name: str
) -> nuts.Chains:
    population, device = model.population, model.marginal.clusters.device
    alone = context.processes.size == 1 and device.type == "cpu"
    slow = config.ess >= _NUTS_ESS_TO_COMPILE or population.size > _PAPERS_SIZE
    wanted = slow and len(model.marginal.clusters) < _LARGE if config.compile == "auto" else config.compile
    compiled = wanted and alone and model.marginal.traceable and compiling.can_compile(device)
    traceable = partial(model.log_density, mode="traceable") if compiled else None
    plan = nuts.Plan(150, (0.8, 0.95, 0.99), adapt_mass=False, traceable=traceable, parallel=alone)
    return nuts.sample(
        partial(model.log_density, mode="sampling"),
        SkewedGuide.of_draws(pilot.u[0]),
        population,
        config.nuts,
        plan,
        config.ess,
        context,
        name,
    )


class _Sampling:
    """Importance sampling from the guide, which moves on to a flow whenever that is needed or would pay."""

    def __init__(self, model: MarginalModel, guide: SkewedGuide, context: RunContext) -> None:
        self._model, self._context, self._pilots, self._flows = model, context, 0, 0
        self._tails = [
            Tail(*tail) for tail in context.step("tails", lambda: list(map(tuple, find_tails(model, guide))))
        ]
        self._approximation: SkewedGuide | Flow = guide
        self._history: list[Sample] = []
        self._efficiency_before: float | None = None  # the last fit of the flow
        self.restart()

    def restart(self) -> None:
        """Drop the draws so far, and make a pilot. Each further fit of the flow gets a larger one."""
        self._pilots += 1
        pilot = PILOT * min(2 ** max(self._flows - 1, 0), 8)
        proposal = Proposal(self._approximation, self._tails)
        self.sampler = ImportanceSampler(
            self._model, proposal, self._context, f"importance{self._pilots}", pilot
        )

    def _fit_flow(self) -> None:
        self._flows, self._efficiency_before = self._flows + 1, self.sampler.efficiency
        self._history.append(Sample(*(field[:_MOST_TRAINING_DRAWS] for field in self.sampler.sample)))
        earlier = reduce(Sample.join, self._history)
        self._approximation = flow.fit_flow(self._approximation, earlier, self._context, f"flow{self._flows}")
        self.restart()

    def run(self, ess: int) -> Draws:
        """Draw until every parameter has this ESS with light tails, or the budget is spent."""
        while True:  # each turn spends one of the flows or some of the draws
            can_improve = self._flows < _MOST_FLOWS
            if can_improve and flow.would_pay(self.sampler, ess, self._efficiency_before):
                self._fit_flow()
            elif not self.sampler.draw_more(ess):
                if not can_improve or (
                    self.sampler.weights.pareto_k <= PARETO_K_LIMIT and self.sampler.ess >= ess
                ):
                    return self.draws()
                self._fit_flow()

    def draws(self) -> Draws:
        sample = self.sampler.sample
        return Draws.of_weights(sample.u, sample.log_density, self.sampler.weights, self._model.population)


def _sample(
    model: MarginalModel, guide: SkewedGuide, converged: bool, config: Config, context: RunContext
) -> tuple[Draws, dict[str, Check], float]:
    """The posterior's draws, the sampler's checks, and the quadrature's error at those draws."""
    tolerance, sampling = config.quadrature.tolerance, _Sampling(model, guide, context)
    # Before a long run, make sure on the pilot that it will not have to be repeated.
    if config.method == "nuts" or config.ess > len(sampling.sampler.sample.u):
        pilot = sampling.draws()
        if model.error(pilot.thinned(2 * PROBES)) > 0.8 * tolerance:
            model.refine(pilot.thinned(2 * PROBES))
            sampling.restart()

    stuck = False  # whether refinement has run out of steps or budget
    for round_ in range(_MOST_ROUNDS):
        if config.method == "nuts":
            chains = _run_nuts(model, sampling.run(_NUTS_PILOT_ESS), config, context, f"nuts{round_}")
            draws, verdict = Draws.of_chains(chains, model.population), chains.checks
        else:
            draws = sampling.run(config.ess)
            sampler = sampling.sampler
            verdict = checks.of_importance(
                sampler.weights.pareto_k, sampler.ess, config.ess, converged, sampled=False
            )
        error = model.error(draws.thinned(PROBES))
        if error <= tolerance or stuck or round_ == _MOST_ROUNDS - 1:
            break
        # Three times as many, evenly spaced, include the draws at which the check failed.
        stuck = model.refine(draws.thinned(3 * PROBES)) > tolerance
        sampling.restart()
    return draws, verdict, error


def fit_integrated(
    clusters: Clusters, population: Population, config: Config, context: RunContext
) -> Estimate:
    """The posterior of a population by SVI and importance sampling, or by NUTS, and that of its clusters."""
    processes, tolerance = context.processes, config.quadrature.tolerance
    count = processes.count(len(clusters))
    # A draw of NUTS takes several gradients, and each costs three densities.
    expected_draws = 3000 + config.ess * (2 if config.method == "svi" else 30)
    model = MarginalModel(clusters, population, tolerance, expected_draws, context)
    schedule = Schedule(
        GradientDescent, 32 if count < _LARGE else 8, rate=0.4, window=6, halvings=3, most_steps=400
    )
    fitted = context.step("guide", lambda: fit_guide(model, model.laplace, schedule, context))
    guide = SkewedGuide(*fitted["guide"])
    draws, verdict, error = _sample(model, guide, fitted["converged"], config, context)

    def weigh_the_guide() -> Tensor:
        u = guide.sample(_GUIDE_DRAWS)
        return model.weigh(u, guide.log_prob(u))[1]

    ratios = context.step("guide-check", weigh_the_guide)

    context.report("Summarising the clusters")
    few = population.at(representatives(population, draws.thinned(4000), cluster_posteriors.draws_for(count)))
    placement, missed = look_again(clusters, few.average().to(clusters.device), model.marginal.placement)
    table, fewest = cluster_posteriors.summarise(clusters, placement, few, count)
    each = model.marginal.of_clusters(population.at(draws.thinned(cross_validation.draws_for(count))))
    names = [*cluster_posteriors.columns(clusters), *cross_validation.COLUMNS]
    columns: dict[str, Tensor] = dict(
        zip(names, [*table, *cross_validation.leave_one_out(each).T], strict=True)
    )

    # Each parameter's sd at the mode with the others held. The posterior's is hardly ever less.
    narrowest = torch.cholesky_inverse(model.laplace.root).diagonal().rsqrt()
    verdict |= checks.of_width(float((draws.thinned(4000).std(0) / narrowest).min()))
    verdict |= checks.of_quadrature(
        error, tolerance, min(processes.gather(fewest)), max(processes.gather(missed))
    )
    summary = summarise_guide(guide, population, ratios, fitted["elbo"])
    return Estimate(draws, columns, placement, verdict, summary, model.marginal.census())
