"""Small and damaged catalogues, on which a search can go astray."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import pyhier
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.marginal import placement
from pyhier.marginal.clusters import Clusters
from pyhier.population.population import Population


@pytest.fixture(scope="module")
def catalog():
    return pyhier.simulate("xxl", 150, seed=3).catalog.select(slice(10))


@pytest.fixture(scope="module")
def wild(catalog):
    signal = catalog.signal.copy()
    signal[6, 1] = 3.0
    return replace(catalog, signal=signal)


def test_a_wild_bin_is_named_and_its_cluster_is_on_the_highest_peak(wild):
    posterior = pyhier.fit(wild, ess=200)
    assert any(f"profile of {wild.ids[6]}" in note for note in posterior.notes)
    likelihood = ShearLikelihood.from_catalog(wild.select(6), pyhier.Config())
    population = stats.multivariate_normal(*(part.mean(0) for part in posterior.population()))
    axes = torch.linspace(30, 39, 700), torch.linspace(-2, 12, 500), torch.tensor([np.log1p(wild.z_lens[6])])
    x = torch.cartesian_prod(*(axis.double() for axis in axes))
    log_likelihood = likelihood.log_prob(Haloes.of(x[:, :1], x[:, 1:2])).ravel()
    weights = (log_likelihood + torch.tensor(population.logpdf(x))).softmax(0)
    assert posterior.clusters["lnM_mean"][6] == pytest.approx(float(weights @ x[:, 0]), abs=0.05)


def test_a_stand_in_on_the_wrong_peak_is_noticed(wild):
    clusters, population = Clusters.from_catalog(wild, pyhier.Config()), Population(pyhier.Config())
    values = torch.tensor([33, 1, 0.25, 2**0.5, 2**0.5, 0.1, 0, 0, 0], dtype=torch.float64)
    draw = population.draws_of_reported(dict(zip(population.names, values[:, None], strict=True)))
    right = placement.locate(clusters, draw)
    assert placement.look_again(clusters, draw, right)[1] == 0
    wrong = right.copy()
    wrong.stand_in.centre[:, 6] = torch.tensor(Haloes.of(36.8, 1.74)[:2])
    moved, share = placement.look_again(clusters, draw, wrong)
    assert share > 0.99
    torch.testing.assert_close(moved.stand_in.centre, right.stand_in.centre)


@pytest.mark.parametrize("first", range(0, 12, 2))
def test_two_clusters_leave_the_scatter_in_concentration_near_its_prior(first):
    posterior = pyhier.fit(pyhier.simulate("xxl", seed=3).catalog.select(slice(first, first + 2)), ess=200)
    assert posterior.trusted
    assert posterior.parameters["tau_lnc"].mean == pytest.approx(2 / 3, abs=0.25)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.select([]), "no clusters"),
        (lambda c: c.select([0, 0, 1]), "twice"),
        (lambda c: replace(c, error=0 * c.error), "impossible"),
        (lambda c: replace(c, signal=np.nan * c.signal), "impossible"),
        (lambda c: replace(c, z_lens=np.full(10, 0.3), z_lens_err=np.tile([0, 0.02], 5)), "no lower end"),
    ],
)
def test_an_edited_catalogue_is_checked(edit, message, catalog):
    with pytest.raises(pyhier.InputError, match=message):
        pyhier.fit(edit(catalog))


@pytest.mark.parametrize("seed", range(4))
def test_a_series_that_fails_in_the_posteriors_tail_is_refined_there(seed):
    mock = pyhier.simulate("toy", 200, seed=seed, fractional_error=1.0)
    assert pyhier.fit(mock.catalog, ess=1000).trusted
