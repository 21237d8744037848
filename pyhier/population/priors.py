"""The distributions that priors are made of, in float64."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from pyhier.specification import OpenPrior, Prior


def prior_of(kind: type, *numbers: float) -> dist.TorchDistribution:
    """A distribution in float64. It does not validate, so that a wild draw gets a NaN and no exception."""
    return kind(*torch.tensor(numbers, dtype=torch.float64), validate_args=False)


class Correlation(dist.TorchDistribution):
    """A correlation rho, for which (1 + rho) / 2 is Beta(up, down).

    Pyro's `AffineBeta` is the same, but making one imports sympy, which takes a second.
    """

    arg_constraints: dict[str, Any] = {"up": constraints.positive, "down": constraints.positive}  # noqa: RUF012
    support = constraints.interval(-1.0, 1.0)

    def __init__(self, up: Tensor, down: Tensor, validate_args: bool | None = None) -> None:
        self.up, self.down = up, down
        self._beta = dist.Beta(up, down, validate_args=validate_args)
        super().__init__(up.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return 2 * self._beta.mean - 1

    @property
    def variance(self) -> Tensor:
        return 4 * self._beta.variance

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return Correlation(self.up.expand(batch_shape), self.down.expand(batch_shape), self._validate_args)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return 2 * self._beta.sample(torch.Size(sample_shape)) - 1

    def log_prob(self, value: Tensor) -> Tensor:
        return self._beta.log_prob((1 + value) / 2) - math.log(2)


def normal(prior: Prior | OpenPrior) -> dist.TorchDistribution:
    assert prior.mean is not None and prior.sd is not None
    return prior_of(dist.Normal, prior.mean, prior.sd)


def gamma(prior: Prior) -> dist.TorchDistribution:
    """The Gamma distribution with this mean and sd."""
    return prior_of(dist.Gamma, (prior.mean / prior.sd) ** 2, prior.mean / prior.sd**2)


def correlation(prior: Prior) -> dist.TorchDistribution:
    """The `Correlation` with this mean and sd."""
    count = (1 - prior.mean**2) / prior.sd**2 - 1
    return prior_of(Correlation, count * (1 + prior.mean) / 2, count * (1 - prior.mean) / 2)


def lkj(shape: float) -> dist.TorchDistribution:
    """A partial correlation of an LKJ distribution, with a density in (1 - rho^2)^(shape - 1)."""
    return prior_of(Correlation, shape, shape)
