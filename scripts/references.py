"""Fit the catalogues that have reference posteriors, and print the table in docs/validation.md.

A fit agrees if it is trusted, each mean is within 0.1 sd and each width within 8%, both plus two Monte Carlo
errors of the reference. The last case has no reference: it is a hard real sample that must give a result.

    python scripts/references.py DATA [CASE]...

Exit status: 0, every fit passed; 1, one did not.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from astropy.table import Table
from mocks import samples

import pyhier


class Case(NamedTuple):
    label: str
    profiles: str
    seeds: int
    settings: dict

    @property
    def reference(self):
        return self.profiles.replace("profiles", "reference").partition(".")[0] + ".json"


CASES = {
    "xxl": Case("XXL, 38 clusters (Lieu et al. 2017)", "xxl/profiles.csv", 1, {}),
    "nuts": Case("the same, with `--method nuts`", "xxl/profiles.csv", 1, {"method": "nuts"}),
    "long": Case("the same, with `--ess 400000`", "xxl/profiles.csv", 10, {"ess": 400_000}),
    "toy": Case("the paper's toy, 38", "toy/profiles.csv", 1, {}),
    "megacam": Case("SPT Megacam, 19 (Dietrich et al. 2019)", "megacam/profiles.csv", 1, {}),
    "plateau": Case(
        "faint clusters, `mu_sd` 10", "plateau/profiles.csv", 4, {"priors": {"lnM": {"mu_sd": 10}}}
    ),
    "1k": Case("a simulated survey, 10^3", "survey/profiles_1k.csv", 1, {}),
    "10k": Case("the same, 10^4", "survey/profiles_10k.csv.gz", 1, {}),
}


def agrees(case, data):
    """Fit one case at each of its seeds, and print its row."""
    reference = json.loads((data / case.reference).read_text())["parameters"]
    noise = 2 / np.sqrt([p["ess"] for p in reference.values()])
    shifts, ratios, trusted = [], [], 0
    for seed in range(case.seeds):
        fit = pyhier.fit(data / case.profiles, **{"ess": 4000, "seed": seed} | case.settings)
        shifts.append([abs(fit.parameters[name].mean - p["mean"]) / p["sd"] for name, p in reference.items()])
        ratios.append([fit.parameters[name].sd / p["sd"] for name, p in reference.items()])
        trusted += fit.trusted
    shifts, ratios = np.array(shifts), np.array(ratios)
    cells = f"{trusted} of {case.seeds} | {shifts.max():.2f} | {ratios.min():.2f} to {ratios.max():.2f}"
    print(f"| {case.label} | {cells} |", flush=True)
    close = (shifts <= 0.1 + noise) & (np.abs(ratios - 1) <= 0.08 + noise / np.sqrt(2))
    return trusted == case.seeds and close.all()


def spt_catalog(data):
    """SPT-SZ's clusters with xi >= 5 and z > 0.25, and Megacam's profiles of 19 of them."""
    table = Table.read(data / "spt/SPT2500d.fits")
    table = table[(table["xi"] >= 5) & (table["redshift"] > 0.25)]
    clusters = pd.DataFrame(
        {
            "cluster_id": [name.strip() for name in table["SPT_ID"]],
            "z_lens": np.array(table["redshift"], float),
            "xi": np.array(table["xi"], float),
            "xi_err": 1.0,
        }
    )
    # A cluster that lies in two fields keeps the higher of its significances.
    clusters = clusters.sort_values("xi").drop_duplicates("cluster_id", keep="last")
    profiles = pd.read_csv(data / "megacam/profiles.csv").drop(columns="z_lens")
    return clusters.merge(profiles, how="left", on="cluster_id")


def spt_has_a_result(data):
    """With a mixture, a cut, a held concentration and a lensing mass."""
    config = samples.spt_like().config | {"model": {"mass_definition": "500c"}}
    fit = pyhier.fit(spt_catalog(data), config, ess=200)
    print(f"SPT-SZ, {len(fit.catalog)} clusters: {fit.seconds:.0f} s, trusted: {fit.trusted}")
    return all(0 < p.sd < np.inf for p in fit.parameters.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that PYHIER_TEST_DATA names in the tests")
    parser.add_argument("cases", nargs="*", choices=[*CASES, "spt"], help="by default, all")
    options = parser.parse_args()
    print("| catalogue | seeds trusted | worst shift | sd ratios |\n| --- | --- | --- | --- |")
    passed = [
        spt_has_a_result(options.data) if name == "spt" else agrees(CASES[name], options.data)
        for name in options.cases or [*CASES, "spt"]
    ]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
