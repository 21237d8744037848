"""What a user should know of a fit, beyond whether it was computed correctly."""

import numpy as np
import torch

from pyhier.catalog.table import listing
from pyhier.inference.posterior import Posterior
from pyhier.model import sites
from pyhier.model.likelihood import ShearLikelihood
from pyhier.model.population import Population, Populations
from pyhier.model.team import Team

_ABSURD = 14.0  # sd of chi^2: for eight bins, one chance in 10^10
_VAGUE_LNC = 0.35  # posterior sd of mu_lnc: a factor of 2 each way, at 95%


def _on_priors(posterior: Posterior, population: Population) -> list[str]:
    loose, strained = [], []
    for name, (mean, width) in population.prior_moments().items():
        parameter = posterior.parameters[name]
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
    mean = posterior.parameters.get("mu_lnc")
    if posterior.config.population.concentration != "free" or mean is None or mean.sd <= _VAGUE_LNC:
        return []
    return [
        f"The data hardly constrain the mean concentration (mu_lnc has an sd of {mean.sd:.2f}), so it leans "
        "on its prior, and the masses may too. To hold it at a published relation, set "
        'concentration = "diemer15" in [population].'
    ]


def _misfits(posterior: Posterior, likelihood: ShearLikelihood, centre: Populations) -> list[str]:
    """The clusters that no halo comes near."""
    likelihood = likelihood.at(centre.local).at_level(1)
    x = [
        torch.tensor(posterior.clusters[f"{name}_mean"], device=likelihood.device)[:, None]
        for name in ("lnM", "lnc")
    ]
    index = sites.poor_fit(likelihood, -2 * likelihood.log_prob(x)[:, 0], _ABSURD).nonzero()[:, 0]
    if not len(index):
        return []
    # The mean of a thin, curved posterior can lie off it, so these are judged again at their peaks.
    part = likelihood.select(index)
    peaks = sites.find_peaks(part, centre.to(likelihood.device).overall())[0]
    absurd = sites.poor_fit(part, -2 * part.log_prob(list(peaks[..., None].unbind(1)))[:, 0], _ABSURD)
    return np.asarray(posterior.catalog.ids[index[absurd].cpu().numpy()]).tolist()


def remarks(
    posterior: Posterior, population: Population, likelihood: ShearLikelihood, centre: Populations, team: Team
) -> list[str]:
    notes = []
    if "ln1pz" not in posterior.components and posterior.config.model.redshift == "auto":
        notes.append(
            f"All clusters are at z = {posterior.catalog.z_lens[0]:g}, so the model leaves redshift out."
        )
    if team.count(len(likelihood)) < 3:
        notes.append("With so few clusters, the prior dominates the population's posterior.")
    else:
        notes += _on_priors(posterior, population) + _on_concentration(posterior)
    critical = likelihood.bins.critical
    if count := team.count(0 if critical is None else int(critical.count_nonzero())):
        notes.append(f"Bins with a precise |g| above 2: {count:,}. Each is given an error of 0.005 on 1/g.")
    if ids := [name for share in team.gather(_misfits(posterior, likelihood, centre)) for name in share]:
        notes.append(
            f"No halo comes near the profile of {listing(ids, 5)}. A wild bin can move the population."
        )
    return notes
