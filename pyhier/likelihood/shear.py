"""The likelihood of each cluster's shear profile (eq. 11), at any number of haloes.

    ln L_i(halo) = ln sum_d p(d) exp(-chi^2(halo, d) / 2),

over the offsets d of the centre, if the model has any. Where redshifts are uncertain, the distances, the
critical density, D_ls/D_s and any radius that was measured as an angle all move with the halo's redshift.
Where only moments of D_ls/D_s are known, they move as those of one source plane with the same mean.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhier.lensing import nfw
from pyhier.lensing.profiles import NFW, Profile, profile_from
from pyhier.likelihood import forward, offsets
from pyhier.likelihood.bins import Bins, BinStore, with_noise
from pyhier.likelihood.effects import effects_from
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.geometry import Geometry, Lens
from pyhier.likelihood.lens_model import LensModel, on_nuisance_grid
from pyhier.likelihood.nuisance import NuisanceParameters
from pyhier.runtime.chunks import in_chunks
from pyhier.runtime.compiling import Compiled
from pyhier.specification import Specification

if TYPE_CHECKING:
    from pyhier.catalog import Catalog

_NFW = NFW()  # made here, because torch.compile cannot trace the making of one


def _centred_nfw(expansion: Tensor, ln_mass: Tensor, ln_size: Tensor, *fields: Tensor) -> tuple[Tensor, ...]:
    """The forward model for centred NFW haloes with independent errors, as a function that compiles.

    Returning the signal too makes the compiler store it, where it would work it out again for each halo.
    """
    lens, bins = Lens(*fields[:5]), Bins(*fields[5:], None, None, None)  # type: ignore[call-arg]
    signal = forward.signal(_NFW, Haloes(ln_mass, ln_size), lens, bins, expansion)
    return forward.log_likelihood(forward.reduced_shear(signal, bins.ring_weight), bins), *signal


_COMPILED = Compiled(_centred_nfw, "..", "MRn", ".Rn", *[".Rn"] * 5, ".Bn", ".Bn", *["Bn"] * 4)


class _Catalogue(NamedTuple):
    """What is stored of all N clusters. Each field of shape (N,) is in float64."""

    bins: BinStore
    lens: Lens
    z: Tensor
    survey: Tensor  # each cluster's group of nuisance parameters
    known_offset: Tensor | None  # in Mpc; NaN where it is not known
    phase: Tensor  # of its grid of offsets, between 0 and 1
    widths: tuple[int, ...]  # each profile is padded to the first of these that holds it


@dataclass(frozen=True)
class ShearLikelihood:
    """ln L of n clusters, up to a constant for each. Haloes come in blocks of shape (M, R, n)."""

    catalogue: _Catalogue
    rows: Tensor  # (n,), in the catalogue. A cluster may be there many times
    nuisance_values: Tensor  # (size, n): those that act on each cluster's profile
    nuisance: NuisanceParameters
    profile: Profile
    geometry: Geometry
    level: int = 3  # of the grid of unknown offsets
    compiled: bool = False

    @classmethod
    def from_catalog(
        cls, catalog: "Catalog", specification: Specification, device: torch.device | str = "cpu"
    ) -> "ShearLikelihood":
        """In float64, with the nuisance parameters at their priors' means."""
        nuisance = NuisanceParameters(effects_from(specification.effects), catalog.surveys)
        data = with_noise(catalog, specification.cosmology, nuisance.effects)
        geometry = Geometry.of(specification, data.radius_kind, device)
        z = torch.tensor(data.z_lens, device=device)
        lens = geometry.lens_at(z.log1p())

        # An offset lens needs more rings for its cusp. Over unknown offsets most of that error cancels.
        further_rings = 4 if data.offset_mpc is not None else int(bool(nuisance.acting("offset_density")))
        averaged = specification.model.average_bins
        bins = BinStore.of(data, catalog.used, lens, further_rings if averaged else None, device)
        survey = catalog.survey_index if nuisance.by_survey else 0 * data.z_lens
        phase = (1e4 * (data.z_lens + data.shear.sum(1)) % 1).clip(0.01)  # set by the cluster's own data
        catalogue = _Catalogue(
            bins,
            lens,
            z,
            survey=torch.tensor(survey, device=device).long(),
            known_offset=None if data.offset_mpc is None else torch.tensor(data.offset_mpc, device=device),
            phase=torch.tensor(phase, device=device),
            widths=_widths(bins.length),
        )
        rows, profile = torch.arange(len(z), device=device), profile_from(specification.model.profile)
        likelihood = cls(catalogue, rows, z.new_zeros(0, len(z)), nuisance, profile, geometry)
        return likelihood.at(nuisance.on_profiles(nuisance.prior_means()))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def device(self) -> torch.device:
        return self.rows.device

    @property
    def dtype(self) -> torch.dtype:
        return self.catalogue.bins.flat.shear.dtype

    @property
    def survey(self) -> Tensor:
        """Each cluster's group of nuisance parameters, (n,)."""
        return self.catalogue.survey[self.rows]

    @property
    def bin_counts(self) -> Tensor:
        return self.catalogue.bins.length[self.rows]

    @property
    def unknown_offsets(self) -> bool:
        """Whether the likelihood is a mixture over offsets of the centre."""
        return bool(self.nuisance.acting("offset_density"))

    @property
    def offset_count(self) -> int:
        """D: how many centres each halo is tried at."""
        grid = offsets.OffsetGrid.of(self.nuisance.effects, self.level)
        return 1 + max(grid.size, self.catalogue.known_offset is not None)

    @property
    def rings_per_bin(self) -> int:
        """On how many rings, over all offsets, a halo's shear is found for each bin."""
        return len(self.catalogue.bins.flat.ln_radius) * self.offset_count

    def select(self, index: Tensor | slice) -> "ShearLikelihood":
        return replace(self, rows=self.rows[index], nuisance_values=self.nuisance_values[:, index])

    def to(self, dtype: torch.dtype) -> "ShearLikelihood":
        return replace(self, catalogue=self.catalogue._replace(bins=self.catalogue.bins.to(dtype)))

    def at(self, vectors: Tensor) -> "ShearLikelihood":
        """At other nuisance parameters, (size, groups, 1), or at a draw for each cluster, (..., n)."""
        vectors = vectors.to(self.device).expand(-1, -1, len(self))
        own = vectors.gather(1, self.survey.expand(len(vectors), 1, -1))[:, 0]
        return replace(self, nuisance_values=own)

    def at_level(self, level: int) -> "ShearLikelihood":
        return replace(self, level=level)

    def bins(self) -> Bins:
        """The measurements, padded to the longest of these clusters' profiles."""
        widths = self.catalogue.widths
        return self.catalogue.bins.gather(self.rows, widths[0] if len(widths) == 1 else self._longest())

    def _longest(self) -> int:
        return max(int(self.bin_counts.max()), 1)

    def in_chunks(self, work: Callable[[Tensor | slice], Tensor], cost: int) -> Tensor:
        """``work`` on chunks of clusters with similar numbers of bins, joined along the last axis.

        ``cost`` is how many values the work holds at once for each bin.
        """
        widths = self.catalogue.widths
        if len(widths) == 1:
            return in_chunks(work, len(self), cost * widths[0], self.device, -1)
        kind = torch.bucketize(self.bin_counts, self.rows.new_tensor(widths))
        groups = {widths[k]: (kind == k).nonzero()[:, 0] for k in kind.unique().tolist()}
        results = [
            in_chunks(lambda rows, index=index: work(index[rows]), len(index), cost * width, self.device, -1)  # type: ignore[misc]
            for width, index in groups.items()
        ]
        return torch.cat(results, -1)[..., torch.cat(list(groups.values())).argsort()]

    def _map(self, work: Callable[["ShearLikelihood", Haloes], Tensor], haloes: Haloes, cost: int) -> Tensor:
        return self.in_chunks(lambda index: work(self.select(index), _select(haloes, index)), cost)

    def _lens(self, haloes: Haloes) -> Lens:
        """At the haloes' redshifts: each field is (1, R, n) if those vary, and otherwise (1, 1, n)."""
        stated = Lens(*(field[self.rows][None, None] for field in self.catalogue.lens))
        lens = stated if haloes.ln1pz is None else self.geometry.lens_at(haloes.ln1pz)
        lens = lens._replace(ln_stretch=lens.ln_stretch - stated.ln_stretch)
        return Lens(*(field.to(self.dtype) for field in lens))

    def _of_effects(self, method: str, vectors: Tensor, *arguments: Tensor) -> list[Tensor]:
        """One method of each effect that has it, at J values of the nuisance parameters, (size, J, n)."""
        return [
            getattr(effect, method)(*arguments, self.nuisance.for_profiles(effect, vectors, self.survey))
            for effect in self.nuisance.acting(method)
        ]

    def _factors(self, bins: Bins, vectors: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The effects' efficiency on each ring, (J, Q, B, n), and their response in each bin, (J, B, n)."""
        if not self.nuisance.acting("efficiency", "response"):
            return None, None
        radius, z = bins.ln_radius.exp().flatten(0, 1)[None], self.catalogue.z[self.rows].to(self.dtype)
        ones = radius.new_ones(vectors.shape[1], *radius.shape[1:])

        def product(method: str) -> Tensor | None:
            factors = self._of_effects(method, vectors.to(self.dtype), radius, z[None, None])
            return math.prod(factors, start=ones).unflatten(1, bins.ln_radius.shape[:2]) if factors else None

        response = product("response")
        return product("efficiency"), None if response is None else 1 / (bins.ring_weight / response).sum(1)

    def _model(self, haloes: Haloes, vectors: Tensor | None = None) -> LensModel:
        vectors = self.nuisance_values[:, None] if vectors is None else vectors
        bins, lens = self.bins(), self._lens(haloes)
        haloes = Haloes(haloes.ln_mass.to(self.dtype), haloes.ln_size.to(self.dtype))

        distances, weights = vectors.new_zeros(0, len(self)), vectors.new_ones(1, 1, len(self))
        if self.unknown_offsets:
            grid, phase = (
                offsets.OffsetGrid.of(self.nuisance.effects, self.level),
                self.catalogue.phase[self.rows],
            )
            distances, weights = grid.nodes(
                phase, lambda d: reduce(torch.add, self._of_effects("offset_density", vectors, d))
            )
        if self.catalogue.known_offset is not None:
            distances, weights = offsets.with_known(
                self.catalogue.known_offset[self.rows], distances, weights
            )
        shapes = None
        if len(distances):
            ln_offset, ln_scale = distances.log().to(self.dtype), forward.ln_scale_radius(haloes, lens)
            shapes = offsets.shapes(self.profile, bins, ln_offset, ln_scale, lens.ln_stretch)

        signal = forward.signal(
            self.profile, haloes, lens, bins, nfw.expansion(self.dtype, self.device), shapes
        )
        return LensModel(signal, bins, *self._factors(bins, vectors), weights.to(self.dtype))

    def _can_fuse(self, haloes: Haloes) -> bool:
        flat = self.catalogue.bins.flat
        plain = (
            isinstance(self.profile, NFW)
            and self.offset_count == 1
            and not self.nuisance.acting("efficiency")
        )
        plain = plain and flat.critical is None and flat.whitening is None
        needs_gradient = any(x.requires_grad for x in (*haloes[:2], self.nuisance_values))
        return self.compiled and plain and not needs_gradient and min(haloes.ln_size.shape[1], len(self)) > 1

    def _log_prob(self, haloes: Haloes) -> Tensor:
        if self._can_fuse(haloes):
            bins = self.bins()
            response = self._factors(bins, self.nuisance_values[:, None])[1]
            bins = bins if response is None else bins._replace(ring_weight=bins.ring_weight * response[0])
            latents = (field.to(self.dtype) for field in haloes[:2])
            return _COMPILED(
                nfw.expansion(self.dtype, self.device), *latents, *self._lens(haloes), *bins[:6]
            )[0][0]
        model = self._model(haloes)
        if self.offset_count == 1:
            return forward.log_likelihood(model.reduced_shear(), model.bins)[0]
        return model.log_terms(model.reduced_shear()).logsumexp(0)

    def log_prob(self, haloes: Haloes) -> Tensor:
        """ln L, (M, R, n)."""
        shape, haloes = _in_blocks(haloes, len(self))
        # Compiled code stores nothing for each halo and bin together.
        cost = (
            2 * haloes.ln_size.shape[1]
            if self._can_fuse(haloes)
            else math.prod(shape[:2]) * self.offset_count
        )
        return self._map(ShearLikelihood._log_prob, haloes, cost).nan_to_num(-torch.inf).reshape(shape)

    def log_prob_and_centred(self, haloes: Haloes) -> Tensor:
        """ln L, and the log probability that the halo is centred, given the data: (2, M, R, n)."""

        def work(part: ShearLikelihood, haloes: Haloes) -> Tensor:
            model = part._model(haloes)
            terms = model.log_terms(model.reduced_shear())
            whole = terms.logsumexp(0)
            return torch.stack([whole, terms[0] - whole])

        shape, haloes = _in_blocks(haloes, len(self))
        cost = math.prod(shape[:2]) * self.offset_count
        return self._map(work, haloes, cost).nan_to_num(-torch.inf).reshape(2, *shape)

    def log_probs(self, haloes: Haloes, vectors: Tensor) -> Tensor:
        """ln L at J nearby values of the nuisance parameters, (size, groups, J): (J, M, R, n)."""
        if vectors.shape[2] == 1:
            return self.at(vectors).log_prob(haloes)[None]
        vectors = vectors.to(self.device)

        def work(part: ShearLikelihood, haloes: Haloes) -> Tensor:
            return on_nuisance_grid(part._model(haloes, vectors[:, part.survey].mT), vectors.shape[2])

        shape, haloes = _in_blocks(haloes, len(self))
        cost = math.prod(shape[:2]) * self.offset_count
        return self._map(work, haloes, cost).nan_to_num(-torch.inf).reshape(-1, *shape)

    def predict(self, haloes: Haloes, quantile: Tensor | float = 0.5) -> Tensor:
        """The model's reduced shear, (B, M, R, n), at a ``quantile`` of any offset's posterior."""
        shape, haloes = _in_blocks(haloes, len(self))
        model = self._model(haloes)
        shear = model.reduced_shear()
        if self.offset_count > 1:
            below = model.log_terms(shear).softmax(0).cumsum(0)[:-1].reshape(-1, *shape)
            chosen = (below < quantile).sum(0).view(shear.shape[2:])
            shear = shear.gather(1, chosen.expand(len(shear), 1, *chosen.shape))
        return shear.reshape(-1, *shape)

    def residuals(self, model: Tensor) -> Tensor:
        """A result of `predict` less the data, in units of the errors."""
        return forward.residuals(model[:, None], self.bins())[:, 0]

    def residuals_without_pole(self, haloes: Haloes) -> Tensor:
        """The `residuals` of a centred lens, multiplied through by 1 - kappa.

        They vanish at about the same place, but a search can cross the critical curve to get there.
        """
        shape, haloes = _in_blocks(haloes, len(self))
        bins, expansion = self.bins(), nfw.expansion(self.dtype, self.device)
        signal = forward.signal(self.profile, haloes, self._lens(haloes), bins, expansion)
        weight, data = bins.ring_weight[:, :, None, None, None], forward.by_bin(bins.shear)
        gamma, kappa = ((weight * term).sum(0) / signal.inverse_amplitude for term in signal[:2])
        return forward.whiten((gamma - data * (1 - kappa)) * (1 + data.abs()), bins).reshape(-1, *shape)

    def _of_bins(self, work: Callable[[Bins], Tensor]) -> Tensor:
        """A number for each cluster, (n,), from its bins."""
        return self.in_chunks(lambda index: work(self.select(index).bins()), 8)

    def signal_to_noise(self) -> Tensor:
        """sqrt(chi^2 of no lens, less its mean under noise alone), (n,)."""
        chi_square = self._of_bins(
            lambda bins: forward.whiten(forward.by_bin(bins.shear), bins).square().sum(0).flatten()
        )
        return (chi_square - self.bin_counts).clamp(min=0).sqrt()

    def largest_shear(self) -> Tensor:
        """The largest |g| that each cluster has measured, (n,)."""
        return self._of_bins(lambda bins: bins.shear.abs().amax(0))

    def log_normalisation(self) -> Tensor:
        """-ln det(covariance) / 2, (n,): the part of the constant that can differ between models."""

        def work(bins: Bins) -> Tensor:
            if bins.whitening is None:
                return bins.inverse_error.double().log().nan_to_num(neginf=0).sum(0)
            precision = bins.whitening.double().mT @ bins.whitening.double()
            padding = (precision.diagonal(0, 1, 2) == 0).diag_embed()
            return (precision + padding).logdet() / 2

        return self._of_bins(work)


def _widths(lengths: Tensor) -> tuple[int, ...]:
    """Numbers of bins to pad to, rising, such that padding at most doubles the work."""
    widths: list[int] = []
    lengths = lengths.clamp(min=1)
    while len(lengths):
        widths.insert(0, int(lengths.max()))
        if widths[0] <= 2 * float(lengths.double().mean()):
            break
        lengths = lengths[lengths <= widths[0] // 2]
    return tuple(widths)


def _select(haloes: Haloes, index: Tensor | slice) -> Haloes:
    """Those of some clusters."""
    return Haloes(*(x if x is None or x.shape[-1] == 1 else x[..., index] for x in haloes))  # type: ignore[arg-type]


def _in_blocks(haloes: Haloes, count: int) -> tuple[tuple[int, ...], Haloes]:
    """The haloes' full shape, and the haloes with masses (M, R, n) and the rest (1, R, n).

    If the scale radius or the redshift varies along the first axis, each halo is a block of its own.
    """
    fields = [field for field in haloes if field is not None]
    shape = np.broadcast_shapes((1, 1, count), *(field.shape for field in fields))
    if all(field.ndim < 3 or len(field) == 1 for field in fields[1:]):
        return shape, Haloes(fields[0].expand(shape), *(field.expand(1, *shape[1:]) for field in fields[1:]))
    return shape, Haloes(*(field.expand(shape).reshape(1, -1, count) for field in fields))
