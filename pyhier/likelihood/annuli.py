"""The mean of the shear over an annulus, as a weighted sum over a few rings.

    <g> = Int g(R) 2 pi R dR / area = sum_q weight_q g(R_q)

The rings are Gauss-Legendre nodes in sqrt(R), which suits a narrow annulus and also a disc, whose centre
is cusped.
"""

import numpy as np
import torch

from pyhier.lensing import nfw

_TOLERANCE = 2e-4
_MOST_RINGS = 24


def rings(edges: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The radii and weights, each (count, bins), of annuli with inner and outer ``edges``, (2, bins)."""
    nodes, weights = (column[:, None] for column in np.polynomial.legendre.leggauss(count))
    inner, outer = np.sqrt(edges)
    root = (outer + inner + (outer - inner) * nodes) / 2
    weights = weights * root**3
    return root**2, weights / weights.sum(0)


def rings_needed(edges: np.ndarray) -> int:
    """The fewest rings that average an NFW shear of any scale radius over the widest annulus."""
    widest = np.array([[np.min(edges[0] / edges[1])], [1.0]])

    def mean_shear(count: int) -> np.ndarray:
        radius, weights = rings(widest, count)
        x = torch.tensor(radius * np.geomspace(0.03, 100, 15))
        return (weights * nfw.profile(x, x.log(), nfw.expansion(x.dtype, x.device))[1].numpy()).sum(0)

    exact = mean_shear(2 * _MOST_RINGS)
    enough = (n for n in range(1, _MOST_RINGS) if np.abs(mean_shear(n) / exact - 1).max() < _TOLERANCE)
    return next(enough, _MOST_RINGS)
