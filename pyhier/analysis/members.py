"""Clusters under a population that is given, not fitted: their likelihood, and nodes that resolve them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from pyhier.catalog import Catalog
from pyhier.config import Config
from pyhier.inference import engine
from pyhier.inference.posterior import Posterior
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.model import clusters, sites
from pyhier.model.population import Populations
from pyhier.runtime.chunks import in_chunks
from pyhier.runtime.processes import ProcessGroup

FEWEST_NODES = 50  # effective ones behind a cluster's row, as in a fit's own check
_MOST_NODES = 2**16
_WORK_TO_COMPILE = 10**8  # bins x points, about as many as in the smallest fit that compiles


class Nodes(NamedTuple):
    """What `clusters.weigh` gives for n of the clusters."""

    rows: Tensor  # their places among all
    likelihood: ShearLikelihood
    parts: list[clusters.Points]
    spare: Tensor
    log_weight: Tensor  # (n, S, parts x K)


def here(config: Config) -> Config:
    """The settings on this machine: a run made on a GPU opens anywhere."""
    return config if config.device == "cpu" else replace(config, device="auto")


def likelihood_for(catalog: Catalog, config: Config, with_redshift: bool, points: int) -> ShearLikelihood:
    """On this machine, and compiled if that repays itself over about so many points for each cluster."""
    if config.compile == "auto" and catalog.n_bins * points >= _WORK_TO_COMPILE:
        config = replace(config, compile=True)
    return engine.build_likelihood(catalog, here(config), with_redshift, ProcessGroup())


def likelihood_of(posterior: Posterior, catalog: Catalog, points: int = 0) -> ShearLikelihood:
    """`likelihood_for` some clusters, under the run's model."""
    return likelihood_for(catalog, posterior.config, "ln1pz" in posterior.components, points)


@torch.no_grad()
def resolve(
    likelihood: ShearLikelihood,
    populations: Populations,
    block: int,
    enough: float,
    reduce: Callable[[Nodes], Tensor],
) -> Tensor:
    """A row for each cluster, which ``reduce`` makes of its nodes and ends with their effective number.

    Each draw of the population gets a ``block`` of nodes, and more where that number is not ``enough``.
    """
    populations = populations.to(likelihood.device)
    site = sites.locate(likelihood.at(populations.local.mean(0)), populations.average())

    def rows_of(index: Tensor, block: int) -> Tensor:
        def work(rows: slice) -> Tensor:
            part = likelihood.select(index[rows])
            parts, spare = clusters.weigh(part, site.select(index[rows]), populations, block)
            log_weight = torch.cat([points.log_weight for points in parts], 2).nan_to_num(-torch.inf)
            return reduce(Nodes(index[rows], part, parts, spare, log_weight))

        cost = 2 * populations.count * block * len(populations.whole)
        return in_chunks(work, len(index), cost, likelihood.device)

    result = rows_of(torch.arange(len(likelihood), device=likelihood.device), block)
    while block * populations.count < _MOST_NODES and (starved := ~(result[:, -1] >= enough)).any():
        block *= 4
        result[starved] = rows_of(starved.nonzero()[:, 0], block)
    return result


def pooled(nodes: Nodes) -> Tensor:
    """The `clusters.columns` when draws count by their evidence, then the effective draws and nodes."""
    weights = nodes.log_weight.flatten(1).softmax(1).view_as(nodes.log_weight)
    effective = [1 / w.square().sum(1, keepdim=True) for w in (weights.sum(2), weights.flatten(1))]
    return torch.cat([clusters.tabulate(nodes.likelihood, nodes.parts, weights, nodes.spare), *effective], 1)
