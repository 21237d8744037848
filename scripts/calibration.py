"""Simulation-based calibration: draw a population from a prior, observe it, fit it, and judge the fit.

**Against the truth.** Three mocks in four are fitted under the prior that they were drawn from: the paper's,
narrowed where it would give negative redshifts or absurd masses. If the fits are right, the truth's rank
among the draws is then uniform, and intervals cover at their stated rates.

**Under wide priors.** The fourth is fitted with LKJ(1), and a mu_sd of 3 to 30 for ln M and ln c. Nearly
every truth from such a prior would be no cluster at all, so the truth is an ordinary or a faint population.
As it is not a draw from the fit's prior, its ranks need not be uniform: a right posterior may lie mostly on
the plateau of low masses, far from it. These mocks are left out of the coverage, and all get a second
opinion.

**A second opinion** is also taken on a tenth of the other mocks, and on each that puts a true value outside
its central 99.8%. For up to 30 clusters with exact redshifts, it is the posterior of `mocks.oracle`, by brute
force. Otherwise it is another fit, with other random numbers and half the quadrature's tolerance. The first
fit is wrong if a mean differs by over 0.1 sd or a width by over 8%, each plus two Monte Carlo errors.

A fit that is refused, crashes or is not trusted counts as failed, and any intervals it has still count. Exits
with 1 if any fit is wrong and trusted, over 2% fail, or the coverage is off.

    python scripts/calibration.py [--mocks 300] [--largest 1000] [--processes N]
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
from mocks import oracle
from scipy import stats

import pyhier

PRIORS = {
    "lnM": {"mu_mean": 33.0, "mu_sd": 0.7},
    "lnc": {"mu_mean": 1.2, "mu_sd": 0.4, "tau_rate": 4.0},
    "ln1pz": {"mu_mean": 0.5, "mu_sd": 0.03, "tau_shape": 20.0, "tau_rate": 300.0},
}
LEVELS = {"68%": (0.682689, "q16", "q84"), "95%": (0.95, "q025", "q975")}
MOST_FOR_BRUTE_FORCE = 30


def has_wide_prior(seed):
    return seed % 4 == 3


def priors_of(seed):
    """The table [priors] under which a mock is fitted."""
    if not has_wide_prior(seed):
        return PRIORS
    widths = 3 * 10 ** np.random.default_rng([seed, 1]).random(2)
    means = {
        name: PRIORS[name] | {"mu_sd": float(sd)} for name, sd in zip(("lnM", "lnc"), widths, strict=True)
    }
    return PRIORS | means | {"lkj_concentration": 1.0}


def draw_mock(seed, largest):
    """From 5 to `largest` clusters, at 2 to 100 sources per arcmin^2. About a fifth have redshift errors."""
    rng = np.random.default_rng([seed, 0])
    if has_wide_prior(seed):
        truth = oracle.Prior(PRIORS | {"lkj_concentration": 1.0}).draw(rng)
        truth["mu_lnM"] -= rng.uniform(0, 3)  # only a faint sample has a plateau
    else:
        truth = oracle.Prior(PRIORS).draw(rng)
    mu, tau, rho = np.reshape([truth[name] for name in oracle.NAMES], (3, 3)).tolist()

    for_brute_force = seed % 8 == 3  # half of those with a wide prior
    most = min(largest, MOST_FOR_BRUTE_FORCE) if for_brute_force else largest
    n, density = np.exp(rng.uniform(np.log([5, 2]), np.log([most, 100])))
    survey = {"z_source": 2.5, "source_density": density, "bins": int(rng.integers(4, 11))}
    survey["z_lens_err"] = 0.015 if seed % 5 == 4 and not for_brute_force else 0.0
    return pyhier.simulate("euclid", round(n), seed=seed, mu=mu, tau=tau, rho=rho, **survey)


def suits_brute_force(mock):
    """The oracle needs exact redshifts. It takes every bin as Gaussian in g; pyhier does up to |g| = 2."""
    small = len(mock.catalog) <= MOST_FOR_BRUTE_FORCE
    return small and not np.any(mock.columns.get("z_lens_err", 0)) and np.abs(mock.columns["gt"]).max() <= 2


def moments(fit):
    return {name: {"mean": p.mean, "sd": p.sd, "ess": p.ess} for name, p in fit.parameters.items()}


def second_opinion(mock, seed):
    """Where it comes from, and each parameter's mean, sd and ESS."""
    priors = priors_of(seed)
    if suits_brute_force(mock):
        result = oracle.posterior(oracle.Profiles(mock.columns), priors, seed=seed)
        if result["trusted"]:
            return "brute force", result["parameters"]
    finer = pyhier.fit(mock.catalog, priors=priors, ess=3000, seed=seed + 1, quadrature={"tolerance": 0.05})
    return "a finer fit", moments(finer)


def disagreements(first, second):
    """A phrase for each parameter on which two posteriors differ."""
    phrases = []
    for name, a in first.items():
        b = second[name]
        shift, ratio = (a["mean"] - b["mean"]) / b["sd"], a["sd"] / b["sd"]
        noise = 2 * np.sqrt(1 / a["ess"] + 1 / b["ess"])
        if not (abs(shift) <= 0.1 + noise and abs(ratio - 1) <= 0.08 + noise / np.sqrt(2)):
            phrases.append(f"{name} is off by {shift:+.2f} sd, with {ratio:.2f} of the width")
    return phrases


