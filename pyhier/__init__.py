"""Hierarchical weak-lensing masses and concentrations of galaxy clusters (Lieu et al. 2017).

>>> import pyhier
>>> posterior = pyhier.fit(pyhier.read_catalog("profiles.csv"))  # doctest: +SKIP
"""

from pyhier import lazy

__version__ = "0.3.0"

# Each name loads on first use, so that `pyhier --help` and a refused file do not wait for torch.
_HOMES = {
    "Catalog": "catalog",
    "Config": "config",
    "Cosmology": "lensing.cosmology",
    "Effect": "likelihood.effects",
    "InputError": "errors",
    "JointModel": "inference.joint_model",
    "MarginalModel": "inference.marginal_model",
    "Posterior": "inference.posterior",
    "Prior": "specification",
    "Profile": "lensing.profiles",
    "compare": "analysis.comparison",
    "fit": "run.fitting",
    "load": "run.store",
    "load_config": "config",
    "predict": "analysis.prediction",
    "read_catalog": "catalog",
    "relation": "analysis.relations",
    "simulate": "run.simulating",
}
__getattr__, __dir__, __all__ = lazy.exports(__name__, _HOMES)
