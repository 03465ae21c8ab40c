"""Importing a collection from other stores."""

import shutil

import numpy as np
import pytest

import replaydb
from frozen import format_0001
from support import contents

HISTORY = "SELECT * EXCLUDE (_id, _seq) FROM history.{} ORDER BY _seq"


@pytest.fixture
def db(path):
    with replaydb.open(path, in_process=True) as db:
        yield db
        assert db.check() == []


@pytest.fixture
def other(tmp_path, template):
    with replaydb.open(shutil.copy(template, tmp_path / "other.duckdb")) as db:
        yield db


def test_a_search_arrives_whole_from_a_run_that_goes_on(db, other, tmp_path):
    other.search("s", goal="min", capacity=2, keep_best=1, version="v1").record("root", 9.0)
    search = other.search("s", version="v2")
    search.record("root", 3.0, {"curve": [1.0, 2.0]})
    search.record("child", 2.0, parents=["root"])
    for draw in (1.0, 2.0):
        search.record("noisy", draw, repeat=True)
    search.claim("bad").fail("diverged")
    search.enqueue(["next"])
    running = search.claim("running")
    db.buffer("mine").add({"x": 1})
    done = db.import_file(tmp_path / "other.duckdb", "warm", source="s")
    assert (done.name, done.kind, done.read, done.kept, done.evicted) == ("warm", "search", 4, 2, 0)
    assert db.sql(HISTORY.format("warm")).to_pylist() == other.sql(HISTORY.format("s")).to_pylist()
    warm = db["warm"]
    assert warm.evaluate("child", lambda _: 1 / 0) == 2.0 and warm.top_k(1)["score"].tolist() == [1.5]
    assert warm.lineage("child")["action"].tolist() == ["child", "root"]
    assert db.search("warm", version="v1").lookup("root").score == 9.0
    assert (warm.stats().queued, warm.stats().running) == (1, 0)
    running.release()


def test_buffers_and_episodes_get_ids_of_their_own(db, other, tmp_path):
    for store, first in ((db, 0), (other, 10)):
        ids = store.buffer("b", capacity=5, evict="fifo").extend({"x": first + np.arange(3)})
        store["b"].set_priorities(ids, [1.0, 2.0, 3.0 + first])
        writer = store.episodes("e").writer()
        writer.reset(float(first))
        writer.step(0, 1.0, first + 1.0, True, False)
    buffer, mine = db["b"], db["b"].ids()
    db.checkpoint("before")
    other.close()
    before = contents(tmp_path)["other.duckdb"]
    done = db.import_file(tmp_path / "other.duckdb", "b")
    assert (done.read, done.kept, done.evicted) == (3, 3, 1) and buffer.ids()[:2].tolist() == mine[1:].tolist()
    assert db.sql("SELECT x, _priority FROM b ORDER BY _seq").to_pydict() == {
        "x": [1, 2, 10, 11, 12],
        "_priority": [2, 3, 1, 2, 13],
    }
    assert buffer.add({"x": 99}) not in mine and buffer.stats().capacity == 5
    assert db.import_file(tmp_path / "other.duckdb", "e").episodes == 1
    assert db.sql("SELECT obs, next_obs FROM e ORDER BY obs").to_pydict() == {"obs": [0, 10], "next_obs": [1, 11]}
    assert contents(tmp_path)["other.duckdb"] == before and db.check() == []
    db.rewind("before")
    assert db.sql("SELECT x FROM b ORDER BY _seq")["x"].to_pylist() == [0, 1, 2] and len(db["e"]) == 1
    assert not db.import_file(tmp_path / "other.duckdb", "b").already


def test_several_seeds_start_another_once(db, seeds):
    search = db.search("tuning", goal="min")
    search.record({"depth": 1}, 7.0)
    with pytest.raises(replaydb.InvalidInput, match="conflicts="):
        db.import_file(seeds / "*.duckdb", "tuning")
    assert search.stats().evaluated == 1
    db.import_file([seeds / "seed0.duckdb"], "tuning", conflicts="replace")
    assert search.lookup({"depth": 1}).score == 1.0
    done = db.import_file(seeds / "*.duckdb", "tuning", conflicts="mean")
    assert "seed0.duckdb was imported before" in done.notes[0]
    assert search.lookup({"depth": 2}).score == pytest.approx(2.05) and search.stats().evaluated == 11
    assert db.import_file(seeds / "*.duckdb", "tuning").already


