"""A GPU that computes on the CPU, and refuses what CUDA refuses."""

import torch
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda", 63)  # no real tensor is here, so the caches of constants keep these apart
# cuSOLVER gets these unsplit, and has refused batches of 40,000. So none may have a batch here.
UNSPLIT_SOLVERS = {"linalg_eigh", "linalg_eigvalsh", "linalg_eig", "linalg_svd", "linalg_svdvals"}
# The host waits for the GPU at each of these.
WAITS = {"item", "tolist", "cpu", "nonzero", "unique", "bincount", "__bool__", "__int__", "__float__"}


def tree_leaves(tree):
    """As in torch's pytree, which would take most of these tests' time."""
    if isinstance(tree, dict | list | tuple):
        return [
            leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in tree_leaves(part)
        ]
    return [tree]


def on_gpu(value):
    return getattr(value, "on_gpu", False)


def placed(value, there):
    if isinstance(value, torch.Tensor):
        value.on_gpu = there
    return value


class PretendGpu(TorchFunctionMode):
    def __init__(self, most_waits=10**9):
        super().__init__()
        self.waits, self.most_waits = 0, most_waits

    def check(self, name, args, tensors):
        """The rules for an operation that has an argument on the GPU."""
        assert name not in ("numpy", "__array__"), "numpy cannot see a tensor on the GPU"
        assert name not in UNSPLIT_SOLVERS or args[0].ndim == 2, f"{name} has a batch"
        by_mask = name.endswith("etitem__") and any(t.dtype == torch.bool for t in tensors[1:])
        self.waits += name in WAITS or by_mask
        assert self.waits <= self.most_waits, "too many waits for the GPU"
        # Elsewhere CUDA takes a scalar that is on the CPU.
        strict = tensors if name in ("stack", "cat") else tensors[:2] if name.startswith("addcmul") else []
        assert all(map(on_gpu, strict)), f"{name} mixes devices"

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, leaves = function.__name__, tree_leaves((args, kwargs or {}))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        there = any(map(on_gpu, tensors))
        if name == "__get__" and function.__self__.__name__ == "device" and there:
            return GPU
        if name == "device":
            return function(*args, **(kwargs or {}))
        if there:
            self.check(name, args, tensors)
        targets = [
            leaf
            for leaf in leaves
            if isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf[:3] in ("cpu", "cud"))
        ]
        kwargs = kwargs or {}
        if targets:
            args = ["cpu" if any(value is t for t in targets) else value for value in args]
            kwargs = kwargs | ({"device": "cpu"} if "device" in kwargs else {})
        if name == "grad":
            gradients = function(*args, **kwargs)
            return tuple(placed(g, on_gpu(x)) for g, x in zip(gradients, tree_leaves(args[1]), strict=True))
        if name == "to" and len(tensors) == 2:  # to the dtype and device of another tensor
            moved = function(*args, **kwargs)
            return placed(moved.view_as(moved), on_gpu(tensors[1]))
        if targets or name == "cpu":
            moved = function(*args, **kwargs)
            return placed(moved.view_as(moved), bool(targets) and str(targets[0]) != "cpu")
        # CUDA lets scalars and indices stay on the CPU.
        stray = [
            t
            for t in tensors
            if not on_gpu(t)
            and t.ndim
            and not (name.endswith("etitem__") and t is not args[0] and not t.is_floating_point())
        ]
        assert not (there and stray), f"{name} mixes devices"
        result = function(*args, **kwargs)
        for leaf in tree_leaves(result):
            placed(leaf, there)
        return result
