"""Commands that read a store: info, top, sql and check."""

import glob
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from json import loads
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import typer

import replaydb
from replaydb._client import display
from replaydb._client.params import Params, expression
from replaydb._core.arguments import first_few
from replaydb._core.settings import DEFAULTS, Settings
from replaydb._core.sizes import format_size
from replaydb._core.sql_text import quote
from replaydb._files.source import belongs_to_database
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT
from replaydb._store.handle import SQL_TIMEOUT
from replaydb._tools.cli import studies
from replaydb._tools.cli.app import (
    FAILED,
    JsonOption,
    QueryMemoryOption,
    StoreArgument,
    StoresArgument,
    app,
    connect,
    counted,
    say,
    warn,
)
from replaydb._tools.cli.options import ParamOption, VersionOption, WhereOption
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
from replaydb._tools.report.subject import Subject, subject_of, version_label

_LISTED = 40
_LISTED_CHECKPOINTS = 5
_LARGEST_SHOWN_ARRAY = 64
_TOTALS = (
    "run name kind version rows size evicted compressed staged episodes evaluated running queued kept best".split()
)
_OFTEN_UNUSED = ("rank", "on_policy", "stderr")
_BASIC_SETTINGS = ("budget", "capacity", "evict")


MoreArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[STORE]... [NAME]", help="More stores, to read as one; and last, a collection's name."),
]


def _stores_and_name(first: str, more: list[str] | None) -> tuple[list[str], str | None]:
    *stores, last = [first, *(more or [])]
    if not stores or "://" in last or ".duckdb" in last or any(map(_is_of_a_store, [last, *glob.glob(last)])):
        return [*stores, last], None
    return stores, last


def _is_of_a_store(name: str) -> bool:
    """A shell's glob also matches the logs beside a store."""
    with suppress(OSError):
        return belongs_to_database(Path(os.path.expanduser(name)))
    return False


@app.command()
def info(
    store: StoreArgument,
    name: MoreArgument = None,
    every: Annotated[bool, typer.Option("--all", help=f"List every collection, not the first {_LISTED}.")] = False,
    json: JsonOption = False,
) -> None:
    """Show what stores hold: rows, bytes, limits and best scores. With a name, that collection in detail."""
    stores, wanted = _stores_and_name(store, name)
    with connect(stores) as con:
        contents = con._contents()
        if wanted is not None and not con._is_union:
            return _describe(subject_of(con, contents, wanted), json)
        listed = [
            (stats, _labels(description.settings, run if con._is_union else None))
            for run, each in contents.items()
            for stats, description in each
            if wanted in (None, stats.name)
        ]
        if wanted is not None and not listed:
            subject_of(con, contents, wanted)  # which says what there is
        checkpoints = [] if wanted else con.sql("FROM meta.checkpoints ORDER BY time").to_pylist()
        sizes = [file_bytes(str(at)) if isinstance(at, Path) else None for at in con._places().values()]
    size = None if None in sizes else sum(filter(None, sizes))
    if json:
        collections = [labels | msgspec.structs.asdict(stats) for stats, labels in listed]
        return print_json(
            {"file_bytes": size, "collections": collections} | ({"checkpoints": checkpoints} if checkpoints else {})
        )
    on_disk = "" if size is None else f", {format_size(size)} on disk"
    say(f"{counted(len(contents), 'store') if con._is_union else store}: {counted(len(listed), 'collection')}{on_disk}")
    if listed:
        shown = listed if every else listed[:_LISTED]
        _print_totals([labels | display.summary(stats) for stats, labels in shown])
    if len(listed) > _LISTED and not every:
        say(f"... and {len(listed) - _LISTED:,} more; --all lists them.")
    if checkpoints:
        newest = checkpoints if every else checkpoints[-_LISTED_CHECKPOINTS:]
        say(f"\n{counted(len(checkpoints), 'checkpoint')}" + f", the newest {len(newest)}:" * (newest != checkpoints))
        cells = (
            c | {"time": f"{c['time']:%Y-%m-%d %H:%M:%S} UTC", "bytes": Quantity(format_size(c["bytes"]))}
            for c in newest
        )
        print_table(list(newest[0]), (list(each.values()) for each in cells))


def _labels(settings: Settings, run: str | None = None) -> dict[str, str]:
    """What a collection's totals are of, where that needs saying."""
    return {name: text for name, text in (("run", run), ("version", version_label(settings))) if text}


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


def _print_totals(shown: Sequence[dict[str, str]]) -> None:
    names = [name for name in _TOTALS if any(name in row for row in shown)]
    print()
    print_table(
        names,
        (
            [row.get(n, "") if n in ("run", "name", "kind", "version") else Quantity(row.get(n, "")) for n in names]
            for row in shown
        ),
    )


def _describe(subject: Subject, json: bool) -> None:
    stats, settings, specs = subject.stats, msgspec.structs.asdict(subject.settings), subject.fields
    if not json:
        _print_totals([_labels(subject.settings) | display.summary(stats)])
    if subject.kind == "study":
        return studies.describe(subject.study, stats, json)
    if json:
        fields = [{"name": s.name, "dtype": s.dtype, "shape": s.shape, "compress": s.compress} for s in specs]
        details = {"sql_name": subject.sql_name, "settings": settings, "fields": fields}
        return print_json(msgspec.structs.asdict(stats) | details)
    print()
    print_table(["field", "type"], [(spec.name, spec.describe()) for spec in specs])
    print()
    usual, always = DEFAULTS[subject.kind], _BASIC_SETTINGS + ("score", "goal") * bool(settings["score"])
    notable = [name for name, value in settings.items() if name in always or value != getattr(usual, name)]
    print_table(["setting", "value"], [(name, str(settings[name])) for name in notable])


