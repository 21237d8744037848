"""A few trials of scripts/calibration.py, which between them take each of its paths."""

import runpy
from functools import cache
from pathlib import Path

import pytest
from scipy import stats

import pyhier

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "calibration.py"))

# The seed, whether its prior is wide, and its second opinion. Mock 4 has redshift errors.
JUDGED = [(2, False, "brute force"), (4, False, "a finer fit"), (11, True, "brute force")]
NARROW_SEEDS = (2, 4, 5, 6, 8, 10)


@cache
def trial(seed):
    return SCRIPT["trial"](seed, largest=40)


@pytest.mark.parametrize(("seed", "wide", "judge"), JUDGED)
def test_a_second_opinion_agrees(seed, wide, judge):
    result = trial(seed)
    assert result["trusted"] and not result["wrong"]
    assert (result["wide"], result["judge"]) == (wide, judge)


@pytest.mark.parametrize(
    ("seed", "reference"),
    [
        # Half the variance lies on a low plateau behind a shoulder, at a lower mass than the peak's.
        (3, {"mu_lnc": {"mean": -0.93, "sd": 1.525, "ess": 1560}}),
        # There is no signal, and a second plateau lies beyond the critical curve.
        (211, {"mu_lnM": {"mean": 23.42, "sd": 6.211, "ess": 2656}}),
    ],
)
def test_a_hidden_plateau_is_found(seed, reference, assert_agrees):
    """The references are the oracle's."""
    catalog = SCRIPT["draw_mock"](seed, 1000).catalog
    assert_agrees(pyhier.fit(catalog, priors=SCRIPT["priors_of"](seed), ess=1000), reference)


def test_a_small_calibration():
    trials = [trial(seed) for seed in NARROW_SEEDS]
    assert all(result["trusted"] and not result["wrong"] for result in trials)
    ranks = [rank for result in trials for rank in result["ranks"].values()]
    assert stats.kstest(ranks, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("mean", "sd", "wrong"),
    [(0.1, 1.05, False), (0.2, 1.0, True), (0.0, 0.85, True), (float("nan"), 1.0, True)],
)
def test_a_shifted_or_narrow_posterior_is_called_wrong(mean, sd, wrong):
    first, second = ({"x": {"mean": m, "sd": s, "ess": 2000}} for m, s in ((mean, sd), (0.0, 1.0)))
    assert bool(SCRIPT["disagreements"](first, second)) == wrong
