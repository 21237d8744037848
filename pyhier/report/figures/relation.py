"""Relations with mass: that of concentration (the paper's figure 8), and those of further observables."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyhier.analysis.predictive import sample_rows
from pyhier.analysis.relations import PUBLISHED, published_concentration
from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior
from pyhier.population.cut import ln_thresholds
from pyhier.report.figures import lines, style

_LINES = ((style.RED, "--"), (style.GREEN, "-."), (style.PURPLE, ":"))
_FITTED = "This fit: median, 68%, 95%"
_SZ_BIAS = 3.0  # in the square of a significance
_LONGEST_BAR = 2.0  # in the logarithm, of an error bar that would reach zero


def concentration_mass(posterior: Posterior) -> Figure:
    """Concentration against mass at the population's mean redshift, beside published relations.

    Each cluster is moved to that redshift along the fitted slope. Up to 200 clusters are points; a larger
    catalogue has contours of its clusters' medians.
    """
    figure, fit = style.new_figure(5.2, 4.0, posterior), lines.fitted_relation(posterior)
    (axes,) = style.row_of_axes(figure, 1)
    z, definition = lines.redshift_of(posterior, fit), posterior.mass_definition
    seen = lines.draw_clusters(axes, posterior, fit, lines.quantiles(posterior, "c"))
    ln_mass = lines.mass_grid(posterior, fit, seen)
    plausible = ln_mass[(ln_mass >= math.log(1e9)) & (ln_mass <= math.log(2e16))]
    mass, held, covered = np.exp(plausible), posterior.config.population.concentration, [seen[1]]
    if held not in PUBLISHED:
        covered.append(lines.draw_relation(axes, ln_mass, fit.mean({"lnM": ln_mass}), fit.scatter, _FITTED))
    for i, (name, label) in enumerate(PUBLISHED.items()):
        colour, dashes = _LINES[i % len(_LINES)]
        values = np.log(published_concentration(name, mass, z, posterior.config.cosmology, definition))
        if name == held:
            values = lines.draw_relation(axes, plausible, values[None], fit.scatter, f"Held at {label}")
        else:
            axes.plot(mass, np.exp(values), color=colour, linestyle=dashes, linewidth=1.2, label=label)
        covered.append(values)

    low, high = style.padded(np.concatenate(covered))
    limits = low - 0.06 * (high - low), high + 0.24 * (high - low)  # room for the note and the legend
    lines.frame(axes, posterior, ln_mass, limits, f"${style.subscripted('c', definition)}$")
    where = f"At z = {z:.2f}" + (", clusters moved there along the fit" if "ln1pz" in fit.on else "")
    axes.text(0.03, 0.04, where, transform=axes.transAxes, size=style.SMALL + 1)
    handles, labels = axes.get_legend_handles_labels()
    order = sorted(
        range(len(labels)), key=lambda i: (labels[i] in PUBLISHED.values(), "Cluster" in labels[i])
    )
    handles, labels = ([items[i] for i in order] for items in (handles, labels))
    style.legend(axes, "upper center", handles=handles, labels=labels, ncols=2, handlelength=2.6)
    return figure


def _on_relation(posterior: Posterior, name: str, measured: np.ndarray) -> np.ndarray:
    """The logarithms of measurements, (..., N), without any depth or SZ bias. NaN where there is none."""
    if posterior.config.observables[name].noise == "sz":
        measured = np.sqrt((measured.clip(min=0) ** 2 - _SZ_BIAS).clip(min=0))
    depth = np.nan_to_num(posterior.catalog.column("depth", name), nan=1.0)
    return np.log(np.where(measured > 0, measured, np.nan) / depth)


def _intervals(posterior: Posterior, name: str) -> np.ndarray:
    """The logarithms of each measurement less its error, as it is, and plus its error: (3, N)."""
    value, error = (posterior.catalog.column(field, name) for field in ("measured", "measured_err"))
    noise, steps = posterior.config.observables[name].noise, np.array([[-1], [0], [1]])
    if noise == "lognormal":
        return _on_relation(posterior, name, value) + steps * error / value
    if noise == "poisson":
        error = np.sqrt(error**2 + value.clip(min=0))
    low, middle, high = _on_relation(posterior, name, value + steps * error)
    return np.array([np.fmax(low, middle - _LONGEST_BAR), middle, high])


def _draw_limits(axes: Axes, posterior: Posterior, name: str, moves: np.ndarray) -> np.ndarray:
    """Draw an observable's limits, up to `lines.MOST_POINTS` of each kind. Returns their ln y."""
    mass, drawn = np.exp(lines.quantiles(posterior, "M")[1]), []
    for side, marker in ("upper", "v"), ("lower", "^"):
        limits = _on_relation(posterior, name, posterior.catalog.column(side, name)) + moves
        rows = np.flatnonzero(~np.isnan(limits))
        rows = rows[sample_rows(len(rows), lines.MOST_POINTS)]
        if len(rows):
            label = f"{side.capitalize()} limits"
            axes.plot(mass[rows], np.exp(limits[rows]), marker, color=style.GREY, markersize=3, label=label)
        drawn.append(limits[rows])
    return np.concatenate(drawn)


