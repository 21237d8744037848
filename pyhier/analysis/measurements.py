"""A user's table of measured quantities, as natural logarithms and their errors. Nothing is guessed."""

import os
import re
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyhier.catalog import arrow
from pyhier.catalog.config import TableConfig
from pyhier.catalog.readers.files import open_table
from pyhier.catalog.readers.objects import from_object
from pyhier.catalog.table import Problems, RawTable, Wanted, listing, split_name
from pyhier.errors import InputError

_LINEAR = {
    "lnM": ("M{}", "M", "mass"),
    "lnc": ("c{}", "c", "concentration"),
    "ln1pz": ("z_lens", "z", "redshift"),
}
_RANGES = {
    "lnM": (22.0, 40.0, "Give M{} in Msun, or lnM as its natural logarithm: 32.2 for 1e14"),
    "lnc": (-5.0, 5.0, "Give c{}, or lnc as its natural logarithm"),
    "ln1pz": (-0.5, 3.0, "Give z_lens, or ln1pz as the natural logarithm of 1 + z"),
}
_SOLAR_MASS = {"msun", "solmass", "m_sun", "msol", "m_sol"}
_NO_UNIT = {"", "-", "1", "none", "dimensionless"}
_ERROR_SUFFIXES = ("_err", "_err_low", "_err_high")
_ERROR_WORD = r"(e|err|error|errors|sd|std|sig|sigma|unc|uncertainty|var)"


class MeasuredTable(NamedTuple):
    """N rows of n components. A missing value is NaN, and an exact one has an error of zero."""

    ids: np.ndarray
    value: np.ndarray
    error: np.ndarray
    correlation: np.ndarray | None  # (N, n, n), of the errors
    notes: tuple[str, ...]
    linear: tuple[str, ...]  # the observables that were given as plain values, not as logarithms


class _Names(NamedTuple):
    """What a run's columns may be called."""

    components: Sequence[str]
    definition: str

    @property
    def observables(self) -> list[str]:
        return [name[2:] for name in self.components if name not in _LINEAR]

    def of(self, component: str) -> tuple[str, ...]:
        """The logarithm's name, then the linear ones. An observable has first call on its own."""
        if component not in _LINEAR:
            return component, component[2:]
        linear = (name.format(self.definition) for name in _LINEAR[component])
        return component, *(name for name in linear if name.lower() not in map(str.lower, self.observables))

    def correlations(self) -> dict[str, tuple[int, int]]:
        """Each column that may correlate two observables' errors, and their places."""
        place = {name: self.components.index(f"ln{name}") for name in self.observables}
        pairs = (pair for a, b in combinations(place, 2) for pair in ((a, b), (b, a)))
        return {f"{a}_{b}_corr": (place[a], place[b]) for a, b in pairs}


def _open(source: Any, names: _Names) -> RawTable:
    if not isinstance(source, str | os.PathLike):
        return from_object(source)
    values = [
        name + end for each in names.components for name in names.of(each) for end in ("", *_ERROR_SUFFIXES)
    ]
    known = frozenset(name.lower() for name in ("cluster_id", *values, *names.correlations()))
    return open_table(Path(source), TableConfig(), Wanted(known, frozenset({"cluster_id"})))


def _numbers(table: RawTable, column: str, units: set[str] | None) -> np.ndarray:
    unit = table.unit(column)
    if units is not None and unit.lower() not in units | _NO_UNIT:
        wanted = "in Msun, with no little h" if units else "as a plain number"
        raise InputError(f"{table.origin}, column {column}: the unit is {unit}; give it {wanted}")
    values = table.numbers(column)
    if values.ndim != 1:
        raise InputError(f"{table.origin}, column {column}: expected one number in each row")
    return values


