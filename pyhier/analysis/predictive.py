"""Does the model describe the data? Draws of each cluster's posterior, and a predictive check on them.

If the model is right, a posterior draw is as good as the truth: the two have the same joint distribution
with the data. So the whitened residuals about any one draw are independent standard normals, however
skewed the posterior, and a statistic of them has a known distribution with no fitted degrees of freedom
to subtract. Its tail probability, averaged over the draws, is the posterior predictive p-value. That
falls below a small level less often than a uniform number would.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import chdtr, chdtrc
from torch import Tensor

from pyhier.analysis.members import Nodes, likelihood_of, resolve
from pyhier.config import load_config
from pyhier.inference.engine import populations_of
from pyhier.inference.posterior import Posterior
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.model import kernel, sites
from pyhier.model.population import Populations
from pyhier.population.gaussian import total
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


def _likelihood(posterior: Posterior, rows: np.ndarray | slice) -> ShearLikelihood:
    return likelihood_of(posterior, posterior.catalog.select(rows))


def for_few_clusters(posterior: Posterior) -> Posterior:
    """The same fit, set up for work that repays neither a compiler nor a GPU."""
    return replace(posterior, config=load_config(posterior.config, device="cpu", compile=False))


def _thrift(likelihood: ShearLikelihood) -> int:
    """How many times fewer draws to take. With unknown offsets, each costs dozens of profiles."""
    return 4 if likelihood.mixed else 1


def _resample(likelihood: ShearLikelihood, populations: Populations, levels: Tensor) -> Tensor:
    """The halo's ln M and then a point, (1 + d, N, S, K), from two uniform ``levels`` (2, N, S, K)."""

    def reduce(nodes: Nodes) -> Tensor:
        weights, (place, spare) = nodes.log_weight.softmax(2), levels[:, nodes.rows].to(likelihood.dtype)
        chosen = torch.searchsorted(weights.cumsum(2), place.contiguous()).clamp(max=weights.shape[2] - 1)

        def pick(values: list[Tensor]) -> Tensor:
            joined = torch.cat([value.expand_as(nodes.parts[0].log_weight) for value in values], 2)
            return joined.gather(2, chosen).double()

        x = [pick([part.x[j] for part in nodes.parts]) for j in range(likelihood.dimensions)]
        ln_mass = x[0]
        if populations.hidden:
            given = [part.joint.map(lambda entry: entry[..., None]).given(part.x) for part in nodes.parts]
            sd = pick([total(u * u for u in halo.root[0]).sqrt() for halo in given])
            ln_mass = pick([halo.mean[0] for halo in given]) + sd * torch.special.ndtri(spare)
        effective = 1 / weights.square().sum(2).mean(1, keepdim=True)
        return torch.cat([torch.stack([ln_mass, *x], 1).flatten(1), effective], 1)

    rows = resolve(likelihood, populations, _BLOCK, _ENOUGH, reduce)
    return rows[:, :-1].unflatten(1, (-1, *levels.shape[2:])).transpose(0, 1)


