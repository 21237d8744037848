"""Profiles made by CLMM, as live objects or saved tables. CLMM itself is never imported."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pyhier.catalog.checks import MAX_SOURCE_REDSHIFT
from pyhier.catalog.columns import DELTA_SIGMA, RADII, SHEAR
from pyhier.catalog.config import CatalogConfig
from pyhier.catalog.readers.folder import stack_tables
from pyhier.catalog.readers.objects import from_object
from pyhier.catalog.table import RawTable, Wanted
from pyhier.catalog.units import ARCMIN, parse_unit
from pyhier.errors import InputError
from pyhier.lensing.cosmology import Cosmology

_PROFILE = {"radius_min", "radius", "radius_max", "z", "z_err", "n_src"}
_ENSEMBLE = {"cluster_id", "ra", "dec", "z", "radius", "W_l"}
_NZ_STEP = 0.02
_FEW_GALAXIES = 10


def is_clusters(source: Any) -> bool:
    """Whether this is a ``GalaxyCluster``, or a list of them."""
    clusters = source if isinstance(source, list | tuple) else [source]
    return bool(clusters) and all(hasattr(cluster, "galcat") for cluster in clusters)


def is_ensemble(source: Any) -> bool:
    return hasattr(source, "stacked_data") and hasattr(source, "unique_id")


def from_clusters(source: Any, config: CatalogConfig, wanted: Wanted) -> RawTable:
    """The profiles of live clusters, with each bin's N(z) taken from its galaxies."""
    clusters = source if isinstance(source, list | tuple) else [source]
    ids = [str(cluster.unique_id) for cluster in clusters]
    name = config.table if isinstance(config.table, str) else "profile"
    tables = [_profile(cluster, name, config) for cluster in clusters]
    # The mean redshift is enough for a DeltaSigma, where it only sets the small convergence term.
    if not any("delta_sigma" in table.names for table in tables) and "delta_sigma" not in config.columns:
        found = [_distributions(cluster, getattr(cluster, name)) for cluster in clusters]
        if not any(weight is None for weight in found):
            tables = list(map(_with_distributions, tables, found))
    return stack_tables(lambda table: table, tables, ids, "the CLMM clusters", wanted)


def _profile(cluster: Any, name: str, config: CatalogConfig) -> RawTable:
    origin = f"CLMM cluster {cluster.unique_id}"
    if not hasattr(getattr(cluster, name, None), "colnames"):
        raise InputError(f"{origin} has no table {name!r}: call make_radial_profile first")
    table = adapt(from_object(getattr(cluster, name), origin), config)
    return replace(
        table, names=[*table.names, "z_lens"], columns=[*table.columns, np.full(len(table), cluster.z)]
    )


def adapt(table: RawTable, config: CatalogConfig) -> RawTable:
    """A CLMM table under pyhier's names and units. Any other table is returned as it is."""
    names = set(table.names)
    meta = table.keywords
    ensemble = names >= _ENSEMBLE and "bin_units" in meta
    if not ensemble and not names >= _PROFILE:
        return table
    table = replace(table, columns=list(table.columns), units=dict(table.units), notes=list(table.notes))
    if ensemble:
        if not ({"gt_err", "delta_sigma_err", "covariance"} & {*names, *config.columns} or config.covariance):
            raise InputError(
                f"{table.origin} is a CLMM ensemble, which keeps neither errors nor source redshifts. Pass "
                "the list of its GalaxyCluster objects"
            )
        renamed = {"z": "z_lens"}
        table.columns = [
            np.where(table.numbers("W_l") > 0, table.numbers(name), np.nan)
            if name in ("gt", "gx")
            else column
            for name, column in zip(table.names, table.columns, strict=True)
        ]
    else:
        renamed = {} if names & {"z_source", "beta", "nz"} else {"z": "z_source"}
        renamed["z_err"] = "z_source_err"
        _note_limits(table, config)
    _state_units(table, meta, config)
    if table.units.get("gt") and "gt" not in config.columns.values():
        renamed |= dict(zip(SHEAR, DELTA_SIGMA, strict=True))
        table.notes.append(
            "CLMM's gt is far too large for a shear, and is read as its DeltaSigma in Msun/Mpc^2."
        )
    renamed = {old: new for old, new in renamed.items() if old not in config.columns.values()}
    table.names = [renamed.get(name, name) for name in table.names]
    table.units = {renamed.get(name, name): unit for name, unit in table.units.items()}
    return table


_MEAN_REDSHIFT = (
    "CLMM's z is each bin's mean source redshift. If the sources are spread in redshift this gives masses "
    "that are too low: pass the live clusters, or set [catalog.nz]."
)


def _note_limits(table: RawTable, config: CatalogConfig) -> None:
    counts = table.numbers("n_src")
    if ((counts > 1) & (counts < _FEW_GALAXIES)).any():
        table.notes.append(
            f"Some bins have under {_FEW_GALAXIES} galaxies. CLMM takes their error from those few, so it "
            "may be far too small: use wider bins, or min_radius."
        )
    stated = config.nz or {"beta", "z_source"} & {*config.constants, *config.columns, *table.names}
    if not stated and (table.numbers("z_err") > 1e-6).any():
        table.notes.append(_MEAN_REDSHIFT)


