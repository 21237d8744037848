"""A run directory while it is being written: who may write it, and what it was started for."""

import json
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from pyhier.atomic import write_bytes
from pyhier.catalog import Catalog
from pyhier.config import Config
from pyhier.errors import InputError
from pyhier.run.store import CONFIG, SUMMARY, load

CHECKPOINTS = "checkpoint"
_IDENTITY = "identity.json"


class _Identity(TypedDict):
    """What a run was started for."""

    version: str
    catalog: str  # its fingerprint
    settings: dict[str, Any]


def new_name(label: str, parent: Path = Path("runs")) -> Path:
    """A name under ``parent`` that no run has, nor another that starts in the same second."""
    return parent / f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def check_free(folder: Path, resume: bool) -> None:
    """Refuse a folder in which anything could be overwritten."""
    try:
        names = {path.name for path in folder.iterdir() if not path.name.endswith(".partial")}
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot write a run to {folder}: {error.strerror}") from None
    started = SUMMARY in names or (folder / CHECKPOINTS / _IDENTITY).exists()
    if started and not resume:
        finish = "" if SUMMARY in names else ", or add --resume to finish it"
        raise InputError(
            f"{folder} already holds a run, which is never overwritten; choose another --out{finish}"
        )
    if not started and names - {CHECKPOINTS}:
        raise InputError(f"{folder} is not empty and holds no run; choose a new folder for --out")


def _settings(config: Config) -> dict[str, Any]:
    """All that sets the result but the catalogue, which is judged by its content and so may be moved."""
    return {key: value for key, value in json.loads(json.dumps(config.to_dict())).items() if key != "catalog"}


def _differences(old: Any, new: Any, name: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        keys = dict.fromkeys([*old, *new])
        return [line for key in keys for line in _differences(old.get(key), new.get(key), f"{name}{key}.")]
    return [] if old == new else [f"{name[:-1]} was {old!r} and is now {new!r}"]


def _check_same(folder: Path, identity: _Identity) -> None:
    if (folder / SUMMARY).exists():
        finished = load(folder)
        if finished.earlier_priors:
            raise InputError(
                f"{folder} is finished, and its relations were fitted under an earlier release's priors. "
                "To fit it again, choose another --out"
            )
        earlier = _Identity(
            version=identity["version"],
            catalog=finished.catalog.fingerprint(),
            settings=_settings(finished.config),
        )
    elif (path := folder / CHECKPOINTS / _IDENTITY).exists():
        try:
            earlier = msgspec.json.decode(path.read_bytes(), type=_Identity)
        except (UnicodeError, msgspec.DecodeError):
            # Nothing now says what the saved steps were made for, so all are made again.
            for step in path.parent.glob("*.pt"):
                step.unlink()
            return
    else:
        return
    changes = _differences(earlier["settings"], identity["settings"])
    changes += _differences(earlier["version"], identity["version"], "pyhier's version.")
    changes += ["the catalogue has changed"] * (earlier["catalog"] != identity["catalog"])
    if changes:
        raise InputError(f"cannot resume {folder}: {'; '.join(changes)}. Undo that, or choose another --out")


@contextmanager
def claim(folder: Path, catalog: Catalog, config: Config, resume: bool) -> Iterator[None]:
    """Hold the folder for this fit. Its checkpoints go once the run is whole."""
    from filelock import FileLock, Timeout

    from pyhier import __version__

    identity = _Identity(version=__version__, catalog=catalog.fingerprint(), settings=_settings(config))
    checkpoints = folder / CHECKPOINTS
    try:
        checkpoints.mkdir(parents=True, exist_ok=True)
        lock = FileLock(checkpoints / "lock", blocking=False)
        lock.acquire()
    except Timeout:
        raise InputError(f"another fit is writing to {folder}") from None
    except OSError as error:
        raise InputError(f"cannot write a run to {folder}: {error.strerror}") from None
    try:
        check_free(folder, resume)
        _check_same(folder, identity)
        for partial in folder.glob(".*.partial"):
            partial.unlink()
        if not (folder / SUMMARY).exists():
            write_bytes(checkpoints / _IDENTITY, json.dumps(identity).encode())
            write_bytes(folder / CONFIG, config.to_toml().encode())
        yield
    finally:
        lock.release()
        if (folder / SUMMARY).exists():
            shutil.rmtree(checkpoints, ignore_errors=True)
