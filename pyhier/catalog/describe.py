"""A plain-text account of how a catalogue was understood."""

import numpy as np

from pyhier.catalog.catalog import Catalog
from pyhier.catalog.plausibility import cross_shear_test
from pyhier.catalog.table import listing
from pyhier.lensing.cosmology import Cosmology

_TITLE_WIDTH = 16
_ONE_PLANE = (
    "Each z_source is treated as a single source plane. If it is the mean of a broad distribution, the "
    "masses will be too low: give instead the columns beta and beta2 (the means of D_ls/D_s and of its "
    "square), or N(z) in [catalog.nz]."
)


def describe(catalog: Catalog, cosmology: Cosmology) -> str:
    """Say which columns and units were used, what was dropped, and how strong the signal is.

    The catalogue is first prepared as for a fit, under its own config, so this raises `InputError`
    exactly where a fit would.
    """
    catalog = catalog.prepared(cosmology, catalog.config)
    profiles, used = catalog.profiles(cosmology), catalog.used
    lensed = catalog.has_profile
    counts = used.sum(axis=1)[lensed]
    uncertain = np.count_nonzero(catalog.z_lens_err)
    facts = {
        "clusters": f"{len(catalog):,}: {listing(catalog.ids, 3)}"
        + ("" if lensed.all() else f"; {np.count_nonzero(~lensed):,} without a profile"),
        "bins": f"{catalog.n_bins:,}; per cluster, {_spread(counts)}",
        "lens redshift": f"{_spread(catalog.z_lens)}; "
        + (f"{uncertain:,} with errors, up to {catalog.z_lens_err.max():.3g}" if uncertain else "exact"),
        "radius": f"{_spread(catalog.radius[used])} {catalog.radius_unit}",
        "": f"= {_spread(profiles.radius_mpc[used])} proper Mpc at H0 = {cosmology.H0:g}, "
        f"Om0 = {cosmology.Om0:g}",
        "signal": f"{_signal(catalog)}: {_spread(catalog.signal[used])}",
        "errors": f"{_errors(catalog)}: {_spread(catalog.error[used])}",
        "sources": _sources(catalog),
        "D_ls/D_s": _spread(np.maximum(profiles.beta[used], 0)),
        "boost": "none" if catalog.boost is None else _spread(catalog.boost[used]),
    }
    if facts["sources"] == "not needed":
        del facts["D_ls/D_s"]
    # The filter matched to an isothermal sphere: near the best for a halo, with no fit.
    template = np.maximum(profiles.beta, 0) / profiles.radius_mpc
    white_template, white_shear = (
        profiles.whitening * values
        if profiles.whitening.ndim == 2
        else np.einsum("nij,nj->ni", profiles.whitening, values)
        for values in (template, profiles.shear)
    )
    overlap, norm = (white_template * white_shear).sum(axis=1), np.square(white_template).sum(axis=1)
    strength = (overlap / np.sqrt(np.maximum(norm, 1e-300)))[lensed]
    together = strength.sum() / np.sqrt(len(strength))
    facts["signal-to-noise"] = f"{together:.1f} in all; per cluster, {_spread(strength)}"
    facts["cross shear"] = "not given"
    if test := cross_shear_test(catalog):
        verdict = "as noise gives" if test[2] else "which is far from 1"
        facts["cross shear"] = f"chi-square {test[0]:.2f} per bin over {test[1]:,} bins, {verdict}"
    facts |= _properties(catalog, cosmology)
    lines = [catalog.origin, *(f"  {name:<{_TITLE_WIDTH}} {text}" for name, text in facts.items())]
    notes = [*catalog.notes, *[_ONE_PLANE] * (catalog.z_source is not None)]
    for title, entries in ("Columns", catalog.reading), ("Notes", notes):
        lines += ["", title, *(f"  {entry}" for entry in entries)] if entries else []
    return "\n".join(lines)


