"""A table as some library parsed it, and the conversion of its columns to numbers and ids."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyhier.catalog import arrow, limits
from pyhier.errors import InputError

NO_VALUE = ("", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "\u2013", "\u2014")
SHOWN = 3  # places named for each kind of mistake

_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_TRAILING_UNIT = re.compile(r"(?<=\S)\s*(?:\[(.*)\]|\((?!z\))(.*)\))$")

Locator = Callable[[int], str]


@lru_cache(maxsize=4096)
def split_name(name: str) -> tuple[str, str]:
    """A column's name as it is matched, and the unit in brackets after it, if any."""
    name = name.strip().strip('"').strip()
    match = _TRAILING_UNIT.search(name[:200])
    unit = (match[1] or match[2] or "").strip() if match else ""
    return re.sub(r"[\s-]+", "_", name[: match.start() if match else None].lower()), unit


class Problems:
    """Mistakes gathered over a whole table, so that one run reports several."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, rows: np.ndarray, describe: Locator, advice: str) -> None:
        """Record one kind of mistake, made in `rows`."""
        if len(rows):
            self.lines += [describe(int(row)) for row in rows[:SHOWN]]
            more = f" (and {len(rows) - SHOWN:,} more like it)" if len(rows) > SHOWN else ""
            self.lines[-1] += f"{more}. {advice}"

    def attempt(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """The result of a step, or None with its refusal recorded."""
        try:
            return step(*arguments)
        except InputError as error:
            self.lines.append(str(error))
            return None

    def refuse(self) -> None:
        if self.lines:
            raise InputError("\n".join(dict.fromkeys(self.lines)))


class Wanted(NamedTuple):
    """Column names, as they are matched, that mark the header, and those of them that hold ids."""

    names: frozenset[str]
    text: frozenset[str]
    optional: frozenset[str] = frozenset()  # also wanted, but some files of a folder may lack them


class Labels(NamedTuple):
    """The distinct ids of a column, in the order of `arrow.rank`, and each row's place among them."""

    ids: np.ndarray
    per_row: np.ndarray


