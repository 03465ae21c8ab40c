"""Claims that no commit holds yet: the next owner finds those that were running, and no others."""

import pytest

import replaydb
from replaydb._protocol import EndClaim
from support import kill, owner_pid


def crash_after(spawn, path, code):
    """The engine is in the dying process, and is given no time to commit."""
    run = spawn(f"import os\ndb = replaydb.open(sys.argv[1], in_process=True)\n{code}\nos.kill(os.getpid(), 9)", path)
    assert run.wait(120) == -9


def attempts(db):
    found = db.sql("SELECT status, count(*) AS n FROM meta.attempts GROUP BY status").to_pylist()
    return {row["status"]: row["n"] for row in found}


@pytest.mark.parametrize("finished", [3, 1100])
def test_an_action_that_kills_its_worker_at_once_is_logged_as_lost(path, spawn, finished):
    crash_after(
        spawn,
        path,
        f"s = db.search('s'); s.claim('early')\nfor n in range({finished}): s.evaluate(n, float)\ns.claim('late')",
    )
    assert path.with_name(path.name + ".claims").read_bytes().count(b"\n") < 200
    with replaydb.open(path) as db:
        assert attempts(db) == {"done": finished, "lost": 2} and db.check() == []
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_a_claim_granted_just_before_two_kills_of_the_owner_is_still_held(db, path):
    search = db.search("s")
    job = search.claim("mine")
    for _ in range(2):
        kill(owner_pid(path))
        assert search.claim("mine") is None
    assert job.done(1.0) == 1.0 and attempts(db) == {"done": 1}


def test_the_claims_of_a_dropped_search_do_not_pass_to_its_successor(path, spawn):
    crash_after(spawn, path, "s = db.search('s'); s.evaluate(1, float); s.claim(2); db.drop('s'); db.search('s')")
    with replaydb.open(path) as db:
        assert attempts(db) == {}


def test_a_new_store_ignores_the_claims_of_a_deleted_one(path, spawn):
    crash_after(spawn, path, "db.search('s').claim(1)")
    path.unlink()
    crash_after(spawn, path, "db.search('s')")
    with replaydb.open(path) as db:
        assert attempts(db) == {}


def test_damaged_notes_cost_only_themselves(path, spawn):
    crash_after(spawn, path, "db.search('s').claim(1)")
    notes = path.with_name(path.name + ".claims")
    notes.write_bytes(b'\0\xff\n["\xff", null]\n[]' + notes.read_bytes() + notes.read_bytes()[:40])
    with replaydb.open(path) as db:
        assert attempts(db) == {"lost": 1}


def test_an_action_claimed_again_before_its_setback_is_committed_is_held_once(db, path):
    search = db.search("s")
    first = search.claim("A")
    db._connection.submit(EndClaim("s", first._token, "failed"))  # as for a dead worker, nobody waits for the commit
    second = search.claim("A")
    kill(owner_pid(path))
    assert search.claim("A") is None and attempts(db) == {"failed": 1, "running": 1}
    assert second.done(1.0) == 1.0 and search.stats().running == 0


def test_a_restored_backup_inherits_only_the_claims_that_were_running(path, spawn):
    with replaydb.open(path) as db:
        job = db.search("s").claim("A")
        db.backup(copy := path.with_name("copy.duckdb"))
        job.release()
    crash_after(
        spawn, path, "s = db.search('s'); [s.evaluate(n, float) for n in range(50)]; s.claim('A'); s.claim('B')"
    )
    copy.replace(path)
    path.with_name(path.name + ".wal").unlink()
    with replaydb.open(path) as db:
        db["s"].evaluate("C", len)
        assert db.check() == [] and sum(attempts(db).values()) == 3  # A as the backup has it, B and C
