"""What a fit needs from its surroundings: random numbers, checkpoints, and someone to tell of progress."""

import hashlib
import io
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pyhier.atomic import write_bytes
from pyhier.runtime.processes import ProcessGroup


class Progress(NamedTuple):
    """One step of a fit, as passed to a callback."""

    stage: str
    fraction: float | None  # of the stage, where that is known
    scalars: Mapping[str, float]


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    """A random stream of its own for each named piece of work. The caller's stream is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(
            int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])
        )
        yield


def _is_whole(checkpoint: Path) -> bool:
    """Whether a checkpoint is there and undamaged. torch writes a zip archive, but never reads its CRCs."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
        return False


@dataclass
class RunContext:
    """The seed, the processes, the folder of checkpoints and the progress callback of one fit.

    Every random number is drawn on the CPU, so that all processes and devices see the same ones.
    """

    seed: int = 0
    processes: ProcessGroup = field(default_factory=ProcessGroup)
    checkpoints: Path | None = None
    callback: Callable[[Progress], None] | None = None

    def report(
        self, stage: str, fraction: float | None = None, scalars: Mapping[str, Any] | None = None
    ) -> None:
        """Tell the callback, if there is one, how far a stage has come."""
        if self.callback is not None:
            self.callback(Progress(stage, fraction, {key: float(x) for key, x in (scalars or {}).items()}))

    def step[T](self, name: str, work: Callable[[], T]) -> T:
        """Do ``work`` with its own random stream, or take its result from an interrupted run.

        The result holds only tensors, numbers and plain containers. As no step depends on the
        random numbers of another, a resumed run ends exactly where an uninterrupted one would.
        """
        processes = self.processes
        filename = f"{name}.{processes.rank}-of-{processes.size}.pt"
        path = self.checkpoints / filename if self.checkpoints else None
        if path and processes.count(_is_whole(path)) == processes.size:
            return torch.load(path, weights_only=True, map_location="cpu")
        with seeded(self.seed, name):
            result = work()
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Through a buffer, a full disk is an OSError and not one of torch's RuntimeErrors.
            torch.save(result, buffer := io.BytesIO())
            write_bytes(path, buffer.getbuffer())
        return result
