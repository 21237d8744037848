"""One chain of Pyro's NUTS, advanced a block at a time from a small, storable state."""

import math
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.infer.mcmc import NUTS
from pyro.infer.mcmc.nuts import _TreeInfo
from torch import Tensor

from pyhier.inference.model import LogDensity
from pyhier.runtime.compiling import traced
from pyhier.runtime.context import seeded

ValueAndGradient = Callable[[Tensor], tuple[Tensor, Tensor]]
STATISTICS = ("lp", "energy", "n_steps", "tree_depth", "step_size", "acceptance_rate", "diverging")
# Pyro's U-turn test can miss an orbit that closes after a whole number of steps. A varying step avoids that.
_JITTER = 0.15
_SITES = ("x",)


def potential_and_gradient(
    log_density: LogDensity, size: int, traceable: LogDensity | None
) -> ValueAndGradient:
    """Minus the log density of one point, and its gradient.

    A ``traceable`` form of the density is compiled as one graph. It may be NaN where it does not serve.
    """

    def of(density: LogDensity) -> ValueAndGradient:
        def evaluate(point: Tensor) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                point = point.detach().requires_grad_()
                potential = -density(point[None])[0]
                return potential.detach(), torch.autograd.grad(potential, point)[0]

        return evaluate

    if traceable is None:
        return of(log_density)
    fast, general = traced(of(traceable), torch.zeros(size, dtype=torch.float64)), of(log_density)

    def evaluate(point: Tensor) -> tuple[Tensor, Tensor]:
        result = fast(point)
        return general(point) if math.isnan(result[0]) else result

    return evaluate


class _Potential(torch.autograd.Function):
    """Hands Pyro a gradient that is already known."""

    @staticmethod
    def forward(context: Any, point: Tensor, evaluate: ValueAndGradient) -> Tensor:
        potential, context.gradient = evaluate(point)
        return potential

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, None]:
        return context.gradient, None


class _Kernel(NUTS):
    """Pyro's trees and adaptation on one flat tensor, with a record of each transition.

    The leaves are built here. Pyro's own pass every gradient through autograd again, which costs more
    than a compiled gradient does, and keep no account of energy or depth.
    """

    def __init__(self, evaluate: ValueAndGradient, **options: Any) -> None:
        super().__init__(potential_fn=lambda point: _Potential.apply(point["x"], evaluate), **options)
        self._evaluate = evaluate

    def transition(self, position: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[float]]:
        self._inverse_mass = self.inverse_mass_matrix[_SITES]
        self._scale = self._inverse_mass.sqrt()
        self._errors: list[float] = []
        position = self.sample(position)
        steps, lp = len(self._errors), -float(self._potential_energy_last)
        acceptance = sum(math.exp(-max(error, 0)) for error in self._errors) / steps
        diverging = self._errors[-1] > self._max_sliced_energy
        return position, [lp, self._energy, steps, steps.bit_length(), self.step_size, acceptance, diverging]

    def _build_basetree(
        self, z: Any, r: Any, z_grads: Any, log_slice: Any, direction: int, energy: Any
    ) -> Any:
        step = self.step_size if direction == 1 else -self.step_size
        momentum = torch.add(r["x"], z_grads["x"], alpha=-step / 2)
        point = torch.addcmul(z["x"], self._inverse_mass, momentum, value=step)
        potential, gradient = self._evaluate(point)
        scaled = momentum.add_(gradient, alpha=-step / 2) * self._scale
        self._energy = float(energy)
        error = float(potential) + float(scaled.dot(scaled)) / 2 - self._energy
        self._errors.append(error := error if math.isfinite(error) else math.inf)
        end = z, _, r_sum, z_grads = {"x": point}, {"x": momentum}, {_SITES: scaled}, {"x": gradient}
        weight, acceptance = (
            torch.scalar_tensor(x, dtype=point.dtype) for x in (-error, math.exp(-max(error, 0)))
        )
        diverging = error > self._max_sliced_energy
        return _TreeInfo(*end, *end, z, potential, z_grads, r_sum, weight, False, diverging, acceptance, 1)


def advance(
    evaluate: ValueAndGradient,
    state: dict[str, Any],
    stream: tuple[int, str],
    warmup: int,
    draws: int,
    options: dict[str, Any],
) -> tuple[dict[str, Any], Tensor, Tensor]:
    """The new state, the draws (draws, size) and their `STATISTICS`.

    A state has a ``position``, a ``step_size`` and a diagonal ``inverse_mass``. ``options`` go to `NUTS`.
    """
    kernel = _Kernel(
        evaluate,
        step_size=state["step_size"],
        **(options if warmup else options | {"adapt_step_size": False, "adapt_mass_matrix": False}),
    )
    position = kernel.initial_params = {"x": state["position"].clone()}
    positions, statistics = [], []
    # With validation on, a NaN would raise, where it should count as a divergence.
    with seeded(*stream), pyro.validation_enabled(False):
        kernel.setup(warmup)
        kernel.mass_matrix_adapter.inverse_mass_matrix = {_SITES: state["inverse_mass"]}
        for _ in range(warmup):
            position, _ = kernel.transition(position)
        step_size = kernel.step_size
        for factor in (1 + _JITTER * (2 * torch.rand(draws) - 1)).tolist():
            kernel._adapter.step_size = step_size * factor
            position, record = kernel.transition(position)
            positions.append(position["x"])
            statistics.append(record)
    state = {
        "position": position["x"],
        "step_size": step_size,
        "inverse_mass": kernel.inverse_mass_matrix[_SITES],
    }
    return state, torch.stack(positions), torch.tensor(statistics, dtype=torch.float64)
