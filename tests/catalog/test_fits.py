"""What was read reaches the likelihood and the fit as it should."""

import numpy as np
import pytest
import torch

import pyhier
from pyhier.catalog import read_catalog
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.simulation import simulate


def value_and_gradient(catalog, cosmology):
    """The log-likelihood of all clusters at one (ln M, ln c), and its gradient."""
    point = torch.tensor([33.0, 1.2], dtype=torch.float64, requires_grad=True)
    likelihood = ShearLikelihood.from_catalog(catalog, pyhier.Config(cosmology=cosmology))
    value = likelihood.log_prob(Haloes.of(*point)).sum()
    return np.r_[value.item(), torch.autograd.grad(value, point)[0].numpy()]


@pytest.mark.parametrize("padding", [np.nan, 1e30])
def test_ragged_clusters_sum_to_the_single_ones(padding, make_columns, cosmology):
    singles = [make_columns(1, bins, seed=bins) for bins in (3, 5, 8)]
    wide = {"cluster_id": ["a", "b", "c"], "z_lens": [single["z_lens"][0] for single in singles]}
    for name in "z_source", "radius_mpc", "gt", "gt_err":
        wide[name] = [np.r_[single[name], [padding] * 5][:8] for single in singles]
    expected = sum(value_and_gradient(read_catalog(single), cosmology) for single in singles)
    np.testing.assert_allclose(value_and_gradient(read_catalog(wide), cosmology), expected)


def test_a_bin_with_sources_in_front_predicts_no_signal(columns, cosmology):
    without = value_and_gradient(
        read_catalog({name: values[1:] for name, values in columns.items()}), cosmology
    )
    columns["z_source"][0] = 0.05
    noise = -((columns["gt"][0] / columns["gt_err"][0]) ** 2) / 2
    np.testing.assert_allclose(
        value_and_gradient(read_catalog(columns), cosmology), np.add(without, [noise, 0, 0])
    )


def test_one_cluster_is_fitted_and_the_prior_dominates(make_columns):
    posterior = pyhier.fit(read_catalog(make_columns(clusters=1)), ess=500)
    assert any("prior dominates" in note for note in posterior.notes)


def test_correlated_noise_is_fitted_with_honest_error_bars():
    rng, exact = np.random.default_rng(0), simulate("euclid", 150, seed=0, shape_noise=1e-7)
    error = np.tile(0.004 / np.sqrt(exact.columns["radius_mpc"][:8]), (150, 1)).astype(float)
    matrices = (0.8 + 0.2 * np.eye(8)) * error[:, :, None] * error[:, None, :]
    noise = np.linalg.cholesky(matrices) @ rng.standard_normal((150, 8, 1))
    table = exact.columns | {"gt": exact.columns["gt"] + noise.ravel(), "gt_err": error.ravel()}

    def scatter(columns):
        posterior = pyhier.fit(read_catalog(columns), ess=500)
        assert posterior.trusted
        offset = np.asarray(posterior.clusters["lnM_mean"]) - exact.clusters["lnM"]
        return np.sqrt(np.mean((offset / np.asarray(posterior.clusters["lnM_sd"])) ** 2))

    assert scatter(table | {"covariance": matrices.reshape(-1, 8)}) == pytest.approx(1, abs=0.2)
    assert scatter(table) > 1.4  # so the test can tell whether the covariance was used
