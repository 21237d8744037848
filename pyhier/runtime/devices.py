"""The choice between the CPU and a GPU."""

import torch

from pyhier.errors import InputError


def choose_device(name: str) -> torch.device:
    """The device of a config's ``device`` key. "auto" is a GPU if torch sees one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {name} was asked for, but torch {torch.__version__} sees no such GPU; use auto or cpu"
        )
    return device
