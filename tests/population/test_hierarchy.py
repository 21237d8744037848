"""Populations beyond the paper's, against densities written out from the parameters that users see."""

from itertools import product

import mocks
import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import pyhier
from pyhier.inference.laplace import find_mode
from pyhier.inference.resolve import prepare_clusters, resolve_config
from pyhier.lensing.literature import ln_mass_function, published_concentration
from pyhier.likelihood.forward import Haloes
from pyhier.marginal import cluster_posteriors, refinement, series
from pyhier.marginal.closed_terms import ClosedTerms
from pyhier.marginal.likelihood import MarginalLikelihood
from pyhier.marginal.refinement import Goal
from pyhier.population.draws import LENSING_MASS, PopulationDraws
from pyhier.population.gaussian import Gaussian
from pyhier.population.population import Population
from pyhier.population.published import LN_MASS_RANGE
from pyhier.population.selection import MASS_NODES, SimpleCuts, describe_clusters, log_selection
from pyhier.run.inputs import open_catalog
from pyhier.runtime.context import RunContext, seeded
from pyhier.runtime.processes import ProcessGroup

LENSING = {
    "lensing_mass": {
        "bias": {"mean": 0.8, "sd": 0.05},
        "scatter": 0.3,
        "mass_slope": 0.1,
        "redshift_slope": -0.3,
    }
}
CALIBRATION = {"calibration": {"shear_bias": {"mean": 0, "sd": 0.05}}}


def model(case, n, **changes):
    mock = mocks.population(case, n, seed=1, source_density=20)
    catalog, config = open_catalog(mock.columns, pyhier.load_config(mock.config, **changes))
    config = resolve_config(catalog, config, ProcessGroup())
    clusters = prepare_clusters(catalog, config, True, ProcessGroup())
    return catalog, config, clusters, Population(config, clusters.components, clusters.shear.nuisance)


def about_the_mode(clusters, population, widening, count):
    """Integrals, with coordinates of draws that spread so many times as far as the posterior's."""
    mode = find_mode(population, clusters, RunContext())
    with seeded(0, "test"):
        u = mode.peak + widening * torch.randn(128, population.size, dtype=torch.float64) @ mode.root.T
    return MarginalLikelihood(clusters, mode.placement, population.at(u), 10_000, ProcessGroup()), u[:count]


def moments(population, u):
    values = population.reported(population.constrain(u[None])[0], [*population.names, *population.hidden])
    named = {name: float(value) for name, value in values.items()} | population.fixed
    names = population.components
    omega = [[named.get(f"rho_{a}_{b}", named.get(f"rho_{b}_{a}", 1)) for a in names] for b in names]
    mu, tau = (np.array([named[f"{kind}_{name}"] for name in names]) for kind in ("mu", "tau"))
    return named, mu, np.outer(tau, tau) * omega


def regression(mu, sigma, i, on):
    slopes = np.linalg.solve(sigma[np.ix_(on, on)], sigma[on, i])
    return lambda *x: mu[i] + sum(b * (v - mu[j]) for b, v, j in zip(slopes, x, on, strict=True)), np.sqrt(
        sigma[i, i] - slopes @ sigma[on, i]
    )


