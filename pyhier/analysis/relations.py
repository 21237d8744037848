"""Scaling relations: one component regressed on others (section 3.1), and published c(M, z).

Given exact values x of the components ``on``, the component y is Gaussian with mean
mu_y + Sigma_yx Sigma_xx^-1 (x - mu_x) and variance Sigma_yy - Sigma_yx Sigma_xx^-1 Sigma_xy.
With all other components in ``on`` that is eq. 22; any left out are averaged over.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pyhier.analysis.components import describe, positions
from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior
from pyhier.lensing.literature import PUBLISHED, published_concentration
from pyhier.regression import regress
from pyhier.specification import COMPONENTS

__all__ = ["PUBLISHED", "Relation", "published_concentration", "relation"]


@dataclass(frozen=True, repr=False)
class Relation:
    """y = normalisation + sum(slopes[x] (x - pivots[x])) +- scatter, in natural logarithms.

    Attributes
    ----------
    y, on
        The component that is predicted, and those that it is predicted from.
    pivots
        Where ``normalisation`` holds, by component.
    alpha
        Draws of the intercept of eq. 22, which refers to 1 Msun and z = 0. Shape (S,), as are the rest.
    normalisation, slopes, scatter
        Draws of y at the pivots, of each slope, and of the intrinsic sd about the relation.
    notes
        Which population the relation describes, and any sense in which it is not exact.
    """

    y: str
    on: tuple[str, ...]
    pivots: dict[str, float]
    alpha: np.ndarray
    normalisation: np.ndarray
    slopes: dict[str, np.ndarray]
    scatter: np.ndarray
    notes: tuple[str, ...] = ()

    def mean(self, values: Mapping[str, ArrayLike]) -> np.ndarray:
        """The mean of y, (draws, points). A component left out of ``values`` is at its pivot."""
        if unknown := [name for name in values if name not in self.on]:
            raise InputError(f"this relation is on {', '.join(self.on) or 'nothing'}, not on {unknown[0]}")
        result = self.normalisation[:, None].copy()
        for name, value in values.items():
            result = result + self.slopes[name][:, None] * (np.ravel(value) - self.pivots[name])
        return result

    def summary(self) -> dict[str, dict[str, float]]:
        """``mean``, ``sd``, ``q16``, ``q50`` and ``q84`` of alpha, normalisation, slope_NAME and scatter."""
        slopes = {f"slope_{name}": draws for name, draws in self.slopes.items()}
        draws = {"alpha": self.alpha, "normalisation": self.normalisation, **slopes, "scatter": self.scatter}
        return {name: describe(values) for name, values in draws.items()}

    def text(self) -> str:
        """The formula, and a table of its coefficients."""
        terms = "".join(f" + slope_{name} ({name} - {self.pivots[name]:.6g})" for name in self.on)
        rows = self.summary()
        width = max(16, *(len(name) + 2 for name in rows))
        lines = [f"{self.y} = normalisation{terms} +- scatter", "alpha is the intercept without pivots."]
        lines += [*self.notes, "", f"{'':{width}}{'mean':>10}{'sd':>10}{'16%':>10}{'median':>10}{'84%':>10}"]
        for name, row in rows.items():
            lines.append(f"{name:{width}}" + "".join(f"{value:10.4f}" for value in row.values()))
        return "\n".join(lines)

    __repr__ = text


def _notes(posterior: Posterior, y: str, on: tuple[str, ...]) -> tuple[str, ...]:
    """What to say of a relation. One that the run's model does not define is refused."""
    population, selection = posterior.config.population, posterior.config.selection
    notes = [f"Masses and concentrations are for {posterior.mass_definition}."]
    if selection is not None:
        notes.append(
            f"This is the parent population's relation, before the selection on {selection.observable}."
        )
    on_mass = "lnM" in on and y != "ln1pz"
    averaged = "ln1pz" in posterior.components and "ln1pz" not in on
    if population.shape == "mass_function":
        if not on_mass:
            raise InputError(
                "under a mass function, only relations of lnc or an observable on lnM are linear: put lnM "
                "among the known components, or use predict for a mass"
            )
        notes += ["It is averaged over the sample's redshifts, whatever the mass."] * averaged
    if population.shape == "mixture" and (averaged or not on_mass) and (on or y != "ln1pz"):
        notes.append(
            "The masses follow a mixture, so this is only the best linear relation; predict is exact."
        )
    if population.concentration != "free" and "lnc" in (y, *on):
        notes.append(f"Here lnc follows the plane that fits {population.concentration} about the sample.")
    return tuple(notes)


