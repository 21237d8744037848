"""The paper's joint model (eq. 10), with every cluster sampled, as an ordinary Pyro model."""

import math
from typing import TYPE_CHECKING, Literal

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyhier.inference.laplace import starting_point
from pyhier.inference.model import Model, flatten
from pyhier.marginal import cluster_posteriors as posteriors
from pyhier.marginal.closed_terms import ClosedTerms
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.likelihood import Mode
from pyhier.marginal.peaks import find_peaks
from pyhier.population.draws import LENSING_MASS, PopulationDraws
from pyhier.population.gaussian import Gaussian
from pyhier.population.population import Population
from pyhier.population.resolve import resolve_model
from pyhier.runtime.processes import ProcessGroup
from pyhier.specification import COMPONENTS, Specification

if TYPE_CHECKING:
    from pyhier.catalog import Catalog

_ROUGH_ROUNDS = 4


def _in_mass_and_concentration(gaussian: Gaussian) -> Gaussian:
    """A Gaussian of the latent variables, with ln c in place of the size."""

    def convert(rows: Tensor) -> Tensor:
        return torch.cat([rows[:1], rows[:1] / 3 - rows[1:2], rows[2:]])

    return Gaussian.from_loadings(
        COMPONENTS[: len(gaussian.names)], convert(gaussian.mean), convert(gaussian.root)
    )


