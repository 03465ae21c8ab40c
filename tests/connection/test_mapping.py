"""A local client draws and gathers from the owner's cache by itself, and nobody can tell."""

import errno
import multiprocessing

import numpy as np
import pytest

import replaydb
from frequencies import follows
from replaydb._core import platform
from replaydb._kernel import protocol as p
from support import eventually, kill, owner_pid

pytestmark = pytest.mark.skipif(not platform.CAN_SHARE_MAPS, reason="clients map the cache only on x86-64 Linux")

ROWS = 20_000


def numbered(numbers, width=4):
    numbers = np.asarray(numbers)
    return {"n": numbers, "same": np.repeat(numbers[:, None], width, axis=1)}


def is_whole(batch):
    return (batch["same"] == batch["n"][:, None]).all()


def samples_asked(db):
    """Grows by an entry for each sample that reaches the owner."""
    link, asked = db._connection._link, []
    exchange = link.exchange

    def counted(hello, envelope, patience):
        asked.extend([envelope.request] * isinstance(envelope.request, p.Select))
        return exchange(hello, envelope, patience)

    link.exchange = counted
    return asked


def mapped(db, name="b", rows=ROWS, **settings):
    """A buffer from which this client now draws by itself."""
    buf, asked = db.buffer(name, **settings), samples_asked(db)
    buf.extend(numbered(range(rows)))
    eventually(lambda: (asked.clear(), [buf.sample(1) for _ in range(20)], not asked)[-1])
    return buf, asked


