"""Commands that read a store: info, top, sql and check."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import typer

import replaydb
from replaydb._client import display
from replaydb._core.sizes import format_size
from replaydb._features.studies.stored import StoredStudy
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT
from replaydb._store.handle import SQL_TIMEOUT
from replaydb._tools.cli import studies
from replaydb._tools.cli.app import FAILED, JsonOption, MemoryOption, StoreArgument, app, say, warn
from replaydb._tools.cli.options import ParamOption, WhereOption
from replaydb._tools.cli.tables import (
    CsvOption,
    Format,
    FormatOption,
    Quantity,
    chosen_format,
    print_json,
    print_rows,
    print_table,
)
from replaydb._tools.cli.text import counted

_LISTED = 40
_LARGEST_SHOWN_ARRAY = 64
_TOTALS = "name kind rows size evicted compressed staged episodes evaluated running queued best".split()
_OFTEN_UNUSED = ("rank", "on_policy", "stderr")
_BASIC_SETTINGS = ("budget", "capacity", "evict")


@app.command()
def info(
    store: StoreArgument,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show one collection in detail.")] = None,
    every: Annotated[bool, typer.Option("--all", help=f"List every collection, not the first {_LISTED}.")] = False,
    json: JsonOption = False,
) -> None:
    """Show what a store holds: rows, bytes, limits and best scores."""
    with replaydb.open(store, readonly=True) as db:
        if name is not None and (study := StoredStudy.find(db._connection, name)):
            if not json:
                _print_totals([study.stats()])
            return studies.describe(study, json)
        if name is not None:
            return _describe(db[name], json)
        collections, size = db.stats(), file_bytes(store)
    if json:
        return print_json({"file_bytes": size, "collections": list(map(msgspec.structs.asdict, collections))})
    on_disk = "" if size is None else f", {format_size(size)} on disk"
    say(f"{store}: {counted(len(collections), 'collection')}{on_disk}")
    if collections:
        _print_totals(collections if every else collections[:_LISTED])
    if len(collections) > _LISTED and not every:
        say(f"... and {len(collections) - _LISTED:,} more; --all lists them.")


def file_bytes(store: str) -> int | None:
    """The size of the file and its log, or None for a remote store."""
    if "://" in store:
        return None
    path, total = os.path.realpath(os.path.expanduser(store)), 0
    for file in (path, f"{path}.wal"):
        try:
            total += os.path.getsize(file)
        except FileNotFoundError:  # the log comes and goes
            continue
    return total


def _print_totals(collections: Sequence[replaydb.Stats]) -> None:
    shown = [display.summary(stats) for stats in collections]
    names = [name for name in _TOTALS if any(name in row for row in shown)]
    print()
    print_table(
        names, ([row[n] if n in ("name", "kind") else Quantity(row.get(n, "")) for n in names] for row in shown)
    )


def _describe(collection: replaydb.Buffer | replaydb.Search | replaydb.Episodes, json: bool) -> None:
    from replaydb._core.settings import DEFAULTS

    stats, encoder = collection.stats(), collection._encoder.current()
    settings, specs = msgspec.structs.asdict(encoder.settings), encoder.shown_fields
    if json:
        fields = [{"name": s.name, "dtype": s.dtype, "shape": s.shape, "compress": s.compress} for s in specs]
        details = {"sql_name": collection.sql_name, "settings": settings, "fields": fields}
        return print_json(msgspec.structs.asdict(stats) | details)
    _print_totals([stats])
    print()
    print_table(["field", "type"], [(spec.name, spec.describe()) for spec in specs])
    print()
    usual, always = DEFAULTS[encoder.description.kind], _BASIC_SETTINGS + ("score", "goal") * bool(settings["score"])
    notable = [name for name, value in settings.items() if name in always or value != getattr(usual, name)]
    print_table(["setting", "value"], [(name, str(settings[name])) for name in notable])


@app.command()
def top(
    store: StoreArgument,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A search, study or scored buffer, if there are several.")
    ] = None,
    k: Annotated[int, typer.Option("-k", "-n", min=0, help="How many rows.")] = 10,
    where: WhereOption = None,
    param: ParamOption = None,
    format: FormatOption = None,
    json: JsonOption = False,
    csv: CsvOption = False,
) -> None:
    """Show the best results of a search, evicted or not, or the best rows of a study or a scored buffer."""
    format, params = chosen_format(format, json, csv), param or None
    with replaydb.open(store, readonly=True) as db:
        name = _only_scored(db) if name is None else name
        if study := StoredStudy.find(db._connection, name):
            return studies.print_best(study, k, where, params, format)
        collection = db[name]
        if isinstance(collection, replaydb.Episodes) or not (score := collection._encoder.current().settings.score):
            raise replaydb.InvalidInput(
                f"{collection.name!r} has no score to rank its rows by. Use `replaydb sql` with ORDER BY."
            )
        batch = collection.top_k(k, where, params)
    columns: dict[str, list[Any]] = {"_id": batch.ids.tolist()}
    rows = list(batch.rows())
    for field in sorted(batch, key=lambda field: field != score):
        columns[field] = [_plain(row.get(field), format == Format.table) for row in rows]
    if isinstance(collection, replaydb.Search) and format in (Format.table, Format.csv):
        columns["action"] = columns.pop("action_str")
        if format == Format.table:
            for unused in [field for field in _OFTEN_UNUSED if field in columns and not any(columns[field])]:
                del columns[unused]
    print_rows(list(columns), zip(*columns.values(), strict=True), format)


def _only_scored(db: replaydb.Store) -> str:
    query = "SELECT collection FROM meta.collections WHERE score IS NOT NULL OR kind = 'study' ORDER BY ALL"
    names: list[str] = db.sql(query).column(0).to_pylist()
    if not names:
        raise replaydb.NotFound("The store holds no search, and no buffer with a score. See `replaydb info`.")
    if len(names) > 1:
        some = ", ".join(map(repr, names[:10])) + ", ..." * (len(names) > 10)
        raise replaydb.InvalidInput(f"The store has {len(names):,} collections with scores. Name one: {some}.")
    return names[0]


def _plain(value: Any, brief: bool) -> Any:
    if isinstance(value, dict):
        return {key: _plain(inner, brief) for key, inner in value.items()}
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if brief and value.size > _LARGEST_SHOWN_ARRAY:
        return f"{value.dtype}{list(value.shape)}"
    if value.dtype == np.float32:  # going through text gives 0.1, where widening gives 0.10000000149011612
        return np.asarray(value).astype(str).astype(np.float64).tolist()
    return value.tolist()


@app.command()
def sql(
    store: StoreArgument,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One read-only query, or - for standard input.")],
    param: ParamOption = None,
    format: FormatOption = None,
    json: JsonOption = False,
    csv: CsvOption = False,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Stop the query after this long; 0 means never.")
    ] = SQL_TIMEOUT,
    memory_limit: MemoryOption = DEFAULT_MEMORY_LIMIT,
    spill_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Temporary files that the query may use, such as 10GB.")
    ] = None,
) -> None:
    """Run a query, live or not. Every collection is a table by its name."""
    from replaydb._files.formatting import plain_rows

    format = chosen_format(format, json, csv)
    if query == "-":
        query = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    with replaydb.open(store, readonly=True, memory_limit=memory_limit) as db:
        result = db.sql_batches(query, param, timeout=timeout or None, spill_limit=spill_limit)
        print_rows(result.schema.names, (row for batch in result for row in plain_rows(batch)), format)


@app.command()
def check(store: StoreArgument, json: JsonOption = False) -> None:
    """Recount every total from the file. Exits with 1 if anything disagrees."""
    with replaydb.open(store, readonly=True) as db:
        problems = db.check()
    if json:
        print_json({"ok": not problems, "problems": problems})
    else:
        say("\n".join(problems) or f"{store}: ok")
        if problems:
            warn(f"{store}: {counted(len(problems), 'problem')}.")
    if problems:
        raise typer.Exit(FAILED)
