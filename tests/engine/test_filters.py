"""A filter is tested only on the rows that changed, and must always select what a query of the view selects."""

import os
import random
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import replaydb
from frequencies import follows
from replaydb._kernel.query.queries import Queries

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", 1)))
FLOATS = [0.0, -0.0, 0.1, 0.3, 0.5, 1.0, -1.0, 2.0, 0.123456789, 16777216.0, 1e30, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, 3, -7, 100, 127, -128]
VALUES = {
    "single": ("float32", FLOATS),
    "dbl": ("float64", [*FLOATS, 2.0**53]),
    "half": ("float16", [0.0, 0.1, 0.5, 1.0, -1.0, 6e-8, np.inf, -np.inf, np.nan]),
    "points": ("float32", FLOATS),  # the score, whose NaN is NULL
    "tiny": ("int8", INTEGERS),
    "byte": ("uint8", [0, 1, 2, 255]),
    "big": ("int64", [*INTEGERS, 16777217, 2**53 + 1, 2**63 - 1, -(2**63)]),
    "huge": ("uint64", [0, 1, 2**64 - 1]),
    "flag": ("bool", [True, False]),
    "tag": (str, ["", "a", "A", "b", "é", "a b", "1"]),
}
NUMBERS = "single dbl half points tiny byte big huge _id info.level grid[1] grid[4] SINGLE".split()
LITERALS = "0 1 -1 2 3 300 0.1 0.3 .5 -1.0 0.123456789 1e-1 16777217 9007199254740992 1e30 2.50".split()
PARAMS = [0, 1, -1, 2, 16777217, 2**53, 0.1, 0.5, float(np.float32(0.1)), 2.0**53, np.nan, np.inf]


@pytest.fixture
def statements(monkeypatch):
    """For each filter that an engine in this process tests in the tables, the first arrival number asked about."""
    seen, matching = [], Queries.matching
    monkeypatch.setattr(Queries, "matching", lambda *given: seen.append(given[-2]) or matching(*given))
    return seen


@pytest.fixture
def db(path):
    with replaydb.open(path, in_process=True) as db:
        yield db


def by_sql(db, name, where, params=None, order="_seq"):
    return db.sql(f"SELECT _id FROM {name} WHERE {where} ORDER BY {order}", params)["_id"].to_pylist()


def odd_buffer(db, rng):
    fields = {name: dtype for name, (dtype, _) in VALUES.items()}
    buf = db.buffer("b", score="points", fields=fields | {"info": {"level": "int32"}, "grid": ("float32", (2, 2))})
    buf.extend(odd_rows(rng, 200))
    return buf


def odd_rows(rng, count):
    columns = {name: [rng.choice([*values, None]) for _ in range(count)] for name, (_, values) in VALUES.items()}
    columns["huge"] = [value if value is None else np.uint64(value) for value in columns["huge"]]
    grids = [np.array(rng.choices(FLOATS, k=4)).reshape(2, 2) if n % 5 else None for n in range(count)]
    return columns | {"info": {"level": rng.choices([*INTEGERS, None], k=count)}, "grid": grids}


def random_condition(rng, params, depth=0):
    def number(depth=0):
        match rng.choices(["field", "literal", "param", "sum", "abs"], [4, 2, 2, 1.5 * (depth < 2), 0.3])[0]:
            case "field":
                return rng.choice(NUMBERS)
            case "literal":
                return rng.choice(LITERALS)
            case "param":
                params.append(rng.choice(PARAMS))
                return "?"
            case "sum":
                return f"({number(depth + 1)} {rng.choice('+-*%')} {number(depth + 1)})"
        return f"abs({rng.choice(NUMBERS)})"

    sign, negated = rng.choice(["=", "<>", "<", "<=", ">", ">="]), rng.choice(["", "NOT "])
    forms = [
        *[lambda: f"{rng.choice(NUMBERS)} {sign} {number()}"] * 3,
        lambda: f"{number()} {sign} {number()}",
        lambda: f"{rng.choice(NUMBERS)} {negated}BETWEEN {number()} AND {number()}",
        lambda: f"{rng.choice(NUMBERS)} {negated}IN ({number()}, {number()})",
        lambda: f"{rng.choice([*NUMBERS, 'tag', 'flag'])} IS {negated}NULL",
        lambda: f"tag {sign} '{rng.choice(VALUES['tag'][1])}'",
        lambda: rng.choice([f"{negated}flag", f"flag {sign} true"]),
    ]
    if depth < 2 and rng.random() < 0.35:
        left, right = (random_condition(rng, params, depth + 1) for _ in range(2))
        return f"{negated}({left} {rng.choice(['AND', 'OR'])} {right})"
    return rng.choice(forms)()


