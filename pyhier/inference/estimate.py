"""What either treatment of the clusters hands back, before it is named and tabulated."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhier.inference.guide import Guide
from pyhier.inference.model import LogDensity
from pyhier.inference.nuts import Chains
from pyhier.inference.posterior import Check, GuideSummary, Parameter
from pyhier.inference.skewed_guide import SkewedGuide
from pyhier.inference.weights import Weights, smooth
from pyhier.marginal.placement import Placement
from pyhier.population.population import Population
from pyhier.quantiles import QUANTILES


class Draws(NamedTuple):
    """Equally weighted draws of the population, with the best estimates that the sampler has."""

    u: Tensor  # (chain, draw, size), unconstrained
    statistics: dict[str, np.ndarray]
    estimates: dict[str, np.ndarray]  # by field of `Parameter`

    @classmethod
    def of_chains(cls, chains: Chains, population: Population) -> "Draws":
        u = chains.x[..., : population.size]
        sd, mean = torch.std_mean(population.parameters(u), (0, 1))
        return cls(u, chains.statistics, {"mean": mean.numpy(), "sd": sd.numpy(), **chains.diagnostics})

    @classmethod
    def of_weights(cls, u: Tensor, log_density: Tensor, weights: Weights, population: Population) -> "Draws":
        moments = weights.moments(population.parameters(u).nan_to_num(0, 0, 0))
        index = weights.resample(len(u))
        estimates = {name: value.numpy() for name, value in zip(("mean", "sd", "ess"), moments, strict=True)}
        return cls(u[None, index], {"lp": log_density[None, index].numpy()}, estimates)

    def thinned(self, count: int) -> Tensor:
        """Evenly spaced draws."""
        flat = self.u.flatten(0, 1)
        count = min(count, len(flat))
        return flat[(2 * torch.arange(count) + 1) * len(flat) // (2 * count)]

    def named(self, population: Population) -> tuple[dict[str, np.ndarray], dict[str, Parameter]]:
        """Each reported parameter's draws, (chain, draw), and its summary."""
        values = population.parameters(self.u).permute(2, 0, 1).contiguous().numpy()
        keys = ("q16", "q50", "q84")
        quantiles = np.quantile(values.reshape(len(values), -1), [QUANTILES[key] for key in keys], axis=1)
        fields = self.estimates | dict(zip(keys, quantiles, strict=True))
        summaries = {
            name: Parameter(**{key: float(np.nan_to_num(column[i])) for key, column in fields.items()})
            for i, name in enumerate(population.names)
        }
        return dict(zip(population.names, values, strict=True)), summaries

    def hidden(self, population: Population) -> dict[str, np.ndarray]:
        """The draws, (chain, draw), of each of the population's ``hidden`` parameters."""
        if not population.hidden:
            return {}
        sites = population.constrain(self.u.flatten(0, 1))[0]
        values = population.reported(sites, population.hidden)
        return {name: x.contiguous().view(self.u.shape[:2]).numpy() for name, x in values.items()}


class Estimate(NamedTuple):
    """The draws, the clusters and the checks of one fit."""

    draws: Draws
    clusters: dict[str, Tensor]  # this process's rows of `cluster_posteriors.columns`, and any others
    placement: Placement
    checks: dict[str, Check]
    guide: GuideSummary
    work: dict[str, int]


@torch.no_grad()
def try_guide(
    log_density: LogDensity, guide: Guide | SkewedGuide, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Draws of a guide, their log density, and their log importance ratio."""
    x = guide.sample(count)
    values = torch.cat([log_density(part) for part in x.split(max(2**22 // x.shape[1], 1))])
    return x, values, values - guide.log_prob(x)


def summarise_guide(
    guide: Guide | SkewedGuide, population: Population, log_ratio: Tensor, elbo: list[float]
) -> GuideSummary:
    """What the guide alone says, given the log importance ratios of some of its draws."""
    uniform = torch.quasirandom.SobolEngine(population.size, scramble=True, seed=0).draw(
        4096, dtype=torch.float64
    )
    if isinstance(guide, Guide):  # leave its clusters out
        guide = SkewedGuide.gaussian(guide.loc[: population.size], guide.root)
    u = guide.transform(torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)))
    sd, mean = torch.std_mean(population.parameters(u), 0)
    rows = zip(population.names, mean.tolist(), sd.tolist(), strict=True)
    finite = [value for value in elbo if np.isfinite(value)]
    return GuideSummary(
        {name: {"mean": m, "sd": s} for name, m, s in rows}, smooth(log_ratio).pareto_k, finite
    )
