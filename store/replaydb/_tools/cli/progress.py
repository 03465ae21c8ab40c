"""Progress bars, which show only in a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from replaydb._tools.cli.app import err


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[..., None]]:
    """Gives a function of the work done, its total, and optionally a new label."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns, TimeElapsedColumn(), TimeRemainingColumn(), console=err, transient=True, disable=not err.is_terminal
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total, label=None: bar.update(task, completed=done, total=total, description=label)
