"""The model against the data: shear profiles, and the posterior predictive check."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.interpolate import PchipInterpolator
from scipy.special import betaincinv

from pyhier.analysis import predictive
from pyhier.analysis.predictive import PredictiveCheck
from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior
from pyhier.report.figures import style
from pyhier.report.figures.panels import Panel, Sheet, linear_ticks

MOST_PROFILES = 40
WORST_PROFILES = 10  # of a larger catalogue, followed by as many at random
_COLUMNS = 5


def _shown(
    posterior: Posterior, ids: Sequence[str] | None, check: PredictiveCheck | None
) -> tuple[np.ndarray, int]:
    """Rows of the catalogue, and how many of the first are there for fitting worst."""
    known, lensed = posterior.catalog.ids, np.flatnonzero(posterior.catalog.has_profile)
    if ids is not None:
        wanted = [ids] if isinstance(ids, str) else list(ids)
        if not wanted:
            raise InputError("no cluster was chosen")
        if missing := [name for name in wanted if name not in known]:
            raise InputError(f"this run has no cluster {missing[0]!r}")
        if bare := [name for name in wanted if name not in known[lensed]]:
            raise InputError(f"the cluster {bare[0]!r} has no shear profile")
        return np.array([np.argmax(known == name) for name in wanted]), 0
    if len(lensed) <= MOST_PROFILES:
        return lensed, 0
    ranked = (check or predictive.predictive_check(posterior)).worst.rows
    rest = np.sort(ranked[WORST_PROFILES:])
    return np.r_[
        ranked[:WORST_PROFILES], rest[predictive.sample_rows(len(rest), WORST_PROFILES)]
    ], WORST_PROFILES


def _joined(x: np.ndarray, bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Smooth curves through the bins, the only radii at which the sources, and so the model, are known."""
    x, first = np.unique(x, return_index=True)
    if len(x) == 1:
        return x + np.array([-0.08, 0.08]), bands[:, :1].repeat(2, 1)
    fine = np.union1d(x, np.linspace(x[0], x[-1], 16))
    return fine, PchipInterpolator(x, bands[:, first], axis=1)(fine)


