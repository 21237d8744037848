"""The default route: integrate the clusters out, and infer the population alone."""

from functools import partial

import torch
from torch import Tensor

from pyhier.config import Config
from pyhier.inference import checks, nuts, validation
from pyhier.inference.estimate import Draws, Estimate, summarise_guide, try_guide
from pyhier.inference.flow import Flow
from pyhier.inference.guide import Guide, Schedule, fit_guide
from pyhier.inference.herding import representatives
from pyhier.inference.importance import ImportanceSampler
from pyhier.inference.job import Job, seeded
from pyhier.inference.mode import find_mode
from pyhier.inference.proposal import Proposal, widened
from pyhier.inference.warp import Warp
from pyhier.model import clusters, compilation, sites
from pyhier.model.design import Design
from pyhier.model.gaussian import Site
from pyhier.model.likelihood import ShearLikelihood
from pyhier.model.marginal import MarginalLikelihood
from pyhier.model.population import Population

_MARGIN = 0.6  # refine to this share of the tolerance, so that the check on fresh draws passes
_MOST_ROUNDS = 4
_GUIDE_DRAWS = 600
_LARGE = 30_000  # clusters beyond which the posterior is so nearly Gaussian that few particles serve
_NUTS_ESS_TO_COMPILE, _PAPERS_SIZE = 300, 9  # with more parameters, even the warm-up repays a compile


class Target:
    """The population's posterior, which can refine its own quadrature."""

    def __init__(
        self, population: Population, likelihood: ShearLikelihood, tolerance: float, job: Job
    ) -> None:
        self.population, self._tolerance, self._job = population, tolerance, job
        self._stuck = False
        self.count = job.team.count(len(likelihood))
        self.probes = 96 if self.count < 300 else 48
        job.report("Finding the mode")

        def search() -> tuple[Tensor, ...]:
            mode = find_mode(population, likelihood, job.team)
            return mode.centre, mode.peak, mode.root, *mode.site

        centre, peak, root, *site = job.step("mode", search)
        self.laplace = Guide.of_population(peak, root)
        # Each parameter's sd at the mode with the others held. The posterior's is hardly ever less.
        self.narrowest = torch.cholesky_inverse(root).diagonal().rsqrt()
        job.report("Integrating the clusters")
        self.site = Site(*(field.to(likelihood.device) for field in site))
        with seeded(job.seed, "probes"):
            probes = self.laplace.sample(2 * self.probes)
        # Data cut a scatter off from above as a Gaussian in tau would, much sooner than one in ln tau.
        tau = population.scatters
        probes[:, tau] = peak[tau] + (1 + probes[:, tau] - peak[tau]).clamp(min=0.15).log()
        # The series reaches any narrower population, but none of more than twice the variance.
        reference = peak.clone()
        reference[tau] = peak[tau].maximum(probes[: self.probes, tau].amax(0) - 0.25)
        wide = population.at(reference)
        likelihood = likelihood.at(wide.local)
        if (reference - centre)[tau].abs().max() > 0.15:
            self.site = sites.adapt(likelihood, wide.to(likelihood.device).overall(), self.site)
        design = Design(
            wide.local, likelihood.shared.local(root.norm(dim=1)[len(root) - likelihood.shared.size :]), 0
        )
        self.marginal = MarginalLikelihood(likelihood, self.site, wide, design, job.team)
        self.marginal.prepare(population.at(probes[: self.probes]))
        # Where the posterior curves, some probes fall far off it, and no nodes should be spent on those.
        with torch.no_grad():
            values = self.log_density(torch.cat([peak[None], probes])).nan_to_num(-torch.inf)
        typical = values[1:] > values[0] - population.size / 2 - 2 * population.size**0.5
        self.refine(probes[(~typical).long().argsort(stable=True)[: self.probes]])

    def log_density(self, u: Tensor) -> Tensor:
        """Less the doubt of it, which keeps the guide and the chains from false peaks far outside."""

        def work(u: Tensor) -> Tensor:
            return torch.sub(*self.marginal.log_prob(self.population.at(u)))

        return self._job.team.total(work, u) + self.population.log_prior(u)

    def checked_log_density(self, u: Tensor, log_proposal: Tensor) -> Tensor:
        """The log density, with the doubtful draws that would get some weight integrated afresh."""
        values, doubt = self._job.team.sum(torch.stack(self.marginal.log_prob(self.population.at(u))))
        values = (values + self.population.log_prior(u)).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        log_ratio = values - log_proposal
        index = ((log_ratio > log_ratio.median() - 3) & (doubt != 0)).nonzero()[:, 0]
        if len(index):
            data = self._job.team.sum(self.marginal.direct_log_prob(self.population.at(u[index])))
            values[index] = (data + self.population.log_prior(u[index])).nan_to_num(-torch.inf, -torch.inf)
        return values

    def _reported(self, error: float) -> float:
        self._job.report("Integrating the clusters", None, {"quadrature/error": error})
        return error

    def refine(self, probes: Tensor) -> float:
        return self._reported(self.marginal.refine(self.population.at(probes), _MARGIN * self._tolerance))

    def error(self, probes: Tensor) -> float:
        return self._reported(self.marginal.error(self.population.at(probes)))

    def mend(self, sampler: ImportanceSampler) -> bool:
        """Refine where a sampler's weight has gone, if the error there could spoil the weights."""
        probes = _weighted_draws(sampler, self.population).thinned(self.probes)
        if self._stuck or self.error(probes) <= 3 * self._tolerance:
            return False
        self._stuck = self.refine(probes) > self._tolerance
        return True


