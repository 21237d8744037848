"""Haloes beyond the Gaussian population: other distributions of mass, a selection, a published c(M, z).

The fit treats a selection as conditional on redshift. So each cluster keeps its redshift, and its mass is
drawn from the parent's distribution there, times the probability of being selected.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from pyhier.errors import InputError
from pyhier.population import mixture
from pyhier.population.mixture import Mixture
from pyhier.population.published import HeldRelation, published
from pyhier.runtime.chunks import in_chunks
from pyhier.simulation.cuts import Cut
from pyhier.simulation.population import Moments
from pyhier.simulation.presets import Survey
from pyhier.specification import PopulationConfig, Specification

_CELLS = 600
_REACH = 9.0  # widths of a Gaussian
_LN_MASS = (26.0, 38.0)  # of a mass function


def _mixture(model: Survey, config: PopulationConfig, sd: float) -> Mixture:
    """The stated parts, or those at the peak of the fit's prior. A Gaussian has one."""
    priors = mixture.priors(config.components if config.shape == "mixture" else 1)
    u = torch.tensor([mean for mean, _ in priors.values()], dtype=torch.float64)
    if model.mixture:
        weights, widths = np.array(model.mixture.weights), np.array(model.mixture.widths)
        ratios = weights[1:] / weights[0], widths[1:] / widths[0], np.diff(model.mixture.offsets) / widths[0]
        u = torch.tensor(np.concatenate(ratios)).log()
    return Mixture.of(u, u.new_tensor(sd))


def _draw_masses(
    grid: Tensor,
    origin: np.ndarray,
    ln1pz: np.ndarray,
    log_density: Callable[[Tensor], Tensor],
    cut: Cut | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each ``origin`` plus a draw on an even grid, whose ``log_density`` may depend on ln(1+z), (n, 1)."""
    levels = torch.tensor(rng.random((len(origin), 1)))

    def work(rows: slice) -> Tensor:
        log_weights = log_density(torch.tensor(ln1pz[rows])).expand(len(levels[rows]), -1)
        if cut:
            ln_median = cut.instrument.law.median(origin[rows, None] + grid.numpy(), ln1pz[rows])
            log_weights = log_weights + torch.from_numpy(cut.log_chance(ln_median, rows))
        weights = log_weights.softmax(1)
        if not weights[:, [0, -1]].max() < 1e-4:
            raise InputError(
                "the selection keeps only absurd masses. Check its threshold against the normalisation, "
                "mass_slope and error of its observable"
            )
        return torch.searchsorted(weights.cumsum(1), levels[rows]).clamp(max=_CELLS - 1)[:, 0]

    cells = in_chunks(work, len(origin), _CELLS, grid.device)
    return origin + grid[cells].numpy() + float(grid[1] - grid[0]) * rng.uniform(-0.5, 0.5, len(origin))


def _from_mixture(
    shape: Mixture, centre: np.ndarray, ln1pz: np.ndarray, cut: Cut | None, rng: np.random.Generator
) -> np.ndarray:
    if cut is None:
        weight, offset, width = (field.numpy() for field in shape)
        part = rng.choice(len(weight), len(centre), p=weight)
        return centre + rng.normal(offset[part], width[part])
    reach = _REACH * shape.width
    low, high = float((shape.offset - reach).min()), float((shape.offset + reach).max())
    grid = torch.linspace(low, high, _CELLS, dtype=torch.float64)
    terms = (shape.weight / shape.width).log() - ((grid[:, None] - shape.offset) / shape.width) ** 2 / 2
    return _draw_masses(grid, centre, ln1pz, lambda _: terms.logsumexp(1), cut, rng)


def reshape(
    x: np.ndarray,
    moments: Moments,
    model: Survey,
    specification: Specification,
    cut: Cut | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, dict[str, float]]:
    """Gaussian draws (n, 3) with their masses and concentrations changed, and any mixture's parameters."""
    config, truth = specification.population, {}
    pivoted = replace(
        config, pivot_mass=math.exp(model.mu[0]), pivot_width=0.7, pivot_redshift=math.expm1(model.mu[2])
    )
    function, relation = published(replace(specification, population=pivoted), True, "cpu")
    x, ln1pz, residual = x.copy(), x[:, 2:], x[:, 1] - moments.expected(1, [0, 2], x)
    if function:
        if cut is None or model.mixture:
            raise InputError("a mass function needs a [selection] to end it, and takes no simulate.mixture")
        grid = torch.linspace(*_LN_MASS, _CELLS, dtype=torch.float64)
        x[:, 0] = _draw_masses(
            grid, np.zeros(len(x)), ln1pz, lambda at: function.ln_abundance(grid, at), cut, rng
        )
    elif cut or model.mixture or config.shape == "mixture":
        if not model.tau[0]:
            raise InputError("a mixture or a selection needs a spread in mass: the first of tau cannot be 0")
        shape = _mixture(model, config, moments.regress(0, [2])[1])
        x[:, 0] = _from_mixture(shape, moments.expected(0, [2], x), ln1pz, cut, rng)
        truth = {name: float(value) for name, value in shape.reported().items()}
    x[:, 1] = residual + (_published(relation, x) if relation else moments.expected(1, [0, 2], x))
    return x, truth


def _published(relation: HeldRelation, x: np.ndarray) -> np.ndarray:
    """The relation's ln c for haloes (n, 3)."""
    ln_mass, _, ln1pz = torch.tensor(x).unbind(1)
    return (relation.plane(ln_mass, ln1pz) + relation.rest(ln_mass, ln1pz)).numpy()