def _state_units(table: RawTable, meta: dict[str, Any], config: CatalogConfig) -> None:
    """Set the units of radii and DeltaSigmas: proper, and in little h so that CLMM's own H0 drops out."""
    cosmology = _cosmology(meta)
    scaled = cosmology is not None and not config.units
    h = cosmology.h if cosmology else 1.0
    unit = meta.get("bin_units")
    length = isinstance(unit, str) and parse_unit(unit).kind == "length"
    if isinstance(unit, str):
        text = f"{h!r} {unit}/h proper" if length and scaled else unit
        table.units |= {name: text for name in RADII if name in table.names}
    signals = {*SHEAR, *(name for role, name in config.columns.items() if role in DELTA_SIGMA)}
    dense = [name for name in table.names if name in signals and _is_density(table.numbers(name))]
    table.units |= dict.fromkeys(dense, f"{1 / h!r} h Msun/Mpc2 proper" if scaled else "Msun/Mpc2 proper")
    if cosmology and (length or dense):
        table.notes.append(
            f"CLMM took its distances from Om0 = {cosmology.Om0:.4g}, so fit with the same."
            + (" Its H0 is allowed for." if scaled else f" Its H0 was {cosmology.H0:g}.")
        )


def _is_density(values: np.ndarray) -> bool:
    """Whether a signal is a DeltaSigma in Msun/Mpc^2. CLMM names it as a shear, which is 10^15 smaller."""
    return bool(2 * np.count_nonzero(np.abs(values) > 1e6) > np.count_nonzero(np.isfinite(values)))


def _cosmology(meta: dict[str, Any]) -> Cosmology | None:
    found = re.findall(r"\b(H0|Omega_dm0|Omega_b0|Omega_k0)=(-?\d+\.?\d*(?:e-?\d+)?)", str(meta.get("cosmo")))
    values = {name: float(value) for name, value in found}
    if len(values) < 4 or not values["H0"] > 0:
        return None
    return Cosmology(H0=values["H0"], Om0=values["Omega_dm0"] + values["Omega_b0"], Ok0=values["Omega_k0"])


def _distributions(cluster: Any, profile: Any) -> np.ndarray | None:
    """Each bin's weighted N(z) on an even grid, or None if the galaxies no longer give this profile."""
    galaxies, unit = cluster.galcat, parse_unit(profile.meta["bin_units"])
    cosmology = _cosmology(profile.meta)
    if not {"theta", "z"} <= set(galaxies.colnames) or (unit.kind == "length" and cosmology is None):
        return None
    radius = np.asarray(galaxies["theta"], float) / unit.scale
    radius *= (
        cosmology.angular_diameter_distance(cluster.z) if cosmology and unit.kind == "length" else 1 / ARCMIN
    )
    place = np.searchsorted(np.asarray(profile["radius_min"]), radius, side="right") - 1
    z = np.asarray(galaxies["z"], float)
    inside = (place >= 0) & (radius <= np.asarray(profile["radius_max"])[place]) & np.isfinite(z)
    place, z = place[inside], z[inside]
    if not len(z) or z.max() >= MAX_SOURCE_REDSHIFT - _NZ_STEP:
        return None
    counts = np.asarray(profile["n_src"])
    unweighted = "W_l" in profile.colnames and np.array_equal(profile["W_l"], counts)
    if not unweighted and "w_ls" not in galaxies.colnames:
        return None
    weight = np.ones(len(z)) if unweighted else np.asarray(galaxies["w_ls"], float)[inside]
    total = partial(np.bincount, place, minlength=len(profile))
    # CLMM's distances differ from ours in the fourth digit, which moves a few galaxies across an edge.
    filled = (counts > 2 * _FEW_GALAXIES) & (total(weight) > 0)
    mean = total(weight * z)[filled] / total(weight)[filled]
    if (np.abs(total() - counts) > 2 + 0.02 * counts).any() or (
        np.abs(mean / profile["z"][filled] - 1) > 0.1
    ).any():
        return None
    # Each galaxy is shared between its two neighbours on the grid, which keeps the mean redshift.
    below, fraction = np.divmod(np.maximum(z, 0) / _NZ_STEP, 1)
    histogram = np.zeros((len(profile), int(below.max()) + 2))
    np.add.at(histogram, (place, below.astype(int)), weight * (1 - fraction))
    np.add.at(histogram, (place, below.astype(int) + 1), weight * fraction)
    return histogram


def _with_distributions(table: RawTable, weight: Any) -> RawTable:
    if "z_source" not in table.names:
        return table
    columns = {
        name: column for name, column in zip(table.names, table.columns, strict=True) if name != "z_source"
    }
    columns |= {"nz": weight, "nz_z": np.broadcast_to(_NZ_STEP * np.arange(weight.shape[1]), weight.shape)}
    notes = [note for note in table.notes if note != _MEAN_REDSHIFT]
    return replace(table, names=list(columns), columns=list(columns.values()), notes=notes)
