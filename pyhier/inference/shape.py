"""Does the population have the fitted shape, and would the answer move if it were allowed another?

The fitted population is perturbed by skew, heavy tails, curved relations and scatter that varies. Each
perturbation is a derivative of the population along its own axes, so a cluster's score for it is a sum of
the terms of an `Expansion`. One Newton step on all the scores gives a test, and the shift of each parameter.
"""

import math
from itertools import product

import torch
from torch import Tensor

from pyhier.inference.laplace import LocalSeries, derivatives
from pyhier.inference.posterior import LARGEST_SHIFT, ShapeCheck
from pyhier.marginal.clusters import Clusters
from pyhier.marginal.expansion import contract
from pyhier.marginal.placement import Placement
from pyhier.population.draws import LENSING_MASS, SIZE, PopulationDraws
from pyhier.population.population import Population
from pyhier.runtime.chunks import each_chunk
from pyhier.runtime.processes import ProcessGroup

LEVEL = 0.003  # a shape fails below this p-value, if it also moves a mean by `LARGEST_SHIFT`
_STEP = 0.1
_CROWD, _CROWDED_SHARE = 6, 0.03  # clusters just above an edge, and as many missing below it
_PRIOR_SD = 0.3  # of each perturbation, in units of its own rms

_MIXTURE = 'Try shape = "mixture" in [population], or a [selection] if the sample was cut on an observable.'
_SPLIT = "Try fitting ranges of {} apart."
_TAILS = {
    "lnc": "Miscentring and member dilution do this: try them in [effects].",
    "": "Look for outliers, and for a cut on it, which needs a [selection].",
}
# A perturbation: its order along mass and along one component's residual, and in redshift.
Term = tuple[int, str, int, int]


def _terms(clusters: Clusters) -> dict[Term, tuple[str, str]]:
    """Each perturbation, what it means, and what to try."""
    by_mass, by_redshift = _SPLIT.format("a mass proxy"), _SPLIT.format("redshift")
    terms = {
        (3, "", 0, 0): ("lnM is skewed", _MIXTURE),
        (4, "", 0, 0): ("the tails of lnM differ from the model's", _MIXTURE),
        (1, "", 0, 2): ("the mean of lnM curves with redshift", by_redshift),
        (2, "", 0, 1): ("the scatter of lnM changes with redshift", by_redshift),
    }
    if clusters.mass_function:
        other = (
            "the masses do not follow the mass function",
            "Check the selection and the cosmology. " + _MIXTURE,
        )
        terms = dict.fromkeys([*terms, (1, "", 0, 0), (2, "", 0, 0), (1, "", 0, 1)], other)
    for name in ("lnc", *clusters.measurements.observables):
        tails = _TAILS.get(name, _TAILS[""])
        terms |= {
            (0, name, 3, 0): (f"the scatter of {name} is skewed", tails),
            (0, name, 4, 0): (f"the tails of {name} differ from a Gaussian's", tails),
            (2, name, 1, 0): (f"the relation of {name} to mass is curved", by_mass),
            (1, name, 2, 0): (f"the scatter of {name} changes with mass", by_mass),
            (0, name, 1, 2): (f"the mean of {name} curves with redshift", by_redshift),
            (0, name, 2, 1): (f"the scatter of {name} changes with redshift", by_redshift),
        }
    if clusters.relation:
        other = "the concentrations do not follow the published relation", 'Try concentration = "free".'
        terms |= dict.fromkeys([(0, "lnc", 1, 0), (1, "lnc", 1, 0), (0, "lnc", 1, 1)], other)
    return {term: text for term, text in terms.items() if "ln1pz" in clusters.components or not term[3]}


def _stencil(
    terms: list[Term], clusters: Clusters, reference: PopulationDraws
) -> tuple[PopulationDraws, Tensor]:
    """Shifted copies of the population, and the weights, (copies, terms), that make each derivative."""
    gaussian, observables = reference.overall(), clusters.measurements.observables
    # Each axis is the change in every variable for one sd of one residual, given the variables before it.
    # At a fixed mass, a larger concentration is a smaller size.
    order = [
        gaussian.names.index(n) for n in ("ln1pz", LENSING_MASS, SIZE, *observables) if n in gaussian.names
    ]
    covariance = gaussian.covariance[..., 0]
    lower = torch.linalg.cholesky(covariance[order][:, order])
    mass, size, *rest = torch.linalg.solve_triangular(lower, covariance[order], upper=False)[
        -2 - len(observables) :
    ]
    axes = dict(zip(("lnc", *observables), (-size, *rest), strict=True)) | {"": 0 * mass}
    shifts: dict[tuple[float, str, float], dict[int, float]] = {}
    for column, (a, name, b, _) in enumerate(terms):
        for i, j in product(range(a + 1), range(b + 1)):
            weight = (-1) ** (i + j) * math.comb(a, i) * math.comb(b, j) / _STEP ** (a + b)
            key = a / 2 - i, name * (b != 2 * j), b / 2 - j
            shifts.setdefault(key, {})[column] = weight / math.sqrt(math.factorial(a) * math.factorial(b))
    moves = _STEP * torch.stack([i * mass + j * axes[name] for i, name, j in shifts]).T
    copies = reference.map(lambda field: field.expand(*field.shape[:-1], len(shifts)))
    copies = copies._replace(parts=copies.parts._replace(mean=copies.parts.mean + moves[:, None]))
    weights = [[row.get(column, 0.0) for column in range(len(terms))] for row in shifts.values()]
    return copies, torch.tensor(weights, dtype=torch.float64)


