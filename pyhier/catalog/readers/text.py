"""Delimited and aligned text. This finds the header and the delimiter; pyarrow parses the rows."""

import csv
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from pyhier.catalog import arrow
from pyhier.catalog.table import NO_VALUE, SHOWN, Problems, RawTable, Wanted, split_name
from pyhier.errors import InputError

_DELIMITERS = (",", ";", "\t", "|", " ")  # a space stands for any run of blanks
_HEAD_BYTES = 2**20  # the header lies within these
_GAPS = (b"\t", b"  ", b" \n", b"\n ", b" \r", b"\r ")
_MAX_COLUMNS = 10_000
_NULLS = sorted({spelling for text in (*NO_VALUE, "NaN", "None") for spelling in (text, text.upper())})
_LINE = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n|\Z)")
_EMPTY = rb'[ \t,;|"`=:+-]*'  # a blank row, or the rule under a header
_COMMENT = rb"[ \t]*#(?!N/A)[^\r\n]*"
_COMMENT_LINE = re.compile(rb"[\r\n][ \t]*#")
_NO_ROW = re.compile(_EMPTY + b"|" + _COMMENT)
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,]*([eEdD][-+]?\d+)?|nan", re.IGNORECASE)


class _Layout(NamedTuple):
    names: list[str]
    delimiter: str
    header: bytes  # empty where the names come from the config
    line: int  # the number of the body's first line
    start: int  # and its offset


def read_text(data: Any, origin: str, wanted: Wanted, names: tuple[str, ...] | None = None) -> RawTable:
    """Parse UTF-8 text, given as bytes or a memory map."""
    layout = _given_layout(data, origin, names) if names else _find_layout(data, origin, wanted)
    if len(layout.names) > _MAX_COLUMNS:
        raise InputError(f"{origin} has {len(layout.names):,} columns, and the limit is {_MAX_COLUMNS:,}")

    def locate(row: int) -> str:
        return f"{origin}, line {_line_of(data, layout, row)}"

    table = _parse_as_is(data, layout, wanted)
    notes = []
    if table is None:
        table, comments = _parse_tidied(data[layout.start :], origin, layout, wanted)
        if comments:
            notes.append(f"{origin}: skipped {comments:,} line(s) among the rows that start with #.")
    if data.find(b'"', layout.start) >= 0:
        _refuse_swallowed_rows(table, layout, locate)
    preamble = data[: layout.start].removesuffix(b"\n").removesuffix(b"\r").removesuffix(layout.header)
    meta = {"comments": preamble.decode(errors="replace")}
    return RawTable(origin, layout.names, table.columns, {}, meta, locate, escaped=True, notes=notes)


def _head(data: Any, origin: str) -> Iterator[tuple[int, re.Match, str]]:
    """The numbered lines at the top of the file that have something on them."""
    for number, match in enumerate(_LINE.finditer(data[:_HEAD_BYTES]), 1):
        # Only names are looked for here, so a stray byte in a title does no harm.
        line = match[1].decode("utf-8-sig", "replace").strip(" ")
        if "\0" in line:
            raise InputError(
                f"{origin} is not UTF-8 text or a known table format. If it is UTF-16, as from a "
                "spreadsheet's 'Unicode text', save it as CSV UTF-8, "
                'or set encoding = "utf-16" in [catalog]'
            )
        if line.strip():
            yield number, match, line


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":  # a unit in brackets belongs to the name before it
        return re.findall(r'(?:"[^"]*"|\S+)(?: [\[(][^\])]{0,60}[\])](?!\S))?', line)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


@lru_cache(maxsize=64)
def _as_header(line: str, known: frozenset[str]) -> tuple[int, list[str], str]:
    """How many known names a line holds, its fields, and the delimiter that gives the most."""
    options = []
    for delimiter in _DELIMITERS:
        fields = [name.strip().strip('"') for name in _split(line.lstrip("# "), delimiter)]
        if len(fields) > 1 or delimiter == " ":
            aligned = delimiter == "\t" and "" in "\t".join(fields).strip("\t").split("\t")
            score = len({split_name(name)[0] for name in fields[:_MAX_COLUMNS]} & known)
            options.append((score - aligned, fields, delimiter))
    return max(options, key=lambda option: option[0])


