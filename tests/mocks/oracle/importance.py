"""The posterior of a small sample's population, by importance sampling.

The nine parameters are written as scores, which would be independent and N(0, 1) if only the redshifts had
been measured. The scores are drawn from a mixture of Gaussians. So a draw's weight is

    w = prod_i Int L_i N(ln M, ln c | z_i)  x  N(scores | 0, 1) / mixture(scores).

Under a wide prior, much of the posterior can lie on plateaus where the likelihood is flat: at masses too low
to lens, or at concentrations so far out that only the mass matters. A fixed share of the draws therefore
comes from the prior, whatever the rest of the mixture has learned.
"""

from itertools import product

import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax

from .estimator import BROAD_MEAN, Estimator
from .population import NAMES, Prior

DIMENSIONS = 9
DEFENSIVE_SHARE = 0.2
FITTED_PARTS = 6
INFLATION = 1.3  # of each fitted part's covariance, since a proposal had better be too wide than too narrow
ROUND_DRAWS = 1500
FEWEST_ROUNDS, MOST_ROUNDS = 4, 15  # that adapt the mixture; none of their draws is in the result
GOOD_EFFICIENCY = 0.2  # a round that reaches it ends the adaptation
LEAST_TO_FIT = 200  # the effective number of draws to which a mixture is fitted
MOST_DRAWS_PER_ESS = 25
ORDINARY_SD = 1.5  # of a mean ln M or ln c, about `BROAD_MEAN`


def _log_parts(mixture, scores):
    """ln(share x density) of each part, (parts, draws). A mixture is a list of (share, Gaussian)."""
    return np.stack([np.log(share) + gaussian.logpdf(scores) for share, gaussian in mixture])


def _draw(rng, mixture, count):
    counts = rng.multinomial(count, [share for share, _ in mixture])
    parts = [rng.multivariate_normal(g.mean, g.cov, n) for (_, g), n in zip(mixture, counts, strict=True)]
    return rng.permutation(np.concatenate(parts))


def _defensive(prior):
    """The prior itself, and the prior with mu_lnM, mu_lnc or both confined to ordinary values.

    The first finds plateaus, the next two find ridges along one mean, and the last finds the peak.
    """
    choices = []
    for name, ordinary in zip(("lnM", "lnc"), BROAD_MEAN, strict=True):
        centre, spread = prior.mu[name].mean(), prior.mu[name].std()
        confined = ((ordinary - centre) / spread, ORDINARY_SD / spread)
        choices.append([(0, 1), confined if spread > ORDINARY_SD else (0, 1)])
    mixture = []
    for mass, c in product(*choices):
        mean, sd = np.transpose([mass, c, *[(0, 1)] * (DIMENSIONS - 2)])
        mixture.append((1 / 4, stats.multivariate_normal(mean, sd**2)))
    return mixture


def _effective_size(weights):
    return weights.sum() ** 2 / (weights**2).sum()


def _fit(rng, scores, log_weights):
    """A mixture of Gaussians for weighted draws, by expectation-maximisation."""
    # While a few draws hold all the weight, fit to a flattened posterior.
    while _effective_size(weights := softmax(log_weights)) < LEAST_TO_FIT:
        log_weights = 0.8 * log_weights
    # A small, distant plateau can set the sd of a mean. So give half the mixture to what makes the variances.
    squares = (scores[:, :2] - weights @ scores[:, :2]) ** 2
    weights = weights * (1 + (squares / (weights @ squares)).mean(1)) / 2
    size, variances = _effective_size(weights), weights @ (scores - weights @ scores) ** 2

    # Start by sharing out the plane of the two means among a few of the draws.
    seeds = rng.choice(scores[:, :2], FITTED_PARTS, p=weights, replace=False)
    nearest = ((scores[:, :2] - seeds[:, None]) ** 2).sum(2).argmin(0)
    membership = nearest == np.arange(FITTED_PARTS)[:, None]
    for _ in range(10):
        mixture = []
        for part in membership * weights:
            if part.sum() * size < 2 or _effective_size(part) < 3:
                continue
            mean = np.average(scores, axis=0, weights=part)
            covariance = np.cov(scores.T, aweights=part, ddof=0)
            # Lean on a diagonal matrix, as if it came from ten more draws, so that no part collapses.
            fallback = np.concatenate([2 * np.diag(covariance)[:2] + 1e-7, variances[2:]])
            lean = 10 / (10 + _effective_size(part))
            covariance = (1 - lean) * covariance + lean * np.diag(fallback)
            mixture.append((part.sum(), stats.multivariate_normal(mean, covariance)))
        membership = softmax(_log_parts(mixture, scores), axis=0)
    total = sum(share for share, _ in mixture)
    return [(share / total, stats.multivariate_normal(g.mean, INFLATION * g.cov)) for share, g in mixture]


