from dataclasses import replace

import numpy as np
import pytest
from matplotlib.path import Path
from matplotlib.text import Text

import pyhier
from pyhier.report import figures
from pyhier.report.figures import density, masses, style
from pyhier.report.figures.panels import linear_ticks
from pyhier.report.figures.parameters import leading_parameters


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def test_contours_hold_their_share_of_a_curved_distribution():
    x, noise = np.random.default_rng(0).standard_normal((2, 20_000))
    y = x**2 / 2 + 0.3 * noise
    for share, outlines in zip(
        (0.95, 0.68), density.outlines(x, y, (-4, 4), (-2, 7), (0.95, 0.68)), strict=True
    ):
        inside = sum(Path(outline).contains_points(np.c_[x, y]) for outline in outlines) % 2
        assert inside.mean() == pytest.approx(share, abs=0.015)


@pytest.mark.parametrize("limits", [(32.4991, 32.5012), (-0.6, 0.7), (0, 1000), (-3e-5, 9e-5), (0.9, 1.9)])
def test_ticks_are_few_and_say_where_they_are(limits):
    ticks = linear_ticks(limits)
    assert 1 <= len(ticks) <= 3
    for value, label in ticks.items():
        assert limits[0] < value < limits[1]
        assert float(label.replace("−", "-")) == pytest.approx(value, rel=1e-9)


def test_overlaid_corner_names_each_fit(posterior, untrusted_chains):
    figure = figures.corner(posterior, untrusted_chains, labels=["_first", "$\\bad{$"])
    figure.draw_without_rendering()
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["_first", r"\$\bad{\$ (not trusted)"]
    with pytest.raises(pyhier.InputError, match="one for each"):
        figures.corner(posterior, labels=["a", "b"])


def test_ids_are_drawn_as_they_are_written(posterior, odd_ids):
    figure = figures.profiles(posterior, odd_ids)
    figure.draw_without_rendering()
    titles = [text for text in figure.findobj(Text) if text.get_text() in odd_ids]
    assert [text.get_text() for text in titles] == odd_ids
    assert not any(text.get_parse_math() for text in titles)
    with pytest.raises(pyhier.InputError, match="no cluster 'absent'"):
        figures.profiles(posterior, ["absent"])


def test_the_band_takes_on_the_boost_of_the_data(posterior):
    """Data that are halved, with a boost of two, are the same picture on another scale."""
    catalog = posterior.catalog
    diluted = replace(
        catalog, signal=catalog.signal / 2, error=catalog.error / 2, boost=0 * catalog.signal + 2
    )
    plain, boosted = (
        figures.profiles(replace(posterior, catalog=one), ["c3"]).axes[0].collections[0].get_paths()[0]
        for one in (catalog, diluted)
    )
    np.testing.assert_allclose(plain.vertices, boosted.vertices, atol=1e-4)


def test_the_relation_passes_through_the_population_mean(survey):
    (axes,) = figures.concentration_mass(survey).axes
    lines = {line.get_label(): line for line in axes.lines}
    ln_mass, ln_c = np.log(lines["This fit: median, 68%, 95%"].get_data())
    at_mean = np.interp(survey.parameters["mu_lnM"].mean, ln_mass, ln_c)
    assert at_mean == pytest.approx(survey.parameters["mu_lnc"].q50, abs=0.03)
    assert {"Duffy et al. 2008", "Dutton & Macciò 2014", "Diemer & Kravtsov 2015"} <= set(lines)


def test_an_untrusted_figure_says_so(posterior, untrusted_chains):
    assert "NOT TRUSTED" in texts(figures.diagnostics(untrusted_chains))
    assert "NOT TRUSTED" not in texts(figures.diagnostics(posterior))


def test_labels_of_other_components_and_parameters():
    components = ("lnM", "lnc", "lnT_X", "ln$")
    assert style.parameter_label("rho_lnM_lnT_X", components) == r"$\rho_{\ln M,\,\ln\mathrm{T\_X}}$"
    assert style.parameter_label("mu_ln$", components) == r"mu ln\$"
    assert style.parameter_label("norm_lnc", components) == r"$\ln c$ at pivot"
    assert style.parameter_label("corr_lnc_lnT_X", components) == r"$r_{\ln c,\,\ln\mathrm{T\_X}}$"
    assert style.parameter_label("slope_lnc_lnM", components) == r"$\ln c$ mass slope"
    assert (
        style.parameter_label("miscentring_scale_mpc", components, stacked=True) == "miscentring\nscale [Mpc]"
    )


def test_a_corner_of_many_parameters_shows_those_that_matter(proxied):
    names = leading_parameters(proxied)
    assert (len(names), len(proxied.parameters)) == (10, 32)
    assert {"mu_lnM", "norm_lnT", "slope_lnT_lnM", "scatter_lnL_X"} <= set(names)
    assert "shear bias" in texts(figures.corner(proxied, parameters=["mu_lnM", "calibration_shear_bias"]))
    with pytest.raises(pyhier.InputError, match="choose parameters"):
        figures.corner(proxied, parameters=["absent"])


def test_relations_are_in_the_runs_mass_definition(proxied):
    (axes,) = figures.concentration_mass(proxied).axes
    assert "500c" in axes.get_xlabel()
    assert "500c" in axes.get_ylabel()
    mass, c = next(line for line in axes.lines if "Duffy" in line.get_label()).get_data()
    assert np.interp(3e14, mass, c) == pytest.approx(2.0, rel=0.1)  # in 200c it is 3.4


def test_an_observable_shows_its_threshold_and_the_clusters_with_no_shear(reshaped):
    selected, other = (
        axes.get_legend_handles_labels()[1] for axes in figures.observables(reshaped("gaussian")).axes
    )
    assert {"Threshold: median, range", "With no shear"} <= set(selected)
    assert "Threshold: median, range" not in other
    with pytest.raises(pyhier.InputError, match="no shear profile"):
        figures.profiles(reshaped("gaussian"), ["c00"])


@pytest.mark.parametrize("shape", ["gaussian", "mixture", "mass_function"])
def test_a_selection_moves_the_distribution_of_mass_up(shape, reshaped, monkeypatch):
    monkeypatch.setattr(masses, "_DRAWS", 1000)  # so far from the data, the median of 100 is noisy
    x, posterior = np.linspace(28, 38, 200), reshaped(shape)
    curves = masses.densities(posterior, x)
    assert np.median(np.trapezoid(curves.sample, x)) == pytest.approx(1, abs=0.01)
    ratio = np.median(curves.sample / curves.parent, 0)
    assert ratio[x < 30.5][-1] < 0.2 < 0.99 < ratio[x > 35][0]
    assert len(curves.parts) == 2 * (shape == "mixture")
    figures.mass_distribution(posterior)
