"""The last steps of the forward model, which depend on the nuisance parameters: at one value, or at many."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.likelihood import forward
from pyhier.likelihood.bins import Bins
from pyhier.likelihood.forward import Signal


class LensModel(NamedTuple):
    """The forward model of some clusters, up to the step that depends on the nuisance parameters."""

    signal: Signal
    bins: Bins
    efficiency: Tensor | None  # (J, Q, B, n)
    response: Tensor | None  # (J, B, n)
    offset_weights: Tensor  # (J, D, n)

    def reduced_shear(self) -> Tensor:
        """At the first value of the nuisance parameters, (B, D, M, R, n)."""
        weight = self.bins.ring_weight if self.response is None else self.bins.ring_weight * self.response[0]
        return forward.reduced_shear(
            self.signal, weight, None if self.efficiency is None else self.efficiency[0]
        )

    def log_terms(self, shear: Tensor) -> Tensor:
        """The log of each offset's probability times its likelihood, (D, M, R, n)."""
        log_weights = self.offset_weights[0].clamp(min=torch.finfo(shear.dtype).tiny).log()
        log_weights = log_weights.where(self.offset_weights[0] > 0, torch.finfo(shear.dtype).min / 2)
        return forward.log_likelihood(shear, self.bins) + log_weights[:, None, None]


def _distinct(values: Tensor | None, count: int) -> tuple[list[int], list[int]]:
    """Of ``count`` tensors along the first axis: the first of each distinct one, and which each equals."""
    if values is None or len(values) == 1:
        return [0], [0] * count
    flat = values.flatten(1).double()
    keys = (flat * torch.linspace(1, 2, flat.shape[1], device=flat.device)).sum(1).tolist()
    labels = {key: label for label, key in enumerate(dict.fromkeys(keys))}
    return [keys.index(key) for key in labels], [labels[key] for key in keys]


def on_nuisance_grid(model: LensModel, count: int) -> Tensor:
    """ln L at ``count`` values of the nuisance parameters, (J, M, R, n), with no step done twice.

    The division is done once for each distinct efficiency, and chi^2 once for each response with it.
    The likelihood is linear in the offsets' weights, which then cost one matrix product.
    """
    efficiencies, efficiency_of = _distinct(model.efficiency, count)
    weightings, weighting_of = _distinct(model.offset_weights, count)
    weights = model.offset_weights[weightings].permute(2, 0, 1)[:, None]  # (n, 1, distinct, D)
    ones = torch.ones_like(model.bins.shear).expand(count, -1, -1)
    response = ones if model.response is None else model.response
    shape = model.signal.inverse_amplitude.shape
    result = ones.new_empty(shape[-1], count, shape[0] * shape[1])

    for label, first in enumerate(efficiencies):
        efficiency = None if model.efficiency is None else model.efficiency[first]
        shear = forward.reduced_shear(model.signal, model.bins.ring_weight, efficiency)
        columns = [j for j in range(count) if efficiency_of[j] == label]
        responses, response_of = _distinct(response[columns], len(columns))
        terms = forward.log_likelihoods(shear, response[columns][responses], model.bins)
        terms = terms.flatten(2, 3).permute(3, 0, 1, 2).contiguous()  # (n, distinct, D, haloes)
        if terms.shape[2] == 1:
            result[:, columns] = terms[:, response_of, 0]
            continue
        impossible = (weights == 0).all(2)[..., None]
        highest = terms[:, :1].masked_fill(impossible, -torch.inf).amax(2, keepdim=True)
        mixed = weights @ terms.sub_(highest).clamp_(-60, 60).exp_()
        result[:, columns] = mixed[:, response_of, [weighting_of[j] for j in columns]].log() + highest[:, 0]
    return result.permute(1, 2, 0).unflatten(1, shape[:2])
