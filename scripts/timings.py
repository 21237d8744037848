"""Time every command and its Python call at several sizes, and print one Markdown table.

    python scripts/timings.py [--sizes 60 10000 100000] [--rows predict stack] [--keep FOLDER]

A cell is wall seconds and peak megabytes, from one run. A command is a whole process. A Python call is
timed in a process that has done its imports and opened the call's inputs; its memory includes those. A run
that compiles something is made again. To time another checkout, put it on PYTHONPATH.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from peers import CORES
from peers.harness import RunError, measure, peak_bytes
from peers.table import figure

import pyhier
from pyhier import analysis

PRESET, SEED = "lsst", 7
ROWS_PER_CLUSTER = 10  # of a table to predict
COMBINED = """
[model]
also_report = ["500c"]
[effects.calibration]
shear_bias = { mean = 0.0, sd = 0.02 }
[catalog]
observables = ["richness"]
[simulate]
edges = true
observables.richness = { normalisation = 45.0, mass_slope = 0.8, scatter = 0.25, error = 0.15 }
"""
# What pyhier imports only when it is needed.
LIBRARIES = ("astropy.table", "colossus.halo.concentration", "h5netcdf", "scipy.optimize", "torch._dynamo")


def command(log: Path, *arguments: Any) -> tuple[float, int]:
    return measure([sys.executable, "-m", "pyhier", *map(str, arguments)], log, {}, Path.cwd())


def in_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, forked from one that has imported everything."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def write_measurements(path: Path, rows: int, truth: dict[str, float]) -> None:
    """A noisy mass and an exact redshift for new clusters of the same population."""
    import numpy as np

    from pyhier.catalog import write_table

    rng = np.random.default_rng(SEED)
    error = rng.uniform(0.2, 0.4, rows).round(3)
    columns = {
        "cluster_id": np.strings.add("n", np.arange(rows).astype(str)),
        "lnM": rng.normal(truth["mu_lnM"], np.hypot(truth["tau_lnM"], error)).round(3),
        "lnM_err": error,
        "z_lens": np.expm1(rng.normal(truth["mu_ln1pz"], truth["tau_ln1pz"], rows)).round(4),
    }
    write_table(columns, path)


@dataclass(frozen=True)
class Inputs:
    """The files for one size, each made when it is first asked for, and an empty folder for results."""

    kept: Path
    size: int
    smallest: int
    out: Path

    def _simulated(self, name: str, seed: int, *options: Any) -> Path:
        path = self.kept / f"{name}_{self.size}.csv"
        if not path.with_suffix(".truth.json").exists():
            survey = "--preset", PRESET, "-n", self.size, "--seed", seed
            command(self.out / "log.txt", "simulate", *survey, *options, "--out", path)
        return path

    @property
    def catalog(self) -> Path:
        return self._simulated("catalog", SEED)

    @property
    def new_catalog(self) -> Path:
        return self._simulated("new_catalog", SEED + 1)

    @property
    def combined_config(self) -> Path:
        (path := self.kept / "combined.toml").write_text(COMBINED)
        return path

    @property
    def combined_catalog(self) -> Path:
        return self._simulated("combined", SEED, "--config", self.combined_config)

    @property
    def table(self) -> Path:
        path = self.kept / f"table_{self.size}.csv"
        if not path.exists():
            truth = json.loads(self.catalog.with_suffix(".truth.json").read_text())["parameters"]
            in_worker(write_measurements, path, ROWS_PER_CLUSTER * self.size, truth)
        return path

    @property
    def run(self) -> Path:
        path = self.kept / f"run_{self.size}"
        if not (path / "summary.json").exists():
            command(self.out / "log.txt", "fit", self.catalog, "--no-report", "--resume", "--out", path)
        return path

    @property
    def small_run(self) -> Path:
        return replace(self, size=self.smallest).run

    @property
    def posterior(self) -> "pyhier.Posterior":
        return pyhier.load(self.run)

    @property
    def result(self) -> tuple[str, Path]:
        return "--out", self.out / "result.csv"


class Row(NamedTuple):
    """A command's arguments, and the Python call ready to be made. Neither is timed as it is prepared."""

    arguments: Callable[[Inputs], tuple] | None
    call: Callable[[Inputs], Callable[[], Any]] | None
    largest: int | None = None


def named(module: str, name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(f"pyhier.{module}"), name)


def predicting(run: Callable[[Inputs], Path]) -> Row:
    return Row(
        lambda i: ("predict", run(i), i.table, *i.result),
        lambda i: partial(pyhier.predict, pyhier.load(run(i)), named("catalog", "read_table")(i.table)),
    )


def on_run(name: str, function: str) -> Row:
    return Row(
        lambda i: (name, i.run, *i.result), lambda i: partial(getattr(analysis, function), i.posterior)
    )


