"""What the two sides of the kernel row share: the points, the timing and the result."""

import json
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .problem import Profiles

MASSES, SIZES = 11, 7  # the nodes of a cluster's rule: so many masses at each of so many scale radii
NODES = MASSES * SIZES
REPEATS = 30


def points(clusters: int) -> tuple[np.ndarray, np.ndarray]:
    """ln M, (MASSES, SIZES, clusters), and ln(M^(1/3) / c), (1, SIZES, clusters).

    They cover the bulk of a survey's population. At one redshift, the second sets the scale radius.
    """
    rng = np.random.default_rng(0)
    ln_mass = 32.5 + 1.2 * rng.uniform(-1, 1, (MASSES, SIZES, clusters))
    ln_size = 32.5 / 3 - 1.3 + 0.7 * rng.uniform(-1, 1, (1, SIZES, clusters))
    return ln_mass.astype(np.float32), ln_size.astype(np.float32)


def median_seconds(evaluate: Callable[[], object]) -> float:
    """The time of one call, after a few that compile it."""
    for _ in range(3):
        evaluate()
    return statistics.median(timeit.repeat(evaluate, number=1, repeat=REPEATS))


def write_result(folder: Path, profiles: Profiles, seconds: float, log_likelihood: np.ndarray) -> None:
    """Record the time a point and the (MASSES, SIZES, clusters) values, less each cluster's constant."""
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "values.npy", log_likelihood - log_likelihood.max((0, 1)))
    nanoseconds = 1e9 * seconds / (NODES * np.count_nonzero(profiles.weight))
    (folder / "summary.json").write_text(json.dumps({"ns_per_point": nanoseconds}))
