"""The revisions are the only route to the schema, and they agree with its description."""

import subprocess
import sys

import duckdb
import pytest

import replaydb
from replaydb._kernel.storage import migrate, schema
from support import ROOT


def alembic(path, *arguments):
    command = [sys.executable, "-m", "alembic", "-x", f"path={path}", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def test_the_engine_names_the_newest_revision():
    assert max(migrate.known_revisions()) == schema.REVISION


def test_alembic_makes_checks_and_unmakes_a_store_from_the_checkout(tmp_path):
    path = tmp_path / "made.duckdb"
    for arguments in (["upgrade", "head"], ["downgrade", "base"], ["upgrade", "head"]):
        assert alembic(path, *arguments).returncode == 0
    with replaydb.open(path, in_process=True) as db:
        db.buffer("b").add({"x": 1})
    assert alembic(path, "check").returncode == 0
    with duckdb.connect(path) as stock:
        stock.execute("ALTER TABLE _replaydb.state ADD COLUMN stray BIGINT")
    drifted = alembic(path, "check")
    assert drifted.returncode != 0 and "stray" in drifted.stdout + drifted.stderr


@pytest.mark.parametrize("name", ["run.duckdb", "meta.db", "store"])
def test_stock_duckdb_reads_a_closed_store(tmp_path, name):
    with replaydb.open(tmp_path / name) as db:
        db.buffer("steps").extend({"x": [1, 2]})
        db.search("s").record([1], 0.5)
    assert [file.name for file in tmp_path.iterdir()] == [name]
    with duckdb.connect() as stock:
        stock.execute(f"ATTACH '{tmp_path / name}' AS run (READ_ONLY)")
        assert stock.sql("SELECT sum(x) FROM run.steps").fetchall() == [(3,)]
        assert stock.sql("SELECT action_str, score FROM run.meta.ledger").fetchall() == [("[1]", 0.5)]
        assert stock.sql("SELECT status FROM run.meta.attempts").fetchall() == [("done",)]
