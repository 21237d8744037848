"""`halo.rings` for a large catalogue: a displaced halo's ring means are read from a table of them."""

from functools import cache

import numpy as np
from scipy.ndimage import map_coordinates

from . import halo

LN_X = np.linspace(-4, 6, 301)  # ln(R / r_s)
# The other axis is asinh(ln(offset / R) / KINK_WIDTH). Its nodes crowd around the kink at offset = R.
KINK_WIDTH = 0.1
STRETCHED = np.linspace(-5.2, 5.2, 521)


def _flattening(x, offset):
    """A factor that takes out most of the profile's fall, so that the table is nearly linear."""
    return 1 + x**2 + offset**2


@cache
def _tables():
    """Sigma and the tangential shear, flattened, (2, LN_X, STRETCHED)."""
    ratio = np.exp(KINK_WIDTH * np.sinh(STRETCHED))
    rows = [np.array(halo.displaced(x, x * ratio[:, None])) * _flattening(x, x * ratio) for x in np.exp(LN_X)]
    return np.stack(rows, axis=1)


def _position(values, nodes):
    return (values - nodes[0]) / (nodes[1] - nodes[0])


def displaced(x, offset):
    """As `halo.displaced`, for arrays that broadcast."""
    stretched = np.arcsinh(np.log(offset / x) / KINK_WIDTH)
    position = np.stack([_position(np.log(x), LN_X), _position(stretched, STRETCHED)])
    flattening = _flattening(x, offset)
    return [map_coordinates(table, position, order=1, mode="nearest") / flattening for table in _tables()]


def rings(radius, r_s, strength, offset):
    """<kappa> and <gamma_t>, (clusters, bins, rings), for `radius` of shape (bins, rings)."""
    x, is_offset = np.multiply.outer(1 / r_s, radius), offset > 0
    kappa, gamma = np.empty((2, *x.shape))
    kappa[~is_offset], gamma[~is_offset] = halo.centred(x[~is_offset])
    if is_offset.any():
        kappa[is_offset], gamma[is_offset] = displaced(x[is_offset], (offset / r_s)[is_offset, None, None])
    return strength[:, None, None] * kappa, strength[:, None, None] * gamma
