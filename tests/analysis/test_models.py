"""Every analysis under models beyond the paper's, against clusters drawn from those models by brute force.

The posteriors are made up, so that nothing needs a fit.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from msgspec.structs import replace as with_fields

import pyhier
from pyhier import analysis
from pyhier.analysis import conditioning, predictive, prior_changes
from pyhier.analysis.lenses import lenses_of
from pyhier.analysis.stacked_profile import fit_stack
from pyhier.inference.engine import population_of
from pyhier.inference.resolve import resolve_config
from pyhier.lensing.literature import ln_mass_function
from pyhier.population.published import published
from pyhier.runtime.processes import ProcessGroup

Z, PIVOT, WIDTH, DRAWS = 0.3, 33.0, 0.8, 64
SCATTER, T_SLOPE = np.array([0.3, 0.2]), 0.6  # the scatters of ln c and ln T
LN_T = 1.2 + 0.05 * np.linspace(-1, 1, DRAWS)  # at the pivot, in each draw
CORRELATION = 0.6  # of the residuals of ln T and the lensing mass, in the survey model
PARTS = {"weight": [0.8, 0.2], "offset": [-0.3, 1.2], "width": [0.4, 0.76**0.5]}
ABOUT = {"pivot_mass": float(np.exp(PIVOT)), "pivot_width": WIDTH, "pivot_redshift": Z}
SELECTION = {"observable": "T", "threshold": 1.0}
MODELS = {
    "gaussian": {},
    "mixture": {"population": {"shape": "mixture"}},
    "selected mixture": {"population": {"shape": "mixture"}, "selection": SELECTION},
    "mass function": {"population": {"shape": "mass_function", **ABOUT}, "selection": SELECTION},
    "held": {"population": {"concentration": "diemer15", **ABOUT}},
    "lensing mass": {"effects": {"lensing_mass": {"bias": 0.8, "scatter": {"mean": 0.3, "sd": 0.1}}}},
    "survey": {
        "population": {"shape": "mass_function", **ABOUT},
        "selection": SELECTION,
        "effects": {
            "lensing_mass": {"bias": 0.8, "scatter": 0.3, "correlation": {"T": {"mean": 0.5, "sd": 0.1}}}
        },
    },
    "500c": {"model": {"mass_definition": "500c"}},
}
BIAS = {"A": 0.0, "B": -0.3}
SURVEYS = {"effects": {"calibration": {"shear_bias": {"mean": 0.0, "sd": 0.2}}}}


def read(mock, **properties):
    """A mock's profiles, with one value of each property for each cluster."""
    bins = mock.catalog.radius.shape[1]
    columns = mock.columns | {name: np.repeat(values, bins) for name, values in properties.items()}
    return pyhier.read_catalog(columns, {"observables": ["T"] * ("T" in properties)})


def profiles(count, seed):
    return pyhier.simulate("xxl", count, seed=seed, mu=(33.5, 1.2, np.log1p(Z)), tau=(0.5, 0.3, 0.0))


@pytest.fixture(scope="module")
def run(fit, with_draws):
    ones = np.ones(len(fit.catalog))
    catalog = read(pyhier.simulate("xxl", 24, seed=3), T=4 * ones, T_err=ones)

    @cache
    def make(model):
        config = resolve_config(catalog, pyhier.load_config(MODELS[model], device="cpu"), ProcessGroup())
        ln_c, c_slopes = 1.2, [-0.1, 0.0]
        if held := published(config, True, "cpu")[1]:
            ln_c, c_slopes = held.ln_c, [held.mass_slope, held.redshift_slope]
        slopes = np.array(
            [[1, 0, 0, 0], [c_slopes[0], 1, c_slopes[1], 0], [0, 0, 1, 0], [T_SLOPE, 0, 0.5, 1]]
        )
        root = slopes * [WIDTH, SCATTER[0], 0.1, SCATTER[1]]
        mu = np.c_[np.tile([PIVOT, ln_c, np.log1p(Z)], (DRAWS, 1)), LN_T]
        made = with_draws(("lnM", "lnc", "ln1pz", "lnT"), mu, np.tile(root @ root.T, (DRAWS, 1, 1)))
        others = {f"mixture_{kind}_{k + 1}": x[k] for kind, x in PARTS.items() for k in range(2)}
        others["lensing_mass_scatter"] = 0.3
        others["lensing_mass_correlation_T"] = CORRELATION
        draws = made.draws | {name: np.full((1, DRAWS), value) for name, value in others.items()}
        return replace(made, config=config, catalog=catalog, draws=draws)

    return make