def test_draws_are_uniform_over_the_rows_that_are_left(db):
    buf, asked = mapped(db, capacity=ROWS, evict="fifo")
    buf.extend(numbered(range(ROWS, 2 * ROWS)))  # which leaves half of the slots empty
    batches = [buf.sample(500) for _ in range(100)]
    assert len(asked) < 10 and all(is_whole(batch) and len(batch) == 500 for batch in batches)
    assert follows(np.concatenate([batch["n"] - ROWS for batch in batches]) // 100, np.ones(200))
    assert {batch.population for batch in batches} == {ROWS}
    assert (buf.get(batches[-1].ids)["n"] == batches[-1]["n"]).all()


@pytest.mark.parametrize(("evict", "limit"), [("lru", {"capacity": 5020}), ("fifo", {"budget": 5020 * 72})])
def test_draws_between_adds_see_those_adds_and_at_most_a_hundredth_that_they_evict(db, evict, limit):
    buf, asked = mapped(db, rows=5000, evict=evict, **limit)
    buf.get(buf.ids())  # so that all are equally recent
    recency, fresh, steps = dict.fromkeys(range(5000)), 0, 3000
    for n in range(5000, 5000 + steps):
        buf.add({"n": n, "same": np.full(4, n)})
        recency[n] = None
        if len(recency) > 5020:
            del recency[next(iter(recency))]
        batch = buf.sample(8)
        assert is_whole(batch) and batch.population == len(recency)
        assert batch["n"].min() >= next(iter(recency)) - 5020 // 100
        fresh += (batch["n"] > n - 20).sum()
    assert len(asked) < steps / 3
    assert follows(np.arange(8 * steps) < fresh, [5000, 20])
    order = "_recency, _seq" if evict == "lru" else "_seq"
    assert db.sql(f"SELECT n FROM b ORDER BY {order}")["n"].to_pylist() == list(recency)


def test_draws_under_a_filter_are_uniform_between_adds(db, path):
    buf, _ = mapped(db, rows=6000, capacity=6000, evict="fifo")
    ages, steps = [], 1500
    for n in range(6000, 6000 + steps):
        buf.add({"n": n, "same": np.full(4, n)})
        batch = buf.sample(10, where="n % 7 < ?", params=[2])
        assert is_whole(batch) and (batch["n"] % 7 < 2).all()
        ages += list(n - batch["n"])
    assert follows(np.array(ages) // 30, np.ones(200))
    assert buf.sample(1, rng=0, where="n % 7 < 2").population == np.count_nonzero(np.arange(n - 5999, n + 1) % 7 < 2)
    with replaydb.open(path) as other:
        other["b"].update(buf.ids("n % 7 = 0"), {"n": np.full(len(buf.ids("n % 7 = 0")), 5)})
    for left in (1, 2, 3, 4, 5, 6, 1, 2):
        where = f"n % 7 = {left} AND n > 5" if left != 1 else "n % 7 < 2"
        assert all((buf.sample(50, where=where)["n"] % 7 == left).all() for _ in range(20))


def test_another_handles_changes_show_in_the_next_sample(db, path):
    buf, asked = mapped(db)
    with replaydb.open(path) as other:
        theirs = other["b"]
        theirs.update(theirs.ids(), numbered(-np.arange(ROWS)))
        assert (buf.sample(100)["n"] <= 0).all()
        theirs.delete(where="n % 2 = 0")
        assert (buf.sample(100)["n"] % 2 == 1).all() and len(asked) < 3
        theirs.clear()
        with pytest.raises(replaydb.Empty):
            buf.sample(1)


def test_a_dead_owners_cache_is_not_served(db, path):
    buf, _ = mapped(db)
    db.flush()
    with replaydb.open(path, readonly=True) as watcher:
        seen, asked = watcher["b"], samples_asked(watcher)
        assert all(is_whole(seen.sample(5)) for _ in range(5)) and len(asked) == 1
        kill(owner_pid(path))
        buf.delete(where="n > 0")
        assert seen.sample(50)["n"].tolist() == [0] * 50


CHURN = """
    buf = replaydb.open(sys.argv[1])["b"]
    def rows(numbers):
        return {"n": numbers, "same": np.repeat(numbers[:, None], 2000, axis=1), "tag": [str(n) for n in numbers]}
    tagged = "tag" in buf.fields
    for start in range(0, 10**9, 50):
        values = rows(np.arange(start, start + 50))
        values = values if tagged else {name: values[name] for name in ("n", "same")}
        buf.update(buf.ids()[-50:], values) if start % 250 == 0 else (buf.extend(values), len(buf))
        print(start, flush=True) if start == 0 else None
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["memory", "disk"])
def test_no_row_is_torn_while_another_process_overwrites_the_slots(path, spawn, where):
    rows = 100 if where == "memory" else 600
    with replaydb.open(path, memory_limit="16MiB") as db:
        buf, asked = db.buffer("b", capacity=rows, evict="fifo"), samples_asked(db)
        buf.extend(numbered(range(rows), 2000) | ({"tag": [str(n) for n in range(rows)]} if where == "disk" else {}))
        spawn(CHURN, path).stdout.readline()
        for turn in range(400):
            batch = buf.sample(100, prioritized=turn % 2)
            assert is_whole(batch) and (where == "memory" or batch["tag"].tolist() == [str(n) for n in batch["n"]])
        assert db._connection._views and any(request.selector.repeats for request in asked)


def report_draws(buf, results):
    results.put([buf.sample(50)["n"].tolist() for _ in range(3)])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_children_do_not_repeat_each_others_draws(db):
    buf, _ = mapped(db)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    children = [context.Process(target=report_draws, args=(buf, results)) for _ in range(2)]
    for child in children:
        child.start()
    draws = [tuple(some) for _ in children for some in results.get(timeout=60)]
    for child in children:
        child.join()
    assert len({*draws, tuple(buf.sample(50)["n"])}) == 7


def test_a_client_that_may_not_open_the_files_is_sent_the_rows_and_counted_once(db, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "no")

    monkeypatch.setattr(platform, "open_from_process", refuse)
    buf = db.buffer("b", samples_per_insert=1, tolerance=0)
    buf.extend(numbered(range(5000)))
    assert all(is_whole(buf.sample(100, timeout=0)) for _ in range(51))
    with pytest.raises(replaydb.Timeout):
        buf.sample(1, timeout=0)


def test_rows_that_a_large_unsent_add_evicts_are_not_drawn(db):
    buf, _ = mapped(db, rows=5000, capacity=5000, evict="fifo")
    buf.extend(numbered(range(5000, 5100)))
    batch = buf.sample(2000)
    assert batch.population == 5000 and batch["n"].min() >= 100 and batch["n"].max() >= 5000
