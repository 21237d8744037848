"""Adam, through torch's function for it. Making a `torch.optim.Adam` imports the compiler: over a second."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        self._moments = [[torch.zeros_like(x) for x in self._parameters] for _ in range(2)]
        self._steps = [torch.zeros(()) for _ in self._parameters]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Use up each parameter's gradient."""
        mean, square = self._moments
        gradients: list[Any] = [x.grad for x in self._parameters]
        adam(
            self._parameters, gradients, mean, square, [], self._steps, fused=True,
            lr=rate, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip
        for x in self._parameters:
            x.grad = None
