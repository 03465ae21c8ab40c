"""The import and export commands."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

import replaydb
from replaydb._features.studies.stored import StoredStudy
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT
from replaydb._store.transfer.imported import Imported
from replaydb._tools.cli import studies
from replaydb._tools.cli.app import JsonOption, MemoryOption, StoreArgument, app, counted, progress_bar, say, warn
from replaydb._tools.cli.options import BudgetOption, CapacityOption, EvictOption, Goal, ParamOption, WhereOption, given
from replaydb._tools.cli.tables import print_json
from replaydb._transport.election import Seat

_READING = "Reading the file (worked out from it unless given)"


@app.command("import")
def import_file(
    store: StoreArgument,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="CSV, TSV, xlsx, JSON, JSON Lines, Parquet, npz, HDF5, a Minari folder, "
            "Optuna's own files, or another store (a quoted glob for several).",
        ),
    ],
    into: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The collection to fill, created if need be; or a study's new name."),
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="The other store's collection, if --into renames it.")
    ] = None,
    study: Annotated[
        str | None, typer.Option(metavar="NAME", help="The Optuna study to copy, if the file has several.")
    ] = None,
    score: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that ranks the rows.")] = None,
    action: Annotated[
        str | None,
        typer.Option(metavar="PATTERN", help="Fill a search, with these columns as the action: 'lr,depth' or 'p_*'."),
    ] = None,
    goal: Annotated[Goal | None, typer.Option(help="Which scores are best, unless the file or the store says.")] = None,
    budget: BudgetOption = None,
    capacity: CapacityOption = None,
    evict: EvictOption = None,
    shrink: Annotated[bool, typer.Option("--shrink", help="Allow a limit that evicts rows which are held.")] = False,
    repeats: Annotated[
        bool, typer.Option("--repeats", help="Average the rows of an action, and any result that it has, as draws.")
    ] = False,
    conflicts: Annotated[
        str | None,
        typer.Option(
            metavar="keep|replace|mean",
            help="What becomes of a result that the file scores otherwise; mean is for stores.",
        ),
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Import the file even if it has been imported.")] = False,
    episodes: Annotated[
        bool | None,
        typer.Option(help="Fill an episode set from transitions; the default for known layouts.", show_default=False),
    ] = None,
    ends: Annotated[
        str | None, typer.Option(metavar="terminated|truncated", help="How episodes ended, if the file does not say.")
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(help="csv, tsv, xlsx, json, jsonl, parquet, npz, hdf5 or minari.", rich_help_panel=_READING),
    ] = None,
    separator: Annotated[str | None, typer.Option(help="One character, or 'tab'.", rich_help_panel=_READING)] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, '.' or ','.", rich_help_panel=_READING)] = None,
    encoding: Annotated[str | None, typer.Option(help="Such as utf-16 or cp1251.", rich_help_panel=_READING)] = None,
    header_line: Annotated[
        int | None, typer.Option(min=1, help="The line that names the columns.", rich_help_panel=_READING)
    ] = None,
    keep_totals: Annotated[
        bool, typer.Option("--keep-totals", help="Keep a last row that looks like totals.", rich_help_panel=_READING)
    ] = False,
    dates: Annotated[
        str | None, typer.Option(metavar="dmy|mdy|ymd", help="The order of a date's parts.", rich_help_panel=_READING)
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sheet of a workbook.", rich_help_panel=_READING)
    ] = None,
    text: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Columns to keep as written.", rich_help_panel=_READING)
    ] = None,
    skip: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Columns or arrays to leave out.", rich_help_panel=_READING)
    ] = None,
    memory_limit: MemoryOption = DEFAULT_MEMORY_LIMIT,
    json: JsonOption = False,
) -> None:
    """Load a file into a buffer, a search, an episode set or a study, all of it or nothing."""
    with _removed_on_failure(store), replaydb.open(store, memory_limit=memory_limit) as db:
        with progress_bar("Surveying") as show:
            done = db.import_file(
                file, into, score=score, action=action, again=again, repeats=repeats, format=format,
                separator=separator, decimal=decimal, encoding=encoding, header_line=header_line,
                keep_totals=keep_totals, dates=dates, sheet=sheet, text=text, skip=skip, episodes=episodes, ends=ends,
                study=study, source=source, shrink=shrink, conflicts=conflicts,
                progress=lambda rows, total: show(rows, total, "Reading" if rows < total else "Committing"),
                **given(goal=goal, budget=budget, capacity=capacity, evict=evict),
            )  # fmt: skip
        if copied := StoredStudy.find(db._connection, done.name):
            return studies.print_imported(file, done, copied, json)
        settings = db[done.name]._encoder.settings
    if json:
        report = {key: value for key, value in dataclasses.asdict(done).items() if key != "episodes" or value}
        return print_json(report | {"goal": settings.goal if settings.score else None})
    for note in done.notes:
        warn(f"Note: {note}")
    say(_summary(file, done))
    if settings.score and not done.already:
        best = "lowest" if settings.goal == "min" else "highest"
        say(f"The goal is {settings.goal}: the {best} {settings.score!r} is best.")


def _summary(file: Path, done: Imported) -> str:
    if done.already:
        return f"{file.name} is already in {done.name!r}, so nothing was changed. --again imports it once more."
    others = "".join(f", {count:,} {what}" for what in ("failed", "skipped") if (count := getattr(done, what)))
    kind, read = done.kind, counted(done.read, "row")
    if kind == "episodes":
        kind, read = "episode set", f"{counted(done.read, 'step')} of {counted(done.episodes, 'episode')}"
    return (
        f"Imported {file.name} into the {kind} {done.name!r}: {read} read, "
        f"{done.kept:,} kept, {done.evicted:,} evicted{others}."
    )


@contextmanager
def _removed_on_failure(store: str) -> Iterator[None]:
    """If the work fails, take back a store that it created, unless another process has begun to use it."""
    path = os.path.realpath(os.path.expanduser(store))
    is_new = "://" not in store and not os.path.lexists(path)
    try:
        yield
    except BaseException:
        if is_new and not Seat(Path(path)).holder()[0]:
            # Opening it in this process keeps everyone else out between the look and the removal.
            with suppress(replaydb.Error, OSError), replaydb.open(path, readonly=True, in_process=True) as db:
                if not list(db) and not len(db.state):
                    os.unlink(path)
        raise


@app.command()
def export(
    store: StoreArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A buffer, search, episode set or study.")],
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Ends in .parquet, .csv, .jsonl or .npz; or a Minari id or folder.")
    ],
    where: WhereOption = None,
    param: ParamOption = None,
    history: Annotated[
        bool, typer.Option("--history", help="Give a search's file the columns digest and params too.")
    ] = False,
    format: Annotated[
        str | None, typer.Option(help="parquet, csv, jsonl, npz or minari, whatever FILE ends in.")
    ] = None,
    memory_limit: MemoryOption = DEFAULT_MEMORY_LIMIT,
    json: JsonOption = False,
) -> None:
    """Write a collection's rows to a file, in bounded memory."""
    with replaydb.open(store, readonly=True, memory_limit=memory_limit) as db, progress_bar("Exporting") as show:
        rows = db.export(name, file, where, param or None, format=format, progress=show, history=history)
    if json:
        return print_json({"name": name, "file": str(file), "rows": rows})
    say(f"Wrote {counted(rows, 'row')} of {name!r} to {file}.")
