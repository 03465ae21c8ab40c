"""The engine ranks and evicts exactly as the manual's queries say, whatever has happened before."""

import re

import numpy as np
import pytest

import replaydb
from support import ROOT

PAGE = (ROOT / "docs" / "sql.md").read_text("utf-8")
RULES = dict(re.findall(r'^-- (?:evict=")?(\w+)[^\n]*\n(.*?);', PAGE, re.MULTILINE | re.DOTALL))
CAPACITY = 12


def follow(db, rule, goal):
    query = RULES[rule]
    if goal == "min":
        query = re.sub("score( DESC)?(?=, _seq| NULLS)", lambda found: "score" if found[1] else "score DESC", query)
    if rule == "top_k" and isinstance(db["pool"], replaydb.Search):  # one client's ids go by an action's first result
        query = query.replace("pool", "history.pool").replace("_seq", "_id")
    return db.sql(query)["_id"].to_pylist()


class Pool:
    """A buffer or a search. Few distinct scores make for many ties."""

    def __init__(self, db, kind, rng, **settings):
        self.kind, self.rng, self.added = kind, rng, 0
        named = {"score": "score"} if kind == "buffer" else {}
        self.handle = getattr(db, kind)("pool", capacity=CAPACITY, keep_best=2, **named, **settings)

    def add(self, scores):
        if self.kind == "buffer":
            self.handle.extend({"score": np.array(scores, float)})
        else:
            self.handle.record_many(range(self.added, self.added + len(scores)), scores)
        self.added += len(scores)

    def do_something(self):
        handle, rng = self.handle, self.rng
        match rng.integers(5):
            case 0:
                handle.sample(3, rng)
            case 1:
                handle.get(rng.choice(handle.ids(), 2))
            case 2:
                handle.top_k(1)
            case 3 if self.kind == "search":
                handle.record(int(rng.integers(self.added)), float(rng.integers(5)))
            case 3:
                self.add([np.nan])
            case _:
                self.add(rng.integers(5, size=rng.integers(1, 4)).tolist())


@pytest.mark.slow
@pytest.mark.parametrize("evict", ["lru", "fifo", "worst"])
@pytest.mark.parametrize(("kind", "goal"), [("buffer", "max"), ("search", "min")])
def test_top_k_and_victims_are_those_of_the_manuals_queries(path, kind, goal, evict):
    rng = np.random.default_rng(len(kind + evict))
    db = replaydb.open(path, in_process=True)
    pool = Pool(db, kind, rng, goal=goal, evict=evict)
    for round_ in range(16):
        pool.add(rng.integers(5, size=max(0, CAPACITY - len(pool.handle))).tolist() or [0])
        for _ in range(6):
            pool.do_something()
        if round_ == 8:
            db.close()
            db = replaydb.open(path, in_process=True)
            pool.handle = db["pool"]
        assert follow(db, "top_k", goal) == pool.handle.top_k(5).ids.tolist()
        victims, held, count = follow(db, evict, goal), set(pool.handle.ids()), int(rng.integers(1, 6))
        if round_ % 2:
            getattr(db, kind)("pool", capacity=CAPACITY - count, shrink=True)
            getattr(db, kind)("pool", capacity=CAPACITY)
        else:  # these neither join the best rows nor go first themselves
            is_high = (goal == "max") == (evict == "worst")
            pool.add([100.0 + round_ if is_high else -100.0 - round_] * count)
        assert held - set(pool.handle.ids()) == set(victims[:count])
    db.close()
