"""Hermite polynomials He_a(u) in several variables, from their generating function

    exp(t . u - t . t / 2) = sum_a He_a(u) t^a / a!.

Terms are in the order of `sparse_grid.powers`, on the first axis of every result.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.marginal.sparse_grid import powers


class _Degree(NamedTuple):
    """a_j c_a = m_j c_(a - e_j) + sum_l (C - I)_jl c_(a - e_j - e_l), for the terms of one degree."""

    axis: Tensor  # j, (T,)
    power: Tensor  # a_j
    parent: Tensor  # position of a - e_j in the degree below
    grandparents: Tensor  # (T, n): position two degrees below, or one past its end for "none"


@cache
def _recurrence(n: int, degree: int, device: torch.device) -> list[_Degree]:
    """The indices that `taylor` needs, for each degree from 1."""
    places: dict[int, dict[tuple[int, ...], int]] = {k: {} for k in range(-1, degree + 1)}
    for a in map(tuple, powers(n, degree).tolist()):
        places[sum(a)][a] = len(places[sum(a)])

    def lowered(a: tuple[int, ...], *axes: int) -> int:
        terms = places[sum(a) - len(axes)]
        return terms.get(tuple(power - axes.count(axis) for axis, power in enumerate(a)), len(terms))

    steps = []
    for k in range(1, degree + 1):
        first = [(a, next(j for j in range(n) if a[j])) for a in places[k]]
        rows = [(j, a[j], lowered(a, j), [lowered(a, j, i) for i in range(n)]) for a, j in first]
        steps.append(_Degree(*(torch.tensor(column, device=device) for column in zip(*rows, strict=True))))
    return steps


def taylor(mean: Tensor, excess: Tensor, degree: int) -> Tensor:
    """The Taylor coefficients of exp(m . t + t . (C - I) . t / 2), for m (n, ...) and C - I (n, n, ...)."""
    nothing = torch.zeros_like(mean[:1])
    layers = [mean[:0], nothing + 1]
    for step in _recurrence(len(mean), degree, mean.device):
        older = torch.cat([layers[-2], nothing])[step.grandparents]
        value = torch.addcmul((excess[step.axis] * older).sum(1), mean[step.axis], layers[-1][step.parent])
        layers.append(value / step.power.view(-1, *[1] * (mean.ndim - 1)))
    return torch.cat(layers[1:])


def expected(mean: Tensor, excess: Tensor, degree: int) -> Tensor:
    """The mean of each He_a under N(m, C), which is a! times its `taylor` coefficient."""
    factorials = [math.prod(map(math.factorial, a)) for a in powers(len(mean), degree).tolist()]
    return taylor(mean, excess, degree) * mean.new_tensor(factorials).view(-1, *[1] * (mean.ndim - 1))


def line(u: Tensor, degree: int) -> Tensor:
    """He_0(u) to He_degree(u), for one variable."""
    values = u.new_empty(degree + 1, *u.shape)
    values[0] = 1
    values[1] = u
    for k in range(1, degree):
        torch.mul(values[k], u, out=values[k + 1]).sub_(values[k - 1], alpha=k)
    return values
