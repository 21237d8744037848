"""The population's components by name, and summaries of draws."""

from collections.abc import Iterable, Sequence

import numpy as np

from pyhier.errors import InputError
from pyhier.quantiles import QUANTILES


def positions(components: Sequence[str], names: Iterable[str]) -> list[int]:
    """Where each of ``names`` is among a run's components."""
    names = list(names)
    for name in names:
        if name not in components:
            hint = " This run was fitted without a redshift component." if name == "ln1pz" else ""
            raise InputError(f"unknown component {name!r}; this run has {', '.join(components)}.{hint}")
        if names.count(name) > 1:
            raise InputError(f"the component {name} is named twice")
    return [components.index(name) for name in names]


def describe(draws: np.ndarray) -> dict[str, float]:
    """The mean, sd, median and 68% interval of equally weighted draws."""
    quantiles = {name: float(np.quantile(draws, QUANTILES[name])) for name in ("q16", "q50", "q84")}
    return {"mean": float(draws.mean()), "sd": float(draws.std()), **quantiles}
