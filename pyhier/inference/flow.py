"""A proposal for posteriors that are curved or funnel-shaped: an autoregressive flow.

The log density is known at every draw already made, so the flow is fitted to those values, as a
regression. That needs far fewer draws than maximum likelihood, and no gradient of the posterior.
"""

from typing import Any

import torch
from pyro.nn import AutoRegressiveNN
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from pyhier.inference.adam import Adam
from pyhier.inference.proposal import Proposal

_WIDTH, _FREEDOM = 48, 12.0
_STEPS, _BATCH, _RATE = 300, 384, 0.01


class Flow(torch.nn.Module):
    """Heavy-tailed draws about the origin, moved by the flow and then by a Gaussian's mean and root."""

    def __init__(self, loc: Tensor, root: Tensor) -> None:
        super().__init__()
        self._loc, self._root, size = loc, root, len(loc)
        # Each coordinate has tails of its own, since a posterior's long tails are mostly along one.
        self._core = torch.distributions.StudentT(loc.new_tensor(_FREEDOM), 0.0, 0.97, validate_args=False)
        wide = Proposal.around(torch.zeros_like(loc), torch.eye(size, dtype=loc.dtype))
        self._guard = Proposal(*(field[-1:] for field in wide))
        orders: list[Any] = [torch.arange(size), torch.arange(size).flip(0), torch.randperm(size)]
        options: dict[str, Any] = {"skip_connections": True, "nonlinearity": torch.nn.SiLU()}
        layers: list[Any] = [
            AutoRegressiveNN(size, [max(_WIDTH, 3 * size)], permutation=order, **options) for order in orders
        ]
        self.layers = torch.nn.ModuleList(layers)
        for layer in layers:  # each starts as the identity
            for parameter in (*layer.layers[-1].parameters(), *layer.skip_layer.parameters()):
                parameter.data.zero_()

    @staticmethod
    def _affine(layer: torch.nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        shift, ln_scale = layer(x)
        return shift, 1.5 * (ln_scale / 6).tanh()

    def _whiten(self, u: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._root.T, u - self._loc, upper=True, left=False).float()

    def _to_base(self, x: Tensor) -> tuple[Tensor, Tensor]:
        log_jacobian = x.new_zeros(())
        for layer in self.layers:
            shift, ln_scale = self._affine(layer, x)
            x, log_jacobian = (x - shift) * (-ln_scale).exp(), log_jacobian - ln_scale.sum(1)
        return x, log_jacobian

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        x = self._core.sample((count, len(self._loc)))
        x = x.where(torch.rand(count, 1) > self._guard.share, self._guard.sample(count)).float()
        for layer in reversed(self.layers):
            base = x
            for _ in range(len(self._loc)):  # each pass settles one more coordinate
                shift, ln_scale = self._affine(layer, x)
                x = torch.addcmul(shift, base, ln_scale.exp())
        return self._loc + x.double() @ self._root.T

    @torch.no_grad()
    def log_prob(self, u: Tensor) -> Tensor:
        base, log_jacobian = self._to_base(self._whiten(u))
        core = self._core.log_prob(base.double()).sum(1) + (-self._guard.share).log1p()
        return (
            core.logaddexp(self._guard.log_prob(base.double()))
            + log_jacobian
            - self._root.diagonal().log().sum()
        )

    def fit(self, u: Tensor, log_density: Tensor, log_ratio: Tensor) -> None:
        """To draws of earlier proposals, with their log density and log importance ratio."""
        highest = log_density[log_ratio.isfinite()].quantile(0.99)
        kept = log_ratio.isfinite() & ((log_density - highest).abs() < 12 + 2 * len(self._loc))
        x, target, log_ratio = (
            self._whiten(u[kept]),
            (log_density[kept] - highest).float(),
            log_ratio[kept],
        )
        # Draws that the posterior favours count more, but none so much that the rest are forgotten.
        weights = ((log_ratio - log_ratio.quantile(0.98)).clamp(max=0) / 2).exp()
        batches = torch.multinomial(weights, _STEPS * _BATCH, replacement=True).view(_STEPS, -1)
        parameters = list(self.parameters())
        optimiser = Adam(parameters)
        for step, batch in enumerate(batches):
            base, log_jacobian = self._to_base(x[batch])
            log_q = log_jacobian - base.square().sum(1) / 2
            error = target[batch] - log_q
            error = error - error.mean()
            loss = smooth_l1_loss(error, torch.zeros_like(error), beta=2.0) - 0.03 * log_q.mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimiser.step(_RATE * min(step / 20 + 0.05, 1) * (1 - step / _STEPS))
