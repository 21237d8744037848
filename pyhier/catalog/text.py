"""The path by which `pyhier.analysis.measurements` imports `Wanted`."""

from pyhier.catalog.table import Wanted

__all__ = ["Wanted"]
