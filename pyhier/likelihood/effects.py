"""Systematic effects: the interface that a user's own can follow too, and the built-in ones."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from msgspec import Meta

from pyhier.errors import InputError
from pyhier.lensing.cosmology import Cosmology
from pyhier.specification import Prior, Table, Value, check_correlation

if TYPE_CHECKING:
    from torch import Tensor

    from pyhier.catalog.profiles import Profiles

Values = Mapping[str, "Tensor"]
_Positive = Annotated[float, Meta(gt=0, le=1e18)]


class Effect(Table, frozen=True, kw_only=True):
    """An effect, switched on by the table ``[effects.NAME]`` of a config.

    A subclass sets ``name``, declares fields, and overrides any of the methods below. A field of type
    ``float | Prior`` is a parameter, which the config fixes with a number or leaves to the fit with a
    `Prior`. The methods find each parameter as a tensor in ``values``. All their tensors broadcast.
    """

    name: ClassVar[str]
    positive: ClassVar[tuple[str, ...]] = ()  # parameters that cannot be negative
    fractions: ClassVar[tuple[str, ...]] = ()  # and those between 0 and 1
    proportional: ClassVar[tuple[str, ...]] = ()  # positive ones that the effect is nearly linear in
    limits: ClassVar[dict[str, tuple[float, float]]] = {}  # outside which a number or a mean is a mistake

    def efficiency(self, radius: "Tensor", z: "Tensor", values: Values) -> "Tensor | None":
        """A factor on D_ls/D_s, so on shear and convergence, at a proper radius in Mpc and lens redshift."""
        return None

    def response(self, radius: "Tensor", z: "Tensor", values: Values) -> "Tensor | None":
        """A factor on the reduced shear. Over an annulus its inverse is averaged, as a dilution is."""
        return None

    def offset_density(self, offset: "Tensor", values: Values) -> "Tensor | None":
        """The probability per proper Mpc of a centring offset. What its integral leaves over is centred."""
        return None

    def offset_range(self) -> tuple[float, float] | None:
        """A small offset that `offset_density` must resolve, and one that almost none exceeds."""
        return None

    def lensing_mass(self, ln_mass: Any, ln1pz: Any, values: Values) -> "tuple[Tensor, Tensor] | None":
        """The mean, which must be linear in its arguments, and the sd of ln(lensing mass / halo mass)."""
        return None

    def lensing_mass_correlation(self) -> Mapping[str, Value]:
        """The correlation of the lensing mass's residual with that of "c" or of an observable, by name."""
        return {}

    def covariance(self, profiles: "Profiles", cosmology: Cosmology) -> np.ndarray | None:
        """Further noise on each cluster's shear, (N, B, B)."""
        return None

    def for_surveys(self, surveys: tuple[str, ...]) -> list["Effect"] | None:
        """This effect in each survey of the catalogue, if each has parameters of its own."""
        return None

    def does(self, *methods: str) -> bool:
        """Whether this effect overrides any of the named methods."""
        return any(getattr(type(self), method) is not getattr(Effect, method) for method in methods)

    def parameters(self) -> dict[str, Value]:
        """Each parameter's fixed number or prior, by name."""
        fields = msgspec.structs.fields(self)
        return {field.name: getattr(self, field.name) for field in fields if field.type == Value}

    def check(self) -> None:
        """Raise `InputError` for a number or a prior that is out of its range."""
        for key, value in self.parameters().items():
            free, where = isinstance(value, Prior), f"effects.{self.name}.{key}"
            mean, sd = (value.mean, value.sd) if isinstance(value, Prior) else (value, 0)
            bounded = (0, 1) if key in self.fractions else (0, 1e18) if key in self.positive else None
            low, high = self.limits.get(key, bounded or (-1e18, 1e18))
            if not low <= mean <= high:
                raise InputError(f"{where} = {mean:g}: it must lie between {low:g} and {high:g}")
            if key in self.limits and sd > (high - low) / 2:
                raise InputError(f"{where}: an sd of {sd:g} is too wide for its range, {low:g} to {high:g}")
            if free and bounded and not bounded[0] < mean < bounded[1]:
                raise InputError(f"{where}: the mean of its prior cannot be {mean:g}, the end of its range")
            if free and key in self.fractions and sd**2 >= mean * (1 - mean):
                most = math.sqrt(mean * (1 - mean))
                raise InputError(f"{where}: a fraction of mean {mean:g} has an sd below {most:.3g}")


class Calibration(Effect, frozen=True, kw_only=True):
    """The shear is measured as (1 + shear_bias) g, and D_ls/D_s is (1 + distance_bias) times the stated."""

    name = "calibration"
    limits: ClassVar = {"shear_bias": (-0.5, 0.5), "distance_bias": (-0.5, 0.5)}

    shear_bias: Value = 0.0
    distance_bias: Value = 0.0
    surveys: dict[str, dict[Literal["shear_bias", "distance_bias"], Value]] = msgspec.field(
        default_factory=dict
    )

    def efficiency(self, radius: "Tensor", z: "Tensor", values: Values) -> "Tensor":
        return 1 + values["distance_bias"]

    def response(self, radius: "Tensor", z: "Tensor", values: Values) -> "Tensor":
        return 1 + values["shear_bias"]

    def for_surveys(self, surveys: tuple[str, ...]) -> list[Effect] | None:
        if unknown := sorted(set(self.surveys) - set(surveys)):
            found = f"has only {', '.join(surveys)}" if surveys else "has no column survey"
            raise InputError(f"effects.calibration.surveys names {unknown[0]}, but the catalogue {found}")
        own: list[Any] = [self.surveys.get(survey, {}) for survey in surveys]
        return [msgspec.structs.replace(self, **changes) for changes in own] or None


