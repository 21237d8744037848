"""The tables of a config that state the model, as opposed to how it is fitted. Nothing here needs torch.

The default priors are those of Lieu et al. (2017), whose equation numbers are given.
"""

from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from pyhier.errors import InputError
from pyhier.lensing.cosmology import Cosmology
from pyhier.lensing.masses import check_definition

_Positive = Annotated[float, Meta(gt=0, le=1e12)]
_Threshold = Annotated[float, Meta(gt=0, le=1e300)]
_Mass = Annotated[float, Meta(ge=1e10, le=1e17)]
_Redshift = Annotated[float, Meta(ge=0, le=10)]


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A table of a config. An unknown key is an error."""


class Prior(Table, frozen=True):
    """The mean and sd of a parameter's prior. Its family suits the parameter's range: see the docs."""

    mean: float
    sd: Annotated[float, Meta(gt=0, le=1e18)]


Value = float | Prior  # a number fixes a parameter

COMPONENTS = ("lnM", "lnc", "ln1pz")


def parameter_names(components: Sequence[str]) -> list[str]:
    """The means, scatters and correlations of a Gaussian population, as the outputs name them."""
    pairs = [f"rho_{a}_{b}" for a, b in combinations(components, 2)]
    return [f"{kind}_{name}" for kind in ("mu", "tau") for name in components] + pairs


class ComponentPrior(Table, frozen=True, kw_only=True):
    """mu ~ Normal(mu_mean, mu_sd) and tau ~ Gamma(tau_shape, tau_rate): eqs. 7 and 3."""

    mu_mean: float
    mu_sd: _Positive = 1.0
    tau_shape: _Positive = 2.0
    tau_rate: _Positive = 3.0


class MassPrior(ComponentPrior, frozen=True, kw_only=True):
    mu_mean: Annotated[float, Meta(ge=22, le=40)] = 32.0  # natural log of Msun; refuses a log10


class ConcentrationPrior(ComponentPrior, frozen=True, kw_only=True):
    mu_mean: Annotated[float, Meta(ge=-3, le=5)] = 1.0


class RedshiftPrior(ComponentPrior, frozen=True, kw_only=True):
    mu_mean: Annotated[float, Meta(ge=-1, le=3)] = 0.3


def check_correlation(value: Value, where: str) -> None:
    """Refuse a residual correlation, or a prior on one, that does not lie between -1 and 1."""
    mean, sd = (value.mean, value.sd) if isinstance(value, Prior) else (value, 0.0)
    if not mean**2 + sd**2 < 1:
        raise InputError(f"{where}: a correlation lies between -1 and 1, so mean^2 + sd^2 must be under 1")


class OpenPrior(Table, frozen=True):
    """A normal prior, of which the catalogue may decide the mean, the sd or both."""

    mean: float | None = None
    sd: _Positive | None = None


class RelationConfig(Table, frozen=True, kw_only=True):
    """A relation of the concentration or an observable, y, to mass and redshift:

        ln y = ln_normalisation + mass_slope ln(M / pivot_mass)
               + redshift_slope ln((1 + z) / (1 + pivot_redshift)) +- scatter

    What is left out takes its default when the model is resolved. A scatter's prior is a Gamma distribution.
    """

    ln_normalisation: float | OpenPrior | None = None
    mass_slope: Value | None = None
    redshift_slope: Value | None = None
    scatter: Value | None = None
    pivot_mass: _Mass | None = None
    pivot_redshift: _Redshift | None = None

    def __post_init__(self) -> None:
        free = isinstance(self.scatter, Prior)
        scatter = self.scatter.mean if isinstance(self.scatter, Prior) else self.scatter
        if scatter is not None and not (0 < scatter <= 1e6 or (scatter == 0 and not free)):
            raise InputError(f"a scatter{free * ' with a prior'} cannot be {scatter:g}")
        for key in ("ln_normalisation", "mass_slope", "redshift_slope"):
            number = getattr(getattr(self, key), "mean", getattr(self, key))
            if number is not None and not abs(number) < 1e6:
                raise InputError(f"{key} cannot be {number:g}")


class ObservableConfig(RelationConfig, frozen=True, kw_only=True):
    """An observable's relation to mass and redshift, and how it was measured."""

    noise: Literal["lognormal", "normal", "poisson", "sz"] = "lognormal"
    correlation: dict[str, Value] = {}  # of its residual with that of "c", or of another observable
    limits: bool = False  # whether any value is a limit; the catalogue decides

    @property
    def is_gaussian(self) -> bool:
        """Whether every measurement is Gaussian in the logarithm."""
        return self.noise == "lognormal" and not self.limits


