import numpy as np
import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value
from pyro.infer.mcmc.util import initialize_model
from scipy import stats

import pyhier
from pyhier.runtime.context import seeded


@pytest.mark.parametrize("centered", [True, False, "auto"])
@pytest.mark.parametrize("z_lens_err", [0.0, 0.03])
def test_the_density_is_eq_10_and_is_what_pyro_sees(centered, z_lens_err):
    catalog = pyhier.simulate("xxl", 6, source_density=40, z_lens_err=z_lens_err).catalog
    model = pyhier.JointModel.from_catalog(catalog, centered=centered)
    population, likelihood = model.population, model.likelihood
    with seeded(0, "test"):
        start = model.flatten(model.initial_values)
        flat = start + 0.02 * torch.randn(len(start), dtype=torch.float64)
        _, potential, transforms, _ = initialize_model(model, max_plate_nesting=1)

    def components(flat):
        nodes = model._trace(flat[None])[0]
        return torch.stack(
            [*(nodes[name]["value"].ravel() for name in model.latent), *(z[:, 0] for z in likelihood.known)]
        )

    x, u = components(flat), flat[:9]
    jacobian = torch.autograd.functional.jacobian(components, flat)[: likelihood.dimensions, :, 9:].flatten(
        0, 1
    )
    expected = stats.multivariate_normal(*population.at(u).overall().moments()).logpdf(x.T).sum()
    expected += likelihood.log_prob(list(x[: likelihood.dimensions, :, None])).sum() + population.log_prior(u)
    assert float(model.log_prob(flat[None])) == pytest.approx(float(expected + jacobian.slogdet()[1]))
    sizes = [len(value) for value in model.initial_values.values()]
    unconstrained = dict(zip(model.initial_values, flat.split(sizes), strict=True))
    assert set(transforms) == set(unconstrained)
    assert float(model.log_prob(flat[None])) == pytest.approx(-float(potential(unconstrained)))


def test_stock_pyro_nuts_takes_the_model():
    mock = pyhier.simulate("toy", 5)
    model = pyhier.JointModel.from_catalog(mock.catalog, centered=True)
    kernel = NUTS(model, max_tree_depth=3, init_strategy=init_to_value(values=model.initial_values))
    with seeded(0, "test"), pyro.validation_enabled(False):
        mcmc = MCMC(kernel, num_samples=10, warmup_steps=15, disable_progbar=True)
        mcmc.run()
    np.testing.assert_allclose(mcmc.get_samples()["lnM_raw"].mean(0), mock.clusters["lnM"], atol=0.3)
