"""What stacking does to the mean mass and concentration (section 5.4).

Three fits force one mass, one concentration, or both on all clusters, and keep each one's own
profile and geometry. The fourth is the usual practice: average the profiles, and fit one halo. All see
the shear alone, and so give lensing masses.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from pyhier.analysis.lenses import lenses_of
from pyhier.analysis.sensitivity import for_refit, refit
from pyhier.analysis.stacked_profile import fit_stack
from pyhier.catalog import Catalog
from pyhier.config import Config, load_config
from pyhier.inference.engine import posterior_of
from pyhier.inference.integrated import fit_integrated
from pyhier.inference.posterior import Posterior
from pyhier.inference.resolve import prepare_clusters
from pyhier.population.population import Population
from pyhier.runtime.context import RunContext

_SHAPE = 1e4  # of a Gamma prior that holds a scatter to 1%
_SHARED = {"one mass": ("lnM",), "one concentration": ("lnc",), "one of each": ("lnM", "lnc")}


class Stack(NamedTuple):
    """The common value of ln M and ln c, or the population's mean where that one is free to scatter."""

    lnM_mean: float
    lnM_sd: float
    lnc_mean: float
    lnc_sd: float
    trusted: bool


@dataclass(frozen=True, repr=False)
class Stacking:
    """The hierarchical means beside four ways to stack.

    Attributes
    ----------
    rows
        By name: "hierarchical", "one mass", "one concentration", "one of each" and "stacked profile".
    fits
        The posteriors of the three refits. A run that is more than a Gaussian of lensing masses has a
        fourth, "hierarchical", so that all rows describe the same clusters and the same mass. The
        correlations of a shared quantity are zero, and are listed in each posterior's ``fixed``.
    profile
        The stacked profile, as a catalogue of one cluster, with the imprint of any effects divided out.
    mass_definition
        Of every row.
    """

    rows: dict[str, Stack]
    fits: dict[str, Posterior]
    profile: Catalog
    mass_definition: str

    @property
    def trusted(self) -> bool:
        return all(row.trusted for row in self.rows.values())

    @property
    def columns(self) -> dict[str, np.ndarray]:
        fields = zip(Stack._fields, zip(*self.rows.values(), strict=True), strict=True)
        return {"fit": np.array(list(self.rows)), **{name: np.array(values) for name, values in fields}}

    def text(self) -> str:
        """The rows, each with its offset from the hierarchical means."""
        base, mass = self.rows["hierarchical"], f"M{self.mass_definition}, Msun"
        lines = [f"{'':18}{'ln M':>18}{mass:>13}{'offset':>9}{'ln c':>18}{'c':>7}{'offset':>9}"]
        for name, row in self.rows.items():
            lines.append(
                f"{name:18}{row.lnM_mean:9.3f} +- {row.lnM_sd:.3f}{np.exp(row.lnM_mean):13.3g}"
                f"{np.expm1(row.lnM_mean - base.lnM_mean):+9.1%}{row.lnc_mean:9.3f} +- {row.lnc_sd:.3f}"
                f"{np.exp(row.lnc_mean):7.2f}{np.expm1(row.lnc_mean - base.lnc_mean):+9.1%}"
                f"{'' if row.trusted else '  NOT TRUSTED'}"
            )
        return "\n".join(lines)

    __repr__ = text


def _means(fit: Posterior) -> Stack:
    mass, concentration = fit.parameters["mu_lnM"], fit.parameters["mu_lnc"]
    return Stack(mass.mean, mass.sd, concentration.mean, concentration.sd, fit.trusted)


def _negligible(stacked_sd: float, count: int) -> float:
    """A scatter that stands for none: at most a thirtieth of a typical cluster's own error.

    Its effect goes as its square. A smaller one would change nothing but the time, since the
    quadrature is slow for a population that is far narrower than the uncertainty of its mean.
    """
    return min(stacked_sd * min(count**0.5 / 30, 4.0), 0.05)


def _fit_shared(
    catalog: Catalog, config: Config, with_redshift: bool, scatters: dict[str, float]
) -> Posterior:
    """A fit with some components held at these scatters, and correlated with no other.

    Left free, their correlations would run towards 1, since a large sample wants the scatter back. That
    would shift the means in proportion to the scatter, and make the quadrature many times slower.
    """
    priors = {name: {"tau_shape": _SHAPE, "tau_rate": _SHAPE / tau} for name, tau in scatters.items()}
    config = load_config(for_refit(config), priors=priors)
    context = RunContext(config.seed)
    clusters = prepare_clusters(catalog, config, with_redshift, context.processes)
    correlations = ["rho_lnM_lnc"]
    if with_redshift:
        correlations = ["partial_rho_lnM_lnc", *(f"rho_{name}_ln1pz" for name in scatters)]
    held = dict.fromkeys(correlations, 0.0)
    population = Population(config, clusters.components, clusters.shear.nuisance, held)
    with torch.enable_grad():
        estimate = fit_integrated(clusters, population, config, context)
    return posterior_of(estimate, population, catalog, config)


def stack(posterior: Posterior, *, bins: int | None = None) -> Stacking:
    """Refit with one mass, one concentration and both for all clusters, and fit the stacked profile.

    The refits keep the run's priors on the means. The stacked profile's are flat in ln M and ln c. The
    run's effects are held at their posterior means, and its observables and selection are left out.

    Parameters
    ----------
    bins
        Of the stacked profile. By default, as many as the longest profile has.
    """
    catalog, config = lenses_of(posterior)
    profile, halo = fit_stack(catalog, config, bins)
    fits, run = {}, posterior.config
    gaussian = run.population.shape == "gaussian" and run.concentration is None
    if posterior.catalog.observables or not gaussian or run.effects.keys() != config.effects.keys():
        fits["hierarchical"] = refit(posterior, config, catalog)
    for label, names in _SHARED.items():
        scatters = {name: _negligible(halo[f"{name}_sd"].item(), len(catalog)) for name in names}
        fits[label] = _fit_shared(catalog, config, "ln1pz" in posterior.components, scatters)
    rows = {label: _means(fit) for label, fit in ({"hierarchical": posterior} | fits).items()}
    rows["stacked profile"] = Stack(*(halo[field].item() for field in Stack._fields))
    return Stacking(rows, fits, profile, posterior.mass_definition)