def brute_force(catalog, config, clusters, population, u, i):
    """ln Z of one cluster, and its mean halo mass, on a grid in (halo mass, lensing scatter, c)."""
    (named, mu, sigma), z = moments(population, u), np.log1p(catalog.z_lens[i])
    mass, step = np.linspace(28, 37, 150, retstep=True)
    scatter, weights = np.polynomial.hermite_e.hermegauss(15 if "lensing_mass" in config.effects else 1)
    xi, c_weights = np.polynomial.hermite_e.hermegauss(21)
    mean, sd = regression(mu, sigma, 0, [2])
    density = stats.norm(mean(z), sd).pdf(mass)
    if config.population.shape == "mixture":
        parts = [[named[f"mixture_{key}_{k}"] for key in ("weight", "offset", "width")] for k in (1, 2)]
        density = sum(w * stats.norm(mean(z) + offset, width).pdf(mass) for w, offset, width in parts)
    elif config.population.shape == "mass_function":
        density = np.exp(ln_mass_function("tinker08", mass, np.array([z]), config.cosmology, "200c")[0])
    if config.selection:
        mean, sd = regression(mu, sigma, 3, [0, 2])
        blur = np.sqrt(sd**2 + catalog.observed_covariance[i, 0, 0])
        density /= density @ special.ndtr((mean(mass, z) - np.log(config.selection.threshold)) / blur) * step
    mean, sd = regression(mu, sigma, 1, [0, 2])
    ln_c = mean(mass, z)[:, None] + sd * xi
    joint = density[:, None] * step * c_weights / c_weights.sum()
    if np.isfinite(value := catalog.observed[i, 0]):
        mean, sd = regression(mu, sigma, 3, [0, 1, 2])
        joint = joint * stats.norm(
            mean(mass[:, None], ln_c, z), np.hypot(sd, catalog.observed_covariance[i, 0, 0] ** 0.5)
        ).pdf(value)
    lensing = mass[:, None, None] + 0 * scatter
    if len(scatter) > 1:
        lensing = (
            lensing
            + np.log(named["lensing_mass_bias"])
            + 0.1 * (lensing - np.log(3e14))
            - 0.3 * (z - np.log(1.5))
            + 0.3 * scatter
        )
    x = [torch.tensor(part).reshape(-1, 1) for part in np.broadcast_arrays(lensing, ln_c[..., None])]
    one = clusters.shear.select(slice(i, i + 1)).at(population.at(u).nuisance)
    likelihood = one.log_prob(Haloes.of(*x)).exp().view(len(mass), len(xi), -1).numpy()
    joint = joint * (likelihood @ weights / weights.sum())
    return np.log(joint.sum()) + stats.norm(mu[2], sigma[2, 2] ** 0.5).logpdf(z), mass @ joint.sum(
        1
    ) / joint.sum()


@pytest.mark.parametrize(
    ("case", "n", "effects"),
    [
        ("missing", 30, LENSING | CALIBRATION),
        ("missing", 400, LENSING | CALIBRATION),
        ("mixture", 30, LENSING),
        ("mixture", 400, CALIBRATION),
        ("selection", 600, {}),
        ("mass_function", 30, {}),
        ("mass_function", 600, {}),
    ],
)
def test_each_clusters_term_and_mass(case, n, effects, monkeypatch):
    monkeypatch.setattr(series, "worthwhile", lambda *_: n > 100)
    catalog, config, clusters, population = model(case, n, effects=effects)
    marginal, u = about_the_mode(clusters, population, 0.6, 4)
    draws = population.at(u)
    assert marginal.refine(draws, 0.05) < 0.05
    assert (marginal.census()["clusters_on_series"] > n / 2) == (n > 100)
    terms, rows = marginal.of_clusters(draws), [*range(6), *np.flatnonzero(~catalog.has_profile)[:1]]
    constants = clusters.shear.log_normalisation().sum()
    np.testing.assert_allclose(terms.sum(0) - constants, marginal.log_prob(draws), atol=0.01)
    table = cluster_posteriors.summarise(clusters, marginal.placement, draws.select(torch.arange(16) % 4))[
        0
    ].T
    for i in rows:
        log_integral, mass = np.transpose(
            [brute_force(catalog, config, clusters, population, x, i) for x in u]
        )
        assert np.std(terms[i].numpy() - log_integral) < 3e-3
        assert float(table[i, 0]) == pytest.approx(mass.mean(), abs=0.05 * float(table[i, 1]))


def series_about_the_mode(case, n, widening, **changes):
    *_, clusters, population = model(case, n, **changes)
    marginal, u = about_the_mode(clusters, population, widening, 12)
    return marginal, population.at(u)


def true_error(marginal, draws):
    direct = marginal._workspace.directly(torch.arange(len(marginal.clusters)), draws, finer=1).sum(0)
    return float((marginal.log_prob(draws) - direct - marginal._closed.log_prob(draws)).std())


