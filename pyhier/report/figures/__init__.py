"""One function for each figure: it takes a `Posterior` and returns a matplotlib `Figure`.

>>> figures.corner(posterior).savefig("corner.pdf")  # doctest: +SKIP
"""

from pyhier import lazy

# Each name loads on first use: a corner plot needs no torch.
_HOMES = {
    "cluster_posteriors": "clusters",
    "concentration_mass": "relation",
    "corner": "parameters",
    "diagnostics": "sampler",
    "mass_distribution": "masses",
    "observables": "relation",
    "predictive_check": "fit",
    "profiles": "fit",
    "shrinkage": "clusters",
}
__getattr__, __dir__, __all__ = lazy.exports(__name__, _HOMES)
