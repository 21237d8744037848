"""What the sampler did: the ELBO and the guide's correction, or the chains."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pyhier.inference.posterior import Posterior
from pyhier.report.figures import style
from pyhier.report.figures.panels import Panel, Sheet, linear_ticks

_TRACE_POINTS = 300
_CHAIN_COLOURS = (style.BLUE, style.ORANGE, style.GREEN, style.PURPLE, style.SKY, style.GREY)
_TRACE_HEIGHT = 0.85  # inches


def _wordy(posterior: Posterior) -> bool:
    """Whether some labels are words, which need more room than symbols."""
    return any(not name.startswith(("mu_", "tau_", "rho_")) for name in posterior.parameters)


def _list_parameters(axes: Axes, posterior: Posterior, labelled: bool) -> np.ndarray:
    """One line for each parameter, the first at the top. Returns their heights."""
    places = np.arange(len(posterior.parameters))
    labels = [style.parameter_label(name, posterior.components) for name in posterior.parameters]
    axes.set_yticks(
        places if labelled else [], labels if labelled else [], size=style.NORMAL - _wordy(posterior)
    )
    axes.set_ylim(len(places) - 0.4, -1.9)
    axes.tick_params(axis="y", length=0)
    return places


def _draw_ess(axes: Axes, posterior: Posterior) -> None:
    places, summaries = _list_parameters(axes, posterior, True), posterior.parameters.values()
    bulk, tail = [p.ess for p in summaries], [p.ess_tail or np.nan for p in summaries]
    chains = posterior.config.method == "nuts"
    axes.barh(places, bulk, 0.6, color=style.BLUE, alpha=0.55, label="Bulk" if chains else None)
    if chains:
        axes.plot(tail, places, "o", color=style.INK, markersize=2.5, label="Tail")
    wanted = posterior.config.ess
    axes.vlines(wanted, -0.6, len(places), color=style.RED, linewidth=0.9, linestyle="--", label="Asked")
    axes.set(xlabel="Effective sample size", xlim=(0, 1.08 * np.nanmax([*bulk, *tail, wanted])))
    axes.xaxis.set_major_locator(MaxNLocator(3))
    style.legend(axes, "upper center", ncols=3, columnspacing=0.7, handlelength=1.2, handletextpad=0.3)


def _draw_guide(axes: Axes, posterior: Posterior) -> None:
    places = _list_parameters(axes, posterior, False)
    absent = {"mean": np.nan, "sd": np.nan}
    pairs = [(posterior.guide.parameters.get(name, absent), p) for name, p in posterior.parameters.items()]
    shift, width = np.array([[(g["mean"] - p.mean) / (p.sd or 1), g["sd"] / (p.sd or 1)] for g, p in pairs]).T
    axes.fill_betweenx([-0.6, len(places)], -1, 1, color=style.GREY, alpha=0.25, linewidth=0, label="Result")
    axes.errorbar(
        shift, places, xerr=width, fmt="o", color=style.BLUE, markersize=3, linewidth=1, label="Guide"
    )
    reach = 1.1 * np.nanmax([1.5, *(np.abs(shift) + width)])
    axes.set(xlim=(-reach, reach), xlabel="Mean ± sd, in the result's sd")
    style.legend(axes, "upper center", ncols=2, columnspacing=0.9, handlelength=1.2)


def _draw_elbo(axes: Axes, posterior: Posterior) -> None:
    elbo = np.array(posterior.guide.elbo)
    if len(elbo):
        elbo -= np.median(elbo[len(elbo) * 3 // 4 :])
        steps = np.arange(len(elbo))[:: len(elbo) // 2000 + 1]
        axes.plot(steps + 1, elbo[steps], color=style.BLUE, linewidth=0.7)
        # The first steps can lie so far below that they would flatten the rest.
        axes.set_ylim(style.padded([np.quantile(elbo, 0.02), elbo.max()], 0.15))
    axes.set(xlabel="SVI step", ylabel="ELBO less its final value")


def _draw_depths(axes: Axes, posterior: Posterior) -> None:
    depth = posterior.sample_stats["tree_depth"].ravel()
    shares = np.bincount(depth) / len(depth)
    limit = posterior.config.nuts.max_tree_depth
    axes.bar(np.arange(len(shares)), shares, 0.8, color=style.BLUE, alpha=0.55)
    axes.axvline(limit, color=style.RED, linewidth=0.9, linestyle="--", label="Limit")
    axes.set(xlim=(0, limit + 1), ylim=(0, 1.25 * shares.max()), xlabel="Tree depth", ylabel="Share of draws")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    style.legend(axes, "upper left")


def _draw_energy(axes: Axes, posterior: Posterior) -> None:
    """Steps much narrower than the energy's spread mean a slow walk through it."""
    energy = posterior.sample_stats["energy"]
    spread, steps = (energy - energy.mean(1, keepdims=True)).ravel(), np.diff(energy).ravel()
    reach, top = np.quantile(np.abs(np.r_[spread, steps]), 0.995), 0.0
    for values, colour, label in (spread, style.BLUE, "Spread"), (steps, style.RED, "Steps"):
        heights, edges = np.histogram(values, 25, (-reach, reach), density=True)
        axes.stairs(heights, edges, color=colour, linewidth=1, label=label)
        top = max(top, heights.max())
    axes.set(xlabel="Energy less its mean", ylabel="Density", yticks=[], ylim=(0, 1.25 * top))
    style.legend(axes, "upper center", ncols=2, columnspacing=0.9, handlelength=1.2)


