"""Work on clusters in pieces that fit the processor's cache or the GPU's memory."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# Elements in the largest temporary. A CPU wants it in the cache; a GPU wants few, large launches.
_CPU_ELEMENTS = 2**20
_GPU_ELEMENTS = 2**27

# glibc returns each large block to the system when it is freed, so that every temporary starts with page
# faults, until it has once freed a block larger still. This one makes eager code about twice as fast.
torch.empty(31 * 2**20, dtype=torch.uint8)


def each_chunk[T](work: Callable[[slice], T], count: int, cost: int, device: torch.device) -> Iterator[T]:
    """``work`` on slices of ``count`` items of ``cost`` elements each, smaller ones if memory runs out."""
    size = max(1, (_CPU_ELEMENTS if device.type == "cpu" else _GPU_ELEMENTS) // max(cost, 1))
    start = 0
    while start < count:
        pieces = -(-(count - start) // size)
        stop = start - (start - count) // pieces  # even pieces: a last one of size 1 would recompile
        try:
            result = work(slice(start, stop))
        except torch.OutOfMemoryError:
            if stop - start == 1:
                raise
            size = (stop - start) // 2
        else:
            start = stop
            yield result


def in_chunks(
    work: Callable[[slice], Tensor], count: int, cost: int, device: torch.device, axis: int = 0
) -> Tensor:
    """The results of `each_chunk`, joined along one axis."""
    parts = list(each_chunk(work, count, cost, device))
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
