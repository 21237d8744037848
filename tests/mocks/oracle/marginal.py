"""The likelihood of a population, however far it lies from the data, with each cluster integrated out.

In the standard normals u and v of the population at the cluster's redshift, a cluster's integral is

    I = Int exp(-(chi^2 + u^2 + v^2) / 2) du dv / (2 pi).

Its mass may lie under the population, at the likelihood's peak, between them, or on a thin ridge beside a
critical curve. So nothing here looks for a peak. One square holds every point that could matter. It is cut
into cells, each with an even grid of 5 x 5 nodes, and a cell is halved for as long as its error could matter:

- If its nodes are close enough that no peak can hide between them, its error is the change from using only
  every other node.
- If not, its error is all that it could hold: its area times a ceiling on the integrand.
"""

import numpy as np
from scipy import stats

from .population import at_redshift
from .profiles import held

NODES = np.linspace(-0.5, 0.5, 5)  # in units of a cell's width
BOOLE = np.array([7, 32, 12, 32, 7]) / 90
SIMPSON = np.array([1, 0, 4, 0, 1]) / 6  # on every other node
LONGEST_STEP = 1.0  # between nodes that resolve the integrand, in sd of the data and the population together
LENS_STEP = 0.5  # in ln M and ln c. Over so short a step, each bin's shear is close to monotonic
MARGIN = 30.0  # outside the square, the integrand is below e^-MARGIN of its value at the centre
MOST_CELLS = 300_000
CELLS_AT_ONCE = 500  # so that the arrays stay in the processor's cache


def _squared_steps(values):
    """Between neighbours along u and along v, (2, 4, 5, cells), from values at the nodes, (5, 5, cells)."""
    return np.stack([np.diff(values, axis=0), np.diff(values, axis=1).swapaxes(0, 1)]) ** 2


def _least_square(residual, outside, spans_curve):
    """The least that a bin's squared residual can be within each cell.

    With rising mass g rises from 0 to +infinity, at the critical curve, and returns from -infinity. The
    residual passes through 0 if it changes sign on one side of that curve. If the cell spans the curve, it
    does so if it is negative at a node outside, or positive at one inside.
    """
    changes_sign = (residual.min((0, 1)) < 0) & (residual.max((0, 1)) > 0)
    on_the_way = ((residual < 0) == outside).any((0, 1))
    reaches_zero = np.where(spans_curve, on_the_way, changes_sign)
    return np.where(reaches_zero, 0, np.abs(residual).min((0, 1)) ** 2)


def _measure(profiles, population, cluster, centre, width):
    """For each cell: ln of its integral, ln of its error, and the axis along which to halve it.

    `cluster` is (cells,), and `centre` and `width` are (cells, 2), in u and v.
    """
    u = centre[:, 0] + width[:, 0] * NODES[:, None, None]
    v = centre[:, 1] + width[:, 1] * NODES[None, :, None]
    ln_mass, ln_c = held(*np.broadcast_arrays(*population.pick(cluster).point(u, v)))
    chi2, least_chi2, data_steps, holds_pole = 0, 0, 0, False
    for residual, outside in profiles.residuals(cluster, ln_mass, ln_c):
        spans_curve = outside.any((0, 1)) & ~outside.all((0, 1))
        holds_pole |= spans_curve
        chi2 += residual**2
        least_chi2 += _least_square(residual, outside, spans_curve)
        data_steps += _squared_steps(residual)

    # The longest step along each axis, squared, as a share of the longest that resolves the integrand.
    lens_step = (_squared_steps(ln_mass) + _squared_steps(ln_c)).max((1, 2)) / LENS_STEP**2
    step = (data_steps.max((1, 2)) + (width.T / 4) ** 2) / LONGEST_STEP**2
    step = np.maximum(step, lens_step)
    resolved = step.max(0) <= 1

    # The ceiling. Where the nodes are too far apart to say more, chi^2 is only known to be positive.
    coarse = lens_step.max(0) > 1
    least_chi2 = np.where(coarse, 0, least_chi2)
    nearest = np.maximum(np.abs(centre) - width / 2, 0)
    ceiling = -0.5 * (least_chi2 + (nearest**2).sum(1))

    log_integrand = -0.5 * (chi2 + u**2 + v**2)
    top = log_integrand.max((0, 1))
    integrand = np.exp(log_integrand - top)
    along_u, along_v = np.einsum("ijn,j->in", integrand, BOOLE), np.einsum("ijn,i->jn", integrand, BOOLE)
    mean = BOOLE @ along_u
    change = np.abs(np.stack([SIMPSON @ along_u, SIMPSON @ along_v]) - mean)

    ln_area = np.log(width.prod(1) / (2 * np.pi))
    ln_error = np.where(resolved, top + np.log(change.sum(0) + 1e-300), ceiling)
    # Beside a pole of g, the residuals' steps say only how near a node happens to be to it.
    longest = np.where(coarse | holds_pole, lens_step, step).argmax(0)
    axis = np.where(resolved, change.argmax(0), longest)
    return ln_area + top + np.log(mean), ln_area + ln_error, axis


