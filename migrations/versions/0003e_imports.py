"""Imports."""

revision = "0003e"
down_revision = "0003d"


def upgrade() -> None:
    pass


def downgrade() -> None:
    pass