@cache
def haloes(model, count=150_000):
    """Clusters at redshift Z: their components, log weights and lensing masses."""
    rng, shape = np.random.default_rng(0), MODELS[model].get("population", {}).get("shape")
    ln_mass, log_weights = rng.normal(PIVOT, WIDTH, count), np.zeros(count)
    if shape == "mixture":
        part = rng.choice(2, count, p=PARTS["weight"])
        ln_mass = PIVOT + rng.normal(np.take(PARTS["offset"], part), np.take(PARTS["width"], part))
    if shape == "mass_function":
        ln_mass = rng.uniform(29, 36, count)
        log_weights = ln_mass_function("tinker08", ln_mass, np.log1p([Z]), pyhier.Cosmology(), "200c")[0]
    ln_c = 1.2 - 0.1 * (ln_mass - PIVOT)
    if model == "held":
        ln_c = np.log(analysis.published_concentration("diemer15", np.exp(ln_mass), Z))
    ln_t = rng.choice(LN_T, count) + T_SLOPE * (ln_mass - PIVOT)
    x = {"lnM": ln_mass, "lnc": rng.normal(ln_c, SCATTER[0]), "lnT": rng.normal(ln_t, SCATTER[1])}
    if model == "survey":
        shared = CORRELATION * (x["lnT"] - ln_t) / SCATTER[1]
        return x, log_weights, ln_mass + np.log(0.8) + 0.3 * rng.normal(shared, (1 - CORRELATION**2) ** 0.5)
    return x, log_weights, rng.normal(ln_mass + np.log(0.8), 0.3) if model == "lensing mass" else ln_mass


@pytest.mark.parametrize("model", ["mixture", "selected mixture", "mass function", "survey", "held"])
def test_predict_against_brute_force(run, brute, model):
    (x, log_weights, _), values = haloes(model), np.array([2.0, 4.0, 9.0])
    table = {"T": values, "z_lens": [Z] * 3}
    plain = pyhier.predict(run(model), table | {"T_err": 0.25 * values})
    for row, value in enumerate(values):
        given = log_weights - ((x["lnT"] - np.log(value)) / 0.25) ** 2 / 2
        for name in x:
            brute.check(given, x[name], plain[f"{name}_mean"][row], plain[f"{name}_sd"][row], 0.04)
    covariance = np.array([[0.25, 0, 0, 0.06], [0] * 4, [0] * 4, [0.06, 0, 0, 0.09]])
    found = pyhier.predict(run(model), table | {"lnM": [33.8] * 3}, covariance=covariance)
    offsets = np.c_[x["lnM"] - 33.8, x["lnT"] - np.log(4)]
    given = log_weights - (offsets @ np.linalg.inv(covariance[::3, ::3]) * offsets).sum(1) / 2
    for name in x:
        brute.check(given, x[name], found[f"{name}_mean"][1], found[f"{name}_sd"][1], 0.04)
    assert plain.trusted


@pytest.mark.parametrize("model", ["mixture", "mass function"])
def test_the_shortcut_keeps_the_shape(run, monkeypatch, model):
    rng = np.random.default_rng(0)
    table = {"lnT": rng.normal(1.3, 0.4, 2500), "lnT_err": [0.2] * 2500, "z": rng.uniform(0.2, 0.4, 2500)}
    full = pyhier.predict(run(model), table)
    monkeypatch.setattr(conditioning, "_PLAIN_WORK", 0)
    quick = pyhier.predict(run(model), table)
    assert quick.error > 0 and quick["lnM_mean"] == pytest.approx(full["lnM_mean"], abs=0.02)


def test_predict_takes_the_runs_names_and_refuses_loose_rows(run, with_draws):
    found = pyhier.predict(run("500c"), {"M500c": [2e14], "c500c": [3.0]})
    assert found["lnM_mean"] == pytest.approx(np.log(2e14)) and found.mass_definition == "500c"
    assert pyhier.predict(run("mass function"), {"lnM": [34], "z": [Z]})["lnT_mean"] == pytest.approx(1.8)
    for model, table, message in [
        ("500c", {"M200c": [2e14]}, "another mass definition"),
        ("gaussian", {"T [dex]": [0.5]}, "linear"),
        ("mass function", {"z": [Z, Z], "T": [3.0, np.nan], "lnc": [1.0, 1.0]}, "nothing ties 2 to a mass"),
        ("mass function", {"T": [3.0]}, "needs a redshift"),
        ("held", {"lnc": [1.0]}, "holds the concentration"),
    ]:
        with pytest.raises(pyhier.InputError, match=message):
            pyhier.predict(run(model), table)
    two = with_draws(("lnM", "lnc", "lnT", "lnL"), np.array([[33.0, 1, 0, 0]]), 0.2 + 0.1 * np.eye(4)[None])
    table = {"T": [2.0], "L": [1.0]}
    columns = pyhier.predict(two, table | {"T_err": [0.6], "L_err": [0.3], "T_L_corr": [0.5]})
    matrix = pyhier.predict(two, table, covariance=0.045 * (1 + np.eye(4)))
    assert columns["lnM_sd"] == pytest.approx(matrix["lnM_sd"])


