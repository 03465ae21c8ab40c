"""The features in combination, at random. A rewind must give all that could be seen when its checkpoint was made."""

import numpy as np
import pytest

import replaydb
from replaydb._kernel.rows import eviction_log, packed_log
from replaydb._kernel.storage import catalog

NAMES = ["plain", "queue", "walks", "memory", "archive"]


def table(db, query):
    return repr(db.sql(query).to_pylist())


def view_of(db, name, marks):
    """Reading `marks` in SQL writes them to the rows, so that is done only for some checkpoints."""
    collection = db[name]
    stats = collection.stats()
    stats.checkpoint_bytes = 0
    columns = "*" if marks else "* EXCLUDE (_recency, _priority)"
    seen = [stats, collection.fields, table(db, f"SELECT {columns} FROM {name} ORDER BY _seq")]
    for view, order in ("collections", "1"), ("evictions", "ALL"), ("codes", "_id"), ("pins", "_id"):
        seen.append(table(db, f"FROM meta.{view} WHERE collection = '{name}' ORDER BY {order}"))
    seen.append(
        table(db, f"SELECT episode, length, \"return\" FROM meta.episodes WHERE collection = '{name}' ORDER BY 1")
    )
    if len(collection):
        for options in {}, {"prioritized": True}:
            batch = collection.sample(16, rng=5, **options)
            seen.append(batch.ids.tolist())
    return seen


def moment(db, marks):
    seen = {name: view_of(db, name, marks) for name in db if name in NAMES}
    return seen | {"state": {key: repr(value) for key, value in db.state.items()}}


