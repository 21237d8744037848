"""Analyses of runs with fixed numbers, pivots of their own, and measurements that are not lognormal.

The posteriors are made up, so that nothing needs a fit.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats

import pyhier
from pyhier import analysis
from pyhier.analysis import prior_changes
from pyhier.analysis.lenses import lenses_of
from pyhier.analysis.validation import obstacle
from pyhier.inference import remarks
from pyhier.inference.engine import population_of
from pyhier.inference.estimate import Draws
from pyhier.inference.resolve import resolve_config
from pyhier.report import words
from pyhier.report.figures import masses, relation
from pyhier.runtime.processes import ProcessGroup

Z, NORM, SLOPE, SCATTER = 0.3, 2.0, 0.8, 0.3
PIVOTS = {"pivot_mass": 3e14, "pivot_redshift": 0.6}
RELATION = {"ln_normalisation": NORM, "mass_slope": SLOPE, "redshift_slope": 0.0, "scatter": SCATTER}
CONCENTRATION = {"ln_normalisation": {"mean": 1.2, "sd": 0.2}, "mass_slope": -0.1, "redshift_slope": 0.0}
LENSES = pyhier.simulate("xxl", 3, seed=9, mu=(33.3, 1.2, np.log1p(Z)), tau=(0.5, 0.3, 0.0))


def read(noise, **properties):
    columns = LENSES.columns | {name: np.repeat(values, 8) for name, values in properties.items()}
    return pyhier.read_catalog(columns, {"observables": ["L"], "noise": {"L": noise}})


@pytest.fixture(scope="module")
def run(fit):
    """Make a posterior of lenses at one redshift, in which L follows `RELATION` exactly."""

    @cache
    def make(noise, selected=False, pivot_mass=3e14):
        if selected:
            columns = {"L": [9.0, 12.0, 8.0], "L_threshold": [6.0] * 3, "L_depth": [2.0] * 3}
        else:
            columns = {"L": [9.0, 5.0, np.nan], "L_upper": [np.nan, np.nan, 4.0], "L_depth": [1.0, 0.5, 2.0]}
        catalog = read(noise, L_err=[1.0] * 3, **columns)
        config = pyhier.load_config(
            observables={"L": RELATION | PIVOTS | {"noise": noise, "correlation": {"c": 0.0}}},
            concentration=CONCENTRATION | {"scatter": 0.3, "pivot_mass": pivot_mass},
            selection={"observable": "L"} if selected else None,
            priors={"lnM": {"mu_mean": 33.0}},
            device="cpu",
        )
        config = resolve_config(catalog, config, ProcessGroup())
        made = replace(fit, config=config, catalog=catalog, components=("lnM", "lnc", "lnL"))
        population = population_of(made)
        u = population.prior_mean() + 1e-3 * torch.tensor(np.random.default_rng(0).normal(size=(1, 64, 3)))
        sd, mean = torch.std_mean(population.parameters(u), (0, 1))
        estimates = {"mean": mean.numpy(), "sd": sd.numpy(), "ess": np.full(len(sd), 64.0)}
        draws, parameters = Draws(u, {}, estimates).named(population)
        clusters = {name: values[:3] for name, values in fit.clusters.items()}
        return replace(made, draws=draws, parameters=parameters, fixed=population.fixed, clusters=clusters)

    return make


def test_new_profiles_with_noise_limits_and_depths_against_brute_force(run, brute):
    posterior, rng = run("normal"), np.random.default_rng(0)
    catalog = read(
        "normal", L=[9.0, -0.5, np.nan], L_err=[2.0] * 3, L_upper=[np.nan, np.nan, 4.0], L_depth=[1, 0.5, 2]
    )
    found = analysis.predict_profiles(posterior, catalog)
    ln_mass = rng.normal(33, 2 / 3, 150_000)
    from_pivot = ln_mass - np.log(3e14)
    ln_c, ln_l = rng.normal(1.2 - 0.1 * from_pivot, 0.3), rng.normal(NORM + SLOPE * from_pivot, SCATTER)
    true = np.exp(ln_l)
    factors = [
        stats.norm.logpdf(9, true, 2),
        stats.norm.logpdf(-0.5, true / 2, 2),
        stats.norm.logcdf(4, 2 * true, 2),
    ]
    for row, factor in enumerate(factors):
        given = factor + brute.log_likelihood(catalog, row, ln_mass, ln_c)
        for name, values in {"lnM": ln_mass, "lnL": ln_l}.items():
            brute.check(given, values, found[f"{name}_mean"][row], found[f"{name}_sd"][row], 0.06)


def test_new_profiles_need_no_threshold_but_must_suit_the_runs_noise(run):
    found = analysis.predict_profiles(run("poisson", selected=True), read("poisson", L=[9.0, 7.0, 12.0]))
    assert found.trusted and any("taken as 1" in note for note in found.notes)
    assert analysis.predict_profiles(run("sz"), LENSES.catalog).trusted
    with pytest.raises(pyhier.InputError, match="had none in the fit"):
        analysis.predict_profiles(run("normal", selected=True), run("normal").catalog)
    with pytest.raises(pyhier.InputError, match="lognormal noise cannot give"):
        analysis.predict_profiles(run("lognormal"), read("normal", L=[9.0, -0.5, 3.0], L_err=[2.0] * 3))


def test_a_table_cannot_pass_for_other_noise_in_silence(run):
    notes = " ".join(pyhier.predict(run("normal"), {"L": [9.0], "L_err": [1.0]}).notes)
    assert "has normal noise" in notes and "a depth of 1" in notes
    assert pyhier.predict(run("sz"), {"lnL": [2.0], "lnL_err": [0.2]}).trusted
    for noise, table, message in [
        ("poisson", {"L": [9.0]}, "poisson noise"),
        ("sz", {"L": [9.0], "L_err": [1.0]}, "sz noise"),
        ("lognormal", {"lnM": [33.0], "L_upper": [4.0]}, "is a limit"),
        ("lognormal", {"L": [9.0], "L_depth": [2.0]}, "Divide each value"),
    ]:
        with pytest.raises(pyhier.InputError, match=message):
            pyhier.predict(run(noise), table)


def test_a_relation_is_quoted_at_the_fits_pivots(run):
    posterior = run("normal")
    assert pyhier.relation(posterior).normalisation == pytest.approx(posterior.draws["norm_lnc"].ravel())
    found = pyhier.relation(posterior, "lnL")
    assert found.pivots == {"lnM": np.log(3e14)} and found.normalisation == pytest.approx(NORM)
    assert posterior.constants[0] == "Pivot of norm_lnc, norm_lnL: M200c = 3e14 Msun."
    assert "slope_lnc_lnM = -0.1" in posterior.constants[1] and posterior.constants[1] in repr(posterior)


def test_a_fixed_number_has_no_prior_to_change(run):
    for key in "observables.L.scatter.mean", "observables.L.scatter_rate", "concentration.mass_slope.sd":
        with pytest.raises(pyhier.InputError, match="fixed has no prior"):
            analysis.prior_sensitivity(run("normal"), {key: 0.5})
    keys = {key for change in prior_changes.standard_changes(run("normal")) for key in change}
    assert keys == {"lnM.mu_mean", "lnM.tau_rate", "concentration.ln_normalisation.mean"}


def test_normalisations_at_other_pivots_and_other_noises_are_not_compared(run):
    found = pyhier.compare(run("normal"), run("normal", pivot_mass=1e14), different_models=True)
    assert "norm_lnc" not in found.parameters and "The pivots of norm_lnc differ" in found.verdict
    assert any("concentration.pivot_mass" in line for line in found.mismatches)
    assert "noise" in obstacle(run("normal"), replace(run("sz"), catalog=run("normal").catalog))


def test_the_shear_alone_has_no_measurements_left(run):
    catalog, config = lenses_of(run("normal"))
    assert catalog.measured is catalog.upper is catalog.depth is config.concentration is None
    assert analysis.single_fits(run("normal")).trusted


def test_shrinkage_keeps_fixed_relations(run):
    """At the fitted variance, it must give what the run's own population does."""
    posterior = run("normal")
    found = analysis.shrink(posterior, [4 / 9])
    expected = analysis.predict_profiles(posterior, posterior.catalog)
    assert found.lnM_mean[0] == pytest.approx(expected["lnM_mean"], abs=0.02)


