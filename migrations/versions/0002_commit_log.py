"""A commit log lies in front of the tables, and holds young claims too.

The tables keep their columns. The new number makes a release that would ignore the log refuse the file.
"""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # A claim's row used to stay for a while after its end.
    op.execute("DELETE FROM _replaydb.claims WHERE token IN (SELECT token FROM _replaydb.attempts)")


def downgrade() -> None:
    if op.get_bind().exec_driver_sql("SELECT count(*) FROM _replaydb.collections").scalar():
        raise RuntimeError("The earlier format cannot hold this store. Export its collections instead.")
    op.execute("DELETE FROM _replaydb.counters WHERE name IN ('last_commit', 'log_id')")
