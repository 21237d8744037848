"""The files of a finished run. `docs/reference.md` describes them; later releases must open them."""

import io
import os
import tomllib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pyhier.atomic import write_bytes
from pyhier.catalog import ARRAY_DIMS, Catalog, write_table
from pyhier.catalog.readers.read import read_own_ecsv
from pyhier.config import Config, load_config
from pyhier.errors import InputError
from pyhier.inference.posterior import (
    Check,
    GuideSummary,
    Parameter,
    Pivot,
    Posterior,
    ShapeCheck,
    cluster_units,
)
from pyhier.run import damage
from pyhier.run.migration import from_format_1

FORMAT = 2
CONFIG, SUMMARY, DRAWS, CLUSTERS = "config.toml", "summary.json", "posterior.nc", "clusters.ecsv"

_HIDDEN = "reference_gaussian"  # the group of `Posterior.hidden`


class _Version(msgspec.Struct):
    format: int


class _Summary(_Version):
    version: str
    method: str
    latents: str
    trusted: bool
    checks: dict[str, Check]
    mass_definition: str
    components: tuple[str, ...]
    n_clusters: int
    parameters: dict[str, Parameter]
    notes: tuple[str, ...]
    seconds: float
    work: dict[str, int]
    guide: GuideSummary
    describes: str = ""
    shape: ShapeCheck | None = None
    fixed: dict[str, float] = {}
    pivots: dict[str, Pivot] = {}  # for readers of the file; the config states them too
    earlier_priors: bool = False
    digests: dict[str, str] = {}  # by file name. Format 1 has none


def _netcdf(posterior: Posterior) -> memoryview:
    """The bytes of ``posterior.nc``. xarray is not used: it would add its import, and pandas's, to a fit."""
    import h5netcdf
    import h5py

    groups = {
        "posterior": posterior.draws,
        "sample_stats": posterior.sample_stats,
        "observed_data": posterior.catalog.to_arrays(),
    }
    if posterior.hidden:
        groups[_HIDDEN] = posterior.hidden
    with h5netcdf.File(buffer := io.BytesIO(), "w") as file:
        for title, arrays in groups.items():
            group = file.create_group(title)
            group.attrs.update(inference_library="pyhier", mass_definition=posterior.mass_definition)
            for name, array in arrays.items():
                dims = ARRAY_DIMS[name] if title == "observed_data" else ("chain", "draw")
                for dim, size in zip(dims, array.shape, strict=True):
                    if dim not in group.dimensions:
                        group.dimensions[dim] = size
                        if title != "observed_data":
                            group.create_variable(dim, (dim,), data=np.arange(size))
                if array.dtype.kind == "U":
                    group.create_variable(name, dims, h5py.string_dtype())[...] = array.astype(object)
                elif array.dtype == bool:  # netCDF has none; xarray reads this attribute
                    group.create_variable(name, dims, data=array.astype(np.int8)).attrs["dtype"] = "bool"
                elif "bin" in dims and np.isnan(array).mean() > 0.5:  # one long profile pads all the others
                    group.create_variable(name, dims, data=array, compression="gzip", compression_opts=1)
                else:
                    group.create_variable(name, dims, data=array)
    return buffer.getbuffer()


def _read_group(path: Path, title: str) -> dict[str, np.ndarray]:
    import h5py

    arrays = {}
    try:
        with h5py.File(path, "r", locking=False) as file:
            for name, variable in file[title].items():
                if h5py.check_string_dtype(variable.dtype):
                    arrays[name] = np.asarray(variable.asstr()[()]).astype(str)
                elif not variable.is_scale:
                    arrays[name] = variable[()].astype(bool) if "dtype" in variable.attrs else variable[()]
    except (OSError, LookupError, RuntimeError, ValueError):  # h5py has no one kind for a damaged file
        raise damage.damaged(path, "it cannot be read") from None
    return arrays


def _read_catalog(path: Path) -> Catalog:
    arrays = _read_group(path, "observed_data")
    try:
        return Catalog.from_arrays(arrays)
    except (KeyError, TypeError, ValueError):
        raise damage.damaged(path, "its catalogue cannot be read") from None


def _checked(path: Path) -> Path:
    """One file of a run, refused if the summary beside it has another digest for it."""
    if path.with_name(SUMMARY).exists() and (digests := _read_summary(path.parent).digests):
        damage.check_file(path, digests[path.name])
    return path


def stored_catalog(path: Path) -> Catalog:
    """The catalogue that a run was fitted to, from its ``posterior.nc``."""
    return _read_catalog(_checked(path))


