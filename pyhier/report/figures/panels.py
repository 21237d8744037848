"""Dozens of small panels, drawn on one Axes.

Matplotlib makes and draws an Axes slowly, whatever it holds, and a corner plot has 45. Here a panel is
only a map from data to inches, and all the panels' lines and areas go into a few collections.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure
from matplotlib.path import Path

from pyhier.report.figures.density import Limits
from pyhier.report.figures.style import INK, SMALL

_TICK = 0.035  # inches


class Sheet:
    """A whole figure, in inches from its lower left corner. Call `finish` after the last panel."""

    def __init__(self, figure: Figure) -> None:
        width, height = figure.get_size_inches()
        self.axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height))
        self.axes.set_axis_off()
        self.areas: dict[tuple[str, float], list[Path]] = defaultdict(list)  # by colour and opacity
        self.lines: dict[tuple[str, float], list[np.ndarray]] = defaultdict(list)  # by colour and width
        self.dots: dict[str, list[np.ndarray]] = defaultdict(list)

    def text(self, x: float, y: float, text: str, **options: Any) -> None:
        defaults: dict[str, Any] = {"size": SMALL, "ha": "center", "va": "center", "color": INK}
        self.axes.text(x, y, text, **defaults | options)

    def finish(self) -> None:
        for (colour, alpha), paths in self.areas.items():
            areas = PathCollection(paths, facecolors=colour, alpha=alpha, linewidths=0)
            self.axes.add_collection(areas, autolim=False)
        for (colour, width), lines in self.lines.items():
            self.axes.add_collection(LineCollection(lines, colors=colour, linewidths=width), autolim=False)
        for colour, points in self.dots.items():
            x, y = np.concatenate(points).T
            self.axes.plot(x, y, "o", color=colour, markersize=2.2, markeredgewidth=0, zorder=3)


def linear_ticks(limits: Limits, most: int = 3) -> dict[float, str]:
    """Round numbers and their labels, clear of the ends, where they would meet the next panel's."""
    span = limits[1] - limits[0]
    low, high = limits[0] + 0.07 * span, limits[1] - 0.07 * span
    power = math.floor(math.log10(span / (most + 2)))
    for step in (factor * 10.0**power for factor in (1, 2, 3, 4, 5, 10, 20, 30, 40, 50, 100)):
        multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
        if len(multiples) <= most:
            break
    digits = max(-math.floor(math.log10(step) + 1e-9), 0)
    return {i * step: f"{i * step:.{digits}f}".replace("-", "−") for i in multiples}


@dataclass
class Panel:
    """A framed box on a `Sheet`. Data beyond its limits are drawn on its edge."""

    sheet: Sheet
    left: float
    bottom: float
    width: float
    height: float
    x_limits: Limits
    y_limits: Limits

    def __post_init__(self) -> None:
        (x0, x1), (y0, y1) = self.x_limits, self.y_limits
        self.line([x0, x1, x1, x0, x0], [y0, y0, y1, y1, y0], INK, 0.5)

    def _inches(self, x: Any, y: Any) -> np.ndarray:
        x, y = np.broadcast_arrays(x, y)
        across = np.interp(x, self.x_limits, (self.left, self.left + self.width))
        return np.stack([across, np.interp(y, self.y_limits, (self.bottom, self.bottom + self.height))], -1)

    def line(self, x: Any, y: Any, colour: str, width: float = 0.9) -> None:
        self.sheet.lines[colour, width].append(self._inches(x, y))

    def region(self, outlines: Sequence[np.ndarray], colour: str, alpha: float) -> None:
        """Fill closed curves. One that runs the other way round is a hole."""
        paths = [Path(self._inches(*outline.T), closed=True) for outline in outlines]
        if paths:
            self.sheet.areas[colour, alpha].append(Path.make_compound_path(*paths))

    def band(self, x: np.ndarray, low: Any, high: Any, colour: str, alpha: float) -> None:
        x, low, high = np.broadcast_arrays(x, low, high)
        self.region([np.c_[np.r_[x, x[::-1], x[0]], np.r_[low, high[::-1], low[0]]]], colour, alpha)

    def measurements(self, x: np.ndarray, y: np.ndarray, error: np.ndarray, colour: str) -> None:
        self.sheet.lines[colour, 0.6].extend(self._inches(x[:, None], np.c_[y - error, y + error]))
        self.sheet.dots[colour].append(self._inches(x, y))

    def x_ticks(self, ticks: dict[float, str], *, labelled: bool = True, slanted: bool = False) -> None:
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor", "va": "center"} if slanted else {}
        for value, label in ticks.items():
            x, y = self._inches(value, self.y_limits[0])
            self.sheet.lines[INK, 0.5].append(np.array([[x, y], [x, y + _TICK]]))
            if labelled:
                self.sheet.text(x, y - 0.05, label, **{"va": "top", "size": SMALL - 0.5} | slant)

    def y_ticks(self, ticks: dict[float, str], *, labelled: bool = True) -> None:
        for value, label in ticks.items():
            x, y = self._inches(self.x_limits[0], value)
            self.sheet.lines[INK, 0.5].append(np.array([[x, y], [x + _TICK, y]]))
            if labelled:
                self.sheet.text(x - 0.03, y, label, ha="right", size=SMALL - 0.5)

    def title(self, text: str, lift: float = 0.045, **options: Any) -> None:
        x, y = self.left + self.width / 2, self.bottom + self.height + lift
        self.sheet.text(x, y, text, va="baseline", **options)
