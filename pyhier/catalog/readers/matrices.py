"""Reading covariance matrices from files of their own, as text or .npy."""

import io
import warnings
from pathlib import Path

import numpy as np

from pyhier.catalog import limits
from pyhier.catalog.config import CLUSTER_ID, CatalogConfig
from pyhier.catalog.readers.files import load_bytes
from pyhier.errors import InputError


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
