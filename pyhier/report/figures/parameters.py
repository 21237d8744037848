"""The corner plot of the population's parameters."""

from collections.abc import Sequence

import corner as corner_library
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior
from pyhier.report.figures import style

MOST_PARAMETERS = 10
_MOST_DRAWS = 20_000
_MARGIN = 0.85  # inches, for the labels at the left and the bottom


def _draws(posterior: Posterior, name: str) -> np.ndarray:
    values = posterior.draws[name].ravel()
    return values[:: len(values) // _MOST_DRAWS + 1]


def leading_parameters(posterior: Posterior) -> list[str]:
    """The names of the parameters that a corner plot shows by default: all, if there are at most 10.

    Otherwise the mean and scatter of mass and concentration, each observable's scaling relation, and
    the parameters most correlated with those.
    """
    names = list(posterior.parameters)
    if len(names) <= MOST_PARAMETERS:
        return names
    if posterior.config.population.concentration != "free":  # these then only restate the published relation
        names = [name for name in names if name not in ("mu_lnc", "rho_lnM_lnc")]
    wanted = ["mu_lnM", "tau_lnM", "mu_lnc", "scatter_lnc" if "scatter_lnc" in names else "tau_lnc"]
    for name in posterior.catalog.observables:
        wanted += [f"mu_ln{name}", f"slope_ln{name}_lnM", f"scatter_ln{name}"]
    chosen = [name for name in wanted if name in names][:MOST_PARAMETERS]
    # Moments of an observable only restate its relation.
    rest = [name for name in names if name not in chosen and not name.startswith(("mu_", "tau_", "rho_"))]
    draws = np.array([_draws(posterior, name) for name in chosen + rest])
    pull = np.abs(np.corrcoef(draws)[len(chosen) :, : len(chosen)]).max(1)
    ranked = chosen + [rest[i] for i in np.argsort(-pull)] + [n for n in ("rho_lnM_lnc",) if n in names]
    return ranked[:MOST_PARAMETERS]


def _limits(draws: np.ndarray) -> list[tuple[float, float]]:
    """The range of each column, without its farthest tails."""
    return [style.padded(ends, 0.08) for ends in np.quantile(draws, [0.002, 0.998], axis=0).T]


def _draw(figure: Figure, draws: np.ndarray, colour: str, opacity: float) -> np.ndarray:
    """Add one fit's (draws, parameters) to the figure, and return its square array of axes."""
    corner_library.corner(
        draws,
        bins=30,
        fig=figure,
        range=_limits(draws),  # its own: on a wider fit's bins, smoothing would widen its contours
        color=colour,
        smooth=1.0,
        levels=(0.68, 0.95),
        plot_datapoints=False,
        plot_density=False,
        no_fill_contours=True,
        fill_contours=True,
        contourf_kwargs={"colors": [(colour, 0), (colour, opacity), (colour, 2 * opacity)]},
        contour_kwargs={"linewidths": 0.6},
        hist_kwargs={"density": True},
        quiet=True,
    )
    panels = np.array(figure.axes).reshape(draws.shape[1], -1)
    for axes, values in zip(panels.diagonal(), draws.T, strict=True):
        axes.axvspan(*np.quantile(values, style.ONE_SIGMA), color=colour, alpha=opacity, linewidth=0)
    return panels


def _label(panels: np.ndarray, names: list[str], posterior: Posterior, titled: bool) -> None:
    """Name the parameters and, if `titled`, put each one's mean and sd above its histogram."""
    for i, name in enumerate(names):
        label = style.parameter_label(name, posterior.components, stacked=True)
        size = style.NORMAL + 1 if name.startswith(("mu_", "tau_", "rho_")) else style.SMALL + 1
        panels[-1, i].set_xlabel(label, size=size)
        if i:
            panels[i, 0].set_ylabel(label, size=size)
        if titled:
            summary = posterior.parameters[name]
            digits = style.decimals(summary.sd)
            text = f"{summary.mean:z.{digits}f} ± {summary.sd:.{digits}f}".replace("-", "−")
            panels[i, i].set_title(text, y=1, pad=3, size=min(style.SMALL, 98 / len(text)))


def corner(
    *posteriors: Posterior, labels: Sequence[str] | None = None, parameters: Sequence[str] | None = None
) -> Figure:
    """The posterior of each parameter and each pair, with regions that hold about 68% and 95% of the draws.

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
    names = [name for name in wanted if all(name in other.draws for other in posteriors)]
    if not names or (parameters is not None and len(names) < len(parameters)):
        raise InputError(f"choose parameters that every fit has; the first has {', '.join(first.parameters)}")
    samples = [np.column_stack([_draws(posterior, name) for name in names]) for posterior in posteriors]
    limits = [(np.min(ranges), np.max(ranges)) for ranges in zip(*map(_limits, samples), strict=True)]
    colours = [style.COLOURS[i % len(style.COLOURS)] for i in range(len(posteriors))]

    side = max(style.WIDTH, _MARGIN + 0.85 * len(names) + 0.2)
    figure = style.new_figure(side, side, *posteriors)
    for draws, colour in zip(samples, colours, strict=True):
        panels = _draw(figure, draws, colour, 0.22 if alone else 0.12)
    figure.subplots_adjust(_MARGIN / side, _MARGIN / side, 1 - 0.2 / side, 1 - 0.25 / side)
    for row, column in np.argwhere(np.tri(len(names))):
        axes = panels[row, column]
        axes.set_xlim(limits[column])
        if row == column:
            axes.autoscale(axis="y")  # corner scales it to the last fit alone
        else:
            axes.set_ylim(limits[row])
            style.few_ticks(axes.yaxis)
        style.few_ticks(axes.xaxis)
        style.thin_frame(axes, style.SMALL - 0.5)
        axes.label_outer()
    _label(panels, names, first, titled=alone)
    definitions = dict.fromkeys(posterior.mass_definition for posterior in posteriors)
    mass, c = (" or ".join(f"${style.subscripted(x, each)}$" for each in definitions) for x in "Mc")
    key = f"$M$ is {mass} in $\\mathrm{{M}}_\\odot$\n$c$ is {c}"
    left = min(panels[0, 0].get_position().x1 + 0.03, 0.75)
    figure.text(left, 1 - 0.35 / side, key, va="top", size=style.NORMAL)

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
