"""Single clusters within their population: their posteriors, and shrinkage (the paper's figures 6 and 7)."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from pyhier.analysis import shrinkage as analysis
from pyhier.analysis.predictive import draw_clusters, for_few_clusters, sample_rows
from pyhier.inference.posterior import Posterior
from pyhier.report.figures import density, masses, style
from pyhier.specification import COMPONENTS

MOST_CURVES = 40


def _draw_component(axes: Axes, posterior: Posterior, component: str, draws: np.ndarray | None) -> None:
    """Draw one component's distribution. Without ``draws`` of single clusters, it is the redshift."""
    named, shape = posterior.thinned(1000), posterior.config.population.shape
    mu, tau = named[f"mu_{component}"], named[f"tau_{component}"]
    reach = list(np.median(mu) + 3.2 * np.median(tau) * np.array([-1, 1]))
    limits = style.padded(reach if draws is None else [*reach, *np.quantile(draws, [0.003, 0.997])], 0.03)
    x, top = np.linspace(*limits, 120), 0.0
    if shape == "gaussian" or draws is None:
        label = "Parent population" if posterior.config.selection and draws is not None else "Population"
        top = masses.draw_density(axes, x, masses.normal(x, mu[:, None], tau[:, None]), style.BLUE, label)
    elif component == "lnM":
        top = masses.draw_density(axes, x, masses.densities(posterior, x).sample, style.BLUE, "This sample")

    if draws is None:
        values = np.log1p(posterior.catalog.z_lens)
        counts, edges = np.histogram(values, int(np.clip(2 * len(values) ** 0.5, 12, 50)), limits)
        heights = counts / (len(values) * np.diff(edges))
        axes.stairs(heights, edges, fill=True, color=style.ORANGE, alpha=0.4, label="Measured values")
        top = max(top, heights.max())
    else:
        # Each on a grid of its own: a precise cluster is narrower than one cell of the whole axis.
        lines = np.array([density.curve(row, style.padded(row, 0.1), 48) for row in draws]).mT
        tall = np.quantile(lines[..., 1].max(1), 0.9, method="lower")
        top = top or tall
        lines[..., 1] *= min(1, top / tall)
        singles = LineCollection(list(lines), colors=style.GREY, linewidths=0.45, label="Single clusters")
        axes.add_collection(singles, autolim=False)
        top = min(max(top, lines[..., 1].max()), 1.6 * top)
    axes.set(
        xlim=limits,
        ylim=(0, 1.3 * top),
        yticks=[],
        xlabel=style.component_label(component, posterior.mass_definition),
    )
    axes.locator_params(axis="x", nbins=5)
    style.legend(axes, "upper left")


def cluster_posteriors(posterior: Posterior) -> Figure:
    """The population in mass, concentration and redshift, over up to 40 random clusters' posteriors."""
    draws = draw_clusters(
        posterior, sample_rows(len(posterior.catalog), MOST_CURVES), 2048 // style.thrift(posterior)
    )
    components = [name for name in posterior.components if name in COMPONENTS]
    figure = style.new_figure(style.WIDTH, 2.8, posterior)
    row = style.row_of_axes(figure, len(components), left=0.3, gap=0.18)
    for axes, name in zip(row, components, strict=True):
        _draw_component(axes, posterior, name, {"lnM": draws.ln_mass, "lnc": draws.ln_c}.get(name))
    row[0].set_ylabel("Density")
    return figure


def shrinkage(posterior: Posterior) -> Figure:
    """The masses of up to 40 clusters, as the population's variance in ln M goes from wide to narrow.

    Those of a larger catalogue are chosen at even steps of rank in mass.
    """
    by_mass = sample_rows(len(posterior.catalog), 10_000)
    by_mass = by_mass[np.argsort(posterior.clusters["lnM_mean"][by_mass])]
    count = min(len(by_mass), MOST_CURVES)
    rows = by_mass[((np.arange(count) + 0.5) * len(by_mass) / count).astype(int)]
    variance = posterior.thinned()["tau_lnM"] ** 2
    variances = (variance.mean() * np.logspace(-3, 1, 13 if style.thrift(posterior) == 1 else 7)).clip(
        max=100
    )
    result = analysis.shrinkage(for_few_clusters(posterior), variances, rows)

    figure = style.new_figure(5.2, 3.8, posterior)
    (axes,) = style.row_of_axes(figure, 1, left=0.85)
    mass, colours = np.exp(result.lnM_mean), colormaps["viridis"](np.linspace(0, 0.9, count))
    lines = [np.c_[result.variances, column][result.resolved] for column in mass.T]
    axes.add_collection(LineCollection(lines, colors=colours, linewidths=0.7), autolim=False)
    span = np.quantile(variance, style.ONE_SIGMA)
    axes.axvspan(*span, color=style.GREY, alpha=0.25, linewidth=0, label="Fitted variance, 68%")
    fitted = np.exp(posterior.clusters["lnM_mean"][rows])
    place = np.full(count, result.fitted_variance)
    axes.scatter(
        place, fitted, 9, colours, edgecolors="white", linewidths=0.3, zorder=3, label="Fitted masses"
    )
    mean = np.exp(posterior.parameters["mu_lnM"].mean)
    axes.axhline(mean, color=style.INK, linewidth=0.7, linestyle="--", label="Population mean")
    low, high = style.padded(
        np.r_[np.log(mass).ravel(), np.log(fitted), np.log(mean) + np.array([-1.2, 1.2])]
    )
    axes.set(
        xscale="log", yscale="log", xlim=variances[[0, -1]], ylim=np.exp([low, high + 0.05 * (high - low)])
    )
    axes.set(
        xlabel=r"Variance of the population, $\tau_{\ln M}^2$",
        ylabel=style.mass_label(posterior.mass_definition),
    )
    style.label_masses(axes.yaxis)
    style.legend(axes, "upper left")
    return figure
