"""The usual way to stack: average the profiles, and fit one halo to the average."""

from dataclasses import replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from pyhier.analysis.preparation import pad_bins
from pyhier.analysis.single import SingleFits, single_fits
from pyhier.catalog import Catalog
from pyhier.catalog.profiles import Profiles
from pyhier.config import Config
from pyhier.errors import InputError
from pyhier.lensing.cosmology import Cosmology
from pyhier.likelihood.bins import with_noise
from pyhier.likelihood.effects import effects_from
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.shear import ShearLikelihood
from pyhier.runtime.chunks import in_chunks

# So wide that a stack's fit does not feel them.
_MASS_RANGE, _CONCENTRATION_RANGE = (1e10, 1e17), (0.1, 100.0)
_ROUNDS = 3  # of finding the effects' imprint at the halo that was last fitted
_OFFSETS = 2**14  # drawn for all clusters together


def _covariances(whitening: np.ndarray, used: np.ndarray) -> np.ndarray:
    """The shear's covariances, (N, B, B), with ones on the diagonal of the padding."""
    return np.linalg.inv(whitening.mT @ whitening + ~used[:, None] * np.eye(used.shape[1]))


def _stacked(data: Profiles, used: np.ndarray, cosmology: Cosmology, bins: int | None) -> Catalog:
    count = used.shape[1] if bins is None else bins
    if not 1 <= count <= 1000:
        raise InputError("a stack has from 1 to 1000 bins")
    covariance = _covariances(data.whitening, used) if data.whitening.ndim == 3 else None
    precision = data.whitening**2 if covariance is None else used / np.einsum("nii->ni", covariance)
    inverse_critical = data.beta.clip(min=0) / cosmology.critical_surface_density(data.z_lens)[:, None]
    weight, ln_radius = precision * inverse_critical**2, np.log(data.radius_mpc)
    edges = np.linspace(ln_radius.min(), ln_radius.max(), count + 1)
    cell = np.digitize(ln_radius, edges[1:-1])

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(cell.ravel(), values.ravel(), count)

    filled = total(weight) > 0
    sums = np.where(filled, total(weight), 1)

    def mean(values: np.ndarray) -> np.ndarray:
        return (total(weight * values) / sums)[None, filled]

    z = np.array([np.average(data.z_lens, weights=weight.sum(1))])
    effective = total(weight * inverse_critical) / sums
    # Each measurement's part in the stacked DeltaSigma, expressed as a shear for the mean geometry.
    part = precision * inverse_critical * (effective / sums)[cell]
    if covariance is None:
        stacked = np.diag(effective**2 / sums)
    else:
        spread = np.tile(cell[:, :, None] * count, cell.shape[1]) + cell[:, None]
        terms = part[:, :, None] * covariance * part[:, None]
        stacked = np.bincount(spread.ravel(), terms.ravel(), count**2).reshape(count, count)
    stacked, beta = (
        stacked[filled][:, filled],
        effective[None, filled] * cosmology.critical_surface_density(z),
    )
    return Catalog(
        ids=np.array(["stack"]),
        z_lens=z,
        z_lens_err=np.zeros(1),
        radius=np.exp(mean(ln_radius)),
        radius_unit="Mpc",
        signal=total(part * data.shear)[None, filled],
        error=np.sqrt(stacked.diagonal())[None],
        covariance=None if covariance is None else stacked[None],
        beta=beta,
        beta2=beta**2 * mean(inverse_critical * data.kappa_ratio) / effective[filled],
    )


def stack_profiles(catalog: Catalog, cosmology: Cosmology | None = None, bins: int | None = None) -> Catalog:
    """The inverse-variance mean of DeltaSigma in logarithmic bins of proper radius.

    Parameters
    ----------
    bins
        By default, as many as the longest profile has. Empty ones are dropped.

    Returns
    -------
    Catalog
        One cluster at the weighted mean redshift, with each bin at its weighted geometric mean radius.
    """
    cosmology, catalog = cosmology or Cosmology(), catalog.select(catalog.has_profile)
    return _stacked(catalog.profiles(cosmology), catalog.used, cosmology, bins)


@torch.no_grad()
def _mean_shear(catalog: Catalog, config: Config, halo: SingleFits) -> np.ndarray:
    """The shear, (N, B), that each cluster would show if it were this halo, over the prior of any offset."""
    blind = replace(catalog, error=1e6 * catalog.error, covariance=None)  # so that the data choose no offset
    likelihood = ShearLikelihood.from_catalog(blind, config)
    size, width = catalog.radius.shape
    count = min(max(_OFFSETS // size, 8), 512) if likelihood.unknown_offsets else 1
    quantile = torch.tensor((np.arange(count)[:, None] + np.random.default_rng(0).random(size)) / count)
    one = Haloes.of(torch.tensor(halo["lnM_mean"]), torch.tensor(halo["lnc_mean"]))
    copies = one._replace(ln_mass=one.ln_mass.expand(count, 1, 1))  # one block, with one scale radius

    def work(rows: slice) -> Tensor:
        shear = likelihood.select(rows).predict(copies, quantile[:, None, rows])
        return pad_bins(shear.mean((1, 2)), width).T

    cost = count * width * likelihood.offset_count
    return in_chunks(work, size, cost, likelihood.device).numpy()


def fit_stack(catalog: Catalog, config: Config, bins: int | None) -> tuple[Catalog, SingleFits]:
    """The stacked profile and its fit, for the catalogue and config of `lenses_of`.

    The clusters differ in their calibration, offsets and annuli, so the stack is divided by the mean
    imprint of those: the stack of the whole lens model over that of a bare halo.
    """
    model = msgspec.structs.replace(config.model, average_bins=False)
    bare = msgspec.structs.replace(config, model=model, effects={})
    data = with_noise(catalog, config.cosmology, effects_from(config.effects))

    def stacked(shear: np.ndarray) -> Catalog:
        return _stacked(data._replace(shear=shear), catalog.used, config.cosmology, bins)

    def fitted(profile: Catalog) -> SingleFits:
        return single_fits(
            profile, mass_range=_MASS_RANGE, concentration_range=_CONCENTRATION_RANGE, config=bare
        )

    profile = measured = stacked(data.shear)
    halo = fitted(profile)
    plain = not config.effects and data.offset_mpc is None and data.edges_mpc is None
    for _ in range(0 if plain else _ROUNDS):
        pairs = (replace(catalog, offset=None), bare), (catalog, config)
        without, seen = (stacked(_mean_shear(*pair, halo)).signal for pair in pairs)
        factor = without / seen
        covariance = None if measured.covariance is None else measured.covariance * np.outer(factor, factor)
        signal, error = measured.signal * factor, measured.error * np.abs(factor)
        profile = replace(measured, signal=signal, error=error, covariance=covariance)
        halo = fitted(profile)
    return profile, halo
