"""A few draws that stand for the whole posterior, for work that must be repeated at each."""

import math

import torch
from torch import Tensor

from pyhier.population.population import Population

_MOST_DRAWS = 128


def herd(x: Tensor, count: int) -> Tensor:
    """Indices of rows with nearly the mean and covariance of all (kernel herding: Chen et al. 2010).

    Their errors fall about as 1 / count, where those of evenly spaced draws fall as its square root.
    """
    x = ((x - x.mean(0)) / x.std(0)).nan_to_num(0, 0, 0)

    def kernel(dot: Tensor) -> Tensor:
        return dot + dot * dot / 2

    target = (x @ (x.T @ x / len(x)) * x).sum(1) / 2
    cost, chosen = kernel((x * x).sum(1)) / 2, []
    for _ in range(min(count, len(x))):
        cost -= target
        chosen.append(row := int(cost.argmin()))
        cost += kernel(x @ x[row])
        cost[row] = torch.inf
    return torch.tensor(chosen)


def representatives(population: Population, u: Tensor, fewest: int) -> Tensor:
    """Enough of the draws u to average a cluster over: more where the population is poorly known.

    They are in order of the scatter in concentration, so that every n-th one covers it too.
    """
    gaussian = population.at(u).overall()
    variance = gaussian.root.square().sum(1)
    # The posterior variance of any mean or log scatter, in units of the population's own.
    uncertainty = torch.maximum(gaussian.mean.var(1) / variance.median(1).values, variance.log().var(1) / 4)
    wanted = min(2 ** math.ceil(math.log2(1 + 250 * float(uncertainty.max().clamp(max=1)))), _MOST_DRAWS)
    chosen = u[herd(torch.cat([u, population.parameters(u)], 1), max(fewest, wanted))]
    for i in population.scatters:
        if population.coordinates[i].endswith("_lnc"):
            return chosen[chosen[:, i].argsort(stable=True)]
    return chosen
