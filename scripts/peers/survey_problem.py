"""The catalogue of a richness-selected survey, and the tables that `survey_density` reads.

Masses are M200c in Msun and lengths are in proper Mpc. A mass enters as m = ln(M / PIVOT_MASS), which
float32 resolves far better than ln M. All clusters must have the same annuli and one source redshift each.
"""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from numpy.polynomial import chebyshev, legendre, polynomial

from .nfw import surface_densities

PIVOT_MASS, PIVOT_REDSHIFT = 2e14, 0.5
THRESHOLD = 20.0  # on the measured richness

MASS_RANGE = np.log(np.array([1e12, 1e16]) / PIVOT_MASS)
MASS_DEGREE = 8  # of the polynomial for ln dn/dlnM
MASS_NODES = np.linspace(*MASS_RANGE, 128)  # of the selection's integral
REDSHIFT_NODES, ERROR_NODES = 8, 4  # at which that integral is done

LN_OFFSETS = np.linspace(np.log(0.06), np.log(2.0), 12)
LN_SCALE_RADIUS_RANGE = np.log([0.01, 4.0])
SCALE_RADIUS_TERMS = 14
FLATTENING_RADIUS = 0.5  # the tables hold profiles times 1 + (r_s / this)^2, which varies far less
RINGS, AZIMUTHS = 8, 48


class Survey(NamedTuple):
    """N clusters with B annuli. D offsets are tabulated, of which the first is zero."""

    ln1pz: np.ndarray  # (N,), less that at the pivot
    ln_richness: np.ndarray  # (N,)
    richness_error: np.ndarray  # (N,), of the logarithm
    mass_function: np.ndarray  # (MASS_DEGREE + 1, N): ln dn/dlnM, as a polynomial in the unit interval's m

    # The sum over clusters of ln P(selected) is a weighted sum over G nodes in redshift and error.
    node_ln1pz: np.ndarray  # (G,)
    node_error: np.ndarray  # (G,)
    node_weight: np.ndarray  # (G,)
    node_abundance: np.ndarray  # (G, MASS_NODES): dn/dlnM

    ln_r200: np.ndarray  # (N,), at the pivot mass
    strength: np.ndarray  # (N,): M / (2 pi Sigma_cr) at the pivot mass
    shear: np.ndarray  # (B, N)
    inverse_error: np.ndarray  # (B, N)
    inverse_radius: np.ndarray  # (B,): the mean of 1 / R over each annulus
    profiles: np.ndarray  # (B, 2, D, SCALE_RADIUS_TERMS): Sigma and DeltaSigma, as Chebyshev series


def to_unit_interval(value, limits):
    """The linear map that takes `limits` to -1 and 1."""
    low, high = limits
    return (2 * value - float(low + high)) / float(high - low)


def _from_unit_interval(t, limits):
    low, high = limits
    return (low + high + t * (high - low)) / 2


def _interpolation(values, count):
    """Chebyshev nodes that span `values`, and the matrix that interpolates from them, (values, count)."""
    limits, t = (values.min() - 1e-3, values.max() + 1e-3), chebyshev.chebpts1(count)
    basis = chebyshev.chebvander(to_unit_interval(values, limits), count - 1)
    return _from_unit_interval(t, limits), basis @ np.linalg.inv(chebyshev.chebvander(t, count - 1))


def _ln_abundance(redshifts):
    """Tinker et al. 2008's ln dn/dlnM, (redshifts, MASS_NODES), less its value at the pivot mass."""
    from colossus.cosmology import cosmology
    from colossus.lss.mass_function import massFunction

    cosmology.setCosmology(
        "survey", flat=True, H0=70, Om0=0.28, Ob0=0.04525, sigma8=0.82, ns=0.965,
        relspecies=False, persistence="",
    )  # fmt: skip
    masses = 0.7 * PIVOT_MASS * np.exp(np.r_[0, MASS_NODES])  # in Msun / h
    table = np.log(
        [massFunction(masses, z, mdef="200c", model="tinker08", q_out="dndlnM") for z in redshifts]
    )
    return table[:, 1:] - table[:, :1]


def _abundance_tables(z, richness_error):
    """The fields of a `Survey` for the mass function and the selection."""
    ln1pz, from_redshifts = _interpolation(np.log1p(z), REDSHIFT_NODES)
    errors, from_errors = _interpolation(richness_error, ERROR_NODES)
    ln_abundance = _ln_abundance(np.expm1(ln1pz))
    coefficients = polynomial.polyfit(to_unit_interval(MASS_NODES, MASS_RANGE), ln_abundance.T, MASS_DEGREE)
    return {
        "mass_function": coefficients @ from_redshifts.T,
        "node_ln1pz": np.repeat(ln1pz - np.log1p(PIVOT_REDSHIFT), ERROR_NODES),
        "node_error": np.tile(errors, REDSHIFT_NODES),
        "node_weight": (from_redshifts.T @ from_errors).ravel(),
        "node_abundance": np.repeat(np.exp(ln_abundance), ERROR_NODES, axis=0),
    }


