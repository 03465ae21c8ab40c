"""Groups are stored, and a request's answer commits with its changes."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0003e"


def upgrade() -> None:
    op.add_column("receipts", sa.Column("answer", sa.BigInteger), schema="_replaydb")
    op.execute("DELETE FROM _replaydb.counters WHERE name = 'last_restore'")
    # The engine fills the column, once a killed store's log has brought the last rows.
    grouped = "SELECT rows_table FROM _replaydb.collections WHERE (settings ->> 'group_by') IS NOT NULL"
    for (table,) in op.get_bind().exec_driver_sql(grouped).all():
        op.add_column(table, sa.Column("group_id", sa.BigInteger), schema="_replaydb_rows")
        op.execute("DELETE FROM _replaydb.counters WHERE name = 'unfinished_upgrade'")
        op.execute("INSERT INTO _replaydb.counters VALUES ('unfinished_upgrade', 1)")


def downgrade() -> None:
    op.drop_column("receipts", "answer", schema="_replaydb")
