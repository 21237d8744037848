"""Deciding which column means what, and in which unit. Nothing is guessed."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations

import numpy as np

from pyhier.catalog.config import TableConfig
from pyhier.catalog.table import Locator, Problems, RawTable, Wanted, listing, split_name
from pyhier.catalog.units import SUFFIXES, Unit, combine, is_radial, parse_unit
from pyhier.errors import InputError

RADII = ("radius", "radius_min", "radius_max")
SHEAR = ("gt", "gt_err", "gx", "gx_err")
DELTA_SIGMA = ("delta_sigma", "delta_sigma_err", "delta_sigma_x", "delta_sigma_x_err")
SOURCES = ("z_source", "beta", "beta2", "nz", "nz_z")
LABELS = ("cluster_id", "bin")
LENSING = (*LABELS, "z_lens", "z_lens_err", *RADII, *SHEAR, *DELTA_SIGMA, *SOURCES, "boost", "covariance")
ROLES = (*LENSING, "survey", "offset")
PADDING = 1e20  # this and beyond, such as the customary 1e30, is no measurement

_TEXT = (*LABELS, "survey")
_OF_OBSERVABLE = ("", "_err", "_err_low", "_err_high", "_upper", "_lower", "_depth", "_threshold")
_DISTANCES = (*RADII, "offset")
_SPELLINGS: dict[str, tuple[str, Unit | None]] = {role: (role, None) for role in ROLES} | {
    f"{role}_{suffix}": (role, unit) for role in _DISTANCES for suffix, unit in SUFFIXES.items()
}
_ALTERNATIVES = ((SHEAR, DELTA_SIGMA), (("z_source",), ("beta", "beta2"), ("nz", "nz_z")))
_NO_UNIT = {"", "-", "--", "---", "1", "none", "dimensionless", "unitless"}


@dataclass(frozen=True)
class Field:
    """The numbers of one role, with what a message needs to point at any of them."""

    values: np.ndarray
    name: str
    where: Locator
    unit: Unit | None = None
    stated_unit: str = ""  # of an observable, which may have any

    def cite(self, row: int) -> str:
        value = self.values[row]
        return f"{self.where(row)}, column {self.name}: {'no value' if np.isnan(value) else f'{value:.8g}'}"

    def take(self, rows: np.ndarray) -> "Field":
        where = self.where
        return replace(self, values=self.values[rows], where=lambda row: where(int(rows[row])))


@lru_cache(maxsize=16)
def _spellings(observables: tuple[str, ...]) -> dict[str, tuple[str, Unit | None]]:
    """The role and unit behind each name of a column. An observable's roles keep the user's case."""
    for name in observables:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name) or name.lower() in ("m", "c"):
            raise InputError(
                f"an observable cannot be named {name[:50]!r}. Use a letter and then up to 39 letters, "
                "digits or underscores, and not M, c or 1pz. [catalog.columns] maps that name to the file's"
            )
    roles = [(name + end,) * 2 for name in observables for end in _OF_OBSERVABLE]
    for a, b in combinations(observables, 2):
        roles += [(f"{a}_{b}_corr", f"{a}_{b}_corr"), (f"{b}_{a}_corr", f"{a}_{b}_corr")]
    known = dict(_SPELLINGS)
    for key, role in roles:
        if key.lower() in known:
            raise InputError(
                f"the name {key} already has a meaning, whatever its case, so an observable cannot use it. "
                "Name each observable once, and map another name to the file's in [catalog.columns]"
            )
        known[key] = known[key.lower()] = role, None
    return known


def role_of(key: str, section: str, observables: tuple[str, ...] = ()) -> tuple[str, Unit | None]:
    """The role that a config key names, and the unit in its suffix."""
    known = _spellings(observables)
    if key not in known:
        close = difflib.get_close_matches(key, known, 1)
        hint = (
            f"did you mean {close[0]}?"
            if close
            else f"the names are {', '.join(ROLES)}, and those of each observable"
        )
        if re.fullmatch(r"[A-Z]\w*|\w+_(err(_low|_high)?|upper|lower|depth|threshold)", key) or not close:
            hint += " (--observable NAME adds one)"
        raise InputError(f"[{section}] has the unknown key {key!r} (pyhier's name goes on the left): {hint}")
    return known[key]


def wanted(config: TableConfig, observables: tuple[str, ...] = ()) -> Wanted:
    """The names by which a text file's header is recognised."""
    mapped = {role: split_name(name)[0] for role, name in config.columns.items()}
    text = {mapped.get(role, role) for role in _TEXT}
    known = _spellings(observables)
    optional = {key for key, (role, _) in known.items() if role not in LENSING}
    words = {"survey", "offset"} - set(config.units)  # too common in titles to mark a header
    return Wanted(
        frozenset({*(key.lower() for key in known if key not in words), *mapped.values()}),
        frozenset(text),
        frozenset({*(mapped.get(key, key.lower()) for key in optional), "survey", "offset"}),
    )


