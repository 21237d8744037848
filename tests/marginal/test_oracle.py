"""The oracle judges pyhier, so it is itself held to sums and limits that are too simple to be wrong."""

import json

import numpy as np
import pytest
from mocks import oracle, samples, survey
from mocks.oracle.estimator import Estimator
from scipy import stats
from scipy.special import logsumexp

RADII = (0.2, 3.0)
ORDINARY = dict(zip(oracle.NAMES, [32.8, 1.2, 0.4, 0.6, 0.35, 0.08, -0.2, 0.3, 0.1], strict=True))


@pytest.fixture(scope="module")
def pair():
    """The columns of two clusters. The first has a bin with gt = 1.9."""
    return {name: column[:16] for name, column in samples.wild_bin().columns.items()}


def closed_form(columns, i, ln_mass, ln_c):
    """-chi^2 / 2 of cluster i at each of many points, with no table."""
    rows = slice(8 * i, 8 * i + 8)
    ln_mass, ln_c = np.clip(ln_mass, 12, 48), np.clip(ln_c, -7, 16)
    g, _ = survey.reduced_shear(
        survey.Bins(RADII, 8, averaged=False), ln_mass, ln_c, columns["z_lens"][8 * i]
    )
    return -0.5 * (((g - columns["gt"][rows]) / columns["gt_err"][rows]) ** 2).sum(1)


def one_even_grid(columns, values, ln_mass, ln_c):
    """The marginal log-likelihood, as a sum over one grid in ln M and ln c of the trivariate Gaussian."""
    mu, tau, (a, b, c) = np.reshape([values[name] for name in oracle.NAMES], (3, 3))
    gaussian = stats.multivariate_normal(mu, np.outer(tau, tau) * [[1, a, b], [a, 1, c], [b, c, 1]])
    area = (ln_mass[1] - ln_mass[0]) * (ln_c[1] - ln_c[0])
    ln_mass, ln_c = (axis.ravel() for axis in np.meshgrid(ln_mass, ln_c))
    total = 0
    for i, z in enumerate(columns["z_lens"][::8]):
        points = np.stack([ln_mass, ln_c, np.full_like(ln_c, np.log1p(z))], axis=1)
        total += logsumexp(closed_form(columns, i, ln_mass, ln_c) + gaussian.logpdf(points)) + np.log(area)
    return total


@pytest.mark.parametrize(
    ("changes", "ln_mass", "ln_c"),
    [
        ({}, (29, 37), (-1, 5)),
        ({"mu_lnc": 4.0, "tau_lnc": 2.0}, (29, 37), (-7, 16)),  # the ridge runs on to a point mass
        ({"mu_lnM": 20.0, "tau_lnM": 3.0}, (4, 36), (-1, 5)),  # on the plateau, and at the likelihood's peak
        ({"mu_lnM": 39.0, "tau_lnM": 0.2}, (33, 41), (-7, 5)),  # between them, among the critical curves
        ({"rho_lnM_lnc": 0.95, "mu_lnc": 0.0}, (29, 38), (-3, 3)),
    ],
)
def test_the_integrals_match_one_even_grid(pair, changes, ln_mass, ln_c):
    values = ORDINARY | changes
    expected = one_even_grid(pair, values, np.linspace(*ln_mass, 700), np.linspace(*ln_c, 700))
    assert oracle.log_likelihood(oracle.Profiles(pair), values) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("tau", [0.0, 1e-8])
def test_without_scatter_the_integral_is_the_likelihood_at_the_mean(pair, tau):
    got = oracle.cluster_integrals(oracle.Profiles(pair), ORDINARY | {"tau_lnM": tau, "tau_lnc": tau})
    expected = [closed_form(pair, i, [ORDINARY["mu_lnM"]], [ORDINARY["mu_lnc"]])[0] for i in range(2)]
    assert got == pytest.approx(expected, abs=0.005)


def test_the_integrals_have_converged_at_any_population(pair):
    rng, profiles = np.random.default_rng(0), oracle.Profiles(pair)
    for _ in range(20):
        values = ORDINARY | {"mu_lnM": rng.uniform(0, 45), "mu_lnc": rng.uniform(-4, 6)}
        values |= {name: rng.choice([0, 1e-8, 0.01, 0.1, 1, 5]) for name in ("tau_lnM", "tau_lnc")}
        values |= oracle.correlations(*rng.choice([-0.99, -0.5, 0, 0.5, 0.99], 3))
        finer = oracle.log_likelihood(profiles, values, tolerance=1e-6)
        assert oracle.log_likelihood(profiles, values) == pytest.approx(finer, abs=0.005), values


@pytest.mark.parametrize("changes", [{"tau_lnM": 1.0, "tau_lnc": 1.7}, {"mu_lnM": 20.0}])
def test_the_fast_estimates_have_no_bias(pair, changes):
    rng, profiles, values = np.random.default_rng(0), oracle.Profiles(pair), ORDINARY | changes
    estimator, exact = Estimator(profiles), oracle.cluster_integrals(profiles, values).sum()
    batch = {name: np.full(20, value) for name, value in values.items()}
    ratios = [np.exp(estimator(rng, batch) - exact).mean() for _ in range(100)]
    assert np.mean(ratios) == pytest.approx(1, abs=0.001 + 4 * stats.sem(ratios))


@pytest.mark.parametrize("eta", [1.0, 10.0])
def test_every_correlation_has_the_marginal_of_lkj(eta):
    draws = oracle.Prior({"lkj_concentration": eta}).draw(np.random.default_rng(0), (5000,))
    for name in oracle.NAMES[6:]:
        assert stats.kstest((1 + draws[name]) / 2, stats.beta(eta + 0.5, eta + 0.5).cdf).pvalue > 0.001


def test_the_posterior_matches_another_brute_force(data):
    table = np.genfromtxt(
        data / "plateau/profiles.csv", delimiter=",", names=True, dtype=None, encoding="utf-8"
    )
    result = oracle.posterior(oracle.Profiles(table), {"lnM": {"mu_sd": 10}})
    assert result["trusted"]
    for name, expected in json.loads((data / "plateau/reference.json").read_text())["parameters"].items():
        got = result["parameters"][name]
        noise = 4 * np.sqrt(1 / got["ess"] + 1 / expected["ess"])  # four Monte Carlo errors
        assert got["mean"] == pytest.approx(expected["mean"], abs=noise * expected["sd"]), name
        assert got["sd"] == pytest.approx(expected["sd"], rel=noise / np.sqrt(2)), name
