"""Covariance between the bins of a cluster: validating it and whitening by it."""

from contextlib import suppress

import numpy as np

from pyhier.catalog.table import Problems
from pyhier.errors import InputError

# Of the correlation matrix. A singular one that was printed with six digits stays below this.
_MIN_EIGENVALUE = 1e-5
_CHUNK_CELLS = 2**17


def validate(
    matrices: np.ndarray, used: np.ndarray, ids: np.ndarray, origin: str, resamples: int | None
) -> None:
    """Refuse matrices that are not the covariance of anything, naming their clusters."""
    problems = Problems()

    def report(bad: np.ndarray, fault: str, advice: str) -> None:
        problems.add(
            np.flatnonzero(bad), lambda row: f"{origin}: the covariance of cluster {ids[row]} {fault}", advice
        )

    if resamples is not None:
        report(
            used.sum(axis=1) + 2 >= resamples,
            f"is singular or cannot be corrected with only {resamples} resamples",
            "It needs more resamples than bins + 2: use more of them, or fewer bins",
        )
        problems.refuse()
    finite, skew, smallest = np.empty(len(ids), bool), np.empty(len(ids)), np.empty(len(ids))
    for part in _chunks(matrices):
        with np.errstate(all="ignore"):
            filled = _padded_with_identity(matrices[part], used[part])
            sd = np.sqrt(np.diagonal(filled, axis1=1, axis2=2))
            correlation = filled / (sd[:, :, None] * sd[:, None, :])
        finite[part] = (np.abs(correlation) < 1e100).all(axis=(1, 2))
        correlation[~finite[part]] = np.eye(used.shape[1])
        skew[part] = np.abs(correlation - correlation.mT).max(axis=(1, 2))
        smallest[part] = np.linalg.eigvalsh((correlation + correlation.mT) / 2)[:, 0]
    report(~finite, "has a missing entry between two measured bins", "Fill it in, or mask one of the bins")
    report(
        skew > 1e-3,
        "is not symmetric",
        "Give the full matrix, with rows and columns in the order of the bins",
    )
    report(
        (skew <= 1e-3) & (smallest < _MIN_EIGENVALUE),
        "is singular or not positive definite",
        "One from resampling needs many more resamples than bins",
    )
    problems.refuse()


def reordered(matrices: np.ndarray, order: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Each cluster's matrix over its bins `order`, (N, B), with NaN for the bins that are not `used`."""
    block = matrices[np.arange(len(order))[:, None, None], order[:, :, None], order[:, None, :]]
    return np.where(used[:, :, None] & used[:, None, :], block, np.nan)


def whiten(
    noise: np.ndarray, scale: np.ndarray, extra: np.ndarray | None, used: np.ndarray, resamples: int | None
) -> np.ndarray:
    """Lower-triangular W, (N, B, B), with W^T W the inverse covariance, and zeros for the padding.

    The covariance is that of `scale` times a signal, plus the matrices `extra` if there are any.
    `noise` holds the signal's (N, B) errors or its (N, B, B) covariance.
    """
    bins = used.shape[1]
    whitening = np.empty((*used.shape, bins))
    if extra is not None and np.shape(extra) != whitening.shape:
        raise ValueError(f"the extra covariance has the shape {np.shape(extra)}, not {whitening.shape}")
    if resamples is not None:
        # Hartlap, Simon & Schneider (2007): the inverse of a sample covariance needs this factor.
        hartlap = (resamples - used.sum(axis=1) - 2) / (resamples - 1)
        scale = scale / np.sqrt(hartlap)[:, None]
    for part in _chunks(whitening):
        signal = noise[part] if noise.ndim == 3 else noise[part, :, None] ** 2 * np.eye(bins)
        total = signal * scale[part, :, None] * scale[part, None, :]
        if extra is not None:
            total += extra[part]
        whitening[part] = _inverse_cholesky(_padded_with_identity(total, used[part])) * used[part, :, None]
    return whitening


def _inverse_cholesky(matrices: np.ndarray) -> np.ndarray:
    if np.isfinite(matrices).all():
        with suppress(np.linalg.LinAlgError):
            return np.tril(np.linalg.inv(np.linalg.cholesky((matrices + matrices.mT) / 2)))
    raise InputError("the total covariance of a cluster's bins is not finite and positive definite")


def _padded_with_identity(matrices: np.ndarray, used: np.ndarray) -> np.ndarray:
    return np.where(used[:, :, None] & used[:, None, :], matrices, np.eye(used.shape[1]))


def _chunks(matrices: np.ndarray) -> list[slice]:
    """Slices over the clusters, which bound the memory of intermediate arrays."""
    size = max(1, _CHUNK_CELLS // matrices.shape[1] ** 2)
    return [slice(start, start + size) for start in range(0, len(matrices), size)]