class Priors(Table, frozen=True, kw_only=True):
    """One prior for each component, and Omega ~ LKJ(lkj_concentration), eq. 4."""

    lkj_concentration: _Positive = 10.0
    lnM: MassPrior = MassPrior()
    lnc: ConcentrationPrior = ConcentrationPrior()
    ln1pz: RedshiftPrior = RedshiftPrior()
    residual_lkj_concentration: _Positive = (
        2.0  # of the residual correlations that have no prior of their own
    )


class ModelConfig(Table, frozen=True, kw_only=True):
    redshift: bool | Literal["auto"] = "auto"  # whether ln(1+z) is a component of the population
    centered: bool | Literal["auto"] = "auto"  # for sampled latents
    profile: str | dict[str, Any] = "nfw"
    mass_definition: str = "200c"
    also_report: tuple[str, ...] = ()  # further mass definitions for the table of clusters
    average_bins: bool = True  # over each annulus, where the catalogue has edges

    def __post_init__(self) -> None:
        own = check_definition(self.mass_definition)
        others = dict.fromkeys(check_definition(text) for text in self.also_report)
        msgspec.structs.force_setattr(self, "mass_definition", own)
        msgspec.structs.force_setattr(self, "also_report", tuple(text for text in others if text != own))


class PopulationConfig(Table, frozen=True, kw_only=True):
    """The distribution of mass, and whether the concentration follows a published relation."""

    shape: Literal["gaussian", "mixture", "mass_function"] = "gaussian"
    components: Annotated[int, Meta(ge=2, le=5)] = 2
    mass_function: str = "tinker08"
    concentration: str = "free"
    # Where the sample lies: the relations' default pivots. A mass function is expanded about it too.
    pivot_mass: _Mass | None = None
    pivot_width: Annotated[float, Meta(ge=0.1, le=3)] | None = None
    pivot_redshift: _Redshift | None = None

    def __post_init__(self) -> None:
        for key, default, shape in (
            ("components", 2, "mixture"),
            ("mass_function", "tinker08", "mass_function"),
        ):
            if getattr(self, key) != default and self.shape != shape:
                raise InputError(f'{key} has no effect without shape = "{shape}"')

    @property
    def needs_pivot(self) -> bool:
        return self.shape == "mass_function" or self.concentration != "free"


class SelectionConfig(Table, frozen=True, kw_only=True):
    """A cluster is in the sample with probability Phi(ln(measured value / threshold) / width)."""

    observable: str
    threshold: _Threshold | tuple[_Threshold, ...] | None = None  # or the catalogue's NAME_threshold
    redshifts: tuple[_Redshift, ...] = ()
    width: Annotated[float, Meta(ge=0, le=5)] = 0.0

    def __post_init__(self) -> None:
        listed = len(self.threshold) if isinstance(self.threshold, tuple) else 0
        if listed != len(self.redshifts) or self.threshold == ():
            raise InputError("give one threshold, or a list of them and a list of as many redshifts")
        if any(a >= b for a, b in pairwise(self.redshifts)):
            raise InputError("the redshifts of the thresholds must increase")


class Specification(Table, frozen=True, kw_only=True):
    cosmology: Cosmology = Cosmology()
    priors: Priors = Priors()
    model: ModelConfig = ModelConfig()
    population: PopulationConfig = PopulationConfig()
    concentration: RelationConfig | None = None  # in place of the paper's priors on ln c
    observables: dict[str, ObservableConfig] = {}
    selection: SelectionConfig | None = None
    # Plain tables, so that a run opens even where the class of one of its effects is not defined.
    effects: dict[str, dict[str, Any]] = {}
