"""The docs' examples, run as a reader would type them, and their links."""

import re
import shlex
from pathlib import Path

import numpy as np
import pyro
import pytest

from pyhier import cli

ROOT = Path(__file__).parents[1]


def follow(page, names, kinds="sh|toml|python"):
    text = (ROOT / "docs" / page).read_text()
    for kind, block in re.findall(rf"```({kinds})\n(.*?)```", text, re.DOTALL):
        if kind == "python":
            exec(block, names)
        elif kind == "toml":
            Path(block.split()[1]).write_text(block)
        else:
            for line in block.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "pyhier" and cli.run(arguments) == 0, line


def test_the_manual_from_start_to_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow("manual.md", names := {})
    follow("report.md", names, "python")
    assert names["check"].passed and names["nuts"].config.method == "nuts"
    for path in ("runs/first/report.html", "plots/corner.pdf", "relation.pdf", "runs/survey/clusters.ecsv"):
        assert Path(path).stat().st_size > 1000


@pytest.fixture(scope="module")
def extending():
    """The names that the examples of extending.md define."""
    with pyro.get_param_store().scope():
        follow("extending.md", names := {})
    return names


def test_a_users_profile_and_effect_are_simulated_and_recovered(extending):
    mock, posterior = extending["mock"], extending["posterior"]
    assert posterior.trusted and "obscuration_depth" in posterior.parameters
    for name, parameter in posterior.parameters.items():
        assert abs(parameter.mean - mock.parameters[name]) < 3.5 * parameter.sd, name


def test_the_marginal_model_runs_under_an_autoguide_and_emcee(extending):
    peak, median, sampler = (extending[name] for name in ("peak", "median", "sampler"))
    assert float(median["mu_lnM"]) == pytest.approx(float(peak["mu_lnM"]), abs=0.5)
    assert np.isfinite(sampler.get_log_prob()).all() and sampler.acceptance_fraction.mean() > 0.1


def test_the_joint_model_runs_under_pyros_nuts(extending):
    samples = extending["mcmc"].get_samples()
    assert set(samples) == {*extending["model"].initial_values, "lnM_raw", "lnc_raw"}
    assert samples["mu_lnM"].isfinite().all() and extending["draws"]["rho_lnM_lnc"].shape == (5,)


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_every_link_resolves(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