@pytest.mark.parametrize("noise", ["normal", "poisson", "sz"])
def test_the_figure_of_masses_has_the_chance_of_selection(run, noise):
    rng, grid = np.random.default_rng(0), np.array([31.5, 32.2, 33.0])
    true = 2 * np.exp(rng.normal(NORM + SLOPE * (grid - np.log(3e14)), SCATTER, (100_000, 3)))
    expected = {
        "normal": true,
        "poisson": rng.poisson(true),
        "sz": np.where(true > 2, np.hypot(true, 3**0.5), 0),
    }
    chance = (rng.normal(expected[noise], 1) > 6).mean(0)
    found = masses._selected(run(noise, selected=True), grid, np.array([0]))
    assert found[0, 0] == pytest.approx(chance, abs=0.01)


def test_the_report_shows_limits_and_says_what_was_measured(run):
    (axes,) = relation.observables(run("sz")).axes
    limits = next(line for line in axes.lines if line.get_label() == "Upper limits")
    assert limits.get_ydata() == pytest.approx([(4**2 - 3) ** 0.5 / 2])
    assert "SZ significances, some limits, a depth" in words.statement(run("sz"))["Observable L"]
    assert "own threshold" in words.statement(run("sz", selected=True))["Selection"]


def test_a_vague_concentration_is_named_by_its_normalisation(run):
    posterior = run("normal")
    wide = type(posterior.parameters["norm_lnc"])(1.2, 0.5, 0.7, 1.2, 1.7, 64)
    (note,) = remarks._on_concentration(replace(posterior, parameters={"norm_lnc": wide}))
    assert "norm_lnc has an sd of 0.50" in note and not remarks._on_concentration(posterior)
