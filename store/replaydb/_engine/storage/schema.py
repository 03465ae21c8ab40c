"""The catalog as it is today. Only the revisions in migrations/ create or change it.

No table has an index, since one would block migrations and the reclaiming of deleted rows. The first
column of each table that commits write to is its key. Times are microseconds since 1970, UTC.
"""

from typing import Any

import sqlalchemy as sa

REVISION = "0003"
CATALOG_SCHEMA = "_replaydb"
ROWS_SCHEMA = "_replaydb_rows"  # tables of users' fields, which `fields` describes
VIEWS_SCHEMA = "meta"
HISTORY_SCHEMA = "history"  # a view of each search's results

# Names in `counters`.
NEXT_ID = "next_id"  # no row id from here on has been given out
SHARD_NUMBER = "shard_number"  # only a shard has it
ID_FLOOR = "id_floor"  # restored rows may have any id below it
LAST_COMMIT = "last_commit"  # the number of the last commit that the tables hold
LOG_ID = "log_id"  # names the commit log that continues the tables; a clean close removes it
UNFINISHED_UPGRADE = "unfinished_upgrade"  # the revisions have run, and `upgrade.finish` has not
STORE_ID = "store_id"  # random, and the same in copies
IS_BACKUP = "is_backup"  # the file was written by `backup`
IS_MERGED = "is_merged"  # it, or the store that it is a copy of, was written by `merge`
DROPPED_STUDY = "dropped_study"  # the highest id of a study that was dropped; no study gets it again

metadata = sa.MetaData(schema=CATALOG_SCHEMA)


def _table(name: str, /, **columns: Any) -> sa.Table:
    return sa.Table(name, metadata, *(sa.Column(column, kind) for column, kind in columns.items()))


_INT, _TEXT, _REAL, _BLOB, _BOOL = sa.BigInteger, sa.String, sa.Double, sa.LargeBinary, sa.Boolean

collections = _table("collections", id=_INT, name=_TEXT, kind=_TEXT, sql_name=_TEXT, rows_table=_TEXT, settings=_TEXT)
fields = _table(
    "fields", collection=_INT, position=_INT, path=_TEXT, dtype=_TEXT, shape=_TEXT, compressed=_BOOL, widens=_BOOL,
    column_name=_TEXT, late=_TEXT,
)  # fmt: skip
counters = _table("counters", name=_TEXT, value=_INT)
receipts = _table("receipts", client=_TEXT, last_write=_INT, time=_INT, answer=_INT)
state = _table("state", key=_TEXT, value=_BLOB, readable=_TEXT)
usage = _table(
    "usage", number=_INT, collection=_INT, part=_TEXT, kind=_TEXT, seqs=_BLOB, marks=_BLOB, repeats=_BLOB, peak=_REAL
)  # fmt: skip
evictions = _table(
    "evictions", number=_INT, collection=_INT, part=_TEXT, time=_INT, row_count=_INT, bytes=_INT, scored=_INT,
    score_min=_REAL, score_sum=_REAL, score_max=_REAL,
)  # fmt: skip
attempts = _table(
    "attempts", number=_INT, collection=_INT, digest=_BLOB, action=_TEXT, status=_TEXT, source=_TEXT, final=_BOOL,
    score=_REAL, row_id=_INT, worker=_TEXT, token=_TEXT, started=_INT, finished=_INT, error=_TEXT, form=_TEXT,
    parents=_BLOB, repeats=_INT, mean=_REAL, spread=_REAL, objectives=_TEXT, program=_TEXT, replay=_BOOL,
    kept_bytes=_INT, withdrawal=_TEXT, on_policy=_BOOL, old_spelling=_TEXT,
)  # fmt: skip
claims = _table(
    "claims", token=_TEXT, collection=_INT, digest=_BLOB, action=_TEXT, started=_INT, client=_TEXT, worker=_TEXT,
    process=_TEXT, doubts=_BLOB,
)  # fmt: skip
leases = _table(
    "leases", token=_TEXT, collection=_INT, ids=_BLOB, room_rows=_INT, room_bytes=_INT, started=_INT, client=_TEXT,
    worker=_TEXT, process=_TEXT,
)  # fmt: skip
queue = _table(
    "queue", number=_INT, collection=_INT, digest=_BLOB, action=_TEXT, time=_INT, form=_TEXT, priority=_REAL,
    old_spelling=_TEXT,
)  # fmt: skip
action_types = _table("action_types", collection=_INT, types=_TEXT)
episodes = _table(
    "episodes", episode=_INT, collection=_INT, stream=_TEXT, status=_TEXT, length=_INT, total_reward=_REAL,
    started=_INT, ended=_INT, client=_TEXT, worker=_TEXT, process=_TEXT,
)  # fmt: skip
arrays = _table("arrays", key=_TEXT, collection=_INT, name=_TEXT, value=_BLOB)
codes = _table(
    "codes", collection=_INT, part=_TEXT, seq=_INT, id=_INT, tick=_INT, time=_INT, priority=_REAL,
    variable_bytes=_INT, score=_REAL, code=_BLOB,
)  # fmt: skip
studies = _table("studies", collection=_INT, directions=_TEXT, token=_INT)
study_attrs = _table("study_attrs", key=_TEXT, collection=_INT, position=_INT, scope=_TEXT, name=_TEXT, value=_TEXT)
parameters = _table(
    "parameters", key=_TEXT, collection=_INT, position=_INT, name=_TEXT, sql_type=_TEXT, distribution=_TEXT
)  # fmt: skip
trials = _table(
    "trials", id=_INT, collection=_INT, number=_INT, version=_INT, state=_TEXT, value=_REAL, objectives=_TEXT,
    feasible=_BOOL, started=_INT, finished=_INT, params=_TEXT, distributions=_TEXT, user_attrs=_TEXT,
    system_attrs=_TEXT, bytes=_INT, worker=_TEXT, client=_TEXT, process=_TEXT, retries=_INT, created_by=_INT,
    changed_by=_INT,
)  # fmt: skip
trial_steps = _table("trial_steps", key=_TEXT, collection=_INT, number=_INT, step=_INT, value=_REAL)

NUMBERED = (usage, evictions, attempts, queue)  # these share one sequence of numbers
