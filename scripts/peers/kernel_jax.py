"""The NFW log-likelihood in closed form under JAX, in float32, in the faster of two arrangements."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from . import CORES, kernel
from .nfw import surface_densities
from .problem import MU_PRIOR, Profiles, command_line, read_profiles


def log_likelihood(bins, m, size):
    """At masses (M, R, clusters) and `size` = m / 3 - ln c, (1, R, clusters).

    As in pyhier, the profile is found once for each scale radius. The barriers stop XLA from finding it again
    for each mass, or the amplitude again for each bin. A scan is much faster than a sum over an axis.
    """
    profiles, c = Profiles(None, *bins), jnp.exp(m / 3 - size)
    shapes = surface_densities(profiles.ln_radius[:, None, None] - size)
    amplitude = jnp.exp(m / 3) * c**2 / (jnp.log1p(c) - c / (1 + c))
    shapes, amplitude = jax.lax.optimization_barrier((shapes, amplitude))

    def add_bin(total, columns):
        local, mean, strength, shear, weight = columns
        reduced_shear = amplitude * strength * (mean - local) / (1 - amplitude * strength * local)
        return total - 0.5 * ((reduced_shear - shear) * weight) ** 2, None

    columns = (*shapes, profiles.strength, profiles.shear, profiles.weight)
    return jax.lax.scan(add_bin, jnp.zeros_like(m), columns)[0]


def measure(inputs, parts: int) -> tuple[float, np.ndarray]:
    """Time it under `jit` (one part), or with the clusters split over the cores by `pmap`."""
    if parts == 1:
        evaluate, inputs = jax.jit(log_likelihood), jax.device_put(inputs)
    else:
        split = jax.tree.map(lambda array: np.stack(np.split(array, parts, axis=-1)), inputs)
        evaluate, inputs = jax.pmap(log_likelihood), jax.pmap(lambda share: share)(split)
    seconds = kernel.median_seconds(lambda: evaluate(*inputs).block_until_ready())
    values = np.asarray(evaluate(*inputs))
    return seconds, values if parts == 1 else np.concatenate(values, axis=-1)


def main() -> None:
    arguments = command_line(__doc__).parse_args()
    if arguments.compile_only:
        return  # compiling is outside the timed calls
    profiles = read_profiles(arguments.catalog)
    ln_mass, ln_size = kernel.points(profiles.ln1pz.size)
    inputs = (profiles[1:], ln_mass - MU_PRIOR[0], ln_size - MU_PRIOR[0] / 3)
    results = [measure(inputs, parts) for parts in {1, math.gcd(CORES, profiles.ln1pz.size)}]
    kernel.write_result(arguments.out, profiles, *min(results, key=lambda result: result[0]))


if __name__ == "__main__":
    main()
