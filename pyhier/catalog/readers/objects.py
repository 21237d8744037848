"""Tables that are already in memory: mappings of arrays, astropy, pandas and Arrow tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from pyhier.catalog.table import RawTable
from pyhier.errors import InputError


def from_object(source: Any, origin: str = "the table") -> RawTable:
    """Wrap a table without changing it. Libraries are recognised without being imported."""
    if isinstance(source, RawTable):
        return source
    if isinstance(source, pa.Table):
        return RawTable(origin, source.column_names, source.columns)
    if hasattr(source, "colnames"):
        return from_mapping({name: source[name] for name in source.colnames}, origin, dict(source.meta))
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return _from_frame(source, origin)
    if isinstance(source, np.ndarray) and source.dtype.names:
        return from_mapping({name: source[name] for name in source.dtype.names}, origin)
    if isinstance(source, Mapping):
        return from_mapping(source, origin)
    raise InputError(
        f"cannot read a catalogue from a {type(source).__name__}: give a path, a table, or a dict that "
        "maps column names to arrays"
    )


def from_mapping(source: Mapping[Any, Any], origin: str, meta: dict[str, Any] | None = None) -> RawTable:
    """Columns by name. A scalar stands for a constant column."""
    units = {str(name): str(values.unit) for name, values in source.items() if _has_unit(values)}
    columns = {str(name): _as_array(values) for name, values in source.items()}
    shape = next((values.shape for values in columns.values() if values.ndim == 2), None)
    for name, values in columns.items():
        if shape and name.startswith("radius") and values.shape == shape[1:] and _is_wide(columns, shape):
            columns[name] = np.ma.resize(values, shape)  # the same bins for every cluster
    lengths = {name: len(values) for name, values in columns.items() if values.ndim}
    if len(set(lengths.values())) > 1:
        sizes = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(
            f"{origin}: the columns differ in length ({sizes}). Give one entry per bin, or one per cluster "
            "with arrays of shape (clusters, bins)"
        )
    rows = max(lengths.values(), default=1)
    filled = [values if values.ndim else np.repeat(values, rows) for values in columns.values()]
    return RawTable(origin, list(columns), filled, units, meta or {})


def _is_wide(columns: dict[str, np.ndarray], shape: tuple[int, ...]) -> bool:
    return any(np.shape(columns.get(name, 0)) == shape for name in ("gt", "delta_sigma"))


def _has_unit(values: Any) -> bool:
    return getattr(values, "unit", None) is not None


def _as_array(values: Any) -> np.ndarray:
    if hasattr(values, "iloc"):
        return _from_series(values)
    mask: Any = getattr(values, "mask", None)
    try:
        array = np.asarray(getattr(values, "unmasked", values))
    except (ValueError, TypeError):  # rows of different lengths
        array = np.fromiter(values, object)
    # np.asarray alone would turn a masked cell into whatever lies under the mask, usually 0.
    masked = isinstance(mask, np.ndarray | np.bool_) and mask.dtype == bool and mask.any()
    return np.ma.array(array, mask=mask) if masked else array


def _from_series(series: Any) -> np.ndarray:
    missing = series.isna().to_numpy()
    return np.ma.array(series.to_numpy(), mask=missing) if missing.any() else series.to_numpy()


def _from_frame(frame: Any, origin: str) -> RawTable:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    columns = [_from_series(series) for _, series in frame.items()]
    return RawTable(origin, [str(name) for name in frame.columns], columns, meta=dict(frame.attrs))
