"""Reading and validating source redshift distributions N(z), for a survey, a cluster or a bin."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyhier.catalog import arrow, limits
from pyhier.catalog.checks import MAX_SOURCE_REDSHIFT
from pyhier.catalog.config import CLUSTER_ID, CatalogConfig, NzConfig
from pyhier.catalog.readers.files import open_table
from pyhier.catalog.readers.folder import stack_tables
from pyhier.catalog.readers.grid import arrange, gather
from pyhier.catalog.table import Labels, Problems, RawTable, Wanted, listing, split_name
from pyhier.errors import InputError

_NAMES = {
    "z": ("z", "nz_z", "z_source"),
    "nz": ("nz", "n(z)", "n_z"),
    "cluster_id": ("cluster_id",),
    "bin": ("bin",),
}


class Distributions(NamedTuple):
    """M distributions of K points each, and which one each row of the profile table uses."""

    chosen: np.ndarray
    z: np.ndarray
    weight: np.ndarray


def normalise(
    z: np.ndarray, weight: np.ndarray, config: NzConfig, name: Callable[[int], str]
) -> tuple[np.ndarray, np.ndarray]:
    """Validate (M, K) distributions padded with NaN, and return them sorted and summing to one."""
    if z.shape != weight.shape or not z.size:
        raise InputError(f"{name(0)}: N(z) has {weight.shape[-1]} values for {z.shape[-1]} redshifts")
    order = np.argsort(z, axis=1)
    z, weight = np.take_along_axis(z, order, 1), np.take_along_axis(weight, order, 1)
    padding, step = np.isnan(z) & np.isnan(weight), np.diff(z, axis=1)
    problems = Problems()

    def report(bad: np.ndarray, fault: str, advice: str) -> None:
        problems.add(np.flatnonzero(bad), lambda row: f"{name(row)}: N(z) {fault}", advice)

    valid = (z >= 0) & (z <= MAX_SOURCE_REDSHIFT)
    advice = "Check that its two columns are not exchanged"
    report(
        (~valid & ~padding).any(axis=1),
        f"has a redshift missing or outside 0 to {MAX_SOURCE_REDSHIFT:g}",
        advice,
    )
    report(
        (step == 0).any(axis=1),
        "lists a redshift twice",
        f"{advice}, and that cluster_id and bin tell distributions apart",
    )
    problems.refuse()
    total = np.nansum(weight, axis=1, keepdims=True)
    # Clustering redshifts give slightly negative tails, which are noise and not mistakes.
    negative = np.where(weight < 0, -weight, 0).sum(axis=1) > 0.1 * np.abs(total[:, 0])
    report(
        (~np.isfinite(weight) & ~padding).any(axis=1) | negative,
        "has a missing or negative value",
        "Write 0 for none",
    )
    report(total[:, 0] == 0, "is zero everywhere", "Give the distribution of the sources")
    if config.kind is None and step.size:
        report(
            np.fmax.reduce(step, axis=1) > 1.1 * np.fmin.reduce(step, axis=1),
            "is on an uneven grid, so counts and densities differ",
            f'Set kind = "counts" or "density" in [catalog.nz]. {advice}',
        )
    problems.refuse()
    if config.kind == "density" and step.size:  # the trapezoidal rule
        half = np.nan_to_num(step) / 2
        weight = weight * (np.pad(half, ((0, 0), (0, 1))) + np.pad(half, ((0, 0), (1, 0))))
    weight = np.where(padding, 0, weight)
    if not (weight.sum(axis=1) > 0).all():
        raise InputError(
            f"{name(int(np.argmin(weight.sum(axis=1))))}: N(z) does not add up to a positive number"
        )
    return np.where(padding, MAX_SOURCE_REDSHIFT, z), weight / weight.sum(axis=1, keepdims=True)


def read_distributions(config: CatalogConfig, clusters: Labels, bins: Labels | None) -> Distributions:
    """Read ``[catalog.nz]``, and match it to the rows of the profile table."""
    settings = config.nz
    assert settings is not None and settings.path is not None
    if unknown := set(settings.columns) - set(_NAMES):
        raise InputError(
            f"[catalog.nz.columns] has the unknown key {unknown.pop()!r}: use {', '.join(_NAMES)}"
        )
    options = {
        role: (settings.columns[role],) if role in settings.columns else names
        for role, names in _NAMES.items()
    }
    keys = {role: {split_name(name)[0] for name in names} for role, names in options.items()}
    wanted = Wanted(frozenset().union(*keys.values()), frozenset(keys["cluster_id"] | keys["bin"]))
    path = config.side_path(settings.path)
    if CLUSTER_ID in str(path):
        ids = clusters.ids.tolist()
        paths = [Path(str(path).replace(CLUSTER_ID, name)) for name in ids]
        table = stack_tables(lambda file: open_table(file, settings, wanted), paths, ids, str(path), wanted)
        options["cluster_id"] = ("cluster_id",)
    else:
        table = open_table(path, settings, wanted)
    found = {role: next(filter(None, map(table.find, names)), None) for role, names in options.items()}
    for role in {"nz", *settings.columns, *(() if settings.z else ("z",))}:
        if found[role] is None:
            raise InputError(
                f"{table.origin} has no column {options[role][0]}. Name it in [catalog.nz.columns], "
                f'{role} = "...". The columns are {listing(table.names)}'
            )
    if not len(table):
        raise InputError(f"{table.origin} has no rows")
    have, need = _keys(table, found, clusters, bins)
    distinct, group = np.unique(have, return_inverse=True)
    index = np.minimum(np.searchsorted(distinct, need), len(distinct) - 1)
    weight = table.numbers(str(found["nz"]))
    z = np.array(settings.z, float) if settings.z else table.numbers(str(found["z"]))
    if weight.ndim == 2:  # one distribution in each row
        z = np.broadcast_to(z, weight.shape) if z.shape == weight.shape[1:] else z
        group = np.repeat(group, weight.shape[1])
    if z.shape != weight.shape or weight.ndim > 2 or not weight.size:
        raise InputError(f"{table.origin}: N(z) has the shape {weight.shape}, and its redshifts {z.shape}")
    counts = np.bincount(group)
    if len(counts) * counts.max() > limits.MAX_CELLS:
        raise InputError(
            f"{table.origin}: N(z) needs more than {limits.MAX_CELLS:,} cells. Use a coarser grid"
        )
    grid = arrange(group, counts)
    first, width = grid[:, 0], weight.size // len(table)
    z, weight = gather(z.ravel(), grid), gather(weight.ravel(), grid)
    skipped = int(distinct[0] < 0)  # the rows of clusters that have no profile
    z, weight = normalise(
        z[skipped:], weight[skipped:], settings, lambda row: table.where(first[row + skipped] // width)
    )
    return Distributions(np.where(distinct[index] == need, index - skipped, np.nan), z, weight)


def _keys(
    table: RawTable, found: dict[str, str | None], clusters: Labels, bins: Labels | None
) -> tuple[np.ndarray, np.ndarray]:
    """One integer for each row of the N(z) table and of the profiles, equal where they belong together."""
    have, need = np.zeros(len(table), np.int64), np.zeros(len(clusters.per_row), np.int64)
    for role, known in ("cluster_id", clusters), ("bin", bins):
        if (column := found[role]) is None:
            continue
        if known is None:
            raise InputError(f"{table.origin} gives N(z) by bin, so the profiles need a column bin too")
        labels = table.labels(column)
        place = arrow.find(labels.ids, known.ids)[labels.per_row]
        have = np.where((have < 0) | (place < 0), -1, have * len(known.ids) + place)
        need = need * len(known.ids) + known.per_row
    if (have < 0).all():
        raise InputError(f"{table.origin} has no N(z) for any of the clusters, such as {clusters.ids[0]}")
    return have, need
