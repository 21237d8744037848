"""Brute-force mock catalogues, against which pyhier's fits are judged. Nothing here imports pyhier.

mock = mocks.systematics(["bins", "boost"], n=10_000, seed=0)
mock = mocks.population("selection", n=5000, seed=0)
posterior = pyhier.fit(mock.columns, mock.config)
"""

from .effects import EFFECTS, systematics
from .mock import PIVOTS, Mock
from .observables import POPULATIONS, population

__all__ = ["EFFECTS", "PIVOTS", "POPULATIONS", "Mock", "population", "systematics"]
