"""Gathering a profile table, its constants and its side tables into one row per bin."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pyhier.catalog import arrow, columns, limits
from pyhier.catalog.columns import DELTA_SIGMA, LENSING, RADII, SHEAR, Field
from pyhier.catalog.config import CatalogConfig, NzConfig, TableConfig
from pyhier.catalog.readers import observables
from pyhier.catalog.readers.distributions import Distributions, normalise, read_distributions
from pyhier.catalog.readers.per_cluster import Part
from pyhier.catalog.table import Labels, Locator, Problems, RawTable, listing
from pyhier.catalog.units import combine
from pyhier.errors import InputError

_GENERIC = ("signal", "error", "cross", "cross_error")


@dataclass
class Rows:
    """Fields with one entry per bin. Shear and DeltaSigma both go by signal, error, cross and cross_error."""

    origin: str
    labels: Labels
    fields: dict[str, Field]
    wide: bool  # the file had one row per cluster
    nz: Distributions | None
    notes: list[str]
    reading: list[str]
    parts: list[Part]  # where the properties of whole clusters are, if there are any


def gather_rows(table: RawTable, config: CatalogConfig, clusters: RawTable | None) -> Rows:
    """Match the columns of the profile and cluster tables to their roles, and read them with their units."""
    if len(table) > limits.MAX_CELLS:
        raise InputError(f"{table.origin} has {len(table):,} rows, and the limit is {limits.MAX_CELLS:,}")
    side = config.clusters or TableConfig()
    further = config.observables
    constants = {columns.role_of(key, "catalog.constants", further)[0]: key for key in config.constants}
    settled = {
        *constants,
        *(
            {columns.role_of(key, "catalog.clusters.columns", further)[0] for key in side.columns}
            - {"cluster_id"}
        ),
        *(["nz"] if config.nz and config.nz.path else []),
    }
    matched = columns.match_columns(table, config, "catalog", settled, further)
    notes = [*table.notes]
    notes += [
        f"The config's {role} replaces the column {matched.pop(role)[0]}."
        for role in sorted(settled & set(matched))
    ]
    joined = (
        {}
        if clusters is None
        else columns.match_columns(clusters, side, "catalog.clusters", {*settled, *matched}, further)
    )
    joined = {role: match for role, match in joined.items() if role not in constants or role == "cluster_id"}
    roles = {*matched, *(set(joined) - {"cluster_id"}), *settled}
    if config.covariance_path:
        roles.add("covariance")
    columns.require_roles(table, roles, config.reduced)
    observables.require_columns([table, *([] if clusters is None else [clusters])], roles, config)
    if not len(table):
        raise InputError(f"{table.origin} has no rows, so there is no cluster to fit")

    problems = Problems()
    labels = problems.attempt(_labels, table, config, matched)
    fields = problems.attempt(columns.read_fields, table, config, "catalog", matched, further)
    problems.refuse()
    parts = [Part(table, labels, dict(fields), matched.get("survey", (None,))[0])]
    fixed = {role: key for role, key in constants.items() if role not in ("cluster_id", "survey")}
    fields |= {role: _constant(config, key, len(table)) for role, key in fixed.items()}
    if clusters is not None:
        parts.append(part := _join(fields, labels, clusters, config, joined))
        notes += clusters.notes
        assert part.labels is not None
        if not further and len(extra := part.labels.ids[arrow.find(part.labels.ids, labels.ids) < 0]):
            notes.append(f"These clusters of the cluster table have no profile: {listing(extra, 5)}.")
    parts.append(_constants(config, fixed))
    unused = [name for name in table.names if name not in {column for column, _ in matched.values()}]
    notes += columns.near_misses(unused, roles)
    reading = [f"cluster_id: {matched['cluster_id'][0] if 'cluster_id' in matched else 'a constant'}"]
    reading += [
        f"{role}: {field.name}"
        + (f", of {field.where(0).rpartition(', ')[0]}" if role in joined and role not in matched else "")
        for role, field in fields.items()
    ]
    if clusters is not None:
        reading += [
            f"{role}: {column}, of {clusters.origin}"
            for role, (column, _) in joined.items()
            if role not in LENSING
        ]
    reading += [f"survey: {matched['survey'][0]}"] if "survey" in matched else []
    reading += [f"ignored: {listing(unused)}"] * bool(unused)

    fields = _with_units(
        {role: field for role, field in fields.items() if role in LENSING}, table.origin, notes
    )
    kept = None
    if further:
        labels, fields, kept = _without_blank_clusters(labels, fields)
    notes += columns.unit_hints(table, fields["radius"].unit)
    nz = None
    if config.nz and config.nz.path:
        nz = read_distributions(
            config, labels, _bins(table, matched["bin"][0], kept) if "bin" in matched else None
        )
    parts = parts if roles - set(LENSING) else []
    rows = Rows(table.origin, labels, fields, fields["signal"].values.ndim > 1, nz, notes, reading, parts)
    _flatten(rows, config.nz or NzConfig())
    return rows


def _labels(table: RawTable, config: CatalogConfig, matched: dict) -> Labels:
    if "cluster_id" in matched:
        return table.labels(matched["cluster_id"][0])
    name = config.constants.get("cluster_id")
    if not isinstance(name, str) or not name.strip() or len(name) > limits.MAX_ID_LENGTH:
        raise InputError('cluster_id in [catalog.constants] is a short text, such as "Abell 2744"')
    return Labels(np.array([name]), np.zeros(len(table), int))


def _without_blank_clusters(
    labels: Labels, fields: dict[str, Field]
) -> tuple[Labels, dict[str, Field], np.ndarray | None]:
    """Leave out the clusters with no signal in any row, which need no N(z) or covariance either."""
    signal, cluster = fields["signal"].values, labels.per_row
    kept = np.zeros(len(labels.ids), bool)
    kept[cluster[~np.isnan(signal).all(axis=tuple(range(1, signal.ndim)))]] = True
    if kept.all() or not kept.any():
        return labels, fields, None
    rows = np.flatnonzero(kept[cluster])
    labels = Labels(labels.ids[kept], (np.cumsum(kept) - 1)[cluster[rows]])
    return labels, {role: field.take(rows) for role, field in fields.items()}, rows


def _bins(table: RawTable, column: str, rows: np.ndarray | None) -> Labels:
    """The labels of the column of bin names, in the given rows or else in all."""
    if rows is None:
        return table.labels(column)
    text = arrow.take(table.text(column), rows)
    chosen = replace(table, names=[column], columns=[text], locate=lambda row: table.where(rows[row]))
    return chosen.labels(column)


def _constants(config: CatalogConfig, keys: dict[str, str]) -> Part:
    survey = [np.array([str(config.constants["survey"])])] if "survey" in config.constants else []
    table = RawTable("[catalog.constants]", ["survey"] * len(survey), survey)
    fields = {role: _constant(config, key, 1) for role, key in keys.items()}
    return Part(table, None, fields, "survey" if survey else None)


def _constant(config: CatalogConfig, key: str, rows: int) -> Field:
    value = config.constants[key]
    if isinstance(value, str):
        raise InputError(f"{key} in [catalog.constants] must be a number, not the text {value!r}")
    table = RawTable(
        "[catalog.constants]", [key], [np.full(rows, value)], locate=lambda _: "[catalog.constants]"
    )
    role, unit = columns.role_of(key, "catalog.constants", config.observables)
    return replace(columns.read_field(table, config, role, key, unit), name=f"{key} (constant)")


def _join(
    fields: dict[str, Field], labels: Labels, table: RawTable, config: CatalogConfig, matched: dict
) -> Part:
    """Add the lensing columns of a table with one row per cluster, and return all that it holds."""
    if "cluster_id" not in matched or len(matched) < 2:
        raise InputError(
            f"{table.origin} needs cluster_id and a column to join, such as z_lens. Name them in "
            f"[catalog.clusters.columns]. The columns are {listing(table.names)}"
        )
    listed, problems = table.labels(matched["cluster_id"][0]), Problems()
    codes = listed.per_row
    first = np.unique(codes, return_index=True)[1]
    problems.add(
        np.flatnonzero(first[codes] != np.arange(len(codes))),
        lambda row: f"{table.where(row)}, column {matched['cluster_id'][0]}: {listed.ids[codes[row]]} again",
        "The cluster table has one row per cluster",
    )
    place = arrow.find(labels.ids, listed.ids)
    if (place < 0).any():
        problems.lines.append(
            f"{table.origin} has no row for {listing(labels.ids[place < 0], 5)}. Ids are compared as text, "
            f"and it has {listing(listed.ids, 3) or 'none'}"
        )
    problems.refuse()
    rows = first[place][labels.per_row]
    side = config.clusters or TableConfig()
    held = columns.read_fields(table, side, "catalog.clusters", matched, config.observables)
    for role in filter(LENSING.__contains__, held):
        field, own = held[role].take(rows), fields.get(role)
        if own is None:
            fields[role] = field
        elif own.values.ndim == field.values.ndim == 1:
            problems.add(
                np.flatnonzero(np.abs(own.values - field.values) > 1e-3 * (1 + np.abs(own.values))),
                lambda row, own=own, field=field: f"{own.cite(row)}, but {field.cite(row)}",  # type: ignore[misc]
                f'Remove one, or prefer the cluster table with {role} = "{field.name}" in '
                "[catalog.clusters.columns]",
            )
    problems.refuse()
    return Part(table, listed, held, matched.get("survey", (None,))[0])


def _with_units(fields: dict[str, Field], origin: str, notes: list[str]) -> dict[str, Field]:
    """Rename the signal's roles, and give every radius and DeltaSigma a complete unit."""
    family = DELTA_SIGMA if "delta_sigma" in fields else SHEAR
    signals = {name: fields[role] for name, role in zip(_GENERIC, family, strict=True) if role in fields}
    fields = {role: field for role, field in fields.items() if role not in SHEAR + DELTA_SIGMA} | signals
    groups = {"radius": RADII} | ({"delta_sigma": _GENERIC} if family is DELTA_SIGMA else {})
    for key, roles in groups.items():
        members = {role: fields[role] for role in roles if role in fields}
        leader = next(iter(members.values()))
        unit = leader.unit
        if unit is None:
            example = "radius_mpc, _kpc, _arcmin, _arcsec or _deg, or set" if key == "radius" else ""
            raise InputError(
                f"{origin}, column {leader.name} has no unit. {f'Rename it {example}' if example else 'Set'} "
                f"{next(iter(members)) if example else key} = "
                f'"{"Mpc/h comoving" if example else "Msun/pc^2"}" '
                "(for example) in [catalog.units]"
            )
        for role, field in members.items():
            own = field.unit or unit  # an error or an edge without a unit has that of its column
            if combine(unit, own._replace(scale=unit.scale)) not in (unit, unit._replace(comoving=False)):
                raise InputError(
                    f"{origin}: columns {leader.name} and {field.name} need the same kind of unit"
                )
            fields[role] = replace(field, unit=unit._replace(scale=own.scale))
    radius, signal = fields.get("radius") or fields["radius_min"], fields["signal"]
    assert radius.unit is not None
    if signal.unit and radius.unit.comoving and signal.unit.comoving is None:
        raise InputError(
            f"{origin}: the radius is comoving, but the unit of {signal.name} does not say. "
            "Add 'comoving' or 'proper' to delta_sigma in [catalog.units]"
        )
    if "radius" not in fields:
        low, high = fields["radius_min"], fields["radius_max"]
        assert high.unit is not None
        if low.values.shape != high.values.shape:
            raise InputError(f"{origin}: columns {low.name} and {high.name} differ in shape")
        inner, outer = low.values, high.values * (high.unit.scale / radius.unit.scale)
        with np.errstate(all="ignore"):
            mean = 2 / 3 * (inner**2 + inner * outer + outer**2) / (inner + outer)
        fields["radius"] = replace(low, values=mean, name=f"{low.name} to {high.name}")
        notes.append(
            "Only bin edges are given, so radial limits and plots use the mean radius of each annulus."
        )
    return fields


