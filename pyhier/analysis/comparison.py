"""Two fits to one catalogue: do they give the same posterior, or if their models differ, which is better?"""

import reprlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from pyhier.analysis.validation import CrossValidation, cross_validate, obstacle
from pyhier.catalog import Catalog
from pyhier.catalog.catalog import AS_MEASURED
from pyhier.catalog.table import listing
from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior
from pyhier.lensing.cosmology import Cosmology
from pyhier.specification import Specification

# Each is widened by two Monte Carlo errors.
MEAN_TOLERANCE = 0.1  # posterior sd
WIDTH_TOLERANCE = 0.08
_WORST_CLUSTER = 3.0  # the worst of many clusters may be this many times further off than their rms
_NOT_OF_THE_MODEL = (
    "model.centered",
    "model.also_report",
    "model.redshift",
)  # the last shows in the components


class Difference(NamedTuple):
    """One population parameter: B less A in posterior sd, and B's sd over A's, with Monte Carlo errors."""

    shift: float
    shift_error: float
    width_ratio: float
    width_error: float

    @property
    def excess(self) -> float:
        """The larger of the two differences, as a multiple of its tolerance."""
        shift = abs(self.shift) / (MEAN_TOLERANCE + 2 * self.shift_error)
        width = abs(self.width_ratio - 1) / (WIDTH_TOLERANCE + 2 * self.width_error)
        return float(np.nan_to_num(np.maximum(shift, width), nan=np.inf))


