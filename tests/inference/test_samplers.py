"""The guide, importance sampling and NUTS, on densities whose answers are known."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from arviz_stats.base import array_stats
from scipy import stats

from pyhier.config import NutsConfig
from pyhier.inference import nuts
from pyhier.inference.flow import fit_flow
from pyhier.inference.guide import Guide, log_prob_of
from pyhier.inference.herding import herd
from pyhier.inference.importance import Sample
from pyhier.inference.integrated import _Sampling
from pyhier.inference.model import Model
from pyhier.inference.optimisers import Adam, GradientDescent
from pyhier.inference.proposal import Proposal, Tail
from pyhier.inference.skewed_guide import SkewedGuide
from pyhier.inference.svi import Schedule, fit_guide, has_converged
from pyhier.inference.weights import smooth
from pyhier.population.population import Population
from pyhier.runtime.context import RunContext, seeded
from pyhier.specification import Specification

POPULATION = Population(Specification())
# With no data the posterior is the prior, whose moments are known.
MEAN = np.array([32, 1, 0.3] + [2 / 3] * 3 + [0] * 3)
SD = np.array([1] * 3 + [2**0.5 / 3] * 3 + [22**-0.5] * 3)
ROUGH = SkewedGuide.gaussian(POPULATION.prior_mean(), 0.6 * torch.eye(9, dtype=torch.float64))


class Density(Model):
    """Any log density, as a Pyro model with a flat site for each coordinate."""

    population = POPULATION

    def __init__(self, log_density, size):
        self.function, self.sites = log_density, [f"x{i}" for i in range(size)]

    def log_density(self, x, mode="exact"):
        return self.function(x)

    def weigh(self, x, log_proposal):
        return self.function(x), self.function(x) - log_proposal, torch.full_like(log_proposal, 5000)

    def constrain(self, x):
        return dict(zip(self.sites, x.unbind(1), strict=True)), x.new_zeros(len(x))

    def condition_on_data(self, mode="exact"):
        values = {site: pyro.sample(site, dist.Normal(0.0, 1.0).mask(False)) for site in self.sites}
        pyro.factor("data", self.log_density(torch.stack(list(values.values()), 1)))
        return values


def banana(x):
    """A normalised density in two dimensions."""
    return -(x[:, 0] ** 2 + (x[:, 1] - 0.6 * (x[:, 0] ** 2 - 1)) ** 2) / 2 - np.log(2 * np.pi)


@pytest.fixture(scope="module")
def on_a_banana():
    """The guide that SVI fits to it, and the flow on top of that."""
    model, start = Density(banana, 2), SkewedGuide.gaussian(torch.zeros(2).double(), torch.eye(2).double())
    schedule = Schedule(GradientDescent, particles=256, rate=0.4, window=8, halvings=4, most_steps=200)
    with seeded(0, "test"):
        guide = SkewedGuide(*fit_guide(model, start, schedule, RunContext())["guide"])
        proposal = Proposal(guide, [])
        x = proposal.sample(1200)
    return guide, fit_flow(
        guide, Sample(x, banana(x), banana(x) - proposal.log_prob(x), x[:, 0] * 0), RunContext(), "test"
    )


@pytest.mark.parametrize("width", [1.1, 1.6, 3.0])
def test_smoothing_matches_arviz(width):
    log_ratio = np.random.default_rng(0).normal(size=4000) ** 2 * (1 - width**-2) / 2
    expected, k = array_stats.psislw(-log_ratio)
    weights = smooth(torch.tensor(log_ratio))
    assert weights.pareto_k == pytest.approx(float(k), abs=0.01)
    np.testing.assert_allclose(weights.values, np.exp(expected), rtol=0.03)


def test_degenerate_weights_get_a_verdict_and_no_exception():
    assert smooth(torch.zeros(1000, dtype=torch.float64)).pareto_k < 0
    assert smooth(torch.tensor([5000.0] + [0.0] * 998 + [torch.nan], dtype=torch.float64)).pareto_k > 1


def test_the_proposal_draws_from_its_own_density():
    root = torch.tensor([[1.0, 0], [0.5, 2]], dtype=torch.float64)
    proposal = Proposal(SkewedGuide.gaussian(root.new_tensor([1, -2]), root), [])
    with seeded(0, "test"):
        x = proposal.sample(100_000)
    target = stats.multivariate_normal([1, -2], root @ root.T)
    assert np.exp(target.logpdf(x) - proposal.log_prob(x).numpy()).mean() == pytest.approx(1, abs=0.005)


def test_so_does_a_proposal_with_a_flow_and_a_tail(on_a_banana):
    flow = on_a_banana[1]
    loc = flow.loc.new_tensor([12, 0])
    proposal = Proposal(flow, [Tail(loc.new_tensor(0.3), loc, torch.ones_like(loc))])
    with seeded(0, "test"):
        x = proposal.sample(200_000)
    for target in banana(x), dist.Normal(loc, 1.0).log_prob(x).sum(1):
        ratios = (target - proposal.log_prob(x)).exp().numpy()
        assert ratios.mean() == pytest.approx(1, abs=4 * stats.sem(ratios)) and stats.sem(ratios) < 0.005


def test_a_skewed_guide_and_a_flow_draw_from_their_own_densities(on_a_banana):
    for q in on_a_banana:
        for eps in torch.tensor(np.random.default_rng(0).normal(size=(5, 2))):
            jacobian = torch.autograd.functional.jacobian(q.transform, eps)
            expected = stats.norm.logpdf(eps).sum() - float(jacobian.slogdet()[1])
            found = log_prob_of(*q.inverse(q.transform(eps[None]))).detach()
            assert float(found) == pytest.approx(expected, abs=1e-4)  # the flow is in float32


@torch.no_grad()
def test_a_flow_beats_the_guide_on_a_banana(on_a_banana):
    def divergence(q):
        x = q.transform(torch.tensor(np.random.default_rng(0).normal(size=(20_000, 2))))
        return (log_prob_of(*q.inverse(x)) - banana(x)).mean()

    guide, flow = on_a_banana
    assert divergence(flow) < divergence(guide) / 2


@pytest.mark.parametrize(("slope", "converged"), [(-0.1, False), (0.1, False), (0.0, True)])
def test_only_a_level_elbo_has_converged(slope, converged):
    for seed in range(20):
        elbo = -500 + slope * np.arange(110) + np.random.default_rng(seed).normal(0, 0.5, 110)
        assert has_converged(elbo.tolist(), window=25) == converged


def test_the_guide_finds_a_gaussian_with_clusters_tied_to_the_population():
    with seeded(0, "test"):
        blocks = (0.3 * torch.randn(4, 2, 2).tril(-1) + torch.eye(2)).permute(1, 2, 0)
        parts = (
            torch.randn(17),
            torch.eye(9) + 0.2 * torch.randn(9, 9).tril(-1),
            0.3 * torch.randn(8, 9),
            blocks,
        )
    truth = Guide(*(part.double() for part in parts))
    factor = (truth.transform(torch.eye(17, dtype=torch.float64)) - truth.loc).T
    target = torch.distributions.MultivariateNormal(truth.loc, factor @ factor.T)
    torch.testing.assert_close(truth.log_prob(factor), target.log_prob(factor))
    start = Guide(
        0 * truth.loc,
        torch.eye(9).double(),
        0 * truth.coupling,
        torch.eye(2).double()[..., None].expand(2, 2, 4),
    )
    schedule = Schedule(Adam, particles=16, rate=0.1, window=25, halvings=3, most_steps=2000)
    with seeded(0, "test"):
        fitted = fit_guide(Density(target.log_prob, 17), start, schedule, RunContext())
    assert fitted["converged"]
    assert fitted["elbo"][-1] == pytest.approx(0, abs=0.02)
    for got, expected in zip(fitted["guide"], truth, strict=True):
        torch.testing.assert_close(got, expected, atol=0.05, rtol=0)


def test_a_cliff_does_not_throw_the_guide():
    def log_density(x):
        return -x.square().sum(1) / 2 - 1e4 * (x.square().sum(1) - 22).clamp(min=0) ** 2

    start = SkewedGuide.gaussian(torch.zeros(9).double(), torch.eye(9).double())
    schedule = Schedule(GradientDescent, particles=32, rate=0.4, window=8, halvings=3, most_steps=200)
    for seed in range(3):
        with seeded(seed, "test"):
            guide = SkewedGuide(*fit_guide(Density(log_density, 9), start, schedule, RunContext())["guide"])
        assert guide.loc.abs().max() < 0.3 and (guide.root.norm(dim=1) - 1).abs().max() < 0.3


def test_herded_draws_have_the_moments_of_all():
    x = torch.tensor(np.random.default_rng(0).gamma(3, size=(4000, 5)))
    few = x[herd(x, 64)]
    assert ((few.mean(0) - x.mean(0)) / x.std(0)).abs().max() < 0.03  # random ones are off by 0.125 each
    assert (few.T.cov(correction=0) - x.T.cov()).abs().max() < 0.08 * 3


def test_importance_sampling_corrects_a_poor_guide_and_knows_its_own_error():
    model, pulls = Density(POPULATION.log_prior, 9), []
    for seed in range(6):
        sampling = _Sampling(model, ROUGH, RunContext(seed))
        estimates = sampling.run(5000).estimates
        mean, sd, ess = (estimates[key] for key in ("mean", "sd", "ess"))
        assert ess.min() >= 5000 and sampling.sampler.weights.pareto_k < 0.7
        np.testing.assert_allclose(sd, SD, rtol=0.05)
        pulls.append((mean - MEAN) / SD * np.sqrt(ess))
    assert np.sqrt(np.mean(np.square(pulls))) == pytest.approx(1, abs=0.3)


def run_nuts(log_density, parallel=True, ess=400, guide=ROUGH, **settings):
    plan = nuts.Plan(60, (0.8, 0.95), adapt_mass=False, traceable=None, parallel=parallel)
    return nuts.sample(
        log_density, guide, POPULATION, NutsConfig(**settings), plan, ess, RunContext(), "test"
    )


def normal(u):
    return -((u - ROUGH.loc) / 0.6).square().sum(-1) / 2


def test_nuts_samples_the_prior():
    with seeded(0, "test"):
        skewed = SkewedGuide.of_draws(POPULATION.sample_prior(500))
    chains = run_nuts(POPULATION.log_prior, ess=2000, guide=skewed)
    values = POPULATION.parameters(chains.x).flatten(0, 1).numpy()
    assert all(check.passed for check in chains.checks.values())
    assert chains.x.shape[0] == 4
    assert (np.abs(values.mean(0) - MEAN) / SD * np.sqrt(chains.diagnostics["ess"])).max() < 3.5
    np.testing.assert_allclose(values.std(0), SD, rtol=0.08)
    statistics = chains.statistics
    assert (statistics["n_steps"] < 2 ** statistics["tree_depth"]).all()
    assert np.mean(statistics["energy"] + statistics["lp"]) == pytest.approx(4.5, abs=1)  # the kinetic energy


def test_chains_do_not_depend_on_the_number_of_processes():
    one, many = (run_nuts(normal, parallel, ess=100, chains=2, warmup=20).x for parallel in (False, True))
    assert torch.equal(one, many)


def test_a_cliff_and_short_trees_fail_their_checks(monkeypatch):
    monkeypatch.setattr(nuts, "_MOST_DRAWS_PER_ESS", 0)
    settings = {"chains": 2, "warmup": 20, "target_accept": 0.8}
    cliff = run_nuts(lambda u: normal(u) + (33.2 - u[:, 0]).log() / 1000, **settings).checks
    assert not cliff["divergences"].passed and "--target-accept" in cliff["divergences"].advice
    assert not run_nuts(normal, max_tree_depth=1, **settings).checks["saturated_trees"].passed
