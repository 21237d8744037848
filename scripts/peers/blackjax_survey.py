"""BlackJAX NUTS with window adaptation on the flat float32 density of a richness-selected survey."""

from . import chains, survey_density
from .blackjax_nuts import sample
from .survey_problem import read_survey


def main() -> None:
    arguments = chains.parse_arguments(__doc__)
    sample(survey_density, read_survey(arguments.catalog), arguments, survey_density.NAMES)


if __name__ == "__main__":
    main()
