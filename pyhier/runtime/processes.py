"""The processes that share one catalogue. Each holds some clusters; all take the same steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from pyhier.errors import ProcessError


def _together(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        raise ProcessError("another process of this job died or stopped answering") from error


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place in the job. The default is a process working alone."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "ProcessGroup":
        """The default process group of `torch.distributed`, if there is one."""
        joined = distributed.is_available() and distributed.is_initialized()
        return cls(distributed.get_rank(), distributed.get_world_size()) if joined else cls()

    @property
    def talks_by_gpu(self) -> bool:
        """Whether the job has only NCCL, which sends nothing but tensors on a GPU.

        The backend's name does not tell: after a bare ``init_process_group()`` it is "undefined".
        """
        return self.size > 1 and "cpu" not in distributed.get_backend_config()

    def shares(self, count: int) -> list[slice]:
        """Each process's rows of ``count`` clusters, in order of rank."""
        return [
            slice(count * rank // self.size, count * (rank + 1) // self.size) for rank in range(self.size)
        ]

    def every(self, stride: int, count: int) -> slice:
        """Of this process's ``count`` clusters, those that a stride through the whole catalogue takes."""
        before = sum(self.gather(count)[: self.rank])
        return slice(-before % stride, None, stride)

    def sum(self, value: Tensor) -> Tensor:
        """The sum over processes, without a gradient."""
        if self.size == 1:
            return value
        result = value.detach().to("cuda" if self.talks_by_gpu else "cpu", copy=True).contiguous()
        _together(distributed.all_reduce, result)
        return result.to(value.device)

    def count(self, value: int) -> int:
        """The sum of each process's number, or the number of processes whose flag is set."""
        return int(self.sum(torch.tensor(int(value))))

    def moments(self, value: Tensor, error_variance: Tensor | float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """The number, mean and variance of all processes' values, on the CPU. Errors add to the variance."""
        count, first, second = self.sum(
            torch.stack([value**0, value, value**2 + error_variance]).sum(1)
        ).cpu()
        return count, first / count, second / count - (first / count) ** 2

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            _together(distributed.all_gather_object, values, value)
        return values

    def collect[T](self, value: T) -> list[T]:
        """Every process's value on the first, in order of rank. The others keep only their own."""
        values = [value] * (self.size if self.rank == 0 else 1)
        if self.size > 1:
            _together(distributed.gather_object, value, values if self.rank == 0 else None)
        return values

    def deal[T](self, values: list[T] | None) -> T:
        """Hand each process its own entry of the first one's list."""
        mine: list[Any] = [values[0] if values else None]
        if self.size > 1:
            _together(distributed.scatter_object_list, mine, values)
        return mine[0]

    def differentiable_sum(self, function: Callable[[Tensor], Tensor], u: Tensor) -> Tensor:
        """The sum over processes of ``function``, which maps each row of u to a number.

        Values and gradients are reduced together, once. torch's differentiable all-reduce would
        reduce again on the way back and multiply the gradient by the number of processes.
        """
        if self.size == 1 or not u.requires_grad:
            return self.sum(function(u))
        local = u.detach().requires_grad_()
        value = function(local)
        (gradient,) = torch.autograd.grad(value.sum(), local)
        both = self.sum(torch.cat([value[:, None], gradient], 1))
        return both[:, 0] + (both[:, 1:] * (u - u.detach())).sum(1)
