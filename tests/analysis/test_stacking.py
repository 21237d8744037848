import dataclasses

import numpy as np
import pytest
from scipy import stats

import pyhier
from pyhier import analysis


def test_shrinkage_against_a_grid(snapshot_fit, brute):
    ids = snapshot_fit.catalog.ids[[5, 2]]
    found = analysis.shrink(snapshot_fit, [4.0, 0.1, 0.0], ids)
    mu, sigma = (draws.mean(0) for draws in snapshot_fit.population())
    grid = np.stack(np.meshgrid(np.linspace(22, 38, 320), np.linspace(-3, 5, 120)), -1)
    assert found.index.tolist() == [5, 2] and found.resolved.all()
    for i, j in np.ndindex(2, 2):
        scale = np.array([(found.variances[i] / sigma[0, 0]) ** 0.5, 1])
        prior = stats.multivariate_normal(mu, sigma * np.outer(scale, scale)).logpdf(grid)
        log_weights = prior + brute.log_likelihood(
            snapshot_fit.catalog, found.index[j], grid[..., 0], grid[..., 1]
        )
        brute.check(log_weights, grid[..., 0], found.lnM_mean[i, j], found.lnM_sd[i, j])
    assert found.lnM_mean[2] == pytest.approx(mu[0])


def test_shrinkage_narrows_the_masses(fit):
    found = analysis.shrink(fit)
    assert (np.diff(found.lnM_mean.std(1)) < 0).all()
    with pytest.raises(pyhier.InputError, match="no cluster 'Coma'"):
        analysis.shrink(fit, clusters=["Coma"])


def test_one_halo_for_all_against_a_grid(fit, brute):
    found = analysis.stack(fit)
    ln_mass, ln_c = np.meshgrid(np.linspace(31, 34.5, 90), np.linspace(-2, 3, 90))
    log_weights = sum(brute.log_likelihood(fit.catalog, i, ln_mass, ln_c) for i in range(len(fit.catalog)))
    log_weights -= ((ln_mass - 32) ** 2 + (ln_c - 1) ** 2) / 2
    row = found.rows["one of each"]
    brute.check(log_weights, ln_mass, row.lnM_mean, row.lnM_sd, 0.12)
    brute.check(log_weights, ln_c, row.lnc_mean, row.lnc_sd, 0.12)
    assert found.trusted
    assert found.fits["one mass"].clusters["lnM_mean"].std() < 0.02
    assert found.fits["one concentration"].clusters["lnM_mean"].std() > 0.2


def test_a_large_sample_cannot_get_its_scatter_back(fit, brute):
    """It would through the correlations, and here masses grow steeply with redshift."""
    catalog = pyhier.simulate("euclid", 3000, seed=0, rho=(-0.3, 0.7, -0.3)).catalog
    found = analysis.stack(dataclasses.replace(fit, catalog=catalog))
    row, steps = found.rows["one of each"], np.linspace(-5, 5, 15)
    ln_mass, ln_c = np.meshgrid(row.lnM_mean + row.lnM_sd * steps, row.lnc_mean + row.lnc_sd * steps)
    log_weights = sum(brute.log_likelihood(catalog, i, ln_mass, ln_c) for i in range(len(catalog)))
    log_weights -= ((ln_mass - 32) ** 2 + (ln_c - 1) ** 2) / 2
    brute.check(log_weights, ln_mass, row.lnM_mean, row.lnM_sd, 0.1)
    brute.check(log_weights, ln_c, row.lnc_mean, row.lnc_sd, 0.1)
    assert found.trusted
    assert found.fits["one concentration"].parameters["rho_lnM_ln1pz"].mean > 0.6


@pytest.mark.parametrize(("scatter", "low", "high"), [(0.0, -0.02, 0.02), (0.8, 0.1, 0.35)])
def test_a_stack_is_biased_by_scatter_alone(scatter, low, high):
    mock = pyhier.simulate("euclid", 20_000, seed=0, tau=(scatter, 0.0, 0.03), rho=(0, 0, 0))
    halo = analysis.single_fits(analysis.stack_profiles(mock.catalog))
    assert halo.trusted and low < halo["lnM_mean"][0] - 32.5 < high


def test_a_stack_keeps_the_covariance():
    rng, cosmology = np.random.default_rng(0), pyhier.Cosmology()
    catalog = pyhier.simulate("xxl", 5, seed=0).catalog
    covariance = catalog.error[:, :, None] * catalog.error[:, None] * (0.6 + 0.4 * np.eye(8))
    catalog, root = dataclasses.replace(catalog, covariance=covariance), np.linalg.cholesky(covariance)
    noises = (root @ rng.normal(size=(600, 5, 8, 1)))[..., 0]
    stacks = [analysis.stack_profiles(dataclasses.replace(catalog, signal=x), cosmology, 3) for x in noises]
    scale = np.outer(stacks[0].error, stacks[0].error)
    measured = np.cov([stack.signal[0] for stack in stacks], rowvar=False)
    assert measured / scale == pytest.approx(stacks[0].covariance[0] / scale, abs=0.15)
