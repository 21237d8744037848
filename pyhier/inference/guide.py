"""The full-rank Gaussian guide of the joint model. A *guide* is Pyro's word for an approximate posterior.

With the clusters sampled, they are independent given the population, and so they are in the best
Gaussian. Its Cholesky factor is then a dense block for the population, a small block for each
cluster, and the rows that tie each cluster to the population: full rank, in memory linear in N.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


def log_prob_of(eps: Tensor, log_jacobian: Tensor) -> Tensor:
    """The log density of a transform of standard normals, given those and the transform's log Jacobian."""
    return -(eps.square() + math.log(2 * math.pi)).sum(-1) / 2 - log_jacobian


class Guide(NamedTuple):
    """loc + L eps, for a vector of P population parameters and then d x N cluster values."""

    loc: Tensor  # (P + d N,)
    root: Tensor  # (P, P), lower triangular
    coupling: Tensor  # (d N, P)
    blocks: Tensor  # (d, d, N), lower triangular

    def transform(self, eps: Tensor) -> Tensor:
        """Standard normals, (..., size), to draws."""
        shared, own = eps[..., : len(self.root)], eps[..., len(self.root) :]
        own = (self.blocks * own.unflatten(-1, (1, *self.blocks.shape[1:]))).sum(-2).flatten(-2)
        return self.loc + torch.cat([shared @ self.root.T, own + shared @ self.coupling.T], -1)

    def log_jacobian(self, eps: Tensor) -> Tensor:
        """Of `transform`. It is a constant."""
        return self.root.diagonal().log().sum() + self.blocks.diagonal().log().sum()

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The normals that `transform` takes to x, and the log Jacobian of `transform` there."""
        size, offset = len(self.root), x - self.loc
        shared = torch.linalg.solve_triangular(self.root.T, offset[..., :size], upper=True, left=False)
        rest = (offset[..., size:] - shared @ self.coupling.T).unflatten(-1, self.blocks.shape[1:])
        own: list[Tensor] = []
        for i in range(len(self.blocks)):
            explained = sum(self.blocks[i, j] * own[j] for j in range(i))
            own.append((rest[..., i, :] - explained) / self.blocks[i, i])
        return torch.cat([shared, *own], -1), self.log_jacobian(x)

    def log_prob(self, x: Tensor) -> Tensor:
        return log_prob_of(*self.inverse(x))

    def detached(self) -> "Guide":
        return Guide(*(part.detach() for part in self))

    def sample(self, count: int) -> Tensor:
        return self.transform(torch.randn(count, len(self.loc), dtype=self.loc.dtype))

    def adjusted(self, loc: Tensor, root: Tensor, coupling: Tensor, blocks: Tensor) -> "Guide":
        """This guide after changes that are of order one in its own units, and zero for no change."""
        root = root.tril(-1) + root.diagonal().exp().diag()
        scales = self.blocks.diagonal().T
        blocks = blocks.permute(2, 0, 1)
        blocks = (blocks.tril(-1) + blocks.diagonal(0, 1, 2).exp().diag_embed()).permute(1, 2, 0)
        coupling = self.coupling + scales.reshape(-1, 1) * coupling
        return Guide(self.transform(loc), self.root @ root, coupling, scales[:, None] * blocks)
