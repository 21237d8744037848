"""The validated catalogue that every reader ends in."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from pyhier.catalog import plausibility
from pyhier.catalog.config import CatalogConfig
from pyhier.catalog.covariance import reordered, whiten
from pyhier.catalog.profiles import Profiles
from pyhier.catalog.sources import beta_moments
from pyhier.catalog.table import listing
from pyhier.catalog.units import parse_radius, parse_unit
from pyhier.errors import InputError
from pyhier.lensing.cosmology import Cosmology

_MEASURED = ("radius", "radius_min", "radius_max", "signal", "error", "cross", "cross_error", "boost")
_PER_BIN = (*_MEASURED, "z_source", "beta", "beta2", "nz_index")
AS_MEASURED = ("measured", "measured_err", "upper", "lower", "depth", "threshold")
_TEXT = ("radius_unit", "signal_unit")
_OPTIONAL_TEXT = ("observables", "surveys", "offset_unit")  # stored as JSON, and only if set

ARRAY_DIMS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("cluster_id", "z_lens", "z_lens_err"), ("cluster",)),
    **dict.fromkeys(_PER_BIN, ("cluster", "bin")),
    "covariance": ("cluster", "bin", "other_bin"),
    **dict.fromkeys(("nz_z", "nz_weight"), ("nz", "nz_point")),
    **dict.fromkeys(("observed", *AS_MEASURED), ("cluster", "observable")),
    "observed_covariance": ("cluster", "observable", "other_observable"),
    **dict.fromkeys(("survey_index", "offset"), ("cluster",)),
    **dict.fromkeys((*_TEXT, *_OPTIONAL_TEXT, "config", "notes"), ()),
}
"""The dimensions of everything that `Catalog.to_arrays` can return."""

_NUMERIC = [name for name, dims in ARRAY_DIMS.items() if dims and name != "cluster_id"]


def has_measurement(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """(N,) flags for the clusters with a value or a limit of any observable, from a catalogue's arrays."""
    given = [~np.isnan(arrays[name]) for name in ("observed", "measured", "upper", "lower") if name in arrays]
    return np.any(given, axis=(0, 2))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Catalog:
    """Shear profiles of N clusters, validated and independent of cosmology. See `read_catalog`.

    Arrays are read-only. Those over bins have shape (N, B): each cluster's bins come first, by
    increasing radius, and NaN fills the rest. A cluster that has an observable may have no bin.

    Attributes
    ----------
    ids
        Cluster ids as text, shortest first and then in alphabetical order.
    z_lens, z_lens_err
        Lens redshifts; an error of zero means exact.
    radius, radius_unit
        Radii, in arcmin or in Mpc with or without little h, proper or comoving.
    signal, error, signal_unit
        Tangential shear, whose unit is "", or DeltaSigma.
    observables, observed, observed_covariance
        The names of k further observables, their (N, k) natural logarithms, and the (N, k, k)
        covariance of those. A missing value is NaN, as are its row and column; an exact one has zeros.
        A limit, or a value that is not positive, has no logarithm and is NaN too.
    measured, measured_err
        The (N, k) values and errors in linear units, if any observable has limits, or noise that is not
        lognormal. A limit has an error and no value.
    upper, lower, depth, threshold
        (N, k) each, or none: the limit that a missing value lay below or above, a known factor on the true
        value, and the least value that would have put the cluster in the sample. NaN is none.
    surveys, survey_index
        Sorted names, and each cluster's place among them, or NaN.
    offset, offset_unit
        The known distance of the adopted centre from the true one, or NaN. The unit is as for radii.
    config
        The settings that the catalogue was read with.
    notes
        Sentences to show beside a result, such as the number of dropped bins.
    """

    ids: np.ndarray
    z_lens: np.ndarray
    z_lens_err: np.ndarray
    radius: np.ndarray
    radius_unit: str
    signal: np.ndarray
    error: np.ndarray
    signal_unit: str = ""
    radius_min: np.ndarray | None = None
    radius_max: np.ndarray | None = None
    cross: np.ndarray | None = None
    cross_error: np.ndarray | None = None
    boost: np.ndarray | None = None
    covariance: np.ndarray | None = None  # (N, B, B), before any correction for resampling
    z_source: np.ndarray | None = None
    beta: np.ndarray | None = None
    beta2: np.ndarray | None = None
    nz_index: np.ndarray | None = None  # each bin's row in the next two
    nz_z: np.ndarray | None = None  # (M, K), increasing
    nz_weight: np.ndarray | None = None  # (M, K), each row summing to one
    observables: tuple[str, ...] = ()
    observed: np.ndarray | None = None
    observed_covariance: np.ndarray | None = None
    measured: np.ndarray | None = None
    measured_err: np.ndarray | None = None
    upper: np.ndarray | None = None
    lower: np.ndarray | None = None
    depth: np.ndarray | None = None
    threshold: np.ndarray | None = None
    surveys: tuple[str, ...] = ()
    survey_index: np.ndarray | None = None
    offset: np.ndarray | None = None
    offset_unit: str = ""
    config: CatalogConfig = field(default_factory=CatalogConfig)
    notes: tuple[str, ...] = ()
    reading: tuple[str, ...] = ()  # which column was taken for what; not stored

    def __post_init__(self) -> None:
        for array in (self.ids, *self._arrays().values()):
            array.flags.writeable = False

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Catalog of {len(self):,} clusters, {self.n_bins:,} bins>"

    @property
    def used(self) -> np.ndarray:
        """(N, B) flags that tell bins from padding."""
        return ~np.isnan(self.radius)

    @property
    def has_profile(self) -> np.ndarray:
        """(N,) flags for the clusters with at least one bin."""
        return ~np.isnan(self.radius[:, 0])

    @property
    def has_observable(self) -> np.ndarray:
        """(N,) flags for the clusters with a value, of any sign, or a limit of at least one observable."""
        return has_measurement(self._arrays()) if self.observables else np.zeros(len(self), bool)

    @property
    def n_bins(self) -> int:
        """The number of bins of all clusters together."""
        return int(np.count_nonzero(self.used))

    @property
    def origin(self) -> str:
        """What messages call this catalogue."""
        return self.config.path or "the table"

    def column(self, field: str, observable: str) -> np.ndarray:
        """One of `AS_MEASURED` for one observable, (N,), with NaN for what the catalogue does not have."""
        assert self.observed is not None and self.observed_covariance is not None
        j, array = self.observables.index(observable), getattr(self, field)
        if array is not None:
            return array[:, j]
        value = np.exp(self.observed[:, j])
        derived = {"measured": value, "measured_err": value * np.sqrt(self.observed_covariance[:, j, j])}
        return derived.get(field, np.full(len(self), np.nan))

    def select(self, index: Any) -> "Catalog":
        """A copy of the clusters chosen by an integer, a slice, or an array of indices or flags."""
        rows = np.atleast_1d(np.arange(len(self))[index])
        arrays: dict[str, Any] = {
            name: array[rows] for name, array in self._arrays().items() if ARRAY_DIMS[name][0] == "cluster"
        }
        if self.nz_z is not None and self.nz_weight is not None:
            used = ~np.isnan(arrays["nz_index"])
            kept, arrays["nz_index"][used] = np.unique(
                arrays["nz_index"][used].astype(int), return_inverse=True
            )
            kept = kept if len(kept) else np.zeros(1, int)  # padding is evaluated with the first
            arrays.update(nz_z=self.nz_z[kept], nz_weight=self.nz_weight[kept])
        return replace(self, ids=self.ids[rows], **arrays)

    def widened(self, ids: np.ndarray, rows: np.ndarray) -> "Catalog":
        """A catalogue of the clusters `ids`, with these at `rows` and NaN for all others."""
        arrays: dict[str, Any] = {}
        for name, array in self._arrays().items():
            if ARRAY_DIMS[name][0] == "cluster":
                arrays[name] = np.full((len(ids), *array.shape[1:]), np.nan)
                arrays[name][rows] = array
        return replace(self, ids=ids, **arrays)

    def radius_mpc(self, cosmology: Cosmology) -> np.ndarray:
        """(N, B) proper radii in Mpc."""
        return self.radius * parse_unit(self.radius_unit).to_proper(self.z_lens, cosmology)[:, None]

    def offset_mpc(self, cosmology: Cosmology) -> np.ndarray | None:
        """(N,) proper centring offsets in Mpc, with NaN where unknown."""
        if self.offset is None:
            return None
        return self.offset * parse_unit(self.offset_unit).to_proper(self.z_lens, cosmology)

    def profiles(self, cosmology: Cosmology, extra_covariance: np.ndarray | None = None) -> Profiles:
        """The arrays that the likelihood needs, with units, sources, boost and errors applied.

        `extra_covariance` is an (N, B, B) covariance of ``Profiles.shear``, to add to that of the
        measurement. Its entries for padding are ignored.
        """
        padding = ~self.used
        beta, kappa_ratio = self.efficiency(cosmology)
        # Scaling the data and their errors by the boost is the same as dividing the model by it.
        to_shear = np.ones((len(self), 1)) if self.boost is None else self.boost
        if self.signal_unit:
            density = parse_unit(self.signal_unit).to_proper(self.z_lens, cosmology)
            # A catalogue is refused if it has a DeltaSigma without sources behind the lens.
            to_shear = to_shear * beta * (density / cosmology.critical_surface_density(self.z_lens))[:, None]
        if self.covariance is None and extra_covariance is None:
            whitening = np.where(padding, 0, 1 / (self.error * to_shear))
        else:
            noise = self.error if self.covariance is None else self.covariance
            whitening = whiten(noise, to_shear, extra_covariance, ~padding, self.config.resamples)
        unit = parse_unit(self.radius_unit)
        size = unit.to_proper(self.z_lens, cosmology)[:, None]
        radius, shear = self.radius * size, self.signal * to_shear
        filled = [(radius, 1.0), (beta, 0.5), (kappa_ratio, float(self.config.reduced))]
        edges = None
        if self.radius_min is not None and self.radius_max is not None:
            edges = np.stack([self.radius_min * size, self.radius_max * size], axis=-1)
            filled += [(edges[..., 0], 1.0), (edges[..., 1], 1.0)]
        # Padding repeats the outermost bin, where the model is as far as can be from its pole.
        last = np.count_nonzero(~padding, axis=1)[:, None] - 1
        for array, stand_in in filled:
            np.copyto(array, np.where(last < 0, stand_in, np.take_along_axis(array, last, 1)), where=padding)
        shear[padding] = 0
        kind: Any = "angle" if unit.kind == "angle" else "comoving" if unit.comoving else "proper"
        z, z_err, offset = self.z_lens.copy(), self.z_lens_err.copy(), self.offset_mpc(cosmology)
        return Profiles(z, z_err, radius, shear, whitening, beta, kappa_ratio, kind, edges, offset)

    def efficiency(self, cosmology: Cosmology) -> tuple[np.ndarray, np.ndarray]:
        """(N, B) arrays of <beta> and <beta^2> / <beta>^2; the second is zero for an unreduced signal."""
        square = None
        if self.z_source is not None:
            beta = cosmology.beta(self.z_lens[:, None], self.z_source)
        elif self.beta is not None:
            beta, square = self.beta.copy(), self.beta2
        elif self.nz_index is not None and self.nz_z is not None and self.nz_weight is not None:
            beta, square = beta_moments(self.z_lens, self.nz_index, self.nz_z, self.nz_weight, cosmology)
        else:  # a plain DeltaSigma does not depend on the sources
            beta = np.ones_like(self.radius)
        ratio = np.full_like(beta, float(self.config.reduced))
        if square is not None and self.config.reduced:
            np.divide(square, beta**2, out=ratio, where=beta > 1e-9)
        return beta, ratio

    def within(self, radius_min: str | None, radius_max: str | None, cosmology: Cosmology) -> "Catalog":
        """The bins whose radius lies in a range, ends included.

        A cluster left with none is dropped, unless it has an observable.

        Parameters
        ----------
        radius_min, radius_max
            Text such as "0.2 Mpc", "3 arcmin" or "0.5 Mpc/h comoving", or None for no limit.
        cosmology
            Converts between the unit of the limits and that of the catalogue.
        """
        if radius_min is None and radius_max is None:
            return self
        radius, keep = self.radius_mpc(cosmology), self.used
        for text, sign in (radius_min, 1), (radius_max, -1):
            if text is not None:
                limit = parse_radius(text).to_proper(self.z_lens, cosmology)[:, None]
                keep &= sign * (radius - limit) >= -1e-9 * limit  # a bin on the limit survives rounding
        span = f"the radial range ({radius_min or 'the centre'} to {radius_max or 'any radius'})"
        counts = np.count_nonzero(keep, axis=1)
        if not counts.any():
            raise InputError(
                f"{self.origin}: no bin lies in {span}. The radii run from {np.nanmin(self.radius):.3g} "
                f"to {np.nanmax(self.radius):.3g} {self.radius_unit}"
            )
        if counts.sum() == self.n_bins:
            return self
        notes = [f"Left out {self.n_bins - counts.sum():,} of {self.n_bins:,} bins, outside {span}."]
        stays = (counts > 0) | self.has_observable
        if not stays.all():
            notes.append(f"Left out the clusters with no bin in that range: {listing(self.ids[~stays], 5)}.")
        if (bare := stays & self.has_profile & (counts == 0)).any():
            notes.append(
                f"With no bin in that range, only observables are used for {listing(self.ids[bare], 5)}."
            )
        order = np.argsort(~keep, axis=1, kind="stable")[:, : counts.max()]
        kept, rows = np.take_along_axis(keep, order, 1), np.arange(len(self))[:, None]
        arrays: dict[str, Any] = {
            name: np.where(kept, array[rows, order], np.nan)
            for name, array in self._arrays().items()
            if name in _PER_BIN
        }
        if self.covariance is not None:
            arrays["covariance"] = reordered(self.covariance, order, kept)
        return replace(self, notes=(*self.notes, *notes), **arrays).select(stays)

    def prepared(self, cosmology: Cosmology, config: CatalogConfig) -> "Catalog":
        """The catalogue as a fit uses it: checked under `cosmology` and cut to the range in `config`."""
        self._check_intact()
        notes = plausibility.check_with_cosmology(self, cosmology, {*config.accept, *self.config.accept})
        checked = replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))
        return checked.within(config.min_radius, config.max_radius, cosmology)

    def _check_intact(self) -> None:
        """Refuse a catalogue that editing or selection has made invalid since it was read."""
        if not len(self):
            raise InputError("the catalogue has no clusters")
        if not self.has_profile.any():
            raise InputError("no cluster of the catalogue has a shear profile, and at least one must")
        usable = np.isfinite(self.signal) & (self.error > 0) & (self.radius > 0)
        sound = (usable == self.used).all(1) & (self.z_lens > 0) & (self.z_lens_err >= 0)
        if not sound.all():
            raise InputError(
                "these clusters have an impossible shear, error, radius or redshift: "
                + listing(self.ids[~sound], 5)
            )
        if "repeats" not in self.config.accept and len(set(self.ids.tolist())) < len(self):
            raise InputError(
                'a cluster is in the catalogue twice; if that is meant, read it with accept = ["repeats"]'
            )

    def fingerprint(self) -> str:
        """A hash of everything that a fit depends on, whatever file it came from."""
        settings = self.radius_unit, self.signal_unit, self.config.reduced, self.config.resamples
        digest = hashlib.sha256(repr(settings).encode())
        digest.update("\0".join(self.ids.tolist()).encode())
        digest.update("".join(name + text for name, text in self._optional_text().items()).encode())
        for name, array in self._arrays().items():
            digest.update(f"{name}{array.shape}".encode())
            canonical = np.where(np.isnan(array), np.inf, array)  # NaNs vary in their bits
            digest.update(np.ascontiguousarray(canonical).data)
        return digest.hexdigest()

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The catalogue as arrays of numbers and text, with the dimensions of `ARRAY_DIMS`."""
        text = {name: getattr(self, name) for name in _TEXT}
        text["signal_unit"] = self.signal_unit or "1"  # netCDF readers differ on an empty string
        text.update(
            config=msgspec.json.encode(self.config).decode(), notes=msgspec.json.encode(self.notes).decode()
        )
        text.update(self._optional_text())
        return {
            "cluster_id": self.ids,
            **self._arrays(),
            **{name: np.array(value) for name, value in text.items()},
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Catalog":
        """The inverse of `to_arrays`. The arrays are trusted, and not validated again."""

        def text(name: str) -> str:
            value = np.asarray(arrays[name]).item()
            return value.decode() if isinstance(value, bytes) else value

        stored: dict[str, Any] = {
            name: np.asarray(arrays[name], np.float64).view() for name in _NUMERIC if name in arrays
        }
        for name in filter(arrays.__contains__, _OPTIONAL_TEXT):
            stored[name] = msgspec.json.decode(text(name), type=str | tuple[str, ...])
        return cls(
            ids=np.asarray(arrays["cluster_id"]).astype(str),
            radius_unit=text("radius_unit"),
            signal_unit="" if text("signal_unit") == "1" else text("signal_unit"),
            config=msgspec.json.decode(text("config"), type=CatalogConfig),
            notes=tuple(msgspec.json.decode(text("notes"))),
            **stored,
        )

    def _optional_text(self) -> dict[str, str]:
        values = {name: getattr(self, name) for name in _OPTIONAL_TEXT}
        return {name: msgspec.json.encode(value).decode() for name, value in values.items() if value}

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in _NUMERIC if getattr(self, name) is not None}
