"""From a catalogue and a config to the clusters that a fit works on: what is refused, and what is chosen."""

import dataclasses

import numpy as np
import torch

from pyhier.catalog import Catalog
from pyhier.config import Config
from pyhier.errors import InputError
from pyhier.inference.device import agrees_with_the_cpu, device_for
from pyhier.marginal.clusters import Clusters
from pyhier.population.resolve import resolve_model
from pyhier.runtime import compiling
from pyhier.runtime.devices import choose_device
from pyhier.runtime.processes import ProcessGroup

MOST_SAMPLED_CLUSTERS = {"svi": 200_000, "nuts": 20_000}
_BINS_TO_COMPILE = 400_000  # about where a cached compile repays its seconds of loading
_FLOAT32_SIGNAL_TO_NOISE = 500.0  # beyond this, float32's rounding of the model shows in chi^2


def has_redshift(catalog: Catalog, config: Config) -> bool:
    """Whether ln(1+z) is a component. It cannot be if all are equal: its scatter would have no lower end."""
    known = catalog.z_lens[catalog.z_lens_err == 0]
    exact, shared = len(known) == len(catalog), len(known) > 0 and bool(np.ptp(known) < 1e-6)
    if config.model.redshift is True and shared and exact and len(known) > 1:
        raise InputError("model.redshift = true, but every cluster has the same redshift; leave it at auto")
    if shared and not exact and len(known) > 2:
        distances = np.abs(catalog.z_lens - known[0]) / catalog.z_lens_err.clip(min=1e-6)
        if distances.max() < 5:
            raise InputError(
                f"{len(known)} clusters have exactly z = {known[0]:g} and the others could too, so the "
                "scatter in redshift has no lower end. Give every cluster a z_lens_err, or none"
            )
    wanted = not (shared and exact) if config.model.redshift == "auto" else config.model.redshift
    if not wanted and not exact:
        raise InputError("model.redshift = false needs exact redshifts, but the catalogue has z_lens_err")
    return wanted


def resolve_config(catalog: Catalog, config: Config, processes: ProcessGroup) -> Config:
    """Refuse what cannot be done, before any long work, and fill in what the catalogue decides."""
    choose_device(config.device)
    if len(catalog) < processes.size:
        raise InputError(f"{processes.size} processes cannot share {len(catalog)} clusters")
    if config.latents == "sampled":
        if processes.size > 1:
            raise InputError("--latents sampled runs in one process; leave out torchrun")
        if len(catalog) > (most := MOST_SAMPLED_CLUSTERS[config.method]):
            raise InputError(f"--latents sampled --method {config.method} takes at most {most:,} clusters")
    return resolve_model(catalog, config, has_redshift(catalog, config))


def prepare_clusters(
    catalog: Catalog, config: Config, with_redshift: bool, processes: ProcessGroup
) -> Clusters:
    """The clusters under a resolved config: on its device, in its dtype, and compiled if that pays."""
    device = device_for(catalog, config, processes)
    worthwhile = processes.count(catalog.n_bins) >= _BINS_TO_COMPILE * processes.size
    wanted = worthwhile if config.compile == "auto" else config.compile
    if device.type != "cpu":
        agrees = agrees_with_the_cpu(catalog, config, device, wanted and compiling.can_compile(device))
        device = torch.device("cpu") if processes.count(not agrees) else device
    clusters = Clusters.from_catalog(catalog, config, with_redshift, device)
    shear = dataclasses.replace(clusters.shear, compiled=wanted and compiling.can_compile(device))
    precise = processes.count(bool(shear.signal_to_noise().max() > _FLOAT32_SIGNAL_TO_NOISE))
    single = not precise if config.dtype == "auto" else config.dtype == "float32"
    return dataclasses.replace(clusters, shear=shear.to(torch.float32) if single else shear)
