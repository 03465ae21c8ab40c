"""Searches."""

revision = "0003a"
down_revision = "0002"


def upgrade() -> None:
    pass


def downgrade() -> None:
    pass
