"""The paper's population with anything that a config adds: observables, other shapes, shared parameters.

The vector u goes on from the paper's with a block for each observable, then the mixture's, then the
shared parameters. An observable's block is (mu, ln tau, logits of partial correlations), because data
fix those almost independently. Its prior is stated on its slopes and scatter, through a Jacobian.
"""

import math
from collections.abc import Mapping
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyhier.model import mixture
from pyhier.model.gaussian import Gaussian
from pyhier.model.likelihood import ShearLikelihood
from pyhier.model.mixture import Mixture
from pyhier.model.population import Population, Populations
from pyhier.model.priors import ObservablePrior, parameter_names
from pyhier.model.specification import Specification

_FLOOR = 1e-5  # on any scatter, so that the furthest draw's algebra keeps some digits
_SMALLEST_SCATTER = 1e-4  # of the lensing mass, which must not be the halo mass exactly


def _regress(covariance: Tensor, on: list[int]) -> tuple[Tensor, Tensor]:
    """Every component's slopes on some, (..., len(on), n), and its variance about them, (..., n)."""
    slopes = torch.linalg.solve_ex(covariance[..., on, :][..., on], covariance[..., on, :]).result
    return slopes, covariance.diagonal(0, -1, -2) - (slopes * covariance[..., on, :]).sum(-2)