class Boost(Effect, frozen=True, kw_only=True):
    """Cluster members among the sources divide the shear by 1 + amplitude (R / radius_mpc)^-slope."""

    name = "boost"
    positive = proportional = ("amplitude",)
    limits: ClassVar = {"amplitude": (0, 10), "slope": (-1, 4)}

    amplitude: Value
    slope: Value = 1.0
    radius_mpc: _Positive = 1.0

    def response(self, radius: "Tensor", z: "Tensor", values: Values) -> "Tensor":
        return 1 / (1 + values["amplitude"] * (radius / self.radius_mpc) ** -values["slope"])


class Miscentring(Effect, frozen=True, kw_only=True):
    """A fraction of clusters is offset by d, with density d exp(-d / s) / s^2 or Rayleigh's."""

    name = "miscentring"
    positive, fractions = ("scale_mpc",), ("fraction",)
    limits: ClassVar = {"scale_mpc": (1e-3, 3)}

    fraction: Value
    scale_mpc: Value
    distribution: Literal["gamma", "rayleigh"] = "gamma"

    def offset_density(self, offset: "Tensor", values: Values) -> "Tensor":
        x = offset / values["scale_mpc"]
        fall = x if self.distribution == "gamma" else x * x / 2
        return values["fraction"] * x * (-fall).exp() / values["scale_mpc"]

    def offset_range(self) -> tuple[float, float]:
        scale = self.scale_mpc
        mean, spread = (scale.mean, 1 + scale.sd / scale.mean) if isinstance(scale, Prior) else (scale, 1)
        return mean / spread, mean * spread**2 * (9 if self.distribution == "gamma" else 4)


class LensingMass(Effect, frozen=True, kw_only=True):
    """The halo lenses as one of another mass, with the same concentration."""

    name = "lensing_mass"
    positive = ("bias", "scatter")
    limits: ClassVar = {
        "bias": (0.3, 3),
        "scatter": (0, 2),
        "mass_slope": (-0.7, 1),
        "redshift_slope": (-5, 5),
    }

    bias: Value = 1.0
    scatter: Value = 0.0
    mass_slope: Value = 0.0
    redshift_slope: Value = 0.0
    pivot_mass: Annotated[float, Meta(ge=1e10, le=1e17)] = 3e14
    pivot_redshift: Annotated[float, Meta(ge=0, le=10)] = 0.5
    correlation: dict[str, Value] = msgspec.field(default_factory=dict)

    def check(self) -> None:
        super().check()
        for name, value in self.correlation.items():
            check_correlation(value, f"effects.{self.name}.correlation.{name}")
        if self.correlation and not self.scatter:
            raise InputError(f"effects.{self.name} has a correlation, so it needs a scatter")

    def lensing_mass_correlation(self) -> Mapping[str, Value]:
        return self.correlation

    def lensing_mass(self, ln_mass: Any, ln1pz: Any, values: Values) -> "tuple[Tensor, Tensor]":
        mean = values["bias"].log() + values["mass_slope"] * (ln_mass - math.log(self.pivot_mass))
        return mean + values["redshift_slope"] * (ln1pz - math.log1p(self.pivot_redshift)), values["scatter"]


class LargeScaleStructure(Effect, frozen=True, kw_only=True):
    """Noise from uncorrelated structure along the line of sight: from CAMB, or a spectrum of convergence."""

    name = "large_scale_structure"

    table: str | None = None  # a file with the columns l and C_kappa; it is read into the next two
    multipoles: tuple[_Positive, ...] = ()
    power: tuple[_Positive, ...] = ()

    def check(self) -> None:
        if (
            len(self.multipoles) != len(self.power)
            or len(self.power) == 1
            or (np.diff(self.multipoles) <= 0).any()
        ):
            raise InputError(f"effects.{self.name} needs increasing multipoles, and a power for each")

    def covariance(self, profiles: "Profiles", cosmology: Cosmology) -> np.ndarray:
        from pyhier.lensing.structure import structure_covariance

        if profiles.edges_mpc is None:
            raise InputError(f"effects.{self.name} needs bin edges: add radius_min and radius_max columns")
        angles = profiles.edges_mpc / cosmology.angular_diameter_distance(profiles.z_lens)[:, None, None]
        table = (np.array(self.multipoles), np.array(self.power)) if self.power else None
        return structure_covariance(angles, profiles.z_lens, profiles.beta, cosmology, table)


def _descendants(kind: type[Effect]) -> Iterator[type[Effect]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def effects_from(tables: Mapping[str, Mapping[str, Any]]) -> list[Effect]:
    """The effects that a config names. Where two classes share a name, the later one is taken."""
    kinds, effects = {kind.name: kind for kind in _descendants(Effect) if "name" in vars(kind)}, []
    for name, table in tables.items():
        if name not in kinds:
            raise InputError(f"unknown effect {name!r}; the effects defined are {', '.join(kinds)}")
        try:
            effects.append(msgspec.convert(table, kinds[name]))
        except msgspec.ValidationError as error:
            problem, _, place = str(error).replace("`", "").partition(" - at $")
            keys = ", ".join(kinds[name].__struct_fields__)
            raise InputError(
                f"effects.{name}{place}: {problem[0].lower()}{problem[1:]}. The keys are {keys}, and a "
                "parameter is a number or { mean = ..., sd = ... }"
            ) from None
        effects[-1].check()
    return effects