@pytest.mark.parametrize("model", [model for model in MODELS if model != "500c"])
def test_new_profiles_against_brute_force(run, brute, model):
    (x, log_weights, ln_lensing_mass), mock = haloes(model), profiles(2, 9)
    second = 3.0 if model in ("mass function", "survey") else np.nan
    catalog = read(mock, T=[5.0, second], T_err=[1.0, second / 5])
    found = analysis.predict_profiles(run(model), catalog)
    for row, seen in enumerate(catalog.observed[:, 0]):
        given = log_weights + brute.log_likelihood(catalog, row, ln_lensing_mass, x["lnc"])
        given -= np.nan_to_num((x["lnT"] - seen) / 0.2) ** 2 / 2
        for name in x:
            brute.check(given, x[name], found[f"{name}_mean"][row], found[f"{name}_sd"][row], 0.06)
    draws = predictive.draw_clusters(replace(run(model), catalog=catalog), np.array([1]), 8192)
    for name, values in ("lnM", draws.ln_mass), ("lnc", draws.ln_c):
        brute.check(given, x[name], values.mean(), values.std(), 0.08)
    assert found.trusted


def test_new_profiles_may_lack_an_observable(run):
    catalog = profiles(2, 9).catalog
    found = analysis.predict_profiles(run("500c"), catalog)
    assert found.trusted and {"M500c_q50", "lnT_mean"} <= set(found.columns) and "No T" in found.notes[-1]
    with pytest.raises(pyhier.InputError, match="nothing ties"):
        analysis.predict_profiles(run("mass function"), catalog)


@pytest.mark.parametrize("model", ["mixture", "held"])
def test_shrinkage_keeps_the_relations(run, brute, model):
    catalog = read(profiles(2, 9), T=[5.0, 3.0], T_err=[1.0, 0.6])
    found = analysis.shrink(replace(run(model), catalog=catalog), [WIDTH**2 / 4], [0])
    x = haloes(model)[0]
    ln_mass = (x["lnM"] + PIVOT) / 2
    ln_c = x["lnc"]
    if model == "held":
        old, new = (analysis.published_concentration("diemer15", np.exp(m), Z) for m in (x["lnM"], ln_mass))
        ln_c = ln_c + np.log(new / old)
    given = brute.log_likelihood(catalog, 0, ln_mass, ln_c)
    given -= ((x["lnT"] + T_SLOPE * (ln_mass - x["lnM"]) - np.log(5)) / 0.2) ** 2 / 2
    brute.check(given, ln_mass, found.lnM_mean.item(), found.lnM_sd.item())
    with pytest.raises(pyhier.InputError, match="no variance"):
        analysis.shrink(run("mass function"))


def test_relations_say_what_they_are(run):
    for model in "mixture", "mass function":
        found = pyhier.relation(run(model), "lnT")
        assert found.on == ("lnM", "ln1pz") and found.slopes["lnM"] == pytest.approx(T_SLOPE)
        assert "best linear" not in found.text() and ("parent" in found.text()) == (model != "mixture")
    assert "best linear" in pyhier.relation(run("mixture"), "lnM", "lnT").text()
    with pytest.raises(pyhier.InputError, match="mass function"):
        pyhier.relation(run("mass function"), "lnM", "lnT")


@pytest.mark.parametrize("model", MODELS)
def test_the_ratio_of_priors_is_the_models_own(run, model):
    posterior = run(model)
    old = population_of(posterior)
    u = old.prior_mean() + 0.5 * torch.tensor(np.random.default_rng(0).normal(size=(50, old.size)))
    draws = dict(zip(old.names, old.parameters(u).T[:, None].numpy(), strict=True))
    posterior = replace(posterior, draws=draws, fixed=old.fixed)
    keys = "mu_mean", "mass_slope_mean", "redshift_slope_sd", "scatter_shape"
    changes = [*prior_changes.standard_changes(posterior), {f"observables.T.{key}": 0.7 for key in keys}]
    changes += [{"effects.lensing_mass.scatter.mean": 0.2}] * (model == "lensing mass")
    changes += [{"observables.T.scatter.mean": 0.4}, {"observables.T.ln_normalisation.sd": 0.3}]
    changes += [{"lnc.tau_rate": 5.0}]
    if model == "survey":
        changes += [{"concentration.mass_slope.sd": 0.1}, {"effects.lensing_mass.correlation.T.sd": 0.3}]
    for change in changes:
        config = prior_changes.changed(posterior, change)
        new = population_of(replace(posterior, config=config))
        ratio = prior_changes.log_prior(posterior, config) - prior_changes.log_prior(
            posterior, posterior.config
        )
        assert ratio.std() > 1e-3 and np.ptp(ratio - (new.log_prior(u) - old.log_prior(u)).numpy()) < 1e-6


