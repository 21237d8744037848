"""FITS, VOTable, HDF5, Parquet and ECSV. Each library is imported only when its format turns up."""

import io
import re
import warnings
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from pyhier.catalog import limits
from pyhier.catalog.readers.objects import from_mapping, from_object
from pyhier.catalog.readers.text import read_text
from pyhier.catalog.table import RawTable, Wanted, listing, split_name
from pyhier.errors import InputError

Choice = str | int | None


def read_format(kind: str, data: Any, origin: str, choice: Choice, wanted: Wanted) -> RawTable:
    """Parse the content of a file of a known kind."""
    from astropy import units
    from astropy.cosmology.units import littleh

    reader = {"fits": _fits, "votable": _votable, "hdf5": _hdf5, "parquet": _parquet, "ecsv": _ecsv}[kind]
    try:
        # Warnings are about units and keywords, which are judged later.
        with warnings.catch_warnings(action="ignore"), units.add_enabled_units(littleh):
            return reader(data, origin, choice, wanted)
    except InputError:
        raise
    except Exception as error:  # these libraries raise a dozen types on a damaged file
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"{origin} is damaged or not a valid {kind.upper()} table: {reason}") from None


def _choose(tables: Mapping[str, list[str]], origin: str, choice: Choice, wanted: Wanted) -> int:
    """The index of the table that the config names, or else of the only one with the most known columns."""
    names = list(tables)
    if not names:
        raise InputError(f"{origin} holds no table")
    if choice is None:
        scores = [
            len({split_name(column)[0] for column in columns} & wanted.names) for columns in tables.values()
        ]
        found = [place for place, score in enumerate(scores) if score == max(scores)]
    elif isinstance(choice, int):
        found = [choice - 1] if 1 <= choice <= len(names) else []
    else:
        found = [
            place for place, name in enumerate(names) if name.strip("/").lower() == choice.strip("/").lower()
        ]
    if len(found) != 1:
        raise InputError(
            f"{origin} holds the tables {listing(names)}. Choose one in the config, by name or by its number "
            f'from 1: table = "{names[0]}"'
        )
    return found[0]


def _distinct(names: list[str]) -> list[str]:
    return [
        name if name and names.count(name) == 1 else f"{name}#{place}" for place, name in enumerate(names, 1)
    ]


def _fits(data: Any, origin: str, choice: Choice, wanted: Wanted) -> RawTable:
    from astropy.io import fits
    from astropy.table import Table

    with fits.open(io.BytesIO(data), character_as_bytes=True) as file:
        parts = [part for part in file if isinstance(part, fits.BinTableHDU | fits.TableHDU)]
        names = _distinct([part.name for part in parts])
        listed = {name: part.columns.names for name, part in zip(names, parts, strict=True)}
        part = parts[_choose(listed, origin, choice, wanted)]
        if part.size > len(data):
            raise InputError(f"{origin} is cut short: its header promises more rows than it holds")
        table = from_object(Table.read(part, unit_parse_strict="silent"), origin)
        # As written: astropy's reading of a unit can differ from ours, as for "mpc".
        table.units |= {column.name: column.unit for column in part.columns if column.unit}
        return table


def _votable(data: Any, origin: str, choice: Choice, wanted: Wanted) -> RawTable:
    from astropy.io import votable

    if re.compile(rb"<(\w+:)?STREAM[^>]*href|<!ENTITY|<(\w+:)?PARQUET").search(data):
        raise InputError(
            f"{origin} refers to data outside itself, which is never fetched. Save it with its rows"
        )
    declared = [int(size) for size in re.compile(rb"""(?:nrows|arraysize)\s*=\s*["'](\d+)""").findall(data)]
    if max(declared, default=0) > max(len(data), 10_000):
        raise InputError(f"{origin} declares more rows or longer cells than it holds")
    parts = list(votable.parse(io.BytesIO(data), verify="ignore").iter_tables())
    names = _distinct([part.name or part.ID or "" for part in parts])
    listed = {name: [field.name for field in part.fields] for name, part in zip(names, parts, strict=True)}
    part = parts[_choose(listed, origin, choice, wanted)]
    table = from_object(part.to_table(use_names_over_ids=True), origin)
    table.meta |= {parameter.name: parameter.value for parameter in part.params}
    return table


