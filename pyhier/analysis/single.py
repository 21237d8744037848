"""Each cluster fitted alone (section 5.3), and the weighted ratio of two sets of masses (eqs. 23, 24)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyhier.analysis import lattice
from pyhier.analysis.lenses import lenses_of, shear_only
from pyhier.analysis.preparation import clusters_for
from pyhier.analysis.relations import PUBLISHED, published_concentration
from pyhier.catalog import Catalog
from pyhier.config import Config
from pyhier.errors import InputError
from pyhier.inference.engine import cluster_table
from pyhier.inference.posterior import Posterior
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.marginal.cluster_posteriors import COLUMNS
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.peaks import find_peaks
from pyhier.population.gaussian import Gaussian
from pyhier.population.resolve import resolve_model

MASS_RANGE = (1e13, 1e16)  # Msun, the paper's
CONCENTRATION_RANGE = (1.0, 20.0)
DETECTION = 2.0  # a lower signal-to-noise is an upper limit
_THIN = 5.0  # above this signal-to-noise, the first lattice can miss a peak
_POINTS = 1500  # about as many as a cluster of free concentration takes
_KNOTS = 33  # in ln M, for a published relation


@dataclass(frozen=True, repr=False)
class SingleFits:
    """Each profile's posterior without a population or observables. ``fits["lnM_mean"]`` is a column.

    Attributes
    ----------
    columns
        Those of ``clusters.ecsv``, and ``signal_to_noise`` (the root of the gain in chi^2 over no lens),
        ``upper_limit``, ``error`` (of the integration, in sd) and ``trusted`` (whether that is small).
    concentration
        "free", or the published relation.
    mass_definition
        Of mass and concentration. The mass is the lensing mass.
    """

    columns: dict[str, np.ndarray]
    concentration: str
    notes: tuple[str, ...] = ()
    mass_definition: str = "200c"

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    @property
    def trusted(self) -> bool:
        return bool(self.columns["trusted"].all())

    def __repr__(self) -> str:
        return f"<SingleFits of {len(self['cluster_id']):,} clusters, concentration {self.concentration}>"


class MassRatio(NamedTuple):
    """The weighted geometric mean of a ratio of masses, its bootstrap sd, and the clusters in it."""

    value: float
    error: float
    clusters: int


def _ln_range(name: str, ends: tuple[float, float], lowest: float, highest: float) -> tuple[float, float]:
    if not lowest <= ends[0] < ends[1] <= highest:
        raise InputError(f"the {name} range must rise, and lie within {lowest:g} to {highest:g}")
    return float(np.log(ends[0])), float(np.log(ends[1]))


def _peaks(clusters: Clusters, box: lattice.Box) -> Haloes:
    """A halo for each cluster: at the peak of a thin likelihood, or else in the middle of the box."""
    ends = torch.tensor([box.ln_mass, box.ln_c or (0.0, 2.0)], dtype=torch.float64, device=clusters.device)
    middle = torch.stack(Haloes.of(*ends.mean(1))[:2])[:, None]
    peaks = middle.repeat(1, len(clusters))
    thin = (clusters.shear.signal_to_noise() > _THIN).nonzero()[:, 0]
    if len(thin):
        # A Gaussian as wide as the box, in the latent variables.
        loadings = torch.stack(Haloes.of(*(ends.diff()[:, 0] / 2).diag())[:2])
        wide = Gaussian.from_loadings(clusters.latents, middle, loadings[..., None])
        part = clusters.select(thin)
        prior = part.prior(wide)
        peaks[:, thin] = find_peaks(part, prior).within(prior).mean
    return Haloes(*peaks)


def _density(likelihood: ShearLikelihood, box: lattice.Box, table: Tensor | None) -> lattice.Density:
    """The shear's likelihood. Any ``table``, (knots, N), gives ln c across the box's range of mass."""

    def density(index: Tensor, haloes: Haloes) -> tuple[Tensor, Tensor]:
        if table is not None:
            position = (haloes.ln_mass - box.ln_mass[0]) / (box.ln_mass[1] - box.ln_mass[0]) * (_KNOTS - 1)
            cell = position.long().clamp(0, _KNOTS - 2)
            ln_c = table[cell, index].lerp(table[cell + 1, index], position - cell)
            haloes = Haloes.of(haloes.ln_mass, ln_c)
        return likelihood.select(index).log_prob(haloes), haloes.ln_c

    return density


@torch.no_grad()
def single_fits(
    source: Posterior | Catalog,
    concentration: str = "free",
    *,
    mass_range: tuple[float, float] = MASS_RANGE,
    concentration_range: tuple[float, float] = CONCENTRATION_RANGE,
    detection: float = DETECTION,
    config: Config | None = None,
) -> SingleFits:
    """Fit every profile alone, with priors flat in ln M and ln c, at its stated redshift.

    Parameters
    ----------
    source
        A fit, whose catalogue and lens model are used with its effects at their posterior means, or a
        catalogue. Clusters with no profile are left out.
    concentration
        "free", or a key of `PUBLISHED` to tie it to the mass.
    mass_range, concentration_range
        The ends of the priors on the mass, in Msun, and on a free concentration.
    detection
        The signal-to-noise below which a cluster is marked as an upper limit.
    config
        The lens model and device, in place of a fit's. An effect's free parameter is at its prior's peak.
    """
    if concentration != "free" and concentration not in PUBLISHED:
        raise InputError(f"unknown concentration {concentration!r}; choose free, {', '.join(PUBLISHED)}")
    whole = source.catalog if isinstance(source, Posterior) else source
    if isinstance(source, Posterior) and config is None:
        catalog, config = lenses_of(source)
    else:
        catalog, config = shear_only(whole, config or Config())
        config = resolve_model(catalog, config, with_redshift=True)
    definition = config.model.mass_definition
    free = _ln_range("concentration", concentration_range, 0.01, 1000) if concentration == "free" else None
    box = lattice.Box(_ln_range("mass", mass_range, 1e8, 1e17), free)
    clusters = clusters_for(catalog, config, False, _POINTS if free else 0)
    likelihood, table = clusters.shear, None
    if free is None:
        masses = np.exp(np.linspace(*box.ln_mass, _KNOTS))
        values = published_concentration(
            concentration, masses, catalog.z_lens[:, None], config.cosmology, definition
        )
        table = torch.tensor(np.log(values).T, device=likelihood.device)
    found = lattice.integrate(_density(likelihood, box, table), box, _peaks(clusters, box))
    rows, best, error = (field.cpu().numpy() for field in found)
    nothing = torch.zeros(len(catalog), dtype=torch.float64, device=likelihood.device)  # a halo of 1 Msun
    gain = 2 * (best - likelihood.log_prob(Haloes.of(nothing, nothing))[0, 0].cpu().numpy())
    strength = np.sqrt(gain.clip(min=0))
    extra = {"signal_to_noise": strength, "upper_limit": strength < detection, "error": error}
    named = {f"{definition} {name}": values for name, values in zip(COLUMNS, rows, strict=True)}
    columns = cluster_table(catalog.ids, named) | extra | {"trusted": error <= lattice.TOLERANCE}
    notes = ["Each lens is held at its stated redshift."] if catalog.z_lens_err.any() else []
    if bare := len(whole) - len(catalog):
        notes.append(f"Left out {bare:,} clusters that have no profile.")
    if isinstance(source, Posterior) and set(source.config.effects) - set(config.effects):
        notes.append("These are lensing masses, and the run's are halo masses.")
    mean, sd = columns["lnM_mean"], columns["lnM_sd"]
    if crowded := np.count_nonzero(box.ln_mass[1] - mean < 2 * sd):
        notes.append(f"{crowded:,} masses are within 2 sd of the prior's upper end, and depend on it.")
    return SingleFits(columns, concentration, tuple(notes), definition)


def _aligned(a: Mapping[str, np.ndarray], b: Mapping[str, np.ndarray]) -> tuple[dict, dict]:
    """The rows of the clusters that two tables share. One may lack some of the other's."""
    in_b, in_a = np.isin(a["cluster_id"], b["cluster_id"]), np.isin(b["cluster_id"], a["cluster_id"])
    a, b = ({name: np.asarray(x)[rows] for name, x in t.items()} for t, rows in ((a, in_b), (b, in_a)))
    if not (in_a.all() or in_b.all()) or not np.array_equal(a["cluster_id"], b["cluster_id"]):
        raise InputError("a ratio of masses needs the same clusters in the same order")
    return a, b


