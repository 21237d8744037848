"""Small or lopsided samples that are hard to fit, and the catalogues behind the reference posteriors."""

import json
from pathlib import Path

import numpy as np

from . import gaussian, parents, survey, theory
from .mock import Mock, keep_rows

REFERENCE_FOLDER = Path(__file__).parent / "references"


def _observe(rng, clusters, ln_mass, bins, radii, source_density):
    """Columns of shape (clusters, bins), for lenses of mass `ln_mass`."""
    z, annuli = np.expm1(clusters["ln1pz"]), survey.Bins(radii, bins, averaged=False)
    signal, _ = survey.reduced_shear(annuli, ln_mass, clusters["lnc"], z)
    return survey.observe(rng, annuli, z, signal, source_density)


def plain(n, *, seed=0, ln_mass=32.5, source_density=12.0, bins=8, radii=(0.2, 3.0), priors=None):
    """The paper's model and nothing else. The defaults are like Euclid's survey."""
    rng, mu = np.random.default_rng(seed), gaussian.means(ln_mass)
    clusters = gaussian.draw(rng, mu, n)
    columns = _observe(rng, clusters, clusters["lnM"], bins, radii, source_density)
    return Mock(
        columns=survey.rows(columns),
        clusters={"cluster_id": columns["cluster_id"][:, 0], **clusters},
        parameters=gaussian.parameters(gaussian.COMPONENTS, mu, gaussian.COVARIANCE),
        config={"priors": priors} if priors else {},
        ignored={},
    )


def ordinary():
    """25 clusters, each with a signal-to-noise of about 4."""
    return plain(25, seed=1, ln_mass=33.3)


def plateau():
    """20 faint clusters under a wide prior. They hardly rule out masses too low to lens at all."""
    return plain(20, seed=1, ln_mass=32.0, source_density=3.0, priors={"lnM": {"mu_sd": 10.0}})


def wild_bin():
    """20 faint clusters, of which the first has gt = 1.9 in its innermost bin.

    Only a halo whose critical curve lies just inside that bin comes near such a shear. So that cluster's
    likelihood is a thin ridge, far from the other clusters'.
    """
    mock = plain(20, seed=3, source_density=4.0)
    mock.columns["gt"][0] = 1.9
    return mock


REFERENCES = {"ordinary": ordinary, "plateau": plateau, "wild_bin": wild_bin}


def fingerprint(mock):
    """A number that changes if the catalogue does, as it would if numpy changed its random numbers."""
    return float(np.sum(mock.columns["gt"] / mock.columns["gt_err"]))


def reference(name):
    """One of `REFERENCES`: the mock, and its posterior as `scripts/make_references.py` stored it."""
    mock, stored = REFERENCES[name](), json.loads((REFERENCE_FOLDER / f"{name}.json").read_text())
    if not np.isclose(fingerprint(mock), stored["fingerprint"], rtol=0, atol=1e-3):
        raise RuntimeError(f"the mock {name!r} has changed: run scripts/make_references.py")
    return mock, stored["parameters"]


def spt_like(n=343, lenses=19, *, seed=0):
    """Clusters selected on an SZ significance xi > 5. Only a few of the most significant have shear.

    The masses are a mixture of Gaussians, the concentrations follow Diemer & Kravtsov's relation, and the
    lensing masses have a bias and a scatter. The config models all of that.
    """
    rng, candidates = np.random.default_rng(seed), 20 * n
    bias, scatter = 0.94, 0.21  # of the lensing mass

    parent = parents.mixture(rng, gaussian.means(33.6), candidates)
    ln_xi = np.log(5) + 1.3 * (parent["lnM"] - 34.2) + 0.2 * rng.normal(size=candidates)
    parent["xi"] = np.exp(ln_xi) + rng.normal(size=candidates)
    clusters = keep_rows(parent, np.flatnonzero(parent["xi"] > 5)[:n])
    median = theory.diemer15().ev(clusters["ln1pz"], clusters["lnM"])
    clusters["lnc"] = median + parents.SCATTER_LNC * rng.normal(size=n)
    clusters["lnM_lens"] = clusters["lnM"] + np.log(bias) + scatter * rng.normal(size=n)

    columns = _observe(rng, clusters, clusters["lnM_lens"], bins=8, radii=(0.75, 2.5), source_density=6.0)
    columns |= {"xi": clusters["xi"][:, None], "xi_err": 1.0}
    # A cluster without shear keeps one row, in which the profile's columns are blank.
    has_shear = np.isin(np.arange(n), rng.choice(np.argsort(-clusters["xi"])[: 4 * lenses], lenses, False))
    for name in ("radius_mpc", "gt", "gt_err"):
        columns[name] = np.where(has_shear[:, None], columns[name], np.nan)
    kept = has_shear[:, None] | (np.arange(8) == 0)

    lensing_mass = {"bias": {"mean": bias, "sd": 0.07}, "scatter": {"mean": scatter, "sd": 0.04}}
    config = {
        "catalog": {"observables": ["xi"]},
        "selection": {"observable": "xi", "threshold": 5.0},
        "population": {"shape": "mixture", "components": 2, "concentration": "diemer15"},
        "effects": {"lensing_mass": lensing_mass},
        "priors": {"lnM": {"mu_mean": 34.0}},
    }
    return Mock(
        columns=keep_rows(survey.rows(columns), kept.ravel()),
        clusters={"cluster_id": columns["cluster_id"][:, 0], **clusters},
        parameters={"lensing_mass_bias": bias, "lensing_mass_scatter": scatter},
        config=config,
        ignored={},
    )