def _hdf5(data: Any, origin: str, choice: Choice, wanted: Wanted) -> RawTable:
    """Read an HDF5 table: a dataset with named fields, or a group with a dataset per column."""
    import h5py
    from astropy.io.misc.hdf5 import read_table_hdf5

    with h5py.File(io.BytesIO(data), "r") as file:
        tables: dict[str, list[str]] = {}

        def visit(name: str, item: Any) -> None:
            if "pandas_type" in item.attrs:
                raise InputError(
                    f"{origin} is in pandas' own HDF5 layout, which holds pickles. Use to_parquet"
                )
            if isinstance(item, h5py.Dataset) and not name.endswith("__table_column_meta__"):
                group, _, column = name.rpartition("/")
                if item.dtype.names:
                    tables[name] = list(item.dtype.names)
                else:
                    tables.setdefault(group or "/", []).append(column)

        file.visititems(visit)
        name = list(tables)[_choose(tables, origin, choice, wanted)]
        item = file[name]
        datasets = [item] if isinstance(item, h5py.Dataset) else [item[column] for column in tables[name]]
        limits.check_expansion(origin, len(data), sum(dataset.nbytes for dataset in datasets))
        if any(dataset.external or dataset.is_virtual for dataset in datasets):
            raise InputError(f"{origin} refers to data in other files. Save it with its rows")
        if isinstance(item, h5py.Dataset):
            return from_object(read_table_hdf5(file, path=name), origin)
        columns = dict(zip(tables[name], datasets, strict=True))
        known = {key: value for key, value in columns.items() if split_name(key)[0] in wanted.names}
        rows = {len(value) for value in known.values() if value.shape}
        kept = {
            key: value
            for key, value in columns.items()
            if key in known or value.shape[:1] in [(n,) for n in rows]
        }
        table = from_mapping({key: value[()] for key, value in kept.items()}, origin, dict(item.attrs))
        for key, dataset in kept.items():
            if (unit := dataset.attrs.get("unit", dataset.attrs.get("units"))) is not None:
                table.units[key] = unit.decode() if isinstance(unit, bytes) else str(unit)
        return table


def _parquet(data: Any, origin: str, choice: Choice, wanted: Wanted) -> RawTable:
    from pyarrow import parquet

    file = parquet.ParquetFile(pa.BufferReader(pa.py_buffer(data)))
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    limits.check_expansion(origin, len(data), max(8 * values, sum(group.total_byte_size for group in groups)))
    table = from_object(file.read(), origin)
    if described := (file.schema_arrow.metadata or {}).get(b"table_meta_yaml"):
        _describe(table, described.decode().splitlines())
    return table


def _describe(table: RawTable, lines: list[str]) -> dict[str, Any]:
    """Copy units and metadata from the YAML header that astropy puts in ECSV and Parquet files."""
    from astropy.table.meta import get_header_from_yaml

    header = get_header_from_yaml(lines)
    table.units = {column["name"]: str(column["unit"]) for column in header["datatype"] if column.get("unit")}
    table.meta = dict(header.get("meta", {}))
    return header


def _ecsv(data: Any, origin: str, choice: Choice, wanted: Wanted) -> RawTable:
    """Read ECSV: the header with astropy, and plain rows with the text reader, which is stricter."""
    from astropy.table import Table

    comments = re.compile(rb"(?:\xef\xbb\xbf)?((?:#[^\r\n]*[\r\n]+)*)").match(data)
    assert comments is not None
    lines = [line[2:] for line in comments[1].decode().splitlines()[1:] if not line.startswith("##")]
    described = RawTable(origin, [], [])
    header = _describe(described, lines)
    if any("subtype" in column or column["name"].endswith(".mask") for column in header["datatype"]):
        return from_object(Table.read(data[:].decode("utf-8-sig").splitlines(), format="ascii.ecsv"), origin)
    names = {split_name(column["name"])[0] for column in header["datatype"]}
    table = read_text(data, origin, Wanted(frozenset(names), wanted.text))
    if {split_name(name)[0] for name in table.names} != names:
        raise InputError(f"{origin}: the columns {listing(table.names)} are not those of its ECSV header")
    table.units, table.meta, table.escaped = described.units, described.meta, False
    return table
