"""A run of format 1, as one of the present format. Nothing here needs torch.

Format 1 described every population by mu, tau and rho. The relations follow from those, draw by draw: regress
each component on ln M and ln(1+z), and correlate the residuals. The posterior itself does not change.
"""

import dataclasses
from itertools import combinations

import numpy as np
from msgspec.structs import replace

from pyhier.config import Config
from pyhier.inference.posterior import Parameter, Posterior
from pyhier.quantiles import QUANTILES
from pyhier.regression import regress
from pyhier.specification import OpenPrior, Prior, RelationConfig, parameter_names

EARLIER_PRIORS = (
    "An earlier release fitted this run, under other priors on its relations than a new fit has. "
    "Its normalisations and residual correlations are derived from its draws."
)
_OF_REDSHIFT = ("mu_ln1pz", "tau_ln1pz")


def _with_relations(run: Posterior) -> Config:
    """The run's config, with the pivots and the concentration's table that format 1 did not store."""
    config, population = run.config, run.config.population
    if population.pivot_mass is None:
        population = replace(population, pivot_mass=float(f"{np.exp(run.clusters['lnM_mean'].mean()):.2g}"))
    if population.pivot_redshift is None:
        redshift = np.expm1(np.log1p(run.catalog.z_lens).mean())
        population = replace(population, pivot_redshift=float(f"{redshift:.4g}"))
    pivots = {"pivot_mass": population.pivot_mass, "pivot_redshift": population.pivot_redshift}
    observables = {name: replace(config.observables[name], **pivots) for name in run.catalog.observables}

    concentration, papers = None, config.priors.lnc
    scatter = Prior(papers.tau_shape / papers.tau_rate, papers.tau_shape**0.5 / papers.tau_rate)
    if population.concentration != "free":
        concentration = RelationConfig(scatter=scatter)
    elif population.shape == "mass_function":
        concentration = RelationConfig(
            ln_normalisation=OpenPrior(papers.mu_mean, papers.mu_sd),
            mass_slope=Prior(0.0, 0.3),
            redshift_slope=Prior(0.0, 1.0),
            scatter=scatter,
            **pivots,
        )
    return replace(config, population=population, observables=observables, concentration=concentration)


def _relation_draws(run: Posterior) -> dict[str, np.ndarray]:
    """The draws, (S,), of every number of every relation, in the order in which a fit reports them."""
    mu, sigma = run.population()
    place = run.components.index
    covariates = [name for name in ("lnM", "ln1pz") if name in run.components]
    given = [place(name) for name in covariates]
    slopes, variance = regress(sigma, given)
    draws = {}
    for name, pivot in run.pivots.items():
        own_slopes = slopes[:, :, place(name)]
        at_pivot = np.array([np.log(pivot.mass), np.log1p(pivot.redshift or 0)])[: len(given)]
        draws[f"norm_{name}"] = mu[:, place(name)] + (own_slopes * (at_pivot - mu[:, given])).sum(1)
        draws |= {f"slope_{name}_{covariate}": own_slopes[:, k] for k, covariate in enumerate(covariates)}
        draws[f"scatter_{name}"] = np.sqrt(variance[:, place(name)])

    residual = sigma - sigma[:, :, given] @ slopes
    others = [place(name) for name in run.components if name not in covariates]
    for i, j in sorted(combinations(others, 2), key=lambda pair: pair[1]):
        correlation = residual[:, i, j] / np.sqrt(variance[:, i] * variance[:, j])
        draws[f"corr_{run.components[i]}_{run.components[j]}"] = correlation
    return draws


def _summary(draws: np.ndarray, ess: float) -> Parameter:
    quantiles = {key: float(np.quantile(draws, QUANTILES[key])) for key in ("q16", "q50", "q84")}
    return Parameter(mean=float(draws.mean()), sd=float(draws.std()), ess=ess, **quantiles)


def from_format_1(run: Posterior) -> Posterior:
    """A run that was read from files of format 1, with its relations first and its `hidden` draws set apart.

    Every stored parameter keeps its numbers. An added one is given the least ESS of those.
    """
    population = run.config.population
    if not run.catalog.observables and not population.needs_pivot:
        return run
    run = dataclasses.replace(run, config=_with_relations(run))
    shape = next(iter(run.draws.values())).shape
    relations = {name: draws.reshape(shape) for name, draws in _relation_draws(run).items()}

    fixed, hidden = dict(run.fixed), {}
    if population.concentration != "free":
        for name in ("norm_lnc", "slope_lnc_lnM", "slope_lnc_ln1pz"):
            if name in relations:
                fixed[name] = round(float(np.median(relations.pop(name))), 12)
    if population.shape == "mass_function":
        stored = run.thinned()
        names = [name for name in parameter_names(run.components) if name not in _OF_REDSHIFT]
        hidden = {name: stored[name].reshape(shape) for name in names}

    def shown(by_name: dict) -> dict:
        return {name: value for name, value in by_name.items() if name not in hidden}

    ess = min(parameter.ess for parameter in run.parameters.values())
    summaries = {name: _summary(draws, ess) for name, draws in relations.items()}
    earlier_priors = bool(run.catalog.observables)  # which a mass function always has
    return dataclasses.replace(
        run,
        parameters=shown(summaries | run.parameters),
        draws=shown(relations | run.draws),
        fixed=shown(fixed),
        hidden=hidden,
        guide=replace(run.guide, parameters=shown(run.guide.parameters)),
        notes=(*run.notes, EARLIER_PRIORS) if earlier_priors else run.notes,
        earlier_priors=earlier_priors,
    )