def outcome(call, *arguments):
    try:
        return list(call(*arguments))
    except replaydb.QueryFailed:
        return "refused"


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_conditions_agree_with_sql_on_null_nan_and_mixed_types(db, statements, seed):
    rng = random.Random(seed)
    buf = odd_buffer(db, rng)
    buf.sample(1)  # which fills the cache
    conditions = [(random_condition(rng, params := []), params) for _ in range(60)]
    for first in range(0, len(conditions), 6):
        for where, params in conditions[first : first + 6]:
            outcome(buf.ids, where, params)
        buf.extend(odd_rows(rng, 30))  # these are tested apart from the tables
        for where, params in conditions[first : first + 6]:
            assert outcome(buf.ids, where, params) == outcome(by_sql, db, "b", where, params), (where, params)
    assert len(statements) < 1.5 * len(conditions)


def test_common_conditions_select_as_sql_does_and_mistakes_get_its_errors(db):
    buf = odd_buffer(db, random.Random(0))
    for where, params in [
        ("single > 0.1 AND NOT flag", None), ("tag IN ?", [["a", "é"]]), ("tiny NOT IN ?", [[1, 2]]),
        ("info.level >= $least - 2", {"least": 3}), ("grid[3] < ?", [0.5]), ("_id % 10 = 3", None), ("true", None),
    ]:  # fmt: skip
        assert buf.ids(where, params).tolist() == by_sql(db, "b", where, params)
    for where, params in [
        ("single > ?", None),
        ("single > ?", [1, 2]),
        ("singel > 1", None),
        ("tiny * tiny > 0", None),
    ]:
        with pytest.raises(replaydb.QueryFailed):
            buf.ids(where, params)


@pytest.mark.slow
@pytest.mark.parametrize("evict", ["lru", "fifo"])
def test_kept_filters_follow_every_kind_of_change(db, statements, evict):
    rng, buf = np.random.default_rng(0), db.buffer("b", capacity=3000, score="r", evict=evict)
    conditions = ["x > 3", "sqrt(x) > 2.5", "x > (SELECT avg(x) FROM b)"]

    def fresh(count):
        return {"x": rng.integers(10, size=count), "r": rng.integers(500, size=count) * 1.0}

    buf.extend(fresh(3000))
    for step in range(20):
        buf.extend(fresh(rng.choice([1, 1, 5, 40, 1500])))
        ids = buf.ids()
        for field in rng.permutation(["x", "r"])[: step % 3]:
            some = rng.choice(ids, rng.choice([1, 50]), replace=False)
            buf.update(some, {field: fresh(len(some))[field]})
        if step % 4 == 0:
            buf.delete(buf.top_k(rng.choice([2, 200]), "x > 3").ids)
        buf.set_priorities(ids[::7], rng.random(len(ids[::7])))
        for where in conditions[: 3 if step % 5 == 0 else 2]:
            rows = db.sql(f"SELECT _id, r, _priority ** 0.6 AS w FROM b WHERE {where} ORDER BY _seq").to_pydict()
            assert buf.ids(where).tolist() == rows["_id"]
            best = np.take(rows["_id"], np.argsort(np.negative(rows["r"]), kind="stable"))
            assert buf.top_k(k := 1 + step % 9, where).ids.tolist() == best[:k].tolist()
            batch = buf.sample(20, prioritized=True, where=where)
            chances = dict(zip(rows["_id"], np.divide(rows["w"], sum(rows["w"])), strict=True))
            assert np.allclose(batch.probabilities, [chances[drawn] for drawn in batch.ids])
            assert batch.population == len(chances)
    assert statements.count(0) < 10 and len(statements) < 35  # only the subquery goes over all the rows again


