"""How an observable of simulated haloes is measured: its noise, its limits, and each cluster's depth.

For a true value O, which includes the depth, the measurement y is

    lognormal   ln y ~ N(ln O, error)
    normal      y ~ N(O, linear_error)
    poisson     y ~ N(k, linear_error), for a count k ~ Poisson(O)
    sz          y ~ N(sqrt(O^2 + 3), linear_error), if O > 2. A fainter halo is not detected.
"""

import math
from typing import NamedTuple

import numpy as np

from pyhier.catalog.config import Noise
from pyhier.errors import InputError
from pyhier.simulation.presets import Observable
from pyhier.specification import ObservableConfig, Specification

_DEFAULT_ERROR = {"lognormal": 0.1, "poisson": 0.0, "sz": 1.0}
_SZ_BIAS, _SZ_FLOOR = 3.0, 2.0
_MOST_COUNTS = 1e15


def _log_uniform(ends: tuple[float, float] | None, n: int, rng: np.random.Generator) -> np.ndarray | None:
    return None if ends is None else ends[0] * (ends[1] / ends[0]) ** rng.random(n)


class Instrument(NamedTuple):
    """All that is settled about one observable of n clusters before their haloes are drawn."""

    name: str
    law: Observable
    noise: Noise
    error: float  # of ln y under lognormal noise, and otherwise of y
    depth: np.ndarray | None  # (n,)
    threshold: np.ndarray | None  # (n,)

    @classmethod
    def of(
        cls, name: str, law: Observable, specification: Specification, n: int, rng: np.random.Generator
    ) -> "Instrument":
        noise = specification.observables.get(name, ObservableConfig()).noise
        where = f"[simulate.observables.{name}]"
        if noise == "lognormal" and law.linear_error is not None:
            raise InputError(f'{where} has a linear_error, so set noise = "normal" in [observables.{name}]')
        if noise != "lognormal" and law.error is not None:
            raise InputError(f"{name} has {noise} noise, so {where} takes linear_error in place of error")
        if noise == "normal" and not law.linear_error:
            raise InputError(f"{name} has normal noise, so {where} needs a linear_error above 0")
        selection = specification.selection
        if law.threshold and (selection is None or selection.observable != name):
            raise InputError(f'{where} has a threshold, so it needs observable = "{name}" in [selection]')
        stated = law.error if noise == "lognormal" else law.linear_error
        error = _DEFAULT_ERROR[noise] if stated is None else stated
        return cls(
            name, law, noise, error, _log_uniform(law.depth, n, rng), _log_uniform(law.threshold, n, rng)
        )

    @property
    def ln_faintest(self) -> float:
        """ln of the least true value that is detected."""
        return math.log(_SZ_FLOOR) + 1e-9 if self.noise == "sz" else -math.inf

    def ln_depth(self, n: int) -> np.ndarray:
        return np.zeros(n) if self.depth is None else np.log(self.depth)

    def expected(self, true: np.ndarray) -> np.ndarray:
        """The mean measurement under noise that is not lognormal, or NaN for a halo that is not detected."""
        if self.noise != "sz":
            return true
        return np.where(true > _SZ_FLOOR, np.sqrt(true**2 + _SZ_BIAS), np.nan)

    def measure(self, ln_true: np.ndarray, deviates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A measurement of each true value, which includes the depth, given standard normal errors."""
        if self.noise == "lognormal":
            return np.exp(ln_true + self.error * deviates)
        signal = self.expected(np.exp(ln_true))
        if self.noise == "poisson":
            if signal.max() > _MOST_COUNTS:
                raise InputError(f"{self.name} is too large for a count; check its normalisation")
            signal = rng.poisson(signal).astype(float)
        return signal + self.error * deviates

    def columns(self, measured: np.ndarray, missing: np.ndarray) -> dict[str, np.ndarray]:
        """The catalogue's columns, (n,) each. The clusters at the indices ``missing`` were not observed."""
        name, upper, lower = self.name, self.law.upper_limit, self.law.lower_limit
        observed = np.ones(len(measured), bool)
        observed[missing] = False
        limits = {}
        if upper is not None:  # a halo that is not detected, and so NaN, lies below it too
            limits[f"{name}_upper"] = np.where(observed & ~(measured >= upper), upper, np.nan)
        if lower is not None:
            limits[f"{name}_lower"] = np.where(observed & (measured >= lower), lower, np.nan)
        value = quoted = np.where(observed, measured, np.nan)
        for limit in limits.values():
            value = np.where(np.isnan(limit), value, np.nan)
            quoted = np.where(np.isnan(limit), quoted, limit)
        scale = quoted if self.noise == "lognormal" else np.where(np.isnan(quoted), np.nan, 1.0)
        known = {f"{name}_depth": self.depth, f"{name}_threshold": self.threshold}
        columns = {name: value, f"{name}_err": self.error * scale} | limits
        return columns | {key: values for key, values in known.items() if values is not None}
