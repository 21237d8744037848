"""What a fit under a mass function shows, stores and refuses."""

import json

import numpy as np
import pytest
import torch
import xarray

import pyhier
from pyhier.lensing.literature import ln_mass_function
from pyhier.population.published import check_redshifts, published
from pyhier.report.terminal import summary_text

CONFIG = {
    "model": {"mass_definition": "vir"},
    "population": {"shape": "mass_function"},
    "selection": {"observable": "richness", "threshold": 30.0},
    "observables": {"richness": {"redshift_slope": 0.0, "pivot_mass": 3e14, "pivot_redshift": 0.6}},
    "effects": {"lensing_mass": {"scatter": 0.2, "correlation": {"richness": {"mean": 0.3, "sd": 0.2}}}},
}
LAWS = {"richness": {"normalisation": 45, "mass_slope": 0.8}}
ABOUT = {"pivot_mass": 3e14, "pivot_width": 0.6, "pivot_redshift": 0.5}


@pytest.fixture(scope="module")
def mock():
    return pyhier.simulate("lsst", 20, seed=1, config=CONFIG, source_density=40.0, observables=LAWS)


@pytest.fixture(scope="module")
def fitted(mock, tmp_path_factory):
    return pyhier.fit(mock.catalog, CONFIG, ess=100, out=tmp_path_factory.mktemp("survey") / "run")


def test_the_relations_lead_and_the_arbitrary_gaussian_is_shown_nowhere(fitted):
    summary, page = ((fitted.path / name).read_text() for name in ("summary.json", "report.html"))
    assert fitted.trusted and "could not be made" not in page
    assert {"mu_lnM", "tau_lnc", "rho_lnM_lnrichness"} < set(fitted.hidden)
    for text in summary, page, summary_text(fitted):
        assert not [name for name in fitted.hidden if name in text]
    for text in page, summary_text(fitted):
        assert "Pivot of norm_lnrichness: Mvir = 3e14 Msun and z = 0.6." in text
        assert "Fixed: slope_lnrichness_ln1pz = 0" in text
    assert "correlation of ln richness and ln(lensing mass)" in page
    stored = json.loads(summary)
    assert next(iter(stored["parameters"])) == "norm_lnc"
    assert stored["pivots"]["lnrichness"] == {"mass": 3e14, "redshift": 0.6}


def test_the_hidden_draws_are_stored_apart_and_give_the_fitted_relations(fitted):
    with xarray.open_datatree(fitted.path / "posterior.nc", engine="h5netcdf") as tree:
        assert set(tree["posterior"].data_vars) == set(fitted.parameters)
        assert set(tree["reference_gaussian"].data_vars) == set(fitted.hidden)
    loaded = pyhier.load(fitted.path)
    for name in "lnc", "lnrichness":
        found = pyhier.relation(loaded, name)
        assert found.normalisation == pytest.approx(fitted.draws[f"norm_{name}"].ravel())
        assert found.scatter == pytest.approx(fitted.draws[f"scatter_{name}"].ravel())


@pytest.mark.parametrize(("definition", "redshifts"), [("vir", [0.0, 0.5, 1.0, 1.15]), ("1000c", [0.1, 1.5])])
def test_a_mass_function_is_right_wherever_colossus_has_it(definition, redshifts):
    config = pyhier.load_config(CONFIG, model={"mass_definition": definition}, population=ABOUT)
    check_redshifts(config, np.array(redshifts))
    ln_mass, ln1pz = np.linspace(31, 35, 9), np.log1p(redshifts)
    table = published(config, True, "cpu")[0].ln_abundance(
        torch.tensor(ln_mass), torch.tensor(ln1pz)[:, None]
    )
    difference = table.numpy() - ln_mass_function("tinker08", ln_mass, ln1pz, config.cosmology, definition)
    assert np.ptp(difference, axis=1).max() < 0.02


def test_clusters_beyond_what_colossus_has_are_refused(mock, fitted):
    columns = mock.columns | {
        "z_lens": mock.columns["z_lens"] + 0.9,
        "z_source": mock.columns["z_source"] + 2,
    }
    with pytest.raises(pyhier.InputError, match=r"covers vir only from z = 0.00 to 1\.1"):
        pyhier.fit(columns, CONFIG)
    with pytest.raises(pyhier.InputError, match="covers vir only"):
        pyhier.predict(fitted, {"richness": [40.0], "z_lens": [1.5]})
