"""The loop that reduces the quadrature's error, on errors and remedies that are made up."""

import pytest
import torch

from pyhier.marginal import refinement
from pyhier.marginal.refinement import Error, Goal, Remedy
from pyhier.runtime.processes import ProcessGroup

PATTERN = torch.tensor([[1.0, -1, 0], [0, 2, -2]], dtype=torch.float64)  # two clusters at three probes


@pytest.mark.parametrize("ratio", [0.05, 0.3, 0.5])
def test_the_rest_of_a_geometric_sequence_is_exact(ratio):
    rest, found = refinement.extrapolate(ratio * PATTERN, PATTERN, ProcessGroup())
    torch.testing.assert_close(rest, sum(ratio**k for k in range(2, 60)) * PATTERN)
    assert found.ravel().tolist() == pytest.approx([ratio] * 2)


@pytest.mark.parametrize("ratio", [0.0, 0.8, 3.0])
def test_a_sequence_that_has_ended_or_converges_slowly_counts_its_last_change(ratio):
    rest, _ = refinement.extrapolate(ratio * PATTERN, PATTERN, ProcessGroup())
    torch.testing.assert_close(rest, ratio * PATTERN)


def test_a_cluster_that_converges_slowly_does_not_hide_in_the_sample():
    before = PATTERN * torch.tensor([[1], [100]])
    last = before * torch.tensor([[0.5], [0.01]])
    torch.testing.assert_close(refinement.extrapolate(last, before, ProcessGroup())[0][0], last[0])


def refine(costs, budget, needed=0.1):
    """An error of 1, which each remedy halves, towards 0.1: the remedies taken, the error and the budget."""
    taken = []

    def measure():
        remedies = [
            Remedy(name, torch.tensor(cost), lambda _, name=name: taken.append(name), keeps=0.5)
            for name, cost in costs.items()
        ]
        return refinement.assess([Error("rule", PATTERN[:1] / 2 ** len(taken), remedies)], ProcessGroup())

    found, left = refinement.refine(
        measure, Goal(needed, 0.1, cheap=5, overhead=1), budget, report=lambda *_: None
    )
    return taken, found.error, left


@pytest.mark.parametrize("costs", [{"cheap": 9.0, "dear": 20.0}, {"dear": 20.0, "cheap": 9.0}])
def test_the_cheaper_remedy_is_taken_until_the_error_passes(costs):
    assert refine(costs, budget=1000) == (["cheap"] * 4, 1 / 16, 960)


@pytest.mark.parametrize(("budget", "steps"), [(0, 0), (25, 2)])
def test_refinement_ends_when_its_budget_is_spent(budget, steps):
    assert refine({"only": 9.0}, budget) == (["only"] * steps, 0.5**steps, budget - 10 * steps)


@pytest.mark.parametrize(("cost", "steps"), [(3.0, 4), (9.0, 2)])
def test_an_error_that_already_passes_is_reduced_only_cheaply(cost, steps):
    assert refine({"only": cost}, budget=1000, needed=0.3)[0] == ["only"] * steps
