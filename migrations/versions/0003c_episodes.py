"""Episode sets hold actions in the environment's units.

Earlier episodes may hold Stable-Baselines3's scaled ones. Converting those takes the action space, which only a buffer
knows, so the file notes when they end.
"""

import time

import sqlalchemy as sa
from alembic import op

revision = "0003c"
down_revision = "0003b"

_KEY = "format:0003"


def upgrade() -> None:
    now = b"\xd3" + (time.time_ns() // 1000).to_bytes(8)  # MessagePack's int64
    op.execute(
        sa.text(f"INSERT INTO _replaydb.state (key, value) VALUES (:key, unhex('{now.hex()}'))").bindparams(key=_KEY)
    )


def downgrade() -> None:
    op.execute(sa.text("DELETE FROM _replaydb.state WHERE key = :key").bindparams(key=_KEY))
