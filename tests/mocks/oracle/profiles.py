"""Each cluster's likelihood, L = exp(-chi^2 / 2), at any ln M200c and ln c200c."""

import numpy as np

from .. import halo

# Beyond these ranges the lens has no signal, is far inside its critical curve, or is all but a point mass
# or a sheet. Holding it there keeps the closed forms within float64.
LN_MASS_RANGE = (0.0, 130.0)
LN_C_RANGE = (-130.0, 130.0)

# The NFW profile is read from a table in ln(R / r_s), to 2 parts in 10^6. No node is at R = r_s.
_STEP = 0.002
_LN_X = np.arange(-170 + _STEP / 2, 150, _STEP)
_SIGMA, _DELTA_SIGMA = halo.centred(np.exp(_LN_X))
# Within 1e-4 r_s the closed forms cancel. Their limits there are ln(2 / x) - 1 and 1 / 2.
_CORE = np.exp(_LN_X) < 1e-4
_SIGMA[_CORE] = np.log(2) - _LN_X[_CORE] - 1
_DELTA_SIGMA[_CORE] = 0.5
_SIGMA_RISE, _DELTA_SIGMA_RISE = np.diff(_SIGMA), np.diff(_DELTA_SIGMA)


def held(ln_mass, ln_c):
    """The mass and concentration that the lens sees."""
    return np.clip(ln_mass, *LN_MASS_RANGE), np.clip(ln_c, *LN_C_RANGE)


class Profiles:
    """A catalogue's shear profiles, as arrays of shape (bins, clusters), in order of `cluster_id`.

    `columns` has a row for each bin, with cluster_id, z_lens, z_source, radius_mpc, gt and gt_err.
    A cluster with fewer bins than the others is padded with bins of no weight.
    """

    def __init__(self, columns):
        self.ids, first, cluster = np.unique(columns["cluster_id"], return_index=True, return_inverse=True)
        place = np.empty_like(cluster)
        for i in range(len(self)):
            place[cluster == i] = np.arange(np.sum(cluster == i))

        def by_bin(values):
            table = np.zeros((place.max() + 1, len(self)))
            table[place, cluster] = values
            return table

        z, z_source = np.asarray(columns["z_lens"]), np.asarray(columns["z_source"])
        self.ln1pz = np.log1p(z[first])
        self.ln_radius = by_bin(np.log(columns["radius_mpc"]))
        self.gt = by_bin(columns["gt"])
        self.weight = by_bin(1 / np.asarray(columns["gt_err"]))
        self.inverse_sigma_cr = by_bin(1 / halo.critical_surface_density(z, z_source))
        self.ln_unit_radius = np.log(halo.scales(1.0, 1.0, z[first])[0])  # r200 of one solar mass

    def __len__(self):
        return len(self.ids)

    def residuals(self, cluster, ln_mass, ln_c):
        """For each bin in turn: (g - gt) / gt_err, and whether kappa < 1. The arguments broadcast.

        `cluster` holds indices. The model is g = gamma / (1 - kappa), on both sides of the critical curve.
        """
        ln_mass, ln_c = held(ln_mass, ln_c)
        c = np.exp(ln_c)
        enclosed = np.where(c < 1e-5, c**2 / 2, np.log1p(c) - c / (1 + c))  # which cancels at small c
        # r_s = r200 / c, and 2 rho_s r_s = M / (2 pi r_s^2 [ln(1 + c) - c / (1 + c)])
        ln_r_s = self.ln_unit_radius[cluster] + ln_mass / 3 - ln_c
        density = np.exp(ln_mass - 2 * ln_r_s) / (2 * np.pi * enclosed)
        origin = (ln_r_s + _LN_X[0]) / _STEP
        for b in range(len(self.gt)):
            position = self.ln_radius[b, cluster] / _STEP - origin
            node = position.astype(np.intp)
            beyond = position - node
            strength = density * self.inverse_sigma_cr[b, cluster]
            kappa = strength * (_SIGMA[node] + beyond * _SIGMA_RISE[node])
            gamma = strength * (_DELTA_SIGMA[node] + beyond * _DELTA_SIGMA_RISE[node])
            yield (gamma / (1 - kappa) - self.gt[b, cluster]) * self.weight[b, cluster], kappa < 1

    def log_likelihood(self, cluster, ln_mass, ln_c):
        """-chi^2 / 2. The arguments broadcast."""
        return -0.5 * sum(residual**2 for residual, _ in self.residuals(cluster, ln_mass, ln_c))
