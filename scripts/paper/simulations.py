"""Section 4: the toy study, and a snapshot that stands in for cosmo-OWLS."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

import pyhier
from paper.output import Output
from pyhier.lensing.literature import colossus_cosmology, published_concentration
from pyhier.lensing.nfw import nfw_shear
from pyhier.simulation.presets import PRESETS

NOISE_LEVELS, SIZES = (0.1, 0.3, 1.0), (38, 200)
COUNT, REDSHIFT, SOURCE_DENSITY, SHAPE_NOISE = 632, 0.25, 5.0, 0.28
# The paper does not give these.
LOWEST_MASS, SOURCE_REDSHIFT, CONCENTRATION_SCATTER = 5e13, 1.0, 0.3
LN_M, LN_C = r"$\ln(M_\mathrm{200c}/\mathrm{M}_\odot)$", r"$\ln c_\mathrm{200c}$"


def _ellipse(axes: Axes, mean: np.ndarray, covariance: np.ndarray, colour: str) -> None:
    """The 95% region of ln M and ln c."""
    angle = np.linspace(0, 2 * np.pi, 200)
    circle = stats.chi(2).ppf(0.95) * np.array([np.cos(angle), np.sin(angle)])
    axes.plot(*(mean[:2, None] + np.linalg.cholesky(covariance[:2, :2]) @ circle), color=colour, linewidth=1)


def _truth_and_fit(axes: Axes, fit: pyhier.Posterior, truth: dict[str, np.ndarray]) -> None:
    axes.plot(truth["lnM"], truth["lnc"], "+", color="C3", markersize=4, markeredgewidth=0.6, label="true")
    axes.plot(fit.clusters["lnM_mean"], fit.clusters["lnc_mean"], "k.", markersize=3, label="fitted")
    _ellipse(axes, *(draws.mean(0) for draws in fit.population()), "k")
    axes.set(xlabel=LN_M, ylabel=LN_C)
    axes.legend(frameon=False)


def _control(repeats: int, output: Output) -> list:
    """The noisiest large case, with each cluster given another's error bars, which say nothing of it."""
    errors, widths = [], []
    for seed in range(repeats):
        mock, rng = (
            pyhier.simulate("toy", SIZES[-1], seed=seed, fractional_error=1e-6),
            np.random.default_rng(seed),
        )
        shear = mock.columns["gt"]
        error = NOISE_LEVELS[-1] * rng.permutation(np.abs(shear).reshape(SIZES[-1], -1)).ravel()
        fit = output.checked(
            pyhier.fit(mock.columns | {"gt": rng.normal(shear, error), "gt_err": error}, ess=1000)
        )
        errors.append([fit.parameters[f"mu_{x}"].mean - mock.clusters[x].mean() for x in ("lnM", "lnc")])
        widths.append([fit.parameters[f"mu_{x}"].sd for x in ("lnM", "lnc")])
    cells = zip(np.mean(errors, 0), stats.sem(errors), np.mean(widths, 0), strict=True)
    numbers = [
        text for mean, error, width in cells for text in (f"{mean:+.3f} ± {error:.3f}", f"{width:.3f}")
    ]
    return [SIZES[-1], f"{NOISE_LEVELS[-1]:.0%}, shuffled", *numbers]


def toy_study(repeats: int, output: Output) -> None:
    """Errors are measured from the mean of each mock's own clusters, which takes out sample variance."""
    toy, names = PRESETS["toy"], ("lnM", "lnc", "ln1pz")
    biases, populations = (Figure((width, 3.4), layout="constrained") for width in (9, 7.5))
    bias_axes, rows = biases.subplots(1, 3), []
    for size, axes in zip(SIZES, populations.subplots(1, 2, sharex=True, sharey=True), strict=True):
        errors, widths = np.zeros((2, len(NOISE_LEVELS), repeats, len(names)))
        for level, seed in np.ndindex(errors.shape[:2]):
            mock = pyhier.simulate("toy", size, seed=seed, fractional_error=NOISE_LEVELS[level])
            fit = output.checked(pyhier.fit(mock.catalog, ess=1000))
            errors[level, seed] = [fit.parameters[f"mu_{x}"].mean - mock.clusters[x].mean() for x in names]
            widths[level, seed] = [fit.parameters[f"mu_{x}"].sd for x in names]
            if level == seed == 0:
                _truth_and_fit(axes, fit, mock.clusters)
                _ellipse(axes, np.array(toy.mu), toy.correlation * np.outer(toy.tau, toy.tau), "C3")
                axes.set_title(f"{size} clusters, {NOISE_LEVELS[0]:.0%} errors")
        mean, error, width = errors.mean(1), stats.sem(errors, axis=1), widths.mean(1)
        for level, noise in enumerate(NOISE_LEVELS):
            cells = [
                (f"{mean[level, i]:+.3f} ± {error[level, i]:.3f}", f"{width[level, i]:.3f}") for i in (0, 1)
            ]
            rows.append([size, f"{noise:.0%}", *cells[0], *cells[1]])
        for i, panel in enumerate(bias_axes):
            panel.errorbar(
                NOISE_LEVELS, mean[:, i], error[:, i], marker="o", capsize=2, label=f"{size} clusters"
            )
            panel.axhline(0, color="0.7", linewidth=0.6, zorder=0)
            panel.set(xlabel="fractional error of the shear", ylabel=f"bias of the mean of {names[i]}")
    rows.append(_control(repeats, output))
    bias_axes[0].legend(frameon=False)
    header = (
        "clusters",
        "shear error",
        "bias of mu lnM",
        "its posterior sd",
        "bias of mu lnc",
        "its posterior sd",
    )
    output.table(f"The toy study (section 4), {repeats} mocks a row", header, rows)
    output.figure("2-toy-bias", biases)
    output.figure("3-toy-populations", populations)


