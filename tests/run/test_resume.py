import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import pyhier
from pyhier.cli import run


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return pyhier.simulate("euclid", 150, source_density=40).write(
        tmp_path_factory.mktemp("mock") / "mock.csv"
    )[0]


@pytest.fixture(scope="module")
def whole(path):
    return pyhier.fit(path)


def assert_same(folder, whole):
    resumed = pyhier.load(folder)
    assert resumed.parameters == whole.parameters
    np.testing.assert_array_equal(resumed.clusters["lnM_mean"], whole.clusters["lnM_mean"])
    assert {entry.name for entry in folder.iterdir()} == {
        "config.toml",
        "summary.json",
        "posterior.nc",
        "clusters.ecsv",
        "tensorboard",
    }


def stop_at(stage):
    def callback(progress):
        if progress.stage == stage:
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize("seed", range(5))
def test_a_fit_killed_at_a_random_moment_resumes_to_the_same_result(seed, path, whole, tmp_path):
    number = [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGKILL][seed]
    command = ["fit", str(path), "--out", str(tmp_path / "run"), "--no-report"]
    process = subprocess.Popen(
        [sys.executable, "-m", "pyhier", *command],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    while not (tmp_path / "run").exists() and process.poll() is None:
        time.sleep(0.005)
    time.sleep((seed + np.random.default_rng(seed).random()) / 5 * min(whole.seconds, 1))
    process.send_signal(number)
    errors = process.communicate(timeout=60)[1]
    assert "Traceback" not in errors
    if not (tmp_path / "run" / "summary.json").exists():
        with pytest.raises(pyhier.InputError):
            pyhier.load(tmp_path / "run")
    assert run([*command, "--resume"]) == 0
    assert_same(tmp_path / "run", whole)


@pytest.mark.parametrize("from_the_end", [1, 2, 3, 5, 8, 9])
def test_a_full_disk_at_any_write_ends_with_a_message_and_resumes(
    from_the_end, path, whole, tmp_path, monkeypatch, capsys
):
    calls, limit = [], [np.inf]

    def sync(_):
        calls.append(None)
        if len(calls) > limit[0]:
            raise OSError(errno.ENOSPC, "No space left on device")

    command = ["fit", str(path), "--no-report", "--out"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        run([*command, str(tmp_path / "counted")])
        limit[0] = 2 * len(calls) - from_the_end
        assert run([*command, str(tmp_path / "run")]) == 1
    message = capsys.readouterr().err
    assert "No space left" in message and "--resume" in message
    assert not (tmp_path / "run" / "summary.json").exists()
    assert run([*command, str(tmp_path / "run"), "--resume"]) == 0
    assert_same(tmp_path / "run", whole)


def test_nuts_resumes_without_repeating_finished_blocks(path, tmp_path, monkeypatch):
    settings = {"method": "nuts", "ess": 100, "report": False}
    settings["nuts"] = {"chains": 2, "warmup": 20, "max_tree_depth": 1, "target_accept": 0.8}
    monkeypatch.setattr("pyhier.inference.nuts._FIRST_BLOCK", 10)
    monkeypatch.setattr("pyhier.inference.nuts._MOST_DRAWS_PER_ESS", 0.06)  # two blocks
    whole = pyhier.fit(path, **settings)
    with pytest.raises(KeyboardInterrupt):
        pyhier.fit(path, out=tmp_path, callback=stop_at("Summarising the clusters"), **settings)
    monkeypatch.setattr("pyhier.inference.nuts.advance", None)
    assert run(["fit", "--resume", "--out", str(tmp_path), "--no-report"]) == (0 if whole.trusted else 3)
    assert_same(tmp_path, whole)


@pytest.mark.parametrize("pattern", ["guide*", "identity.json"])
@pytest.mark.parametrize("cut", [True, False])
def test_a_damaged_checkpoint_is_made_again(pattern, cut, path, whole, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        pyhier.fit(path, out=tmp_path, callback=stop_at("Importance sampling"))
    (target,) = (tmp_path / "checkpoint").glob(pattern)
    content = target.read_bytes()
    third = len(content) // 3
    target.write_bytes(content[:third] + (b"" if cut else bytes(third) + content[2 * third :]))
    assert run(["fit", "--resume", "--out", str(tmp_path), "--no-report"]) == 0
    assert_same(tmp_path, whole)


def test_a_fit_outlives_the_reader_of_its_output_and_a_signal_at_its_exit(path, whole, tmp_path):
    code = (
        "import atexit, os, signal; from pyhier.cli import main; "
        "atexit.register(os.kill, os.getpid(), signal.SIGTERM); main()"
    )
    command = [sys.executable, "-c", code, "fit", str(path), "--out", str(tmp_path), "--no-report"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0
    assert pyhier.load(tmp_path).parameters.keys() == whole.parameters.keys()


def test_resume_refuses_a_changed_catalogue_or_config_and_a_second_writer(path, tmp_path):
    def intrude(progress):
        with pytest.raises(pyhier.InputError, match="another fit"):
            pyhier.fit(out=tmp_path / "run", resume=True)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pyhier.fit(path, out=tmp_path / "run", callback=intrude)
    with pytest.raises(pyhier.InputError, match=r"priors\.lnc\.mu_sd was 1\.0 and is now 2\.0"):
        pyhier.fit(path, out=tmp_path / "run", resume=True, priors={"lnc": {"mu_sd": 2}})
    (tmp_path / "edited.csv").write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(pyhier.InputError, match="catalogue has changed"):
        pyhier.fit(tmp_path / "edited.csv", out=tmp_path / "run", resume=True)
