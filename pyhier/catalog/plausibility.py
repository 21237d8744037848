"""Mistakes that no single row shows, but the sample as a whole does: units, signs, exchanged columns.

Each test leaves room for noisy groups, strong lenses and null tests, and each has a name under
which ``accept`` turns its refusal into a note.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from pyhier.catalog.repeats import Findings, repeated_profiles, stray_ids
from pyhier.catalog.table import listing
from pyhier.catalog.units import parse_unit
from pyhier.errors import InputError
from pyhier.lensing.cosmology import MAX_REDSHIFT, Cosmology

if TYPE_CHECKING:
    from pyhier.catalog.catalog import Catalog


_SAMPLE_CELLS = 200_000  # every statistic here is settled long before that many bins
_SIGNIFICANT = 5.0
_MAX_AMPLITUDE = 1500.0  # DeltaSigma x R in Msun/pc^2 x Mpc; a halo of 1e15 Msun peaks near 150


def check_sample(catalog: "Catalog", names: dict[str, str]) -> list[str]:
    """Run the checks that need no cosmology, and return notes. `names` are the file's, by role."""
    everything, catalog = catalog, _lensed(catalog)
    sample = _sample(catalog)
    findings = [
        *_signal(sample, names),
        *repeated_profiles(catalog),
        *stray_ids(everything),
        *_sources(catalog, names),
    ]
    if parse_unit(catalog.radius_unit).kind == "length":
        findings += _radii(catalog, catalog.radius, f"column {names['radius']}")
    reach = np.nanmax(sample.radius, axis=1) / sample.radius[:, 0]
    if np.mean((reach < 1.4) & (sample.used.sum(axis=1) >= 4)) > 0.5:
        found = f"column {names['radius']} hardly varies from bin to bin"
        findings.append(("radius", f"{found}. It may be exchanged with another, such as the source redshift"))
    if sample.boost is not None and np.nanmedian(sample.boost) < 0.9:
        findings.append(("boost", f"column {names['boost']} is mostly below 1. Give B, not 1/B or B - 1"))
    notes = _refuse_or_note(catalog, findings, catalog.config.accept)
    if catalog.z_source is not None:
        notes += _foreground_note(catalog, ~(catalog.z_source > catalog.z_lens[:, None]).any(axis=1))
    if (test := cross_shear_test(catalog)) and not test[2]:
        notes.append(
            f"The cross shear has chi-square {test[0]:.2f} per bin over {test[1]:,} bins, where noise gives "
            f"1: the errors may be too {'small, or the shapes have systematics' if test[0] > 1 else 'large'}."
        )
    return notes


def check_with_cosmology(catalog: "Catalog", cosmology: Cosmology, accept: Collection[str]) -> list[str]:
    """Run the checks that need distances, and return notes."""
    catalog = _lensed(catalog)
    sample, notes = _sample(catalog), []
    findings: list[tuple[str, str]] = []
    if catalog.z_source is None:
        behind = catalog.efficiency(cosmology)[0] > 0
        blind = ~behind.any(axis=1)
        findings += _mostly_foreground(blind)
        notes += _foreground_note(catalog, blind)
        if catalog.signal_unit and (lost := (catalog.used & ~behind).any(axis=1)).any():
            raise InputError(
                f"{catalog.origin}: {listing(catalog.ids[lost], 5)} has a DeltaSigma in a bin with no "
                "sources behind the lens. Check the source redshifts"
            )
    if catalog.beta is not None:
        over = (catalog.beta > cosmology.beta(catalog.z_lens, MAX_REDSHIFT)[:, None] + 0.02).any(axis=1)
        if over.any():
            found = f"beta of {listing(catalog.ids[over], 5)} exceeds D_ls/D_s for a source at infinity"
            findings.append(("sources", f"{found}. If it is relative to that value (beta_s), multiply by it"))
    profiles = sample.profiles(cosmology)
    if profiles.radius_kind == "angle":
        findings += _radii(sample, sample.radius_mpc(cosmology), "the angular radius")
    behind = sample.used & (profiles.beta > 0.05)
    if not findings and behind.any():
        # An isothermal sphere has a constant DeltaSigma x R, and other halos nearly so.
        size = profiles.radius_mpc * cosmology.critical_surface_density(sample.z_lens)[:, None] * 1e-12
        amplitude = (profiles.shear * size)[behind] / profiles.beta[behind]
        pull = (sample.signal / sample.error)[behind]
        if _too_strong(amplitude, pull):
            found = "the signal is too strong for its radii: typical clusters would be well above 1e16 Msun"
            findings.append(("amplitude", f"{found}. Check the units of the radius and of the signal"))
    return _refuse_or_note(catalog, findings, accept) + notes


