"""`pyhier predict`, `single` and `shrinkage`: a row for each cluster."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pyhier import analysis
from pyhier.cli.analysis.shared import (
    AllowUntrusted,
    OptionalOut,
    Out,
    Run,
    check_not_input,
    finish,
    open_run,
)
from pyhier.cli.app import app, given
from pyhier.errors import InputError

Range = Annotated[tuple[float, float] | None, Option(metavar="LOW HIGH", help="The ends of the flat prior.")]


@app.command()
def predict(
    run: Run,
    table: Annotated[
        Path,
        Argument(help="cluster_id, and any of lnM, lnc, ln1pz or an observable, with lnM_err and so on."),
    ],
    out: Out,
    profiles: Annotated[bool, Option("--profiles", help="TABLE is a catalogue of shear profiles.")] = False,
    config: Annotated[
        Path | None, Option(metavar="FILE.toml", help="Its [catalog] reads the profiles.")
    ] = None,
    allow_untrusted: AllowUntrusted = False,
) -> None:
    """Predict every quantity of new clusters from any of them, or from their profiles."""
    if config is not None and not profiles:
        raise InputError("--config says how to read shear profiles, and needs --profiles")
    posterior = open_run(run, allow_untrusted, out, table, config)
    if profiles:
        from pyhier.catalog import read_catalog

        catalog = read_catalog(table, config)
        check_not_input(out, [], catalogs=[catalog.config])
        prediction = analysis.predict_profiles(posterior, catalog)
    else:
        prediction = analysis.predict(posterior, table)
    for note in prediction.notes:
        print(note)
    doubt = "They lie too far outside the fitted population; check their values." if posterior.trusted else ""
    finish(posterior, prediction.columns, out, prediction.trusted, doubt)


@app.command()
def single(
    run: Run,
    out: OptionalOut = None,
    concentration: Annotated[str, Option(metavar="[free|duffy08|dutton14|diemer15]")] = "free",
    mass_range: Range = None,
    concentration_range: Range = None,
    detection: Annotated[float | None, Option(help="Signal-to-noise of an upper limit. Default: 2.")] = None,
    allow_untrusted: AllowUntrusted = False,
) -> None:
    """Fit each cluster alone, and compare with the run's masses.

    The priors are flat in the logarithms: by default over 1e13 to 1e16 Msun, and c from 1 to 20.
    """
    from pyhier.report.terminal import cluster_lines

    posterior = open_run(run, allow_untrusted, out)
    options = given(mass_range=mass_range, concentration_range=concentration_range, detection=detection)
    fits = analysis.single_fits(posterior, concentration, **options)
    limits = f"{fits['upper_limit'].sum():,} of {len(fits['upper_limit']):,} clusters are upper limits."
    print(*cluster_lines(fits.columns, fits.mass_definition), *fits.notes, limits, sep="\n")
    try:
        ratio = analysis.mass_ratio(posterior, fits)
        print(f"Hierarchical over single mass: {ratio.value:.3f} +- {ratio.error:.3f} for the rest.")
    except InputError as error:  # the fits themselves still stand
        print(f"No comparison: {error}.")
    columns = fits.columns | {"trusted": fits["trusted"] & posterior.trusted}
    doubt = "" if fits.trusted else "A likelihood is too sharp to integrate; look for bins with tiny errors."
    finish(posterior, columns, out, fits.trusted and posterior.trusted, doubt)


@app.command()
def shrinkage(
    run: Run,
    out: OptionalOut = None,
    variance: Annotated[list[float] | None, Option(help="Of ln M; repeat for more. Default: 13.")] = None,
    cluster: Annotated[list[str] | None, Option(metavar="ID", help="Repeat for more. Default: all.")] = None,
    allow_untrusted: AllowUntrusted = False,
) -> None:
    """The masses as the population's variance in ln M goes from wide to zero."""
    import numpy as np

    posterior = open_run(run, allow_untrusted, out)
    result = analysis.shrink(posterior, variance or None, cluster or None)
    print(f"The fitted variance of ln M is {result.fitted_variance:.4g}.")
    print(f"{'variance':>10}{'mean ln M':>12}{'spread':>10}{'mean sd':>10}")
    for value, mean, sd in zip(result.variances, result.lnM_mean, result.lnM_sd, strict=True):
        print(f"{value:10.4g}{mean.mean():12.3f}{mean.std():10.3f}{sd.mean():10.3f}")
    trusted = result.resolved.repeat(len(result.index)) & posterior.trusted
    columns = {
        "cluster_id": np.tile(posterior.catalog.ids[result.index], len(result.variances)),
        "variance": result.variances.repeat(len(result.index)),
        "lnM_mean": result.lnM_mean.ravel(),
        "lnM_sd": result.lnM_sd.ravel(),
        "trusted": trusted,
    }
    doubt = "" if result.resolved.all() else "At their variances a cluster could not be integrated."
    finish(posterior, columns, out, bool(trusted.all()), doubt)
