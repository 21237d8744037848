"""A cluster's integral as a series about a reference population: one matrix product for all draws.

Let u be a cluster's components, whitened by the reference population, and He_a(u) the products of
Hermite polynomials. A nearby population is the reference times sum_a c_a He_a(u), where c_a are the
Taylor coefficients of exp(m . t + t . (C - I) . t / 2) for its mean m and covariance C in u. So

    Z(population) / Z(reference) = sum_a c_a <He_a(u)>,

with the average over the cluster's posterior under the reference. Those averages are found once, by
quadrature. The terms shrink with the change in what the data can tell apart, which is of order
1/sqrt(N) within the posterior. Unlike reweighted nodes, the series therefore survives a population
much narrower than the reference. The size of its last terms measures its error.

Z is linear in the likelihood and in the parts of a mixture. So each term of a polynomial in the shared
parameters, and each part, only adds a block of terms. One order in the former counts as two degrees.

A selected sample fixes the population only where its clusters are. Both populations are then multiplied
by one Gaussian ``focus`` on that region, which leaves their ratio as it was and makes its series short.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyhier.model import hermite
from pyhier.model.chunks import each_chunk
from pyhier.model.design import Design, powers
from pyhier.model.gaussian import Gaussian, Site
from pyhier.model.likelihood import ShearLikelihood
from pyhier.model.population import Populations
from pyhier.model.rules import Rule, rule
from pyhier.model.sites import place_nodes

_LOWEST = 1e-6 - 1  # far outside the posterior a truncated series can turn negative


class _Block(NamedTuple):
    """The terms of one order in the shared parameters."""

    rows: slice  # of the design's terms
    degree: int
    size: int  # how many of the Hermite terms go with each


def _standard(gaussian: Gaussian, frame: Gaussian) -> tuple[Tensor, Tensor]:
    """m, (n, ...), and C - I, (n, n, ...), in a frame."""
    relative = gaussian.relative_to(frame)
    mean, n = torch.stack(torch.broadcast_tensors(*relative.mean)), len(relative.mean)
    root = relative._replace(mean=[row[0] for row in relative.root]).dense()[1]
    excess = (root[..., None, :] * root[..., None, :, :]).sum(-1) - torch.eye(
        n, dtype=root.dtype, device=root.device
    )
    excess = excess.movedim((-2, -1), (0, 1))
    return mean, excess.view(n, n, *[1] * (mean.ndim + 1 - excess.ndim), *excess.shape[2:])


class Series:
    """The expansion of one degree about one reference population, whose last ``known`` parts are measured."""

    def __init__(
        self, reference: Populations, known: int, degree: int, design: Design, focus: Site | None = None
    ) -> None:
        self.reference, self.known, self.degree, self.design = reference, known, degree, design
        self.focus = focus
        self._frames = [self._focused(part) for part in reference.parts]
        every = powers(n := len(reference.parts[0].mean), degree)
        self._used = (every[:, : n - known].any(1) | ~every.any(1) | bool(focus)).nonzero()[:, 0]
        self._powers, self._blocks = every[self._used], []
        self._places: Tensor | None = None  # of each term, among those of the observables and of the rest
        degrees, orders, last = self._powers.sum(1), design.orders, []
        for order in range(design.order + 1):
            rows, own = slice(int((orders < order).sum()), int((orders <= order).sum())), degree - 2 * order
            self._blocks.append(_Block(rows, own, int((degrees <= own).sum())))
            is_last = (degrees[degrees <= own] >= own - 1) | (0 < order == design.order)
            last.append(is_last.repeat(rows.stop - rows.start))
        flags = torch.cat(last).repeat(len(reference.parts))
        self.size, self.last_terms = len(flags), slice(int((~flags).sum()), None)
        # The last terms go to the end. Those of one Gaussian with no shared parameters are there already.
        self._order = flags.long().argsort(stable=True) if len(flags) > len(degrees) else slice(None)

    def _focused(self, gaussian: Gaussian) -> tuple[Gaussian, Tensor | None]:
        """Its product with the focus, and the log of that product's integral."""
        if self.focus is None:
            return gaussian, None
        (product, log_integral), shape = gaussian.times(self.focus), gaussian.mean[0].shape
        return product.map(lambda entry: entry.reshape(shape)), log_integral.reshape(shape)

    def _taylor(self, populations: Gaussian, part: int) -> Tensor:
        """c_a, (S, terms). Measured components keep the reference's distribution: see `ClosedTerms`."""
        reference, (frame, before) = self.reference.parts[part], self._frames[part]
        d = len(reference.mean) - self.known
        mean = populations.given(reference.mean[d:]).mean + reference.mean[d:]
        slopes = [  # the change in the conditional mean for each unit of whitened measurement
            populations.given([m + unit for m, unit in zip(reference.mean[d:], column, strict=True)]).mean
            for column in (reference.tail(self.known).dense()[1].T if self.known else ())
        ]
        root = [populations.root[i][: d - i] + [slope[i] - mean[i] for slope in slopes] for i in range(d)]
        focused, after = self._focused(Gaussian(mean, root + reference.root[d:]))
        terms = hermite.taylor(*_standard(focused, frame), self.degree)[self._used]
        return (terms if before is None or after is None else terms * (after - before).exp()).T

    def coefficients(self, populations: Populations) -> Tensor:
        """Those of Z / Z(reference) - 1 for S populations, (groups, S, size), in float64."""
        shared, blocks = self.design.terms(populations.local) if self.design.order else None, []
        for k, part in enumerate(populations.parts):
            c = self._taylor(part, k)
            if populations.log_weights:
                c = c * (populations.log_weights[k] - self.reference.log_weights[k]).exp()[:, None]
            blocks.append(
                torch.cat([c[:, :1] - 1, c[:, 1:]], 1).expand(1 if shared is None else len(shared), -1, -1)
            )
            if shared is not None:
                blocks += [
                    (shared[..., rows, None] * c[:, None, :size]).flatten(2)
                    for rows, _, size in self._blocks[1:]
                ]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 2)[..., self._order]

    def _contract(self, weights: Tensor, u: list[Tensor], observed: Tensor | None) -> list[Tensor]:
        """Sums over the nodes of weights (n, J, K) times each term: for each block, (n, its J, its size)."""
        d, width = len(u), self.degree + 1
        k = self._powers.shape[1] - self.known - d
        if observed is None and len(self._blocks) == 1:  # the products need never be formed
            left = hermite.line(u[0], self.degree, weights[:, 0])
            for middle in u[1:-1]:
                left = (left[:, None] * hermite.line(middle, self.degree)).flatten(0, 1)
            table = left.transpose(0, 1) @ hermite.line(u[-1], self.degree).permute(1, 2, 0)
            return [
                table.flatten(1)[:, None, sum(self._powers[:, j] * width ** (d - 1 - j) for j in range(d))]
            ]
        if self._places is None:
            parts = self._powers[:, :k], self._powers[:, k : k + d]
            self._places = torch.stack([hermite.positions(part, self.degree) for part in parts])
        lines = (hermite.line(x, self.degree)[a] for x, a in zip(u, powers(d, self.degree).T, strict=True))
        right, tables = math.prod(lines, start=u[0].new_ones(())).permute(1, 2, 0), []
        for rows, degree, size in self._blocks:
            first, second = self._places[:, :size]
            left, columns = weights[:, rows, None], math.comb(degree + d, d)
            if observed is not None:
                left = left * observed[: math.comb(degree + k, k)].transpose(0, 1)[:, None]
            table = (left.flatten(1, 2) @ right[..., :columns]).view(*left.shape[:2], -1)
            tables.append(table[..., first * columns + second])
        return tables

    def _averages(
        self, part: ShearLikelihood, site: Site, reference: Gaussian, axes: Gaussian, nodes: Rule
    ) -> tuple[Tensor, Tensor]:
        """Under one Gaussian, for polynomials in the units of ``axes``."""
        dtype, d, k = part.dtype, part.dimensions, len(part.observables.names)
        joint, evidence = part.condition(reference)
        frame, x, log_share = place_nodes(joint.tail(d), site, nodes, dtype)
        x = [value[:, 0] for value in x]
        log_share = log_share + part.log_factors(x, self.design.points)
        log_integral = log_share[:, :1].logsumexp(-1, keepdim=True)
        weights = (log_share - log_integral).clamp(max=15).exp()
        if self.design.order:
            weights = self.design.to_terms.to(part.device, dtype) @ weights
        unseen = axes.given(part.known)
        u = (
            frame.relative_to(unseen.tail(d))
            .map(lambda entry: entry.to(dtype))
            .points(list(nodes.nodes.to(dtype)))
        )
        observed = None
        if k:  # given a point, the observables are Gaussian, and their polynomials have closed averages
            x = frame.points(list(nodes.nodes))
            mean, excess = _standard(joint.given(x), unseen.given(x))
            observed = hermite.expected(mean.to(dtype), excess.to(dtype), self.degree)
        tables = self._contract(weights, u, observed)
        for j, value in enumerate(axes.tail(self.known).whiten(part.known)):
            factor = hermite.line(value[:, 0].to(dtype), self.degree).T[:, None, self._powers[:, k + d + j]]
            tables = [table * factor[..., : table.shape[2]] for table in tables]
        return torch.cat([table.flatten(1) for table in tables], 1), (log_integral[:, 0] + evidence).double()

    def averages(self, likelihood: ShearLikelihood, site: Site, level: int) -> tuple[Tensor, Tensor]:
        """Each term's average for each cluster, (N, size), and its log integral under the reference."""
        device, d, k = likelihood.device, likelihood.dimensions, len(likelihood.observables.names)
        nodes, reference = rule(level, d, device), self.reference.to(device)
        axes = (frame.map(lambda entry: entry.to(device)) for frame, _ in self._frames)
        pairs = list(zip(reference.parts, axes, strict=True))
        averages = torch.empty(len(likelihood), self.size, dtype=likelihood.dtype, device=device)

        def work(rows: slice) -> Tensor:
            part, own = likelihood.select(rows).at_level(level), site.select(rows)
            blocks, logs = zip(*(self._averages(part, own, *pair, nodes) for pair in pairs), strict=True)
            log_integral = logs[0]
            if reference.log_weights:
                log_parts = torch.cat(logs, 1) + torch.stack(reference.log_weights)
                shares, log_integral = (
                    log_parts.softmax(1).to(part.dtype),
                    log_parts.logsumexp(1, keepdim=True),
                )
                blocks = (torch.cat([block * shares[:, [i]] for i, block in enumerate(blocks)], 1),)
            averages[rows] = blocks[0][:, self._order]
            return log_integral[:, 0]

        plain = 2 * (self.degree + 1) ** (d - 2)
        cost = nodes.size * (
            plain
            if not k and not self.design.order
            else max(math.comb(self.degree + max(k, d), max(k, d)) // 4, plain)
        )
        return averages, torch.cat(list(each_chunk(work, len(likelihood), cost, device)))


def contract(averages: Tensor, group: Tensor, coefficients: Tensor) -> Tensor:
    """Each cluster's averages, (N, size), times its own survey's coefficients, (groups, S, size): (N, S)."""
    if len(coefficients) == 1:
        return averages @ coefficients[0].T
    result = averages.new_zeros(len(averages), coefficients.shape[1])
    for g, own in enumerate(coefficients):
        rows = (group == g).nonzero()[:, 0]
        result[rows] = averages[rows] @ own.T
    return result


def grams(averages: Tensor, group: Tensor, groups: int) -> Tensor:
    """The sum of each survey's outer products of averages, (groups, size, size), on the CPU."""
    each = [averages] if groups == 1 else [averages[group == g] for g in range(groups)]
    return torch.stack([rows.T @ rows for rows in each]).double().cpu()


def log_ratio(averages: Tensor, group: Tensor, coefficients: Tensor) -> Tensor:
    """ln Z(population) - ln Z(reference), (N, S)."""
    return contract(averages, group, coefficients).clamp(min=_LOWEST).log1p()
