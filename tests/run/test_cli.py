import subprocess
import sys

import pytest

import pyhier
from pyhier.cli import run
from pyhier.marginal import likelihood


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_built_in_sample_is_trusted_and_each_run_gets_a_folder(tmp_path, capsys):
    assert run(["fit", "--no-report"]) == run(["fit", "--no-report", "--ess", "100"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("simulated", "Trusted", "rho_lnc_ln1pz", "clusters.ecsv"))
    assert "report.html" not in printed
    assert 'concentration = "diemer15"' in printed
    assert len(list(tmp_path.glob("runs/sample-*/summary.json"))) == 2


def test_simulate_check_and_fit_with_options_over_the_config(tmp_path, capsys):
    (tmp_path / "my.toml").write_text("ess = 300\nseed = 4\n[cosmology]\nH0 = 67\n[simulate]\nbins = 5\n")
    assert run(["simulate", "--preset", "lsst", "-n", "20", "--out", "mock.fits", "--config", "my.toml"]) == 0
    assert run(["check", "mock.fits"]) == 0
    options = ["--seed", "9", "--mass-definition", "500c", "--out", "run", "--no-report"]
    assert run(["fit", "mock.fits", "--config", "my.toml", *options]) == 0
    printed = capsys.readouterr().out
    for words in "Effects: none.", "single source plane", "20 clusters, 100 bins", "M500c / 1e14 Msun":
        assert words in printed
    config = pyhier.load("run").config
    assert (config.ess, config.seed, config.cosmology.H0) == (300, 9, 67)
    assert config.catalog.path == str(tmp_path / "mock.fits")


def test_a_failed_check_writes_the_results_and_exits_3(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(likelihood, "BUDGET", 0)
    monkeypatch.setattr(likelihood, "_BUDGET_PASSES", 0)
    (tmp_path / "tight.toml").write_text("ess = 100\n[quadrature]\ntolerance = 0.0001")
    assert run(["fit", "--config", "tight.toml", "--out", "run", "--no-report"]) == 3
    assert "NOT TRUSTED" in capsys.readouterr().out
    assert not pyhier.load("run").trusted


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ("fit missing.csv", "", "missing.csv"),
        ("fit --method mcmc", "", "--method"),
        ("fit --ess many", "", "--ess"),
        ("fit --ess 0", "", "ess = 0"),
        ("fit --chains 1", "", "nuts.chains = 1"),
        ("fit --device cuda:99", "", "no such GPU"),
        ("check c.toml" + "".join(f" --observable x{i}" for i in range(13)), "", "the limit is 12"),
        ("fit --chains 8", "", "needs --method nuts"),
        ("fit --mass-definition 500", "", "unknown mass definition"),
        ("fit --device tpu", "", "device"),
        ("fit --resume", "", "needs --out"),
        ("fit --resume --out nowhere", "", "no run to resume"),
        ("fit --out c.toml/run", "", "cannot write"),
        ("fit --config none.toml", "", "none.toml"),
        ("fit --config c.toml", "ess: 4000", "not valid TOML"),
        ("fit --config c.toml", "[priors.lnM]\nmu_mena = 33", "priors.lnM.mu_mena; did you mean mu_mean"),
        ("fit --config c.toml", "[priors.lnM]\nmu_mean = 14.3", "priors.lnM.mu_mean = 14.3"),
        ("fit --config c.toml", "[priors.lnc]\ntau_rate = nan", "tau_rate"),
        ("fit --config c.toml", "[cosmology]\nH0 = 0.7", "cosmology.H0"),
        ("fit --config c.toml", "[quadrature]\ntolerance = 5", "tolerance"),
        ("simulate --out mock.xlsx", "", "extension"),
        ("simulate --preset des --out mock.csv", "", "the presets are"),
        ("fitt", "", "fitt"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(arguments, config, message, tmp_path, capsys):
    (tmp_path / "c.toml").write_text(config)
    assert run(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["c.toml"]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"torch", "numpy"}),
        (["fit", "missing.csv"], {"torch"}),
        (["fit", "mock.csv", "--no-report"], {"torch._dynamo", "matplotlib", "pandas", "arviz_stats"}),
    ],
)
def test_a_command_imports_only_what_it_needs(arguments, unwanted):
    pyhier.simulate("toy", 20).write("mock.csv")
    code = f"import sys; from pyhier.cli import run; run({arguments}); print(*sys.modules)"
    loaded = set(
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout.split()
    )
    assert "typer" in loaded and not loaded & unwanted


def test_the_help_leads_with_fit_and_lists_only_real_commands(capsys):
    assert run(["--help"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.partition("Commands:\n")[2].splitlines()]
    assert (names[:2], len(names)) == (["fit", "check"], 11)
