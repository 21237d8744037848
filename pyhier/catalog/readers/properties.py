"""Adding what belongs to whole clusters: observables, survey, offset, and clusters with no profile."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyhier.catalog import arrow, checks, limits
from pyhier.catalog.catalog import Catalog, has_measurement
from pyhier.catalog.readers import observables, surveys
from pyhier.catalog.readers.per_cluster import Gatherer, Part
from pyhier.catalog.table import Problems, listing
from pyhier.errors import InputError


def attach(catalog: Catalog, parts: list[Part], notes: list[str]) -> Catalog:
    """Complete a catalogue that holds only the clusters with a usable bin."""
    names, problems = catalog.config.observables, Problems()
    ids, rows = _all_ids(catalog, parts) if names else (catalog.ids, np.arange(len(catalog)))
    gatherer = Gatherer(parts, ids, problems)
    lensed = np.zeros(len(ids), bool)
    lensed[rows] = True
    kept = lensed
    found: dict[str, Any] = {}
    if (offset := gatherer.field("offset")) is not None:
        if offset.unit is None:
            raise InputError(
                f"{offset.where(0)}, column {offset.name} has no unit. Map it as offset_mpc, _kpc, _arcmin, "
                "_arcsec or _deg, or set offset in the table's units"
            )
        checks.check_offsets(offset, problems)
    if names:
        arrays = observables.measure(gatherer, catalog.config, notes)
        kept = lensed | has_measurement(arrays)
        found.update({field: array[kept] for field, array in arrays.items()}, observables=names)
    if not kept.all():
        notes.append(f"Dropped the clusters with no usable bin and no observable: {listing(ids[~kept], 5)}.")
    if (bare := kept & ~lensed).any():
        bins = catalog.radius.shape[1]
        limits.check_size(catalog.origin, int(kept.sum()), bins, matrices=catalog.covariance is not None)
        notes.append(f"With no shear profile, only observables are used for {listing(ids[bare], 5)}.")
        for role, values in _redshifts(gatherer, bare, names, notes).items():
            values[rows] = getattr(catalog, role)
            found[role] = values[kept]
        catalog = catalog.widened(ids[kept], np.flatnonzero(lensed[kept]))
    problems.refuse()
    if offset is not None and offset.unit is not None:
        found.update(offset=offset.values[kept] * offset.unit.scale, offset_unit=offset.unit.base)
    found["surveys"], found["survey_index"] = surveys.assign(gatherer, kept, notes)
    return replace(catalog, **found)


def _all_ids(catalog: Catalog, parts: list[Part]) -> tuple[np.ndarray, np.ndarray]:
    """The ids of every table, and the place of the catalogue's among them."""
    # A cluster table lists every cluster of the profile table.
    labels = next(part.labels for part in parts[::-1] if part.labels is not None)
    return labels.ids, arrow.find(catalog.ids, labels.ids)


def _redshifts(
    gatherer: Gatherer, bare: np.ndarray, names: tuple[str, ...], notes: list[str]
) -> dict[str, np.ndarray]:
    """z_lens and z_lens_err of the clusters flagged `bare`, which no bin has supplied."""
    z, error = gatherer.field("z_lens", bare), gatherer.field("z_lens_err", bare)
    assert z is not None
    gatherer.problems.add(
        np.flatnonzero(bare & np.isnan(z.values)),
        z.cite,
        f"A cluster with {' or '.join(names)} and no profile still needs its z_lens, "
        "in its row or in the cluster table",
    )
    fields = {"z_lens": z} if error is None else {"z_lens": z, "z_lens_err": error}
    checks.check_redshifts(fields, bare & ~np.isnan(z.values), gatherer.problems)
    if error is None:
        return {"z_lens": z.values, "z_lens_err": np.zeros(len(bare))}
    if (exact := bare & np.isnan(error.values)).any():
        notes.append(
            f"With no z_lens_err, these redshifts are taken as exact: {listing(gatherer.ids[exact], 5)}."
        )
    return {"z_lens": z.values, "z_lens_err": np.nan_to_num(error.values)}
