"""The population's parameters: their priors, and the distribution of clusters that they describe.

The paper's components (ln M, ln c, ln(1+z)) follow N(mu, diag(tau) Omega diag(tau)), with normal priors on
mu, Gamma priors on tau and an LKJ prior on Omega (eqs. 3, 4 and 7). Omega is built from partial
correlations, under which LKJ is a product of Beta distributions (Lewandowski, Kurowicka and Joe 2009). That
gives one prior for each number, and exact draws; torch's `LKJCholesky.sample` is wrong in three dimensions.

Each observable follows one of the `relations`. So does ln c, where the config states one, where it is held
at a published one, and under a mass function.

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
from pyhier.population.eddington import EddingtonBias
from pyhier.population.gaussian import Gaussian
from pyhier.population.lensing_mass import LensingMass
from pyhier.population.mixture import Mixture
from pyhier.population.priors import lkj, prior_of
from pyhier.population.published import published
from pyhier.population.relations import Relation, Residual, Stated, TotalCoordinates, relations_of
from pyhier.specification import COMPONENTS, Specification, parameter_names

Values = Mapping[str, Tensor]

# The correlation of mass and concentration at fixed redshift. Without a redshift it is plain rho_lnM_lnc.
_PARTIAL = "partial_rho_lnM_lnc"
_OF_REDSHIFT = ("mu_ln1pz", "tau_ln1pz")
_LINEAR = ("mu_", "mixture_", "norm_", "slope_")  # sites that are their own coordinates


class _State(NamedTuple):
    """S draws, with the components in the order in which they are generated: `Population._generated`."""

    mean: Tensor  # (S, d)
    root: Tensor  # (S, d, d), lower triangular
    mixture: Mixture | None
    nuisance: Values  # and the correlations of the lensing mass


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
        Any of those that is a constant of the model, and so is not among the ``names``.
    hidden
        Under a mass function, the mu, tau and rho of the Gaussian that it multiplies. They mean nothing to
        users, and are not among the ``names``.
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
        self._covariates = ("ln1pz", "lnM") if self._evolves else ("lnM",)
        self._observables = self.components[len(self._covariates) + 1 :]
        self._generated = (*self._covariates, "lnc", *self._observables)  # each depends on those before it
        tables = specification.observables
        self._gaussian_first = tuple(sorted(self._observables, key=lambda x: not tables[x[2:]].is_gaussian))
        self._mass_on_concentration = _PARTIAL if self._evolves else "rho_lnM_lnc"
        shape = specification.population
        self._parts = shape.components if shape.shape == "mixture" else 1
        self._mass_function = shape.shape == "mass_function"

        self._relations = relations_of(specification, self._covariates, self._observables)
        self._papers = self._generated[: len(self._generated) - len(self._relations)]
        only_ln1pz = None if self._evolves else math.log1p(shape.pivot_redshift or 0)
        self._lensing_mass = LensingMass(self.nuisance, ("lnc", *self._observables), only_ln1pz)
        stated = self._stated(specification) | self._lensing_mass.stated | dict(held or {})
        self.priors = {site: x for site, x in stated.items() if not isinstance(x, float | int)}
        self._held = {site: x for site, x in stated.items() if isinstance(x, float | int)}

        function, cut = published(specification, self._evolves, "cpu")[0], specification.selection
        self._eddington = function and cut and EddingtonBias.of(function, f"ln{cut.observable}")
        self._totals = {
            relation.name: TotalCoordinates(relation, self._generated[: self._generated.index(relation.name)])
            for relation in self._relations
            if self._suits_total_coordinates(relation)
        }
        in_totals = {site for total in self._totals.values() for site in total.relation.stated}
        self._transforms = {n: biject_to(p.support) for n, p in self.priors.items() if n not in in_totals}
        self.coordinates = [*self._transforms, *(n for total in self._totals.values() for n in total.names)]

        self.hidden = [
            name for name in parameter_names(components) if self._mass_function and name not in _OF_REDSHIFT
        ]
        values = self._at_arbitrary_sites()
        constant = {name for name, x in values.items() if (x - x[0]).abs().max() < 1e-11}
        shown = [name for name in values if name not in self.hidden]
        self.fixed = {name: round(float(values[name][0]), 12) + 0.0 for name in shown if name in constant}
        self.names = [name for name in shown if name not in constant]

    def _stated(self, specification: Specification) -> Stated:
        """The prior of each site, or the number that it is held at."""
        tables = {name: getattr(specification.priors, name) for name in COMPONENTS if name in self._papers}
        stated: Stated = {f"mu_{x}": prior_of(dist.Normal, p.mu_mean, p.mu_sd) for x, p in tables.items()}
        stated |= {f"tau_{x}": prior_of(dist.Gamma, p.tau_shape, p.tau_rate) for x, p in tables.items()}
        shape = specification.priors.lkj_concentration
        if "lnc" in tables:
            stated[self._mass_on_concentration] = lkj(shape)
        if self._evolves:
            stated |= {f"rho_{name}_ln1pz": lkj(shape + 0.5) for name in tables if name != "ln1pz"}
        if self._mass_function:  # it is this Gaussian, times a factor that joins each cluster's likelihood
            config = specification.population
            assert config.pivot_mass and config.pivot_width
            stated |= {"mu_lnM": math.log(config.pivot_mass), "tau_lnM": config.pivot_width}
            stated |= {"rho_lnM_ln1pz": 0.0}
        stated |= {site: prior_of(dist.Normal, *pair) for site, pair in mixture.priors(self._parts).items()}
        stated |= {name: parameter.distribution() for name, parameter in self.nuisance.free.items()}
        for relation in self._relations:
            stated |= relation.stated
        return stated

    def _suits_total_coordinates(self, relation: Relation) -> bool:
        all_free = all(site in self.priors for site in relation.stated)
        all_partial = all(site.startswith("partial_") for site in relation.residual.sites[1:])
        return relation.name != "lnc" and not self._mass_function and all_free and all_partial

    def _at_arbitrary_sites(self) -> dict[str, Tensor]:
        """Every parameter at a few unrelated values of the sites, which shows those that are constant."""
        steps = torch.arange(3.0, dtype=torch.float64)
        sites = {
            site: prior.mean + prior.stddev.clamp(max=0.1) * (steps + k).sin() / 10
            for k, (site, prior) in enumerate(self.priors.items())
        }
        return self._described(self._from_sites(sites))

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
        if self._totals:
            mean, root = self._core(values)
            sizes = [len(total.names) for total in self._totals.values()]
            blocks = iter(u[:, len(self._transforms) :].split(sizes, 1))
            for relation in self._relations:
                if total := self._totals.get(relation.name):
                    own, own_jacobian = total.constrain(next(blocks), mean, root)
                    values, log_jacobian = values | own, log_jacobian + own_jacobian
                mean, root = relation.extend(mean, root, self._with_held(values))
        values = {site: values[site] for site in self.priors}
        return self._shifted_by_bias(values, -1), log_jacobian

    def _shifted_by_bias(self, values: Values, sign: int) -> dict[str, Tensor]:
        """The sites with any `EddingtonBias` added, which gives their coordinates; or taken away again."""
        if not self._eddington:
            return dict(values)
        state, count, selected = self._from_sites(values), len(self._covariates), self._eddington.selected
        residuals = state.root[:, count:, count:]
        own = residuals[:, self._generated[count:].index(selected)]
        covariances = dict(zip(self._generated[count:], (residuals @ own[..., None])[..., 0].T, strict=True))
        covariances[LENSING_MASS] = (self._lensing_mass.noise(residuals, state.nuisance)[:-1].T * own).sum(1)
        # Correlations that contradict each other are left for the likelihood to refuse.
        covariances = {name: value.nan_to_num(0) for name, value in covariances.items()}

        def shifted(biases: Values) -> dict[str, Tensor]:
            return {site: values[site] + sign * bias for site, bias in biases.items() if site in values}

        slopes = shifted(self._eddington.in_slope(covariances))
        true_slope = self._with_held({**values, **slopes} if sign < 0 else values)[f"slope_{selected}_lnM"]
        return {**values, **slopes, **shifted(self._eddington.in_normalisations(covariances, true_slope))}

    def unconstrain(self, values: Values) -> Tensor:
        """The inverse of `constrain`."""
        shifted = self._shifted_by_bias(values, 1)
        blocks = [transform.inv(shifted[site])[:, None] for site, transform in self._transforms.items()]
        state = self._from_sites(values)
        blocks += [total.unconstrain(*self._up_to(name, state)) for name, total in self._totals.items()]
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
            else float(self.priors[name].stddev) if name in self.priors and name.startswith(_LINEAR)
            else float(self.priors[f"norm_{name[3:]}"].stddev) if name.startswith("mu_")
            else 1.0
            for name in self.coordinates
        ]  # fmt: skip
        return torch.tensor(widths, dtype=torch.float64)

    def sample_prior(self, count: int) -> Tensor:
        """Coordinates drawn from the prior, with torch's generator."""
        return self.unconstrain({site: prior.sample((count,)) for site, prior in self.priors.items()})

    def _with_held(self, values: Values) -> dict[str, Tensor]:
        one = torch.ones_like(next(iter(values.values())))
        return {name: value * one for name, value in self._held.items()} | dict(values)

    def _core(self, values: Values) -> tuple[Tensor, Tensor]:
        """The mean and root of the components that have the paper's priors, the redshift first."""
        site = self._with_held(values)
        zero = torch.zeros_like(site["mu_lnM"])
        # Each row is one component, as a sum over independent normals: for redshift, mass and concentration.
        rows = {"ln1pz": [site.get("tau_ln1pz", zero), zero, zero]}
        mass_z = site["rho_lnM_ln1pz"] if self._evolves else zero
        rows["lnM"] = [site["tau_lnM"] * x for x in (mass_z, (1 - mass_z**2).sqrt(), zero)]
        if "lnc" in self._papers:
            c_z, partial = site.get("rho_lnc_ln1pz", zero), site[self._mass_on_concentration]
            rest = (1 - c_z**2).sqrt()
            rows["lnc"] = [site["tau_lnc"] * x for x in (c_z, rest * partial, rest * (1 - partial**2).sqrt())]
        root = torch.stack([torch.stack(rows[name], 1) for name in self._papers], 1)
        first = 0 if self._evolves else 1
        mean = torch.stack([site[f"mu_{name}"] for name in self._papers], 1)
        return mean, root[:, :, first : first + len(self._papers)]

    def _up_to(self, name: str, state: _State) -> tuple[Tensor, Tensor]:
        """The mean and root of one component and those before it."""
        size = self._generated.index(name) + 1
        return state.mean[:, :size], state.root[:, :size, :size]

    def _shared(self, values: Values) -> dict[str, Tensor]:
        values = self._with_held(values)
        return {name: values[name] for name in (*self.nuisance.free, *self._lensing_mass.stated)}

    def _from_sites(self, values: Values) -> _State:
        values = self._with_held(values)
        mean, root = self._core(values)
        for relation in self._relations:
            mean, root = relation.extend(mean, root, values)
        shape, mass = None, self._generated.index("lnM")
        if self._parts > 1:
            sites = torch.stack([values[site] for site in mixture.priors(self._parts)], 1)
            shape = Mixture.of(sites, root[:, mass, mass])
        return _State(mean, root, shape, self._shared(values))

    def _from_reported(self, values: Values) -> _State:
        """From the relations where they are given, and otherwise from mu, tau and rho."""
        one = torch.ones_like(next(iter(values.values())))
        values = self._with_held({name: value * one for name, value in self.fixed.items()} | dict(values))
        relations = self._relations if all(name in values for name in self.defining_names) else []
        order = self._generated[: len(self._generated) - len(relations)]
        mean, tau = (torch.stack([values[f"{kind}_{name}"] for name in order], 1) for kind in ("mu", "tau"))
        rho = [[values.get(f"rho_{a}_{b}", values.get(f"rho_{b}_{a}", one)) for a in order] for b in order]
        lower, failed = torch.linalg.cholesky_ex(torch.stack([torch.stack(row, 1) for row in rho], 1))
        possible = (failed == 0) & (tau >= 0).all(1)
        root = tau[:, :, None] * lower
        for relation in relations:
            plain = Residual(tuple(site.removeprefix("partial_") for site in relation.residual.sites))
            mean, root = relation._replace(residual=plain).extend(mean, root, values)
            possible &= values[f"scatter_{relation.name}"] >= 0
        shape = Mixture.from_reported(values, self._parts) if self._parts > 1 else None
        return _State(mean, root.where(possible[:, None, None], torch.nan), shape, self._shared(values))

    @property
    def defining_names(self) -> list[str]:
        """The reported parameters that `draws_of_reported` reads. The others follow from them."""
        following = set(parameter_names(self.components))
        following -= set(parameter_names([name for name in self.components if name in self._papers]))
        return [name for name in self.names if name not in following]

    def sites_of_reported(self, values: Values) -> dict[str, Tensor]:
        """The value of each site but a mixture's, at some reported parameters."""
        state = self._from_reported(values)
        sites = self._described(state)
        if self._evolves and "lnc" in self._papers:
            on_mass, own = state.root[:, 2, 1], state.root[:, 2, 2]
            sites[_PARTIAL] = on_mass / on_mass.hypot(own)
        for relation in self._relations:
            sites |= relation.values(*self._up_to(relation.name, state))
        return {site: sites[site] for site in self.priors if not site.startswith("mixture_")}

    def _described(self, state: _State) -> dict[str, Tensor]:
        """Every parameter, fixed and hidden ones too, in the order in which they are shown."""
        result: dict[str, Tensor] = {}
        correlations: dict[str, Tensor] = {}
        for relation in self._relations:
            name, plain = relation.name, [site.removeprefix("partial_") for site in relation.residual.sites]
            own = relation._replace(residual=Residual(tuple(plain))).values(*self._up_to(name, state))
            slopes = [f"slope_{name}_{covariate}" for covariate in reversed(self._covariates)]
            result |= {site: own[site] for site in (f"norm_{name}", *slopes, f"scatter_{name}")}
            correlations |= {site: own[site] for site in plain}
        result |= correlations

        order = [self._generated.index(name) for name in self.components]
        covariance = state.root[:, order] @ state.root[:, order].mT
        tau = covariance.diagonal(0, 1, 2).sqrt()
        rho = [covariance[:, i, j] / (tau[:, i] * tau[:, j]) for i, j in combinations(range(len(order)), 2)]
        columns = [*state.mean[:, order].unbind(1), *tau.unbind(1), *rho]
        result |= dict(zip(parameter_names(self.components), columns, strict=True))
        return result | (state.mixture.reported() if state.mixture else {}) | dict(state.nuisance)

    def reported(self, values: Values, names: Sequence[str] | None = None) -> dict[str, Tensor]:
        """The reported parameters at some values of the sites; or any others, such as the `hidden` ones."""
        result = self._described(self._from_sites(values))
        return {name: result[name] for name in (self.names if names is None else names)}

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

        order, lensing_mass = self._gaussian_first, row["lnM"]
        if self.nuisance.acting("lensing_mass"):
            row = {name: pad(value, (0, 0, 0, 0, 0, 1)) for name, value in row.items()}  # one more normal
            count = len(self._covariates)
            lensing_mass = self._lensing_mass.row(row, state.root[:, count:, count:], state.nuisance)
            order = (*order, HALO_MASS) if self._mass_function else (HALO_MASS, *order)
        variables = {name: row[name] for name in order}
        variables |= {LENSING_MASS: lensing_mass, SIZE: lensing_mass / 3 - row["lnc"]}
        variables |= {REDSHIFT: row["ln1pz"]} if self._evolves else {}
        table = torch.stack(list(variables.values()))
        parts = Gaussian.from_loadings(tuple(variables), table[:, 0], table[:, 1:])
        return PopulationDraws(parts, log_weights, self.nuisance.on_profiles(state.nuisance, len(state.mean)))
