"""The mocks of selected samples, against numerical integrals of the models that they state."""

import mocks
import numpy as np
import pytest
from mocks import gaussian, halo, offset_table, surveyed, theory
from scipy import stats
from scipy.special import ndtr

BINS = 8
LN_MASS = np.linspace(np.log(1e12), np.log(1e16), 70)
LN_TRUE = np.linspace(-7, 7, 700)  # of any observable


def per_cluster(mock):
    return {name: column[::BINS] for name, column in mock.columns.items()}


def mean_logarithm(mock, name, ln_mass, ln1pz):
    true = mock.parameters
    mass_term = true[f"slope_ln{name}_lnM"] * (ln_mass - np.log(2e14))
    return true[f"norm_ln{name}"] + mass_term + true[f"slope_ln{name}_ln1pz"] * (ln1pz - np.log(1.5))


def residual(mock, name):
    clusters = mock.clusters
    mean = mean_logarithm(mock, name, clusters["lnM"], clusters["ln1pz"])
    return (clusters[f"ln{name}"] - mean) / mock.parameters[f"scatter_ln{name}"]


def parent_density(mock, ln1pz):
    """Of LN_MASS at one redshift, unnormalised."""
    if mock.config["population"].get("shape") == "mass_function":
        return np.exp(theory.tinker08().ev(ln1pz, LN_MASS))
    relation = gaussian.conditional(gaussian.means(32.5), "lnM", ("ln1pz",))
    return stats.norm.pdf(LN_MASS, gaussian.follow(relation, {"ln1pz": ln1pz}, 0), relation["scatter"])


def chance_above(noise, level, true, error):
    """That the measurement of a detectable halo exceeds `level`."""
    if noise == "lognormal":
        return ndtr(np.log(true / level) / error)
    if noise == "sz":
        return (true > 2) * ndtr(np.sqrt(true**2 + 3) - level)
    if noise == "poisson":
        counts = np.arange(max(int(level) - 12, 0), max(int(level), 0) + 13)
        passes = ndtr((counts - level) / max(error, 1e-9))
        return stats.poisson.pmf(counts, true[:, None]) @ passes + stats.poisson.sf(counts[-1], true)
    return ndtr((true - level) / error)


def likelihood(noise, row, true, given_value):
    """Of being selected, and with `given_value` also of the measured value or its limit."""
    value, upper, lower = row[""], row.get("_upper", np.nan), row.get("_lower", np.nan)
    error = row["_err"] / np.nanmax([value, upper, lower]) if noise == "lognormal" else row["_err"]

    def above(level):
        return np.ones_like(true) if level is None else chance_above(noise, level, true, error)

    if not given_value:
        return above(row["_threshold"])
    if np.isfinite(upper):
        return above(row["_threshold"]) - above(upper)
    if np.isfinite(lower):
        return above(lower)
    return above(value - 1e-3) - above(value + 1e-3)


def mass_scores(mock, given_value):
    """How many sd each true ln M lies from its expected value."""
    (name,), columns = mock.config["catalog"]["observables"], per_cluster(mock)
    noise = mock.config.get("observables", {}).get(name, {}).get("noise", "lognormal")
    scatter, scores = mock.parameters[f"scatter_ln{name}"], []
    for i, ln1pz in enumerate(mock.clusters["ln1pz"]):
        row = {key.removeprefix(name): column[i] for key, column in columns.items() if key.startswith(name)}
        row.setdefault("_threshold", mock.config.get("selection", {}).get("threshold"))
        true = row.get("_depth", 1) * np.exp(LN_TRUE)
        mean = mean_logarithm(mock, name, LN_MASS, ln1pz)
        relation = np.exp(-0.5 * ((LN_TRUE - mean[:, None]) / scatter) ** 2)
        weights = parent_density(mock, ln1pz) * (relation @ likelihood(noise, row, true, given_value))

        expected = np.average(LN_MASS, weights=weights)
        variance = np.average((LN_MASS - expected) ** 2, weights=weights)
        scores.append((mock.clusters["lnM"][i] - expected) / np.sqrt(variance))
    return np.array(scores)


def assert_standard(values):
    """Of mean 0 and variance 1, to 4 standard errors."""
    assert abs(values.mean()) < 4 * stats.sem(values)
    assert abs(np.mean(values**2) - 1) < 4 * stats.sem(values**2)


def test_offset_table_agrees_with_direct_ring_means():
    rng = np.random.default_rng(0)
    x, offset = rng.lognormal(1, 1, 2000), rng.gamma(2, 1, 2000)
    errors = np.subtract(offset_table.displaced(x, offset), halo.displaced(x, offset[:, None]))
    assert (np.abs(errors) < 2e-3 * np.array(halo.centred(x))).all()


def test_survey_model_has_the_selected_masses():
    mock = mocks.survey_model(1000, miscentring=False)
    assert_standard(mass_scores(mock, given_value=False))
    assert_standard(mass_scores(mock, given_value=True))


def test_survey_model_has_the_stated_correlations():
    mock = mocks.survey_model(20_000)
    true, clusters = mock.parameters, mock.clusters
    ln_ratio = clusters["lnM_lens"] - clusters["lnM"]
    lensing = (ln_ratio - np.log(true["lensing_mass_bias"])) / true["lensing_mass_scatter"]

    # The cut changes the distribution of the richness's residual, but not that of the others given it.
    a, b = true["corr_lnc_lnrichness"], true["lensing_mass_correlation_richness"]
    factor = np.linalg.cholesky([[1, a, b], [a, 1, 0], [b, 0, 1]])
    whitened = np.linalg.solve(factor, [residual(mock, "richness"), residual(mock, "c"), lensing])
    assert_standard(whitened[1])
    assert_standard(whitened[2])
    assert np.abs(np.corrcoef(whitened) - np.eye(3)).max() < 4 / np.sqrt(20_000)


@pytest.mark.parametrize("family", ["normal", "lognormal", "beta", "correlation"])
def test_truths_have_their_priors_mean_and_sd(family):
    rng = np.random.default_rng(0)
    draws = np.array([surveyed.draw_from_prior(rng, family, 0.25, 0.1) for _ in range(5000)])
    assert_standard((draws - 0.25) / 0.1)


@pytest.mark.parametrize("kind", mocks.MEASUREMENTS)
@pytest.mark.parametrize("selected", [False, True])
def test_measured_mocks_have_the_expected_masses(kind, selected):
    mock = mocks.measured(kind, 500, mass_function=selected, own_thresholds=selected)
    assert_standard(mass_scores(mock, given_value=False))
    assert_standard(mass_scores(mock, given_value=True))
    assert_standard(residual(mock, "c"))
