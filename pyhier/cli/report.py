"""`pyhier report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pyhier.cli.analysis.shared import warn_of_shape
from pyhier.cli.app import UNTRUSTED, app
from pyhier.errors import InputError


@app.command()
def report(
    run: Annotated[Path, typer.Argument(help="A finished run directory.")],
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Default: report.html in the run.")] = None,
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Also save each figure here as a PDF.")
    ] = None,
) -> None:
    """Write a run's report, as one HTML file."""
    import pyhier

    posterior, out = pyhier.load(run), out or run / "report.html"
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"--out must be a file whose name ends in .html, and {out} is not")
    if not out.parent.is_dir():
        raise InputError(f"there is no folder {out.parent} for --out")
    if figures is not None and figures.exists() and not figures.is_dir():
        raise InputError(f"--figures must be a folder, and {figures} is a file")
    from pyhier.report.page import write_report

    failures = write_report(posterior, out, figures=figures)
    print(f"Wrote {out}" + (f", and its figures to {figures}" if figures else ""))
    for name, reason in failures.items():
        print(f"warning: {name} could not be made: {reason}", file=sys.stderr)
    warn_of_shape(posterior, run)
    if not posterior.trusted:
        print("NOT TRUSTED.", *posterior.advice)
        raise typer.Exit(UNTRUSTED)
