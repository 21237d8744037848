"""Further observables, such as temperature or richness: their logarithms and the covariance of those."""

import re
from itertools import combinations

import numpy as np

from pyhier.catalog.checks import report
from pyhier.catalog.columns import Field
from pyhier.catalog.readers.per_cluster import Gatherer
from pyhier.catalog.table import Problems, RawTable, listing
from pyhier.errors import InputError

_MIN_EIGENVALUE = 1e-9  # of a correlation matrix
_NOT_LINEAR = re.compile(r"\b(dex|log|log10|ln)\b", re.IGNORECASE)


def require_columns(tables: list[RawTable], roles: set[str], names: tuple[str, ...]) -> None:
    """Refuse an observable that lacks its value or its error, or has two kinds of error."""
    origin = " joined with ".join(table.origin for table in tables)
    section = "[catalog.columns]" + " or [catalog.clusters.columns]" * (len(tables) > 1)
    problems = []
    for name in names:
        error, low, high = f"{name}_err", f"{name}_err_low", f"{name}_err_high"
        if name not in roles:
            problems.append(f'{origin} has no column {name}. Name it in {section}, {name} = "..."')
        elif error in roles and {low, high} & roles:
            problems.append(
                f"{origin} has both {error} and {low if low in roles else high}. "
                f"Remove one, or choose in {section}"
            )
        elif (low in roles) != (high in roles):
            problems.append(f"{origin} has only one of {low} and {high}. Name the other in {section}")
        elif not {error, low} & roles:
            problems.append(
                f"{origin} has no column {error}, or {low} and {high}. Name it in {section}, "
                f"or for exact values set {error} = 0 in [catalog.constants]"
            )
    if problems:
        columns = listing((name for table in tables[::-1] for name in table.names), 24)
        raise InputError("\n".join(problems) + f". The columns are {columns}")


def measure(gatherer: Gatherer, names: tuple[str, ...], notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """(N, k) logarithms and their (N, k, k) covariance, with NaN for what is missing."""
    pairs = [_logarithm(gatherer, name) for name in names]
    observed, sd = (np.stack(arrays, axis=1) for arrays in zip(*pairs, strict=True))
    correlation = _correlation(gatherer, names, sd > 0, notes)
    gatherer.problems.refuse()
    return observed, correlation * sd[:, :, None] * sd[:, None, :]


def _logarithm(gatherer: Gatherer, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The (N,) logarithms of one observable, and their errors."""
    problems, value = gatherer.problems, gatherer.field(name)
    assert value is not None
    errors = [field for end in ("", "_low", "_high") if (field := gatherer.field(f"{name}_err{end}"))]
    given, valid = ~np.isnan(value.values), (value.values > 0) & (value.values < np.inf)
    if not given.any():
        problems.lines.append(
            f"{value.where(0)}, column {value.name}: no value here or for any other cluster. "
            f"Fill it in, or fit without the observable {name}"
        )
    _check_units(value, errors, problems)
    advice = "An observable is positive and in linear units; leave the cell empty if there is none"
    report(value, given & ~valid, advice, problems)
    with np.errstate(all="ignore"):
        relative = [error.values / value.values for error in errors]
        for error, size in zip(errors, relative, strict=True):
            report(
                error, valid & np.isnan(size), f"A value of {name} needs its error, or 0 if exact", problems
            )
            advice = "An error is a distance from the value, in the same unit, and not negative"
            report(error, valid & ((size < 0) | (size > 1e6)), advice, problems)
        if len(errors) == 1:
            return np.log(value.values), relative[0]
        advice = f"A lower error is a distance from the value, and must be smaller than {name} itself"
        report(errors[0], valid & (relative[0] >= 1) & (relative[0] <= 1e6), advice, problems)
        return np.log(value.values), (np.log1p(relative[1]) - np.log1p(-relative[0])) / 2


def _check_units(value: Field, errors: list[Field], problems: Problems) -> None:
    for field in value, *errors:
        unit, own = value.stated_unit, field.stated_unit
        other = own != unit and (own in ("%", "percent") or (unit and own))
        if other or _NOT_LINEAR.search(own):
            problems.lines.append(
                f"{field.where(0)}, column {field.name} has the unit {own!r}. "
                "Give an observable and its errors in one linear unit"
            )


def _correlation(
    gatherer: Gatherer, names: tuple[str, ...], noisy: np.ndarray, notes: list[str]
) -> np.ndarray:
    """(N, k, k) correlations between the errors, or one identity if none is given."""
    matrices = np.eye(len(names))
    fields: list[Field] = []
    for (i, a), (j, b) in combinations(enumerate(names), 2):
        if (field := gatherer.field(f"{a}_{b}_corr")) is None:
            continue
        matrices = matrices if fields else np.tile(matrices, (len(noisy), 1, 1))
        fields.append(field)
        both, valid = noisy[:, i] & noisy[:, j], np.abs(field.values) < 1
        absent = both & np.isnan(field.values)
        advice = "A correlation lies between -1 and 1, ends excluded, for a positive definite covariance"
        report(field, both & ~valid & ~absent, advice, gatherer.problems)
        if absent.any():
            notes.append(
                f"With no {field.name}, the errors of {a} and {b} are taken as independent for "
                f"{listing(gatherer.ids[absent], 5)}."
            )
        matrices[:, i, j] = matrices[:, j, i] = np.where(both & valid, field.values, 0)
    if len(fields) > 1:
        gatherer.problems.add(
            np.flatnonzero(np.linalg.eigvalsh(matrices)[:, 0] < _MIN_EIGENVALUE),
            lambda row: (
                f"{fields[0].where(row)}, columns {listing(field.name for field in fields)}: "
                "the correlation matrix is not positive definite"
            ),
            "No errors can have all these correlations at once",
        )
    return matrices
