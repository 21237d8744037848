"""Simulated observables: their noise, limits, selection and correlations, and the truth that is recorded."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import pyhier
from pyhier.lensing.literature import ln_mass_function
from pyhier.marginal.clusters import Clusters
from pyhier.population.population import Population
from pyhier.population.resolve import resolve_model

CONFIGS = Path(__file__).parents[2] / "configs"
ONE_REDSHIFT = {"bins": 1, "mu": (33, 1.3, 0.3), "tau": (0.6, 0.3, 0), "rho": (0, 0, 0)}
LAW = {"normalisation": 8, "mass_slope": 0.8, "scatter": 0.3}


def measure(noise, true, error, rng):
    if noise == "lognormal":
        return true * rng.lognormal(0, error, len(true))
    if noise == "sz":
        return np.where(true > 2, rng.normal(np.sqrt(true**2 + 3), error), np.nan)
    return rng.normal(rng.poisson(true) if noise == "poisson" else true, error)


def simulate(noise, error, n, law, **config):
    law = LAW | {"error" if noise == "lognormal" else "linear_error": error} | law
    config["observables"] = {"N": {"noise": noise}}
    return pyhier.simulate("lsst", n, config=config, observables={"N": law}, **ONE_REDSHIFT)


@pytest.mark.parametrize(("noise", "error"), [("lognormal", 0.2), ("normal", 4), ("poisson", 0), ("sz", 1)])
def test_noise_depths_and_limits(noise, error, tmp_path):
    mock = simulate(noise, error, 8000, {"depth": (0.5, 2), "upper_limit": 4, "lower_limit": 12})
    catalog = pyhier.read_catalog(mock.write(tmp_path / "mock.csv")[0], {"noise": {"N": noise}})
    value, sigma, upper, lower, depth = (
        catalog.column(field, "N") for field in ("measured", "measured_err", "upper", "lower", "depth")
    )
    ours = np.nansum([value, upper - 1, lower], axis=0)
    expected = measure(noise, np.exp(mock.clusters["lnN"]) * depth, error, np.random.default_rng(5))
    assert stats.ks_2samp(ours, np.where(expected >= 4, expected.clip(max=12), 3)).pvalue > 1e-3
    assert np.corrcoef(ours, depth)[0, 1] > 0.3
    scale = np.nansum([value, upper, lower], axis=0) if noise == "lognormal" else 1
    np.testing.assert_allclose(sigma, error * scale)


@pytest.mark.parametrize(
    ("noise", "error", "width", "threshold", "shape"),
    [
        ("lognormal", 0.2, 0, (6, 12), "gaussian"),
        ("normal", 4, 0, (6, 12), "gaussian"),
        ("normal", 2, 0.2, 12, "gaussian"),
        ("poisson", 0, 0, 9, "gaussian"),
        ("poisson", 0, 0.2, 9, "gaussian"),
        ("poisson", 0, 0, (9, 14), "mass_function"),
        ("poisson", 1.5, 0.1, (9, 14), "gaussian"),
        ("sz", 1, 0, 4.5, "mass_function"),
    ],
)
def test_a_selection_keeps_what_rejection_would(noise, error, width, threshold, shape):
    own = isinstance(threshold, tuple)
    selection = {"observable": "N", "width": width} | ({} if own else {"threshold": threshold})
    law = {"depth": (0.8, 1.3)} | ({"threshold": threshold} if own else {})
    mock = simulate(noise, error, 5000, law, selection=selection, population={"shape": shape})
    depth, least = mock.columns["N_depth"], mock.columns.get("N_threshold", np.full(5000, np.max(threshold)))
    assert width or (mock.columns["N"] >= least).all()

    rng, grid = np.random.default_rng(0), np.linspace(30.5 if noise == "poisson" else 31, 36.5, 1200)
    density = stats.norm.pdf(grid, 33, 0.6)
    if shape == "mass_function":
        density = np.exp(ln_mass_function("tinker08", grid, np.array([0.3]), pyhier.Cosmology(), "200c")[0])
    kept, waiting = np.zeros((3, 5000)), np.arange(5000)
    while len(waiting):  # each cluster keeps its depth and threshold, and tries haloes until one passes
        rows = waiting.repeat(200_000 // len(waiting))
        ln_mass = np.interp(rng.random(len(rows)), density.cumsum() / density.sum(), grid)
        ln_true = np.log(8) + 0.8 * (ln_mass - np.log(3e14)) + rng.normal(0, 0.3, len(rows))
        measured = measure(noise, np.exp(ln_true) * depth[rows], error, rng)
        passed = measured >= least[rows] * rng.lognormal(0, width, len(rows))
        kept[:, rows[passed]] = np.array([ln_mass, ln_true, measured])[:, passed]
        waiting = np.setdiff1d(waiting, rows[passed])

    def compared(ln_mass, ln_true, measured):
        return (
            ln_mass,
            ln_true - 0.8 * ln_mass,
            measured,
            measured - np.exp(ln_true) * depth,
            measured / least,
        )

    ours = compared(mock.clusters["lnM"], mock.clusters["lnN"], mock.columns["N"])
    for values, expected in zip(ours, compared(*kept), strict=True):
        assert stats.ks_2samp(values, expected).pvalue > 1e-3


def correlated(**config):
    lensing = {"scatter": 0.2, "correlation": {"N": {"mean": 0.1, "sd": 0.2}, "c": 0.3}}
    tables = {"T": {"correlation": {"N": 0.4}}, "N": {"correlation": {"c": {"mean": -0.3, "sd": 0.1}}}}
    config |= {"effects": {"lensing_mass": lensing}, "observables": tables}
    truth = {"lensing_mass_correlation_N": 0.5, "corr_lnc_lnT": 0.2}
    mock = pyhier.simulate(
        "lsst", 20_000, config=config, bins=1, observables={"N": LAW, "T": LAW}, truth=truth
    )
    true = mock.clusters
    median = np.log(8) + 0.8 * (true["lnM"] - np.log(3e14))
    return (
        mock,
        (true["lnN"] - median) / 0.3,
        (true["lnT"] - median) / 0.3,
        (true["lnM_lens"] - true["lnM"]) / 0.2,
    )


def test_residuals_have_their_correlations_and_the_truth_describes_them():
    pivots = {"pivot_mass": 1e14, "pivot_redshift": 0.3}
    mock, *residuals = correlated(population=pivots, concentration={})
    true, named = mock.clusters, mock.parameters
    by_mass, by_redshift = true["lnM"] - np.log(1e14), true["ln1pz"] - np.log(1.3)
    for name in "lnc", "lnT":
        plane = named[f"slope_{name}_lnM"] * by_mass + named[f"slope_{name}_ln1pz"] * by_redshift
        residuals.append((true[name] - named[f"norm_{name}"] - plane) / named[f"scatter_{name}"])
    np.testing.assert_allclose(residuals.pop(), residuals[1], atol=1e-9)
    expected = [[1, 0.4, 0.5, -0.3], [0.4, 1, 0, 0.2], [0.5, 0, 1, 0.3], [-0.3, 0.2, 0.3, 1]]
    np.testing.assert_allclose(np.cov(residuals), expected, atol=0.04)  # 4 sd of a variance
    np.testing.assert_allclose(np.mean(residuals, axis=1), 0, atol=0.03)
    for a, b in ("lnc", "lnN"), ("lnT", "lnN"):
        assert np.corrcoef(true[a], true[b])[0, 1] == pytest.approx(named[f"rho_{a}_{b}"], abs=0.02)
    assert {name: x for name, x in named.items() if "corr" in name} == {
        "corr_lnc_lnT": 0.2,
        "corr_lnc_lnN": -0.3,
        "lensing_mass_correlation_N": 0.5,
    }


def test_a_selection_lifts_the_residuals_that_are_correlated_with_its_own():
    mock, own, *others = correlated(
        population={"shape": "mass_function"}, selection={"observable": "N", "threshold": 5}
    )
    assert own.mean() > 0.5 and not any(name.startswith("norm_") for name in mock.parameters)
    for residual, correlation in zip(others, (0.4, 0.5), strict=True):
        rest = (residual - correlation * own) / np.sqrt(1 - correlation**2)
        assert stats.kstest(rest, "norm").pvalue > 1e-3


@pytest.mark.parametrize("survey", ["euclid", "lsst"])
def test_the_survey_model_records_every_parameter_of_its_fit(survey):
    config = pyhier.load_config(CONFIGS / f"{survey}-survey.toml")
    mock = pyhier.simulate(n=60, config=config)
    assert config.simulate["preset"] == survey and mock.parameters["norm_lnrichness"] == np.log(45)
    config = resolve_model(mock.catalog, config, True)
    clusters = Clusters.from_catalog(mock.catalog, config)
    population = Population(config, clusters.components, clusters.shear.nuisance)
    assert set(mock.parameters) == set(population.names)
    truth = {name: torch.tensor([x], dtype=torch.float64) for name, x in mock.parameters.items()}
    assert population.log_prior(population.unconstrain(population.sites_of_reported(truth))).isfinite()


NORMAL = {"observables": {"N": {"noise": "normal"}}}
CUT = {"selection": {"observable": "N"}}


def lensing(**correlation):
    return {"effects": {"lensing_mass": {"scatter": 0.2, "correlation": correlation}}}


@pytest.mark.parametrize(
    ("config", "law", "words"),
    [
        (None, {"linear_error": 1}, 'set noise = "normal"'),
        (NORMAL, {}, "needs a linear_error"),
        (NORMAL, {"error": 0.1}, "in place of error"),
        (None, {"threshold": (1, 2)}, r"in \[selection\]"),
        (CUT, {}, "give a threshold"),
        (CUT, {"threshold": (1, 2), "upper_limit": 3}, "missing or a limit"),
        (None, {"upper_limit": 3, "lower_limit": 2}, "must be larger"),
        (lensing(T=0.3), {}, r"simulate.observables.T"),
        (lensing(N=0.8, c=0.8), {}, "all these correlations"),
    ],
)
def test_impossible_models_are_refused(config, law, words):
    with pytest.raises(pyhier.InputError, match=words):
        pyhier.simulate(config=config, observables={"N": LAW | law})
