"""Each cluster's mass as the population's variance in ln M goes from wide to zero (section 5.4).

The other parameters stay at their posterior means: the correlations of mass, concentration and redshift,
the relations of any observables, and a mixture's shape. A wide population leaves each cluster nearly to
its own data; a narrow one draws them all to the mean.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyhier.analysis.preparation import clusters_of
from pyhier.errors import InputError
from pyhier.inference.engine import population_of
from pyhier.inference.posterior import Posterior
from pyhier.marginal import cluster_posteriors
from pyhier.marginal.cluster_posteriors import COLUMNS, FEWEST_NODES, WeightedNodes
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.placement import locate
from pyhier.population.draws import PopulationDraws
from pyhier.regression import regress
from pyhier.specification import COMPONENTS, parameter_names

_MULTIPLES = np.logspace(1, -3, 13)  # of the fitted variance
_NODES = 512
# A wide population leaves a faint cluster a long tail to low masses, on which few nodes fall.
_WIDE_VARIANCE, _WIDE_NODES = 1.0, 4096


@dataclass(frozen=True)
class Shrinkage:
    """Masses under V variances of the population.

    Attributes
    ----------
    variances
        Of ln M, (V,).
    index
        The n clusters' positions in the catalogue.
    lnM_mean, lnM_sd
        Their posterior mean and sd under each variance, (V, n).
    fitted_variance
        The posterior mean of the variance.
    resolved
        Whether every cluster was integrated on enough nodes, at each variance, (V,).
    """

    variances: np.ndarray
    index: np.ndarray
    lnM_mean: np.ndarray
    lnM_sd: np.ndarray
    fitted_variance: float
    resolved: np.ndarray


def _index(ids: np.ndarray, clusters: ArrayLike | slice | None) -> np.ndarray:
    everyone = np.arange(len(ids))
    if clusters is None or isinstance(clusters, slice):
        return everyone[clusters or slice(None)]
    chosen = np.atleast_1d(clusters)
    if chosen.dtype.kind in "US":
        chosen, order = chosen.astype(str), np.argsort(ids)
        index = order[np.searchsorted(ids, chosen, sorter=order).clip(max=len(ids) - 1)]
        if (missing := chosen[ids[index] != chosen]).size:
            raise InputError(f"this run has no cluster {str(missing[0])!r}")
        return index
    try:
        return everyone[chosen]
    except IndexError:
        raise InputError(f"clusters must be ids, flags, or positions below {len(ids)}") from None


def _stretched(posterior: Posterior, mu: np.ndarray, sigma: np.ndarray, factor: float) -> PopulationDraws:
    """The mean population with ln M stretched. Each component that has a relation to mass keeps it."""
    related = ["lnc"] * (posterior.config.concentration is not None)
    free = [i for i, name in enumerate(posterior.components) if name in COMPONENTS and name not in related]
    mass_slopes = regress(sigma, free)[0][0]
    linear = np.eye(len(sigma))
    linear[:, 0] += (factor - 1) * mass_slopes
    sigma = linear @ sigma @ linear.T
    tau = np.sqrt(sigma.diagonal())
    rho = (sigma / np.outer(tau, tau).clip(min=1e-300))[np.triu_indices(len(tau), 1)]

    means = {name: values.mean() for name, values in posterior.thinned().items()}
    for name in means:
        if name.startswith(("mixture_offset", "mixture_width")):
            means[name] *= factor
    means.update(zip(parameter_names(posterior.components), [*mu, *tau, *rho], strict=True))
    reported = {name: torch.tensor([value], dtype=torch.float64) for name, value in means.items()}
    return population_of(posterior).draws_of_reported(reported)


def _summarise(clusters: Clusters, population: PopulationDraws, block: int) -> np.ndarray:
    """The `cluster_posteriors.columns` as rows, under one population. The last row counts effective nodes."""

    def reduce(index: Tensor, nodes: WeightedNodes) -> Tensor:
        return cluster_posteriors.by_evidence(clusters.select(index), nodes)

    placement = locate(clusters, population.to(clusters.device))
    rows = cluster_posteriors.resolve(clusters, placement, population, block, _NODES / 4, reduce)
    return rows.cpu().numpy()


def shrinkage(
    posterior: Posterior, variances: ArrayLike | None = None, clusters: ArrayLike | slice | None = None
) -> Shrinkage:
    """The clusters' masses under each of several variances of ln M.

    Parameters
    ----------
    variances
        From 0 to 100. By default 13, from ten times the fitted one down to a thousandth of it.
    clusters
        Positions in the catalogue, flags or ids. By default, all.

    Raises
    ------
    InputError
        Under a mass function, which has no variance to vary.
    """
    if posterior.config.population.shape == "mass_function":
        raise InputError("this run's masses follow a mass function, which has no variance to vary")
    index = _index(posterior.catalog.ids, clusters)
    fitted = float(np.mean(posterior.draws["tau_lnM"] ** 2))
    values = (fitted * _MULTIPLES).clip(max=100) if variances is None else np.ravel(variances).astype(float)
    if not len(values) or not ((values >= 0) & (values <= 100)).all():
        raise InputError("the variances of ln M must lie between 0 and 100")
    if not len(index):
        raise InputError("no cluster was chosen")

    mu, sigma = (draws.mean(0) for draws in posterior.population())
    chosen = clusters_of(posterior, posterior.catalog.select(index), _NODES * len(values))
    mean, sd = np.full((len(values), len(index)), mu[0]), np.zeros((len(values), len(index)))
    resolved = np.ones(len(values), bool)
    for i in np.flatnonzero(values > 1e-10):
        factor = np.sqrt(values[i] / sigma[0, 0])
        block = _WIDE_NODES if values[i] > _WIDE_VARIANCE else _NODES
        rows = _summarise(chosen, _stretched(posterior, mu, sigma, factor), block)
        mean[i], sd[i] = rows[COLUMNS.index("lnM_mean")], rows[COLUMNS.index("lnM_sd")]
        resolved[i] = rows[-1].min() >= FEWEST_NODES
    return Shrinkage(values, index, mean, sd, fitted, resolved)


shrink = shrinkage  # its name in the package, where `shrinkage` is this module
