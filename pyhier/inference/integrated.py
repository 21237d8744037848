"""The default route: integrate the clusters out, and infer the population alone.

1. `MarginalModel` finds the mode, and makes the integrals precise about it.
2. Pyro's SVI fits a Gaussian guide, and a flow on top of it if a pilot run shows that one is needed.
3. Importance sampling corrects and checks that, or NUTS samples in its coordinates.
4. The integrals' error is measured again at the final draws. If it is too large, they are refined there,
   and the draws are made afresh.
"""

from functools import partial

import torch
from torch import Tensor

from pyhier.config import Config
from pyhier.inference import checks, cross_validation, flow, nuts
from pyhier.inference.estimate import Draws, Estimate, summarise_guide, try_guide
from pyhier.inference.flow import Flow
from pyhier.inference.guide import Guide
from pyhier.inference.herding import representatives
from pyhier.inference.importance import ImportanceSampler
from pyhier.inference.marginal_model import PROBES, MarginalModel
from pyhier.inference.optimisers import GradientDescent
from pyhier.inference.posterior import Check
from pyhier.inference.proposal import Proposal, Tail, find_tails
from pyhier.inference.svi import Schedule, fit_guide
from pyhier.inference.warp import Warp
from pyhier.inference.weights import PARETO_K_LIMIT
from pyhier.marginal import cluster_posteriors
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.placement import look_again
from pyhier.population.population import Population
from pyhier.runtime import compiling
from pyhier.runtime.context import RunContext

_MOST_ROUNDS = 4  # of drawing afresh, after a finer quadrature or a better flow
_GUIDE_DRAWS = 400  # for the Pareto k of the uncorrected guide
_LARGE = 30_000  # clusters beyond which the posterior is so nearly Gaussian that few particles serve
_NUTS_ESS_TO_COMPILE, _PAPERS_SIZE = 300, 9  # with more parameters, even the warm-up repays a compile


def _weighted_draws(sampler: ImportanceSampler, population: Population) -> Draws:
    return Draws.of_weights(sampler.sample.u, sampler.sample.log_density, sampler.weights, population)


def _run_nuts(
    model: MarginalModel, pilot: Draws, config: Config, context: RunContext, name: str
) -> nuts.Chains:
    population, device = model.population, model.marginal.clusters.device
    alone = context.processes.size == 1 and device.type == "cpu"
    slow = config.ess >= _NUTS_ESS_TO_COMPILE or population.size > _PAPERS_SIZE
    wanted = slow and len(model.marginal.clusters) < _LARGE if config.compile == "auto" else config.compile
    compiled = wanted and alone and model.marginal.traceable and compiling.can_compile(device)
    traceable = partial(model.log_density, hand_over=False) if compiled else None
    plan = nuts.Plan(150, (0.8, 0.95, 0.99), adapt_mass=False, traceable=traceable, parallel=alone)
    return nuts.sample(
        model.log_density, Warp.fitted(pilot.u[0]), population, config.nuts, plan, config.ess, context, name
    )


def _sample(
    model: MarginalModel, guide: Guide, converged: bool, config: Config, context: RunContext
) -> tuple[Draws, dict[str, Check], float]:
    """The posterior's draws, the sampler's checks, and the quadrature's error at those draws."""
    population, tolerance = model.population, config.quadrature.tolerance
    tails = [
        Tail(*tail) for tail in context.step("tails", lambda: list(map(tuple, find_tails(model, guide))))
    ]
    approximation: Guide | Flow = guide
    wanted = config.ess if config.method == "svi" else 0
    stuck = False  # whether refinement has run out of steps or budget

    for round_ in range(_MOST_ROUNDS):
        last = round_ == _MOST_ROUNDS - 1
        sampler = ImportanceSampler(model, Proposal(approximation, tails), context, f"importance{round_}")
        if not last and flow.would_pay(sampler, wanted, model.marginal.draw_cost()):
            approximation = flow.fit_flow(model, approximation, context, f"flow{round_}")
            sampler = ImportanceSampler(
                model, Proposal(approximation, tails), context, f"flow-importance{round_}"
            )
        draws = _weighted_draws(sampler, population)

        # Before a long run, make sure on the pilot that it will not have to be repeated.
        long = config.method == "nuts" or config.ess > 10 * sampler.ess
        if long and not (last or stuck) and model.error(draws.thinned(PROBES)) > 0.8 * tolerance:
            stuck = model.refine(draws.thinned(3 * PROBES)) > tolerance
            sampler = ImportanceSampler(model, sampler.proposal, context, f"refined-importance{round_}")

        heavy_tail = False
        if config.method == "nuts":
            chains = _run_nuts(model, draws, config, context, f"nuts{round_}")
            draws, verdict = Draws.of_chains(chains, population), chains.checks
        else:
            sampler.run(config.ess, give_up=not last)
            draws, k = _weighted_draws(sampler, population), sampler.weights.pareto_k
            verdict = checks.of_importance(k, sampler.ess, config.ess, converged, sampled=False)
            heavy_tail = k > PARETO_K_LIMIT or sampler.ess < config.ess

        error = model.error(draws.thinned(PROBES))
        if last or not (heavy_tail or (error > tolerance and not stuck)):
            break
        if error > tolerance and not stuck:
            # Three times as many, evenly spaced, include the draws at which the check failed.
            stuck = model.refine(draws.thinned(3 * PROBES)) > tolerance
        if heavy_tail:
            approximation = flow.fit_flow(model, approximation, context, f"flow-again{round_}")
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
        GradientDescent, 32 if count < _LARGE else 8, rate=0.4, window=8, halvings=3, most_steps=400
    )
    fitted = context.step("guide", lambda: fit_guide(model, model.laplace, schedule, context))
    guide = Guide(*fitted["guide"])
    draws, verdict, error = _sample(model, guide, fitted["converged"], config, context)
    ratios = context.step("guide-check", lambda: try_guide(model.log_density, guide, _GUIDE_DRAWS)[2])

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