def test_a_filter_on_episodes_forgets_steps_whose_first_frames_are_evicted(db, statements):
    eps, rng = db.episodes("e", capacity=6000), np.random.default_rng(0)
    for start in range(0, 7500, 500):
        eps.add_episode(np.arange(start, start + 501.0), rng.integers(9, size=500), np.arange(500.0))
        for where in ("action > 0", "next_obs > obs"):
            assert eps.ids(where).tolist() == by_sql(db, "e", where)
        eps.add_episode([0.0, 1.0], [1], [0.0])
    assert len(statements) <= 1 + 15  # only the condition that reads other rows goes to the tables each time
    runs = eps.sequences(2000, 100, where="action > 0", every_step=False)
    assert (runs["action"][:, 0] > 0).all() and (np.diff(runs["reward"]) == 1).all()
    starts = db.sql(
        "SELECT step // 100 AS part, count(*) FROM e WHERE action > 0 AND step <= 400 AND obs > 0 GROUP BY 1 ORDER BY 1"
    )
    assert follows(runs["step"][:, 0] // 100, starts.column(1).to_pylist())


@pytest.mark.slow
@pytest.mark.parametrize("where", ["x > 0", "sign(x) = 1"])
def test_no_sampled_row_fails_the_condition_while_others_update_it(db, where):
    buf, stop, rng = db.buffer("b"), threading.Event(), np.random.default_rng(0)
    ids = buf.extend({"x": np.ones(400, int)})

    def flip():
        while not stop.wait(0.001):
            buf.update(rng.choice(ids[1:], 40, replace=False), {"x": rng.choice([-1, 1], 40)})

    (flipper := threading.Thread(target=flip)).start()
    try:
        assert all((buf.sample(200, where=where)["x"] > 0).all() for _ in range(15))
    finally:
        stop.set()
        flipper.join()
    assert buf.ids(where).tolist() == by_sql(db, "b", where)


def test_rows_that_are_being_updated_are_still_selected(db):
    buf, stop = db.buffer("b", score="x"), threading.Event()
    busy = buf.extend({"x": [2.0] * 50 + [1.0] * 50})[:50]

    def keep_updating():
        while not stop.is_set():
            buf.update(busy, {"x": 2 + np.random.default_rng().random(50)})

    (thread := threading.Thread(target=keep_updating)).start()
    try:
        for where in ("sqrt(x) > 0", "x > (SELECT 0)") * 2:
            assert len(buf.ids(where)) == 100
            assert buf.top_k(1, where=where)["x"][0] >= 2
            assert buf.sample(8, where=where).population == 100
    finally:
        stop.set()
        thread.join()


def test_values_of_an_expression_are_not_given_to_the_rows_after_a_clear(path, monkeypatch):
    table, clears = Queries.table, []

    def then_clear(*given):
        found = table(*given)
        if clears:
            clears.pop()
            buf.clear()
            buf.extend({"x": [0, 1]})
            db.flush()
        return found

    monkeypatch.setattr(Queries, "table", then_clear)
    with replaydb.open(path, in_process=True) as db:
        buf = db.buffer("b")
        for read in (lambda: buf.top_k(1, by="x"), lambda: buf.sample(1, weight="x")):
            buf.clear()
            buf.extend({"x": [1, 0]})
            clears.append(True)
            assert read()["x"].tolist() == [1] and not clears


@pytest.mark.slow
def test_long_conditions_are_not_all_remembered(path):
    with replaydb.open(path, in_process=True) as db:
        buf = db.buffer("b")
        buf.add({"x": 1})

        def objects_after(conditions):
            for n in conditions:
                buf.ids(f"x IN ({', '.join(map(str, range(n, n + 400)))})")
            return sys.getallocatedblocks()

        settled = objects_after(range(3))
        assert objects_after(range(3, 15)) - settled < 20_000  # each parse tree has about 5,000


def test_the_sum_trees_of_old_filters_are_given_up(path):
    with replaydb.open(path, in_process=True, memory_limit="64MB") as db:
        buf = db.buffer("b")
        buf.extend({"x": np.arange(200_000, dtype=np.int32)}, priorities=2.0)
        buf.sample(1, prioritized=True, where="x < 1")
        tracemalloc.start()
        try:
            for bound in range(2, 14):
                assert buf.sample(1, prioritized=True, where="x < ?", params=[bound]).population == bound
            assert tracemalloc.get_traced_memory()[0] < 10e6  # each tree takes over 2 MB
        finally:
            tracemalloc.stop()
