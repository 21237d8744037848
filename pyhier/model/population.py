"""The population N(mu, diag(tau) Omega diag(tau)) of n named components, and its prior.

Omega is built from partial correlations p, under which LKJ is a product of Beta distributions on
(1 + p) / 2 (Lewandowski, Kurowicka and Joe 2009). That gives its density and exact draws from one
definition; torch's `LKJCholesky.sample` is wrong in three dimensions and more.

Inference works on the unconstrained vector u = (mu, ln tau, logit((1 + p) / 2)), of shape (..., size).
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from pyhier.model.gaussian import Gaussian, total
from pyhier.model.priors import COMPONENTS, Priors, parameter_names

_NARROWEST = 1e-6  # a scatter far below it would turn the rounding of a cluster's integral into a peak


class Populations(NamedTuple):
    """Draws of the population, as the clusters' likelihood sees them: a mixture of Gaussians.

    Their entries have shape (S,), or () for one draw. `measured` gives the order of the components.
    """

    whole: list[Gaussian]
    log_weights: list[Tensor]  # none for a single Gaussian
    local: Tensor  # (S, groups, size): the shared parameters that act on profiles
    hidden: int = 0  # 1 if the first component is a halo mass that differs from the lensing mass

    @classmethod
    def of(cls, gaussian: Gaussian) -> "Populations":
        return cls([gaussian], [], gaussian.mean[0].new_zeros(*gaussian.mean[0].shape, 1, 0))

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.local)

    @property
    def parts(self) -> list[Gaussian]:
        return [part.tail(len(part.mean) - self.hidden) for part in self.whole]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Populations":
        whole, log_weights = (
            [part.map(function) for part in self.whole],
            list(map(function, self.log_weights)),
        )
        return Populations(whole, log_weights, function(self.local), self.hidden)

    def select(self, index: Tensor | slice | int) -> "Populations":
        return self.map(lambda entry: entry[index])

    def to(self, device: torch.device) -> "Populations":
        return self.map(lambda entry: entry.to(device))

    def overall(self) -> Gaussian:
        """The Gaussian with each draw's mean and covariance."""
        if not self.log_weights:
            return self.parts[0]
        means, covariances = map(torch.stack, zip(*(part.moments() for part in self.parts), strict=True))
        weights = torch.stack(self.log_weights).exp()[..., None]
        offsets = means - (mean := (weights * means).sum(0))
        spread = covariances + offsets[..., None] * offsets[..., None, :]
        return Gaussian.from_moments(mean, (weights[..., None] * spread).sum(0))

    def average(self) -> Gaussian:
        """The Gaussian with the mean and covariance of a new cluster, over all the draws."""
        mean, covariance = self.overall().moments()
        return Gaussian.from_moments(mean.mean(0), covariance.mean(0) + mean.T.cov(correction=0))

    def stacked(self) -> tuple[Gaussian, Tensor]:
        """The K parts as K S draws of one Gaussian, and the shared parameters of each."""
        if not self.log_weights:
            return self.parts[0], self.local
        mean, root = map(torch.cat, zip(*(part.dense() for part in self.parts), strict=True))
        return Gaussian.from_root(mean, root), self.local.repeat(len(self.whole), 1, 1)

    def mix(self, values: Tensor) -> Tensor:
        """Logarithms for the `stacked` parts, (N, K S), to those for the mixture, (N, S)."""
        if not self.log_weights:
            return values
        return (values.unflatten(1, (-1, self.count)) + torch.stack(self.log_weights)).logsumexp(1)


