"""Every way of measuring an observable, on any population and with a lensing mass, against a plain grid."""

import mocks
import numpy as np
import pytest
import torch
from scipy import stats

import pyhier
from pyhier.inference.laplace import find_mode
from pyhier.inference.resolve import prepare_clusters, resolve_config
from pyhier.lensing.literature import ln_mass_function
from pyhier.likelihood.forward import Haloes
from pyhier.marginal import cluster_posteriors, series
from pyhier.marginal.likelihood import MarginalLikelihood
from pyhier.population.cut import Cut
from pyhier.population.population import Population
from pyhier.population.selection import MASS_NODES
from pyhier.run.inputs import open_catalog
from pyhier.runtime.context import RunContext, seeded
from pyhier.runtime.processes import ProcessGroup

LN_MASS = np.linspace(29.5, 37, 126)
NORMALS, WEIGHTS = np.polynomial.hermite_e.hermegauss(13)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
COUNTS = np.arange(600)[:, None]


def noise_model(kind, true, error):
    """The density of a measurement and the chance that it exceeds a value, each for all true values."""
    if kind == "lognormal":
        return (
            lambda y: stats.norm(np.log(true), error / y).pdf(np.log(y)),
            lambda y: stats.norm(np.log(true), error / y).sf(np.log(y)),
        )
    if kind == "poisson":
        chances, noise = stats.poisson(true).pmf(COUNTS), stats.norm(COUNTS, max(error, 1e-3))
        return lambda y: (chances * noise.pdf(y)).sum(0), lambda y: (chances * noise.sf(y)).sum(0)
    noise = stats.norm(np.sqrt(true**2 + 3) if kind == "sz" else true, error)
    detected = true > 2 if kind == "sz" else 1
    return lambda y: detected * noise.pdf(y), lambda y: detected * noise.sf(y)


def brute_force(catalog, config, shear, named, i):
    """ln Z of one cluster given its redshift, and its mean halo mass, from the numbers that users see."""
    (name,), ln1pz = catalog.observables, np.log1p(catalog.z_lens[i])
    own = {key: catalog.column(key, name)[i] for key in pyhier.catalog.catalog.AS_MEASURED}
    pivots = np.log([config.population.pivot_mass, 1 + config.population.pivot_redshift])

    def relation(y):
        by_mass, by_redshift = LN_MASS - pivots[0], ln1pz - pivots[1]
        return (
            named[f"norm_{y}"] + named[f"slope_{y}_lnM"] * by_mass + named[f"slope_{y}_ln1pz"] * by_redshift
        )

    if config.population.shape == "mass_function":
        density = np.exp(
            ln_mass_function("tinker08", LN_MASS, np.array([ln1pz]), config.cosmology, "200c")[0]
        )
    else:
        rho, tau = named["rho_lnM_ln1pz"], named["tau_lnM"]
        centre = named["mu_lnM"] + rho * tau * (ln1pz - named["mu_ln1pz"]) / named["tau_ln1pz"]
        density = stats.norm(centre, tau * np.sqrt(1 - rho**2)).pdf(LN_MASS)

    # The observable's true value, with its depth, on a fine grid that has an edge where a signal is 2.
    mean, scatter = (
        relation(f"ln{name}") + np.log(np.nan_to_num(own["depth"], nan=1)),
        named[f"scatter_ln{name}"],
    )
    ln_true = np.log(2) + 0.01 * (np.arange(100 * mean[0] - 300, 100 * mean[-1] + 200).round() + 0.5)
    pdf, beyond = noise_model(config.observables[name].noise, np.exp(ln_true), own["measured_err"])
    if np.isfinite(own["measured"]):
        likelihood = pdf(own["measured"])
    else:
        likelihood = beyond(own["lower"]) if np.isfinite(own["lower"]) else 1 - beyond(own["upper"])
    if config.selection:
        threshold = config.selection.threshold or own["threshold"]
        if config.observables[name].noise == "lognormal":
            beyond = noise_model(
                "lognormal", np.exp(ln_true), own["measured_err"] * threshold / own["measured"]
            )[1]
        density = density / (density @ stats.norm(mean[:, None], scatter).pdf(ln_true) @ beyond(threshold))

    # The residuals of ln c and the lensing mass are on nodes, and the observable's is Gaussian given both.
    of_c, of_lensing = named[f"corr_lnc_ln{name}"], named[f"lensing_mass_correlation_{name}"]
    xi_c, xi_lensing = NORMALS[:, None], NORMALS
    ln_c = relation("lnc")[:, None, None] + named["scatter_lnc"] * xi_c
    lensing = (
        LN_MASS[:, None, None]
        + np.log(named["lensing_mass_bias"])
        + named["lensing_mass_scatter"] * xi_lensing
    )
    haloes = Haloes.of(*(torch.tensor(x).reshape(-1, 1) for x in np.broadcast_arrays(lensing, ln_c)))
    of_shear = shear.select(slice(i, i + 1)).log_prob(haloes).exp().view(len(LN_MASS), 13, 13).numpy()
    rest = scatter * np.sqrt(1 - of_c**2 - of_lensing**2)
    smoothed = np.convolve(likelihood, stats.norm(0, rest).pdf(0.01 * np.arange(-200, 201)), "same")
    given = mean[:, None, None] + scatter * (of_c * xi_c + of_lensing * xi_lensing)
    by_mass = density * ((of_shear * np.interp(given, ln_true, smoothed)) @ WEIGHTS @ WEIGHTS)
    return np.log(by_mass.sum()), LN_MASS @ by_mass / by_mass.sum()


