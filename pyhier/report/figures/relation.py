"""Relations with mass: that of concentration (the paper's figure 8), and those of further observables."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyhier.analysis.relations import PUBLISHED, published_concentration
from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior
from pyhier.population.cut import ln_thresholds
from pyhier.report.figures import lines, style

_LINES = ((style.RED, "--"), (style.GREEN, "-."), (style.PURPLE, ":"))
_FITTED = "This fit: median, 68%, 95%"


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


def _draw_observable(axes: Axes, posterior: Posterior, index: int) -> None:
    catalog, selection = posterior.catalog, posterior.config.selection
    assert catalog.observed is not None and catalog.observed_covariance is not None
    name, error = catalog.observables[index], np.sqrt(catalog.observed_covariance[:, index, index])
    fit = lines.fitted_relation(posterior, f"ln{name}")
    seen = lines.draw_clusters(axes, posterior, fit, catalog.observed[:, index] + np.outer([-1, 0, 1], error))
    ln_mass = lines.mass_grid(posterior, fit, seen)
    covered = [seen[1], lines.draw_relation(axes, ln_mass, fit.mean({"lnM": ln_mass}), fit.scatter, _FITTED)]
    if selection and selection.observable == name:
        thresholds = ln_thresholds(catalog, selection) + lines.moves(posterior, fit)
        low, middle, high = np.exp(np.quantile(thresholds, [0, 0.5, 1]))
        axes.axhspan(low, high, color=style.RED, alpha=0.1, linewidth=0)
        label = "Threshold" + ": median, range" * bool(high > 1.01 * low)
        axes.axhline(middle, color=style.RED, linewidth=0.9, label=label)
        covered.append(thresholds)
    low, high = style.padded(np.concatenate(covered))
    lines.frame(axes, posterior, ln_mass, (low, high + 0.12 * (high - low)), style.plain(name))
    where = f"At z = {lines.redshift_of(posterior, fit):.2f}"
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
