"""The population's parameters: their priors, and the distribution of clusters that they describe.

The paper's components (ln M, ln c, ln(1+z)) follow N(mu, diag(tau) Omega diag(tau)), with normal priors on
mu, Gamma priors on tau and an LKJ prior on Omega (eqs. 3, 4 and 7). Omega is built from partial
correlations, under which LKJ is a product of Beta distributions (Lewandowski, Kurowicka and Joe 2009). That
gives one prior for each number, and exact draws; torch's `LKJCholesky.sample` is wrong in three dimensions.

A population has three descriptions, each for S draws:

- *sites*: one number for each prior, as a Pyro model samples them;
- *coordinates*: the unconstrained vector u, (S, size), in which a fit moves;
- *reported* parameters: those of ``summary.json``.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to
from torch.nn.functional import pad

from pyhier.likelihood.nuisance import NuisanceParameters
from pyhier.population import mixture
from pyhier.population.draws import HALO_MASS, LENSING_MASS, REDSHIFT, SIZE, PopulationDraws
from pyhier.population.gaussian import Gaussian, regress
from pyhier.population.mixture import Mixture
from pyhier.population.priors import Correlation, prior_of
from pyhier.population.published import published
from pyhier.population.relations import Relation
from pyhier.specification import COMPONENTS, Specification, parameter_names

Values = Mapping[str, Tensor]

# The correlation of mass and concentration at fixed redshift. Without a redshift it is plain rho_lnM_lnc.
_PARTIAL = "partial_rho_lnM_lnc"


class _State(NamedTuple):
    """S draws, with the components in the order in which they are generated: `Population._generated`."""

    mean: Tensor  # (S, d)
    root: Tensor  # (S, d, d), lower triangular
    mixture: Mixture | None
    nuisance: Values


class Population:
    """The parameters of a population of some components under a resolved specification, in float64.

    Parameters
    ----------
    components
        The paper's, perhaps without the redshift, and then any observables, such as "lnT".
    held
        Sites to hold at a number, in place of their prior.

    Attributes
    ----------
    priors
        Each site's distribution.
    coordinates
        What each entry of u stands for.
    names
        The reported parameters.
    fixed
        Any mu, tau or rho that is a constant of the model, and so is not among the ``names``.
    """

    def __init__(
        self,
        specification: Specification,
        components: Sequence[str] = COMPONENTS,
        nuisance: NuisanceParameters | None = None,
        held: Mapping[str, float] | None = None,
    ) -> None:
        self.components, self.nuisance = tuple(components), nuisance or NuisanceParameters()
        self._evolves = "ln1pz" in components
        core = self.components[: 2 + self._evolves]
        self._observables = self.components[len(core) :]
        self._generated = (*core[2:], "lnM", "lnc", *self._observables)  # each depends on those before it
        self._mass_on_concentration = _PARTIAL if self._evolves else "rho_lnM_lnc"
        shape = specification.population
        self._parts = shape.components if shape.shape == "mixture" else 1
        self._pivot_ln1pz = math.log1p(shape.pivot_redshift or 0)

        mass_function, self._relation = published(specification, self._evolves, "cpu")
        self._held = dict(held or {})
        if mass_function:  # it is this Gaussian, times a factor that joins each cluster's likelihood
            pivot = mass_function.pivot
            self._held |= {"mu_lnM": pivot.ln_mass, "tau_lnM": pivot.width, "rho_lnM_ln1pz": 0.0}
        self.fixed = {name: value for name, value in self._held.items() if name in parameter_names(core)}
        if self._held.get(_PARTIAL) == 0 and 0 in map(self._held.get, ["rho_lnM_ln1pz", "rho_lnc_ln1pz"]):
            self.fixed["rho_lnM_lnc"] = 0.0
        if self._relation:  # the sites of ln c are then those of its residual about the relation
            self._held |= dict.fromkeys(["mu_lnc", self._mass_on_concentration, "rho_lnc_ln1pz"], 0.0)
            if mass_function and not self._evolves:
                self.fixed["mu_lnc"] = self._relation.ln_c
        self._tau_lnc = "scatter_lnc" if self._relation else "tau_lnc"

        self._relations = [
            Relation(name, self._generated[: self._generated.index(name)]) for name in self._observables
        ]
        self.priors = self._priors(specification, core)
        of_relations = {site for relation in self._relations for site in relation.sites}
        self._transforms = {n: biject_to(p.support) for n, p in self.priors.items() if n not in of_relations}
        self.coordinates = [*self._transforms, *(name for r in self._relations for name in r.coordinates)]

        self._regressed = ["lnc"] * bool(mass_function or self._relation) + list(self._observables)
        self.names = [name for name in parameter_names(components) if name not in self.fixed]
        for name in self._regressed:
            covariates = [] if name == "lnc" and self._relation else ["lnM", *core[2:]]
            self.names += [*(f"slope_{name}_{covariate}" for covariate in covariates), f"scatter_{name}"]
        self.names += mixture.names(self._parts) + list(self.nuisance.free)

    def _priors(self, specification: Specification, core: Sequence[str]) -> dict[str, dist.TorchDistribution]:
        stated = specification.priors
        of_core = {name: getattr(stated, name) for name in core}
        priors = {f"mu_{name}": prior_of(dist.Normal, p.mu_mean, p.mu_sd) for name, p in of_core.items()}
        for name, prior in of_core.items():
            site = self._tau_lnc if name == "lnc" else f"tau_{name}"
            priors[site] = prior_of(dist.Gamma, prior.tau_shape, prior.tau_rate)
        shapes = {self._mass_on_concentration: stated.lkj_concentration}
        if self._evolves:
            shapes |= dict.fromkeys(["rho_lnM_ln1pz", "rho_lnc_ln1pz"], stated.lkj_concentration + 0.5)
        priors |= {site: prior_of(Correlation, shape) for site, shape in shapes.items()}
        priors |= {site: prior_of(dist.Normal, *pair) for site, pair in mixture.priors(self._parts).items()}
        priors |= {name: parameter.distribution() for name, parameter in self.nuisance.free.items()}
        for relation in self._relations:
            priors |= relation.priors(stated.observables[relation.name[2:]])
        return {site: prior for site, prior in priors.items() if site not in self._held}

    @property
    def size(self) -> int:
        return len(self.coordinates)

    @property
    def scatters(self) -> list[int]:
        """The entries of u that are logarithms of the components' scatters."""
        return [i for i, name in enumerate(self.coordinates) if name.startswith(("tau_", "scatter_"))]

    def constrain(self, u: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The sites at coordinates (S, size), and the log Jacobian of that map."""
        values, log_jacobian = {}, u.new_zeros(len(u))
        for (site, transform), column in zip(self._transforms.items(), u.unbind(1), strict=False):
            values[site] = transform(column)
            log_jacobian = log_jacobian + transform.log_abs_det_jacobian(column, values[site])
        if self._relations:
            mean, root = self._core(values)
            blocks = u[:, len(self._transforms) :].split([len(r.coordinates) for r in self._relations], 1)
            for relation, block in zip(self._relations, blocks, strict=True):
                own, own_jacobian = relation.constrain(block, root)
                values, log_jacobian = values | own, log_jacobian + own_jacobian
                mean, root = relation.extend(mean, root, values)
        return values, log_jacobian

    def unconstrain(self, values: Values) -> Tensor:
        """The inverse of `constrain`."""
        blocks = [transform.inv(values[site])[:, None] for site, transform in self._transforms.items()]
        mean, root = self._core(values)
        for relation in self._relations:
            blocks.append(relation.unconstrain(values, root))
            mean, root = relation.extend(mean, root, values)
        return torch.cat(blocks, 1)

    def log_prior(self, u: Tensor) -> Tensor:
        """The prior's log density in the coordinates, (S,)."""
        values, log_jacobian = self.constrain(u)
        return sum((prior.log_prob(values[site]) for site, prior in self.priors.items()), log_jacobian)

    def prior_mean(self) -> Tensor:
        """The coordinates of the priors' means, (size,)."""
        return self.unconstrain({site: prior.mean[None] for site, prior in self.priors.items()})[0]

    def coordinate_widths(self) -> Tensor:
        """Roughly the prior's sd along each coordinate, (size,)."""
        widths = [
            self.nuisance.free[name].width if name in self.nuisance.free
            else float(self.priors[name].stddev) if name.startswith(("mu_", "mixture_"))
            else 1.0
            for name in self.coordinates
        ]  # fmt: skip
        return torch.tensor(widths, dtype=torch.float64)

    def sample_prior(self, count: int) -> Tensor:
        """Coordinates drawn from the prior, with torch's generator."""
        return self.unconstrain({site: prior.sample((count,)) for site, prior in self.priors.items()})

    def _core(self, values: Values) -> tuple[Tensor, Tensor]:
        """The mean and root of the paper's components, in the order of ``_generated``."""
        one = torch.ones_like(next(iter(values.values())))
        site = {name: value * one for name, value in self._held.items()} | dict(values)
        zero, partial = 0 * one, site[self._mass_on_concentration]
        # Each row is one component, as a sum over independent normals: for redshift, mass and concentration.
        mass_z, c_z = (site[f"rho_{name}_ln1pz"] if self._evolves else zero for name in ("lnM", "lnc"))
        rest_of_c = (1 - c_z**2).sqrt()
        mass = torch.stack([mass_z, (1 - mass_z**2).sqrt(), zero], 1) * site["tau_lnM"][:, None]
        c = torch.stack([c_z, rest_of_c * partial, rest_of_c * (1 - partial**2).sqrt()], 1)
        c, mu_c = c * site[self._tau_lnc][:, None], site["mu_lnc"]
        mu_z, tau_z = (site["mu_ln1pz"], site["tau_ln1pz"]) if self._evolves else (zero, zero)
        redshift = torch.stack([tau_z, zero, zero], 1)
        if relation := self._relation:
            mu_c = relation.plane(site["mu_lnM"], mu_z)
            c = c + relation.mass_slope * mass + relation.redshift_slope * redshift
        kept = slice(0 if self._evolves else 1, None)
        mean, root = torch.stack([mu_z, site["mu_lnM"], mu_c], 1), torch.stack([redshift, mass, c], 1)
        return mean[:, kept], root[:, kept, kept]

    def _from_sites(self, values: Values) -> _State:
        mean, root = self._core(values)
        for relation in self._relations:
            mean, root = relation.extend(mean, root, values)
        shape, mass = None, self._generated.index("lnM")
        if self._parts > 1:
            sites = torch.stack([values[site] for site in mixture.priors(self._parts)], 1)
            shape = Mixture.of(sites, root[:, mass, mass])
        return _State(mean, root, shape, {name: values[name] for name in self.nuisance.free})

    def _from_reported(self, values: Values) -> _State:
        one = torch.ones_like(next(iter(values.values())))
        values = {name: value * one for name, value in self.fixed.items()} | dict(values)
        order = self._generated
        mean, tau = (torch.stack([values[f"{kind}_{name}"] for name in order], 1) for kind in ("mu", "tau"))
        rho = [[values.get(f"rho_{a}_{b}", values.get(f"rho_{b}_{a}", one)) for a in order] for b in order]
        lower, failed = torch.linalg.cholesky_ex(torch.stack([torch.stack(row, 1) for row in rho], 1))
        possible = (failed == 0) & (tau >= 0).all(1)
        root = tau[:, :, None] * lower.where(possible[:, None, None], torch.nan)
        shape = Mixture.from_reported(values, self._parts) if self._parts > 1 else None
        return _State(mean, root, shape, {name: values[name] for name in self.nuisance.free})

    @property
    def defining_names(self) -> list[str]:
        """The reported parameters that `draws_of_reported` reads. The others follow from them."""
        return [name for name in self.names if not name.startswith(("slope_", "scatter_"))]

    def reported(self, values: Values) -> dict[str, Tensor]:
        """The reported parameters at some values of the sites."""
        state, order = self._from_sites(values), [self._generated.index(name) for name in self.components]
        covariance = state.root[:, order] @ state.root[:, order].mT
        tau = covariance.diagonal(0, 1, 2).sqrt()
        pairs = combinations(range(len(order)), 2)
        rho = [covariance[:, i, j] / (tau[:, i] * tau[:, j]) for i, j in pairs]
        columns = [*state.mean[:, order].unbind(1), *tau.unbind(1), *rho]
        result = dict(zip(parameter_names(self.components), columns, strict=True)) | dict(state.nuisance)
        if self._regressed:
            covariates = [0, 2][: 1 + self._evolves]  # mass and redshift
            slopes, variance = regress(covariance, covariates)
            for name in self._regressed:
                i = self.components.index(name)
                result[f"scatter_{name}"] = variance[:, i].sqrt()
                result |= {
                    f"slope_{name}_{self.components[j]}": slopes[:, k, i] for k, j in enumerate(covariates)
                }
        result |= state.mixture.reported() if state.mixture else {}
        return {name: result[name] for name in self.names}

    def parameters(self, u: Tensor) -> Tensor:
        """The reported parameters at coordinates (..., size), in the order of ``names`` on the last axis."""
        values = self.reported(self.constrain(u.reshape(-1, self.size))[0])
        return torch.stack(list(values.values()), 1).view(*u.shape[:-1], -1)

    def draws_of_sites(self, values: Values) -> PopulationDraws:
        return self._draws(self._from_sites(values))

    def draws_of_reported(self, values: Values) -> PopulationDraws:
        return self._draws(self._from_reported(values))

    def at(self, u: Tensor) -> PopulationDraws:
        """The populations at coordinates (S, size), or the one at (size,)."""
        return self.draws_of_sites(self.constrain(torch.atleast_2d(u))[0])

    def _draws(self, state: _State) -> PopulationDraws:
        # Each variable as one row: its mean, then its loading on each normal. The axes are (row, K, S).
        rows = torch.cat([state.mean[:, :, None], state.root], 2).permute(1, 2, 0)[:, :, None]
        log_weights = torch.zeros_like(rows[0, 0])
        if state.mixture:
            weight, offset, width = (field.T for field in state.mixture)
            mass = self._generated.index("lnM")
            slopes = rows[:, 1 + mass] / rows[mass, 1 + mass]  # of every component on ln M, at fixed redshift
            columns = list(rows.expand(-1, -1, self._parts, -1).unbind(1))
            columns[0], columns[1 + mass] = columns[0] + slopes * offset, slopes * width
            rows, log_weights = torch.stack(columns, 1), weight.log()
        row = dict(zip(self._generated, rows, strict=True))

        variables, lensing_mass = {}, row["lnM"]
        if self.nuisance.acting("lensing_mass"):
            row = {name: pad(value, (0, 0, 0, 0, 0, 1)) for name, value in row.items()}  # one more normal
            variables[HALO_MASS], lensing_mass = row["lnM"], self._lensing_mass(row, state.nuisance)
        variables |= {name: row[name] for name in self._observables}
        variables |= {LENSING_MASS: lensing_mass, SIZE: lensing_mass / 3 - row["lnc"]}
        variables |= {REDSHIFT: row["ln1pz"]} if self._evolves else {}
        table = torch.stack(list(variables.values()))
        parts = Gaussian.from_loadings(tuple(variables), table[:, 0], table[:, 1:])
        return PopulationDraws(parts, log_weights, self.nuisance.on_profiles(state.nuisance, len(state.mean)))

    def _lensing_mass(self, row: Values, nuisance: Values) -> Tensor:
        """The row of ln(lensing mass): ln M, plus each effect's linear function of ln M and z, and noise."""
        ln_mass = row["lnM"]
        # The function is read off at three points: the origin, and one step along each argument.
        at_mass, at_redshift = ln_mass.new_tensor([[0, 1, 0], [0, 0, 1]])[..., None]
        at_redshift = at_redshift if self._evolves else 0 * at_redshift + self._pivot_ln1pz
        mean, variance = ln_mass.new_zeros(3, 1), ln_mass.new_zeros(3, 1)
        for effect in self.nuisance.acting("lensing_mass"):
            moments = effect.lensing_mass(
                at_mass, at_redshift, self.nuisance.for_population(effect, nuisance)
            )
            assert moments is not None
            mean, variance = mean + moments[0], variance + moments[1] ** 2
        intercept, mass_slope, redshift_slope = mean[0], mean[1] - mean[0], mean[2] - mean[0]
        result = (1 + mass_slope) * ln_mass + (redshift_slope * row["ln1pz"] if self._evolves else 0)
        scatter = (variance[0] + 1e-300).sqrt().expand_as(result[-1])
        return torch.cat([result[:1] + intercept, result[1:-1], scatter[None]])
