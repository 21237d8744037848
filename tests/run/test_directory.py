import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray
from astropy.table import Table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pyhier
from pyhier.cli import run
from pyhier.inference import engine
from pyhier.run.store import FORMAT

IDS = ["001", "1", "1.10", "1.1", "Abell 2744", "Cl 0024+17 α", "<b>x</b>", "=1+1"]


@pytest.fixture(scope="module")
def catalog():
    columns = pyhier.simulate("xxl", len(IDS), source_density=30).columns
    return pyhier.read_catalog(columns | {"cluster_id": np.repeat(IDS, 8)})


@pytest.fixture(scope="module")
def fitted(catalog, tmp_path_factory):
    return pyhier.fit(catalog, out=tmp_path_factory.mktemp("runs") / "run", ess=500, seed=3)


def logged(folder):
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_the_files_open_in_other_programs(fitted):
    folder = fitted.path
    names = {"config.toml", "summary.json", "posterior.nc", "clusters.ecsv", "tensorboard", "report.html"}
    assert {path.name for path in folder.iterdir()} == names
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["format"], summary["method"], summary["trusted"]) == (FORMAT, "svi", True)
    assert list(summary["parameters"])[5:7] == ["tau_ln1pz", "rho_lnM_lnc"]
    assert set(summary["parameters"]["mu_lnM"]) == {"mean", "sd", "q16", "q50", "q84", "ess"}
    assert summary["guide"]["parameters"]["mu_lnM"]["mean"] == pytest.approx(
        fitted.parameters["mu_lnM"].mean, abs=0.2
    )
    with xarray.open_datatree(folder / "posterior.nc", engine="h5netcdf") as tree:
        assert tree["posterior"]["mu_lnM"].dims == ("chain", "draw")
        assert float(tree["posterior"]["mu_lnM"].mean()) == pytest.approx(
            fitted.parameters["mu_lnM"].mean, abs=0.02
        )
        assert sorted(tree["observed_data"]["cluster_id"].values) == sorted(IDS)
    table = Table.read(folder / "clusters.ecsv")
    assert sorted(table["cluster_id"]) == sorted(IDS)
    assert table["M200c_q50"].unit == "solMass"
    np.testing.assert_allclose(np.log(table["M200c_q50"]), table["lnM_mean"], atol=0.3)


def test_tensorboard_follows_svi(fitted):
    scalars = logged(fitted.path)
    assert scalars["svi/elbo"] == pytest.approx(fitted.guide.elbo)
    assert {"svi/gradient_norm", "sd/tau_lnc"} <= set(scalars)
    assert scalars["mean/mu_lnM"][-1] == pytest.approx(fitted.parameters["mu_lnM"].mean)
    assert scalars["importance/pareto_k"][-1] == pytest.approx(fitted.checks["pareto_k"].value)
    assert scalars["quadrature/error"][-1] == pytest.approx(fitted.checks["quadrature_error"].value)


def test_a_nuts_run_stores_and_logs_its_diagnostics(tmp_path, monkeypatch):
    monkeypatch.setattr("pyhier.inference.nuts._MOST_DRAWS_PER_ESS", 0)  # one block
    settings = {"method": "nuts", "ess": 100, "nuts": {"chains": 2, "warmup": 20, "max_tree_depth": 2}}
    posterior = pyhier.fit(pyhier.simulate("toy", 30).catalog, out=tmp_path, report=False, **settings)
    wanted = {"step_size", "acceptance_rate", "divergences", "tree_depth", "r_hat"}
    assert {f"nuts/{name}" for name in wanted} <= set(logged(tmp_path))
    with xarray.open_dataset(
        tmp_path / "posterior.nc", group="sample_stats", engine="h5netcdf"
    ) as statistics:
        assert statistics["diverging"].dtype == bool and statistics.sizes["chain"] == 2
        assert {"energy", "lp", "n_steps", "tree_depth", "step_size", "acceptance_rate"} < set(statistics)
    assert pyhier.load(tmp_path).parameters == posterior.parameters
    assert posterior.checks["r_hat"].value == max(p.r_hat for p in posterior.parameters.values())


def test_loading_gives_back_the_posterior(fitted):
    loaded = pyhier.load(fitted.path)
    for name in ("components", "parameters", "checks", "guide", "work", "notes", "trusted"):
        assert getattr(loaded, name) == getattr(fitted, name)
    for name in ("draws", "sample_stats", "clusters"):
        np.testing.assert_equal(getattr(loaded, name), getattr(fitted, name))
    assert loaded.catalog.fingerprint() == fitted.catalog.fingerprint()


