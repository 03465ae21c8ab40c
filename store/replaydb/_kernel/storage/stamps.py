"""The stamp that says which of a set of shards a file is."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from replaydb._kernel.storage import schema, store_file, upgrade
from replaydb._kernel.storage.cursor import Cursor, name_of

# Shard 0 gives out every id, so the others' counters start above any that it will reach.
_BEYOND_ALL_IDS = 2**62
_COUNTERS = (schema.SHARD_NUMBER, "shard_count", "shard_set")


class Stamp(NamedTuple):
    number: int
    of: int
    store: int  # random, and the same in all the shards of a store


def create_shard(path: Path, stamp: Stamp) -> None:
    counters = [*zip(_COUNTERS, stamp, strict=True), (schema.NEXT_ID, _BEYOND_ALL_IDS if stamp.number else 1)]
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        upgrade.upgrade(draft := Path(scratch) / "new.duckdb")
        with store_file.attached(draft) as duck:
            Cursor(duck).execute(sa.insert(schema.counters).values(counters))
            duck.execute(f"CHECKPOINT {store_file.ALIAS}")
        store_file.replace(draft, path)


def stamp_in(cursor: Cursor) -> Stamp | None:
    counters = dict(cursor.all(f"FROM {name_of(schema.counters)}"))
    return Stamp(*(counters[name] for name in _COUNTERS)) if _COUNTERS[0] in counters else None
