"""Each effect on the reference cluster, against published values and direct integration."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import pyhier
from pyhier.lensing.projection import surface_density
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.marginal.sparse_grid import SparseGrid
from pyhier.population.resolve import resolve_model

SIGMA_CRIT = 2810.16  # Msun/pc^2, for z = 0.3 and sources at 1
RADIUS, SIGMA, EXCESS = np.array([[0.2, 0.5, 1.0], [329.123, 109.319, 38.378], [209.328, 123.071, 65.450]])
PRIORS = {
    "boost": {"amplitude": {"mean": 0.1, "sd": 0.03}, "slope": {"mean": 1, "sd": 0.1}},
    "calibration": {"shear_bias": {"mean": 0, "sd": 0.02}, "distance_bias": {"mean": 0, "sd": 0.02}},
    "miscentring": {"fraction": {"mean": 0.3, "sd": 0.08}, "scale_mpc": {"mean": 0.2, "sd": 0.04}},
}


def build(reduced=True, config=None, **changes):
    columns = {
        "cluster_id": "a",
        "z_lens": 0.3,
        "z_source": 1.0,
        "radius_mpc": RADIUS,
        "gt": 0.04,
        "gt_err": 0.02,
    }
    columns = dict(zip(columns | changes, np.broadcast_arrays(*(columns | changes).values()), strict=True))
    catalog = pyhier.read_catalog(columns, {"reduced": reduced, "accept": ["errors", "repeats"]})
    return ShearLikelihood.from_catalog(catalog, resolve_model(catalog, pyhier.load_config(config), True))


def point(mass=3e14, c=4.0):
    return Haloes.of(*torch.tensor([[mass], [c]], dtype=torch.float64).log())


def shear(likelihood, *halo):
    return likelihood.predict(point(*halo)).ravel().numpy()


def exact(radius, offset=None):
    density = float(pyhier.Cosmology().critical_density(0.3))
    tensors = [
        None if x is None else torch.tensor(x, dtype=torch.float64) for x in (radius, 3e14, 4.0, offset)
    ]
    sigma, excess = surface_density(*tensors[:3], density, tensors[3])
    return (excess / (SIGMA_CRIT * 1e12 - sigma)).numpy()


def test_an_annulus_is_averaged_by_default():
    edges = {"radius_mpc": [0.2**0.5], "radius_min_mpc": 0.2, "radius_max_mpc": 1.0}
    assert shear(build(False, **edges)) * SIGMA_CRIT == pytest.approx(101.19, rel=3e-4)
    centre = build(False, {"model": {"average_bins": False}}, **edges)
    assert shear(centre) * SIGMA_CRIT == pytest.approx(133.73, rel=1e-4)


@pytest.mark.parametrize(("low", "high"), [(0.2, 0.28), (0.2, 1.0), (0.1, 3.0), (0.5, 0.5)])
def test_reduced_shear_and_boost_over_an_annulus(low, high):
    config = {"effects": {"boost": {"amplitude": 0.1, "slope": 1.2}}}
    likelihood = build(config=config, radius_mpc=[(low + high) / 2], radius_min_mpc=low, radius_max_mpc=high)
    radius = np.sqrt(low**2 + (high**2 - low**2) * (np.arange(20_000) + 0.5) / 20_000)
    assert shear(likelihood) == pytest.approx(
        exact(radius).mean() / np.mean(1 + 0.1 * radius**-1.2), rel=1e-3
    )


def test_calibration_is_by_survey():
    calibration = {"shear_bias": 0.03, "distance_bias": -0.05, "surveys": {"B": {"shear_bias": -0.1}}}
    names = np.repeat(["A", "B"], 3)
    both = build(
        config={"effects": {"calibration": calibration}},
        cluster_id=names,
        survey=names,
        radius_mpc=np.tile(RADIUS, 2),
    )
    reduced = 0.95 * EXCESS / (SIGMA_CRIT - 0.95 * SIGMA)
    got = both.predict(point())[:, 0, 0].T
    np.testing.assert_allclose(got, np.outer([1.03, 0.9], reduced), rtol=1e-4)


@pytest.mark.parametrize(
    ("definition", "mass", "c"),
    [("200m", 3.8664e14, 5.636), ("500c", 2.0757e14, 2.607), ("vir", 3.5443e14, 4.985)],
)
def test_one_halo_in_any_mass_definition(definition, mass, c):
    config = {"model": {"mass_definition": definition}}
    np.testing.assert_allclose(shear(build(False, config), mass, c) * SIGMA_CRIT, EXCESS, rtol=3e-4)
    offset = build(False, config, radius_mpc=[0.1, 0.5, 1.0], offset_mpc=0.2)
    np.testing.assert_allclose(shear(offset, mass, c) * SIGMA_CRIT, [-6.8, 103.4, 63.3], atol=0.5)
    np.testing.assert_allclose(
        shear(build(False, config, offset_mpc=0.0), mass, c) * SIGMA_CRIT, EXCESS, rtol=3e-4
    )


@pytest.mark.parametrize(
    ("name", "offsets"), [("gamma", stats.gamma(2, scale=0.2)), ("rayleigh", stats.rayleigh(scale=0.2))]
)
def test_miscentring_mixes_likelihoods(name, offsets):
    data, grid = np.array([0.02, 0.035, 0.025]), np.linspace(1e-3, 4, 8000)
    config = {"effects": {"miscentring": {"fraction": 0.3, "scale_mpc": 0.2, "distribution": name}}}

    def likelihood(model):
        return np.exp(-np.sum(((model - data) / 0.02) ** 2, -1) / 2)

    centred = 0.7 * likelihood(exact(RADIUS))
    displaced = 0.3 * integrate.trapezoid(likelihood(exact(RADIUS, grid[:, None])) * offsets.pdf(grid), grid)
    whole, share = build(config=config, gt=data).at_level(10).log_prob_and_centred(point()).exp().ravel()
    np.testing.assert_allclose([whole, whole * share], [centred + displaced, centred], rtol=2e-3)
    known = build(config=config, gt=data, offset_mpc=0.3).log_prob(point()).exp()
    assert float(known) == pytest.approx(likelihood(exact(RADIUS, 0.3)), rel=1e-3)


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("names", [["boost"], ["boost", "calibration", "miscentring"]])
def test_many_values_of_the_shared_parameters_equal_each_alone(names, correlated):
    effects = {name: PRIORS[name] for name in names}
    if correlated:
        effects["large_scale_structure"] = {"multipoles": [10.0, 1e5], "power": [1e-7, 1e-11]}
    likelihood = build(config={"effects": effects}, radius_min_mpc=RADIUS / 1.2, radius_max_mpc=RADIUS * 1.2)
    nuisance = likelihood.nuisance
    points = SparseGrid(nuisance.on_profiles(nuisance.prior_means()), nuisance.profile_widths(), 3).points
    haloes = Haloes.of(*torch.tensor(np.random.default_rng(0).normal([[[33]], [[1.2]]], 0.3, (2, 5, 1))))
    alone = [likelihood.at(values).log_prob(haloes) for values in points.split(1, -1)]
    torch.testing.assert_close(likelihood.log_probs(haloes, points), torch.stack(alone))


@pytest.mark.parametrize(("size", "order"), [(1, 4), (3, 2), (6, 3)])
def test_a_sparse_grid_reproduces_any_polynomial_of_its_order(size, order):
    rng = np.random.default_rng(size)
    grid = SparseGrid(*torch.tensor(rng.uniform(0.5, 2, (2, size, 1, 1))), order)
    direction = torch.tensor(rng.normal(size=size))
    draws = grid.centre + grid.width * torch.tensor(rng.normal(size=(size, 1, 9)))
    read = grid.terms(draws)[:, 0].T @ grid.to_coefficients @ (1 + direction @ grid.points[:, 0]) ** order
    torch.testing.assert_close(read, (1 + direction @ draws[:, 0]) ** order)


@pytest.mark.parametrize(
    ("config", "columns", "message"),
    [
        ({"effects": {"miscentering": {}}}, {}, "unknown effect 'miscentering'"),
        ({"effects": {"boost": {"amplitude": 0.1, "slop": 1}}}, {}, "unknown field slop"),
        ({"effects": {"boost": {"amplitude": {"mean": 0.1}}}}, {}, "missing required field sd"),
        ({"effects": {"boost": {"amplitude": 0.1}}}, {"boost": 1.1}, "count it twice"),
        ({"effects": {"calibration": {"shear_bias": 1.02}}}, {}, "between -0.5 and 0.5"),
        ({"effects": {"calibration": {"shear_bias": float("nan")}}}, {}, "between"),
        ({"effects": {"calibration": {"surveys": {"DES": {}}}}}, {}, "no column survey"),
        ({"effects": {"miscentring": {"fraction": 25, "scale_mpc": 0.2}}}, {}, "between 0 and 1"),
        ({"effects": {"miscentring": {"fraction": 0.2, "scale_mpc": 200}}}, {}, "between 0.001 and 3"),
        (
            {"effects": {"miscentring": {"fraction": {"mean": 0.2, "sd": 0.5}, "scale_mpc": 0.2}}},
            {},
            "sd below 0.4",
        ),
        ({"effects": {"lensing_mass": {"scatter": {"mean": 0, "sd": 0.1}}}}, {}, "end of its range"),
        ({"effects": {"calibration": {"shear_bias": {"mean": 0, "sd": 2}}}}, {}, "too wide"),
        ({"effects": {"large_scale_structure": {}}}, {}, "needs bin edges"),
        ({"model": {"mass_definition": "500"}}, {}, "500"),
        ({"model": {"profile": "cusp"}}, {}, "cusp"),
        ({"population": {"shape": "mass_function"}}, {}, "needs a .selection."),
        ({"population": {"components": 3}}, {}, "no effect without"),
        ({"population": {"concentration": "mine"}}, {}, "unknown relation"),
        ({"selection": {"observable": "richness", "threshold": 20}}, {}, "--observable richness"),
        ({"selection": {"observable": "T", "threshold": [1, 2]}}, {}, "as many redshifts"),
        ({"priors": {"observables": {"T": {}}}}, {}, "--observable T"),
    ],
)
def test_an_impossible_model_is_refused(config, columns, message):
    with pytest.raises(pyhier.InputError, match=message):
        build(config=config, **columns)


@pytest.mark.parametrize("known", [False, True])
def test_an_offset_lens_over_annuli(known):
    edges = np.geomspace(0.2, 3, 9)
    columns = {
        "radius_mpc": np.sqrt(edges[1:] * edges[:-1]),
        "radius_min_mpc": edges[:-1],
        "radius_max_mpc": edges[1:],
    }
    rings = np.sqrt(edges[:-1, None] ** 2 + np.diff(edges**2)[:, None] * (np.arange(400) + 0.5) / 400)
    errors = []
    for offset in np.geomspace(0.05, 1.5, 60):
        likelihood = (
            build(offset_mpc=offset, **columns)
            if known
            else build(config={"effects": {"miscentring": PRIORS["miscentring"]}}, **columns)
        )
        catalogue = likelihood.catalogue._replace(known_offset=torch.tensor([offset]))
        expected = exact(rings, offset).mean(1)
        errors.append((shear(replace(likelihood, catalogue=catalogue)) - expected) / expected.max())
    assert np.abs(errors).max() < (0.0011 if known else 0.01)
    assert np.abs(np.mean(errors, 0)).max() < 5e-4
