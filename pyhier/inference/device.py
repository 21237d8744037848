"""Whether a catalogue is worth a GPU, and whether that GPU can be trusted with it."""

from dataclasses import replace

import torch

from pyhier.catalog import Catalog
from pyhier.config import Config
from pyhier.likelihood.effects import effects_from
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.nuisance import NuisanceParameters
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.runtime import compiling
from pyhier.runtime.devices import choose_device
from pyhier.runtime.processes import ProcessGroup

# A GPU takes seconds to start, and is slower than a CPU at small steps. It repays that at about this many
# bins of a plain fit. Unknown offsets and uncertain redshifts each make a bin about so many times dearer.
_BINS_FOR_A_GPU, _OFFSETS, _REDSHIFTS = 400_000, 30, 5
_TRIAL_CLUSTERS = 37


def device_for(catalog: Catalog, config: Config, processes: ProcessGroup) -> torch.device:
    """The device that a config names or, for "auto", the one that suits this process's share of the work."""
    nuisance = NuisanceParameters(effects_from(config.effects), catalog.surveys)
    offsets = _OFFSETS if nuisance.acting("offset_density") else 1
    redshifts = _REDSHIFTS if catalog.z_lens_err.any() else 1
    work = catalog.n_bins * offsets * redshifts * (1 + nuisance.profile_size)
    return choose_device(config.device, processes.count(work) >= _BINS_FOR_A_GPU * processes.size)


def agrees_with_the_cpu(catalog: Catalog, config: Config, device: torch.device, compiled: bool) -> bool:
    """Whether a device gives a few clusters the likelihood that eager code on the CPU gives in float64."""
    some = catalog.select(slice(None, None, max(len(catalog) // _TRIAL_CLUSTERS, 1)))
    ln_mass = torch.linspace(31, 34, 11, dtype=torch.float64)[:, None, None]
    ln_size = torch.linspace(9.5, 10.5, 13, dtype=torch.float64)[None, :, None]
    expected = ShearLikelihood.from_catalog(some, config).log_prob(Haloes(ln_mass, ln_size))
    trial = replace(ShearLikelihood.from_catalog(some, config, device), compiled=compiled).to(torch.float32)
    found = trial.log_prob(Haloes(ln_mass.to(device), ln_size.to(device)))
    return compiling.alike(found.cpu().double(), expected)
