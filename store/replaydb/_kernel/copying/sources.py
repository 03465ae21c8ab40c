"""The files to copy from, and how their ids are kept apart."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from replaydb._core.errors import FileMissing, InvalidInput
from replaydb._kernel.commit import recovery
from replaydb._kernel.storage import catalog, schema, store_file
from replaydb._kernel.storage.cursor import Cursor, name_of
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


def readable(path: Path, folder: Path, memory: int) -> Path:
    """The store's own file or, if it was killed or is of an older format, an up-to-date copy in the folder."""
    return recovery.current_copy(path, folder, memory) if recovery.needs_copy(path) else path


def attach(cursor: Cursor, files: dict[Path, Path], partial: bool) -> tuple[list[InputStore], int]:
    """The sources, with each store's shards together, and the first id that none of them has used."""
    stores: dict[object, list[InputStore]] = defaultdict(list)
    for number, (path, file) in enumerate(files.items()):
        source = attached(cursor, number, path, file, f"source_{number}")
        stores[source.stamp.store if source.stamp else path].append(source)
    offset = 0
    for store, members in enumerate(stores.values()):
        _check_complete(members, partial)
        members.sort(key=lambda source: source.stamp or ())
        for source in members:
            source.store, source.id_offset = store, offset
        offset += max(source.highest_id for source in members) + 1
    return [source for members in stores.values() for source in members], offset + 1


def attached(cursor: Cursor, number: int, path: Path, file: Path, alias: str) -> InputStore:
    store_file.attach(cursor.duck, file, alias, "read")
    cursor.execute(f"USE {alias}")
    entries, stamp = catalog.load(cursor), stamp_in(cursor)
    used = [f"SELECT max(id) FROM {name}" for name in {entry.table_name for entry in entries.values()}]
    used += [f"SELECT max({care.row_ids}) FROM {name_of(t)}" for t, care in schema.tables().items() if care.row_ids]
    if stamp is None or not stamp.number:  # only the first shard counts ids
        used.append(f"SELECT value FROM {name_of(schema.counters)} WHERE name = 'next_id'")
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
