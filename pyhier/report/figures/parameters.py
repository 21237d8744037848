"""The corner plot of the population's parameters."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior
from pyhier.report.figures import density, style
from pyhier.report.figures.panels import Panel, Sheet, linear_ticks

MOST_PARAMETERS = 10
_MOST_DRAWS = 20_000
_MARGIN, _GAP = 0.78, 0.04  # inches


def _draws(posterior: Posterior, name: str) -> np.ndarray:
    values = posterior.draws[name].ravel()
    return values[:: len(values) // _MOST_DRAWS + 1]


def leading_parameters(posterior: Posterior) -> list[str]:
    """All of a few. Of many, the scaling relations, concentrations and masses, and what most moves those."""
    names = list(posterior.parameters)
    if len(names) <= MOST_PARAMETERS:
        return names
    if posterior.config.concentration is not None:  # these then only restate the concentration's relation
        names = [name for name in names if name not in ("mu_lnc", "rho_lnM_lnc")]
    wanted = []
    for name in posterior.catalog.observables:
        wanted += [f"norm_ln{name}", f"slope_ln{name}_lnM", f"scatter_ln{name}"]
    of_concentration = (
        ["mu_lnc", "tau_lnc"] if posterior.config.concentration is None else ["norm_lnc", "scatter_lnc"]
    )
    of_population = [name for name in (*of_concentration, "mu_lnM", "tau_lnM") if name in names]
    room = MOST_PARAMETERS - len(of_population)
    chosen = [name for name in wanted if name in names][:room] + of_population
    # Moments of an observable only restate its relation.
    rest = [name for name in names if name not in chosen and not name.startswith(("mu_", "tau_", "rho_"))]
    draws = np.array([_draws(posterior, name) for name in chosen + rest])
    pull = np.abs(np.corrcoef(draws)[len(chosen) :, : len(chosen)]).max(1, initial=0)
    ranked = chosen + [rest[i] for i in np.argsort(-pull)] + [n for n in ("rho_lnM_lnc",) if n in names]
    return ranked[:MOST_PARAMETERS]


def _marginals(panel: Panel, samples: list[np.ndarray], colours: list[str]) -> None:
    curves = [density.curve(values, panel.x_limits) for values in samples]
    peak = max(height.max() for _, height in curves)
    for (x, height), values, colour in zip(curves, samples, colours, strict=True):
        panel.line(x, height / peak, colour)
        low, high = np.quantile(values, style.ONE_SIGMA)
        inner = np.linspace(low, high, 24)
        panel.band(inner, 0, np.interp(inner, x, height / peak), colour, 0.25 if len(samples) == 1 else 0.12)


def corner(
    *posteriors: Posterior, labels: Sequence[str] | None = None, parameters: Sequence[str] | None = None
) -> Figure:
    """The posterior of each parameter and of each pair, with regions that hold 68% and 95% of the draws.

    Parameters
    ----------
    posteriors
        One fit, or several to overlay on the parameters that all of them have.
    labels
        A name for each, for the legend. By default, its method and treatment of the clusters.
    parameters
        Those to show. By default all, or of more than 10, the `leading_parameters` of the first fit.
    """
    if not posteriors or (labels is not None and len(labels) != len(posteriors)):
        raise InputError("a corner plot needs at least one posterior and, if it has labels, one for each")
    first, alone = posteriors[0], len(posteriors) == 1
    wanted = leading_parameters(first) if parameters is None else parameters
    names = [name for name in wanted if all(first.shares(other, name) for other in posteriors)]
    if not names or (parameters is not None and len(names) < len(parameters)):
        raise InputError(
            f"choose parameters that every fit has, at one pivot; the first has {', '.join(first.parameters)}"
        )
    samples = {name: [_draws(posterior, name) for posterior in posteriors] for name in names}
    limits = {
        name: style.padded([np.quantile(values, [0.002, 0.998]) for values in samples[name]], 0.08)
        for name in names
    }
    ticks = {name: linear_ticks(limits[name]) for name in names}
    colours = [style.COLOURS[i % len(style.COLOURS)] for i in range(len(posteriors))]

    pitch = max((style.WIDTH - _MARGIN - 0.2) / len(names), 0.85)
    side, size = _MARGIN + pitch * len(names) + 0.2, pitch - _GAP
    figure = style.new_figure(side, side, *posteriors)
    sheet = Sheet(figure)
    for row, up in enumerate(names):
        bottom = _MARGIN + pitch * (len(names) - 1 - row)
        for column, across in enumerate(names[: row + 1]):
            y_limits = (0, 1.08) if up == across else limits[up]
            panel = Panel(sheet, _MARGIN + pitch * column, bottom, size, size, limits[across], y_limits)
            panel.x_ticks(ticks[across], labelled=up == names[-1], slanted=True)
            if up == across:
                _marginals(panel, samples[up], colours)
                if alone:
                    summary = first.parameters[up]
                    digits = style.decimals(summary.sd)
                    text = f"{summary.mean:z.{digits}f} ± {summary.sd:.{digits}f}"
                    panel.title(text.replace("-", "−"), size=min(style.SMALL, 98 / len(text)))
                continue
            panel.y_ticks(ticks[up], labelled=column == 0)
            for x, y, colour in zip(samples[across], samples[up], colours, strict=True):
                for outlines in density.outlines(x, y, limits[across], limits[up], (0.95, 0.68)):
                    panel.region(outlines, colour, 0.25 if alone else 0.12)
                    for outline in outlines:
                        panel.line(outline[:, 0], outline[:, 1], colour, 0.6)
        label = style.parameter_label(up, first.components, stacked=True)
        font = style.NORMAL + 1 if up.startswith(("mu_", "tau_", "rho_")) else style.SMALL + 1
        sheet.text(_MARGIN + pitch * row + size / 2, 0.22, label, size=font)
        if row:
            sheet.text(0.2, bottom + size / 2, label, size=font, rotation=90)
    definitions = dict.fromkeys(posterior.mass_definition for posterior in posteriors)
    mass, c = (" or ".join(f"${style.subscripted(x, each)}$" for each in definitions) for x in "Mc")
    key = f"$M$ is {mass} in $\\mathrm{{M}}_\\odot$\n$c$ is {c}"
    for component, pivot in first.pivots.items():
        if f"norm_{component}" in names:
            key += f"\nPivot of {style.plain(component[2:])}: {pivot.text(first.mass_definition)}"
    sheet.text(
        _MARGIN + pitch * (1 + (len(names) > 4)) + 0.15,
        side - 0.3,
        key,
        ha="left",
        va="top",
        size=style.NORMAL,
    )
    sheet.finish()

    if labels is not None or not alone:
        labels = labels or [f"{p.config.method}, {p.config.latents} latents" for p in posteriors]
        figure.legend(
            [Patch(facecolor=(colour, 0.25), edgecolor=colour) for colour in colours],
            [
                style.plain(style.shortened(str(label), 48)) + ("" if p.trusted else " (not trusted)")
                for label, p in zip(labels, posteriors, strict=True)
            ],
            loc="upper right",
            bbox_to_anchor=(0.98, 0.96),
            frameon=False,
            fontsize=style.NORMAL + 1,
        )
    return figure