def _haloes(rng: np.random.Generator, cosmology: pyhier.Cosmology) -> tuple[np.ndarray, np.ndarray]:
    """Masses from the mass function of Tinker et al. 2008, and c about Diemer & Kravtsov 2015."""
    from colossus.lss.mass_function import massFunction

    grid = np.geomspace(LOWEST_MASS, 5e15, 400)
    with colossus_cosmology(cosmology):
        density = massFunction(grid * cosmology.h, REDSHIFT, mdef="200c", model="tinker08", q_out="dndlnM")
    below = np.r_[0, np.cumsum(density[1:] + density[:-1])]
    mass = np.exp(np.interp(rng.random(COUNT) * below[-1], below, np.log(grid)))
    median = published_concentration("diemer15", mass, REDSHIFT, cosmology)
    return mass, median * rng.lognormal(0, CONCENTRATION_SCATTER, COUNT)


def snapshot(output: Output) -> None:
    rng, cosmology = np.random.default_rng(0), pyhier.Cosmology()
    mass, concentration = _haloes(rng, cosmology)
    edges = np.geomspace(0.15, 3.0, 9)
    radius = np.sqrt(edges[1:] * edges[:-1])
    critical = cosmology.critical_surface_density(REDSHIFT, cosmology.beta(REDSHIFT, SOURCE_REDSHIFT))
    arguments = radius, mass[:, None], concentration[:, None], cosmology.critical_density(REDSHIFT), critical
    shear = nfw_shear(*map(torch.tensor, arguments))[2].numpy()
    arcmin = np.degrees(edges / cosmology.angular_diameter_distance(REDSHIFT)) * 60
    error = SHAPE_NOISE / np.sqrt(SOURCE_DENSITY * np.pi * np.diff(arcmin**2))
    columns = {
        "cluster_id": np.array([f"halo{i:03}" for i in range(COUNT)])[:, None],
        "z_lens": REDSHIFT,
        "z_source": SOURCE_REDSHIFT,
        "radius_mpc": radius,
        "gt": rng.normal(shear, error),
        "gt_err": error,
    }
    fit = output.checked(
        pyhier.fit({name: np.broadcast_to(x, shear.shape).ravel() for name, x in columns.items()})
    )
    truth = {"lnM": np.log(mass), "lnc": np.log(concentration)}
    true = {
        f"{kind}_{name}": f(x) for kind, f in (("mu", np.mean), ("tau", np.std)) for name, x in truth.items()
    }
    true["rho_lnM_lnc"] = np.corrcoef(*truth.values())[0, 1]
    rows = [
        [name, f"{true[name]:.3f}", f"{p.mean:.3f} ± {p.sd:.3f}", f"{(p.mean - true[name]) / p.sd:+.1f}"]
        for name, p in fit.parameters.items()
    ]
    title = f"{COUNT} NFW haloes at z = {REDSHIFT}: a stand-in for cosmo-OWLS"
    output.table(title, ("", "the haloes' own", "pyhier", "difference, sd"), rows)
    output.say(f"The skewness of the true ln M is {stats.skew(truth['lnM']):.2f}.")

    figure = Figure((8, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    _truth_and_fit(left, fit, truth)
    bins = np.linspace(30, 35, 41)
    right.hist(truth["lnM"], bins, histtype="step", color="C3", label="true")
    right.hist(fit.clusters["lnM_mean"], bins, histtype="step", color="k", label="fitted means")
    population = stats.norm(fit.parameters["mu_lnM"].mean, fit.parameters["tau_lnM"].mean)
    right.plot(bins, COUNT * (bins[1] - bins[0]) * population.pdf(bins), label="fitted population")
    right.set(xlabel=LN_M, ylabel="clusters")
    right.legend(frameon=False)
    figure.suptitle(title)
    output.figure("4-snapshot", figure)
