"""Running Alembic on an open file. Imported only when a file is new or old, since Alembic loads slowly."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
from alembic import command
from alembic.config import Config
from alembic.ddl.impl import DefaultImpl
from alembic.script import ScriptDirectory

from replaydb._kernel.storage import dialect

_PACKAGE = Path(__file__).parents[2]
_INSTALLED = _PACKAGE / "migrations"
MIGRATIONS = _INSTALLED if (_INSTALLED / "env.py").exists() else _PACKAGE.parents[1] / "migrations"

_alembic_in_use = threading.Lock()  # Alembic keeps the running migration in module globals


class _Impl(DefaultImpl):
    __dialect__ = dialect.NAME
    transactional_ddl = True


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    return config


def known_revisions() -> set[str]:
    return {script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()}


@contextmanager
def upgrading(duck: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """Bring the file to the newest revision, in a transaction that stays open for the block."""
    config = _config()
    with _alembic_in_use, dialect.sqlalchemy_connection(duck) as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
        yield
