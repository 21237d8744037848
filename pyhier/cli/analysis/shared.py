"""What these commands share: opening a run, guarding their inputs, and the exit status."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from pyhier.cli.app import UNTRUSTED
from pyhier.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from pyhier.catalog import CatalogConfig
    from pyhier.inference.posterior import Posterior

_FORMATS = "A table: ends in .csv, .csv.gz, .ecsv, .fits or .parquet."
Run = Annotated[Path, Argument(help="A run directory.")]
Out = Annotated[Path, Option(metavar="FILE", help=_FORMATS)]
OptionalOut = Annotated[Path | None, Option(metavar="FILE", help=_FORMATS)]
AllowUntrusted = Annotated[bool, Option("--allow-untrusted", help="Use a run that failed its checks.")]


def check_not_input(
    out: Path,
    runs: Sequence["Posterior"],
    files: Iterable[Path | None] = (),
    catalogs: Iterable["CatalogConfig"] = (),
) -> None:
    """Refuse to write over a file of a run, of a catalogue, or any other input."""
    from pyhier.run import store

    sources = list(files)
    for folder in filter(None, (run.path for run in runs)):
        sources += [folder / name for name in (store.CONFIG, store.SUMMARY, store.DRAWS, store.CLUSTERS)]
    for settings in (*catalogs, *(run.config.catalog for run in runs)):
        sides = (getattr(getattr(settings, name), "path", None) for name in settings.__struct_fields__)
        sources += [settings.side_path(side) for side in sides if side]
        sources += [Path(settings.path)] if settings.path else []
    for source in filter(None, sources) if out.exists() else ():
        if source.exists() and any(source.samefile(place) for place in (out, *out.resolve().parents)):
            raise InputError(f"{out} is an input or part of one, and would be replaced; choose another name")


def warn_of_shape(posterior: "Posterior", run: Path) -> None:
    """A run whose population has the wrong shape can be used, but never in silence."""
    from pyhier.report.words import misfit

    if posterior.shape and not posterior.shape.passed:
        print(f"warning: {run}:", *filter(None, (misfit(posterior), posterior.shape.text())), file=sys.stderr)


def open_run(run: Path, allow_untrusted: bool, out: Path | None, *inputs: Path | None) -> "Posterior":
    """The run, once it is known that it may be used and that ``out`` may be written."""
    from pyhier.catalog import check_writable
    from pyhier.run.store import load

    posterior = load(run)
    if not posterior.trusted:
        failed = ", ".join(name for name, check in posterior.checks.items() if not check.passed)
        problem = f"the run in {run} is not trusted: it failed {failed}. {' '.join(posterior.advice)}"
        if not allow_untrusted:
            raise InputError(f"{problem} To use it all the same, add --allow-untrusted")
        print(f"warning: {problem}", file=sys.stderr)
    if out is not None:
        check_writable(out)
        check_not_input(out, [posterior], inputs)
    warn_of_shape(posterior, run)
    return posterior


def finish(
    posterior: "Posterior",
    columns: Mapping[str, "np.ndarray"],
    out: Path | None,
    trusted: bool,
    doubt: str = "",
) -> None:
    """Write the table, if one was asked for. ``doubt`` says what an untrusted row means."""
    from pyhier.catalog import write_table
    from pyhier.inference.posterior import cluster_units

    if out is not None:
        meta = {"mass_definition": posterior.mass_definition, "trusted": trusted}
        write_table(columns, out, units=cluster_units(columns), meta=meta)
        print(f"Wrote {len(next(iter(columns.values()))):,} rows to {out}.")
    if not trusted:
        flags = columns["trusted"]
        print(f"NOT TRUSTED: {(~flags).sum():,} of {len(flags):,} rows. {doubt}".strip(), file=sys.stderr)
        raise typer.Exit(UNTRUSTED)


def assignments(texts: Iterable[str], option: str, example: str) -> dict[str, float]:
    """Options of the form NAME=NUMBER."""
    values = {}
    for text in texts:
        name, _, number = text.partition("=")
        try:
            values[name.strip()] = float(number)
        except ValueError:
            raise InputError(f"{option} takes NAME=NUMBER, such as {example}, not {text!r}") from None
    return values
