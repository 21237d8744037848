"""BlackJAX NUTS with window adaptation on the flat float32 density."""

from argparse import Namespace
from functools import partial
from types import ModuleType

import blackjax
import jax
from blackjax.adaptation.base import get_filter_adapt_info_fn

from . import chains, density
from .problem import WARM_UP, read_profiles
from .summary import NAMES


def sample(model: ModuleType, data: tuple, arguments: Namespace, names: tuple[str, ...]) -> None:
    """Run the chains. `model` has `start`, `log_density` and `population`, each of which takes `data`."""
    log_density = partial(model.log_density, data)

    def warm_up(key):
        key, position_key = jax.random.split(key)
        keep_nothing = get_filter_adapt_info_fn()
        adaptation = blackjax.window_adaptation(blackjax.nuts, log_density, adaptation_info_fn=keep_nothing)
        (state, tuning), _ = adaptation.run(key, model.start(data, position_key), WARM_UP)
        return state, tuning

    def step(carry, key):
        state, tuning = carry
        state, _ = blackjax.nuts(log_density, **tuning).step(key, state)
        return (state, tuning), model.population(data, state.position)

    chains.run_to_ess(warm_up, step, arguments, names)


def main() -> None:
    arguments = chains.parse_arguments(__doc__)
    sample(density, read_profiles(arguments.catalog), arguments, NAMES)


if __name__ == "__main__":
    main()
