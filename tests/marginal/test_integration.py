"""The series, the tables and the cluster summaries, against sums over a dense, fixed grid."""

import numpy as np
import pytest
import torch
from scipy import stats

import pyhier
from pyhier.runtime.context import seeded
from pyhier.inference.mode import find_mode
from pyhier.model import clusters, sites
from pyhier.model.design import Design
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.model.marginal import MarginalLikelihood
from pyhier.model.population import Population
from pyhier.specification import Priors
from pyhier.runtime.processes import ProcessGroup


class Case:
    def __init__(self, mock, dtype, device, draws=8, **options):
        self.exact = ShearLikelihood.from_catalog(mock.catalog, pyhier.Config(), **options)
        self.likelihood = ShearLikelihood.from_catalog(
            mock.catalog, pyhier.Config(), dtype=dtype, device=device, **options
        )
        population = Population(Priors(), self.exact.components)
        self.mode = find_mode(population, self.likelihood, ProcessGroup())
        self.reference = population.at(self.mode.centre)
        with seeded(0, "test"):
            eps = torch.randn(draws, population.size, dtype=torch.float64)
        self.populations = population.at(self.mode.peak + 0.7 * eps @ self.mode.root.T)

    def marginal(self):
        design = Design(self.reference.local, self.reference.local, 0)
        marginal = MarginalLikelihood(self.likelihood, self.mode.site, self.reference, design, ProcessGroup())
        marginal.prepare(self.populations)
        return marginal

    def grid(self, i, side):
        """Grid points (K, n), and each cell's share of the integral under each population, (S, K)."""
        axes = [np.linspace(26, 38, side), np.linspace(-3.5, 5.5, side)]
        ln1pz = float(self.exact.redshift.ln1pz[i])
        if self.exact.dimensions == 3:
            axes.append(ln1pz + np.linspace(-5, 5, 15) * float(self.exact.redshift.error[i]) / np.exp(ln1pz))
        x = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))
        likelihood = (
            self.exact.select(slice(i, i + 1)).log_prob(list(torch.tensor(x.T[:, None])))[0].exp().numpy()
        )
        x = np.c_[x, np.full((len(x), self.exact.measured), ln1pz)]
        densities = [
            stats.multivariate_normal(m, c).pdf(x)
            for m, c in zip(*self.populations.overall().moments(), strict=True)
        ]
        return x, np.array(densities) * likelihood * np.prod([axis[1] - axis[0] for axis in axes])


@pytest.mark.parametrize(
    ("n", "changes", "options", "route"),
    [
        (20, {}, {}, "clusters_on_tables"),
        (300, {"source_density": 30}, {}, "clusters_on_series"),
        (120, {"source_density": 30}, {"with_redshift": False}, "clusters_on_series"),
        (8, {"z_lens_err": 0.03}, {}, "clusters_on_tables"),
        (100, {"z_lens_err": 0.02, "source_density": 30}, {}, "clusters_on_series"),
    ],
)
def test_marginal_likelihood_and_its_error(n, changes, options, route, device):
    case = Case(pyhier.simulate("euclid", n, seed=1, bins=4, **changes), torch.float32, device, **options)
    marginal = case.marginal()
    claimed = marginal.refine(case.populations, 0.02)
    side = 70 if "z_lens_err" in changes else 110
    expected = sum(np.log(case.grid(i, side)[1].sum(1)) for i in range(n))
    assert marginal.census()[route] > n / 3
    assert claimed < 0.02
    for value in marginal.log_prob(case.populations)[0], marginal.direct_log_prob(case.populations):
        assert np.std(value.numpy() - expected) < 0.02
        assert np.mean(value.numpy() - expected) == pytest.approx(0, abs=0.003 * n)


def test_a_coarse_rule_reports_its_true_error(device):
    case = Case(pyhier.simulate("xxl", 30, seed=2, tau=(1.3, 0.8, 0.09)), torch.float32, device, draws=24)
    marginal = case.marginal()
    claimed = marginal.refine(case.populations, 100)
    expected = sum(np.log(case.grid(i, 130)[1].sum(1)) for i in range(30))
    assert claimed == pytest.approx(
        np.std(marginal.log_prob(case.populations)[0].numpy() - expected), rel=0.5
    )


def test_cluster_summaries(dtype, device):
    case = Case(pyhier.simulate("xxl", 12, seed=3), dtype, device)
    table, _ = clusters.summarise(
        case.likelihood, case.mode.site, case.populations.select(torch.arange(32) % 8)
    )
    for i, row in enumerate(table.tolist()):
        got, (x, weights) = dict(zip(clusters.COLUMNS, row, strict=True)), case.grid(i, 200)
        weights = (weights / weights.sum(1, keepdims=True)).mean(0)
        for name, values in (("lnM", x[:, 0]), ("lnc", x[:, 1])):
            axis, index = np.unique(values, return_inverse=True)
            mean, sd = weights @ values, np.sqrt(np.cov(values, aweights=weights, ddof=0))
            below = np.bincount(index, weights).cumsum()
            expected = {
                key: np.interp(p, below, axis + (axis[1] - axis[0]) / 2)
                for key, p in clusters.QUANTILES.items()
            }
            for key, value in (expected | {"mean": mean, "sd": sd}).items():
                assert got[f"{name}_{key}"] == pytest.approx(value, abs=0.06 * sd), (i, name, key)


def test_strong_lenses_are_found_on_either_side_of_the_critical_curve():
    mock = pyhier.simulate(
        "euclid", 150, seed=113, mu=(34.5, 1.6, 0.35), radius_mpc=(0.08, 2.0), source_density=60
    )
    assert mock.columns["gt"].min() < -50 and mock.columns["gt"].max() > 50
    case = Case(mock, torch.float32, "cpu")
    site = sites.locate(case.likelihood, case.reference.overall())
    table, fewest = clusters.summarise(case.likelihood, site, case.populations)
    got = dict(zip(clusters.COLUMNS, table.T.numpy(), strict=True))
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
    value = torch.sub(*marginal.log_prob(Population(Priors()).at(u)))
    assert torch.autograd.grad(value.sum(), u)[0][0].isfinite().all()
    assert not (value > value[0] + 50).any()
