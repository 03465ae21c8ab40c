"""Groups, leases, and buffers that never evict."""

import threading

import numpy as np
import pytest

import replaydb


def add(queue, *keys, size=4, **fields):
    return [
        queue.extend({"g": [key] * size} | {name: [value] * size for name, value in fields.items()}) for key in keys
    ]


def keys_of(batch, size=4):
    grouped = batch["g"].reshape(-1, size)
    assert (grouped == grouped[:, :1]).all()
    return grouped[:, 0].tolist()


def taken(queue, n=1, **options):
    """The keys of the groups that would be taken, which are given back."""
    with queue.take(n, timeout=0, **options) as lease:
        return keys_of(lease.batch)


@pytest.mark.also_on("tcp")
def test_groups_are_taken_oldest_first_and_once(site):
    queue = site.db.buffer("q", group_by="g", group_size=4)
    ids = add(queue, "a", "b", "c", "a")
    first, second = queue.take(1), queue.take(2)
    assert first.batch.ids.tolist() == ids[0].tolist() and keys_of(second.batch) == ["b", "c"]
    assert site.db.sql("SELECT rows FROM meta.leases ORDER BY started")["rows"].to_pylist() == [4, 8]
    with pytest.raises(replaydb.Timeout, match="3 are leased and 1 qualify"):
        queue.take(2, timeout=0.01)
    with pytest.raises(replaydb.InvalidType):
        first.done(state={"step": object()})
    first.done(state={"step": 1})
    with pytest.raises(replaydb.ClaimLost):
        first.done(state={"step": 2})
    second.release()
    with pytest.raises(ZeroDivisionError), queue.take(1):
        raise ZeroDivisionError
    queue.take(1)  # closing gives it back
    db = site.reopen()
    assert taken(db["q"], 3) == ["b", "c", "a"] and dict(db.state) == {"step": 1}
    assert (len(db["q"]), db["q"].stats().evicted) == (12, 0)


def test_interleaved_rows_find_their_groups_across_a_restart(site):
    keys = {"int": int, "text": str, "array": lambda n: [n, 7], "json": lambda n: [{"prompt": n}]}
    for name, key in keys.items():
        queue = site.db.buffer(name, group_by="g", group_size=2)
        for n, number in enumerate([1, 2, 3, 2, 2, 1, 4]):
            queue.add({"g": key(number), "n": n})
        with pytest.raises(replaydb.Timeout, match="3 more rows are in unfinished groups"):
            queue.take(3, timeout=0)
        assert queue.take(2).batch["n"].tolist() == [0, 5, 1, 3]
    db = site.reopen()
    for name, key in keys.items():
        db[name].add({"g": key(2), "n": 7})
        assert db[name].take(3).batch["n"].tolist() == [0, 5, 1, 3, 4, 7]


def test_a_group_is_withheld_until_every_row_qualifies(db):
    queue = db.buffer("q", group_by="g", group_size=4)
    (old,), (pending, scored) = add(queue, "old", version=2), add(queue, "pending", "scored", version=5)
    with pytest.raises(replaydb.Timeout, match="'reward'"):
        taken(queue, require=["reward"])
    queue.update([*old, *pending[:3], *scored], {"reward": 0.0})
    options = {"require": ["reward"], "where": "version >= ?", "params": [3]}
    assert taken(queue, **options) == ["scored"] and taken(queue, 2, require=["reward"]) == ["old", "scored"]
    waiting = threading.Timer(0.05, queue.update, [pending[3], {"reward": 1.0}])
    waiting.start()
    with queue.take(2, timeout=30, **options) as lease:
        assert keys_of(lease.batch) == ["pending", "scored"]
    waiting.join()
    queue.update(scored[2], {"version": 1})
    assert taken(queue, 2, where="version >= 2") == ["old", "pending"]


