"""A fit of a simulated catalogue, beside the values that it was simulated with."""

from pathlib import Path

import msgspec

from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior


class _Truth(msgspec.Struct):
    parameters: dict[str, float]


def truth_table(posterior: Posterior, path: Path) -> str:
    """The truth, estimate and pull of each parameter, from the ``NAME.truth.json`` of a simulation."""
    try:
        truth = msgspec.json.decode(path.read_bytes(), type=_Truth).parameters
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError):
        truth = {}
    shared = {name: p for name, p in posterior.parameters.items() if name in truth}
    if not shared:
        raise InputError(f"{path} has no true parameter of this run; give the .truth.json of pyhier simulate")
    width = max(map(len, shared)) + 2
    lines = [f"{'':{width}}{'truth':>10}{'mean':>10}{'sd':>10}{'pull':>8}"]
    for name, p in shared.items():
        pull = f"{(p.mean - truth[name]) / p.sd:+z8.1f}" if p.sd else ""
        lines.append(f"{name:{width}}{truth[name]:z10.4f}{p.mean:z10.4f}{p.sd:10.4f}{pull}")
    lines += [
        "",
        f"A pull is (mean - truth) / sd, if the simulation too was in M{posterior.mass_definition}.",
    ]
    if any(name.startswith("norm_") for name in shared):
        lines.append(
            "That of a normalisation also needs the simulation's config to have had this run's pivots."
        )
    lines += posterior.constants
    if others := [name for name in posterior.parameters if name not in truth]:
        lines.append(f"The simulation has no {', '.join(others)}.")
    if others := [name for name in truth if name not in (*shared, *posterior.hidden)]:
        lines.append(f"The run did not fit {', '.join(others)}.")
    return "\n".join([*lines, posterior.describes])
