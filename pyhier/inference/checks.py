"""The checks that decide whether a fit is trusted, and what to do when each fails."""

import math
from typing import TYPE_CHECKING

import numpy as np

from pyhier.inference.posterior import Check
from pyhier.inference.weights import PARETO_K_LIMIT

if TYPE_CHECKING:
    from pyhier.config import NutsConfig

_TRY_NUTS = "Run again with --method nuts."
_LONGER = "Run again with a longer warm-up (--warmup), or with the default --method svi."


def _check(value: float, passed: bool, relation: str, limit: float, advice: str) -> Check:
    # JSON has no NaN, and a NaN passes no comparison.
    return Check(
        float(value) if math.isfinite(value) else None,
        relation,
        limit,
        bool(passed),
        "" if passed else advice,
    )


def at_most(value: float, limit: float, advice: str) -> Check:
    return _check(value, value <= limit, "<=", limit, advice)


def at_least(value: float, limit: float, advice: str) -> Check:
    return _check(value, value >= limit, ">=", limit, advice)


def of_quadrature(error: float, tolerance: float, cluster_nodes: float, missed: float) -> dict[str, Check]:
    advice = (
        "Some cluster's likelihood is too sharp to integrate within the budget. Look for bins with tiny "
        "errors or in the strong-lensing core and cut them (min_radius in [catalog]), narrow the priors of "
        "any effects, or run with --latents sampled --method nuts."
    )
    return {
        "quadrature_error": at_most(error, tolerance, advice),
        "cluster_nodes": at_least(cluster_nodes, 50, advice),
        "missed_peak": at_most(
            missed,
            0.05,
            "Some cluster's posterior has two separate peaks. Look for a wild bin, and remove it.",
        ),
    }


def of_width(ratio: float) -> dict[str, Check]:
    advice = "The draws are narrower than the posterior's peak. Run again with the other --method."
    return {"narrowest_width": at_least(ratio, 0.45, advice)}


def of_importance(
    pareto_k: float, ess: float, wanted: int, converged: bool, sampled: bool
) -> dict[str, Check]:
    advice = _TRY_NUTS
    if sampled:
        advice = (
            "A Gaussian guide is biased for sampled clusters, and these numbers are that guide's. "
            "Run again with the default --latents integrated, or with --method nuts."
        )
    return {
        "elbo_converged": at_least(converged, 1, advice),
        "pareto_k": at_most(pareto_k, PARETO_K_LIMIT, advice),
        "ess": at_least(ess, wanted, advice),
    }


def of_chains(
    statistics: dict[str, np.ndarray], diagnostics: dict[str, np.ndarray], config: "NutsConfig", ess: int
) -> dict[str, Check]:
    from arviz_stats.base import array_stats

    saturated = np.mean(statistics["n_steps"] >= 2**config.max_tree_depth - 1)
    smaller = (
        "Run again with --target-accept 0.995, or with the default --method svi --latents integrated. "
        "Sampled latents also diverge where a noisy inner bin lets a cluster near its critical curve."
    )
    return {
        "r_hat": at_most(diagnostics["r_hat"].max(), 1.01, _LONGER),
        "ess": at_least(diagnostics["ess"].min(), ess, _LONGER),
        "ess_tail": at_least(diagnostics["ess_tail"].min(), max(ess / 4, 100), _LONGER),
        "divergences": at_most(statistics["diverging"].sum(), 0, smaller),
        "saturated_trees": at_most(saturated, 0.05, "Run again with a larger --max-tree-depth."),
        "bfmi": at_least(np.min(array_stats.bfmi(statistics["energy"])), 0.3, _LONGER),
    }
