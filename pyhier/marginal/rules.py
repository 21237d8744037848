"""A ladder of product rules for integrating against a standard normal, in two or three dimensions.

    E[f(xi)] = sum_k weight_k f(xi_k)

The first axis is the mass. The others, the size and any redshift, share the second axis of each tensor. So
a rule has few distinct scale radii, which is what makes the forward model cheap.
"""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Nodes along the mass, the size and an uncertain redshift, at each level. A faint cluster's likelihood is
# least Gaussian along the mass. The finest rules are for strong lenses, whose ridges run in any direction.
ORDERS = (
    (6, 4, 3), (8, 5, 3), (11, 7, 5), (15, 11, 5), (21, 13, 7), (31, 23, 9), (45, 39, 11),
    (65, 65, 13), (97, 97, 13), (145, 145, 13), (217, 217, 13),
)  # fmt: skip
FINEST = {2: 9, 3: 5}  # by dimensions; the level after each serves only to check it
_MOST_GAUSS_HERMITE = 15


class Rule(NamedTuple):
    """K = M x R nodes. The last axis of a tensor of nodes, of length 1, is for clusters."""

    nodes: list[Tensor]  # (M, 1, 1), and then (1, R, 1) for each further dimension
    log_volumes: Tensor  # (M, R, 1): ln weight + |xi|^2 / 2, for integrals against exp(-|xi|^2 / 2)
    weights: Tensor  # (K,)
    flat: Tensor  # (d, K): the nodes as a list
    wiggles: Tensor  # (5, K): see `rule`

    @property
    def size(self) -> int:
        return len(self.weights)


def node_count(level: int, dimensions: int) -> int:
    return math.prod(ORDERS[level][:dimensions])


def level_for_degree(degree: int) -> int:
    """The first rule that tells all polynomials up to a degree apart. A coarser one would alias them."""
    return next((level for level, orders in enumerate(ORDERS) if min(orders[:2]) > degree), len(ORDERS))


def _line(order: int) -> np.ndarray:
    """The nodes, weights and wiggle along one axis, (3, order)."""
    if order <= _MOST_GAUSS_HERMITE:
        nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    else:
        # Gauss-Hermite nodes close up only as 1/sqrt(order). Evenly spaced ones resolve a thin ridge sooner.
        nodes = np.linspace(-1, 1, order) * (1.5 * math.log(order) + 1.8)
        weights = np.exp(-(nodes**2) / 2)
    weights = weights / weights.sum()
    return np.stack([nodes, weights, (-1.0) ** np.arange(order) / np.sqrt(order * weights).clip(min=0.05)])


@cache
def rule(level: int, dimensions: int, dtype: torch.dtype, device: torch.device) -> Rule:
    """The rule at one level.

    Its wiggles are the two highest polynomials that it can tell from zero along the mass and along the size,
    and the product of the highest. They alternate in sign and grow towards the edges. So a posterior has no
    mean wiggle if the rule resolves it, and a large one if it sits on a single node or runs off an edge.
    """
    orders = ORDERS[level][:dimensions]
    lines = [_line(order) for order in orders]
    nodes, weights, wiggles = (
        np.stack(np.meshgrid(*axes, indexing="ij")).reshape(dimensions, -1)
        for axes in zip(*lines, strict=True)
    )
    weights = weights.prod(0)
    log_volumes = np.log(weights) + (nodes**2).sum(0) / 2
    next_highest = [wiggles[j] * nodes[j] / math.sqrt(orders[j] - 1) for j in (0, 1)]
    wiggles = np.stack([wiggles[0], wiggles[1], wiggles[0] * wiggles[1], *next_highest])
    with torch.inference_mode(False):
        tensor = partial(torch.tensor, dtype=dtype, device=device)
        mass, *others = tensor(nodes).view(dimensions, orders[0], -1, 1)
        axes = [mass[:, :1].clone(), *(other[:1].clone() for other in others)]
        volumes = tensor(log_volumes).view(orders[0], -1, 1)
        return Rule(axes, volumes, tensor(weights), tensor(nodes), tensor(wiggles))
