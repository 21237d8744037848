"""The correlations between the residuals of a halo's concentration, observables and lensing mass.

A residual is the distance from a relation at fixed halo mass and redshift, in units of the scatter.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from pyhier.errors import InputError
from pyhier.likelihood.effects import effects_from
from pyhier.specification import ObservableConfig, Prior, Specification, Value, check_correlation


class LensingResidual(NamedTuple):
    """The lensing mass's residual is ``shared`` plus ``own`` times a standard normal of its own."""

    shared: np.ndarray  # (n,)
    own: float


class Correlations(NamedTuple):
    """The true correlations between the residuals of some ``names``, and last that of the lensing mass."""

    names: tuple[str, ...]  # "c", and then the observables
    matrix: np.ndarray  # (k + 1, k + 1)
    parameters: dict[str, float]  # those that a fit leaves free, under its names

    @classmethod
    def of(
        cls, observables: Sequence[str], specification: Specification, truth: Mapping[str, float]
    ) -> "Correlations":
        """Each is the config's number. A free one is at its prior's mean, unless ``truth`` names it."""
        names = ("c", *observables)
        matrix, parameters = np.eye(len(names) + 1), {}
        for parameter, (pair, stated) in _stated(names, specification).items():
            if isinstance(stated, Prior):
                value = parameters[parameter] = truth.get(parameter, stated.mean)
                check_correlation(value, f"simulate.truth.{parameter}")
            else:
                value = stated
            matrix[pair] = matrix[pair[::-1]] = value
        if np.linalg.eigvalsh(matrix)[0] <= 1e-9:
            raise InputError("no residuals can have all these correlations at once; make some of them weaker")
        return cls(names, matrix, parameters)

    def apply(
        self, independent: Mapping[str, np.ndarray], selected: str | None
    ) -> tuple[dict[str, np.ndarray], LensingResidual]:
        """Correlated residuals from independent ones, (n,) for each name.

        That of the ``selected`` observable is not a standard normal. It is kept, and the others follow it.
        """
        names = sorted(self.names, key=lambda name: name != selected)
        order = [*map(self.names.index, names), len(names)]
        root = np.linalg.cholesky(self.matrix[np.ix_(order, order)])
        *residuals, shared = root[:, :-1] @ np.array([independent[name] for name in names])
        return dict(zip(names, residuals, strict=True)), LensingResidual(shared, float(root[-1, -1]))


def _stated(names: tuple[str, ...], specification: Specification) -> dict[str, tuple[tuple[int, int], Value]]:
    """Each correlation's place in the matrix and its number or prior, under the fit's name for it."""

    def place(other: str, value: Value, where: str) -> int:
        check_correlation(value, f"{where}.correlation.{other}")
        if other not in names:
            raise InputError(
                f"{where}.correlation names {other}, so add the table [simulate.observables.{other}]"
            )
        return names.index(other)

    pairs: dict[tuple[int, int], Value] = {}
    for i, name in enumerate(names[1:], start=1):
        for other, value in specification.observables.get(name, ObservableConfig()).correlation.items():
            j = place(other, value, f"observables.{name}")
            pair = min(i, j), max(i, j)
            if i == j or pair in pairs:
                raise InputError(f"observables.{name}.correlation.{other}: state each pair of residuals once")
            pairs[pair] = value
    about_zero = Prior(0.0, 0.5)  # stands for the fit's default prior, of which only the mean matters here
    result = {
        f"corr_ln{names[i]}_ln{names[j]}": ((i, j), pairs.get((i, j), about_zero))
        for i, j in combinations(range(len(names)), 2)
    }
    for effect in effects_from(specification.effects):
        for other, value in effect.lensing_mass_correlation().items():
            pair = place(other, value, f"effects.{effect.name}"), len(names)
            result[f"lensing_mass_correlation_{other}"] = pair, value
    return result