def _redshift_factors(clusters: Clusters, processes: ProcessGroup) -> Tensor:
    """Orthonormal polynomials of degree 0, 1 and 2 over the sample's redshifts, (N, 3)."""
    z, count = clusters.measurements.ln1pz[:, None], processes.count(len(clusters))
    basis = [torch.ones_like(z)]
    for power in (z, z * z):
        for earlier in list(basis):
            power = power - earlier * processes.sum((power * earlier).sum()) / count
        basis.append(power / (processes.sum(power.square().sum()) / count).sqrt().clamp(min=1e-9))
    return torch.cat(basis, 1)


def _scores(
    population: Population,
    clusters: Clusters,
    placement: Placement,
    u: Tensor,
    terms: list[Term],
    processes: ProcessGroup,
) -> tuple[Tensor, Tensor]:
    """Over all clusters, the sum of the scores for u and for the terms, and of their outer products."""
    local, device = LocalSeries(population, clusters, placement, u), clusters.device
    delta = 1e-5 * torch.eye(len(u), dtype=u.dtype)
    nearby, differences = population.at(torch.cat([u + delta, u - delta])), torch.cat([delta, -delta]) / 2e-10
    copies, stencil = _stencil(terms, clusters, local.expansion.reference)
    pairs = (nearby, differences), (copies, stencil)
    coefficients = torch.cat([local.expansion.coefficients(draws) @ weights for draws, weights in pairs], 2)
    coefficients, survey = coefficients.to(local.averages), clusters.shear.survey
    factors = _redshift_factors(clusters, processes)[:, [term[3] for term in terms]]
    nearby, copies, centre = (draws.to(device) for draws in (nearby, copies, local.expansion.reference))
    near, moved, still = map(local.closed.log_selection, (nearby, copies, centre))

    def work(rows: slice) -> Tensor:
        scores = contract(local.averages[rows], survey[rows], coefficients).double()
        scores[:, : len(u)] += (local.closed.log_redshift(nearby, rows) - near(rows)) @ differences.to(device)
        scores[:, len(u) :] -= (moved(rows) - still(rows)).expm1() @ stencil.to(device)
        scores[:, len(u) :] *= factors[rows]
        scores = scores.nan_to_num(0, 0, 0)
        return torch.cat([scores.sum(0, keepdim=True), scores.T @ scores])

    sums = processes.sum(torch.stack(list(each_chunk(work, len(clusters), 2 * len(u), device))).sum(0)).cpu()
    return sums[0], sums[1:]


def _unmodelled_cut(clusters: Clusters, processes: ProcessGroup) -> tuple[str, str] | None:
    """What it means and what to try, if an observable's values crowd against a lower edge."""
    measurements = clusters.measurements
    for j, name in enumerate(measurements.observables if clusters.cut is None else ()):
        if any(name == other.name for other in measurements.remainders):
            continue  # noise, or the limits, may end its logarithms
        value = measurements.value[j, measurements.precision[j, j] > 0].cpu()
        lowest = min(processes.gather(float(value.min()) if len(value) else math.inf))
        count, mean, variance = processes.moments(value)
        sd = variance.sqrt()
        near = processes.count(int((value < lowest + sd / 4).sum()))
        missing = count * torch.special.ndtr((lowest - mean) / sd)
        if min(near, missing) > _CROWD and near > _CROWDED_SHARE * count:
            return (
                f"{name[2:]} stops at {math.exp(lowest):.4g}, as if the sample were cut there",
                f'If it was, add [selection] with observable = "{name[2:]}" and its threshold.',
            )
    return None


def check_shape(
    population: Population, clusters: Clusters, placement: Placement, draws: Tensor, processes: ProcessGroup
) -> ShapeCheck:
    """Test the population's shape, given draws of the posterior in its coordinates, (S, size)."""
    u, meanings, size = draws.mean(0), _terms(clusters), population.size
    with torch.no_grad():
        score, information = _scores(population, clusters, placement, u, list(meanings), processes)
    gradient, hessian = derivatives(population.log_prior, u, ProcessGroup())
    curvature, axes = torch.linalg.eigh(hessian)
    own = information[:size, :size] + axes * curvature.clamp(min=0.05) @ axes.T
    response = torch.linalg.solve(own, information[:size, size:])  # of u, to each perturbation
    unexplained = score[size:] - (score[:size] + gradient) @ response
    precision = information[size:, size:] - information[size:, :size] @ response
    precision += torch.eye(len(meanings), dtype=u.dtype) / _PRIOR_SD**2
    amounts = torch.linalg.solve(precision, unexplained)
    chi_square, freedom = (unexplained @ amounts).clamp(min=0), u.new_tensor(len(meanings))
    p_value = float(torch.special.gammaincc(freedom / 2, chi_square / 2))

    ahead, behind = population.parameters(u + 1e-4 * torch.stack([-response @ amounts, response @ amounts]))
    shifts = ((ahead - behind) / 2e-4 / population.parameters(draws[:4000]).std(0)).nan_to_num(0, 0, 0)
    reported = torch.tensor([not name.startswith("mixture_") for name in population.names])
    worst = int((shifts.abs() * reported).argmax())
    feature, advice = list(meanings.values())[int((unexplained**2 / precision.diagonal()).argmax())]
    if cut := _unmodelled_cut(clusters, processes):
        feature, advice = cut
    passed = (p_value >= LEVEL and not cut) or abs(float(shifts[worst])) <= LARGEST_SHIFT
    return ShapeCheck(
        passed, p_value, float(shifts[worst]), population.names[worst], feature, "" if passed else advice
    )
