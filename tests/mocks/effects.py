"""Mocks of the Gaussian population, seen through any set of lensing systematics."""

import numpy as np

from . import gaussian, structure, survey
from .mock import Mock

EFFECTS = (
    "bins", "boost_column", "boost", "mass_definition", "calibration", "surveys",
    "miscentring", "rayleigh", "known_offsets", "lensing_mass", "structure",
)  # fmt: skip
ALL = ("bins", "boost", "calibration", "miscentring", "lensing_mass", "structure")

# Each parameter's true value, and its prior's mean less that value. The prior's sd is the size of that step.
SHARED = {
    "boost": {"amplitude": (0.08, 0.02), "slope": (1.0, -0.1)},
    "calibration": {"shear_bias": (0.04, -0.01), "distance_bias": (0.03, 0.01)},
    "miscentring": {"fraction": (0.25, 0.08), "scale_mpc": (0.2, -0.04)},
    "lensing_mass": {
        "bias": (0.9, -0.03),
        "scatter": (0.25, -0.04),
        "mass_slope": (0.04, 0.02),
        "redshift_slope": (-0.15, 0.05),
    },
}
SURVEYS = {"A": (-0.02, 0.01), "B": (-0.12, -0.02)}  # shear_bias, likewise
TRUE = {effect: {name: pair[0] for name, pair in table.items()} for effect, table in SHARED.items()}


def _prior(truth, step):
    return {"mean": round(truth + step, 6), "sd": abs(step)}


def _expand(names):
    names = {names} if isinstance(names, str) else set(names)
    if unknown := names - {*EFFECTS, "all"}:
        raise ValueError(f"unknown effects {sorted(unknown)}; choose from all, {', '.join(EFFECTS)}")
    return (names - {"all"}).union(ALL if "all" in names else ())


def _model(names, folder):
    """The config, and the true values of its shared parameters."""
    fitted = names | ({"miscentring"} if "rayleigh" in names else set())
    fitted -= {"miscentring"} if "known_offsets" in names else set()
    chosen = [effect for effect in SHARED if effect in fitted]
    effects = {effect: {name: _prior(*pair) for name, pair in SHARED[effect].items()} for effect in chosen}
    truth = {f"{effect}_{name}": value for effect in chosen for name, value in TRUE[effect].items()}
    if "miscentring" in effects:
        effects["miscentring"]["distribution"] = "rayleigh" if "rayleigh" in names else "gamma"
    if "surveys" in names:
        first, second = ({"shear_bias": _prior(*pair)} for pair in SURVEYS.values())
        effects["calibration"] = effects.get("calibration", {}) | first | {"surveys": {"B": second}}
        truth.pop("calibration_shear_bias", None)
        truth |= {f"calibration_shear_bias_{name}": pair[0] for name, pair in SURVEYS.items()}
    if "structure" in names:
        if folder is None:
            raise ValueError("structure needs a folder for its spectrum")
        effects["large_scale_structure"] = {"table": structure.write_spectrum(folder)}
    config = {"effects": effects} if effects else {}
    if "mass_definition" in names:
        config["model"] = {"mass_definition": "500c"}
    return config, truth


def _offsets(rng, n, rayleigh):
    fraction, scale = TRUE["miscentring"]["fraction"], TRUE["miscentring"]["scale_mpc"]
    offset = rng.rayleigh(scale, n) if rayleigh else rng.gamma(2, scale, n)
    return np.where(rng.random(n) < fraction, offset, 0.0)


def _lensing_mass(rng, clusters):
    true, ln_mass = TRUE["lensing_mass"], clusters["lnM"]
    trend = true["mass_slope"] * (ln_mass - np.log(3e14))
    trend += true["redshift_slope"] * (clusters["ln1pz"] - np.log(1.5))
    return ln_mass + np.log(true["bias"]) + trend + true["scatter"] * rng.normal(size=len(ln_mass))


def systematics(
    names=(), n=10_000, *, seed=0, source_density=12.0, ln_mass=32.5, radii=(0.2, 3.0), folder=None
):
    """A mock with the named `EFFECTS`, or "all".

    `ln_mass` is about the mean ln M200c. "structure" writes its spectrum to `folder`.
    """
    names, rng = _expand(names), np.random.default_rng(seed)
    config, shared = _model(names, folder)
    overdensity = 500 if "mass_definition" in names else 200
    mu = gaussian.means(ln_mass - 0.4, 0.9) if overdensity == 500 else gaussian.means(ln_mass)
    clusters = gaussian.draw(rng, mu, n)
    z, extra = np.expm1(clusters["ln1pz"]), {}
    bins = survey.Bins(radii, 5 if names == {"bins"} else 8, averaged=bool(names & {"bins", "structure"}))

    miscentred = names & {"miscentring", "rayleigh", "known_offsets"}
    clusters["offset_mpc"] = _offsets(rng, n, "rayleigh" in names) if miscentred else np.zeros(n)
    clusters["lnM_lens"] = _lensing_mass(rng, clusters) if "lensing_mass" in names else clusters["lnM"]
    calibration = TRUE["calibration"] if "calibration" in names else {"shear_bias": 0, "distance_bias": 0}
    signal, clusters["largest_kappa"] = survey.reduced_shear(
        bins, clusters["lnM_lens"], clusters["lnc"], z,
        overdensity=overdensity, distance_bias=calibration["distance_bias"], offset=clusters["offset_mpc"],
    )  # fmt: skip
    if "known_offsets" in names:
        extra["offset_mpc"] = clusters["offset_mpc"][:, None]
    if "surveys" in names:
        extra["survey"] = rng.choice(list(SURVEYS), (n, 1))
        signal *= 1 + np.where(extra["survey"] == "A", SURVEYS["A"][0], SURVEYS["B"][0])
    else:
        signal *= 1 + calibration["shear_bias"]
    if "boost" in names:
        signal /= bins.mean(1 + TRUE["boost"]["amplitude"] * bins.rings ** -TRUE["boost"]["slope"])
    if "boost_column" in names:
        extra["boost"] = 1 + rng.uniform(0.02, 0.14, (n, 1)) / bins.centres
        signal /= extra["boost"]

    columns = survey.observe(rng, bins, z, signal, source_density)
    if "structure" in names:
        columns["gt"] += structure.draw(rng, bins.edges, z)
    clusters["signal_to_noise"] = np.linalg.norm(signal / columns["gt_err"], axis=1)
    plain = survey.rows(columns), {"model": {"average_bins": False}} if "bins" in names else {}
    return Mock(
        columns=survey.rows(columns | extra),
        clusters={"cluster_id": columns["cluster_id"][:, 0], **clusters},
        parameters=gaussian.parameters(gaussian.COMPONENTS, mu, gaussian.COVARIANCE) | shared,
        config=config,
        ignored={"ignored": plain},
    )
