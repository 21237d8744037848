"""Put a rule's nodes on a cluster's posterior, and weigh them.

In coordinates u in which a cluster's prior is standard normal, its integral is

    Int N(u) factor(x(u)) du = |det V| sum_k weight_k exp((|xi_k|^2 - |u_k|^2) / 2) factor(x(u_k)),

with nodes u_k = m + V xi_k. The Gaussian (m, V) is the *frame*. Any frame gives the same integral, but one
that matches the posterior needs the fewest nodes. Nothing here divides by the prior's scatter.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.marginal.clusters import Clusters
from pyhier.marginal.rules import Rule, rule
from pyhier.population.gaussian import Gaussian


class Nodes(NamedTuple):
    """A rule's nodes for n clusters. Each tensor broadcasts to (M, R, n)."""

    x: list[Tensor]  # the latent variables
    u: list[Tensor]  # the same, in units of the prior
    log_weight: Tensor  # under the prior


def rule_for(clusters: Clusters, level: int) -> Rule:
    return rule(level, len(clusters.latents), clusters.shear.dtype, clusters.device)


def place(prior: Gaussian, frame: Gaussian, rule: Rule) -> Nodes:
    """Nodes on a frame.

    For a gradient, the nodes stand still and only their weights follow the prior. So the gradient with
    respect to the population needs no derivative of the lens model.
    """
    dtype, frame, still = rule.log_volumes.dtype, frame.map(Tensor.detach), prior.map(Tensor.detach)
    x = frame.within(still).map(lambda field: field.to(dtype)).points(rule.nodes)
    if prior.mean.requires_grad or prior.root.requires_grad:
        frame = frame.within(still.relative_to(prior))  # the same numbers, with a gradient
    u = frame.map(lambda field: field.to(dtype)).points(rule.nodes)
    log_weight = rule.log_volumes + frame.log_det_root().to(dtype)
    for value in u:
        log_weight = torch.addcmul(log_weight, value, value, value=-0.5)
    return Nodes(x, u, log_weight)


def weigh(clusters: Clusters, prior: Gaussian, frame: Gaussian, rule: Rule) -> Tensor:
    """The log of each node's share of the integral, (K, n), for clusters `under` that prior's population."""
    nodes = place(prior, frame, rule)
    return (nodes.log_weight + clusters.log_factor(nodes.x) + clusters.log_hidden(nodes.u)).flatten(0, 1)


def moments(log_shares: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """The mean, (d, n), and covariance, (d, d, n), of weighted nodes, in units of their frame."""
    weights, xi = log_shares.detach().softmax(0).nan_to_num(1 / rule.size), rule.flat
    mean = (xi @ weights).double()
    second = ((xi[:, None] * xi).flatten(0, 1) @ weights).double().unflatten(0, (len(xi), -1))
    return mean, second - mean[:, None] * mean