def test_a_parent_far_below_its_cut_stays_on_the_series():
    marginal, draws = series_about_the_mode("mass_function", 2000, 0.3, population={"shape": "gaussian"})
    assert marginal.refine(draws, 0.05) < 0.05 and true_error(marginal, draws) < 0.05
    assert marginal.census()["clusters_on_tables"] < 40


def test_a_longer_series_comes_before_tables_for_many(monkeypatch):
    monkeypatch.setattr(series.Series, "_plan", lambda *_: 2)
    marginal, draws = series_about_the_mode("observable", 2000, 0.7)
    before = true_error(marginal, draws)
    assert marginal.refine(draws, 0.02) < 0.03 and true_error(marginal, draws) < min(0.02, before / 2)
    assert marginal.integrators[1].expansion.generations > 2 and marginal.census()["clusters_on_tables"] < 100


def test_the_priors_are_on_the_numbers_that_papers_quote():
    """They are checked on slopes, scatters and correlations that are regressed from the whole covariance."""
    table = {"mass_slope": {"mean": 0.6, "sd": 0.2}, "scatter": {"mean": 0.15, "sd": 0.075}}
    _, config, _, population = model("two_observables", 30, observables={"T": table})
    pivots = np.log([config.population.pivot_mass, 1 + config.population.pivot_redshift])
    paper, differences = Population(pyhier.Config()), []

    def quoted(u):
        named = dict(zip(population.names, population.parameters(u), strict=True))
        names = population.components
        mean, tau = (torch.stack([named[f"{kind}_{name}"] for name in names]) for kind in ("mu", "tau"))
        rho = [
            [named.get(f"rho_{a}_{b}", named.get(f"rho_{b}_{a}", tau[0] ** 0)) for a in names] for b in names
        ]
        covariance = tau[:, None] * torch.stack([torch.stack(row) for row in rho]) * tau
        slopes = torch.linalg.solve(covariance[[0, 2]][:, [0, 2]], covariance[[0, 2]])
        residual = (covariance - covariance[[0, 2]].T @ slopes)[[1, 3, 4]][:, [1, 3, 4]]
        scatter = residual.diagonal().sqrt()
        norm = mean + (torch.tensor(pivots) - mean[[0, 2]]) @ slopes
        correlations = (residual / scatter / scatter[:, None])[[0, 0, 1], [1, 2, 2]]
        return torch.cat([norm[3:], slopes[:, 3:].flatten(), scatter[1:], correlations])

    for u in population.prior_mean() + 0.3 * torch.tensor(np.random.default_rng(0).normal(size=(4, 20))):
        values, tables = quoted(u).numpy(), config.observables.values()
        means = [*(table.ln_normalisation.mean for table in tables), 0, 0.6, 0, 0]
        widths = [*(table.ln_normalisation.sd for table in tables), 2, 0.2, 3, 3]
        expected = stats.norm(means, widths).logpdf(values[:6]).sum()
        expected += stats.gamma([2, 4], scale=[1 / 3, 0.0375]).logpdf(values[6:8]).sum()
        a, b, c = values[8:]
        expected += np.log(1 - a * a - b * b - c * c + 2 * a * b * c)  # LKJ(2) is the determinant
        expected += paper.log_prior(u[None, :9])[0]
        expected += torch.autograd.functional.jacobian(quoted, u)[:, 9:].slogdet()[1]
        differences.append(float(population.log_prior(u[None]) - expected))
        reported = dict(zip(population.names, population.parameters(u).tolist(), strict=True))
        names = ("norm_lnT", "slope_lnT_lnM", "scatter_lnT", "corr_lnrichness_lnT")
        assert [reported[name] for name in names] == pytest.approx(values[[1, 3, 7, 10]])
    assert np.ptp(differences) < 1e-8


