"""Stored groups, late fields, actions that keep their floats, and answers that commit with their changes.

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
_GROUPED = "(settings ->> 'group_by') IS NOT NULL"
_UPGRADED_AT = "format:0003"


def upgrade() -> None:
    for table, name, kind in _COLUMNS:
        op.add_column(table, sa.Column(name, kind), schema="_replaydb")
    op.execute("DELETE FROM _replaydb.counters WHERE name = 'last_restore'")
    op.execute(f"INSERT INTO _replaydb.counters VALUES ('store_id', {secrets.randbits(63)})")
    op.execute("INSERT INTO _replaydb.counters SELECT DISTINCT 'unfinished_upgrade', 1 FROM _replaydb.collections")
    _store_groups()
    _note_time()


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
    op.execute(sa.text("DELETE FROM _replaydb.state WHERE key = :key").bindparams(key=_UPGRADED_AT))
    op.execute("DELETE FROM _replaydb.counters WHERE name IN ('store_id', 'is_backup', 'is_merged')")
    for table, name, _ in _COLUMNS:
        op.drop_column(table, name, schema="_replaydb")
