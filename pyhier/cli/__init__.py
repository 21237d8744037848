"""The command line: parse, call the public API, print."""

import gc
import io
import os
import signal
import sys

import typer

from pyhier.cli import analysis, catalogs, fit, report  # noqa: F401
from pyhier.cli.app import app
from pyhier.errors import InputError, ProcessError


def run(arguments: list[str]) -> int:
    """The exit status of one command."""
    try:
        return app(arguments or ["--help"], prog_name="pyhier", standalone_mode=False) or 0
    except typer.TyperException as error:
        message, status = error.format_message(), 2
    except InputError as error:
        message, status = str(error), 2
    except (OSError, ProcessError, MemoryError) as error:
        message, status = " ".join([str(error) or "out of memory", *getattr(error, "__notes__", ())]), 1
    # Under torchrun every process has the same bad input, and one message is enough.
    if status == 1 or os.environ.get("RANK", "0") == "0":
        print(f"error: {message}", file=sys.stderr)
    return status


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's warning, handled as Ctrl-C is
    # Threads that spin while they wait make a fit several times slower as soon as one core is busy.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Importing torch and astropy makes a million objects that live for ever. Scanning them again and
    # again, and once more at exit, takes a fifth of a small fit's time.
    gc.set_threshold(200_000, 50, 100)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a cluster's name may not fit the encoding
    status = run(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # all is done, and the exit status should say how
    gc.freeze()
    sys.exit(status)
