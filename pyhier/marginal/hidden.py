"""Variables that the shear does not see, but that have a factor which is not Gaussian.

They are the halo mass h behind a lensing mass, under a mass function, and any observable h whose noise is not
lognormal or that has limits. Given a cluster's latent variables x, they are Gaussian. So the integrand of Z_i
gains the factor

    E[prod_j factor_j(h_j) | x] = sum_k weight_k prod_j factor_j(h_jk),

over a few nodes k of their own. Those nodes cost no evaluation of the lens model.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhier.population.gaussian import Gaussian

_REACH = 6.0  # sd, of the nodes of a variable whose factor has an edge


class Factor(NamedTuple):
    """A factor on one variable of n clusters. It is negligible beyond the ends of any ``support``."""

    name: str
    log_value: Callable[[Tensor], Tensor]
    support: tuple[Tensor, Tensor] | None = None


class HiddenNodes(NamedTuple):
    """H nodes at each of some points x. The tensors broadcast to (H, ..., n)."""

    normals: list[Tensor]  # for each factor's variable, as `Gaussian.points` takes them
    log_weight: Tensor  # with the factors


def _node_count(has_edge: bool, level: int, degree: int) -> int:
    return 14 + 6 * level if has_edge else max(2 + level, degree // 2 + 3)


def node_count(factors: Sequence[Factor], level: int, degree: int = 0) -> int:
    """H, for `hidden_nodes`."""
    return math.prod(_node_count(factor.support is not None, level, degree) for factor in factors)


@cache
def _line(has_edge: bool, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Nodes and log weights, (2, count): Gauss-Legendre's on (0, 1), or else Gauss-Hermite's."""
    if has_edge:
        nodes, weights = np.polynomial.legendre.leggauss(count)
        nodes = (nodes + 1) / 2
    else:
        nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    with torch.inference_mode(False):
        return torch.tensor(np.stack([nodes, np.log(weights / weights.sum())]), dtype=dtype, device=device)


def _within(support: tuple[Tensor, Tensor], mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """The range of standard normals that holds all but e^-18 of a Gaussian's mass within a support."""
    low, high = (((end.to(mean.dtype).clamp(-1e4, 1e4) - mean) / sd).clamp(-1e4, 1e4) for end in support)
    return (
        torch.maximum(low, -(high.clamp(max=0) ** 2 + _REACH**2).sqrt()),
        torch.minimum(high, (low.clamp(min=0) ** 2 + _REACH**2).sqrt()),
    )


@torch.no_grad()
def _tilted(factor: Factor, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and the width, in sd, of a Gaussian times a factor that is a parabola in its logarithm."""
    below, at, above = (factor.log_value(mean + step * sd) for step in (-1, 0, 1))
    variance = 1 / (1 - (above - 2 * at + below)).nan_to_num(1).clamp(0.2, 5)
    return (variance * (above - below) / 2).nan_to_num(0).clamp(-_REACH, _REACH), variance.sqrt()


def hidden_nodes(
    factors: Sequence[Factor], joint: Gaussian, u: Sequence[Tensor], level: int, degree: int = 0
) -> HiddenNodes:
    """Nodes for the variables of ``joint`` that come just before its latent ones, whose normals are u.

    They suit a ``level`` of the latent variables' rule, and may be multiplied by polynomials of a ``degree``.
    """
    dtype, shape = u[0].dtype, np.broadcast_shapes(*(value.shape for value in u))
    joint = joint.from_name(factors[0].name).map(lambda field: field.to(dtype))
    normals, log_weight = list(u), u[0].new_zeros(())
    for i in reversed(range(len(factors))):  # each on a new first axis, given those after it
        factor, mean, sd = factors[i], joint.mean[i], joint.root[i, i]
        for loading, normal in reversed(list(zip(joint.root[i, i + 1 :], normals, strict=True))):
            mean = torch.addcmul(mean, loading, normal)
        has_edge = factor.support is not None
        line = _line(has_edge, _node_count(has_edge, level, degree), dtype, mean.device)
        normal, log_rule = line.view(2, -1, *[1] * (len(shape) + len(factors) - 1 - i))
        if factor.support is not None:
            low, high = _within(factor.support, mean, sd.clamp(min=1e-12))
            normal = torch.addcmul(low, high - low, normal)
            log_rule = (
                log_rule + ((high - low).clamp(min=1e-30) / math.sqrt(2 * math.pi)).log() - normal**2 / 2
            )
        else:
            shift, width = _tilted(factor, mean, sd)
            standard, normal = normal, torch.addcmul(shift, width, normal)
            log_rule = log_rule + width.log() + (standard**2 - normal**2) / 2
        log_weight = log_weight + log_rule + factor.log_value(torch.addcmul(mean, sd, normal))
        normals.insert(0, normal)

    def on_one_axis(value: Tensor) -> Tensor:
        sizes = log_weight.shape[: len(factors)]
        return value.expand(*sizes, *value.shape[-len(shape) :]).flatten(0, len(factors) - 1)

    return HiddenNodes([on_one_axis(normal) for normal in normals[: len(factors)]], on_one_axis(log_weight))
