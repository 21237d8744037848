"""Validating `Rows` and arranging them as a `Catalog`. Every format passes through here."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyhier.catalog import checks, covariance, limits, plausibility
from pyhier.catalog.catalog import Catalog
from pyhier.catalog.columns import PADDING, Field
from pyhier.catalog.config import CatalogConfig
from pyhier.catalog.readers import properties
from pyhier.catalog.readers.grid import arrange, by_radius, gather
from pyhier.catalog.readers.matrices import read_matrices
from pyhier.catalog.readers.rows import Rows
from pyhier.catalog.table import Problems, listing
from pyhier.errors import InputError

_PER_CLUSTER = ("z_lens", "z_lens_err")


def assemble(rows: Rows, config: CatalogConfig) -> Catalog:
    fields, ids, notes = rows.fields, rows.labels.ids, rows.notes
    names = {role: field.name for role, field in fields.items()}
    counts = np.bincount(rows.labels.per_row)
    correlated = "covariance" in fields or bool(config.covariance_path)
    if config.resamples and not correlated:
        raise InputError("[catalog.covariance] sets resamples, but there is no covariance: give its path")
    limits.check_size(rows.origin, len(ids), int(counts.max()), matrices=correlated)
    in_file = arrange(rows.labels.per_row, counts)
    matrices = _matrices(rows, config, in_file, counts) if correlated else None
    names.setdefault("error", "covariance")

    live = _drop_empty_bins(rows)
    problems = Problems()
    checks.check_rows(fields, live, problems)
    if "nz_index" in fields:
        advice = "Give a source distribution for every cluster and bin that has a signal"
        lacking = np.flatnonzero(live & np.isnan(fields["nz_index"].values))
        problems.add(lacking, lambda row: f"{fields['signal'].where(row)}: there is no N(z)", advice)
    # A bin that lacks its radius is refused already, and stays for the checks of its cluster.
    radius = fields["radius"].values
    grid, order = by_radius(in_file, np.where(live, np.where(np.isnan(radius), 0, radius), np.nan))
    arrays: dict[str, Any] = {role: gather(field.values, grid) for role, field in fields.items()}
    _check_clusters(fields, arrays, grid, ids, problems)
    problems.refuse()

    for role, field in fields.items():
        if field.unit is not None and field.unit.scale != 1:
            arrays[role] = arrays[role] * field.unit.scale
    for role in _PER_CLUSTER:
        arrays[role] = arrays[role][:, 0].copy() if role in arrays else np.zeros(len(ids))
    measured = ~np.isnan(arrays["radius"][:, 0])
    if (unknown := np.isnan(arrays["z_lens_err"]) & measured).any():
        notes.append(f"With no z_lens_err, these redshifts are taken as exact: {listing(ids[unknown], 5)}.")
    arrays["z_lens_err"] = np.nan_to_num(arrays["z_lens_err"])
    radius_unit, signal_unit = fields["radius"].unit, fields["signal"].unit
    assert radius_unit is not None
    if matrices is not None:
        used = ~np.isnan(arrays["radius"])
        scale = signal_unit.scale if signal_unit else 1
        arrays["covariance"] = covariance.reordered(matrices, order, used) * scale**2
        covariance.validate(arrays["covariance"], used, ids, rows.origin, config.resamples)
    if rows.nz is not None:
        arrays.update(nz_z=rows.nz.z, nz_weight=rows.nz.weight)
    catalog = Catalog(
        ids=ids,
        radius_unit=radius_unit.base,
        signal_unit=signal_unit.base if signal_unit else "",
        config=config,
        reading=tuple(rows.reading),
        **arrays,
    )
    if not measured.all():
        if not config.observables:
            notes.append(f"Dropped the clusters that have no usable bin: {listing(ids[~measured], 5)}.")
        catalog = catalog.select(measured)
    if rows.parts:
        catalog = properties.attach(catalog, rows.parts, notes)
    return replace(catalog, notes=(*notes, *plausibility.check_sample(catalog, names)))


def _drop_empty_bins(rows: Rows) -> np.ndarray:
    """Flag the rows to keep, and count the others in the notes."""
    fields = rows.fields
    live, unweighted = checks.usable_bins(fields["signal"], fields["error"])
    if not live.any():
        raise InputError(
            f"{rows.origin}: no bin has both a value of {fields['signal'].name} and a positive "
            f"{fields['error'].name}, so there is no cluster to fit"
        )
    empty = ~live & ~unweighted
    if rows.wide:  # cells that only pad an array are not bins
        padding = ~(fields["radius"].values > 0)
        empty, unweighted = empty & ~padding, unweighted & ~padding
    for dropped, reason in (empty, "no measured signal"), (unweighted, "an error that is zero or missing"):
        if count := np.count_nonzero(dropped):
            cluster = rows.labels.ids[np.unique(rows.labels.per_row[dropped])]
            rows.notes.append(
                f"Dropped {count:,} bin{'s' if count > 1 else ''} with {reason}, in {listing(cluster, 5)}."
            )
    return live


def _check_clusters(
    fields: dict[str, Field],
    arrays: dict[str, np.ndarray],
    grid: np.ndarray,
    ids: np.ndarray,
    problems: Problems,
) -> None:
    """Record the rows that contradict or repeat another of their cluster."""
    bins = grid.shape[1]

    def report(role: str, bad: np.ndarray, other: Any, link: str, advice: str) -> None:
        field, rows = fields[role], grid.ravel()
        cluster, place = np.nonzero(bad)
        problems.add(
            cluster * bins + place + 1,
            lambda cell: (
                f"{field.cite(rows[cell])} for cluster {ids[cell // bins]}, "
                f"{link} {field.cite(rows[other(cell)])}"
            ),
            advice,
        )

    for role in filter(arrays.__contains__, _PER_CLUSTER):
        values = arrays[role]
        if role == "z_lens_err":  # none in one row and some in another is a contradiction too
            values = np.where(np.isnan(values) & ~np.isnan(arrays["radius"]), 0, values)
        differs = (values > values[:, :1] + 1e-6) | (values < values[:, :1] - 1e-6)
        advice = f"A cluster has one {role}. Check for two clusters with one id, or exchanged columns"
        report(role, differs[:, 1:], lambda cell: cell - cell % bins, "but", advice)
    radius = arrays["radius"]
    repeated = radius[:, 1:] == radius[:, :-1]
    if repeated.any():
        # Tomography measures one annulus several times, each with other sources and so another signal.
        source = next(
            (arrays[role] for role in ("z_source", "beta", "nz_index") if role in arrays), radius * 0
        )
        clusters = np.flatnonzero(repeated.any(axis=1))
        repeated[:] = False
        for values in source, arrays["signal"]:
            order = np.lexsort((values[clusters], radius[clusters]))
            ordered = np.take_along_axis(values[clusters], order, 1)
            repeated[clusters] |= (ordered[:, 1:] == ordered[:, :-1]) & (np.diff(radius[clusters]) == 0)
        advice = "Each bin is listed once. Check for repeated rows, or two clusters with one id"
        report("radius", repeated & (radius[:, 1:] > 0), lambda cell: cell - 1, "as in", advice)
    if fields["signal"].unit and "z_source" in arrays:
        front = grid[arrays["z_source"] <= arrays["z_lens"]]
        advice = "A DeltaSigma needs sources behind the lens. Check that the redshifts are not exchanged"
        problems.add(front, fields["z_source"].cite, advice)


def _matrices(rows: Rows, config: CatalogConfig, grid: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(N, B, B) covariances in the order of the file. Sets the error field to the root of the diagonal."""
    fields, ids, bins = rows.fields, rows.labels.ids, grid.shape[1]
    signal, column = fields["signal"], fields.pop("covariance", None)
    if config.covariance_path:
        matrices = read_matrices(config, ids, counts)
    else:
        assert column is not None
        if column.values.shape[1] != bins:
            raise InputError(
                f"{rows.origin}, column {column.name}: each row needs its covariance with all {bins} bins of "
                f"its cluster, and has {column.values.shape[1]} values"
            )
        matrices = gather(column.values, grid)
    variance = np.diagonal(matrices, axis1=1, axis2=2)
    measured = ~np.isnan(gather(signal.values, grid))
    if (negative := ((variance < 0) & measured).any(axis=1)).any():
        raise InputError(
            f"{rows.origin}: the covariance of {listing(ids[negative], 3)} has a negative variance"
        )
    sd = np.sqrt(np.where(measured & (variance >= 0) & (variance < PADDING**2), variance, np.nan))
    # A matrix has no labels, so it is matched to shuffled rows only where the errors confirm the match.
    radius = gather(fields["radius"].values, grid)
    shuffled: Any = (radius < np.fmax.accumulate(radius, axis=1)).any(axis=1) & (not rows.wide)
    if (error := fields.get("error")) is not None:
        scale = error.unit.scale / signal.unit.scale if error.unit and signal.unit else 1
        stated = gather(error.values, grid) * scale
        _check_diagonal(sd, stated, shuffled, ids, rows.origin)
        sd = np.where(stated > 0, sd, stated)  # a bin masked through its error stays masked
    elif shuffled.any():
        raise InputError(
            f"{rows.origin}: the rows of {listing(ids[shuffled], 3)} are not by increasing radius, so the "
            "order of the covariance is unclear. Sort them, or add the error column to confirm it"
        )
    values = np.empty_like(signal.values)
    values[grid[grid >= 0]] = sd[grid >= 0]
    fields["error"] = replace(signal, values=values, name=error.name if error else "covariance")
    return matrices


def _check_diagonal(
    sd: np.ndarray, error: np.ndarray, shuffled: np.ndarray, ids: np.ndarray, origin: str
) -> None:
    """Compare the root of the diagonal with the error column, which may hold shape noise alone."""
    with np.errstate(all="ignore"):
        ratio = sd / error
    off = (ratio < 0.2) | (ratio > 20) | (shuffled[:, None] & (np.abs(ratio - 1) > 0.01))
    if (bad := (off & (error > 0)).any(axis=1)).any():
        raise InputError(
            f"{origin}: the covariance of {listing(ids[bad], 3)} does not match the error column. It must be "
            "in the square of the signal's unit and in the order of the rows, and not an inverse or a "
            "correlation matrix"
        )
