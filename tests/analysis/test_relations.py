import os
import subprocess
import sys

import numpy as np
import pytest

import pyhier
from pyhier.analysis import PUBLISHED, published_concentration


def test_equation_22(fit):
    mu, sigma = fit.population()
    precision, found = np.linalg.inv(sigma), pyhier.relation(fit)
    beta, gamma = (-precision[:, 1, i] / precision[:, 1, 1] for i in (0, 2))
    assert found.slopes["lnM"] == pytest.approx(beta)
    assert found.slopes["ln1pz"] == pytest.approx(gamma)
    assert found.alpha == pytest.approx(mu[:, 1] - beta * mu[:, 0] - gamma * mu[:, 2])
    assert found.scatter == pytest.approx(precision[:, 1, 1] ** -0.5)
    assert found.mean({"lnM": [33, 34], "ln1pz": 0.2})[:, 1] == pytest.approx(
        found.alpha + 34 * beta + 0.2 * gamma
    )


@pytest.mark.parametrize("on", [["lnT"], ["ln1pz", "lnT"], ["lnT", "lnc", "ln1pz"], []])
def test_least_squares_on_drawn_clusters(four_components, on):
    mu, sigma = four_components.population()
    x = np.random.default_rng(0).multivariate_normal(mu[7], sigma[7], 200_000)
    found = pyhier.relation(four_components, "lnM", on, pivots=dict.fromkeys(on[:1], 0.5))
    design = [x[:, four_components.components.index(name)] - found.pivots[name] for name in on]
    coefficients, squares = np.linalg.lstsq(np.stack([np.ones(len(x)), *design], 1), x[:, 0])[:2]
    assert [found.normalisation[7], *(found.slopes[name][7] for name in on)] == pytest.approx(
        coefficients, abs=0.05
    )
    assert found.scatter[7] == pytest.approx((squares[0] / len(x)) ** 0.5, rel=0.01)


def test_components_are_checked(snapshot_fit):
    assert pyhier.relation(snapshot_fit).on == ("lnM",)
    with pytest.raises(pyhier.InputError, match="without a redshift"):
        pyhier.relation(snapshot_fit, on=["ln1pz"])
    with pytest.raises(pyhier.InputError, match="twice"):
        pyhier.relation(snapshot_fit, "lnc", "lnc")


def test_published_formulae_take_masses_without_h():
    mass, z = np.array([1e13, 1e15]), 0.4
    duffy = 5.71 * (mass * 0.7 / 2e12) ** -0.084 * (1 + z) ** -0.47
    a, b = 0.520 + 0.385 * np.exp(-0.617 * z**1.21), -0.101 + 0.026 * z
    assert published_concentration("duffy08", mass, z) == pytest.approx(duffy)
    assert published_concentration("dutton14", mass, z) == pytest.approx(10**a * (mass * 0.7 / 1e12) ** b)


@pytest.mark.parametrize("name", PUBLISHED)
def test_many_redshifts_match_one_at_a_time(name):
    rng = np.random.default_rng(0)
    mass, z = 10 ** rng.uniform(13, 16, 500), rng.uniform(0.02, 2, 500)
    exact = published_concentration(name, mass[:20], z[:20])
    assert published_concentration(name, mass, z)[:20] == pytest.approx(exact, rel=1e-3)


def test_no_trace_and_no_torch(fit, tmp_path):
    code = f"""
import sys
from pyhier import load
from pyhier.analysis import compare, predict, published_concentration
from colossus.cosmology import cosmology
published_concentration("diemer15", 1e14, 0.3)
predict(load({str(fit.path)!r}), dict(lnM=[33.0]))
assert cosmology.current_cosmo is None and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.iterdir())


def test_mass_is_predicted_from_the_observables_if_there_are_any(fit, four_components):
    assert pyhier.relation(four_components, "lnM").on == ("lnT", "ln1pz")
    assert pyhier.relation(fit, "lnM").on == ("lnc", "ln1pz")


def test_pivots_as_plain_values(four_components):
    found = pyhier.relation(four_components, "lnM", pivots={"T": 4, "z": 0})
    assert found.pivots == pytest.approx({"lnT": np.log(4), "ln1pz": 0})
    for name in "M", "M200c":
        assert pyhier.relation(four_components, pivots={name: 3e14}).pivots["lnM"] == np.log(3e14)
    for pivots in {"M": 0}, {"z": -0.5}, {"M500c": 3e14}, {"M": 3e14, "lnM": 33}:
        with pytest.raises(pyhier.InputError, match="pivot"):
            pyhier.relation(four_components, pivots=pivots)
