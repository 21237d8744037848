"""What follows from a posterior: relations, predictions, single fits, stacking and comparisons."""

from pyhier import lazy

# Each name loads on first use: a relation, a comparison or a prediction needs no torch.
_HOMES = {
    "Comparison": "comparison",
    "CrossValidation": "validation",
    "PUBLISHED": "relations",
    "Prediction": "prediction",
    "Relation": "relations",
    "SingleFits": "single",
    "compare": "comparison",
    "mass_ratio": "single",
    "predict": "prediction",
    "predict_profiles": "out_of_sample",
    "prior_sensitivity": "sensitivity",
    "published_concentration": "relations",
    "relation": "relations",
    "shrink": "shrinkage",
    "single_fits": "single",
    "stack": "stacking",
    "stack_profiles": "stacked_profile",
}
__getattr__, __dir__, __all__ = lazy.exports(__name__, _HOMES)
