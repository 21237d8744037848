"""From any of a new cluster's quantities to all of them, over the population's posterior (section 3)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pyhier.analysis.conditioning import UNMEASURED, MixtureDraws, Observations, condition, decorrelate
from pyhier.analysis.measurements import MeasuredTable, read_measurements
from pyhier.catalog import Catalog
from pyhier.catalog.table import listing
from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior
from pyhier.regression import regress

FEWEST_DRAWS = 30  # effective draws of the population behind a trusted row
_MOST_DRAWS = 8000
_MOST_TILTED = 500  # draws under a mass function, where each costs a quadrature and all count evenly
_LOOSEST = 1.5  # the sd that a row's own measurements may leave in ln M, under a mass function


@dataclass(frozen=True, repr=False)
class Prediction:
    """The posterior of each new cluster. ``prediction["lnM_mean"]`` is a column.

    Attributes
    ----------
    columns
        ``cluster_id``, ``NAME_mean`` and ``NAME_sd`` for each component, and ``trusted``. A row is not
        trusted if the run is not, or if it lies so far out that a few draws carry all the weight.
    notes
        How the input was understood.
    error
        The largest error, in sd, found in testing the shortcut that large tables take; else zero.
    mass_definition
        Of ``lnM`` and ``lnc``. The mass is the halo's.
    """

    columns: dict[str, np.ndarray]
    notes: tuple[str, ...] = ()
    error: float = 0.0
    mass_definition: str = "200c"

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def __len__(self) -> int:
        return len(self.columns["cluster_id"])

    @property
    def trusted(self) -> bool:
        return bool(self.columns["trusted"].all())

    def __repr__(self) -> str:
        return f"<Prediction for {len(self):,} clusters: {', '.join(self.columns)}>"


def population_notes(posterior: Posterior) -> tuple[str, ...]:
    """Which population new clusters are taken from, where that is not the run's own sample."""
    if posterior.config.selection is None:
        return ()
    name = posterior.config.selection.observable
    return (f"A cluster with no value of {name} is taken from the parent population, before the selection.",)


def has_depths(catalog: Catalog, observable: str) -> bool:
    return catalog.depth is not None and not np.isnan(catalog.column("depth", observable)).all()


def _noise_notes(posterior: Posterior, seen: MeasuredTable) -> tuple[str, ...]:
    """Where a table's lognormal errors are not the run's noise. What they cannot stand for is refused."""
    notes = []
    for name, table in posterior.config.observables.items():
        if name in seen.linear and table.noise in ("poisson", "sz"):
            raise InputError(
                f"this run's {name} has {table.noise} noise, and a table's errors are lognormal. Give an "
                f"estimate of the true value as ln{name} with ln{name}_err, or add {name} to a catalogue of "
                "shear profiles (--profiles), which takes that noise as it is"
            )
        if name in seen.linear and table.noise == "normal":
            notes.append(
                f"The run's {name} has normal noise, but here {name}_err / {name} is taken as the error of "
                "its logarithm. That is right only where the error is a small part of the value."
            )
        given = not np.isnan(seen.value[:, posterior.components.index(f"ln{name}")]).all()
        if given and has_depths(posterior.catalog, name):
            notes.append(
                f"The run had a {name}_depth. These values of {name} are taken to be at a depth of 1."
            )
    return tuple(notes)


