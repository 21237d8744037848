"""The table that dsigma's ``precompute`` returns: one row per lens, with weighted sums in each bin."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyhier.catalog.config import CatalogConfig, DsigmaConfig
from pyhier.catalog.table import RawTable
from pyhier.catalog.units import ARCMIN, Unit, combine, parse_unit
from pyhier.errors import InputError
from pyhier.lensing.cosmology import Cosmology

_WEIGHT, _SIGNAL, _CRITICAL = "sum w_ls", "sum w_ls e_t sigma_crit", "sum w_ls sigma_crit"
_NEEDED = ("z", "sum 1", _WEIGHT, _SIGNAL, _CRITICAL, "sum w_ls z_s")
# Each weighted mean x divides the signal by a + b x, as in dsigma's own stacking.
_RESPONSES = {
    "sum w_ls m": ("1 + m", 1, 1),
    "sum w_ls m_sel": ("1 + m_sel", 1, 1),
    "sum w_ls R_T": ("R_T", 0, 1),
    "sum w_ls (1 - e_rms^2)": ("2R", 0, 2),
}
_GALAXY_NOISE = (0.12, 0.8)  # surveys have 0.2 to 0.4, and uneven weights raise the effective value


def adapt(table: RawTable, config: CatalogConfig) -> RawTable:
    """A dsigma table as profiles with errors. Any other table is returned as it is."""
    if _WEIGHT not in table.names:
        return table
    settings = config.dsigma or DsigmaConfig()
    meta = table.keywords
    _require(table, meta, settings)
    sums = {name: table.numbers(name) for name in table.names if name.startswith("sum ")}
    edges, radius_unit, density_unit = _bins_and_units(table, meta, config, settings)
    z_lens = table.numbers("z")
    if {values.shape for values in sums.values()} != {(len(table), len(edges) - 1)} or z_lens.ndim != 1:
        raise InputError(
            f"{table.origin}: {len(edges)} bin edges do not fit sums of shape {sums[_WEIGHT].shape}"
        )
    applied = [name for name in _RESPONSES if name in sums]
    notes = [*table.notes]
    if applied:
        notes.append(f"dsigma's signal is divided by {', '.join(_RESPONSES[name][0] for name in applied)}.")
    with np.errstate(all="ignore"):
        weight = np.where(sums[_WEIGHT] > 0, sums[_WEIGHT], np.nan)
        response = np.prod(
            [_RESPONSES[name][1] + _RESPONSES[name][2] * sums[name] / weight for name in applied], axis=0
        )
        critical = sums[_CRITICAL] / weight
        shear = sums[_SIGNAL] / sums[_CRITICAL] / response
        error = settings.shape_noise / (np.sqrt(weight) * critical * np.abs(response))
        _check_noise(table.origin, error * np.sqrt(sums["sum 1"]), config)
        if f"{_CRITICAL} f_bias" in sums:
            critical = sums[f"{_CRITICAL} f_bias"] / weight
            notes.append("dsigma's correction for photometric redshifts, f_bias, is applied.")
        z_source = sums["sum w_ls z_s"] / weight
    edges = np.broadcast_to(edges * radius_unit.scale, (len(table), len(edges)))
    cosmology = meta.get("cosmology")
    if before := _cosmology_before_1_2(meta):
        cosmology = before.to_astropy()
    if hasattr(cosmology, "angular_diameter_distance") and (z_lens > 0).all():
        # Undoing dsigma's cosmology leaves angles and shears, which the fit may read under any other.
        edges, beta = _observed(
            cosmology, z_lens, edges, radius_unit, critical * density_unit.scale, density_unit
        )
        columns = {"gt": shear, "gt_err": error, "beta": beta}
        units = dict.fromkeys(("radius_min", "radius_max"), "arcmin")
    else:
        critical = critical * density_unit.scale
        columns = {"delta_sigma": shear * critical, "delta_sigma_err": error * critical, "z_source": z_source}
        units = {
            "radius_min": radius_unit.base,
            "radius_max": radius_unit.base,
            "delta_sigma": density_unit.base,
        }
        notes.append("The table does not hold dsigma's cosmology, so fit with the Om0 that it used.")
    columns |= {"z_lens": z_lens, "radius_min": edges[:, :-1], "radius_max": edges[:, 1:]}
    if not table.find("cluster_id") and "cluster_id" not in config.columns:
        columns["cluster_id"] = np.arange(len(table))
        notes.append("The lenses are named by their row, from 0. Name an id column in [catalog.columns].")
    others = {name: table.column(name) for name in table.names if name not in {*sums, "z", *columns}}
    columns = others | columns
    return replace(
        table,
        names=list(columns),
        columns=list(columns.values()),
        units=units,
        meta={},
        notes=notes,
        settled_units=True,
    )


def _require(table: RawTable, meta: dict[str, Any], settings: DsigmaConfig) -> None:
    if absent := [name for name in _NEEDED if name not in table.names]:
        raise InputError(f"{table.origin} looks like a table of dsigma, but has no column {absent[0]!r}")
    if str(meta.get("weighting")) not in ("-2", "-2.0"):
        raise InputError(
            f"{table.origin}: dsigma's sums give errors only with weighting = -2, its default, and the "
            f"table's metadata has {meta.get('weighting', 'none')}. Run precompute with that, "
            "and save as ECSV"
        )
    if settings.shape_noise is None:
        raise InputError(
            f"{table.origin}: dsigma keeps no errors. Set shape_noise in [catalog.dsigma] to the scatter of "
            "one ellipticity component for a source of weight 1: 1 if the weights are inverse variances, "
            "or about 0.28 if they are all 1"
        )


def _cosmology_before_1_2(meta: dict[str, Any]) -> Cosmology | None:
    """The cosmology of a table from dsigma before 1.2, which stores H0, Om0 and Ok0; otherwise None."""
    values = {name: meta.get(name.lower(), np.nan) for name in ("H0", "Om0", "Ok0")}
    if "cosmology" in meta or not all(isinstance(x, int | float) and np.isfinite(x) for x in values.values()):
        return None
    return Cosmology(**values) if values["H0"] > 0 and values["Om0"] > 0 else None


def _bins_and_units(
    table: RawTable, meta: dict[str, Any], config: CatalogConfig, settings: DsigmaConfig
) -> tuple[np.ndarray, Unit, Unit]:
    bins = meta.get("bins")
    stated = {
        "radius": [str(getattr(bins, "unit", "")), config.units.get("radius")],
        "delta_sigma": [table.unit(_CRITICAL), config.units.get("delta_sigma")],
    }
    if bins is not None and not any(stated["delta_sigma"]) and _cosmology_before_1_2(meta):
        stated["delta_sigma"] = ["Msun/pc^2"]
    if (
        (bins is None and settings.bins is None)
        or not all(map(any, stated.values()))
        or "comoving" not in meta
    ):
        raise InputError(
            f"{table.origin} has lost dsigma's bins or units, as FITS files do. Save it as ECSV, "
            "or give bins in "
            '[catalog.dsigma] and, in [catalog.units], radius = "Mpc/h" and delta_sigma = "h Msun/pc^2" '
            "(dsigma 1.2 by default; earlier versions have no h)"
        )
    units = []
    for role, texts in stated.items():
        first, *_, last = [parse_unit(text) for text in texts if text] * 2
        frame = first._replace(
            comoving=None if first.kind == "angle" else str(meta["comoving"]) in ("True", "1")
        )
        unit = combine(first, last)
        unit = unit and combine(unit, frame)
        if unit is None or (unit.kind == "density") != (role == "delta_sigma"):
            raise InputError(f"{table.origin}: the table and [catalog.units] disagree on the unit of {role}")
        units.append(unit)
    try:
        edges = np.array(settings.bins if bins is None else getattr(bins, "value", bins), float).ravel()
    except (TypeError, ValueError):
        raise InputError(f"{table.origin}: the bins in its metadata are not numbers") from None
    return edges, units[0], units[1]


def _check_noise(origin: str, per_galaxy: np.ndarray, config: CatalogConfig) -> None:
    finite = per_galaxy[np.isfinite(per_galaxy)]
    if len(finite) and "errors" not in config.accept:
        noise = np.median(finite)
        if not _GALAXY_NOISE[0] < noise < _GALAXY_NOISE[1]:
            raise InputError(
                f"{origin}: shape_noise in [catalog.dsigma] implies a scatter of {noise:.2g} per galaxy, and "
                "surveys have about 0.3. It is the scatter at weight 1, so 1 for inverse-variance weights. "
                'If it is right, set accept = ["errors"] in [catalog]'
            )


def _observed(
    cosmology: Any, z: np.ndarray, edges: np.ndarray, radius: Unit, critical: np.ndarray, density: Unit
) -> tuple[np.ndarray, np.ndarray]:
    """Bin edges in arcmin, and the D_ls/D_s that a critical surface density stands for."""
    from astropy import constants

    # astropy integrates once for each redshift, which is slow for a million lenses.
    nodes = np.geomspace(z.min(), z.max(), 2048 if len(z) > 2048 else 512)
    distance = np.exp(
        np.interp(np.log(z), np.log(nodes), np.log(cosmology.angular_diameter_distance(nodes).value))
    )
    distance, expansion = distance[:, None], 1 + z[:, None]
    if radius.kind == "length":
        edges = edges * cosmology.h**radius.h_power / expansion ** bool(radius.comoving) / distance / ARCMIN
    proper = critical * cosmology.h**density.h_power * expansion ** (2 * bool(density.comoving))
    constant = (constants.c**2 / (4 * np.pi * constants.G)).to_value("Msun Mpc / pc2")
    return edges, constant / (distance * proper)
