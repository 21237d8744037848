"""The highest peak of each cluster's posterior, by Gauss-Newton searches.

Nodes that are spread over the population can miss a precise profile's likelihood, which is a thin ridge. A
wild bin or a strong lens also makes false peaks, so clusters that fit badly are searched for more widely.
Everything here is in units of each cluster's prior.
"""

from dataclasses import replace

import torch
from torch import Tensor

from pyhier.likelihood.forward import Haloes
from pyhier.marginal.clusters import Clusters
from pyhier.population.gaussian import Gaussian, dot, identity, inverse_root

_LEVEL = 2  # of the grid of unknown offsets
_CLOSE = 0.1  # a search ends this many sd from its peak
_STRONG_SHEAR = 0.25  # a reduced shear that may mean the critical curve is near
_RESTARTS = ((32.0, 33.5, 34.5, 35.5, 36.5), (0.5, 1.4, 2.0, 2.6, 3.4))  # ln M and ln c, for strong lenses
_GRID = ((28.0, 38.0, 0.2), (2.0, 14.0, 0.2))  # ln M and ln size


def poor_fit(clusters: Clusters, chi_square: Tensor, sigmas: float) -> Tensor:
    """Flags for the clusters whose chi^2 is so many sd above their number of bins."""
    bins = clusters.shear.bin_counts
    return (chi_square > bins + sigmas * (2 * bins).sqrt()) & (bins > 0)


def _gauss_newton(clusters: Clusters, prior: Gaussian, u: Tensor, *, pole: bool, steps: int) -> Tensor:
    """The best point seen, as rows: its chi^2 with the prior's, u, and the root of its covariance.

    Steps may climb, to follow a curved ridge. They shorten from one to the next.
    """
    size, delta = len(u), 1e-6
    probes = delta * torch.eye(size + 1, dtype=u.dtype, device=u.device)[1:, :, None]
    best = torch.cat(
        [torch.full_like(u[:1], torch.inf), u, identity(size, u).flatten(0, 1).expand(-1, u.shape[1])]
    )
    active = torch.arange(u.shape[1], device=u.device)
    for step in range(steps):
        part, own, points = clusters.select(active), prior.select(active), u[:, None] + probes
        shear, haloes = part.shear, part.haloes(own.points(list(points[:, None])))
        misfit = shear.residuals(shear.predict(haloes)) if pole else shear.residuals_without_pole(haloes)
        rows = torch.cat([misfit[:, 0], points])
        residual, jacobian = rows[:, 0], (rows[:, 1:] - rows[:, :1]) / delta
        root = inverse_root((jacobian[:, :, None] * jacobian[:, None]).sum(0))
        found = torch.cat([residual.square().sum(0, keepdim=True), u, root.flatten(0, 1)])
        better = (found[0] < best[0, active]) & found.isfinite().all(0)
        best[:, active[better]] = found[:, better]

        pull = dot(root.transpose(0, 1), (jacobian * residual[:, None]).sum(0)).nan_to_num(0, 0, 0)
        move = -dot(root, pull).nan_to_num(0, 0, 0)
        length = dot(own.root, move).square().sum(0).sqrt()
        moving = pull.square().sum(0) > _CLOSE**2
        u, active = (u + move * (0.85**step / length).clamp(max=1))[:, moving], active[moving]
        if not len(active):
            break
    return best


def _search(clusters: Clusters, prior: Gaussian, start: Tensor, *, cross: bool) -> Tensor:
    """`_gauss_newton` from each start. To ``cross`` the critical curve, it begins without the pole."""

    def work(rows: Tensor | slice) -> Tensor:
        part, own = clusters.select(rows), prior.select(rows)
        near = _gauss_newton(part, own, start[:, rows], pole=not cross, steps=12)[1 : 1 + len(start)]
        return _gauss_newton(part, own, near, pole=True, steps=5)

    return clusters.shear.in_chunks(work, 8 * clusters.shear.rings_per_bin)


def _best_of_grid(clusters: Clusters, prior: Gaussian) -> Tensor:
    ln_mass, ln_size = (torch.arange(*axis, dtype=torch.float64, device=clusters.device) for axis in _GRID)

    def work(rows: Tensor | slice) -> Tensor:
        part, own = clusters.select(rows).at_level(0), prior.select(rows)
        x = [ln_mass[:, None, None], ln_size[:, None], *own.mean[2:]]
        u = own.whiten(x).flatten(1, 2)
        best = (part.log_factor(x).flatten(0, 1) - u.square().sum(0) / 2).argmax(0)
        return u.gather(1, best.expand(len(u), 1, -1))[:, 0]

    return clusters.shear.in_chunks(work, len(ln_mass) * len(ln_size) // 8)


def find_peaks(clusters: Clusters, prior: Gaussian) -> Gaussian:
    """The Gaussian that fits the peak of each cluster's posterior, `relative_to` its prior."""
    shear = replace(clusters.shear.to(torch.float64), compiled=False)  # too few to repay another compile
    as_given, clusters = clusters, replace(clusters, shear=shear).at_level(_LEVEL)
    size = len(prior.names)
    best = _search(clusters, prior, torch.zeros_like(prior.mean), cross=True)

    def try_again(index: Tensor, starts: Tensor, *, cross: bool) -> None:
        """From one or more starts for each of some clusters, (d, starts, n)."""
        copies = index.repeat(starts.shape[1])
        found = _search(clusters.select(copies), prior.select(copies), starts.flatten(1), cross=cross)
        found = torch.cat([best[:, None, index], found.unflatten(1, (-1, len(index)))], 1)
        best[:, index] = found.gather(1, found[0].argmin(0).expand(len(found), 1, -1))[:, 0]

    # A peak that fits badly may be a false one. A wild bin makes some, which a wide grid sees past.
    doubtful = poor_fit(clusters, best[0], 3).nonzero()[:, 0]
    if len(doubtful):
        part = clusters.select(doubtful)
        try_again(
            doubtful, _best_of_grid(as_given.select(doubtful), prior.select(doubtful))[:, None], cross=False
        )
        # A strong lens makes one for each wrong guess at which bins lie inside its critical curve.
        strong = doubtful[part.shear.largest_shear() > _STRONG_SHEAR]
        if len(strong):
            ln_mass, ln_c = torch.cartesian_prod(*map(best.new_tensor, _RESTARTS)).T[..., None]
            own = prior.select(strong)
            try_again(strong, own.whiten([*Haloes.of(ln_mass, ln_c)[:2], *own.mean[2:]]), cross=True)
    return Gaussian(prior.names, best[1 : 1 + size], best[1 + size :].unflatten(0, (size, size)))
