"""Finished runs that a failing disk, a cut transfer or an editor has changed."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import pyhier
from pyhier.cli import run

FILES = ["config.toml", "summary.json", "posterior.nc", "clusters.ecsv"]


def copy_of(name, tmp_path):
    return shutil.copytree(Path(__file__).with_name(name), tmp_path / "run")


def cut_lines(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


def change_a_digit(path):
    content = path.read_bytes()
    place = content.index(b"7", len(content) // 20)
    path.write_bytes(content[:place] + b"8" + content[place + 1 :])


def empty(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", [cut_lines, change_a_digit, empty])
def test_any_change_to_any_file_is_refused_by_name(name, harm, tmp_path):
    folder = copy_of("format_2", tmp_path)
    harm(folder / name)
    with pytest.raises(pyhier.InputError, match=f"{name} is damaged"):
        pyhier.load(folder)


@pytest.mark.parametrize("name", ["config.toml", "posterior.nc"])
def test_every_command_refuses_a_damaged_run(name, tmp_path, capsys):
    folder = copy_of("format_2", tmp_path)
    change_a_digit(folder / name)
    commands = [[word, folder] for word in ("report", "relation", "single", "sensitivity")]
    commands += [["compare", folder, folder], ["fit", "--resume", "--out", folder]]
    commands += [["fit", folder / "posterior.nc", "--out", tmp_path / "again"]]
    for command in commands:
        assert run(list(map(str, command))) == 2, command
        assert f"{name} is damaged" in capsys.readouterr().err


def test_a_summary_may_be_laid_out_anew(tmp_path):
    path = copy_of("format_2", tmp_path) / "summary.json"
    expected = pyhier.load(path.parent).parameters
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True))
    assert pyhier.load(path.parent).parameters == expected


def zeros_among_the_draws(path):
    with h5py.File(path, "r+") as file:
        file["posterior/rho_lnM_lnc"][0, 10:40] = np.zeros(30)


@pytest.mark.parametrize("stored", ["format_1", "format_1_extended"])
@pytest.mark.parametrize(
    ("name", "harm"),
    [("clusters.ecsv", cut_lines), ("config.toml", empty), ("posterior.nc", zeros_among_the_draws)],
)
def test_a_run_with_no_digests_is_checked_against_itself(stored, name, harm, tmp_path):
    folder = copy_of(stored, tmp_path)
    harm(folder / name)
    with pytest.raises(pyhier.InputError, match=f"{name} is damaged"):
        pyhier.load(folder)
