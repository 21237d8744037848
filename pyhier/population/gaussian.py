"""Gaussians of a few named variables, in batches of millions.

A Gaussian is x = mean + U xi, for standard normal xi and an upper-triangular root U. Each variable then
depends on none before it, and conditioning on the last ones is a slice. Only `whiten`, and what calls it,
divides by U, so a scatter may be as small as zero.

Batched LAPACK spends 100 ns on a 2 x 2 matrix, and CUDA's refuses large batches. So vectors and matrices
have their own axes first, (d, ...) and (d, d, ...), and the algebra is elementwise over the batch. Two
batches that meet must have as many axes, and broadcast.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor


def dot(matrix: Tensor, vector: Tensor) -> Tensor:
    """A matrix, (d, e, ...), times a vector, (e, ...)."""
    return (matrix * vector).sum(1)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """The product of matrices (d, e, ...) and (e, f, ...)."""
    product = left[:, 0, None] * right[0]
    for k in range(1, len(right)):
        product = torch.addcmul(product, left[:, k, None], right[k])
    return product


def identity(size: int, like: Tensor) -> Tensor:
    """The identity matrix, with as many batch axes as the vector ``like``."""
    return torch.eye(size, dtype=like.dtype, device=like.device).view(size, size, *[1] * (like.ndim - 1))


def solve_upper(upper: Tensor, right: Tensor) -> Tensor:
    """U^-1 times a vector, (d, ...), or a matrix, (d, e, ...), by back substitution."""
    rows: list[Tensor] = []
    for i in reversed(range(len(upper))):
        row = right[i]
        for j, solved in enumerate(rows, i + 1):
            row = torch.addcmul(row, upper[i, j], solved, value=-1)
        rows.insert(0, row / upper[i, i])
    return torch.stack(torch.broadcast_tensors(*rows))


def _cholesky(matrix: Tensor) -> Tensor:
    """The upper-triangular R for which R^T R is a positive-definite matrix."""
    size, rows = len(matrix), []
    on_or_above = identity(size, matrix[0]).cumsum(1)
    for i in range(size):
        rows.append(matrix[i] * (matrix[i, i].rsqrt() * on_or_above[i]))
        if i < size - 1:
            matrix = torch.addcmul(matrix, rows[i][:, None], rows[i], value=-1)
    return torch.stack(rows)


def inverse_root(precision: Tensor) -> Tensor:
    """The upper-triangular U for which U U^T is the inverse of a positive-definite matrix."""
    return solve_upper(_cholesky(precision), identity(len(precision), precision[0]))


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues, (d, ...), and the eigenvectors as columns, by Jacobi's rotations. For d up to 3."""
    size = len(matrix)
    unit = axes = identity(size, matrix[0]).expand_as(matrix)
    for i, j in list(combinations(range(size), 2)) * (1 if size == 2 else 4):
        angle = torch.atan2(2 * matrix[i, j], matrix[j, j] - matrix[i, i]) / 2
        angle = angle - (angle / (math.pi / 2)).round() * (math.pi / 2)  # the smaller of the two that serve
        rotation = unit.clone()
        rotation[i, i] = rotation[j, j] = angle.cos()
        rotation[i, j], rotation[j, i] = angle.sin(), -angle.sin()
        matrix, axes = matmul(rotation.transpose(0, 1), matmul(matrix, rotation)), matmul(axes, rotation)
    return matrix.diagonal(0, 0, 1).movedim(-1, 0), axes


class GaussianFactor(NamedTuple):
    """exp(shift . d - d . precision . d / 2), with d = x - centre: a Gaussian likelihood of x.

    The precision is positive semi-definite, so that the product with any Gaussian is a Gaussian.
    """

    centre: Tensor  # (d, ...)
    shift: Tensor  # (d, ...)
    precision: Tensor  # (d, d, ...)

    def select(self, index: Tensor | slice) -> "GaussianFactor":
        return GaussianFactor(*(field[..., index] for field in self))

    def log_value(self, x: Sequence[Tensor]) -> Tensor:
        """At points that are given as one tensor for each variable."""
        offsets = [value - centre for value, centre in zip(x, self.centre, strict=True)]
        value = offsets[0].new_zeros(())
        for offset, shift, row in zip(offsets, self.shift, self.precision, strict=True):
            slope = shift - sum(entry * other for entry, other in zip(row, offsets, strict=True)) / 2
            value = value + slope * offset
        return value


