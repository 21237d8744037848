import json
from pathlib import Path

import mocks
import numpy as np
import pytest
import torch
from scipy import stats

import pyhier
from pyhier import cli
from pyhier.catalog import read_table
from pyhier.lensing.literature import colossus_cosmology
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.marginal.clusters import Clusters
from pyhier.population.population import Population
from pyhier.population.resolve import resolve_model
from pyhier.simulation.presets import PRESETS, survey

ROOT = Path(__file__).parents[2]
RICHNESS = {"normalisation": 45, "mass_slope": 0.8, "redshift_slope": -1, "scatter": 0.25, "error": 0.15}


@pytest.mark.parametrize("preset", PRESETS)
def test_the_truth_describes_the_sample_and_the_noise_its_errors(preset):
    mock = pyhier.simulate(preset, 20_000, seed=1)
    x = np.array([mock.clusters[name] for name in ("lnM", "lnc", "ln1pz")])
    mu, tau, rho = np.reshape(list(mock.parameters.values()), (3, 3))
    error = 3.5 / np.sqrt(20_000)
    assert x[2].min() > 0
    np.testing.assert_allclose((x.mean(1) - mu) / tau, 0, atol=error)
    np.testing.assert_allclose(x.std(1) / tau, 1, atol=error)
    np.testing.assert_allclose(np.corrcoef(x)[np.triu_indices(3, 1)], rho, atol=error)
    likelihood = ShearLikelihood.from_catalog(mock.catalog, pyhier.Config())
    chi_square = -2 * likelihood.log_prob(Haloes.of(*torch.tensor(x[:2])))
    assert float(chi_square.mean()) == pytest.approx(8, abs=4 * error)


def test_a_deep_cut_in_redshift_changes_the_recorded_truth():
    mock = pyhier.simulate("xxl", 50_000, mu=(33, 1, 0.1), tau=(1, 0.4, 0.1), rho=(0, 0.6, 0), bins=1)
    assert mock.parameters["mu_lnM"] > 33.15
    assert mock.parameters["mu_lnM"] == pytest.approx(mock.clusters["lnM"].mean(), abs=0.015)


@pytest.mark.parametrize("name", ["mock.csv", "mock.v2.csv.gz", "mock.ecsv", "mock.fits", "mock.parquet"])
def test_files_hold_the_catalogue_and_the_truth(name, tmp_path):
    mock = pyhier.simulate("xxl", 12, seed=2)
    catalog, clusters, parameters = mock.write(tmp_path / name)
    np.testing.assert_allclose(pyhier.read_catalog(catalog).signal, mock.catalog.signal, rtol=1e-6)
    np.testing.assert_allclose(read_table(clusters)["lnM"], mock.clusters["lnM"])
    assert json.loads(parameters.read_text())["parameters"] == mock.parameters
    assert mock.write(tmp_path / name)[0] == catalog


def test_a_file_that_is_no_simulation_is_not_replaced(tmp_path):
    (tmp_path / "real.csv").write_text("precious")
    with pytest.raises(pyhier.InputError, match="not a simulation"):
        pyhier.simulate().write(tmp_path / "real.csv")
    assert (tmp_path / "real.csv").read_text() == "precious"


@pytest.mark.parametrize(
    "changes", [{"preset": "des"}, {"n": 0}, {"n": 10**9}, {"rho": (0.9, 0.9, -0.9)}, {"colour": 1}]
)
def test_impossible_surveys_are_refused(changes):
    with pytest.raises(pyhier.InputError):
        pyhier.simulate(**changes)


@pytest.mark.parametrize("preset", PRESETS)
def test_each_presets_config_states_its_numbers(preset):
    config = pyhier.load_config(ROOT / "configs" / f"{preset}.toml")
    stated = survey(**config.simulate)
    for name in set(config.simulate) - {"preset", "edges"}:
        assert getattr(stated, name) == pytest.approx(getattr(PRESETS[preset], name), rel=1e-4)


def test_the_plain_simulation_of_a_seed_is_fixed():
    mock = pyhier.simulate("euclid", seed=3, z_lens_err=0.02)
    assert list(mock.clusters) == ["cluster_id", "lnM", "lnc", "ln1pz"]
    np.testing.assert_allclose(mock.columns["gt"][[0, -1]], [0.1046092, -0.005078303], rtol=1e-5)


def profiles(mock, name="gt"):
    return mock.columns[name].reshape(len(mock.clusters["lnM"]), -1).astype(float)


