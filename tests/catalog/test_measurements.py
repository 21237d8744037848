"""Observables as they are measured: other noise, limits, depths and thresholds."""

import math
import pickle

import numpy as np
import pytest
import xarray
from astropy.table import Table

import pyhier
from pyhier import cli
from pyhier.catalog import ARRAY_DIMS, Catalog, read_catalog, read_table, write_table
from pyhier.catalog.catalog import AS_MEASURED
from pyhier.run import directory, store
from pyhier.run.inputs import open_catalog, settings_for

NAN = math.nan
NORMAL = {"noise": {"L": "normal"}}
TOML = '[observables.L]\nnoise = "normal"\n'
TEXT = """cluster_id,z_lens,z_source,radius_mpc,gt,gt_err,L,L_err,L_upper,L_lower,L_depth,L_threshold
a,0.3,1,0.5,0.05,0.01,,,,,,
a,0.3,1,1.0,0.03,0.01,4,1,,,1.5,2
b,0.4,,,,,-0.5,0.4,,,0.5,
c,0.2,1,0.6,0.04,0.01,,0.3,1.5,,,
d,0.5,,,,,,,,9,,
e,0.5,,,,,,,,,2,
"""
EXPECTED = {
    "observed": [math.log(4), NAN, NAN, NAN],
    "measured": [4, -0.5, NAN, NAN],
    "measured_err": [1, 0.4, 0.3, 0],
    "upper": [NAN, NAN, 1.5, NAN],
    "lower": [NAN, NAN, NAN, 9],
    "depth": [1.5, 0.5, NAN, NAN],
    "threshold": [2, NAN, NAN, NAN],
}


def assert_as_expected(catalog):
    assert catalog.ids.tolist() == ["a", "b", "c", "d"]
    for field, values in EXPECTED.items():
        np.testing.assert_allclose(getattr(catalog, field)[:, 0], values, err_msg=field)
    np.testing.assert_allclose(catalog.observed_covariance.ravel(), [1 / 16, NAN, NAN, NAN])


def one(**extra):
    profile = {"radius_mpc": [0.5, 1], "gt": [0.04, 0.02], "gt_err": 0.01}
    return {"cluster_id": "a", "z_lens": 0.3, "z_source": 1} | profile | extra


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        TEXT.replace(",,", ",NA,").replace(",,", ",--,").replace(",\n", ",nan\n").replace(",", "\t"),
        "# X-ray luminosities\n" + TEXT.replace("L_upper", "l Upper [W]").replace(",L,", ",L [W],"),
    ],
    ids=["plain", "spreadsheet", "tabs", "titled"],
)
def test_text_as_users_save_it(text, save):
    assert_as_expected(read_catalog(save(text), save(TOML, "model.toml")))


@pytest.mark.parametrize("suffix", [".fits", ".ecsv", ".vot", ".parquet"])
def test_masked_tables(suffix, save, tmp_path):
    path = tmp_path / f"masked{suffix}"
    Table.read(save(TEXT)).write(path, format="votable" if suffix == ".vot" else None)
    assert_as_expected(read_catalog(path, NORMAL))


def test_a_cluster_table_with_other_names_and_placeholders(save):
    side = save("cluster_id,flux,dflux,UL\na,-99,0.3,1.5\n", "clusters.csv")
    names = {"L": "flux", "L_err": "dflux", "L_upper": "UL"}
    config = NORMAL | {"clusters": {"path": side, "columns": names, "missing": [-99]}}
    catalog = read_catalog(one(), config | {"constants": {"L_depth": 2}})
    assert [catalog.column(field, "L")[0] for field in ("measured_err", "upper", "depth")] == [0.3, 1.5, 2]


def test_only_what_is_needed_is_stored():
    def stored(**columns):
        catalog = read_catalog(one(cluster_id=["a", "b"], L_err=1, **columns), {"observables": ["L"]})
        return [field for field in AS_MEASURED if getattr(catalog, field) is not None]

    assert stored(L=4, L_upper=NAN) == []
    assert stored(L=4, L_depth=2, L_threshold=3) == ["depth", "threshold"]
    assert stored(L=[4, NAN], L_upper=[NAN, 2]) == ["measured", "measured_err", "upper"]