class Run:
    def __init__(self, folder, seed):
        self.folder, self.rng, self.count = folder, np.random.default_rng(seed), 0
        self.db = replaydb.open(folder / "run.duckdb", in_process=True)
        self.moments, self.paid, self.backups, self.writer, self.leases = {}, 0, [], None, []
        self.vector = None

    def number(self, below):
        return int(self.rng.integers(below))

    def some_ids(self, collection):
        ids = collection.ids()
        return self.rng.permutation(ids)[: 1 + self.number(4)]

    def next_name(self):
        self.count += 1
        return f"n{self.count}"

    def plain(self):
        return self.db.buffer("plain") if "plain" in self.db else self.db.buffer("plain", capacity=12)

    def add(self):
        size = 1 + self.number(8)
        columns = {"x": self.rng.integers(100, size=size), "text": [self.next_name() * self.number(3)] * size}
        if self.number(8) == 0:
            columns[f"late_{self.number(2)}"] = self.rng.random((size, 2), np.float32)
        self.plain().extend(columns, state={"cursor": self.count} if self.number(3) == 0 else None)

    def widen(self):
        self.plain().add({"x": 1, "whole": 7})
        self.plain().add({"x": 1, "whole": 0.5 if self.number(2) else 8})

    def edit(self):
        if len(ids := self.some_ids(plain := self.plain())):
            match self.number(4):
                case 0:
                    plain.update(ids, {"x": self.rng.integers(100, size=len(ids)), "text": ["new"] * len(ids)})
                case 1:
                    plain.delete(ids)
                case 2:
                    plain.get(ids)
                case 3:
                    plain.set_priorities(ids, self.rng.random(len(ids)) * 5)

    def pin(self):
        plain = self.plain()
        if len(pinned := self.db.sql("SELECT _id FROM meta.pins WHERE collection = 'plain'")["_id"].to_numpy()) > 2:
            plain.unpin(pinned[:2])
        else:
            plain.pin(self.some_ids(plain)[:1])

    def stage(self):
        self.plain().stage({"x": [1, 2], "text": ["a", "b"]})
        if self.number(3) == 0:
            self.plain().refresh()

    def resize(self):
        self.db.buffer("plain", capacity=6 + self.number(12), shrink=True)

    def queue(self):
        queue = self.db.buffer("queue", group_by="prompt", group_size=2)
        queue.extend({"prompt": [self.number(3)] * (size := 1 + self.number(2)), "reward": self.rng.random(size)})
        try:
            lease = queue.take(1, timeout=0)
        except replaydb.Timeout:
            return
        lease.done() if self.number(3) == 0 else self.leases.append(lease)

    def archive(self):
        queue, archive = self.db.buffer("queue", group_by="prompt", group_size=2), self.db.buffer("archive", capacity=9)
        queue.add_group({"prompt": [0] * (size := 1 + self.number(3)), "reward": self.rng.random(size)})
        if self.number(2):
            queue.delete(having="max(reward) < 0.7", into=archive, fields={"reason": "low"}, state={"k": self.count})
        else:
            queue.take(1, timeout=0).done(into=archive, fields={"step": self.number(9)})

    def walk(self):
        walks = self.db.episodes("walks", capacity=15)
        if self.writer is None:
            self.writer = walks.writer()
            self.writer.reset(self.rng.random(2))
        for left in range(self.number(5), -1, -1):
            ends = not left and self.number(2) == 0
            self.writer.step(1, float(self.number(5)), self.rng.random(2), ends, False)
        if ends:
            self.writer = None
            if self.number(4) == 0:
                walks.delete(walks.sample(1, rng=0)["episode"])

    def walk_together(self):
        walks = self.db.episodes("walks", capacity=15)
        self.vector = self.vector or walks.vector_writer(3)
        self.vector.reset(self.rng.random((3, 2)), mask=self.vector.episodes < 0)
        self.vector.step([1, 1, 1], self.rng.integers(5, size=3), self.rng.random((3, 2)), self.rng.random(3) < 0.3)

    def remember(self):
        memory = self.db.buffer("memory", capacity=6, max_codes=8, embedding="vector")
        memory.extend({"vector": self.rng.standard_normal((1 + self.number(5), 8), np.float32)})

    def set_state(self):
        if (key := f"key{self.number(3)}") in self.db.state and self.number(2):
            del self.db.state[key]
        else:
            self.db.state[key] = self.next_name()

    def search(self):
        self.paid += 1
        self.db.search("search").evaluate(self.paid, float)

    def query(self):
        if "plain" in self.db:
            self.db.sql("SELECT sum(_priority), sum(_recency) FROM plain")

    def let_go(self):
        if self.writer:
            self.writer.close()
        self.writer, self.vector, self.leases = None, None, []

    def remove(self):
        self.let_go()
        if (name := NAMES[self.number(len(NAMES))]) in self.db:
            self.db.drop(name) if self.number(2) else self.db[name].clear()

    def back_up_or_restore(self):
        if self.backups and self.number(2):
            self.let_go()
            path, names = self.backups[self.number(len(self.backups))]
            if self.paid or self.number(2):
                self.db.restore(path, names=names)
            else:
                self.db.restore(path)
        elif names := [name for name in self.db if name in NAMES]:
            self.db.backup(path := self.folder / self.next_name())
            self.backups.append((path, names))

    def reopen(self):
        self.let_go()
        self.db.close()
        self.db = replaydb.open(self.folder / "run.duckdb", in_process=True)

    def checkpoint(self):
        name, marks, keep = self.next_name(), bool(self.number(2)), [None, None, 3][self.number(3)]
        self.db.checkpoint(name, keep=keep)  # first, so that it falls among changes that the tables lack
        self.moments[name] = marks, moment(self.db, marks)
        self.moments = dict(list(self.moments.items())[-(keep or 1000) :])

    def some_checkpoint(self):
        return list(self.moments)[self.number(len(self.moments))] if self.moments else None

    def drop_checkpoint(self):
        if name := self.some_checkpoint():
            before = {checkpoint.name: checkpoint.bytes for checkpoint in self.db.checkpoints()}
            held = self.kept_bytes()
            self.db.drop_checkpoint(name)
            del self.moments[name]
            assert self.kept_bytes() == held - before[name]

    def kept_bytes(self):
        return self.db.sql("SELECT coalesce(sum(bytes), 0) AS n FROM _replaydb.lots")["n"][0].as_py()

    def rewind(self):
        if not (name := self.some_checkpoint()):
            return
        self.let_go()
        marks, wanted = self.moments[name]
        if self.number(3) == 0 and (names := [n for n in wanted if n in NAMES and self.number(2)]):
            wanted = moment(self.db, marks) | {n: wanted[n] for n in names}
            self.db.rewind(name, names=names)
        else:
            self.db.rewind(name)
            assert self.db.checkpoints()[-1].bytes < 100  # a restore leaves a note on the format
        self.moments = dict(list(self.moments.items())[: list(self.moments).index(name) + 1])
        assert moment(self.db, marks) == wanted
        assert [checkpoint.name for checkpoint in self.db.checkpoints()] == list(self.moments)
        assert not self.paid or self.db["search"].stats().evaluated == self.paid

    def branch(self):
        if name := self.some_checkpoint():
            self.db.backup(path := self.folder / self.next_name(), at=name)
            with replaydb.open(path, in_process=True) as copy:
                assert moment(copy, self.moments[name][0]) == self.moments[name][1]
                assert [checkpoint.name for checkpoint in copy.checkpoints()] == [name]
                assert copy.check() == []


WEIGHTS = {
    "walk_together": 6, "pin": 4,
    "add": 16, "edit": 20, "widen": 1, "stage": 3, "resize": 2, "queue": 6, "archive": 5, "walk": 8,
    "remember": 6, "set_state": 5, "search": 1, "query": 5, "remove": 3, "back_up_or_restore": 1.5, "reopen": 1,
    "checkpoint": 8, "drop_checkpoint": 2, "rewind": 3, "branch": 0.3,
}  # fmt: skip


@pytest.mark.parametrize("seed", range(4))
def test_every_rewind_gives_the_moment_of_its_checkpoint(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(packed_log, "_SLACK_ENTRIES", 300)
    monkeypatch.setattr(eviction_log, "_MOST_ENTRIES", 6)
    if seed % 4 == 3:
        monkeypatch.setattr(catalog, "_OWN_TABLES", 0)
    run, weights = Run(tmp_path, seed), np.array(list(WEIGHTS.values()))
    try:
        for action in run.rng.choice(list(WEIGHTS), 150, p=weights / weights.sum()):
            getattr(run, action)()
        assert run.db.check() == []
        while run.moments:
            run.rewind()
            run.drop_checkpoint()
        assert run.db.check() == []
        assert run.db.sql("FROM _replaydb.lots").num_rows == run.db.sql("FROM _replaydb.beginnings").num_rows == 0
    finally:
        run.db.close()
