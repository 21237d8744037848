"""Check the config's relations and kinds of measurement against a catalogue, and fill in their defaults."""

import math
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from pyhier.catalog.table import listing
from pyhier.errors import InputError
from pyhier.likelihood.effects import effects_from
from pyhier.population.measurements import rough_logarithms
from pyhier.population.noise import MOST_POISSON_ERROR
from pyhier.specification import (
    ObservableConfig,
    OpenPrior,
    PopulationConfig,
    Prior,
    RelationConfig,
    Specification,
    check_correlation,
)

if TYPE_CHECKING:
    from pyhier.catalog import Catalog

_MOST_NOT_GAUSSIAN = 3
# Default priors. The scatter's is the paper's, Gamma(2, rate 3).
_OBSERVABLE = {
    "mass_slope": Prior(0.0, 2.0),
    "redshift_slope": Prior(0.0, 3.0),
    "scatter": Prior(2 / 3, 2**0.5 / 3),
}
_CONCENTRATION = {"mass_slope": Prior(0.0, 0.3), "redshift_slope": Prior(0.0, 1.0)}


def check_relations(catalog: "Catalog", specification: Specification) -> None:
    """Refuse a table or a correlation that names no component of this fit, or contradicts another."""
    names = catalog.observables
    for name, table in specification.observables.items():
        if name not in names:
            raise InputError(
                f"the config has a table for {name}, which is not an observable: add --observable {name}"
            )
        for other, value in table.correlation.items():
            where = f"observables.{name}.correlation.{other}"
            check_correlation(value, where)
            if other == name or other not in ("c", *names):
                raise InputError(f"{where}: name c or another observable")
            if name in specification.observables.get(other, ObservableConfig()).correlation:
                raise InputError(f"{where} is also stated in [observables.{other}]; keep one")
    for effect in effects_from(specification.effects):
        for other in effect.lensing_mass_correlation():
            if other not in ("c", *names):
                raise InputError(
                    f"effects.{effect.name}.correlation names {other}, which is not c or an observable"
                )
    held, own = specification.population.concentration, specification.concentration
    if held != "free" and own is not None and own != RelationConfig(scatter=own.scatter):
        raise InputError(
            f"the concentration is held at {held}, so [concentration] can state only its scatter"
        )


def _has_limits(catalog: "Catalog", name: str) -> bool:
    return not all(np.isnan(catalog.column(side, name)).all() for side in ("upper", "lower"))


def check_measurements(catalog: "Catalog", specification: Specification) -> None:
    """Refuse measurements that a resolved specification's noise could not have made."""
    assert (catalog.observed_covariance is None) == (not catalog.observables)
    for j, name in enumerate(catalog.observables):
        table, error = specification.observables[name], catalog.column("measured_err", name)
        values = np.array([catalog.column(field, name) for field in ("measured", "upper", "lower")])
        if _has_limits(catalog, name) and not table.limits:
            raise InputError(f"{name} has limits here, but had none in the fit")
        impossible = {"lognormal": values <= 0, "poisson": (values < 0) & (error == 0)}.get(table.noise)
        if impossible is not None and impossible.any():
            ids = listing(catalog.ids[impossible.any(0)], 5)
            raise InputError(
                f"{table.noise} noise cannot give the {name} of {ids}. "
                f'If its errors are in linear units, set noise = "normal" in [observables.{name}]'
            )
        if table.noise == "poisson" and (noisy := error > MOST_POISSON_ERROR).any():
            raise InputError(
                f"{name}_err is over {MOST_POISSON_ERROR:g} counts for {listing(catalog.ids[noisy], 5)}. "
                'Such counts are Gaussian: add their Poisson variance to the error, and set noise = "normal"'
            )
        others = np.delete(catalog.observed_covariance[:, j], j, 1)  # type: ignore[index]
        if table.noise != "lognormal" and np.nan_to_num(others).any():
            raise InputError(f"{name} has {table.noise} noise, which cannot be correlated with another's")
    special = [name for name, table in specification.observables.items() if not table.is_gaussian]
    if len(special) > _MOST_NOT_GAUSSIAN:
        raise InputError(
            f"{listing(special)} have limits or noise that is not lognormal, and a fit can take only "
            f"{_MOST_NOT_GAUSSIAN} such observables"
        )


def _filled[R: RelationConfig](
    table: R, population: PopulationConfig, normalisation: OpenPrior, **defaults: Prior
) -> R:
    """A relation's table, with defaults for all that it leaves out."""
    pivots = {"pivot_mass": population.pivot_mass, "pivot_redshift": population.pivot_redshift}
    table = replace(
        table, **{key: x for key, x in (defaults | pivots).items() if getattr(table, key) is None}
    )
    stated = OpenPrior() if table.ln_normalisation is None else table.ln_normalisation
    if isinstance(stated, OpenPrior):
        stated = OpenPrior(
            normalisation.mean if stated.mean is None else stated.mean, stated.sd or normalisation.sd
        )
    return replace(table, ln_normalisation=stated)


def _away_from_sample(table: RelationConfig, population: PopulationConfig) -> float:
    """How far a relation's pivots lie from the sample's, in ln M plus ln(1+z)."""
    assert population.pivot_mass and population.pivot_redshift is not None
    redshift = population.pivot_redshift if table.pivot_redshift is None else table.pivot_redshift
    by_mass = math.log((table.pivot_mass or population.pivot_mass) / population.pivot_mass)
    return abs(by_mass) + abs(math.log((1 + redshift) / (1 + population.pivot_redshift)))


def with_relations[S: Specification](catalog: "Catalog", specification: S) -> S:
    """A specification that has its pivots, with every number or prior of every relation."""
    population, observables = specification.population, {}
    for j, name in enumerate(catalog.observables):
        as_read = ObservableConfig(noise=catalog.config.noise.get(name, "lognormal"))
        table, values = specification.observables.get(name, as_read), rough_logarithms(catalog, j)
        table = replace(table, limits=_has_limits(catalog, name))
        if not len(values):
            raise InputError(f"{name} has no positive value, so nothing sets its scale")
        # By default the normalisation follows the catalogue, so that the unit does not matter.
        width = 1 + 2 * float(values.std()) + 2 * _away_from_sample(table, population)
        observables[name] = _filled(table, population, OpenPrior(float(values.mean()), width), **_OBSERVABLE)

    concentration, papers = specification.concentration, specification.priors.lnc
    scatter = Prior(papers.tau_shape / papers.tau_rate, papers.tau_shape**0.5 / papers.tau_rate)
    if population.concentration != "free":
        stated = None if concentration is None else concentration.scatter
        concentration = RelationConfig(scatter=scatter if stated is None else stated)
    elif concentration is not None or population.shape == "mass_function":
        normalisation = OpenPrior(papers.mu_mean, papers.mu_sd)
        given = concentration or RelationConfig()
        concentration = _filled(given, population, normalisation, scatter=scatter, **_CONCENTRATION)
    return replace(specification, observables=observables, concentration=concentration)
