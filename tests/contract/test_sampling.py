"""Samplers as distributions, their randomness, and flow control."""

import pickle
import threading

import numpy as np
import pytest

import replaydb
from frequencies import follows
from support import start_python

DRAWS = 60_000


def with_holes(db, **settings):
    """Rows 0 to 29, among others that have been evicted."""
    buf = db.buffer("b", score="r", evict="worst", capacity=30, **settings)
    buf.extend({"x": np.arange(90) // 3, "r": (np.arange(90) % 3 == 1) * 1.0})
    return buf, buf.ids()


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_uniform_sampling_is_uniform(db):
    batch = with_holes(db)[0].sample(DRAWS, rng=0)
    assert follows(batch["x"], np.ones(30)) and not follows(batch["x"], [1.3] + [1] * 29)
    assert batch.population == 30 and np.allclose(batch.probabilities, 1 / 30) and (batch.weights == 1).all()


@pytest.mark.also_on("tcp", "ray")
def test_prioritized_sampling_follows_the_priorities_and_weighs_each_draw(db):
    buf, ids = with_holes(db, alpha=0.7)
    priorities = np.arange(30.0)
    assert buf.set_priorities(ids, priorities) == 30
    batch = buf.sample(DRAWS, rng=1, prioritized=True, beta=0.5)
    chances = priorities**0.7 / (priorities**0.7).sum()
    assert follows(batch["x"], chances) and not follows(batch["x"], priorities**0.6)
    np.testing.assert_allclose(batch.probabilities, chances[batch["x"]])
    np.testing.assert_allclose(batch.weights, (chances[batch["x"]] / chances[1]) ** -0.5)


@pytest.mark.also_on("ray")
def test_priorities_survive_a_reopen_by_name_and_show_in_sql(site):
    buf = site.db.buffer("b", alpha=1)
    buf.set_priorities(buf.extend({"x": [0, 1, 2]}), [1, 0, 3])
    assert follows(site.reopen().buffer("b").sample(DRAWS, rng=2, prioritized=True)["x"], [0.25, 0, 0.75])
    assert site.db.sql("SELECT _priority FROM b ORDER BY x")["_priority"].to_pylist() == [1, 0, 3]


def test_a_new_row_gets_the_highest_priority_so_far(site):
    buf = site.db.buffer("b", alpha=1)
    ids = buf.extend({"x": [0, 1]})
    buf.set_priorities(ids, [8, 1])
    buf.set_priorities(ids[:1], 2)
    buf = site.reopen().buffer("b")
    buf.add({"x": 2})
    assert follows(buf.sample(DRAWS, rng=3, prioritized=True)["x"], [2, 1, 8])


def test_an_evicted_rows_priority_changes_nothing(db):
    buf = db.buffer("b", capacity=1)
    buf.add({"x": 0})
    stale = buf.sample(1).ids
    buf.add({"x": 1})
    assert buf.set_priorities(stale, [50]) == 0
    assert db.sql("SELECT _priority FROM b")["_priority"].to_pylist() == [1]


def test_the_tree_does_not_drift(db):
    buf, rng = db.buffer("b"), np.random.default_rng(4)
    ids = buf.extend({"x": [0, 1, 2]})
    for _ in range(100):
        buf.set_priorities(rng.choice(ids, 100), 10.0 ** rng.uniform(-12, 12, 100))
        buf.sample(1, prioritized=True)
    buf.set_priorities(ids, [0, 1, 0])
    assert set(buf.sample(10_000, prioritized=True)["x"]) == {1}
    buf.set_priorities(ids, 0)
    assert follows(buf.sample(DRAWS, rng=5, prioritized=True)["x"], [1, 1, 1])


@pytest.mark.parametrize("priorities", [[-1, 1], [np.nan, 1], [np.inf, 1], [1], ["a", "b"]])
@pytest.mark.also_on("ray")
def test_bad_priorities_are_refused_whole(db, priorities):
    buf = db.buffer("b")
    with pytest.raises(replaydb.InvalidInput, match="priorit"):
        buf.set_priorities(buf.extend({"x": [0, 1]}), priorities)
    assert db.sql("SELECT _priority FROM b")["_priority"].to_pylist() == [1, 1]


@pytest.mark.also_on("ray")
def test_sampling_without_replacement(db):
    buf, ids = with_holes(db, alpha=1)
    rng = np.random.default_rng(6)
    draws = [buf.sample(10, rng, replace=False)["x"] for _ in range(120)]
    assert all(len(set(draw)) == 10 for draw in draws) and follows(np.concatenate(draws), np.ones(30))
    assert sorted(buf.sample(99, replace=False)["x"]) == list(range(30))
    buf.set_priorities(ids, [6, 3, 1] + [0] * 27)
    assert sorted(buf.sample(9, prioritized=True, replace=False)["x"]) == [0, 1, 2]
    singles = [buf.sample(1, rng, prioritized=True, replace=False)["x"][0] for _ in range(200)]
    assert follows(singles, [6, 3, 1]) and not follows(singles, [1, 1, 1])


@pytest.mark.also_on("tcp", "ray")
def test_sampling_under_a_filter(db):
    buf, ids = with_holes(db, alpha=1)
    wanted = {"where": "x >= ? AND x < ?", "params": [10, 20]}
    inside = (np.arange(30) // 10 == 1) * 1.0
    assert follows(buf.sample(DRAWS, rng=7, **wanted)["x"], inside)
    buf.set_priorities(ids, np.arange(30.0))
    assert follows(buf.sample(DRAWS, rng=8, prioritized=True, **wanted)["x"], inside * np.arange(30))
    with pytest.raises(replaydb.Empty, match="filter"):
        buf.sample(1, where="x = 99")
    buf.add({"x": 99, "r": 5.0})
    assert buf.sample(1, where="x = 99")["x"] == [99]
    with pytest.raises(replaydb.QueryFailed, match="nonsense"):
        buf.sample(1, where="nonsense > 1")


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.also_on("ray")
def test_a_resumed_run_repeats_exactly(site, prioritized):
    buf, ids = with_holes(site.db)
    buf.set_priorities(ids, np.arange(30) + 0.5)
    rng = np.random.default_rng(9)
    expected = [buf.sample(16, rng, prioritized).ids.tolist() for _ in range(4)]
    rng = np.random.default_rng(9)
    draws = [buf.sample(16, rng, prioritized).ids.tolist() for _ in range(2)]
    site.db.state["rng"] = rng
    buf, rng = site.reopen().buffer("b"), site.db.state["rng"]
    assert draws + [buf.sample(16, rng, prioritized).ids.tolist() for _ in range(2)] == expected
    assert expected[0] != expected[1]


def test_a_seeded_draw_depends_only_on_the_live_rows(db):
    plain = db.buffer("plain")
    plain.extend({"x": np.arange(30)})
    assert with_holes(db)[0].sample(64, rng=5)["x"].tolist() == plain.sample(64, rng=5)["x"].tolist()
    assert plain.sample(64)["x"].tolist() != plain.sample(64)["x"].tolist()


@pytest.mark.also_on("tcp", "ray")
def test_a_sampler_waits_for_min_size(db):
    buf = db.buffer("b", min_size=3)
    buf.extend({"x": [1, 2]})
    assert not buf.ready
    with pytest.raises(TimeoutError, match=r"3 rows \(min_size\); there are 2"):
        buf.sample(1, timeout=0.05)
    writer = threading.Timer(0.1, buf.add, [{"x": 3}])
    writer.start()
    assert len(buf.sample(5, timeout=60)) == 5 and buf.ready
    buf.wait()
    with pytest.raises(replaydb.Timeout, match="4 rows"):
        buf.wait(4, timeout=0)


@pytest.mark.also_on("in_process", "tcp")
def test_the_rate_limit_blocks_whichever_side_is_ahead(db):
    buf = db.buffer("b", min_size=2, samples_per_insert=4, tolerance=8)
    for x in range(5):
        buf.add({"x": x}, timeout=0)
    with pytest.raises(replaydb.Timeout, match="more sampling"):
        buf.add({"x": 5}, timeout=0.05)
    assert len(buf) == 5
    buf.sample(21, timeout=0)
    with pytest.raises(replaydb.Timeout, match="more inserts"):
        buf.sample(1, timeout=0.05)
    buf.add({"x": 5}, timeout=0)
    assert len(buf.sample(1, timeout=0)) == 1


@pytest.mark.also_on("tcp")
def test_the_rate_limit_holds_across_processes(db):
    buf = db.buffer("b", min_size=10, samples_per_insert=5, tolerance=20)
    code = """
        import pickle
        buf = pickle.loads(bytes.fromhex(sys.argv[1]))
        for x in range(110):
            buf.add({"x": x}, timeout=100)
    """
    with start_python(code, pickle.dumps(buf).hex()) as writer:
        for sampled in range(0, 500, 10):
            size = buf.sample(10, timeout=100).population
            assert abs((size - 10) * 5 - sampled) <= 20 + 10
    assert writer.returncode == 0 and len(buf) == 110


def test_unseeded_sampling_is_uniform_among_scattered_holes(db):
    buf = db.buffer("b", score="r", evict="worst", capacity=90)
    buf.extend({"x": np.arange(100), "r": np.arange(100) % 10 * 1.0})
    assert follows(np.concatenate([buf.sample(300)["x"] for _ in range(200)]), np.arange(100) % 10 > 0)


@pytest.mark.parametrize("scale", [1e-45, 1e-300, 1e30])
@pytest.mark.parametrize("where", [None, "x >= 0"])
@pytest.mark.also_on("ray")
def test_a_large_alpha_neither_underflows_nor_overflows(db, scale, where):
    buf = db.buffer("b", alpha=8)
    ids = [buf.add({"x": x}) for x in range(4)]
    buf.set_priorities(ids, 1)
    buf.sample(1, prioritized=True)  # so that the weights are later updated, not made anew
    relative = np.array([0.9, 1, 0, 1e-5])
    buf.set_priorities(ids, relative * scale)
    batch = buf.sample(DRAWS, rng=1, prioritized=True, beta=0.1, where=where)
    assert follows(batch["x"], [0.9**8, 1, 0, 0])
    assert np.allclose(batch.weights, (1e-5 / relative[batch["x"]]) ** 0.8, rtol=1e-4, atol=0)
    assert sorted(buf.sample(4, rng=1, prioritized=True, replace=False, where=where)["x"]) == [0, 1, 3]


@pytest.mark.parametrize("where", ["COLUMNS('prior') > 2", '"_PRIORITY" > 2', "to_json(b) ->> '_priority' != '1.0'"])
def test_a_filter_sees_new_priorities_however_it_names_them(db, where):
    buf = db.buffer("b")
    buf.set_priorities(ids := buf.extend({"x": [0, 1, 2]}), [5, 6, 7])
    assert sorted(buf.ids(where=where)) == sorted(ids)
    buf.set_priorities(ids, 1)
    assert len(buf.ids(where=where)) == 0
