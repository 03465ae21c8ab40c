"""Episodes."""

revision = "0003c"
down_revision = "0003b"


def upgrade() -> None:
    pass


def downgrade() -> None:
    pass