def _component(
    table: RawTable, component: str, spelling: str, definition: str, problems: Problems, notes: list[str]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The logarithms, their errors, and the columns that they came from."""
    column, *errors = (table.find(spelling + suffix) for suffix in ("", *_ERROR_SUFFIXES))
    linear, present = spelling != component, [name for name in errors if name]
    assert column is not None
    if len(present) != (1 if errors[0] else 2) and present:
        raise InputError(f"{table.origin}: give {spelling}_err, or both {spelling}_err_low and _err_high")
    # An observable is in whatever unit it was fitted in.
    units = None if component not in _LINEAR else _SOLAR_MASS if linear and component == "lnM" else set()
    if linear and re.search("dex|log", table.unit(column), re.IGNORECASE):
        raise InputError(
            f"{table.origin}, column {column}: the unit is {table.unit(column)}; give it in a linear one"
        )
    given, *widths = (_numbers(table, name, units) for name in (column, *present))

    def refuse(bad: np.ndarray, name: str, values: np.ndarray, advice: str) -> None:
        problems.add(
            np.flatnonzero(bad), lambda row: f"{table.where(row)}, column {name}: {values[row]:g}", advice
        )

    there = ~np.isnan(given)
    for name, width in zip(present, widths, strict=True):
        refuse(there & (width < 0), name, width, "An error cannot be negative; write 0 for an exact value")
    base = given + (component == "ln1pz")
    with np.errstate(all="ignore"):
        value = np.log(base) if linear else given
        if len(widths) == 2:
            error = np.log((base + widths[1]) / (base - widths[0])) / 2 if linear else sum(widths) / 2
            partial = np.isnan(error) & ~(np.isnan(widths[0]) & np.isnan(widths[1]))
            refuse(there & partial, present[0], widths[0], "The interval needs two ends, both above zero")
        else:
            error = (widths[0] / base if linear else widths[0]) if widths else np.zeros_like(value)
    low, high, advice = _RANGES.get(component, (-300.0, 300.0, "It must be positive and finite"))
    refuse(
        there & ~((value >= low) & (value <= high)),
        column,
        given,
        advice.format(definition) + "; leave a missing value empty",
    )
    if blank := np.count_nonzero(there & np.isnan(error)):
        notes.append(f"{blank:,} values of {column} have no error beside them, and are taken as exact.")
    elif not present:
        notes.append(f"There is no {spelling}_err, so {column} is taken as exact.")
    finite = np.where(np.isfinite(error), error, 0.0)
    return np.where(np.isinf(error), np.nan, value), finite, [column, *present]


def _correlation(table: RawTable, names: _Names, used: list[str], problems: Problems) -> np.ndarray | None:
    """The correlations of the observables' errors, if the table gives any. An empty cell means zero."""
    found = {column: pair for name, pair in names.correlations().items() if (column := table.find(name))}
    if not found:
        return None
    matrices = np.tile(np.eye(len(names.components)), (len(table), 1, 1))
    for column, (i, j) in found.items():
        matrices[:, i, j] = matrices[:, j, i] = np.nan_to_num(_numbers(table, column, set())).clip(-2, 2)
    problems.add(
        np.flatnonzero(np.linalg.eigvalsh(matrices)[:, 0] <= 0),
        lambda row: f"{table.where(row)}, {listing(found)}",
        "A correlation lies between -1 and 1, and together they must be positive definite",
    )
    used += found
    return matrices


def _check_definition(table: RawTable, unused: list[str], definition: str) -> None:
    for column in unused:
        found = re.fullmatch(r"(?:ln)?[mc]_?([\d.]+[cm]|vir)", split_name(column)[0])
        if found and found[1] != definition:
            raise InputError(
                f"{table.origin}: {column} is of another mass definition, and this run's is {definition}. "
                "Convert or remove that column"
            )


def _check_limits_and_depths(table: RawTable, names: _Names) -> None:
    """Refuse what a catalogue of profiles may say of an observable, and a table of plain values cannot."""
    for name in names.observables:
        if column := table.find(f"{name}_upper") or table.find(f"{name}_lower"):
            raise InputError(
                f"{table.origin}: {column} is a limit, which only a catalogue of shear profiles can have "
                "(--profiles). Remove the column to predict without it"
            )
        if column := table.find(f"{name}_depth"):
            raise InputError(
                f"{table.origin}: only a catalogue of shear profiles can have {column} (--profiles). "
                "Divide each value and its error by its depth, and remove the column"
            )


def _check_unused(table: RawTable, unused: list[str], names: _Names, absent: list[str]) -> None:
    """Refuse a column whose loss would change the answer without a word."""
    for column in unused:
        key = split_name(column)[0]
        letters = re.sub(r"[\W_]", "", key)
        for component, name in ((each, name) for each in names.components for name in names.of(each)):
            stem = re.sub(r"[\W_]", "", name.lower())
            if re.fullmatch(f"{_ERROR_WORD}{stem}|{stem}{_ERROR_WORD}(low|high)?", letters):
                raise InputError(
                    f"{table.origin}: {column} looks like an error, but errors are read only from "
                    f"{name}_err beside a column {name}. Rename or remove it"
                )
            if component in absent and re.fullmatch(rf"{stem}(\d+[cm]?|vir)?(msun)?", letters):
                raise InputError(
                    f"{table.origin}: {column} looks like a measurement of {component}. If it is one, name "
                    f"it {component} for the logarithm or {names.of(component)[1]}; else remove it"
                )
        if re.fullmatch(r"(ln|log)[^_]+(_err)?|log(10)?_.+", key):
            raise InputError(
                f"{table.origin}: unknown component {column!r}; this run has {', '.join(names.components)}, "
                "which are natural logarithms. Rename or remove that column"
            )


def read_measurements(source: Any, components: Sequence[str], definition: str) -> MeasuredTable:
    """The columns of ``source``, a file or a table in memory, that measure any of ``components``."""
    names = _Names(components, definition)
    table, problems = _open(source, names), Problems()
    if not len(table):
        raise InputError(f"{table.origin} has no rows")
    value, error = np.full((len(components), len(table)), np.nan), np.zeros((len(components), len(table)))
    used: list[str] = []
    notes: list[str] = []
    linear: list[str] = []
    for i, component in enumerate(components):
        found = [name for name in names.of(component) if table.find(name)]
        if len(found) > 1:
            raise InputError(f"{table.origin} has both {found[0]} and {found[1]}: keep one")
        if found:
            value[i], error[i], columns = _component(table, component, found[0], definition, problems, notes)
            used += columns
            if found[0] in names.observables:
                linear.append(found[0])
    _check_definition(table, [name for name in table.names if name and name not in used], definition)
    if not used:
        choices = ", ".join(f"{name} or {names.of(name)[1]}" for name in components)
        hint = ". For shear profiles, add --profiles" if table.find("gt") else ""
        raise InputError(
            f"{table.origin} has none of {choices}; its columns are {listing(table.names)}{hint}"
        )
    if table.find("gt") and table.find("gt_err"):
        raise InputError(f"{table.origin} holds shear profiles: add --profiles (or call predict_profiles)")
    _check_limits_and_depths(table, names)
    label, correlation = table.find("cluster_id"), _correlation(table, names, used, problems)
    unused = [name for name in table.names if name and name not in (*used, label)]
    absent = [name for name in components if not any(map(table.find, names.of(name)))]
    _check_unused(table, unused, names, absent)
    problems.refuse()
    if unused:
        notes.append(f"Ignored the columns {listing(unused)}.")
    if label is None:
        notes.append("There is no cluster_id, so the rows are numbered from 1.")
        ids = np.arange(1, len(table) + 1).astype(str)
    else:
        ids = arrow.to_text(table.trimmed(table.text(label)))
    return MeasuredTable(ids, value.T, error.T, correlation, tuple(notes), tuple(linear))
