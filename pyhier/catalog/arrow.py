"""Moving columns between numpy and Arrow through their buffers.

pyarrow's own converters (``to_numpy``, ``pa.array``, Python scalars as operands) import pandas,
which no fit otherwise needs.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type Array = pa.Array | pa.ChunkedArray


def is_text(array: Array) -> bool:
    return pa.types.is_string(array.type) or pa.types.is_large_string(array.type)


def contiguous(array: Array) -> pa.Array:
    return array if isinstance(array, pa.Array) else array.combine_chunks()


def to_numpy(array: Array, dtype: type = np.float64) -> np.ndarray:
    """A new numpy array of the numbers or flags, with NaN, 0 or False for the nulls."""
    if not len(array):
        return np.empty(0, dtype)
    stored: np.dtype = np.dtype(np.uint8 if dtype is bool else dtype)
    array = contiguous(array.cast(pa.from_numpy_dtype(stored), safe=False))
    values = np.frombuffer(array.buffers()[1], stored, len(array), array.offset * stored.itemsize)
    values = values.astype(dtype)
    if array.null_count:
        values[to_numpy(array.is_null(), bool)] = np.nan if stored.kind == "f" else 0
    return values


def from_numpy(values: np.ndarray) -> pa.Array:
    """A 1-D array of numbers, flags or text as an Arrow array."""
    if values.dtype.kind in "UST":
        return _from_text(values)
    if values.dtype.kind == "b":
        return from_numpy(values.view(np.uint8)).cast(pa.bool_())
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _from_text(values: np.ndarray) -> pa.Array:
    encoded = np.ascontiguousarray(to_bytes(values))
    layout = pa.binary(encoded.itemsize)
    padded = pa.Array.from_buffers(layout, len(encoded), [None, pa.py_buffer(encoded.view(np.uint8))])
    return pc.utf8_rtrim(padded.cast(pa.large_binary()).cast(pa.large_string()), "\0")


def to_bytes(text: np.ndarray) -> np.ndarray:
    """Text as UTF-8. numpy's encoder takes half a second for 10^6 ids, so ASCII is narrowed as one block."""
    if text.dtype.kind == "U" and text.dtype.isnative and text.size:
        points = np.ascontiguousarray(text).view(np.uint32)
        if points.max() < 128:
            return points.astype(np.uint8).view(f"S{text.itemsize // 4}")
    return text if text.dtype.kind == "S" else np.strings.encode(text, "utf-8")


def to_text(array: Array) -> np.ndarray:
    """Arrow text without nulls as a numpy array of str."""
    return np.array(array.to_pylist(), dtype=str)


def take(array: Array, rows: np.ndarray) -> pa.Array:
    return contiguous(array).take(from_numpy(rows))


def find(text: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The index in `among` of each piece of text, or -1."""
    place = pc.index_in(from_numpy(text), from_numpy(among))
    return np.nan_to_num(to_numpy(place), nan=-1).astype(np.int64)


def rank(text: Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct values, shortest first and then in alphabetical order, and each one's place there.

    That order puts c2 before c10 without a pass over the digits.
    """
    encoded = contiguous(text).dictionary_encode()
    keys = pa.RecordBatch.from_arrays([pc.binary_length(encoded.dictionary), encoded.dictionary], ["n", "id"])
    order = to_numpy(pc.sort_indices(keys, [("n", "ascending"), ("id", "ascending")]), np.int64)
    return take(encoded.dictionary, order), np.argsort(order)[to_numpy(encoded.indices, np.int32)]
