"""The docs' examples, run as a reader would type them, and their links."""

import re
import shlex
from pathlib import Path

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


def test_a_users_profile_and_effect_are_simulated_and_recovered():
    follow("extending.md", names := {})
    mock, posterior = names["mock"], names["posterior"]
    assert posterior.trusted and "obscuration_depth" in posterior.parameters
    for name, parameter in posterior.parameters.items():
        assert abs(parameter.mean - mock.parameters[name]) < 3.5 * parameter.sd, name
    assert names["mcmc"].get_samples()["mu"].isfinite().all()


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_every_link_resolves(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
