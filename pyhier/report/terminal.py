"""The progress bar, and the tables at the end of a fit."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, TextIO

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from pyhier.inference.posterior import Check, Posterior
from pyhier.report import words

if TYPE_CHECKING:
    from pyhier.runtime.context import Progress

_FIRST_STAGE = "Reading the catalogue"
_LONGEST_SILENCE = 15.0  # seconds, in a log
_MOST_CLUSTERS = 40


def print_or_drop(text: str, stream: TextIO) -> None:
    """Print some lines. If their reader has gone, as ``head`` does, the fit goes on in silence."""
    try:
        print(f"{text}\n", end="", file=stream, flush=True)  # one write, so that threads share no line
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def _bar(console: Console) -> Iterator[Callable[["Progress"], None]]:
    columns = SpinnerColumn(), TextColumn("{task.description:26}"), BarColumn(), TimeElapsedColumn()
    with Bars(*columns, console=console, transient=True) as bars:
        task = bars.add_task(_FIRST_STAGE, total=1.001)  # at its total, the clock would stop

        def show(progress: "Progress") -> None:
            bars.update(task, description=progress.stage, completed=min(progress.fraction or 0, 1))

        yield show


@contextmanager
def _log() -> Iterator[Callable[["Progress"], None]]:
    """A thread breaks each long silence, because some stages report nothing until they end."""
    start = spoken = time.monotonic()
    state, seen, done = f"{_FIRST_STAGE}...", set(), threading.Event()

    def say(line: str) -> None:
        nonlocal spoken
        spoken = time.monotonic()
        print_or_drop(line, sys.stderr)

    def show(progress: "Progress") -> None:
        nonlocal state
        state = f"{progress.stage}..." + ("" if progress.fraction is None else f" {progress.fraction:.0%}")
        if progress.stage not in seen:
            seen.add(progress.stage)
            say(f"{progress.stage}...")

    def watch() -> None:
        while not done.wait(spoken + _LONGEST_SILENCE - time.monotonic()):
            if (now := time.monotonic()) >= spoken + _LONGEST_SILENCE:
                say(f"{state} ({timedelta(seconds=round(now - start))} elapsed)")

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield show
    finally:
        done.set()
        watcher.join()


def progress_bar() -> AbstractContextManager[Callable[["Progress"], None]]:
    """A callback for a fit: a bar on a terminal, and in a log a line for each stage and each long wait."""
    console = Console(stderr=True)
    return _bar(console) if console.is_terminal else _log()


def _check_line(name: str, check: Check) -> str:
    if name == "elbo_converged":
        value, limit = "yes" if check.passed else "no", ""
    else:
        digits = 0 if name == "divergences" or abs(check.value or 0) >= 100 else 3
        value = "undefined" if check.value is None else f"{check.value:,.{digits}f}"
        limit = f"{check.relation} {check.limit:g}"
    return f"  {name:17}{value:>10} {limit:12}{'ok' if check.passed else 'FAILED'}"


def _intervals(low: np.ndarray, middle: np.ndarray, high: np.ndarray) -> list[str]:
    """Values and their error bars as text, with enough decimals for the shortest error bar."""
    down, up = middle - low, high - middle
    digits = next((d for d in range(2, 6) if np.minimum(down, up).min() >= 3 * 10.0**-d), 6)
    return [
        f"{m:.{digits}f} +{u:.{digits}f} -{d:.{digits}f}" for m, u, d in zip(middle, up, down, strict=True)
    ]


def cluster_lines(columns: Mapping[str, np.ndarray], definition: str) -> list[str]:
    """A table of masses and concentrations and then a blank line, or nothing for a large sample."""
    if len(columns["cluster_id"]) > _MOST_CLUSTERS:
        return []
    mass, concentration = (
        _intervals(*(columns[f"{letter}{definition}_q{q}"] / unit for q in (16, 50, 84)))
        for letter, unit in (("M", 1e14), ("c", 1))
    )
    ids = ["cluster (median, 68%)", *(" ".join(str(name).split()) for name in columns["cluster_id"])]
    mass, concentration = [f"M{definition} / 1e14 Msun", *mass], [f"c{definition}", *concentration]
    marks = [""] * len(ids)
    for row in np.flatnonzero(columns.get("upper_limit", ())):
        marks[row + 1] = f"  upper limit: M < {columns[f'M{definition}_q975'][row] / 1e14:.3g} (97.5%)"
    a, b, c = (max(map(len, column)) for column in (ids, mass, concentration))
    rows = zip(ids, mass, concentration, marks, strict=True)
    return [*(f"  {name:{a}}  {m:>{b}}  {conc:>{c}}{mark}" for name, m, conc, mark in rows), ""]


def _verdict(posterior: Posterior) -> str:
    if not posterior.trusted:
        return "NOT TRUSTED. " + " ".join(posterior.advice)
    return words.misfit(posterior) or "Trusted: every check passed."


def summary_text(posterior: Posterior) -> str:
    config, catalog = posterior.config, posterior.catalog
    width = max(15, *(len(name) + 1 for name in posterior.parameters))
    lines = [
        f"{len(catalog):,} clusters, {catalog.n_bins:,} bins; {config.method} with {config.latents} latents; "
        f"{posterior.seconds:.1f} s. M is M{posterior.mass_definition} in Msun.",
        "",
        *cluster_lines(posterior.clusters, posterior.mass_definition),
        f"  {'parameter':{width}}"
        + "".join(f"{title:>11}" for title in ("mean", "sd", "16%", "50%", "84%", "ESS")),
    ]
    for name, p in posterior.parameters.items():
        digits = min(max(3, 1 - math.floor(math.log10(p.sd or 1))), 7)
        numbers = "".join(f"{value:11.{digits}f}" for value in (p.mean, p.sd, p.q16, p.q50, p.q84))
        lines.append(f"  {name:{width}}{numbers}{p.ess:11,.0f}")
    lines += [f"  {line}" for line in posterior.constants]
    lines += ["", *(_check_line(name, check) for name, check in posterior.checks.items()), ""]
    lines += [f"Note: {note}" for note in posterior.notes]
    lines.append(_verdict(posterior))
    lines += [posterior.shape.text()] if posterior.shape else []
    lines.append(posterior.describes)
    if posterior.path is not None:
        lines.append(f"Results are in {posterior.path}")
        contents = {"report.html": "figures and checks", "clusters.ecsv": "every cluster's M and c"}
        lines += [
            f"  {path}: {text}" for name, text in contents.items() if (path := posterior.path / name).exists()
        ]
    return "\n".join(lines)
