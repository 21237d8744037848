"""What a lens's redshift sets: distances, densities and the size of an angle. Lengths are in Mpc."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhier.lensing.cosmology import Cosmology
from pyhier.lensing.masses import ln_reference_density
from pyhier.specification import Specification

_SMALLEST_LN1PZ = 1e-4  # a Gaussian in ln(1+z) reaches z < 0, where there is no lens


class Lens(NamedTuple):
    """The geometry at a lens redshift."""

    ln_density: Tensor  # of the mass definition: ln(mean density inside the halo / 200), in Msun/Mpc^3
    ln_critical: Tensor  # ln Sigma_cr for D_ls/D_s = 1, in Msun/Mpc^2
    ln_stretch: Tensor  # ln of a bin's proper radius over its value at the catalogue's redshift
    distance: Tensor  # transverse comoving, D
    cosine: Tensor  # sqrt(1 + k D^2), for curvature k


class Geometry(NamedTuple):
    """A cosmology's background, as tables that tensors can read."""

    cosmology: Cosmology
    definitions: tuple[str, ...]  # of mass: the one fitted, then those that are also reported
    radius_kind: str  # what stays fixed when the lens moves: "proper", "comoving" or "angle"
    background: Tensor  # rows over the cosmology's grid: a distance, then each definition's density

    @classmethod
    def of(cls, specification: Specification, radius_kind: str, device: torch.device | str) -> "Geometry":
        cosmology, model = specification.cosmology, specification.model
        definitions, table = (model.mass_definition, *model.also_report), cosmology.background
        rows = [ln_reference_density(name, cosmology, np.expm1(table.ln1pz)) for name in definitions]
        background = torch.tensor(np.stack([table.ln_distance_ratio, *rows]), device=device)
        return cls(cosmology, definitions, radius_kind, background)

    def _interpolate(self, ln1pz: Tensor, rows: slice) -> tuple[Tensor, list[Tensor]]:
        """ln(1+z) held within the grid, and some rows of the background there."""
        grid = self.cosmology.background.ln1pz
        ln1pz = ln1pz.double().nan_to_num().clamp(_SMALLEST_LN1PZ, grid[-2])
        position = ln1pz / grid[1]
        cell = position.detach().long()
        return ln1pz, [row[cell].lerp(row[cell + 1], position - cell) for row in self.background[rows]]

    def lens_at(self, ln1pz: Tensor) -> Lens:
        """The lens at any redshift. Subtract the catalogue's own ``ln_stretch`` from that of the result."""
        table, kind = self.cosmology.background, self.radius_kind
        ln1pz, (ln_ratio, ln_density) = self._interpolate(ln1pz, slice(2))
        distance = ln1pz * ln_ratio.exp()
        ln_angular_distance = distance.log() - ln1pz
        ln_critical = float(np.log(table.lensing_constant)) - ln_angular_distance
        ln_stretch = ln_angular_distance if kind == "angle" else -ln1pz * (kind == "comoving")
        return Lens(ln_density, ln_critical, ln_stretch, distance, (1 + table.curvature * distance**2).sqrt())

    def density_ratios(self, ln1pz: Tensor) -> list[Tensor]:
        """The log of each further mass definition's density over that of the fitted one."""
        own, *others = self._interpolate(ln1pz, slice(1, None))[1]
        return [other - own for other in others]
