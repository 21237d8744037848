import numpy as np
import pytest
import torch
from scipy import stats

from pyhier.runtime.context import seeded
from pyhier.population.gaussian import Gaussian, Site
from pyhier.model.population import Population
from pyhier.specification import Priors


def random_moments(n, seed):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(n, n + 2))
    return rng.normal(size=n), factor @ factor.T


@pytest.mark.parametrize("n", [2, 3, 5])
def test_density_and_conditioning_match_dense_algebra(n):
    (mean, covariance), (x, _) = random_moments(n, 0), random_moments(n, 1)
    gaussian, point = (
        Gaussian.from_moments(torch.tensor(mean), torch.tensor(covariance)),
        list(torch.tensor(x)),
    )
    assert float(gaussian.log_prob(point)) == pytest.approx(
        stats.multivariate_normal(mean, covariance).logpdf(x)
    )
    np.testing.assert_allclose(torch.stack(gaussian.points(gaussian.whiten(point))), x)
    d = n // 2
    gain = covariance[:d, d:] @ np.linalg.inv(covariance[d:, d:])
    got = gaussian.given(point[d:]).moments()
    np.testing.assert_allclose(got[0], mean[:d] + gain @ (x - mean)[d:])
    np.testing.assert_allclose(got[1], covariance[:d, :d] - gain @ covariance[d:, :d])


@pytest.mark.parametrize("n", [2, 3])
def test_product_with_a_site_is_bayes_theorem(n):
    (mean, covariance), (seen, noise) = random_moments(n, 2), random_moments(n, 3)
    precision = np.linalg.inv(noise)
    centre = seen + 0.3  # the same factor, expanded about another point
    site = Site(*(torch.tensor(part)[None] for part in (centre, precision @ (seen - centre), precision)))
    product, log_integral = Gaussian.from_moments(torch.tensor(mean), torch.tensor(covariance)).times(site)
    gain = covariance @ np.linalg.inv(covariance + noise)
    np.testing.assert_allclose(product.moments()[0][0, 0], mean + gain @ (seen - mean))
    np.testing.assert_allclose(product.moments()[1][0, 0], covariance - gain @ covariance)
    evidence = stats.multivariate_normal(mean, covariance + noise).logpdf(seen)
    assert float(log_integral) == pytest.approx(
        evidence - stats.multivariate_normal(seen, noise).logpdf(centre)
    )


@pytest.mark.parametrize(
    "components", [("lnM", "lnc"), ("lnM", "lnc", "ln1pz"), ("lnM", "lnc", "ln1pz", "lnM", "lnc")]
)
def test_prior_density_is_the_papers(components):
    """Eqs. 3, 4 and 7 in the named parameters, times the Jacobian that autograd finds."""
    population, n = Population(Priors(), components), len(components)
    with seeded(0, "test"):
        points = population.sample_prior(5)
    differences = []
    for u in points:
        mu, tau, rho = np.split(population.parameters(u).numpy(), [n, 2 * n])
        omega = np.eye(n)
        omega[np.triu_indices(n, 1)] = omega.T[np.triu_indices(n, 1)] = rho
        np.testing.assert_allclose(population.at(u).overall().moments()[1], np.outer(tau, tau) * omega)
        expected = (
            stats.norm([32, 1, 0.3, 32, 1][:n]).logpdf(mu).sum()
            + stats.gamma(2, scale=1 / 3).logpdf(tau).sum()
        )
        expected += 9 * np.linalg.slogdet(omega)[1]
        expected += float(torch.autograd.functional.jacobian(population.parameters, u).slogdet()[1])
        differences.append(float(population.log_prior(u)) - expected)
    assert np.ptp(differences) < 1e-9


def test_every_drawn_correlation_has_the_lkj_marginal():
    population = Population(Priors())
    with seeded(0, "test"):
        rho = population.parameters(population.sample_prior(40_000))[:, 6:]
    np.testing.assert_allclose(rho.std(0), 22**-0.5, rtol=0.015)
