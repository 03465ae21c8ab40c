"""A buffer agrees with a plain-Python model through any run of adds, edits, reads, evictions and reopens."""

import math
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import replaydb

ROWS = st.tuples(st.sampled_from([-math.inf, -1.0, 0.0, 1.0, 2.0, 3.0, math.nan]), st.integers(0, 200))
LIMITS = st.fixed_dictionaries(
    {
        "capacity": st.none() | st.integers(1, 12),
        "budget": st.none() | st.integers(240, 1500),
        "keep_best": st.integers(0, 3),
    }
)


@dataclass
class Row:
    id: int
    score: float
    size: int
    tick: int


class Model:
    def __init__(self, evict, goal, limits):
        self.evict, self.sign, self.limits = evict, -1 if goal == "max" else 1, limits
        self.rows, self.tick, self.evicted = [], 0, 0

    def nbytes(self):
        return sum(40 + row.size for row in self.rows)

    def ranked(self):
        return sorted((row for row in self.rows if not math.isnan(row.score)), key=lambda row: self.sign * row.score)

    def use(self, ids):
        self.tick += 1
        for row in self.rows:
            row.tick = self.tick if row.id in ids else row.tick

    def add(self, ids, values):
        self.tick += 1
        self.rows += [Row(row_id, *value, self.tick) for row_id, value in zip(ids, values, strict=True)]
        self.enforce()

    def enforce(self):
        capacity, budget = (self.limits[name] or math.inf for name in ("capacity", "budget"))
        while len(self.rows) > capacity or self.nbytes() > budget:
            ranked = self.ranked()
            worst_first = (ranked + [row for row in self.rows if math.isnan(row.score)])[::-1]
            kept = ranked[: self.limits["keep_best"]]
            order = {"fifo": self.rows, "lru": sorted(self.rows, key=lambda row: row.tick), "worst": worst_first}
            self.rows.remove(next((row for row in order[self.evict] if row not in kept), worst_first[0]))
            self.evicted += 1


class BufferMachine(RuleBasedStateMachine):
    evict = None
    template = None

    @initialize(goal=st.sampled_from(["max", "min"]), limits=LIMITS)
    def create(self, goal, limits):
        self.folder = Path(tempfile.mkdtemp())
        self.db = replaydb.open(shutil.copy(self.template, self.folder), in_process=True)
        self.buf = self.db.buffer("b", evict=self.evict, score="r", goal=goal, **limits)
        self.model = Model(self.evict, goal, limits)
        self.checks_since_reopen = math.inf

    @rule(values=st.lists(ROWS, min_size=1, max_size=4))
    def add(self, values):
        for score, size in values:
            self.model.add([self.buf.add({"r": score, "raw": b"x" * size})], [(score, size)])

    @rule(values=st.lists(ROWS, min_size=1, max_size=15))
    def extend(self, values):
        ids = self.buf.extend({"r": [score for score, _ in values], "raw": [b"x" * size for _, size in values]})
        self.model.add(ids.tolist(), values)

    @precondition(lambda self: self.model.rows)
    @rule(data=st.data(), values=st.lists(ROWS, min_size=1, max_size=4), names=st.sampled_from(["r", "raw", "r raw"]))
    def update(self, data, values, names):
        rows = [data.draw(st.sampled_from(self.model.rows)) for _ in values]
        columns = {"r": [score for score, _ in values], "raw": [b"x" * size for _, size in values]}
        assert self.buf.update([row.id for row in rows], {name: columns[name] for name in names.split()}) == len(rows)
        for row, (score, size) in zip(rows, values, strict=True):
            row.score, row.size = row.score if names == "raw" else score, row.size if names == "r" else size
        self.model.enforce()

    @precondition(lambda self: self.model.rows)
    @rule(data=st.data())
    def delete(self, data):
        row = data.draw(st.sampled_from(self.model.rows))
        assert self.buf.delete([row.id, row.id]) == 1
        self.model.rows.remove(row)

    @precondition(lambda self: self.model.rows)
    @rule(score=st.sampled_from([0.0, 2.0]))
    def delete_where(self, score):
        kept = [row for row in self.model.rows if row.score != score]
        assert self.buf.delete(where="r = ?", params=[score]) == len(self.model.rows) - len(kept)
        self.model.rows = kept

    @precondition(lambda self: self.model.rows)
    @rule(data=st.data())
    def get(self, data):
        rows = data.draw(st.lists(st.sampled_from(self.model.rows), max_size=3))
        batch = self.buf.get([row.id for row in rows])
        np.testing.assert_array_equal(batch["r"], [row.score for row in rows])
        assert batch["raw"].tolist() == [b"x" * row.size for row in rows]
        self.model.use(batch.ids)

    @precondition(lambda self: self.model.rows)
    @rule(seed=st.integers(0, 9))
    def sample(self, seed):
        ids = self.buf.sample(2, rng=seed).ids
        assert set(ids) <= {row.id for row in self.model.rows}

    @rule(k=st.integers(0, 4))
    def top_k(self, k):
        ids = self.buf.top_k(k).ids
        assert ids.tolist() == [row.id for row in self.model.ranked()[:k]]
        self.model.use(ids)

    @rule(limits=LIMITS)
    def change_limits(self, limits):
        self.db.buffer("b", shrink=True, **limits)
        self.model.limits = limits
        self.model.enforce()

    @rule()
    def sql(self):
        assert self.db.sql("SELECT _id FROM b ORDER BY _seq")["_id"].to_pylist() == [r.id for r in self.model.rows]

    @precondition(lambda self: self.checks_since_reopen > 2)  # or runs of reopens would take most of the time
    @rule()
    def reopen(self):
        self.checks_since_reopen = 0
        self.db.close()
        self.db = replaydb.open(self.folder / self.template.name, in_process=True)
        self.buf = self.db.buffer("b")

    @invariant()
    def agrees_and_is_within_the_budget(self):
        self.checks_since_reopen += 1
        stats = self.buf.stats()
        assert self.buf.ids().tolist() == [row.id for row in self.model.rows]
        assert (stats.bytes, stats.evicted) == (self.model.nbytes(), self.model.evicted)
        assert stats.bytes <= (stats.budget or math.inf)

    def teardown(self):
        if hasattr(self, "db"):
            problems = self.db.check()
            self.db.close()
            shutil.rmtree(self.folder)
            assert problems == []


@pytest.mark.parametrize("evict", ["lru", "fifo", "worst"])
def test_a_buffer_agrees_with_the_model(evict, tmp_path):
    replaydb.open(template := tmp_path / "empty.duckdb", in_process=True).close()
    machine = type("Machine", (BufferMachine,), {"evict": evict, "template": template})
    machine.TestCase.settings = settings(
        max_examples=15,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    machine.TestCase().runTest()
