"""The paper's route: sample every cluster along with the population. It uses no quadrature."""

import math

import torch
from torch import Tensor

from pyhier.config import Config
from pyhier.inference import checks, nuts
from pyhier.inference.estimate import Draws, Estimate, summarise_guide, try_guide
from pyhier.inference.guide import Guide
from pyhier.inference.joint_model import JointModel
from pyhier.inference.optimisers import Adam
from pyhier.inference.svi import Schedule, fit_guide
from pyhier.inference.weights import PARETO_K_LIMIT, Weights, smooth
from pyhier.marginal import cluster_posteriors
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.placement import Placement, locate
from pyhier.population.population import Population
from pyhier.runtime import compiling
from pyhier.runtime.context import RunContext

_SCHEDULE = Schedule(Adam, particles=8, rate=0.05, window=50, halvings=5, most_steps=10_000)
_MOST_VALUES = 10**8  # of draws x dimensions, held at once
_CLUSTER_DRAWS = 10_000


def _first_guide(model: JointModel) -> Guide:
    """A Gaussian with no correlations, about as wide as the posterior."""
    population, scales, u = model.population, model.initial_scales.cpu(), model.start
    tau = {f"mu{population.coordinates[i][3:]}": float(u[i].exp()) for i in population.scatters}
    widths = u.new_tensor([tau.get(name, 1.0) for name in population.coordinates]) / math.sqrt(
        scales.shape[1] + 4
    )
    for name, parameter in population.nuisance.free.items():
        widths[population.coordinates.index(name)] = parameter.width / 2
    blocks = scales.T.diag_embed().permute(1, 2, 0) / 2
    return Guide(u, widths.diag(), scales.new_zeros(scales.numel(), population.size), blocks)


@torch.no_grad()
def _clusters(model: JointModel, population: Population, x: Tensor) -> tuple[dict[str, Tensor], Placement]:
    """Their table from the draws alone, and the placement that the check of the population's shape needs."""
    clusters = model.clusters
    stride = math.ceil(len(x) / min(_CLUSTER_DRAWS, _MOST_VALUES // 10 // len(clusters)))
    columns = dict(
        zip(cluster_posteriors.columns(clusters), model.summarise_clusters(x[::stride]), strict=True)
    )
    return columns, locate(clusters, population.at(x[:, : population.size].mean(0)).to(clusters.device))


def fit_sampled(clusters: Clusters, population: Population, config: Config, context: RunContext) -> Estimate:
    """The posterior of the joint model, by a Gaussian guide or by NUTS."""
    model = JointModel(clusters, population, config.model.centered)
    fitted = context.step("guide", lambda: fit_guide(model, _first_guide(model), _SCHEDULE, context))
    guide = Guide(*fitted["guide"])
    most = max(_MOST_VALUES // len(guide.loc), 500)

    def draw(name: str, count: int) -> tuple[Tensor, ...]:
        context.report("Importance sampling")
        return context.step(name, lambda: try_guide(model.log_density, guide, min(count, most)))

    x, log_density, log_ratio = draw("guide-check", 4000)
    summary = summarise_guide(guide, population, log_ratio, fitted["elbo"])
    if config.method == "nuts":
        on_cpu = clusters.device.type == "cpu"
        fused = bool(config.compile) and on_cpu and compiling.can_compile(clusters.device)
        plan = nuts.Plan(
            500, (0.9, 0.99), adapt_mass=True, traceable=model.log_density if fused else None, parallel=on_cpu
        )
        chains = nuts.sample(
            model.log_density, guide, population, config.nuts, plan, config.ess, context, "nuts"
        )
        draws, verdict, x = Draws.of_chains(chains, population), chains.checks, chains.x.flatten(0, 1)
        return Estimate(draws, *_clusters(model, population, x), verdict, summary, {})

    for attempt in range(4):
        weights = smooth(log_ratio)
        ess = float(weights.moments(population.parameters(x[:, : population.size]))[2].min())
        if weights.pareto_k > PARETO_K_LIMIT or ess >= config.ess or len(x) >= most or attempt == 3:
            break
        x, log_density, log_ratio = draw(f"importance{attempt}", math.ceil(1.3 * len(x) * config.ess / ess))
    verdict = checks.of_importance(weights.pareto_k, ess, config.ess, fitted["converged"], sampled=True)
    context.report(
        "Importance sampling", 1.0, {"importance/pareto_k": weights.pareto_k, "importance/ess": ess}
    )
    if weights.pareto_k > PARETO_K_LIMIT:  # such weights would add noise and correct nothing
        weights = Weights(torch.full_like(log_ratio, 1 / len(x)), weights.pareto_k)
    draws = Draws.of_weights(x[:, : population.size], log_density, weights, population)
    return Estimate(draws, *_clusters(model, population, x[weights.resample(len(x))]), verdict, summary, {})
