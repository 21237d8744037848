"""Leave-one-cluster-out cross-validation, by reweighting the posterior's draws."""

import math

import torch
from torch import Tensor

COLUMNS = ("elpd_loo", "loo_efficiency")


def draws_for(count: int) -> int:
    """One cluster matters less to a larger sample."""
    return min(max(2_000_000 // count, 24), 1000)


def leave_one_out(log_likelihood: Tensor) -> Tensor:
    """From each cluster's, (N, S): its log density given the others, and the share of draws that count.

    The weights are truncated (Ionides 2008), so that they have a variance.
    """
    log_weights = (
        (-log_likelihood).log_softmax(1).clamp(max=-math.log(log_likelihood.shape[1]) / 2).log_softmax(1)
    )
    efficiency = 1 / (2 * log_weights).exp().sum(1) / log_likelihood.shape[1]
    return torch.stack([(log_weights + log_likelihood).logsumexp(1), efficiency], 1).cpu()
