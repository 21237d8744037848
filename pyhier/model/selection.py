"""The probability that a halo at a cluster's redshift, measured as precisely, would be in the sample.

Dividing by it makes the fit describe the parent population. It is conditional on redshift, so a cut in
redshift needs no treatment of its own.
"""

import math

import torch
from torch import Tensor

from pyhier.model.chunks import in_chunks
from pyhier.model.gaussian import Gaussian, Site
from pyhier.model.likelihood import ShearLikelihood
from pyhier.model.population import Populations
from pyhier.model.team import Team

_FEWEST_HALVINGS = 3  # of the sample, into cells of similar clusters
_RAREST = -50.0  # ln of a chance that no real selection has; dividing by less would magnify rounding
_LOWEST_SLOPE = 0.02  # of the observable on mass: with none, a mass function gives no finite sample
# Distances from the threshold, in sd: close together across it, and far into the mass function's tail.
_ANGLES = torch.arange(-1.8, 4.4, 0.15, dtype=torch.float64)
_FINE_ANGLES = torch.arange(-2.2, 8.0, 0.08, dtype=torch.float64)  # to measure the error of those
_LARGEST_WIDTH = 2.5  # the nodes would step over the peak of a wider cut, which is no cut on mass
_SMALLEST_WIDTH = 0.04  # of the cut in ln M: a sharper one's nodes would stop short of the tail


def sigma_points(values: Tensor) -> Tensor:
    """2 d points, (2 d, d), with the mean and covariance of rows (n, d)."""
    variance, axes = torch.linalg.eigh(torch.atleast_2d(values.T.cov(correction=0)))
    arms = (axes * (values.shape[1] * variance.clamp(min=0)).sqrt()).T
    return values.mean(0) + torch.cat([arms, -arms])


def _cells(points: Tensor, halvings: int) -> list[Tensor]:
    if not halvings:
        return [points]
    order = points[:, points.std(0).argmax()].argsort(stable=True)
    return [cell for half in points[order].chunk(2) for cell in _cells(half, halvings - 1)]


def focus_on_sample(likelihood: ShearLikelihood, parent: Gaussian, team: Team) -> Site | None:
    """The factor that gives a parent the sample's mean and variance in the observable that it was cut on."""
    j = likelihood.observables.selected
    if j is None or likelihood.mass_function:  # whose Gaussian lies on the sample already
        return None
    (mean, covariance), value = parent.moments(), likelihood.observables.value[:, j]
    _, centre, variance = team.moments(value)
    variance = variance.clamp(covariance[j, j] / 100, covariance[j, j])
    along = torch.eye(len(mean), dtype=mean.dtype)[j][None]
    shift, precision = (centre - mean[j]) / covariance[j, j], 1 / variance - 1 / covariance[j, j]
    return Site(along * centre, along * shift, along.diag_embed() * precision)