def match_columns(
    table: RawTable,
    config: TableConfig,
    section: str,
    settled: Iterable[str] = (),
    observables: tuple[str, ...] = (),
) -> dict[str, tuple[str, Unit | None]]:
    """Each role's column and the unit in its name. `settled` are roles that the config fills otherwise."""
    found: dict[str, tuple[str, Unit | None]] = {}
    for key, name in config.columns.items():
        role, unit = role_of(key, f"{section}.columns", observables)
        column = table.find(name)
        if column is None:
            raise InputError(
                f"{table.origin} has no column {name!r}, which [{section}.columns] gives for {key}. "
                f"It has {listing(table.names)}"
            )
        if role in found or any(
            column == other and role not in ("gx_err", "delta_sigma_x_err") for other, _ in found.values()
        ):
            raise InputError(f"[{section}.columns] gives {role} or the column {name!r} twice")
        found[role] = column, unit
    taken, chosen = {column for column, _ in found.values()}, {*found, *settled}
    passed_over = set(found)
    errors = [((f"{name}_err",), (f"{name}_err_low", f"{name}_err_high")) for name in observables]
    for alternatives in *_ALTERNATIVES, *errors:  # what the config names wins over what the file also has
        if any(chosen.intersection(roles) for roles in alternatives):
            passed_over.update(*(roles for roles in alternatives if not chosen.intersection(roles)))
    for column in table.names:
        role, unit = _spellings(observables).get(split_name(column)[0], ("", None))
        if not role or role in passed_over or column in taken or (role == "survey" and role in found):
            continue
        if role == "offset" and not (unit or role in config.units or is_radial(table.unit(column))):
            continue
        if role in found:
            raise InputError(
                f"{table.origin} has two columns for {role}, {found[role][0]} and {column}. Remove one, or "
                f'choose in [{section}.columns]: {role} = "{column}"'
            )
        found[role] = column, unit
    return found


def read_field(table: RawTable, config: TableConfig, role: str, column: str, suffix: Unit | None) -> Field:
    """The numbers and the unit of one column."""
    values = table.numbers(column)
    if config.missing:  # a placeholder that was stored in single precision is no longer exact
        with np.errstate(over="ignore"):
            values[np.isin(values, [*config.missing, *np.array(config.missing, np.float32)])] = np.nan
    if role not in ROLES:  # an observable has any unit and any size, such as 1e44 erg/s
        return Field(values, column, table.where, stated_unit=table.unit(column))
    if role != "covariance":
        values[np.abs(values) >= 0.999 * PADDING] = np.nan
    place = f"{table.origin}, column {column}"
    named = _SPELLINGS.get(split_name(column)[0], (None, None))[1]
    stated = [
        table.unit(column),
        *(text for key, text in config.units.items() if _SPELLINGS.get(key, ("",))[0] == role),
    ]
    stated = stated[:1] if table.settled_units else stated
    stated = [text for text in stated if text.strip().lower() not in _NO_UNIT]
    if role not in _DISTANCES + DELTA_SIGMA:
        if stated and role not in ("covariance", "nz"):
            hint = f' If it is a DeltaSigma, set delta_sigma = "{column}" in [catalog.columns]' * (
                role == "gt"
            )
            raise InputError(f"{place} has the unit {stated[0]!r}, but {role} is a pure number.{hint}")
        return Field(values, column, table.where)
    try:
        units = [unit for unit in (suffix, named) if unit] + [parse_unit(text) for text in stated]
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    unit = units[0] if units else None
    for other in units[1:]:
        unit = unit and combine(unit, other)
    if units and unit is None:
        raise InputError(
            f"{place}: its name, the file and the config disagree on the unit "
            f"({', '.join(stated) or 'see [catalog.columns]'}). Correct whichever is wrong"
        )
    if unit and (unit.kind == "density") != (role in DELTA_SIGMA):
        raise InputError(f"{place}: {unit.base} is not a unit of {role}")
    comoving = str(table.keywords.get("comoving")).lower() in ("true", "t", "1")
    if comoving and unit and unit.comoving is None and unit.kind != "angle":
        unit = unit._replace(comoving=True)
    return Field(values, column, table.where, unit)


