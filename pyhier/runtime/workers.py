"""Run chains side by side on the processor's cores."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

import torch

from pyhier.errors import ProcessError

_work: Callable[..., Any]  # set in each worker


def _start(work: Callable[..., Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def follow_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _call(task: tuple[Any, ...]) -> Any:
    return _work(*task)


def _differentiate() -> None:
    with torch.enable_grad():
        torch.ones((), requires_grad=True).exp().backward()


def _exit_after_trying_autograd() -> None:
    try:
        _differentiate()
    except RuntimeError:
        os._exit(1)


def _autograd_survives_a_fork() -> bool:
    """Once torch sees any accelerator, used or not, autograd has threads and refuses to run in a child."""
    _differentiate()  # which starts those threads
    child = multiprocessing.get_context("fork").Process(target=_exit_after_trying_autograd)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # as in `workers`
        child.start()
    child.join(timeout=10)
    child.kill()
    return child.exitcode == 0


def worker_count(tasks: int) -> int:
    """How many processes can share some tasks. They inherit the model by forking, so only on Linux."""
    count = min(tasks, torch.get_num_threads())
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return count if count > 1 and can_fork and _autograd_survives_a_fork() else 1


@contextmanager
def single_threaded(enabled: bool) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if enabled else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def workers(work: Callable[..., Any], count: int) -> Iterator[Callable[[list[tuple[Any, ...]]], list[Any]]]:
    """A function that maps ``work`` over tuples of arguments. Enter it under `single_threaded`."""
    if count == 1:
        yield lambda tasks: [work(*task) for task in tasks]
        return
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (work,))

    def run(tasks: list[tuple[Any, ...]]) -> list[Any]:
        # The parent's other threads draw the progress bar and write logs; workers touch neither.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return list(pool.map(_call, tasks))

    try:
        yield run
    except BaseException as error:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        if isinstance(error, BrokenProcessPool):
            raise ProcessError("a process that was running a chain died") from error
        raise
    finally:
        pool.shutdown(cancel_futures=True)
