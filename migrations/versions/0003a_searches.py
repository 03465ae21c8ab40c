"""A whole float in an action differs from the integer, a claim knows of withdrawals, and a store knows its copies.

The actions are rewritten by `upgrade.finish`, since a commit log of the last format must be recovered first.
"""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0003a"
down_revision = "0002"

_COLUMNS = [
    ("attempts", "on_policy", sa.Boolean),
    ("attempts", "old_spelling", sa.String),
    ("queue", "old_spelling", sa.String),
    ("claims", "doubts", sa.LargeBinary),
]


def upgrade() -> None:
    for table, name, kind in _COLUMNS:
        op.add_column(table, sa.Column(name, kind), schema="_replaydb")
    op.execute(f"INSERT INTO _replaydb.counters VALUES ('store_id', {secrets.randbits(63)})")
    op.execute(
        "INSERT INTO _replaydb.counters SELECT DISTINCT 'unfinished_upgrade', 1 FROM _replaydb.collections "
        "WHERE kind = 'search'"
    )


def downgrade() -> None:
    op.execute("DELETE FROM _replaydb.counters WHERE name IN ('store_id', 'is_backup', 'is_merged')")
    for table, name, _ in _COLUMNS:
        op.drop_column(table, name, schema="_replaydb")
