"""Which of two models better predicts each cluster from all the others."""

from typing import NamedTuple

import numpy as np

from pyhier.catalog.table import listing
from pyhier.inference.posterior import Posterior

LOWEST_EFFICIENCY = 0.05
_CLEAR = 2.0  # standard errors
_SMALLEST_DIFFERENCE = 4.0  # below this the models predict alike, and the standard error is unreliable


class CrossValidation(NamedTuple):
    """B's summed ``elpd_loo`` less A's, and its standard error over the clusters.

    ``doubtful`` are the ids of the clusters that matter so much to a fit that too few of its draws
    stand for the fit without them.
    """

    difference: float
    error: float
    doubtful: tuple[str, ...]

    @property
    def preferred(self) -> str | None:
        """The run that predicts better, "A" or "B", or None if the data cannot tell."""
        if not abs(self.difference) > max(_CLEAR * self.error, _SMALLEST_DIFFERENCE):
            return None
        return "B" if self.difference > 0 else "A"

    def text(self) -> str:
        verdict = "The data do not tell the two models apart"
        if self.preferred:
            verdict = f"The model of run {self.preferred} predicts the clusters better"
        figures = f"{self.difference:+.1f} +- {self.error:.1f}"
        text = f"{verdict}: with each cluster left out in turn, B's elpd less A's is {figures}."
        if self.doubtful:
            text += (
                f" Warning: the terms of {listing(self.doubtful, 5)} rest on under "
                f"{LOWEST_EFFICIENCY:.0%} of the draws; refit without them to be sure."
            )
        return text


def obstacle(a: Posterior, b: Posterior) -> str | None:
    """Why the two runs' ``elpd_loo`` are not densities of the same data, if they are not."""
    if a.catalog.fingerprint() != b.catalog.fingerprint():
        return "the same catalogue, read with the same observables and radial range"
    noises = [{name: table.noise for name, table in run.config.observables.items()} for run in (a, b)]
    if noises[0] != noises[1]:
        return "the same kind of noise for each observable"
    if not all("elpd_loo" in run.clusters for run in (a, b)):
        return "integrated latents in both runs"
    if a.components != b.components:
        return "a redshift component in both runs or in neither"
    if a.catalog.signal_unit and a.config.cosmology != b.config.cosmology:
        return "one cosmology, for a catalogue of DeltaSigma"
    return "at least two clusters" if len(a.catalog) < 2 else None


def cross_validate(a: Posterior, b: Posterior) -> CrossValidation:
    """Compare how well two runs predict each cluster when it is left out. They must have no `obstacle`."""
    terms = b.clusters["elpd_loo"] - a.clusters["elpd_loo"]
    efficiency = np.minimum(a.clusters["loo_efficiency"], b.clusters["loo_efficiency"])
    doubtful = a.catalog.ids[~(efficiency >= LOWEST_EFFICIENCY)]
    error = terms.std(ddof=1) * len(terms) ** 0.5
    return CrossValidation(float(terms.sum()), float(error), tuple(doubtful.tolist()))
