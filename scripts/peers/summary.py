"""Effective sample sizes, the rule that stops a sampler at one, and summary.json."""

import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import fft, special

NAMES = (
    *("mu_lnM", "mu_lnc", "mu_ln1pz", "tau_lnM", "tau_lnc", "tau_ln1pz"),
    *("rho_lnM_lnc", "rho_lnM_ln1pz", "rho_lnc_ln1pz"),
)


def bulk_ess(draws: np.ndarray) -> np.ndarray:
    """Rank-normalised, split-chain ESS of each parameter of (chains, draws, parameters).

    This is ArviZ's estimator, written out because importing ArviZ would add to a peer's time.
    """
    length = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :length], draws[:, -length:]])
    size = len(halves) * length
    normal_scores = special.ndtri((np.arange(1, size + 1) - 3 / 8) / (size + 1 / 4)).astype(np.float32)
    padded = fft.next_fast_len(2 * length, real=True)
    ess = []
    for values in np.moveaxis(halves, -1, 0):
        scores = np.empty(size, np.float32)
        scores[values.argsort(axis=None)] = normal_scores
        scores = scores.reshape(-1, length)
        means = scores.mean(1, keepdims=True)
        power = (np.abs(fft.rfft(scores - means, padded)) ** 2).mean(0)
        covariance = fft.irfft(power, padded)[: length // 2 * 2] / length
        within = covariance[0] * length / (length - 1)
        correlation = 1 - (within - covariance) / (covariance[0] + means.var(ddof=1))
        correlation[0] = 1
        # Geyer's initial monotone sequence.
        pairs = np.minimum.accumulate(correlation.reshape(-1, 2).sum(1)).clip(min=0)
        ess.append(size / max(2 * float(pairs.sum()) - 1, 1 / math.log10(size)))
    return np.array(ess)


def sample_to_ess(next_block: Callable[[], np.ndarray], target: float) -> tuple[np.ndarray, np.ndarray]:
    """Draw blocks until every parameter's ESS reaches `target`; return the draws and the ESS.

    The ESS is looked at only a few times, ever closer to where it is predicted to reach the
    target, and for the slowest parameter alone until that one has passed.
    """
    blocks, wanted, slowest = [], 1, None
    while True:
        blocks += [next_block() for _ in range(wanted - len(blocks))]
        draws = np.concatenate(blocks, axis=1)
        reached = math.inf if slowest is None else bulk_ess(draws[..., [slowest]])[0]
        if reached >= target or wanted < 64:
            ess = bulk_ess(draws)
            slowest, reached = ess.argmin(), ess.min()
            if reached >= target:
                return draws, ess
        if reached < 1e-4 * draws[..., 0].size:
            raise RuntimeError("the chains do not mix")
        missing = wanted * (target / reached - 1)
        wanted += math.ceil(min(0.7 * missing, 5 * wanted) if missing > 0.03 * wanted else missing)


def write_summary(
    folder: Path, draws: np.ndarray, ess: np.ndarray | None, seconds: float, names: tuple[str, ...] = NAMES
) -> None:
    """`seconds` is the time of the fit alone; `ess` is None for a variational fit."""
    flat = draws.reshape(-1, len(names)).astype(float)
    sizes = [None] * len(names) if ess is None else ess.tolist()
    rows = zip(names, flat.mean(0), flat.std(0), sizes, strict=True)
    parameters = {name: {"mean": mean, "sd": sd, "ess": size} for name, mean, sd, size in rows}
    folder.mkdir(parents=True, exist_ok=True)
    summary = {"parameters": parameters, "draws": len(flat), "seconds": seconds}
    (folder / "summary.json").write_text(json.dumps(summary, indent=1))
