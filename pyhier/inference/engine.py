"""From a catalogue and settings to a `Posterior`: choose how to compute, fit, and name the results."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pyhier.catalog import Catalog
from pyhier.config import Config
from pyhier.errors import InputError
from pyhier.inference.estimate import Estimate
from pyhier.inference.integrated import fit_integrated
from pyhier.inference.job import Job
from pyhier.inference.posterior import Posterior
from pyhier.inference.remarks import remarks
from pyhier.inference.sampled import fit_sampled
from pyhier.inference.shape import check_shape
from pyhier.model.completion import complete
from pyhier.model.hierarchy import population_of
from pyhier.model.likelihood import ShearLikelihood
from pyhier.model.population import Population, Populations
from pyhier.model.quantiles import QUANTILES
from pyhier.model.team import Team

MOST_SAMPLED_CLUSTERS = {"svi": 200_000, "nuts": 20_000}
_BINS_TO_COMPILE = 400_000  # about where a cached compile repays its seconds of loading
_FLOAT32_SIGNAL_TO_NOISE = 500.0  # beyond this, float32's rounding of the model shows in chi^2


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {name} was asked for, but torch {torch.__version__} sees no such GPU; use auto or cpu"
        )
    return device


def has_redshift(catalog: Catalog, config: Config) -> bool:
    """Whether ln(1+z) is a component. It cannot be if all are equal: its scatter would have no lower end."""
    known = catalog.z_lens[catalog.z_lens_err == 0]
    exact, shared = len(known) == len(catalog), len(known) > 0 and bool(np.ptp(known) < 1e-6)
    if config.model.redshift is True and shared and exact and len(known) > 1:
        raise InputError("model.redshift = true, but every cluster has the same redshift; leave it at auto")
    if shared and not exact and len(known) > 2:
        distances = np.abs(catalog.z_lens - known[0]) / catalog.z_lens_err.clip(min=1e-6)
        if distances.max() < 5:
            raise InputError(
                f"{len(known)} clusters have exactly z = {known[0]:g} and the others could too, so the "
                "scatter in redshift has no lower end. Give every cluster a z_lens_err, or none"
            )
    wanted = not (shared and exact) if config.model.redshift == "auto" else config.model.redshift
    if not wanted and not exact:
        raise InputError("model.redshift = false needs exact redshifts, but the catalogue has z_lens_err")
    return wanted


def settle(catalog: Catalog, config: Config, team: Team) -> Config:
    """Refuse what cannot be done, before any long work, and fill in what the catalogue decides."""
    choose_device(config.device)
    if len(catalog) < team.size:
        raise InputError(f"{team.size} processes cannot share {len(catalog)} clusters")
    if config.latents == "sampled":
        if team.size > 1:
            raise InputError("--latents sampled runs in one process; leave out torchrun")
        if len(catalog) > (most := MOST_SAMPLED_CLUSTERS[config.method]):
            raise InputError(f"--latents sampled --method {config.method} takes at most {most:,} clusters")
    return complete(catalog, config, has_redshift(catalog, config))


def build_likelihood(catalog: Catalog, config: Config, with_redshift: bool, team: Team) -> ShearLikelihood:
    device = choose_device(config.device)
    worthwhile = team.count(catalog.n_bins) >= _BINS_TO_COMPILE * team.size
    likelihood = ShearLikelihood.from_catalog(
        catalog,
        config,
        device=device,
        compiled=worthwhile if config.compile == "auto" else config.compile,
        with_redshift=with_redshift,
    )
    precise = team.count(bool(likelihood.signal_to_noise().max() > _FLOAT32_SIGNAL_TO_NOISE))
    single = not precise if config.dtype == "auto" else config.dtype == "float32"
    return likelihood.to(torch.float32) if single else likelihood


def populations_of(
    posterior: Posterior, likelihood: ShearLikelihood, count: int | None = None
) -> Populations:
    """A run's draws as the quadrature takes them, on the CPU: all, or ``count`` evenly spaced ones."""
    named = {name: torch.tensor(values) for name, values in posterior.thinned(count).items()}
    mean, covariance = map(torch.tensor, posterior.population(count))
    return population_of(posterior.config, likelihood).restore(mean, covariance, named)


def cluster_table(ids: np.ndarray, columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`clusters.columns` as users see them. The first mass definition's logarithms have no suffix."""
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
        work={"draws": len(estimate.draws.u.flatten(0, 1)), "processes": 1, **estimate.work},
    )


def infer(
    share: Catalog, config: Config, job: Job | None = None, with_redshift: bool | None = None
) -> Posterior:
    """The posterior under a `settle`d config, with this process's ``share`` of the clusters."""
    start, job = time.perf_counter(), job or Job(config.seed)
    with_redshift = has_redshift(share, config) if with_redshift is None else with_redshift
    likelihood = build_likelihood(share, config, with_redshift, job.team)
    population = population_of(config, likelihood)
    route = fit_integrated if config.latents == "integrated" else fit_sampled
    with torch.enable_grad():
        estimate = route(likelihood, population, config, job)
        shape = check_shape(population, likelihood, estimate.site, estimate.draws.thinned(4000), job.team)
    posterior = posterior_of(estimate, population, share, config)
    posterior.shape, posterior.work["processes"] = shape, job.team.size
    posterior.seconds = time.perf_counter() - start
    centre = population.at(estimate.draws.u.mean((0, 1)))
    posterior.notes = (*share.notes, *remarks(posterior, population, likelihood, centre, job.team))
    return posterior
