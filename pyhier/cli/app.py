"""The `pyhier` command, on which each module of this package registers its own."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

UNTRUSTED = 3
_FIRST = ("fit", "check", "report", "relation", "predict", "compare", "simulate")  # in the help


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(dict.fromkeys([*_FIRST, *super().list_commands(ctx)]))


app = typer.Typer(cls=_Commands, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigOption = Annotated[
    Path | None, typer.Option(metavar="FILE.toml", help="Settings; options take precedence.")
]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set, so that the others keep the config's values."""
    return {name: value for name, value in options.items() if value is not None}


def _print_version(wanted: bool) -> None:
    if wanted:
        from pyhier import __version__

        print(f"pyhier {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    """Masses, concentrations and their population, from the weak-lensing profiles of galaxy clusters.

    Exit status: 0, done and trusted; 1, stopped by the system; 2, bad input or usage; 3, results written
    but not trusted.
    """
