"""Whole fits, against reference posteriors, known truths and each other."""

import json

import numpy as np
import pyro
import pytest
import torch
from scipy import stats

import pyhier
from pyhier.inference import nuts, sampled
from pyhier.marginal import likelihood, series

REFERENCES = {
    "xxl": ("xxl/profiles.csv", "xxl/reference.json"),
    "toy": ("toy/profiles.csv", "toy/reference.json"),
    "megacam": ("megacam/profiles.csv", "megacam/reference.json"),
    "1k": ("survey/profiles_1k.csv", "survey/reference_1k.json"),
    "10k": ("survey/profiles_10k.csv.gz", "survey/reference_10k.json"),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_reference_posteriors(name, data, device, assert_agrees):
    catalog, reference = (data / path for path in REFERENCES[name])
    reference = json.loads(reference.read_text())
    posterior = pyhier.fit(catalog, ess=4000, device=device)
    assert_agrees(posterior, reference["parameters"])
    assert min(parameter.ess for parameter in posterior.parameters.values()) >= 4000
    for cluster, expected in reference.get("clusters", {}).items():
        row = list(posterior.catalog.ids).index(cluster)
        for x in ("lnM", "lnc"):
            sd = expected[f"{x}_sd"]
            assert posterior.clusters[f"{x}_mean"][row] == pytest.approx(expected[f"{x}_mean"], abs=0.1 * sd)
            assert posterior.clusters[f"{x}_sd"][row] == pytest.approx(sd, rel=0.08)


@pytest.mark.parametrize(
    ("n", "changes"),
    [
        (35_000, {}),
        (2000, {"z_lens_err": 0.02}),
        (500, {"tau": (0.6, 0.3, 0.0), "source_density": 50}),
        (300, {"tau": (1.0, 1.0, 0.085), "source_density": 60}),
    ],
)
def test_mocks_are_recovered(n, changes, device):
    mock = pyhier.simulate("euclid", n, seed=5, **changes)
    posterior = pyhier.fit(mock.catalog, device=device)
    assert posterior.trusted
    assert ("ln1pz" in posterior.components) == (mock.parameters["tau_ln1pz"] > 0)
    assert posterior.parameters["mu_lnM"].sd < 0.1
    for name, parameter in posterior.parameters.items():
        assert abs(parameter.mean - mock.parameters[name]) < 3.5 * parameter.sd, name
    inside = (posterior.clusters["M200c_q16"] < np.exp(mock.clusters["lnM"])) & (
        np.exp(mock.clusters["lnM"]) < posterior.clusters["M200c_q84"]
    )
    assert inside.mean() == pytest.approx(0.683, abs=2.5 / np.sqrt(n))


@pytest.mark.parametrize(
    ("n", "changes"), [(100, {"source_density": 0.6}), (500, {"tau": (0.02, 0.3, 0.085)})]
)
def test_far_draws_cannot_take_the_weight_from_a_wide_posterior(n, changes, monkeypatch, assert_agrees):
    catalog = pyhier.simulate("euclid", n, seed=104 if n == 100 else 111, **changes).catalog
    posterior = pyhier.fit(catalog, ess=4000)
    monkeypatch.setattr(series, "worthwhile", lambda *_: False)
    assert_agrees(posterior, pyhier.fit(catalog, ess=4000, seed=1))


def test_short_chains_of_sampled_clusters_give_a_result_that_is_not_trusted(monkeypatch):
    """`scripts/sampled_check.py` compares long ones with the integrated fit."""
    catalog = pyhier.simulate("euclid", 4, seed=3, z_lens_err=0.04, mu=(34.0, 1.1, 0.35)).catalog
    monkeypatch.setattr(nuts, "_MOST_DRAWS_PER_ESS", 0)  # one block
    monkeypatch.setattr(nuts, "_FIRST_BLOCK", 10)
    monkeypatch.setattr(sampled, "_SCHEDULE", sampled._SCHEDULE._replace(most_steps=20))
    short = {"chains": 2, "warmup": 20, "max_tree_depth": 2, "target_accept": 0.8}
    posterior = pyhier.fit(catalog, latents="sampled", method="nuts", ess=100, nuts=short, compile=False)
    assert posterior.draws["mu_lnM"].shape == (2, 10) and (posterior.clusters["lnM_sd"] > 0).sum() == 4
    assert not posterior.trusted and not posterior.checks["ess"].passed


def test_a_gaussian_guide_on_faint_clusters_is_not_trusted():
    posterior = pyhier.fit(pyhier.simulate("xxl", 60).catalog, latents="sampled")
    assert not posterior.trusted
    assert posterior.checks["elbo_converged"].passed
    assert "--latents integrated" in posterior.advice[0]


def test_a_rule_that_cannot_be_refined_is_not_trusted(monkeypatch):
    monkeypatch.setattr(likelihood, "BUDGET", 0)
    monkeypatch.setattr(likelihood, "_BUDGET_PASSES", 0)
    posterior = pyhier.fit(
        pyhier.simulate("xxl", 30, seed=2).catalog, quadrature={"tolerance": 0.001}, ess=200
    )
    assert [name for name, check in posterior.checks.items() if not check.passed] == ["quadrature_error"]
    assert not posterior.trusted and "within the budget" in posterior.advice[0]


def test_every_prior_can_be_set():
    """One cluster of no signal to speak of leaves the lensing components at their priors."""
    mock = pyhier.simulate("xxl", 1, source_density=0.1, mu=(28, 1, 0.25), tau=(0.1, 0.1, 0.01))
    priors = {"lkj_concentration": 3, "lnM": {"mu_mean": 28, "mu_sd": 0.3, "tau_shape": 9, "tau_rate": 30}}
    posterior = pyhier.fit(mock.catalog, priors=priors | {"lnc": {"mu_mean": 1.5}}, ess=8000)
    expected = {
        "mu_lnM": stats.norm(28, 0.3),
        "tau_lnM": stats.gamma(9, scale=1 / 30),
        "mu_lnc": stats.norm(1.5, 1),
        "rho_lnM_lnc": stats.beta(3, 3, loc=-1, scale=2),
    }
    for name, prior in expected.items():
        parameter = posterior.parameters[name]
        got = parameter.mean, parameter.sd, parameter.q16, parameter.q84
        assert got == pytest.approx(
            (prior.mean(), prior.std(), *prior.ppf([0.1587, 0.8413])), abs=0.07 * prior.std()
        )
    assert any("prior dominates" in note for note in posterior.notes)


def test_the_seed_alone_sets_the_result_and_no_global_state_changes():
    catalog = pyhier.simulate("xxl", 10).catalog
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    first = pyhier.fit(catalog, seed=7, ess=200)
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == threads
    assert not list(pyro.get_param_store().keys())
    torch.rand(3)
    with torch.no_grad():
        again = pyhier.fit(catalog, seed=7, ess=200)
    assert again.parameters == first.parameters
    np.testing.assert_array_equal(again.clusters["lnM_mean"], first.clusters["lnM_mean"])
    assert pyhier.fit(catalog, seed=8, ess=200).parameters != first.parameters


FALSE_PEAKS = {
    166: {
        "n": 222,
        "mu": (32.4931340077851, 1.3425884930853216, 0.4524181304995849),
        "tau": (0.26229950464536417, 0.17193739741328026, 0.07353920411763805),
        "rho": (0.038318917843752166, 0.0014837760501262842, 0.4331897808224543),
        "source_density": 3.880017829854625,
        "bins": 6,
    },
    190: {
        "n": 84,
        "mu": (32.838673019811175, 2.13770310968008, 0.5102352551534307),
        "tau": (0.2066479827800993, 0.24891220476703926, 0.05457864688089243),
        "rho": (0.10182002626791223, -0.23260370458541824, -0.20171275138395817),
        "source_density": 2.76864547495828,
        "bins": 5,
    },
}


@pytest.mark.parametrize("seed", FALSE_PEAKS)
def test_false_peaks_far_outside_the_posterior_take_no_weight(seed):
    """In one of these a series can have such a peak, and in the other the edge of a table."""
    catalog = pyhier.simulate("euclid", seed=seed, z_source=2.5, **FALSE_PEAKS[seed]).catalog
    priors = {
        "lnM": {"mu_mean": 33.0, "mu_sd": 0.7},
        "lnc": {"mu_mean": 1.2, "mu_sd": 0.4, "tau_rate": 4.0},
        "ln1pz": {"mu_mean": 0.5, "mu_sd": 0.03, "tau_shape": 20.0, "tau_rate": 300.0},
    }
    settings = {"seed": 166} if seed == 166 else {"seed": 1, "ess": 4000}
    posterior = pyhier.fit(catalog, priors=priors, **settings)
    assert posterior.trusted and posterior.parameters["tau_lnc"].mean < 1