ROWS = {
    "help": Row(lambda i: ("--help",), None),
    "check": Row(lambda i: ("check", i.catalog), lambda i: partial(pyhier.read_catalog, i.catalog)),
    "simulate": Row(
        lambda i: ("simulate", "--preset", PRESET, "-n", i.size, "--seed", SEED, *i.result),
        lambda i: partial(pyhier.simulate, PRESET, i.size, seed=SEED),
    ),
    "fit": Row(
        lambda i: ("fit", i.catalog, "--out", i.out / "run"),
        lambda i: partial(pyhier.fit, pyhier.read_catalog(i.catalog)),
    ),
    "fit-combined": Row(
        lambda i: ("fit", i.combined_catalog, "--config", i.combined_config, "--out", i.out / "combined"),
        lambda i: partial(pyhier.fit, i.combined_catalog, i.combined_config),
        largest=10_000,
    ),
    "load": Row(None, lambda i: partial(pyhier.load, i.run)),
    "report": Row(
        lambda i: ("report", i.run, "--out", i.out / "report.html"),
        lambda i: partial(named("report.page", "write_report"), i.posterior, i.out / "report.html"),
    ),
    "compare": Row(
        lambda i: ("compare", i.run, i.run), lambda i: partial(pyhier.compare, i.posterior, i.posterior)
    ),
    "predict": predicting(lambda i: i.run),
    "predict-small-fit": predicting(lambda i: i.small_run),
    "predict-profiles": Row(
        lambda i: ("predict", i.run, i.new_catalog, "--profiles", *i.result),
        lambda i: partial(analysis.predict_profiles, i.posterior, pyhier.read_catalog(i.new_catalog)),
    ),
    "relation": on_run("relation", "relation"),
    "single": on_run("single", "single_fits"),
    "shrinkage": Row(
        lambda i: ("shrinkage", i.run, "--variance", 0.1, *i.result),
        lambda i: partial(analysis.shrink, i.posterior, [0.1]),
    ),
    "stack": on_run("stack", "stack"),
    "sensitivity": on_run("sensitivity", "prior_sensitivity"),
}
NOTES = f"""
Wall seconds / peak MB. `check` is `read_catalog` in Python. `fit` writes its run and report only as a
command. `fit-combined` has bin averaging, a fitted calibration, a richness and 500c beside 200c. `predict`
has {ROWS_PER_CLUSTER} rows for each cluster, and `predict-small-fit` takes the same rows to the smallest fit.
`shrinkage` is for one variance."""


def time_call(name: str, inputs: Inputs) -> tuple[float, int]:
    call = ROWS[name].call(inputs)
    started = time.perf_counter()
    call()
    return time.perf_counter() - started, peak_bytes(resource.getrusage(resource.RUSAGE_SELF))


def compiled_files() -> set[Path]:
    home = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "pyhier"
    return set(Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", home)).glob("*.pt2"))


def cell(name: str, inputs: Inputs, as_command: bool) -> str:
    row = ROWS[name]
    if not (row.arguments if as_command else row.call) or inputs.size > (row.largest or inputs.size):
        return ""
    for _ in range(2):
        shutil.rmtree(inputs.out)
        inputs.out.mkdir()
        try:
            arguments = row.arguments(inputs) if row.arguments else (inputs.run,)
            before = compiled_files()
            if as_command:
                seconds, peak = command(inputs.out / "log.txt", *arguments)
            else:
                seconds, peak = in_worker(time_call, name, inputs)
        except (RunError, pyhier.InputError) as error:
            print(f"{name}, {inputs.size} clusters: {error}", file=sys.stderr)
            return "failed"
        if compiled_files() <= before:
            break
    if (made := inputs.out / "run").exists() and not (kept := inputs.kept / f"run_{inputs.size}").exists():
        shutil.move(made, kept)
    return f"{seconds:.{1 if seconds >= 1 else 2}f} / {figure(peak / 1e6)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", type=int, nargs="+", default=[60, 10_000, 100_000], metavar="CLUSTERS")
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help="Of: %(choices)s."
    )
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="Keep catalogues and runs here, for reuse."
    )
    options = parser.parse_args()

    os.environ["PYTHONSAFEPATH"] = "1"  # or a checkout in the working directory would come before PYTHONPATH
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the command line does
    home = Path(pyhier.__file__).parent
    modules = (
        ".".join(path.relative_to(home.parent).with_suffix("").parts) for path in home.rglob("[!_]*.py")
    )
    multiprocessing.set_forkserver_preload([*sorted(modules), *LIBRARIES])

    ways = [(size, as_command) for as_command in (True, False) for size in options.sizes]
    print(f"Timing {home} on {CORES} cores.", file=sys.stderr)
    print("|", *(f"| {'command' if as_command else 'Python'}, {size:,}" for size, as_command in ways), "|")
    print("| --- " * (len(ways) + 1) + "|", flush=True)
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        kept, out = (options.keep or Path(scratch)).resolve(), Path(scratch, "out")
        for folder in kept, out:
            folder.mkdir(parents=True, exist_ok=True)
        for name in options.rows:
            cells = [cell(name, Inputs(kept, size, min(options.sizes), out), way) for size, way in ways]
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
            failed |= "failed" in cells
    print(NOTES)
    sys.exit(failed)


if __name__ == "__main__":
    main()
