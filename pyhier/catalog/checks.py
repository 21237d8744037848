"""Values that no measurement can have, found row by row so that each can be pointed at."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pyhier.catalog.columns import Field
from pyhier.catalog.table import Problems

MAX_LENS_REDSHIFT = 6.0
MAX_SOURCE_REDSHIFT = 15.0
CMB_REDSHIFT = (1080.0, 1100.0)

_RADIUS_RANGE = {"length": (1e-5, 300.0), "angle": (1e-5, 5400.0)}  # Mpc, arcmin
_NINES = np.array(
    [9, 9.9, 9.99, 9.999, 9.9999, 99, 99.9, 99.99, 99.999, 999, 999.9, 999.99, 9999, 99999, 999999]
)
_PLACEHOLDERS = np.r_[
    _NINES, -_NINES, 1, -1, -10, -100, -1000, -32768, 9999999, -9999999, 1e9, -1e9, 1e10, -1e10
]
_PLACEHOLDERS = np.r_[_PLACEHOLDERS, _PLACEHOLDERS.astype(np.float32)]
_DECLARE = "If it stands for a missing value, list it in [catalog]: missing = [{:g}]"


def report(field: Field, bad: np.ndarray, advice: str, problems: Problems) -> None:
    """Record the rows flagged `bad`, with a hint if the first looks like a code for a missing value."""
    if len(rows := np.flatnonzero(bad)):
        first = field.values[rows[0]]
        problems.add(
            rows, field.cite, f"{advice}. {_DECLARE.format(first)}" if first in _PLACEHOLDERS else advice
        )


def usable_bins(signal: Field, error: Field) -> tuple[np.ndarray, np.ndarray]:
    """Flags for the rows that hold a measurement, and for those dropped for want of an error."""
    measured = ~np.isnan(signal.values)
    # The scatter of one galaxy about itself is zero, or rounding error. Negative errors are refused later.
    weighted = (error.values > 1e-6 * np.abs(signal.values)) | (error.values < 0)
    return measured & weighted, measured & ~weighted


def _require(
    fields: dict[str, Field],
    live: np.ndarray,
    problems: Problems,
    role: str,
    low: float,
    high: float,
    advice: str,
    allowed: np.ndarray | bool = False,
) -> None:
    """Record the live rows of a role that are missing or outside `low` to `high`, unless `allowed`."""
    if (field := fields.get(role)) is not None:
        checked = live & np.logical_not(allowed)
        report(
            field,
            checked & np.isnan(field.values),
            f"A bin with a measured signal needs its {role}",
            problems,
        )
        report(field, checked & ((field.values < low) | (field.values > high)), advice, problems)


def check_redshifts(fields: dict[str, Field], live: np.ndarray, problems: Problems) -> None:
    require = partial(_require, fields, live, problems)
    require(
        "z_lens", 1e-12, MAX_LENS_REDSHIFT, f"A lens redshift lies above 0 and below {MAX_LENS_REDSHIFT:g}"
    )
    if "z_lens_err" in fields:
        exact = np.isnan(fields["z_lens_err"].values)
        require("z_lens_err", 0, 0.9, "A redshift error lies between 0 (exact) and 0.9", exact)


def check_rows(fields: dict[str, Field], live: np.ndarray, problems: Problems) -> None:
    """Record the impossible values among the rows flagged `live`."""
    require = partial(_require, fields, live, problems)
    check_redshifts(fields, live, problems)
    if "z_source" in fields:
        z = fields["z_source"].values
        cmb = (z >= CMB_REDSHIFT[0]) & (z <= CMB_REDSHIFT[1])
        advice = f"A source redshift lies above 0 and below {MAX_SOURCE_REDSHIFT:g}, or is that of the CMB"
        require("z_source", 1e-6, MAX_SOURCE_REDSHIFT, advice, cmb)
    advice = "beta is the mean of max(0, D_ls/D_s), between 0 and 1, and not a ratio to beta at infinity"
    require("beta", 0, 1, advice)
    require("beta2", 0, 1, "beta2 is the mean of the square of max(0, D_ls/D_s), between 0 and 1")
    if "beta2" in fields:
        beta, square = fields["beta"].values, fields["beta2"].values
        slack = 0.011  # two values rounded to two decimals
        problems.add(
            np.flatnonzero(live & ((square < 0.9 * beta**2 - slack * beta) | (square > beta + slack))),
            fields["beta2"].cite,
            "The mean of beta^2 lies between beta^2 and beta. The two columns may be exchanged, "
            "or this a variance",
        )
    require("boost", 0.3, 50, "The boost is a factor near 1 or above, B and not B - 1")
    negative = "An error cannot be negative"
    require("error", 0, np.inf, f"{negative}. Check that the signal and its error are not exchanged")
    if "cross_error" in fields:
        require("cross_error", 0, np.inf, negative, np.isnan(fields["cross_error"].values))
    _check_radii(fields, live, problems, require)
    for role in "signal", "cross":
        if role in fields:
            _check_placeholders(fields[role], live, problems)


def check_offsets(offset: Field, problems: Problems) -> None:
    assert offset.unit is not None
    high = _RADIUS_RANGE[offset.unit.kind][1] / offset.unit.scale
    advice = f"An offset is a distance, between 0 and {high:.5g} in this unit"
    report(offset, (offset.values < 0) | (offset.values > high), advice, problems)


def _check_radii(fields: dict[str, Field], live: np.ndarray, problems: Problems, require: Callable) -> None:
    radius = fields["radius"]
    assert radius.unit is not None
    low, high = (limit / radius.unit.scale for limit in _RADIUS_RANGE[radius.unit.kind])
    mix_up = "kpc in a column of Mpc" if radius.unit.kind == "length" else "arcsec in a column of degrees"
    advice = (
        f"A radius in this unit lies between {low:.3g} and {high:.5g}. Check the unit ({mix_up}?), "
        "and that it is not a logarithm"
    )
    require("radius", low, high, advice)
    for role, sign in ("radius_min", 1), ("radius_max", -1):
        if (edge := fields.get(role)) is not None and edge.unit is not None:
            size = edge.values * (edge.unit.scale / radius.unit.scale)
            inside = (sign * (radius.values - size) >= -1e-3 * size) & (size >= 0) & (size <= 3 * high)
            advice = "A bin's edges enclose its radius. Check their unit and order"
            problems.add(np.flatnonzero(live & ~inside), edge.cite, advice)


def _check_placeholders(field: Field, live: np.ndarray, problems: Problems) -> None:
    """Record codes such as -99 in a signal.

    Shear near the critical curve can take any value, so a code is told by being exact and alone.
    """
    values = field.values
    floor = 1 if field.unit is None else 99  # a DeltaSigma of 9.9 is ordinary
    rows = np.flatnonzero((values >= floor) | (values <= -floor))
    rows = rows[live[rows]]
    large = values[rows]
    for code in np.unique(large[np.isin(large, _PLACEHOLDERS)]):
        exact = large == code
        near = np.count_nonzero(np.abs(large - code) < 0.1 * abs(code)) - np.count_nonzero(exact)
        ordinary = field.unit is not None and 0 < code < 9999 and np.count_nonzero(exact) < 2
        if np.count_nonzero(exact) > near and not ordinary:
            problems.add(rows[exact], field.cite, "That is no measurement. " + _DECLARE.format(code))
