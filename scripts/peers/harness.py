"""Runs pyhier and the peers as processes, one at a time, and measures them."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1]
SHORT_SECONDS = 15  # a shorter run is made three times
UNTRUSTED = 3  # pyhier's exit status when it writes results that it does not trust


class RunError(Exception):
    """A program ended without a result."""


@dataclass(frozen=True)
class Run:
    folder: Path
    seconds: float  # the whole process
    peak_bytes: int
    cold_seconds: float | None = None

    @property
    def summary(self) -> dict:
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def parameters(self) -> dict:
        return self.summary["parameters"]

    @property
    def ess_rate(self) -> float:
        """The smallest ESS over the population parameters, a second of the whole process."""
        return min(parameter["ess"] for parameter in self.parameters.values()) / self.seconds


class Harness:
    """Keeps results, logs, simulated catalogues and compile caches under one new folder."""

    def __init__(self, folder: Path):
        self.folder = folder

    def pyhier(self, *arguments, cache: str, once: bool = False) -> Run:
        """Run `python -m ARGUMENTS` with the named compile cache warm, unless `once` is set.

        A first run that adds to the cache has compiled something, so it is not counted. If the
        cache was empty, that run gives the cold time.
        """
        folder = self.folder / "cache" / cache
        environment = {"TORCHINDUCTOR_CACHE_DIR": str(folder)}
        before = _files(folder)
        run = self._run(arguments, environment)
        if once:
            return run
        cold_seconds = None if before else run.seconds
        if _files(folder) - before:
            run = self._run(arguments, environment)
        return replace(self._median(run, arguments, environment), cold_seconds=cold_seconds)

    def peer(self, name: str, *arguments) -> Run:
        """Run a peer with JAX's persistent cache, or Stan's executable, already filled."""
        arguments = (f"peers.{name}", *arguments)
        environment = {
            "JAX_COMPILATION_CACHE_DIR": str(self.folder / "cache" / "jax"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        self._run((*arguments, "--compile-only"), environment)
        return self._median(self._run(arguments, environment), arguments, environment)

    def simulate(self, clusters: int) -> tuple[Path, dict]:
        """A Euclid-like catalogue and its true parameters."""
        path = self.folder / f"euclid_{clusters}.csv"
        if not path.exists():
            self._run(("pyhier", "simulate", "--preset", "euclid", "-n", clusters, "--seed", 1), {}, path)
        return path, json.loads(path.with_suffix(".truth.json").read_text())["parameters"]

    def _median(self, first: Run, arguments: tuple, environment: dict) -> Run:
        if first.seconds >= SHORT_SECONDS:
            return first
        runs = [first, self._run(arguments, environment), self._run(arguments, environment)]
        untrusted = [run for run in runs if not run.summary.get("trusted", True)]
        return untrusted[0] if untrusted else sorted(runs, key=lambda run: run.seconds)[1]

    def _run(self, arguments: tuple, environment: dict, out: Path | None = None) -> Run:
        folder = Path(tempfile.mkdtemp(prefix=f"{arguments[0]}-", dir=self.folder))
        out, log = out or folder / "out", folder / "log.txt"
        command = [sys.executable, "-m", *map(str, arguments), "--out", str(out)]
        seconds, peak = measure(command, log, environment)
        print(f"{seconds:8.1f} s  {' '.join(command[2:-2])}", flush=True)
        return Run(out, seconds, peak)


def measure(command: list[str], log: Path, environment: dict, cwd: Path = SCRIPTS) -> tuple[float, int]:
    """The wall seconds and peak bytes of `python -m MODULE ...`, whose output goes to `log`."""
    with log.open("w") as stream:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=cwd, env=os.environ | environment, stdout=stream, stderr=stream
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, UNTRUSTED):
        print(log.read_text()[-2000:], file=sys.stderr)
        raise RunError(f"{command[2]} ended with status {process.returncode}")
    return seconds, peak_bytes(usage)


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _files(folder: Path) -> set[Path]:
    return {path for path in folder.rglob("*") if path.is_file()}
