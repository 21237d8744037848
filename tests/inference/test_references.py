"""Whole fits of samples that are hard to get right, against brute-force posteriors and known truths.

`scripts/references.py` has the cases that take too long for these tests.
"""

import numpy as np
import pytest
from mocks import samples

import pyhier

# A thousand bins are each so narrow that shape noise alone would give |gt| > 2 in a shallower survey.
DEEP = {"source_density": 50.0, "radii": (0.3, 3.0)}


def assert_recovers(posterior, mock):
    assert posterior.trusted, posterior.checks
    for name, parameter in posterior.parameters.items():
        assert abs(parameter.mean - mock.parameters[name]) < 3.5 * parameter.sd, name


def mass_pulls(posterior, mock):
    """Each cluster's error in ln M, in units of its own sd."""
    truth = dict(zip(mock.clusters["cluster_id"], mock.clusters["lnM"], strict=True))
    errors = posterior.clusters["lnM_mean"] - np.array([truth[name] for name in posterior.catalog.ids])
    return errors / posterior.clusters["lnM_sd"]


@pytest.mark.parametrize("name", ["ordinary", "plateau"])
def test_brute_force_references(name, device, assert_agrees):
    mock, reference = samples.reference(name)
    assert_agrees(pyhier.fit(mock.columns, mock.config, ess=4000, device=device), reference)


def test_a_wild_bin_is_fitted_rightly_or_not_trusted(device, assert_agrees):
    mock, reference = samples.reference("wild_bin")
    posterior = pyhier.fit(mock.columns, ess=4000, device=device)
    if posterior.trusted:
        assert_agrees(posterior, reference)


def test_a_selected_sample_with_little_shear_has_a_result(device):
    """With a mixture, a held concentration and a lensing mass, and shear for 19 of its 343 clusters."""
    mock = samples.spt_like()
    posterior = pyhier.fit(mock.columns, mock.config, ess=100, device=device)
    assert set(mock.parameters) <= set(posterior.parameters)
    for name, parameter in posterior.parameters.items():
        assert np.isfinite([parameter.mean, parameter.sd]).all() and parameter.sd > 0, name
    for column in ("lnM_mean", "lnM_sd"):
        assert np.isfinite(posterior.clusters[column]).sum() == 343


def test_one_long_profile_among_many_short_ones(device):
    short, long = samples.plain(2000, seed=1), samples.plain(1, seed=2, bins=1000, **DEEP)
    long.columns["cluster_id"] = np.full(1000, "long")
    columns = {name: np.concatenate([short.columns[name], long.columns[name]]) for name in short.columns}
    posterior = pyhier.fit(columns, device=device)
    assert_recovers(posterior, short)
    row = list(posterior.catalog.ids).index("long")
    mean, sd = (posterior.clusters[column][row] for column in ("lnM_mean", "lnM_sd"))
    assert abs(mean - long.clusters["lnM"][0]) < 3.5 * sd


@pytest.mark.parametrize(("n", "bins"), [(40, 1000), (200, 100)])
def test_every_profile_is_long(n, bins, device):
    mock = samples.plain(n, seed=2, bins=bins, **DEEP)
    posterior = pyhier.fit(mock.columns, device=device)
    assert_recovers(posterior, mock)
    # The rms of n standard normals is 1, with an error of 1 / sqrt(2 n).
    pulls = mass_pulls(posterior, mock)
    assert np.sqrt(np.mean(pulls**2)) == pytest.approx(1, abs=3.5 / np.sqrt(2 * n))
