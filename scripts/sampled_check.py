"""Compare the integrated fit with NUTS on the joint model, which shares no quadrature with it.

The mocks leave out the innermost radii, where NUTS would diverge at the pole of the reduced shear.
"ignored" is how far the result moves, in sd, when the mock's effect is left out of the model.

    python scripts/sampled_check.py [CASE | CATALOG]...

A CASE is "exact_redshifts", "redshift_errors", a population of `mocks`, or its effects joined with "+".
"effects" and "populations" stand for each of those in turn. With no CASE, the first two are run.
"""

import sys
import tempfile
from pathlib import Path

import mocks
import numpy as np

import pyhier
from pyhier.catalog import read_table

SURVEY = {"mu": (34.0, 1.1, 0.35), "z_source": 1.0, "source_density": 40, "radius_mpc": (0.4, 3.0)}
REDSHIFTS = {
    "exact_redshifts": ("30 clusters, exact redshifts", 0.0),
    "redshift_errors": ("30 clusters, redshift errors of 0.04 (1 + z)", 0.04),
}
PRECISE = {"n": 36, "seed": 3, "source_density": 50, "ln_mass": 33.6, "radii": (0.35, 3.0)}
GROUPS = {"effects": [*mocks.EFFECTS, "all"], "populations": mocks.POPULATIONS}


def is_case(name):
    return name in (*REDSHIFTS, *mocks.POPULATIONS) or set(name.split("+")) <= set(GROUPS["effects"])


def sample(name, folder):
    """A label, columns, their config, and the columns and config of a simpler fit, if there is one."""
    if not is_case(name):
        label, columns = "/".join(Path(name).parts[-2:]), read_table(name)
    elif name in REDSHIFTS:
        label, error = REDSHIFTS[name]
        columns = pyhier.simulate("euclid", 30, seed=3, z_lens_err=error, **SURVEY).columns
    else:
        if name in mocks.POPULATIONS:
            # Fewer clusters than this say almost nothing of the parent of a selected sample.
            mock = mocks.population(name, **PRECISE | ({"n": 200} if "selection" in name else {}))
        else:
            mock = mocks.systematics(name.split("+"), folder=folder, **PRECISE)
        return name, mock.columns, mock.config, next(iter(mock.ignored.values()), None)
    exact = {key: column for key, column in columns.items() if key != "z_lens_err"}
    return label, columns, {}, (exact, {}) if "z_lens_err" in columns else None


def worst_shift(fit, reference):
    pairs = [(fit.parameters[key], p) for key, p in reference.parameters.items() if key in fit.parameters]
    return max(abs(a.mean - b.mean) / b.sd for a, b in pairs)


def worst_cluster(fit, reference):
    _, i, j = np.intersect1d(
        fit.clusters["cluster_id"], reference.clusters["cluster_id"], return_indices=True
    )
    shifts = [
        (fit.clusters[f"{x}_mean"][i] - reference.clusters[f"{x}_mean"][j]) / reference.clusters[f"{x}_sd"][j]
        for x in ("lnM", "lnc")
    ]
    return np.abs(shifts).max()


def check(label, columns, config, simpler):
    settings = (
        {"ess": 400, "nuts": {"chains": 2, "warmup": 200, "target_accept": 0.93}, "compile": True}
        if config
        else {"ess": 2000}
    )
    if "concentration" in config.get("population", {}):  # whose small scatter makes a funnel
        settings["nuts"]["target_accept"] = 0.99
    joint = pyhier.fit(columns, config, latents="sampled", method="nuts", **settings)
    fit = pyhier.fit(columns, config, ess=10_000)
    ratios = [p.sd / joint.parameters[key].sd for key, p in fit.parameters.items()]
    failed = [f"no: {key}" for run in (fit, joint) for key, check in run.checks.items() if not check.passed]
    ignored = ""
    if simpler:
        other = pyhier.fit(*simpler)
        ignored = f"{worst_shift(other, joint):.2f}; a cluster {worst_cluster(other, joint):.2f}"
    print(
        f"| {label} | {', '.join(failed) or 'yes'} | {worst_shift(fit, joint):.2f} "
        f"| {min(ratios):.2f} to {max(ratios):.2f} "
        f"| {worst_cluster(fit, joint):.2f} | {ignored} | {joint.seconds:.0f} |",
        flush=True,
    )
    return pyhier.compare(fit, joint).agrees


def main():
    names = [name for argument in sys.argv[1:] for name in GROUPS.get(argument, [argument])]
    if not any(map(is_case, names)):
        names += REDSHIFTS
    print("| mock | both trusted | worst shift | sd ratios | worst cluster | ignored | NUTS, s |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        agreed = [check(*sample(name, folder)) for name in names]
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
