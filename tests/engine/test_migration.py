"""Kills during an upgrade: from the released formats, and to a later one whose revision exists only here."""

import shutil
import subprocess
from functools import partial

import duckdb
import pytest

import replaydb
from frozen import format_0001, format_0002, killed_0001, old_actions
from replaydb._kernel.storage import migrate
from support import contents, kill, python_command, run_python

REVISION = '''
"""Add a column to every table of users' fields, and fill it."""

import os
import time

import sqlalchemy as sa
from alembic import op

revision = "test"
down_revision = "{head}"


def upgrade():
    tables = sa.inspect(op.get_bind()).get_table_names("_replaydb_rows")
    for number, table in enumerate(tables):
        if number == len(tables) // 2 and "STALL" in os.environ:
            print("midway", flush=True)
            time.sleep(600)
        op.add_column(table, sa.Column("migrated", sa.BigInteger), schema="_replaydb_rows")
        op.execute(f"UPDATE _replaydb_rows.{{table}} SET migrated = id")
'''

LATER_RELEASE = """
    import os, pathlib
    from replaydb._kernel.storage import migrate, schema
    migrate.MIGRATIONS, schema.REVISION = pathlib.Path(sys.argv[2]), "test"
    if sys.argv[3] == "stall":
        os.environ["STALL"] = "1"
    with replaydb.open(sys.argv[1], in_process=True, readonly=sys.argv[3] == "readonly") as db:
        sys.path.insert(0, sys.argv[4])
        import format_0001
        format_0001.verify(db)
        if sys.argv[3] != "readonly":
            format_0001.write_more(db)
"""


def migrated_tables(path):
    with duckdb.connect(path, read_only=True) as stock:
        query = "SELECT bool_or(column_name = 'migrated') FROM duckdb_columns() WHERE schema_name = '_replaydb_rows'"
        return [migrated for (migrated,) in stock.sql(query + " GROUP BY table_name").fetchall()]


def test_a_migration_that_is_killed_midway_changes_nothing_and_then_succeeds(tmp_path):
    path = format_0001.copy_to(tmp_path)
    migrations = shutil.copytree(migrate.MIGRATIONS, tmp_path / "migrations")
    (migrations / "versions/test.py").write_text(REVISION.format(head=max(migrate.known_revisions())))

    def later_release(mode):
        return python_command(LATER_RELEASE, path, migrations, mode, format_0001.STORE.parent)

    before = path.read_bytes()
    subprocess.run(later_release("readonly"), check=True, timeout=120)
    assert path.read_bytes() == before
    with subprocess.Popen(later_release("stall"), stdout=subprocess.PIPE, text=True) as stalled:
        assert stalled.stdout.readline() == "midway\n"
        kill(stalled.pid)
    tables = migrated_tables(path)
    assert len(tables) > 3 and not any(tables)
    with replaydb.open(path, in_process=True, readonly=True) as db:
        format_0001.verify(db)

    finished = subprocess.run(later_release("finish"), capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    assert all(migrated_tables(path))
    with pytest.raises(replaydb.BadFile, match="newer release"):
        replaydb.open(path, in_process=True)


# Each process finds what the last one left, and is killed one step further on.
KILLED_AT_EACH_STEP = """
    import os
    from replaydb._core import features
    from replaydb._kernel.commit import recovery
    from replaydb._kernel.storage import migrate, upgrade

    features.load("engine")

    def die(*_):
        os.kill(os.getpid(), 9)

    def die_after(module, name):
        real = getattr(module, name)
        setattr(module, name, lambda *args: die(real(*args)))

    def die_as_the_log_goes(event, args):
        if event == "os.remove" and str(args[0]).endswith(".commits"):
            die()

    steps = {
        "migrating": lambda: die_after(upgrade, "_make_state_readable"),
        "migrated": lambda: die_after(upgrade, "migrate_open"),
        "recovering": lambda: die_after(recovery, "_replay"),
        "recovered": lambda: sys.addaudithook(die_as_the_log_goes),
    }
    for step in sys.argv[2:]:
        if not (pid := os.fork()):
            steps[step]()
            replaydb.open(sys.argv[1], in_process=True)
            os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -9, step
"""
STEPS = ["migrating", "migrated", "recovering", "recovered"]
RELEASED = {
    "0001 killed": (killed_0001.copy_to, STEPS[:2], killed_0001.verify, killed_0001.verify_claim_was_lost),
    "0002 closed": (partial(format_0002.copy_to, name="closed"), STEPS[:2], format_0002.verify, format_0002.write_more),
    "0002 killed": (partial(format_0002.copy_to, name="killed"), STEPS, format_0002.verify, format_0002.write_more),
    "old actions": (partial(old_actions.copy_to, name="killed"), STEPS, old_actions.verify_second, list),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_kill_at_each_step_of_an_upgrade_loses_nothing(tmp_path, name):
    copy_to, steps, verify, write_more = RELEASED[name]
    run_python(KILLED_AT_EACH_STEP, path := copy_to(tmp_path), *steps)
    with replaydb.open(path, in_process=True) as db:
        verify(db)
        write_more(db)
    assert list(contents(tmp_path)) == [path.name]
