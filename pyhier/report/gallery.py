"""All the figures of a run, made so that one that fails costs only itself."""

import io
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from pyhier.analysis.predictive import PredictiveCheck, predictive_check
from pyhier.atomic import write_bytes
from pyhier.inference.posterior import Posterior
from pyhier.report import figures

# Journals refuse Type 3 fonts. The salt and the missing dates make the files the same at every call.
_SETTINGS: dict[Any, Any] = {"pdf.fonttype": 42, "svg.hashsalt": "pyhier"}
_METADATA = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


class Gallery(NamedTuple):
    """The files of each figure by format, and why any is missing."""

    check: PredictiveCheck | None
    files: dict[str, dict[str, bytes]]
    widths: dict[str, float]  # in inches
    failures: dict[str, str]


def names_for(posterior: Posterior) -> list[str]:
    """The figures that its model has."""
    shape = posterior.config.population.shape
    applies = {
        "mass_distribution": shape != "gaussian" or posterior.config.selection is not None,
        "observables": bool(posterior.catalog.observables),
        "shrinkage": shape != "mass_function",
    }
    return [name for name in figures.__all__ if applies.get(name, True)]


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _file(figure: Figure, kind: str) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format=kind, metadata=_METADATA[kind])
    return buffer.getvalue()


def draw_all(posterior: Posterior, formats: tuple[str, ...]) -> Gallery:
    """Draw every figure in matplotlib's default style, so that a run looks the same whoever reports it."""
    gallery = Gallery(None, {}, {}, {})
    makers: dict[str, Callable[..., Figure]] = {name: getattr(figures, name) for name in names_for(posterior)}
    try:
        gallery = gallery._replace(check=predictive_check(posterior))
        makers |= {
            name: partial(makers[name], check=gallery.check) for name in ("profiles", "predictive_check")
        }
    except Exception as error:
        gallery.failures["predictive_check"] = _reason(error)
        del makers["predictive_check"]
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_SETTINGS)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's table has every id in full
        for name, make in makers.items():
            try:
                figure = make(posterior)
                gallery.files[name] = {kind: _file(figure, kind) for kind in formats}
                gallery.widths[name] = figure.get_figwidth()
            except Exception as error:
                gallery.failures[name] = _reason(error)
    return gallery


def save_pdfs(gallery: Gallery, folder: str | os.PathLike) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, files in gallery.files.items():
        write_bytes(Path(folder) / f"{name}.pdf", files["pdf"])
