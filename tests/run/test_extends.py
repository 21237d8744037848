"""Configs that extend others."""

import pytest

import pyhier
from pyhier.catalog.config import as_config

BASE = """ess = 500
[catalog]
path = "profiles.csv"
clusters = { path = "{catalog}/clusters.csv" }
[observables.L]
noise = "normal"
[effects.boost]
amplitude = { mean = 0.1, sd = 0.02 }
[effects.large_scale_structure]
table = "spectrum.csv"
"""


@pytest.fixture
def save(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_tables_merge_and_paths_start_at_the_file_that_states_them(save):
    base = save("shared/base.toml", BASE)
    path = save("mine.toml", 'extends = "shared/base.toml"\nseed = 3\neffects.boost.amplitude.sd = 0.05')
    config = pyhier.load_config(path)
    assert (config.ess, config.seed) == (500, 3)
    assert config.effects["boost"] == {"amplitude": {"mean": 0.1, "sd": 0.05}}
    assert config.effects["large_scale_structure"]["table"] == str(base.with_name("spectrum.csv"))
    for catalog in config.catalog, as_config(path):
        assert catalog.path == str(base.with_name("profiles.csv"))
        assert catalog.clusters.path == "{catalog}/clusters.csv"
    assert (as_config(path).observables, as_config(path).noise) == (("L",), {"L": "normal"})
    assert pyhier.load_config({"extends": base}) == pyhier.load_config(base)
    base.unlink()
    assert pyhier.load_config(save("stored.toml", config.to_toml())) == config


def test_later_files_win_and_may_share_an_ancestor(save):
    save("root.toml", "[priors.observables.T]\nmass_slope_mean = 1\nmass_slope_sd = 0.5")
    save("a.toml", 'extends = "root.toml"\ness = 500\nseed = 1')
    save("b.toml", 'extends = "root.toml"\nseed = 2\nobservables.T.mass_slope.mean = 0.6')
    config = pyhier.load_config(save("both.toml", 'extends = ["a.toml", "b.toml"]'))
    assert (config.ess, config.seed, config.observables["T"].mass_slope) == (500, 2, pyhier.Prior(0.6, 0.5))


@pytest.mark.parametrize("read", [pyhier.load_config, as_config])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            'extends = "./mine.toml"',
            r"cannot extend itself.*mine.toml extends .*base.toml extends .*mine.toml",
        ),
        ('extends = "gone.toml"', r"base.toml extends .*gone.toml: No such file"),
        ("extends = 3", "base.toml: extends is the name of a file"),
        ("ess: 3", "base.toml is not valid TOML"),
        ("[catalog]\ncolour = 1", "mine.toml, with what it extends.*colour"),
    ],
)
def test_mistakes_are_named(read, text, words, save):
    save("base.toml", text)
    with pytest.raises(pyhier.InputError, match=words):
        read(save("mine.toml", 'extends = "base.toml"'))
