"""Arranging rows, in any order, as a padded array of clusters by bins."""

from dataclasses import dataclass

import numpy as np

from pyhier.catalog.arrow import sort_order
from pyhier.catalog.table import Labels

_CELLS = 2**15  # that stay in the cache


@dataclass(frozen=True)
class Grid:
    """The row behind each cell, or -1 for padding.

    `index` is None where the rows form equal blocks, one per cluster. `blocks` is then their order,
    or None if a reshape is all that it takes.
    """

    shape: tuple[int, ...]
    index: np.ndarray | None = None
    blocks: np.ndarray | None = None

    @classmethod
    def of(cls, labels: Labels, counts: np.ndarray) -> "Grid":
        """Each cluster's rows in the order of the file. `counts` is how many it has."""
        clusters, bins = len(counts), int(counts.max())
        if len(labels.run_length) == clusters:  # every cluster's rows lie together
            starts = np.cumsum(labels.run_length) - labels.run_length
            if counts.min() == bins and (labels.run_index[1:] > labels.run_index[:-1]).all():
                return cls((clusters, bins))
            first = np.empty_like(starts)
            first[labels.run_index] = starts
            if counts.min() == bins:
                return cls((clusters, bins), blocks=first // bins)
            index = first[:, None] + np.arange(bins)
            index[np.arange(bins) >= counts[:, None]] = -1
        elif counts.min() == bins:
            index = sort_order(labels.per_row()).reshape(clusters, bins)
        else:
            index = np.full((clusters, bins), -1)
            index[np.arange(bins) < counts[:, None]] = sort_order(labels.per_row())
        return cls((clusters, bins), index)

    @property
    def rows(self) -> np.ndarray:
        return self.gather(np.arange(self.shape[0] * self.shape[1])) if self.index is None else self.index

    def gather(self, values: np.ndarray) -> np.ndarray:
        """One value or vector per row, arranged by cell, with NaN for padding."""
        if self.index is None:
            cells = values.reshape(self.shape + values.shape[1:])
            return cells if self.blocks is None else cells.take(self.blocks, axis=0)
        cells = values.take(self.index, axis=0, mode="clip")
        if self.index[:, -1].min() < 0:
            cells[self.index < 0] = np.nan
        return cells

    def by_radius(self, radius: np.ndarray, live: np.ndarray) -> tuple["Grid", np.ndarray | None]:
        """The live rows alone, by increasing radius, and where each was in this grid if any moved."""
        complete = live.all()
        key = self.gather(radius if complete else np.where(live, radius, np.nan))
        wrong = key[:, 1:] < key[:, :-1]
        if complete and not wrong.any():
            return self, None
        moved = np.flatnonzero(wrong.any(axis=1) | np.isnan(key).any(axis=1))
        index = self.rows if self.index is None else self.index.copy()
        order = np.tile(np.arange(self.shape[1], dtype=np.int16), (self.shape[0], 1))
        step = max(_CELLS // self.shape[1], 1)
        for some in np.split(moved, range(step, len(moved), step)):
            part = key.take(some, axis=0)
            order[some] = places = np.argsort(part, axis=1, kind="stable")
            places += np.arange(len(some))[:, None] * self.shape[1]
            index[some] = np.where(np.isnan(part), -1, index.take(some, axis=0)).take(places)
        while index.shape[1] > 1 and index[:, -1].max() < 0:
            index = index[:, :-1]
        return Grid(index.shape, np.ascontiguousarray(index)), order[:, : index.shape[1]]
