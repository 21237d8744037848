"""The selection of simulated haloes on the measured value y of an observable.

A halo is selected if y is at least its threshold. A smooth cut is a sharp one at a threshold that is drawn at
random, lognormally with the selection's width. No halo is drawn only to be thrown away, since a mass function
would need millions for each that is kept. A cut gives P(selected | M, z), from which the masses are drawn,
and then the observable's residual and its measurement, given that the halo was selected.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import gammaln, log_ndtr, ndtr, ndtri_exp, pdtrc, softmax

from pyhier.catalog import Catalog
from pyhier.errors import InputError
from pyhier.population.cut import ln_thresholds
from pyhier.simulation.measurements import Instrument
from pyhier.specification import Specification

_STEP = 0.005  # of the tables, in the logarithms of the true value and of the threshold
_FAINTEST = 16.0  # e-folds below the lowest threshold, where the tables begin
_REACH = 9.0  # sd of the scatter and of the noise
_RESIDUALS = np.linspace(-_REACH, _REACH, 601)
_SHIFTS = np.linspace(-6, 6, 241)  # of a smooth cut's threshold, in widths
_MOST_COUNTS = 5000
_CELLS_AT_ONCE = 1_000_000
_TINY = 1e-300


def _normal_above(least: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Standard normals, each given that it exceeds its ``least``."""
    return -ndtri_exp(log_ndtr(-least) - rng.exponential(size=len(least)))


def _draw_cells(
    log_weights: Callable[[slice], np.ndarray], n: int, cells: int, rng: np.random.Generator
) -> np.ndarray:
    """The index of one cell for each of n rows, given the log weights of any rows, (rows, cells)."""
    levels, chosen = rng.random((n, 1)), np.zeros(n, int)
    step = _CELLS_AT_ONCE // cells
    for start in range(0, n, step):
        rows = slice(start, start + step)
        cumulative = softmax(log_weights(rows), axis=1).cumsum(axis=1)
        chosen[rows] = np.count_nonzero(cumulative[:, :-1] < levels[rows], axis=1)
    return chosen


def _log_poisson(counts: np.ndarray, ln_mean: np.ndarray) -> np.ndarray:
    return counts * ln_mean - np.exp(ln_mean) - gammaln(counts + 1)