def _too_strong(amplitude: np.ndarray, pull: np.ndarray) -> bool:
    """Whether most bins lie significantly above the largest believable signal."""
    ceiling = _MAX_AMPLITUDE * np.abs(pull) / np.maximum(np.abs(amplitude), 1e-300)  # in units of the error
    return significance(pull - ceiling) > 3.5 and np.median(amplitude) > _MAX_AMPLITUDE


def significance(pull: np.ndarray) -> float:
    """How far the mean of unit-variance values is from 0, clipped so that no few bins decide it."""
    return float(np.clip(pull, -3, 3).sum() / np.sqrt(max(pull.size, 1)))


def cross_shear_test(catalog: "Catalog") -> tuple[float, int, bool] | None:
    """The cross shear's chi-square per bin, the number of bins, and whether that is close enough to 1."""
    if catalog.cross is None:
        return None
    pull = _cross_pull(catalog)
    if not pull.any():
        return None
    value = float(np.square(pull).mean())
    # Wilson and Hilferty: the cube root of a chi-square is close to Gaussian.
    variance = 2 / (9 * pull.size)
    sigmas = abs(np.cbrt(value) - 1 + variance) / np.sqrt(variance)
    return value, pull.size, bool(sigmas < 3 or 0.9 < value < 1.1)


def _cross_pull(catalog: "Catalog") -> np.ndarray:
    assert catalog.cross is not None
    with np.errstate(all="ignore"):
        pull = catalog.cross / (catalog.error if catalog.cross_error is None else catalog.cross_error)
    return pull[np.isfinite(pull)]


def _lensed(catalog: "Catalog") -> "Catalog":
    return catalog if catalog.has_profile.all() else catalog.select(catalog.has_profile)


def _sample(catalog: "Catalog") -> "Catalog":
    step = catalog.radius.size // _SAMPLE_CELLS + 1
    return catalog if step == 1 else catalog.select(slice(None, None, step))


def _refuse_or_note(
    catalog: "Catalog", findings: list[tuple[str, str]], accept: Collection[str]
) -> list[str]:
    """Raise the findings that are not accepted, and return the others as notes."""
    refused = [
        f'{catalog.origin}: {found}. If the data are right as they are, set accept = ["{name}"] in [catalog]'
        for name, found in findings
        if name not in accept
    ]
    if refused:
        raise InputError("\n".join(refused))
    return [f"Accepted by the config: {found.partition('. ')[0]}." for _, found in findings]