def test_a_study_can_be_continued(db, other, tmp_path):
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        return trial.suggest_float("x", 0, 1)

    (study := optuna.create_study(study_name="a", storage=replaydb.optuna.Storage(other))).optimize(objective, 3)
    assert db.import_file(tmp_path / "other.duckdb", source="a").read == 3
    (copy := optuna.load_study(study_name="a", storage=replaydb.optuna.Storage(db))).optimize(objective, 1)
    assert [trial.params for trial in copy.trials[:3]] == [trial.params for trial in study.trials]


def test_every_collection_of_the_first_format_is_taken(db, tmp_path):
    (tmp_path / "old").mkdir()
    with replaydb.connect(old := format_0001.copy_to(tmp_path / "old")) as con:
        for stats in next(iter(con.stats().values()))[:3]:
            db.import_file(old, stats.name)
            assert (db[stats.name].stats().rows, db[stats.name].stats().best) == (stats.rows, stats.best)
    assert db.import_file(old, stats.name).already


def test_what_cannot_be_imported_changes_nothing(db, path, seeds):
    seed = seeds / "seed0.duckdb"
    db.search("higher"), db.buffer("queue", capacity=2, evict="none"), db.import_file(seed, "steps")
    job = db.search("busy", goal="min").claim(1)
    before = db.stats()
    for arguments, options, error, said in [
        ((seed, "nope"), {}, replaydb.NotFound, "'tuning', 'steps'"),
        ((seed,), {}, replaydb.InvalidInput, "--into"),
        ((path, "steps"), {}, replaydb.InvalidInput, "itself"),
        ((seed, "tuning"), {"score": "x"}, replaydb.InvalidInput, "--score"),
        ((seed, "steps"), {"source": "tuning"}, replaydb.InvalidInput, "is a buffer"),
        ((seed, "higher"), {"source": "tuning"}, replaydb.InvalidInput, "goal"),
        ((seed, "busy"), {"source": "tuning"}, replaydb.Busy, "under way"),
        ((seed, "queue"), {"source": "steps"}, replaydb.InvalidInput, "capacity=2"),
        ((shutil.copy(seed, seeds / "copy.duckdb"), "steps"), {}, replaydb.InvalidInput, "same rows"),
        ((seeds / "gone.duckdb", "steps"), {}, replaydb.FileMissing, "gone"),
    ]:
        with pytest.raises(error, match=said):
            db.import_file(*arguments, **options)
    assert db.stats() == before
    job.release()


def test_an_import_keeps_to_the_declared_names(db, other, tmp_path):
    other.buffer("same").add({"x": 2}), other.buffer("more").add({"x": 3, "y": 3})
    db.buffer("b", fields=["x"]).add({"x": 1})
    with pytest.raises(replaydb.InvalidInput, match="'y' is not one of the declared names"):
        db.import_file(tmp_path / "other.duckdb", "b", source="more")
    db.import_file(tmp_path / "other.duckdb", "b", source="same")
    assert db["b"].to_dict()["x"].tolist() == [1, 2]
    with pytest.raises(replaydb.InvalidInput, match="'y' is not one of the"):
        db["b"].add({"x": 4, "y": 4})


@pytest.mark.parametrize("how", ["import", "restore"])
def test_a_rewind_undoes_all_that_another_store_did_to_the_state(db, other, tmp_path, how):
    writer = other.episodes("e").writer()
    writer.reset(0.0)
    writer.step(0, 1.0, 1.0, True, False)
    other.state["step"], db.state["step"] = 2, 1
    other.close()
    query = "FROM _replaydb.state ORDER BY key"
    before = db.sql(query).to_pylist()
    db.checkpoint("before")
    db.import_file(tmp_path / "other.duckdb", "e") if how == "import" else db.restore(tmp_path / "other.duckdb")
    assert db.sql(query).to_pylist() != before
    db.rewind("before")
    assert db.sql(query).to_pylist() == before