def _default_on(components: Sequence[str], y: str) -> list[str]:
    if y == "lnc" or y not in COMPONENTS:
        return [name for name in components if name in ("lnM", "ln1pz")]
    if y == "lnM" and (observables := [name for name in components if name not in COMPONENTS]):
        return observables + ["ln1pz"] * ("ln1pz" in components)
    return [name for name in components if name != y]


def _pivots(posterior: Posterior, on: tuple[str, ...], given: Mapping[str, float]) -> dict[str, float]:
    """Each component's pivot as a logarithm, whether it was given as one or as a plain value."""
    plain = {"z": "ln1pz", "z_lens": "ln1pz"} | {f"{x}{posterior.mass_definition}": f"ln{x}" for x in "Mc"}
    plain |= {name.removeprefix("ln"): name for name in posterior.components if name != "ln1pz"}
    pivots: dict[str, float] = {}
    for key, value in given.items():
        name = key if key in posterior.components else plain.get(key, key)
        if name not in on:
            raise InputError(f"a pivot for {key} was given, but the relation is on {', '.join(on)}")
        if name in pivots:
            raise InputError(f"the pivot for {name} is given twice")
        if not np.isfinite(value):
            raise InputError(f"the pivot for {key} must be finite")
        if name != key and (value < 0 if name == "ln1pz" else value <= 0):
            raise InputError(
                f"the pivot for {key} is a plain value, not a logarithm, and cannot be {value:g}"
            )
        pivots[name] = float(value if name == key else np.log1p(value) if name == "ln1pz" else np.log(value))
    return pivots


def relation(
    posterior: Posterior,
    y: str = "lnc",
    on: Sequence[str] | str | None = None,
    *,
    pivots: Mapping[str, float] | None = None,
) -> Relation:
    """The scaling relation of one component on others, for each draw of the population.

    Parameters
    ----------
    y
        The component to predict.
    on
        Those taken as exactly known. By default lnM and ln1pz for lnc or an observable; the observables
        and ln1pz for lnM, if the run has any; and else all the others.
    pivots
        Where to quote the normalisation: logarithms such as ``lnM``, or plain values such as ``M``, ``c``,
        ``z`` and ``richness``. By default the fit's own for ``norm_Y``, if it has that parameter, and
        otherwise the population's mean logarithm to 2 decimals.

    Raises
    ------
    InputError
        If a component is unknown or named twice, or the run has a mass function and lnM is not known.
    """
    components = posterior.components
    if on is None:
        on = _default_on(components, y)
    names = (on,) if isinstance(on, str) else tuple(on)
    target, *given = positions(components, [y, *names])
    notes = _notes(posterior, y, names)
    mu, sigma = posterior.population()
    chosen = {name: round(float(mu[:, i].mean()), 2) for name, i in zip(names, given, strict=True)}
    if own := posterior.pivots.get(y):
        fitted = {"lnM": math.log(own.mass), "ln1pz": math.log1p(own.redshift or 0)}
        chosen |= {name: value for name, value in fitted.items() if name in names}
    chosen |= _pivots(posterior, names, pivots or {})
    slopes, variance = (field[..., target] for field in regress(sigma, given))
    alpha = mu[:, target] - (slopes * mu[:, given]).sum(1)
    return Relation(
        y=y,
        on=names,
        pivots=chosen,
        alpha=alpha,
        normalisation=alpha + slopes @ np.array(list(chosen.values())),
        slopes=dict(zip(names, slopes.T, strict=True)),
        scatter=np.sqrt(variance),
        notes=notes,
    )
