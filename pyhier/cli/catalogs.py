"""`pyhier simulate` and `pyhier check`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pyhier.cli.app import ConfigOption, app, given


@app.command()
def simulate(
    out: Annotated[Path, Option(metavar="FILE", help="Ends in .csv, .csv.gz, .ecsv, .fits or .parquet.")],
    preset: Annotated[str | None, Option(metavar="[xxl|toy|euclid|lsst]", help="Default: xxl.")] = None,
    n: Annotated[int | None, Option("-n", help="Number of clusters. Default: the preset's.")] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    config: ConfigOption = None,
) -> None:
    """Simulate a catalogue under the config's model, and write its true values beside it."""
    import pyhier
    from pyhier.report.words import simulated
    from pyhier.simulation import output_paths

    settings = pyhier.load_config(config, **given(seed=seed))
    output_paths(out)
    simulation = pyhier.simulate(preset, n, config=settings)
    catalog, clusters, parameters = simulation.write(out)
    print(f"Wrote {len(simulation.clusters['lnM']):,} simulated clusters to {catalog}.")
    print(simulated(settings))
    print(f"Their true values are in {clusters}, and the population's in {parameters}.")


@app.command()
def check(
    catalog: Annotated[Path, typer.Argument(help="Shear profiles: a file or a folder.")],
    config: ConfigOption = None,
    observable: Annotated[list[str] | None, Option(metavar="NAME", help="As for fit.")] = None,
) -> None:
    """Say how a catalogue is understood, without fitting it."""
    from pyhier.catalog import describe
    from pyhier.config import load_config
    from pyhier.run.inputs import open_catalog

    opened, settings = open_catalog(catalog, load_config(config, catalog=given(observables=observable)))
    print(describe(opened, settings.cosmology))
