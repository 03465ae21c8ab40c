"""Queues."""

revision = "0003b"
down_revision = "0003a"


def upgrade() -> None:
    pass


def downgrade() -> None:
    pass
