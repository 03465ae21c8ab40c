"""Who is evicted, and that no read ever shows more than the limits."""

import numpy as np
import pytest

import replaydb


def held(buf):
    return buf.to_dict()["x"].tolist()


def test_a_full_buffer_forgets_its_oldest_rows(db):
    buf = db.buffer("b", capacity=2)
    for x in (1, 2, 3):
        buf.add({"x": x})
    assert held(buf) == [2, 3] and buf.stats().evicted == 1
    buf.extend({"x": np.arange(10, 20)})
    assert held(buf) == [18, 19]


@pytest.mark.parametrize(
    ("read", "counts"),
    [
        (lambda db, buf, first: buf.get([first]), True),
        (lambda db, buf, first: buf.top_k(1), True),
        (lambda db, buf, first: buf.sample(1, where="x = 1"), False),
        (lambda db, buf, first: buf.sample(1, prioritized=True, where="x = 1"), False),
        (lambda db, buf, first: list(buf.batches(1, where="x = 1")), False),
        (lambda db, buf, first: db.sql("FROM b WHERE x = 1"), False),
        (lambda db, buf, first: next(iter(buf)), False),
    ],
)
def test_what_counts_as_use(db, read, counts):
    buf = db.buffer("b", capacity=3, score="x", goal="min")
    read(db, buf, buf.extend({"x": [1, 2, 3]})[0])
    buf.add({"x": 4})
    assert held(buf) == ([1, 3, 4] if counts else [2, 3, 4])


@pytest.mark.also_on("in_process", "tcp")
def test_recency_survives_a_restart_and_readonly_handles_leave_it_alone(site):
    buf = site.db.buffer("b", capacity=3)
    ids = buf.extend({"x": [1, 2, 3]})
    buf.get(ids[:1])
    site.reopen(readonly=True).buffer("b").get(ids[1:2])
    buf = site.reopen().buffer("b")
    buf.add({"x": 4})
    assert held(buf) == [1, 3, 4]


def test_fifo_ignores_use(db):
    buf = db.buffer("b", capacity=3, evict="fifo")
    buf.get(buf.extend({"x": [1, 2, 3]})[:1])
    buf.add({"x": 4})
    assert held(buf) == [2, 3, 4]


def test_worst_evicts_unscored_rows_first_and_may_evict_the_newcomer(db):
    buf = db.buffer("b", capacity=3, evict="worst", score="x")
    for x in (5.0, np.nan, -np.inf, 7.0, 6.0, 1.0):
        buf.add({"x": x})
        assert len(buf) <= 3
    assert held(buf) == [5, 7, 6]


def test_the_best_rows_go_last(db):
    buf = db.buffer("b", capacity=2, keep_best=1, score="x")
    for x in (-0.9, -2, -3, -4):
        buf.add({"x": x})
    assert held(buf) == [-0.9, -4]


def test_the_limit_wins_over_keep_best(db):
    buf = db.buffer("b", capacity=2, keep_best=5, score="x")
    buf.extend({"x": [3, 9, 1, 8]})
    assert held(buf) == [9, 8]


def test_the_budget_counts_real_bytes(db):
    buf = db.buffer("b")
    buf.add({"a": np.zeros(10, "float32"), "h": np.zeros(3, "float16"), "t": "éé", "raw": bytes(100)})
    assert buf.stats().bytes == 40 + 6 + 4 + 100 + 32 == db.sql("SELECT _bytes FROM b")["_bytes"][0].as_py()


@pytest.mark.parametrize("evict", ["lru", "fifo", "worst"])
@pytest.mark.also_on("ray")
def test_no_read_shows_more_than_the_budget(db, evict):
    buf, rng = db.buffer("b", budget="30kB", evict=evict, score="r", keep_best=3), np.random.default_rng(0)
    for _ in range(40):
        buf.extend({"r": rng.random(8), "raw": [rng.bytes(n) for n in rng.integers(0, 900, 8)]})
        buf.sample(4, rng=rng)
        assert buf.stats().bytes <= 30_000
    stats = buf.stats()
    assert stats.bytes > 27_000 and stats.rows + stats.evicted == 320
    assert db.sql("SELECT sum(_bytes)::BIGINT AS n FROM b")["n"][0].as_py() == stats.bytes
    assert db.sql("SELECT sum(rows)::BIGINT AS n FROM evictions")["n"][0].as_py() == stats.evicted


@pytest.mark.also_on("ray")
def test_a_row_larger_than_the_budget_is_refused_and_evicts_nothing(db):
    buf = db.buffer("b", budget=3000)
    buf.add({"x": bytes(10)})
    for write in (lambda: buf.add({"x": bytes(3000)}), lambda: buf.extend({"x": [b"", bytes(3000)]})):
        with pytest.raises(replaydb.InvalidInput, match="budget"):
            write()
    with pytest.raises(replaydb.InvalidInput, match="budget"):
        buf.add({"wide": np.zeros(1000)})
    assert held(buf) == [bytes(10)]


@pytest.mark.also_on("ray")
def test_ids_are_never_reused(site):
    seen = []
    for _ in range(3):
        buf = site.reopen().buffer("b", capacity=3)
        seen += buf.extend({"x": np.arange(5)}).tolist()
        buf.clear()
    assert len(set(seen)) == 15
