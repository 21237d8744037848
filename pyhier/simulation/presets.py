"""The surveys that `simulate` knows. Their numbers are round and illustrative, not a mission's forecast."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from pyhier.errors import InputError
from pyhier.specification import Table

_Positive = Annotated[float, Meta(gt=0, le=1e9)]
_Small = Annotated[float, Meta(ge=0, le=5)]
_Correlation = Annotated[float, Meta(gt=-1, lt=1)]
_Slope = Annotated[float, Meta(ge=-10, le=10)]
_Value = Annotated[float, Meta(ge=1e-100, le=1e100)]  # of an observable, in any unit
_Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9]\w*$")]


class Observable(Table, frozen=True, kw_only=True):
    """A power law in halo mass and 1 + z. Its scatter is log-normal, and its noise is the config's."""

    normalisation: _Value  # the median at the pivots
    pivot_mass: Annotated[float, Meta(ge=1e10, le=1e17)] = 3e14
    pivot_redshift: Annotated[float, Meta(ge=0, le=10)] = 0.5
    mass_slope: _Slope = 1.0
    redshift_slope: _Slope = 0.0
    scatter: Annotated[float, Meta(ge=0.01, le=5)] = 0.2
    error: _Small | None = None  # of the logarithm, under lognormal noise
    linear_error: Annotated[float, Meta(ge=0, le=1e100)] | None = None  # under any other
    missing: Annotated[float, Meta(ge=0, lt=1)] = 0.0  # the share of clusters with no measurement
    upper_limit: _Value | None = None  # a measurement below it is given only as this limit
    lower_limit: _Value | None = None  # and so is one that reaches this
    depth: tuple[_Positive, _Positive] | None = None  # the range of each cluster's factor on the true value
    threshold: tuple[_Value, _Value] | None = None  # and of its own threshold of selection

    def __post_init__(self) -> None:
        if self.upper_limit and self.lower_limit and self.upper_limit >= self.lower_limit:
            raise InputError("values are measured from upper_limit up to lower_limit, which must be larger")

    def median(self, ln_mass: Any, ln1pz: Any) -> Any:
        """Of the logarithm."""
        value = math.log(self.normalisation) + self.mass_slope * (ln_mass - math.log(self.pivot_mass))
        return value + self.redshift_slope * (ln1pz - math.log1p(self.pivot_redshift))


class Parts(Table, frozen=True, kw_only=True):
    """The shape of a mixture in ln M. It is shifted and scaled, so that mu and tau stay as stated."""

    weights: tuple[_Positive, ...]
    offsets: tuple[_Slope, ...]
    widths: tuple[_Positive, ...]

    def __post_init__(self) -> None:
        if (
            not len(self.weights) == len(self.offsets) == len(self.widths) > 1
            or min(np.diff(self.offsets)) <= 0
        ):
            raise InputError("a mixture has two or more weights, as many widths, and as many rising offsets")


class Survey(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A population of (ln M, ln c, ln(1+z)) in the config's mass definition, and how it is observed."""

    n: Annotated[int, Meta(ge=1, le=20_000_000)]
    mu: tuple[Annotated[float, Meta(ge=22, le=40)], Annotated[float, Meta(ge=-3, le=5)], _Small]
    tau: tuple[_Small, _Small, _Small]
    rho: tuple[_Correlation, _Correlation, _Correlation]  # M-c, M-z, c-z
    z_source: Annotated[float, Meta(gt=0.1, le=10)]
    source_density: _Positive = 10.0  # per arcmin^2, behind the lens
    shape_noise: _Positive = 0.28  # per component
    fractional_error: _Small = 0.0  # if set, each error is this share of the shear, in place of shape noise
    radius_mpc: tuple[_Positive, _Positive] = (0.2, 3.0)  # the outer edges of logarithmic bins
    bins: Annotated[int, Meta(ge=1, le=1000)] = 8
    z_lens_err: Annotated[float, Meta(ge=0, le=0.5)] = 0.0  # in units of 1 + z
    edges: bool = False  # whether bins are annuli, with their edges in the catalogue
    surveys: dict[_Name, _Positive] = {}  # each one's share of the clusters
    observables: dict[_Name, Observable] = {}
    mixture: Parts | None = None
    truth: dict[
        str, float
    ] = {}  # of the effects' free parameters and correlations; by default their priors' means

    def __post_init__(self) -> None:
        if np.linalg.eigvalsh(self.correlation)[0] <= 0:
            raise InputError("no population has the three correlations in rho together")
        if self.radius_mpc[0] >= self.radius_mpc[1]:
            raise InputError("radius_mpc is the inner edge and then the outer one")

    @property
    def correlation(self) -> np.ndarray:
        a, b, c = self.rho
        return np.array([[1, a, b], [a, 1, c], [b, c, 1]])


_WIDE: dict[str, Any] = {"n": 10_000, "rho": (-0.2, 0.2, -0.2)}
PRESETS: dict[str, Survey] = {
    "xxl": Survey(
        n=38, mu=(32.7, 0.9, 0.25), tau=(1.0, 0.4, 0.09), rho=(0.0, 0.25, 0.05),
        z_source=0.9, source_density=4.0, radius_mpc=(0.15, 3.0),
    ),
    "toy": Survey(  # section 4 of the paper
        n=38, mu=(math.log(2e14), math.log(3), math.log(1.3)), tau=(1.1**0.5, 0.4**0.5, 0.1),
        rho=(-0.1 / 0.44**0.5, 0.05 / 0.011**0.5, 0.05 / 0.004**0.5),
        z_source=2.0, fractional_error=0.1, radius_mpc=(0.15, 3.0),
    ),
    "euclid": Survey(
        **_WIDE, mu=(32.5, 1.3, 0.44), tau=(0.6, 0.35, 0.085), z_source=1.6, source_density=12.0,
    ),
    "lsst": Survey(
        **_WIDE, mu=(32.6, 1.3, 0.38), tau=(0.55, 0.35, 0.072), z_source=1.3, source_density=10.0,
        shape_noise=0.26,
    ),
}  # fmt: skip


def survey(preset: str = "xxl", **changes: Any) -> Survey:
    """A preset with some of its numbers changed."""
    if preset not in PRESETS:
        raise InputError(f"unknown preset {preset!r}; the presets are {', '.join(PRESETS)}")
    values = msgspec.to_builtins(
        msgspec.structs.asdict(PRESETS[preset]) | changes, enc_hook=lambda x: x.tolist()
    )
    try:
        return msgspec.convert(values, Survey)
    except msgspec.ValidationError as error:
        raise InputError(
            f"cannot simulate this survey: {str(error).replace('`', '').replace('$.', '')}"
        ) from None
