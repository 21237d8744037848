"""Fit a guide to a model with Pyro's SVI, by maximising

    ELBO = E_q[ln p(x, data) - ln q(x)].

As in Pyro's own autoguides, the guide samples one unconstrained vector, and maps it to the model's sites.
Near the optimum its gradient has almost no noise: the draws come in opposite pairs, and the dependence of
ln q on the guide's parameters, whose gradient has mean zero, is left out (Roeder, Wu and Duvenaud 2017).
"""

import math
from functools import partial
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import PyroOptim
from torch import Tensor

from pyhier.inference.guide import Guide
from pyhier.inference.model import Model
from pyhier.inference.optimisers import Control, GradientDescent
from pyhier.inference.skewed_guide import SkewedGuide
from pyhier.runtime.context import RunContext


class Schedule(NamedTuple):
    """The step size halves whenever the ELBO stops rising from one window of steps to the next."""

    optimiser: type[GradientDescent]
    particles: int
    rate: float
    window: int
    halvings: int
    most_steps: int


def _noise(window: Tensor) -> float:
    """How far the median ELBO of a window can move by chance."""
    spread = 3 * float((window - window.median()).abs().median())
    return max(0.01, spread / math.sqrt(len(window)))


def has_converged(elbo: list[float], window: int) -> bool:
    """Whether the ELBO is level at the end: no longer rising, and not fallen from its best."""
    windows = (
        torch.tensor(elbo[len(elbo) % window :], dtype=torch.float64).nan_to_num(-torch.inf).view(-1, window)
    )
    medians = windows.median(1).values
    margin = 0.1 + 4 * max(_noise(windows[-1]), _noise(windows[medians.argmax()]))
    return len(medians) > 1 and bool(
        (medians[-1] > medians.max() - margin) & (medians[-1] < medians[-2] + margin)
    )


def fit_guide[AnyGuide: (Guide, SkewedGuide)](
    model: Model, start: AnyGuide, schedule: Schedule, context: RunContext
) -> dict[str, Any]:
    """Maximise the ELBO. Returns ``guide`` (as a tuple), the ``elbo`` of each step, and ``converged``."""

    def current() -> AnyGuide:
        return start.adjusted(*(pyro.param(name, torch.zeros_like(x)) for name, x in start._asdict().items()))

    shape = (schedule.particles, *[1] * model.plates)

    def guide() -> None:
        q = current()
        eps = torch.randn(schedule.particles // 2, len(q.loc), dtype=torch.float64)
        x = q.transform(torch.cat([eps, -eps]))
        values, log_jacobian = model.constrain(x)
        log_q = q.detached().log_prob(x) - log_jacobian
        pyro.factor("_coordinates", log_q.view(shape), has_rsample=True)
        for site, value in values.items():
            pyro.sample(site, dist.Delta(value))

    control, halvings, window = Control(schedule.rate), 0, schedule.window
    elbo: list[float] = []
    optimiser = PyroOptim(lambda parameters: schedule.optimiser(parameters, control), {})
    loss = Trace_ELBO(schedule.particles, max_plate_nesting=model.plates, vectorize_particles=True)
    with pyro.get_param_store().scope(), pyro.validation_enabled(False):
        svi = SVI(partial(model.condition_on_data, "rough"), guide, optimiser, loss)
        while halvings < schedule.halvings and len(elbo) < schedule.most_steps:
            control.squared_norm = 0.0
            elbo.append(-svi.step())
            if context.callback is not None and len(elbo) % math.ceil(window / 10) == 0:
                scalars = {"svi/elbo": elbo[-1], "svi/gradient_norm": math.sqrt(control.squared_norm)}
                share = max(halvings / schedule.halvings, len(elbo) / schedule.most_steps)
                context.report("Fitting the guide", share, scalars | _moments(model, current().detached()))
            if len(elbo) % window == 0 and len(elbo) > window:
                before, now = torch.tensor(elbo[-2 * window :], dtype=torch.float64).view(2, -1)
                if now.median() - before.median() < _noise(now):
                    halvings, control.rate = halvings + 1, control.rate / 2
        fitted = tuple(current().detached())
    converged = halvings == schedule.halvings and has_converged(elbo, window)
    return {"guide": fitted, "elbo": elbo, "converged": converged}


@torch.no_grad()
def _moments(model: Model, q: Guide | SkewedGuide) -> dict[str, float]:
    """The guide's mean and sd of each reported parameter, to first order."""
    population = model.population
    arms = torch.eye(population.size, len(q.loc), dtype=torch.float64)
    ahead, behind = population.parameters(q.transform(torch.stack([arms, -arms]))[..., : population.size])
    moments = {"mean": (ahead + behind).mean(0) / 2, "sd": (ahead - behind).norm(dim=0) / 2}
    return {
        f"{kind}/{n}": x
        for kind, row in moments.items()
        for n, x in zip(population.names, row.tolist(), strict=True)
    }