def test_all_effects_together_match_brute_force():
    effects = {
        "calibration": {"shear_bias": {"mean": 0, "sd": 0.1}, "distance_bias": 0.03},
        "boost": {"amplitude": {"mean": 0.08, "sd": 0.02}},
        "miscentring": {"fraction": 0.5, "scale_mpc": 0.2},
        "lensing_mass": {"bias": 0.9, "scatter": 0.2},
    }
    mock = pyhier.simulate(
        "euclid", 40, config={"effects": effects, "model": {"mass_definition": "500c"}}, mu=(32, 0.9, 0.44),
        edges=True, shape_noise=1e-9, surveys={"B": 1, "A": 3}, truth={"calibration_shear_bias_B": -0.1},
    )  # fmt: skip
    true, bins = mock.clusters, mocks.survey.Bins((0.2, 3.0), 8, averaged=True)
    expected, _ = mocks.survey.reduced_shear(
        bins, true["lnM_lens"], true["lnc"], np.expm1(true["ln1pz"]),
        overdensity=500, distance_bias=0.03, offset=true["offset_mpc"],
    )  # fmt: skip
    second = mock.columns["survey"][::8, None] == "B"
    expected *= (1 - 0.1 * second) / bins.mean(1 + 0.08 / bins.rings)
    error = np.abs(profiles(mock) - expected).max(1) / expected.max(1)
    assert second.sum() == 10
    assert error[true["offset_mpc"] == 0].max() < 1e-3
    assert np.median(error[true["offset_mpc"] > 0]) < 0.005
    assert error.max() < 0.06  # an annulus through the halo's own centre holds a cusp
    shared = {"calibration_shear_bias_A": 0, "calibration_shear_bias_B": -0.1, "boost_amplitude": 0.08}
    assert dict(list(mock.parameters.items())[9:]) == shared


def test_offsets_and_lensing_masses_follow_the_truth_and_not_the_prior():
    effects = {
        "miscentring": {"fraction": {"mean": 0.25, "sd": 0.1}, "scale_mpc": {"mean": 0.1, "sd": 0.01}},
        "lensing_mass": {"bias": 0.8, "scatter": {"mean": 0.3, "sd": 0.1}, "mass_slope": 0.1},
    }
    truth = {"miscentring_fraction": 0.6, "miscentring_scale_mpc": 0.3}
    true = pyhier.simulate("lsst", 20_000, config={"effects": effects}, truth=truth, bins=1).clusters
    offsets = true["offset_mpc"][true["offset_mpc"] > 0]
    assert len(offsets) / 20_000 == pytest.approx(0.6, abs=0.012)
    assert stats.kstest(offsets, stats.gamma(2, scale=0.3).cdf).pvalue > 1e-3
    excess = true["lnM_lens"] - true["lnM"] - 0.1 * (true["lnM"] - np.log(3e14))
    assert stats.kstest(excess, stats.norm(np.log(0.8), 0.3).cdf).pvalue > 1e-3


def test_structure_adds_correlated_noise(tmp_path):
    effects = {"large_scale_structure": {"table": mocks.structure.write_spectrum(tmp_path)}}
    faint = {"mu": (22, 1, 0.3), "tau": (0, 0, 0), "shape_noise": 1e-9, "bins": 4}
    mock = pyhier.simulate("euclid", 4000, config={"effects": effects}, **faint)
    expected = mocks.structure.covariance(np.geomspace(0.2, 3, 5) / mocks.halo.distance(np.expm1(0.3)))
    whitened = np.linalg.solve(np.linalg.cholesky(expected), profiles(mock).T)
    np.testing.assert_allclose(np.cov(whitened), np.eye(4), atol=0.08)
    assert "radius_min_mpc" in mock.columns


def test_a_users_effect_is_applied():
    class Tilt(pyhier.Effect, frozen=True, kw_only=True):
        name = "simulated_tilt"
        power: float | pyhier.Prior

        def response(self, radius, z, values):
            return radius ** values["power"]

    config = {"effects": {"simulated_tilt": {"power": {"mean": 0.5, "sd": 1}}}}
    plain, tilted = (pyhier.simulate(shape_noise=1e-9, config=each) for each in (None, config))
    np.testing.assert_allclose(
        profiles(tilted), profiles(plain) * profiles(plain, "radius_mpc") ** 0.5, rtol=1e-3
    )


def test_the_truth_describes_a_mixture_and_its_observables():
    mixture = {"weights": [7, 3], "offsets": [0, 1], "widths": [0.3, 0.5]}
    observables = {"L": RICHNESS | {"normalisation": 1e44, "missing": 0.2}}
    mock = pyhier.simulate("lsst", 40_000, bins=1, mixture=mixture, observables=observables)
    true, named = mock.clusters, mock.parameters
    for name in "lnM", "lnc", "lnL":
        assert (true[name].mean(), true[name].std()) == pytest.approx(
            (named[f"mu_{name}"], named[f"tau_{name}"]), abs=0.01
        )
        assert np.corrcoef(true["ln1pz"], true[name])[0, 1] == pytest.approx(
            named.get(f"rho_{name}_ln1pz", named["rho_ln1pz_lnL"]), abs=0.02
        )
    rest = true["lnM"] - np.polyval(np.polyfit(true["ln1pz"], true["lnM"], 1), true["ln1pz"])
    weight, offset, width = (
        [named[f"mixture_{kind}_{k}"] for k in (1, 2)] for kind in ("weight", "offset", "width")
    )
    assert weight == pytest.approx([0.7, 0.3])
    assert stats.kstest(rest, lambda x: stats.norm.cdf(x[:, None], offset, width) @ weight).pvalue > 1e-3
    noise = mock.catalog.observed[:, 0] - true["lnL"]
    assert (np.isnan(noise).mean(), np.nanstd(noise)) == pytest.approx((0.2, 0.15), abs=0.003)


