"""The series, the tables and the cluster summaries, against sums over a dense, fixed grid."""

from dataclasses import replace

import mocks
import numpy as np
import pytest
import torch
from scipy import stats

import pyhier
from pyhier.inference.laplace import find_mode
from pyhier.likelihood.forward import Haloes
from pyhier.marginal import cluster_posteriors, placement, series
from pyhier.marginal.cluster_posteriors import COLUMNS
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.likelihood import MarginalLikelihood
from pyhier.population.population import Population
from pyhier.quantiles import QUANTILES
from pyhier.runtime.context import RunContext, seeded
from pyhier.runtime.processes import ProcessGroup


class Case:
    def __init__(self, mock, dtype, device, draws=8, **options):
        self.catalog, config = mock.catalog, pyhier.Config()
        self.exact = Clusters.from_catalog(mock.catalog, config, **options)
        clusters = Clusters.from_catalog(mock.catalog, config, device=device, **options)
        self.clusters = replace(clusters, shear=clusters.shear.to(dtype))
        self.population = population = Population(config, clusters.components)
        self.mode = find_mode(population, self.clusters, RunContext())
        with seeded(0, "test"):
            eps = torch.randn(128, population.size, dtype=torch.float64)
        u = self.mode.peak + 0.7 * eps @ self.mode.root.T
        self.probes, self.u, self.populations = population.at(u), u[:draws], population.at(u[:draws])

    def marginal(self):
        return MarginalLikelihood(self.clusters, self.mode.placement, self.probes, 10_000, ProcessGroup())

    def gaussians(self):
        """Each population, from the parameters that users see."""
        n = len(self.population.components)
        for values in self.population.parameters(self.u).numpy():
            (mu, tau, rho), omega = np.split(values, [n, 2 * n]), np.eye(n)
            omega[np.triu_indices(n, 1)] = omega.T[np.triu_indices(n, 1)] = rho
            yield stats.multivariate_normal(mu, np.outer(tau, tau) * omega)

    def grid(self, i, side):
        """Grid points (K, n), and each cell's share of the integral under each population, (S, K)."""
        axes = [np.linspace(26, 38, side), np.linspace(-3.5, 5.5, side)]
        z, error = self.catalog.z_lens[i], self.catalog.z_lens_err[i]
        if error:
            axes.append(np.log1p(z) + np.linspace(-5, 5, 15) * error / (1 + z))
        x = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))
        haloes = Haloes.of(*torch.tensor(x.T[..., None]))
        likelihood = self.exact.shear.select(slice(i, i + 1)).log_prob(haloes).exp().ravel().numpy()
        if error:
            likelihood *= np.exp(-(((np.expm1(x[:, 2]) - z) / error) ** 2) / 2)
        x = np.c_[x, np.full((len(x), len(self.exact.measurements.known)), np.log1p(z))]
        densities = [gaussian.pdf(x) for gaussian in self.gaussians()]
        return x, np.array(densities) * likelihood * np.prod([axis[1] - axis[0] for axis in axes])


def direct_log_prob(marginal, draws, finer=0):
    """The log-likelihood with no series or table, on rules so many levels finer."""
    device = marginal.clusters.device
    rows, draws = torch.arange(len(marginal.clusters), device=device), draws.to(device)
    return (marginal._workspace.directly(rows, draws, finer).sum(0) + marginal._closed.log_prob(draws)).cpu()


@pytest.mark.parametrize(
    ("n", "changes", "options", "route"),
    [
        (20, {}, {}, "clusters_on_tables"),
        (300, {"source_density": 30}, {}, "clusters_on_series"),
        (120, {"source_density": 30}, {"with_redshift": False}, "clusters_on_series"),
        (8, {"z_lens_err": 0.03}, {}, "clusters_on_quadrature"),
        (100, {"z_lens_err": 0.02, "source_density": 30}, {}, "clusters_on_series"),
    ],
)
def test_marginal_likelihood_and_its_error(n, changes, options, route, device, monkeypatch):
    monkeypatch.setattr(series, "worthwhile", lambda *_: route == "clusters_on_series")
    case = Case(pyhier.simulate("euclid", n, seed=1, bins=4, **changes), torch.float32, device, **options)
    marginal = case.marginal()
    claimed = marginal.refine(case.populations, 0.02)
    side = 70 if "z_lens_err" in changes else 110
    expected = sum(np.log(case.grid(i, side)[1].sum(1)) for i in range(n))
    assert marginal.census()[route] > n / 3
    assert claimed < 0.02
    for value in marginal.log_prob(case.populations), direct_log_prob(marginal, case.populations):
        assert np.std(value.numpy() - expected) < 0.02
        assert np.mean(value.numpy() - expected) == pytest.approx(0, abs=0.003 * n)


