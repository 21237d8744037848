"""Moving columns between numpy and Arrow through their buffers.

pyarrow's own converters (``to_numpy``, ``pa.array``, Python scalars as operands) import pandas,
which takes longer than reading a small catalogue.
"""

import math
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Array: TypeAlias = pa.Array | pa.ChunkedArray

_BLOCK = 2**15  # values that stay in the cache
_WIDEST = 64  # bytes of text that are worth trying to read as an integer


def is_text(array: Array) -> bool:
    return pa.types.is_string(array.type) or pa.types.is_large_string(array.type)


def contiguous(array: Array) -> pa.Array:
    if isinstance(array, pa.Array):
        return array
    if array.num_chunks == 1:
        return array.chunk(0)
    return pa.concat_arrays(array.chunks) if array.num_chunks else pa.nulls(0, array.type)


def to_numpy(array: Array, dtype: type = np.float64) -> np.ndarray:
    """A new numpy array of the numbers or flags, with NaN or False for the nulls."""
    stored = np.dtype(np.uint8 if dtype is bool else dtype)
    array = array.cast(pa.from_numpy_dtype(stored), safe=False)
    values: np.ndarray = np.empty(len(array), dtype)
    start = 0
    for chunk in array.chunks if isinstance(array, pa.ChunkedArray) else [array]:
        part = values[start : start + len(chunk)]
        start += len(chunk)
        if len(chunk):
            part[:] = np.frombuffer(chunk.buffers()[1], stored, len(chunk), chunk.offset * stored.itemsize)
        if chunk.null_count:
            part[to_numpy(chunk.is_null(), bool)] = np.nan if stored.kind == "f" else 0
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
    """Text as UTF-8. numpy's encoder goes element by element, so ASCII is narrowed as one block."""
    if text.dtype.kind == "S":
        return text
    if text.dtype.kind == "U" and text.dtype.isnative and text.size:
        points = np.ascontiguousarray(text).view(np.uint32)
        if points.max() < 128:
            return points.astype(np.uint8).view(f"S{text.itemsize // 4}")
    return np.strings.encode(text, "utf-8")


def to_text(array: Array) -> np.ndarray:
    """Arrow text as a numpy array of str, with "" for the nulls."""
    array = contiguous(array.cast(pa.large_string()))
    if not len(array) or array.null_count or not pc.all(pc.string_is_ascii(array)).as_py():
        return np.array([text or "" for text in array.to_pylist()], dtype=str)
    width = max(1, pc.max(pc.binary_length(array)).as_py())
    padded = pc.ascii_rpad(array, width, "\0").buffers()[2]
    return np.frombuffer(padded, np.uint8, len(array) * width).astype(np.uint32).view(f"U{width}")


def take(array: Array, rows: np.ndarray) -> pa.Array:
    return contiguous(array).take(from_numpy(rows))


def runs(array: Array) -> tuple[pa.Array, np.ndarray]:
    """The value and the length of runs of equal neighbours, for an array without nulls.

    A long array with hardly any at its start is taken to be shuffled, and each value is its own run.
    """
    array = contiguous(array)
    head = array[:_BLOCK]
    if not len(array) or (len(head) == _BLOCK and pc.sum(pc.equal(head[1:], head[:-1])).as_py() < _BLOCK / 8):
        return array, np.ones(len(array), np.int64)
    starts = np.flatnonzero(np.r_[True, to_numpy(pc.not_equal(array[1:], array[:-1]), bool)])
    return take(array, starts), np.diff(starts, append=len(array))


def _in_order(text: pa.Array) -> bool:
    step = np.diff(to_numpy(pc.binary_length(text), np.int64))
    return bool(((step > 0) | ((step == 0) & to_numpy(pc.less(text[:-1], text[1:]), bool))).all())


def _as_integers(text: pa.Array) -> np.ndarray | None:
    """Integers in the order of `rank`, if the text varies little enough, as serial numbers do.

    The length is the leading digit, and each byte a further one, in the base of the range that it has.
    """
    lengths = pc.binary_length(text)
    if not 0 < (width := pc.max(lengths).as_py()) <= _WIDEST:
        return None
    padded = text if pc.min(lengths).as_py() == width else pc.ascii_rpad(text, width, "\0")
    _, offsets, data = padded.buffers()
    start = np.frombuffer(offsets, np.int64 if pa.types.is_large_string(text.type) else np.int32)[
        padded.offset
    ]
    letters = np.frombuffer(data, np.uint8, len(text) * width, start).reshape(-1, width)
    if np.count_nonzero(letters) < pc.sum(lengths).as_py():  # a null byte would pass for padding
        return None
    starts = range(0, len(text), _BLOCK)
    blocks = [letters[start : start + _BLOCK].T.copy() for start in starts]
    low = np.min([(block - 1).min(1) for block in blocks], 0) + 1  # padding wraps round to the top
    bases = (np.max([block.max(1) for block in blocks], 0) - low).astype(int) + 1
    if math.prod(bases.tolist()) * (width + 1) >= 2**63:
        return None
    numbers = to_numpy(lengths, np.int64)
    numbers -= numbers.min()
    for start, block in zip(starts, blocks, strict=True):
        part = numbers[start : start + _BLOCK]
        for j in np.flatnonzero(bases > 1):
            part *= bases[j]
            part += np.maximum(block[j], low[j]) - low[j]
    return numbers


def sort_order(numbers: np.ndarray) -> np.ndarray:
    """The stable argsort of integers from 0 up, which are sorted in place."""
    bits = len(numbers).bit_length()
    if int(numbers.max()).bit_length() + bits > 63:
        order = np.argsort(numbers, kind="stable")
        numbers[:] = numbers[order]
        return order
    # Sorting one integer that holds both value and place is several times faster.
    order = np.arange(len(numbers))
    numbers <<= bits
    numbers |= order
    numbers.sort()
    np.bitwise_and(numbers, 2**bits - 1, out=order)
    numbers >>= bits
    return order


def rank(text: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct values, shortest first and then in alphabetical order, and each one's place there.

    That order puts c2 before c10 without a pass over the digits.
    """
    if _in_order(text[:_BLOCK]) and _in_order(text):
        return text, np.arange(len(text))
    if (numbers := _as_integers(text)) is not None:
        order = sort_order(numbers)
        new = np.r_[True, numbers[1:] != numbers[:-1]]
        places = np.cumsum(new, dtype=np.int32)
        places -= 1
        numbers[order] = places
        return take(text, order[new]), numbers
    encoded = text.dictionary_encode()
    keys = pa.RecordBatch.from_arrays([pc.binary_length(encoded.dictionary), encoded.dictionary], ["n", "id"])
    order = to_numpy(pc.sort_indices(keys, [("n", "ascending"), ("id", "ascending")]), np.int64)
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    return take(encoded.dictionary, order), place[to_numpy(encoded.indices, np.int32)]
