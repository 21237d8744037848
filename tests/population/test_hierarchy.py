"""Populations beyond the paper's, against densities written out from the parameters that users see."""

import mocks
import numpy as np
import pytest
import torch
from scipy import special, stats

import pyhier
from pyhier.inference import engine
from pyhier.runtime.context import seeded
from pyhier.inference.mode import find_mode
from pyhier.lensing.literature import ln_mass_function, published_concentration
from pyhier.model import clusters
from pyhier.model.design import Design
from pyhier.model.hierarchy import population_of
from pyhier.model.marginal import MarginalLikelihood
from pyhier.model.population import Population
from pyhier.model.selection import Selection
from pyhier.runtime.processes import ProcessGroup
from pyhier.run.inputs import open_catalog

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
    config = engine.settle(catalog, config, ProcessGroup())
    likelihood = engine.build_likelihood(catalog, config, True, ProcessGroup())
    return catalog, config, likelihood, population_of(config, likelihood)


def moments(population, u):
    named = dict(zip(population.names, population.parameters(u).tolist(), strict=True)) | population.fixed
    names = population.components
    omega = [[named.get(f"rho_{a}_{b}", named.get(f"rho_{b}_{a}", 1)) for a in names] for b in names]
    mu, tau = (np.array([named[f"{kind}_{name}"] for name in names]) for kind in ("mu", "tau"))
    return named, mu, np.outer(tau, tau) * omega


def regression(mu, sigma, i, on):
    slopes = np.linalg.solve(sigma[np.ix_(on, on)], sigma[on, i])
    return lambda *x: mu[i] + sum(b * (v - mu[j]) for b, v, j in zip(slopes, x, on, strict=True)), np.sqrt(
        sigma[i, i] - slopes @ sigma[on, i]
    )


def brute_force(catalog, config, likelihood, population, u, i):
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
    x = [torch.tensor(part).reshape(1, -1) for part in np.broadcast_arrays(lensing, ln_c[..., None])]
    one = likelihood.select(slice(i, i + 1)).at(population.at(u).local)
    joint = joint * (one.log_prob(x).exp().view(len(mass), len(xi), -1).numpy() @ weights / weights.sum())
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
def test_each_clusters_term_and_mass(case, n, effects):
    catalog, config, likelihood, population = model(case, n, effects=effects)
    mode, shared = find_mode(population, likelihood, ProcessGroup()), likelihood.shared
    with seeded(0, "test"):
        u = mode.peak + 0.6 * torch.randn(4, population.size, dtype=torch.float64) @ mode.root.T
    reference, draws = population.at(mode.peak), population.at(u)
    design = Design(reference.local, shared.local(shared.normal()[1]), 0)
    marginal = MarginalLikelihood(likelihood, mode.site, reference, design, ProcessGroup())
    marginal.prepare(draws)
    assert marginal.refine(draws, 0.05) < 0.05
    assert (marginal.census()["clusters_on_series"] > n / 2) == (n > 100)
    terms, rows = marginal.of_clusters(draws), [*range(6), *np.flatnonzero(~catalog.has_profile)[:1]]
    constants = likelihood.log_normalisation().sum()
    np.testing.assert_allclose(terms.sum(0) - constants, marginal.log_prob(draws)[0], atol=0.01)
    table = clusters.summarise(likelihood, mode.site, draws.select(torch.arange(16) % 4))[0]
    for i in rows:
        log_integral, mass = np.transpose(
            [brute_force(catalog, config, likelihood, population, x, i) for x in u]
        )
        assert np.std(terms[i].numpy() - log_integral) < 3e-3
        assert float(table[i, 0]) == pytest.approx(mass.mean(), abs=0.05 * float(table[i, 1]))


def series_about_the_mode(case, n, widening, **changes):
    """Integrals, with draws that spread so many times as far as the posterior's."""
    *_, likelihood, population = model(case, n, **changes)
    mode = find_mode(population, likelihood, ProcessGroup())
    with seeded(0, "test"):
        u = mode.peak + widening * torch.randn(12, population.size, dtype=torch.float64) @ mode.root.T
    reference, draws = population.at(mode.peak), population.at(u)
    marginal = MarginalLikelihood(
        likelihood, mode.site, reference, Design(reference.local, reference.local, 0), ProcessGroup()
    )
    marginal.prepare(draws)
    return marginal, draws


def true_error(marginal, draws):
    return float((marginal.log_prob(draws)[0] - marginal.direct_log_prob(draws)).std())


def test_a_parent_far_below_its_cut_stays_on_the_series():
    marginal, draws = series_about_the_mode("mass_function", 2000, 0.3, population={"shape": "gaussian"})
    assert marginal.refine(draws, 0.05) < 0.05 and true_error(marginal, draws) < 0.05
    assert marginal.census()["clusters_on_tables"] < 40


def test_a_longer_series_comes_before_tables_for_many(monkeypatch):
    monkeypatch.setattr("pyhier.model.integrals._MOST_TERMS", 100)
    marginal, draws = series_about_the_mode("observable", 2000, 0.7)
    before = true_error(marginal, draws)
    assert marginal.refine(draws, 0.02) < 0.03 and true_error(marginal, draws) < min(0.02, before / 2)
    assert marginal._series.degree > 4 and marginal.census()["clusters_on_tables"] < 100


