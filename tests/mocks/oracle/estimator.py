"""Fast estimates of the clusters' integrals, which are noisy but have no bias.

Importance sampling needs 10^5 or more integrals, too many for `marginal`. But it stays exact if each is
replaced by an estimate whose expectation is right: the noise only lowers the effective sample size.

Each integral I = Int L N takes n_N random nodes from the population N, and n_q from a density q that follows
the cluster's likelihood L. Then

    I = E[ sum over all nodes of L N / (n_N N + n_q q) ].

The first kind serves a narrow population or a faint cluster, and the second a narrow likelihood. L is worked
out afresh at every node, so the grid behind q sets only the noise.
"""

import numpy as np
from scipy.special import ndtri, softmax

from .population import at_redshift

# A Fibonacci lattice on the unit square. A random shift makes each of its points uniform.
LATTICE = np.outer(np.arange(34), [1, 21]) / 34
LIKELIHOOD_NODES = 160
DRAWS_AT_ONCE = 100  # these share the nodes from q

# q is L times a broad Student's t, so that a faint cluster's nodes stay where clusters are found. Its heavy
# tails leave an outlier's nodes where its own data put them.
BROAD_MEAN, BROAD_SD = np.array([33.0, 1.2]), np.array([1.5, 1.0])
WIDEST = np.array([28.0, -3.0]), np.array([40.0, 9.0])  # the corners of its grid, in ln M and ln c
SIDE = 160  # cells along each axis
DEPTH = 20.0  # in ln q: the grid closes in on the cells that are within this of the highest


class Follower:
    """The density q of cluster i. It is constant within each cell of a grid, and 0 outside the grid."""

    def __init__(self, profiles, i):
        low, high = WIDEST
        for _ in range(4):
            self.low, self.step = low, (high - low) / SIDE
            centres = self._corners(np.arange(SIDE**2)) + self.step / 2
            log_q = profiles.log_likelihood(i, *centres.T)
            log_q -= 3 * np.log1p((((centres - BROAD_MEAN) / BROAD_SD) ** 2).sum(1) / 4)
            likely = centres[log_q > log_q.max() - DEPTH]
            low, high = likely.min(0) - 3 * self.step, likely.max(0) + 3 * self.step
            if np.prod((high - low) / self.step) > SIDE**2 / 2:
                break
        self.shares = softmax(log_q)
        self.cumulative = self.shares.cumsum()

    def _corners(self, cells):
        return self.low + self.step * np.stack(np.divmod(cells, SIDE), axis=1)

    def density(self, ln_mass, ln_c):
        row = np.floor((ln_mass - self.low[0]) / self.step[0]).astype(np.intp)
        column = np.floor((ln_c - self.low[1]) / self.step[1]).astype(np.intp)
        on_grid = (row >= 0) & (row < SIDE) & (column >= 0) & (column < SIDE)
        return on_grid * self.shares[on_grid * (row * SIDE + column)] / self.step.prod()

    def draw(self, rng, count):
        """ln M and ln c at one node in each of `count` slices of equal probability."""
        levels = (np.arange(count) + rng.random(count)) / count
        cells = np.searchsorted(self.cumulative, levels * self.cumulative[-1])
        return (self._corners(cells) + self.step * rng.random((count, 2))).T


class Estimator:
    """Estimates of prod_i Int L_i N, for many populations at once."""

    def __init__(self, profiles):
        self.profiles = profiles
        self.followers = [Follower(profiles, i) for i in range(len(profiles))]

    def _log_integral(self, rng, i, population):
        """Of cluster i, under populations whose fields are (draws, 1)."""
        shift = rng.random((len(population.mass), 1, 2))
        u, v = np.moveaxis(ndtri((LATTICE + shift) % 1), -1, 0)
        q, sums = self.followers[i], []
        for nodes in (population.point(u, v), q.draw(rng, LIKELIHOOD_NODES)):
            density = population.density(*nodes)
            weight = density / (len(LATTICE) * density + LIKELIHOOD_NODES * q.density(*nodes))
            log_l = self.profiles.log_likelihood(i, *nodes)
            top = log_l.max(-1, keepdims=True)
            with np.errstate(divide="ignore"):  # a far population gives the nodes from q no weight at all
                sums.append(top[..., 0] + np.log((weight * np.exp(log_l - top)).sum(-1)))
        return np.logaddexp(*sums)

    def __call__(self, rng, values):
        """ln of the estimate, (draws,), for parameters of that shape. The redshifts' density is left out."""
        total = np.zeros(len(values["mu_lnM"]))
        for i, ln1pz in enumerate(self.profiles.ln1pz):
            population = at_redshift(values, ln1pz)
            for start in range(0, len(total), DRAWS_AT_ONCE):
                batch = slice(start, start + DRAWS_AT_ONCE)
                total[batch] += self._log_integral(rng, i, population.pick((batch, None)))
        return total