class Population:
    """The parameters of the paper's population and their prior, in float64.

    Parameters
    ----------
    held
        Names that are left out of the vector, for a subclass to fill in.
    """

    def __init__(
        self,
        priors: Priors,
        components: Sequence[str] = COMPONENTS,
        device: torch.device | str = "cpu",
        held: Collection[str] = (),
    ) -> None:
        self.components = tuple(components)
        self.names = parameter_names(components)
        self.fixed: dict[str, float] = {}  # the parameters of a Gaussian that are constants of the model
        self.free = [name for name in self.names if name not in held]  # the entries of u
        self._pairs = list(combinations(range(len(components)), 2))

        def column(kind: str, values: list[float]) -> Tensor:
            names = [name for name in self.names if name.startswith(kind)]
            kept = [value for name, value in zip(names, values, strict=True) if name not in held]
            return torch.tensor(kept, dtype=torch.float64, device=device)

        def field(name: str) -> Tensor:
            return column(name.partition("_")[0], [getattr(getattr(priors, c), name) for c in components])

        # Pair (i, j) is the correlation given the components after j.
        beta = column("rho", [priors.lkj_concentration + (j - 1) / 2 for _, j in self._pairs])
        self.priors: dict[str, Any] = {
            "mu": dist.Normal(field("mu_mean"), field("mu_sd"), validate_args=False),
            "tau": dist.Gamma(field("tau_shape"), field("tau_rate"), validate_args=False),
            "partial": dist.Beta(beta, beta, validate_args=False),
        }
        self._sizes = [prior.batch_shape[0] for prior in self.priors.values()]

    @property
    def size(self) -> int:
        return len(self.free)

    @property
    def scatters(self) -> list[int]:
        """The entries of u that are ln tau."""
        return [i for i, name in enumerate(self.free) if name.startswith("tau_")]

    def constrain(self, u: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The value for each entry of ``priors``, and the log Jacobian of the map."""
        mu, ln_tau, logit = u[..., : sum(self._sizes)].split(self._sizes, -1)
        jacobian = ln_tau.sum(-1) + (2 * logsigmoid(logit) - logit).sum(-1)
        return {"mu": mu, "tau": ln_tau.exp(), "partial": logit.sigmoid()}, jacobian

    def unconstrain(self, values: dict[str, Tensor]) -> Tensor:
        return torch.cat([values["mu"], values["tau"].log(), values["partial"].logit()], -1)

    def log_prior(self, u: Tensor) -> Tensor:
        return self._log_prior(*self.constrain(u))

    def _log_prior(self, values: dict[str, Tensor], log_density: Tensor) -> Tensor:
        for name, prior in self.priors.items():
            log_density = log_density + prior.log_prob(values[name]).sum(-1)
        return log_density

    def prior_mean(self) -> Tensor:
        return self.unconstrain({name: prior.mean for name, prior in self.priors.items()})

    def sample_prior(self, count: int) -> Tensor:
        """Unconstrained draws, from torch's generator."""
        return self.unconstrain({name: prior.sample((count,)) for name, prior in self.priors.items()})

    def prior_moments(self) -> dict[str, tuple[float, float]]:
        """The prior's mean and sd, for the parameters that have a prior of their own."""
        priors = [self.priors[name] for name in ("mu", "tau")]
        means, widths = (
            torch.cat([getattr(p, kind) for p in priors]).tolist() for kind in ("mean", "stddev")
        )
        return dict(zip(self.free, zip(means, widths, strict=True), strict=False))

    def _gaussian(self, mu: Tensor, tau: Tensor, partial: Tensor) -> Gaussian:
        correlation = dict(zip(self._pairs, (2 * partial - 1).unbind(-1), strict=True))
        root = []
        for i, remaining in enumerate(tau.unbind(-1)):
            row: list[Tensor] = []
            for j in reversed(range(i + 1, tau.shape[-1])):
                row.insert(0, remaining * correlation[i, j])
                remaining = remaining * (1 - correlation[i, j] ** 2).sqrt()
            root.append([remaining.clamp(min=_NARROWEST), *row])
        return Gaussian(list(mu.unbind(-1)), root)

    def build(self, values: dict[str, Tensor]) -> Populations:
        return Populations.of(self._gaussian(**values))

    def at(self, u: Tensor) -> Populations:
        return self.build(self.constrain(u)[0])

    def restore(self, mean: Tensor, covariance: Tensor, named: Mapping[str, Tensor]) -> Populations:
        """From draws as they are stored: mu, Sigma, and the other parameters by name."""
        return Populations.of(Gaussian.from_moments(mean, covariance))

    def named(self, values: dict[str, Tensor]) -> Tensor:
        """The values that users see, in the order of ``names``."""
        mu, tau = values["mu"], values["tau"]
        root = self._gaussian(mu, torch.ones_like(tau), values["partial"]).root
        rho = [total(a * b for a, b in zip(root[i][j - i :], root[j], strict=True)) for i, j in self._pairs]
        return torch.cat([mu, tau, torch.stack(rho, -1)], -1)

    def parameters(self, u: Tensor) -> Tensor:
        return self.named(self.constrain(u)[0])
