"""The distributions that priors are made of, in float64."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints


def prior_of(kind: type, *numbers: float) -> dist.TorchDistribution:
    """A distribution in float64. It does not validate, so that a wild draw gets a NaN and no exception."""
    return kind(*torch.tensor(numbers, dtype=torch.float64), validate_args=False)


class Correlation(dist.TorchDistribution):
    """A correlation with a density in (1 - rho^2)^(shape - 1): (1 + rho) / 2 is Beta(shape, shape).

    Pyro's `AffineBeta` is the same, but making one imports sympy, which takes a second.
    """

    arg_constraints: dict[str, Any] = {"shape_parameter": constraints.positive}  # noqa: RUF012
    support = constraints.interval(-1.0, 1.0)

    def __init__(self, shape_parameter: Tensor, validate_args: bool | None = None) -> None:
        self.shape_parameter = shape_parameter
        self._beta = dist.Beta(shape_parameter, shape_parameter, validate_args=validate_args)
        super().__init__(shape_parameter.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return torch.zeros_like(self.shape_parameter)

    @property
    def variance(self) -> Tensor:
        return 4 * self._beta.variance

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return Correlation(self.shape_parameter.expand(batch_shape), self._validate_args)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return 2 * self._beta.sample(torch.Size(sample_shape)) - 1

    def log_prob(self, value: Tensor) -> Tensor:
        return self._beta.log_prob((1 + value) / 2) - math.log(2)
