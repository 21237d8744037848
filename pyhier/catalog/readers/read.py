"""The entry points: any supported source in, a validated catalogue or plain columns out."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from pyhier.catalog import arrow, columns
from pyhier.catalog.catalog import Catalog
from pyhier.catalog.config import CatalogConfig, TableConfig, as_config
from pyhier.catalog.readers import clmm, dsigma
from pyhier.catalog.readers.assemble import assemble
from pyhier.catalog.readers.files import load_bytes, open_table
from pyhier.catalog.readers.folder import find_files, stack_tables
from pyhier.catalog.readers.objects import from_object
from pyhier.catalog.readers.rows import gather_rows
from pyhier.catalog.readers.text import read_text
from pyhier.catalog.table import Problems, RawTable, Wanted, split_name
from pyhier.catalog.units import parse_radius
from pyhier.errors import InputError

_QUANTITIES = [
    f"{name}{suffix}" for name in ("lnM", "lnc", "ln1pz", "z_lens") for suffix in ("", "_err", "_mean", "_sd")
]
_CONTRACT = {name.lower(): name for name in ("cluster_id", *_QUANTITIES)}  # matched in any case
_WANTED = Wanted(frozenset(_CONTRACT), frozenset({"cluster_id"}))


def read_catalog(
    source: Any = None,
    config: CatalogConfig | Mapping[str, Any] | str | os.PathLike | None = None,
    *,
    clusters: Any = None,
) -> Catalog:
    """Read and validate the shear profiles of a sample of clusters.

    Parameters
    ----------
    source
        A file or a folder of files; an astropy, pandas or Arrow table; a mapping of column name to
        array; CLMM clusters; or a dsigma table. By default, the config's ``path``.
    config
        A `CatalogConfig`, a dict of its keys, or a TOML file whose ``[catalog]`` table holds them. A
        file's tables ``[observables.NAME]`` also name observables to read, and give their noise.
    clusters
        A table in memory with one row per cluster, to join on ``cluster_id``.

    Raises
    ------
    InputError
        If the data cannot be read without a guess, or hold values that no cluster sample can have.
    """
    settings = as_config(config)
    for limit in filter(None, (settings.min_radius, settings.max_radius)):
        parse_radius(limit)
    source = settings.path if source is None else source
    if source is None:
        raise InputError("no catalogue was given: pass one, or set path in [catalog]")
    on_disk = isinstance(source, str | os.PathLike)
    settings = replace(settings, path=os.path.abspath(os.path.expanduser(source)) if on_disk else None)
    table = _profile_table(source, settings)
    joined = _cluster_table(settings) if clusters is None else from_object(clusters, "the cluster table")
    return assemble(gather_rows(table, settings, joined), settings)


def _profile_table(source: Any, config: CatalogConfig) -> RawTable:
    wanted = columns.wanted(config, config.observables)

    def load(part: Any) -> RawTable:
        table = open_table(part, config, wanted) if isinstance(part, Path) else from_object(part)
        return dsigma.adapt(clmm.adapt(table, config), config)

    if config.path is None:
        if clmm.is_clusters(source):
            return clmm.from_clusters(source, config, wanted)
        return load(source.data if clmm.is_ensemble(source) else source)
    path = Path(os.path.expanduser(source))  # as the user wrote it, for messages
    if not os.path.isdir(path):
        return load(path)
    files = find_files(path, config.files)
    return stack_tables(load, list(files), list(files.values()), str(path), wanted)


def _cluster_table(config: CatalogConfig) -> RawTable | None:
    side = config.clusters
    if side is None:
        return None
    path = side.path or (config.path if side.table is not None else None)
    if path is None:
        raise InputError(
            "[catalog.clusters] needs a path, or the name of another table in the catalogue's file"
        )
    return open_table(config.side_path(path), side, columns.wanted(side, config.observables))


def read_table(path: str | os.PathLike) -> dict[str, np.ndarray]:
    """Read a table in any supported format, without interpreting it.

    Returns
    -------
    dict
        Columns by name. ``cluster_id`` is text, as is any column of words. Flags are bool, and
        numbers float64, with NaN where a value is missing.
    """
    return _plain_columns(open_table(Path(path), TableConfig(), _WANTED))


def read_own_ecsv(path: Path) -> dict[str, np.ndarray]:
    """`read_table` for an ECSV file from `write_table`, without the second that astropy takes to import."""
    table = read_text(load_bytes(path), str(path), _WANTED)
    table.escaped = False
    return _plain_columns(table)


def _plain_columns(table: RawTable) -> dict[str, np.ndarray]:
    result: dict[str, np.ndarray] = {}
    problems = Problems()
    for name in filter(None, table.names):
        key = _CONTRACT.get(split_name(name)[0], name)
        if key in result:
            raise InputError(f"{table.origin} has more than one column named {key}: rename all but one")
        if key == "cluster_id":
            result[key] = arrow.to_text(table.trimmed(table.text(name)))
            continue
        try:
            result[key] = table.numbers(name)
        except InputError as error:
            text = table.trimmed(table.text(name))
            if _mostly_numbers(text):  # a typing error in a column of numbers is not a column of text
                problems.lines.append(str(error))
            words = arrow.to_text(text)
            result[key] = words == "true" if np.isin(words, ["true", "false"]).all() else words
    problems.refuse()
    return result


def _mostly_numbers(text: pa.Array) -> bool:
    numeric = pc.match_substring_regex(text, r"^[-+]?\d*[.,]\d+([eE][-+]?\d+)?$")
    return bool(2 * arrow.to_numpy(numeric, bool).sum() >= max(len(text), 1))
