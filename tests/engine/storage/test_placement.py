"""The store's files are deleted, replaced or moved while it is open."""

import shutil

import pytest

import replaydb
from support import eventually, has_ended, kill, owner_pid, start_python

pytestmark = pytest.mark.slow


def opened_with_a_result(path, in_process=False):
    db = replaydb.open(path, in_process=in_process)
    db.search("s").record("first", 1.0)
    db.sql("FROM s")
    return db


def assert_nothing_is_acknowledged(db):
    for call in (lambda: db["s"].record("second", 2.0), db.flush, db.check, db.close):
        with pytest.raises(replaydb.StorageFailed, match="while it was open"):
            call()


@pytest.fixture
def stranger(tmp_path):
    """Another store, to put in the first one's place."""
    with replaydb.open(other := tmp_path / "other.duckdb", in_process=True) as db:
        db.buffer("theirs").add({"n": 1})
    return other


@pytest.mark.parametrize("in_process", [False, True])
def test_a_deleted_store_acknowledges_nothing(path, in_process):
    db = opened_with_a_result(path, in_process)
    path.unlink()
    assert_nothing_is_acknowledged(db)
    assert not path.exists()


@pytest.mark.parametrize("put", [shutil.move, shutil.copyfile], ids=["moved over it", "copied over it"])
def test_a_file_put_in_its_place_is_not_harmed(path, stranger, put):
    db, theirs = opened_with_a_result(path), stranger.read_bytes()
    owner = owner_pid(path)
    put(stranger, path)
    assert_nothing_is_acknowledged(db)
    eventually(lambda: has_ended(owner))
    assert path.read_bytes() == theirs
    with replaydb.open(path, in_process=True) as db:
        assert (list(db), len(db["theirs"]), db.check()) == (["theirs"], 1, [])


def test_a_backup_copied_over_a_killed_programs_store_is_what_opens(path, stranger):
    script = "db = replaydb.open(sys.argv[1]); db.search('s').record('first', 1); print(flush=True); input()"
    with start_python(script, path) as program:
        program.stdout.readline()
        program.kill()
    shutil.copyfile(stranger, path)
    with replaydb.open(path) as db:
        assert (list(db), db.check()) == (["theirs"], [])


def test_a_renamed_folder_keeps_the_store_and_its_namesake_stays_empty(path, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    db = opened_with_a_result(inside := path.rename(folder / path.name))
    owner = owner_pid(inside)
    moved = folder.rename(tmp_path / "moved")
    folder.mkdir()
    assert_nothing_is_acknowledged(db)
    eventually(lambda: has_ended(owner))
    assert list(folder.iterdir()) == []
    with replaydb.open(moved / path.name, in_process=True) as db:
        assert (db["s"].lookup("first").score, db.check()) == (1, [])


@pytest.mark.parametrize("suffix", [".wal", ".commits"])
def test_a_deleted_log_is_reported_and_made_again(path, suffix):
    def recorded():
        try:
            db["s"].record("third", 3.0)
        except replaydb.StorageFailed:
            return False
        return True

    with opened_with_a_result(path) as db:
        path.with_name(path.name + suffix).unlink()
        with pytest.raises(replaydb.StorageFailed, match="deleted or replaced"):
            db["s"].record("second", 2.0)
        eventually(recorded)
        kill(owner_pid(path))
        assert [db["s"].lookup(action).score for action in ("first", "third")] == [1, 3]
        assert db.check() == []