def _parts(posterior: Posterior, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, covariance and weight of each part of each draw: (S, K, ...)."""
    mu, sigma = posterior.population(count)
    if posterior.config.population.shape != "mixture":
        return mu[:, None], sigma[:, None], np.ones((len(mu), 1))
    draws, parts = posterior.thinned(count), range(1, posterior.config.population.components + 1)
    weight, offset, width = (
        np.stack([draws[f"mixture_{kind}_{k}"] for k in parts], 1) for kind in ("weight", "offset", "width")
    )
    # The parts differ in ln M at fixed redshift, and every other component follows by its slope on that.
    covariates = [i for i, name in enumerate(posterior.components) if name in ("lnM", "ln1pz")]
    slopes = regress(sigma, covariates)[0][:, :1]
    excess_variance = width**2 - (weight * (offset**2 + width**2)).sum(1, keepdims=True)
    along = slopes[..., None] * slopes[..., None, :]
    mean = mu[:, None] + slopes * offset[..., None]
    covariance = sigma[:, None] + along * excess_variance[..., None, None]
    return mean, covariance, weight


def _mixture(posterior: Posterior, count: int) -> tuple[MixtureDraws, np.ndarray, np.ndarray]:
    """The distinct draws, in units of a new cluster's mean and sd, and those two."""
    mu, sigma = posterior.population(count)
    centre, scale = mu.mean(0), np.sqrt(np.diagonal(sigma.mean(0)) + mu.var(0))
    flat = np.hstack([mu, sigma.reshape(len(mu), -1)])
    _, first, repeats = np.unique(flat, axis=0, return_index=True, return_counts=True)
    mean, covariance, part_weight = (field[first] for field in _parts(posterior, count))
    moments, weight = ((mean - centre) / scale, covariance / np.outer(scale, scale)), repeats / len(mu)
    # Under a selection, what a row says of the population depends on how the row was chosen.
    even = posterior.config.selection is not None
    return MixtureDraws(*moments, part_weight, weight, weight, even), centre, scale


def _under_mass_function(
    posterior: Posterior,
    mixture: MixtureDraws,
    rows: Observations,
    seen: MeasuredTable,
    ln_mass: np.ndarray,
    scale: float,
) -> tuple[MixtureDraws, Observations]:
    """The mixture and the rows with the mass function's factor. Each row is measured from its ``ln_mass``."""
    from pyhier.analysis.published_corrections import mass_function_tilt
    from pyhier.population.published import check_redshifts

    components, typical = posterior.components, mixture.typical()
    ln1pz = np.full(len(ln_mass), np.log1p(posterior.catalog.z_lens).mean())
    if "ln1pz" in components:
        ln1pz = seen.value[:, components.index("ln1pz")]
    if (unknown := np.isnan(ln1pz)).any():
        raise InputError(
            f"a mass function needs a redshift, and there is none for {listing(seen.ids[unknown], 5)}"
        )
    check_redshifts(posterior.config, np.expm1(ln1pz))
    variance = condition(typical, rows)[0][:, len(components)] ** 2
    if (loose := variance * (1 / typical.covariance[0, 0, 0, 0] + (scale / _LOOSEST) ** 2) > 1).any():
        raise InputError(
            f"nothing ties {listing(seen.ids[loose], 5)} to a mass, and a mass function has ever more "
            f"small haloes. Give a mass, or a value of {' or '.join(posterior.catalog.observables)}"
        )
    tilt = mass_function_tilt(posterior, scale)
    return mixture._replace(tilt=tilt), rows._replace(place=np.stack([ln_mass, ln1pz], 1))


def _checked_covariance(
    covariance: ArrayLike, seen: MeasuredTable, components: tuple[str, ...]
) -> np.ndarray:
    """The errors' covariances, (N, n, n), with zeros in the rows and columns of what is missing."""
    count, n = seen.value.shape
    matrix = np.asarray(covariance, float)
    if matrix.shape not in ((n, n), (count, n, n)):
        raise InputError(
            f"covariance must have shape {(n, n)} or {(count, n, n)}, in the order {', '.join(components)}"
        )
    if seen.error.any() or seen.correlation is not None:
        raise InputError("give the errors either as _err columns or as a covariance, not both")
    there = ~np.isnan(seen.value)
    matrix = np.where(there[:, :, None] & there[:, None], matrix, 0.0)
    if not np.isfinite(matrix).all():
        raise InputError("covariance must be finite; mark a missing value by NaN in the table")
    sd = np.sqrt(np.abs(np.diagonal(matrix, axis1=1, axis2=2))) + 1e-100
    correlation = matrix / sd[:, :, None] / sd[:, None]
    bad = (np.abs(correlation - correlation.mT) > 1e-6).any((1, 2)) | (
        np.linalg.eigvalsh(correlation)[:, 0] < -1e-8
    )
    if bad.any():
        raise InputError(
            f"the covariance of row {bad.argmax() + 1} is not symmetric and positive semi-definite"
        )
    return matrix


def predict(posterior: Posterior, table: Any, *, covariance: ArrayLike | None = None) -> Prediction:
    """Each component of new clusters, given exact, noisy or missing measurements of any of them.

    Each row is a separate cluster from the fitted population, and does not inform the other rows.

    Parameters
    ----------
    table
        A file, a table or a mapping of columns: ``cluster_id``, and any of ``lnM``, ``lnc``, ``ln1pz``
        and ``lnNAME`` with ``lnM_err`` and so on. Or in linear units ``M200c`` (Msun) and ``c200c``, under
        the run's mass definition, ``z_lens`` and an observable's ``NAME``. NaN is missing.
    covariance
        Correlated errors of the logarithms, in place of the ``_err`` columns: (n, n) or (rows, n, n),
        in the order of ``posterior.components``. Entries for missing values are not read.

    Raises
    ------
    InputError
        If the table cannot be read without a guess; if it has a count, a significance, a limit or a depth,
        which need `predict_profiles`; or if under a mass function a row has no redshift or nothing that
        ties it to a mass.
    """
    components, n, population = posterior.components, len(posterior.components), posterior.config.population
    tilted, held = population.shape == "mass_function", population.concentration != "free"
    seen = read_measurements(table, components, posterior.mass_definition)
    mixture, centre, scale = _mixture(posterior, _MOST_TILTED if tilted else _MOST_DRAWS)
    missing = np.isnan(seen.value)
    if held and not missing[:, 1].all():
        raise InputError(
            f"this run holds the concentration at {population.concentration}, and cannot take a measured one"
        )
    start = np.where(missing, centre, seen.value)
    value, notes, matrix = (start - centre) / scale, seen.notes + _noise_notes(posterior, seen), None
    error = np.where(missing, 0, (seen.error / scale).clip(max=UNMEASURED**0.5))
    if covariance is not None:
        matrix = _checked_covariance(covariance, seen, components) / np.outer(scale, scale)
        notes = tuple(note for note in notes if "taken as exact" not in note)
    elif seen.correlation is not None:
        matrix = seen.correlation * error[:, :, None] * error[:, None]
    if matrix is None:
        rows = Observations(value, np.where(missing, UNMEASURED, error**2))
    else:
        rows = decorrelate(value, matrix + UNMEASURED * missing[:, :, None] * np.eye(n))
    if tilted:
        mixture, rows = _under_mass_function(posterior, mixture, rows, seen, start[:, 0], scale[0])
    result, worst = condition(mixture, rows)
    columns = {"cluster_id": seen.ids}
    for i, name in enumerate(components):
        columns[f"{name}_mean"] = start[:, i] + scale[i] * result[:, i]
        columns[f"{name}_sd"] = scale[i] * result[:, n + i]
    if held:
        from pyhier.analysis.published_corrections import held_concentration

        columns |= held_concentration(posterior, columns)
    columns["trusted"] = (result[:, -1] >= FEWEST_DRAWS) & posterior.trusted
    return Prediction(columns, notes + population_notes(posterior), worst, posterior.mass_definition)
