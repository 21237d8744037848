"""A normalising flow on top of the guide, for posteriors that are curved or shaped like a funnel.

    u = guide.transform(T(eps)),    eps ~ N(0, 1)

T is zuko's masked autoregressive flow, and starts as the identity. Pyro's SVI fits it by minimising the
spread of ln p(u, data) - ln q(u), which is zero only if q is the posterior. Over the flow's own draws, that
has the ELBO's gradient (Richter et al. 2020). Unlike the ELBO it can be taken over any draws, so it reuses
those that importance sampling has made, and a step costs no evaluation of the posterior.
"""

import copy
from functools import partial
from typing import Any, NamedTuple

import pyro
import torch
import zuko
from pyro.infer import SVI
from pyro.optim import PyroOptim
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from pyhier.inference.importance import ImportanceSampler, Sample
from pyhier.inference.optimisers import Adam, Control
from pyhier.inference.skewed_guide import SkewedGuide
from pyhier.runtime.context import RunContext, seeded

_LAYERS, _WIDTH = 3, 48
_MOST_STRETCH = 4.0  # of one layer, which would otherwise fling the draws beyond those it has seen
_STEPS, _BATCH, _RATE = 200, 384, 0.012
_COST = 1e9  # ns to fit a flow and make a new pilot, about
_DRAW_COST = 400  # ns that a flow adds to a draw, for each parameter
_POOR_EFFICIENCY, _GOOD_EFFICIENCY = 0.05, 0.85  # ESS for each draw; a flow can be expected to reach the last
_MOST_GAIN = 4.0  # in efficiency, from one fit
_HEAVIEST_SHARE = 0.15  # of each batch, in a refit
_COVERAGE = 0.03  # the weight of the draws' likelihood, which keeps the flow from leaving any behind


class Flow(NamedTuple):
    """A guide, and the layers beneath it."""

    guide: SkewedGuide
    layers: torch.nn.Module

    @classmethod
    def on(cls, guide: SkewedGuide) -> "Flow":
        """The identity, whose hidden weights come from torch's generator."""
        size = len(guide.loc)
        options = {
            "transforms": _LAYERS,
            "hidden_features": [max(_WIDTH, 3 * size)],
            "activation": torch.nn.SiLU,
            "univariate": partial(zuko.transforms.MonotonicAffineTransform, slope=1 / _MOST_STRETCH),
        }
        layers = zuko.flows.MAF(size, **options).transform
        for layer in layers.transforms:
            for parameter in layer.hyper[-1].parameters():
                parameter.data.zero_()
        return cls(guide, layers)

    @property
    def loc(self) -> Tensor:
        return self.guide.loc

    def transform(self, eps: Tensor) -> Tensor:
        """Standard normals, (..., size), to draws."""
        return self.guide.transform(self.layers().inv(eps.float()).double())

    def inverse(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The normals that `transform` takes to u, and the log Jacobian of `transform` there."""
        whitened, log_jacobian = self.guide.inverse(u)
        eps, of_inverse = self.layers().call_and_ladj(whitened.float())
        return eps.double(), log_jacobian - of_inverse


def would_pay(pilot: ImportanceSampler, ess: int, before: float | None) -> bool:
    """Whether a new flow, with fresh draws, would reach an ESS sooner than the pilot's proposal.

    ``before`` is the efficiency before the last fit of a flow, if any. The next will gain no more than that.
    """
    gain = _MOST_GAIN if before is None else min(pilot.efficiency / before, _MOST_GAIN)
    if pilot.efficiency < _POOR_EFFICIENCY:  # so few draws count that the last gain is mostly noise
        gain = _MOST_GAIN
    draw_cost, flow_cost = float(pilot.sample.cost.mean()), _DRAW_COST * pilot.sample.u.shape[1]
    own_cost = draw_cost + flow_cost * isinstance(pilot.proposal.approximation, Flow)
    afresh = _COST + ess / min(_GOOD_EFFICIENCY, gain * pilot.efficiency) * (draw_cost + flow_cost)
    return afresh < (ess - pilot.ess) / pilot.efficiency * own_cost


def fit_flow(start: SkewedGuide | Flow, sample: Sample, context: RunContext, name: str) -> Flow:
    """Fit a new flow on a guide, or go on fitting an earlier one, at the draws of earlier proposals."""
    with seeded(context.seed, "layers"):
        flow = (
            start._replace(layers=copy.deepcopy(start.layers)) if isinstance(start, Flow) else Flow.on(start)
        )

    def work() -> dict[str, Any]:
        finite = sample.log_ratio.isfinite()
        u, log_density, log_ratio, _ = (field[finite] for field in sample)
        whitened, log_jacobian = flow.guide.inverse(u)
        target = log_density + log_jacobian
        whitened, target = whitened.float(), (target - target.median()).float()
        # Draws that the posterior favours count more, but none so much that the rest are forgotten.
        chances = ((log_ratio - log_ratio.quantile(0.98)).clamp(max=0) / 2).exp()
        if isinstance(start, Flow):
            # The few heaviest set the Pareto k, and lie where an earlier fit had too few to learn from.
            heaviest = log_ratio >= log_ratio.quantile(0.995)
            chances[heaviest] += _HEAVIEST_SHARE * chances.sum() / heaviest.sum()
        batches = torch.multinomial(chances, _STEPS * _BATCH, replacement=True).view(_STEPS, -1)

        def guide(batch: Tensor) -> Tensor:
            eps, log_jacobian = pyro.module("flow", flow.layers)().call_and_ladj(whitened[batch])
            return log_jacobian - eps.square().sum(1) / 2

        def loss(model: Any, guide: Any, batch: Tensor) -> Tensor:
            log_q = guide(batch)
            misfit = model(batch) - log_q
            return (
                smooth_l1_loss(misfit, misfit.mean().expand_as(misfit), beta=2.0) - _COVERAGE * log_q.mean()
            )

        control = Control(_RATE)
        with pyro.get_param_store().scope(), pyro.validation_enabled(False):
            svi = SVI(
                target.__getitem__, guide, PyroOptim(lambda parameters: Adam(parameters, control), {}), loss
            )
            for step, batch in enumerate(batches):
                control.rate = _RATE * min((step + 1) / 20, 1) * (1 - step / _STEPS)
                value = svi.step(batch)
                if step % 20 == 0:
                    context.report("Fitting a flow", step / _STEPS, {"svi/flow_loss": value})
        return flow.layers.state_dict()

    flow.layers.load_state_dict(context.step(name, work))
    return flow
