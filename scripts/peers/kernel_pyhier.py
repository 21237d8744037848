"""pyhier's compiled float32 log-likelihood, over each cluster's rule, as in `kernel_jax`."""

from dataclasses import replace

import torch

import pyhier
from pyhier.likelihood.forward import Haloes
from pyhier.likelihood.shear import ShearLikelihood

from . import kernel
from .problem import command_line, read_profiles


def main() -> None:
    arguments = command_line(__doc__).parse_args()
    catalog = pyhier.read_catalog(arguments.catalog)
    likelihood = ShearLikelihood.from_catalog(catalog, pyhier.Config())
    likelihood = replace(likelihood.to(torch.float32), compiled=True)
    profiles = read_profiles(arguments.catalog)
    nodes = Haloes(*map(torch.from_numpy, kernel.points(profiles.ln1pz.size)))
    with torch.no_grad():
        seconds = kernel.median_seconds(lambda: likelihood.log_prob(nodes))
        kernel.write_result(arguments.out, profiles, seconds, likelihood.log_prob(nodes).numpy())


if __name__ == "__main__":
    main()
