"""Scaling relations as papers state them, and samples of haloes selected on an observable.

At fixed halo mass M200c and redshift, a quantity y is lognormal:

    ln y = norm + slope_lnM ln(M / PIVOT_MASS) + slope_ln1pz ln((1 + z) / (1 + PIVOT_REDSHIFT)) + scatter u,

where the residual u is a standard normal.
"""

from typing import NamedTuple

import numpy as np

from . import gaussian, theory
from .mock import keep_rows

PIVOT_MASS, PIVOT_REDSHIFT = 2e14, 0.5
LN1PZ_MEAN, LN1PZ_SD = 0.44, 0.085  # of the haloes, before the selection
ENVELOPE_SLOPE = 0.8  # dn/dlnM falls faster than M^-0.8 at every mass above 1e12 Msun
CANDIDATES = 50_000  # at a time


class Relation(NamedTuple):
    norm: float
    slope_lnM: float
    slope_ln1pz: float
    scatter: float

    def at(self, haloes, residual):
        """ln y of each halo."""
        mass_term = self.slope_lnM * (haloes["lnM"] - np.log(PIVOT_MASS))
        redshift_term = self.slope_ln1pz * (haloes["ln1pz"] - np.log1p(PIVOT_REDSHIFT))
        return self.norm + mass_term + redshift_term + self.scatter * residual

    def parameters(self, name):
        """The four numbers under pyhier's names, for a quantity such as "richness"."""
        return {
            f"norm_ln{name}": self.norm,
            f"slope_ln{name}_lnM": self.slope_lnM,
            f"slope_ln{name}_ln1pz": self.slope_ln1pz,
            f"scatter_ln{name}": self.scatter,
        }


CONCENTRATION = Relation(norm=1.3, slope_lnM=-0.1, slope_ln1pz=-0.5, scatter=0.3)
RICHNESS = Relation(norm=3.55, slope_lnM=0.8, slope_ln1pz=-0.3, scatter=0.25)  # 20 at 1e14 Msun


def population_table(mass_function):
    """The config's [population]."""
    shape = {"shape": "mass_function"} if mass_function else {}
    return shape | {"pivot_mass": PIVOT_MASS, "pivot_redshift": PIVOT_REDSHIFT}


def _first(n, next_batch):
    """The first n rows of as many batches as it takes."""
    batches, count = [], 0
    while count < n:
        batches.append(next_batch())
        count += len(batches[-1]["lnM"])
    return {name: np.concatenate([batch[name] for batch in batches])[:n] for name in batches[0]}


def from_gaussian(rng, n, measure):
    """n selected haloes whose parent is Gaussian in ln M and ln(1+z).

    `measure(rng, haloes)` returns further columns, and which of the haloes are selected.
    """

    def next_batch():
        parent = gaussian.draw(rng, gaussian.means(32.5), CANDIDATES)
        haloes = {"lnM": parent["lnM"], "ln1pz": parent["ln1pz"]}
        columns, selected = measure(rng, haloes)
        return keep_rows(haloes | columns, selected)

    return _first(n, next_batch)


def from_mass_function(rng, n, measure, lowest_mass):
    """n selected haloes whose parent is Tinker's mass function at each redshift, above `lowest_mass`.

    Candidates follow a power law in mass, and are thinned to the mass function by rejection. That is the
    costly step, so it comes after the selection. `measure` is as for `from_gaussian`.
    """
    lowest, ln_density = np.log(lowest_mass), theory.tinker08()

    def next_batch():
        ln_mass = lowest + rng.exponential(1 / ENVELOPE_SLOPE, CANDIDATES)
        ln_mass = ln_mass[ln_mass < theory.LN_MASS[-1]]
        ln1pz = rng.normal(LN1PZ_MEAN, LN1PZ_SD, len(ln_mass)).clip(gaussian.LOWEST_LN1PZ, theory.LN1PZ[-1])
        haloes = {"lnM": ln_mass, "ln1pz": ln1pz}
        columns, selected = measure(rng, haloes)
        haloes = keep_rows(haloes | columns, selected)

        ln_envelope = ln_density.ev(haloes["ln1pz"], lowest) - ENVELOPE_SLOPE * (haloes["lnM"] - lowest)
        chance = np.exp(ln_density.ev(haloes["ln1pz"], haloes["lnM"]) - ln_envelope)
        return keep_rows(haloes, rng.random(len(chance)) < chance)

    return _first(n, next_batch)
