"""Polynomials in the nuisance parameters, from a few evaluations of the lens model.

A polynomial of one order in p parameters is fixed by its values at as many points of a sparse grid as it
has terms. The lens model is evaluated there once, and every draw of the parameters is then read from the
polynomial, whatever effects they belong to. The terms are products of Newton's polynomials,

    N_0 = 1,    N_k(t) = (t - t_0) ... (t - t_(k-1)),

so that dropping the highest order leaves exactly the polynomial through the grid of the order below.

A *weak* parameter, whose whole range hardly changes a cluster's likelihood, counts twice towards the order.
"""

from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

_STEPS = (0.0, 1.7, -1.7, 3.0, -3.0, 4.0, -4.0)  # t_k, in sd along each parameter
HIGHEST_ORDER = len(_STEPS) - 1


@cache
def powers(size: int, order: int) -> Tensor:
    """The powers of ``size`` variables in every term up to a total order, (terms, size), by rising order."""
    terms = [axes for k in range(order + 1) for axes in combinations_with_replacement(range(size), k)]
    return torch.tensor([[axes.count(j) for j in range(size)] for axes in terms], dtype=torch.long)


class SparseGrid(NamedTuple):
    """A grid of J points about each survey's nuisance parameters, on the CPU."""

    centre: Tensor  # (size, groups, 1)
    width: Tensor  # (size, groups, 1)
    order: int = 0
    weak: tuple[int, ...] = ()  # the positions of the weak parameters

    @classmethod
    def about(cls, centre: Tensor, width: Tensor, room: Tensor) -> "SparseGrid":
        """Of order 1, and narrowed if need be so that the points of any order lie within the ``room``."""
        return cls(centre, torch.minimum(width, 0.95 * room / max(_STEPS))).of_order(1)

    def of_order(self, order: int) -> "SparseGrid":
        return self._replace(order=order if len(self.centre) else 0)

    @property
    def _design(self) -> "_Design":
        return _design(len(self.centre), self.order, self.weak)

    @property
    def powers(self) -> Tensor:
        """Of each parameter in each term, (J, size)."""
        return self._design.powers

    @property
    def orders(self) -> Tensor:
        """The order of each term, (J,)."""
        return self._design.orders

    @property
    def points(self) -> Tensor:
        """(size, groups, J). The first is the centre."""
        return self.centre + self.width * self._design.points[:, None]

    @property
    def to_coefficients(self) -> Tensor:
        """The matrix that takes values at the points to the coefficients of the terms."""
        return self._design.to_coefficients

    def terms(self, nuisance: Tensor) -> Tensor:
        """Every term at S draws, (size, groups, S): (J, groups, S)."""
        t = (nuisance - self.centre.to(nuisance.device)) / self.width.to(nuisance.device)
        return _terms(t, self.powers, self.order)


def _terms(t: Tensor, exponents: Tensor, order: int) -> Tensor:
    """From points (size, ...), the value of every term, (terms, ...)."""
    newton = [torch.ones_like(t)]
    for step in _STEPS[:order]:
        newton.append(newton[-1] * (t - step))
    return torch.stack(newton)[exponents, torch.arange(len(t))].prod(1)


class _Design(NamedTuple):
    powers: Tensor
    orders: Tensor
    points: Tensor
    to_coefficients: Tensor


def weighted_powers(size: int, order: int, weak: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Those of `powers` that are within an order when the weak parameters count twice, and their orders."""
    exponents = powers(size, order)
    orders = exponents.sum(1) + exponents[:, list(weak)].sum(1)
    return exponents[orders <= order], orders[orders <= order]


@cache
def _design(size: int, order: int, weak: tuple[int, ...]) -> _Design:
    exponents, orders = weighted_powers(size, order, weak)
    points = torch.tensor(_STEPS, dtype=torch.float64)[exponents].T
    return _Design(exponents, orders, points, torch.linalg.inv(_terms(points, exponents, order).T))
