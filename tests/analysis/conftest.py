import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import pyhier
from pyhier.inference.posterior import Check
from pyhier.lensing.nfw import nfw_shear
from pyhier.specification import parameter_names


@pytest.fixture(scope="session")
def fit(tmp_path_factory):
    """A small noisy sample, whose wide posterior is the hard case for everything here."""
    mock = pyhier.simulate("xxl", 24, seed=3)
    posterior = pyhier.fit(
        mock.catalog, out=tmp_path_factory.mktemp("fit") / "run", report=False, device="cpu"
    )
    assert posterior.trusted
    return posterior


@pytest.fixture(scope="session")
def snapshot_fit():
    mock = pyhier.simulate("xxl", 24, seed=4, tau=(0.8, 0.3, 0.0), source_density=20)
    posterior = pyhier.fit(mock.catalog, ess=500, device="cpu")
    assert posterior.components == ("lnM", "lnc")
    return posterior


@pytest.fixture
def untrusted(fit):
    failed = Check(1.2, "<=", 0.7, False, "Run again with --method nuts.")
    return dataclasses.replace(fit, checks=fit.checks | {"pareto_k": failed})


@pytest.fixture(scope="session")
def with_draws(fit):
    """Make a posterior of any components from draws of mu and Sigma."""

    def make(components, mu, sigma):
        tau = np.sqrt(np.einsum("sii->si", sigma))
        rho = (sigma / tau[:, :, None] / tau[:, None])[:, *np.triu_indices(len(components), 1)]
        draws = dict(zip(parameter_names(components), np.hstack([mu, tau, rho]).T[:, None], strict=True))
        return dataclasses.replace(fit, components=components, draws=draws)

    return make


@pytest.fixture(scope="session")
def four_components(with_draws):
    rng = np.random.default_rng(0)
    root = np.diag([0.8, 0.4, 0.1, 0.3]) @ (
        np.eye(4) + 0.3 * rng.normal(size=(4, 4)) + 0.15 * rng.normal(size=(400, 4, 4))
    )
    mu = rng.normal([32.5, 1.0, 0.3, 1.2], [0.2, 0.2, 0.02, 0.1], (400, 4))
    return with_draws(("lnM", "lnc", "ln1pz", "lnT"), mu, root @ root.mT)


@pytest.fixture(scope="session")
def brute():
    """Plain chi^2 and weighted moments, with none of the model's likelihood or quadrature."""
    cosmology = pyhier.Cosmology()

    def log_likelihood(catalog, row, ln_mass, ln_c):
        z, used = catalog.z_lens[row], catalog.used[row]
        critical = cosmology.critical_surface_density(z, cosmology.beta(z, catalog.z_source[row, used]))
        radius, density = catalog.radius_mpc(cosmology)[row, used], cosmology.critical_density(z)
        arguments = radius, np.exp(ln_mass)[..., None], np.exp(ln_c)[..., None], density, critical
        model = nfw_shear(*map(torch.tensor, arguments))[2].numpy()
        return -(((model - catalog.signal[row, used]) / catalog.error[row, used]) ** 2).sum(-1) / 2

    def moments(log_weights, values):
        weights = np.exp(log_weights - log_weights.max())
        mean = np.average(values, weights=weights)
        return mean, np.average((values - mean) ** 2, weights=weights) ** 0.5

    def check(log_weights, values, mean, sd, within=0.05):
        true_mean, true_sd = moments(log_weights, values)
        assert abs(mean - true_mean) < within * true_sd
        assert sd == pytest.approx(true_sd, rel=within)

    return SimpleNamespace(log_likelihood=log_likelihood, moments=moments, check=check)
