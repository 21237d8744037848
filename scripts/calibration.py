"""Simulation-based calibration: draw a population from a prior, observe it, and fit it under that prior.

If the fits are right, the truth's rank among the draws is uniform, and intervals cover at their stated
rates. The prior is the paper's, narrowed where it would give negative redshifts or absurd masses. It is
drawn from by `Population.sample_prior`, because torch's `LKJCholesky.sample` is wrong in three dimensions.

A fit that is refused, crashes or is not trusted counts as failed, and any intervals it has still count.
Every tenth fit, and each that puts a true value outside its central 99.8%, is repeated with other random
numbers and, for exact redshifts, a finer rule. It is wrong if a mean then moves by more than 0.15 sd, or
a width by over 12%.

    python scripts/calibration.py [--mocks 300] [--largest 1000]
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
from scipy import stats

import pyhier
from pyhier.runtime.context import seeded
from pyhier.model.population import Population

PRIORS = {
    "lnM": {"mu_mean": 33.0, "mu_sd": 0.7},
    "lnc": {"mu_mean": 1.2, "mu_sd": 0.4, "tau_rate": 4.0},
    "ln1pz": {"mu_mean": 0.5, "mu_sd": 0.03, "tau_shape": 20.0, "tau_rate": 300.0},
}
LEVELS = {"68%": (0.682689, "q16", "q84"), "95%": (0.95, "q025", "q975")}


def draw_mock(seed, largest):
    population, rng = Population(pyhier.load_config(priors=PRIORS).priors), np.random.default_rng(seed)
    with seeded(seed, "truth"):
        mu, tau, rho = population.parameters(population.sample_prior(1))[0].view(3, 3).tolist()
    n, density = np.exp(rng.uniform(np.log([5, 2]), np.log([largest, 100])))
    survey = {"z_source": 2.5, "source_density": density, "bins": int(rng.integers(4, 11))}
    survey["z_lens_err"] = 0.015 * (seed % 5 == 4)
    return pyhier.simulate("euclid", round(n), seed=seed, mu=mu, tau=tau, rho=rho, **survey)


def is_wrong(fit, mock):
    # With redshift errors, a finer rule for strong lenses can take half an hour.
    rule = {"tolerance": 0.1 if mock.catalog.z_lens_err.any() else 0.06}
    finer = pyhier.fit(mock.catalog, priors=PRIORS, ess=3000, seed=1, quadrature=rule)
    pairs = [(fit.parameters[name], finer.parameters[name]) for name in fit.parameters]
    return any(abs(a.mean - b.mean) > 0.15 * b.sd or abs(a.sd / b.sd - 1) > 0.12 for a, b in pairs)


def trial(seed, largest):
    """One mock: whether its fit is trusted and whether wrong, the truth's ranks, and what covered it."""
    mock = draw_mock(seed, largest)
    try:
        fit = pyhier.fit(mock.catalog, priors=PRIORS, seed=seed)
    except Exception as error:
        print(f"mock {seed} failed: {error!r}", file=sys.stderr)
        return {"trusted": False, "wrong": False, "refitted": False, "ranks": {}, "covered": {}}
    ranks = {name: np.mean(draws < mock.parameters[name]) for name, draws in fit.draws.items()}
    covered = {
        (name, key): abs(rank - 0.5) < LEVELS[key][0] / 2 for name, rank in ranks.items() for key in LEVELS
    }
    # One cluster from each mock, so that the trials are independent.
    for name, column in (("lnM", "M200c"), ("lnc", "c200c")):
        for key, (_, low, high) in LEVELS.items():
            ends = [fit.clusters[f"{column}_{end}"][0] for end in (low, high)]
            covered[f"a cluster's {name}", key] = ends[0] < np.exp(mock.clusters[name][0]) < ends[1]
    refitted = seed % 10 == 0 or any(abs(rank - 0.5) > 0.499 for rank in ranks.values())
    wrong = refitted and is_wrong(fit, mock)
    if wrong or not fit.trusted:
        failed = [name for name, check in fit.checks.items() if not check.passed]
        print(f"mock {seed}: {len(mock.catalog)} clusters, wrong: {wrong}, failed: {failed}", file=sys.stderr)
    return {
        "alarm": not fit.shape.passed,
        "trusted": fit.trusted,
        "wrong": wrong,
        "refitted": refitted,
        "ranks": ranks,
        "covered": covered,
    }


def coverage(trials):
    """For each quantity and level, the number of intervals that covered the truth, and of intervals."""
    keys = dict.fromkeys(key for result in trials for key in result["covered"])
    hits = {key: [result["covered"][key] for result in trials if result["covered"]] for key in keys}
    return {key: (int(sum(values)), len(values)) for key, values in hits.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mocks", type=int, default=300)
    parser.add_argument("--largest", type=int, default=1000, help="the most clusters in a mock")
    options = parser.parse_args()
    # Small fits gain more from a process on each core than from threads.
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        trials = list(pool.map(partial(trial, largest=options.largest), range(options.mocks)))
    counts, tails = coverage(trials), []
    print("| quantity | 68% intervals cover | 95% intervals cover | uniform ranks, p |")
    print("| --- | --- | --- | --- |")
    for name in dict.fromkeys(name for name, _ in counts):
        ranks = [result["ranks"][name] for result in trials if name in result["ranks"]]
        shares = [f"{counts[name, key][0] / counts[name, key][1]:.1%}" for key in LEVELS]
        tails += [stats.binomtest(*counts[name, key], LEVELS[key][0]).pvalue for key in LEVELS]
        uniform = f"{stats.kstest(ranks, 'uniform').pvalue:.2f}" if ranks else ""
        print(f"| {name} | {' | '.join(shares)} | {uniform} |")
    errors = [f"{np.sqrt(level * (1 - level) / len(trials)):.1%}" for level, *_ in LEVELS.values()]
    print(f"| binomial error | {' | '.join(errors)} | |\n")
    trusted, refitted = (sum(result[key] for result in trials) for key in ("trusted", "refitted"))
    both = sum(result["trusted"] and result["wrong"] for result in trials)
    print(
        f"{trusted} of {len(trials)} fits are trusted. Of {refitted} repeated, {both} were wrong and trusted."
    )
    print(f"The check of the population's shape failed {sum(r.get('alarm', 0) for r in trials)} times.")
    return int(both > 0 or trusted < 0.98 * len(trials) or min(tails) * len(tails) < 0.01)


if __name__ == "__main__":
    sys.exit(main())
