"""The nuisance parameters: those of the effects, which all clusters share.

Each has a name, such as ``boost_amplitude``, and a prior. A cluster's profile depends only on those that act
on profiles in its own survey. `NuisanceParameters.on_profiles` makes a vector of them, in which the
likelihood is as nearly a polynomial as can be: a positive parameter enters by its logarithm, unless its
effect is ``proportional`` to it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from pyhier.errors import InputError
from pyhier.likelihood.effects import Effect
from pyhier.specification import Prior, Value

ON_PROFILE = ("efficiency", "response", "offset_density")  # the methods of an effect that change the shear


class FreeParameter(NamedTuple):
    """One fitted parameter of an effect."""

    prior: Prior
    kind: Literal["real", "positive", "fraction"]
    logarithmic: bool  # in the vector that acts on profiles

    def distribution(self) -> Any:
        """The normal, log-normal or beta distribution that has the prior's mean and sd."""
        mean, sd = torch.tensor([self.prior.mean, self.prior.sd], dtype=torch.float64)
        if self.kind == "fraction":
            count = mean * (1 - mean) / sd**2 - 1
            return dist.Beta(mean * count, (1 - mean) * count, validate_args=False)
        if self.kind == "positive":
            variance = ((sd / mean) ** 2).log1p()
            return dist.LogNormal(mean.log() - variance / 2, variance.sqrt(), validate_args=False)
        return dist.Normal(mean, sd, validate_args=False)

    @property
    def width(self) -> float:
        """Roughly the prior's sd of the number itself, its logarithm or its logit, by its kind."""
        mean, sd = self.prior.mean, self.prior.sd
        return sd / {"real": 1, "positive": mean, "fraction": mean * (1 - mean)}[self.kind]


class _Field(NamedTuple):
    """One field of one effect, in each survey."""

    effect: Effect
    key: str
    names: list[str]
    values: list[Value]

    @property
    def free_names(self) -> list[str]:
        return [name for name, value in zip(self.names, self.values, strict=True) if isinstance(value, Prior)]


class NuisanceParameters:
    """The parameters of some effects, for a catalogue with some surveys.

    Attributes
    ----------
    free
        The fitted parameters by name.
    groups
        The number of surveys if any effect differs between them, and otherwise 1.
    profile_size
        How many fitted parameters act on one cluster's profile.
    """

    def __init__(self, effects: Sequence[Effect] = (), surveys: tuple[str, ...] = ()) -> None:
        self.effects = list(effects)
        versions = [effect.for_surveys(surveys) for effect in effects]
        self.by_survey = any(versions)
        self.groups = len(surveys) if self.by_survey else 1
        labels = [survey.replace("/", "_") for survey in surveys]  # netCDF takes a slash for a group
        if self.by_survey and len(set(labels)) < len(labels):
            raise InputError("the names of two surveys differ only in / and _; rename one")

        self._fields: list[_Field] = []
        for effect, by_survey in zip(effects, versions, strict=True):
            for version in by_survey or ():
                version.check()
            for key in effect.parameters():
                name = f"{effect.name}_{key}"
                names = [f"{name}_{label}" for label in labels] if by_survey else [name] * self.groups
                values = [version.parameters()[key] for version in by_survey or [effect] * self.groups]
                self._fields.append(_Field(effect, key, names, values))

        self.free: dict[str, FreeParameter] = {}
        for effect, key, names, values in self._fields:
            kind = "fraction" if key in effect.fractions else "positive" if key in effect.positive else "real"
            logarithmic = kind == "positive" and key not in effect.proportional
            for name, value in zip(names, values, strict=True):
                if isinstance(value, Prior):
                    self.free[name] = FreeParameter(value, kind, logarithmic)  # type: ignore[arg-type]
        self._on_profile = [f for f in self._fields if f.free_names and f.effect.does(*ON_PROFILE)]
        self.profile_size = len(self._on_profile)

    def acting(self, *methods: str) -> list[Effect]:
        """The effects that override any of these methods."""
        return [effect for effect in self.effects if effect.does(*methods)]

    def prior_means(self) -> dict[str, Tensor]:
        """Each fitted parameter at its prior's mean, as one draw."""
        return {name: torch.tensor([p.prior.mean], dtype=torch.float64) for name, p in self.free.items()}

    def profile_widths(self) -> Tensor:
        """The priors' sd for the entries of `on_profiles`, (size, 1, 1)."""
        by_field = [[self.free[name] for name in field.free_names] for field in self._on_profile]
        widths = [min(p.width if p.logarithmic else p.prior.sd for p in each) for each in by_field]
        return torch.tensor(widths, dtype=torch.float64).view(-1, 1, 1)

    def room(self, vectors: Tensor) -> Tensor:
        """How far each entry of a result of `on_profiles` lies from the nearer end of its range."""
        room = torch.full_like(vectors, torch.inf)
        for i, parameter in enumerate(self.free[field.free_names[0]] for field in self._on_profile):
            if parameter.kind != "real" and not parameter.logarithmic:
                room[i] = vectors[i].minimum(1 - vectors[i]) if parameter.kind == "fraction" else vectors[i]
        return room

    def on_profiles(self, values: Mapping[str, Tensor], draws: int = 1) -> Tensor:
        """From draws by name, each (S,), the vector of each survey: (size, groups, S).

        Where a survey fixes a parameter that another one fits, its entry is a copy that is never read.
        """
        rows = []
        for field in self._on_profile:
            names = [name if name in self.free else field.free_names[0] for name in field.names]
            row = torch.stack([values[name] for name in names])
            rows.append(row.log() if self.free[names[0]].logarithmic else row)
        return torch.stack(rows) if rows else torch.zeros(0, self.groups, draws, dtype=torch.float64)

    def for_profiles(self, effect: Effect, vectors: Tensor, survey: Tensor) -> dict[str, Tensor]:
        """The ``values`` for an effect's methods, each (J, 1, n), from n clusters' vectors, (size, J, n)."""
        result = {}
        for field in (field for field in self._fields if field.effect is effect):
            numbers = [math.nan if isinstance(value, Prior) else value for value in field.values]
            value = vectors.new_tensor(numbers)[survey][None]
            if field.free_names:
                row = next(i for i, other in enumerate(self._on_profile) if other is field)
                fitted = vectors[row].exp() if self.free[field.free_names[0]].logarithmic else vectors[row]
                value = torch.where(value.isnan(), fitted, value)
            result[field.key] = value[:, None]
        return result

    def for_population(self, effect: Effect, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The ``values`` for an effect that is the same in every survey, from the fitted ones by name."""
        return {
            field.key: values[field.names[0]]
            if field.free_names
            else torch.tensor([field.values[0]], dtype=torch.float64)
            for field in self._fields
            if field.effect is effect
        }
