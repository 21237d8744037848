"""Many small files, usually one per cluster, read as one table."""

import glob
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pyhier.catalog import arrow, limits
from pyhier.catalog.config import CLUSTER_ID
from pyhier.catalog.table import Problems, RawTable, Wanted, listing, split_name
from pyhier.catalog.units import is_radial
from pyhier.errors import InputError

_MAX_FAULTY_FILES = 5  # reported before giving up


def find_files(folder: Path, pattern: str | None) -> dict[Path, str | None]:
    """The files that match a pattern, each with the cluster id in its name if the pattern has one."""
    found: dict[Path, str | None] = {}
    if pattern:
        parts = re.split(r"(\{cluster_id\}|\*)", pattern)
        as_glob = "".join("*" if part in (CLUSTER_ID, "*") else glob.escape(part) for part in parts)
        regex = "".join({CLUSTER_ID: "(?P=id)", "*": "[^/]*"}.get(part, re.escape(part)) for part in parts)
        matcher = re.compile(regex.replace("(?P=id)", "(?P<id>[^/]+)", 1))
        for name in sorted(glob.glob(as_glob, root_dir=folder)):
            if match := matcher.fullmatch(Path(name).as_posix()):
                found[folder / name] = match.groupdict().get("id")
    if not found:
        fault = f"has no file that matches {pattern!r}" if pattern else "is a folder"
        raise InputError(
            f'{folder} {fault}. Set a pattern in [catalog], such as files = "shear_{CLUSTER_ID}.txt". '
            f"It holds {listing(sorted(glob.glob('*', root_dir=folder)), 4) or 'nothing'}"
        )
    return found


def stack_tables(
    load: Callable[[Any], RawTable], sources: Sequence, ids: Sequence[str | None], origin: str, wanted: Wanted
) -> RawTable:
    """Load each source and stack the wanted columns. Where there are `ids`, they become cluster_id."""
    named = None not in ids
    keys = wanted.names - {"cluster_id"} if named else wanted.names
    problems, rows = Problems(), 0
    tables: list[RawTable] = []
    units: dict[str, str] = {}
    for source in sources:
        table = problems.attempt(lambda source: _converted(load(source), keys, wanted), source)
        if table is not None:
            first = tables[0] if tables else table
            units = table.units | units
            if (
                (table.units.keys() ^ first.units.keys()) - wanted.optional
                or not table.units.items() <= units.items()
                or _frame(table) != _frame(first)
            ):
                problems.lines.append(
                    f"{table.origin} has the columns {_described(table.units)}, but {first.origin} has "
                    f"{_described(first.units)}. All need the same columns, units and coordinates"
                )
            tables.append(table)
            rows += len(table)
        if rows > limits.MAX_CELLS:
            raise InputError(f"{origin} has more than {limits.MAX_CELLS:,} rows, the limit")
        if len(problems.lines) >= _MAX_FAULTY_FILES:
            break
    problems.refuse()
    first, lengths = tables[0], [len(table) for table in tables]
    columns = {}
    held = [dict(zip(table.units, table.columns, strict=True)) for table in tables]
    for key in sorted(units):
        parts = [
            own[key] if key in own else _blank(length, key in wanted.text)
            for own, length in zip(held, lengths, strict=True)
        ]
        columns[key] = pa.chunked_array(parts) if key in wanted.text else _stack(origin, key, parts)
    if named:
        columns["cluster_id"] = arrow.from_numpy(np.repeat(np.array(ids), lengths))
    # The others stay by name, to be listed as ignored and in messages.
    columns |= {name: pa.nulls(rows) for name in first.names if split_name(name)[0] not in columns}
    starts = np.cumsum([0, *lengths])

    def locate(row: int) -> str:
        place = int(np.searchsorted(starts, row, side="right")) - 1
        return tables[place].where(int(row - starts[place]))

    notes = list(dict.fromkeys(note for table in tables for note in table.notes))[: 2 * _MAX_FAULTY_FILES]
    if empty := [Path(table.origin).name for table in tables if not len(table)]:
        notes.append(f"These have no rows: {listing(empty, 5)}.")
    return replace(
        first,
        origin=origin,
        names=list(columns),
        columns=list(columns.values()),
        units=units,
        locate=locate,
        escaped=False,
        notes=notes,
    )


def _converted(table: RawTable, keys: frozenset[str], wanted: Wanted) -> RawTable:
    """The table with only the wanted columns, as numbers or ids, in the order of the keys of its units."""
    names = {
        key: str(table.find(key)) for key in sorted({split_name(name)[0] for name in table.names} & keys)
    }
    if not names:
        raise InputError(
            f"{table.origin} has none of the expected columns. "
            f"Name them in the config; it has {listing(table.names)}"
        )
    columns = {
        key: table.trimmed(table.text(name)) if key in wanted.text else table.numbers(name)
        for key, name in names.items()
    }
    units = {key: table.unit(name) for key, name in names.items()}
    for name in table.names:  # these two may be there for another purpose
        key = split_name(name)[0]
        if key in columns or key not in wanted.optional:
            continue
        if key == "offset" and is_radial(table.unit(name)):
            columns[key], units[key] = table.numbers(name), table.unit(name)
        elif key == "survey" and key in wanted.text:
            with suppress(InputError):
                columns[key], units[key] = table.trimmed(table.text(name)), ""
    return replace(table, columns=list(columns.values()), units=units)


def _blank(rows: int, text: bool) -> Any:
    return pa.nulls(rows, pa.large_string()) if text else np.full(rows, np.nan)


def _frame(table: RawTable) -> str:
    """What the table's metadata say of comoving coordinates."""
    return str(table.keywords.get("comoving")).lower()


def _described(units: dict[str, str]) -> str:
    return listing(f"{name} [{unit}]" if unit else name for name, unit in units.items())


def _stack(origin: str, name: str, parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate, padding array cells to the widest."""
    shapes = {part.shape[1:] for part in parts}
    if len({len(shape) for shape in shapes}) > 1:
        raise InputError(f"{origin}: column {name} holds arrays in some files and single numbers in others")
    if len(shapes) > 1:
        widest = np.max(list(shapes), axis=0)
        limits.check_size(origin, sum(map(len, parts)), int(widest.max()), matrices=len(widest) > 1)
        margins = ([(0, 0), *((0, gap) for gap in widest - part.shape[1:])] for part in parts)
        parts = [
            np.pad(part, margin, constant_values=np.nan) for part, margin in zip(parts, margins, strict=True)
        ]
    return np.concatenate(parts)
