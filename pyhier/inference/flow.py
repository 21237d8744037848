"""A normalising flow on top of the Gaussian guide, for posteriors that are curved or have a long tail.

    u = guide.transform(T(eps)),    eps ~ N(0, 1)

T is a stack of zuko's affine coupling layers. It starts as the identity, and Pyro's SVI fits it.
"""

from typing import NamedTuple

import pyro
import torch
import zuko
from torch import Tensor

from pyhier.inference.guide import Guide, log_prob_of
from pyhier.inference.importance import ImportanceSampler
from pyhier.inference.model import Model
from pyhier.inference.optimisers import Adam
from pyhier.inference.svi import Schedule, maximise_elbo
from pyhier.runtime.context import RunContext, seeded

SCHEDULE = Schedule(Adam, particles=48, rate=0.008, window=20, halvings=3, most_steps=200)
_LAYERS, _WIDTH = 4, 32
_STEP_COST = 1.2e7  # ns for a step of SVI, apart from the density's own
_GOOD_EFFICIENCY = 0.7  # what a flow is expected to reach
_HEAVY_TAIL = 0.7  # a pilot's Pareto k


class _Layers(torch.nn.Module):
    """T, or its inverse with its log Jacobian."""

    def __init__(self, size: int) -> None:
        super().__init__()
        options = {"transforms": _LAYERS, "hidden_features": [_WIDTH], "activation": torch.nn.SiLU}
        self.couplings = zuko.flows.NICE(size, randmask=True, **options).transform.double()
        for coupling in self.couplings.transforms:
            for parameter in coupling.hyper[-1].parameters():
                parameter.data.zero_()

    def forward(self, x: Tensor, inverse: bool) -> Tensor | tuple[Tensor, Tensor]:
        return self.couplings().call_and_ladj(x) if inverse else self.couplings().inv(x)


class Flow(NamedTuple):
    """A guide, and the layers beneath it with one vector of all their weights."""

    guide: Guide
    layers: _Layers
    weights: Tensor

    @property
    def loc(self) -> Tensor:
        return self.guide.loc

    def _apply(self, x: Tensor, inverse: bool) -> Tensor:
        named = dict(self.layers.named_parameters())
        pieces = self.weights.split([parameter.numel() for parameter in named.values()])
        weights = {name: piece.view_as(named[name]) for name, piece in zip(named, pieces, strict=True)}
        return torch.func.functional_call(self.layers, weights, (x, inverse))

    def transform(self, eps: Tensor) -> Tensor:
        """Standard normals, (..., size), to draws."""
        return self.guide.transform(self._apply(eps, inverse=False))

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The normals that `transform` takes to x, and the log Jacobian of `transform` there."""
        whitened, log_jacobian = self.guide.inverse(x)
        eps, of_inverse = self._apply(whitened, inverse=True)
        return eps, log_jacobian - of_inverse

    def log_prob(self, x: Tensor) -> Tensor:
        return log_prob_of(*self.inverse(x))

    def detached(self) -> "Flow":
        return self._replace(weights=self.weights.detach())


def would_pay(pilot: ImportanceSampler, ess: int, draw_cost: float) -> bool:
    """Whether the pilot's weights have a heavy tail, or a flow would save more draws than it costs to fit."""
    if isinstance(pilot.proposal.approximation, Flow):
        return False
    saved = ess / pilot.efficiency - ess / _GOOD_EFFICIENCY
    cost = SCHEDULE.most_steps * (_STEP_COST + 3 * SCHEDULE.particles * draw_cost)
    return saved * draw_cost > cost or (pilot.weights.pareto_k > _HEAVY_TAIL and pilot.efficiency < 0.1)


def fit_flow(model: Model, start: Guide | Flow, context: RunContext, name: str) -> Flow:
    """Fit a new flow on a guide by SVI, or go on fitting an earlier one."""
    if isinstance(start, Guide):
        with seeded(context.seed, "layers"):
            layers = _Layers(len(start.loc))
        start = Flow(start, layers, torch.nn.utils.parameters_to_vector(layers.parameters()).detach())
    flow = start

    def work() -> Tensor:
        def current() -> Flow:
            return flow._replace(weights=pyro.param("weights", flow.weights.clone()))

        return maximise_elbo(model, current, SCHEDULE, context, "Fitting a flow")[0].weights  # type: ignore[attr-defined]

    return flow._replace(weights=context.step(name, work))
