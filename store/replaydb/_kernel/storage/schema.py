"""The catalog as it is today, to which features add tables. Only the revisions in migrations/ create or change it.

No table has an index, since one would block migrations and the reclaiming of deleted rows. The first
column of each table that commits write to is its key. Times are microseconds since 1970, UTC.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from replaydb._core import features

REVISION = "0003"
CATALOG_SCHEMA = "_replaydb"
ROWS_SCHEMA = "_replaydb_rows"  # tables of users' fields, which `fields` describes
VIEWS_SCHEMA = "meta"
HISTORY_SCHEMA = "history"  # views of all that collections have ever had

# Names in `counters`.
NEXT_ID = "next_id"  # no row id from here on has been given out
SHARD_NUMBER = "shard_number"  # only a shard has it
ID_FLOOR = "id_floor"  # restored rows may have any id below it
LAST_COMMIT = "last_commit"  # the number of the last commit that the tables hold
LOG_ID = "log_id"  # names the commit log that continues the tables; a clean close removes it
UNFINISHED_UPGRADE = "unfinished_upgrade"  # the revisions have run, and `upgrade.finish` has not
RETIRED_ID = "dropped_study"  # the highest id of a dropped collection whose kind never uses one again
KEPT_NUMBER = "kept_number"  # no numbered record that a checkpoint may need is above it
STORE_ID = "store_id"  # random, and the same in copies
IS_BACKUP = "is_backup"  # the file was written by `backup`
IS_MERGED = "is_merged"  # it, or the store that it is a copy of, was written by `merge`

metadata = sa.MetaData(schema=CATALOG_SCHEMA)


@dataclass(frozen=True, kw_only=True)
class Care:
    """What backups, restores, merges and the tidying of the file must know of a table."""

    row_size: str | None = None  # SQL, if its rows may be large
    numbered: bool = False  # its key `number` is from a sequence that all such tables share
    row_ids: str | None = None  # a column that holds rows' ids
    is_of_holds: bool = False  # it says who holds what, so it is never restored
    disowned: str | None = None  # "... WHERE ...", after SET, where holders will never end anything
    restored: Callable[[int], dict[str, str]] = lambda _: {}  # SQL for columns, given the collection's new id


def declare(name: str, care: Care | None = None, /, **columns: Any) -> sa.Table:
    declared = (sa.Column(column, kind) for column, kind in columns.items())
    return sa.Table(name, metadata, *declared, info={"care": care or Care()})


def care_of(table: sa.Table) -> Care:
    care: Care = table.info["care"]
    return care


def tables() -> dict[sa.Table, Care]:
    """The features' too."""
    features.load("engine")
    return {each: care_of(each) for each in metadata.tables.values()}


def numbered() -> list[sa.Table]:
    return [each for each, care in tables().items() if care.numbered]


INT, TEXT, REAL, BLOB, BOOL = sa.BigInteger, sa.String, sa.Double, sa.LargeBinary, sa.Boolean

collections = declare("collections", id=INT, name=TEXT, kind=TEXT, sql_name=TEXT, rows_table=TEXT, settings=TEXT)
fields = declare(
    "fields", collection=INT, position=INT, path=TEXT, dtype=TEXT, shape=TEXT, compressed=BOOL, widens=BOOL,
    column_name=TEXT, late=TEXT,
)  # fmt: skip
counters = declare("counters", name=TEXT, value=INT)
receipts = declare("receipts", client=TEXT, last_write=INT, time=INT, answer=INT)
state = declare("state", Care(row_size="octet_length(value)"), key=TEXT, value=BLOB, readable=TEXT)
usage = declare(
    "usage", Care(numbered=True, row_size="octet_length(seqs) + octet_length(marks)"),
    number=INT, collection=INT, part=TEXT, kind=TEXT, seqs=BLOB, marks=BLOB, repeats=BLOB, peak=REAL
)  # fmt: skip
evictions = declare(
    "evictions", Care(numbered=True),
    number=INT, collection=INT, part=TEXT, time=INT, row_count=INT, bytes=INT, scored=INT,
    score_min=REAL, score_sum=REAL, score_max=REAL,
)  # fmt: skip
pins = declare("pins", Care(numbered=True, row_ids="row_id"), number=INT, collection=INT, row_id=INT, time=INT)
codes = declare(
    "codes", Care(row_ids="id"),
    collection=INT, part=TEXT, seq=INT, id=INT, tick=INT, time=INT, priority=REAL,
    variable_bytes=INT, score=REAL, code=BLOB,
)  # fmt: skip

checkpoints = declare("checkpoints", number=INT, name=TEXT, time=INT)
# See kept.py. `owner` is a collection's id, under a name that keeps these from passing for its records.
lots = declare("lots", lot=INT, source=TEXT, how=TEXT, owner=INT, since=INT, until=INT, row_count=INT, bytes=INT)
beginnings = declare("beginnings", after=INT, source=TEXT, owner=INT, part=TEXT, first=INT)

HOLDS = Care(is_of_holds=True, disowned="process = 'none' WHERE client IS NOT NULL")