class Gaussian(NamedTuple):
    """A batch of Gaussians of the same variables."""

    names: tuple[str, ...]
    mean: Tensor  # (d, ...)
    root: Tensor  # (d, d, ...), upper triangular

    @classmethod
    def from_loadings(cls, names: Sequence[str], mean: Tensor, loadings: Tensor) -> "Gaussian":
        """That of mean + loadings xi, for any matrix (d, e, ...), by Gram-Schmidt from the last row up."""
        size = len(names)
        columns: list[Tensor] = []
        on_or_above = identity(size, mean).cumsum(1)
        for j in reversed(range(size)):
            direction = loadings[j] * (loadings[j].square().sum(0) + 1e-300).rsqrt()
            column = dot(loadings, direction) * on_or_above[:, j]
            loadings = torch.addcmul(loadings, column[:, None], direction, value=-1)
            columns.insert(0, column)
        return cls(tuple(names), mean, torch.stack(columns, 1))

    @classmethod
    def from_covariance(cls, names: Sequence[str], mean: Tensor, covariance: Tensor) -> "Gaussian":
        """From a positive-definite covariance, (d, d, ...)."""
        return cls(tuple(names), mean, _cholesky(covariance.flip(0, 1)).transpose(0, 1).flip(0, 1))

    @classmethod
    def standard(cls, like: "Gaussian") -> "Gaussian":
        """The standard normal, with the names and the shape of another Gaussian."""
        root = identity(len(like.names), like.mean).expand(-1, *like.mean.shape)
        return cls(like.names, torch.zeros_like(like.mean), root)

    @classmethod
    def stack(cls, parts: Sequence["Gaussian"]) -> "Gaussian":
        """Several batches as one, along a new axis before the last."""
        names, means, roots = zip(*parts, strict=True)
        return cls(names[0], torch.stack(means, -2), torch.stack(roots, -2))

    def join(self, other: "Gaussian") -> "Gaussian":
        """Two batches, one after the other along the last axis."""
        mean, root = torch.cat([self.mean, other.mean], -1), torch.cat([self.root, other.root], -1)
        return Gaussian(self.names, mean, root)

    @property
    def covariance(self) -> Tensor:
        return matmul(self.root, self.root.transpose(0, 1))

    def variance(self, name: str) -> Tensor:
        return self.root[self.names.index(name)].square().sum(0)

    def mean_of(self, name: str) -> Tensor:
        return self.mean[self.names.index(name)]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Gaussian":
        return Gaussian(self.names, function(self.mean), function(self.root))

    def select(self, index: Tensor | slice) -> "Gaussian":
        """Along the last axis of the batch, unless that has length 1 and so broadcasts."""
        return self.map(lambda field: field if field.shape[-1] == 1 else field[..., index])

    def pooled(self, weights: Tensor) -> "Gaussian":
        """The Gaussian with the moments of a mixture along the first axis of the batch."""
        mean = (weights * self.mean).sum(1)
        offsets = self.mean - mean[:, None]
        loadings = torch.cat([self.root.expand(-1, *offsets.shape), offsets[:, None]], 1) * weights.sqrt()
        return Gaussian.from_loadings(self.names, mean, loadings.flatten(1, 2))

    def points(self, xi: Sequence[Tensor]) -> list[Tensor]:
        """mean + U xi, for one tensor of normals for each variable. Each result has the shape it needs."""
        points = []
        for i, x in enumerate(self.mean):
            for j in reversed(range(i, len(xi))):
                x = torch.addcmul(x, self.root[i, j], xi[j])
            points.append(x)
        return points

    def whiten(self, x: Sequence[Tensor]) -> Tensor:
        """The normals xi that give these `points`, (d, ...)."""
        offsets = [value - mean for value, mean in zip(x, self.mean, strict=True)]
        return solve_upper(self.root, torch.stack(torch.broadcast_tensors(*offsets)))

    def log_det_root(self) -> Tensor:
        return self.root.diagonal(0, 0, 1).log().sum(-1)

    def log_prob(self, x: Sequence[Tensor]) -> Tensor:
        constant = self.log_det_root() + len(x) * math.log(2 * math.pi) / 2
        return self.whiten(x).square().sum(0) / -2 - constant

    def from_name(self, name: str) -> "Gaussian":
        """The distribution of one variable and all those after it."""
        start = self.names.index(name)
        return Gaussian(self.names[start:], self.mean[start:], self.root[start:, start:])

    def marginal(self, names: Sequence[str]) -> "Gaussian":
        """The distribution of any of the variables."""
        rows = [self.names.index(name) for name in names]
        return Gaussian.from_loadings(names, self.mean[rows], self.root[rows])

    def given(self, values: Mapping[str, Tensor]) -> "Gaussian":
        """The distribution of the first variables, given the values of all the last."""
        if not values:
            return self
        size = len(self.names) - len(values)
        known = self.from_name(self.names[size])
        xi = known.whiten([values[name] for name in known.names])
        further = (slice(None), slice(None), *[None] * (xi.ndim - self.mean.ndim))  # axes that the values add
        root = self.root[further]
        mean = self.mean[further[1:]][:size] + dot(root[:size, size:], xi)
        return Gaussian(self.names[:size], mean, root[:size, :size])

    def relative_to(self, frame: "Gaussian") -> "Gaussian":
        """This distribution in the coordinates in which ``frame`` is standard normal."""
        return Gaussian(self.names, frame.whiten(list(self.mean)), solve_upper(frame.root, self.root))

    def within(self, frame: "Gaussian") -> "Gaussian":
        """The inverse of `relative_to`: from the frame's coordinates back to plain ones."""
        return Gaussian(self.names, frame.mean + dot(frame.root, self.mean), matmul(frame.root, self.root))

    def update(self, factor: GaussianFactor) -> tuple["Gaussian", Tensor]:
        """Bayes' theorem: the posterior `relative_to` this prior, and the log of the evidence.

        With d = mean - centre, the posterior of xi has the precision I + U^T P U and the pull
        U^T (shift - P d), for the factor's precision P.
        """
        offset, transposed = self.mean - factor.centre, self.root.transpose(0, 1)
        slope = factor.shift - dot(factor.precision, offset)
        precision = identity(len(offset), offset) + matmul(transposed, matmul(factor.precision, self.root))
        root = inverse_root(precision)
        pull = dot(root.transpose(0, 1), dot(transposed, slope))
        posterior = Gaussian(self.names, dot(root, pull), root)
        exponent = ((factor.shift + slope) * offset + pull * pull).sum(0) / 2
        return posterior, exponent + posterior.log_det_root()

    def times(self, factor: GaussianFactor) -> tuple["Gaussian", Tensor]:
        """The normalised product with a factor, and the log of the product's integral."""
        posterior, log_evidence = self.update(factor)
        return posterior.within(self), log_evidence


def regress(covariance: Tensor, on: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Every variable's slopes on some, (..., len(on), d), and its variance about them, (..., d).

    Here the covariance has torch's usual shape, (..., d, d). A variable with no scatter gets no slope.
    """
    rows = covariance[..., list(on), :]
    block = rows[..., list(on)]
    block = block + (block.diagonal(0, -1, -2) == 0).diag_embed()
    slopes = torch.linalg.solve_ex(block, rows).result
    return slopes, (covariance.diagonal(0, -1, -2) - (slopes * rows).sum(-2)).clamp(min=0)
