"""Further observables, such as temperature or richness: values, errors, limits, depths and thresholds."""

import re
from itertools import combinations
from typing import NamedTuple

import numpy as np

from pyhier.catalog.checks import report
from pyhier.catalog.columns import Field
from pyhier.catalog.config import CatalogConfig, Noise
from pyhier.catalog.readers.per_cluster import Gatherer
from pyhier.catalog.table import Problems, RawTable, listing
from pyhier.errors import InputError

_MIN_EIGENVALUE = 1e-9  # of a correlation matrix
_DEFAULT_ERROR = {"sz": 1.0, "poisson": 0.0}  # where there is no column of errors
_DEEPEST = 6.0  # errors below zero, beyond which noise cannot have put a value
_NOT_LINEAR = re.compile(r"\b(dex|log|log10|ln)\b", re.IGNORECASE)


class _Observable(NamedTuple):
    """One observable of N clusters, under the names of `Catalog`. Each array is (N,), and NaN is none."""

    observed: np.ndarray
    ln_error: np.ndarray
    measured: np.ndarray
    measured_err: np.ndarray
    upper: np.ndarray
    lower: np.ndarray
    depth: np.ndarray
    threshold: np.ndarray


def require_columns(tables: list[RawTable], roles: set[str], config: CatalogConfig) -> None:
    """Refuse an observable that lacks its value or its error, or has two kinds of error."""
    origin = " joined with ".join(table.origin for table in tables)
    section = "[catalog.columns]" + " or [catalog.clusters.columns]" * (len(tables) > 1)
    problems = []
    for name in config.observables:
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
        elif not {error, low} & roles and config.noise_of(name) not in _DEFAULT_ERROR:
            problems.append(
                f"{origin} has no column {error}, or {low} and {high}. Name it in {section}, "
                f"or for exact values set {error} = 0 in [catalog.constants]"
            )
    if problems:
        columns = listing((name for table in tables[::-1] for name in table.names), 24)
        raise InputError("\n".join(problems) + f". The columns are {columns}")


def measure(gatherer: Gatherer, config: CatalogConfig, notes: list[str]) -> dict[str, np.ndarray]:
    """The arrays of a `Catalog` that describe its observables, by name. Needless ones are left out."""
    names = config.observables
    each = [_read(gatherer, name, config.noise_of(name)) for name in names]
    arrays = {field: np.stack([getattr(one, field) for one in each], axis=1) for field in _Observable._fields}
    sd = arrays.pop("ln_error")
    correlation = _correlation(gatherer, names, sd > 0, notes)
    gatherer.problems.refuse()
    arrays["observed_covariance"] = correlation * sd[:, :, None] * sd[:, None, :]
    for field in "upper", "lower", "depth", "threshold":
        if np.isnan(arrays[field]).all():
            del arrays[field]
    all_lognormal = all(config.noise_of(name) == "lognormal" for name in names)
    if all_lognormal and "upper" not in arrays and "lower" not in arrays:
        del arrays["measured"], arrays["measured_err"]
    return arrays


def _read(gatherer: Gatherer, name: str, noise: Noise) -> _Observable:
    """One observable, with its mistakes recorded among the gatherer's problems."""
    problems, count = gatherer.problems, len(gatherer.ids)
    value, upper, lower, depth, threshold = (
        gatherer.field(name + end) or Field(np.full(count, np.nan), name + end, str)
        for end in ("", "_upper", "_lower", "_depth", "_threshold")
    )
    errors = [field for end in ("", "_low", "_high") if (field := gatherer.field(f"{name}_err{end}"))]
    _check_units(value, [*errors, upper, lower, threshold], problems)
    _check_units(depth, [], problems)
    _check_one_of_three(name, value, upper, lower, problems)
    for field, what in (depth, "A depth is a factor on the true value, and"), (threshold, "A threshold"):
        report(
            field, (field.values <= 0) | np.isinf(field.values), f"{what} is positive and finite", problems
        )

    has_value = ~np.isnan(value.values)
    has_limit = ~has_value & ~np.isnan(np.stack([upper.values, lower.values])).all(axis=0)
    error = _linear_error(errors, has_limit) if errors else np.full(count, _DEFAULT_ERROR[noise])
    for field in value, upper, lower:
        possible = _check_range(name, noise, field, error, field is value, problems)
        stands = has_value if field is value else has_limit
        _check_errors(name, noise, field, errors, possible & stands, field is value, problems)

    positive = np.where(value.values > 0, value.values, np.nan)
    with np.errstate(all="ignore"):
        ln_error = error / positive
        if noise == "lognormal" and len(errors) == 2:
            low, high = errors
            ln_error = _half_width(name, positive, low, high, problems)
            error = np.where(has_value, ln_error * positive, error)
    error = np.where(has_value | has_limit, error, np.nan)
    further = (field.values for field in (upper, lower, depth, threshold))
    return _Observable(np.log(positive), ln_error, value.values, error, *further)