@pytest.mark.parametrize(
    ("kind", "options", "on_series"),
    [
        ("lognormal", {}, True),
        ("normal", {}, True),
        ("normal", {"mass_function": True, "own_thresholds": True}, False),
        ("upper_limits", {}, True),
        ("lognormal_limits", {}, False),
        ("poisson", {"mass_function": True}, False),
        ("poisson", {"own_thresholds": True}, True),
        ("sz", {"mass_function": True}, True),
    ],
)
def test_each_clusters_term_and_mass(kind, options, on_series, monkeypatch):
    monkeypatch.setattr(series, "worthwhile", lambda *_: on_series)
    if kind == "lognormal":
        mock = mocks.survey_model(80, seed=1, miscentring=False)
    else:
        mock = mocks.measured(kind, 80, seed=1, **options)
    (name,) = mock.config["catalog"]["observables"]
    lensing = {"bias": {"mean": 0.9, "sd": 0.05}, "scatter": {"mean": 0.25, "sd": 0.04}}
    lensing["correlation"] = {name: {"mean": 0.4, "sd": 0.1}}
    config = pyhier.load_config(mock.config, effects={"lensing_mass": lensing}, concentration={})
    catalog, config = open_catalog(mock.columns, config)
    config = resolve_config(catalog, config, ProcessGroup())
    clusters = prepare_clusters(catalog, config, True, ProcessGroup())
    population = Population(config, clusters.components, clusters.shear.nuisance)

    mode = find_mode(population, clusters, RunContext())
    with seeded(0, "test"):
        u = mode.peak + 0.3 * torch.randn(64, population.size, dtype=torch.float64) @ mode.root.T
    marginal = MarginalLikelihood(clusters, mode.placement, population.at(u), 10_000, ProcessGroup())
    draws = population.at(u[:4])
    assert marginal.refine(draws, 0.05) < 0.05
    assert (marginal.census()["clusters_on_series"] > 40) == on_series
    terms = marginal.of_clusters(draws) - marginal._closed.log_redshift(draws, slice(None))
    table = cluster_posteriors.summarise(clusters, marginal.placement, draws.select(torch.arange(16) % 4))[0]

    # The faintest and brightest, and the first with each kind of limit.
    value, upper, lower = (catalog.column(key, name) for key in ("measured", "upper", "lower"))
    rows = {
        np.nanargmin(value),
        np.nanargmax(value),
        np.isfinite(upper).argmax(),
        np.isfinite(lower).argmax(),
    }
    values = [dict(zip(population.names, x.tolist(), strict=True)) for x in population.parameters(u[:4])]
    shears = [clusters.shear.at(population.at(x).nuisance) for x in u[:4]]
    for i in rows:
        log_integral, mass = np.transpose(
            [brute_force(catalog, config, *pair, i) for pair in zip(shears, values, strict=True)]
        )
        assert np.std(terms[i].numpy() - log_integral) < 3e-3, i
        assert float(table[0, i]) == pytest.approx(mass.mean(), abs=0.05 * float(table[1, i])), i


@pytest.mark.parametrize("kind", ["normal", "poisson", "sz"])
@pytest.mark.parametrize(
    ("width", "error"), [(0, 0), (0, 0.15), (0.1, 0), (0.1, 0.01), (0.3, 0.03), (0.3, 0.1)]
)
def test_a_cut_under_any_noise_keeps_the_right_share_of_a_lognormal(kind, width, error):
    rng, threshold = np.random.default_rng(0), 20.0
    true = 15 * np.exp(0.4 * rng.normal(size=2_000_000))
    expected = {"normal": true, "poisson": rng.poisson(true), "sz": np.sqrt(true**2 + 3)}[kind]
    measured = expected + error * threshold * rng.normal(size=len(true))
    kept = np.mean(measured >= threshold * np.exp(width * rng.normal(size=len(true))))

    cut, point = Cut("lnO", kind, width, *torch.zeros(4, 1)), torch.tensor([[np.log(threshold)], [error]])
    edges, log_weights, _ = cut.on_true_value(*point, MASS_NODES // 2)
    assert float(log_weights.exp().sum()) == pytest.approx(1, abs=1e-3)
    assert log_weights.exp().numpy().ravel() @ stats.norm(np.log(15), 0.4).sf(edges).ravel() == pytest.approx(
        kept, rel=0.01
    )


def test_the_likelihood_is_continuous_down_to_no_scatter_in_concentration():
    mock = mocks.population("mass_function", 20, seed=1)
    model = pyhier.MarginalModel.from_catalog(
        pyhier.read_catalog(mock.columns, mock.config["catalog"]), mock.config
    )
    values = model.parameters(model.initial_values) | {"scatter_lnc": torch.tensor([0, 1e-5])}
    assert float(model.log_likelihood(values).diff()) == pytest.approx(0, abs=0.01)
