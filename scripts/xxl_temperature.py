"""The XXL mass-temperature relation, from shear and temperatures in one fit, beside the published one.

python scripts/xxl_temperature.py HierarchicalLensing/XXL
"""

import sys
from pathlib import Path

import numpy as np

import pyhier

CONFIG = Path(__file__).parents[1] / "configs" / "published-xxl-temperature.toml"
PIVOT_KEV = 3.0


def interval(draws):
    low, middle, high = np.quantile(draws, [0.1587, 0.5, 0.8413])
    return f"{middle:.2f} +{high - middle:.2f} -{middle - low:.2f}"


def main():
    posterior = pyhier.fit(sys.argv[1], CONFIG, ess=4000)
    print(
        posterior,
        "\n\n| fit | slope | scatter in ln M | M500c at 3 keV, 10^14 Msun |\n| --- | --- | --- | --- |",
    )
    for label, on in ("on T", ["lnT"]), ("on T, at fixed redshift", ["lnT", "ln1pz"]):
        fitted = pyhier.relation(posterior, "lnM", on, pivots={"lnT": np.log(PIVOT_KEV)})
        cells = fitted.slopes["lnT"], fitted.scatter, np.exp(fitted.normalisation) / 1e14
        print(f"| pyhier, {label} | {' | '.join(map(interval, cells))} |")
    print("| Lieu et al. 2016 | 1.78 +0.37 -0.32 | about 0.53 | |")
    return int(not posterior.trusted)


if __name__ == "__main__":
    sys.exit(main())
