"""Pure tensor functions through torch's compiler. Wherever that fails, they run eagerly, with a note."""

import atexit
import gc
import hashlib
import io
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyhier.atomic import write_bytes

# One loop with nothing stored on the way, fused multiply-adds, and as many threads as there are at run time.
_OPTIONS: dict[str, Any] = {
    "realize_opcount_threshold": 1000,
    "realize_reads_threshold": 1000,
    "realize_acc_reads_threshold": 1000,
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.dynamic_threads": True,
}
# A thousand small operations, run by one chain on one core. Optimising the code between them takes minutes.
_TRACE_OPTIONS = {"cpp.threads": 1, "aot_inductor.compile_wrapper_opt_level": "O0", "size_asserts": False}
# Compiled code is kept on disk until one of these changes.
_SOURCES = ("lensing/nfw.py", "lensing/projection.py", "likelihood/forward.py", "likelihood/shear.py")
_EXAMPLE_SIZES = {"n": 2000, "B": 9, "M": 11, "R": 13}

Layout = tuple[int | str, ...]  # for each axis of a tensor: its fixed size, or the name of a free one

failures: list[str] = []  # why anything that was to be compiled in this process runs eagerly


def can_compile(device: torch.device) -> bool:
    """Whether torch will find a C++ compiler for this device."""
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")  # as torch chooses
    try:
        subprocess.run([compiler, "--version"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return device.type in ("cpu", "cuda")


@cache
def _cache_folder() -> Path:
    """Where compiled code is kept. torch's default, the temp folder, is emptied too often."""
    home = Path(os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))) / "pyhier"
    folder = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", home))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:  # a read-only home
        folder = Path(tempfile.mkdtemp(prefix="pyhier-"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    return folder


class _Module(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Tensor) -> Any:
        return self.function(*arguments)


def _machine_code(
    function: Callable[..., Any], identity: Any, example: list[Tensor], options: dict, dynamic: Any = None
) -> Callable[..., list[Tensor]]:
    """Load a function for the CPU, compiling it first unless one of that ``identity`` is on disk."""
    key = repr((identity, options, torch.__version__, dict(torch.cpu.get_capabilities())))
    path = _cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.pt2"

    def load() -> Callable[..., list[Tensor]]:
        # The public loader imports the whole compiler, which takes longer than the fit of 10,000 clusters.
        loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)
        return lambda *arguments: loader.run(list(arguments))

    try:
        return load()
    except RuntimeError:  # it is missing, or damaged
        from torch import _inductor

    atexit.register(gc.unfreeze)  # the command line skips the last collection, which the compiler needs
    logging.getLogger("torch._inductor.ir").setLevel(logging.ERROR)  # it warns of each unfused operation
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # torch's own deprecations
        program = torch.export.export(_Module(function), tuple(example), dynamic_shapes=dynamic)
        buffer = io.BytesIO()
        _inductor.aoti_compile_and_package(program, package_path=buffer, inductor_configs=dict(options))
    write_bytes(path, buffer.getbuffer())
    return load()


def alike(found: Tensor, expected: Tensor) -> bool:
    """Whether two results differ only by float32's rounding, which shows beside a pole of the shear."""
    close = torch.isclose(found, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    return bool(close.double().mean() > 0.99)


def _checked(
    build: Callable[[], Callable[..., Any]], eager: Callable[..., Any], arguments: list[Tensor]
) -> Callable[..., Any]:
    """What ``build`` compiles, if its first result is that of ``eager``; and otherwise ``eager``."""
    try:
        compiled = build()
        if alike(compiled(*arguments)[0], eager(*arguments)[0]):
            return compiled
        failures.append("the compiled code gave other numbers")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler can fail in any way, and none is the user's fault
        failures.append(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}")
    return eager


class Compiled:
    """A function of tensors that returns a tuple, as fused loops.

    ``axes`` names those of each argument: a letter for any length, or "." for a fixed one. An axis of
    length 1 is always fixed. Each set of fixed lengths is compiled once.

    On a GPU this is `torch.compile`. On a CPU the same compiler runs ahead of time, because
    `torch.compile` spends four seconds in each process on finding its cached code.
    """

    def __init__(self, function: Callable[..., Any], *axes: str) -> None:
        self._function, self._axes = function, axes
        self._versions: dict[Any, Callable[..., Any]] = {}

    def __call__(self, *arguments: Tensor) -> Any:
        tensors = [argument.detach().contiguous() for argument in arguments]
        layouts = [
            tuple(
                size if name == "." or size < 2 else name for name, size in zip(names, x.shape, strict=True)
            )
            for names, x in zip(self._axes, tensors, strict=True)
        ]
        key = *layouts, tensors[0].dtype, tensors[0].device
        with torch.no_grad():
            if key not in self._versions:
                self._versions[key] = _checked(
                    lambda: self._build(layouts, tensors[0]), self._function, tensors
                )
            return self._versions[key](*tensors)

    def _build(self, layouts: list[Layout], like: Tensor) -> Callable[..., Any]:
        if like.device.type != "cpu":
            _cache_folder()
            # Past its limit on recompiles, torch then runs the function eagerly.
            return torch.compile(self._function, dynamic=True, options=_OPTIONS)
        sources = [(Path(__file__).parents[1] / name).read_bytes() for name in _SOURCES]
        free = {name: torch.export.Dim(name) for name in _EXAMPLE_SIZES}
        dynamic = tuple(
            {i: free[a] for i, a in enumerate(layout) if isinstance(a, str)} for layout in layouts
        )
        shapes = [[_EXAMPLE_SIZES[a] if isinstance(a, str) else a for a in layout] for layout in layouts]
        example = [like.new_ones(shape) for shape in shapes]
        identity = self._function.__name__, sources, layouts, like.dtype
        return _machine_code(self._function, identity, example, _OPTIONS, (dynamic,))


def traced(function: Callable[[Tensor], Any], example: Tensor) -> Callable[[Tensor], Any]:
    """The tensor operations that ``function`` performs on ``example``, backward pass included, compiled.

    Tracing leaves Pyro's handlers and all other Python behind, so it suits only functions whose
    steps do not depend on the values in their argument. The tensors that it finds on the way become
    further arguments, so that the code serves any data of the same shape.
    """

    def build() -> Callable[[Tensor], Any]:
        _cache_folder()
        from torch.fx.experimental.proxy_tensor import make_fx

        function(example)  # fills the caches of constants, whose making need not be traced
        module = make_fx(function)(example)
        graph, inputs = module.graph, {}
        constants: list[Tensor] = []
        graph.eliminate_dead_code()
        (last,) = graph.find_nodes(op="placeholder")
        for node in graph.find_nodes(op="get_attr"):
            if node.target not in inputs:
                with graph.inserting_after(last):
                    last = inputs[node.target] = graph.placeholder(f"constant{len(constants)}")
                constants.append(getattr(module, node.target).clone(memory_format=torch.contiguous_format))
            node.replace_all_uses_with(inputs[node.target])
            graph.erase_node(node)
        module.recompile()
        identity = module.code, [(tensor.shape, tensor.dtype) for tensor in (example, *constants)]
        run = _machine_code(module, identity, [example, *constants], _TRACE_OPTIONS)
        return lambda point: run(point, *constants)

    return _checked(build, function, [example])