def _cells(profiles, population, cluster, centre, width):
    """A table of measured cells."""
    batches = (slice(start, start + CELLS_AT_ONCE) for start in range(0, len(cluster), CELLS_AT_ONCE))
    parts = [_measure(profiles, population, cluster[b], centre[b], width[b]) for b in batches]
    ln_integral, ln_error, axis = map(np.concatenate, zip(*parts, strict=True))
    geometry = {"cluster": cluster, "centre": centre, "width": width}
    return geometry | {"ln_integral": ln_integral, "ln_error": ln_error, "axis": axis}


def _halves(cells, chosen):
    """The cluster, centre and width of both halves of each chosen cell."""
    cluster, centre, width = (cells[key][chosen] for key in ("cluster", "centre", "width"))
    cut = np.eye(2)[cells["axis"][chosen]] * width
    centres = np.concatenate([centre - cut / 4, centre + cut / 4])
    return np.tile(cluster, 2), centres, np.tile(width - cut / 2, (2, 1))


def cluster_integrals(profiles, values, tolerance=1e-4):
    """ln Int L_i(ln M, ln c) N(ln M, ln c | z_i) for each cluster, under one population.

    It returns only once no cell's error is over `tolerance` of its cluster's integral. That is the error of
    a coarser rule than the one that is summed, so the result is usually better than `tolerance`.
    """
    population, everyone = at_redshift(values, profiles.ln1pz), np.arange(len(profiles))
    # Since chi^2 >= 0, the integrand is negligible wherever u^2 + v^2 > chi^2(0, 0) + 2 MARGIN.
    reach = np.sqrt(2 * (MARGIN - profiles.log_likelihood(everyone, population.mass, population.c)))
    cells = _cells(profiles, population, everyone, np.zeros((len(profiles), 2)), np.outer(reach, [2, 2]))
    while len(cells["cluster"]) < MOST_CELLS:
        # No cell is ever dropped: one that looks negligible now is judged again against each new total.
        total = np.full(len(profiles), -np.inf)
        np.logaddexp.at(total, cells["cluster"], cells["ln_integral"])
        rough = cells["ln_error"] > total[cells["cluster"]] + np.log(tolerance)
        if not rough.any():
            return total
        halves = _cells(profiles, population, *_halves(cells, rough))
        cells = {key: np.concatenate([cells[key][~rough], halves[key]]) for key in cells}
    raise RuntimeError(f"the integrals have not converged at {values}")


def log_likelihood(profiles, values, tolerance=1e-4):
    """sum_i ln Int L_i(ln M, ln c) N(ln M, ln c, ln(1+z_i) | mu, Sigma), for one population.

    L_i is exp(-chi^2 / 2), with no normalisation. tau_ln1pz must be positive, but the other two may be 0.
    """
    redshifts = stats.norm.logpdf(profiles.ln1pz, values["mu_ln1pz"], values["tau_ln1pz"])
    return float(redshifts.sum() + cluster_integrals(profiles, values, tolerance).sum())