def profiles(
    posterior: Posterior, ids: Sequence[str] | None = None, *, check: PredictiveCheck | None = None
) -> Figure:
    """Measured profiles, each with the median and the 68% and 95% bands of its fitted model.

    Parameters
    ----------
    ids
        The clusters to show. By default all, or, of more than 40, the 10 that fit worst and 10 at random.
    check
        The result of `predictive_check`, if it is at hand.
    """
    rows, worst = _shown(posterior, ids, check)
    catalog, cosmology = posterior.catalog.select(rows), posterior.config.cosmology
    draws = predictive.draw_clusters(posterior, rows, 1024 // style.thrift(posterior))
    # The data are shown as they were measured, so the model takes on their unit and their boost.
    unit = replace(catalog, signal=np.ones_like(catalog.signal)).profiles(cosmology).shear
    bands = np.quantile(draws.shear, [0.5, *style.ONE_SIGMA, *style.TWO_SIGMA], axis=2)
    bands /= np.where(catalog.used, unit, 1)
    power = 3 * math.floor(math.log10(np.nanmax(catalog.error)) / 3) if catalog.signal_unit else 0
    ln_radius = np.log(catalog.radius_mpc(cosmology))
    x_limits = style.padded([np.nanmin(ln_radius) - 0.1, np.nanmax(ln_radius) + 0.1])
    inner, outer = np.exp(x_limits)
    x_ticks = {math.log(tick): f"{tick:g}" for tick in style.round_numbers(inner, outer, 4)}

    columns = min(_COLUMNS, len(rows))
    lines = math.ceil(len(rows) / columns)
    across, up = (1.38, 1.08) if len(rows) > 2 else (3.0, 2.3)
    figure = style.new_figure(0.3 + across * columns, 0.6 + up * lines, posterior)
    sheet = Sheet(figure)
    for i, used in enumerate(catalog.used):
        x, colour = ln_radius[i, used], style.RED if i < worst else style.BLUE
        y, error, model = (
            values[..., i, used] / 10.0**power for values in (catalog.signal, catalog.error, bands)
        )
        y_limits = style.padded(np.r_[0, y - error, y + error, model[1], model[2]])
        place = 0.6 + across * (i % columns), 0.44 + up * (lines - 1 - i // columns)
        panel = Panel(sheet, *place, across - 0.38, up - 0.2, x_limits, y_limits)
        panel.line(x_limits, 0, style.GREY, 0.4)
        panel.measurements(x, y, error, style.INK)
        x, model = _joined(x, model)
        panel.band(x, model[3], model[4], colour, 0.2)
        panel.band(x, model[1], model[2], colour, 0.2)
        panel.line(x, model[0], colour)
        panel.x_ticks(x_ticks, labelled=i + columns >= len(rows))
        panel.y_ticks(linear_ticks(y_limits))
        panel.title(style.shortened(str(catalog.ids[i]), int(15 * across)), **style.VERBATIM)
    sheet.finish()
    label = r"Reduced shear $g_\mathrm{t}$" if catalog.config.reduced else r"Shear $\gamma_\mathrm{t}$"
    if catalog.signal_unit:
        label = rf"$\Delta\Sigma$ [{f'$10^{{{power}}}$ ' if power else ''}{style.plain(catalog.signal_unit)}]"
    sheet.text(0.41 + across * columns / 2, 0.13, "Proper radius [Mpc]", size=style.NORMAL)
    sheet.text(0.11, 0.34 + up * lines / 2, label, size=style.NORMAL, rotation=90)
    return figure


def _draw_scatter(axes: Axes, check: PredictiveCheck) -> None:
    reach = float(np.clip(np.quantile(np.abs(check.residuals[:, 0]), 0.99) + 0.5, 4, 12))
    count = int(np.clip(1.5 * len(check.residuals) ** 0.5, 3 * reach, 48))
    counts, edges = np.histogram(check.residuals.clip(-reach, reach), count, (-reach, reach))
    heights = counts / (check.residuals.size * np.diff(edges))
    x = np.linspace(-reach, reach, 200)
    normal = np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    axes.fill_between(x, normal, color=style.GREY, alpha=0.35, linewidth=0, label="Expected")
    axes.stairs(heights, edges, color=style.BLUE, linewidth=1.1, label="Measured")
    axes.set(xlim=(-reach, reach), ylim=(0, 1.3 * max(heights.max(), 0.4)))
    axes.set(xlabel="Residual / error", ylabel="Density")
    style.legend(axes, "upper left", handlelength=1.2)


def _draw_shape(axes: Axes, check: PredictiveCheck) -> None:
    x = np.log(check.radius_mpc)
    ends = style.padded(np.r_[x - 0.15, x + 0.15])
    edges = np.exp(np.r_[ends[0], (x[1:] + x[:-1]) / 2, ends[1]])
    for error in 2 * check.excess_error, check.excess_error:
        axes.stairs(error, edges, baseline=-error, fill=True, color=style.GREY, alpha=0.22, linewidth=0)
    axes.axhline(0, color=style.INK, linewidth=0.5)
    axes.plot(check.radius_mpc, check.excess, "o-", color=style.BLUE, markersize=3.5, linewidth=0.8)
    reach = 1.12 * max(np.abs(check.excess).max(), 2 * check.excess_error.max())
    axes.set(xscale="log", xlim=edges[[0, -1]], ylim=(-reach, reach))
    axes.set(xlabel="Proper radius [Mpc]", ylabel="Stacked data / model − 1")
    style.label_plainly(axes.xaxis, 4)


def _draw_outliers(axes: Axes, check: PredictiveCheck) -> None:
    """The k-th smallest of n uniform numbers has a beta distribution."""
    n = len(check.cluster_p_values)
    rank = np.unique(np.geomspace(1, n, 80).round().astype(int))
    x = -np.log10(rank / (n + 1))
    y = -np.log10(np.median(np.sort(check.cluster_p_values, 0)[rank - 1], 1).clip(min=1e-300))
    bands = [
        -np.log10(betaincinv(rank, n + 1 - rank, np.c_[[*pair]]))
        for pair in (style.TWO_SIGMA, style.ONE_SIGMA)
    ]
    for band in bands:
        wide = (x, band) if n > 1 else (x + np.array([-0.05, 0.05]), band.repeat(2, 1))
        axes.fill_between(wide[0], *wide[1], color=style.GREY, alpha=0.22, linewidth=0)
    top = 1.08 * np.clip(y.max(), bands[0].max(), 12)
    axes.plot([0, x[0]], [0, x[0]], color=style.INK, linewidth=0.5)
    for marker, chosen in ("o", y < top), ("^", y >= top):
        axes.plot(x[chosen], y[chosen].clip(max=0.98 * top), marker, color=style.BLUE, markersize=2.6)
    axes.set(xlim=(0, 1.05 * x[0] + 0.05), ylim=(0, top))
    axes.set(xlabel=r"Expected $-\log_{10}p$", ylabel=r"Each cluster's $-\log_{10}p$")


def predictive_check(posterior: Posterior, *, check: PredictiveCheck | None = None) -> Figure:
    """The three tests of the model, each against what noise alone would give, in grey.

    Parameters
    ----------
    check
        The result of `pyhier.analysis.predictive.predictive_check`, if it is at hand.
    """
    check = check or predictive.predictive_check(posterior)
    figure = style.new_figure(style.WIDTH, 2.75, posterior)
    drawers = {"scatter": _draw_scatter, "shape": _draw_shape, "outliers": _draw_outliers}
    for axes, (name, draw) in zip(
        style.row_of_axes(figure, 3, gap=0.8, height=2.58), drawers.items(), strict=True
    ):
        draw(axes, check)
        finding = check.findings[name]
        title = f"{name.capitalize()}: p {style.p_value(finding.p_value, '= ')}"
        axes.set_title(title, y=1, size=style.NORMAL, color=style.INK if finding.passed else style.RED)
    return figure
