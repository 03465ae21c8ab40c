"""Groups are stored, and a request's answer commits with its changes."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0003e"


def upgrade() -> None:
    op.add_column("receipts", sa.Column("answer", sa.BigInteger), schema="_replaydb")
    op.execute("DELETE FROM _replaydb.counters WHERE name = 'last_restore'")


def downgrade() -> None:
    op.drop_column("receipts", "answer", schema="_replaydb")
