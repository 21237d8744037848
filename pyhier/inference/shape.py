"""Does the population have the fitted shape, and would the answer move if it were allowed another?

The fitted population is perturbed by skew, heavy tails, curved relations and scatter that varies. Each
perturbation is a derivative of the population along its own axes, so a cluster's score for it is a sum of
the terms of a `Series`. One Newton step on all the scores gives a test, and the shift of each parameter.
"""

import math
from itertools import product

import torch
from torch import Tensor

from pyhier.inference.local import Expansion, derivatives
from pyhier.inference.posterior import LARGEST_SHIFT, ShapeCheck
from pyhier.model.chunks import each_chunk
from pyhier.model.gaussian import Gaussian, Site, total
from pyhier.model.likelihood import ShearLikelihood
from pyhier.model.population import Population, Populations
from pyhier.model.series import contract
from pyhier.model.team import Team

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


def _terms(likelihood: ShearLikelihood) -> dict[Term, tuple[str, str]]:
    """Each perturbation, what it means, and what to try."""
    by_mass, by_redshift = _SPLIT.format("a mass proxy"), _SPLIT.format("redshift")
    terms = {
        (3, "", 0, 0): ("lnM is skewed", _MIXTURE),
        (4, "", 0, 0): ("the tails of lnM differ from the model's", _MIXTURE),
        (1, "", 0, 2): ("the mean of lnM curves with redshift", by_redshift),
        (2, "", 0, 1): ("the scatter of lnM changes with redshift", by_redshift),
    }
    if likelihood.mass_function:
        other = (
            "the masses do not follow the mass function",
            "Check the selection and the cosmology. " + _MIXTURE,
        )
        terms = dict.fromkeys([*terms, (1, "", 0, 0), (2, "", 0, 0), (1, "", 0, 1)], other)
    for name in ("lnc", *likelihood.observables.names):
        tails = _TAILS.get(name, _TAILS[""])
        terms |= {
            (0, name, 3, 0): (f"the scatter of {name} is skewed", tails),
            (0, name, 4, 0): (f"the tails of {name} differ from a Gaussian's", tails),
            (2, name, 1, 0): (f"the relation of {name} to mass is curved", by_mass),
            (1, name, 2, 0): (f"the scatter of {name} changes with mass", by_mass),
            (0, name, 1, 2): (f"the mean of {name} curves with redshift", by_redshift),
            (0, name, 2, 1): (f"the scatter of {name} changes with redshift", by_redshift),
        }
    if likelihood.relation:
        other = "the concentrations do not follow the published relation", 'Try concentration = "free".'
        terms |= dict.fromkeys([(0, "lnc", 1, 0), (1, "lnc", 1, 0), (0, "lnc", 1, 1)], other)
    return {term: text for term, text in terms.items() if "ln1pz" in likelihood.components or not term[3]}


def _stencil(
    terms: list[Term], likelihood: ShearLikelihood, reference: Populations
) -> tuple[Populations, Tensor]:
    """Shifted copies of the population, and the weights, (copies, terms), that make each derivative."""
    k, covariance = len(likelihood.observables.names), reference.overall().moments()[1]
    order = [*range(k + 2, len(covariance)), k, k + 1, *range(k)]
    lower = torch.linalg.cholesky(covariance[order][:, order])[torch.tensor(order).argsort()]
    mass, *rest = lower.T[len(covariance) - k - 2 :]
    axes = dict(zip(("lnc", *likelihood.observables.names), rest, strict=True)) | {"": 0 * mass}
    shifts: dict[tuple[float, str, float], dict[int, float]] = {}
    for column, (a, name, b, _) in enumerate(terms):
        for i, j in product(range(a + 1), range(b + 1)):
            weight = (-1) ** (i + j) * math.comb(a, i) * math.comb(b, j) / _STEP ** (a + b)
            key = a / 2 - i, name * (b != 2 * j), b / 2 - j
            shifts.setdefault(key, {})[column] = weight / math.sqrt(math.factorial(a) * math.factorial(b))
    moves = _STEP * torch.stack([i * mass + j * axes[name] for i, name, j in shifts]).T
    copies = reference.map(lambda entry: entry.expand(len(shifts), *entry.shape))
    parts = [
        Gaussian([m + move for m, move in zip(p.mean, moves, strict=True)], p.root) for p in copies.parts
    ]
    weights = [[row.get(column, 0.0) for column in range(len(terms))] for row in shifts.values()]
    return copies._replace(whole=parts, hidden=0), torch.tensor(weights, dtype=torch.float64)


