"""What the two Pyro models share: their priors' sites, and a density in unconstrained coordinates."""

from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyhier.marginal.likelihood import Mode
from pyhier.population.population import Population

LogDensity = Callable[[Tensor], Tensor]  # from coordinates (S, size) to (S,)


class Model:
    """A Pyro model that takes no arguments, with one sample site for each prior of its ``population``."""

    population: Population
    plates = 0  # how many of Pyro's batch dimensions it uses itself

    def condition_on_data(self, mode: Mode = "exact") -> dict[str, Tensor]:
        """Sample every site, and add the data's factor. Returns the values of the population's sites.

        The ``mode`` is that of `MarginalLikelihood.log_prob`.
        """
        raise NotImplementedError

    def constrain(self, x: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Every site at coordinates (S, size), shaped for Pyro's plates, and the log Jacobian, (S,)."""
        return self.population.constrain(x)

    def __call__(self) -> None:
        values = self.condition_on_data()
        for name, value in self.parameters(values).items():
            if name not in values:
                pyro.deterministic(name, value, event_dim=0)

    def sample_priors(self) -> dict[str, Tensor]:
        return {site: pyro.sample(site, prior) for site, prior in self.population.priors.items()}

    def parameters(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parameters of ``summary.json`` at some values of the sites, such as a guide's draws."""
        flat, shape = flatten({site: values[site] for site in self.population.priors})
        return {name: value.view(shape) for name, value in self.population.reported(flat).items()}

    def trace(self, values: dict[str, Tensor], mode: Mode = "exact") -> dict[str, Any]:
        """Pyro's record of each site, when the model runs at these values."""
        with poutine.block(), pyro.validation_enabled(False):
            nodes = poutine.trace(poutine.condition(self.condition_on_data, values)).get_trace(mode).nodes
        return {name: node for name, node in nodes.items() if node["type"] == "sample" and name != "clusters"}

    def log_density(self, x: Tensor, mode: Mode = "exact") -> Tensor:
        """The log posterior, up to a constant, at coordinates (S, size), from the model's trace."""
        values, total = self.constrain(x)
        for site in self.trace(values, mode).values():
            if not site["infer"].get("_deterministic"):
                total = total + site["fn"].log_prob(site["value"]).reshape(len(x), -1).sum(1).cpu()
        return total


def flatten(values: Mapping[str, Tensor | float]) -> tuple[dict[str, Tensor], tuple[int, ...]]:
    """Numbers or batches that broadcast, each as a float64 vector on the CPU, and their common shape."""
    tensors = torch.broadcast_tensors(
        *(torch.as_tensor(x, dtype=torch.float64).cpu() for x in values.values())
    )
    return {name: x.reshape(-1) for name, x in zip(values, tensors, strict=True)}, tuple(tensors[0].shape)
