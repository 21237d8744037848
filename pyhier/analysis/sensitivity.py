"""How far the posterior moves under other priors (section 6.1).

A new prior reweights the stored draws by its ratio to the old one, at no cost in lensing. Where the
Pareto k of those weights or their effective number says that the draws cannot stand for the new
posterior, the catalogue is fitted again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from pyhier.analysis.preparation import on_this_machine
from pyhier.analysis.prior_changes import Change, changed, log_prior, standard_changes
from pyhier.catalog import Catalog
from pyhier.config import Config, load_config
from pyhier.errors import InputError
from pyhier.inference.engine import infer
from pyhier.inference.posterior import Posterior
from pyhier.inference.weights import smooth

PARETO_K_LIMIT = 0.5  # stricter than a fit's, since these draws cannot be added to
_FEWEST_DRAWS = 500  # effective ones, or half those of the run if that is less
_MIXED_SHIFTS = (
    "An earlier release fitted this run, with other priors on its relations. A refit has today's, so its "
    "shifts are not those of the named change alone, and it is not trusted. Fit the run again first."
)


class Variant(NamedTuple):
    """The posterior under one change of prior. ``shift`` is in the run's own posterior sd."""

    change: dict[str, float]
    method: str  # "reweighted" or "refitted"
    pareto_k: float  # of the reweighting, whether it was used or not
    ess: float
    trusted: bool
    mean: dict[str, float]
    sd: dict[str, float]
    shift: dict[str, float]

    @property
    def label(self) -> str:
        return ",".join(f"{key}={value:g}" for key, value in self.change.items())


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """One `Variant` for each change of prior, and ``notes`` on how to read them."""

    variants: tuple[Variant, ...]
    notes: tuple[str, ...] = ()

    @property
    def trusted(self) -> bool:
        return all(variant.trusted for variant in self.variants)

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """A table with a row for each change: ``prior``, how it was computed, and every parameter."""
        columns = {"prior": np.array([variant.label for variant in self.variants])}
        for field in ("method", "pareto_k", "ess", "trusted"):
            columns[field] = np.array([getattr(variant, field) for variant in self.variants])
        for name in self.variants[0].mean:
            for field in ("mean", "sd", "shift"):
                columns[f"{name}_{field}"] = np.array([getattr(v, field)[name] for v in self.variants])
        return columns

    def text(self) -> str:
        """For each change, the parameter that it moves most."""
        width = max(len(variant.label) for variant in self.variants) + 2
        wide = max(16, *(len(name) + 2 for name in self.variants[0].mean))
        lines = [
            f"{'prior':{width}}{'method':12}{'k':>6}{'ESS':>8}  {'moves most':{wide}}{'to':>20}{'by, sd':>8}"
        ]
        for variant in self.variants:
            name = max(variant.shift, key=lambda name: abs(variant.shift[name]))
            lines.append(
                f"{variant.label:{width}}{variant.method:12}{variant.pareto_k:6.2f}{variant.ess:8.0f}"
                f"  {name:{wide}}{variant.mean[name]:10.4f} +- {variant.sd[name]:6.4f}"
                f"{variant.shift[name]:+8.2f}{'' if variant.trusted else '  NOT TRUSTED'}"
            )
        return "\n".join([*lines, *self.notes])

    __repr__ = text


def for_refit(config: Config) -> Config:
    """The config for another fit: on this machine, by the default method, and with a bounded ESS."""
    return load_config(on_this_machine(config), ess=min(config.ess, 4000), method="svi", latents="integrated")


def refit(posterior: Posterior, config: Config, catalog: Catalog | None = None) -> Posterior:
    """A fit of the run's catalogue, or of a part of it, under another resolved config."""
    return infer(
        catalog or posterior.catalog, for_refit(config), with_redshift="ln1pz" in posterior.components
    )


def _variant(posterior: Posterior, change: Change, config: Config, log_ratio: np.ndarray) -> Variant:
    base, weights = posterior.parameters, smooth(torch.tensor(log_ratio))
    stored = min(parameter.ess for parameter in base.values())
    ess = stored * weights.ess / len(log_ratio)
    if weights.pareto_k <= PARETO_K_LIMIT and ess >= min(_FEWEST_DRAWS, stored / 2):
        draws = torch.tensor(np.stack([posterior.draws[name].ravel() for name in base], 1))
        means, sds, _ = weights.moments(draws)
        mean, sd = (dict(zip(base, values.tolist(), strict=True)) for values in (means, sds))
        method, trusted = "reweighted", posterior.trusted
    else:
        fit = refit(posterior, config)
        mean, sd = (
            {name: getattr(p, field) for name, p in fit.parameters.items()} for field in ("mean", "sd")
        )
        method, ess = "refitted", min(p.ess for p in fit.parameters.values())
        trusted = fit.trusted and not posterior.earlier_priors
    shift = {name: (mean[name] - p.mean) / max(p.sd, 1e-9) for name, p in base.items()}
    return Variant(dict(change), method, weights.pareto_k, ess, trusted, mean, sd, shift)


def prior_sensitivity(posterior: Posterior, changes: Sequence[Change] | Change | None = None) -> Sensitivity:
    """The population's posterior under each of several changes of prior.

    Parameters
    ----------
    changes
        Each maps keys to new values: ``{"lnM.mu_mean": 30, "observables.T.scatter.mean": 0.2}``. A key is one
        of ``[priors]``, or the mean or sd of any other prior, such as ``concentration.mass_slope.sd`` or
        ``effects.boost.amplitude.mean``. By default, the paper's shifts of the means, other rates of the
        scatters, flat LKJ priors and wider mass slopes.
    """
    changes = [changes] if isinstance(changes, Mapping) else changes or standard_changes(posterior)
    if not changes:
        advice = "An earlier release fitted it; fit it again" if posterior.earlier_priors else "Name one"
        raise InputError(f"none of the standard changes of prior applies to this run. {advice}")
    configs = [changed(posterior, change) for change in changes]  # all are checked before any long work
    before = log_prior(posterior, posterior.config)
    variants = tuple(
        _variant(posterior, change, config, log_prior(posterior, config) - before)
        for change, config in zip(changes, configs, strict=True)
    )
    mixed = posterior.earlier_priors and any(variant.method == "refitted" for variant in variants)
    return Sensitivity(variants, (_MIXED_SHIFTS,) if mixed else ())
