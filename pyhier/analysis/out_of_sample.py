"""Out-of-sample prediction: new shear profiles under a fitted population, which is not refitted.

A cluster of the run has already had its say in the posterior, so its own posterior is an even average
over the draws. A new one has not, so each draw counts by how well it predicts the cluster. Under a
selection that would depend on how the cluster was chosen, and the draws count evenly again.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from pyhier.analysis.prediction import FEWEST_DRAWS, Prediction, has_depths, population_notes
from pyhier.analysis.preparation import clusters_of
from pyhier.catalog import Catalog, read_catalog
from pyhier.catalog.catalog import AS_MEASURED
from pyhier.catalog.table import listing
from pyhier.errors import InputError
from pyhier.inference import engine
from pyhier.inference.posterior import Posterior
from pyhier.likelihood.effects import effects_from
from pyhier.likelihood.nuisance import NuisanceParameters
from pyhier.marginal import cluster_posteriors
from pyhier.marginal.closed_terms import ClosedTerms
from pyhier.marginal.cluster_posteriors import FEWEST_NODES, WeightedNodes
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.placement import locate
from pyhier.population.published import check_redshifts
from pyhier.population.resolve_relations import check_measurements

_BLOCK = 32
_WEIGHED_DRAWS = 256  # at least, where they count unevenly
_DETECTED = 7.0  # the signal-to-noise at which shear alone outweighs a mass function's many small haloes


def _with_observables(catalog: Catalog, names: tuple[str, ...]) -> Catalog:
    """The catalogue with the run's observables in the run's order, and no value of those that it lacks."""
    if unknown := [name for name in catalog.observables if name not in names]:
        raise InputError(f"these profiles come with {unknown[0]}, which is not an observable of the run")
    if not names:
        return catalog
    count, place = len(catalog), np.array([names.index(name) for name in catalog.observables], int)
    observed, covariance = np.full((count, len(names)), np.nan), np.full((count, *[len(names)] * 2), np.nan)
    if len(place):
        observed[:, place], covariance[:, place[:, None], place] = (
            catalog.observed,
            catalog.observed_covariance,
        )
    as_measured: dict[str, Any] = {}
    for field in AS_MEASURED:
        if getattr(catalog, field) is not None:
            as_measured[field] = np.full((count, len(names)), np.nan)
            as_measured[field][:, place] = getattr(catalog, field)
    absent = [name for name in names if name not in catalog.observables]
    note = f"No {listing(absent)} was read. To use an observable, list it under observables in [catalog]."
    notes = (*catalog.notes, *[note] * bool(absent))
    return replace(
        catalog,
        observables=names,
        observed=observed,
        observed_covariance=covariance,
        notes=notes,
        **as_measured,
    )


def _with_surveys(catalog: Catalog, posterior: Posterior) -> Catalog:
    """The catalogue with the run's numbering of surveys, if the run has parameters for each."""
    surveys = posterior.catalog.surveys
    if not NuisanceParameters(effects_from(posterior.config.effects), surveys).by_survey:
        return replace(catalog, surveys=(), survey_index=None)
    index = catalog.survey_index
    if index is None or np.isnan(index).any() or set(catalog.surveys) - set(surveys):
        raise InputError(f"the run is calibrated by survey, so each cluster needs one of {listing(surveys)}")
    place = np.array([surveys.index(name) for name in catalog.surveys], float)
    return replace(catalog, surveys=surveys, survey_index=place[index.astype(int)])


def _check(posterior: Posterior, catalog: Catalog, clusters: Clusters) -> None:
    """Refuse profiles for which the run's model has no answer."""
    if "ln1pz" not in posterior.components and catalog.z_lens_err.any():
        raise InputError("these profiles have z_lens_err, but the run has no redshift component")
    if "boost" in posterior.config.effects and catalog.boost is not None:
        raise InputError(
            "these profiles have a boost column, and the run's effects.boost would count it twice"
        )
    if clusters.mass_function and catalog.observed is not None:
        faint = clusters.shear.signal_to_noise().cpu().numpy() < _DETECTED
        if (loose := faint & np.isnan(catalog.observed).all(1)).any():
            raise InputError(
                f"nothing ties {listing(catalog.ids[loose], 5)} to a mass. Under a mass function a cluster "
                f"needs an observable ({listing(catalog.observables)}) or a signal-to-noise of {_DETECTED:g}"
            )