@pytest.mark.parametrize(
    ("model", "key", "message"),
    [
        ("mass function", "lnM.mu_mean", "no effect"),
        ("held", "lnc.mu_mean", "no effect"),
        ("held", "concentration.mass_slope.sd", "published relation"),
        ("gaussian", "concentration.mass_slope.sd", "paper's priors"),
        ("mass function", "lkj_concentration", "no effect"),
        ("gaussian", "observables.T.other_slope_sd", "correlations have replaced"),
        ("gaussian", "observables.T.pivot_redshift", "not the mean or sd"),
        ("survey", "effects.lensing_mass.correlation.T.sd", "between -1 and 1"),
        ("gaussian", "observables.L.mu_mean", "observables are T"),
        ("gaussian", "lnT.mu_mean", "under observables.T"),
        ("lensing mass", "effects.lensing_mass.bias", "not the mean or sd"),
    ],
)
def test_priors_that_the_model_lacks(run, model, key, message):
    with pytest.raises(pyhier.InputError, match=message):
        analysis.prior_sensitivity(run(model), {key: 1.0})


@pytest.fixture(scope="module")
def calibrated(fit):
    """Precise profiles of one halo from two surveys, and a run that knows their biases."""
    mock = pyhier.simulate("toy", 12, seed=0, mu=(33, 1.2, 0.3), tau=(0, 0, 0.03), fractional_error=0.02)
    survey = ["A", "B"] * 6
    factor = np.repeat([1 + BIAS[name] for name in survey], mock.catalog.radius.shape[1])
    mock.columns["gt"] = mock.columns["gt"] * factor
    catalog, template = read(mock, survey=survey, T=[4.0] * 12, T_err=[1.0] * 12), fit.parameters["mu_lnM"]
    means = {f"calibration_shear_bias_{name}": value for name, value in BIAS.items()}
    return replace(
        fit,
        config=resolve_config(catalog, pyhier.load_config(SURVEYS, device="cpu", ess=200), ProcessGroup()),
        catalog=catalog,
        parameters={name: with_fields(template, mean=value) for name, value in means.items()},
        draws=fit.draws | {name: np.full_like(fit.draws["mu_lnM"], value) for name, value in means.items()},
    )


def test_single_fits_and_stacks_use_the_fitted_effects(calibrated):
    catalog = calibrated.catalog.widened(np.r_[calibrated.catalog.ids, ["bare"]], np.arange(12))
    found = analysis.single_fits(replace(calibrated, catalog=catalog))
    assert found["lnM_mean"] == pytest.approx([33] * 12, abs=0.1) and "no profile" in found.notes[0]
    halo = fit_stack(*lenses_of(calibrated), None)[1]
    assert (halo["lnM_mean"][0], halo["lnc_mean"][0]) == pytest.approx((33, 1.2), abs=0.03)


def test_new_profiles_keep_their_survey(calibrated):
    lenses = replace(calibrated.catalog, observables=(), observed=None, observed_covariance=None)
    posterior = replace(calibrated, catalog=lenses)
    new = replace(lenses.select([1, 3]), surveys=("B",), survey_index=np.zeros(2))
    assert analysis.predict_profiles(posterior, new)["lnM_mean"] == pytest.approx([33, 33], abs=0.1)
    with pytest.raises(pyhier.InputError, match="one of A, B"):
        analysis.predict_profiles(posterior, replace(new, surveys=("C",)))


def test_single_fits_follow_the_mass_definition(run):
    found = analysis.single_fits(run("500c"), "duffy08")
    tied = analysis.published_concentration(
        "duffy08", found["M500c_q50"], run("500c").catalog.z_lens, definition="500c"
    )
    assert found["c500c_q50"] == pytest.approx(tied, rel=0.02)
    with pytest.raises(pyhier.InputError, match="one mass definition"):
        analysis.mass_ratio(run("gaussian"), found)
