"""A published halo mass function or concentration-mass relation, as a table that tensors can read.

Neither is Gaussian or linear, so each is split into a part that is, which the population holds, and a rest:

    dn / dlnM (M, z) = N(ln M | pivot) factor(M, z),        ln c(M, z) = plane(ln M, ln(1+z)) + rest(M, z).

The factor multiplies each cluster's likelihood, and the rest is added to each halo's ln c.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from pyhier.errors import InputError
from pyhier.lensing.cosmology import Cosmology
from pyhier.specification import PopulationConfig, Specification

LN_MASS_RANGE, _LN1PZ = (23.0, 38.5), (0.0, 2.0)
_COARSE, _FINE = (21, 156), (400, 1550)


class Grid(NamedTuple):
    """A table over ln(1+z) and ln M, which holds still beyond its ends."""

    table: Tensor  # (1, 1, Z, G)

    @classmethod
    def through(cls, values: np.ndarray, ends: tuple[float, float] = _LN1PZ) -> "Grid":
        """A fine table, on the spline through values on a coarse one with these ``ends`` in ln(1+z)."""
        from scipy.interpolate import RectBivariateSpline

        spline, (ln1pz, ln_mass) = RectBivariateSpline(*_axes(_COARSE, ends), values), _axes(_FINE)
        return cls(torch.tensor(spline(ln1pz.clip(*ends), ln_mass))[None, None])

    def to(self, device: torch.device | str) -> "Grid":
        return Grid(self.table.to(device))

    def __call__(self, ln_mass: Tensor, ln1pz: Tensor) -> Tensor:
        pairs = zip((ln_mass, ln1pz.to(ln_mass.dtype)), (LN_MASS_RANGE, _LN1PZ), strict=True)
        scaled = [((x - (low + high) / 2) * (2 / (high - low))).nan_to_num() for x, (low, high) in pairs]
        grid = torch.stack(torch.broadcast_tensors(*(x.clamp(-1, 1) for x in scaled)), -1)
        values = grid_sample(self.table.to(grid.dtype), grid.view(1, 1, -1, 2), align_corners=True)
        return values.view(grid.shape[:-1])


def _axes(shape: tuple[int, int], ends: tuple[float, float] = _LN1PZ) -> tuple[np.ndarray, np.ndarray]:
    return np.linspace(*ends, shape[0]), np.linspace(*LN_MASS_RANGE, shape[1])


class Pivot(NamedTuple):
    """A Gaussian in ln M that roughly covers the sample, and the sample's typical ln(1+z)."""

    ln_mass: float
    width: float
    ln1pz: float

    @classmethod
    def of(cls, config: PopulationConfig) -> "Pivot":
        assert config.pivot_mass and config.pivot_width and config.pivot_redshift is not None
        return cls(math.log(config.pivot_mass), config.pivot_width, math.log1p(config.pivot_redshift))


class MassFunction(NamedTuple):
    """ln dn / dlnM. Beyond the table's masses it falls as the pivot's Gaussian does."""

    ln_abundance: Grid
    pivot: Pivot

    def log_factor(self, ln_mass: Tensor, ln1pz: Tensor) -> Tensor:
        """ln of the mass function over the pivot's Gaussian, up to a function of redshift."""
        offset = (ln_mass.clamp(*LN_MASS_RANGE) - self.pivot.ln_mass) / self.pivot.width
        return self.ln_abundance(ln_mass, ln1pz) + offset * offset / 2


@lru_cache(maxsize=4)
def _covered(name: str, cosmology: Cosmology, definition: str) -> tuple[float, float]:
    """The range of ln(1+z) over which a mass function's table is right."""
    from pyhier.lensing.literature import covered_range

    return covered_range(name, _axes(_COARSE)[0], cosmology, definition)


def check_redshifts(specification: Specification, z_lens: np.ndarray) -> None:
    """Refuse clusters at redshifts where colossus lacks the specification's mass function, if it has one."""
    if specification.population.shape != "mass_function":
        return
    name, definition = specification.population.mass_function, specification.model.mass_definition
    low, high = _covered(name, specification.cosmology, definition)
    ln1pz = np.log1p(z_lens).clip(*_LN1PZ)
    if (outside := (ln1pz < low) | (ln1pz > high)).any():
        raise InputError(
            f"mass function {name} covers {definition} only from z = {math.expm1(low):.2f} to "
            f"{math.expm1(high):.2f}, and a cluster is at z = {z_lens[outside][0]:.3g}. "
            "Choose another mass definition or mass function"
        )


@lru_cache(maxsize=4)
def _mass_function(name: str, cosmology: Cosmology, definition: str, pivot: Pivot) -> MassFunction:
    from pyhier.lensing.literature import ln_mass_function

    ends = _covered(name, cosmology, definition)
    ln1pz, ln_mass = _axes(_COARSE, ends)
    values = ln_mass_function(name, ln_mass, ln1pz, cosmology, definition)
    values = values - values[:, [np.abs(ln_mass - pivot.ln_mass).argmin()]]
    return MassFunction(Grid.through(values, ends), pivot)


class HeldRelation(NamedTuple):
    """A published ln c: a plane about the pivot, which the population holds, and the rest."""

    pivot: Pivot
    ln_c: float
    mass_slope: float
    redshift_slope: float
    rest: Grid

    def plane(self, ln_mass: Tensor, ln1pz: Tensor) -> Tensor:
        by_mass, by_redshift = ln_mass - self.pivot.ln_mass, ln1pz - self.pivot.ln1pz
        return self.ln_c + self.mass_slope * by_mass + self.redshift_slope * by_redshift


@lru_cache(maxsize=4)
def _held_relation(
    name: str, cosmology: Cosmology, definition: str, pivot: Pivot, evolves: bool
) -> HeldRelation:
    from pyhier.lensing.literature import published_concentration

    ln1pz, ln_mass = np.meshgrid(*_axes(_COARSE), indexing="ij")
    values = np.log(published_concentration(name, np.exp(ln_mass), np.expm1(ln1pz), cosmology, definition))
    terms = np.stack([np.ones_like(values), ln_mass - pivot.ln_mass, ln1pz - pivot.ln1pz], -1)
    weights = np.exp(-((terms[..., 1:] / [pivot.width, 0.1]) ** 2).sum(-1) / 4).reshape(-1, 1)
    plane = np.linalg.lstsq(terms.reshape(-1, 3) * weights, values.reshape(-1, 1) * weights)[0][:, 0]
    plane[2] *= evolves
    return HeldRelation(pivot, *plane.tolist(), Grid.through(values - terms @ plane))  # type: ignore[call-arg]


def published(
    specification: Specification, with_redshift: bool, device: torch.device | str
) -> tuple[MassFunction | None, HeldRelation | None]:
    """The mass function and the held relation that a resolved specification asks for, if any."""
    config, function, relation = specification.population, None, None
    if config.needs_pivot:
        common = specification.cosmology, specification.model.mass_definition, Pivot.of(config)
        if config.shape == "mass_function":
            function = _mass_function(config.mass_function, *common)
            function = function._replace(ln_abundance=function.ln_abundance.to(device))
        if config.concentration != "free":
            relation = _held_relation(config.concentration, *common, with_redshift)
            relation = relation._replace(rest=relation.rest.to(device))
    return function, relation