def test_any_number_of_a_relation_can_be_fixed():
    tables = {"T": {"mass_slope": 2 / 3, "correlation": {"richness": 0.4}}, "richness": {"scatter": 0.2}}
    concentration = {"mass_slope": 0, "redshift_slope": 0}
    *_, population = model("two_observables", 30, observables=tables, concentration=concentration)
    stated = {"slope_lnT_lnM": 2 / 3, "corr_lnrichness_lnT": 0.4, "scatter_lnrichness": 0.2, "rho_lnM_lnc": 0}
    assert {name: population.fixed[name] for name in stated} == pytest.approx(stated)
    with seeded(0, "test"):
        values = population.parameters(population.sample_prior(200))
    possible = values[values.isfinite().all(1)]
    assert len(possible) > 100 and possible.std(0).min() > 1e-3


@pytest.mark.parametrize("case", ["two_observables", "mass_function"])
def test_the_jacobian_of_the_coordinates_is_exact(case):
    lensing = LENSING["lensing_mass"] | {"correlation": {"richness": {"mean": 0.3, "sd": 0.1}}}
    *_, population = model(case, 30, effects={"lensing_mass": lensing} | CALIBRATION)

    def sites(u):
        return torch.cat(list(population.constrain(u[None])[0].values()))

    offsets = torch.tensor(np.random.default_rng(0).normal(size=(4, population.size)))
    for u in population.prior_mean() + 0.5 * offsets:
        values, log_jacobian = population.constrain(u[None])
        expected = torch.autograd.functional.jacobian(sites, u).slogdet()[1]
        assert float(log_jacobian) == pytest.approx(float(expected), abs=1e-9)
        torch.testing.assert_close(population.unconstrain(values)[0], u)


def test_a_mixture_keeps_the_moments_and_survives_storage():
    *_, population = model("mixture", 30, population={"components": 3}, effects=CALIBRATION)
    u = population.prior_mean() + 0.5 * torch.tensor(np.random.default_rng(0).normal(size=population.size))
    (named, mu, sigma), overall = moments(population, u), population.at(u).overall()
    to_variables = np.array([[0, 0, 0, 1], [1, 0, 0, 0], [1 / 3, -1, 0, 0], [0, 0, 1, 0]])
    np.testing.assert_allclose(overall.mean[:, 0], to_variables @ mu)
    np.testing.assert_allclose(overall.covariance[..., 0], to_variables @ sigma @ to_variables.T)
    assert named["mixture_offset_1"] < named["mixture_offset_2"] < named["mixture_offset_3"]
    stored = {name: torch.tensor([value], dtype=torch.float64) for name, value in named.items()}
    restored, original = population.draws_of_reported(stored), population.at(u)
    torch.testing.assert_close((restored.parts[1:], restored[1:]), (original.parts[1:], original[1:]))


def test_a_held_relation_is_the_published_one_away_from_the_pivot():
    catalog, _, clusters, population = model("held_concentration", 30)
    named, mu, sigma = moments(population, population.prior_mean())
    mean, scatter = regression(mu, sigma, 1, [0, 2])
    z, mass = np.meshgrid(catalog.z_lens, np.linspace(30, 35.5, 7))
    got = clusters.haloes(Haloes.of(torch.tensor(mass), torch.tensor(mean(mass, np.log1p(z))))).ln_c
    np.testing.assert_allclose(got.exp(), published_concentration("diemer15", np.exp(mass), z), rtol=2e-3)
    assert scatter == pytest.approx(named["scatter_lnc"])


def test_the_selection_of_many_clusters_is_summed_over_few_points():
    *_, clusters, population = model("smooth_selection", 3000)
    draws = population.at(
        population.prior_mean() + 0.03 * torch.tensor(np.random.default_rng(0).normal(size=(9, 14)))
    )
    closed, processes = ClosedTerms(clusters), ProcessGroup()
    refinement.refine(
        lambda: refinement.assess(closed.errors(draws), processes),
        Goal(0.01, 0.01, 0, 1),
        1e12,
        lambda *_: None,
    )
    assert closed._selection()[0].points.shape[1] < 1000
    every = SimpleCuts.of(clusters.cut, describe_clusters(clusters.measurements, clusters.cut))
    exact = closed.log_redshift(draws, slice(None)) - log_selection(draws, every, None)
    assert (closed.log_prob(draws) - exact.sum(0)).std() < 0.01
    assert (closed.of_clusters(draws) - exact).std(1).mean() < 1e-3


