"""A full-rank Gaussian guide, fitted by Pyro's SVI.

With the clusters sampled, they are independent given the population, and so they are in the best
Gaussian. Its Cholesky factor is then a dense block for the population, a small block for each
cluster, and the rows that tie each cluster to the population: full rank, in memory linear in N.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import PyroOptim
from torch import Tensor
from torch.distributions import constraints

from pyhier.inference.adam import Adam
from pyhier.inference.job import Job
from pyhier.model.population import Population

LogDensity = Callable[[Tensor], Tensor]


class Guide(NamedTuple):
    """loc + L eps, for a vector of P population parameters and then d x N cluster values."""

    loc: Tensor  # (P + d N,)
    root: Tensor  # (P, P), lower triangular
    coupling: Tensor  # (d N, P)
    blocks: Tensor  # (d, d, N), lower triangular

    @classmethod
    def of_population(cls, loc: Tensor, root: Tensor) -> "Guide":
        return cls(loc, root, root.new_zeros(0, len(root)), root.new_zeros(0, 0, 0))

    def transform(self, eps: Tensor) -> Tensor:
        shared, own = eps[..., : len(self.root)], eps[..., len(self.root) :]
        if not own.shape[-1]:
            return self.loc + shared @ self.root.T
        own = (self.blocks * own.unflatten(-1, (1, *self.blocks.shape[1:]))).sum(-2).flatten(-2)
        return self.loc + torch.cat([shared @ self.root.T, own + shared @ self.coupling.T], -1)

    def log_jacobian(self, eps: Tensor) -> float:
        """Of `transform`, up to a constant."""
        return 0.0

    def log_prob(self, x: Tensor) -> Tensor:
        size, d = len(self.root), len(self.blocks)
        offset = x - self.loc
        shared = torch.linalg.solve_triangular(self.root.T, offset[..., :size], upper=True, left=False)
        rest = (offset[..., size:] - shared @ self.coupling.T).unflatten(-1, self.blocks.shape[1:])
        own: list[Tensor] = []
        for i in range(d):
            own.append(
                (rest[..., i, :] - sum(self.blocks[i, j] * own[j] for j in range(i))) / self.blocks[i, i]
            )
        log_det = self.root.diagonal().log().sum() + self.blocks.diagonal().log().sum()
        eps = torch.cat([shared, *own], -1)
        return -(eps.square() + math.log(2 * math.pi)).sum(-1) / 2 - log_det

    def sample(self, count: int) -> Tensor:
        return self.transform(torch.randn(count, len(self.loc), dtype=self.loc.dtype))

    def adjusted(self, loc: Tensor, root: Tensor, coupling: Tensor, blocks: Tensor) -> "Guide":
        """This guide after changes that are of order one in its own units, and zero for no change."""
        root = root.tril(-1) + root.diagonal().exp().diag()
        scales = self.blocks.diagonal().T
        blocks = blocks.permute(2, 0, 1)
        blocks = (blocks.tril(-1) + blocks.diagonal(0, 1, 2).exp().diag_embed()).permute(1, 2, 0)
        coupling = self.coupling + scales.reshape(-1, 1) * coupling
        return Guide(self.transform(loc), self.root @ root, coupling, scales[:, None] * blocks)


class _Particles(dist.TorchDistribution):
    """A guide as Pyro sees it. Near a Gaussian posterior, its gradient has almost no noise.

    The draws come in opposite pairs, and the density's own dependence on the parameters, whose
    gradient has mean zero, is left out (Roeder, Wu and Duvenaud 2017).
    """

    has_rsample = True
    support = constraints.real_vector
    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, guide: Guide, count: int) -> None:
        self.guide = guide
        super().__init__(torch.Size([count]), guide.loc.shape, validate_args=False)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        eps = torch.randn(self.batch_shape[0] // 2, *self.event_shape, dtype=self.guide.loc.dtype)
        return self.guide.transform(torch.cat([eps, -eps]))

    def log_prob(self, value: Tensor) -> Tensor:
        return Guide(*(part.detach() for part in self.guide)).log_prob(value)


class Schedule(NamedTuple):
    """The step size halves whenever the ELBO stops rising; after enough halvings it has converged."""

    particles: int
    rate: float
    window: int
    halvings: int
    most_steps: int
    adaptive: bool  # Adam, where the start says little about the posterior's scales


class _Ascent:
    """Steps for Pyro to apply to one parameter.

    In units of a good starting guide, a plain gradient step is a natural-gradient step. Its length is
    capped: a particle on a cliff would throw the guide further out, where more of them meet cliffs.
    """

    def __init__(self, parameters: list[Tensor], shared: dict[str, float], adaptive: bool) -> None:
        (self._parameter,), self._shared = parameters, shared
        self._adam = Adam(parameters) if adaptive else None

    def step(self) -> None:
        gradient = self._parameter.grad
        if gradient is None or not gradient.isfinite().all():
            return
        norm = float(gradient.norm())
        self._shared["squared_norm"] += norm**2
        if self._adam is None:
            self._parameter.data -= self._shared["rate"] * gradient / max(norm, 1.0)
        else:
            self._adam.step(self._shared["rate"])


def _report(
    job: Job, population: Population, guide: Guide, fraction: float, scalars: dict[str, float]
) -> None:
    size = population.size
    arms = torch.cat([guide.root.T, -guide.root.T])  # the guide's moments, to first order
    values = population.parameters(guide.loc[:size] + arms)
    means, widths = values.mean(0).tolist(), ((values[:size] - values[size:]) / 2).norm(dim=0).tolist()
    for name, mean, width in zip(population.names, means, widths, strict=True):
        scalars |= {f"mean/{name}": mean, f"sd/{name}": width}
    job.report("Fitting the guide", fraction, scalars)


def fit_guide(
    log_density: LogDensity, start: Guide, schedule: Schedule, population: Population, job: Job
) -> dict[str, Any]:
    """Maximise the ELBO. Returns ``guide`` (as a tuple), the ``elbo`` of each step, and ``converged``."""

    def current() -> Guide:
        return start.adjusted(*(pyro.param(n, torch.zeros_like(x)) for n, x in start._asdict().items()))

    # The particles are one event, and not a plate, which would take a dimension from a model inside.
    def model() -> None:
        flat = dist.ImproperUniform(constraints.real_vector, (), (schedule.particles, len(start.loc)))
        pyro.factor("posterior", log_density(pyro.sample("x", flat)).mean())

    def guide() -> None:
        with pyro.poutine.scale(scale=1 / schedule.particles):
            pyro.sample("x", _Particles(current(), schedule.particles).to_event(1))

    shared = {"rate": schedule.rate, "squared_norm": 0.0}
    optimiser = PyroOptim(lambda parameters: _Ascent(parameters, shared, schedule.adaptive), {})
    elbo: list[float] = []
    halvings, window = 0, schedule.window
    with pyro.get_param_store().scope(), pyro.validation_enabled(False):
        svi = SVI(model, guide, optimiser, Trace_ELBO(max_plate_nesting=0))
        while halvings < schedule.halvings and len(elbo) < schedule.most_steps:
            shared["squared_norm"] = 0.0
            elbo.append(-svi.step())
            if job.callback is not None and len(elbo) % math.ceil(window / 10) == 0:
                with torch.no_grad():
                    scalars = {"svi/elbo": elbo[-1], "svi/gradient_norm": math.sqrt(shared["squared_norm"])}
                    _report(job, population, current(), halvings / schedule.halvings, scalars)
            if len(elbo) % window == 0 and len(elbo) > window:
                before, now = torch.tensor(elbo[-2 * window :], dtype=torch.float64).view(2, -1)
                if now.median() - before.median() < max(0.01, float(now.std()) / math.sqrt(window)):
                    halvings, shared["rate"] = halvings + 1, shared["rate"] / 2
        fitted = tuple(part.detach() for part in current())
    return {"guide": fitted, "elbo": elbo, "converged": halvings == schedule.halvings}
