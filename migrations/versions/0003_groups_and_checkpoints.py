"""Checkpoints, stored groups, late fields, actions that keep their floats, and answers that commit with their changes.

What rewrites data is left to `upgrade.finish`, since a commit log of the last format must be recovered first.
"""

import secrets
import time

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0003c"

_COLUMNS = [
    ("attempts", "on_policy", sa.Boolean),
    ("attempts", "old_spelling", sa.String),
    ("queue", "old_spelling", sa.String),
    ("claims", "doubts", sa.LargeBinary),
    ("fields", "late", sa.String),
    ("receipts", "answer", sa.BigInteger),
]
_CHECKPOINT_TABLES = {
    "checkpoints": "number BIGINT, name VARCHAR, time BIGINT",
    "lots": "lot BIGINT, source VARCHAR, how VARCHAR, owner BIGINT, since BIGINT, until BIGINT, row_count BIGINT, "
    "bytes BIGINT",
    "beginnings": "after BIGINT, source VARCHAR, owner BIGINT, part VARCHAR, first BIGINT",
}
_CHECKPOINTS_VIEW = """
    SELECT c.name, make_timestamp(c.time) AS time, coalesce(sum(l.bytes), 0)::BIGINT AS bytes
    FROM (
        SELECT *, lag(number, 1, 0) OVER in_order AS before, lead(number, 1, 9223372036854775807) OVER in_order AS after
        FROM _replaydb.checkpoints WINDOW in_order AS (ORDER BY number)
    ) c LEFT JOIN _replaydb.lots l ON l.since >= c.before AND l.until < c.after
    GROUP BY c.number, c.name, c.time ORDER BY c.number"""
_CHECKPOINTS_COMMENTS = {
    "VIEW meta.checkpoints": "Every checkpoint, oldest first",
    "COLUMN meta.checkpoints.name": "Its name",
    "COLUMN meta.checkpoints.time": "When it was made, UTC",
    "COLUMN meta.checkpoints.bytes": "What is kept for it alone, which dropping it gives back",
}
_GROUPED = "(settings ->> 'group_by') IS NOT NULL"
_UPGRADED_AT = "format:0003"


def upgrade() -> None:
    for table, name, kind in _COLUMNS:
        op.add_column(table, sa.Column(name, kind), schema="_replaydb")
    op.execute("DELETE FROM _replaydb.counters WHERE name = 'last_restore'")
    op.execute(f"INSERT INTO _replaydb.counters VALUES ('store_id', {secrets.randbits(63)})")
    op.execute("INSERT INTO _replaydb.counters SELECT DISTINCT 'unfinished_upgrade', 1 FROM _replaydb.collections")
    _add_checkpoints()
    _store_groups()
    _note_time()


def _add_checkpoints() -> None:
    for table, columns in _CHECKPOINT_TABLES.items():
        op.execute(f"CREATE TABLE _replaydb.{table} ({columns})")
    op.execute(f"CREATE VIEW meta.checkpoints AS {_CHECKPOINTS_VIEW}")
    for target, comment in _CHECKPOINTS_COMMENTS.items():
        op.execute(f"COMMENT ON {target} IS '{comment}'")


def _store_groups() -> None:
    for (table,) in (
        op.get_bind().exec_driver_sql(f"SELECT rows_table FROM _replaydb.collections WHERE {_GROUPED}").all()
    ):
        op.add_column(table, sa.Column("group_id", sa.BigInteger), schema="_replaydb_rows")
    # "lru" was the default, so it says nothing of what the user wanted.
    op.execute(
        f"""UPDATE _replaydb.collections SET settings = json_merge_patch(settings, json_object('evict', 'none'))
        WHERE {_GROUPED} AND (settings ->> 'evict') = 'lru'"""
    )


def _note_time() -> None:
    """Earlier episodes may hold Stable-Baselines3's scaled actions, and only a buffer knows how to convert them."""
    now = b"\xd3" + (time.time_ns() // 1000).to_bytes(8)  # MessagePack's int64
    insert = sa.text(f"INSERT INTO _replaydb.state (key, value) VALUES (:key, unhex('{now.hex()}'))")
    op.execute(insert.bindparams(key=_UPGRADED_AT))


def downgrade() -> None:
    if op.get_bind().exec_driver_sql("SELECT count(*) FROM _replaydb.checkpoints").scalar():
        raise RuntimeError("The earlier format has no checkpoints. Drop them first.")
    op.execute("DROP VIEW meta.checkpoints")
    for table in _CHECKPOINT_TABLES:
        op.drop_table(table, schema="_replaydb")
    op.execute(sa.text("DELETE FROM _replaydb.state WHERE key = :key").bindparams(key=_UPGRADED_AT))
    op.execute("DELETE FROM _replaydb.counters WHERE name IN ('store_id', 'is_backup', 'is_merged')")
    for table, name, _ in _COLUMNS:
        op.drop_column(table, name, schema="_replaydb")
