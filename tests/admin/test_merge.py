"""Merging stores keeps what they hold, and refuses conflicts by name."""

import math
import shutil

import numpy as np
import pytest

import replaydb
from frequencies import follows
from support import run_cli, start_python

VECTORS = np.random.default_rng(0).normal(size=(2, 60, 32)).astype("float32") + np.array([1, -2])[:, None, None]
LEDGER = "SELECT action_str, score, status, worker, started, finished FROM attempts WHERE final ORDER BY ALL"


def fill(db, n):
    rows = db.buffer("rows", capacity=5, alpha=1)
    ids = rows.extend({"x": np.arange(7) + 10 * n, f"only{n}": np.ones(7, "uint8")})
    rows.set_priorities(ids[-1:], 3 + n)
    rows.stage({"x": [100 + n]})
    db.buffer("tight", budget=100).extend({f"y{n}": [1.0, 2.0]})
    db.buffer("mixed").add({"v": [1, 2.5][n]})
    search = db.search("s", reference=10, window=3)
    search.evaluate(f"own{n}", lambda _: 1 + n, {"note": "mine"}, on_policy=True)
    search.record("both", 9 - n, on_policy=True)
    search.record("fails", [5, math.nan][n])
    search.enqueue(["waits", f"own{1 - n}"])
    writer = db.episodes("e").writer("env")
    for end in (True, False):
        writer.reset(first := 100 * n + 10 * end)
        for step in range(3):
            writer.step(0, 1.0, first + step + 1, end and step == 2)
    for name, exact in (("exact", True), ("coded", False)):
        vectors = db.buffer(name, embedding="v", bits=8, keep_exact=exact, capacity=40, max_codes=50)
        vectors.extend({"v": VECTORS[n], "n": np.arange(60) + 60 * n})
    db.search("near", embedding="v", capacity=2, keep_best=0, max_codes=9).record_many(
        range(2 * n, 4 + 2 * n), [n] * 4, {"v": VECTORS[0, 2 * n : 4 + 2 * n]}
    )
    db.state.update({"same": 1, f"own{n}": n})


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    paths, ledger, ids = [folder / "a.duckdb", folder / "b.duckdb"], [], []
    for n, path in enumerate(paths):
        with replaydb.open(path, in_process=True) as db:
            fill(db, n)
            ledger += db.sql(LEDGER).to_pylist()
            ids.append(db["rows"].ids())
    return paths, ledger, ids


@pytest.fixture(scope="module")
def merged(stores, tmp_path_factory):
    paths, out = stores[0], tmp_path_factory.mktemp("merged") / "out.duckdb"
    before = [path.read_bytes() for path in paths]
    done = run_cli("merge", out, *paths, "--conflicts", "latest")
    assert done.returncode == 0, done.stderr
    assert [path.read_bytes() for path in paths] == before and list(out.parent.iterdir()) == [out]
    with replaydb.open(out, in_process=True) as db:
        yield db
        assert db.check() == []


def test_rows_priorities_pools_and_totals_are_kept(merged, stores):
    rows = merged["rows"]
    batch, stats = rows.get(rows.ids()), rows.stats()
    assert batch["x"].tolist() == [2, 3, 4, 5, 6, 12, 13, 14, 15, 16]
    assert batch.present("only1").tolist() == [False] * 5 + [True] * 5
    assert batch.ids[:5].tolist() == stores[2][0].tolist() and len(set(batch.ids)) == 10
    assert (stats.capacity, stats.evicted, stats.staged) == (10, 4, 2)
    drawn = rows.sample(30_000, rng=0, prioritized=True)["x"]
    assert follows(batch["x"].searchsorted(drawn), [1, 1, 1, 1, 3, 1, 1, 1, 1, 4])
    assert len(merged["tight"]) == 4 and merged["mixed"].to_dict()["v"].tolist() == [1, 2.5]
    assert merged["mixed"].add({"v": 3}) > batch.ids.max()


def test_ledgers_keep_their_times_and_workers_and_the_latest_result_holds(merged, stores):
    search = merged["s"]
    assert sorted(map(repr, merged.sql(LEDGER).to_pylist())) == sorted(map(repr, stores[1]))
    best = search.top_k(9)
    assert (best["action"].tolist(), best["rank"].tolist()) == (["both", "own1", "own0"], [0.8, 0.2, 0.1])
    assert search.lookup("fails").status == "failed" and search.evaluate("own0", lambda _: 1 / 0) == 1
    assert search.recent(9)["action"].tolist() == ["both", "own1", "both"]
    assert merged.sql("SELECT action_str FROM queue")["action_str"].to_pylist() == ['"waits"']
    search.record("both", 10)
    assert len(search) == 3


