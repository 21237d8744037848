"""From a catalogue and a resolved config to a `Posterior`: fit, check, and name the results."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pyhier.catalog import Catalog
from pyhier.config import Config
from pyhier.inference.estimate import Estimate
from pyhier.inference.integrated import fit_integrated
from pyhier.inference.posterior import Posterior
from pyhier.inference.remarks import remarks
from pyhier.inference.resolve import has_redshift, prepare_clusters
from pyhier.inference.sampled import fit_sampled
from pyhier.inference.shape import check_shape
from pyhier.likelihood.effects import effects_from
from pyhier.likelihood.nuisance import NuisanceParameters
from pyhier.population.draws import PopulationDraws
from pyhier.population.population import Population
from pyhier.quantiles import QUANTILES
from pyhier.runtime.context import RunContext


def population_of(posterior: Posterior) -> Population:
    """The parameters and priors of a finished fit."""
    nuisance = NuisanceParameters(effects_from(posterior.config.effects), posterior.catalog.surveys)
    return Population(posterior.config, posterior.components, nuisance)


def draws_of(posterior: Posterior, count: int | None = None) -> PopulationDraws:
    """A fit's draws as the clusters' integrals take them: all, or ``count`` evenly spaced ones."""
    reported = {name: torch.tensor(values) for name, values in posterior.thinned(count).items()}
    return population_of(posterior).draws_of_reported(reported)


def cluster_table(ids: np.ndarray, columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`cluster_posteriors.columns` by users' names. The first definition's logarithms have no suffix."""
    table, first = {"cluster_id": ids}, next(iter(columns)).partition(" ")[0]
    for key, values in columns.items():
        definition, _, name = key.rpartition(" ")
        component, _, kind = name.partition("_")
        values = np.ascontiguousarray(np.asarray(values))
        if definition and kind in QUANTILES:
            table[f"{component[2:]}{definition}_{kind}"] = np.exp(values)
        elif definition in ("", first):
            table[name] = values
        elif component != "rho":
            table[f"{component}{definition}_{kind}"] = values
    return table


def posterior_of(estimate: Estimate, population: Population, catalog: Catalog, config: Config) -> Posterior:
    """An estimate with its parameters and columns named."""
    draws, parameters = estimate.draws.named(population)
    return Posterior(
        config=config,
        catalog=catalog,
        components=population.components,
        parameters=parameters,
        draws=draws,
        sample_stats=estimate.draws.statistics,
        clusters=cluster_table(catalog.ids, estimate.clusters),
        checks=estimate.checks,
        guide=estimate.guide,
        fixed=population.fixed,
        hidden=estimate.draws.hidden(population),
        work={"draws": len(estimate.draws.u.flatten(0, 1)), "processes": 1, **estimate.work},
    )


def infer(
    share: Catalog, config: Config, context: RunContext | None = None, with_redshift: bool | None = None
) -> Posterior:
    """The posterior under a resolved config, with this process's ``share`` of the clusters."""
    start, context = time.perf_counter(), context or RunContext(config.seed)
    processes = context.processes
    with_redshift = has_redshift(share, config) if with_redshift is None else with_redshift
    clusters = prepare_clusters(share, config, with_redshift, processes)
    population = Population(config, clusters.components, clusters.shear.nuisance)
    route = fit_integrated if config.latents == "integrated" else fit_sampled
    with torch.enable_grad():
        estimate = route(clusters, population, config, context)
        shape = check_shape(population, clusters, estimate.placement, estimate.draws.thinned(4000), processes)
    posterior = posterior_of(estimate, population, share, config)
    posterior.shape, posterior.work["processes"] = shape, processes.size
    posterior.work["gpus"] = processes.count(clusters.device.type == "cuda")
    posterior.seconds = time.perf_counter() - start
    centre = population.at(estimate.draws.u.mean((0, 1)))
    posterior.notes = (*share.notes, *remarks(posterior, population, clusters, centre, processes))
    return posterior
