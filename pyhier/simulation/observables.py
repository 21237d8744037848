"""Further observables of simulated haloes: their true values and their columns in the catalogue."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyhier.simulation.cuts import Cut
from pyhier.simulation.measurements import Instrument
from pyhier.simulation.residuals import Correlations, LensingResidual


class Observed(NamedTuple):
    """The observables of n haloes, and the residuals that are correlated with theirs. Arrays are (n,)."""

    truth: dict[str, np.ndarray]  # each one's logarithm, before any depth
    columns: dict[str, np.ndarray]
    concentration: np.ndarray  # its residual, in units of its scatter
    lensing: LensingResidual


def draw_observables(
    instruments: Sequence[Instrument],
    x: np.ndarray,
    concentration: np.ndarray,
    correlations: Correlations,
    cut: Cut | None,
    rng: np.random.Generator,
) -> Observed:
    """For selected haloes (n, 3), whose ``concentration`` has residuals that are not yet correlated."""
    n, selected = len(x), cut.instrument.name if cut else None
    medians = {each.name: each.law.median(x[:, 0], x[:, 2]) for each in instruments}
    independent, deviates, measured, missing = {"c": concentration}, {}, {}, {}
    for name, law, *_ in instruments:
        if cut and name == selected:
            independent[name], measured[name] = cut.draw(medians[name], rng)
        else:
            independent[name], deviates[name] = rng.normal(size=(n, 2)).T
        missing[name] = rng.permutation(n)[: int(law.missing * n)]
    residuals, lensing = correlations.apply(independent, selected)

    truth: dict[str, np.ndarray] = {}
    columns: dict[str, np.ndarray] = {}
    for instrument in instruments:
        name = instrument.name
        ln_true = truth[f"ln{name}"] = medians[name] + instrument.law.scatter * residuals[name]
        if name != selected:
            measured[name] = instrument.measure(ln_true + instrument.ln_depth(n), deviates[name], rng)
        columns |= instrument.columns(measured[name], missing[name])
    return Observed(truth, columns, residuals["c"], lensing)
