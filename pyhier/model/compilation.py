"""Pure tensor functions through torch's compiler, where there is a C++ compiler for it to call."""

import atexit
import gc
import hashlib
import io
import logging
import os
import subprocess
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
_SOURCES = ("lensing/nfw.py", "model/kernel.py")
_EXAMPLE_SIZES = {"N": 2000, "B": 9, "K": 80}

Layout = tuple[int | str, ...]


def can_compile(device: torch.device) -> bool:
    """Whether torch will find a working C++ compiler for this device."""
    try:
        subprocess.run([os.environ.get("CXX", "g++"), "--version"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return device.type in ("cpu", "cuda")


@cache
def _cache_folder() -> Path:
    """torch's default is the temp folder, which is emptied too often to repay a compile."""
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
    function: Callable[..., Any],
    name: str,
    identity: Any,
    example: list[Tensor],
    options: dict,
    dynamic: Any = None,
) -> Callable[[list[Tensor]], list[Tensor]]:
    """Load a function for the CPU, compiling it first unless one of that ``identity`` is on disk."""
    key = repr((identity, options, torch.__version__, dict(torch.cpu.get_capabilities())))
    path = _cache_folder() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.pt2"
    if not path.exists():
        from torch import _inductor

        atexit.register(gc.unfreeze)  # the command line skips the last collection, which the compiler needs
        logging.getLogger("torch._inductor.ir").setLevel(logging.ERROR)  # it warns of each unfused operation
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # torch's own deprecations
            program = torch.export.export(_Module(function), tuple(example), dynamic_shapes=dynamic)
            buffer = io.BytesIO()
            _inductor.aoti_compile_and_package(program, package_path=buffer, inductor_configs=dict(options))
        write_bytes(path, buffer.getbuffer())
    # The public loader imports the whole compiler, which takes longer than the fit of 10,000 clusters.
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1).run


def _build(function: Callable[..., Any], layouts: list[Layout], dtype: torch.dtype) -> Callable[..., Any]:
    sources = [(Path(__file__).parents[1] / name).read_bytes() for name in _SOURCES]
    shapes = [[_EXAMPLE_SIZES[a] if isinstance(a, str) else a for a in layout] for layout in layouts]
    free = {name: torch.export.Dim(name) for name in _EXAMPLE_SIZES}
    dynamic = tuple({i: free[a] for i, a in enumerate(layout) if isinstance(a, str)} for layout in layouts)
    example = [torch.ones(shape, dtype=dtype) for shape in shapes]
    return _machine_code(
        function, function.__name__, (sources, layouts, dtype), example, _OPTIONS, (dynamic,)
    )


def compiled(function: Callable[..., Any], *axes: str) -> Callable[..., Any]:
    """``function``, which returns a tuple, as fused loops.

    ``axes`` names those of each argument: N, B or K for any length, and "." for a fixed one.

    On a GPU this is `torch.compile`. On a CPU the same compiler runs ahead of time, because
    `torch.compile` spends four seconds in each process on finding its cached code.
    """
    built: dict[Any, Callable[..., Any]] = {}

    def run(*arguments: Tensor) -> Any:
        if arguments[0].device.type != "cpu":
            if "gpu" not in built:
                _cache_folder()
                built["gpu"] = torch.compile(function, dynamic=True, fullgraph=True, options=_OPTIONS)
            return built["gpu"](*arguments)
        layouts: list[Layout] = [
            tuple(
                size if name == "." or size < 2 else name for name, size in zip(names, x.shape, strict=True)
            )
            for names, x in zip(axes, arguments, strict=True)
        ]
        if (key := (*layouts, arguments[0].dtype)) not in built:
            built[key] = _build(function, layouts, arguments[0].dtype)
        return built[key]([argument.contiguous() for argument in arguments])

    return run


def traced(function: Callable[[Tensor], Any], example: Tensor) -> Callable[[Tensor], Any]:
    """The tensor operations that ``function`` performs on ``example``, backward pass included, compiled.

    Tracing leaves Pyro's handlers and all other Python behind, so it suits only functions whose
    steps do not depend on the values in their argument. The tensors that it finds on the way become
    further arguments, so that the code serves any data of the same shape.
    """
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
    run = _machine_code(module, "gradient", identity, [example, *constants], _TRACE_OPTIONS)
    return lambda point: run([point, *constants])
