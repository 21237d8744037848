"""The path by which `pyhier.analysis.measurements` imports `from_object`."""

from pyhier.catalog.readers.objects import from_object

__all__ = ["from_object"]
