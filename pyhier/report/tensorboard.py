"""Progress as TensorBoard scalars, written as it comes."""

import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

if TYPE_CHECKING:
    from pyhier.runtime.context import Progress


class TensorBoard:
    """A callback for a fit. It has no thread of its own, and a failed write never ends the fit."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._file = (folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}").open(
            "wb", buffering=0
        )
        self._steps: Counter[str] = Counter()
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def _write(self, event: Event) -> None:
        with suppress(OSError):
            RecordWriter(self._file).write(event.SerializeToString())

    def __call__(self, progress: "Progress") -> None:
        """Each quantity counts its own steps."""
        by_step: dict[int, list[Summary.Value]] = {}
        for tag, value in progress.scalars.items():
            by_step.setdefault(self._steps[tag], []).append(Summary.Value(tag=tag, simple_value=value))
            self._steps[tag] += 1
        for step, values in by_step.items():
            self._write(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
