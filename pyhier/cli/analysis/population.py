"""`pyhier relation`, `stack`, `sensitivity` and `compare`: results for the population."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from pyhier import analysis
from pyhier.cli.analysis.shared import (
    AllowUntrusted,
    OptionalOut,
    Run,
    assignments,
    check_not_input,
    finish,
    open_run,
    warn_of_shape,
)
from pyhier.cli.app import UNTRUSTED, app
from pyhier.errors import InputError

if TYPE_CHECKING:
    from pyhier.analysis.relations import Relation
    from pyhier.inference.posterior import Posterior

_PLOT_FORMATS = (".pdf", ".png", ".svg")


def _print_published(posterior: "Posterior", found: "Relation") -> None:
    import numpy as np

    ln1pz = found.pivots.get("ln1pz", np.log1p(posterior.catalog.z_lens).mean())
    mass, z = np.exp(found.pivots["lnM"]), np.expm1(ln1pz)
    if not (1e6 <= mass <= 1e18 and 0 <= z <= 30):
        return
    definition = posterior.mass_definition
    mean, sd = found.normalisation.mean(), found.normalisation.std()
    place = f"M{definition} = {mass:.3g} Msun and z = {z:.2f}"
    print(f"\nAt {place}, c = {np.exp(mean):.2f}. The published relations have")
    for name, label in analysis.PUBLISHED.items():
        value = analysis.published_concentration(name, mass, z, posterior.config.cosmology, definition)
        distance = f" ({(np.log(value) - mean) / sd:+.1f} sd)" if sd > 1e-6 else ""  # or it was fixed
        print(f"  {label:24}{value:6.2f}{distance}")


@app.command()
def relation(
    run: Run,
    y: Annotated[str, Option("--y", metavar="NAME", help="The quantity to predict.")] = "lnc",
    on: Annotated[
        list[str] | None, Option(metavar="NAME", help="A quantity to predict it from. Repeat for more.")
    ] = None,
    pivot: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUE",
            help="Where to quote the normalisation, such as M=3e14, z=0.3, richness=40 or lnM=33.3. "
            "Repeat for more. Default: the fit's pivots, or else the population's mean.",
        ),
    ] = None,
    out: OptionalOut = None,
    allow_untrusted: AllowUntrusted = False,
) -> None:
    """The scaling relation of one quantity on others.

    The quantities are lnM, lnc, ln1pz, which is ln(1+z), and each observable's logarithm, such as lnrichness.

    \b
    Without --on:
      lnc or an observable  is predicted from lnM and ln1pz
      lnM                   from the observables (or with none, lnc) and ln1pz
      ln1pz                 from all the others
    """
    import numpy as np

    posterior = open_run(run, allow_untrusted, out)
    found = analysis.relation(posterior, y, on or None, pivots=assignments(pivot or (), "--pivot", "M=3e14"))
    print(found.text())
    free = posterior.config.population.concentration == "free"
    if free and y == "lnc" and set(found.on) - {"ln1pz"} == {"lnM"}:
        _print_published(posterior, found)
    rows = found.summary()
    columns = {"name": np.array(list(rows))}
    columns |= {field: np.array([row[field] for row in rows.values()]) for field in rows["alpha"]}
    columns["pivot"] = np.array([found.pivots.get(name.removeprefix("slope_"), np.nan) for name in rows])
    finish(posterior, columns | {"trusted": np.full(len(rows), posterior.trusted)}, out, posterior.trusted)


@app.command()
def stack(
    run: Run,
    out: OptionalOut = None,
    bins: Annotated[
        int | None, Option(help="Of the stacked profile. Default: the longest profile's.")
    ] = None,
    allow_untrusted: AllowUntrusted = False,
) -> None:
    """One mass or one concentration for all clusters, and the fit of their stacked profile."""
    posterior = open_run(run, allow_untrusted, out)
    result = analysis.stack(posterior, bins=bins)
    print(result.text())
    advice = dict.fromkeys(line for fit in result.fits.values() for line in fit.advice)
    finish(posterior, result.columns, out, result.trusted, " ".join(advice))


@app.command()
def sensitivity(
    run: Run,
    prior: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE[,...]",
            help="One change, such as lnM.mu_mean=30 or observables.T.scatter.mean=0.2. "
            "Default: a standard set.",
        ),
    ] = None,
    out: OptionalOut = None,
    allow_untrusted: AllowUntrusted = False,
) -> None:
    """How far other priors move the posterior."""
    changes = [assignments(text.split(","), "--prior", "lnM.mu_mean=30") for text in prior or ()]
    posterior = open_run(run, allow_untrusted, out)
    result = analysis.prior_sensitivity(posterior, changes)
    print(result.text())
    columns = result.columns
    columns["trusted"] &= posterior.trusted  # every shift is measured from it
    finish(posterior, columns, out, result.trusted and posterior.trusted)


def _compare_with_truth(run: Path, truth: Path) -> None:
    from pyhier.analysis.truth import truth_table
    from pyhier.run.store import load

    posterior = load(run)
    print(truth_table(posterior, truth))
    warn_of_shape(posterior, run)
    if not posterior.trusted:
        print("NOT TRUSTED.", *posterior.advice, file=sys.stderr)
        raise typer.Exit(UNTRUSTED)


@app.command()
def compare(
    a: Run,
    b: Annotated[Path, Argument(help="Another run, or the NAME.truth.json of a simulation.")],
    plot: Annotated[Path | None, Option(metavar="FILE", help="A corner plot: .pdf, .png or .svg.")] = None,
    different_models: Annotated[
        bool, Option("--different-models", help="Allow runs that cannot be cross-validated.")
    ] = False,
) -> None:
    """Say whether two runs give the same posterior, or which of two models predicts the clusters better.

    Given a simulation's truth, show how far the run's parameters are from it.

    Exits with 3 if a run is not trusted, or if two runs that are not cross-validated disagree.
    """
    from pyhier.run.store import load

    if b.suffix.lower() == ".json" and not b.is_dir():
        if plot is not None:
            raise InputError("--plot needs two runs")
        return _compare_with_truth(a, b)
    runs = load(a), load(b)
    if plot is not None:
        if plot.suffix.lower() not in _PLOT_FORMATS:
            raise InputError(
                f"{plot}: the extension sets the format, and must be one of {', '.join(_PLOT_FORMATS)}"
            )
        if plot.is_dir() or not plot.parent.is_dir():
            raise InputError(f"cannot write {plot}: it is a folder, or its folder does not exist")
        check_not_input(plot, runs)
    result = analysis.compare(*runs, different_models=different_models)
    for posterior, path in zip(runs, (a, b), strict=True):
        warn_of_shape(posterior, path)
    print(result.text())
    if plot is not None:
        from pyhier.atomic import atomic_write
        from pyhier.report.figures import corner

        labels = [
            f"{path}{'' if run.trusted else ' (not trusted)'}" for path, run in zip((a, b), runs, strict=True)
        ]
        with atomic_write(plot) as file:
            corner(*runs, labels=labels).savefig(file, format=plot.suffix[1:].lower())
        print(f"Wrote {plot}.")
    if not (all(result.trusted) if result.validation else result.agrees):
        raise typer.Exit(UNTRUSTED)
