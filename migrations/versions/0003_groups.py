"""Groups."""

revision = "0003"
down_revision = "0003e"


def upgrade() -> None:
    pass


def downgrade() -> None:
    pass
