"""The lensing efficiency of sources that have a redshift distribution N(z)."""

import numpy as np

from pyhier.catalog.checks import MAX_SOURCE_REDSHIFT
from pyhier.lensing.cosmology import Cosmology


def beta_moments(
    z_lens: np.ndarray, index: np.ndarray, z: np.ndarray, weight: np.ndarray, cosmology: Cosmology
) -> tuple[np.ndarray, np.ndarray]:
    """The means of max(0, D_ls/D_s) and of its square, for each (cluster, bin) in `index`.

    D_ls/D_s = a(z_lens) - d(z_lens) f(z_source), so both means follow from the sums of 1, f and f^2
    over the sources behind the lens. Those are tabulated once, whatever the number of lenses.
    """
    curvature = cosmology.background.curvature
    f = np.sqrt(cosmology.transverse_distance(np.maximum(z, 1e-12)) ** -2.0 + curvature)
    rows = np.nan_to_num(index).astype(np.int64)
    # Shifting each distribution to a range of its own lets one search serve them all.
    stride = 2 * MAX_SOURCE_REDSHIFT
    grid = (z + stride * np.arange(len(z))[:, None]).ravel()
    behind = np.searchsorted(grid, z_lens[:, None] + stride * rows, side="right") - rows * z.shape[1]
    s0, s1, s2 = (
        np.pad(np.cumsum((weight * f**power)[:, ::-1], axis=1)[:, ::-1], ((0, 0), (0, 1)))[rows, behind]
        for power in range(3)
    )
    d = cosmology.transverse_distance(z_lens)[:, None]
    a = np.sqrt(1 + curvature * d**2)
    beta = np.maximum(a * s0 - d * s1, 0) + 0 * index  # NaN for padding, as elsewhere
    return beta, np.clip(a**2 * s0 - 2 * a * d * s1 + d**2 * s2, beta**2, beta)
