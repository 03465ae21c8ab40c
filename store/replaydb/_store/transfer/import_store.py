"""Importing a collection from other stores, which may be live, closed, killed or of an older format."""

import glob
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from replaydb._client.sql import query_of, run_query
from replaydb._core import arguments, platform, settings
from replaydb._core.errors import AccessDenied, InvalidInput, NotFound
from replaydb._core.sql_text import view_name
from replaydb._files.source import is_database
from replaydb._kernel import protocol as p
from replaydb._store.transfer.imported import Imported, Progress
from replaydb._transport.address import memory_bytes
from replaydb._transport.election import Seat
from replaydb._transport.interface import Connection

SETTINGS = ("goal", "budget", "capacity", "evict")
_OPTIONS = (*SETTINGS, "shrink", "again", "repeats", "conflicts")
_CONFLICTS = ("keep", "replace", "mean", "latest", "first")


def names_stores(path: object) -> bool:
    """Whether it is a list, a glob, or a DuckDB file."""
    if isinstance(path, list | tuple):
        return True
    if not isinstance(path, str | os.PathLike) or "\0" in (text := os.path.expanduser(os.fsdecode(path))):
        return False
    if not os.path.exists(text):
        return text.endswith(".duckdb") or (glob.has_magic(text) and any(map(_is_store, glob.glob(text))))
    return _is_store(text)


def _is_store(name: str) -> bool:
    with suppress(OSError, ValueError):
        is_held = bool(Seat(Path(os.path.realpath(name))).holder()[0])  # a look would drop this process's own lock
        return is_held or is_database(Path(name))
    return False


def import_store(
    connection: Connection, given: Any, into: str | None, source: str | None, progress: Progress | None,
    options: Mapping[str, Any],
) -> Imported:  # fmt: skip
    from replaydb._store import runs  # which imports DuckDB

    if other := [n for n, value in options.items() if n not in _OPTIONS and value is not False and value is not None]:
        raise InvalidInput(f"A store's collection is copied as it is. Omit --{other[0].replace('_', '-')}.")
    if into is None and source is None:
        raise InvalidInput("Name the collection to copy, with --into, or with --source if it is to be renamed.")
    name = arguments.label("A collection's name", source if into is None else into)
    source = name if source is None else arguments.label("source", source)
    request = _request(name, source, options)
    own = _own_file(connection)
    sources = [runs.source_of(each) for each in (given if isinstance(given, list | tuple) else [given])]
    paths = [place for place in runs.labelled(sources).values() if place != own or source != name]
    if not paths:
        raise InvalidInput(f"Give the path of at least one store other than {own} itself.")
    scratch = platform.scratch_of(own)
    reader = runs.StoreReader(memory_bytes(p.DEFAULT_MEMORY_LIMIT), scratch if os.access(scratch, os.W_OK) else None)
    try:
        return _Import(connection, reader, request).run({str(path): path for path in paths}, progress)
    finally:
        reader.close()


def _request(name: str, source: str, options: Mapping[str, Any]) -> p.TakeIn:
    shrink, again, repeats = (arguments.flag(option, options[option]) for option in ("shrink", "again", "repeats"))
    if (conflicts := options["conflicts"]) is not None:
        arguments.one_of("conflicts", conflicts, _CONFLICTS)
    changes = settings.checked({setting: options[setting] for setting in SETTINGS})
    return p.TakeIn(name, source, {}, {}, changes, shrink, again, conflicts or ("mean" if repeats else None))


def _own_file(connection: Connection) -> Path:
    if connection.address.readonly:
        raise AccessDenied(p.READ_ONLY)
    if "://" in (location := connection.address.location) or not os.path.isfile(location):
        raise InvalidInput(
            "A store is imported only into one that was opened by its file. Run `replaydb import` on the server's "
            "host, or merge the shards first."
        )
    return Path(location)


class _Import:
    def __init__(self, connection: Connection, reader: Any, request: p.TakeIn) -> None:
        self._connection, self._reader, self._request = connection, reader, request

    def run(self, places: dict[str, Any], progress: Progress | None) -> Imported:
        request, call, notes = self._request, self._connection.call, list[str]()
        before = next((stats for stats in call(p.Summarize()).collections if stats.name == request.name), None)
        marks = {path: self._mark(place) for path, place in places.items()}
        for path in list(places) if before and not request.again else ():
            earlier = call(p.GetState(p.IMPORT_STATE, self._key(path)))
            if earlier and set(msgspec.json.decode(earlier)) & set(marks[path]):
                notes.append(f"{places.pop(path).name} was imported before, and is left out. --again takes it again.")
        if before and not places:
            return Imported(request.name, before.kind, 0, already=True)
        files = self._reader.private_copies(places)
        found = self._found(files, notes)
        read = sum(stats.evaluated if stats.kind == "search" else stats.rows for stats in found.values())
        if progress:
            progress(0, read)
        request.files = {path: str(files[path]) for path in found}
        request.receipts = {self._key(path): msgspec.json.encode(marks[path]) for path in found}
        first_id = call(request)
        if progress:
            progress(read, read)
        after, kept = call(p.GetStats(request.name)), read
        if after.kind != "study":
            newer = f"SELECT count(*) FROM {view_name(call(p.Open(after.name)).sql_name)} WHERE _id >= ?"
            kept = run_query(self._connection, newer, [first_id], None, None).read_all()[0][0].as_py()
        evicted = max(0, after.evicted - sum(stats.evicted for stats in [*found.values(), *filter(None, [before])]))
        episodes = sum(stats.episodes for stats in found.values())
        return Imported(after.name, after.kind, read, kept, evicted, notes=tuple(notes), episodes=episodes)

    def _key(self, path: str) -> str:
        return msgspec.json.encode([self._request.name, "store", path, self._request.source]).decode()

    def _mark(self, path: Path) -> list[str]:
        """Either shows that it is the same store. One of an older format gets a new id each time it is read."""
        query = query_of("SELECT value FROM _replaydb.counters WHERE name = 'store_id'", None, None, None, None)
        ids, found = self._reader.query(path, query).read_all()[0].to_pylist(), path.stat()
        return [*map(str, ids), f"{found.st_size} {found.st_mtime_ns}"]

    def _found(self, files: dict[str, Path], notes: list[str]) -> dict[str, p.Stats]:
        """The totals of the collection in each store that has it."""
        contents, source = self._reader.contents(files, float("inf")), self._request.source
        found = {path: stats for path, each in contents.items() for stats, _ in each if stats.name == source}
        if not found:
            names = list(dict.fromkeys(stats.name for each in contents.values() for stats, _ in each))
            raise NotFound(
                f"There is nothing named {source!r} in {next(iter(files))}{' or the others' * (len(files) > 1)}, but "
                f"{arguments.first_few(names) or 'nothing at all'}. Name the one to copy with source= (--source)."
            )
        notes += [f"{Path(path).name} has nothing named {source!r}." for path in files if path not in found]
        return found
