"""Catalogues of shear profiles: reading them from any format, validating them, and writing tables."""

from pyhier.catalog.catalog import ARRAY_DIMS, Catalog
from pyhier.catalog.config import CatalogConfig
from pyhier.catalog.describe import describe
from pyhier.catalog.profiles import Profiles
from pyhier.catalog.readers.read import read_catalog, read_table
from pyhier.catalog.write import check_writable, write_table

__all__ = [
    "ARRAY_DIMS",
    "Catalog",
    "CatalogConfig",
    "Profiles",
    "check_writable",
    "describe",
    "read_catalog",
    "read_table",
    "write_table",
]