@dataclass
class RawTable:
    """Named columns of equal length, as numpy or Arrow arrays, not yet interpreted."""

    origin: str
    names: list[str]
    columns: list[Any]
    units: dict[str, str] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    locate: Locator | None = None
    escaped: bool = False  # text that looks like a formula may have been guarded with an apostrophe
    settled_units: bool = False  # the config's units have been applied already
    notes: list[str] = field(default_factory=list)
    _decimal_marks: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    @property
    def keywords(self) -> dict[str, Any]:
        """The metadata under lower-case keys, since FITS capitalises them."""
        return {str(key).lower(): value for key, value in self.meta.items()}

    def where(self, row: int) -> str:
        return self.locate(row) if self.locate else f"{self.origin}, row {row + 1}"

    def find(self, name: str) -> str | None:
        """The column of this name, whatever its case, spacing and unit."""
        found = [have for have in self.names if split_name(have)[0] == split_name(name)[0]]
        exact = [have for have in found if have == name]
        if len(found) > 1 and (len(exact) != 1 or name == split_name(name)[0]):
            raise InputError(f"{self.origin} has more than one column named {name}: rename all but one")
        return next(iter(exact or found), None)

    def column(self, name: str) -> Any:
        return self.columns[self.names.index(name)]

    def unit(self, name: str) -> str:
        return self.units.get(name) or split_name(name)[1]

    def numbers(self, name: str) -> np.ndarray:
        """A new float64 array with one entry, vector or matrix per row, and NaN where there is none."""
        column = self.column(name)
        try:
            if isinstance(column, np.ndarray) and column.dtype.kind in "iuf":
                with np.errstate(all="ignore"):
                    return np.ma.filled(column.astype(np.float64), np.nan)
            return self._arrow_numbers(name, self._as_arrow(column))
        except (pa.ArrowException, TypeError, UnicodeError, OverflowError):
            raise InputError(f"{self.origin}, column {name}: the values are not numbers") from None

    def apply_masks(self) -> "RawTable":
        """Mask each column NAME that has a column NAME.mask, which is how astropy may store a masked one."""
        for name in [name for name in self.names if name.endswith(".mask") and name[:-5] in self.names]:
            mask, place = self.column(name), self.names.index(name[:-5])
            try:
                if not isinstance(mask, np.ndarray):
                    mask = pc.list_flatten(mask) if pa.types.is_nested(mask.type) else mask
                    mask = arrow.to_numpy(mask.cast(pa.bool_()), bool)
                column = self.columns[place]
                if arrow.is_text(
                    self._as_arrow(column[:0].ravel() if isinstance(column, np.ndarray) else column)
                ):
                    values = arrow.to_text(self.text(name[:-5]))
                else:
                    values = column if isinstance(column, np.ndarray) else self.numbers(name[:-5])
                self.columns[place] = np.ma.array(values, mask=mask.astype(bool).reshape(values.shape))
            except (pa.ArrowException, TypeError, ValueError):
                raise InputError(f"{self.origin}: column {name} is not a mask of {name[:-5]}") from None
        return self

    def text(self, name: str) -> pa.Array:
        """A column as Arrow text without nulls."""
        try:
            text = self._as_arrow(self.column(name)).cast(pa.large_string())
        except (pa.ArrowException, TypeError, UnicodeError, OverflowError):
            raise InputError(
                f"{self.origin}, column {name}: expected one piece of UTF-8 text in each row. Save the "
                "file as UTF-8, or set encoding in [catalog]"
            ) from None
        return text.fill_null("") if text.null_count else text

    def trimmed(self, text: pa.Array) -> pa.Array:
        """Text of this table without surrounding spaces or the guard against spreadsheets."""
        text = pc.utf8_trim_whitespace(text)
        if self.escaped and pc.any(pc.starts_with(text, "'")).as_py():
            return pc.replace_substring_regex(text, r"^'('*[=+@-])", r"\1")
        return text

    def labels(self, name: str) -> Labels:
        """A column of ids, refused if one is empty, unprintable or too long."""
        runs = pc.run_end_encode(arrow.contiguous(self.text(name)))  # a cluster's rows mostly lie together
        bounds = np.r_[0, arrow.to_numpy(runs.run_ends, np.int64)]
        text, per_run = arrow.rank(self.trimmed(runs.values))
        limits.check_size(self.origin, len(text), 1)
        size = arrow.to_numpy(pc.utf8_length(text), np.int64)
        unprintable = arrow.to_numpy(pc.match_substring_regex(text, r"[\x00-\x1f]"), bool)
        problems, longest = Problems(), limits.MAX_ID_LENGTH
        for bad, fault, advice in (
            (size == 0, "no id", "Give every row its cluster's id"),
            (unprintable, "the id has a control character", "Remove the tab, line break or escape code"),
            (size > longest, "the id is too long", f"The limit is {longest} letters"),
        ):
            problems.add(bounds[:-1][bad[per_run]], self._describer(name, fault), advice)
        problems.refuse()
        return Labels(arrow.to_text(text), np.repeat(per_run, np.diff(bounds)))

    def _describer(self, name: str, fault: str) -> Locator:
        return lambda row: f"{self.where(row)}, column {name}: {fault}"

    @staticmethod
    def _as_arrow(column: Any) -> arrow.Array:
        if not isinstance(column, np.ndarray):
            return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
        if column.ndim != 1:
            raise TypeError("not one value per row")
        if column.dtype.kind == "O" or np.ma.is_masked(column):
            cells = [_native(cell) for cell in column.tolist()]
            try:
                return pa.array(cells, from_pandas=True)
            except (pa.ArrowInvalid, pa.ArrowTypeError):  # numbers among text, as spreadsheets give
                return pa.array([None if cell is None else str(cell) for cell in cells])
        return arrow.from_numpy(np.asarray(column))

    def _arrow_numbers(self, name: str, column: arrow.Array) -> np.ndarray:
        kind = column.type
        if pa.types.is_floating(kind):
            self._note_decimal_mark(".", name)
        if any(test(kind) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_null)):
            return arrow.to_numpy(column)
        if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
            lengths = arrow.to_numpy(pc.list_value_length(column), np.int64)
            cells = self._arrow_numbers(name, pc.list_flatten(column))
            width = int(lengths.max(initial=0))
            limits.check_size(self.origin, 1, width if len(lengths) * width > limits.MAX_CELLS else 1)
            limits.check_size(self.origin, len(lengths), min(width, limits.MAX_BINS), matrices=cells.ndim > 1)
            padded = np.full((len(lengths), width, *cells.shape[1:]), np.nan)
            padded[np.arange(width) < lengths[:, None]] = cells
            return padded
        return self._parse_numbers(name, arrow.contiguous(column.cast(pa.string())))

    def _parse_numbers(self, name: str, cells: pa.Array) -> np.ndarray:
        """Parse text as numbers, allowing decimal commas, Fortran exponents and typeset minus signs."""
        text = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
        absent = pc.is_in(text, arrow.from_numpy(np.array(NO_VALUE)).cast(pa.string()))
        present = np.flatnonzero(~arrow.to_numpy(pc.or_kleene(absent, text.is_null()), bool))
        text = original = arrow.take(text, present)
        for old, new in (",", "."), ("d", "e"), ("\u2212", "-"):
            text = pc.replace_substring(text, old, new)
        problems = Problems()
        problems.add(
            present[~arrow.to_numpy(pc.match_substring_regex(text, _NUMBER), bool)],
            lambda row: f"{self.where(row)}, column {name}: {cells[row].as_py()[:40]!r} is not a number",
            "Correct it, or leave the cell empty if there is no value",
        )
        problems.refuse()
        for mark in ".,":
            marked = present[arrow.to_numpy(pc.match_substring(original, mark), bool)]
            if len(marked):
                row = int(marked[0])
                self._note_decimal_mark(mark, name, f"{self.where(row)}, " if mark == "," else "")
        values = np.full(len(cells), np.nan)
        values[present] = arrow.to_numpy(pc.utf8_ltrim(text, "+"))
        return values

    def _note_decimal_mark(self, mark: str, name: str, place: str = "") -> None:
        self._decimal_marks.setdefault(mark, f"{place}column {name}")
        if len(self._decimal_marks) > 1:
            raise InputError(
                f"{self._decimal_marks[',']}: a number has a comma, but {self._decimal_marks['.']} has "
                "points, so one of them may separate thousands. Use one decimal mark and no other separator"
            )


def _native(cell: Any) -> Any:
    """A cell of an object column, in the byte order and without the mask that Arrow cannot take."""
    return np.ma.filled(cell.astype(float), np.nan).tolist() if isinstance(cell, np.ndarray) else cell


def listing(names: Iterable[Any], most: int = 12) -> str:
    """The first few names, for a message."""
    names = list(names) if not isinstance(names, np.ndarray) else names
    shown = ", ".join(
        str(name)[:40] if str(name).isprintable() else repr(str(name)[:40]) for name in names[:most]
    )
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
