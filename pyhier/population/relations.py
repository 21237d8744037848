"""An observable's relation to the components before it, and coordinates in which it is easy to fit.

    ln O = mu + sum_j slope_j (x_j - mean_j) + scatter xi

The priors are on mu, the slopes and the scatter. But data fix ln O's total sd, tau, and its partial
correlations with the x_j almost independently, where slopes and scatter trade off along a curve. So the
fit's coordinates are (mu, ln tau, 2 artanh of each partial correlation). Tensors are (S, ...).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyhier.population.priors import prior_of
from pyhier.specification import ObservablePrior


class Relation(NamedTuple):
    """The relation of the component ``name`` to the components ``on``."""

    name: str
    on: tuple[str, ...]  # in the order of the rows of every matrix here

    @property
    def sites(self) -> list[str]:
        """The names of mu, the slopes and the scatter, each at fixed values of all the other components."""
        slopes = [f"partial_slope_{self.name}_{other}" for other in self.on]
        return [f"mu_{self.name}", *slopes, f"partial_scatter_{self.name}"]

    @property
    def coordinates(self) -> list[str]:
        partials = [f"partial_rho_{self.name}_{self.on[j]}" for j in self._order]
        return [f"mu_{self.name}", f"tau_{self.name}", *partials]

    @property
    def _order(self) -> list[int]:
        """Each correlation is given those before it. What is measured best is first, or it would tie them."""
        return sorted(range(len(self.on)), key=lambda j: self.on[j] in ("lnM", "lnc"))

    def priors(self, prior: ObservablePrior) -> dict[str, dist.TorchDistribution]:
        assert prior.mu_mean is not None and prior.mu_sd is not None
        slopes = {
            "lnM": (prior.mass_slope_mean, prior.mass_slope_sd),
            "ln1pz": (prior.redshift_slope_mean, prior.redshift_slope_sd),
        }
        normals = [
            (prior.mu_mean, prior.mu_sd),
            *(slopes.get(x, (0.0, prior.other_slope_sd)) for x in self.on),
        ]
        distributions = [prior_of(dist.Normal, *pair) for pair in normals]
        distributions.append(prior_of(dist.Gamma, prior.scatter_shape, prior.scatter_rate))
        return dict(zip(self.sites, distributions, strict=True))

    def extend(self, mean: Tensor, root: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The mean and lower-triangular root of the components ``on``, with this one added."""
        mu, *slopes, scatter = (values[site][:, None] for site in self.sites)
        row = (torch.cat(slopes, 1)[:, :, None] * root).sum(1)
        return torch.cat([mean, mu], 1), torch.cat(
            [pad(root, (0, 1)), torch.cat([row, scatter], 1)[:, None]], 1
        )

    def _reordered(self, root: Tensor) -> Tensor:
        rows = root[:, self._order]
        return torch.linalg.cholesky_ex(rows @ rows.mT).L

    def constrain(self, u: Tensor, root: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The `sites` at some `coordinates`, and the log Jacobian, given the root of those it is ``on``."""
        lower = self._reordered(root)
        mu, ln_tau, partial = u[:, 0], u[:, 1:2], (u[:, 2:] / 2).tanh()
        ln_unexplained = ln_tau + pad(((-partial * partial).log1p() / 2).cumsum(1), (1, 0))
        loadings = ln_unexplained[:, :-1].exp() * partial
        slopes = torch.linalg.solve_triangular(lower.mT, loadings[..., None], upper=True)[..., 0]
        slopes = slopes[:, [self._order.index(j) for j in range(len(self.on))]]
        values = [mu, *slopes.unbind(1), ln_unexplained[:, -1].exp()]
        log_jacobian = ln_unexplained.sum(1) - lower.diagonal(0, 1, 2).log().sum(1)
        return dict(zip(self.sites, values, strict=True)), log_jacobian - len(self.on) * math.log(2)

    def unconstrain(self, values: Mapping[str, Tensor], root: Tensor) -> Tensor:
        """The inverse of `constrain`."""
        mu, *slopes, scatter = (values[site][:, None] for site in self.sites)
        loadings = (torch.cat(slopes, 1)[:, self._order, None] * self._reordered(root)).sum(1)
        unexplained = (loadings.square().flip(1).cumsum(1).flip(1) + scatter**2).sqrt()
        return torch.cat([mu, unexplained[:, :1].log(), 2 * (loadings / unexplained).atanh()], 1)