def _shear(likelihood: ShearLikelihood, local: Tensor, x: Tensor, quantile: Tensor) -> Tensor:
    """The model and the whitened data less it, (2, N, B, S K), at points (d, N, S, K)."""

    def work(rows: slice) -> Tensor:
        part, level = likelihood.select(rows).for_draws(local), quantile[rows].flatten(0, 1)
        points = list(x[:, rows].flatten(1, 2))
        shear = part.predict(points, level)
        residuals = -part.whiten(kernel.residual(shear, part.bins))
        both = torch.stack([shear, residuals.to(shear.dtype)], 1)
        return both.unflatten(0, (-1, len(local))).movedim(1, 3).flatten(3)

    offsets = likelihood.optics.offset_count if likelihood.optics else 1
    cost = quantile[0].numel() * likelihood.table.shape[1] * offsets
    return in_chunks(work, len(likelihood), cost, likelihood.device).transpose(0, 1)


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
    likelihood = _likelihood(posterior, rows)
    populations = populations_of(
        posterior, likelihood, (64 if len(rows) <= 200 else 16) // _thrift(likelihood)
    )
    rng, count = np.random.default_rng(posterior.config.seed), populations.count
    levels = torch.from_numpy(rng.uniform(1e-6, 1 - 1e-6, (3, len(rows), count, -(-draws // count))))
    points = _resample(likelihood, populations, levels[:2])
    ln_mass, ln_lensing_mass, ln_c = points[:3].flatten(2)
    shear, residuals = _shear(likelihood, populations.local, points[1:], levels[2])
    fields = ln_mass, likelihood.concentration(ln_lensing_mass, ln_c), shear, residuals
    return ClusterDraws(*(value.double().numpy() for value in fields))


def sample_rows(count: int, most: int) -> np.ndarray:
    """All of ``count`` rows, or ``most`` of them at random, in order and the same at every call."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


@torch.no_grad()
def _suspects(posterior: Posterior, index: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """The clusters that fit worst at their median mass and concentration: one point each, for a million."""
    columns = [posterior.clusters[f"{name}{posterior.mass_definition}_q50"][index] for name in "Mc"]
    medians = torch.tensor(np.log(columns))[..., None]
    populations = populations_of(posterior, _likelihood(posterior, index[:1]), 64)

    def work(rows: slice) -> Tensor:
        likelihood = _likelihood(posterior, index[rows]).at(populations.local.mean(0))
        ln_mass, ln_c = medians[:, rows]
        x = [ln_mass, 2 * ln_c - likelihood.concentration(ln_mass, ln_c)]
        if populations.hidden:  # the table has no lensing masses
            x = list(sites.locate(likelihood, populations.average()).centre[..., None].unbind(1))
        return -2 * likelihood.log_prob(x)[:, 0]

    cost = 2 * posterior.catalog.radius.shape[1]
    chi_square, bins = in_chunks(work, len(index), cost, torch.device("cpu")).numpy(), bins[index]
    variance = 2 / (9 * bins)  # of the cube root of chi-square per bin, which is nearly normal
    score = (np.cbrt(chi_square / bins) - 1 + variance) / np.sqrt(variance)
    return index[np.argpartition(-score, min(_SUSPECTS, len(score) - 1))[:_SUSPECTS]]


def _scatter(chi_square: np.ndarray, bins: int) -> Finding:
    """From each draw's total chi-square. Too little is as wrong as too much."""
    above, below = chdtrc(bins, chi_square).mean(), chdtr(bins, chi_square).mean()
    meaning = (
        "The data scatter by more than their errors: these are too small, or the model is wrong."
        if above < below
        else "The data scatter by less than their errors: these are too large, or correlated."
    )
    statistic = f"chi-square {chi_square.mean() / bins:.3f} per bin, over {bins:,} bins"
    return Finding(statistic, float(min(2 * above, 2 * below, 1)), meaning)


def _rings(radius: np.ndarray) -> np.ndarray:
    """(rings, bins) flags: about equal numbers of bins, without parting those of one radius."""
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
    thrift = _thrift(_likelihood(posterior, index[:1]))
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

    checked, likelihood = catalog.select(sample), _likelihood(posterior, sample)
    used, seen = checked.used, likelihood.whiten(likelihood.bins.shear).double().numpy()
    residuals = draws.residuals[:n][used]
    radii = checked.radius_mpc(posterior.config.cosmology)[used]
    shape, *stack = _shape(radii, seen[used] - residuals, residuals)
    findings = {
        "scatter": _scatter(chi_square[:n].sum(0), len(residuals)),
        "shape": shape,
        "outliers": outliers,
    }
    radius, excess, error = stack
    return PredictiveCheck(findings, sample, worst, radius, excess, error, residuals, tails[:n])
