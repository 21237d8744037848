import sys

import numpy as np
import pytest
from scipy.special import j0, j1, jv

from pyhier import Cosmology, InputError
from pyhier.lensing import power
from pyhier.lensing.structure import structure_covariance

ARCMIN = np.pi / 10800
MULTIPOLE = np.geomspace(1, 1e6, 2000)
TABLE = MULTIPOLE, 2e-9 * MULTIPOLE / (1 + MULTIPOLE / 20) ** 2.2 / (1 + MULTIPOLE / 1e4) ** 1.3
EDGES = ARCMIN * np.array(
    [[0, 0.5], [0.5, 1], [1, 3], [3, 3.1], [2, 8], [0.3, 0.3], [5, 5], [5.05, 5.05], [8, 40], [60, 60]]
)
BETA = np.array([0.64, 0.64, 0.5, 0.3, 0.0, -0.4, 0.8, 0.8, 0.7, 0.1])
CURVED = Cosmology(Om0=0.32, Ok0=0.1, w0=-0.9, sigma8=0.75, ns=0.95, Ob0=0.05)


def integrate(edges, multipole, spectra):
    """The definition, on a grid that resolves every oscillation. ``spectra`` is (B, B, multipoles)."""
    ell = np.r_[
        np.geomspace(multipole[0], 3e3, 2000)[:-1], np.arange(3e3, multipole[-1], 10.0), multipole[-1]
    ]

    def window(inner, outer):
        if inner == outer:
            return jv(2, ell * outer)
        low, high = (-2 * j0(x) - x * j1(x) for x in (ell * inner, ell * outer))
        return 2 * (high - low) / (ell**2 * (outer**2 - inner**2))

    windows, result = [window(*pair) for pair in edges], np.empty(spectra.shape[:2])
    for i, j in np.ndindex(result.shape):
        spectrum = np.exp(np.interp(np.log(ell), np.log(multipole), np.log(spectra[i, j])))
        result[i, j] = np.trapezoid(ell * spectrum * windows[i] * windows[j], ell) / (2 * np.pi)
    return result


def error(got, expected):
    sd = np.sqrt(expected.diagonal())
    return np.abs((got - expected) / np.outer(sd, sd)).max()


def one(edges=EDGES, beta=BETA, cosmology=None, table=None):
    return structure_covariance(edges[None], np.array([0.3]), beta[None], cosmology or Cosmology(), table)[0]


def source_redshifts(cosmology):
    z = np.geomspace(0.05, 20, 20000)
    return np.interp(BETA, cosmology.beta(0.3, z), z)


@pytest.mark.parametrize(("length", "edges"), [(2000, EDGES), (1330, EDGES[[0, 1, 2, 4, 8]])])
def test_a_table_matches_direct_integration(length, edges):
    multipole, spectrum = (column[:length] for column in TABLE)
    expected = integrate(edges, multipole, np.broadcast_to(spectrum, (len(edges), len(edges), length)))
    assert error(one(edges, BETA[: len(edges)], table=(multipole, spectrum)), expected) < 1e-3


@pytest.mark.parametrize("cosmology", [Cosmology(), CURVED])
def test_source_planes_match_direct_integration(cosmology):
    pytest.importorskip("camb")
    sources, multipole = source_redshifts(cosmology), np.geomspace(0.2, 3e6, 400)
    z = np.geomspace(1e-5, sources.max(), 1500)
    matter, distance = power._matter_power(cosmology), cosmology.transverse_distance(z)
    spectra = [matter(np.log1p([a]), np.log(multipole / d))[0] for a, d in zip(z, distance, strict=True)]
    beta = cosmology.beta(z, sources[:, None]).clip(min=0)
    step = np.gradient(cosmology.to_astropy().comoving_distance(z).value)
    expected = integrate(EDGES, multipole, (beta[:, None] * beta * step) @ np.array(spectra))
    assert error(one(cosmology=cosmology), expected) < 1e-3


def test_amplitude_matches_ccl():
    pytest.importorskip("camb")
    ccl, ours = pytest.importorskip("pyccl"), Cosmology()
    theirs = ccl.Cosmology(
        Omega_c=ours.Om0 - ours.baryons,
        Omega_b=ours.baryons,
        h=ours.h,
        n_s=ours.ns,
        sigma8=ours.sigma8,
        matter_power_spectrum="camb",
        extra_parameters={"camb": {"halofit_version": "mead2020", "kmax": 100}},
    )
    chosen, multipole = [1, 2, 3, 8], np.geomspace(2, 1e6, 200)
    planes = [ccl.CMBLensingTracer(theirs, z_source=z, n_samples=500) for z in source_redshifts(ours)[chosen]]
    spectra = np.array([[ccl.angular_cl(theirs, a, b, multipole) for a in planes] for b in planes])
    assert error(one(EDGES[chosen], BETA[chosen]), integrate(EDGES[chosen], multipole, spectra)) < 5e-3


def test_many_awkward_clusters_are_semidefinite_and_independent():
    pytest.importorskip("camb")
    rng = np.random.default_rng(0)
    edges = np.sort(ARCMIN * rng.lognormal(1, 1.5, (3000, 8, 2)))
    beta, z = rng.uniform(-0.2, 1.1, (3000, 8)), rng.uniform(0, 1.5, 3000)
    edges[:, 1], beta[:, 1] = edges[:, 0] * (1 + 1e-6), beta[:, 0]
    edges[::2, 6], beta[::3, 7] = 0, np.nan
    covariance = structure_covariance(edges, z, beta, Cosmology())
    values = np.linalg.eigvalsh(covariance)
    assert (covariance == covariance.mT).all() and (values[:, 0] >= -1e-12 * values[:, -1]).all()
    assert not covariance[::2, 6].any() and not covariance[::3, 7].any()
    alone = structure_covariance(edges[-1:], z[-1:], beta[-1:], Cosmology())
    assert error(covariance[-1], alone[0]) < 1e-6


@pytest.mark.parametrize(
    "table", [([1, 2], [1]), ([2, 1], [1, 1]), ([1, 2], [1, -1]), ([1, 2], [1, np.nan]), ([0, 1], [1, 1])]
)
def test_bad_tables_are_refused(table):
    with pytest.raises(InputError, match="table of C_kappa"):
        one(table=table)


def test_reversed_edges_are_refused():
    with pytest.raises(InputError, match="inner radius"):
        one(EDGES[:, ::-1], table=TABLE)


def test_without_camb_its_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "camb", None)
    with pytest.raises(InputError, match="pip install camb"):
        one(cosmology=Cosmology(H0=71))
    assert one(table=TABLE).any()