def test_without_groups_each_row_is_taken_by_itself(db):
    queue = db.buffer("q", capacity=4, evict="fifo")
    queue.extend({"x": [0, 1, 2, 3]})
    with queue.take(2) as lease:
        queue.extend({"x": [4], "late": [1]})  # a new field loads the buffer again
        assert queue.to_dict()["x"].tolist() == [0, 1, 3, 4] and queue.take(1).batch["x"] == 3
        lease.done()
    assert queue.to_dict()["x"].tolist() == [3, 4]


@pytest.mark.parametrize("evict", ["fifo", "lru", "worst"])
def test_eviction_never_leaves_part_of_a_complete_group(db, evict):
    queue = db.buffer("q", capacity=10, group_by="g", group_size=4, evict=evict, score="r")
    for n in range(30):
        queue.add({"g": n // 4, "r": float(n)})
        if n % 3 == 0:
            counts = np.unique(queue.to_dict()["g"], return_counts=True)[1]
            assert (counts[:-1] == 4).all() and min(n + 1, 7) <= counts.sum() <= 10
    assert queue.to_dict()["g"].tolist() == [5] * 4 + [6] * 4 + [7] * 2


def test_leased_groups_are_evicted_last_and_the_limit_still_wins(db):
    queue = db.buffer("q", capacity=12, group_by="g", group_size=4, evict="fifo")
    add(queue, 1, 2)
    first, second = queue.take(1), queue.take(1)
    add(queue, 3, 4, 5)
    assert keys_of(queue.to_dict()) == [1, 2, 5]
    second.release()
    add(queue, 6)
    assert keys_of(queue.to_dict()) == [1, 5, 6]
    rest = queue.take(2)
    db.buffer("q", capacity=9, shrink=True)
    assert keys_of(queue.to_dict()) == [5, 6]
    first.done(state={"trained": True})
    rest.done()
    assert len(queue) == 0 and db.state["trained"]


def test_groups_are_sampled_and_deleted_whole(db):
    queue = db.buffer("q", group_by="g", group_size=4, alpha=1)
    queue.add({"g": 9, "x": 0})
    with pytest.raises(replaydb.Empty, match="complete group"):
        queue.sample(1, groups=True)
    ids = add(queue, 1, 2, 3, x=0)
    queue.update(ids[0][1], {"x": 1})
    assert set(keys_of(queue.sample(60, groups=True))) == {1, 2, 3}
    assert sorted(keys_of(queue.sample(9, groups=True, replace=False, where="x = 0"))) == [2, 3]
    queue.set_priorities(np.concatenate(ids), [0] * 4 + [1, 0, 0, 0] + [1, 1, 1, 0])
    batch = queue.sample(1000, rng=0, prioritized=True, beta=1, groups=True)
    assert np.mean(batch["g"] == 3) == pytest.approx(0.75, abs=0.05) and 1 not in batch["g"]
    assert np.allclose(batch.probabilities, np.where(batch["g"] == 3, 0.75, 0.25))
    assert np.allclose(batch.weights, np.where(batch["g"] == 3, 1 / 3, 1))
    assert queue.delete(where="x = 1 OR g = 9") == 5 and keys_of(queue.to_dict()) == [2, 3]


@pytest.mark.also_on("in_process", "tcp")
def test_a_full_buffer_that_never_evicts_holds_its_writers(db):
    queue = db.buffer("q", capacity=10, group_by="g", group_size=4, evict="none")
    add(queue, 1, 2)
    with pytest.raises(replaydb.Timeout, match="room"):
        queue.extend({"g": [3] * 4}, timeout=0.01)
    with pytest.raises(replaydb.InvalidInput, match="even an empty"):
        queue.extend({"g": [3] * 11})
    with pytest.raises(replaydb.InvalidInput, match="shrink=True"):
        db.buffer("q", capacity=7)
    writers = [threading.Thread(target=add, args=(queue, key)) for key in (3, 4, 5)]
    for writer in writers:
        writer.start()
    consumed = []
    for _ in range(5):
        with queue.take(1, timeout=30) as lease:
            assert len(queue) <= 10
            consumed += keys_of(lease.batch)
            lease.done()
    for writer in writers:
        writer.join()
    assert sorted(consumed) == [1, 2, 3, 4, 5] and queue.stats().evicted == 0


def test_nothing_takes_a_buffer_that_never_evicts_past_its_budget(db, tmp_path):
    queue = db.buffer("q", budget=200, evict="none")
    ids = queue.extend({"t": ["x" * 60] * 2})
    (file := tmp_path / "rows.csv").write_text("t\nabc\n")
    refused = [
        lambda: queue.update(ids, {"t": "x" * 70}), lambda: queue.update(ids, {"wide": np.zeros((2, 9))}),
        lambda: queue.stage({"t": ["x"]}), lambda: db.import_file(file, "q"),
    ]  # fmt: skip
    for change in refused:
        with pytest.raises(replaydb.InvalidInput, match="never evicts"):
            change()
    with pytest.raises(replaydb.Timeout, match="200 bytes"):
        queue.add({"t": ""}, timeout=0)
    assert list(queue) == [{"t": "x" * 60}] * 2
    queue.update(ids, {"t": ""})
    queue.add({"t": ""}, timeout=0)


def test_a_lease_ends_with_its_buffer(db):
    db.buffer("q").add({"x": 1})
    lease = db["q"].take()
    db.drop("q")
    with pytest.raises(replaydb.ClaimLost, match="not saved"):
        lease.done(state={"step": 1})
    assert dict(db.state) == {}


def test_mistakes_with_groups_are_named(site):
    db = site.db
    queue = db.buffer("q", group_by="g", group_size=4, capacity=8, fields={"g": int, "x": int})
    (ids,) = add(queue, 1)
    mistakes = {
        "'g'": [lambda: queue.add({"x": 1}), lambda: queue.extend({"g": [1, None]}),
                lambda: queue.update(ids, {"g": 2})],
        "group_size": [lambda: db.buffer("a", group_by="g"), lambda: db.buffer("q", group_size=2),
                       lambda: db.buffer("q", capacity=3)],
        "require": [lambda: queue.take(require="x"), lambda: queue.take(require=["typo"])],
        "capacity": [lambda: queue.take(3)],
        "group_by": [lambda: db.buffer("plain").sample(1, groups=True)],
        "only for buffers": [lambda: db.search("s", evict="none")],
    }  # fmt: skip
    for named, calls in mistakes.items():
        for call in calls:
            with pytest.raises(replaydb.InvalidInput, match=named):
                call()
    queue = site.reopen(readonly=True)["q"]
    with pytest.raises(replaydb.AccessDenied):
        queue.take()
    assert keys_of(queue.sample(1, groups=True)) == [1]


@pytest.mark.only_on("ray")
def test_what_shards_lack_is_refused_by_name(db):
    calls = {
        "group_by": lambda: db.buffer("q", group_by="g", group_size=2),
        "evict='none'": lambda: db.buffer("q", evict="none"),
        "take": lambda: db.buffer("b").take(),
    }
    for named, call in calls.items():
        with pytest.raises(replaydb.InvalidInput, match=named):
            call()


def test_a_consumer_may_start_before_the_fields_of_its_condition_exist(db):
    queue = db.buffer("queue", group_by="prompt", group_size=2)
    options = {"require": ["reward"], "where": "version >= ? AND reward > 0", "params": [3]}
    with pytest.raises(replaydb.Timeout):
        queue.take(timeout=0, **options)
    ids = queue.extend({"prompt": ["a", "a", "b", "b"], "version": [2, 2, 3, 3]})
    with pytest.raises(replaydb.Timeout, match="reward"):
        queue.take(timeout=0, **options)
    scorer = threading.Timer(0.05, queue.update, [ids, {"reward": 1.0}])
    scorer.start()
    with queue.take(timeout=30, **options) as lease:
        assert lease.batch["prompt"].tolist() == ["b", "b"]
    scorer.join()
    with pytest.raises(replaydb.QueryFailed, match="verison"):
        queue.take(where="verison > 1")
