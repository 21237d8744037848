"""The Catalog type, its config, its description and its limits."""

import gzip
import tomllib
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import h5py
import msgspec
import numpy as np
import pytest
import tomli_w
import xarray

from pyhier.catalog import ARRAY_DIMS, Catalog, CatalogConfig, describe, limits, read_catalog
from pyhier.errors import InputError
from pyhier.run import store


@pytest.fixture
def rich(columns):
    """A catalogue with most of the optional arrays."""
    del columns["z_source"]
    columns["gt"][3] = np.nan
    columns["cluster_id"] = np.repeat(["001", "1", "Cl 0024+17 α", "=1+1", "c10", "c2"], 5)
    extras = {
        "z_lens_err": 0.01,
        "boost": 1.1,
        "nz": np.random.default_rng(0).random((30, 4)),
        "covariance": np.tile(np.eye(5), (6, 1)) * columns["gt_err"][:, None] ** 2,
    }
    return read_catalog(columns | extras, {"nz": {"z": [0.5, 1, 1.5, 2]}, "covariance": {"resamples": 50}})


def test_arrays_survive_netcdf(rich, chi_square, tmp_path):
    dataset = xarray.Dataset({name: (ARRAY_DIMS[name], array) for name, array in rich.to_arrays().items()})
    dataset.to_netcdf(tmp_path / "observed.nc", engine="h5netcdf")
    stored = xarray.load_dataset(tmp_path / "observed.nc", engine="h5netcdf")
    back = Catalog.from_arrays({name: stored[name].values for name in stored})
    assert back.ids.tolist() == ["1", "c2", "001", "c10", "=1+1", "Cl 0024+17 α"]
    assert (back.config, back.notes, back.fingerprint()) == (rich.config, rich.notes, rich.fingerprint())
    np.testing.assert_array_equal(chi_square(back), chi_square(rich))


def test_select_copies_and_nothing_is_writable(rich, chi_square):
    part = rich.select(slice(1, 4))
    np.testing.assert_allclose(chi_square(part), chi_square(rich)[1:4])
    assert len(part.nz_z) == part.n_bins and not np.shares_memory(part.signal, rich.signal)
    assert rich.select(-1).ids.tolist() == ["Cl 0024+17 α"]
    with pytest.raises(ValueError, match="read-only"):
        rich.signal[0, 0] = 1


def test_the_fingerprint_follows_the_content(columns):
    first = read_catalog(columns).fingerprint()
    changed = [
        columns | {name: columns[name] * 1.000001}
        for name in ("z_lens", "z_source", "radius_mpc", "gt", "gt_err")
    ]
    others = {read_catalog(table).fingerprint() for table in changed} | {
        read_catalog(columns, {"reduced": False}).fingerprint()
    }
    assert len(others - {first}) == 6


@pytest.mark.parametrize("limit", ["1 Mpc", "1e3kpc", "0.7 Mpc/h", "0.91 Mpc/h comoving", "3.7253 arcmin"])
def test_a_radial_range_in_any_unit(limit, cosmology):
    table = {
        "cluster_id": "a",
        "z_lens": 0.3,
        "z_source": 1,
        "radius_kpc": [500, 999, 1001, 2000],
        "gt": [0.04, 0.03, 0.02, 0.01],
        "gt_err": 0.01,
    }
    catalog = read_catalog(table)
    assert catalog.within(limit, None, cosmology).signal.tolist() == [[0.02, 0.01]]
    assert catalog.prepared(cosmology, CatalogConfig(max_radius=limit)).signal.tolist() == [[0.04, 0.03]]


def test_a_radial_range_reports_what_it_leaves_out(columns, cosmology):
    catalog, outer = read_catalog(columns), columns["radius_mpc"][4::5]
    cut = catalog.within(f"{np.sort(outer)[1]} Mpc", None, cosmology)
    assert cut.ids.tolist() == [f"c{index}" for index in range(6) if index != outer.argmin()]
    assert "25 of 30 bins" in cut.notes[0] and f"c{outer.argmin()}" in cut.notes[1]
    with pytest.raises(InputError, match="no bin lies in"):
        catalog.within("2 Mpc", "1 Mpc", cosmology)


def test_a_config_survives_toml_and_resolves_paths(tmp_path):
    keys = {
        "path": "data",
        "min_radius": "0.2 Mpc",
        "missing": [-99.0],
        "nz": {"path": "{catalog}/nz.txt"},
        "clusters": {"path": "../z.csv"},
    }
    config = msgspec.convert(keys, CatalogConfig).resolved(tmp_path)
    assert (config.path, config.clusters.path) == (str(tmp_path / "data"), str(tmp_path.parent / "z.csv"))
    assert config.nz.path == "{catalog}/nz.txt"

    def stated(table):
        return {
            key: stated(value) if isinstance(value, dict) else value
            for key, value in table.items()
            if value is not None
        }

    assert (
        msgspec.convert(tomllib.loads(tomli_w.dumps(stated(msgspec.to_builtins(config)))), CatalogConfig)
        == config
    )