def _profile_table(inner, outer):
    """`Survey.profiles`: means over annuli, for a halo with M / (2 pi (ln(1+c) - c/(1+c))) = 1."""
    nodes, weights = legendre.leggauss(RINGS)
    radius = _from_unit_interval(nodes, (inner[:, None], outer[:, None]))
    ring_weights = weights * radius / (weights * radius).sum(1, keepdims=True)
    nodes, weights = legendre.leggauss(AZIMUTHS)
    azimuth = np.pi * ((nodes + 1) / 2) ** 2  # crowded where the ring passes the halo
    azimuth_weights = weights * (nodes + 1) / 2

    # From the halo to each point, (offsets, annuli, rings, azimuths).
    offset = np.r_[0, np.exp(LN_OFFSETS)][:, None, None, None]
    outward, sideways = radius[..., None] - offset * np.cos(azimuth), offset * np.sin(azimuth)
    square = outward**2 + sideways**2
    tangential_part = (outward**2 - sideways**2) / square

    t = chebyshev.chebpts1(SCALE_RADIUS_TERMS)
    r_s = np.exp(_from_unit_interval(t, LN_SCALE_RADIUS_RANGE))
    ln_x = np.add.outer(-np.log(r_s), np.log(square) / 2)
    local, mean = map(np.asarray, jax.jit(surface_densities)(ln_x))
    around_rings = np.stack([local, (mean - local) * tangential_part]) @ azimuth_weights
    over_annuli = (around_rings * ring_weights).sum(-1)  # (2, scale radii, offsets, annuli)
    flattened = over_annuli.transpose(3, 0, 2, 1) * (r_s**-2 + FLATTENING_RADIUS**-2)
    return flattened @ np.linalg.inv(chebyshev.chebvander(t, SCALE_RADIUS_TERMS - 1)).T


def _read_columns(path: Path) -> dict[str, np.ndarray]:
    """Each numeric column as (bins, clusters)."""
    from pyarrow import csv, parquet

    table = parquet.read_table(path) if path.suffix == ".parquet" else csv.read_csv(path)
    table = table.sort_by([("cluster_id", "ascending"), ("radius_min_mpc", "ascending")])
    clusters, bins = len(table["cluster_id"].unique()), len(table["radius_min_mpc"].unique())
    if clusters * bins != len(table):
        raise SystemExit(f"{path}: every cluster must have the same annuli")
    names = (
        "z_lens",
        "z_source",
        "radius_min_mpc",
        "radius_max_mpc",
        "gt",
        "gt_err",
        "richness",
        "richness_err",
    )
    return {name: table[name].to_numpy().reshape(clusters, bins).T for name in names}


def read_survey(path: Path) -> Survey:
    """Read a Parquet or CSV catalogue."""
    from astropy import constants
    from astropy.cosmology import FlatLambdaCDM

    columns = _read_columns(path)
    z, richness = columns["z_lens"][0], columns["richness"][0]
    richness_error = columns["richness_err"][0] / richness
    inner, outer = columns["radius_min_mpc"][:, 0], columns["radius_max_mpc"][:, 0]

    cosmology = FlatLambdaCDM(H0=70, Om0=0.28)
    to_lens = cosmology.comoving_distance(z).to_value("Mpc")
    to_source = cosmology.comoving_distance(columns["z_source"][0]).to_value("Mpc")
    lensing_constant = (constants.c**2 / (4 * np.pi * constants.G)).to_value("Msun/Mpc")
    inverse_sigma_cr = to_lens / (1 + z) * np.maximum(1 - to_lens / to_source, 0) / lensing_constant
    critical_density = cosmology.critical_density(z).to_value("Msun/Mpc3")

    survey = Survey(
        ln1pz=np.log1p(z) - np.log1p(PIVOT_REDSHIFT),
        ln_richness=np.log(richness),
        richness_error=richness_error,
        ln_r200=np.log(PIVOT_MASS / (800 * np.pi / 3 * critical_density)) / 3,
        strength=PIVOT_MASS / (2 * np.pi) * inverse_sigma_cr,
        shear=columns["gt"],
        inverse_error=1 / columns["gt_err"],
        inverse_radius=2 / (inner + outer),
        profiles=_profile_table(inner, outer),
        **_abundance_tables(z, richness_error),
    )
    return Survey(*(np.ascontiguousarray(array, np.float32) for array in survey))
