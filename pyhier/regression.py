"""Linear regression within a Gaussian, in numpy. `population.gaussian.regress` is the same in torch."""

from collections.abc import Sequence

import numpy as np


def regress(covariance: np.ndarray, on: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Every variable's slopes on some, (..., len(on), d), and its variance about them, (..., d).

    The covariance is (..., d, d). A variable with no scatter gets no slope.
    """
    rows = covariance[..., list(on), :]
    block = rows[..., list(on)]
    block = block + (block == 0) * np.eye(len(on))
    slopes = np.linalg.solve(block, rows)
    variance = covariance.diagonal(0, -1, -2) - (slopes * rows).sum(-2)
    return slopes, variance.clip(min=0)