def _linear_error(errors: list[Field], has_limit: np.ndarray) -> np.ndarray:
    """The (N,) error, or the mean of a lower and an upper one. A limit with none is sharp, and has 0."""
    values = np.array([field.values for field in errors])
    given = np.count_nonzero(~np.isnan(values), axis=0)
    with np.errstate(all="ignore"):
        mean = np.nansum(values, axis=0) / given
    return np.where(has_limit & (given == 0), 0.0, mean)


def _half_width(name: str, value: np.ndarray, low: Field, high: Field, problems: Problems) -> np.ndarray:
    """Half the width of each asymmetric error bar, in the logarithm."""
    below, above = low.values / value, high.values / value
    advice = f"A lower error is a distance from the value, and must be smaller than {name} itself"
    report(low, (below >= 1) & (below <= 1e6), f"{advice}. {_if_linear(name)}", problems)
    return (np.log1p(above) - np.log1p(-below)) / 2


def _if_linear(name: str) -> str:
    return f'If its noise can take it to zero or below, set noise = "normal" in [observables.{name}]'


def _check_one_of_three(name: str, value: Field, upper: Field, lower: Field, problems: Problems) -> None:
    """A cluster has a value, an upper limit, a lower limit or nothing, and some cluster has something."""
    if np.isnan(np.stack([value.values, upper.values, lower.values])).all():
        problems.lines.append(
            f"{value.where(0)}, column {value.name}: no value here or for any other cluster. "
            f"Fill it in, or fit without the observable {name}"
        )
    has_value, has_upper, has_lower = (~np.isnan(field.values) for field in (value, upper, lower))
    advice = (
        f"A limit stands in place of a value, but this cluster has a {name} too. Keep one of the two, "
        "or rename this column if it is the end of an error bar"
    )
    report(upper, has_value & has_upper, advice, problems)
    report(lower, has_value & has_lower, advice, problems)
    advice = f"This cluster has {upper.name} too, and can have only one limit"
    report(lower, ~has_value & has_upper & has_lower, advice, problems)


def _check_range(
    name: str, noise: Noise, field: Field, error: np.ndarray, is_value: bool, problems: Problems
) -> np.ndarray:
    """Record the values, or limits, that this noise cannot give. Returns flags for those that it can."""
    values, finite = field.values, np.isfinite(field.values)
    report(field, np.isinf(values), "An observable and its limits are finite", problems)
    if noise == "lognormal":
        impossible = finite & (values <= 0)
        advice = f"An observable is positive and in linear units under lognormal noise. {_if_linear(name)}"
    else:
        lowest = -_DEEPEST * np.where(error >= 0, error, np.nan)
        none_counted = (values == 0) & (noise == "poisson") & is_value
        impossible = finite & (values <= lowest) & ~none_counted
        advice = (
            f"The true {name} is positive, so only its noise can take it to zero or below, "
            "and the error here is too small for that"
        )
    report(field, impossible, advice, problems)
    return finite & ~impossible


def _check_errors(
    name: str,
    noise: Noise,
    field: Field,
    errors: list[Field],
    checked: np.ndarray,
    is_value: bool,
    problems: Problems,
) -> None:
    """Record the impossible errors of the values, or limits, that are flagged `checked`."""
    for error in errors:
        absent = checked & np.isnan(error.values) & is_value
        report(error, absent, f"A value of {name} needs its error, or 0 if exact", problems)
        too_large = error.values / 1e6 > field.values if noise == "lognormal" else np.isinf(error.values)
        advice = "An error is a distance from the value, in the same unit, and not negative"
        report(error, checked & ((error.values < 0) | too_large), advice, problems)


def _check_units(value: Field, others: list[Field], problems: Problems) -> None:
    for field in value, *others:
        unit, own = value.stated_unit, field.stated_unit
        other = own != unit and (own in ("%", "percent") or (unit and own))
        if other or _NOT_LINEAR.search(own):
            problems.lines.append(
                f"{field.where(0)}, column {field.name} has the unit {own!r}. "
                "Give an observable, its errors and its limits in one linear unit"
            )


def _correlation(
    gatherer: Gatherer, names: tuple[str, ...], noisy: np.ndarray, notes: list[str]
) -> np.ndarray:
    """(N, k, k) correlations between the errors, or one identity if none is given."""
    matrices: np.ndarray = np.eye(len(names))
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