def test_episodes_and_state_are_kept(merged):
    runs = merged["e"].sequences(200, 3, rng=0)["obs"].tolist()
    assert set(map(tuple, runs)) == {(n, n + 1, n + 2) for n in (0, 10, 100, 110)}
    joined = "SELECT status, count(*) AS n FROM e JOIN meta.episodes USING (episode) GROUP BY ALL ORDER BY ALL"
    assert merged.sql(joined).to_pydict() == {"status": ["interrupted", "terminated"], "n": [6, 6]}
    assert dict(merged.state) == {"same": 1, "own0": 0, "own1": 1}


@pytest.mark.parametrize("name", ["exact", "coded"])
def test_whole_and_compressed_embeddings_are_still_found(merged, name):
    assert (len(merged[name]), merged[name].stats().compressed) == (80, 40)
    for n, vector in enumerate(VECTORS.reshape(120, 32)):
        found = merged[name].nearest(vector, k=1)
        assert found.similarities[0] > 0.999 and found.compressed[0] == (n % 60 < 20)
        assert found.compressed[0] or found["n"][0] == n


def test_an_action_is_whole_or_compressed_once(merged):
    found = merged["near"].nearest(VECTORS[0, 0], k=20)
    assert sorted(zip(found["action"], found.compressed, strict=True)) == [(n, n < 2) for n in range(6)]


@pytest.mark.parametrize(
    ("conflict", "named"),
    [
        (lambda db: db.search("rows"), "'rows'.*kind"),
        (lambda db: db.search("s", goal="min"), "'s'.*goal"),
        (lambda db: db.buffer("rows").add({"x": "text"}), "'rows'.*field 'x'"),
        (lambda db: db.buffer("mixed").add({"v": 2**53 + 1}), "'mixed'.*field 'v'"),
        (lambda db: db.state.update(same=2), "state for 'same'"),
    ],
)
def test_a_conflict_is_refused_by_name_and_nothing_is_written(stores, tmp_path, conflict, named):
    with replaydb.open(other := tmp_path / "other.duckdb", in_process=True) as db:
        conflict(db)
    with pytest.raises(replaydb.InvalidInput, match=named):
        replaydb.merge(tmp_path / "out.duckdb", [stores[0][1], other])
    assert list(tmp_path.iterdir()) == [other]


def test_bad_paths_and_open_stores_are_refused(stores, tmp_path):
    (a, b), out = stores[0], tmp_path / "out.duckdb"
    for target, paths, said in ((b, [a], "exists"), (out, [a, a], "twice"), (out, [], "nothing"), (out, a, "list")):
        with pytest.raises(replaydb.InvalidInput, match=said):
            replaydb.merge(target, paths)
    with pytest.raises(replaydb.FileMissing):
        replaydb.merge(out, [a, tmp_path / "absent.duckdb"])
    with replaydb.open(shutil.copy(a, tmp_path), in_process=True), pytest.raises(replaydb.Busy):
        replaydb.merge(out, [tmp_path / a.name])
    assert not out.exists()


def test_a_killed_store_is_merged_with_all_that_it_had_committed(stores, tmp_path):
    code = """
        db = replaydb.open(sys.argv[1], in_process=True)
        rows = db.buffer("b")
        rows.set_priorities(rows.extend({"x": [1, 2]}), [7, 8])
        job = db.search("running").claim("a")
        db.sql("FROM attempts")  # which commits the claim, as a second's wait would
        db.state["same"] = 2
        print("committed", flush=True)
        input()
    """
    with start_python(code, killed := tmp_path / "killed.duckdb") as run:
        run.stdout.readline()
        run.kill()
    replaydb.merge(tmp_path / "out.duckdb", [killed, stores[0][0]], first_state=True)
    with replaydb.open(tmp_path / "out.duckdb", in_process=True) as db:
        assert db.sql("SELECT _priority FROM b ORDER BY x")["_priority"].to_pylist() == [7, 8]
        assert db.sql("SELECT status FROM attempts WHERE collection = 'running'")["status"].to_pylist() == ["lost"]
        assert db.state["same"] == 2 and db.check() == []


def test_an_unfinished_group_does_not_take_rows_from_another_stores(tmp_path):
    for name, rows in (("a", [0, 1, 2]), ("b", [3, 4])):
        with replaydb.open(tmp_path / name, in_process=True) as db:
            db.buffer("q", group_by="g", group_size=2).extend({"g": ["same"] * len(rows), "n": rows})
    replaydb.merge(tmp_path / "both", [tmp_path / "a", tmp_path / "b"])
    with replaydb.open(tmp_path / "both", in_process=True) as db:
        assert db["q"].take(2, timeout=0).batch["n"].tolist() == [0, 1, 3, 4]
