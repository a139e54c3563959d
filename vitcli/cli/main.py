"""The `vitcli` program."""

import io
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Annotated, NoReturn

import typer

from vitcli import __version__
from vitcli.cli.grouping import add_command
from vitcli.cli.signals import interrupt_on_signals
from vitcli.cli.standard_streams import replace_closed_streams
from vitcli.errors import TargetMissedError, TrainingFailedError, VitcliError
from vitcli.output.text import printable

# As torch, OpenVINO, C++, the system's loader and Python's threads word it.
FAILED_ALLOCATION = re.compile(
    r"(can't|cannot|failed to) allocate|not enough memory|bad.alloc|failed to map segment"
    r"|can't start new thread",
    re.IGNORECASE,
)

COMMANDS = {
    "classify": "classify",
    "embed": "embed",
    "search": "search",
    "inspect": "inspect",
    "train": "train",
    "eval": "evaluate",
    "optimize": "optimize",
    "explain": "explain",
    "export": "export",
}
"""Each is the function of that name, in the module of that name."""


def make_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    # Plain help: rich's would take longer to import than all the rest.
    app = typer.Typer(
        name="vitcli",
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in names:
        add_command(app, name, pkgutil.resolve_name("vitcli.cli.{0}:{0}".format(COMMANDS[name])))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"vitcli {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run Vision Transformers over files, folders and pipes.

    \b
    Examples:
      vitcli classify photos -w google/vit-base-patch16-224
      vitcli train fruit -w facebook/dinov2-small -o fruit.safetensors
    """


def main() -> None:
    replace_closed_streams()
    # numpy's idle BLAS threads would spin on the engine's cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    warnings.filterwarnings("ignore", module=r"PIL\.")  # oddities of single files
    interrupt_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # A run builds only its own command.
        make_app(COMMANDS.keys() & sys.argv[1:2] or COMMANDS)(prog_name="vitcli")
    except VitcliError as error:
        _fail(str(error), 1 if isinstance(error, TrainingFailedError | TargetMissedError) else 2)
    except (MemoryError, RuntimeError, OSError, ImportError) as error:
        if not isinstance(error, MemoryError) and not FAILED_ALLOCATION.search(str(error)):
            raise
        lacking = "threads or memory" if "new thread" in str(error) else "memory"
        what = " ".join([f"ran out of {lacking}", *getattr(error, "__notes__", ())])
        _fail(f"{what}. Allow more, or lower --threads, --batch-size or --max-pixels.", 2)


def _fail(message: str, code: int) -> NoReturn:
    print(f"Error: {printable(message).rstrip()}", file=sys.stderr)
    sys.exit(code)
