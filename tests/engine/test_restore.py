"""Going back to a backup while the store is open."""

import shutil
import time

import numpy as np
import pytest

import replaydb
from connection.test_exactly_once import lose_one_answer
from replaydb._kernel import protocol as p
from support import contents, kill, owner_pid

VIEWS = ["b", "s", "history.s", "e", "q", "meta.attempts", "meta.queue", "meta.evictions", "meta.codes"]


def fill(db, start):
    rng = np.random.default_rng(start)
    buf = db.buffer("b", capacity=8, score="n", embedding="v", max_codes=20)
    buf.extend({"n": range(start, start + 10), "v": rng.normal(size=(10, 16))}, priorities=np.arange(10))
    buf.stage({"n": [0.5]})
    search = db.search("s", capacity=2, keep_best=0)
    for n in range(start, start + 3):
        search.record({"x": n}, n, {f"note{start}": ["a"]})
    search.enqueue([{"x": -start - 1}])
    db.episodes("e").add_episode(np.arange(4) + start, [0] * 3, [1.0] * 3)
    db.buffer("q", group_by="g", group_size=2).extend({"g": [start, start, 7]})
    db.state.update({"step": start, f"only{start}": True})


def snapshot(db):
    tables = {view: db.sql(f"FROM {view} ORDER BY ALL").to_pylist() for view in VIEWS}
    return tables | {"stats": db.stats(), "state": dict(db.state)}


def test_the_whole_store_goes_back_while_another_client_is_connected(db, path, tmp_path):
    fill(db, 0)
    db.backup(copy := tmp_path / "copy.duckdb")
    before, files = snapshot(db), copy.read_bytes()
    with replaydb.open(path) as other:
        fill(other, 100)
        theirs, last_id = other["b"], other.buffer("later").add({"x": 1})
        other.flush()
        db.restore(copy)
        assert snapshot(other) == snapshot(db) == before and list(db) == ["b", "s", "e", "q"]
        assert theirs.top_k(1)["n"] == 9 and other["s"].lookup({"x": 100}) is None
        assert len(theirs.nearest(np.ones(16), 99)) == 10 and other["q"].take().batch["g"].tolist() == [0, 0]
        assert theirs.add({"n": 1.0}) > last_id
        fill(other, 200)
    assert copy.read_bytes() == files


def test_named_collections_go_back_and_the_rest_stay(path, tmp_path):
    with replaydb.open(path, in_process=True) as db:
        fill(db, 0)
        db.backup(copy := tmp_path / "copy.duckdb")
        early = snapshot(db)
        fill(db, 100)
        late = snapshot(db)
        db.drop("e")
        job, lease, writer = db["s"].claim({"x": 9}), db["q"].take(), db.episodes("f").writer()
        db.restore(copy, names=["s", "e", "q"])
        now = snapshot(db)
        assert all(now[view] == early[view] for view in ("s", "history.s", "e", "q"))
        assert (now["b"], now["state"]) == (late["b"], late["state"]) and writer.reset(0)
        job.done(9.0)
        with pytest.raises(replaydb.ClaimLost):
            lease.done()
        assert db.check() == []
    with replaydb.open(path, in_process=True) as db:
        assert db["s"].lookup({"x": 9}).score == 9 and db["s"].stats().evaluated == 4


def test_an_episode_that_went_on_after_the_backup_gets_no_false_transition(path, tmp_path):
    with replaydb.open(path, in_process=True) as db:
        writer = db.episodes("e").writer()
        writer.reset(0)
        writer.step(0, 0.0, 1)
        db.backup(copy := tmp_path / "copy.duckdb")
        writer.step(1, 0.0, 2)
        db.restore(copy)
        writer.step(2, 0.0, 3)
        writer.reset(10)
        writer.step(10, 0.0, 11, terminated=True)
        assert [(step["obs"], step["next_obs"]) for step in db["e"]] == [(0, 1), (2, 3), (10, 11)]
        assert db.sql("SELECT status FROM meta.episodes ORDER BY episode")[0].to_pylist() == [
            "interrupted",
            "interrupted",
            "terminated",
        ]
        assert db.check() == []


