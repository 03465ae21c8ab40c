"""A field knows whether it came after the first rows, and a buffer of groups holds its writers back.

"lru" was the default, so in a buffer with `group_by` it says nothing of what the user wanted.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003b"
down_revision = "0003a"


def upgrade() -> None:
    op.add_column("fields", sa.Column("late", sa.String), schema="_replaydb")
    op.execute(
        """UPDATE _replaydb.collections SET settings = json_merge_patch(settings, json_object('evict', 'none'))
        WHERE (settings ->> 'group_by') IS NOT NULL AND (settings ->> 'evict') = 'lru'"""
    )


def downgrade() -> None:
    op.drop_column("fields", "late", schema="_replaydb")