def _flatten(rows: Rows, config: NzConfig) -> None:
    """Turn array columns into rows. A covariance keeps one axis: each bin has its row of the matrix."""
    fields = rows.fields
    shape = fields["signal"].values.shape
    if len(shape) > 2 or 0 in shape:
        raise InputError(
            f"{rows.origin}, column {fields['signal'].name} has the shape {shape}, not (clusters, bins)"
        )
    bins = shape[1] if rows.wide else 1
    limits.check_size(rows.origin, shape[0] if rows.wide else 1, bins)
    if "nz" in fields:
        rows.nz = _inline_distributions(fields["nz"], fields.get("nz_z"), config, shape)
    for role in "nz", "nz_z":
        fields.pop(role, None)
    if rows.nz is not None:
        fields["nz_index"] = Field(rows.nz.chosen, "N(z)", fields["signal"].where)
    for role, field in fields.items():
        values, tail = field.values, ()
        if role == "covariance":
            values = values.reshape(*shape, bins) if rows.wide and values.shape[1:] == (bins**2,) else values
            tail = (bins,) if rows.wide else values.shape[1:2] or (1,)
        elif rows.wide and values.shape[1:] in ((), (1,)):
            values = np.repeat(values, bins).reshape(shape)
        if values.shape != shape + tail:
            raise InputError(
                f"{rows.origin}: column {field.name} has the shape {values.shape}, but with "
                f"{fields['signal'].name} of shape {shape} it needs {shape + tail}"
            )
        where = partial(_within_row, field.where, bins) if rows.wide else field.where
        fields[role] = replace(field, values=values.reshape(shape[0] * bins, *tail), where=where)
    if rows.wide:
        rows.labels = Labels(rows.labels.ids, np.repeat(rows.labels.per_row, bins))


