"""`MarginalModel` as a user of Pyro meets it."""

import mocks
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, init_to_value
from pyro.infer.mcmc.util import initialize_model

import pyhier
from pyhier.runtime.context import seeded


@pytest.fixture(scope="module", params=[20, 600], ids=["tables", "series"])
def model(request):
    catalog = pyhier.simulate("euclid", request.param, seed=1, source_density=30).catalog
    model = pyhier.MarginalModel.from_catalog(catalog, dtype="float64")
    assert bool(model.marginal.census()["clusters_on_series"]) == (request.param > 100)
    return model


@pytest.fixture
def peak(model):
    return {name: float(value) for name, value in model.parameters(model.initial_values).items()}


def test_each_prior_is_one_sample_site(model):
    with seeded(0, "test"):
        nodes = poutine.trace(model).get_trace().nodes
    sites = {name: node for name, node in nodes.items() if node["type"] == "sample"}
    sampled = {name: node["fn"] for name, node in sites.items() if not node["is_observed"]}
    assert sampled == model.population.priors and len(sampled) == 9
    assert set(sites) == {"data", *sampled, *model.population.names}


def test_the_log_likelihood_takes_numbers_and_batches(model, peak):
    masses, scatters = (
        peak["mu_lnM"] + torch.tensor([[-0.05], [0.05]]).double(),
        torch.tensor([0.2, 0.3, 0.4]),
    )
    batch = model.log_likelihood(peak | {"mu_lnM": masses, "tau_lnc": scatters})
    single = model.log_likelihood(peak | {"mu_lnM": float(masses[1]), "tau_lnc": float(scatters[2])})
    assert (batch.shape, single.shape) == ((2, 3), ())
    assert float(batch[1, 2]) == pytest.approx(float(single), abs=1e-8)


@pytest.mark.parametrize(("changes", "tolerance"), [({}, 0.001), ({"mu_lnM": 30.0, "tau_lnc": 1.2}, 0.02)])
def test_its_gradient_matches_finite_differences(changes, tolerance, model, peak):
    """Near the peak, and so far from it that the clusters are integrated directly."""

    def log_likelihood(x):
        return model.log_likelihood(dict(zip(peak, x.unbind(-1), strict=True)))

    x = torch.tensor(list((peak | changes).values()), dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(log_likelihood(x), x)
    steps, x = 1e-6 * torch.eye(9, dtype=x.dtype), x.detach()
    expected = (log_likelihood(x + steps) - log_likelihood(x - steps)) / 2e-6
    assert (gradient - expected).norm() < tolerance * expected.norm(), (gradient, expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"tau_lnM": -0.1},
        {"rho_lnM_lnc": 1.5},
        {"rho_lnM_lnc": 0.9, "rho_lnM_ln1pz": 0.9, "rho_lnc_ln1pz": -0.9},
        {"mu_lnc": torch.nan},
    ],
)
def test_impossible_values_have_no_likelihood_and_spoil_no_others(changes, model, peak):
    pairs = {name: torch.tensor([peak[name], value], dtype=torch.float64) for name, value in changes.items()}
    assert model.log_likelihood(peak | changes) == -torch.inf
    assert model.log_likelihood(peak | pairs).tolist() == pytest.approx(
        [float(model.log_likelihood(peak)), -torch.inf]
    )


def test_a_missing_value_is_named(model, peak):
    del peak["tau_lnc"]
    with pytest.raises(pyhier.InputError, match=r"needs a value for tau_lnc$"):
        model.log_likelihood(peak)


@pytest.mark.parametrize("names", [["tau_lnM"], ["tau_lnc"], ["tau_lnM", "tau_lnc"]])
def test_no_scatter_is_the_limit_of_a_small_one(names, model, peak):
    none, small = (float(model.log_likelihood(peak | dict.fromkeys(names, tau))) for tau in (0.0, 1e-6))
    assert none > -torch.inf and none == pytest.approx(small, abs=0.01)


def test_a_stock_autoguide_fits_it(model, peak):
    guide = AutoMultivariateNormal(model, init_to_value(values=model.initial_values), init_scale=0.01)
    with seeded(0, "test"), pyro.get_param_store().scope():
        svi = SVI(
            model,
            guide,
            pyro.optim.Adam({"lr": 0.003}),
            Trace_ELBO(8, max_plate_nesting=0, vectorize_particles=True),
        )
        losses = torch.tensor([svi.step() for _ in range(30)])
        median = model.parameters(guide.median())
    assert losses.isfinite().all()
    assert float(median["mu_lnM"]) == pytest.approx(peak["mu_lnM"], abs=0.05)


def test_the_density_is_pyros_own_potential(model):
    with seeded(0, "test"):
        u = model.rough_draws(3)
        potential = initialize_model(model, init_strategy=init_to_value(values=model.initial_values))[1]
    expected = [-float(potential(dict(zip(model.population.coordinates, row, strict=True)))) for row in u]
    assert model.log_density(u).tolist() == pytest.approx(expected, abs=1e-8)


def test_every_rough_draw_is_a_possible_population():
    """Two wide correlations with one residual can contradict each other, and one such draw spoils a cache."""
    mock = mocks.survey_model(10, miscentring=False, boost=False, calibration=False)
    mock.config["effects"]["lensing_mass"]["correlation"] = {"richness": 0.8}
    model = pyhier.MarginalModel.from_catalog(
        pyhier.read_catalog(mock.columns, mock.config["catalog"]), mock.config
    )
    with seeded(0, "test"):
        assert not model.population.at(model.laplace.sample(500)).are_possible().all()
        assert model.population.at(model.rough_draws(500)).are_possible().all()
