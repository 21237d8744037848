"""The distribution of mass, where that is a mixture or a mass function, or has been selected from."""

from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtr

from pyhier.analysis.predictive import sample_rows
from pyhier.inference.posterior import Posterior
from pyhier.population import mixture
from pyhier.population.cut import Cut
from pyhier.population.published import published
from pyhier.report.figures import style
from pyhier.report.figures.lines import fitted_relation, thinned

_DRAWS, _REDSHIFTS, _CUT_NODES = 100, 32, 24


class Densities(NamedTuple):
    """Densities per unit ln M for draws of the population, (S, points), over this sample's redshifts."""

    sample: np.ndarray  # after any selection
    parent: np.ndarray  # a mass function is scaled to meet ``sample`` where all haloes are selected
    parts: list[np.ndarray]  # of the parent


def normal(x: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    return np.exp(-(((x - mean) / sd) ** 2) / 2) / (sd * np.sqrt(2 * np.pi))


def draw_density(axes: Axes, x: np.ndarray, curves: np.ndarray, colour: str, label: str) -> float:
    """Draw the median and 68% of curves (S, points). Returns the greatest height."""
    median, low, high = np.quantile(curves, [0.5, *style.ONE_SIGMA], axis=0)
    axes.fill_between(x, low, high, color=colour, alpha=0.25, linewidth=0, zorder=3)
    axes.plot(x, median, color=colour, linewidth=1.5, zorder=4, label=f"{label}, 68%")
    return float(high.max())


def _parts(posterior: Posterior, grid: np.ndarray, ln1pz: np.ndarray) -> list[np.ndarray]:
    """The parent's weighted parts at each redshift, (S or 1, Z, points)."""
    config = posterior.config.population
    if config.shape == "mass_function":
        function = published(posterior.config, "ln1pz" in posterior.components, "cpu")[0]
        assert function is not None
        return [function.ln_abundance(torch.tensor(grid), torch.tensor(ln1pz)[:, None]).exp().numpy()[None]]
    fit = thinned(fitted_relation(posterior, "lnM"), _DRAWS)
    centre = fit.mean(dict.fromkeys(fit.on, ln1pz))[..., None]
    if config.shape == "gaussian":
        return [normal(grid, centre, fit.scatter[:, None, None])]
    named = posterior.thinned(_DRAWS)
    draws = np.array([named[name] for name in mixture.names(config.components)])[..., None, None]
    return [
        w * normal(grid, centre + offset, width) for w, offset, width in zip(*np.split(draws, 3), strict=True)
    ]


def _selected(posterior: Posterior, grid: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The probability of selection at some clusters' redshifts, errors and depths, (S, Z, points)."""
    if (selection := posterior.config.selection) is None:
        return np.ones((1, len(rows), len(grid)))
    catalog = posterior.catalog.select(rows)
    cut = Cut.of(catalog, posterior.config, "cpu")
    assert cut is not None
    edges, log_weights, blur = cut.on_true_value(cut.ln_threshold, cut.error, _CUT_NODES)
    fit = thinned(fitted_relation(posterior, f"ln{selection.observable}"), _DRAWS)
    ln1pz, ln_mass = np.meshgrid(np.log1p(catalog.z_lens), grid, indexing="ij")
    at = {"lnM": ln_mass, "ln1pz": ln1pz}
    mean = fit.mean({name: at[name] for name in fit.on}).reshape(-1, *ln_mass.shape)
    mean = mean + cut.ln_depth.numpy()[:, None]
    sd = np.hypot(fit.scatter[:, None, None], blur.numpy()[:, None])
    chance = np.zeros_like(mean)
    for edge, weight in zip(edges.numpy(), log_weights.exp().numpy(), strict=True):
        chance += weight[:, None] * ndtr((mean - edge[:, None]) / sd)
    return chance


def densities(posterior: Posterior, ln_mass: np.ndarray) -> Densities:
    """The population's distribution of mass, before and after any selection, at increasing values of ln M."""
    order = np.argsort(posterior.catalog.z_lens)
    rows = order[((np.arange(_REDSHIFTS) + 0.5) * len(order) / _REDSHIFTS).astype(int)]
    tail = np.linspace(0.1, 3, 20)  # for the normalisation
    grid = np.r_[ln_mass[0] - tail[::-1], ln_mass, ln_mass[-1] + tail]
    parts = _parts(posterior, grid, np.log1p(posterior.catalog.z_lens[rows]))
    parent = np.sum(parts, 0)
    sample = parent * _selected(posterior, grid, rows)
    share = np.trapezoid(sample, grid)[..., None].clip(min=1e-300)
    if posterior.config.population.shape == "mass_function":
        parent, parts = parent / share, []
    sample, parent, *parts = (x.mean(1)[:, len(tail) : -len(tail)] for x in (sample / share, parent, *parts))
    return Densities(sample, parent, parts if len(parts) > 1 else [])


def mass_distribution(posterior: Posterior) -> Figure:
    """The fitted distribution of mass, before and after any selection, over the clusters' own posteriors."""
    config, rows = posterior.config, sample_rows(len(posterior.catalog), 20_000)
    mean, sd = (posterior.clusters[f"lnM_{kind}"][rows, None] for kind in ("mean", "sd"))
    values = mean + sd * np.random.default_rng(0).standard_normal((len(rows), 100_000 // len(rows)))
    low, high = style.padded(np.quantile(values, [0.001, 0.999]), 0.1)
    steep = config.population.shape == "mass_function"
    x = np.linspace(low - 0.8 * (bool(config.selection) and not steep), high, 120)
    mass, curves = np.exp(x), densities(posterior, x)

    figure = style.new_figure(5.2, 3.6, posterior)
    (axes,) = style.row_of_axes(figure, 1)
    counts, edges = np.histogram(values, 36, (x[0], x[-1]))
    heights = counts / (values.size * np.diff(edges))
    axes.stairs(
        heights, np.exp(edges), fill=True, color=style.GREY, alpha=0.35, label="Clusters' posteriors, summed"
    )
    top = max(
        heights.max(),
        draw_density(axes, mass, curves.sample, style.BLUE, "Selected" if config.selection else "Population"),
    )
    if config.selection:
        label = f"Mass function ({config.population.mass_function})" if steep else "Parent population"
        parent = draw_density(axes, mass, curves.parent, style.RED, label)
        top = top if steep else max(top, parent)
    for k, part in enumerate(curves.parts):
        colour, label = style.RED if config.selection else style.BLUE, "" if k else "Parts of the mixture"
        axes.plot(mass, np.median(part, 0), color=colour, linewidth=0.8, linestyle="--", label=label)
    axes.set(xscale="log", xlim=mass[[0, -1]], xlabel=style.mass_label(posterior.mass_definition))
    axes.set(yscale="log" if steep else "linear", ylim=(top / 300, 20 * top) if steep else (0, 1.4 * top))
    axes.set_ylabel(r"Density per unit $\ln M$")
    style.label_masses(axes.xaxis)
    style.legend(axes, "upper right")
    return figure