def _notes(posterior: Posterior, catalog: Catalog) -> tuple[str, ...]:
    notes = [*catalog.notes, *population_notes(posterior)]
    for name in catalog.observables:
        if has_depths(posterior.catalog, name) and not has_depths(catalog, name):
            notes.append(f"The run had a {name}_depth and these clusters have none, so theirs is taken as 1.")
    if shared := len(np.intersect1d(catalog.ids, posterior.catalog.ids)):
        notes.append(f"{shared:,} of these ids are in the run. If the data are too, they count twice here.")
    fitted = posterior.catalog.z_lens
    if "ln1pz" not in posterior.components and np.ptp(np.r_[fitted, catalog.z_lens]) > np.ptp(fitted) + 0.01:
        notes.append("The run has no redshift component, and its population is used at other redshifts.")
    return tuple(notes)


def _summarise(posterior: Posterior, clusters: Clusters) -> Tensor:
    """The `cluster_posteriors.columns` as rows, then each cluster's effective numbers of draws and nodes."""
    even = posterior.config.selection is not None
    afforded = cluster_posteriors.draws_for(len(clusters))
    count = max(afforded, 2 * FEWEST_DRAWS) if even else max(4 * afforded, _WEIGHED_DRAWS)
    draws = engine.draws_of(posterior, count).to(clusters.device)

    def reduce(index: Tensor, nodes: WeightedNodes) -> Tensor:
        part = clusters.select(index)
        if even:
            log_weight = nodes.log_weight.log_softmax(0)
        else:
            of_redshift = ClosedTerms(part).of_clusters(draws).log_softmax(1).T
            log_weight = nodes.log_weight + of_redshift.to(nodes.log_weight.dtype)
        return cluster_posteriors.by_evidence(part, nodes._replace(log_weight=log_weight))

    block = _BLOCK if even else max(_BLOCK * afforded // draws.size, 2)
    enough = block * draws.size / 4
    if not even:
        enough = min(enough, 200)
    placement = locate(clusters, draws.average())
    return cluster_posteriors.resolve(clusters, placement, draws, block, enough, reduce)


def predict_profiles(posterior: Posterior, catalog: Any) -> Prediction:
    """Masses and concentrations from new shear profiles, under a fitted model that is not refitted.

    Parameters
    ----------
    catalog
        A `Catalog`, or anything that `read_catalog` takes. The run's cosmology and effects apply, and the
        catalogue's own radial range. It may have been read with any of the run's observables.

    Returns
    -------
    Prediction
        With the columns of ``clusters.ecsv``, and ``trusted``.
    """
    catalog = catalog if isinstance(catalog, Catalog) else read_catalog(catalog)
    catalog = catalog.prepared(posterior.config.cosmology, catalog.config)
    catalog = _with_surveys(_with_observables(catalog, posterior.catalog.observables), posterior)
    check_measurements(catalog, posterior.config)
    check_redshifts(posterior.config, catalog.z_lens)
    clusters = clusters_of(posterior, catalog)
    _check(posterior, catalog, clusters)
    *values, draws, nodes = _summarise(posterior, clusters).cpu().numpy()
    named = dict(zip(cluster_posteriors.columns(clusters), values, strict=True))
    columns = engine.cluster_table(catalog.ids, named)
    columns["trusted"] = (nodes >= FEWEST_NODES) & (draws >= FEWEST_DRAWS) & posterior.trusted
    return Prediction(columns, _notes(posterior, catalog), mass_definition=posterior.mass_definition)
