"""Brute-force mock catalogues, against which pyhier's fits are judged. Nothing here imports pyhier.

mock = mocks.systematics(["bins", "boost"], n=10_000, seed=0)
mock = mocks.population("selection", n=5000, seed=0)
mock = mocks.survey_model(2000, seed=0)
mock = mocks.measured("sz", 500, seed=0)
posterior = pyhier.fit(mock.columns, mock.config)

`samples` has catalogues that are hard to fit, and `oracle` has the right answers for the paper's model.
"""

from . import oracle, samples
from .effects import EFFECTS, systematics
from .measurements import MEASUREMENTS, measured
from .mock import PIVOTS, Mock
from .observables import POPULATIONS, population
from .surveyed import survey_model

__all__ = [
    "EFFECTS",
    "MEASUREMENTS",
    "PIVOTS",
    "POPULATIONS",
    "Mock",
    "measured",
    "oracle",
    "population",
    "samples",
    "survey_model",
    "systematics",
]
