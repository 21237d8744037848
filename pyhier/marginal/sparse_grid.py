"""Polynomials in the nuisance parameters, from a few evaluations of the lens model.

A polynomial of one order in p parameters is fixed by its values at as many points of a sparse grid as it
has terms. The lens model is evaluated there once, and every draw of the parameters is then read from the
polynomial, whatever effects they belong to. The terms are products of Newton's polynomials,

    N_0 = 1,    N_k(t) = (t - t_0) ... (t - t_(k-1)),

so that dropping the highest order leaves exactly the polynomial through the grid of the order below.
"""

from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

_STEPS = (0.0, 1.7, -1.7, 3.0, -3.0)  # t_k, in sd along each parameter
HIGHEST_ORDER = len(_STEPS) - 1


@cache
def powers(size: int, order: int) -> Tensor:
    """The powers of ``size`` variables in every term up to a total order, (terms, size), by rising order."""
    terms = [axes for k in range(order + 1) for axes in combinations_with_replacement(range(size), k)]
    return torch.tensor([[axes.count(j) for j in range(size)] for axes in terms], dtype=torch.long)


def _terms(t: Tensor, order: int) -> Tensor:
    """From points (size, ...), the value of every term, (terms, ...)."""
    newton = [torch.ones_like(t)]
    for step in _STEPS[:order]:
        newton.append(newton[-1] * (t - step))
    return torch.stack(newton)[powers(len(t), order), torch.arange(len(t))].prod(1)


@cache
def _grid(size: int, order: int) -> tuple[Tensor, Tensor]:
    points = torch.tensor(_STEPS, dtype=torch.float64)[powers(size, order)].T
    return points, torch.linalg.inv(_terms(points, order).T)


class SparseGrid(NamedTuple):
    """A grid of J points about each survey's nuisance parameters, on the CPU."""

    centre: Tensor  # (size, groups, 1)
    width: Tensor  # (size, groups, 1)
    order: int

    def of_order(self, order: int) -> "SparseGrid":
        return self._replace(order=order if len(self.centre) else 0)

    @property
    def orders(self) -> Tensor:
        """The order of each term, (J,)."""
        return powers(len(self.centre), self.order).sum(1)

    @property
    def points(self) -> Tensor:
        """(size, groups, J). The first is the centre."""
        return self.centre + self.width * _grid(len(self.centre), self.order)[0][:, None]

    @property
    def to_coefficients(self) -> Tensor:
        """The matrix that takes values at the points to the coefficients of the terms."""
        return _grid(len(self.centre), self.order)[1]

    def terms(self, nuisance: Tensor) -> Tensor:
        """Every term at S draws, (size, groups, S): (J, groups, S)."""
        return _terms(
            (nuisance - self.centre.to(nuisance.device)) / self.width.to(nuisance.device), self.order
        )
