"""Whole fits with systematics, observables and other shapes, of mocks made by separate code."""

import mocks
import numpy as np
import pytest
import torch

import pyhier
from pyhier.runtime.context import seeded


def assert_recovers(posterior, mock):
    assert posterior.trusted, posterior.checks
    for name, value in mock.parameters.items():
        if parameter := posterior.parameters.get(name):
            assert abs(parameter.mean - value) < 3.5 * parameter.sd, name
    order = np.searchsorted(posterior.clusters["cluster_id"], mock.clusters["cluster_id"])
    pulls = (posterior.clusters["lnM_mean"][order] - mock.clusters["lnM"]) / posterior.clusters["lnM_sd"][
        order
    ]
    assert pulls.std() == pytest.approx(1, abs=0.15)


def test_systematics_are_recovered_and_stored(tmp_path, device):
    names = ["bins", "surveys", "miscentring", "lensing_mass", "structure", "mass_definition"]
    mock = mocks.systematics(names, 1000, seed=1, folder=tmp_path)
    settings = {"ess": 300, "model": {"also_report": ["200c"]}, "device": device}
    pyhier.fit(mock.columns, mock.config, out=tmp_path / "run", report=False, **settings)
    posterior = pyhier.load(tmp_path / "run")
    assert_recovers(posterior, mock)
    assert posterior.shape.passed and posterior.mass_definition == "500c"
    assert any("prior dominates" in note and "lensing_mass_bias" in note for note in posterior.notes)
    clusters, displaced = posterior.clusters, mock.clusters["offset_mpc"] > 0.3
    assert np.all(clusters["M200c_q50"] > 1.2 * clusters["M500c_q50"])
    assert clusters["p_miscentred"].mean() == pytest.approx(
        posterior.parameters["miscentring_fraction"].mean, abs=0.03
    )
    assert clusters["p_miscentred"][displaced].mean() > clusters["p_miscentred"][~displaced].mean() + 0.02
    assert len(posterior.config.effects["large_scale_structure"]["power"]) > 10


@pytest.mark.parametrize("case", ["missing", "smooth_selection", "mass_function"])
def test_populations_are_recovered(case, device):
    mock = mocks.population(case, 3000, seed=2)
    posterior = pyhier.fit(mock.columns, mock.config, ess=300, device=device)
    assert_recovers(posterior, mock)
    assert posterior.parameters["slope_lnrichness_lnM"].sd < 0.1
    assert posterior.shape.passed
    assert ("parent" in posterior.describes) == (case != "missing")


def test_a_wrong_shape_is_named_and_its_shift_is_real():
    mock = mocks.population("mixture", 8000, seed=1)
    posterior = pyhier.fit(mock.columns, {"catalog": mock.config["catalog"]}, ess=300)
    assert posterior.trusted and not posterior.shape.passed
    assert "lnM is skewed" in posterior.shape.text() and "mixture" in posterior.shape.advice
    parameter = posterior.parameters[posterior.shape.parameter]
    assert (mock.parameters[posterior.shape.parameter] - parameter.mean) * posterior.shape.shift > 0


def test_a_cut_that_the_model_lacks_is_named():
    mock = mocks.population("selection", 300, seed=1)
    posterior = pyhier.fit(mock.columns, {"catalog": mock.config["catalog"]}, ess=100)
    assert not posterior.shape.passed and "[selection]" in posterior.shape.advice
    assert f"richness stops at {mock.columns['richness'].min():.4g}" in posterior.shape.text()
    assert "does not describe" in repr(posterior).splitlines()[0]


def test_two_proxies_leave_a_posterior_that_the_guide_can_cover():
    mock = mocks.population("two_observables", 2000, seed=1)
    posterior = pyhier.fit(mock.columns, mock.config, ess=200)
    assert_recovers(posterior, mock)
    assert posterior.work["draws"] < 2500


def test_the_unit_of_an_observable_does_not_matter():
    mock = mocks.population("observable", 25, seed=1)
    scaled = mock.columns | {name: mock.columns[name] * 1e44 for name in ("richness", "richness_err")}
    first, second = (pyhier.fit(columns, mock.config, ess=500) for columns in (mock.columns, scaled))
    for name, parameter in first.parameters.items():
        expected = parameter.mean + np.log(1e44) * (name in ("mu_lnrichness", "norm_lnrichness"))
        assert second.parameters[name].mean == pytest.approx(expected, abs=0.15 * parameter.sd)


@pytest.mark.parametrize("case", ["mixture", "mass_function"])
def test_the_joint_model_integrates_to_the_marginal_one(case):
    """For one cluster of several, the joint density summed over a grid of its values."""
    mock = mocks.population(case, 3, seed=1)
    effects = {"miscentring": {"fraction": {"mean": 0.3, "sd": 0.1}, "scale_mpc": 0.2}}
    catalog = pyhier.read_catalog(mock.columns, mock.config["catalog"]).select(0)
    config = pyhier.load_config(mock.config, effects=effects)
    model = pyhier.JointModel.from_catalog(catalog, config, centered=False)
    target = pyhier.MarginalModel(model.clusters, model.population, 0.02)
    with seeded(0, "test"):
        u = target.laplace.loc + 0.3 * (target.laplace.sample(3) - target.laplace.loc)
    grid = torch.cartesian_prod(*[torch.linspace(-6, 6, 60, dtype=torch.float64)] * 2)
    joint = torch.stack(
        [model.log_density(torch.cat([x.expand(len(grid), -1), grid], 1)).logsumexp(0) for x in u]
    )
    assert (joint - target.log_density(u)).std() < 0.01