def mass_ratio(
    first: Posterior | SingleFits | Mapping[str, np.ndarray],
    second: Posterior | SingleFits | Mapping[str, np.ndarray],
    *,
    keep: ArrayLike | None = None,
    resamples: int = 1000,
    seed: int = 0,
) -> MassRatio:
    """<M1 / M2> of eq. 23, weighted by the inverse of the summed variances of ln M (eq. 24).

    Parameters
    ----------
    first, second
        Fits of the same clusters, or their columns ``cluster_id``, ``lnM_mean`` and ``lnM_sd``. One may
        lack some clusters, as single fits lack those with no profile.
    keep
        Flags for those of the shared clusters to use. By default, all but upper limits and untrusted rows.
    resamples, seed
        Of the bootstrap.
    """
    definitions = {fit.mass_definition for fit in (first, second) if not isinstance(fit, Mapping)}
    if len(definitions) > 1:
        raise InputError(
            f"a ratio of masses needs one mass definition, not {' and '.join(sorted(definitions))}"
        )
    tables = (
        fit.clusters if isinstance(fit, Posterior) else fit.columns if isinstance(fit, SingleFits) else fit
        for fit in (first, second)
    )
    a, b = _aligned(*tables)
    use = np.ones(len(a["cluster_id"]), bool)
    for table in (a, b):
        use &= ~np.asarray(table.get("upper_limit", False)) & table.get("trusted", True)
    use = use if keep is None else np.asarray(keep, bool)
    if (count := int(use.sum())) < 2:
        raise InputError(f"a ratio of masses needs at least 2 detected clusters, and there are {count}")
    weight = 1 / (a["lnM_sd"] ** 2 + b["lnM_sd"] ** 2)[use]
    terms = np.stack([weight * (a["lnM_mean"] - b["lnM_mean"])[use], weight], 1)
    rng = np.random.default_rng(seed)
    sums = np.array(
        [np.bincount(rng.integers(count, size=count), minlength=count) @ terms for _ in range(resamples)]
    )
    value = np.exp(terms[:, 0].sum() / weight.sum())
    return MassRatio(float(value), float(np.exp(sums[:, 0] / sums[:, 1]).std(ddof=1)), count)
