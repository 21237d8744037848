"""Configs and runs of earlier releases. Each stored run is kept as its release wrote it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import pyhier
from pyhier import analysis
from pyhier.catalog import write_table
from pyhier.cli import run
from pyhier.inference.engine import population_of
from pyhier.population.resolve_relations import with_relations
from pyhier.run import store
from pyhier.specification import OpenPrior, Prior

HERE = Path(__file__).parent
WITH_RELATIONS = ["format_1_extended", "format_1_mass_function"]


def earlier(**keys):
    return {"priors": {"observables": {"T": keys}}}


def test_the_earlier_keys_of_an_observable_keep_working():
    keys = {"mu_mean": 1.5, "mu_sd": 0.4, "mass_slope_mean": 0.6, "redshift_slope_sd": 1.0}
    config = pyhier.load_config(earlier(**keys, scatter_shape=4, scatter_rate=20, other_slope_sd=1.0))
    table = config.observables["T"]
    assert table.ln_normalisation == OpenPrior(1.5, 0.4)
    assert (table.mass_slope, table.redshift_slope) == (Prior(0.6, 2.0), Prior(0.0, 1.0))
    assert (table.scatter.mean, table.scatter.sd) == pytest.approx((0.2, 0.1))
    assert "observables" not in config.to_dict()["priors"]


def test_an_earlier_key_changes_only_its_own_number():
    base = {"observables": {"T": {"noise": "sz", "scatter": {"mean": 0.2, "sd": 0.1}}}}
    table = pyhier.load_config(base, **earlier(scatter_rate=10, mu_sd=2.0)).observables["T"]
    assert (table.scatter.mean, table.scatter.sd) == pytest.approx((0.4, 0.2))
    assert (table.noise, table.ln_normalisation) == ("sz", OpenPrior(None, 2.0))


@pytest.mark.parametrize("keys", [{"slope": 1.0}, {"scatter_rate": 0}, {"scatter_shape": "two"}])
def test_an_impossible_earlier_key_is_refused(keys):
    with pytest.raises(pyhier.InputError, match=r"State each relation in \[observables.NAME\]"):
        pyhier.load_config(earlier(**keys))


@pytest.mark.parametrize("name", WITH_RELATIONS)
def test_a_run_of_format_1_has_the_parameters_of_a_new_one(name, tmp_path):
    posterior = pyhier.load(HERE / name)
    population = population_of(posterior)
    assert with_relations(posterior.catalog, posterior.config) == posterior.config
    assert list(posterior.parameters) == list(posterior.draws) == population.names
    assert list(posterior.hidden) == population.hidden
    assert posterior.fixed == pytest.approx(population.fixed)
    for key, stored in json.loads((HERE / name / "summary.json").read_text())["parameters"].items():
        assert key in posterior.hidden or posterior.parameters[key].mean == stored["mean"]

    # The added relations must give back the stored mu, tau and rho.
    draws = {key: torch.tensor(values) for key, values in posterior.thinned(20).items()}
    sites = population.sites_of_reported(draws)
    sites |= {site: 0 * draws["mu_lnM"] for site in population.priors if site not in sites}
    moments = [key for key in draws if key.startswith(("mu_", "tau_", "rho_"))]
    for key, values in population.reported(sites, moments).items():
        np.testing.assert_allclose(values, draws[key], atol=1e-8)

    store.save(posterior, tmp_path)
    again = pyhier.load(tmp_path)
    assert again.earlier_priors and (again.parameters, again.notes) == (posterior.parameters, posterior.notes)
    np.testing.assert_equal(again.hidden, posterior.hidden)


def test_a_run_of_format_1_opens_without_torch():
    folder = str(HERE / "format_1_mass_function")
    code = f"import sys, pyhier; pyhier.load({folder!r}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["format_1", *WITH_RELATIONS])
def test_every_command_takes_a_run_of_format_1(name, tmp_path):
    folder, out = str(shutil.copytree(HERE / name, tmp_path / "run")), str(tmp_path / "out.csv")
    write_table({"lnM": np.array([33.0]), "z_lens": np.array([0.4])}, table := tmp_path / "new.csv")
    for command, *options in [
        ["relation"],
        ["predict", str(table), "--out", out],
        ["single"],
        ["compare", folder],
        ["report"],
    ]:
        assert run([command, folder, *options]) == 0, command
    assert "could not be made" not in Path(folder, "report.html").read_text()
    assert run(["shrinkage", folder, "--variance", "0.2"]) == (2 if "mass_function" in name else 0)
    posterior = pyhier.load(folder)
    (variant,) = analysis.prior_sensitivity(posterior, {"ln1pz.mu_sd": 0.5}).variants
    assert abs(variant.shift["mu_ln1pz"]) < 0.5
    found = analysis.predict_profiles(posterior, posterior.catalog)
    assert (abs(found["lnM_mean"] - posterior.clusters["lnM_mean"]) < 0.5 * found["lnM_sd"]).all()


def test_earlier_priors_on_relations_are_never_mistaken_for_todays(tmp_path):
    posterior = pyhier.load(HERE / "format_1_mass_function")
    for key in "observables.richness.scatter_rate", "lnc.tau_rate", "residual_lkj_concentration":
        with pytest.raises(pyhier.InputError, match="Fit it again"):
            analysis.prior_sensitivity(posterior, {key: 1.0})
    with pytest.raises(pyhier.InputError, match="fit it again"):
        analysis.prior_sensitivity(posterior)
    found = analysis.prior_sensitivity(posterior, {"ln1pz.mu_mean": 0.45, "ln1pz.mu_sd": 0.002})
    assert (
        found.variants[0].method == "refitted" and not found.trusted and "A refit has today's" in found.text()
    )
    with pytest.raises(pyhier.InputError, match="earlier release"):
        pyhier.fit(out=shutil.copytree(posterior.path, tmp_path / "run"), resume=True)