def test_the_stored_config_repeats_the_run_even_after_a_move(fitted, tmp_path):
    moved = shutil.copytree(fitted.path, tmp_path / "moved")
    assert (
        run(["fit", "--config", str(moved / "config.toml"), "--out", str(tmp_path / "again"), "--no-report"])
        == 0
    )
    assert pyhier.load(tmp_path / "again").parameters == fitted.parameters


def test_nothing_is_overwritten(fitted, catalog, tmp_path):
    with pytest.raises(pyhier.InputError, match="never overwritten"):
        pyhier.fit(catalog, out=fitted.path)
    (tmp_path / "config.toml").write_text("ess = 500")
    for resume in (False, True):
        with pytest.raises(pyhier.InputError, match="not empty"):
            pyhier.fit(catalog, out=tmp_path, resume=resume)
    assert [path.name for path in tmp_path.iterdir()] == ["config.toml"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", None, "unfinished"),
        ("summary.json", '{"format": 99}', "later pyhier"),
        ("summary.json", '{"form', "damaged"),
    ],
)
def test_a_run_that_cannot_be_opened_says_why(name, content, message, fitted, tmp_path):
    folder = shutil.copytree(fitted.path, tmp_path / "copy")
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(pyhier.InputError, match=message):
        pyhier.load(folder)


def test_a_failed_report_does_not_lose_the_fit(catalog, tmp_path, monkeypatch):
    monkeypatch.setattr("pyhier.report.page.write_report", lambda *_: 1 / 0)
    posterior = pyhier.fit(catalog, out=tmp_path, ess=100)
    assert "report failed" in posterior.notes[-1]
    assert pyhier.load(tmp_path).parameters == posterior.parameters


def test_a_catalogue_keeps_its_own_settings_and_takes_a_further_radial_limit(tmp_path):
    inner = pyhier.read_catalog(pyhier.simulate("xxl", 5).columns, {"max_radius": "1 Mpc"})
    config = {"catalog": {"min_radius": "0.2 Mpc"}, "cosmology": {"H0": 100}, "ess": 100}
    first = pyhier.fit(inner, config, out=tmp_path, report=False)
    assert 0.2 < first.catalog.radius.min() < first.catalog.radius.max() < 1
    assert pyhier.fit(tmp_path / "posterior.nc").parameters == first.parameters
    with pytest.raises(pyhier.InputError, match="already read"):
        pyhier.fit(inner, {"catalog": {"reduced": False}})


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_run_stored_in_each_format_opens_whole(number):
    """Each folder is kept as its release wrote it."""
    folder = Path(__file__).with_name(f"format_{number}")
    posterior, summary = pyhier.load(folder), json.loads((folder / "summary.json").read_text())
    assert summary["format"] == number and posterior.trusted and posterior.config.ess == 100
    assert posterior.catalog.ids.tolist() == posterior.clusters["cluster_id"].tolist() == ["c0", "c1", "c2"]
    for name, stored in summary["parameters"].items():
        assert posterior.parameters[name].mean == stored["mean"]
        assert np.median(posterior.draws[name]) == pytest.approx(stored["q50"])


def test_a_stored_run_with_extensions_gives_back_its_populations():
    """A mixture, a selection on richness, and a fitted calibration and lensing mass."""
    posterior = pyhier.load(Path(__file__).with_name("format_1_extended"))
    assert len(posterior.catalog) == 12 and engine.population_of(posterior).names == list(
        posterior.parameters
    )
    draws, stored = engine.draws_of(posterior, 50), posterior.thinned(50)
    overall = draws.overall()
    for name in "lnM", "lnrichness", "ln1pz":
        np.testing.assert_allclose(overall.mean_of(name), stored[f"mu_{name}"])
        np.testing.assert_allclose(overall.variance(name).sqrt(), stored[f"tau_{name}"])
    excess = overall.mean_of("ln_mass") - overall.mean_of("lnM")
    np.testing.assert_allclose(excess.exp(), stored["lensing_mass_bias"])
    np.testing.assert_allclose(draws.log_weights[0].exp(), stored["mixture_weight_1"])
    np.testing.assert_allclose(draws.nuisance[0, 0], stored["calibration_shear_bias"])


def stored_names(folder):
    with xarray.open_datatree(folder / "posterior.nc", engine="h5netcdf") as tree:
        names = {f"{group}/{name}" for group in tree.children for name in tree[group].variables}
    names |= {f"summary.json/{key}" for key in json.loads((folder / "summary.json").read_text())}
    return names | {f"clusters.ecsv/{name}" for name in Table.read(folder / "clusters.ecsv").colnames}


def test_a_new_run_holds_all_that_its_format_promises(fitted):
    assert not stored_names(Path(__file__).with_name(f"format_{FORMAT}")) - stored_names(fitted.path)
