"""Fit brute-force mocks of the survey model, and print the tables in docs/validation.md.

    python scripts/survey_model.py recovery [SIZE]...
    python scripts/survey_model.py coverage [--mocks 100] [-n 300]

Recovery fits one mock of each size, with each effect about one sd from its prior's mean. Coverage draws the
effects from their priors, and counts the intervals that hold the truth and the shape check's false alarms.

Exit status: 0, passed; 1, a fit was not trusted or was over 3.5 sd off, or the coverage is not nominal.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import mocks
import numpy as np
import torch
from scipy import stats

import pyhier

LEVELS = (0.682689, 0.95)


def recovery(options):
    print("| clusters | trusted | worst pull, sd | fit, s |\n| --- | --- | --- | --- |")
    passed = True
    for n in options.sizes or (300, 2000, 20_000, 100_000):
        mock = mocks.survey_model(n, options.seed)
        fit = pyhier.fit(mock.columns, mock.config, device=options.device)
        pulls = {
            x: (fit.parameters[x].mean - truth) / fit.parameters[x].sd for x, truth in mock.parameters.items()
        }
        worst = max(pulls, key=lambda name: abs(pulls[name]))
        cells = f"{'yes' if fit.trusted else 'no'} | {pulls[worst]:+.1f} ({worst}) | {fit.seconds:.1f}"
        print(f"| {n:,} | {cells} |", flush=True)
        passed &= fit.trusted and abs(pulls[worst]) < 3.5
    return passed


def trial(seed, options):
    """Whether one mock's fit is trusted, whether its shape check passed, and each true value's rank."""
    mock = mocks.survey_model(options.n, seed, truth="prior")
    fit = pyhier.fit(mock.columns, mock.config, seed=seed, ess=400, device=options.device)
    ranks = {name: float(np.mean(fit.draws[name] < truth)) for name, truth in mock.parameters.items()}
    failed = [name for name, check in fit.checks.items() if not check.passed]
    print(f"mock {seed}: {fit.seconds:.0f} s, failed checks {failed}, {fit.shape}, {ranks}", file=sys.stderr)
    return fit.trusted, fit.shape.passed, ranks


def coverage(options):
    seeds, count = range(options.seed, options.seed + options.mocks), options.mocks
    fresh = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(options.processes, fresh, torch.set_num_threads, (1,)) as pool:
        trusted, shapes, ranks = zip(*pool.map(partial(trial, options=options), seeds), strict=True)
    print("| parameter | 68% intervals cover | 95% intervals cover |\n| --- | --- | --- |")
    p_values = []
    for name in ranks[0]:
        hits = [sum(abs(each[name] - 0.5) < level / 2 for each in ranks) for level in LEVELS]
        p_values += [
            stats.binomtest(hit, count, level).pvalue for hit, level in zip(hits, LEVELS, strict=True)
        ]
        print(f"| {name} | {hits[0] / count:.0%} | {hits[1] / count:.0%} |")
    print(f"\nOf {count} fits, {sum(trusted)} were trusted. The shape check failed in {count - sum(shapes)}.")
    return sum(trusted) >= 0.98 * count and min(p_values) * len(p_values) >= 0.01


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=["recovery", "coverage"])
    parser.add_argument("sizes", nargs="*", type=int, help="for recovery; by default 300 to 100,000")
    parser.add_argument("--mocks", type=int, default=100)
    parser.add_argument("-n", type=int, default=300, help="clusters in each mock for the coverage")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--processes", type=int, help="for the coverage; by default one for each core")
    options = parser.parse_args()
    return int(not {"recovery": recovery, "coverage": coverage}[options.study](options))


if __name__ == "__main__":
    sys.exit(main())
