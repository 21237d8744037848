"""What the figures share: colours, labels and empty axes. Nothing here touches pyplot or rcParams."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullFormatter

from pyhier.inference.posterior import Posterior

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE, RED, GREEN, PURPLE, ORANGE, SKY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
COLOURS = (BLUE, RED, GREEN, PURPLE, ORANGE, SKY)
INK, GREY = "#222222", "#8a8a8a"

WIDTH = 7.2  # inches: a journal's page
SMALL, NORMAL = 7.0, 9.0  # points
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}  # for the user's own text
ONE_SIGMA, TWO_SIGMA = (0.158655, 0.841345), (0.02275, 0.97725)

_SYMBOLS = {"lnM": r"\ln M", "lnc": r"\ln c", "ln1pz": r"\ln(1{+}z)"}


def plain(text: str) -> str:
    """The user's text, for a label that matplotlib would otherwise read as mathematics."""
    return text.replace("$", r"\$")


def shortened(text: str, most: int) -> str:
    """Text on one line, and cut in the middle: long ids differ most often at their ends."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[most // 2 - most :]}"


def _symbol(component: str) -> str | None:
    name = component.removeprefix("ln")
    if component in _SYMBOLS or not (name.isascii() and name.replace("_", "").isalnum()):
        return _SYMBOLS.get(component)
    return r"\ln\mathrm{" + name.replace("_", r"\_") + "}"


def subscripted(letter: str, definition: str) -> str:
    """M or c in a mass definition, as mathematics."""
    return rf"{letter}_\mathrm{{{definition}}}"


def mass_label(definition: str) -> str:
    return rf"${subscripted('M', definition)}\ [\mathrm{{M}}_\odot]$"


def component_label(component: str, definition: str) -> str:
    if component == "lnM":
        return rf"$\ln({subscripted('M', definition)}/\mathrm{{M}}_\odot)$"
    if component == "lnc":
        return rf"$\ln {subscripted('c', definition)}$"
    return f"${symbol}$" if (symbol := _symbol(component)) else plain(component)


def parameter_label(name: str, components: Sequence[str], *, stacked: bool = False) -> str:
    """A symbol for a moment or a residual correlation (r), or else words, on short lines if ``stacked``."""
    symbols = {component: symbol for component in components if (symbol := _symbol(component))}
    labels = {f"{kind}_{a}": rf"$\{kind}_{{{s}}}$" for kind in ("mu", "tau") for a, s in symbols.items()}
    labels |= {
        f"rho_{a}_{b}": rf"$\rho_{{{s},\,{t}}}$" for a, s in symbols.items() for b, t in symbols.items()
    }
    gap = "\n" if stacked else " "
    for a, s in symbols.items():
        labels[f"norm_{a}"] = f"${s}${gap}at pivot"
        labels[f"lensing_mass_correlation_{a[2:]}"] = rf"$r_{{{s},\,\ln M_\mathrm{{lens}}}}$"
        labels |= {f"corr_{a}_{b}": rf"$r_{{{s},\,{t}}}$" for b, t in symbols.items()}
        labels[f"scatter_{a}"] = f"${s}${gap}scatter"
        labels |= {f"slope_{a}_lnM": f"${s}${gap}mass slope", f"slope_{a}_ln1pz": f"${s}${gap}redshift slope"}
    words = name.removeprefix("calibration_").replace("_mpc", "_[Mpc]").replace("_", " ")
    return labels.get(name, plain(gap.join(textwrap.wrap(shortened(words, 36), 14))))


def thrift(posterior: Posterior) -> int:
    """How many times fewer draws a figure takes. Each costs many profiles where there are offsets."""
    return 4 if "p_miscentred" in posterior.clusters else 1


def decimals(sd: float) -> int:
    """How many show two significant digits of an error bar."""
    return min(max(1 - math.floor(math.log10(1.005 * sd)), 0), 8) if 0 < sd < math.inf else 3


def p_value(p: float, equals: str = "") -> str:
    """Far tails rest on a few draws, so their digits are not shown."""
    return "< 0.0001" if p < 1e-4 else f"{equals}{p:#.2g}"


class _NotebookFigure(Figure):
    """A figure that a notebook shows as an image. Without pyplot, it would show a plain one as text."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=120)
        return buffer.getvalue()


def new_figure(width: float, height: float, *posteriors: Posterior) -> Figure:
    """An empty figure. That of an untrusted fit says so, because figures travel without their page."""
    figure = _NotebookFigure((width, height), facecolor="white")
    figure.set_layout_engine("none")
    if not all(posterior.trusted for posterior in posteriors):
        warning = "NOT TRUSTED" if len(posteriors) == 1 else "Includes a fit that is NOT TRUSTED"
        place = 1 - 0.05 / width, 1 - 0.04 / height
        figure.text(*place, warning, ha="right", va="top", color=RED, size=SMALL + 1, weight="bold")
    return figure


def row_of_axes(
    figure: Figure,
    count: int,
    *,
    left: float = 0.62,
    gap: float = 0.62,
    height: float | None = None,
    bottom: float = 0,
) -> list[Axes]:
    """Axes side by side. Margins are fixed, in inches: a layout engine would draw twice."""
    across, up = figure.get_size_inches()
    width, height = (across - left - 0.12 - gap * (count - 1)) / count, (height or up) - 0.7
    row = []
    for i in range(count):
        axes = figure.add_axes(
            ((left + i * (width + gap)) / across, (bottom + 0.48) / up, width / across, height / up)
        )
        axes.tick_params(which="both", direction="in", top=True, right=True, labelsize=SMALL + 1, width=0.6)
        axes.spines[:].set_linewidth(0.6)
        for axis in axes.xaxis, axes.yaxis:
            axis.label.set_fontsize(NORMAL)
        row.append(axes)
    return row


def legend(axes: Axes, loc: Any, **options: Any) -> None:
    axes.legend(loc=loc, **{"frameon": False, "fontsize": SMALL, "handlelength": 1.8} | options)


def round_numbers(low: float, high: float, most: int) -> list[float]:
    """At most so many ticks for a logarithmic axis."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in (1, 1.5, 2, 3, 4, 5, 6, 8), (1, 2, 3, 5), (1, 2, 5), (1, 3), (1,):
        ticks = [value for power in decades for step in steps if low <= (value := step * 10.0**power) <= high]
        if len(ticks) <= most:
            break
    return ticks[:: math.ceil(len(ticks) / most)] if ticks else [float(f"{math.sqrt(low * high):.2g}")]


def label_plainly(axis: Axis, most: int = 6) -> None:
    """Write 0.5, 1, 2 on a logarithmic axis whose limits are set, in place of powers of ten."""
    axis.set_major_locator(FixedLocator(round_numbers(*axis.get_view_interval(), most)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def label_masses(axis: Axis) -> None:
    """Powers of ten alone would leave a short axis with one label, or none."""
    low, high = axis.get_view_interval()
    axis.set_minor_formatter(NullFormatter())
    if high < 100 * low:
        ticks = round_numbers(low, high * (low / high) ** 0.03, 4)  # a label at the very end would be cut
        parts = (f"{tick:.1e}".replace(".0e", "e").split("e") for tick in ticks)
        labels = [
            rf"${factor}\times10^{{{int(power)}}}$".replace(r"$1\times", "$") for factor, power in parts
        ]
        axis.set_ticks(ticks, labels)


def padded(values: Any, margin: float = 0.06) -> tuple[float, float]:
    """Limits for an axis that shows all of ``values``."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    room = margin * (high - low) or 0.05 * abs(high) or 1.0
    return low - room, high + room
