"""Covariance between the bins of a cluster: reading it, validating it and whitening by it."""

import io
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from pyhier.catalog import limits
from pyhier.catalog.config import CLUSTER_ID, CatalogConfig
from pyhier.catalog.files import load_bytes
from pyhier.catalog.table import Problems
from pyhier.errors import InputError

# Of the correlation matrix. A singular one that was printed with six digits stays below this.
_MIN_EIGENVALUE = 1e-5
_CHUNK_CELLS = 2**17


def read_matrices(config: CatalogConfig, ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(N, B, B) covariances, from a file per cluster or one for all. `counts` is each cluster's bins."""
    assert config.covariance_path is not None
    pattern, bins = str(config.side_path(config.covariance_path)), int(counts.max())
    matrices = np.full((len(ids), bins, bins), np.nan)
    shared = CLUSTER_ID not in pattern
    groups = (
        [(pattern, slice(None))]
        if shared
        else [(pattern.replace(CLUSTER_ID, name), slice(row, row + 1)) for row, name in enumerate(ids)]
    )
    for path, rows in groups:
        matrix = _read_matrix(Path(path))
        if (wrong := counts[rows] != len(matrix)).any():
            raise InputError(
                f"{path} is a covariance of {len(matrix)} bins, but cluster {ids[rows][wrong][0]} has "
                f"{counts[rows][wrong][0]}. Give it a row and a column for every bin, the empty ones too"
            )
        matrices[rows, : len(matrix), : len(matrix)] = matrix
    return matrices


def _read_matrix(path: Path) -> np.ndarray:
    data = load_bytes(path)
    if len(data) > 64 * limits.MAX_BINS**2:
        raise InputError(f"{path} is too large for a covariance of at most {limits.MAX_BINS:,} bins")
    try:
        if data[:6] == b"\x93NUMPY":
            matrix = np.array(np.load(path, mmap_mode="r", allow_pickle=False), np.float64, ndmin=2)
        else:
            text = data[:].decode("utf-8-sig").replace('"', "")
            text = text.replace(",", ".").replace(";", " ") if ";" in text else text.replace(",", " ")
            with warnings.catch_warnings(action="ignore"):
                matrix = np.loadtxt(io.StringIO(text, newline=None), ndmin=2)
    except (ValueError, TypeError, EOFError, SyntaxError) as error:
        raise InputError(f"{path} is not a matrix of numbers, as text or .npy: {str(error)[:120]}") from None
    if matrix.shape != (len(matrix), len(matrix)):
        raise InputError(f"{path}: a covariance is square, and this has the shape {matrix.shape}")
    return matrix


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
