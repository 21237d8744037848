import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import pyhier
from pyhier.catalog import read_table
from pyhier.cli import run
from pyhier.inference.posterior import ShapeCheck
from pyhier.run import store


@pytest.fixture
def command(capsys):
    def call(*arguments):
        status = run(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "new.csv"
    path.write_text("cluster_id,lnM,lnM_err,z_lens\n1.10,33.5,0.3,0.2\n1.1,,,0.4\n")
    return path


@pytest.fixture
def doubtful(untrusted, tmp_path):
    folder = shutil.copytree(untrusted.path, tmp_path / "doubtful")
    store.save(untrusted, folder)
    return folder


@pytest.mark.parametrize("extension", ["csv", "fits"])
def test_predict(command, fit, table, extension):
    out = table.with_name(f"out.{extension}")
    assert command("predict", fit.path, table, "--out", out)[0] == 0
    expected = pyhier.predict(fit, {"lnM": [33.5, np.nan], "lnM_err": [0.3, 0], "z": [0.2, 0.4]})
    written = read_table(out)
    assert written["cluster_id"].tolist() == ["1.10", "1.1"]
    assert written["lnc_sd"] == pytest.approx(expected["lnc_sd"])


def test_predict_from_profiles(command, fit, tmp_path):
    mock = pyhier.simulate("toy", 5, seed=0, mu=(33, 1, 0.25), tau=(0.5, 0.2, 0.03))
    mock.write(tmp_path / "new.csv")
    assert (
        command("predict", fit.path, tmp_path / "new.csv", "--profiles", "--out", tmp_path / "m.csv")[0] == 0
    )
    assert read_table(tmp_path / "m.csv")["lnM_mean"] == pytest.approx(mock.clusters["lnM"], abs=0.3)


@pytest.mark.parametrize(
    ("arguments", "rows", "words"),
    [
        (["relation", "--y", "lnM", "--on", "lnc", "--pivot", "lnc=1"], 4, "slope_lnc (lnc - 1)"),
        (["relation"], 5, "Duffy"),
        (["single", "--concentration", "duffy08"], 24, "upper limit: M < "),
        (["shrinkage", "--variance", "1", "--variance", "0.1"], 48, "fitted variance"),
        (["sensitivity", "--prior", "lnM.mu_mean=33,lnc.mu_mean=0.5"], 1, "reweighted"),
    ],
)
def test_tables(command, fit, tmp_path, arguments, rows, words):
    status, text = command(*arguments, fit.path, "--out", tmp_path / "out.ecsv")
    assert status == 0 and words in text
    assert read_table(tmp_path / "out.ecsv")["trusted"].sum() == rows


def test_commands_import_only_what_they_need(fit, table):
    folder, out = str(fit.path), str(table.with_name("out"))
    commands = [
        ["predict", folder, str(table), "--out", f"{out}.csv"],
        ["relation", folder],
        ["compare", folder, folder, "--plot", f"{out}.pdf"],
    ]
    code = (
        f"import sys; from pyhier.cli import run; assert not any(map(run, {commands})); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    assert "matplotlib" in loaded and not {"torch", "astropy"} & set(loaded)


def test_no_input_is_replaced(command, fit, table):
    (link := table.with_name("link.csv")).symlink_to(table)
    for out in table, link, fit.path / "clusters.ecsv":
        before = out.read_bytes()
        status, text = command("predict", fit.path, table, "--out", out)
        assert status == 2 and "is an input" in text and out.read_bytes() == before


@pytest.mark.parametrize("name", ["relation", "single", "shrinkage", "stack", "sensitivity"])
def test_unusable_runs(command, doubtful, name):
    assert command(name, doubtful / "none") == (2, f"error: there is no run directory {doubtful / 'none'}\n")
    status, text = command(name, doubtful)
    assert status == 2 and "not trusted: it failed pareto_k" in text
    (doubtful / "summary.json").unlink()
    assert "unfinished" in command(name, doubtful)[1]


def test_an_untrusted_run_on_request(command, doubtful, table):
    out = table.with_name("out.csv")
    assert command("predict", doubtful, table, "--out", out, "--allow-untrusted")[0] == 3
    assert not read_table(out)["trusted"].any()


def test_compare(command, fit, doubtful, tmp_path):
    assert command("compare", fit.path, fit.path)[0] == 0
    status, text = command("compare", fit.path, doubtful, "--plot", tmp_path / "corner.pdf")
    assert status == 3 and "NOT TRUSTED" in text
    assert (tmp_path / "corner.pdf").read_bytes().startswith(b"%PDF")


def test_compare_with_the_truth(command, fit, doubtful, tmp_path):
    p, truth = fit.parameters["mu_lnM"], tmp_path / "mock.truth.json"
    truth.write_text(json.dumps({"parameters": {"mu_lnM": p.mean - 2 * p.sd, "boost_amplitude": 0.1}}))
    status, text = command("compare", fit.path, truth)
    assert status == 0 and text.splitlines()[1].endswith("+2.0") and "did not fit boost_amplitude" in text
    assert command("compare", doubtful, truth)[0] == 3
    assert command("compare", fit.path, truth, "--plot", tmp_path / "corner.pdf")[0] == 2
    for wrong in fit.path / "summary.json", tmp_path / "absent.json":
        assert command("compare", fit.path, wrong)[0] == 2


def test_a_wrong_shape_is_a_warning(command, fit, tmp_path):
    folder = shutil.copytree(fit.path, tmp_path / "skewed")
    store.save(replace(fit, shape=ShapeCheck(False, 1e-5, 3.0, "mu_lnM", "skewed", "Mix.")), folder)
    for arguments in ["relation", folder], ["compare", fit.path, folder]:
        status, text = command(*arguments)
        assert status == 0 and text.count("the model does not describe these clusters") == 1