@pytest.mark.parametrize("shape", ["gaussian", "mass_function"])
def test_a_selection_keeps_what_rejection_would(shape):
    from colossus.lss.mass_function import massFunction

    rng, count, z = np.random.default_rng(0), 400_000, np.expm1(0.3)
    selection = {"observable": "N", "threshold": [30, 60], "redshifts": [0, 2 * z], "width": 0.1}
    mock = pyhier.simulate(
        "lsst", 5000, config={"selection": selection, "population": {"shape": shape}}, bins=1,
        mu=(33, 1.3, 0.3), tau=(0.6, 0.3, 0), rho=(0, 0, 0), observables={"N": RICHNESS},
    )  # fmt: skip
    ln_mass = rng.normal(33, 0.6, count)
    if shape == "mass_function":
        grid = np.linspace(31.2, 36, 2000)
        with colossus_cosmology(pyhier.Cosmology()):
            density = massFunction(0.7 * np.exp(grid), z, q_out="dndlnM", mdef="200c", model="tinker08")
        ln_mass = rng.choice(grid, count, p=density / density.sum())
    true = np.log(45) + 0.8 * (ln_mass - np.log(3e14)) - (0.3 - np.log(1.5)) + rng.normal(0, 0.25, count)
    measured = true + rng.normal(0, 0.15, count)
    kept = rng.random(count) < stats.norm.cdf(measured, np.log(30 * 60) / 2, 0.1)
    ours = mock.clusters["lnM"], mock.clusters["lnN"], np.log(mock.columns["N"])
    for values, expected in zip(ours, (ln_mass, true, measured), strict=True):
        assert stats.ks_2samp(values, expected[kept]).pvalue > 1e-3
    assert mock.parameters.get("mu_lnM") == (33 if shape == "gaussian" else None)
    assert mock.parameters["slope_lnN_lnM"] == 0.8


def test_a_held_concentration_scatters_about_the_published_one():
    mock = pyhier.simulate("lsst", 5000, config={"population": {"concentration": "duffy08"}}, bins=1)
    true = mock.clusters
    excess = true["lnc"] - np.log(5.71) + 0.084 * (true["lnM"] - np.log(2e12 / 0.7)) + 0.47 * true["ln1pz"]
    assert stats.kstest(excess, stats.norm(0, mock.parameters["scatter_lnc"]).cdf).pvalue > 1e-3
    assert "mu_lnc" not in mock.parameters


BOOST = {"effects": {"boost": {"amplitude": {"mean": 0.1, "sd": 0.02}}}}
CUT = {"selection": {"observable": "N", "threshold": 20}}


@pytest.mark.parametrize(
    ("config", "changes", "words"),
    [
        (BOOST, {"truth": {"boost_slope": 1}}, "free parameters are: boost_amplitude"),
        (BOOST, {"truth": {"boost_amplitude": -1}}, "between 0 and 10"),
        (CUT, {}, "simulate.observables.N"),
        (CUT, {"observables": {"N": RICHNESS | {"missing": 0.1}}}, "can be missing"),
        (CUT, {"observables": {"N": {"normalisation": 1e-9}}}, "absurd masses"),
        ({"population": {"shape": "mass_function"}}, {}, "needs a .selection."),
        (None, {"observables": {"M": RICHNESS}}, "cannot be named"),
        (None, {"mixture": {"weights": [1, 1], "offsets": [1, 0], "widths": [1, 1]}}, "rising offsets"),
    ],
)
def test_impossible_models_are_refused(config, changes, words):
    with pytest.raises(pyhier.InputError, match=words):
        pyhier.simulate(config=config, **changes)


def test_the_command_simulates_a_survey_config_with_its_richness(tmp_path, capsys):
    path = ROOT / "configs" / "euclid-richness.toml"
    assert pyhier.load_config(path).effects == pyhier.load_config(path.with_name("euclid.toml")).effects
    assert cli.run(["simulate", "--config", str(path), "-n", "50", "--out", str(tmp_path / "mock.csv")]) == 0
    said = "lensing_mass. Observables: richness. Selection: measured richness above 20."
    assert said in capsys.readouterr().out
    catalog = pyhier.read_catalog(tmp_path / "mock.csv", path)
    assert (len(catalog), catalog.radius_min.shape) == (50, (50, 8))
    assert catalog.observed.min() > np.log(20)
    config = resolve_model(catalog, pyhier.load_config(path), True)
    clusters = Clusters.from_catalog(catalog, config)
    fitted = Population(config, clusters.components, clusters.shear.nuisance).names
    recorded = json.loads((tmp_path / "mock.truth.json").read_text())["parameters"]
    assert set(recorded) == set(fitted) - {"norm_lnrichness"}  # the catalogue decides its pivots
