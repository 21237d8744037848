"""Posteriors under a prior that is flat in a box of (ln M, ln c), for many clusters at once.

The core's rules need a Gaussian prior, and cannot meet a hard edge. Here each cluster has a window, a
parallelogram in ln M and ln size = ln M / 3 - ln c that is clipped to the box. It holds a lattice of M masses
at each of R sizes, the form in which the forward model is cheapest. Round by round the window closes in on
the points that matter, or opens where they touch its side, and the lattice gets finer. A cluster is done
when two rounds agree, and their difference is its error.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.likelihood.forward import Haloes
from pyhier.marginal.cluster_posteriors import COLUMNS, describe
from pyhier.runtime.chunks import each_chunk

TOLERANCE = 0.03  # in posterior sd
_DEPTH = 14.0  # points this far below the best log-likelihood do not matter
_FEWEST_POINTS = 25  # effective ones
_LARGEST = 200_000
_GOLDEN = (1 + math.sqrt(5)) / 2

# For the clusters at some positions, and points (M, R, n): the log-likelihood, and the ln c that it used.
Density = Callable[[Tensor, Haloes], tuple[Tensor, Tensor]]


class Box(NamedTuple):
    """The ends of the flat priors."""

    ln_mass: tuple[float, float]
    ln_c: tuple[float, float] | None  # none if the mass sets the concentration

    @property
    def ln_size(self) -> tuple[float, float]:
        if self.ln_c is None:
            return 0.0, 0.0
        return self.ln_mass[0] / 3 - self.ln_c[1], self.ln_mass[1] / 3 - self.ln_c[0]

    def masses_at(self, ln_size: Tensor) -> Tensor:
        """The least and greatest ln M in the box at some sizes, (2, ...)."""
        ends = self.ln_c or (-math.inf, math.inf)
        return torch.stack([3 * (ln_size + ln_c) for ln_c in ends]).clamp(*self.ln_mass)


class BoxPosteriors(NamedTuple):
    """The posteriors of N clusters. The clusters are on the last axis."""

    rows: Tensor  # the `cluster_posteriors.COLUMNS`
    best: Tensor  # the largest log-likelihood seen
    error: Tensor  # in sd; infinite where the window never settled


class _Window(NamedTuple):
    """Where the lattices of n clusters lie."""

    ln_size: Tensor  # (2, n), its range
    intercept: Tensor  # (2, n), the range of ln M - slope ln size
    slope: Tensor  # (n,)
    best: Tensor  # (3, n): ln M, ln size and ln L of the best point known, which a coarse lattice may miss


def _span(values: Tensor, keep: Tensor) -> Tensor:
    """The least and greatest of the values to keep, (2, n), from (K, n)."""
    return torch.stack([values.where(keep, torch.inf).amin(0), values.where(keep, -torch.inf).amax(0)])


def _widened(found: Tensor, old: Tensor, gap: float, cut: Tensor) -> Tensor:
    """A range, (2, n), with a margin of ``gap`` old widths. An end that was ``cut`` gets a whole one."""
    margin = torch.where(cut, 1.0, gap) * old.diff(dim=0)
    return found + margin * found.new_tensor([[-1], [1]])


def _slope(ln_mass: Tensor, ln_size: Tensor, keep: Tensor, old: Tensor) -> Tensor:
    """The slope of the points to keep, if they form a ridge. The old one holds a broad posterior better."""
    count = keep.sum(0)
    offset = (ln_size - (ln_size * keep).sum(0) / count) * keep
    fitted = (offset * ln_mass).sum(0) / offset.square().sum(0)
    width, old_width = (_span(ln_mass - slope * ln_size, keep).diff(dim=0)[0] for slope in (fitted, old))
    is_ridge = (width < 0.7 * old_width) & (count >= 8) & (fitted.abs() < 10)
    return torch.where(is_ridge, fitted, old)


def _next_window(box: Box, old: _Window, points: Tensor, gap: float, cut: Tensor) -> _Window:
    """The window about the points that matter, (3, K, n), given which sides were ``cut``, (4, n)."""
    points = torch.cat([points, old.best[:, None]], 1)
    ln_mass, ln_size, log_like = points
    best = points.gather(1, log_like.argmax(0).expand(3, 1, -1))[:, 0]
    keep = log_like > best[2] - _DEPTH
    slope = _slope(ln_mass, ln_size, keep, old.slope) if box.ln_c else old.slope
    sizes = _widened(_span(ln_size, keep), old.ln_size, gap, cut[2:]).clamp(*box.ln_size)
    intercepts = _widened(_span(ln_mass - slope * ln_size, keep), old.intercept, gap, cut[:2])
    return _Window(sizes, intercepts, slope, best)


def _round(
    density: Density, box: Box, index: Tensor, window: _Window, masses: int, sizes: int
) -> tuple[Tensor, Tensor, _Window]:
    """The columns from one lattice, flags for where it held the posterior, and the next window."""
    mass_steps, size_steps = (torch.arange(count).to(window.slope) for count in (masses, sizes))
    along = (size_steps[:, None] + 0.5) / sizes
    # The masses are staggered from one size to the next, so that they fall densely on every axis.
    stagger = (0.5 + _GOLDEN * (size_steps - (sizes - 1) / 2)) % 1
    across = (mass_steps[:, None, None] + stagger[:, None]) / masses
    ln_size = window.ln_size[0].lerp(window.ln_size[1], along)
    least, greatest = box.masses_at(ln_size)
    low, high = (window.intercept[:, None] + window.slope * ln_size).clamp(least, greatest)
    ln_mass = low.lerp(high, across)

    log_like, ln_c = density(index, Haloes(ln_mass, ln_size))
    log_like = log_like.double().nan_to_num(-1e300, neginf=-1e300)
    weights = (log_like + (high - low).log()).flatten(0, 1).softmax(0).nan_to_num(1 / (masses * sizes))
    rows = describe(ln_mass.flatten(0, 1), ln_c.flatten(0, 1), weights)

    # Anything that matters at a side of the window, where that is not a side of the box, was cut off.
    gap, highest = 1.5 / masses, log_like.amax((0, 1))
    best = highest.maximum(window.best[2])
    heavy = log_like > best - _DEPTH / 2
    sides = (
        (across < gap / 2) & (low > least),
        (across > 1 - gap / 2) & (high < greatest),
        (along < gap / 2) & (window.ln_size[0] > box.ln_size[0]),
        (along > 1 - gap / 2) & (window.ln_size[1] < box.ln_size[1]),
    )
    cut = torch.stack([(heavy & side).flatten(0, 1).any(0) for side in sides])
    held = ~cut.any(0) & (weights.square().sum(0) * _FEWEST_POINTS < 1) & (highest > best - 2)
    points = torch.stack(torch.broadcast_tensors(ln_mass, ln_size, log_like)).flatten(1, 2)
    return rows, held, _next_window(box, window, points, gap, cut)


def _first_window(density: Density, box: Box, peak: Haloes) -> _Window:
    """The whole box, with the point in it that is nearest to each ``peak``."""
    ln_mass = peak.ln_mass.clamp(*box.ln_mass)
    zero = torch.zeros_like(ln_mass)
    point = Haloes.of(ln_mass, peak.ln_c.clamp(*box.ln_c)) if box.ln_c else Haloes(ln_mass, zero)
    log_like = density(torch.arange(len(zero), device=zero.device), point)[0][0, 0]
    best = torch.stack([point.ln_mass, point.ln_size, log_like.double()])
    sizes, masses = (zero + zero.new_tensor(ends)[:, None] for ends in (box.ln_size, box.ln_mass))
    return _Window(sizes, masses, zero, best)


def _change(box: Box, new: Tensor, old: Tensor) -> Tensor:
    """The largest change in a mean or an sd between two rounds, in sd. A tied ln c follows from the mass."""
    changes = [
        (new - old)[COLUMNS.index(f"{name}_{kind}")].abs() / new[COLUMNS.index(f"{name}_sd")]
        for name in (("lnM", "lnc") if box.ln_c else ("lnM",))
        for kind in ("mean", "sd")
    ]
    return torch.stack(changes).amax(0).nan_to_num(torch.inf, torch.inf)


def integrate(density: Density, box: Box, peak: Haloes) -> BoxPosteriors:
    """Each cluster's posterior. ``peak``, of shape (N,), is a guess at each one's, for thin likelihoods."""
    window = _first_window(density, box, peak)
    total, device = len(window.slope), window.slope.device
    rows = window.slope.new_full((len(COLUMNS), total), torch.nan)
    error = window.slope.new_full((total,), torch.inf)
    active = torch.arange(total, device=device)
    masses, sizes = (20, 20) if box.ln_c else (89, 1)

    def work(some: slice) -> None:
        index = active[some]
        own = _Window(*(field[..., index] for field in window))
        found, held, moved = _round(density, box, index, own, masses, sizes)
        error[index] = _change(box, found, rows[:, index]).where(held, torch.inf)
        rows[:, index] = found
        for field, value in zip(window, moved, strict=True):
            field[..., index] = value

    while len(active) and masses * sizes < _LARGEST:
        list(each_chunk(work, len(active), 4 * masses * sizes, device))
        active = active[error[active] > TOLERANCE]
        if box.ln_c:
            masses = sizes = round(masses * math.sqrt(_GOLDEN))
        else:
            masses = round(masses * _GOLDEN)
    return BoxPosteriors(rows, window.best[2], error)