def test_a_toml_config_finds_its_files_and_gives_constants(rows, save):
    save([row[3:6] for row in rows[:6]], "data/one.csv")
    text = (
        '[fit]\nseed = 1\n[catalog]\npath = "data/one.csv"\nconstants = '
        '{cluster_id = "A1", z_lens = 0.2, z_source = 1}'
    )
    catalog = read_catalog(config=save(text, "fit.toml"))
    assert (catalog.ids.tolist(), catalog.z_lens.tolist(), catalog.z_source.tolist()) == (
        ["A1"],
        [0.2],
        [[1] * 5],
    )
    assert Path(catalog.config.path).is_absolute()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"colums": {}}, "unknown field `colums`"),
        ({"columns": {"z_lense": "z"}}, "did you mean z_lens?"),
        ({"units": {"raduis": "Mpc"}}, "did you mean radius?"),
        ({"columns": {"gt": "et"}}, "no column 'et'"),
        ({"columns": {"gt": "gx", "gt_err": "gx"}}, "twice"),
        ({"constants": {"z_source": "high"}}, "must be a number"),
        ({"min_radius": "0.2"}, "a number and a unit"),
        ({"accept": ["all"]}, "accept"),
        ({"covariance": {"resamples": 100}}, "there is no covariance"),
        ("absent.toml", "No such file"),
    ],
)
def test_a_bad_config_gets_one_line(config, expected, columns, refusal):
    message = refusal(columns, config)
    assert expected in message and "\n" not in message


def test_describe_says_how_the_file_was_understood(cosmology):
    table = {
        "name": "A1", "z_lens": 0.3, "z_source": 1, "ra": 150.0,
        "radius_arcmin": 3.72532 * np.array([0.5, 1, 2, 3]),
        "gt": [0.04, 0.02, 0.01, np.nan], "gt_err": [0.02, 0.01, 0.005, 1], "gx": [0.02, -0.01, 0.01, 0],
    }  # fmt: skip
    text = describe(read_catalog(table, {"columns": {"cluster_id": "name"}}), cosmology)
    for expected in (
        "0.5 to 2 (median 1) proper Mpc",
        "0.641",
        "3.5 in all",
        "chi-square 2.00",
        "Dropped 1 bin",
        "cluster_id: name",
        "ignored: ra",
    ):
        assert expected in text


def test_describe_covers_covariance_and_nz(rich, cosmology):
    text = describe(rich, cosmology)
    assert (
        "corrected for 50 resamples" in text and "N(z), of mean redshift" in text and "6 with errors" in text
    )


def test_too_many_bins_or_cells_are_refused(make_columns, refusal, monkeypatch):
    assert "1,001 bins, and the limit is 1,000" in refusal(make_columns(1, 1001))
    ragged = make_columns(300_000, 1)
    ragged["cluster_id"][:1000] = "long"
    assert "need 299,001,000 cells" in refusal(ragged)
    monkeypatch.setattr(limits, "MAX_CLUSTERS", 5)
    assert "6 clusters, and the limit is 5" in refusal(make_columns())


def test_one_long_profile_does_not_swell_the_stored_catalogue(make_columns, tmp_path):
    short, long = make_columns(500, 8), make_columns(1, 1000, seed=1) | {"cluster_id": np.full(1000, "long")}
    catalog = read_catalog({name: np.r_[short[name], long[name]] for name in short})
    posterior = SimpleNamespace(draws={}, hidden={}, sample_stats={}, catalog=catalog, mass_definition="200c")
    size = (tmp_path / "posterior.nc").write_bytes(store._netcdf(posterior))
    assert size < catalog.signal.nbytes / 4
    assert store.stored_catalog(tmp_path / "posterior.nc").fingerprint() == catalog.fingerprint()


def test_huge_and_expanding_files_are_refused_before_their_memory_is_taken(tmp_path, refusal):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    (tmp_path / "bomb.csv.gz").write_bytes(gzip.compress(b"0" * 2**22) * 1000)
    with h5py.File(tmp_path / "hollow.h5", "w") as file:
        file.create_dataset("gt", (10**10,), "f8", chunks=(1000,))
    tracemalloc.start()
    messages = [refusal(tmp_path / name) for name in ("huge.csv", "bomb.csv.gz", "hollow.h5")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all("limit" in message for message in messages) and peak < 150e6
