"""Three shards on a real Ray cluster: what differs from one store, and what survives a shard's death."""

import pickle
import shutil
import time
from unittest import mock

import msgspec
import numpy as np
import pytest

import replaydb
from frequencies import follows
from ray_cluster import ray_cluster
from replaydb._transport.session import Session
from support import check_and_empty, eventually, kill, owner_pid
from writers import Writers


@pytest.fixture(scope="module")
def ray():
    with ray_cluster() as ray:
        import replaydb.ray  # noqa: F401

        yield ray


@pytest.fixture(scope="module")
def folder(ray, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards") / "store"
    with pytest.raises(replaydb.FileMissing, match="shards="):
        replaydb.ray.open(folder)
    replaydb.ray.open(folder, shards=3).close()
    return folder


@pytest.fixture
def db(folder):
    with replaydb.ray.open(folder) as db:
        yield db
        check_and_empty(db)


def file_of(folder, number):
    return folder / f"shard-{number:04}-of-0003.duckdb"


def test_optunas_storage_is_refused(db):
    pytest.importorskip("optuna")
    with pytest.raises(replaydb.InvalidInput, match="Give one file"):
        replaydb.optuna.Storage(db)


def fill(db):
    rng = np.random.default_rng(0)
    rows = db.buffer("b", score="r", embedding="v", capacity=3000, min_size=10, keep_best=2)
    vectors = rng.normal(size=(200, 16)).astype("float32")
    rows.extend({"n": np.arange(200), "r": rng.integers(0, 9, 200), "v": vectors, "o": {"k": np.arange(200) % 7}})
    rows.set_priorities(rows.ids()[:50], np.arange(50.0))
    search = db.search("s", goal="min", reference=1, window=5)
    for action in [*range(12), 3]:
        search.record(action, 1 + action * 7 % 5, on_policy=True)
    episodes = db.episodes("e")
    for stream in range(4):
        with episodes.writer(f"env-{stream}") as writer:
            writer.reset(10 * stream)
            for step in range(stream + 1):
                writer.step(0, 1.0, 10 * stream + step + 1)
    db.state["step"] = 3


QUERIES = [
    "SELECT count(*), avg(r), median(n), count(DISTINCT r) FROM b",
    "SELECT count(*) FROM b x JOIN b y ON x.n = y.n + 1 AND x.r > y.r",
    "SELECT o.k, sum(_priority) FROM b GROUP BY 1 HAVING count(*) > 28 ORDER BY 1",
    "SELECT n, score FROM b JOIN s ON n = action::INT WHERE r > (SELECT avg(r) FROM b) ORDER BY n",
    "SELECT * EXCLUDE (_id, _seq, _time, _recency, _code) FROM b ORDER BY _seq DESC LIMIT 3",
    "SELECT len(struct_keys(t)), sum(k) FROM b t, (SELECT 1 AS k) GROUP BY 1",
    "SELECT sum(second) FROM b t(first, second)",
    "SELECT stream, length, count(*) FROM e JOIN meta.episodes USING (episode) GROUP BY ALL ORDER BY ALL",
    "SELECT evaluation, score, best FROM best_so_far ORDER BY 1",
    "SELECT collection, capacity, settings ->> 'min_size' FROM meta.collections ORDER BY 1",
    "SELECT count(*) FROM fields",
    "SELECT column_name, column_type FROM (DESCRIBE s)",
    "SELECT count(*) FROM duckdb_columns() WHERE table_name = 'e'",
]


def answers(db):
    near = db["b"].nearest(np.arange(16.0), k=12)
    return {
        "top": db["b"].top_k(40)["n"].tolist(),
        "near": (near["n"].tolist(), near.similarities.round(5).tolist()),
        "best": db["s"].top_k(7)["action"].tolist(),
        "recent": db["s"].recent(9)["action"].tolist(),
        "steps": db["e"].get(db["e"].ids())["obs"].tolist(),
        "stats": [msgspec.structs.replace(stats, fit_bytes=0) for stats in db.stats()],  # each shard has its own
        "state": dict(db.state),
        **{query: db.sql(query).to_pylist() for query in QUERIES},
    }


def test_shards_and_their_merged_file_answer_as_one_store_does(folder, tmp_path):
    with replaydb.open(tmp_path / "one.duckdb") as one:
        fill(one)
        expected = answers(one)
    with replaydb.ray.open(folder) as db:
        fill(db)
        found, ids = answers(db), db["b"].ids()
        db.backup(tmp_path / "copy")
        with pytest.raises(replaydb.QueryFailed, match="subquery"):
            db["b"].sample(1, where="r > (SELECT avg(r) FROM b)")
        for name in db:
            db.drop(name)
    assert found == expected
    replaydb.merge(tmp_path / "merged.duckdb", [tmp_path / "copy"])
    with replaydb.open(tmp_path / "merged.duckdb") as merged:
        assert answers(merged) == expected and merged["b"].ids().tolist() == ids.tolist()
    some = [file_of(tmp_path / "copy", number) for number in (1, 2)]
    with pytest.raises(replaydb.FileMissing, match=r"\[0\]"):
        replaydb.merge(tmp_path / "some.duckdb", some)
    assert replaydb.merge(tmp_path / "some.duckdb", some, partial=True)[0].rows in (133, 134)


def test_killing_actors_in_mid_write_loses_and_doubles_nothing(db, folder):
    with Writers(db, "killed") as writers:
        for number in range(3):
            writers.await_progress()
            kill(owner_pid(file_of(folder, number)))
        writers.await_progress()
    writers.verify()


def test_ray_tasks_share_a_search_and_pay_for_each_action_once(db, ray):
    @ray.remote
    def work(db):
        paid = []
        with db:
            for action in range(15):
                db["s"].evaluate(action, lambda action: paid.append(action) or action)
            return paid, db["b"].extend({"x": [1, 2]}).tolist()

    db.search("s"), db.buffer("b")
    (first, first_ids), (second, second_ids) = ray.get([work.remote(db), work.remote(db)])
    assert sorted(first + second) == list(range(15)) and db["b"].ids().tolist() == sorted({*first_ids, *second_ids})


def test_samples_follow_the_whole_when_shards_are_uneven(db):
    episodes = db.episodes("e", alpha=1, min_size=12)
    for stream, length in enumerate((10, 2)):  # the third shard stays empty
        assert not episodes.ready
        writer = episodes.writer(f"env-{stream}")
        writer.reset(10 * stream)
        for step in range(length):
            writer.step(0, 0.0, 10 * stream + step + 1)
    assert follows(episodes.sample(24_000, rng=0)["obs"], np.ones(12))
    episodes.set_priorities(episodes.ids(), priorities := np.arange(12.0) + 1)
    priorities[[9, 11]] = 0  # no run of two starts there
    runs = episodes.sequences(24_000, 2, rng=0, prioritized=True, beta=1)
    first = runs["obs"][:, 0]
    assert follows(first, priorities)
    np.testing.assert_allclose(runs.weights, 1 / priorities[first])
    np.testing.assert_allclose(runs.probabilities, priorities[first] / priorities.sum())


def test_each_shard_keeps_its_share_of_the_limits(db):
    rows = db.buffer("b", capacity=30, evict="fifo")
    for x in range(50):
        rows.add({"x": x})
    assert rows.to_dict()["x"].tolist() == list(range(20, 50))
    with pytest.raises(replaydb.InvalidInput, match=r"shard 2.*shrink=True"):
        db.buffer("b", capacity=29)  # which the other two shards could meet
    assert rows.stats().capacity == 30
    stats = db.buffer("b", capacity=10, budget=1000, shrink=True).stats()
    assert (stats.rows, stats.capacity, stats.budget, stats.evicted) == (10, 10, 1000, 40)
    with pytest.raises(replaydb.InvalidInput, match="share"):
        rows.add({"x": 1, "raw": bytes(400)})
    for refused in ({"capacity": 2}, {"samples_per_insert": 4}):
        with pytest.raises(replaydb.InvalidInput, match=next(iter(refused))):
            db.buffer("new", **refused)
    rows.stage({"x": [100, 101, 102]})
    assert (list(db), rows.stats().staged, rows.refresh(), rows.to_dict()["x"][-1]) == (["b"], 3, 3, 102)


def test_top_k_counts_as_use_only_for_the_rows_that_it_returns(db):
    rows = db.buffer("b", capacity=6, score="x", goal="min")
    rows.extend({"x": np.arange(6)})
    rows.top_k(1)
    rows.extend({"x": [6, 7, 8]})
    assert rows.to_dict()["x"].tolist() == [0, 4, 5, 6, 7, 8]


def test_the_ledger_outlives_eviction_on_every_shard(db):
    search = db.search("s", capacity=3, keep_best=0)
    search.record_many(range(30), range(30))
    assert (len(search), search.stats().evaluated, search.stats().best) == (3, 30, 29)
    assert [search.evaluate(action, lambda _: 1 / 0) for action in range(30)] == list(range(30))


def test_a_file_is_imported_once_and_exported_in_order(db, tmp_path):
    (sweep := tmp_path / "sweep.csv").write_text("lr,loss\n" + "".join(f"{n},{n % 7}.5\n" for n in range(20)))
    for _ in range(2):
        db.import_file(sweep, "rows")
        db.import_file(sweep, "trials", score="loss", action="lr", goal="min")
    assert db["rows"].to_dict()["lr"].tolist() == list(range(20)) and db["trials"].stats().evaluated == 20
    assert db.export("rows", tmp_path / "out.csv") == 20


def test_a_missing_or_misplaced_shard_is_an_error_and_never_an_empty_start(folder, tmp_path):
    with replaydb.ray.open(folder) as db:
        db.buffer("kept").extend({"x": range(9)})
        handle = pickle.dumps(db["kept"])
    with pytest.raises(replaydb.InvalidInput, match="has 3 shards"):
        replaydb.ray.open(folder, shards=4)
    away = shutil.move(lost := file_of(folder, 1), tmp_path)
    rows = pickle.loads(handle)
    for use in (lambda: replaydb.ray.open(folder, shards=3), lambda: len(rows)):
        with pytest.raises(replaydb.FileMissing, match="Shard 1 of 3 is missing"):
            use()
    rows._connection.close()
    assert not lost.exists()
    shutil.copy(file_of(folder, 2), lost)
    with pytest.raises(replaydb.BadFile, match="is shard 2 of 3"):
        replaydb.ray.open(folder)
    shutil.move(away, lost)
    with replaydb.ray.open(folder) as db:
        assert len(db["kept"]) == 9
        db.drop("kept")


def test_a_store_whose_shards_have_all_gone_is_not_made_again(ray, tmp_path):
    folder, away = tmp_path / "store", tmp_path / "away"
    with replaydb.ray.open(folder, shards=1) as db:
        db.state["step"] = 3
    (shard := folder / "shard-0000-of-0001.duckdb").rename(away)
    with pytest.raises(replaydb.FileMissing, match=r"had shards.*autoscaler.*delete .*shards\.txt"):
        replaydb.ray.open(folder, shards=1)
    away.rename(shard)
    with replaydb.ray.open(folder, shards=1) as db:
        assert db.state["step"] == 3
    shutil.rmtree(folder)
    with replaydb.ray.open(folder, shards=1) as db:
        assert "step" not in db.state


@pytest.mark.slow
def test_a_worker_node_stays_in_use_for_as_long_as_it_has_shards(ray, tmp_path, monkeypatch):
    monkeypatch.setattr("replaydb.ray._keeper._is_head", lambda resources: False)  # this cluster has only its head

    def is_reserved():
        return ray.available_resources().get("node:127.0.0.1") != 1

    eventually(lambda: not is_reserved())
    replaydb.ray.open(folder := tmp_path / "store", shards=1).close()
    ray.kill(ray.get_actor(f"{folder}:0", "replaydb"))  # as it does itself after a minute
    eventually(is_reserved)
    (keeper,) = (a["name"] for a in ray.util.list_named_actors(True) if a["name"].startswith(f"{folder}:keeper"))
    ray.get(ray.get_actor(keeper, "replaydb").__ray_ready__.remote())
    time.sleep(0.5)
    assert is_reserved()
    shutil.rmtree(folder)
    eventually(lambda: not is_reserved())


def test_a_last_step_that_is_tried_again_stays_with_its_episode(db):
    episodes = db.episodes("e")
    writer = episodes.writer()
    for _ in range(3):
        writer.reset(0), writer.step(0, 1.0, 1)
        with mock.patch.object(Session, "stage", side_effect=replaydb.StorageFailed), pytest.raises(OSError):
            writer.step(0, 1.0, 2, True)
        writer.step(0, 1.0, 2, True)
    assert len(episodes) == 6
    with pytest.raises(replaydb.QueryFailed, match="_id"):
        episodes.ids("_seq < 2")


def test_a_stage_that_one_shard_refuses_says_what_the_others_took(db):
    buffer = db.buffer("b", budget=3000)
    buffer.stage({"blob": [bytes(800)]})
    with pytest.raises(replaydb.StorageFailed, match="staged their part"):
        buffer.stage({"blob": [bytes(800)] * 3})
    assert buffer.stats().staged == 3


def test_what_shards_cannot_do_for_a_search_is_refused_by_name(db):
    search = db.search("s")
    search.record_many([{"depth": n} for n in range(9)], range(9), {"cost": range(9)})
    refused = {
        "top_k\\(by=": lambda: search.top_k(1, by="score"),
        "sample\\(weight=": lambda: search.sample(1, weight="score"),
        "enqueue\\(priority=": lambda: search.enqueue(["a"], priority=1),
        "cannot use params": lambda: search.invalidate(where="params.depth > 5"),
        "cannot use children": lambda: search.replay(1, where="children = 0"),
        "history views": lambda: db.sql("FROM history.s"),
    }
    for name, call in refused.items():
        with pytest.raises(replaydb.Error, match=name):
            call()
    assert search.history("(action ->> 'depth')::INT > 5 AND cost < 8")["params"]["depth"].sum() == 13


@pytest.mark.slow
def test_batches_fetched_ahead_are_uniform_and_miss_no_change(db, folder):
    def settled(count):
        """Sample until batches are waiting that no shard will be asked for again."""
        drawn = [buf.sample(count) for _ in range(24)]
        assert any(kind.starts for kind in db._connection._ahead._kinds.values())
        return np.concatenate([batch["n"] for batch in drawn])

    buf = db.buffer("b", capacity=3000)
    ids = buf.extend({"n": np.arange(3000)})
    settled(10)
    assert follows(np.concatenate([settled(500), settled(500)]) // 30, np.ones(100))
    with replaydb.ray.open(folder) as other:
        other["b"].delete(ids[:1500])
        assert buf.sample(500)["n"].min() >= 1500
        settled(500)
        other["b"].extend({"n": np.arange(3000, 6000)})
        other.flush()
        assert buf.sample(500)["n"].min() >= 3000
    settled(500)
    buf.extend({"n": np.arange(6000, 9000)})
    assert buf.sample(500)["n"].min() >= 6000