class ClusterDifference(NamedTuple):
    """One quantity over all clusters: shifts in each one's posterior sd, and the median ratio of widths."""

    rms_shift: float
    worst_shift: float
    worst_cluster: str
    width_ratio: float
    agrees: bool


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found.

    Attributes
    ----------
    labels, trusted, seconds, ess
        Of runs A and B. ``ess`` is the smallest over the population parameters.
    parameters
        The difference in each population parameter.
    clusters
        The differences in ``lnM``, ``lnc`` and any observables, over the clusters that both runs have.
    mismatches
        How the models or the data differ.
    validation
        For different models of the same data, which one predicts the clusters better.
    """

    a: Posterior
    b: Posterior
    labels: tuple[str, str]
    parameters: dict[str, Difference]
    clusters: dict[str, ClusterDifference]
    mismatches: tuple[str, ...]
    validation: CrossValidation | None = None

    @property
    def trusted(self) -> tuple[bool, bool]:
        return self.a.trusted, self.b.trusted

    @property
    def seconds(self) -> tuple[float, float]:
        return self.a.seconds, self.b.seconds

    @property
    def ess(self) -> tuple[float, float]:
        a, b = (min(p.ess for p in run.parameters.values()) for run in (self.a, self.b))
        return a, b

    @property
    def differing(self) -> list[str]:
        """What is out of tolerance, the worst parameter first."""
        ranked = sorted(self.parameters, key=lambda name: -self.parameters[name].excess)
        names = [name for name in ranked if self.parameters[name].excess > 1]
        return names + [f"the clusters' {name}" for name, row in self.clusters.items() if not row.agrees]

    @property
    def agrees(self) -> bool:
        """Whether both runs are trusted, and every difference is within tolerance."""
        return all(self.trusted) and not self.differing

    @property
    def verdict(self) -> str:
        """The result in plain words."""
        name = max(self.parameters, key=lambda name: abs(self.parameters[name].shift))
        ratios = [row.width_ratio for row in self.parameters.values()]
        figures = (
            f"The largest shift is {abs(self.parameters[name].shift):.2f} sd, in {name}, and the ratios of "
            f"widths run from {min(ratios):.2f} to {max(ratios):.2f}."
        )
        if self.validation:
            opening = self.validation.text()
        elif self.differing:
            opening = f"The runs DISAGREE on {', '.join(self.differing)}."
        else:
            opening = "The runs agree." if self.agrees else "No difference is out of tolerance."
        doubts = [f"Run {x} is NOT TRUSTED." for x, good in zip("AB", self.trusted, strict=True) if not good]
        if self.mismatches:
            doubts.append(f"They are different fits: {'; '.join(self.mismatches)}.")
        if self.a.describes != self.b.describes:
            doubts.append("Their parameters describe different populations.")
        if moved := [x for x in self.a.parameters if x in self.b.parameters and x not in self.parameters]:
            doubts.append(
                f"The pivots of {listing(moved, 5)} differ; compare them with pyhier relation --pivot."
            )
        return " ".join([opening, figures, *doubts])

    def text(self) -> str:
        """The verdict, and the tables behind it."""
        lines = [self.verdict, ""]
        for letter, label, run, ess in zip("AB", self.labels, (self.a, self.b), self.ess, strict=True):
            speed = f"{run.seconds:.1f} s, ESS {ess:,.0f}, {ess / max(run.seconds, 1e-9):,.1f} a second"
            mark = "" if run.trusted else ", NOT TRUSTED"
            lines.append(f"{letter}: {label} ({run.config.method}, {run.config.latents}{mark}): {speed}")
        width = max(16, *(len(name) + 2 for name in self.parameters))
        lines += ["", f"{'':{width}}{'A':>20}{'B':>20}{'shift, sd':>18}{'width B/A':>16}"]
        for name, row in self.parameters.items():
            both = (run.parameters[name] for run in (self.a, self.b))
            values = "".join(f"{p.mean:10.4f} +- {p.sd:6.4f}" for p in both)
            lines.append(
                f"{name:{width}}{values}{row.shift:+10.2f} +- {row.shift_error:.2f}"
                f"{row.width_ratio:8.2f} +- {row.width_error:.2f}{'  differs' if row.excess > 1 else ''}"
            )
        lines.append("")
        for name, found in self.clusters.items():
            lines.append(
                f"Clusters' {name}: rms shift {found.rms_shift:.2f} sd, worst {found.worst_shift:+.2f} "
                f"({found.worst_cluster}), median width ratio {found.width_ratio:.2f}"
                f"{'' if found.agrees else '  differs'}"
            )
        return "\n".join(lines).rstrip()

    __repr__ = text


def _flat(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {key: value}
    if not value and key.startswith("effects."):  # an effect at its defaults
        return {key: "on"}
    return {name: item for part in value for name, item in _flat(value[part], f"{key}.{part}").items()}


def _shown(value: Any) -> str:
    return "unset" if value is None else reprlib.repr(value).strip("'")


def _data(catalog: Catalog, cosmology: Cosmology) -> dict[str, np.ndarray]:
    further = {"observables": catalog.observed, "the observables' errors": catalog.observed_covariance}
    further |= {f"the observables' {field}": getattr(catalog, field) for field in AS_MEASURED}
    fields = catalog.profiles(cosmology)._asdict() | further
    return {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}


def _data_mismatch(a: Posterior, b: Posterior) -> list[str]:
    if not np.array_equal(a.catalog.ids, b.catalog.ids):
        shared = len(np.intersect1d(a.catalog.ids, b.catalog.ids))
        return [f"A has {len(a.catalog):,} clusters and B {len(b.catalog):,}, with {shared:,} ids in common"]
    if a.catalog.fingerprint() == b.catalog.fingerprint():
        return []
    # The same data in another format or unit differ by rounding, and are still the same data.
    first, second = (_data(run.catalog, a.config.cosmology) for run in (a, b))
    for name in first | second:
        x, y = first.get(name), second.get(name)
        if x is None or y is None or x.shape != y.shape or not np.allclose(x, y, 1e-3, 1e-6, equal_nan=True):
            return [f"their catalogues differ in {'the errors' if name == 'whitening' else name}"]
    return []


def _mismatches(a: Posterior, b: Posterior) -> list[str]:
    found = []
    if a.components != b.components:
        found.append(f"A has the components {', '.join(a.components)} and B {', '.join(b.components)}")
    elif extra := sorted(set(a.parameters) ^ set(b.parameters)):
        found.append(f"only one has {listing(extra, 5)}")
    if a.earlier_priors != b.earlier_priors:
        found.append(f"{'A' if a.earlier_priors else 'B'} has an earlier release's priors on its relations")
    for table in Specification.__struct_fields__:
        first, second = (_flat(msgspec.to_builtins(getattr(run.config, table)), table) for run in (a, b))
        found += [
            f"{key} is {_shown(first.get(key))} in A and {_shown(second.get(key))} in B"
            for key in first | second
            if key not in _NOT_OF_THE_MODEL and first.get(key) != second.get(key)
        ]
    return found + _data_mismatch(a, b)


def _cluster_differences(
    a: Posterior, b: Posterior, ruler: int, noise: float
) -> dict[str, ClusterDifference]:
    ids, *rows = np.intersect1d(a.catalog.ids, b.catalog.ids, assume_unique=True, return_indices=True)
    found, limit = {}, MEAN_TOLERANCE + 2 * noise
    names = [name for name in a.components if all(f"{name}_mean" in run.clusters for run in (a, b))]
    for name in names if len(ids) else ():
        mean, sd = (
            [run.clusters[f"{name}_{statistic}"][index] for run, index in zip((a, b), rows, strict=True)]
            for statistic in ("mean", "sd")
        )
        shift = (mean[1] - mean[0]) / sd[ruler]
        rms, worst = float(np.sqrt(np.mean(shift**2))), np.abs(shift).argmax()
        ratio = float(np.median(sd[1] / sd[0]))
        close = rms <= limit and abs(shift[worst]) <= _WORST_CLUSTER * limit
        agrees = bool(close and abs(ratio - 1) <= WIDTH_TOLERANCE + 2**0.5 * noise)
        found[name] = ClusterDifference(rms, float(shift[worst]), str(ids[worst]), ratio, agrees)
    return found


def compare(a: Posterior, b: Posterior, *, different_models: bool = False) -> Comparison:
    """Compare two fits, such as one by SVI and one by NUTS.

    A mean may move by 0.1 sd and a width by 8%, each plus two Monte Carlo errors. The sd is A's,
    unless only B is trusted. An untrusted run is shown and marked, and never counts as agreeing.

    Different models of one catalogue are also compared by leave-one-cluster-out cross-validation.

    Parameters
    ----------
    different_models
        Compare what the runs share even if they differ and cannot be cross-validated.

    Raises
    ------
    InputError
        If they differ so and that was not allowed, or their mass definitions differ.
    """
    if a.mass_definition != b.mass_definition:
        raise InputError(
            f"run A is of M{a.mass_definition} and run B of M{b.mass_definition}; use one mass definition"
        )
    mismatches, validation = _mismatches(a, b), None
    if mismatches and not (needed := obstacle(a, b)):
        validation = cross_validate(a, b)
    elif mismatches and not different_models:
        raise InputError(
            f"these runs are not of one model and catalogue: {'; '.join(mismatches)}. Cross-validation needs "
            f"{needed}. To compare them all the same, add --different-models (different_models=True)"
        )
    ruler, parameters = int(b.trusted and not a.trusted), {}
    for name in (name for name in a.parameters if a.shares(b, name)):
        first, second = pair = a.parameters[name], b.parameters[name]
        noise = sum(1 / max(p.ess, 1) for p in pair) ** 0.5
        sd = [max(p.sd, 1e-300) for p in pair]
        parameters[name] = Difference(
            (second.mean - first.mean) / sd[ruler], noise, sd[1] / sd[0], noise / 2**0.5
        )
    noise = max(row.shift_error for row in parameters.values())
    labels = [str(run.path or "in memory") for run in (a, b)]
    clusters = _cluster_differences(a, b, ruler, noise)
    return Comparison(a, b, (labels[0], labels[1]), parameters, clusters, tuple(mismatches), validation)
