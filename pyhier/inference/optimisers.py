"""The two optimisers that Pyro's SVI is given here. Each skips a step whose gradient is not finite.

Neither is a `torch.optim.Optimizer`, because making one imports torch's compiler, which takes 1.3 s.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adam import adam


@dataclass
class Control:
    """What the loop that runs SVI shares with the optimisers, of which Pyro makes one for each parameter."""

    rate: float
    squared_norm: float = 0.0  # of the last gradient


class GradientDescent:
    """Plain steps, which in units of a good starting guide are natural-gradient steps.

    Their length is capped: a particle on a cliff would throw the guide further out, where more meet cliffs.
    """

    def __init__(self, parameters: list[Tensor], control: Control) -> None:
        (self.parameter,), self.control = parameters, control

    @torch.no_grad()
    def step(self) -> None:
        gradient = self.parameter.grad
        if gradient is not None and (norm := float(gradient.norm())) < torch.inf:
            self.control.squared_norm += norm**2
            self._move(gradient, norm)

    def _move(self, gradient: Tensor, norm: float) -> None:
        self.parameter.sub_(gradient, alpha=self.control.rate / max(norm, 1.0))


class Adam(GradientDescent):
    """torch's Adam, for parameters whose scales are not known."""

    def __init__(self, parameters: list[Tensor], control: Control) -> None:
        super().__init__(parameters, control)
        self._moments = [[torch.zeros_like(self.parameter)] for _ in range(2)]
        self._steps = [torch.zeros(())]

    def _move(self, gradient: Tensor, norm: float) -> None:
        mean, square = self._moments
        adam(
            [self.parameter], [gradient], mean, square, [], self._steps, fused=True,
            lr=self.control.rate, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0.0,
            amsgrad=False, maximize=False,
        )  # fmt: skip
