"""The survey: its radial bins, its shape noise, and the rows of its catalogue."""

import numpy as np

from . import halo

Z_SOURCE = 1.6
SHAPE_NOISE = 0.28
SUB_RINGS = 48


class Bins:
    """Logarithmic annuli. Each is many rings, weighted by area, or else one ring at its geometric centre."""

    def __init__(self, radii, count, averaged):
        self.edges, self.averaged = np.geomspace(*radii, count + 1), averaged
        self.centres = np.sqrt(self.edges[:-1] * self.edges[1:])
        fine = np.geomspace(self.edges[:-1], self.edges[1:], (SUB_RINGS if averaged else 1) + 1, axis=1)
        self.rings, area = np.sqrt(fine[:, :-1] * fine[:, 1:]), np.diff(fine**2)
        self.weights = area / area.sum(1, keepdims=True)

    def mean(self, values):
        return (values * self.weights).sum(-1)


def reduced_shear(bins, ln_mass, ln_c, z, *, overdensity=200, distance_bias=0.0, offset=0.0):
    """g, (clusters, bins), and each cluster's largest convergence."""
    r_s, density = halo.scales(np.exp(ln_mass), np.exp(ln_c), z, overdensity)
    strength = (1 + distance_bias) * density / halo.critical_surface_density(z, Z_SOURCE)
    kappa, gamma = halo.rings(bins.rings, r_s, strength, offset)
    return bins.mean(gamma / (1 - kappa)), kappa.max((1, 2))


def observe(rng, bins, z, signal, source_density):
    """The catalogue's columns, with shape noise added to `signal`."""
    arcmin = np.degrees(bins.edges / halo.distance(z)[:, None]) * 60
    error = SHAPE_NOISE / np.sqrt(source_density * np.pi * np.diff(arcmin**2))
    columns = {
        "cluster_id": np.array([f"c{i:06d}" for i in range(len(z))])[:, None],
        "z_lens": z[:, None],
        "z_source": Z_SOURCE,
        "radius_mpc": bins.centres,
        "gt": signal + error * rng.normal(size=signal.shape),
        "gt_err": error,
    }
    if bins.averaged:
        columns |= {"radius_min_mpc": bins.edges[:-1], "radius_max_mpc": bins.edges[1:]}
    return columns


def rows(columns):
    """One row for each cluster and bin, from columns that broadcast to (clusters, bins)."""
    return {name: np.broadcast_to(column, columns["gt"].shape).flatten() for name, column in columns.items()}