def _summary(draws, weights):
    """A parameter's mean and sd, and the number of independent Gaussian draws that would give both as well.

    n such draws leave a variance of sd^2 / n in the mean, and of 2 sd^4 / n in sd^2.
    """
    mean = weights @ draws
    squares = (draws - mean) ** 2
    variance = weights @ squares
    for_mean = variance / (weights**2 @ squares)
    for_sd = 2 * variance**2 / (weights**2 @ (squares - variance) ** 2)
    return {"mean": float(mean), "sd": float(np.sqrt(variance)), "ess": int(min(for_mean, for_sd))}


def posterior(profiles, priors=None, *, ess=2000, seed=0):
    """Each parameter's mean, sd and ESS, in the layout of a reference.json, for up to about 30 clusters.

    `priors` is like pyhier's table [priors]. Drawing stops when the weights reach an effective size of `ess`.
    If they cannot, `trusted` is false.
    """
    rng, prior, estimator = np.random.default_rng(seed), Prior(priors), Estimator(profiles)

    def sample(mixture):
        """Scores, parameters, and ln(prior x likelihood) of the scores."""
        scores = _draw(rng, mixture, ROUND_DRAWS)
        values = prior.from_scores(scores[:, :7]) | prior.given_redshifts(scores[:, 7:], profiles.ln1pz)
        return scores, values, estimator(rng, values) - 0.5 * (scores**2).sum(1)

    defensive = _defensive(prior)
    mixture, used, scores, log_target = defensive, [], np.empty((0, DIMENSIONS)), np.empty(0)
    for rounds in range(1, MOST_ROUNDS + 1):
        new_scores, _, new_target = sample(mixture)
        new_weights = softmax(new_target - logsumexp(_log_parts(mixture, new_scores), axis=0))
        scores, log_target = np.concatenate([scores, new_scores]), np.concatenate([log_target, new_target])
        # All the draws so far are a sample of the sum of all the mixtures so far.
        used = used + mixture
        fitted = _fit(rng, scores, log_target - logsumexp(_log_parts(used, scores), axis=0))
        mixture = [(DEFENSIVE_SHARE * share, gaussian) for share, gaussian in defensive]
        mixture += [((1 - DEFENSIVE_SHARE) * share, gaussian) for share, gaussian in fitted]
        if rounds >= FEWEST_ROUNDS and _effective_size(new_weights) > GOOD_EFFICIENCY * ROUND_DRAWS:
            break

    batches, log_weights, reached = [], np.empty(0), False
    while not reached and len(log_weights) < MOST_DRAWS_PER_ESS * ess:
        scores, values, log_target = sample(mixture)
        batches.append(values)
        log_weights = np.append(log_weights, log_target - logsumexp(_log_parts(mixture, scores), axis=0))
        weights = softmax(log_weights)
        reached = bool(_effective_size(weights) >= ess)
    parameters = {name: _summary(np.concatenate([b[name] for b in batches]), weights) for name in NAMES}
    method = f"importance sampling, with {len(weights)} draws"
    return {"method": method, "trusted": reached, "parameters": parameters}