def _is_data(line: str) -> bool:
    cells = re.split(r'[\s,;|"]+', line[:2000].strip())
    return not line.startswith("#") and sum(bool(_NUMERIC.fullmatch(cell)) for cell in cells) > len(cells) / 3


def _find_layout(data: Any, origin: str, wanted: Wanted) -> _Layout:
    """Find the header and delimiter. The header is the last line above the rows with most known names."""
    best, best_rank = None, (False, False, 0, False)
    for number, match, line in islice(_head(data, origin), 5000):
        if best_rank[0] and _is_data(line):
            break
        score, fields, delimiter = _as_header(line, wanted.names)
        plain = not line.startswith("#")
        rank = (score > 0, score > 1 and plain, score, plain and not _is_data(line))
        if best is None or rank > best_rank or (rank == best_rank and score):
            if not plain and delimiter == "\t" and fields[0] == "":
                fields = fields[1:]
            best, best_rank = _Layout(fields, delimiter, match[1], number + 1, match.end()), rank
        if number > 50 and _is_data(line):
            break
    if best is None:
        raise InputError(f"{origin} is empty")
    if not best_rank[0] and not best_rank[3]:
        raise InputError(
            f"{origin} has no header with known column names. Add one, or list the columns in the "
            'config: names = ["cluster_id", "z_lens", ...]'
        )
    if best.header.lstrip(BOM_UTF8 + b" \t").startswith(b"#"):
        # A commented header is often spaced by eye, whatever separates the rows.
        rows = (line for number, _, line in _head(data, origin) if number >= best.line and line[0] != "#")
        first = next(rows, best.delimiter)
        if best.delimiter not in first.replace("\t", "\t ") and (found := _delimiter(first, len(best.names))):
            return best._replace(delimiter=found)
    return best


def _delimiter(line: str, count: int) -> str | None:
    return next((mark for mark in ";\t,| " if len(_split(line, mark)) == count), None)


def _given_layout(data: Any, origin: str, names: tuple[str, ...]) -> _Layout:
    for number, match, line in _head(data, origin):
        if _is_data(line):
            delimiter = _delimiter(line, len(names))
            if delimiter is None:
                raise InputError(
                    f"{origin}, line {number}: the row does not have the {len(names)} columns of names in "
                    "the config. List every column, used or not"
                )
            mark = len(BOM_UTF8) if match[1].startswith(BOM_UTF8) else 0
            return _Layout(list(names), delimiter, b"", number, match.start() + mark)
    raise InputError(f"{origin} has no rows of numbers")


def _parse(body: Any, layout: _Layout, wanted: Wanted, delimiter: str, on_bad_row: Any = None) -> pa.Table:
    keys = [str(index) for index in range(len(layout.names))]
    text = [key for key, name in zip(keys, layout.names, strict=True) if split_name(name)[0] in wanted.text]
    return arrow_csv.read_csv(
        pa.BufferReader(body if len(body) else b"\n"),
        arrow_csv.ReadOptions(column_names=keys, use_threads=on_bad_row is None and len(body) > 2**20),
        arrow_csv.ParseOptions(delimiter=delimiter, invalid_row_handler=on_bad_row),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(text, pa.binary()), null_values=_NULLS),
    )


def _has_gaps(data: Any, start: int) -> bool:
    """Whether the rows, which begin at `start`, have any blank but single spaces between cells."""
    at_an_end = b" " in data[start : start + 1] + data[-1:]
    return at_an_end or any(data.find(gap, start) >= 0 for gap in _GAPS)


def _parse_as_is(data: Any, layout: _Layout, wanted: Wanted) -> pa.Table | None:
    """Parse without a copy of the text, or return None if it has lines that are not rows."""
    # A blank to spare would stand in for a missing cell.
    if layout.delimiter == " " and _has_gaps(data, layout.start):
        return None
    if layout.delimiter != " " and data[layout.start : layout.start + 4096].find(b' "') >= 0:
        return None
    try:
        table = _parse(pa.py_buffer(data)[layout.start :], layout, wanted, layout.delimiter)
    except pa.ArrowInvalid:
        return None
    if data.find(b"#", layout.start) >= 0 and _COMMENT_LINE.search(data, max(layout.start - 1, 0)):
        return None
    numeric = [
        pa.types.is_floating(column.type) or pa.types.is_integer(column.type) for column in table.columns
    ]
    # One column with a number in every row rules out blank rows, rules and repeated headers.
    complete = [full and not column.null_count for full, column in zip(numeric, table.columns, strict=True)]
    return table if any(complete) else None


