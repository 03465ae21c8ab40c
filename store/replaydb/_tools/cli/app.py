"""What all commands share: the application, common arguments, safe printing, and how errors end the program."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from typer.core import TyperGroup

import replaydb
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT

# Control characters, and the marks that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Exit codes. A command whose work found problems or had failures exits with FAILED too.
FAILED, INTERRUPTED = 1, 130

StoreArgument = Annotated[str, typer.Argument(metavar="STORE", help="The store's file, or replaydb://HOST:PORT.")]
StoresArgument = Annotated[
    list[str],
    typer.Argument(metavar="STORE...", help="A file or replaydb://HOST:PORT. Several, or a glob, are read as one."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON for programs.")]
MemoryOption = Annotated[
    str, typer.Option(metavar="SIZE", help="The owner process's memory limit, if this command starts it.")
]
StoreMemoryOption = Annotated[str, typer.Option(metavar="SIZE", help="How much memory the store may use.")]
QueryMemoryOption = Annotated[
    str, typer.Option(metavar="SIZE", help="The memory that a query may use in this process.")
]

_ORDER = """demo info top sql watch report ui run invalidate import
    export check backup restore compact upgrade repair delete clear drop""".split()


class _Commands(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _show_flags_bare(self.get_params(ctx))
        super().format_help(ctx, formatter)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            _show_flags_bare(command.get_params(ctx))
        return name, command, rest

    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(self.commands, key=lambda name: _ORDER.index(name) if name in _ORDER else len(_ORDER))

    def invoke(self, ctx: Any) -> Any:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:  # as with `| head`, which has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return None
        return result


def _show_flags_bare(parameters: Sequence[Any]) -> None:
    """Typer would show them as taking a <bool>, which they refuse."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = " "


app = typer.Typer(
    cls=_Commands,
    help="A persistent replay store for reinforcement learning and long black-box searches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# Users' text must never be read as markup.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"replaydb {replaydb.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def is_missing(store: str) -> bool:
    """Whether opening it for writing would make a new store."""
    path = Path(os.path.expanduser(store))
    return "://" not in store and not (os.path.isfile(path) and path.stat().st_size)


def connect(stores: Sequence[str], **limits: Any) -> replaydb.Connection:
    return replaydb.connect(stores[0] if len(stores) == 1 else stores, **limits)


def open_existing(store: str, memory_limit: str = DEFAULT_MEMORY_LIMIT) -> replaydb.Store:
    """Open a store for writing. A missing one is opened read-only, which says what is wrong with the path."""
    return replaydb.open(store, readonly=is_missing(store), memory_limit=memory_limit)


def say(text: str) -> None:
    print(printable(text, lines=True))


def warn(text: str) -> None:
    err.print(printable(text, lines=True), soft_wrap=True)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # programs get UTF-8, and a terminal what it can show
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        app(arguments, prog_name="replaydb")
    except (replaydb.Error, OSError) as error:
        warn(f"Error: {error}")
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def printable(text: str, *, lines: bool = False) -> str:
    """The text with whatever would steer a terminal spelled as an escape. `lines` keeps line ends and tabs."""
    return _UNSAFE.sub(lambda found: found[0] if lines and found[0] in "\n\t" else ascii(found[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[..., None]]:
    """It shows only in a terminal. Gives a function of the work done, its total, and optionally a new label."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns, TimeElapsedColumn(), TimeRemainingColumn(), console=err, transient=True, disable=not err.is_terminal
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total, label=None: bar.update(task, completed=done, total=total, description=label)