class LognormalCut(NamedTuple):
    """A selection under lognormal noise, where scatter, error and width add up to one Gaussian."""

    instrument: Instrument
    width: float
    ln_threshold: np.ndarray  # (n,)
    ln_depth: np.ndarray  # (n,)

    @property
    def _spreads(self) -> np.ndarray:
        return np.array([self.instrument.law.scatter, self.instrument.error, self.width])

    def _margin(self, ln_median: np.ndarray, rows: slice) -> np.ndarray:
        """How many sd the medians, (rows, K), lie above the threshold."""
        least = self.ln_threshold[rows] - self.ln_depth[rows]
        return (ln_median - least[:, None]) / math.hypot(*self._spreads)

    def log_chance(self, ln_median: np.ndarray, rows: slice) -> np.ndarray:
        """ln P(selected) of haloes with some medians of the observable, (rows, K), before the depth."""
        return torch.special.log_ndtr(torch.from_numpy(self._margin(ln_median, rows))).numpy()

    def draw(self, ln_median: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The residual, in units of the scatter, and the measurement of each selected halo: (n,) each."""
        direction = self._spreads / math.hypot(*self._spreads)
        free = rng.standard_normal((len(ln_median), 3))
        along = _normal_above(-self._margin(ln_median[:, None], slice(None))[:, 0], rng)
        residual, deviates, _ = (free + np.outer(along - free @ direction, direction)).T
        ln_true = ln_median + self.ln_depth + self.instrument.law.scatter * residual
        return residual, self.instrument.measure(ln_true, deviates, rng)


class TabulatedCut:
    """A selection under any other noise. Its chance is tabulated against ln O, for each distinct threshold.

    The *signal* is a measurement before its Gaussian error: the count, or else its expected value.
    """

    def __init__(self, instrument: Instrument, width: float, threshold: np.ndarray, ln_depth: np.ndarray):
        from scipy.ndimage import gaussian_filter1d

        self.instrument, self._ln_depth = instrument, ln_depth
        counted = instrument.noise == "poisson"
        shifts = _SHIFTS if width else np.zeros(1)
        self._factors, self._shares = np.exp(width * shifts), softmax(-(shifts**2) / 2)
        self._error = instrument.error or 1e-12 * threshold.min()

        levels = threshold
        if counted and not instrument.error and not width:  # a count that equals its threshold passes
            levels = threshold = np.ceil(threshold * (1 - 1e-12)) - 0.5
        elif np.ptp(threshold):
            levels = threshold.min() * np.exp(_STEP * np.round(np.log(threshold / threshold.min()) / _STEP))
        self._threshold = threshold
        levels, self._level = np.unique(levels, return_inverse=True)

        certain = levels[-1] * self._factors[-1] + _REACH * instrument.error  # a signal that always passes
        if instrument.noise != "normal":
            certain += 2 * _REACH * math.sqrt(certain) + _REACH**2
        self._ln_true = np.arange(math.log(levels[0]) - _FAINTEST, math.log(certain) + 2 * _STEP, _STEP)
        if counted:
            chance = self._tabulate_counts(levels, math.ceil(certain))
        else:
            signal = np.nan_to_num(instrument.expected(np.exp(self._ln_true)), nan=-np.inf)
            chance = self._chance_of_signal(levels, signal)
        scatter = instrument.law.scatter / _STEP
        scattered = gaussian_filter1d(chance, scatter, axis=1, mode="nearest", truncate=_REACH)
        self._given_true, self._given_median = np.log(chance + _TINY), np.log(scattered + _TINY)

    def _chance_of_signal(self, levels: np.ndarray, signal: np.ndarray) -> np.ndarray:
        """P(selected | signal), (levels, signals)."""
        margins = ((signal[:, None] - level * self._factors) / self._error for level in levels)
        return np.array([ndtr(margin) @ self._shares for margin in margins])

    def _tabulate_counts(self, levels: np.ndarray, most: int) -> np.ndarray:
        """P(selected | O), (levels, true values), as a sum over counts. Those above ``most`` always pass."""
        if most > _MOST_COUNTS:
            raise InputError(
                f"a selection on {self.instrument.name} would have to sum over {most:,} counts, and the "
                f'limit is {_MOST_COUNTS:,}. For so many, use noise = "normal"'
            )
        counts = np.arange(most + 1.0)
        chance = self._chance_of_signal(levels, counts)
        self._given_count = np.log(chance + _TINY)
        probability = np.exp(_log_poisson(counts[:, None], self._ln_true))
        return chance @ probability + pdtrc(most, np.exp(self._ln_true))

    def _look_up(self, table: np.ndarray, ln_value: np.ndarray, rows: slice) -> np.ndarray:
        """Interpolate each cluster's row of a table at its values, (rows, K), times its depth."""
        place = (ln_value + self._ln_depth[rows, None] - self._ln_true[0]) / _STEP
        place = place.clip(0, table.shape[1] - 1.001)
        cell, level = place.astype(int), self._level[rows, None]
        below, above = table[level, cell], table[level, cell + 1]
        return below + (place - cell) * (above - below)

    def log_chance(self, ln_median: np.ndarray, rows: slice) -> np.ndarray:
        """ln P(selected) of haloes with some medians of the observable, (rows, K), before the depth."""
        return self._look_up(self._given_median, ln_median, rows)

    def draw(self, ln_median: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The residual, in units of the scatter, and the measurement of each selected halo: (n,) each."""
        n, scatter = len(ln_median), self.instrument.law.scatter

        def log_weights(rows: slice) -> np.ndarray:
            ln_value = ln_median[rows, None] + scatter * _RESIDUALS
            return self._look_up(self._given_true, ln_value, rows) - _RESIDUALS**2 / 2

        centre = _RESIDUALS[_draw_cells(log_weights, n, len(_RESIDUALS), rng)]
        residual = centre + (_RESIDUALS[1] - _RESIDUALS[0]) * rng.uniform(-0.5, 0.5, n)
        # A cell may straddle the faintest value that can be detected.
        residual = residual.clip(min=(self.instrument.ln_faintest - ln_median - self._ln_depth) / scatter)
        ln_true = ln_median + self._ln_depth + scatter * residual

        # A measurement that passes at the first try has the right distribution. The others are made to pass.
        measured = self.instrument.measure(ln_true, rng.standard_normal(n), rng)
        threshold = self._threshold * rng.choice(self._factors, n, p=self._shares)
        failed = np.flatnonzero(~(measured >= threshold))
        measured[failed] = self._passing(ln_true[failed], failed, rng)
        return residual, measured

    def _passing(self, ln_true: np.ndarray, index: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Measurements of the clusters at ``index``, given their true values and that they were selected."""
        n, signal = len(index), self.instrument.expected(np.exp(ln_true))
        if self.instrument.noise == "poisson":
            counts = np.arange(self._given_count.shape[1], dtype=float)

            def of_counts(rows: slice) -> np.ndarray:
                return _log_poisson(counts, ln_true[rows, None]) + self._given_count[self._level[index[rows]]]

            signal = counts[_draw_cells(of_counts, n, len(counts), rng)]
        if not self.instrument.error:
            return signal

        def of_thresholds(rows: slice) -> np.ndarray:
            margin = signal[rows, None] - self._threshold[index[rows], None] * self._factors
            return log_ndtr(margin / self._error) + np.log(self._shares)

        factor = self._factors[_draw_cells(of_thresholds, n, len(self._factors), rng)]
        least = (self._threshold[index] * factor - signal) / self._error
        return signal + self._error * _normal_above(least, rng)


Cut = LognormalCut | TabulatedCut


def cut_of(instruments: Sequence[Instrument], specification: Specification, catalog: Catalog) -> Cut | None:
    """The selection of a catalogue's clusters, if the specification has one."""
    if (selection := specification.selection) is None:
        return None
    name = selection.observable
    where = f"[simulate.observables.{name}]"
    instrument = next((each for each in instruments if each.name == name), None)
    if instrument is None:
        raise InputError(f"the selection is on {name}, so add the table {where}")
    law = instrument.law
    if law.missing or law.upper_limit is not None or law.lower_limit is not None:
        raise InputError(f"the sample is selected on {name}, so none of its values can be missing or a limit")
    if (selection.threshold is None) == (instrument.threshold is None):
        raise InputError(f"give a threshold in one of [selection] and {where}, and only in one")
    own = instrument.threshold
    ln_threshold = ln_thresholds(catalog, selection) if own is None else np.log(own)
    ln_depth = instrument.ln_depth(len(catalog))
    if instrument.noise == "lognormal":
        return LognormalCut(instrument, selection.width, ln_threshold, ln_depth)
    return TabulatedCut(instrument, selection.width, np.exp(ln_threshold), ln_depth)