@pytest.mark.parametrize("owner_dies", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_another_stores_backup_shares_no_id_or_key(db, path, tmp_path, template, owner_dies):
    with replaydb.open(foreign := shutil.copy(template, tmp_path / "foreign.duckdb"), in_process=True) as source:
        source.buffer("plain").extend({"x": range(400)})
        fill(source, 0)
    with replaydb.open(path) as idle:
        idle_buffer = idle.buffer("plain")
        idle_buffer.add({"x": -1})
        idle.flush()
        mine = db.search("mine")
        mine.enqueue(range(50))
        db.restore(foreign, names=["plain", "s"])
        if owner_dies:
            kill(owner_pid(path))
        idle_buffer.add({"x": -2})
        with pytest.raises(replaydb.InvalidInput, match="Add them again"):
            idle.flush()
        idle_buffer.add({"x": -3})
    db["plain"].add({"x": -4})
    assert mine.work(float) == 50 and db["s"].stats().queued == 1 and len(set(db["plain"].ids())) == 402
    assert db.sql("SELECT note0 FROM history.s")[0].to_pylist() == ['["a"]'] * 3


@pytest.mark.slow
def test_nothing_stays_held_in_a_backup_whose_holder_lives_on(path, tmp_path):
    with replaydb.open(path, in_process=True) as db:
        db.buffer("q").extend({"x": [1, 2]})
        lease, job, writer = db["q"].take(2), db.search("s").claim("a"), db.episodes("e").writer()
        writer.reset(0.0)
        db.backup(tmp_path / "copy.duckdb")
        with replaydb.open(tmp_path / "copy.duckdb", in_process=True) as copy:
            assert len(copy["q"].take(2, timeout=0).batch) == 2 and copy["s"].claim("a") is not None
            assert copy.sql("SELECT status FROM meta.episodes")[0].to_pylist() == ["interrupted"]
        db.compact()
        db.restore(tmp_path / "copy.duckdb", names=["e"])
        writer.step(0, 1.0, 1.0, False, False)
        db.flush()
        time.sleep(0.4)  # for a roll call, which must find everyone alive
        lease.done()
        job.done(1.0)


def test_a_study_goes_back(path, tmp_path):
    optuna = pytest.importorskip("optuna")
    import replaydb.optuna

    with replaydb.open(path, in_process=True) as db:
        study = optuna.create_study(study_name="t", storage=replaydb.optuna.Storage(db))
        study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 2)
        study.set_user_attr("k", 1)
        study.ask().report(1.0, 0)
        db.backup(copy := tmp_path / "copy.duckdb")
        study.optimize(lambda trial: trial.suggest_float("y", 0, 1), 2)
        db.restore(copy)
        study = optuna.load_study(study_name="t", storage=replaydb.optuna.Storage(db))
        study.set_user_attr("k", 2)
        study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 1)
        assert [trial.state.name for trial in study.trials] == ["COMPLETE", "COMPLETE", "RUNNING", "COMPLETE"]
        assert study.trials[2].intermediate_values == {0: 1.0} and db.check() == []
        assert db.sql("SELECT user_attrs FROM meta.studies")[0].to_pylist() == ['{"k":2}']


def test_a_refused_restore_changes_nothing(db, path, tmp_path):
    db.buffer("b").add({"x": 1})
    db.backup(copy := tmp_path / "copy.duckdb")
    db["b"].add({"x": 2})
    (text := tmp_path / "notes.txt").write_text("not a store")
    (cut := tmp_path / "cut.duckdb").write_bytes(copy.read_bytes()[:20_000])
    (linked := tmp_path / "linked.duckdb").hardlink_to(path)
    refusals = [
        (replaydb.NotFound, copy, ["b", "typo"]), (replaydb.InvalidType, copy, "b"),
        (replaydb.FileMissing, tmp_path / "typo", None), (replaydb.BadFile, text, None), (replaydb.BadFile, cut, None),
        (replaydb.InvalidInput, path, None), (replaydb.InvalidInput, linked, None),
    ]  # fmt: skip
    for error, source, names in refusals:
        with pytest.raises(error):
            db.restore(source, names=names)
    with replaydb.open(copy, in_process=True), pytest.raises(replaydb.Busy):
        db.restore(copy)
    with replaydb.open(path, readonly=True) as reader, pytest.raises(replaydb.AccessDenied):
        reader.restore(copy)
    assert len(db["b"]) == 2 and not [
        name for name in contents(tmp_path / ".run.duckdb.scratch") if "restoring" in name
    ]


@pytest.mark.slow
def test_a_restore_happens_once_and_outlives_the_owner(db, path, tmp_path, monkeypatch):
    db.buffer("b").extend({"x": range(100)})
    db.backup(copy := tmp_path / "copy.duckdb")
    db["b"].extend({"x": range(100)})
    with replaydb.open(path) as other:
        other["b"].extend({"x": range(100)})
        other._connection.push()  # applied and not known to be committed, so it would be sent again if it had to be
        lose_one_answer(
            db, monkeypatch, p.Restore, lambda: (kill(owner_pid(path)), other["b"].add({"x": -1}), other.flush())
        )
        db.restore(copy)
    assert db["b"].to_dict()["x"].tolist() == [*range(100), -1]


@pytest.mark.slow
def test_a_kill_in_the_middle_leaves_the_store_as_it_was(path, tmp_path, spawn):
    restorer = spawn(
        """
        from replaydb._kernel.copying.restore import Restorer
        db = replaydb.open(sys.argv[1], in_process=True)
        db.buffer("b").add({"x": 1})
        db.backup(sys.argv[2])
        db["b"].add({"x": 2})
        restore = Restorer.restore
        Restorer.restore = lambda self, names: (restore(self, names), input("nearly done\\n"))
        db.restore(sys.argv[2])
        """,
        path,
        tmp_path / "copy.duckdb",
    )
    assert restorer.stdout.readline() == "nearly done\n"
    kill(restorer.pid)
    with replaydb.open(path, in_process=True) as db:
        assert list(db["b"]) == [{"x": 1}, {"x": 2}] and db.check() == []
        assert len(db.sql("FROM duckdb_tables() WHERE table_name LIKE 'restoring%'")) == 0


def test_a_handle_gives_no_fields_to_another_kind_that_has_taken_its_name(path, tmp_path):
    with replaydb.open(path, in_process=True) as db:
        db.buffer("k").add({"x": 1})
        db.backup(tmp_path / "copy.duckdb")
        db.drop("k")
        search = db.search("k")
        db.restore(tmp_path / "copy.duckdb")
        with pytest.raises(replaydb.InvalidInput, match="is a buffer, not a search"):
            search.record("a", 1.0)
        assert list(db["k"].fields) == ["x"]
