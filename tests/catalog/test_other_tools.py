"""What the installed CLMM and dsigma make of a simulated shape catalogue, through to a mass.

The shapes are sheared by CLMM's own NFW model, so no lensing formula of pyhier's is on both sides.
"""

import gc
import warnings

import numpy as np
import pytest
from astropy import units
from astropy.cosmology import FlatLambdaCDM, Planck15
from astropy.table import Table

import pyhier
from pyhier.catalog import read_catalog

with warnings.catch_warnings(action="ignore"):
    clmm = pytest.importorskip("clmm")
    precompute = pytest.importorskip("dsigma.precompute").precompute
    stacking = pytest.importorskip("dsigma.stacking")

pytestmark = pytest.mark.filterwarnings("ignore")

ASTROPY = FlatLambdaCDM(H0=70, Om0=0.28)
MASSES = np.array([3e14, 5e14, 8e14, 1.2e15, 4e14, 6e14])
REDSHIFTS = np.array([0.2, 0.25, 0.3, 0.35, 0.3, 0.22])
IDS = [f"halo{index}" for index in range(6)]
EDGES = np.geomspace(0.4, 2.5, 9)  # proper Mpc
NOISE = 0.04  # far below a survey's, so that few galaxies expose an error of a few per cent
DSIGMA = {"dsigma": {"shape_noise": 1}, "accept": ["errors"]}


@pytest.fixture(scope="module")
def theory():
    model = clmm.Cosmology(H0=70, Omega_dm0=0.23, Omega_b0=0.05)
    yield model
    del model.be_cosmo  # CCL's destructor fails if it is left until the interpreter exits
    gc.collect()


@pytest.fixture(scope="module")
def fields(theory):
    """Galaxies around each halo, one in five of them in front of it. e1 and e2 are in celestial axes."""
    rng, tables = np.random.default_rng(0), []
    for index, (mass, z_lens) in enumerate(zip(MASSES, REDSHIFTS, strict=True)):
        radius, phi = np.sqrt(rng.uniform(0.2**2, 3.2**2, 12_000)), rng.uniform(0, 2 * np.pi, 12_000)
        z, shear = rng.choice([0.1, 0.5, 0.8, 1.2, 2.0], len(radius)), np.zeros(len(radius))
        for plane in 0.5, 0.8, 1.2, 2.0:
            shear[z == plane] = clmm.compute_reduced_tangential_shear(
                radius[z == plane], mass, 4, z_lens, plane, theory, delta_mdef=200, massdef="critical"
            )
        theta = np.degrees(radius / ASTROPY.angular_diameter_distance(z_lens).value)
        e1, e2 = -shear * [np.cos(2 * phi), np.sin(2 * phi)] + rng.normal(0, NOISE, (2, len(z)))
        tables.append(
            {
                "ra": 10.0 * (index + 1) - theta * np.cos(phi),
                "dec": theta * np.sin(phi),
                "z": z,
                "e1": e1,
                "e2": e2,
            }
        )
    return tables


def clmm_clusters(fields, theory, unit="Mpc", edges=EDGES, delta_sigma=False, **options):
    clusters = []
    for index, field in enumerate(fields):
        galaxies = clmm.GCData(field, meta={"coordinate_system": "euclidean"})
        galaxies = galaxies[galaxies["z"] > 0.4] if delta_sigma else galaxies
        cluster = clmm.GalaxyCluster(IDS[index], 10.0 * (index + 1), 0.0, REDSHIFTS[index], galaxies)
        cluster.compute_tangential_and_cross_components(is_deltasigma=delta_sigma, cosmo=theory)
        cluster.make_radial_profile(unit, bins=edges, cosmo=theory, **options)
        clusters.append(cluster)
    return clusters


def dsigma_table(fields, bins=EDGES * 1.25 * 0.7, extra=None, **options):
    sources = Table({name: np.concatenate([field[name] for field in fields]) for name in fields[0]})
    sources.rename_columns(["e1", "e2"], ["e_1", "e_2"])
    for name, value in ({"w": NOISE**-2} | (extra or {})).items():
        sources[name] = value
    lenses = Table(
        {
            "cluster_id": IDS,
            "ra": 10.0 * np.arange(1, 7),
            "dec": np.zeros(6),
            "z": REDSHIFTS,
            "w_sys": np.ones(6),
        }
    )
    return precompute(lenses, sources, bins, **({"cosmology": ASTROPY} | options))


@pytest.fixture(scope="module")
def clusters(fields, theory):
    return clmm_clusters(fields, theory)


@pytest.fixture(scope="module")
def lenses(fields):
    return dsigma_table(fields)


