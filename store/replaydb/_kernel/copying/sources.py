"""The files to copy from, and how their ids are kept apart."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import duckdb
import sqlalchemy as sa

from replaydb._core.errors import BadFile, Error, FileMissing, InvalidInput
from replaydb._kernel.storage import catalog, schema, store_file
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.database import Database
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.stamps import Stamp, stamp_in


@dataclass
class InputStore:
    number: int
    alias: str
    path: Path
    entries: dict[str, Entry]
    stamp: Stamp | None
    highest_id: int
    counters: dict[str, int]
    store: int = 0  # the same for the shards of one store, and in the order given
    id_offset: int = 0

    def table(self, table: sa.Table | str) -> str:
        return f"{self.alias}.{table if isinstance(table, str) else name_of(table)}"


@contextmanager
def attached_to(
    database: Database, paths: Sequence[Path], bring: Callable[[Path, Path], Path], done: str
) -> Iterator[list[InputStore]]:
    """For an open store, whose DuckDB can reach only its own scratch folder.

    `bring` is given a path and a folder there, and returns a copy within reach that is of the current format.
    """
    prefix = f"other_{os.urandom(6).hex()}"
    aliases = [f"{prefix}_{number}" for number in range(len(paths))]
    try:
        stores = []
        for number, (path, alias) in enumerate(zip(paths, aliases, strict=True), 1):
            file = bring(path, database.scratch / alias)
            with database.reading() as reader:
                stores.append(_attached(reader.cursor, number, path, file, alias))
            if stores[-1].stamp:
                raise InvalidInput(f"{path} is one shard of a store. Merge the shards, and give the result.")
        yield stores
    except duckdb.Error as error:
        damaged = paths[0] if len(paths) == 1 else "A store"
        raise BadFile(f"{damaged} is damaged, so nothing was {done}. DuckDB said: {error}") from error
    finally:
        for alias in aliases:
            with suppress(Error, duckdb.Error), database.reading() as reader:
                reader.cursor.duck.execute(f"DETACH DATABASE IF EXISTS {alias}")
            shutil.rmtree(database.scratch / alias, ignore_errors=True)


def attach(cursor: Cursor, files: dict[Path, Path], partial: bool) -> tuple[list[InputStore], int]:
    """The sources, with each store's shards together, and the first id that none of them has used."""
    stores: dict[object, list[InputStore]] = defaultdict(list)
    for number, (path, file) in enumerate(files.items()):
        source = _attached(cursor, number, path, file, f"source_{number}")
        stores[source.stamp.store if source.stamp else path].append(source)
    offset = 0
    for store, members in enumerate(stores.values()):
        _check_complete(members, partial)
        members.sort(key=lambda source: source.stamp or ())
        for source in members:
            source.store, source.id_offset = store, offset
        offset += max(source.highest_id for source in members) + 1
    return [source for members in stores.values() for source in members], offset + 1


def _attached(cursor: Cursor, number: int, path: Path, file: Path, alias: str) -> InputStore:
    store_file.attach(cursor.duck, file, alias, "read")
    cursor.execute(f"USE {alias}")
    entries, stamp = catalog.load(cursor), stamp_in(cursor)
    used = [f"SELECT max(id) FROM {name}" for name in {entry.table_name for entry in entries.values()}]
    used += [f"SELECT max({care.row_ids}) FROM {name_of(t)}" for t, care in schema.tables().items() if care.row_ids]
    if stamp is None or not stamp.number:  # only the first shard counts ids
        used.append(f"SELECT value FROM {name_of(schema.counters)} WHERE name = '{schema.NEXT_ID}'")
    highest = max(value or 0 for (value,) in cursor.all(" UNION ALL ".join(used)))
    counters = dict(cursor.all(f"FROM {name_of(schema.counters)}"))
    cursor.execute(f"USE {store_file.ALIAS}")
    return InputStore(number, alias, path, entries, stamp, highest, counters)


def _check_complete(members: Sequence[InputStore], partial: bool) -> None:
    seen: dict[int, Path] = {}
    for source in members:
        if source.stamp and seen.setdefault(source.stamp.number, source.path) != source.path:
            raise InvalidInput(f"{seen[source.stamp.number]} and {source.path} are the same shard. Give only one.")
    if (stamp := members[0].stamp) and not partial and (missing := sorted(set(range(stamp.of)) - seen.keys())):
        raise FileMissing(
            f"{members[0].path} is one of {stamp.of} shards, and those numbered {missing} were not given. "
            "Add them, or pass partial=True (--partial) to merge what there is."
        )