def _redshift_factors(likelihood: ShearLikelihood, team: Team) -> Tensor:
    """Orthonormal polynomials of degree 0, 1 and 2 over the sample's redshifts, (N, 3)."""
    z, count = likelihood.redshift.ln1pz, team.count(len(likelihood))
    basis = [torch.ones_like(z)]
    for power in (z, z * z):
        for earlier in list(basis):
            power = power - earlier * team.sum((power * earlier).sum()) / count
        basis.append(power / (team.sum(power.square().sum()) / count).sqrt().clamp(min=1e-9))
    return torch.cat(basis, 1)


def _scores(
    population: Population, likelihood: ShearLikelihood, site: Site, u: Tensor, terms: list[Term], team: Team
) -> tuple[Tensor, Tensor]:
    """Over all clusters, the sum of the scores for u and for the terms, and of their outer products."""
    local, device = (
        Expansion(population, likelihood, site, u, level=1 if likelihood.mixed else 2),
        likelihood.device,
    )
    delta = 1e-5 * torch.eye(len(u), dtype=u.dtype)
    nearby, (copies, stencil) = (
        population.at(torch.cat([u + delta, u - delta])),
        _stencil(terms, likelihood, local.reference),
    )
    differences = torch.cat([delta, -delta]) / 2e-10
    pairs = (nearby, differences), (copies, stencil)
    coefficients = torch.cat([w.T @ local.series.coefficients(p) for p, w in pairs], 1).to(
        device, likelihood.dtype
    )
    factors = _redshift_factors(likelihood, team)[:, [term[3] for term in terms]]
    nearby, copies, centre = (p.to(device) for p in (nearby, copies, population.at(u[None])))
    selection = local.closed.selection

    def work(rows: slice) -> Tensor:
        scores = contract(local.averages[rows], local.group[rows], coefficients).double()
        if isinstance(closed := local.closed.of_clusters(nearby, rows), Tensor):
            scores[:, : len(u)] += closed @ differences.to(device)
        if selection:
            moved, still = (selection.log_probs(p, selection.points[rows]) for p in (copies, centre))
            scores[:, len(u) :] -= (moved - still).expm1() @ stencil.to(device)
        scores[:, len(u) :] *= factors[rows]
        scores = scores.nan_to_num(0, 0, 0)
        return torch.cat([scores.sum(0, keepdim=True), scores.T @ scores])

    sums = team.sum(total(each_chunk(work, len(likelihood), 2 * len(u), device))).cpu()
    return sums[0], sums[1:]


def _unmodelled_cut(likelihood: ShearLikelihood, team: Team) -> tuple[str, str] | None:
    """What it means and what to try, if an observable's values crowd against a lower edge."""
    observables = likelihood.observables
    for j, name in enumerate(observables.names if observables.selected is None else ()):
        value = observables.value[observables.precision[:, j, j] > 0, j].cpu()
        lowest = min(team.gather(float(value.min()) if len(value) else math.inf))
        count, mean, variance = team.moments(value)
        sd = variance.sqrt()
        near = team.count(int((value < lowest + sd / 4).sum()))
        missing = count * torch.special.ndtr((lowest - mean) / sd)
        if min(near, missing) > _CROWD and near > _CROWDED_SHARE * count:
            return (
                f"{name[2:]} stops at {math.exp(lowest):.4g}, as if the sample were cut there",
                f'If it was, add [selection] with observable = "{name[2:]}" and its threshold.',
            )
    return None


def check_shape(
    population: Population, likelihood: ShearLikelihood, site: Site, draws: Tensor, team: Team
) -> ShapeCheck:
    """For unconstrained draws of the posterior, (S, size)."""
    u, meanings, size = draws.mean(0), _terms(likelihood), population.size
    with torch.no_grad():
        score, information = _scores(population, likelihood, site, u, list(meanings), team)
    gradient, hessian = derivatives(population.log_prior, u, Team())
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
    if cut := _unmodelled_cut(likelihood, team):
        feature, advice = cut
    passed = (p_value >= LEVEL and not cut) or abs(float(shifts[worst])) <= LARGEST_SHIFT
    return ShapeCheck(
        passed, p_value, float(shifts[worst]), population.names[worst], feature, "" if passed else advice
    )
