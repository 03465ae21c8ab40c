"""check() finds what has gone wrong in a file."""

import shutil

import duckdb
import pytest

import replaydb


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("check") / "sound.duckdb"
    with replaydb.open(path, in_process=True) as db:
        db.buffer("b", capacity=3, budget=500).extend({"text": ["a", "bb", "ccc"]})
        db.search("s", reference=10).record_many(["x", "y"], [1, 2])
    return path


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("INSERT INTO _replaydb_rows.rows_1 FROM _replaydb_rows.rows_1 LIMIT 1", "exceed the capacity"),
        ("UPDATE _replaydb_rows.rows_1 SET varchar__0 = 'longer'", "3 rows are not of the size"),
        ("UPDATE _replaydb_rows.rows_1 SET varchar__0 = repeat('x', 999), variable_bytes = 999", "exceed the budget"),
        ("UPDATE _replaydb_rows.rows_1 SET id = 1", "used twice"),
        ("UPDATE _replaydb.counters SET value = 1", "never reserved"),
        ("DELETE FROM _replaydb.attempts WHERE score = 1", "1 samples disagree with the ledger"),
        ("UPDATE _replaydb_rows.searches SET double__1 = 0.5", "2 samples have a rank"),
    ],
)
def test_check_names_the_damage(sound, tmp_path, damage, problem):
    path = shutil.copy(sound, tmp_path)
    with duckdb.connect(path) as stock:
        stock.execute(damage)
    with replaydb.open(path, in_process=True, readonly=True) as db:
        assert problem in " ".join(db.check())
