import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
from torch.distributions import Normal

import pyhier
from pyhier.inference import remarks
from pyhier.inference.posterior import ShapeCheck
from pyhier.report import page, terminal
from pyhier.runtime.context import Progress


def test_a_small_sample_is_listed_with_its_names_as_they_are(posterior, survey, odd_ids):
    lines = terminal.summary_text(posterior).splitlines()
    for name in odd_ids:
        (mass,) = posterior.clusters["M200c_q50"][posterior.catalog.ids == name]
        (row,) = (line for line in lines if line.startswith(f"  {name} "))
        assert float(row.split()[-6]) == pytest.approx(mass / 1e14, abs=0.005)
    assert "1e14" not in terminal.summary_text(survey)


def test_counts_and_flags_have_no_decimals(posterior, untrusted_chains):
    assert "elbo_converged yes ok" in " ".join(terminal.summary_text(posterior).split())
    assert "divergences 7 <= 0 FAILED" in " ".join(terminal.summary_text(untrusted_chains).split())


def test_a_wrong_shape_is_in_the_verdict(posterior, untrusted_chains):
    wrong = ShapeCheck(False, 1e-5, 3.0, "mu_lnM", "the masses are skewed", "Try a mixture.")
    text = terminal.summary_text(replace(posterior, shape=wrong))
    assert "Trusted" not in text and "passed its checks, but the model does not describe" in text
    text = terminal.summary_text(replace(untrusted_chains, shape=wrong))
    assert "NOT TRUSTED" in text and "passed its checks" not in text


def test_a_log_breaks_a_long_silence(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_LONGEST_SILENCE", 0.02)
    threads, said, deadline = set(threading.enumerate()), "", time.monotonic() + 10
    with terminal.progress_bar() as show:
        show(Progress("Fitting the guide", 0.4, {}))
        while "Fitting the guide... 40% (0:00:" not in (said := said + capsys.readouterr().err):
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert "Fitting the guide...\n" in said
    assert set(threading.enumerate()) <= threads


def test_the_report_is_announced_before_it_is_written(posterior, tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr(page, "write_report", lambda *_: told.append("written") or {})
    pyhier.fit(posterior.catalog, ess=100, out=tmp_path, callback=lambda step: told.append(step.stage))
    assert told[-3:] == ["Writing the results", "Writing the report", "written"]


def test_remarks_on_priors(posterior, survey):
    wide = msgspec.structs.replace(posterior.parameters["mu_lnc"], sd=0.5)
    posterior = replace(posterior, parameters=posterior.parameters | {"mu_lnc": wide})
    assert remarks._on_concentration(posterior) and not remarks._on_concentration(survey)
    held = pyhier.load_config(posterior.config, population={"concentration": "diemer15"})
    assert not remarks._on_concentration(replace(posterior, config=held))
    for names, words in (["mu_lnM"], "narrow it"), (["mu_lnM", "mu_lnc"], "narrow them"):
        priors = {name: Normal(p.mean, p.sd) for name, p in posterior.parameters.items() if name in names}
        assert words in remarks._on_priors(posterior, SimpleNamespace(priors=priors))[0]