def _draw_observable(axes: Axes, posterior: Posterior, index: int) -> None:
    catalog, selection = posterior.catalog, posterior.config.selection
    name = catalog.observables[index]
    fit, intervals = lines.fitted_relation(posterior, f"ln{name}"), _intervals(posterior, name)
    seen = lines.draw_clusters(axes, posterior, fit, intervals)
    ln_mass = lines.mass_grid(posterior, fit, seen)
    covered = [seen[1], lines.draw_relation(axes, ln_mass, fit.mean({"lnM": ln_mass}), fit.scatter, _FITTED)]
    covered.append(_draw_limits(axes, posterior, name, lines.moves(posterior, fit)))
    if selection and selection.observable == name:
        thresholds = _on_relation(posterior, name, np.exp(ln_thresholds(catalog, selection)))
        thresholds = thresholds + lines.moves(posterior, fit)
        low, middle, high = np.exp(np.nanquantile(thresholds, [0, 0.5, 1]))
        axes.axhspan(low, high, color=style.RED, alpha=0.1, linewidth=0)
        label = "Threshold" + ": median, range" * bool(high > 1.01 * low)
        axes.axhline(middle, color=style.RED, linewidth=0.9, label=label)
        covered.append(thresholds)
    low, high = style.padded(np.concatenate(covered))
    lines.frame(axes, posterior, ln_mass, (low, high + 0.12 * (high - low)), style.plain(name))
    where = f"At z = {lines.redshift_of(posterior, fit):.2f}"
    if faint := np.count_nonzero(np.isnan(intervals[1]) & ~np.isnan(catalog.column("measured", name))):
        where += f"; {faint:,} too faint for this axis"
    axes.text(0.97, 0.04, where, transform=axes.transAxes, ha="right", size=style.SMALL + 1)
    style.legend(axes, "upper left")


def observables(posterior: Posterior) -> Figure:
    """Each further observable, as measured, against mass, with the fitted relation and any threshold.

    As in `concentration_mass`, the clusters are moved to the mean redshift, and their thresholds with them.
    """
    if not (count := len(posterior.catalog.observables)):
        raise InputError("this run has no further observable")
    rows, (width, height) = math.ceil(count / 2), (5.2, 4.0) if count == 1 else (style.WIDTH, 3.1)
    figure, panels = style.new_figure(width, rows * height, posterior), []
    for row in reversed(range(rows)):
        panels += style.row_of_axes(
            figure, min(count, 2), left=0.8, gap=0.8, height=height, bottom=row * height
        )
    for index, axes in enumerate(panels):
        if index < count:
            _draw_observable(axes, posterior, index)
        else:
            axes.remove()
    return figure
