"""Clusters under a finished run's model, made ready for more work on this machine."""

from msgspec.structs import replace
from torch import Tensor

from pyhier.catalog import Catalog
from pyhier.config import Config
from pyhier.inference.posterior import Posterior
from pyhier.inference.resolve import prepare_clusters
from pyhier.marginal.clusters import Clusters
from pyhier.runtime.processes import ProcessGroup

_WORK_TO_COMPILE = 10**8  # bins x points, about as many as in the smallest fit that compiles


def on_this_machine(config: Config) -> Config:
    """The config with a device that exists here, so that a run made on a GPU opens anywhere."""
    return config if config.device == "cpu" else replace(config, device="auto")


def clusters_for(catalog: Catalog, config: Config, with_redshift: bool, points: int) -> Clusters:
    """A catalogue's clusters, compiled if that repays itself over about so many points for each."""
    if config.compile == "auto" and catalog.n_bins * points >= _WORK_TO_COMPILE:
        config = replace(config, compile=True)
    return prepare_clusters(catalog, on_this_machine(config), with_redshift, ProcessGroup())


def clusters_of(posterior: Posterior, catalog: Catalog, points: int = 0) -> Clusters:
    """A catalogue's clusters under a run's model. ``points`` is as in `clusters_for`."""
    return clusters_for(catalog, posterior.config, "ln1pz" in posterior.components, points)


def pad_bins(values: Tensor, width: int) -> Tensor:
    """Values in bins, (B, ...), padded with zeros from the likelihood's width to the catalogue's."""
    padded = values.new_zeros(width, *values.shape[1:])
    padded[: len(values)] = values
    return padded