def _draw_traces(figure: Figure, posterior: Posterior, bottom: float) -> None:
    sheet, lines = Sheet(figure), math.ceil(len(posterior.parameters) / 3)
    diverging = posterior.sample_stats["diverging"]
    length, pitch = diverging.shape[1], (style.WIDTH - 0.1) / 3
    kept = np.arange(length)[:: math.ceil(length / _TRACE_POINTS)]
    for i, (name, summary) in enumerate(posterior.parameters.items()):
        chains = posterior.draws[name]
        limits = style.padded(np.quantile(chains, [0.0005, 0.9995]))
        place = 0.48 + pitch * (i % 3), bottom + _TRACE_HEIGHT * (lines - 1 - i // 3)
        panel = Panel(sheet, *place, pitch - 0.5, _TRACE_HEIGHT - 0.22, (0, length), limits)
        for chain, colour in zip(chains, _CHAIN_COLOURS, strict=False):
            panel.line(kept, chain[kept], colour, 0.3)
        if diverging.any():
            draw, values = np.nonzero(diverging)[1][:200], chains[diverging][:200]
            panel.measurements(draw, values, 0 * values, style.RED)
        panel.x_ticks(linear_ticks((0, length)), labelled=i + 3 >= len(posterior.parameters))
        panel.y_ticks(linear_ticks(limits))
        panel.title(style.parameter_label(name, posterior.components), size=style.NORMAL, lift=0.07)
        if summary.r_hat is not None:
            corner = panel.left + panel.width, panel.bottom + panel.height + 0.07
            sheet.text(*corner, f"R-hat {summary.r_hat:.3f}", ha="right", size=style.SMALL - 1)
    sheet.text(style.WIDTH / 2 + 0.18, bottom - 0.27, "Draw", size=style.NORMAL)
    sheet.finish()


def diagnostics(posterior: Posterior) -> Figure:
    """Effective sample sizes, with SVI's guide and ELBO, or with NUTS's traces, tree depths and energy."""
    chains = posterior.config.method == "nuts"
    row = 0.9 + max(0.17 * (len(posterior.parameters) + 2), 1.6)
    traces = 0.4 + _TRACE_HEIGHT * math.ceil(len(posterior.parameters) / 3) if chains else 0
    figure = style.new_figure(style.WIDTH, row + traces, posterior)
    drawers = (_draw_ess, _draw_depths, _draw_energy) if chains else (_draw_ess, _draw_guide, _draw_elbo)
    panels = style.row_of_axes(figure, 3, left=1.7 if _wordy(posterior) else 0.9, height=row)
    for axes, draw in zip(panels, drawers, strict=True):
        draw(axes, posterior)
    if chains:
        _draw_traces(figure, posterior, row + 0.3)
    else:  # the guide's panel shares the labels of the first
        box = panels[1].get_position()
        start = panels[0].get_position().x1 + 0.015
        panels[1].set_position((start, box.y0, box.x1 - start - 0.01, box.height))
    return figure
