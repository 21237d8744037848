"""A simulated sample, and its files."""

import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from pyhier.atomic import write_bytes
from pyhier.catalog import Catalog, CatalogConfig, check_writable, read_catalog, write_table
from pyhier.catalog.config import Noise
from pyhier.errors import InputError


@dataclass(repr=False)
class Simulation:
    """A simulated sample.

    Attributes
    ----------
    columns
        The catalogue, one row per cluster and bin.
    clusters
        Each cluster's true ``lnM``, ``lnc`` and ``ln1pz``, and any ``lnM_lens``, ``offset_mpc`` and
        ``lnNAME`` of an observable, before any depth.
    parameters
        The true values of the fit's parameters, after the cut that keeps each lens between us and its
        sources. Under a selection they are the parent population's.
    observables
        The names of the further observables among the columns.
    noise
        The kind of noise of each of those.
    """

    columns: dict[str, np.ndarray]
    clusters: dict[str, np.ndarray]
    parameters: dict[str, float]
    observables: tuple[str, ...] = ()
    noise: dict[str, Noise] = field(default_factory=dict)

    @cached_property
    def catalog(self) -> Catalog:
        return read_catalog(self.columns, CatalogConfig(observables=self.observables, noise=self.noise))

    def write(self, path: str | os.PathLike) -> list[Path]:
        """Write NAME.EXT, and the truth in NAME.truth.EXT and NAME.truth.json. Returns the three paths."""
        catalog, clusters, parameters = paths = output_paths(path)
        write_bytes(parameters, json.dumps({"parameters": self.parameters}, indent=1).encode())
        write_table(self.clusters, clusters)
        write_table(self.columns, catalog)
        return paths


def output_paths(path: str | os.PathLike) -> list[Path]:
    """Where `Simulation.write` would write. It replaces an earlier simulation, but no other file."""
    path = Path(path)
    check_writable(path)
    stem = Path(path.stem if path.suffix.lower() == ".gz" else path.name).stem
    paths = [path, *(path.with_name(f"{stem}.truth{suffix}") for suffix in (path.name[len(stem) :], ".json"))]
    if path.exists() and not paths[1].exists():
        raise InputError(f"{path} exists and is not a simulation; choose another name")
    return paths