def under_a_mass_function(partials):
    """ln P_i as a function of points and nodes, and the clusters' points, for ties of richness to mass."""
    *_, clusters, population = model("mass_function", 30)
    u, place = population.prior_mean().repeat(len(partials), 1), population.coordinates.index
    rho = (torch.tensor(partials, dtype=torch.float64) / 2).tanh()  # of richness and mass, at an sd of 0.6
    u[:, place("slope_lnrichness_lnM")] = 0.6 * rho / clusters.mass_function.pivot.width
    u[:, place("scatter_lnrichness")] = (0.6 * (1 - rho**2).sqrt()).log()

    def log_probs(points, nodes=MASS_NODES):
        return log_selection(
            population.at(u), SimpleCuts.of(clusters.cut, points), clusters.mass_function, nodes
        )

    return log_probs, describe_clusters(clusters.measurements, clusters.cut)


def test_a_sharp_cut_on_an_exact_proxy_keeps_the_mass_functions_tail():
    log_probs, points = under_a_mass_function([7.0, 16.0])
    exact = points * torch.tensor([[1], [1], [1], [0], [1]])
    sharp, sharper = log_probs(exact).T
    torch.testing.assert_close(sharp, sharper, atol=0.02, rtol=0)
    torch.testing.assert_close(sharp, log_probs(exact, 8 * MASS_NODES)[:, 0], atol=0.01, rtol=0)


@pytest.mark.parametrize("slope", [-1.5, -0.3, 0.3, 0.8, 1.5])
def test_the_selection_under_a_mass_function_matches_scipy(slope):
    function, ln1pz = model("mass_function", 30)[2].mass_function, torch.tensor(0.4, dtype=torch.float64)
    centre, width, _ = function.pivot
    mean, root = ln1pz.new_tensor([0, centre]), ln1pz.new_tensor([[0, slope * width], [0, width]])
    draws = PopulationDraws.of(
        Gaussian(("lnO", LENSING_MASS), mean[:, None], root[..., None]), torch.zeros(0, 1, 1)
    )
    grid = np.linspace(*LN_MASS_RANGE, 3000)
    ln_density = function.log_factor(torch.tensor(grid), ln1pz).numpy() + stats.norm(centre, width).logpdf(
        grid
    )

    def integrand(x, cut, blur):
        return np.exp(np.interp(x, grid, ln_density)) * special.ndtr(slope * (x - cut) / blur)

    errors = {}
    for cut, blur in product(centre + np.array([-2, 0, 1.5]), [0.003, 0.05, 0.3, 1, 3]):
        breaks = cut + np.array([-0.05, 0, 0.05])
        expected, _ = integrate.quad(
            integrand, *grid[[0, -1]], (cut, blur), points=breaks, epsrel=1e-4, limit=200
        )
        point = SimpleCuts(
            "lnO", *ln1pz.new_tensor([ln1pz, 0, slope * (cut - centre), blur, 0]).view(5, 1, 1)
        )
        errors[cut, blur] = abs(float(log_selection(draws, point, function)) - np.log(expected))
    assert max(errors.values()) < 0.01, errors


def test_one_shared_redshift_is_the_catalogues_whatever_the_pivot():
    catalog = pyhier.simulate("xxl", 5, tau=(0.5, 0.3, 0.0)).catalog
    config = pyhier.load_config(effects=LENSING, population={"pivot_redshift": 2.0})
    assert resolve_config(catalog, config, ProcessGroup()).population.pivot_redshift == pytest.approx(
        catalog.z_lens[0], rel=1e-3
    )


def test_an_observable_that_hardly_knows_mass_is_no_peak_under_a_mass_function():
    log_probs, points = under_a_mass_function(np.linspace(-0.5, 2, 200))
    coarse, fine = log_probs(points[:, :3]), log_probs(points[:, :3], 8 * MASS_NODES)
    assert (coarse > fine - 0.05).all()