def _parse_tidied(body: bytes, origin: str, layout: _Layout, wanted: Wanted) -> tuple[pa.Table, int]:
    """Parse after removing what is not a row. Also returns the number of comments that look like rows."""
    lines = body.splitlines()
    kept = [index for index, line in enumerate(lines) if _is_row(line, layout)]
    hidden = (line.lstrip(b" \t#") for line in lines if line.lstrip().startswith(b"#"))
    comments = sum(_is_data(line.decode(errors="replace")) for line in hidden)
    rows = [lines[index] for index in kept]
    first_error = None
    for delimiter, text in _readings(rows, layout.delimiter, b'"' in body):
        try:
            return _parse(text, layout, wanted, delimiter), comments
        except pa.ArrowInvalid as error:
            first_error = first_error or (delimiter, text, error)
    assert first_error is not None
    delimiter, text, cause = first_error
    bad: list[Any] = []

    def record(row: Any) -> str:
        bad.append(row)
        return "skip" if len(bad) < SHOWN else "error"

    try:
        _parse(text.decode(errors="replace").encode(), layout, wanted, delimiter, record)
    except pa.ArrowInvalid:
        if not bad:
            raise InputError(f"{origin} cannot be parsed as a table: {str(cause)[:200]}") from None
    problems = Problems()
    problems.add(
        np.arange(len(bad)),
        lambda index: _miscounted(origin, layout.line + kept[bad[index].number - 1], layout, bad[index]),
        "Give every row a cell for each column (NaN for no value), and quote text that holds the delimiter",
    )
    raise InputError("\n".join(problems.lines) or f"{origin} cannot be parsed as a table")


def _readings(rows: list[bytes], delimiter: str, quoted: bool) -> Iterator[tuple[str, bytes]]:
    """The rows with a single delimiter between cells, under each way of reading their blanks."""
    if delimiter != " ":
        text = b"\n".join(rows)
        mark = re.escape(delimiter.encode())
        yield delimiter, re.sub(b"(" + mark + b') +"', rb'\1"', text) if quoted else text
    elif quoted:
        yield " ", b"\n".join(b" ".join(re.findall(rb'(?:"[^"]*")+|\S+', row)) for row in rows)
    else:
        yield " ", b"\n".join(b" ".join(row.split()) for row in rows)
        # Ids such as "Abell 2744" need no quotes where wider gaps separate the columns.
        yield "\t", b"\n".join(re.sub(rb"\s{2,}", b"\t", row.strip()) for row in rows)


def _miscounted(origin: str, line: int, layout: _Layout, row: Any) -> str:
    short = row.actual_columns < row.expected_columns
    column = f"column {layout.names[row.actual_columns]}" if short else f"after column {layout.names[-1]}"
    return (
        f"{origin}, line {line}, {column}: the row has {row.actual_columns} cells, not {row.expected_columns}"
    )


def _is_row(line: bytes, layout: _Layout) -> bool:
    is_header = line.removeprefix(BOM_UTF8) == layout.header.removeprefix(BOM_UTF8)
    return not is_header and not _NO_ROW.fullmatch(line)


def _line_of(data: Any, layout: _Layout, row: int) -> int:
    """The number of the line that holds a row. Counted only when a message needs it."""
    lines = enumerate(_LINE.finditer(data, layout.start), layout.line)
    numbers = (number for number, match in lines if _is_row(match[1], layout))
    return next(islice(numbers, row, None), layout.line + row)


def _refuse_swallowed_rows(table: pa.Table, layout: _Layout, locate: Any) -> None:
    """Refuse a quote that is never closed: pyarrow silently reads the rows after it as one cell."""
    row_inside = rf"[\r\n]([^\r\n]*[{layout.delimiter}]){{{min(len(layout.names) - 1, 4)}}}"
    for name, column in zip(layout.names, table.columns, strict=True):
        if arrow.is_text(column) or pa.types.is_binary(column.type):
            rows = np.flatnonzero(arrow.to_numpy(pc.match_substring_regex(column, row_inside), bool))
            if len(rows):
                raise InputError(f"{locate(int(rows[0]))}, column {name}: a quote is not closed on this line")