def _within_row(where: Locator, bins: int, cell: int) -> str:
    return f"{where(cell // bins)}, bin {cell % bins + 1}"


def _inline_distributions(
    nz: Field, grid: Field | None, config: NzConfig, shape: tuple[int, ...]
) -> Distributions:
    """The N(z) of an array column, which has one for each row of the table or for each bin of each row."""
    if grid is None and config.z is None:
        raise InputError(f"column {nz.name} needs its redshifts: add a column nz_z, or set z in [catalog.nz]")
    weight = nz.values
    z = np.array(config.z, float) if grid is None else grid.values
    z = z[:, None] if (z.ndim, weight.ndim) == (2, 3) else z
    if (
        weight.shape[:-1] not in (shape, shape[:1])
        or z.shape[-1] != weight.shape[-1]
        or not weight.size
        or z.shape[:-1] not in ((), weight.shape[:-1], (shape[0], 1)[: weight.ndim - 1])
    ):
        raise InputError(
            f"{nz.where(0)}: column {nz.name} has the shape {weight.shape}, and its redshifts {z.shape}"
        )
    z, flat = (
        np.broadcast_to(z, weight.shape).reshape(-1, weight.shape[-1]),
        weight.reshape(-1, weight.shape[-1]),
    )
    filled = np.flatnonzero(np.nan_to_num(flat).any(axis=1))  # an empty bin has no distribution
    if not len(filled):
        raise InputError(f"{nz.where(0)}, column {nz.name}: N(z) is empty in every row")
    index = np.full(len(flat), np.nan)
    index[filled] = np.arange(len(filled))
    per_row = len(flat) // shape[0]
    z, flat = normalise(
        z[filled],
        flat[filled],
        config,
        lambda row: f"{nz.where(int(filled[row]) // per_row)}, column {nz.name}",
    )
    return Distributions(index.reshape(weight.shape[:-1]), z, flat)
