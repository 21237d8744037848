"""Check and time pyhier on a GPU, in under ten minutes and with no network.

    python scripts/gpu_check.py --out runs/gpu
    python scripts/gpu_check.py --out runs/rehearsal --device cpu -n 2000

It checks that fits on the CPU and on the device agree, times a large plain fit and NumPyro's SVI on the same
catalogue, times a fit with configs/euclid-survey.toml, and runs the device's tests. Each result is added
to OUT/results.jsonl as soon as it is known, so a run that is cut short keeps what it has. Name some of the
steps to run only those.

Exit status: 0, every step passed; 1, one failed or ran out of time.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch

import pyhier

ROOT = Path(__file__).resolve().parents[1]
RICHNESS = ROOT / "configs" / "euclid-richness.toml"
SURVEY = ROOT / "configs" / "euclid-survey.toml"
DEVICE_TESTS = ["tests/lensing", "tests/likelihood", "tests/marginal/test_integration.py"]
SECONDS = {
    "agree": 110,
    "plain": 150,
    "peer": 90,
    "survey": 140,
    "tests": 90,
}  # the most that each may take


def worst_pull(posterior, values):
    """The largest distance of a posterior mean from some values, in posterior sd."""
    return max(
        abs(p.mean - values[name]) / p.sd for name, p in posterior.parameters.items() if name in values
    )


def agree(options):
    """The same catalogues on the CPU and on the device: on tables, on the series, and with effects."""
    mocks = {
        "38 clusters": (pyhier.simulate("xxl", seed=1), None),
        "redshift errors": (pyhier.simulate("euclid", 300, seed=1, z_lens_err=0.02), None),
        "richness and effects": (pyhier.simulate(n=1000, config=RICHNESS), RICHNESS),
    }
    for name, (mock, config) in mocks.items():
        host, device = (pyhier.fit(mock.catalog, config, device=where) for where in ("cpu", options.device))
        shift = worst_pull(device, {key: p.mean for key, p in host.parameters.items()})
        passed = host.trusted and device.trusted and shift < 0.15
        yield {"case": name, "passed": passed, "shift": shift, "cpu": host.seconds, "device": device.seconds}


def timed_fits(mock, config, options):
    """The first fit of a process also compiles, and loads the device's libraries."""
    for state in ("first", "loaded and compiled"):
        posterior = pyhier.fit(mock.catalog, config, device=options.device)
        pull = worst_pull(posterior, mock.parameters)
        result = {
            "case": state,
            "clusters": len(mock.catalog),
            "seconds": posterior.seconds,
            "worst_pull": pull,
        }
        if options.device != "cpu":
            result["device_gb"] = torch.cuda.max_memory_allocated() / 1e9
        yield result | {"passed": posterior.trusted and pull < 3.5, "notes": posterior.notes}


def plain(options):
    return timed_fits(pyhier.simulate("euclid", options.n, seed=1), None, options)


def survey(options):
    return timed_fits(pyhier.simulate(n=options.n // 10, config=SURVEY), SURVEY, options)


def peer(options):
    """NumPyro's mean-field SVI on the catalogue of `plain`. Its time leaves out reading and compiling."""
    mock, folder = pyhier.simulate("euclid", options.n, seed=1), options.out / "numpyro"
    files = mock.write(options.out / "catalog.csv")
    command = ["-m", "peers.numpyro_svi", files[0], "--device", options.device, "--out", folder]
    subprocess.run([sys.executable, *map(str, command)], cwd=ROOT / "scripts", check=True)
    for path in files:
        path.unlink()
    summary = json.loads((folder / "summary.json").read_text())
    pull = max(abs(p["mean"] - mock.parameters[name]) / p["sd"] for name, p in summary["parameters"].items())
    yield {"passed": True, "clusters": options.n, "seconds": summary["seconds"], "worst_pull": pull}


def tests(options):
    command = ["-m", "pytest", "-q", "-n", "4", "--tb=short", "--device", options.device, *DEVICE_TESTS]
    yield {"passed": subprocess.run([sys.executable, *command], cwd=ROOT).returncode == 0}


def record(options, result):
    name = "CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    line = json.dumps(result | {"hardware": name, "torch": torch.__version__})
    print(line, flush=True)
    with (options.out / "results.jsonl").open("a") as stream:
        print(line, file=stream)
    return result["passed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(SECONDS)}; by default all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("-n", type=int, default=1_000_000, help="clusters in the large fit")
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
    options = parser.parse_args()
    if unknown := set(options.steps) - set(SECONDS):
        parser.error(f"there is no step {', '.join(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)
    if len(options.steps) == 1:
        (step,) = options.steps
        passed = [record(options, {"step": step} | result) for result in globals()[step](options)]
        return int(not all(passed))

    # Each step has a process of its own, so that a crash or a hang loses only that one.
    failed = False
    for step in options.steps or SECONDS:
        command = [
            sys.executable,
            __file__,
            step,
            "--device",
            options.device,
            "-n",
            options.n,
            "--out",
            options.out,
        ]
        started = time.perf_counter()
        try:
            status = subprocess.run(list(map(str, command)), timeout=SECONDS[step]).returncode
        except subprocess.TimeoutExpired:
            status = "out of time"
        failed |= status != 0
        print(f"{step}: status {status} after {time.perf_counter() - started:.0f} s", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
