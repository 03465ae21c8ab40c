"""What only shows with many rows: batches of victims, and compaction of the index."""

import numpy as np
import pytest

import replaydb
from support import run_python


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.duckdb"


@pytest.mark.parametrize("evict", ["lru", "fifo", "worst"])
def test_long_churn_evicts_exactly_the_right_rows(path, evict):
    rng, capacity, keep_best = np.random.default_rng(0), 20_000, 5
    ids, scores, ticks = np.zeros(0, int), np.zeros(0), np.zeros(0)
    db = replaydb.open(path, in_process=True)
    buf = db.buffer("b", capacity=capacity, evict=evict, score="r", keep_best=keep_best)
    for step in range(240):
        fresh = rng.integers(0, 3000 + step, rng.choice([1, 3, 200, 2000])).astype(float)
        ids, scores = np.r_[ids, buf.extend({"r": fresh})], np.r_[scores, fresh]
        ticks = np.r_[ticks, np.full(len(fresh), step)]
        best_first = np.argsort(-scores, kind="stable")
        order = {"lru": ticks.argsort(kind="stable"), "fifo": np.arange(len(ids)), "worst": best_first[::-1]}[evict]
        assert buf.top_k(keep_best).ids.tolist() == ids[best_first[:keep_best]].tolist()
        victims = order[~np.isin(order, best_first[:keep_best])][: max(0, len(ids) - capacity)]
        ticks[best_first[:keep_best]] = step + 0.25
        ids, scores, ticks = (np.delete(column, victims) for column in (ids, scores, ticks))
        batch = buf.sample(1500, rng, prioritized=step % 2)
        assert (batch["r"] == scores[ids.searchsorted(batch.ids)]).all()
        buf.set_priorities(batch.ids[:50], rng.random(50))
        ticks[ids.searchsorted(buf.get(batch.ids[:750]).ids)] = step + 0.5  # the others were only drawn
        if step % 80 == 79:
            db.close()
            db = replaydb.open(path, in_process=True)
            buf = db.buffer("b")
        assert (buf.ids() == ids).all()
    assert db.check() == []
    db.close()


def test_ids_beyond_32_bits_work(path):
    with replaydb.open(path, in_process=True) as db:
        buf = db.buffer("b")
        ids = [buf.add({"x": 0})]
        for _ in range(3):
            db._connection.take_ids(2**30)
        ids.append(buf.add({"x": 1}))
        assert ids[1] > 2**31 and buf.get(ids)["x"].tolist() == [0, 1]
    with replaydb.open(path, in_process=True) as db:
        assert db.buffer("b").get(ids).ids.tolist() == ids


def test_small_searches_share_their_space(path):
    """`scripts/bench.py many_searches` does the same with 3,150."""
    rng, sizes = np.random.default_rng(0), []
    for first in (0, 40):
        with replaydb.open(path, in_process=True) as db:
            for number in range(first, first + 40):
                search = db.search(f"graph {number}", reference=1)
                search.record_many(rng.integers(8, size=(30, 20)), rng.random(30), {"use": rng.random((30, 8))})
            db.compact()
            assert [stats.rows for stats in db.stats()] == [30] * (first + 40)
        sizes.append(path.stat().st_size)
    assert (sizes[1] - sizes[0]) / 40 < 40_000  # a table for each would take a block of 262,144 bytes


def test_the_record_of_evictions_stays_small_and_keeps_its_totals(path, monkeypatch):
    monkeypatch.setattr("replaydb._kernel.rows.eviction_log._MOST_ENTRIES", 8)
    with replaydb.open(path, in_process=True) as db:
        buf = db.buffer("b", capacity=1, score="r")
        for score in range(41):
            buf.add({"r": float(score)})
            buf.flush()
        totals = db.sql("SELECT count(*), sum(rows), sum(rows * score_mean), max(score_max) FROM evictions")
        entries, *rest = totals.to_pylist()[0].values()
        assert entries <= 9 and rest == [40, pytest.approx(780), 39] and db.check() == []


def test_sql_shows_priorities_that_were_only_in_the_log_at_a_kill(path):
    code = """
        import os
        buf = replaydb.open(sys.argv[1], in_process=True).buffer("b")
        buf.set_priorities(buf.extend({"x": [0, 1]}), [4, 5])
        buf.flush()
        os._exit(0)
    """
    run_python(code, path)
    with replaydb.open(path, in_process=True) as db:
        assert db.sql("SELECT _priority FROM b ORDER BY x")["_priority"].to_pylist() == [4, 5]
