"""From a survey and a model to a catalogue: the haloes, their lenses, and the measurements of both."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyhier.catalog import Catalog, CatalogConfig
from pyhier.catalog.columns import wanted
from pyhier.errors import InputError
from pyhier.lensing.cosmology import Cosmology
from pyhier.simulation.measurements import Instrument
from pyhier.simulation.population import (
    concentration_residuals,
    draw_gaussian,
    measure_redshifts,
    true_parameters,
)
from pyhier.simulation.presets import Survey, survey
from pyhier.simulation.sample import Simulation
from pyhier.specification import COMPONENTS, Specification

_MOST_ROWS = 160_000_000
_ARCMIN = np.pi / 10_800


def _bins(model: Survey, with_edges: bool) -> dict[str, np.ndarray]:
    edges = np.geomspace(*model.radius_mpc, model.bins + 1)
    radii = {"radius": np.sqrt(edges[1:] * edges[:-1])}
    radii |= {"radius_min": edges[:-1], "radius_max": edges[1:]} if with_edges else {}
    return {name: values.astype(np.float32) for name, values in radii.items()}


def _layout(model: Survey, z: np.ndarray, bins: dict[str, np.ndarray], rng: np.random.Generator) -> Catalog:
    """The catalogue before anything is measured: the true redshifts, the bins and the surveys."""
    digits = len(str(model.n - 1))
    ids = np.strings.add("c", np.strings.zfill(np.arange(model.n).astype(f"U{digits}"), digits))
    rows = bins | {"signal": 0, "error": 1, "z_source": model.z_source}
    fields: dict[str, Any] = {
        name: np.broadcast_to(np.asarray(row, float), (model.n, model.bins)) for name, row in rows.items()
    }
    if names := tuple(sorted(model.surveys)):
        shares = np.cumsum([model.surveys[name] for name in names])
        index = np.searchsorted(shares / shares[-1], (rng.permutation(model.n) + 0.5) / model.n)
        fields |= {"surveys": names, "survey_index": index.astype(float)}
    return Catalog(ids=ids, z_lens=z, z_lens_err=np.zeros(model.n), radius_unit="Mpc", **fields)


def _errors(model: Survey, shear: np.ndarray, z: np.ndarray, cosmology: Cosmology) -> np.ndarray:
    if model.fractional_error:
        return model.fractional_error * np.abs(shear)
    edges = np.geomspace(*model.radius_mpc, model.bins + 1)
    area = np.pi * np.diff(edges**2) / (cosmology.angular_diameter_distance(z)[:, None] * _ARCMIN) ** 2
    return model.shape_noise / np.sqrt(model.source_density * area)


def _check_truth(model: Survey, free: list[str]) -> None:
    if unknown := sorted(set(model.truth) - set(free)):
        raise InputError(
            f"simulate.truth names {unknown[0]}, but the free parameters are: {', '.join(free) or 'none'}"
        )


def simulate(
    preset: str = "xxl",
    n: int | None = None,
    *,
    seed: int = 0,
    config: Specification | None = None,
    **changes: Any,
) -> Simulation:
    """A preset, with any ``changes`` to it, under the model of ``config``. See `pyhier.simulate`."""
    model = survey(preset, **changes, **({} if n is None else {"n": n}))
    if model.n * model.bins > _MOST_ROWS:
        raise InputError(
            f"{model.n:,} clusters of {model.bins} bins are past the limit of {_MOST_ROWS:,} rows"
        )
    if seed < 0:
        raise InputError("the seed cannot be negative")
    wanted(CatalogConfig(), tuple(model.observables))  # refuses names that a catalogue cannot have
    from pyhier.simulation.cuts import cut_of
    from pyhier.simulation.haloes import reshape
    from pyhier.simulation.lenses import draw_lenses, free_parameters, needs_edges
    from pyhier.simulation.observables import draw_observables
    from pyhier.simulation.residuals import Correlations

    config, rng = config or Specification(), np.random.default_rng(seed)
    x, moments = draw_gaussian(model, rng)
    z, bins = np.expm1(x[:, 2]), _bins(model, model.edges or needs_edges(config))
    redshifts, layout = measure_redshifts(model, z, rng), _layout(model, z, bins, rng)
    correlations = Correlations.of(tuple(model.observables), config, model.truth)
    _check_truth(model, [*free_parameters(config, layout), *correlations.parameters])
    parameters = true_parameters(moments, model, config, correlations.matrix[:-1, :-1])

    instruments = [Instrument.of(name, law, config, model.n, rng) for name, law in model.observables.items()]
    cut = cut_of(instruments, config, replace(layout, z_lens=redshifts["z_lens"]))
    uncorrelated = concentration_residuals(x, moments, rng)
    if cut or model.mixture or config.population.shape != "gaussian" or config.population.needs_pivot:
        x, parts = reshape(x, moments, model, config, cut, rng)
        parameters |= parts
    observed = draw_observables(instruments, x, uncorrelated, correlations, cut, rng)
    x[:, 1] += moments.regress(1, [0, 2])[1] * (observed.concentration - uncorrelated)
    lenses = draw_lenses(x, layout, config, model.truth, observed.lensing, rng)
    error = _errors(model, lenses.signal, z, config.cosmology)
    per_bin = {"gt": lenses.signal + error * rng.standard_normal(error.shape) + lenses.noise, "gt_err": error}

    # Seven digits keep a million clusters' file small, and are far more than the noise deserves.
    columns = {
        "cluster_id": layout.ids.repeat(model.bins),
        **{name: values.astype(np.float32).repeat(model.bins) for name, values in redshifts.items()},
        **{f"{name}_mpc": np.tile(values, model.n) for name, values in bins.items()},
        **{name: values.astype(np.float32).ravel() for name, values in per_bin.items()},
    }
    if layout.survey_index is not None:
        columns["survey"] = np.array(layout.surveys)[layout.survey_index.astype(int)].repeat(model.bins)
    clusters = {"cluster_id": layout.ids, **dict(zip(COMPONENTS, x.T.copy(), strict=True)), **lenses.clusters}
    # A luminosity in erg/s is past the range of float32.
    columns |= {name: values.repeat(model.bins) for name, values in observed.columns.items()}
    parameters |= correlations.parameters | lenses.parameters
    noise = {instrument.name: instrument.noise for instrument in instruments}
    return Simulation(columns, clusters | observed.truth, parameters, tuple(model.observables), noise)
