"""A queue of groups agrees with a plain model, through eviction, compaction, restores and restarts."""

import random
from dataclasses import dataclass, field

import pytest

import replaydb

SIZE, CAPACITY = 3, 40
FILTERS = [
    ({"where": "r > 0"}, all),
    *[({"having": "min(r) < max(r)"}, lambda rewards: min(rewards) < max(rewards))] * 8,
    ({}, lambda rewards: True),
]


@dataclass(eq=False)
class Group:
    key: int
    rewards: dict = field(default_factory=dict)  # by id
    size: int = SIZE
    leased: bool = False

    @property
    def is_ready(self):
        return len(self.rewards) == self.size and None not in self.rewards.values() and not self.leased


class Model:
    def __init__(self):
        self.groups = []  # in the order of their first rows

    def add(self, ids, keys):
        earlier = list(self.groups)
        for row_id, key in zip(ids, keys, strict=True):
            unfinished = [g for g in self.groups if g.key == key and len(g.rewards) < g.size]
            if keys.count(key) % SIZE == 0:  # the call brings them whole
                unfinished = [group for group in unfinished if group not in earlier]
            if not unfinished:
                self.groups.append(Group(key))
            (unfinished or self.groups[-1:])[0].rewards[row_id] = None
        self.evict()

    def add_group(self, ids, key):
        self.groups.append(Group(key, dict.fromkeys(ids), len(ids)))
        self.evict()

    def evict(self):
        while len(self.ids()) > CAPACITY:
            self.groups.remove(next(group for group in self.groups if not group.leased))

    def ids(self):
        return sorted(row_id for group in self.groups for row_id in group.rewards)


@pytest.mark.slow
def test_a_queue_agrees_with_the_model(path, tmp_path):
    rng, model = random.Random(0), Model()
    for turns in (260, 30):
        with replaydb.open(path, in_process=True) as db:
            settings = {"group_by": "g", "group_size": SIZE, "capacity": CAPACITY, "evict": "fifo"}
            queue, leases = db.buffer("q", fields={"g": int, "r": float}, **settings), []
            for turn in range(turns):
                for keys in ([rng.randrange(4) for _ in range(rng.randint(1, 4))] for _ in range(2)):
                    model.add(queue.extend({"g": keys}).tolist(), keys)
                if turn % 3 == 2:
                    key = rng.randrange(4)
                    model.add_group(queue.add_group({"g": [key] * rng.randint(1, 5)}).tolist(), key)
                scored = rng.sample(model.ids(), min(12, len(model.ids())))
                queue.update(scored, {"r": (reward := rng.choice([None, 0.0, 1.0, 1.0, 1.0]))})
                for group in model.groups:
                    group.rewards.update((row_id, reward) for row_id in scored if row_id in group.rewards)
                take(
                    queue,
                    model,
                    leases,
                    rng.randint(1, 2),
                    FILTERS[turn % 20] if turn % 20 < len(FILTERS) else FILTERS[-1],
                )
                if len(leases) > rng.randrange(4):
                    end(model, *leases.pop(rng.randrange(len(leases))), done=rng.random() < 0.3)
                if turn % 50 == 0:
                    doomed = model.groups.pop(rng.randrange(len(model.groups)))
                    assert queue.delete(max(doomed.rewards)) == len(doomed.rewards)
                if turns == 30 and turn == 5:
                    db.backup(tmp_path / "copy.duckdb")
                    saved = [Group(group.key, dict(group.rewards), group.size) for group in model.groups]
                elif turns == 30 and turn == 15:
                    db.restore(tmp_path / "copy.duckdb")
                    model.groups, leases = saved, []
                assert queue.ids().tolist() == model.ids()
            assert db.check() == []
        for group in model.groups:
            group.leased = False


def take(queue, model, leases, count, filter):
    clauses, passes = filter
    due = [group for group in model.groups if group.is_ready and passes(list(group.rewards.values()))][:count]
    options = {"require": ["r"], "timeout": 0} | clauses
    if len(due) < count:
        with pytest.raises(replaydb.Timeout):
            queue.take(count, **options)
        return
    lease = queue.take(count, **options)
    assert lease.batch.ids.tolist() == [row_id for group in due for row_id in group.rewards]
    for group in due:
        group.leased = True
    leases.append((lease, due))


def end(model, lease, groups, done):
    lease.done() if done else lease.release()
    model.groups = [group for group in model.groups if not (done and group in groups)]
    for group in groups:
        group.leased = False
