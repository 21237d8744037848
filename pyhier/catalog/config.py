"""The ``[catalog]`` table of a config: where the data are and what their columns mean."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from pyhier.catalog.limits import MAX_OBSERVABLES
from pyhier.config_files import CATALOG_FOLDER, read_settings, subtables
from pyhier.errors import InputError

CLUSTER_ID = "{cluster_id}"

Noise = Literal["lognormal", "normal", "poisson", "sz"]
Check = Literal[
    "radius", "amplitude", "sign", "errors", "cross_shear", "sources", "zeros", "repeats", "boost"
]


class TableConfig(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """How to read one table."""

    path: str | None = None
    table: str | int | None = None  # which one, in a file that holds several
    names: tuple[str, ...] | None = None  # of a text file's columns, where it has no usable header
    encoding: str | None = None  # of a text file that is not UTF-8
    columns: dict[str, str] = {}  # pyhier's name -> the file's
    units: dict[str, str] = {}
    missing: tuple[float, ...] = ()  # numbers that stand for "no value"


class NzConfig(TableConfig, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Source redshift distributions."""

    z: tuple[float, ...] | None = None  # the grid of an ``nz`` array column
    kind: Literal["counts", "density"] | None = None  # needed only where the grid is uneven


class CovarianceConfig(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Covariance between the bins of a cluster, in the square of the signal's unit."""

    path: str | None = None
    resamples: Annotated[int, Meta(ge=2)] | None = None


class DsigmaConfig(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """What dsigma's tables do not hold."""

    shape_noise: Annotated[float, Meta(gt=0)] | None = None  # of a source of weight 1
    bins: tuple[float, ...] | None = None  # edges, where the file has lost them


class CatalogConfig(TableConfig, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """How to read a catalogue. ``docs/data.md`` describes every key."""

    files: str | None = None  # in a folder, such as "shear_{cluster_id}.txt"
    constants: dict[str, float | str] = {}
    observables: tuple[str, ...] = ()  # further properties of a cluster, such as "T"
    noise: dict[str, Noise] = {}  # of observables; a whole config states it in [observables.NAME]
    reduced: bool = True  # whether the signal carries the factor 1 / (1 - kappa)
    min_radius: str | None = None
    max_radius: str | None = None
    accept: tuple[Check, ...] = ()
    clusters: TableConfig | None = None
    nz: NzConfig | None = None
    covariance: CovarianceConfig | None = None
    dsigma: DsigmaConfig | None = None

    def __post_init__(self) -> None:
        if len(self.observables) > MAX_OBSERVABLES:
            raise InputError(
                f"there are {len(self.observables)} observables, and the limit is {MAX_OBSERVABLES}"
            )

    @property
    def covariance_path(self) -> str | None:
        return self.covariance.path if self.covariance else None

    @property
    def resamples(self) -> int | None:
        """How many resamples the covariance was estimated from, or None if it is exact."""
        return self.covariance.resamples if self.covariance else None

    def noise_of(self, observable: str) -> Noise:
        return self.noise.get(observable, "lognormal")

    def with_observables(self, noise: Mapping[str, Noise]) -> "CatalogConfig":
        """The same config, which also reads the observables of the tables ``[observables.NAME]``.

        ``noise`` is that of each table, by name. An observable with an entry in ``self.noise`` is read too.
        """
        for name, kind in noise.items():
            if self.noise.get(name, kind) != kind:
                raise InputError(
                    f"{name} has {self.noise[name]} noise in [catalog], but {kind} noise in "
                    f"[observables.{name}]. State it only in the second"
                )
        stated = self.noise | dict(noise)
        further = [name for name in stated if name not in self.observables]
        not_lognormal = {name: kind for name, kind in stated.items() if kind != "lognormal"}
        return replace(self, observables=(*self.observables, *further), noise=not_lognormal)

    def resolved(self, base: Path) -> "CatalogConfig":
        """The same config, with paths that were relative to the folder `base` made absolute."""

        def anchored(part: Any) -> Any:
            if part is None or part.path is None or part.path.startswith(CATALOG_FOLDER):
                return part
            return replace(part, path=os.path.abspath(base / os.path.expanduser(part.path)))

        sides = {name: anchored(getattr(self, name)) for name in ("clusters", "nz", "covariance")}
        return replace(anchored(self), **sides)

    def side_path(self, path: str) -> Path:
        """Where a side file is, once ``{catalog}`` is replaced by the catalogue's folder."""
        if not path.startswith(CATALOG_FOLDER):
            return Path(path)
        if self.path is None:
            raise InputError(f"{path}: {CATALOG_FOLDER} needs a catalogue read from disk; give the full path")
        folder = self.path if os.path.isdir(self.path) else os.path.dirname(self.path)
        return Path(os.path.normpath(folder + path.removeprefix(CATALOG_FOLDER)))


def as_config(config: CatalogConfig | Mapping[str, Any] | str | os.PathLike | None) -> CatalogConfig:
    """Validate a config given as an object, a dict of its keys or the path of a TOML file.

    Of a file, the table ``[catalog]`` is taken, and the name and noise of each ``[observables.NAME]``.
    """
    origin, keys, noise = "config", config, {}
    if isinstance(config, str | os.PathLike):
        settings, origin = read_settings(Path(config))
        keys = settings.get("catalog", {})
        for name, table in subtables(settings.get("observables")).items():
            noise[name] = table.get("noise", "lognormal")
            if noise[name] not in get_args(Noise):
                raise InputError(f"{origin}: observables.{name}.noise is one of {', '.join(get_args(Noise))}")
    try:
        plain = msgspec.to_builtins({} if keys is None else keys, enc_hook=_builtin)
        return msgspec.convert(plain, CatalogConfig).resolved(Path.cwd()).with_observables(noise)
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(f"{origin}, [catalog]: {error}") from None


def _builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)
