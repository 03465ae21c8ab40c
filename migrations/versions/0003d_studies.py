"""Studies."""

revision = "0003d"
down_revision = "0003c"


def upgrade() -> None:
    pass


def downgrade() -> None:
    pass
