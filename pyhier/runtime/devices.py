"""The choice between the CPU and a GPU."""

import os

import torch

from pyhier.errors import InputError


def choose_device(name: str, gpu_repays: bool = True) -> torch.device:
    """The device of a config's ``device`` key. "auto" is a GPU if torch sees one and the work repays it."""
    if name == "auto":
        name = "cuda" if gpu_repays and torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {name} was asked for, but torch {torch.__version__} sees no such GPU; use auto or cpu"
        )
    return device


def take_own_gpu() -> None:
    """Make "cuda" mean another GPU in each process that torchrun started on this machine.

    A GPU that the calling program has already chosen is kept.
    """
    processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    # Every process makes this test, so that the first one, which prints errors, fails too.
    if processes > gpus:
        raise InputError(
            f"{processes} processes on this machine need a GPU each, and it has {gpus}. "
            "Lower torchrun's --nproc-per-node, or use --device cpu"
        )
    if processes > 1 and torch.cuda.current_device() == 0:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
