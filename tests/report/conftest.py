from dataclasses import replace

import numpy as np
import pytest

import pyhier
from pyhier.inference.engine import population_of
from pyhier.inference.posterior import Check, Parameter
from pyhier.population import mixture
from pyhier.population.resolve_relations import with_relations

IDS = ["<b>x</b>", "$x_1$", "Cl 0024+17 α", r"$\notacommand{$"]


@pytest.fixture(scope="session")
def fit_columns():
    def fit(columns, **settings):
        return pyhier.fit(pyhier.read_catalog(columns), ess=400, device="cpu", **settings)

    return fit


@pytest.fixture(scope="session")
def run(tmp_path_factory, fit_columns):
    """A stored fit of 12 clusters with awkward ids and from 1 to 8 bins."""
    columns = pyhier.simulate("xxl", 12, seed=3, source_density=15.0).columns
    columns["cluster_id"] = np.array([*IDS, *(f"c{i}" for i in range(8))]).repeat(8)
    keep = (np.arange(8) < np.array([8, 5, 3, 1, *[8] * 8])[:, None]).ravel()
    folder = tmp_path_factory.mktemp("report") / "run"
    fit_columns({name: values[keep] for name, values in columns.items()}, out=folder, report=False)
    return folder


@pytest.fixture(scope="session")
def posterior(run):
    return pyhier.load(run)


@pytest.fixture(scope="session")
def odd_ids():
    return IDS


@pytest.fixture(scope="session")
def survey(fit_columns):
    """300 clusters, of which number 123 has one wild bin."""
    columns = pyhier.simulate("lsst", 300, seed=2).columns
    columns["gt"][123 * 8 + 4] += 9 * columns["gt_err"][123 * 8 + 4]
    return fit_columns(columns)


@pytest.fixture(scope="session")
def untrusted_chains(posterior):
    """The same draws as if from four chains, of which one diverged."""
    rng, shape = np.random.default_rng(0), (4, 100)
    diverging = np.zeros(shape, bool)
    diverging[1, :7] = True
    return replace(
        posterior,
        config=pyhier.load_config(posterior.config, method="nuts"),
        draws={name: values.ravel()[:400].reshape(shape) for name, values in posterior.draws.items()},
        parameters={
            name: Parameter(p.mean, p.sd, p.q16, p.q50, p.q84, p.ess, 300.0, 1.004)
            for name, p in posterior.parameters.items()
        },
        sample_stats={
            "energy": rng.normal(size=shape),
            "tree_depth": rng.integers(2, 5, shape),
            "diverging": diverging,
        },
        checks={
            "divergences": Check(7.0, "<=", 0, False, "Take <smaller> steps."),
            "r_hat": Check(1.01002, "<=", 1.01, False, "Warm up for longer."),
            "bfmi": Check(None, ">=", 0.3, False, "Warm up for longer."),
        },
    )


@pytest.fixture(scope="session")
def proxied():
    """30 clusters in 500c, three with no profile, with two observables, a shear bias and known offsets."""
    config = {
        "model": {"mass_definition": "500c"},
        "effects": {"calibration": {"shear_bias": {"mean": 0.01, "sd": 0.02}}},
    }
    laws = {"T": {"normalisation": 5, "mass_slope": 0.6}, "L_X": {"normalisation": 1e44, "missing": 0.2}}
    mock = pyhier.simulate(
        "lsst", 30, config=config, mu=(33.3, 1, 0.3), source_density=30.0, observables=laws
    )
    mock.columns["gt"][: 3 * 8] = np.nan
    mock.columns["offset_mpc"] = np.where(np.arange(30) == 5, 0.05, 0.0).repeat(8)
    return pyhier.fit(mock.catalog, config, ess=200, device="cpu")


@pytest.fixture(scope="session")
def reshaped(proxied):
    """The same draws as if from a sample selected on T, under another shape of population."""

    def under(shape):
        population = {"shape": shape, "pivot_mass": 3e14, "pivot_width": 0.6, "pivot_redshift": 0.35}
        draws, parameters = dict(proxied.draws), dict(proxied.parameters)
        if shape == "mixture":
            parts = dict(zip(mixture.names(2), [0.5, 0.5, -0.4, 0.4, 0.3, 0.3], strict=True))
            draws |= {name: value + 0.01 * draws["rho_lnM_lnc"] for name, value in parts.items()}
        if shape == "mass_function":
            population["concentration"] = "duffy08"
        selection = {"observable": "T", "threshold": [2.0, 3.0], "redshifts": [0.1, 0.8]}
        config = pyhier.load_config(proxied.config, population=population, selection=selection)
        made = replace(proxied, config=with_relations(proxied.catalog, config))
        model = population_of(made)
        hidden = {name: draws.pop(name) for name in model.hidden}
        parameters = {name: parameter for name, parameter in parameters.items() if name not in hidden}
        return replace(made, draws=draws, parameters=parameters, fixed=model.fixed, hidden=hidden)

    return under
