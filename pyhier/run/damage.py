"""Finding that a finished run is no longer as its fit wrote it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pyhier.errors import InputError
from pyhier.inference.posterior import Parameter

_MOST_SHIFT = 0.5  # in sd, between the mean of a parameter's stored draws and the mean in the summary


def damaged(path: Path, symptom: str) -> InputError:
    """The error that refuses one file of a run."""
    return InputError(f"{path} is damaged or was edited: {symptom}. Restore it from a copy, or fit again")


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, as ``sha256sum`` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def summary_digest(summary: Mapping[str, Any]) -> str:
    """The SHA-256 of all that a summary says besides its digests, however the file is laid out."""
    content = {key: value for key, value in summary.items() if key != "digests"}
    return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()


def check_file(path: Path, digest: str) -> None:
    """Refuse a file that is missing, or has another digest."""
    if not path.is_file():
        raise damaged(path, "it is missing")
    if file_digest(path) != digest:
        raise damaged(path, "its digest is not the one that the fit recorded")


def check_draws(path: Path, draws: Mapping[str, np.ndarray], parameters: Mapping[str, Parameter]) -> None:
    """For a run with no digests: refuse draws that are not those that the summary describes."""
    for name, parameter in parameters.items():
        if name not in draws:
            raise damaged(path, f"it has no draws of {name}")
        values = np.nan_to_num(draws[name])
        shifted = abs(values.mean() - parameter.mean) > _MOST_SHIFT * parameter.sd + 1e-9
        # A block of zeros is what a lost piece of a file reads as. No fitted number is ever exactly zero.
        if shifted or (parameter.sd > 0 and (draws[name] == 0).any()):
            raise damaged(path, f"its draws of {name} do not match the summary")
