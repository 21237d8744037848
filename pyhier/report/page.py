"""report.html: one file that needs no network and runs no script."""

import base64
import os
import shlex
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from pyhier import __version__
from pyhier.analysis.predictive import LEVEL, PredictiveCheck
from pyhier.analysis.relations import relation
from pyhier.atomic import write_bytes
from pyhier.inference.posterior import Posterior
from pyhier.likelihood.effects import effects_from
from pyhier.likelihood.nuisance import NuisanceParameters
from pyhier.report import words
from pyhier.report.figures import style
from pyhier.report.figures.clusters import MOST_CURVES
from pyhier.report.figures.fit import MOST_PROFILES, WORST_PROFILES
from pyhier.report.figures.lines import MOST_POINTS
from pyhier.report.figures.parameters import MOST_PARAMETERS
from pyhier.report.gallery import Gallery, draw_all, save_pdfs
from pyhier.specification import Prior

_MOST_ROWS, _WORST_ROWS = 200, 20  # a larger catalogue's table has only its worst-fitting clusters
_CHECKS = {
    "elbo_converged": "The ELBO stopped rising",
    "pareto_k": "Tail index of the importance weights",
    "ess": "Smallest effective sample size",
    "ess_tail": "Smallest effective sample size in the tails",
    "r_hat": "Largest disagreement between chains",
    "divergences": "Divergent trajectories",
    "saturated_trees": "Share of trajectories cut short",
    "bfmi": "Lowest energy mixing of a chain",
    "quadrature_error": "Shift under a finer rule, in posterior sd",
    "missed_peak": "Sign of a second peak in a cluster",
    "narrowest_width": "Least ratio of a parameter's sd to that from the curvature at the mode",
    "cluster_nodes": "Fewest effective nodes behind a cluster",
}


def _fixed(value: float, sd: float) -> str:
    """To the precision of its error bar."""
    return f"{value:z.{style.decimals(sd)}f}".replace("-", "−")


def _number(value: float | None, limit: float | None = None) -> str:
    """A number with enough digits to tell it from a limit that it is compared with."""
    if value is None:
        return "undefined"
    digits = 3 if limit is not None else 4
    while value != limit and float(f"{value:.{digits}g}") == limit:
        digits += 1
    return f"{value:,.{max(digits, len(f'{abs(value):.0f}'))}g}".replace("-", "−")


def _priors(posterior: Posterior) -> dict[str, Prior]:
    """The priors of the fitted nuisance parameters, by name."""
    nuisance = NuisanceParameters(effects_from(posterior.config.effects), posterior.catalog.surveys)
    priors = {name: parameter.prior for name, parameter in nuisance.free.items()}
    for effect in nuisance.effects:
        stated = effect.lensing_mass_correlation()
        priors |= {
            f"lensing_mass_correlation_{name}": x for name, x in stated.items() if isinstance(x, Prior)
        }
    return priors


def _relations(posterior: Posterior) -> dict[str, dict[str, Any]]:
    """The scaling relations of the concentration, unless that is held, and of each observable."""
    free = posterior.config.population.concentration == "free"
    tables = {}
    for name in ["c"] * free + list(posterior.catalog.observables):
        fit = relation(posterior, f"ln{name}")
        summary: dict[str, Any] = fit.summary()
        del summary["alpha"]
        # The fit's own summaries come from its weighted draws, and would differ in the last digit.
        reported = {f"slope_{x}": f"slope_{fit.y}_{x}" for x in fit.on}
        reported |= {"normalisation": f"norm_{fit.y}", "scatter": f"scatter_{fit.y}"}
        own = posterior.parameters | posterior.fixed
        summary |= {key: own[parameter] for key, parameter in reported.items() if parameter in own}
        tables[name] = {"pivots": fit.pivots, "coefficients": summary}
    return tables


def _clusters(posterior: Posterior, check: PredictiveCheck | None) -> list[dict[str, Any]]:
    catalog, table, definition = posterior.catalog, posterior.clusters, posterior.mass_definition
    fits = {} if check is None else {int(row): rest for row, *rest in zip(*check.worst, strict=True)}
    rows = range(len(catalog)) if len(catalog) <= _MOST_ROWS else list(fits)[:_WORST_ROWS]

    def interval(name: str, row: int, unit: float) -> list[str]:
        low, middle, high = (table[f"{name}_{quantile}"][row] / unit for quantile in ("q16", "q50", "q84"))
        return [
            _fixed(value, min(middle - low, high - middle)) for value in (middle, high - middle, middle - low)
        ]

    return [
        {
            "id": str(catalog.ids[row]),
            "z": catalog.z_lens[row],
            "intervals": [interval(f"M{definition}", row, 1e14), interval(f"c{definition}", row, 1)],
            "p_miscentred": table["p_miscentred"][row] if "p_miscentred" in table else None,
            "fit": fits.get(row),
        }
        for row in rows
    ]


def _unless_it_fails(part: Callable[[], Any], name: str, gallery: Gallery) -> Any:
    try:
        return part()
    except Exception as error:
        gallery.failures[name] = f"{type(error).__name__}: {error}"
        return None


def _render(posterior: Posterior, gallery: Gallery) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(fixed=_fixed, number=_number, p_value=style.p_value, commas="{:,}".format)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        posterior=posterior,
        config=posterior.config,
        size=len(posterior.catalog),
        name=posterior.path.resolve().name if posterior.path else None,
        config_path=shlex.quote(str(posterior.path / "config.toml")) if posterior.path else "config.toml",
        version=__version__,
        lensed=int(posterior.catalog.has_profile.sum()),
        misfit=words.misfit(posterior),
        statement=words.statement(posterior),
        meanings=words.meanings(posterior) | _CHECKS,
        priors=_unless_it_fails(lambda: _priors(posterior), "priors", gallery) or {},
        relations=_unless_it_fails(lambda: _relations(posterior), "relation_table", gallery) or {},
        clusters=_unless_it_fails(lambda: _clusters(posterior, gallery.check), "cluster_table", gallery),
        check=gallery.check,
        level=LEVEL,
        images={name: base64.b64encode(kinds["svg"]).decode() for name, kinds in gallery.files.items()},
        widths=gallery.widths,
        failures=gallery.failures,
        most={
            "points": MOST_POINTS,
            "curves": MOST_CURVES,
            "profiles": MOST_PROFILES,
            "rows": _MOST_ROWS,
            "parameters": MOST_PARAMETERS,
        },
        worst_profiles=WORST_PROFILES,
    )


def write_report(
    posterior: Posterior, path: str | os.PathLike, *, figures: str | os.PathLike | None = None
) -> dict[str, str]:
    """Write the report of a fit as one HTML file.

    Parameters
    ----------
    path
        The file. It appears whole or not at all.
    figures
        A folder in which to save each figure as a PDF too.

    Returns
    -------
    dict
        Why each part that is missing could not be made, by its name. The page says the same.
    """
    gallery = draw_all(posterior, ("svg",) if figures is None else ("svg", "pdf"))
    # A path that is not valid Unicode must not cost the page.
    write_bytes(Path(path), _render(posterior, gallery).encode(errors="replace"))
    if figures is not None:
        save_pdfs(gallery, figures)
    return gallery.failures
