"""The marginal likelihood against brute force, at populations far from those that fit.

A sampler visits such populations rarely, but one draw whose density is too high by e^10 takes all the
weight, and a plateau whose density is too low is never found. So the likelihood must be right everywhere:
to 0.1, plus 2% of its drop from the peak. It is defined up to a constant, so only those drops are compared.
"""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from mocks import oracle, samples

import pyhier

# Each sample, and the number of populations of each kind at which it is tried.
SAMPLES = {
    "xxl": (lambda: samples.plain(12, seed=1, ln_mass=32.9, source_density=4.0, radii=(0.15, 3.0)), 16),
    "precise": (lambda: samples.plain(8, seed=2, ln_mass=34.5, source_density=100.0), 16),
    "euclid": (lambda: samples.plain(150, seed=3), 4),
}
WIDE = {
    "lkj_concentration": 1.0,
    "lnM": {"mu_sd": 10.0, "tau_rate": 1.5},
    "lnc": {"mu_sd": 3.0, "tau_rate": 1.5},
}
WIDEST = {"lkj_concentration": 1.0, "lnM": {"mu_sd": 30.0}, "lnc": {"mu_sd": 30.0}}


@dataclass
class Case:
    """A sample, with what is needed to place far populations and to judge the likelihood there."""

    catalog: pyhier.Catalog
    profiles: oracle.Profiles
    draws: dict  # of the posterior under the default priors
    peak: dict  # the posterior's mean
    height: float  # the oracle's log-likelihood there
    count: int


@pytest.fixture(scope="module", params=SAMPLES)
def case(request):
    make, count = SAMPLES[request.param]
    columns = make().columns
    catalog, profiles = pyhier.read_catalog(columns), oracle.Profiles(columns)
    draws = pyhier.fit(catalog, ess=200).draws
    draws = {name: np.ravel(draws[name]) for name in oracle.NAMES}
    peak = {name: float(values.mean()) for name, values in draws.items()}
    return Case(catalog, profiles, draws, peak, oracle.log_likelihood(profiles, peak), count)


def a_posterior_draw(rng, case):
    index = rng.integers(len(case.draws["mu_lnM"]))
    return {name: values[index] for name, values in case.draws.items()}


def with_tiny_scatters(rng, case):
    """One scatter or both from 1e-8 to 0.01, with means that are near the fit's or drawn from the prior."""
    values = a_posterior_draw(rng, case) if rng.random() < 0.5 else oracle.Prior().draw(rng)
    names = [["tau_lnM"], ["tau_lnc"], ["tau_lnM", "tau_lnc"]][rng.integers(3)]
    return values | {name: 10 ** rng.uniform(-8, -2) for name in names}


def in_the_tails(rng, case):
    """From 2 to 10 posterior sd out, in a random direction in mu, ln tau and artanh of each correlation."""
    mu, tau, (rho_mc, rho_mz, rho_cz) = np.reshape(list(case.draws.values()), (3, 3, -1))
    partial = (rho_mc - rho_mz * rho_cz) / np.sqrt((1 - rho_mz**2) * (1 - rho_cz**2))
    free = np.concatenate([mu, np.log(tau), np.arctanh([rho_mz, rho_cz, partial])])
    direction = rng.normal(size=9)
    step = rng.uniform(2, 10) * direction / np.linalg.norm(direction)
    mu, ln_tau, angles = np.reshape(free.mean(1) + np.linalg.cholesky(np.cov(free)) @ step, (3, 3))
    means_and_scatters = dict(zip(oracle.NAMES[:6], [*mu, *np.minimum(np.exp(ln_tau), 5)], strict=True))
    return means_and_scatters | oracle.correlations(*np.tanh(angles))


# Each kind of far population, and the priors of a fit that would meet it.
KINDS = {
    "default prior": (lambda rng, case: oracle.Prior().draw(rng), {}),
    "wide prior": (lambda rng, case: oracle.Prior(WIDE).draw(rng), WIDE),
    "widest prior": (lambda rng, case: oracle.Prior(WIDEST).draw(rng), WIDEST),
    "tiny scatters": (with_tiny_scatters, {}),
    "tails": (in_the_tails, {}),
}


def far_populations(case, kind):
    """Three in four have redshifts that fit. Otherwise the redshifts' own drop would make any bound easy."""
    rng, (draw, _) = np.random.default_rng(list(KINDS).index(kind)), KINDS[kind]
    populations = []
    for i in range(case.count):
        values, fitting = draw(rng, case), a_posterior_draw(rng, case)
        if i % 4 != 3:
            values |= {name: fitting[name] for name in ("mu_ln1pz", "tau_ln1pz")}
        populations.append({name: float(value) for name, value in values.items()})
    return populations


def batch_of(populations):
    columns = {name: [values[name] for values in populations] for name in oracle.NAMES}
    return {name: torch.tensor(column, dtype=torch.float64) for name, column in columns.items()}


def assert_matches_the_oracle(case, populations, priors):
    expected = [case.height - oracle.log_likelihood(case.profiles, values) for values in populations]
    assert np.isfinite(expected).all()

    model = pyhier.MarginalModel.from_catalog(case.catalog, pyhier.load_config(priors=priors))
    height, heights = model.log_likelihood(case.peak), model.log_likelihood(batch_of(populations))
    assert height.shape == () and heights.shape == (len(populations),)
    wrong = [
        f"a drop of {got:.3f}, for {drop:.3f}, at {values}"
        for got, drop, values in zip((height - heights).tolist(), expected, populations, strict=True)
        if not abs(got - drop) <= 0.1 + 0.02 * max(drop, 0)
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("kind", KINDS)
def test_random_far_populations(case, kind):
    assert_matches_the_oracle(case, far_populations(case, kind), priors=KINDS[kind][1])


def test_a_high_concentration_without_scatter(case):
    """Every cluster is then pinned far from its likelihood's peak, where an extrapolation can soar."""
    populations = [case.peak | {"mu_lnc": 4.2, "tau_lnc": tau} for tau in (1e-3, 1e-8)]
    assert_matches_the_oracle(case, populations, priors={})


def test_the_plateau_of_masses_too_low_to_lens(case):
    populations = [case.peak | {"mu_lnM": mean} for mean in (0.0, 15.0, 27.0)]
    assert_matches_the_oracle(case, populations, priors=WIDE)
