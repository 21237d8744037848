"""The population's posterior with every cluster integrated out, as an ordinary Pyro model."""

from collections.abc import Mapping
from typing import Any

import pyro
import torch
from torch import Tensor

from pyhier.catalog import Catalog
from pyhier.config import ConfigLike, load_config
from pyhier.errors import InputError
from pyhier.inference.laplace import find_mode
from pyhier.inference.model import Model, flatten
from pyhier.inference.resolve import has_redshift, prepare_clusters, resolve_config
from pyhier.inference.skewed_guide import SkewedGuide
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.likelihood import MarginalLikelihood, Mode
from pyhier.marginal.placement import Placement
from pyhier.marginal.refinement import MOST_STEPS, Assessment, Step
from pyhier.population.draws import PopulationDraws
from pyhier.population.population import Population
from pyhier.runtime.context import RunContext, seeded

PROBES = 64  # draws of the posterior at which the quadrature's error is measured
_MOST_HALVINGS = 6
# `weigh` keeps every draw that has this share of the median weight, and 1 in 30 of any.
_LIGHT, _LEAST_CHANCE = 0.1, 1 / 30
_SPARE = 1e10  # ns; it also keeps any draw so cheap that a whole fit of such draws would take less


class MarginalModel(Model):
    """p(theta) prod_i Z_i(theta), as a Pyro model that takes no arguments. Make one with `from_catalog`.

    It has a sample site for each prior, such as ``mu_lnM``, and one factor, ``data``, for all the clusters.
    Every other parameter of ``summary.json`` is a deterministic site. All values are float64.

    Attributes
    ----------
    initial_values
        Each sample site at the posterior's mode, for Pyro's ``init_to_value``.
    quadrature_error
        The most that the integrals over the clusters can move a posterior mean, in sd, as measured at
        draws of a Gaussian about that mode.
    """

    def __init__(
        self,
        clusters: Clusters,
        population: Population,
        tolerance: float = 0.1,
        expected_draws: int = 10_000,
        context: RunContext | None = None,
    ) -> None:
        self.population, self._tolerance, self._cheap = population, tolerance, _SPARE / expected_draws
        self._context = context = context or RunContext()

        def search() -> list[Tensor]:
            with torch.enable_grad():
                mode = find_mode(population, clusters, context)
            return [mode.peak, mode.root, *mode.placement.tensors()]

        peak, root, *placement = context.step("mode", search)
        self.laplace = SkewedGuide.gaussian(peak, root)
        self.initial_values = {site: value[0] for site, value in population.constrain(peak[None])[0].items()}

        context.report("Integrating the clusters")
        with seeded(context.seed, "probes"):
            probes = self.rough_draws(2 * PROBES)
        placed = Placement.of_tensors([field.to(clusters.device) for field in placement])
        self.marginal = MarginalLikelihood(
            clusters, placed, population.at(probes), expected_draws, context.processes
        )
        # Where the posterior curves, some probes fall far off it, and no nodes should be spent on those.
        points = torch.cat([peak[None], probes])
        values = context.processes.sum(self.marginal.estimate(population.at(points))) + population.log_prior(
            points
        )
        far = values[1:] < values[0] - population.size / 2 - 2 * population.size**0.5
        self.quadrature_error = self.refine(probes[far.long().argsort(stable=True)[:PROBES]])

    @classmethod
    def from_catalog(cls, catalog: Catalog, config: ConfigLike = None, **settings: Any) -> "MarginalModel":
        """The model of a catalogue. This finds the posterior's mode, and refines the integrals there.

        Parameters
        ----------
        catalog
            From `read_catalog`, with any observables that the model is to have.
        config, settings
            As for `fit`. By default, the paper's model.
        """
        config = load_config(config, **settings)
        context, catalog = RunContext(config.seed), catalog.prepared(config.cosmology, catalog.config)
        config = resolve_config(catalog, config, context.processes)
        clusters = prepare_clusters(catalog, config, has_redshift(catalog, config), context.processes)
        population = Population(config, clusters.components, clusters.shear.nuisance)
        return cls(clusters, population, config.quadrature.tolerance, context=context)

    def rough_draws(self, count: int) -> Tensor:
        """Coordinates for `log_density`, (count, size), from a Gaussian about the posterior's mode."""
        peak, scatters, u = self.laplace.loc, self.population.scatters, self.laplace.sample(count)
        # Data cut a scatter off from above as a Gaussian in tau would, much sooner than one in ln tau.
        u[:, scatters] = peak[scatters] + (1 + u[:, scatters] - peak[scatters]).clamp(min=0.15).log()
        # Correlations can contradict each other. Such a draw is no population, so it moves towards the mode.
        for _ in range(_MOST_HALVINGS):
            if not (impossible := ~self.population.at(u).are_possible()).any():
                break
            u[impossible] = (u[impossible] + peak) / 2
        return u

    def _log_likelihood(self, values: dict[str, Tensor], to_draws: Any, mode: Mode = "exact") -> Tensor:
        def of_this_process(columns: Tensor) -> Tensor:
            draws: PopulationDraws = to_draws(dict(zip(values, columns.unbind(1), strict=True)))
            return self.marginal.log_prob(draws, mode)

        result = self._context.processes.differentiable_sum(
            of_this_process, torch.stack(list(values.values()), 1)
        )
        return result if mode == "traceable" else result.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def condition_on_data(self, mode: Mode = "exact") -> dict[str, Tensor]:
        values = self.sample_priors()
        flat, shape = flatten(values)
        pyro.factor("data", self._log_likelihood(flat, self.population.draws_of_sites, mode).view(shape))
        return values

    def log_likelihood(self, values: Mapping[str, Tensor | float]) -> Tensor:
        """The log-likelihood of the whole catalogue, up to one constant. It is differentiable.

        It is right to 0.1 plus 2% of its drop from the peak, however far the values are from there.

        Parameters
        ----------
        values
            Numbers, or batches that broadcast, by the names in ``summary.json``. The mu, tau and rho
            of a component that follows a relation are not read.

        Returns
        -------
        Tensor
            Of the batches' shape. It is -inf where no population has those values.
        """
        names = self.population.defining_names
        if missing := [name for name in names if name not in values]:
            raise InputError(f"the log-likelihood needs a value for {', '.join(missing)}")
        flat, shape = flatten({name: values[name] for name in names})
        return self._log_likelihood(flat, self.population.draws_of_reported).view(shape)

    @torch.no_grad()
    def weigh(self, u: Tensor, log_proposal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log density, the log importance ratio and the cost in ns of draws from a proposal, each (S,).

        Far draws have almost no weight, and need direct quadrature most. So a draw that the caches find
        light, and that is dear to make exact, is kept only with some chance, and then counts 1 / chance
        times. This is Russian roulette: it has no bias, however wrong the caches are. The rest get -inf.
        """
        marginal, processes = self.marginal, self._context.processes
        reading, log_prior = marginal.read(self.population.at(u), "sampling"), self.population.log_prior(u)
        estimate = processes.sum(reading.estimate.cpu()) + log_prior - log_proposal
        weight = (estimate - estimate.nanmedian()).exp().nan_to_num(1.0)
        cost = processes.sum(marginal.hand_over_cost(reading))
        reading_cost = marginal.draw_cost()
        chance = torch.maximum(weight / _LIGHT, max(self._cheap, reading_cost) / cost).clamp(_LEAST_CHANCE, 1)
        kept = processes.deal([torch.rand_like(chance) < chance] * processes.size)
        log_density = processes.sum(marginal.hand_over(reading, kept)) + log_prior
        log_density = log_density.where(kept & log_density.isfinite(), -torch.inf)
        return log_density, log_density - log_proposal - chance.log(), reading_cost + chance * cost

    def refine(self, probes: Tensor) -> float:
        """Make the integrals precise at some draws of the posterior, (P, size), and return their error."""
        steps = iter(range(MOST_STEPS + 1))

        def report(found: Assessment, step: Step | None) -> None:
            share = next(steps) / MOST_STEPS if step else 1.0
            self._context.report("Integrating the clusters", share, {"quadrature/error": found.error})

        return self.marginal.refine(self.population.at(probes), self._tolerance, report)

    def error(self, probes: Tensor) -> float:
        """The most that the integrals move any posterior mean, in sd, given posterior draws (P, size)."""
        error = self.marginal.assess(self.population.at(probes).to(self.marginal.clusters.device)).error
        self._context.report("Integrating the clusters", None, {"quadrature/error": error})
        return error
