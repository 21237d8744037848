"""Pyro's NUTS in coordinates whitened by a guide, run until every parameter has the ESS asked for."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhier.config import NutsConfig
from pyhier.inference import checks
from pyhier.inference.chain import STATISTICS, advance, potential_and_gradient
from pyhier.inference.guide import Guide
from pyhier.inference.model import LogDensity
from pyhier.inference.posterior import Check
from pyhier.inference.skewed_guide import SkewedGuide
from pyhier.population.population import Population
from pyhier.runtime.context import RunContext, seeded
from pyhier.runtime.workers import single_threaded, worker_count, workers

_FIRST_BLOCK, _LONGEST_BLOCK = 100, 1000
_MOST_DRAWS_PER_ESS = 25


class Chains(NamedTuple):
    x: Tensor  # (chain, draw, size), in the coordinates of the density
    statistics: dict[str, np.ndarray]  # (chain, draw)
    diagnostics: dict[str, np.ndarray]  # ess, ess_tail and r_hat of each population parameter
    checks: dict[str, Check]


class Plan(NamedTuple):
    """How to run, as opposed to what the user asked for."""

    warmup: int
    acceptance: tuple[float, ...]  # targets, tried in turn while there are divergences
    adapt_mass: bool
    traceable: LogDensity | None  # a form of the density to compile: see `potential_and_gradient`
    parallel: bool


def _diagnose(values: np.ndarray) -> dict[str, np.ndarray]:
    from arviz_stats.base import array_stats

    values = np.moveaxis(values, -1, 0)
    return {
        "ess": array_stats.ess(values, method="bulk"),
        "ess_tail": array_stats.ess(values, method="tail", prob=(0.05, 0.95)),
        "r_hat": array_stats.rhat(values, method="rank"),
    }


def _assemble(
    blocks: list[Any], guide: Guide | SkewedGuide, population: Population, config: NutsConfig, ess: int
) -> Chains:
    x, records = (
        torch.cat([torch.stack([chain[i] for chain in block]) for block in blocks], 1) for i in (1, 2)
    )
    x = guide.transform(x)
    statistics = dict(zip(STATISTICS, records.permute(2, 0, 1).contiguous().numpy(), strict=True))
    for name, kind in (("n_steps", np.int64), ("tree_depth", np.int64), ("diverging", np.bool_)):
        statistics[name] = statistics[name].astype(kind)
    diagnostics = _diagnose(population.parameters(x[..., : population.size]).numpy())
    return Chains(x, statistics, diagnostics, checks.of_chains(statistics, diagnostics, config, ess))


def _report(context: RunContext, chains: Chains, population: Population, ess: int) -> None:
    scalars = {f"nuts/{name}": check.value for name, check in chains.checks.items()}
    scalars |= {
        f"nuts/{name}": chains.statistics[name].mean()
        for name in ("step_size", "acceptance_rate", "tree_depth")
    }
    values = population.parameters(chains.x[..., : population.size]).flatten(0, 1)
    for name, column in zip(population.names, values.T, strict=True):
        scalars |= {f"mean/{name}": column.mean(), f"sd/{name}": column.std()}
    context.report("Sampling with NUTS", min(chains.diagnostics["ess"].min() / ess, 1), scalars)


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _converted(item, kind, convert) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(_converted(item, kind, convert) for item in value)
    return convert(value) if isinstance(value, kind) else value


def _as_arrays(value: Any) -> Any:
    """Between processes, torch would send a tensor through shared memory, which containers keep small."""
    return _converted(value, Tensor, Tensor.numpy)


def _as_tensors(value: Any) -> Any:
    return _converted(value, np.ndarray, torch.from_numpy)


def sample(
    log_density: LogDensity,
    guide: Guide | SkewedGuide,
    population: Population,
    config: NutsConfig,
    plan: Plan,
    ess: int,
    context: RunContext,
    name: str,
) -> Chains:
    """Chains that start from draws of the guide. After a divergence they start again with smaller steps."""
    size = len(guide.loc)
    count = worker_count(config.chains) if plan.parallel else 1
    warmup = plan.warmup if config.warmup == "auto" else config.warmup
    targets = plan.acceptance if config.target_accept == "auto" else (config.target_accept,)
    with seeded(context.seed, name):
        starts = torch.randn(config.chains, size, dtype=torch.float64)
    states = [{"position": x, "step_size": 0.5, "inverse_mass": torch.ones_like(x)} for x in starts]

    def whitened(density: LogDensity) -> LogDensity:
        return lambda w: density(guide.transform(w)) + guide.log_jacobian(w)

    with single_threaded(count > 1):
        context.report("Compiling the density" if plan.traceable else "Warming up NUTS")
        evaluate = potential_and_gradient(
            whitened(log_density), size, plan.traceable and whitened(plan.traceable)
        )
        with workers(lambda *task: _as_arrays(advance(evaluate, *_as_tensors(task))), count) as run:

            def block(label: str, warmup: int, draws: int, options: dict[str, Any]) -> list[Any]:
                tasks = [
                    (s, (context.seed, f"{label} {i}"), warmup, draws, options) for i, s in enumerate(states)
                ]
                return context.step(label, lambda: _as_tensors(run(_as_arrays(tasks))))

            for target in targets:
                options = {
                    "target_accept_prob": target,
                    "max_tree_depth": config.max_tree_depth,
                    "adapt_mass_matrix": plan.adapt_mass,
                }
                context.report("Warming up NUTS")
                blocks: list[Any] = []
                draws = _FIRST_BLOCK
                while draws:
                    blocks.append(
                        block(f"{name}-{target}-{len(blocks)}", 0 if blocks else warmup, draws, options)
                    )
                    states = [chain[0] for chain in blocks[-1]]
                    chains = _assemble(blocks, guide, population, config, ess)
                    _report(context, chains, population, ess)
                    retry = target != targets[-1] and not chains.checks["divergences"].passed
                    draws = 0 if retry else _draws_wanted(chains, ess)
                if not retry:
                    break
    return chains


def _draws_wanted(chains: Chains, ess: int) -> int:
    """The length of the next block: none once more draws are not needed, or would not help."""
    count, done = chains.x.shape[:2]
    if all(chains.checks[name].passed for name in ("ess", "ess_tail", "r_hat")):
        return 0
    if count * done >= _MOST_DRAWS_PER_ESS * max(ess, 400):
        return 0
    shortfall = ess / max(float(np.nan_to_num(chains.diagnostics["ess"]).min()), 1) - 1
    return min(
        max(math.ceil(1.03 * shortfall * done), done // 20, 50), 3 * done, max(_LONGEST_BLOCK, done // 2)
    )
