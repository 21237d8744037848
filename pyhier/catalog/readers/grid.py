"""Arranging a table's rows, in any order, as a padded array of clusters by bins.

A grid is an (N, B) array of the row behind each cell, with -1 for padding.
"""

import numpy as np


def arrange(cluster: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The grid in the order of the file, given each row's cluster and each cluster's number of rows."""
    grid = np.full((len(counts), counts.max()), -1)
    grid[np.arange(counts.max()) < counts[:, None]] = np.argsort(cluster, kind="stable")
    return grid


def gather(values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """One value or vector for each row, as an (N, B, ...) array with NaN for padding."""
    cells = values[grid]
    cells[grid < 0] = np.nan
    return cells


def by_radius(grid: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The grid of the rows whose radius is not NaN, by increasing radius, and each cell's former column."""
    radius = gather(radius, grid)
    absent = np.isnan(radius)
    width = max(1, np.count_nonzero(~absent, axis=1).max())
    order = np.argsort(radius, axis=1, kind="stable")[:, :width]
    return np.take_along_axis(np.where(absent, -1, grid), order, 1), order
