"""Does the model describe the data? Draws of each cluster's posterior, and a predictive check on them.

If the model is right, a posterior draw is as good as the truth: the two have the same joint distribution
with the data. So the whitened residuals about any one draw are independent standard normals, however
skewed the posterior, and a statistic of them has a known distribution with no fitted degrees of freedom
to subtract. Its tail probability, averaged over the draws, is the posterior predictive p-value. That
falls below a small level less often than a uniform number would.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import chdtr, chdtrc
from torch import Tensor

from pyhier.analysis.preparation import clusters_of, pad_bins
from pyhier.config import load_config
from pyhier.inference.engine import draws_of
from pyhier.inference.posterior import Posterior
from pyhier.likelihood import forward
from pyhier.likelihood.forward import Haloes
from pyhier.marginal import cluster_posteriors
from pyhier.marginal.cluster_posteriors import WeightedNodes
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.placement import locate
from pyhier.population.draws import HALO_MASS, PopulationDraws
from pyhier.runtime.chunks import in_chunks

LEVEL = 0.005  # a test fails below this p-value
_MOST_BINS = 20_000  # a larger catalogue is checked on a random sample of about this many
_SUSPECTS = 48  # clusters outside that sample that are examined because they look worst
_BLOCK, _ENOUGH = 64, 24  # nodes for each draw of the population: actual, and effective
_RINGS = 8


class ClusterDraws(NamedTuple):
    """D draws of N clusters. Draw j of every cluster is under the same draw of the population."""

    ln_mass: np.ndarray  # (N, D), of the halo
    ln_c: np.ndarray  # (N, D)
    shear: np.ndarray  # (N, B, D), the model for `Profiles.shear`
    residuals: np.ndarray  # (N, B, D), data less model, whitened; zero in padding


class Finding(NamedTuple):
    """One test of the model. ``meaning`` says what a small ``p_value`` points to."""

    statistic: str
    p_value: float
    meaning: str

    @property
    def passed(self) -> bool:
        return self.p_value >= LEVEL


class Misfits(NamedTuple):
    """Clusters, the worst-fitting first."""

    rows: np.ndarray  # in the catalogue
    bins: np.ndarray
    chi_square: np.ndarray  # its posterior mean, which is near ``bins`` for a good fit
    p_value: np.ndarray


@dataclass(frozen=True, repr=False)
class PredictiveCheck:
    """How well the model fits the shear. This is no part of `Posterior.trusted`.

    Attributes
    ----------
    findings
        The tests "scatter", "shape" and "outliers".
    rows
        The clusters behind the first two: all with a profile, or a random sample of them.
    worst
        Those clusters, and the ones from the rest of the catalogue that look worst.
    radius_mpc, excess, excess_error
        In rings of proper radius: the stacked measured shear over the model's, less one, and its noise.
    residuals
        The whitened residuals of every bin, (bins, draws).
    cluster_p_values
        The tail probability of each cluster's chi-square, (clusters, draws); uniform in any one draw.
    """

    findings: dict[str, Finding]
    rows: np.ndarray
    worst: Misfits
    radius_mpc: np.ndarray
    excess: np.ndarray
    excess_error: np.ndarray
    residuals: np.ndarray
    cluster_p_values: np.ndarray

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings.values())

    def __repr__(self) -> str:
        tests = ", ".join(f"{name} p = {finding.p_value:.2g}" for name, finding in self.findings.items())
        return f"<PredictiveCheck {'passed' if self.passed else 'FAILED'}: {tests}>"


def _clusters(posterior: Posterior, rows: np.ndarray) -> Clusters:
    return clusters_of(posterior, posterior.catalog.select(rows))


def for_few_clusters(posterior: Posterior) -> Posterior:
    """The same fit, set up for work that repays neither a compiler nor a GPU."""
    return replace(posterior, config=load_config(posterior.config, device="cpu", compile=False))


def _thrift(clusters: Clusters) -> int:
    """How many times fewer draws to take. With unknown offsets, each costs dozens of profiles."""
    return 4 if clusters.shear.unknown_offsets else 1


def _resample(clusters: Clusters, populations: PopulationDraws, uniform: Tensor) -> Tensor:
    """K draws of each cluster under each of S populations: the halo's ln M, then the latent variables.

    The result is (1 + d, K, S, N). Of the ``uniform`` numbers, (2, K, S, N), the first picks a node, and the
    second a halo mass given that node's lensing mass.
    """

    def reduce(index: Tensor, nodes: WeightedNodes) -> Tensor:
        weights = nodes.log_weight.softmax(0)
        for_node, for_mass = uniform[..., index].to(weights.dtype)
        below = weights.cumsum(0).movedim(0, -1).contiguous()
        chosen = torch.searchsorted(below, for_node.movedim(0, -1).contiguous())
        chosen = chosen.movedim(-1, 0).clamp(max=len(weights) - 1)

        def pick(values: Tensor) -> Tensor:
            return values.expand_as(weights).gather(0, chosen).double()

        x = [pick(values) for values in nodes.x]
        hidden = {name: (pick(mean), pick(variance)) for name, (mean, variance) in nodes.hidden.items()}
        picked = nodes._replace(x=x, hidden=hidden)
        ln_mass = cluster_posteriors.halo_masses(picked, torch.special.ndtri(for_mass))
        effective = 1 / weights.square().sum(0).mean(0, keepdim=True)
        return torch.cat([torch.stack([ln_mass, *x]).flatten(0, 2), effective])

    placement = locate(clusters, populations.average())
    rows = cluster_posteriors.resolve(clusters, placement, populations, _BLOCK, _ENOUGH, reduce)
    return rows[:-1].unflatten(0, (-1, *uniform.shape[1:3]))


def _shear(clusters: Clusters, nuisance: Tensor, x: Tensor, quantile: Tensor, width: int) -> Tensor:
    """The model's shear and the whitened data less it, (width, 2, K, S, N), at points (d, K, S, N).

    Each of the S draws has its own ``nuisance`` parameters. A ``quantile``, (K, S, N), picks any offset.
    """
    draws = nuisance.shape[-1]

    def work(rows: slice) -> Tensor:
        index = torch.arange(len(clusters))[rows]
        # Each pair of a draw and a cluster is a cluster of its own.
        pairs = clusters.select(index.repeat(draws)).at(nuisance.repeat_interleave(len(index), -1))
        haloes = pairs.haloes(list(x[..., rows].flatten(2)))
        shear = pairs.shear.predict(haloes, quantile[..., rows].flatten(1))
        both = torch.cat([shear, -pairs.shear.residuals(shear)], 1)
        return pad_bins(both.unflatten(-1, (draws, -1)), width)

    cost = quantile[..., 0].numel() * width * clusters.shear.rings_per_bin
    return in_chunks(work, len(clusters), cost, clusters.device, -1)


def _by_cluster(values: Tensor) -> np.ndarray:
    """Draws of shape (..., K, S, N) as users get them, with the clusters first: (N, ..., S K)."""
    return values.movedim(-1, 0).mT.flatten(-2).double().numpy()


@torch.no_grad()
def draw_clusters(posterior: Posterior, rows: np.ndarray, draws: int = 1024) -> ClusterDraws:
    """Draws of some clusters' posteriors, with the shear and the residuals of each draw.

    Parameters
    ----------
    rows
        Positions in the catalogue.
    draws
        How many for each cluster, rounded up to a multiple of the population draws used.
    """
    posterior = for_few_clusters(posterior)
    clusters = _clusters(posterior, rows)
    populations = draws_of(posterior, (64 if len(rows) <= 200 else 16) // _thrift(clusters))
    each = math.ceil(draws / populations.size)
    rng = np.random.default_rng(posterior.config.seed)
    uniform = rng.uniform(1e-6, 1 - 1e-6, (3, len(rows), populations.size, each))
    levels = torch.from_numpy(uniform).transpose(1, 3)

    points = _resample(clusters, populations, levels[:2])
    ln_mass, x = points[0], points[1:]
    ln_c = clusters.haloes(list(x)).ln_c
    width = posterior.catalog.radius.shape[1]
    shear, residuals = _shear(clusters, populations.nuisance, x, levels[2], width).unbind(1)
    return ClusterDraws(*map(_by_cluster, (ln_mass, ln_c, shear, residuals)))


def sample_rows(count: int, most: int) -> np.ndarray:
    """All of ``count`` rows, or ``most`` of them at random, in order and the same at every call."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


