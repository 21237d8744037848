import numpy as np
import pytest
import torch
from scipy import stats

from pyhier.population.gaussian import Gaussian, GaussianFactor, eigh
from pyhier.population.population import Population
from pyhier.runtime.context import seeded
from pyhier.specification import Specification


def gaussian_of(mean, covariance):
    return Gaussian.from_covariance("abcde"[: len(mean)], torch.tensor(mean), torch.tensor(covariance))


def random_moments(n, seed):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(n, n + 2))
    return rng.normal(size=n), factor @ factor.T


@pytest.mark.parametrize("n", [2, 3, 5])
def test_density_and_conditioning_match_dense_algebra(n):
    (mean, covariance), (x, _) = random_moments(n, 0), random_moments(n, 1)
    gaussian, point = gaussian_of(mean, covariance), list(torch.tensor(x))
    assert float(gaussian.log_prob(point)) == pytest.approx(
        stats.multivariate_normal(mean, covariance).logpdf(x)
    )
    np.testing.assert_allclose(torch.stack(gaussian.points(gaussian.whiten(point))), x)
    d = n // 2
    gain = covariance[:d, d:] @ np.linalg.inv(covariance[d:, d:])
    got = gaussian.given(dict(zip(gaussian.names[d:], point[d:], strict=True)))
    np.testing.assert_allclose(got.mean, mean[:d] + gain @ (x - mean)[d:])
    np.testing.assert_allclose(got.covariance, covariance[:d, :d] - gain @ covariance[d:, :d])


@pytest.mark.parametrize("n", [2, 3])
def test_product_with_a_factor_is_bayes_theorem(n):
    (mean, covariance), (seen, noise) = random_moments(n, 2), random_moments(n, 3)
    precision = np.linalg.inv(noise)
    centre = seen + 0.3  # the same factor, expanded about another point
    factor = GaussianFactor(*map(torch.tensor, (centre, precision @ (seen - centre), precision)))
    product, log_integral = gaussian_of(mean, covariance).times(factor)
    gain = covariance @ np.linalg.inv(covariance + noise)
    np.testing.assert_allclose(product.mean, mean + gain @ (seen - mean))
    np.testing.assert_allclose(product.covariance, covariance - gain @ covariance)
    evidence = stats.multivariate_normal(mean, covariance + noise).logpdf(seen)
    assert float(log_integral) == pytest.approx(
        evidence - stats.multivariate_normal(seen, noise).logpdf(centre)
    )


def awkward_loadings(rows, columns):
    """A batch of matrices, (batch, rows, columns): plain ones, and then each way of being singular."""
    loadings = np.random.default_rng(0).normal(size=(200, rows, columns))
    loadings[0] = 0
    loadings[1] = np.eye(rows, columns)  # equal eigenvalues
    loadings[2:20, 0] = 0
    loadings[20:40, -1] = 0
    loadings[40:60, 0] = loadings[40:60, -1]
    loadings[60:80] = loadings[60:80, :1] * np.arange(1, rows + 1)[:, None]
    loadings[80:100] *= np.geomspace(1e-8, 1, rows)[:, None]
    return loadings


@pytest.mark.parametrize("n", [2, 3])
def test_eigh_matches_numpy(n):
    loadings = awkward_loadings(n, n)
    matrices = loadings @ loadings.mT
    values, axes = (x.movedim(-1, 0).numpy() for x in eigh(torch.tensor(matrices).movedim(0, -1)))
    np.testing.assert_allclose(np.sort(values), np.linalg.eigvalsh(matrices), atol=1e-10)
    np.testing.assert_allclose(axes * values[:, None] @ axes.mT, matrices, atol=1e-10)
    np.testing.assert_allclose(axes @ axes.mT - np.eye(n), 0, atol=1e-10)


@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (3, 3), (3, 5), (4, 3), (5, 2)])
def test_any_loadings_give_a_triangular_root_of_their_covariance(rows, columns):
    loadings = awkward_loadings(rows, columns)
    tensor = torch.tensor(loadings).movedim(0, -1)
    root = Gaussian.from_loadings("abcde"[:rows], 0 * tensor[:, 0], tensor).root.movedim(-1, 0).numpy()
    assert not np.tril(root, -1).any()
    np.testing.assert_allclose(root @ root.mT, loadings @ loadings.mT, atol=1e-10)


@pytest.mark.parametrize("components", [("lnM", "lnc"), ("lnM", "lnc", "ln1pz")])
def test_prior_density_is_the_papers(components):
    """Eqs. 3, 4 and 7 in the named parameters, times the Jacobian that autograd finds."""
    population, n = Population(Specification(), components), len(components)
    with seeded(0, "test"):
        points = population.sample_prior(5)
    to_latents = np.array([[1, 0, 0], [1 / 3, -1, 0], [0, 0, 1]])[:n, :n]
    differences = []
    for u in points:
        mu, tau, rho = np.split(population.parameters(u).numpy(), [n, 2 * n])
        omega = np.eye(n)
        omega[np.triu_indices(n, 1)] = omega.T[np.triu_indices(n, 1)] = rho
        np.testing.assert_allclose(
            population.at(u).overall().covariance[..., 0],
            to_latents @ (np.outer(tau, tau) * omega) @ to_latents.T,
        )
        expected = (
            stats.norm([32, 1, 0.3][:n]).logpdf(mu).sum() + stats.gamma(2, scale=1 / 3).logpdf(tau).sum()
        )
        expected += 9 * np.linalg.slogdet(omega)[1]
        expected += float(torch.autograd.functional.jacobian(population.parameters, u).slogdet()[1])
        differences.append(float(population.log_prior(u[None])) - expected)
    assert np.ptp(differences) < 1e-9


def test_every_drawn_correlation_has_the_lkj_marginal():
    population = Population(Specification())
    with seeded(0, "test"):
        rho = population.parameters(population.sample_prior(40_000))[:, 6:]
    np.testing.assert_allclose(rho.std(0), 22**-0.5, rtol=0.015)
