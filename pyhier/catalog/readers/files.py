"""Opening a file of any supported format, which is told by its first bytes and not by its name."""

import gzip
import mmap
import zlib
from pathlib import Path
from typing import Any

from pyhier.catalog import limits
from pyhier.catalog.config import TableConfig
from pyhier.catalog.readers.formats import read_format
from pyhier.catalog.readers.text import read_text
from pyhier.catalog.table import RawTable, Wanted
from pyhier.errors import InputError

_BINARY = {
    b"SIMPLE  =": "fits",
    b"\x89HDF": "hdf5",
    b"PAR1": "parquet",
    b"<?xml": "votable",
    b"<VOTABLE": "votable",
}
_REFUSED = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle, which can run any code and is never "
    "opened. If you trust it, load it in Python and pass the object to pyhier.read_catalog",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or a zip archive. Save the table as CSV",
    (b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed with something other than gzip. Unpack it first",
    (b"version https://git-lfs",): "a Git LFS pointer, not the data. Run git lfs pull",
    (b"<!DOCTYPE html", b"<!doctype html", b"<html"): "a web page. Download the raw file",
}


def load_bytes(path: Path) -> Any:
    """The content of a file, gunzipped if need be, as bytes or a read-only memory map."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file")
        size = path.stat().st_size
        if size > limits.MAX_FILE_BYTES:
            raise InputError(f"{path} has {size:,} bytes, and the limit is {limits.MAX_FILE_BYTES:,}")
        with path.open("rb") as file:
            if file.peek(2)[:2] == b"\x1f\x8b":
                return _gunzip(file, path, size)
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size > 2**20 else file.read()
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a damaged or incomplete gzip file") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def _gunzip(file: Any, path: Path, size: int) -> bytes:
    blocks, expanded = [], 0
    with gzip.open(file) as stream:
        while block := stream.read(2**22):
            expanded += len(block)
            limits.check_expansion(str(path), size, expanded)
            # A bomb shows in its first blocks, long before the limit for the whole file.
            limits.check_expansion(str(path), file.tell(), expanded)
            blocks.append(block)
    return b"".join(blocks)


def open_table(path: Path, config: TableConfig, wanted: Wanted) -> RawTable:
    """Parse one file."""
    return _parse(path, config, wanted).apply_masks()


def _parse(path: Path, config: TableConfig, wanted: Wanted) -> RawTable:
    data, origin = load_bytes(path), str(path)
    start = data[:64].removeprefix(b"\xef\xbb\xbf")
    for marks, what in _REFUSED.items():
        if start.startswith(marks):
            raise InputError(f"{origin} is {what}")
    kind = next((kind for mark, kind in _BINARY.items() if start.startswith(mark)), None)
    if kind is not None:
        return read_format(kind, data, origin, config.table, wanted)
    if config.encoding:
        try:
            data = data[:].decode(config.encoding).encode()
        except (LookupError, ValueError) as error:
            raise InputError(f"{origin} cannot be read with encoding {config.encoding!r}: {error}") from None
    if start.startswith(b"# %ECSV"):
        return read_format("ecsv", data, origin, None, wanted)
    return read_text(data, origin, wanted, config.names)
