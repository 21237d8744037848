import numpy as np
import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value
from pyro.infer.mcmc.util import initialize_model
from scipy import stats

import pyhier
from pyhier.likelihood.forward import Haloes
from pyhier.runtime.context import seeded


@pytest.mark.parametrize("centered", [True, False, "auto"])
@pytest.mark.parametrize("z_lens_err", [0.0, 0.03])
def test_the_density_is_eq_10_and_is_what_pyro_sees(centered, z_lens_err):
    catalog = pyhier.simulate("xxl", 6, source_density=40, z_lens_err=z_lens_err).catalog
    model = pyhier.JointModel.from_catalog(catalog, centered=centered)
    population, z = model.population, torch.tensor(catalog.z_lens)
    with seeded(0, "test"):
        flat = model.start + 0.02 * torch.randn(len(model.start), dtype=torch.float64)
        _, potential, transforms, _ = initialize_model(model, max_plate_nesting=1)

    def latents(flat):
        nodes = model.trace(model.constrain(flat[None])[0])
        return torch.stack([nodes[name]["value"].ravel() for name in model.latent])

    x, u = latents(flat), flat[:9]
    jacobian = torch.autograd.functional.jacobian(latents, flat)[..., 9:].flatten(0, 1)
    mu, tau, (a, b, c) = population.parameters(u).view(3, 3).numpy()
    gaussian = stats.multivariate_normal(mu, np.outer(tau, tau) * [[1, a, b], [a, 1, c], [b, c, 1]])
    expected = gaussian.logpdf(torch.cat([x, z.log1p()[None]])[:3].T).sum()
    expected += model.clusters.shear.log_prob(Haloes.of(*x)).sum() + population.log_prior(u[None])
    if z_lens_err:
        expected -= ((x[2].expm1() - z) / torch.tensor(catalog.z_lens_err)).square().sum() / 2
    assert float(model.log_density(flat[None])) == pytest.approx(float(expected + jacobian.slogdet()[1]))

    parts = flat.split([value.numel() for value in model.initial_values.values()])
    unconstrained = {
        site: part.view_as(value)
        for (site, value), part in zip(model.initial_values.items(), parts, strict=True)
    }
    assert set(transforms) == set(unconstrained)
    assert float(model.log_density(flat[None])) == pytest.approx(-float(potential(unconstrained)))


def test_stock_pyro_nuts_takes_the_model():
    mock = pyhier.simulate("toy", 5)
    model = pyhier.JointModel.from_catalog(mock.catalog, centered=True)
    kernel = NUTS(model, max_tree_depth=3, init_strategy=init_to_value(values=model.initial_values))
    with seeded(0, "test"), pyro.validation_enabled(False):
        mcmc = MCMC(kernel, num_samples=10, warmup_steps=15, disable_progbar=True)
        mcmc.run()
    np.testing.assert_allclose(mcmc.get_samples()["lnM_raw"].mean(0), mock.clusters["lnM"], atol=0.3)