def against_the_truth(fit, mock):
    """The truth's rank in each parameter, and whether each quantity's interval of each level covers it."""
    ranks = {name: np.mean(draws < mock.parameters[name]) for name, draws in fit.draws.items()}
    covered = {
        (name, key): abs(rank - 0.5) < LEVELS[key][0] / 2 for name, rank in ranks.items() for key in LEVELS
    }
    # One cluster from each mock, so that the trials are independent.
    for name, column in (("lnM", "M200c"), ("lnc", "c200c")):
        for key, (_, low, high) in LEVELS.items():
            ends = [fit.clusters[f"{column}_{end}"][0] for end in (low, high)]
            covered[f"a cluster's {name}", key] = ends[0] < np.exp(mock.clusters[name][0]) < ends[1]
    return ranks, covered


def trial(seed, largest):
    """Fit and judge one mock, and print a line about it. `judge` names any second opinion."""
    mock, wide = draw_mock(seed, largest), has_wide_prior(seed)
    result = {"wide": wide, "trusted": False, "alarm": False, "judge": None, "wrong": False}
    result |= {"ranks": {}, "covered": {}}
    words = [f"{len(mock.catalog)} clusters", "wide prior" if wide else "narrow prior"]
    try:
        fit = pyhier.fit(mock.catalog, priors=priors_of(seed), seed=seed)
        result |= {"trusted": fit.trusted, "alarm": not fit.shape.passed}
        failed = [name for name, check in fit.checks.items() if not check.passed]
        words.append("trusted" if fit.trusted else f"NOT TRUSTED ({', '.join(failed)})")
        if not wide:
            result["ranks"], result["covered"] = against_the_truth(fit, mock)
        # The tenth comes in runs of five seeds, so that it has its share of redshift errors.
        if wide or seed % 50 < 5 or any(abs(rank - 0.5) > 0.499 for rank in result["ranks"].values()):
            result["judge"], reference = second_opinion(mock, seed)
            faults = disagreements(moments(fit), reference)
            result["wrong"] = bool(faults)
            words += (
                [f"WRONG by {result['judge']}", *faults] if faults else [f"agrees with {result['judge']}"]
            )
    except Exception as error:
        result["trusted"] = False
        words.append(f"FAILED: {error!r}")
    print(f"mock {seed}: {'; '.join(words)}", file=sys.stderr, flush=True)
    return result


def print_coverage(trials):
    """Print the table for trials that have intervals. Returns each coverage's binomial p-value."""
    print("| quantity | 68% intervals cover | 95% intervals cover | uniform ranks, p |")
    print("| --- | --- | --- | --- |")
    p_values = []
    for name in dict.fromkeys(name for name, _ in trials[0]["covered"]):
        hits = {key: int(sum(result["covered"][name, key] for result in trials)) for key in LEVELS}
        p_values += [stats.binomtest(hits[key], len(trials), LEVELS[key][0]).pvalue for key in LEVELS]
        shares = [f"{count / len(trials):.1%}" for count in hits.values()]
        ranks = [result["ranks"][name] for result in trials if name in result["ranks"]]
        uniform = f"{stats.kstest(ranks, 'uniform').pvalue:.2f}" if ranks else ""
        print(f"| {name} | {' | '.join(shares)} | {uniform} |")
    errors = [f"{np.sqrt(level * (1 - level) / len(trials)):.1%}" for level, *_ in LEVELS.values()]
    print(f"| binomial error | {' | '.join(errors)} | |\n")
    return p_values


def print_verdicts(trials):
    print("| prior | mocks | trusted | against brute force | against a finer fit | wrong and trusted |")
    print("| --- | --- | --- | --- | --- | --- |")
    for label, wide in (("narrow", False), ("wide", True)):
        group = [result for result in trials if result["wide"] == wide]
        counts = [
            len(group),
            sum(result["trusted"] for result in group),
            sum(result["judge"] == "brute force" for result in group),
            sum(result["judge"] == "a finer fit" for result in group),
            sum(result["trusted"] and result["wrong"] for result in group),
        ]
        print(f"| {label} | {' | '.join(map(str, counts))} |")
    print(f"\nThe check of the population's shape failed {sum(result['alarm'] for result in trials)} times.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mocks", type=int, default=300)
    parser.add_argument("--largest", type=int, default=1000, help="the most clusters in a mock")
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    options = parser.parse_args()
    # Small fits gain more from a process on each core than from threads.
    with ProcessPoolExecutor(options.processes, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        trials = list(pool.map(partial(trial, largest=options.largest), range(options.mocks)))

    with_intervals = [result for result in trials if result["covered"]]
    p_values = print_coverage(with_intervals) if with_intervals else [0.0]
    print_verdicts(trials)
    wrong_and_trusted = any(result["trusted"] and result["wrong"] for result in trials)
    too_many_failed = sum(result["trusted"] for result in trials) < 0.98 * len(trials)
    return int(wrong_and_trusted or too_many_failed or min(p_values) * len(p_values) < 0.01)


if __name__ == "__main__":
    sys.exit(main())
