"""Real processes, joined over loopback."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np

import pyhier

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "MASTER_ADDR": "127.0.0.1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(*arguments):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [
        *launcher,
        f"--master-port={free_port()}",
        "-m",
        "pyhier",
        "fit",
        "--device=cpu",
        "--no-report",
        *map(str, arguments),
    ]
    return subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=200)


def start_two(*arguments):
    """Without torchrun, which would itself stop the survivor."""
    job = os.environ | LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "pyhier", "fit", "--device=cpu", "--no-report", *map(str, arguments)]
    return [
        subprocess.Popen(command, env=job | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]


def test_two_ranks_match_the_reference(data, tmp_path, assert_agrees):
    result = torchrun(data / "survey" / "profiles_10k.csv.gz", "--ess=4000", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Trusted") == 1
    assert_agrees(
        pyhier.load(tmp_path), json.loads((data / "survey" / "reference_10k.json").read_text())["parameters"]
    )


def test_a_dead_rank_ends_the_job_and_two_ranks_resume_to_the_single_process_answer(tmp_path):
    path = pyhier.simulate("euclid", 601, seed=2).write(tmp_path / "mock.csv")[0]
    first, second = start_two(path, "--out", tmp_path / "run")
    while len(list(tmp_path.glob("run/checkpoint/guide.*"))) < 2 and second.poll() is None:
        time.sleep(0.005)
    second.kill()
    second.communicate()
    errors = first.communicate(timeout=60)[1]
    assert first.returncode == 1
    assert "another process of this job died" in errors and "Traceback" not in errors

    result = torchrun("--resume", "--out", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert "Fitting the guide" not in result.stderr and "Importance sampling" in result.stderr
    shared, alone = pyhier.load(tmp_path / "run"), pyhier.fit(path, device="cpu")
    assert shared.work["processes"] == 2
    assert shared.catalog.fingerprint() == alone.catalog.fingerprint()
    for name, parameter in alone.parameters.items():
        assert abs(shared.parameters[name].mean - parameter.mean) < 0.01 * parameter.sd
    np.testing.assert_array_equal(shared.clusters["cluster_id"], alone.clusters["cluster_id"])
    np.testing.assert_allclose(shared.clusters["lnM_mean"], alone.clusters["lnM_mean"], atol=0.02)


def test_a_bad_file_is_refused_once_by_every_rank(tmp_path):
    processes = start_two(tmp_path / "missing.csv", "--out", tmp_path / "run")
    errors = "".join(process.communicate(timeout=60)[1] for process in processes)
    assert [process.returncode for process in processes] == [2, 2]
    assert errors.count("missing.csv") == 1