@torch.no_grad()
def _suspects(posterior: Posterior, index: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """The clusters that fit worst at their median mass and concentration: one point each, for a million."""
    columns = [posterior.clusters[f"{name}{posterior.mass_definition}_q50"][index] for name in "Mc"]
    medians = torch.tensor(np.log(columns))
    population = draws_of(posterior, 64).average()

    def work(rows: slice) -> Tensor:
        clusters = _clusters(posterior, index[rows]).at(population.nuisance)
        haloes = Haloes.of(*medians[:, rows])
        if HALO_MASS in population.parts.names:  # the table has no lensing masses
            haloes = clusters.haloes(list(locate(clusters, population).stand_in.centre))
        return -2 * clusters.shear.log_prob(haloes)[0, 0]

    cost = 2 * posterior.catalog.radius.shape[1]
    chi_square, bins = in_chunks(work, len(index), cost, torch.device("cpu")).numpy(), bins[index]
    variance = 2 / (9 * bins)  # of the cube root of chi-square per bin, which is nearly normal
    score = (np.cbrt(chi_square / bins) - 1 + variance) / np.sqrt(variance)
    return index[np.argpartition(-score, min(_SUSPECTS, len(score) - 1))[:_SUSPECTS]]


def _whitened_data(posterior: Posterior, rows: np.ndarray) -> np.ndarray:
    """Some clusters' measured shear in units of its errors, (N, B)."""
    bins = _clusters(posterior, rows).shear.bins()
    whitened = forward.whiten(forward.by_bin(bins.shear), bins).flatten(1)
    return pad_bins(whitened, posterior.catalog.radius.shape[1]).T.double().numpy()


def _scatter(chi_square: np.ndarray, bins: int) -> Finding:
    """The test of scatter, from each draw's total chi-square. Too little is as wrong as too much."""
    above, below = chdtrc(bins, chi_square).mean(), chdtr(bins, chi_square).mean()
    meaning = (
        "The data scatter by more than their errors: these are too small, or the model is wrong."
        if above < below
        else "The data scatter by less than their errors: these are too large, or correlated."
    )
    statistic = f"chi-square {chi_square.mean() / bins:.3f} per bin, over {bins:,} bins"
    return Finding(statistic, float(min(2 * above, 2 * below, 1)), meaning)


def _rings(radius: np.ndarray) -> np.ndarray:
    """Flags, (rings, bins), that share the bins evenly among rings without parting those of one radius."""
    distinct, place, counts = np.unique(np.log(radius).round(4), return_inverse=True, return_counts=True)
    rings = min(_RINGS, max(len(radius) // 4, 2))
    middle = (counts.cumsum() - counts / 2) / len(radius)
    ring = place if len(distinct) <= rings else (middle * rings).astype(int)[place]
    return ring == np.unique(ring)[:, None]


def _shape(
    radius: np.ndarray, model: np.ndarray, residuals: np.ndarray
) -> tuple[Finding, np.ndarray, np.ndarray, np.ndarray]:
    """Stack whitened residuals, (bins, draws), weighted by the whitened model: a fit of its amplitude."""
    rings = _rings(radius).astype(float)
    rings = rings[(rings @ model**2 > 0).all(1)]  # sources in front of the lens predict nothing
    information, overlap = rings @ model**2, rings @ (model * residuals)
    chi_square = (overlap**2 / information).sum(0)
    finding = Finding(
        f"chi-square {chi_square.mean():.1f} of the stacked residuals, in {len(rings)} rings",
        float(chdtrc(max(len(rings), 1), chi_square).mean()),
        "The stacked profile is not the model's. Miscentring, cluster members among the sources and the "
        "two-halo term all do this; add the effect to the model, or try a narrower radial range.",
    )
    centres = np.exp(rings @ np.log(radius) / rings.sum(1))
    return finding, centres, overlap.mean(1) / information.mean(1), information.mean(1) ** -0.5


def predictive_check(posterior: Posterior) -> PredictiveCheck:
    """Test the fitted model against the shear: its scatter, its shape, and its worst cluster.

    Each test passes if its p-value is at least `LEVEL`.
    """
    posterior, catalog = for_few_clusters(posterior), posterior.catalog
    bins, index = np.count_nonzero(catalog.used, axis=1), np.flatnonzero(catalog.has_profile)
    # Any one draw of any random sample makes a valid test, so thrift costs only some power.
    thrift = _thrift(_clusters(posterior, index[:1]))
    sample = index[sample_rows(len(index), max(_MOST_BINS // min(thrift, 2) // catalog.radius.shape[1], 40))]
    others = sample[:0]
    if len(sample) < len(index):
        others = np.sort(_suspects(posterior, np.setdiff1d(index, sample), bins))
    rows, n = np.r_[sample, others], len(sample)
    draws = draw_clusters(posterior, rows, (256 if len(rows) <= 200 else 32) // thrift)

    chi_square = np.square(draws.residuals).sum(1)
    tails = chdtrc(bins[rows, None], chi_square)
    order = np.lexsort((-chi_square.mean(1) / bins[rows], tails.mean(1)))
    worst = Misfits(*(column[order] for column in (rows, bins[rows], chi_square.mean(1), tails.mean(1))))
    outliers = Finding(
        f"chi-square {worst.chi_square[0]:.1f} over {worst.bins[0]} bins, the worst of {len(index):,}",
        float(min(len(index) * worst.p_value[0], 1)),
        "At least one cluster fits worse than chance allows; look at the worst-fitting profiles.",
    )

    checked = catalog.select(sample)
    used, seen = checked.used, _whitened_data(posterior, sample)
    residuals = draws.residuals[:n][used]
    radii = checked.radius_mpc(posterior.config.cosmology)[used]
    shape, *stack = _shape(radii, seen[used][:, None] - residuals, residuals)
    findings = {
        "scatter": _scatter(chi_square[:n].sum(0), len(residuals)),
        "shape": shape,
        "outliers": outliers,
    }
    radius, excess, error = stack
    return PredictiveCheck(findings, sample, worst, radius, excess, error, residuals, tails[:n])
