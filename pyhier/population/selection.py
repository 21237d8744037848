"""The probability that a halo at a cluster's redshift, measured as precisely, would be in the sample.

    P_i(theta) = Int p(O | z_i, theta) Phi((O - threshold_i) / blur_i) dO,

for the logarithm O of the observable that the sample was cut on. Dividing each cluster's likelihood by it
makes the fit describe the parent population. It is conditional on redshift, so a cut in redshift needs no
treatment of its own. For a Gaussian population it is one Phi. Under a mass function it is

    P_i = Int dn/dlnM (M, z_i) Phi((ln M - ln M_cut) / width) dlnM,

where M_cut is the mass whose mean observable is the threshold, and width is the blur and scatter in ln M.
Noise that is not lognormal makes it a sum of such terms: see `Cut.on_true_value`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.population.cut import Cut, legendre
from pyhier.population.draws import HALO_MASS, LENSING_MASS, REDSHIFT, PopulationDraws
from pyhier.population.gaussian import Gaussian
from pyhier.population.measurements import Measurements
from pyhier.population.published import LN_MASS_RANGE, MassFunction
from pyhier.runtime.chunks import in_chunks

MASS_NODES = 48


def describe_clusters(measurements: Measurements, cut: Cut) -> Tensor:
    """All that P_i depends on, (5, n): ln(1+z) and its error, and the cut's threshold, error and depth."""
    return torch.stack(
        [measurements.ln1pz, measurements.ln1pz_error, cut.ln_threshold, cut.error, cut.ln_depth]
    )


def _under_mass_function(
    function: MassFunction, ln1pz: Tensor, margin: Tensor, slope: Tensor, sd: Tensor, tilt: Tensor, count: int
) -> Tensor:
    """ln Int dn/dlnM Phi((margin + slope (ln M - pivot)) / sd) dlnM, on ``count`` nodes.

    The nodes are close together where the integrand peaks, and reach both ends of the mass function.
    The ``tilt`` is how far the Gaussian's mass lies from the pivot. Only the check of the shape moves it.
    """
    pivot, (low, high) = function.pivot, LN_MASS_RANGE
    with torch.no_grad():
        width = (sd / slope.abs()).clamp(max=3)
        centre = (pivot.ln_mass - margin / slope - width**2).nan_to_num(low).clamp(low, high)
        # Draws that are close together share their nodes, and so the costly part of the integrand.
        shared = centre.shape[-1] > 1 and bool(
            ((centre.amax(-1) - centre.amin(-1)) < 4 * width.amin(-1)).all()
        )
        if shared:
            centre, width = centre.mean(-1, keepdim=True), width.amin(-1, keepdim=True)
        start, stop = (((end - centre) / (2 * width)).asinh() for end in (low, high))
        nodes, weights = legendre(count, centre.device).view(2, -1, 1, 1, 1)
        t = start + (stop - start) * nodes
        from_pivot = centre - pivot.ln_mass + 2 * width * t.sinh()
        log_weights = (
            weights * (stop - start) * 2 * width * t.cosh() / (pivot.width * math.sqrt(2 * math.pi))
        ).log()
        log_weights += (
            function.log_factor(pivot.ln_mass + from_pivot, ln1pz) - (from_pivot / pivot.width) ** 2 / 2
        )
    if tilt.any():
        log_weights = log_weights + tilt * (from_pivot - tilt / 2) / pivot.width**2
    distance = torch.addcmul(margin / sd, slope / sd, from_pivot)
    if not shared or bool((centre >= high).any()):
        return (log_weights + torch.special.log_ndtr(distance)).logsumexp(0)
    return (log_weights.exp() * torch.special.erfc(distance / -math.sqrt(2))).sum(0).log() - math.log(2)


class SimpleCuts(NamedTuple):
    """The cuts of n clusters, each as a sum of T terms of the form above. The tensors are (T, n)."""

    observable: str
    ln1pz: Tensor
    ln1pz_error: Tensor
    threshold: Tensor
    blur: Tensor
    log_weight: Tensor

    @classmethod
    def of(cls, cut: Cut, clusters: Tensor, nodes: int = MASS_NODES) -> "SimpleCuts":
        """For clusters as `describe_clusters` gives them."""
        ln1pz, ln1pz_error, threshold, error, ln_depth = clusters
        edges, log_weights, blur = cut.on_true_value(threshold, error, nodes // 2)
        return cls(
            cut.observable, *torch.broadcast_tensors(ln1pz, ln1pz_error, edges - ln_depth, blur, log_weights)
        )


def log_selection(
    draws: PopulationDraws, cuts: SimpleCuts, mass_function: MassFunction | None, mass_nodes: int = MASS_NODES
) -> Tensor:
    """ln P_i, (n, S)."""
    parts: Gaussian = draws.parts.map(lambda field: field.unsqueeze(-2))  # a batch of (K, 1, S)
    covariance, place, observable = parts.covariance, parts.names.index, cuts.observable
    mass = HALO_MASS if HALO_MASS in parts.names else LENSING_MASS
    terms = torch.stack(cuts[1:5]).flatten(1)

    def work(rows: slice) -> Tensor:
        ln1pz, error, threshold, blur = terms[:, rows, None]

        def given_redshift(a: str, b: str) -> tuple[Tensor, Tensor]:
            """The mean of a, and its covariance with b."""
            mean, shared = parts.mean_of(a), covariance[place(a), place(b)]
            if REDSHIFT not in parts.names:
                return mean, shared
            z = place(REDSHIFT)
            gain = covariance[place(a), z] / (covariance[z, z] + error**2)
            return mean + gain * (ln1pz - parts.mean[z]), shared - gain * covariance[place(b), z]

        mean, variance = given_redshift(observable, observable)
        if mass_function is None:
            values = torch.special.log_ndtr((mean - threshold) * (variance + blur**2).rsqrt())
        else:  # the Gaussian's mass has the pivot's width, at every redshift
            tilt = parts.mean_of(mass) - mass_function.pivot.ln_mass
            slope = given_redshift(observable, mass)[1] / mass_function.pivot.width**2
            sd = ((variance - (slope * mass_function.pivot.width) ** 2).clamp(min=0) + blur**2).sqrt()
            margin = mean - slope * tilt - threshold
            values = _under_mass_function(mass_function, ln1pz, margin, slope, sd, tilt, mass_nodes)
        return (values + draws.log_weights[:, None]).logsumexp(0)

    cost = draws.log_weights.numel() * (mass_nodes if mass_function else 1) * 4
    values = in_chunks(work, terms.shape[1], cost, terms.device).unflatten(0, cuts.log_weight.shape)
    return (values + cuts.log_weight[..., None]).logsumexp(0)
