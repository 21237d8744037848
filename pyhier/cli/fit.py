"""`pyhier fit`."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from pyhier.cli.app import UNTRUSTED, ConfigOption, app, given
from pyhier.errors import InputError, ProcessError


@contextmanager
def _process_group(device: str) -> Iterator[int]:
    """Join the other processes that torchrun started, if any. Yields this one's rank."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield 0
        return
    import torch

    from pyhier.runtime.devices import choose_device, take_own_gpu

    on_gpu = choose_device(device).type == "cuda"
    if on_gpu:
        take_own_gpu()
    torch.distributed.init_process_group("nccl" if on_gpu else "gloo")
    try:
        yield torch.distributed.get_rank()
    finally:
        # Gloo's threads can abort a process that exits without this. NCCL would wait here for a dead peer.
        if not on_gpu or sys.exception() is None:
            torch.distributed.destroy_process_group()


@app.command()
def fit(
    catalog: Annotated[
        Path | None, typer.Argument(help="Shear profiles. Default: a simulated sample.")
    ] = None,
    config: ConfigOption = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new run directory. Default: under runs/.")
    ] = None,
    method: Annotated[Literal["svi", "nuts"] | None, Option(help="Default: svi.")] = None,
    latents: Annotated[
        Literal["integrated", "sampled"] | None, Option(help="How clusters are treated. Default: integrated.")
    ] = None,
    ess: Annotated[
        int | None, Option(help="Effective sample size for every parameter. Default: 2000.")
    ] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    device: Annotated[
        str | None, Option(metavar="[auto|cpu|cuda]", help="Default: a GPU if the work repays one.")
    ] = None,
    observable: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A further observable, such as richness. Repeat for more."),
    ] = None,
    mass_definition: Annotated[
        str | None, Option(metavar="NAME", help="Such as 500c, 200m or vir. Default: 200c.")
    ] = None,
    chains: Annotated[int | None, Option(help="NUTS chains. Default: 4.")] = None,
    warmup: Annotated[int | None, Option(help="NUTS warm-up draws for each chain.")] = None,
    target_accept: Annotated[float | None, Option(help="NUTS target acceptance rate.")] = None,
    max_tree_depth: Annotated[int | None, Option(help="NUTS tree depth. Default: 10.")] = None,
    no_report: Annotated[bool, Option("--no-report", help="Do not write report.html.")] = False,
    resume: Annotated[bool, Option("--resume", help="Finish the interrupted run in --out.")] = False,
) -> None:
    """Fit the population and every cluster, and say whether to trust the result."""
    import pyhier
    from pyhier.report.terminal import print_or_drop, progress_bar, summary_text
    from pyhier.run.directory import new_name
    from pyhier.run.inputs import settings_for

    nuts = given(chains=chains, warmup=warmup, target_accept=target_accept, max_tree_depth=max_tree_depth)
    options = given(
        method=method,
        latents=latents,
        ess=ess,
        seed=seed,
        device=device,
        nuts=nuts,
        catalog=given(observables=observable),
        model=given(mass_definition=mass_definition),
    )
    settings = settings_for(catalog, config, out, resume, options)
    if nuts and settings.method != "nuts":
        raise InputError(f"--{next(iter(nuts)).replace('_', '-')} needs --method nuts")
    out = out or new_name(Path(catalog or settings.catalog.path or "sample").name.partition(".")[0] or "run")
    again = f"To finish the run: pyhier fit --resume --out {shlex.quote(str(out))}"
    try:
        with _process_group(settings.device) as rank, nullcontext() if rank else progress_bar() as show:
            posterior = pyhier.fit(
                catalog, settings, out=out, resume=resume, report=not no_report, callback=show
            )
    except KeyboardInterrupt:
        print("Stopped.", again if (out / "config.toml").exists() else "", file=sys.stderr)
        raise typer.Exit(130) from None
    except (OSError, ProcessError, MemoryError) as error:
        error.add_note(f"\n{again}")
        raise
    if rank == 0:
        print_or_drop(summary_text(posterior), sys.stdout)
        if not posterior.trusted:
            raise typer.Exit(UNTRUSTED)
