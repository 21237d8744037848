"""A relation with mass, and the clusters about it: what the figures of such relations share."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from pyhier.analysis.predictive import sample_rows
from pyhier.analysis.relations import Relation, relation
from pyhier.inference.posterior import Posterior
from pyhier.report.figures import density, style

MOST_POINTS = 200
_MOST_ERROR_BARS = 60


def fitted_relation(posterior: Posterior, y: str = "lnc") -> Relation:
    """The relation of y to mass and redshift alone, with its pivots at the population's means."""
    on = [x for x in ("lnM", "ln1pz") if x in posterior.components and x != y]
    draws = posterior.thinned()
    return relation(posterior, y, on, pivots={x: round(float(draws[f"mu_{x}"].mean()), 2) for x in on})


def thinned(fit: Relation, count: int) -> Relation:
    """The relation at ``count`` evenly spaced draws, the same ones as ``Posterior.thinned`` takes."""
    total = len(fit.scatter)
    index = np.arange(min(count, total)) * total // min(count, total)
    slopes = {name: draws[index] for name, draws in fit.slopes.items()}
    return replace(
        fit,
        alpha=fit.alpha[index],
        normalisation=fit.normalisation[index],
        slopes=slopes,
        scatter=fit.scatter[index],
    )


def redshift_of(posterior: Posterior, fit: Relation) -> float:
    """The redshift at which the relation is drawn."""
    z = np.expm1(fit.pivots["ln1pz"]) if "ln1pz" in fit.on else np.median(posterior.catalog.z_lens)
    return max(float(z), 0.0)


def moves(posterior: Posterior, fit: Relation) -> np.ndarray:
    """What takes each cluster's logarithm to that redshift. Without it a trend would look like scatter."""
    if "ln1pz" not in fit.on:
        return np.zeros(len(posterior.catalog))
    return np.median(fit.slopes["ln1pz"]) * (fit.pivots["ln1pz"] - np.log1p(posterior.catalog.z_lens))


def quantiles(posterior: Posterior, letter: str) -> np.ndarray:
    """The logarithms of each cluster's 16%, median and 84% of M or c, (3, N)."""
    return np.log([posterior.clusters[f"{letter}{posterior.mass_definition}_q{q}"] for q in (16, 50, 84)])


def draw_clusters(axes: Axes, posterior: Posterior, fit: Relation, y: np.ndarray) -> np.ndarray:
    """Draw clusters from intervals in ln y, (3, N), which may be NaN. Returns points to cover, (2, K)."""
    rows = np.flatnonzero(~np.isnan(y[1]))
    rows = rows[sample_rows(len(rows), 50_000)]
    points = np.stack([quantiles(posterior, "M"), y + moves(posterior, fit)], 1)[..., rows]
    if len(rows) <= MOST_POINTS:
        bars, lensed = len(rows) <= _MOST_ERROR_BARS, posterior.catalog.has_profile[rows]
        for chosen, face, label in (
            (lensed, style.INK, "Clusters" + ": 68% intervals" * bars),
            (~lensed, "white", "With no shear"),
        ):
            if chosen.any():
                low, middle, high = np.exp(points[..., chosen])
                x_error, y_error = (
                    np.stack([middle - low, high - middle], 1).clip(min=0) if bars else (None, None)
                )
                axes.errorbar(
                    middle[0], middle[1], yerr=y_error, xerr=x_error, label=label, fmt="o", markersize=2.4,
                    color=style.INK, markerfacecolor=face, markeredgewidth=0.5, ecolor=(style.GREY, 0.45),
                    elinewidth=0.5, zorder=2,
                )  # fmt: skip
        return np.hstack([points[0], points[2]]) if bars else points[1]
    x_limits, y_limits = (style.padded(np.quantile(values, [0.001, 0.999]), 0.15) for values in points[1])
    regions = density.outlines(points[1, 0], points[1, 1], x_limits, y_limits, (0.95, 0.68), 64)
    outlines = [outline for region in regions for outline in region]
    for i, outline in enumerate(outlines):
        axes.plot(*np.exp(outline.T), color=style.INK, linewidth=0.6, label="" if i else "Clusters: 68%, 95%")
    return np.vstack([np.quantile(points[1], [0.01, 0.99], axis=1), *outlines]).T


def mass_grid(posterior: Posterior, fit: Relation, seen: np.ndarray) -> np.ndarray:
    """Values of ln M that cover the clusters and, unless they were selected from it, the population."""
    reach = 0 if posterior.config.selection else 2.2 * posterior.parameters["tau_lnM"].q50
    return np.linspace(*style.padded(np.r_[seen[0], fit.pivots["lnM"] + reach * np.array([-1, 1])], 0.04), 48)


def draw_relation(
    axes: Axes, ln_mass: np.ndarray, lines: np.ndarray, scatter: np.ndarray, label: str
) -> np.ndarray:
    """Draw a relation from draws of its mean logarithm, (S, points), and scatter. Returns values to cover."""
    mass = np.exp(ln_mass)
    median, *bounds = np.quantile(
        lines[:: len(lines) // 4000 + 1], [0.5, *style.ONE_SIGMA, *style.TWO_SIGMA], axis=0
    )
    for pair in bounds[:2], bounds[2:]:
        axes.fill_between(mass, *np.exp(pair), color=style.BLUE, alpha=0.17, linewidth=0)
    axes.plot(mass, np.exp(median), color=style.BLUE, linewidth=1.6, label=label)
    edges = median + np.median(scatter) * np.array([[-1], [1]])
    dashed = axes.plot(mass, np.exp(edges.T), color=style.BLUE, linewidth=0.7, linestyle=(0, (5, 3)))
    dashed[0].set_label("± intrinsic scatter")
    return np.concatenate([*bounds[:2], *edges])


def frame(
    axes: Axes, posterior: Posterior, ln_mass: np.ndarray, limits: tuple[float, float], label: str
) -> None:
    """Logarithmic axes of mass and of something else, whose ``limits`` are logarithms too."""
    axes.set(xscale="log", yscale="log", xlim=np.exp(ln_mass[[0, -1]]), ylim=np.exp(limits))
    axes.set(xlabel=style.mass_label(posterior.mass_definition), ylabel=label)
    style.label_masses(axes.xaxis)
    if limits[0] > -7 and limits[1] < 10:
        style.label_plainly(axes.yaxis, 7)
    else:
        style.label_masses(axes.yaxis)