def _spread(values: np.ndarray) -> str:
    low, high = f"{values.min():.3g}", f"{values.max():.3g}"
    return low if low == high else f"{low} to {high} (median {np.median(values):.3g})"


def _observable(catalog: Catalog, name: str) -> list[str]:
    """Lines on one observable: its values and their noise, and then any limits, depths and thresholds."""
    assert catalog.observed_covariance is not None
    place, noise = catalog.observables.index(name), catalog.config.noise_of(name)
    values, errors = (catalog.column(field, name) for field in ("measured", "measured_err"))
    known = ~np.isnan(values)
    values, errors = values[known], errors[known]
    text = f"{len(values):,} clusters"
    if len(values):
        text += f": {_spread(values)}; "
        if noise != "lognormal":
            text += f"{noise} noise" + (f", with an error of {_spread(errors)}" if errors.any() else "")
        else:
            text += f"error of ln {name}, {_spread(errors / values)}" if errors.any() else "exact"
        linked = np.nan_to_num(catalog.observed_covariance[:, place]).any(axis=0)
        linked[place] = False
        if linked.any():
            text += f", correlated with {listing(np.array(catalog.observables)[linked])}"
        if not_positive := np.count_nonzero(values <= 0):
            text += f"; {not_positive:,} at or below zero"
    lines = [text]
    titles = {
        "upper": "an upper limit",
        "lower": "a lower limit",
        "depth": "a depth",
        "threshold": "a threshold",
    }
    for field, title in titles.items():
        column = catalog.column(field, name)
        if len(given := column[~np.isnan(column)]):
            others = "; 1 for the others" if field == "depth" and len(given) < len(column) else ""
            lines.append(f"{title} for {len(given):,}: {_spread(given)}{others}")
    return lines


def _properties(catalog: Catalog, cosmology: Cosmology) -> dict[str, str]:
    new_line = "\n" + " " * (_TITLE_WIDTH + 3)
    facts = {f"observable {name}": new_line.join(_observable(catalog, name)) for name in catalog.observables}
    if catalog.survey_index is not None:
        known = ~np.isnan(catalog.survey_index)
        counts = np.bincount(catalog.survey_index[known].astype(int), minlength=len(catalog.surveys))
        facts["surveys"] = listing(
            f"{name[:28]} ({n:,})" for name, n in zip(catalog.surveys, counts, strict=True)
        )
        facts["surveys"] += "" if known.all() else f"; unknown for {np.count_nonzero(~known):,}"
    if (offset := catalog.offset_mpc(cosmology)) is not None:
        offset = offset[~np.isnan(offset)]
        facts["centring offset"] = f"known for {len(offset):,} clusters"
        facts["centring offset"] += f": {_spread(offset)} proper Mpc" if len(offset) else ""
    return facts


def _signal(catalog: Catalog) -> str:
    if not catalog.signal_unit:
        return "reduced tangential shear" if catalog.config.reduced else "tangential shear, not reduced"
    kind = "as measured (reduced shear x Sigma_cr)" if catalog.config.reduced else "plain"
    return f"DeltaSigma in {catalog.signal_unit}, {kind}"


def _errors(catalog: Catalog) -> str:
    if catalog.covariance is None:
        return "independent"
    resamples = catalog.config.resamples
    return "full covariance" + (f", corrected for {resamples} resamples" if resamples else ", taken as exact")


def _sources(catalog: Catalog) -> str:
    if catalog.z_source is not None:
        return f"one redshift in each bin: {_spread(catalog.z_source[catalog.used])}"
    if catalog.beta is not None:
        return "the mean of D_ls/D_s" + (" alone" if catalog.beta2 is None else " and of its square")
    if catalog.nz_z is None or catalog.nz_weight is None:
        return "not needed"
    mean = (catalog.nz_z * catalog.nz_weight).sum(axis=1)
    return f"{len(mean):,} N(z), of mean redshift {_spread(mean)}"
