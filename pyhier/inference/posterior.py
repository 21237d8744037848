"""The result of a fit. It holds only numpy arrays, so a stored one opens without torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import msgspec
import numpy as np

from pyhier.catalog import Catalog
from pyhier.config import Config
from pyhier.specification import PopulationConfig, RelationConfig

LARGEST_SHIFT = 0.5  # of any mean, in sd, that another shape of population may cause


def cluster_units(columns: Iterable[str]) -> dict[str, str]:
    """Of those columns that are masses, such as M500c_q50."""
    return {name: "solMass" for name in columns if re.fullmatch(r"M(vir|[\d.]+[cm])_q\d+", name)}


class Check(msgspec.Struct, frozen=True):
    """``value relation limit`` must hold. A failed check has ``advice``."""

    value: float | None
    relation: str
    limit: float
    passed: bool
    advice: str


class ShapeCheck(msgspec.Struct, frozen=True):
    """Whether the clusters have the fitted population's shape. This is no part of `Posterior.trusted`.

    It fails if other shapes fit significantly better and would also move ``parameter``, the one that they
    move most, by a ``shift`` that matters, in posterior sd. ``feature`` is the strongest departure.
    """

    passed: bool
    p_value: float
    shift: float
    parameter: str
    feature: str
    advice: str

    def text(self) -> str:
        chance, shift = (
            f"p = {self.p_value:.2g}",
            f"other shapes move {self.parameter} most, by {self.shift:+.1f} sd",
        )
        if not self.passed:
            return f"THE POPULATION'S SHAPE IS WRONG: {self.feature} ({chance}; {shift}). {self.advice}"
        why = f"no other fits much better, {chance}" if abs(self.shift) > LARGEST_SHIFT else shift
        return f"The population's shape is adequate ({why})."


class Parameter(msgspec.Struct, frozen=True, omit_defaults=True):
    """One population parameter. Only NUTS gives ``ess_tail`` and ``r_hat``."""

    mean: float
    sd: float
    q16: float
    q50: float
    q84: float
    ess: float
    ess_tail: float | None = None
    r_hat: float | None = None


class Pivot(msgspec.Struct, frozen=True, omit_defaults=True):
    """The mass, in Msun, at which a normalisation holds; and the redshift, if that is a component."""

    mass: float
    redshift: float | None = None

    def text(self, definition: str) -> str:
        mass = f"M{definition} = {self.mass:.6g} Msun".replace("e+", "e")
        return mass if self.redshift is None else f"{mass} and z = {self.redshift:g}"


class GuideSummary(msgspec.Struct, frozen=True):
    """What variational inference alone would have said."""

    parameters: dict[str, dict[str, float]]  # mean and sd
    pareto_k: float
    elbo: list[float]  # at each step, up to a constant


@dataclass(repr=False)
class Posterior:
    """The population's posterior, each cluster's, and the verdict on them.

    Attributes
    ----------
    components
        Names of the population's components, such as ``("lnM", "lnc", "ln1pz")``.
    parameters
        A summary of each population parameter, by name: ``parameters["mu_lnM"].mean``.
    draws
        Equally weighted draws of each parameter, of shape (chain, draw).
    sample_stats
        The sampler's record of each draw, under ArviZ's names.
    clusters
        The columns of ``clusters.ecsv``, in the order of ``catalog.ids``.
    checks
        The evidence for `trusted`, by name.
    shape
        Whether the population's shape describes the clusters.
    fixed
        The parameters that are constants of the model, such as a fixed slope, and so not among the draws.
    hidden
        Under a mass function, draws of the mu, tau and rho of the arbitrary Gaussian that it multiplies.
        The analyses compute with them. They describe no population, and are not results.
    earlier_priors
        Whether the relations were fitted under the priors of run format 1, which ``config`` cannot state.
    work
        Counts of what the fit did, such as draws and quadrature nodes.
    path
        The run directory, if there is one.
    """

    config: Config
    catalog: Catalog
    components: tuple[str, ...]
    parameters: dict[str, Parameter]
    draws: dict[str, np.ndarray]
    sample_stats: dict[str, np.ndarray]
    clusters: dict[str, np.ndarray]
    checks: dict[str, Check]
    guide: GuideSummary
    work: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    seconds: float = 0.0
    path: Path | None = None
    shape: ShapeCheck | None = None
    fixed: dict[str, float] = field(default_factory=dict)
    hidden: dict[str, np.ndarray] = field(default_factory=dict)
    earlier_priors: bool = False

    @property
    def trusted(self) -> bool:
        """Whether the computation is right for the stated model; not whether that model fits."""
        return all(check.passed for check in self.checks.values())

    @property
    def advice(self) -> list[str]:
        """What to do about the checks that failed."""
        return list(dict.fromkeys(check.advice for check in self.checks.values() if not check.passed))

    @property
    def mass_definition(self) -> str:
        return self.config.model.mass_definition

    @property
    def describes(self) -> str:
        """A sentence on which population the parameters are of."""
        selection = self.config.selection
        if selection is None:
            return "The parameters describe this sample as selected, not the haloes that it was drawn from."
        parent = (
            f"The parameters describe the parent population, before the selection on {selection.observable}, "
            "at this sample's redshifts."
        )
        if self.config.population.shape != "mass_function":
            return parent
        return f"{parent} Its masses follow the mass function {self.config.population.mass_function}."

    @property
    def pivots(self) -> dict[str, Pivot]:
        """Where each normalisation holds, by component: ``norm_lnT`` at ``pivots["lnT"]``."""
        config = self.config
        tables: dict[str, RelationConfig | PopulationConfig] = {}
        if config.population.concentration != "free":
            tables["lnc"] = config.population
        elif config.concentration is not None:
            tables["lnc"] = config.concentration
        tables |= {f"ln{name}": table for name, table in config.observables.items()}
        evolves = "ln1pz" in self.components
        return {
            name: Pivot(table.pivot_mass, table.pivot_redshift if evolves else None)
            for name, table in tables.items()
            if table.pivot_mass is not None
        }

    @property
    def constants(self) -> list[str]:
        """Sentences that give the pivot of each normalisation, and the `fixed` parameters."""
        by_pivot: dict[Pivot, list[str]] = {}
        for name, pivot in self.pivots.items():
            by_pivot.setdefault(pivot, []).append(f"norm_{name}")
        lines = [
            f"Pivot of {', '.join(names)}: {pivot.text(self.mass_definition)}."
            for pivot, names in by_pivot.items()
        ]
        if self.fixed:
            lines.append(f"Fixed: {', '.join(f'{name} = {x:.4g}' for name, x in self.fixed.items())}.")
        return lines

    def shares(self, other: "Posterior", parameter: str) -> bool:
        """Whether both runs fitted a parameter with one meaning: a normalisation needs one pivot."""
        if parameter not in self.parameters or parameter not in other.parameters:
            return False
        component = parameter.removeprefix("norm_")
        return self.pivots.get(component) == other.pivots.get(component)

    def thinned(self, count: int | None = None) -> dict[str, np.ndarray]:
        """Each parameter's draws, (S,), `fixed` and `hidden` ones too: all, or ``count`` evenly spaced."""
        total = next(iter(self.draws.values())).size
        index = np.arange(total) if count is None or count >= total else np.arange(count) * total // count
        fixed = {name: np.full(len(index), value) for name, value in self.fixed.items()}
        return {name: values.ravel()[index] for name, values in (self.draws | self.hidden).items()} | fixed

    def population(self, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Draws of mu, (S, n), and of Sigma, (S, n, n): all of them, or ``count`` evenly spaced ones."""
        draws = self.thinned(count)
        mu, tau = (
            np.stack([draws[f"{kind}_{name}"] for name in self.components], -1) for kind in ("mu", "tau")
        )
        omega = np.tile(np.eye(mu.shape[1]), (len(mu), 1, 1))
        for (i, a), (j, b) in combinations(enumerate(self.components), 2):
            omega[:, i, j] = omega[:, j, i] = draws[f"rho_{a}_{b}"]
        return mu, tau[:, :, None] * omega * tau[:, None, :]

    def __repr__(self) -> str:
        verdict = "trusted" if self.trusted else "NOT TRUSTED. " + " ".join(self.advice)
        if self.trusted and self.shape and not self.shape.passed:
            verdict = "the computation passed its checks, but the model does not describe them"
        width = max(map(len, self.parameters)) + 2
        rows = [f"  {name:{width}}{p.mean:10.4f} +- {p.sd:.4f}" for name, p in self.parameters.items()]
        return "\n".join(
            [
                f"Posterior of {len(self.catalog):,} clusters: {verdict}",
                *rows,
                *self.constants,
                *([self.shape.text()] if self.shape else []),
            ]
        )
