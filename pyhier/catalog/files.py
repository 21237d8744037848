"""The path by which `pyhier.analysis.measurements` imports `open_table`."""

from pyhier.catalog.readers.files import open_table

__all__ = ["open_table"]