def stored_config(folder: Path) -> Config:
    """The settings of a run, finished or not."""
    config = load_config(_checked(folder / CONFIG))
    # Every stored config has the table [nuts], at or near its end.
    if "nuts" not in tomllib.loads((folder / CONFIG).read_text(encoding="utf-8-sig")):
        raise damage.damaged(folder / CONFIG, "it has been cut short")
    return config


def save(posterior: Posterior, folder: Path) -> None:
    """Write a run's files. The summary comes last: a run that has one is whole."""
    from pyhier import __version__

    write_bytes(folder / CONFIG, posterior.config.to_toml().encode())
    write_bytes(folder / DRAWS, _netcdf(posterior))
    meta = {"mass_definition": posterior.mass_definition, "trusted": posterior.trusted}
    write_table(posterior.clusters, folder / CLUSTERS, units=cluster_units(posterior.clusters), meta=meta)
    fields: dict[str, Any] = {
        "format": FORMAT,
        "version": __version__,
        "method": posterior.config.method,
        "latents": posterior.config.latents,
        "n_clusters": len(posterior.catalog),
        "digests": {name: damage.file_digest(folder / name) for name in (CONFIG, DRAWS, CLUSTERS)},
    }
    fields |= {name: getattr(posterior, name) for name in _Summary.__struct_fields__ if name not in fields}
    content = msgspec.json.decode(msgspec.json.encode(_Summary(**fields)))
    content["digests"][SUMMARY] = damage.summary_digest(content)
    write_bytes(folder / SUMMARY, msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n")


def _read_summary(folder: Path) -> _Summary:
    try:
        text = (folder / SUMMARY).read_bytes()
        if (version := msgspec.json.decode(text, type=_Version).format) > FORMAT:
            raise InputError(f"{folder} has format {version}, from a later pyhier; upgrade to open it")
        summary = msgspec.json.decode(text, type=_Summary)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise damage.damaged(folder / SUMMARY, str(error)) from None
    if version > 1:
        digest = damage.summary_digest(msgspec.json.decode(text))
        if summary.digests.get(SUMMARY) != digest or not {CONFIG, DRAWS, CLUSTERS} < set(summary.digests):
            raise damage.damaged(folder / SUMMARY, "its digest is not that of its content")
    return summary


def _cross_check(posterior: Posterior, summary: _Summary, folder: Path) -> None:
    """For a run with no digests: refuse files that do not agree with one another."""
    config = posterior.config
    stated = config.method, config.latents, posterior.mass_definition
    if stated != (summary.method, summary.latents, summary.mass_definition):
        raise damage.damaged(folder / CONFIG, "its method or mass definition is not the summary's")
    damage.check_draws(folder / DRAWS, posterior.draws, summary.parameters)
    if len(posterior.catalog) != summary.n_clusters:
        raise damage.damaged(folder / DRAWS, "it has another number of clusters than the summary")
    if not np.array_equal(posterior.clusters.get("cluster_id", []), posterior.catalog.ids):
        raise damage.damaged(folder / CLUSTERS, f"its clusters are not those in {DRAWS}")


def load(run: str | os.PathLike) -> Posterior:
    """Open a finished run directory. One of an earlier format is converted in memory, not on disk.

    Raises
    ------
    InputError
        If the run is missing, unfinished or damaged, or was written by a later pyhier.
    """
    folder = Path(run)
    if not folder.is_dir():
        raise InputError(f"there is no run directory {folder}")
    if not (folder / SUMMARY).exists():
        if (folder / CONFIG).exists():
            raise InputError(
                f"the run in {folder} is unfinished; finish it with: pyhier fit --resume --out {folder}"
            )
        raise InputError(f"{folder} is not a run directory: it has no {SUMMARY}")
    summary = _read_summary(folder)
    for name in filter(summary.digests.__contains__, (DRAWS, CLUSTERS)):
        damage.check_file(folder / name, summary.digests[name])
    draws = _read_group(folder / DRAWS, "posterior")
    kept = ("components", "parameters", "checks", "guide", "work", "notes", "seconds", "shape", "fixed")
    config = stored_config(folder)
    has_hidden = summary.format > 1 and config.population.shape == "mass_function"
    posterior = Posterior(
        config=config,
        catalog=_read_catalog(folder / DRAWS),
        draws={name: draws[name] for name in summary.parameters if name in draws},
        sample_stats=_read_group(folder / DRAWS, "sample_stats"),
        clusters=read_own_ecsv(folder / CLUSTERS),
        path=folder,
        hidden=_read_group(folder / DRAWS, _HIDDEN) if has_hidden else {},
        earlier_priors=summary.earlier_priors,
        **{name: getattr(summary, name) for name in kept},
    )
    if summary.format > 1:
        return posterior
    _cross_check(posterior, summary, folder)
    return from_format_1(posterior)