def read_fields(
    table: RawTable,
    config: TableConfig,
    section: str,
    columns: Mapping[str, tuple[str, Unit | None]],
    observables: tuple[str, ...] = (),
) -> dict[str, Field]:
    """Every matched column of numbers, or one refusal for all that cannot be read."""
    for key in config.units:
        role_of(key, f"{section}.units", observables)
    problems = Problems()
    fields = {
        role: problems.attempt(read_field, table, config, role, *match)
        for role, match in columns.items()
        if role not in _TEXT
    }
    problems.refuse()
    return fields


def require_roles(table: RawTable, roles: set[str], reduced: bool) -> None:
    """Refuse a catalogue that lacks a column, or has two that compete."""
    problems = []

    def need(what: str, role: str, also: str = "") -> None:
        problems.append(
            f'{table.origin} has no column {what}. Name it in [catalog.columns], {role} = "..."{also}'
        )

    bare_z = next((name for name in table.names if split_name(name)[0] in ("z", "redshift")), None)
    sources = [role for role in ("z_source", "beta", "nz") if role in roles]
    needs_sources = not sources and (reduced or "delta_sigma" not in roles)
    if bare_z and ("z_lens" not in roles or needs_sources):
        problems.append(
            f"{table.origin}, column {bare_z}: this could be the lens or the source redshift. Rename it, or "
            f'say which in [catalog.columns]: z_lens = "{bare_z}" or z_source = "{bare_z}"'
        )
    if "cluster_id" not in roles:
        need("cluster_id", "cluster_id", ", or for a single cluster give it in [catalog.constants]")
    if "z_lens" not in roles and not bare_z:
        need("z_lens", "z_lens", ", or join a table that has it with [catalog.clusters]")
    if "radius" not in roles and not {"radius_min", "radius_max"} <= roles:
        need("radius_mpc, _kpc, _arcmin, _arcsec or _deg", "radius_mpc")
    signal = "delta_sigma" if "delta_sigma" in roles else "gt"
    if signal not in roles:
        need("gt or delta_sigma", "gt")
    if not {f"{signal}_err", "covariance"} & roles:
        need(f"{signal}_err", f"{signal}_err")
    if needs_sources and not bare_z:
        need("z_source or beta", "z_source", ", or use [catalog.constants] or [catalog.nz]")
    if problems:
        raise InputError("\n".join(problems) + f". The columns are {listing(table.names)}")
    for rivals in sources, [role for role in ("gt", "delta_sigma") if role in roles]:
        if len(rivals) > 1:
            raise InputError(
                f"{table.origin} has both {rivals[0]} and {rivals[1]}. Remove one, or choose in "
                f'[catalog.columns]: {rivals[1]} = "{rivals[1]}"'
            )
    for role, partner in ("beta2", "beta"), ("radius_min", "radius_max"), ("radius_max", "radius_min"):
        if role in roles and partner not in roles:
            raise InputError(f"{table.origin} has {role} but no {partner}")


def unit_hints(table: RawTable, unit: Unit | None) -> list[str]:
    """Notes where a file's comments speak of comoving or little-h lengths, and its unit does not."""
    if unit is None or unit.kind != "length":
        return []
    comments = str(table.meta.get("comments", "")).lower()
    hints = [r"comoving"] * (unit.comoving is None) + [r"[mk]pc ?/ ?h\b|\bh\^?\{?-1"] * (not unit.h_power)
    return [
        f"The file's comments mention {match[0]!r}, but the radius was read without that. "
        "If that is wrong, set radius in [catalog.units]."
        for hint in hints
        if (match := re.search(hint, comments))
    ]


def near_misses(unused: Iterable[str], roles: set[str]) -> list[str]:
    """Notes on ignored columns that look like an optional one, whose absence changes the fit."""
    absent = [role for role in ("z_lens_err", "boost", "beta2") if role not in roles]
    notes = []
    for name in unused:
        key = split_name(name)[0].replace("zerr", "z_lens_err").replace("z_err", "z_lens_err")
        close = [role for role in absent if key.startswith(role)] or difflib.get_close_matches(
            key, absent, 1, 0.8
        )
        if close and (close[0] != "beta2" or "beta" in roles):
            notes.append(
                f"The column {name} was ignored. If it is {close[0]}, "
                f'set {close[0]} = "{name}" in [catalog.columns].'
            )
    return notes
