import re
import sys
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib
import pytest

import pyhier
from pyhier import cli
from pyhier.inference.posterior import ShapeCheck
from pyhier.report import figures, gallery
from pyhier.report.page import _CHECKS, _relations, write_report

PLAIN = set(figures.__all__) - {"mass_distribution", "observables"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.pieces = [], []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self.pieces).split())
        self.images = [attributes for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)


def style_settings():
    return {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"}


@pytest.fixture
def few_figures(monkeypatch):
    names = ["corner", "profiles", "predictive_check", "diagnostics"]
    monkeypatch.setattr(gallery, "names_for", lambda posterior: names)
    return names


def whole_page(posterior, folder):
    assert write_report(posterior, folder / "report.html") == {}
    page = Page(folder / "report.html")
    assert len(page.images) == len(gallery.names_for(posterior))
    return page


def test_the_command_writes_one_closed_page_and_the_pdfs(run, tmp_path, odd_ids, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)  # importing it would now fail
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    settings = style_settings()
    assert cli.run(["report", str(run), "--figures", str(tmp_path / "pdf")]) == 0
    assert style_settings() == settings

    assert {path.stem for path in (tmp_path / "pdf").iterdir()} == PLAIN
    assert all(path.read_bytes().startswith(b"%PDF") for path in (tmp_path / "pdf").iterdir())
    page = Page(run / "report.html")
    assert len(page.images) == len(PLAIN)
    assert set(odd_ids) <= set(page.pieces)
    assert not {"b", "script"} & {tag for tag, _ in page.tags}
    links = [attributes[key] for _, attributes in page.tags for key in ("src", "href") if key in attributes]
    assert all(link.startswith(("data:", "#")) for link in links)
    order = ["Trusted.", "No sign of misfit", "mu_lnM", "Shrinkage", "Shear profiles", "pyhier fit --config"]
    assert sorted(order, key=page.text.index) == order


def test_an_untrusted_run_leads_with_its_advice(untrusted_chains, few_figures, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pyhier, "load", lambda run: untrusted_chains, raising=False)
    assert cli.run(["report", "any", "--out", str(tmp_path / "page.html")]) == 3
    assert "NOT TRUSTED. Take <smaller> steps." in capsys.readouterr().out
    page = Page(tmp_path / "page.html")
    top = page.text[: page.text.index("The population")]
    assert len(page.images) == len(few_figures)
    for words in "NOT TRUSTED", "Take <smaller> steps.", "is 1.01002, and must be <= 1.01", "is undefined":
        assert words in top
    assert "Trusted." not in page.text


def test_a_large_catalogue_shows_its_worst_clusters_and_its_misfit(survey, tmp_path):
    page = whole_page(survey, tmp_path)
    assert page.text.index("Trusted.") < page.text.index("The model does not describe the shear")
    listed = re.findall(r"\bc\d{3}\b", page.text.partition("Table of the 20 worst")[2])
    assert (listed[0], len(listed)) == ("c123", 20)


def test_one_cluster_with_no_redshift_component(fit_columns, tmp_path):
    page = whole_page(fit_columns(pyhier.simulate("xxl", 1, seed=1).columns), tmp_path)
    assert "the prior dominates" in page.text
    assert "slope_ln1pz" not in page.text


def test_observables_effects_and_another_mass_definition(proxied, tmp_path):
    wrong = ShapeCheck(False, 1e-5, 3.0, "mu_lnM", "the masses are skewed", "Try a mixture.")
    page = whole_page(replace(proxied, shape=wrong), tmp_path)
    top = page.text[: page.text.index("The model Profile")]
    assert f"the model does not describe these clusters. {wrong.text()}" in top
    assert "Trusted." not in page.text
    assert set(proxied.checks) <= set(_CHECKS)
    assert f"{proxied.parameters['mu_lnM'].ess:,.0f} mu_lnc" in page.text
    assert proxied.describes in top
    assert "200c" not in page.text
    for words in (
        "27 clusters that have a profile",
        "Calibration shear_bias 0.01 ± 0.02",
        "calibration_shear_bias m in (1 + m) g 0.01 ± 0.02",
        "slope_lnT_lnM slope of ln T on ln M",
        "ln L_X = normalisation",
        "P(miscentred)",
    ):
        assert words in page.text


def test_a_mass_function_with_a_held_concentration(reshaped, tmp_path):
    page = whole_page(reshaped("mass_function"), tmp_path)
    for words in (
        "tinker08",
        "held at Duffy",
        "T above 2 at z = 0.1, 3 at z = 0.8",
        "Fixed: norm_lnc",
    ):
        assert words in page.text
    assert "mu_lnM" not in page.text
    assert "Shrinkage" not in page.text
    assert "ln c = normalisation" not in page.text


def test_a_failure_loses_only_its_own_part(posterior, few_figures, tmp_path, monkeypatch):
    def fail(posterior):
        raise RuntimeError("no <luck>")

    monkeypatch.setattr(figures, "corner", fail)
    monkeypatch.setattr(gallery, "predictive_check", fail)
    assert set(write_report(posterior, tmp_path / "page.html")) == {"corner", "predictive_check"}
    page = Page(tmp_path / "page.html")
    assert len(page.images) == len(few_figures) - 2
    assert page.text.count("This figure could not be made: RuntimeError: no <luck>") == 2
    assert "No sign of misfit" not in page.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["{run}/absent"], "no run directory"),
        (["{run}", "--out", "{run}/summary.json"], "ends in .html"),
        (["{run}", "--out", "{run}/absent/page.html"], "no folder"),
        (["{run}", "--figures", "{run}/summary.json"], "is a file"),
    ],
)
def test_bad_usage_is_refused(run, capsys, arguments, words):
    assert cli.run(["report", *(argument.format(run=run) for argument in arguments)]) == 2
    assert words in capsys.readouterr().err


def test_a_slope_is_the_same_in_both_tables(proxied):
    assert _relations(proxied)["T"]["coefficients"]["slope_lnM"] == proxied.parameters["slope_lnT_lnM"]


def test_a_figure_shows_in_a_notebook(posterior):
    assert figures.style.new_figure(1, 1, posterior)._repr_png_().startswith(b"\x89PNG")
