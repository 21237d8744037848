"""The paper's model with exact redshifts, worked out by brute force. Nothing here imports pyhier.

profiles = oracle.Profiles(columns)
oracle.log_likelihood(profiles, {"mu_lnM": 32.5, ...})  # with every cluster integrated out
oracle.posterior(profiles, {"lnM": {"mu_sd": 10}})  # as in a reference.json
"""

from .importance import posterior
from .marginal import cluster_integrals, log_likelihood
from .population import NAMES, Prior, correlations
from .profiles import Profiles

__all__ = ["NAMES", "Prior", "Profiles", "cluster_integrals", "correlations", "log_likelihood", "posterior"]