def test_observables_have_the_stated_prior_on_slopes_and_scatter():
    priors = {"observables": {"T": {"mass_slope_mean": 0.6, "mass_slope_sd": 0.2, "scatter_rate": 9}}}
    _, config, _, population = model("two_observables", 30, priors=priors)
    paper, differences = Population(config.priors), []

    def stated(u):
        mean, covariance, _ = population._moments(population.constrain(u)[0])
        values = []
        for i in (3, 4):
            slopes = torch.linalg.solve(covariance[:i, :i], covariance[:i, i])
            values += [mean[i, None], slopes, (covariance[i, i] - slopes @ covariance[:i, i]).sqrt()[None]]
        return torch.cat(values)

    for u in population.prior_mean() + 0.5 * torch.tensor(np.random.default_rng(0).normal(size=(4, 20))):
        expected = paper.log_prior(u[:9]) + torch.autograd.functional.jacobian(stated, u)[:, 9:].slogdet()[1]
        for prior, (*normal, scatter) in zip(
            config.priors.observables.values(), np.split(stated(u).numpy(), [5]), strict=True
        ):
            means, widths = (
                [prior.mu_mean, prior.mass_slope_mean, 0, 0, 0],
                [prior.mu_sd, prior.mass_slope_sd, 1, 3, 1],
            )
            expected += stats.norm(means[: len(normal)], widths[: len(normal)]).logpdf(normal).sum()
            expected += stats.gamma(2, scale=1 / prior.scatter_rate).logpdf(scatter)
        differences.append(float(population.log_prior(u) - expected))
    assert np.ptp(differences) < 1e-8


def test_a_mixture_keeps_the_moments_and_survives_storage():
    *_, population = model("mixture", 30, population={"components": 3}, effects=CALIBRATION)
    u = population.prior_mean() + 0.5 * torch.tensor(np.random.default_rng(0).normal(size=population.size))
    (named, mu, sigma), order = moments(population, u), [3, 0, 1, 2]
    mean, covariance = population.at(u).overall().moments()
    np.testing.assert_allclose(mean, mu[order])
    np.testing.assert_allclose(covariance, sigma[np.ix_(order, order)])
    assert named["mixture_offset_1"] < named["mixture_offset_2"] < named["mixture_offset_3"]
    stored = {name: torch.tensor(value, dtype=torch.float64) for name, value in named.items()}
    restored = population.restore(torch.tensor(mu), torch.tensor(sigma), stored)
    torch.testing.assert_close(restored, population.at(u))


def test_a_held_relation_is_the_published_one_away_from_the_pivot():
    catalog, _, likelihood, population = model("held_concentration", 30)
    named, mu, sigma = moments(population, population.prior_mean())
    mean, scatter = regression(mu, sigma, 1, [0, 2])
    mass, z = np.meshgrid(np.linspace(30, 35.5, 7), catalog.z_lens)
    got = likelihood.concentration(torch.tensor(mass), torch.tensor(mean(mass, np.log1p(z))))
    np.testing.assert_allclose(got.exp(), published_concentration("diemer15", np.exp(mass), z), rtol=2e-3)
    assert scatter == pytest.approx(named["scatter_lnc"])


def test_the_selection_of_many_clusters_is_summed_over_few_points():
    *_, likelihood, population = model("smooth_selection", 3000)
    draws = population.at(
        population.prior_mean() + 0.03 * torch.tensor(np.random.default_rng(0).normal(size=(9, 14)))
    )
    selection = Selection(likelihood)
    selection.refine(draws, 0.01)
    assert len(selection._few) < 1000
    assert selection.error(draws).std() < 0.01


def test_a_sharp_cut_on_an_exact_proxy_keeps_the_mass_functions_tail():
    *_, likelihood, population = model("mass_function", 30)
    selection, u = Selection(likelihood), population.prior_mean().repeat(2, 1)
    u[:, population.free.index("partial_lnrichness_1")] = torch.tensor([7.0, 16.0], dtype=torch.float64)
    exact = selection.points * torch.tensor([1, 1, 1, 0])
    sharp, sharper = selection.log_probs(population.at(u), exact).T
    torch.testing.assert_close(sharp, sharper, atol=0.02, rtol=0)
    torch.testing.assert_close(
        sharp, selection.log_probs(population.at(u), exact, fine=True)[:, 0], atol=0.01, rtol=0
    )


def test_one_shared_redshift_is_the_catalogues_whatever_the_pivot():
    catalog = pyhier.simulate("xxl", 5, tau=(0.5, 0.3, 0.0)).catalog
    config = pyhier.load_config(effects=LENSING, population={"pivot_redshift": 2.0})
    assert engine.settle(catalog, config, ProcessGroup()).population.pivot_redshift == pytest.approx(
        catalog.z_lens[0], rel=1e-3
    )


def test_an_observable_that_hardly_knows_mass_is_no_peak_under_a_mass_function():
    *_, likelihood, population = model("mass_function", 30)
    u = population.prior_mean().repeat(200, 1)
    u[:, population.free.index("partial_lnrichness_1")] = torch.linspace(-0.5, 2, 200, dtype=torch.float64)
    selection, draws = Selection(likelihood), population.at(u)
    coarse, fine = (selection.log_probs(draws, selection.points[:3], fine) for fine in (False, True))
    assert (coarse > fine - 0.05).all()