def pulls(catalog, theory, cosmology):
    """Residuals from the true halos, in units of the error, and the same for the overall amplitude."""
    profiles, model = catalog.profiles(cosmology), []
    for radius, mass, z in zip(profiles.radius_mpc, MASSES, REDSHIFTS, strict=True):
        halo = (radius, mass, 4, z, theory, 200, "nfw", "critical")
        critical = cosmology.critical_surface_density(z)
        model.append(
            [
                clmm.compute_excess_surface_density(*halo) / critical,
                clmm.compute_surface_density(*halo) / critical,
            ]
        )
    gamma, kappa = np.swapaxes(model, 0, 1)
    expected = profiles.whitening * profiles.beta * gamma / (1 - profiles.kappa_ratio * profiles.beta * kappa)
    residual = profiles.whitening * profiles.shear - expected
    return residual[catalog.used], (residual * expected).sum() / np.square(expected).sum()


SOURCES = {
    "CLMM in Mpc": lambda fields, theory: (clmm_clusters(fields, theory), {}),
    "CLMM in arcmin": lambda fields, theory: (clmm_clusters(fields, theory, "arcmin", EDGES * 3.7), {}),
    "CLMM DeltaSigma": lambda fields, theory: (clmm_clusters(fields, theory, "kpc", EDGES * 1e3, True), {}),
    "dsigma comoving": lambda fields, _: (dsigma_table(fields), DSIGMA),
    "dsigma proper": lambda fields, _: (dsigma_table(fields, EDGES * units.Mpc, comoving=False), DSIGMA),
    "dsigma in arcmin": lambda fields, _: (dsigma_table(fields, EDGES * 3.7 * units.arcmin), DSIGMA),
    "dsigma under Planck": lambda fields, _: (dsigma_table(fields, cosmology=Planck15), DSIGMA),
    "dsigma unweighted": lambda fields, _: (
        dsigma_table(fields, extra={"w": 1.0}),
        DSIGMA | {"dsigma": {"shape_noise": NOISE}},
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_true_halos_fit_what_is_read(source, fields, theory, cosmology):
    catalog = read_catalog(*SOURCES[source](fields, theory))
    residual, amplitude = pulls(catalog.prepared(cosmology, catalog.config), theory, cosmology)
    assert (catalog.ids.tolist(), catalog.n_bins) == (IDS, 48)
    assert 0.7 < residual.std() < 1.3 and abs(amplitude) < 0.025


@pytest.mark.parametrize("source", ["CLMM in Mpc", "dsigma comoving"])
def test_a_fit_recovers_the_masses(source, fields, theory):
    posterior = pyhier.fit(read_catalog(*SOURCES[source](fields, theory)))
    mean, sd = (np.asarray(posterior.clusters[name]) for name in ("lnM_mean", "lnM_sd"))
    assert posterior.trusted and sd.max() < 0.15
    assert np.abs((mean - np.log(MASSES)) / sd).max() < 3.5


@pytest.mark.parametrize("name", ["p.ecsv", "p.fits", "p.hdf5", "p.parquet"])
def test_a_saved_clmm_profile(name, clusters, cosmology, tmp_path, refusal):
    profile = clusters[0].profile
    profile.write(tmp_path / name)
    assert "no column z_lens" in refusal(tmp_path / name)
    catalog = read_catalog(tmp_path / name, {"constants": {"cluster_id": "a", "z_lens": 0.2}})
    np.testing.assert_allclose(catalog.profiles(cosmology).radius_mpc[0], profile["radius"])
    np.testing.assert_array_equal([catalog.z_source[0], catalog.signal[0]], [profile["z"], profile["gt"]])
    assert any("mean source redshift" in note for note in catalog.notes)


def test_a_folder_of_clmm_profiles_needs_a_unit_if_it_was_lost(clusters, tmp_path, refusal):
    for cluster in clusters:
        cluster.profile.write(tmp_path / f"{cluster.unique_id}.csv")
    config, redshifts = {"files": "{cluster_id}.csv"}, {"cluster_id": IDS, "z_lens": REDSHIFTS}
    assert "column radius has no unit" in refusal(tmp_path, config, clusters=redshifts)
    catalog = read_catalog(tmp_path, config | {"units": {"radius": "Mpc"}}, clusters=redshifts)
    np.testing.assert_array_equal(catalog.radius, [cluster.profile["radius"] for cluster in clusters])


def test_empty_and_one_galaxy_bins_of_clmm_are_dropped(fields, theory, clusters):
    first, second = np.sort(np.degrees(clusters[0].galcat["theta"]))[:2]
    edges = np.r_[first / 4, first / 2, (first + second) / 2, 0.05, 0.1, 0.2]
    (cluster,) = clmm_clusters(fields[:1], theory, "degrees", edges, include_empty_bins=True)
    assert cluster.profile["n_src"][:2].tolist() == [0, 1]
    catalog = read_catalog(cluster)
    assert catalog.signal[0].tolist() == cluster.profile["gt"][2:].tolist()
    assert sum(note.startswith("Dropped 1 bin") for note in catalog.notes) == 2


def test_an_ensemble_has_lens_redshifts_and_no_errors(clusters, refusal):
    ensemble = clmm.ClusterEnsemble("all")
    for cluster in clusters:
        ensemble.add_individual_radial_profile(cluster, cluster.profile)
    assert "Pass the list of its GalaxyCluster" in refusal(ensemble)
    ensemble.data["gt_err"] = [cluster.profile["gt_err"] for cluster in clusters]
    catalog = read_catalog(ensemble, {"constants": {"z_source": 1}})
    np.testing.assert_array_equal(catalog.z_lens, REDSHIFTS)
    np.testing.assert_allclose(catalog.radius, read_catalog(clusters).radius)


def test_a_clmm_pickle_is_never_opened(clusters, tmp_path, refusal):
    clusters[0].save(tmp_path / "cluster.pkl")
    assert "a pickle" in refusal(tmp_path / "cluster.pkl")


@pytest.mark.parametrize(
    ("name", "options"), [("l.ecsv", {}), ("l.parquet", {}), ("l.hdf5", {"serialize_meta": True})]
)
def test_a_saved_dsigma_table(name, options, lenses, chi_square, tmp_path):
    lenses.write(tmp_path / name, **options)
    np.testing.assert_allclose(
        chi_square(read_catalog(tmp_path / name, DSIGMA)), chi_square(read_catalog(lenses, DSIGMA))
    )


@pytest.mark.parametrize("name", ["l.fits", "l.hdf5"])
def test_a_dsigma_file_that_lost_its_units(name, lenses, theory, cosmology, tmp_path, refusal):
    lenses.write(tmp_path / name)
    assert "has lost dsigma's bins or units" in refusal(tmp_path / name, DSIGMA)
    config = DSIGMA | {
        "dsigma": {"shape_noise": 1, "bins": lenses.meta["bins"].value},
        "units": {"radius": "Mpc/h", "delta_sigma": "h Msun/pc^2"},
    }
    residual, amplitude = pulls(read_catalog(tmp_path / name, config), theory, cosmology)
    assert 0.7 < residual.std() < 1.3 and abs(amplitude) < 0.025


@pytest.mark.parametrize("name", ["l.ecsv", "l.fits"])
def test_a_table_of_dsigma_1_1_is_freed_of_its_default_h0_of_100(name, lenses, theory, cosmology, tmp_path):
    table, edges = Table({key: lenses[key].value for key in lenses.colnames}), lenses.meta["bins"].value
    table.meta = {"bins": edges * units.Mpc, "comoving": True, "weighting": -2}
    table.meta |= {"H0": 100.0, "Ok0": 0.0, "Om0": 0.28}
    table.write(tmp_path / name)
    lost = {
        "dsigma": {"shape_noise": 1, "bins": edges},
        "units": {"radius": "Mpc", "delta_sigma": "Msun/pc^2"},
    }
    catalog = read_catalog(tmp_path / name, DSIGMA | (lost if name == "l.fits" else {}))
    residual, amplitude = pulls(catalog, theory, cosmology)
    assert 0.7 < residual.std() < 1.3 and abs(amplitude) < 0.025


def test_shear_calibration_is_applied_as_dsigma_applies_it(fields, cosmology):
    table = dsigma_table(fields, extra={"m": -0.1, "e_rms": 0.4, "m_sel": 0.02})
    corrections = ("scalar_shear_response", "shear_responsivity", "selection_bias")
    expected = stacking.excess_surface_density(
        table[:1], **{f"{name}_correction": True for name in corrections}
    )
    profiles = read_catalog(table, DSIGMA).profiles(cosmology)
    proper = profiles.shear[0] * cosmology.critical_surface_density(0.2, profiles.beta[0]) / 1e12
    np.testing.assert_allclose(proper / (0.7 * 1.2**2), getattr(expected, "value", expected), rtol=1e-6)


def test_dsigma_errors_are_never_guessed(fields, lenses, refusal):
    assert "Set shape_noise" in refusal(lenses)
    assert "scatter of 0.0" in refusal(lenses, {"dsigma": {"shape_noise": 0.28}})
    assert "only with weighting = -2" in refusal(dsigma_table(fields, weighting=0), DSIGMA)
