"""A mixture of Gaussians, conditioned on each of many rows of Gaussian measurements (eqs. 13 to 19).

Each part of each draw of the population gives a Gaussian for the true values. These are then weighted by
how well they predict the measurement, since it is evidence about the population as well. Measurements are
taken in one at a time, as in a Kalman filter, so that an exact or a missing one inverts nothing.

A million rows times thousands of draws is too much. So a few draws, with new weights, are chosen to
reproduce the full answer on some of the rows; they are tested on others, and then serve the rest.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

UNMEASURED = 1e12  # the variance that stands for no measurement, in units of the population's
TOLERANCE = 0.02  # of a mean or an sd on the test rows, in sd, beyond the draws' own Monte Carlo error
_CHUNK = 2**16  # rows x draws in one temporary, to stay in the cache
_PLAIN_WORK = 2**22  # rows x draws below which every draw is used
_FITTED_ROWS, _TESTED_ROWS = 192, 256
_MOST_CHOSEN = 192
_MARGIN = 0.25  # the share of the tolerance to which rows are fitted, so that others pass
_Float = type[np.floating]

# A factor on the density of the first component. From that one's mean less its measured value and its sd,
# (S, N), and each row's place: its mean and variance under the factor, in units of the old ones.
Tilt = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class MixtureDraws(NamedTuple):
    """S draws of a population of K Gaussian parts."""

    mean: np.ndarray  # (S, K, n)
    covariance: np.ndarray  # (S, K, n, n)
    part_weight: np.ndarray  # (S, K)
    weight: np.ndarray  # (S,)
    share: np.ndarray  # (S,): each draw's weight in the whole posterior
    even: bool = False  # whether a row leaves the draws' weights as they are
    tilt: Tilt | None = None  # needs even draws of one part

    def select(self, index: np.ndarray) -> "MixtureDraws":
        mean, covariance, part_weight, weight, share = (field[index] for field in self[:5])
        return MixtureDraws(mean, covariance, part_weight, weight, share, self.even, self.tilt)

    def typical(self) -> "MixtureDraws":
        """One Gaussian, with the average mean and covariance of the parts."""
        weights, one = self.weight[:, None] * self.part_weight, np.ones(1)
        mean, covariance = (np.tensordot(weights, field, 2)[None, None] for field in self[:2])
        return MixtureDraws(mean, covariance, one[None], one, one)


class Observations(NamedTuple):
    """Independent measurements of ``transform @ x``, or of x itself without a transform."""

    value: np.ndarray  # (N, n)
    variance: np.ndarray  # (N, n)
    transform: np.ndarray | None = None  # (N, n, n)
    place: np.ndarray | None = None  # (N, ...), for a `Tilt`

    def select(self, index: np.ndarray | slice) -> "Observations":
        transform, place = (None if field is None else field[index] for field in self[2:])
        return Observations(self.value[index], self.variance[index], transform, place)


def decorrelate(value: np.ndarray, covariance: np.ndarray) -> Observations:
    """Rows with correlated errors as independent ones, by an elimination that allows zero variances."""
    covariance, n = covariance.copy(), value.shape[1]
    transform = np.tile(np.eye(n), (len(value), 1, 1))
    for j in range(n - 1):
        pivot = covariance[:, j, j, None]
        factor = (covariance[:, j + 1 :, j] / np.where(pivot > 0, pivot, np.inf))[..., None]
        covariance[:, j + 1 :] -= factor * covariance[:, j, None]
        transform[:, j + 1 :] -= factor * transform[:, j, None]
    variance = np.diagonal(covariance, axis1=1, axis2=2).clip(min=0)
    return Observations((transform @ value[..., None])[..., 0], variance, transform)


def _each_part(
    mixture: MixtureDraws, part: int, rows: Observations, dtype: _Float
) -> tuple[np.ndarray, list, list]:
    """-2 ln(evidence), and each component's mean less the measured value and its variance: all (S, N)."""
    n, moments = rows.value.shape[1], (mixture.mean[:, part], mixture.covariance[:, part])
    value, noise = (np.ascontiguousarray(field.T, dtype) for field in rows[:2])
    if rows.transform is None:
        centre, spread = (np.ascontiguousarray(field.T, dtype)[..., None] for field in moments)
    else:
        centre = np.einsum("rij,sj->isr", rows.transform, moments[0], optimize=True)
        pairs = np.einsum("rij,rkl->rikjl", rows.transform, rows.transform)
        spread = np.einsum("rikjl,sjl->iksr", pairs, moments[1], optimize=True)
    order: Literal["C", "F"] = (
        "F" if len(mixture.weight) > len(rows.value) else "C"
    )  # the long axis innermost
    mean = [np.subtract(centre[i], value[i], order=order) for i in range(n)]
    cov = [[spread[i, k] for k in range(n)] for i in range(n)]
    misfit, volume = np.zeros_like(mean[0]), np.ones((1, 1), dtype)
    # Errors that all rows share come first: until another does, the covariances do not vary by row.
    shared, uncertain = np.ptp(noise, axis=1) == 0, list(range(n))
    pending = sorted(np.flatnonzero((noise < UNMEASURED / 2).any(1)).tolist(), key=lambda j: not shared[j])
    whole = (
        rows.transform is not None or mixture.tilt is not None
    )  # else only variances are wanted at the end
    while pending:
        j = pending.pop(0)
        error = noise[j, :1] if shared[j] else noise[j]
        inverse = 1 / np.add(cov[j][j], error, order=order)
        pull, kept = mean[j] * inverse, error * inverse
        misfit += mean[j] * pull
        volume = volume * (inverse * (1 + error))  # scaled to stay in range
        others = [i for i in uncertain if i != j]
        for i in others:
            mean[i] = mean[i] - cov[i][j] * pull
            gain = cov[i][j] * inverse
            for k in others:
                if k == i or (k > i and (whole or i in pending or k in pending)):
                    cov[i][k] = cov[k][i] = cov[i][k] - gain * cov[k][j]
        # As products, these lose nothing when a measurement is precise, and vanish when it is exact.
        mean[j] = mean[j] * kept
        for i in uncertain if whole else [j, *pending]:
            cov[i][j] = cov[j][i] = cov[i][j] * kept
        if not error.any():
            uncertain = others
    misfit -= np.log(volume)
    variance, with_first = [cov[i][i] for i in range(n)], cov[0]
    if rows.transform is not None:  # it is lower triangular, and leaves the first component as it is
        back = np.linalg.inv(rows.transform).transpose(1, 2, 0)
        both = [(j, k) for j in range(n) for k in range(n)]
        variance = [sum(row[j] * row[k] * cov[j][k] for j, k in both) for row in back]
        mean = [sum(row[j] * mean[j] for j in range(n)) for row in back]
        if mixture.tilt:
            with_first = [sum(row[j] * cov[0][j] for j in range(n)) for row in back]
    if mixture.tilt and rows.place is not None:
        sd = np.sqrt(variance[0].clip(min=1e-30))
        shift, stretch = mixture.tilt(mean[0], sd, rows.place)
        mean = [x + y / sd * shift for x, y in zip(mean, with_first, strict=True)]
        variance = [x + (y / sd) ** 2 * (stretch - 1) for x, y in zip(variance, with_first, strict=True)]
    return misfit, mean, variance


