"""A catalogue's bins as tensors. They are stored end to end, so that a long profile pads no other."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhier.lensing.cosmology import Cosmology
from pyhier.likelihood import annuli
from pyhier.likelihood.effects import Effect
from pyhier.likelihood.geometry import Lens

if TYPE_CHECKING:
    from pyhier.catalog import Catalog
    from pyhier.catalog.profiles import Profiles

_CRITICAL_ERROR = 0.005  # the least error on 1 / g


class Bins(NamedTuple):
    """B bins of n clusters, each averaged over Q rings. A padded bin has no ``inverse_error``."""

    ln_radius: Tensor  # (Q, B, n), proper Mpc at the catalogue's redshift
    ring_weight: Tensor  # (Q, B, n)
    shear: Tensor  # (B, n), as measured
    inverse_error: Tensor  # (B, n); 1 under a full covariance
    source: Tensor  # (B, n), q in D_ls/D_s = sqrt(1 + k D^2) - q D, for a lens at distance D
    kappa_ratio: Tensor  # (B, n), <beta^2> / <beta>^2
    critical: Tensor | None  # (B, n), see `_critical_bins`; none if the catalogue has no such bin
    ln_edges: Tensor | None  # (2, B, n), if bins are annuli
    whitening: Tensor | None  # (n, B, B), W with W^T W = the inverse of a full covariance

    def map(self, function: Callable[[Tensor], Tensor]) -> "Bins":
        return Bins._make(None if field is None else function(field) for field in self)


class BinStore(NamedTuple):
    """The bins of all N clusters of a catalogue."""

    flat: Bins  # with one axis, of all the bins, in place of (B, n)
    start: Tensor  # (N,), of each cluster along that axis
    length: Tensor  # (N,)

    @classmethod
    def of(
        cls,
        data: "Profiles",
        used: np.ndarray,
        lens: Lens,
        further_rings: int | None,
        device: torch.device | str,
    ) -> "BinStore":
        """The ``used`` bins, in float64. If ``further_rings`` is None, annuli are not averaged over."""
        length = used.sum(1)
        kept = used.copy()
        kept[:, 0] = True  # a cluster with no profile keeps one padded bin
        stored = kept.sum(1)
        cosine, distance = (np.repeat(field.cpu().numpy(), stored) for field in (lens.cosine, lens.distance))
        shear, diagonal = data.shear[kept], data.whitening.ndim == 2
        inverse_error = data.whitening[kept] if diagonal else used[kept].astype(float)
        critical = _critical_bins(
            shear, inverse_error if diagonal else np.linalg.norm(data.whitening, axis=1)[kept]
        )

        radius, weight, ln_edges = data.radius_mpc[kept][None], np.ones((1, len(shear))), None
        if further_rings is not None and data.edges_mpc is not None:
            edges = data.edges_mpc[kept].T
            radius, weight = annuli.rings(edges, annuli.rings_needed(edges) + further_rings)
            ln_edges = np.log(np.maximum(edges, 1e-3 * edges[1]))  # a disc's inner edge is zero

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        flat = Bins(
            ln_radius=tensor(np.log(radius)),
            ring_weight=tensor(weight),
            shear=tensor(shear),
            inverse_error=tensor(inverse_error),
            source=tensor((cosine - data.beta[kept]) / distance),
            kappa_ratio=tensor(data.kappa_ratio[kept]),
            critical=tensor(critical) if critical.any() else None,
            ln_edges=None if ln_edges is None else tensor(ln_edges),
            whitening=None if diagonal else tensor(data.whitening),
        )
        return cls(flat, tensor(stored.cumsum() - stored), tensor(length))

    def to(self, dtype: torch.dtype) -> "BinStore":
        return self._replace(flat=self.flat.map(lambda field: field.to(dtype)))

    def gather(self, rows: Tensor, width: int) -> Bins:
        """The bins of some clusters, padded to one width with copies of each one's last."""
        place, length = torch.arange(width, device=rows.device)[:, None], self.length[rows]
        index = self.start[rows] + place.minimum((length - 1).clamp(min=0))

        bins = self.flat._replace(whitening=None).map(
            lambda field: field.index_select(-1, index.flatten()).unflatten(-1, index.shape)
        )
        whitening = None if self.flat.whitening is None else self.flat.whitening[rows, :width, :width]
        return bins._replace(inverse_error=bins.inverse_error * (place < length), whitening=whitening)


def with_noise(catalog: "Catalog", cosmology: Cosmology, effects: Sequence[Effect]) -> "Profiles":
    """The catalogue's profiles, with any noise that the effects add."""
    data = catalog.profiles(cosmology)
    noise = [matrix for effect in effects if (matrix := effect.covariance(data, cosmology)) is not None]
    return catalog.profiles(cosmology, sum(noise[1:], noise[0])) if noise else data


def _critical_bins(shear: np.ndarray, inverse_error: np.ndarray) -> np.ndarray:
    """For each bin on the critical curve, g times the share of its inverse error that is kept; else zero.

    Only a simulation has g = 200 +- 0.05. It would fix kappa to a part in 10^6, on a curve in (ln M, ln c)
    too thin for any rule or sampler. Such a bin is compared in 1 / g, which is the same to first order,
    with an error that fixes kappa to about 0.2%: far inside the cluster's own error bars.
    """
    critical = np.abs(shear) > 2
    g, inverse_error = shear[critical], inverse_error[critical]
    kept = 1 / (_CRITICAL_ERROR * g**2 * inverse_error)
    result = np.zeros_like(shear)
    result[critical] = np.where((kept < 1) & (np.abs(g) * inverse_error > 20), g * kept, 0)
    return result
