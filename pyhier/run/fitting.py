"""`fit`: read, check, infer and write, in one process or in many."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyhier.catalog import Catalog
from pyhier.config import Config, ConfigLike
from pyhier.errors import InputError
from pyhier.inference.posterior import Posterior
from pyhier.run import directory, store
from pyhier.run.inputs import open_catalog, settings_for

if TYPE_CHECKING:
    from pyhier.runtime.context import Progress
    from pyhier.runtime.processes import ProcessGroup


class _Share(NamedTuple):
    """What the first process tells each process."""

    catalog: Catalog
    config: Config
    with_redshift: bool
    folder: Path | None
    finished: bool


def _current_processes() -> "ProcessGroup":
    from pyhier.runtime.processes import ProcessGroup

    return ProcessGroup.current()


def _begin(
    source: Any, config: Config, folder: Path | None, resume: bool, stack: ExitStack
) -> tuple[list[_Share], Callable[[], Catalog]]:
    """The first process's work before the fit. Also returns the way to get the whole catalogue back."""
    if folder is not None:
        directory.check_free(folder, resume)
    catalog, config = open_catalog(source, config)
    from pyhier.inference import resolve  # only now, so that a bad file is refused without waiting for torch

    processes = _current_processes()
    config = resolve.resolve_config(catalog, config, processes)
    if folder is not None:
        stack.enter_context(directory.claim(folder, catalog, config, resume))
    common = (
        config,
        resolve.has_redshift(catalog, config),
        folder,
        bool(folder and (folder / store.SUMMARY).exists()),
    )
    if processes.size == 1:
        return [_Share(catalog, *common)], lambda: catalog
    # During the fit this process too holds only its share; the whole waits on disk.
    spill = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    np.savez(spill, allow_pickle=False, **catalog.to_arrays())
    spill.seek(0)
    shares = [_Share(catalog.select(rows), *common) for rows in processes.shares(len(catalog))]
    return shares, lambda: Catalog.from_arrays(np.load(spill))


def _share_out(
    source: Any, config: Config, folder: Path | None, resume: bool, stack: ExitStack
) -> tuple[_Share, Callable[[], Catalog] | None]:
    """Only the first process reads the catalogue. If it refuses, all do."""
    processes = _current_processes() if "torch" in sys.modules else None
    if processes is None or processes.size == 1:
        shares, restore = _begin(source, config, folder, resume, stack)
        return shares[0], restore
    from pyhier.runtime.devices import choose_device, take_own_gpu

    if processes.talks_by_gpu or choose_device(config.device).type == "cuda":
        take_own_gpu()
    parcels: list[Any] | None = None
    whole = None
    if processes.rank == 0:
        try:
            parcels, whole = _begin(source, config, folder, resume, stack)
        except InputError as error:
            parcels = [error] * processes.size
    share = processes.deal(parcels)
    if isinstance(share, InputError):
        raise share
    return share, whole


def fit(
    catalog: Any = None,
    config: ConfigLike = None,
    *,
    out: str | os.PathLike | None = None,
    resume: bool = False,
    report: bool = True,
    callback: "Callable[[Progress], None] | None" = None,
    **settings: Any,
) -> Posterior:
    """Fit the population, and each cluster's mass and concentration.

    Look at ``trusted`` on the result before you use it.

    Parameters
    ----------
    catalog
        A `Catalog`, or anything that `read_catalog` takes. By default the config's
        ``catalog.path`` or, without one, a built-in simulated sample.
    config
        A `Config`, a mapping of its keys, or a TOML file.
    out
        A new run directory to write. By default nothing is written.
    resume
        Finish the interrupted run in ``out``, with its stored config if none is given.
    report
        Write ``report.html`` into the run directory.
    callback
        Called with each `Progress` record.
    settings
        Keys of the config, which take precedence: ``method="nuts"``, ``ess=4000``, ``nuts={"chains": 8}``.

    Returns
    -------
    Posterior
        Under `torch.distributed`, the first process gets every cluster, and each other its own share.

    Raises
    ------
    InputError
        For a bad file or setting, before any long work.
    """
    folder = None if out is None else Path(out).expanduser()
    config = settings_for(catalog, config, folder, resume, settings)
    with ExitStack() as stack:
        share, whole = _share_out(catalog, config, folder, resume, stack)
        if share.finished and share.folder is not None:
            posterior = store.load(share.folder)
        else:
            posterior = _infer(share, whole, callback, stack)
    if report and whole is not None and posterior.path is not None:
        if callback:
            from pyhier.runtime.context import Progress

            callback(Progress("Writing the report", None, {}))
        _write_report(posterior, posterior.path)
    return posterior


def _infer(
    share: _Share,
    whole: Callable[[], Catalog] | None,
    callback: "Callable[[Progress], None] | None",
    stack: ExitStack,
) -> Posterior:
    from pyhier.inference.engine import infer
    from pyhier.runtime.context import RunContext

    folder, listeners = share.folder, [callback] if callback else []
    if folder is not None and whole is not None:
        from pyhier.report.tensorboard import TensorBoard

        listeners.append(stack.enter_context(TensorBoard(folder / "tensorboard")))

    def tell(progress: "Progress") -> None:
        for listener in listeners:
            listener(progress)

    checkpoints = None if folder is None else folder / directory.CHECKPOINTS
    context = RunContext(share.config.seed, _current_processes(), checkpoints, tell if listeners else None)
    posterior = infer(share.catalog, share.config, context, share.with_redshift)
    tables = context.processes.collect(posterior.clusters)
    if whole is not None:
        posterior.catalog = whole()
        posterior.clusters = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        if folder is not None:
            context.report("Writing the results")
            store.save(posterior, folder)
    posterior.path = folder
    return posterior


def _write_report(posterior: Posterior, folder: Path) -> None:
    """The fit is already safe on disk, and no fault in the page may hide it."""
    try:
        from pyhier.report.page import write_report

        missing = write_report(posterior, folder / "report.html")
        posterior.notes += tuple(f"The report lacks its {part}: {why}" for part, why in missing.items())
    except Exception as error:
        posterior.notes += (
            f"The fit is saved, but its report failed ({error!r}). Try: pyhier report {folder}",
        )
