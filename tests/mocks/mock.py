"""What every generator returns."""

from dataclasses import dataclass, field

PIVOTS = {"lnM": 32.5, "ln1pz": 0.4}


@dataclass(frozen=True)
class Mock:
    """A catalogue, the truth behind it, and the config that models it."""

    columns: dict  # in pyhier's layout
    clusters: dict  # each cluster's true values
    parameters: dict  # the true values of the fit's parameters
    config: dict
    ignored: dict  # label -> (columns, config) of a fit that leaves something out
    relations: dict = field(default_factory=dict)  # y -> normalisation at PIVOTS, slope_NAME, scatter


def keep_rows(columns, keep):
    return {name: column[keep] for name, column in columns.items()}