def _extend(
    mean: Tensor, covariance: Tensor, core: int, prior: ObservablePrior, block: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """mu and Sigma with one more observable, and the log prior of its block.

    Its partial correlations are with redshift, earlier observables, mass and concentration, each given
    those before. What is measured best comes first, or its correlation would tie all the others together.
    """
    order = [*range(2, mean.shape[-1]), 0, 1]
    lower = torch.linalg.cholesky_ex(covariance[..., order, :][..., order]).L
    mu, ln_tau, partial = block[..., 0], block[..., 1], (block[..., 2:] / 2).tanh()
    ln_remaining = ln_tau[..., None] + pad(((-partial * partial).log1p() / 2).cumsum(-1), (1, 0))
    row = (ln_remaining[..., :-1].exp() * partial)[..., None]
    slopes = torch.linalg.solve_triangular(lower.mT, row, upper=True)[..., 0]

    normals = {0: (prior.mass_slope_mean, prior.mass_slope_sd)}
    normals |= {2: (prior.redshift_slope_mean, prior.redshift_slope_sd)} if core > 2 else {}
    centres, widths = mean.new_tensor([normals.get(i, (0, prior.other_slope_sd)) for i in order]).T
    assert prior.mu_mean is not None and prior.mu_sd is not None
    chi_square = ((mu - prior.mu_mean) / prior.mu_sd) ** 2 + (((slopes - centres) / widths) ** 2).sum(-1)
    ln_scatter = ln_remaining[..., -1]
    on_scatter = (prior.scatter_shape - 1) * ln_scatter - prior.scatter_rate * ln_scatter.exp()
    jacobian = ln_remaining.sum(-1) - lower.diagonal(0, -1, -2).log().sum(-1)

    column = (lower @ row)[..., [order.index(i) for i in range(len(order))], :]
    last = torch.cat([column.mT, (2 * ln_tau).exp()[..., None, None]], -1)
    covariance = torch.cat([torch.cat([covariance, column], -1), last], -2)
    return torch.cat([mean, mu[..., None]], -1), covariance, jacobian + on_scatter - chi_square / 2


class Hierarchy(Population):
    """`Population` for a complete specification that goes beyond the paper's."""

    def __init__(
        self, specification: Specification, likelihood: ShearLikelihood, device: torch.device | str = "cpu"
    ) -> None:
        shape, observables = specification.population, likelihood.observables.names
        core = likelihood.components[: likelihood.dimensions + likelihood.measured]
        self._core, self._relation, self.shared = len(core), likelihood.relation, likelihood.shared
        self._ln1pz = math.log1p(shape.pivot_redshift or 0)
        fixed = {}
        if likelihood.mass_function:
            pivot = likelihood.mass_function.pivot
            fixed = {"mu_lnM": pivot.ln_mass, "tau_lnM": pivot.width, "rho_lnM_ln1pz": 0.0}
        self._held = fixed | dict.fromkeys(
            ["mu_lnc", "rho_lnM_lnc", "rho_lnc_ln1pz"] * bool(self._relation), 0.0
        )
        super().__init__(specification.priors, core, device, self._held)
        self._core_names, self.components = self.names, likelihood.components
        if self._relation and likelihood.mass_function:  # with no spread in redshift, even these never vary
            fixed |= {"mu_lnc": self._relation.ln_c} if self._core == 2 else {}
        self.fixed = {name: value for name, value in fixed.items() if name in self.names}
        self._covariates = [0, 2][: self._core - 1]  # mass and redshift

        self._observable_priors = [specification.priors.observables[name[2:]] for name in observables]
        self._parts = shape.components if shape.shape == "mixture" else 1
        self._mixture_prior = mixture.prior(self._parts, device)
        self._blocks = [2 + self._core + i for i in range(len(observables))]
        for name, size in zip(observables, self._blocks, strict=True):
            self.free += [f"mu_{name}", f"tau_{name}", *(f"partial_{name}_{i}" for i in range(size - 2))]
        self.free += [f"mixture_{i}" for i in range(3 * self._parts - 3)] + list(self.shared.scalars)
        self._blocks += [3 * self._parts - 3, self.shared.size]

        self._regressed = {"lnc": not self._relation} if self._held else {}  # and whether its slopes vary
        self._regressed |= dict.fromkeys(observables, True)
        self.names = [name for name in parameter_names(self.components) if name not in self.fixed]
        for name, slopes in self._regressed.items():
            self.names += [f"slope_{name}_{self.components[j]}" for j in self._covariates if slopes]
            self.names.append(f"scatter_{name}")
        self.names += mixture.names(self._parts) + list(self.shared.scalars)

    def constrain(self, u: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The ``further`` parameters stay unconstrained, with their own `further_log_prior`."""
        values, jacobian = super().constrain(u)
        return values | {"further": u[..., sum(self._sizes) :]}, jacobian

    def unconstrain(self, values: dict[str, Tensor]) -> Tensor:
        return torch.cat([super().unconstrain(values), values["further"]], -1)

    def _log_prior(self, values: dict[str, Tensor], log_density: Tensor) -> Tensor:
        return super()._log_prior(values, log_density) + self.further_log_prior(values)

    def prior_mean(self) -> Tensor:
        values = {name: prior.mean for name, prior in self.priors.items()}
        further = [
            values["mu"].new_tensor([prior.mu_mean, -0.5, *[0.0] * (size - 2)])
            for prior, size in zip(self._observable_priors, self._blocks, strict=False)
        ]
        further += [self._mixture_prior[0], self.shared.normal()[0].to(values["mu"].device)]
        return self.unconstrain(values | {"further": torch.cat(further)})

    def prior_moments(self) -> dict[str, tuple[float, float]]:
        moments = {name: pair for name, pair in super().prior_moments().items() if name in self.names}
        if self._relation:
            moments["scatter_lnc"] = moments.pop("tau_lnc")
        return moments | {name: (s.prior.mean, s.prior.sd) for name, s in self.shared.scalars.items()}

    def _core_moments(self, values: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        free = torch.cat([values["mu"], values["tau"], 2 * values["partial"] - 1], -1)
        columns = iter(free.unbind(-1))
        entries = [
            torch.full_like(free[..., 0], self._held[name]) if name in self._held else next(columns)
            for name in self._core_names
        ]
        mu, tau, rho = torch.stack(entries, -1).split([self._core, self._core, len(self._pairs)], -1)
        mean, root = self._gaussian(mu, tau, (rho + 1) / 2).dense()
        if self._relation:
            pivot, n = self._relation.pivot, self._core
            slopes = mean.new_tensor([self._relation.mass_slope, 0, self._relation.redshift_slope][:n])
            row = mean.new_tensor([0, 1, 0][:n])
            offset = (mean - mean.new_tensor([pivot.ln_mass, 0, pivot.ln1pz][:n])) @ slopes
            mean = mean + row * (self._relation.ln_c + offset)[..., None]
            root = root + row[:, None] * (slopes @ root)[..., None, :]
        return mean, root @ root.mT

    def _moments(self, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """mu and Sigma in the order of ``components``, and the log prior of the observables' blocks."""
        mean, covariance = self._core_moments(values)
        log_prior = torch.zeros_like(mean[..., 0])
        blocks = values["further"].split(self._blocks, -1)
        for prior, block in zip(self._observable_priors, blocks, strict=False):
            mean, covariance, on_block = _extend(mean, covariance, self._core, prior, block)
            log_prior = log_prior + on_block
        return mean, covariance, log_prior

    def further_log_prior(self, values: dict[str, Tensor]) -> Tensor:
        *_, shape, shared = values["further"].split(self._blocks, -1)
        on_shape = (((shape - self._mixture_prior[0]) / self._mixture_prior[1]) ** 2).sum(-1) / -2
        return (
            on_shape
            + self.shared.log_prior(shared)
            + (self._moments(values)[2] if self._observable_priors else 0)
        )

    def _state(self, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Mixture | None, Tensor]:
        mean, covariance, _ = self._moments(values)
        *_, shape, shared = values["further"].split(self._blocks, -1)
        if self._parts == 1:
            return mean, covariance, None, shared
        variance = _regress(covariance, [2])[1] if self._core > 2 else covariance.diagonal(0, -1, -2)
        return mean, covariance, Mixture.of(shape, variance[..., 0].sqrt()), shared

    def build(self, values: dict[str, Tensor]) -> Populations:
        return self._assemble(*self._state(values))

    def restore(self, mean: Tensor, covariance: Tensor, named: Mapping[str, Tensor]) -> Populations:
        shape = None
        if names := mixture.names(self._parts):
            shape = Mixture(*torch.stack([named[name] for name in names], -1).chunk(3, -1))
        shared = [scalar.unconstrain(named[name])[..., None] for name, scalar in self.shared.scalars.items()]
        return self._assemble(mean, covariance, shape, torch.cat([mean[..., :0], *shared], -1))

    def _assemble(
        self, mean: Tensor, covariance: Tensor, shape: Mixture | None, shared: Tensor
    ) -> Populations:
        n, parts = mean.shape[-1], [(mean, covariance)]
        if shape is not None:
            parts = shape.parts(mean, covariance, _regress(covariance, self._covariates)[0][..., 0, :])
        order = [*range(self._core, n), *range(self._core)]
        linear, shift = torch.eye(n, dtype=mean.dtype, device=mean.device)[order], torch.zeros_like(mean)
        noise = (_FLOOR**2 * (1 + covariance.diagonal(0, -1, -2)[..., order])).diag_embed()
        hidden = any(effect.does("lensing_mass") for effect in self.shared.effects)
        if hidden:
            offset, slopes, variance = self._lensing_mass(shared)
            linear = torch.cat([torch.eye(1, n).to(linear), linear])
            row = torch.eye(n + 1).to(linear)[1 + n - self._core]
            linear = linear + row[:, None] * pad(slopes, (0, n - self._core))[..., None, :]
            shift, noise = (
                row * offset[..., None],
                pad(noise, (1, 0, 1, 0)) + (row * variance[..., None]).diag_embed(),
            )
        whole = [
            Gaussian.from_moments((linear @ m[..., None])[..., 0] + shift, linear @ c @ linear.mT + noise)
            for m, c in parts
        ]
        log_weights = [] if shape is None else list(shape.weight.log().unbind(-1))
        return Populations(whole, log_weights, self.shared.local(shared), int(hidden))

    def _lensing_mass(self, shared: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """ln(lensing mass / halo mass): its intercept, its slopes on the paper's components, its variance."""
        ln_mass, ln1pz = (
            shared.new_tensor(x) for x in ([0, 1, 0], [0, 0, 1] if self._core > 2 else [self._ln1pz] * 3)
        )
        at, variance = shared.new_zeros(*shared.shape[:-1], 3), shared.new_full((), _SMALLEST_SCATTER**2)
        for effect in self.shared.effects:
            values = {key: x[..., None] for key, x in self.shared.on_population(effect, shared).items()}
            if (result := effect.lensing_mass(ln_mass, ln1pz, values)) is not None:
                at, variance = at + result[0], variance + (result[1] + 0 * at)[..., 0] ** 2
        offset, by_mass, by_redshift = at.unbind(-1)
        slopes = torch.stack([by_mass - offset, 0 * offset, by_redshift - offset], -1)
        return offset, slopes[..., : self._core], variance

    def named(self, values: dict[str, Tensor]) -> Tensor:
        mean, covariance, shape, shared = self._state(values)
        tau = covariance.diagonal(0, -1, -2).sqrt()
        pairs = combinations(range(len(self.components)), 2)
        rho = [covariance[..., i, j] / (tau[..., i] * tau[..., j]) for i, j in pairs]
        columns = [*mean.unbind(-1), *tau.unbind(-1), *rho]
        named = dict(zip(parameter_names(self.components), columns, strict=True)) | self.shared.named(shared)
        slopes, variance = _regress(covariance, self._covariates)
        for name in self._regressed:
            i = self.components.index(name)
            named[f"scatter_{name}"] = variance[..., i].clamp(min=0).sqrt()
            for k, j in enumerate(self._covariates):
                named[f"slope_{name}_{self.components[j]}"] = slopes[..., k, i]
        if shape is not None:
            named |= dict(zip(mixture.names(self._parts), torch.cat(shape, -1).unbind(-1), strict=True))
        return torch.stack([named[name] for name in self.names], -1)


def population_of(
    specification: Specification, likelihood: ShearLikelihood, device: torch.device | str = "cpu"
) -> Population:
    """The population that goes with a likelihood: the paper's, which is quicker, where that is enough."""
    shape, shared = specification.population, likelihood.shared
    beyond = shape.shape != "gaussian" or shape.needs_pivot or likelihood.observables.names or shared.size
    if beyond or shared.groups > 1 or any(effect.does("lensing_mass") for effect in shared.effects):
        return Hierarchy(specification, likelihood, device)
    return Population(specification.priors, likelihood.components, device)
