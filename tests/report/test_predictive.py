from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import pyhier
from pyhier.analysis import predictive
from pyhier.analysis.predictive import draw_clusters, predictive_check
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.shear import ShearLikelihood


def under_the_truth(posterior, simulation, catalog=None):
    """A posterior that knows the population exactly, which takes no fit."""
    draws = {name: np.full((1, 16), value) for name, value in simulation.parameters.items()}
    return replace(posterior, draws=draws, catalog=catalog or simulation.catalog)


def test_draws_follow_the_skewed_posterior_on_a_grid(posterior):
    rows = np.arange(4)
    draws = draw_clusters(posterior, rows, 8192)
    mu, sigma = posterior.population(64)
    grid = np.stack(np.meshgrid(np.linspace(26, 38, 241), np.linspace(-4, 5, 121), indexing="ij"), -1)
    points = grid.reshape(-1, 2)
    likelihood = ShearLikelihood.from_catalog(posterior.catalog.select(rows), posterior.config)
    shear_weights = likelihood.log_prob(Haloes.of(*torch.tensor(points.T)[..., None]))[0].T.softmax(1).numpy()
    for row in rows:
        x = np.c_[points, np.full(len(points), np.log1p(posterior.catalog.z_lens[row]))]
        weights = np.array([stats.multivariate_normal(m, s).pdf(x) for m, s in zip(mu, sigma, strict=True)])
        weights *= shear_weights[row]
        below = (weights / weights.sum(1, keepdims=True)).mean(0).reshape(241, 121).sum(1).cumsum()
        edges = grid[:, 0, 0] + 0.025
        assert np.abs((draws.ln_mass[row, :, None] < edges).mean(0) - below).max() < 0.03


@pytest.mark.parametrize(
    "survey", [{"preset": "xxl"}, {"preset": "toy"}, {"preset": "lsst", "z_lens_err": 0.02}], ids=str
)
def test_residuals_about_a_draw_are_standard_normal(posterior, survey):
    simulation = pyhier.simulate(n=600, seed=5, **survey)
    check = predictive_check(under_the_truth(posterior, simulation))
    assert check.passed, check
    assert stats.kstest(check.residuals[:, 0], "norm").pvalue > 0.002
    assert stats.kstest(check.cluster_p_values[:, 0], "uniform").pvalue > 0.002


@pytest.mark.parametrize(("factor", "words"), [(0.8, "too small"), (1.25, "too large")])
def test_wrong_error_bars_fail_but_the_fit_stays_trusted(fit_columns, factor, words):
    columns = pyhier.simulate("xxl", seed=4).columns
    posterior = fit_columns(columns | {"gt_err": factor * columns["gt_err"]})
    scatter = predictive_check(posterior).findings["scatter"]
    assert posterior.trusted
    assert not scatter.passed
    assert words in scatter.meaning


def test_a_hollow_core_fails_the_test_of_shape(fit_columns):
    simulation = pyhier.simulate("lsst", 300, seed=6)
    columns = simulation.columns
    stack = columns["gt"].reshape(-1, 8).mean(0)
    hollow = columns["gt"] - np.tile(stack * (np.arange(8) == 0), 300)
    check = predictive_check(fit_columns(columns | {"gt": hollow}))
    assert not check.findings["shape"].passed
    assert check.excess[0] < -3 * check.excess_error[0]


def test_correlated_noise_passes_only_with_its_covariance(posterior):
    simulation, rng = pyhier.simulate("lsst", 150, seed=7), np.random.default_rng(7)
    catalog = simulation.catalog
    common = 0.02 * rng.standard_normal((150, 1))
    covariance = catalog.error[:, :, None] ** 2 * np.eye(8) + 0.02**2
    ignored = replace(catalog, signal=catalog.signal + common)
    known = replace(ignored, covariance=covariance, error=np.hypot(catalog.error, 0.02))
    assert predictive_check(under_the_truth(posterior, simulation, known)).passed
    assert not predictive_check(under_the_truth(posterior, simulation, ignored)).passed


def test_an_outlier_is_found_outside_the_sample(survey, monkeypatch):
    monkeypatch.setattr(predictive, "_MOST_BINS", 320)
    check = predictive_check(survey)
    assert len(check.rows) == 40
    assert 123 not in check.rows
    assert check.worst.rows[0] == 123
    assert [name for name, finding in check.findings.items() if not finding.passed] == ["outliers"]


def test_padding_counts_for_nothing_and_calls_agree(posterior):
    state = torch.get_rng_state()
    check = predictive_check(posterior)
    assert len(check.residuals) == posterior.catalog.n_bins == check.worst.bins.sum()
    assert check.findings == predictive_check(posterior).findings
    assert torch.equal(state, torch.get_rng_state())


def test_the_thrifty_check_of_miscentred_clusters_is_still_calibrated(posterior):
    config = {"effects": {"miscentring": {"fraction": 0.4, "scale_mpc": 0.3}}}
    simulation = pyhier.simulate("lsst", 400, seed=5, config=config)
    offset = replace(posterior, config=pyhier.load_config(posterior.config, **config))
    check = predictive_check(under_the_truth(offset, simulation))
    assert check.passed and check.residuals.shape[1] == 8
    assert stats.kstest(check.residuals[:, 0], "norm").pvalue > 0.002
    assert stats.kstest(check.cluster_p_values[:, 0], "uniform").pvalue > 0.002