class Selection:
    """For this process's clusters. Their sum is taken over a few points that stand for them."""

    def __init__(self, likelihood: ShearLikelihood) -> None:
        redshift, observables = likelihood.redshift, likelihood.observables
        assert observables.selected is not None
        self._selected, self._mass = observables.selected, len(observables.names)
        self._evolves, self._device = likelihood.dimensions + likelihood.measured > 2, likelihood.device
        self._function = likelihood.mass_function
        error = redshift.error / redshift.ln1pz.exp()
        self.points = torch.cat(
            [redshift.ln1pz, error, observables.cut[:, :1], observables.cut[:, 1:2].sqrt()], 1
        )
        self._halvings = _FEWEST_HALVINGS
        self._compress()

    def _compress(self) -> None:
        self._few, self._weights = self.points, torch.ones_like(self.points[:, 0])
        varies = (self.points.std(0, correction=0) > 1e-5).nonzero()[:, 0]
        each = 2 * len(varies)
        if not each:
            self._few, self._weights = self.points[:1], self._weights.sum()[None]
        elif len(self.points) > each * 2**self._halvings:
            cells = _cells(self.points[:, varies], self._halvings)
            self._few = self.points[:1].repeat(each * len(cells), 1)
            self._few[:, varies] = torch.cat([sigma_points(cell) for cell in cells])
            self._weights = self.points.new_tensor([len(cell) / each for cell in cells]).repeat_interleave(
                each
            )

    def refine(self, probes: Populations, tolerance: float) -> None:
        """Use more points until the sd of `error` over the probes is under ``tolerance``."""
        exact = self.log_probs(probes, self.points).sum(0)
        while 1 < len(self._few) < len(self.points) and (self.total(probes) - exact).std() > tolerance:
            self._halvings += 1
            self._compress()

    def _of_gaussian(self, population: Gaussian, points: Tensor, fine: bool) -> Tensor:
        ln1pz, error, threshold, blur = points[..., None].unbind(1)
        mean, covariance = population.moments()

        def given_redshift(i: int, j: int) -> tuple[Tensor, Tensor]:
            """The mean of component i, and its covariance with j."""
            if not self._evolves:
                return mean[:, i], covariance[:, i, j]
            gain = covariance[:, i, -1] / (covariance[:, -1, -1] + error**2)
            return mean[:, i] + gain * (ln1pz - mean[:, -1]), covariance[:, i, j] - gain * covariance[
                :, j, -1
            ]

        centre, variance = given_redshift(self._selected, self._selected)
        if self._function is None:
            return torch.special.log_ndtr((centre - threshold) * (variance + blur**2).rsqrt())
        ln_mass, mass_variance = given_redshift(self._mass, self._mass)
        shared = given_redshift(self._selected, self._mass)[1]
        slope = (shared / mass_variance).clamp(min=_LOWEST_SLOPE)
        width = (variance - shared**2 / mass_variance + blur**2).sqrt() / slope
        angles = (_FINE_ANGLES if fine else _ANGLES).to(self._device)
        width = width.clamp(min=_SMALLEST_WIDTH / (40 if fine else 1))
        distance = 3 * angles.sinh()
        offset = torch.addcmul(((threshold - centre) / slope)[..., None], width[..., None], distance)
        terms = self._function.log_factor(ln_mass[..., None] + offset, ln1pz[..., None])
        terms = terms + (
            torch.special.log_ndtr(distance) + (3 * (angles[1] - angles[0]) * angles.cosh()).log()
        )
        terms = torch.addcmul(terms, offset * offset, -0.5 / mass_variance[..., None])
        value = terms.logsumexp(-1) + width.log() - (2 * math.pi * mass_variance).log() / 2
        return value.where((slope > _LOWEST_SLOPE) & (width < _LARGEST_WIDTH), -_RAREST)

    def log_probs(self, populations: Populations, points: Tensor, fine: bool = False) -> Tensor:
        """At rows of ``points``, (n, S)."""
        here = populations.to(self._device)
        stacked = here.stacked()[0]
        cost = len(stacked.mean[0]) * (len(_ANGLES) if self._function else 1)
        return in_chunks(
            lambda rows: here.mix(self._of_gaussian(stacked, points[rows], fine)).clamp(min=_RAREST),
            len(points),
            cost,
            self._device,
        )

    def total(self, populations: Populations) -> Tensor:
        """The sum over clusters, (S,)."""
        return self._weights @ self.log_probs(populations, self._few)

    def error(self, populations: Populations) -> Tensor:
        """Of `total`, (S,): from its few points and, under a mass function, its nodes in mass."""
        nodes = self._weights @ self.log_probs(populations, self._few, fine=True)
        return 2 * self.total(populations) - nodes - self.log_probs(populations, self.points).sum(0)


class ClosedTerms:
    """The terms of the log-likelihood that need no quadrature over a cluster: redshifts and selection."""

    def __init__(self, likelihood: ShearLikelihood) -> None:
        self._known, self._count = likelihood.known, len(likelihood)
        # A Gaussian's log density is quadratic, so points with the sample's two moments stand for it.
        self._points = list(sigma_points(torch.cat(self._known, 1).cpu()).T[..., None]) if self._known else []
        self.selection = None if likelihood.observables.selected is None else Selection(likelihood)

    def log_prob(self, populations: Populations) -> Tensor | float:
        """Summed over the clusters, (S,), on the CPU."""
        value: Tensor | float = 0.0
        if self._points:
            value = self._count * populations.whole[0].tail(len(self._points)).log_prob(self._points).mean(0)
        return value - self.selection.total(populations).cpu() if self.selection else value

    def of_clusters(self, populations: Populations, rows: slice) -> Tensor | float:
        """(n, S), for populations on the clusters' device."""
        value: Tensor | float = 0.0
        if self._known:
            value = populations.whole[0].tail(len(self._known)).log_prob([x[rows] for x in self._known])
        if self.selection:
            value = value - self.selection.log_probs(populations, self.selection.points[rows])
        return value
