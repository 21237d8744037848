"""The quantiles that every summary reports: the median, and 1 and about 2 sd of a Gaussian."""

QUANTILES = {"q025": 0.025, "q16": 0.158655, "q50": 0.5, "q84": 0.841345, "q975": 0.975}