class JointModel(Model):
    """The population and every cluster, as a Pyro model with no arguments. Make one with `from_catalog`.

    It has the sample sites of `MarginalModel` and, in the plate ``clusters``, ``lnM_raw``, ``lnc_raw`` and,
    with redshift errors, ``ln1pz_raw``. A raw value is the component itself where it is centred, and a
    standard normal where it is not. The deterministic sites ``lnM`` (the lensing mass), ``lnc`` and ``ln1pz``
    hold the components. Observables, offsets and the parts of a mixture are summed over. Pyro's default
    start is ln M = 0: pass ``init_to_value(values=model.initial_values)``.

    Parameters
    ----------
    centered
        "auto" centres a component of a cluster where its data say more about it than the population does.
    """

    plates = 1

    def __init__(
        self, clusters: Clusters, population: Population, centered: bool | Literal["auto"] = "auto"
    ) -> None:
        self.clusters, self.population, self._closed = clusters, population, ClosedTerms(clusters)
        self.latent = COMPONENTS[: len(clusters.latents)]
        u, prior, peaks = self._rough_fit()
        variance, own_variance = (gaussian.root.square().sum(1) for gaussian in (prior, peaks))
        information = (variance / own_variance - 1).clamp(min=0)  # the data's precision over the prior's
        self._centered = information > 2 if centered == "auto" else torch.full_like(information, centered) > 0
        raw = torch.where(self._centered, peaks.mean, prior.whiten(list(peaks.mean)))
        self.start = torch.cat([u, raw.flatten().cpu()])
        self.initial_values = {
            site: value.squeeze(0) for site, value in self._sites(self.start[None])[0].items()
        }
        # Roughly the posterior sd of each raw value, (d, N).
        self.initial_scales = (1 + information).rsqrt() * torch.where(self._centered, variance.sqrt(), 1.0)

    @classmethod
    def from_catalog(
        cls,
        catalog: "Catalog",
        config: Specification | None = None,
        *,
        centered: bool | Literal["auto"] = "auto",
        device: str = "cpu",
    ) -> "JointModel":
        """The model of a catalogue under a `Config`; by default, the paper's."""
        config = resolve_model(catalog, config or Specification(), with_redshift=True)
        clusters = Clusters.from_catalog(catalog, config, device=device)
        return cls(clusters, Population(config, clusters.components, clusters.shear.nuisance), centered)

    def _rough_fit(self) -> tuple[Tensor, Gaussian, Gaussian]:
        """A population with the moments of the clusters' peaks, their priors under it, and those peaks."""
        clusters, coordinates = self.clusters, self.population.coordinates
        u = starting_point(self.population, clusters, ProcessGroup())
        for round_ in range(_ROUGH_ROUNDS + 1):
            prior = clusters.prior(self.population.at(u).to(clusters.device).overall())
            peaks = _in_mass_and_concentration(find_peaks(clusters, prior).within(prior))
            for name in self.latent[:2] if round_ < _ROUGH_ROUNDS else ():
                values = peaks.mean_of(name)
                variance = values.var(correction=0) + peaks.variance(name).mean() + 0.4 / len(clusters) ** 2
                for key, value in (f"mu_{name}", values.mean()), (f"tau_{name}", variance.log() / 2):
                    if key in coordinates:
                        u[coordinates.index(key)] = value.cpu()
        return u, _in_mass_and_concentration(prior), peaks

    def _sites(self, x: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """`constrain`, with no axis for the plate on the population's sites."""
        values, log_jacobian = self.population.constrain(x[:, : self.population.size])
        raw = x[:, self.population.size :].to(self.clusters.device).chunk(len(self.latent), 1)
        return values | {
            f"{name}_raw": value for name, value in zip(self.latent, raw, strict=True)
        }, log_jacobian

    def constrain(self, x: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The coordinates are the population's, and then the raw values of each component in turn."""
        values, log_jacobian = self._sites(x)
        return {site: value.view(len(x), -1) for site, value in values.items()}, log_jacobian

    def _parts(self, draws: PopulationDraws, x: list[Tensor]) -> list[tuple[dict, Tensor]]:
        """Each part's `hidden_variables`, and its weight times its density of x and all but the shear."""
        measurements = self.clusters.measurements.select(
            torch.arange(len(self.clusters), device=x[0].device)[None]
        )
        parts = []
        for k, log_weight in enumerate(draws.log_weights):
            joint, log_density = measurements.condition(draws.part(k).map(lambda field: field[..., None]))
            prior = joint.from_name(LENSING_MASS)
            hidden, log_hidden = posteriors.hidden_variables(
                self.clusters, joint, list(prior.whiten(x)[:, None])
            )
            parts.append((hidden, log_weight[:, None] + log_density + prior.log_prob(x)[None] + log_hidden))
        return parts

    def condition_on_data(self, mode: Mode = "exact") -> dict[str, Tensor]:
        clusters, values = self.clusters, self.sample_priors()
        flat, shape = flatten(values)
        draws, count = self.population.draws_of_sites(flat).to(clusters.device), len(clusters)
        every = clusters.select(torch.arange(count, device=clusters.device)[None])
        prior = _in_mass_and_concentration(
            every.condition(draws.overall().map(lambda field: field[..., None]))[0]
        )

        def in_plate(value: Tensor) -> Tensor:
            return value.expand(math.prod(shape), count).reshape(*shape[:-1], count)

        sampled: dict[str, Tensor] = {}
        with pyro.plate("clusters", count, dim=-1, device=str(clusters.device)):
            for centered, name in zip(self._centered.flip(0), reversed(self.latent), strict=True):
                step = prior.from_name(name).given(sampled)
                mean, sd = in_plate(step.mean[0]), in_plate(step.root[0, 0])
                raw = pyro.sample(f"{name}_raw", dist.Normal(mean.where(centered, 0), sd.where(centered, 1)))
                value = pyro.deterministic(name, raw.where(centered, mean + sd * raw), event_dim=0)
                sampled[name] = value.reshape(-1, count)
            x = self._latents(sampled)
            # The sites came from one Gaussian. This turns their density into that of the whole population.
            log_density = torch.cat([term for _, term in self._parts(draws, x)]).logsumexp(0)
            log_density = log_density - prior.log_prob([sampled[name] for name in self.latent])
            log_factor = posteriors.log_factors(clusters, [value[None, None] for value in x], draws.nuisance)[
                0
            ][0]
            pyro.factor("data", in_plate(log_factor + log_density + self._closed.of_clusters(draws).T))
        return values

    def _latents(self, components: dict[str, Tensor]) -> list[Tensor]:
        """`Clusters.latents`, from ln M, ln c and any redshift. The map has a Jacobian of 1."""
        ln_mass, ln_c, *redshift = (components[name] for name in self.latent)
        return [ln_mass, ln_mass / 3 - ln_c, *redshift]

    def summarise_clusters(self, x: Tensor) -> Tensor:
        """The `cluster_posteriors.columns` as rows, from equally weighted draws of the coordinates."""
        traces = [self.trace(self.constrain(part)[0]) for part in x.split(max(2**19 // x.shape[1], 1))]
        latents = self._latents(
            {name: torch.cat([trace[name]["value"] for trace in traces]) for name in self.latent}
        )
        clusters, points = self.clusters, [value[None] for value in latents]
        draws = self.population.at(x[:, : self.population.size]).to(clusters.device)
        log_centred = posteriors.log_factors(clusters, [value[None] for value in points], draws.nuisance)[1]
        spare = posteriors.spread_nodes(1, 1, len(x), 2, x.dtype, clusters.device)[1]
        nodes = posteriors.joined(
            [
                posteriors.WeightedNodes(points, term, hidden, log_centred, spare)
                for hidden, term in self._parts(draws, latents)
            ]
        )
        return posteriors.tabulate(clusters, nodes, nodes.log_weight.softmax(0) / len(x)).cpu()