def _each_draw(mixture: MixtureDraws, rows: Observations, dtype: _Float) -> tuple[np.ndarray, list, list]:
    """For each draw, over its parts: -2 ln(evidence), the means less the measured values, and variances."""
    parts = [_each_part(mixture, k, rows, dtype) for k in range(mixture.mean.shape[1])]
    misfit, mean, variance = parts[0]
    if len(parts) > 1:
        misfits, means, variances = zip(*parts, strict=True)
        log_weights = np.log(mixture.part_weight.T[..., None], dtype=dtype) - np.array(misfits) / 2
        log_evidence = np.logaddexp.reduce(log_weights)
        weights, misfit = np.exp(log_weights - log_evidence), -2 * log_evidence
        mean = [sum(w * m[i] for w, m in zip(weights, means, strict=True)) for i in range(len(mean))]
        variance = [
            sum(w * (v[i] + (m[i] - centre) ** 2) for w, m, v in zip(weights, means, variances, strict=True))
            for i, centre in enumerate(mean)
        ]
    return 0 * misfit if mixture.even else misfit, mean, variance


def _mixed(mixture: MixtureDraws, rows: Observations, dtype: _Float = np.float64) -> np.ndarray:
    """Over all draws, the means less the measured values, the sds and the effective draws: (N, 2n + 1)."""
    n, step = rows.value.shape[1], max(_CHUNK // len(mixture.weight), 1)
    result = np.zeros((2 * n + 1, len(rows.value)))
    inexact = rows.variance.any(0) | (rows.transform is not None)
    weight, share = mixture.weight.astype(dtype), mixture.share.astype(dtype)
    for start in range(0, len(rows.value), step):
        some = slice(start, start + step)
        misfit, mean, variance = _each_draw(mixture, rows.select(some), dtype)
        evidence = np.exp((misfit.min(0) - misfit) / 2)
        evidence /= weight @ evidence
        for i in np.flatnonzero(inexact):
            result[i, some] = average = weight @ (evidence * mean[i])
            spread = np.square(mean[i] - average)
            spread += variance[i]
            spread *= evidence
            result[n + i, some] = weight @ spread
        result[-1, some] = 1 / ((weight * share) @ evidence**2)
    result[n:-1] = np.sqrt(result[n:-1].clip(min=0))
    return result.T


def _allowed(effective_draws: np.ndarray) -> np.ndarray:
    return TOLERANCE + effective_draws**-0.5


def _test(found: np.ndarray, exact: np.ndarray) -> tuple[float, bool]:
    """The largest error, and whether every row is within its tolerance."""
    sd = exact[:, exact.shape[1] // 2 : -1]
    errors = (np.abs(found - exact)[:, :-1] / np.tile(sd + 1e-9, 2)).max(1)
    return float(errors.max()), bool((errors <= _allowed(exact[:, -1])).all())


def _choose(mixture: MixtureDraws, rows: Observations) -> MixtureDraws:
    """A few draws, added greedily, whose weighted sum has the whole mixture's moments on ``rows``."""
    from scipy.optimize import nnls

    misfit, mean, variance = _each_draw(mixture, rows, np.float32)
    whole, evidence = mixture.weight.astype(np.float32), np.exp((misfit.min(0) - misfit) / 2)
    evidence /= whole @ evidence
    evidence_per_error = evidence / _allowed(1 / (whole**2 @ evidence**2))
    blocks = [
        0.1 * evidence_per_error
    ]  # the normalisation cancels from every answer, so it need only be near
    for offset, spread in zip(mean, variance, strict=True):
        offset = offset - whole @ (evidence * offset)
        square = offset**2 + spread
        total = whole @ (evidence * square)
        if (total > 1e-18).any():
            scale = np.where(total > 1e-18, total, np.inf)
            blocks += [
                evidence_per_error * x for x in (offset / np.sqrt(scale), (square - total) / (2 * scale))
            ]
    features = np.concatenate(blocks, 1, dtype=np.float32)
    target = whole @ features
    length = np.sqrt(np.einsum("sf,sf->s", features, features)) + 1e-20
    chosen, weight, residual = np.zeros(0, int), np.zeros(0), target
    for _ in range(_MOST_CHOSEN):
        best = np.argsort(features @ residual / length)[-1 - len(chosen) // 8 :]
        chosen = np.union1d(chosen, best)
        weight = nnls(features[chosen].T, target, maxiter=100 * len(chosen))[0]
        chosen, weight = chosen[weight > 0], weight[weight > 0]
        residual = (target - weight @ features[chosen]).astype(np.float32)
        if np.abs(residual).max() < _MARGIN or len(chosen) >= _MOST_CHOSEN:
            break
    return mixture.select(chosen)._replace(weight=weight)


def _surprise(mixture: MixtureDraws, rows: Observations) -> np.ndarray:
    """How far out each row is in the population: there the draws differ most."""
    standard = mixture.typical()
    parts = (rows.select(slice(start, start + _CHUNK)) for start in range(0, len(rows.value), _CHUNK))
    return np.concatenate([_each_draw(standard, part, np.float32)[0][0] for part in parts])


def condition(mixture: MixtureDraws, rows: Observations) -> tuple[np.ndarray, float]:
    """Each row's posterior, and the largest error, in sd, that the tests of any shortcut found.

    The posteriors are (N, 2n + 1): the means less the measured values, the sds, and the effective draws.
    """
    count, draws = len(rows.value), len(mixture.weight)
    plain = max(_PLAIN_WORK // draws, 2 * (_FITTED_ROWS + _TESTED_ROWS))
    if count <= plain:
        return _mixed(mixture, rows), 0.0
    result, worst = np.empty((count, 2 * rows.value.shape[1] + 1)), 0.0
    rng, order = np.random.default_rng(0), np.argsort(_surprise(mixture, rows))
    # The farthest rows get every draw. The rest go in two shells, which split until they pass.
    pending = np.split(order, [(count - plain) * 19 // 20, count - plain])
    while pending:
        shell = pending.pop()
        if len(shell) <= plain:
            result[shell] = _mixed(mixture, rows.select(shell))
            continue
        # Half of each sample is from the outer edge of the shell.
        depth = rng.random(_FITTED_ROWS + _TESTED_ROWS) ** rng.choice([1, 8], _FITTED_ROWS + _TESTED_ROWS)
        sample = rng.permutation(np.unique(shell[-1 - (depth * len(shell)).astype(int)]))
        fitted, tested = (rows.select(part) for part in np.split(sample, [len(sample) * 3 // 7]))
        few = _choose(mixture, fitted)
        error, passed = _test(_mixed(few, tested, np.float32), _mixed(mixture, tested))
        if passed:
            shell = np.sort(shell)  # to read and write memory in order
            result[shell], worst = _mixed(few, rows.select(shell), np.float32), max(worst, error)
        else:
            pending += np.split(shell, [len(shell) * 3 // 4])
    return result, worst