def _weighted_draws(sampler: ImportanceSampler, population: Population) -> Draws:
    return Draws.of_weights(sampler.sample.u, sampler.sample.log_density, sampler.weights, population)


def _run_nuts(target: Target, pilot: Draws, config: Config, job: Job, name: str) -> nuts.Chains:
    whitening, device = Warp.fitted(pilot.u[0]), target.marginal.device
    alone = job.team.size == 1 and device.type == "cpu"
    slow = config.ess >= _NUTS_ESS_TO_COMPILE or target.population.size > _PAPERS_SIZE
    worthwhile = slow and target.count < _LARGE
    wanted = worthwhile if config.compile == "auto" else config.compile
    wanted &= target.marginal.likelihood.shared.groups == 1  # sorting clusters by survey cannot be traced
    plan = nuts.Plan(
        150,
        (0.8, 0.95, 0.99),
        adapt_mass=False,
        fused=wanted and alone and compilation.can_compile(device),
        parallel=alone,
    )
    return nuts.sample(
        target.log_density, whitening, target.population, config.nuts, plan, config.ess, job, name
    )


def fit_integrated(likelihood: ShearLikelihood, population: Population, config: Config, job: Job) -> Estimate:
    tolerance = config.quadrature.tolerance
    target = Target(population, likelihood, tolerance, job)
    particles = 32 if target.count < _LARGE else 8
    schedule = Schedule(particles, rate=0.4, window=8, halvings=3, most_steps=1000, adaptive=False)
    fitted = job.step(
        "guide", lambda: fit_guide(target.log_density, target.laplace, schedule, population, job)
    )
    guide = Guide(*fitted["guide"])
    floor = 0.7 * target.narrowest
    proposal: Proposal | Flow = Proposal.around(
        guide.loc, torch.linalg.cholesky(widened(guide.root @ guide.root.T, floor))
    )

    stuck = False
    for round_ in range(_MOST_ROUNDS):
        sampler = ImportanceSampler(
            target.checked_log_density, proposal, floor, population, job, f"importance{round_}"
        )
        sampler.tune(config.ess if config.method == "svi" else 0, partial(target.mend, sampler))
        proposal, draws = sampler.proposal, _weighted_draws(sampler, population)
        last = round_ == _MOST_ROUNDS - 1 or stuck
        # Before a long run, make sure on the pilot that it will not have to be repeated.
        long = config.method == "nuts" or config.ess > 10 * sampler.ess
        if last or not long or target.error(draws.thinned(target.probes)) < 0.85 * tolerance:
            if config.method == "nuts":
                chains = _run_nuts(target, draws, config, job, f"nuts{round_}")
                draws, verdict = Draws.of_chains(chains, population), chains.checks
            else:
                sampler.run(config.ess)
                draws, k = _weighted_draws(sampler, population), sampler.weights.pareto_k
                verdict = checks.of_importance(k, sampler.ess, config.ess, fitted["converged"], sampled=False)
            error = target.error(draws.thinned(target.probes))
            if error <= tolerance or last:
                break
        # Three times as many, evenly spaced, include the draws at which the check failed.
        stuck = target.refine(draws.thinned(3 * target.probes)) > tolerance

    ratios = job.step("guide-check", lambda: try_guide(target.log_density, guide, _GUIDE_DRAWS)[2])
    job.report("Summarising the clusters")
    u = representatives(population, draws.thinned(4000), clusters.draws_for(target.count))
    populations = population.at(u)
    central = likelihood.at(populations.local.mean(0))
    site, missed = sites.look_again(central, populations.to(likelihood.device).average(), target.site)
    table, fewest = clusters.summarise(likelihood, site, populations, target.count)
    verdict |= checks.of_width(float((draws.thinned(4000).std(0) / target.narrowest).min()))
    verdict |= checks.of_quadrature(
        error, tolerance, min(job.team.gather(fewest)), max(job.team.gather(missed))
    )
    each = target.marginal.of_clusters(population.at(draws.thinned(validation.draws_for(target.count))))
    names = [*clusters.columns(likelihood), *validation.COLUMNS]
    columns = dict(zip(names, [*table.T, *validation.leave_one_out(each).T], strict=True))
    summary = summarise_guide(guide, population, ratios, fitted["elbo"])
    return Estimate(draws, columns, site, verdict, summary, target.marginal.census())