def _signal(sample: "Catalog", names: dict[str, str]) -> Findings:
    used = sample.used
    signal, error = sample.signal[used], sample.error[used]
    pull, column, error_column = signal / error, f"column {names['signal']}", f"column {names['error']}"
    inflation = 1.0  # of the scatter of a sum over correlated bins
    if sample.covariance is not None:
        correlation = sample.covariance / (sample.error[:, :, None] * sample.error[:, None, :])
        inflation = np.sqrt(max(1.0, np.nansum(correlation) / pull.size))
    detection, typical = significance(pull) / inflation, np.median(np.abs(signal))
    if not sample.signal_unit and (typical > 1e6 or (typical > 1 and detection > 3.5)):
        found = (
            f"{column} is typically {typical:.3g}, and a reduced shear is below 1. "
            f'If it is a DeltaSigma, set delta_sigma = "{names["signal"]}" and delta_sigma_err in '
            "[catalog.columns], and its unit in [catalog.units]; if it is in per cent, divide by 100"
        )
        yield "amplitude", found
    elif sample.signal_unit and not 0.2 < max(typical, np.median(error)) < 1e6:
        found = (
            f"{column} comes to typically {typical:.3g} Msun/pc^2, and clusters give 1 to 1,000. "
            "Check its unit (Msun/pc^2 or Msun/Mpc^2), and that it is not a shear"
        )
        yield "amplitude", found
    if detection < -_SIGNIFICANT and np.clip(pull, -3, 3).mean() < -0.02:
        found = (
            f"{column} is negative on average, by {-detection:.0f} sigma, and a mass gives a positive "
            "tangential shear. The sign convention is probably reversed: multiply it by -1"
        )
        yield "sign", found
        return
    spread = np.median(np.abs(pull))  # noise alone gives 0.67
    weak = np.abs(signal) < 0.3 if not sample.signal_unit else True  # inside the critical curve any sign goes
    if pull.size >= 3 and np.array_equal(np.abs(signal), error):
        yield "errors", f"{column} and {error_column} are the same. Check the column mapping"
    elif spread < (0.2 if pull.size >= 30 and inflation < 1.5 else 0.01 if pull.size >= 3 else 0):
        found = (
            f"{column} is typically {spread:.2g} times {error_column}, "
            "far less than noise alone would make it. "
            "The errors may be weights, per galaxy or in another unit, or the two columns exchanged"
        )
        yield "errors", found
    elif np.count_nonzero((pull < -6) & weak) >= max(2, 0.01 * pull.size):
        found = (
            f"{column} is negative by more than 6 times {error_column} in many bins. The errors may be "
            "variances (give their square root) or in another unit, or some clusters have the wrong sign"
        )
        yield "errors", found
    elif (zeros := np.count_nonzero(signal == 0)) and zeros < signal.size:
        # Rounding makes zeros too: as many as fall within half a step of 0, and no value is below one step.
        expected = np.minimum(1, 0.4 * np.abs(signal[signal != 0]).min() / error).sum()
        if zeros > 3 + 3 * expected:
            found = (
                f"{column} is exactly 0 in {zeros:,} of {signal.size:,} bins that have an error. If that "
                "stands for an empty bin, leave the cell empty or write NaN"
            )
            yield "zeros", found
    if sample.cross is not None and (cross := _cross_pull(sample)).size:
        rotated = abs(significance(cross)) / inflation
        if pull.size >= 3 and np.array_equal(sample.cross[used], signal):
            yield (
                "cross_shear",
                f"{column} and column {names['cross']} are the same. Check the column mapping",
            )
        elif rotated > _SIGNIFICANT + abs(detection) and abs(np.clip(cross, -3, 3).mean()) > 0.05:
            found = (
                f"column {names['cross']} has a signal of {rotated:.0f} sigma and {column} only "
                f"{abs(detection):.0f}. The tangential and cross shear are probably exchanged"
            )
            yield "cross_shear", found
        elif cross.size >= 3 and np.median(np.abs(cross)) > 10:
            found = (
                f"column {names['cross']} is typically {np.median(np.abs(cross)):.0f} times its error. "
                "The errors may be variances (give their square root) or in another unit"
            )
            yield "errors", found


def _radii(catalog: "Catalog", radius: np.ndarray, what: str) -> Findings:
    counts = np.count_nonzero(catalog.used, axis=1)
    inner, outer = radius[:, 0], radius[np.arange(len(radius)), counts - 1]
    low, high = np.median(inner), np.median(outer)
    stray = (inner > 30) | ((outer < 0.01) & (counts > 1))
    if low > 5 or high > 150 or high < 0.07:
        slip = "kpc for Mpc, or arcsec for arcmin" if high > 1 else "Mpc for kpc, or degrees for arcmin"
        found = (
            f"{what} puts a typical cluster's bins at {low:.3g} to {high:.3g} Mpc, and clusters are "
            f"measured at about 0.1 to 10. The unit is probably wrong ({slip})"
        )
        yield "radius", found
    elif stray.any() and parse_unit(catalog.radius_unit).kind == "length":
        found = (
            f"{what} puts {listing(catalog.ids[stray], 5)} wholly within 0.01 Mpc or beyond 30 Mpc. "
            "Those radii are probably in another unit than the rest"
        )
        yield "radius", found


def _sources(catalog: "Catalog", names: dict[str, str]) -> Findings:
    if np.median(catalog.z_lens_err / catalog.z_lens) >= 3:
        yield (
            "sources",
            f"column {names['z_lens_err']} is mostly far above the redshift itself. The two may be exchanged",
        )
    if catalog.z_source is not None:
        yield from _mostly_foreground(~(catalog.z_source > catalog.z_lens[:, None]).any(axis=1))


def _mostly_foreground(blind: Any) -> Findings:
    if blind.mean() > 0.75:
        found = (
            f"{blind.mean():.0%} of the clusters have no sources behind them. The lens and source "
            "redshifts are probably exchanged, or the same column"
        )
        yield "sources", found


def _foreground_note(catalog: "Catalog", blind: Any) -> list[str]:
    if not blind.any():
        return []
    return [
        f"All the sources lie in front of {listing(catalog.ids[blind], 5)}, "
        "whose shear says nothing of the mass."
    ]