def test_default_and_asymmetric_errors():
    noise = {"xi": "sz", "N": "poisson", "L": "normal", "T": "lognormal"}
    table = one(xi=5, N=0, L=1, L_err_low=2, L_err_high=4, T=4, T_err_low=2, T_err_high=4)
    catalog = read_catalog(table, {"noise": noise})
    np.testing.assert_allclose(catalog.measured, [[5, 0, 1, 4]])
    np.testing.assert_allclose(catalog.measured_err, [[1, 0, 3, 4 * math.log(2)]])
    assert np.isnan(catalog.observed_covariance[0]).all(axis=0).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (",4,1,,", ",4,1,5,", "line 3, column L_upper: 5. A limit stands in place of a value"),
        (",4,1,,", ",4,1,,3", "line 3, column L_lower: 3. A limit stands in place of a value"),
        (",1.5,,,", ",1.5,1,,", "line 5, column L_lower: 1. This cluster has L_upper too"),
        (",1.5,,,", ",inf,,,", "line 5, column L_upper: inf"),
        (",0.3,1.5", ",-0.3,1.5", "line 5, column L_err: -0.3"),
        ("-0.5,0.4", "-99,0.4", "missing = [-99]"),
        ("-0.5,0.4", "0,0", "only its noise can take it to zero"),
        ("-0.5,0.4", "-0.5,", "A value of L needs its error"),
        (",1.5,2", ",0,2", "column L_depth: 0. A depth"),
        (",1.5,2", ",1.5,-2", "column L_threshold: -2. A threshold"),
        ("L_upper", "L_upper [dex]", "one linear unit"),
        ("L_err", "dL", "no column L_err"),
    ],
)
def test_a_mistake_gets_one_line(old, new, expected, save, refusal):
    message = refusal(save(TEXT.replace(old, new)), NORMAL)
    assert expected in message and "\n" not in message


def test_a_negative_value_is_not_to_be_blanked(save, refusal):
    message = refusal(save(TEXT), {"observables": ["L"]})
    assert "line 4, column L: -0.5" in message and 'noise = "normal" in [observables.L]' in message
    assert "empty" not in message and "blank" not in message
    assert "column N: -1" in refusal(one(N=-1), {"noise": {"N": "poisson"}})
    assert "observables.L.noise is one of" in refusal(one(), save(TOML.replace("normal", "gauss"), "c.toml"))


def test_a_radial_range_keeps_limits_and_negative_values(save, cosmology):
    catalog = read_catalog(save(TEXT), NORMAL)
    assert_as_expected(catalog.within("0.9 Mpc", None, cosmology))
    assert catalog.has_observable.all()


def write_stored(catalog, folder):
    folder.mkdir(exist_ok=True)
    dataset = xarray.Dataset({name: (ARRAY_DIMS[name], array) for name, array in catalog.to_arrays().items()})
    dataset.to_netcdf(folder / store.DRAWS, engine="h5netcdf", group="observed_data")
    return folder / store.DRAWS


def test_round_trips(save, tmp_path):
    catalog = read_catalog(save(TEXT), NORMAL)
    np.savez(tmp_path / "spill.npz", allow_pickle=False, **catalog.to_arrays())
    write_table(read_table(save(TEXT)), tmp_path / "again.csv")
    for copy in (
        store.stored_catalog(write_stored(catalog, tmp_path)),
        Catalog.from_arrays(np.load(tmp_path / "spill.npz")),
        pickle.loads(pickle.dumps(catalog.select(slice(4)))),
        read_catalog(tmp_path / "again.csv", NORMAL),
    ):
        assert_as_expected(copy)
        assert (copy.fingerprint(), copy.config.noise) == (catalog.fingerprint(), {"L": "normal"})
    assert catalog.select([3, 2]).lower[0, 0] == 9
    assert read_catalog(save(TEXT.replace(",9,", ",8,")), NORMAL).fingerprint() != catalog.fingerprint()


def test_check_describes_them(save, capsys):
    assert cli.run(["check", str(save(TEXT)), "--config", str(save(TOML, "model.toml"))]) == 0
    said = capsys.readouterr().out
    for expected in (
        "2 clusters: -0.5 to 4",
        "normal noise",
        "1 at or below zero",
        "an upper limit for 1: 1.5",
        "a lower limit for 1: 9",
        "a depth for 2",
        "a threshold for 1: 2",
    ):
        assert expected in said


def test_the_noise_is_stated_once(save, tmp_path):
    catalog, config = open_catalog(save(TEXT), pyhier.load_config(save(TOML, "model.toml")))
    assert_as_expected(catalog)
    assert (config.catalog.observables, config.catalog.noise) == (("L",), {})
    for source in catalog, write_stored(catalog, tmp_path / "run"):
        for settings in None, config, {"catalog": {"observables": ["L"]}}:
            assert open_catalog(source, pyhier.load_config(settings))[1].observables["L"].noise == "normal"
        other, _ = open_catalog(source, pyhier.load_config(observables={"L": {"scatter": 0.2}}))
        assert "fitted with the lognormal noise" in other.notes[-1]
        with pytest.raises(pyhier.InputError, match=r"names T.*already read"):
            open_catalog(source, pyhier.load_config(observables={"T": {}}))
    with pytest.raises(pyhier.InputError, match="only in the second"):
        open_catalog(save(TEXT), pyhier.load_config(catalog=NORMAL, observables={"L": {"noise": "sz"}}))


def test_a_stored_config_resumes_its_run(save, tmp_path):
    path = save(TEXT.replace("L_threshold", "T"))
    keys = {"observables": ["T"], "constants": {"T_err": 0}}
    first = open_catalog(path, pyhier.load_config(save(TOML, "model.toml"), catalog=keys))
    assert first[0].observables == ("T", "L")
    with directory.claim(tmp_path / "run", *first, resume=False):
        pass
    again = open_catalog(None, settings_for(None, None, tmp_path / "run", True, {}))
    with directory.claim(tmp_path / "run", *again, resume=True):
        assert again[1] == first[1]
