"""Posteriors under a prior that is flat in a box of (ln M, ln c), for many clusters at once.

The core's rules need a Gaussian prior, and cannot meet a hard edge. Here each cluster has a window, a
parallelogram clipped to the box, which holds a Fibonacci lattice. Round by round the window closes in
on the points that matter, or opens where they touch its side, and the lattice gets finer. A cluster is
done when two rounds agree, and their difference is its error.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.marginal.cluster_posteriors import COLUMNS, describe
from pyhier.runtime.chunks import each_chunk

TOLERANCE = 0.03  # in posterior sd
_DEPTH = 14.0  # points this far below the best log-likelihood do not matter
_FEWEST_POINTS = 25  # effective ones
_LARGEST = 200_000

# For the clusters at some positions and points (n, K): the log-likelihood, and the ln c that it used.
Density = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Box(NamedTuple):
    ln_mass: tuple[float, float]
    ln_c: tuple[float, float] | None  # none if the mass sets the concentration


class BoxPosteriors(NamedTuple):
    rows: Tensor  # of `cluster_posteriors.COLUMNS`
    best: Tensor  # the largest log-likelihood seen
    error: Tensor  # infinite where the window never settled


def _span(values: Tensor, keep: Tensor) -> Tensor:
    return torch.cat(
        [values.where(keep, torch.inf).amin(1, True), values.where(keep, -torch.inf).amax(1, True)], 1
    )


def _reframed(old: Tensor, found: Tensor, margin: Tensor, open_: Tensor) -> Tensor:
    """A range (n, 2) around what was found. An ``open_`` end moves out by the whole old width."""
    return found + torch.where(open_, old.diff(), margin) * found.new_tensor([-1, 1])


def _round(
    density: Density, box: Box, index: Tensor, state: Tensor, count: int, stride: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The columns, the best log-likelihood, whether the lattice held the posterior, and the next state.

    A state is the window (the range of ln c, the range of ln M - slope ln c, the slope) and the anchor.
    """
    steps = torch.arange(count, dtype=state.dtype, device=state.device)
    across, along = (steps + 0.5) / count, (steps * stride % count + 0.5) / count
    c_range, m_range, slope, anchor = state.split([2, 2, 1, 2], 1)
    ln_c = c_range[:, :1] + c_range.diff() * along
    low, high = ((end + slope * ln_c).clamp(*box.ln_mass) for end in m_range.split(1, 1))
    # The anchor, the best point known, has no weight. It guides a lattice that is too coarse to see it.
    ln_mass, ln_c = torch.cat([low.lerp(high, across), anchor[:, :1]], 1), torch.cat([ln_c, anchor[:, 1:]], 1)
    log_like, used_c = density(index, ln_mass, ln_c)
    log_like = log_like.double().nan_to_num(-1e300, neginf=-1e300)
    weights = (log_like[:, :-1] + (high - low).log()).softmax(1).nan_to_num(1 / count)
    rows = describe(ln_mass[:, :-1].T, used_c[:, :-1].T, weights.T).T

    best, place = log_like.max(1, True)
    keep = log_like > best - _DEPTH
    gap = 1.5 / (count**0.5 if box.ln_c else count)
    # Anything that matters at a side of the window, where that is not a side of the box, was cut off.
    heavy = log_like[:, :-1] > best - _DEPTH / 2
    m_sides = ((across < gap / 2) & (low > box.ln_mass[0]), (across > 1 - gap / 2) & (high < box.ln_mass[1]))
    m_open = torch.stack([(heavy & side).any(1) for side in m_sides], 1)
    cut, new_slope, margin = m_open.any(1), slope, gap * m_range.diff()
    if box.ln_c:
        c_open = torch.stack([(heavy & side).any(1) for side in (along < gap / 2, along > 1 - gap / 2)], 1)
        c_open &= c_range != c_range.new_tensor(box.ln_c)
        cut = cut | c_open.any(1)
        offset = (ln_c - (ln_c * keep).sum(1, True) / keep.sum(1, True)) * keep
        fitted = (offset * ln_mass).sum(1, True) / offset.square().sum(1, True)
        # Only a ridge is worth a tilt; a broad posterior is held better by the box's own axes.
        narrower = (
            _span(ln_mass - fitted * ln_c, keep).diff() < _span(ln_mass - slope * ln_c, keep).diff() * 0.7
        )
        new_slope = torch.where(narrower & (keep.sum(1, True) >= 8) & (fitted.abs() < 10), fitted, slope)
        c_range = _reframed(c_range, _span(ln_c, keep), gap * c_range.diff(), c_open).clamp(*box.ln_c)
    m_range = _reframed(m_range, _span(ln_mass - new_slope * ln_c, keep), margin, m_open)
    held = ~cut & (weights.square().sum(1) * _FEWEST_POINTS < 1) & (log_like[:, :-1].amax(1) > best[:, 0] - 2)
    best_point = torch.cat([ln_mass.gather(1, place), ln_c.gather(1, place)], 1)
    return rows, best[:, 0], held, torch.cat([c_range, m_range, new_slope, best_point], 1)


def integrate(density: Density, box: Box, anchor: Tensor, bins: int) -> BoxPosteriors:
    """Each cluster's posterior. ``anchor``, (N, 2), is a guess at each peak, for thin likelihoods."""
    total, device = len(anchor), anchor.device
    limits = anchor.new_tensor([box.ln_mass, box.ln_c or (0.0, 1.0)])
    start = torch.cat([limits[1], limits[0], limits.new_zeros(1)]).expand(total, -1)
    state = torch.cat([start, anchor.clamp(limits[:, 0], limits[:, 1])], 1)
    result = BoxPosteriors(
        anchor.new_full((total, len(COLUMNS)), torch.nan),
        anchor.new_zeros(total),
        anchor.new_full((total,), torch.inf),
    )
    active = torch.arange(total, device=device)
    stride, count = (233, 377) if box.ln_c else (55, 89)

    def work(some: slice) -> None:
        index = active[some]
        rows, result.best[index], held, state[index] = _round(
            density, box, index, state[index], count, stride
        )
        change = (rows - result.rows[index]).abs()
        # A tied concentration is a function of the mass, so the mass alone is tested.
        error = (change[:, :2] / rows[:, 1:2], change[:, 5:7] / rows[:, 6:7] * bool(box.ln_c))
        result.error[index] = (
            torch.cat(error, 1).amax(1).nan_to_num(torch.inf, torch.inf).where(held, torch.inf)
        )
        result.rows[index] = rows

    while len(active) and count < _LARGEST:
        list(each_chunk(work, len(active), count * min(bins, 4), device))
        active = active[result.error[active] > TOLERANCE]
        stride, count = count, stride + count
    return result
