"""Further observables of simulated haloes, and the selection on one of them."""

import math
from typing import NamedTuple

import numpy as np

from pyhier.catalog import Catalog, CatalogConfig
from pyhier.catalog.columns import wanted
from pyhier.errors import InputError
from pyhier.simulation.presets import Observable, Survey
from pyhier.specification import Specification


class Cut(NamedTuple):
    """A selection. A smooth one is a sharp one on the measured value plus noise of its ``width``."""

    name: str
    law: Observable
    width: float
    ln_threshold: np.ndarray  # (n,)

    @classmethod
    def of(cls, model: Survey, specification: Specification, catalog: Catalog) -> "Cut | None":
        from pyhier.population.cut import ln_thresholds

        if (selection := specification.selection) is None:
            return None
        name = selection.observable
        if name not in model.observables:
            raise InputError(f"the selection is on {name}, so add the table [simulate.observables.{name}]")
        if model.observables[name].missing:
            raise InputError(f"the sample is selected on {name}, so none of its values can be missing")
        return cls(name, model.observables[name], selection.width, ln_thresholds(catalog, selection))

    @property
    def spreads(self) -> np.ndarray:
        return np.array([self.law.scatter, self.law.error, self.width])

    def margin(self, ln_mass: np.ndarray, ln1pz: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """How many sd the median lies above the threshold, for masses (n, K) and redshifts (n, 1)."""
        return (self.law.median(ln_mass, ln1pz) - self.ln_threshold[rows, None]) / math.hypot(*self.spreads)

    def deviates(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Standard normals for the scatter and the error, (n, 2), given that each halo was selected."""
        from scipy.special import log_ndtr, ndtri_exp

        direction, free = self.spreads / math.hypot(*self.spreads), rng.standard_normal((len(x), 3))
        along = -ndtri_exp(log_ndtr(self.margin(x[:, :1], x[:, 2:])[:, 0]) - rng.exponential(size=len(x)))
        return (free + np.outer(along - free @ direction, direction))[:, :2]


def draw_observables(
    model: Survey, x: np.ndarray, cut: Cut | None, rng: np.random.Generator
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Their true logarithms, and their columns in the catalogue."""
    wanted(CatalogConfig(), tuple(model.observables))  # refuses names that a catalogue cannot have
    truth: dict[str, np.ndarray] = {}
    columns: dict[str, np.ndarray] = {}
    for name, law in model.observables.items():
        scatter, noise = (
            cut.deviates(x, rng) if cut and cut.name == name else rng.normal(size=(len(x), 2))
        ).T
        truth[f"ln{name}"] = law.median(x[:, 0], x[:, 2]) + law.scatter * scatter
        value = np.exp(truth[f"ln{name}"] + law.error * noise)
        value[rng.permutation(len(x))[: int(law.missing * len(x))]] = np.nan
        columns |= {name: value, f"{name}_err": law.error * value}
    return truth, columns
