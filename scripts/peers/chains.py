"""One JAX chain a core, under `pmap`, run in blocks until it reaches an ESS."""

import time
from argparse import Namespace
from collections.abc import Callable

import jax
import numpy as np

from . import CORES
from .problem import command_line
from .summary import NAMES, sample_to_ess, write_summary

BLOCK = 250


def chain_keys(seed: int):
    return jax.random.split(jax.random.PRNGKey(seed), CORES)


def parse_arguments(description: str) -> Namespace:
    parser = command_line(description)
    parser.add_argument("--ess", type=float, default=4000)
    return parser.parse_args()


def run_to_ess(
    warm_up: Callable, step: Callable, arguments: Namespace, names: tuple[str, ...] = NAMES
) -> None:
    """Sample with `warm_up(key) -> state` and `step(state, key) -> (state, population)`."""

    @jax.pmap
    def begin(key):
        key, warm_up_key = jax.random.split(key)
        return warm_up(warm_up_key), key

    @jax.pmap
    def advance(state, key):
        keys = jax.random.split(key, BLOCK + 1)
        state, draws = jax.lax.scan(step, state, keys[1:])
        return (state, keys[0]), draws

    def next_block():
        nonlocal carry
        carry, draws = advance(*carry)
        return np.asarray(draws)

    started = time.perf_counter()
    carry = begin(chain_keys(arguments.seed))
    if arguments.compile_only:
        next_block()
        return
    draws, ess = sample_to_ess(next_block, arguments.ess)
    write_summary(arguments.out, draws, ess, time.perf_counter() - started, names)
