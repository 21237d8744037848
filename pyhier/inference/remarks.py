"""What a user should know of a fit, beyond whether it was computed correctly."""

import numpy as np
import torch

from pyhier.catalog.table import listing
from pyhier.inference.device import device_for
from pyhier.inference.posterior import Posterior
from pyhier.likelihood.forward import Haloes
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.peaks import find_peaks, poor_fit
from pyhier.population.draws import PopulationDraws
from pyhier.population.population import Population
from pyhier.runtime import compiling
from pyhier.runtime.processes import ProcessGroup

_ABSURD = 14.0  # sd of chi^2: for eight bins, one chance in 10^10
_VAGUE_LNC = 0.35  # posterior sd of the mean ln c: a factor of 2 each way, at 95%


def _on_priors(posterior: Posterior, population: Population) -> list[str]:
    loose, strained = [], []
    for name, prior in population.priors.items():
        if (
            name not in posterior.parameters
            or name.startswith(("rho_", "corr_"))
            or name.removeprefix("norm_ln") in posterior.catalog.observables
        ):
            continue  # the priors on these are meant to be mild
        parameter, mean, width = posterior.parameters[name], float(prior.mean), float(prior.stddev)
        if abs(parameter.mean - mean) > 3 * width:
            strained.append(name)
        elif (
            parameter.sd > 0.8 * width
            and (width > 0.0125 or name[:3] not in ("mu_", "tau"))
            and abs(parameter.mean - mean) < 1.5 * width
        ):
            loose.append(name)
    narrowed = f"the data narrow {'it' if len(loose) == 1 else 'them'} by less than a fifth"
    notes = [f"The prior dominates {', '.join(loose)}: {narrowed}."] * bool(loose)
    return notes + [f"The data pull {', '.join(strained)} over 3 sd from the prior's mean."] * bool(strained)


def _on_concentration(posterior: Posterior) -> list[str]:
    name = "mu_lnc" if posterior.config.concentration is None else "norm_lnc"
    mean = posterior.parameters.get(name)
    if posterior.config.population.concentration != "free" or mean is None or mean.sd <= _VAGUE_LNC:
        return []
    return [
        f"The data hardly constrain the mean concentration ({name} has an sd of {mean.sd:.2f}), so it leans "
        "on its prior, and the masses may too. To hold it at a published relation, set "
        'concentration = "diemer15" in [population].'
    ]


def _misfits(posterior: Posterior, clusters: Clusters, centre: PopulationDraws) -> list[str]:
    """The ids of the clusters that no halo comes near."""
    clusters = clusters.at(centre.nuisance).at_level(2)
    means = (
        torch.tensor(posterior.clusters[f"{name}_mean"], device=clusters.device) for name in ("lnM", "lnc")
    )
    index = poor_fit(clusters, -2 * clusters.shear.log_prob(Haloes.of(*means))[0, 0], _ABSURD).nonzero()[:, 0]
    if not len(index):
        return []
    # The mean of a thin, curved posterior can lie off it, so these are judged again at their peaks.
    part = clusters.select(index)
    prior = part.prior(centre.to(clusters.device).overall())
    peaks = part.haloes(list(find_peaks(part, prior).within(prior).mean))
    absurd = poor_fit(part, -2 * part.shear.log_prob(peaks)[0, 0], _ABSURD)
    return np.asarray(posterior.catalog.ids[index[absurd].cpu().numpy()]).tolist()


def remarks(
    posterior: Posterior,
    population: Population,
    clusters: Clusters,
    centre: PopulationDraws,
    processes: ProcessGroup,
) -> list[str]:
    """Sentences on the priors' part in the result, on wild data, and on how the fit ran."""
    notes = []
    if "ln1pz" not in posterior.components and posterior.config.model.redshift == "auto":
        notes.append(
            f"All clusters are at z = {posterior.catalog.z_lens[0]:g}, so the model leaves redshift out."
        )
    if processes.count(len(clusters)) < 3:
        notes.append("With so few clusters, the prior dominates the population's posterior.")
    else:
        notes += _on_priors(posterior, population) + _on_concentration(posterior)
    critical = clusters.shear.catalogue.bins.flat.critical
    if count := processes.count(0 if critical is None else int(critical.count_nonzero())):
        notes.append(f"Bins with a precise |g| above 2: {count:,}. Each is given an error of 0.005 on 1/g.")
    if ids := [name for share in processes.gather(_misfits(posterior, clusters, centre)) for name in share]:
        notes.append(
            f"No halo comes near the profile of {listing(ids, 5)}. A wild bin can move the population."
        )
    if (wanted := device_for(posterior.catalog, posterior.config, processes)).type != clusters.device.type:
        notes.append(f"The device {wanted} gave other numbers than the CPU in a trial, so the CPU was used.")
    if compiling.failures:
        notes.append(
            f"Compiling failed, so the fit ran more slowly, with the same result ({compiling.failures[0]})."
        )
    return notes
