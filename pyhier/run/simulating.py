"""A simulation from whatever settings the user gave."""

from typing import Any

from pyhier import simulation
from pyhier.config import ConfigLike, load_config
from pyhier.lensing.cosmology import Cosmology
from pyhier.run.inputs import reading_settings


def simulate(
    preset: str | None = None,
    n: int | None = None,
    *,
    seed: int | None = None,
    config: ConfigLike = None,
    cosmology: Cosmology | None = None,
    **changes: Any,
) -> simulation.Simulation:
    """Simulate clusters and their noisy shear profiles, under the model that a fit with ``config`` assumes.

    Parameters
    ----------
    preset
        "xxl", "toy", "euclid" or "lsst". By default the config's, or else "xxl".
    n
        The number of clusters, after any selection; by default the config's, or else the preset's.
    seed, cosmology
        By default the config's.
    config
        As for `fit`. Its profile, mass definition, effects, population and selection are all applied, and so
        are its observables' noise and its correlations of residuals. A free parameter of an effect, or a
        free correlation, is at its prior's mean, unless ``truth`` names it.
    changes
        Any keys of the table ``[simulate]``, such as ``tau=(0.6, 0.1, 0.1)`` or ``edges=True``.
    """
    settings = load_config(config, **({} if cosmology is None else {"cosmology": cosmology}))
    chosen = {key: value for key, value in {"preset": preset, "n": n}.items() if value is not None}
    survey: dict[str, Any] = (settings.simulate or {}) | changes | chosen
    if isinstance(laws := survey.get("observables"), dict):
        # The order in which a fit reads the observables sets the names of their correlations.
        first = [name for name in reading_settings(settings).observables if name in laws]
        survey["observables"] = dict.fromkeys(first) | laws
    return simulation.simulate(seed=settings.seed if seed is None else seed, config=settings, **survey)
