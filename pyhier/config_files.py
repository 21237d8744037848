"""Config files as plain tables, with all that they extend. Nothing here needs torch."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyhier.errors import InputError
from pyhier.upgrade import upgraded

CATALOG_FOLDER = "{catalog}"
EXTENDS = "extends"


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings ``base`` with ``changes`` laid over them. Tables merge key by key."""
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if nested else value
    return result


def read_settings(path: Path, extended_by: tuple[Path, ...] = ()) -> tuple[dict[str, Any], str]:
    """The settings of a TOML file, laid over those that it extends, and what a message should call them.

    Each path among the settings is made absolute, from the folder of the file that states it.
    """
    if os.path.realpath(path) in map(os.path.realpath, extended_by):
        chain = " extends ".join(map(str, (*extended_by, path)))
        raise InputError(f"a config cannot extend itself, but {chain}")
    name = f"{extended_by[-1]} extends {path}" if extended_by else str(path)
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None
    _make_paths_absolute(settings, path.absolute().parent)
    origin = f"{path}, with what it extends" if EXTENDS in settings else str(path)
    return extended(settings, (*extended_by, path)), origin


def extended(settings: Mapping[str, Any], files: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The settings, laid over those of each file that they extend, in today's keys.

    ``files`` are the configs that led here, ending with the one that holds these settings, if one does.
    """
    own = dict(settings)
    names = own.pop(EXTENDS, [])
    names = names if isinstance(names, list) else [names]
    if not all(isinstance(name, str) and name and "\0" not in name for name in names):
        origin = f"{files[-1]}: " if files else ""
        raise InputError(f'{origin}{EXTENDS} is the name of a file, such as "euclid.toml", or a list of them')
    folder = files[-1].parent if files else Path()
    inherited: dict[str, Any] = {}
    for name in names:
        parent, _ = read_settings(folder / os.path.expanduser(name), files)
        inherited = merged(inherited, parent)
    return upgraded(merged(inherited, own))


def subtables(table: Any) -> dict[str, dict[str, Any]]:
    """The tables within a table that is not yet validated, by name. Anything else has none."""
    items = table.items() if isinstance(table, dict) else ()
    return {name: value for name, value in items if isinstance(value, dict)}


def _make_paths_absolute(settings: dict[str, Any], folder: Path) -> None:
    catalog = subtables(settings).get("catalog", {})
    sides = [table for name, table in subtables(catalog).items() if name in ("clusters", "nz", "covariance")]
    places = [(table, "path") for table in (catalog, *sides)]
    places += [(table, "table") for table in subtables(settings.get("effects")).values()]
    for table, key in places:
        path = table.get(key)
        if isinstance(path, str) and not path.startswith(CATALOG_FOLDER):
            table[key] = os.path.abspath(folder / os.path.expanduser(path))