def test_a_coarse_rule_reports_its_true_error(device):
    case = Case(pyhier.simulate("xxl", 30, seed=2, tau=(1.3, 0.8, 0.09)), torch.float32, device, draws=24)
    marginal = case.marginal()
    claimed = marginal.refine(case.populations, 100)
    expected = sum(np.log(case.grid(i, 130)[1].sum(1)) for i in range(30))
    assert claimed == pytest.approx(np.std(marginal.log_prob(case.populations).numpy() - expected), rel=0.5)


def test_the_series_does_not_understate_its_error_under_miscentring(device):
    mock = mocks.systematics(["miscentring"], 400, seed=1)
    model = pyhier.MarginalModel.from_catalog(pyhier.read_catalog(mock.columns), mock.config, device=device)
    with seeded(0, "test"):
        u = model.rough_draws(16)
    marginal, draws = model.marginal, model.population.at(u)
    assert marginal.census()["clusters_on_series"] > 300
    truth = float((marginal.log_prob(draws) - direct_log_prob(marginal, draws, finer=2)).std())
    assert truth < 1.5 * model.error(u)


def test_cluster_summaries(dtype, device):
    case = Case(pyhier.simulate("xxl", 12, seed=3), dtype, device)
    draws = case.populations.select(torch.arange(32) % 8)
    table, _ = cluster_posteriors.summarise(case.clusters, case.mode.placement, draws)
    for i, row in enumerate(table.T.tolist()):
        got, (x, weights) = dict(zip(COLUMNS, row, strict=True)), case.grid(i, 200)
        weights = (weights / weights.sum(1, keepdims=True)).mean(0)
        for name, values in (("lnM", x[:, 0]), ("lnc", x[:, 1])):
            axis, index = np.unique(values, return_inverse=True)
            mean, sd = weights @ values, np.sqrt(np.cov(values, aweights=weights, ddof=0))
            below = np.bincount(index, weights).cumsum()
            expected = {
                key: np.interp(p, below, axis + (axis[1] - axis[0]) / 2) for key, p in QUANTILES.items()
            }
            for key, value in (expected | {"mean": mean, "sd": sd}).items():
                assert got[f"{name}_{key}"] == pytest.approx(value, abs=0.06 * sd), (i, name, key)


def test_strong_lenses_are_found_on_either_side_of_the_critical_curve():
    mock = pyhier.simulate(
        "euclid", 150, seed=113, mu=(34.5, 1.6, 0.35), radius_mpc=(0.08, 2.0), source_density=60
    )
    assert mock.columns["gt"].min() < -50 and mock.columns["gt"].max() > 50
    case = Case(mock, torch.float32, "cpu")
    located = placement.locate(case.clusters, case.population.at(case.mode.peak))
    table, fewest = cluster_posteriors.summarise(case.clusters, located, case.populations)
    got = dict(zip(COLUMNS, table.numpy(), strict=True))
    assert fewest > 50
    for name in ("lnM", "lnc"):
        pulls = (got[f"{name}_mean"] - mock.clusters[name]) / got[f"{name}_sd"]
        assert np.abs(pulls).max() < 4
        assert pulls.std() == pytest.approx(1, abs=0.2)


def test_an_absurd_population_gives_a_number_or_nan_but_no_crash(device):
    case = Case(pyhier.simulate("xxl", 20), torch.float32, device)
    marginal = case.marginal()
    marginal.refine(case.populations, 0.1)
    wild = torch.cat(
        [torch.eye(9) * size for size in (0, 50, -29, -900, 1e30)] + [torch.full((1, 9), torch.nan)]
    )
    u = (case.mode.peak + wild).requires_grad_()
    value = marginal.log_prob(case.population.at(u))
    assert torch.autograd.grad(value.sum(), u)[0][0].isfinite().all()
    assert not (value > value[0] + 50).any()
