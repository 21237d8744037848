"""Smooth densities of draws, from histograms: their cost hardly grows with the number of draws."""

from collections.abc import Sequence

import numpy as np
from contourpy import contour_generator
from scipy.ndimage import gaussian_filter

Limits = tuple[float, float]


def _smoothing(values: np.ndarray, edges: np.ndarray, share: float) -> float:
    """The sd of a smoothing kernel, in cells, that is ``share`` of the values' spread."""
    spread = np.ptp(np.quantile(values, [0.16, 0.84])) / 2
    return max(share * spread / (edges[1] - edges[0]), 0.6)


def curve(values: np.ndarray, limits: Limits, count: int = 96) -> tuple[np.ndarray, np.ndarray]:
    """Points, and the density of ``values`` at them."""
    counts, edges = np.histogram(values, count, limits)
    heights = counts / (len(values) * np.diff(edges))
    smooth = gaussian_filter(heights, _smoothing(values, edges, 1.25 * len(values) ** -0.2))
    return (edges[1:] + edges[:-1]) / 2, smooth


def outlines(
    x: np.ndarray, y: np.ndarray, x_limits: Limits, y_limits: Limits, shares: Sequence[float], count: int = 48
) -> list[list[np.ndarray]]:
    """For each share, the closed curves, (points, 2), round the densest region that holds that share.

    The levels are set by counting points, so that smoothing does not widen the regions.
    """
    counts, across, up = np.histogram2d(x, y, count, (x_limits, y_limits))
    width = 1.5 * len(x) ** (-1 / 6)
    smooth = gaussian_filter(counts, (_smoothing(x, across, width), _smoothing(y, up, width)))
    smooth = np.pad(smooth, 1)  # a rim of zeros closes every curve
    xs, ys = (np.r_[edges[0], (edges[1:] + edges[:-1]) / 2, edges[-1]] for edges in (across, up))
    tracer = contour_generator(xs, ys, smooth.T, line_type="Separate")
    levels = np.quantile(smooth[np.digitize(x, across), np.digitize(y, up)], 1 - np.array(shares))
    return [[np.asarray(line) for line in tracer.lines(max(level, 1e-9))] for level in levels]