@app.command()
def top(
    store: StoreArgument,
    name: MoreArgument = None,
    k: Annotated[int, typer.Option("-k", "-n", min=0, help="How many rows.")] = 10,
    where: WhereOption = None,
    param: ParamOption = None,
    version: VersionOption = None,
    format: FormatOption = None,
    json: JsonOption = False,
    csv: CsvOption = False,
) -> None:
    """Show the best results of a search, evicted or not, or the best rows of a study or a scored buffer."""
    format, params = chosen_format(format, json, csv), param or None
    stores, wanted = _stores_and_name(store, name)
    with connect(stores) as con:
        wanted = _only_scored(con) if wanted is None else wanted
        _choose_version(subject := subject_of(con, con._contents(), wanted), version)
        if con._is_union or subject.kind == "study":
            return _print_top_by_sql(subject, k, where, params, format)
    with replaydb.open(store, readonly=True) as db:
        collection = db[wanted] if version is None else replaydb.Search(db._connection, wanted, None, version)
        if isinstance(collection, replaydb.Episodes) or not (score := collection._encoder.current().settings.score):
            raise _no_score(wanted)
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


def _choose_version(subject: Subject, version: str | None) -> None:
    known, name = subject.known_versions, subject.name
    if version is not None and subject.kind != "search":
        raise replaydb.InvalidInput(f"{name!r} is not a search, so it has no versions. Omit --version.")
    if version is not None and version not in known:
        raise replaydb.NotFound(f"{name!r} has no version {version!r}. It has {first_few(known)}.")
    subject.version = version
    if version is None and len(known) > 1:
        shown = first_few(sorted(set(subject.shown_versions)))
        warn(f"These are of the latest version, {shown}. --version chooses among {first_few(known)}.")


def _no_score(name: str) -> replaydb.Error:
    return replaydb.InvalidInput(f"{name!r} has no score to rank its rows by. Use `replaydb sql` with ORDER BY.")


def _print_top_by_sql(subject: Subject, k: int, where: str | None, params: Params, format: Format) -> None:
    from replaydb._files.formatting import plain_rows

    if subject.kind == "study":
        return studies.print_best(subject.study, k, where, params, format)
    if subject.kind == "episodes" or not subject.score:
        raise _no_score(subject.name)
    score, is_search = subject.column(subject.score.path), subject.kind == "search"
    hidden = {subject.score.name, *(["action_str"] * is_search), *_OFTEN_UNUSED * (format == Format.table)}
    fields = [
        s
        for s in subject.specs
        if s.name not in hidden and (format != Format.table or s.elements <= _LARGEST_SHOWN_ARRAY)
    ]
    shown = [f"{subject.column(spec.path)} AS {quote(spec.name)}" for spec in (subject.score, *fields)]
    source = f"FROM {subject.results if is_search else subject.view}"
    if where is not None:
        source += f" WHERE (\n{expression('where', where)}\n)"
    best = subject.reader.sql_batches(
        f"SELECT {', '.join([subject.run, '_id', *shown, *['v.action_str AS action'] * is_search])} FROM ({source}) v "
        f"WHERE {score} IS NOT NULL ORDER BY {score} {'DESC' if subject.settings.goal == 'max' else 'ASC'}, 1, v._seq "
        f"LIMIT {min(k, 2**62)}",
        params,
    )
    rows = (row for batch in best for row in plain_rows(batch))
    if is_search and format in (Format.json, Format.jsonl):
        rows = ((*row[:-1], row[-1] and loads(row[-1])) for row in rows)
    print_rows(best.schema.names, rows, format)


def _only_scored(db: replaydb.Connection) -> str:
    query = "SELECT DISTINCT collection FROM meta.collections WHERE score IS NOT NULL OR kind = 'study' ORDER BY ALL"
    names: list[str] = db.sql(query).column(0).to_pylist()
    if not names:
        raise replaydb.NotFound("The store holds no search, and no buffer with a score. See `replaydb info`.")
    if len(names) > 1:
        raise replaydb.InvalidInput(
            f"The store has {len(names):,} collections with scores. Name one: {first_few(names)}."
        )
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
    store: StoresArgument,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One read-only query, or - for standard input.")],
    param: ParamOption = None,
    format: FormatOption = None,
    json: JsonOption = False,
    csv: CsvOption = False,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Stop the query after this long; 0 means never.")
    ] = SQL_TIMEOUT,
    memory_limit: QueryMemoryOption = DEFAULT_MEMORY_LIMIT,
    spill_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Temporary files that the query may use, such as 10GB.")
    ] = None,
) -> None:
    """Run a query, live or not. Every collection is a table by its name; over several stores it has _run."""
    from replaydb._files.formatting import plain_rows

    format = chosen_format(format, json, csv)
    if query == "-":
        query = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    with connect(store, memory_limit=memory_limit) as con:
        result = con.sql_batches(query, param, timeout=timeout or None, spill_limit=spill_limit)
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
