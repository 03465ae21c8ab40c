"""A search agrees with a plain Python model under random calls of two versions, evictions and restarts."""

import asyncio
import math
import random
import statistics
from dataclasses import dataclass, field

import pytest

import replaydb
from support import kill, owner_pid

ACTIONS, CELLS, CAPACITY = 40, 4, 14
GOAL = {"gain": "max", "cost": "min"}


def action_of(number):
    return {"n": number, "half": number / 2}


@dataclass
class Standing:
    draws: list  # of (gain, cost); a failure is NaN
    fields: dict
    lookup_only: bool = False
    feasible: bool = True

    def mean(self, objective):
        return statistics.fmean(draw[objective] for draw in self.draws)

    @property
    def failed(self):
        return math.isnan(self.mean(0))


@dataclass
class Model:
    results: dict = field(default_factory=dict)  # in the order of recording
    parents: dict = field(default_factory=dict)  # of every action that has had a result
    queue: dict = field(default_factory=dict)  # each one's priority, in order of arrival
    withdrawn_attempts: int = 0
    attempts: dict = field(default_factory=dict)
    pinned: set = field(default_factory=set)

    def record(self, n, draw, fields, parents=(), repeat=False, lookup_only=False, feasible=True):
        old = self.results.pop(n, None)
        extends = repeat and old and not old.failed
        draws, feasible = ([*old.draws, draw], feasible and old.feasible) if extends else ([draw], feasible)
        self.results[n] = Standing(draws, (old.fields if old else {}) | fields, lookup_only, feasible)
        self.pinned &= self.counted().keys()
        given, earlier = [p for p in dict.fromkeys(parents) if p != n], self.parents.get(n, [])
        self.parents[n] = (earlier or given) if extends else (given or earlier)
        self.attempts[n] = self.attempts.get(n, 0) + 1
        self.queue.pop(n, None)

    def withdraw(self, numbers, requeue):
        found = [n for n in dict.fromkeys(numbers) if n in self.results]
        for n in found:
            del self.results[n]
            self.pinned.discard(n)
            self.withdrawn_attempts += self.attempts.pop(n)
            self.queue |= {n: 0} if requeue else {}
        return len(found)

    def counted(self):
        return {n: r for n, r in self.results.items() if r.feasible and not r.failed and not r.lookup_only}

    def front(self):
        points = {n: (-r.mean(0), r.mean(1)) for n, r in self.counted().items()}
        return {
            n for n, p in points.items() if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points.values())
        }

    def lineage(self, n, others):
        order, parents = [n], {n: some for model in (*others, self) for n, some in model.parents.items()}
        for child in order:
            order += [p for p in parents[child] if p in parents and p not in order]
        return order


class Trial:
    def __init__(self, seed, has_objectives):
        self.random, self.has_objectives = random.Random(seed), has_objectives
        self.models, self.model = {None: Model()}, None  # by version, and that of the handle in use
        self.settings = {
            "goal": GOAL if has_objectives else "max",
            "niche": "cell",
            "keep_best": 1,
            "capacity": CAPACITY,
        }
        self.settings["evict"] = ["lru", "fifo", "worst"][seed % 3]

    def draw(self):
        """Multiples of 840 have whole means, so that ties are exact."""
        fails = self.random.random() < 0.08
        return (math.nan, math.nan) if fails else (840.0 * self.random.randrange(9), 840.0 * self.random.randrange(9))

    def score(self, draw):
        return dict(zip(GOAL, draw, strict=True)) if self.has_objectives else draw[0]

    def fields(self):
        note = {"note": str(self.random.random())} if self.random.random() < 0.5 else {}
        return {"cell": self.random.randrange(CELLS), **note}

    def feasible(self):
        return self.random.random() > 0.15

    def numbers(self, most):
        return [self.random.randrange(ACTIONS) for _ in range(self.random.randrange(most + 1))]

    def record(self, search):
        n, draw, fields, parents = self.random.randrange(ACTIONS), self.draw(), self.fields(), self.numbers(2)
        lookup_only = n not in self.model.results and self.random.random() < 0.3
        result = replaydb.Result(self.score(draw), fields, feasible=self.feasible())
        search.record(action_of(n), result, parents=map(action_of, parents), lookup_only=lookup_only)
        self.model.record(n, draw, fields, parents, lookup_only=lookup_only, feasible=result.feasible)

    def record_many(self, search):
        numbers, repeat = self.numbers(6), self.random.random() < 0.5
        numbers = [
            n for n in numbers if not repeat or n not in self.model.results or len(self.model.results[n].draws) < 3
        ]
        draws, cells = [self.draw() for _ in numbers], [self.random.randrange(CELLS) for _ in numbers]
        search.record_many([*map(action_of, numbers)], [*map(self.score, draws)], {"cell": cells}, repeat=repeat)
        order = sorted(range(len(numbers)), key=lambda at: repeat * numbers[:at].count(numbers[at]))
        for at in order:
            self.model.record(numbers[at], draws[at], {"cell": cells[at]}, repeat=repeat)

    def evaluate(self, search):
        n, repeats, parents, paid = self.random.randrange(ACTIONS), self.random.randint(1, 4), self.numbers(2), []
        before = self.model.results.get(n)
        missing = repeats if before is None else 0 if before.failed else max(0, repeats - len(before.draws))

        def fn(action):
            paid.append(draw := self.draw())
            result = replaydb.Result(self.score(draw), self.fields(), feasible=self.feasible())
            self.model.record(n, draw, result.fields, parents, repeat=repeats > 1, feasible=result.feasible)
            return result

        async def awaited(action):
            return fn(action)

        options = {"repeats": repeats, "parents": map(action_of, parents)}
        if self.random.random() < 0.3:
            answer = asyncio.run(search.evaluate_async(action_of(n), awaited, **options))
        else:
            answer = search.evaluate(action_of(n), fn, **options)
        result = self.model.results[n]
        result.lookup_only &= result.failed
        assert len(paid) == missing or (len(paid) < missing and result.failed)
        assert answer == pytest.approx(self.score((result.mean(0), result.mean(1))), nan_ok=True)

    def evaluate_many(self, search):
        model, numbers, calls = self.model, self.numbers(6), []
        unknown = [n for n in dict.fromkeys(numbers) if n not in model.results]

        def fn(actions):
            calls.append([action["n"] for action in actions])
            for n in calls[-1]:
                result = replaydb.Result(self.score(draw := self.draw()), self.fields(), feasible=self.feasible())
                model.record(n, draw, result.fields, feasible=result.feasible)
                yield result

        answers = search.evaluate_many(map(action_of, numbers), fn)
        assert calls == [unknown] * bool(unknown)
        for n, answer, found in zip(numbers, answers, search.lookup_many(map(action_of, numbers)), strict=True):
            result = model.results[n]
            result.lookup_only &= result.failed
            assert answer == pytest.approx(self.score((result.mean(0), result.mean(1))), nan_ok=True)
            assert (found.feasible, found.fields["cell"]) == (result.feasible, result.fields["cell"])

    def annotate(self, search):
        if self.model.results:
            n = self.random.choice(list(self.model.results))
            search.annotate(action_of(n), fields := self.fields())
            self.model.results[n].fields |= fields

    def pin(self, search):
        model = self.model
        if model.pinned:
            assert search.unpin([action_of(model.pinned.pop())]) == 1
        elif held := [action["n"] for action in search.to_dict()["action"]]:
            model.pinned.add(n := self.random.choice(held))
            assert search.pin([action_of(n)]) == 1

    def invalidate(self, search):
        numbers, requeue = self.numbers(3), self.random.random() < 0.5
        if self.random.random() < 0.7:
            assert search.invalidate(map(action_of, numbers), requeue=requeue) == self.model.withdraw(numbers, requeue)
        elif self.model.results:
            selected = [n for n, r in self.model.results.items() if n / 2 > 15 and r.fields["cell"] == 1]
            where = "params.half > 15 AND cell = 1 AND coalesce(version, '') = ?"
            count = search.invalidate(where=where, params=[search.version or ""], requeue=requeue)
            assert count == self.model.withdraw(selected, requeue)

    def use_queue(self, search):
        model, numbers, priority = self.model, self.numbers(3), self.random.randrange(3)
        new = [n for n in dict.fromkeys(numbers) if n not in model.results]
        assert search.enqueue(map(action_of, numbers), priority=priority) == len(set(new) - model.queue.keys())
        for n in new:
            if model.queue.get(n) != priority:
                model.queue.pop(n, None)
                model.queue[n] = priority
        gone = self.random.randrange(ACTIONS)
        assert search.cancel([action_of(gone)]) == (model.queue.pop(gone, None) is not None)
        if search.version and not model.queue:
            earlier = self.models[None].queue
            model.queue |= {n: earlier.pop(n) for n in list(earlier) if n not in model.results}
        if job := search.take():
            n = max(model.queue, key=model.queue.get)
            assert repr(job.action) == repr(action_of(n))
            job.done(self.score(draw := self.draw()), fields := self.fields())
            model.record(n, draw, fields)

    def compare(self, search):
        model, stats, counted = self.model, search.stats(), self.model.counted()
        best = max((result.mean(0) for result in counted.values()), default=None)
        assert (stats.best, stats.evaluated, stats.queued) == (best, len(model.results), len(model.queue))
        pool = search.to_dict()
        held = {action["n"]: score for action, score in zip(pool["action"], pool["score"], strict=True)}
        assert len(search) == len(held) <= stats.rows <= CAPACITY and held == {n: counted[n].mean(0) for n in held}
        assert model.pinned <= held.keys() and stats.pinned == sum(len(each.pinned) for each in self.models.values())
        ranked = [n for n in model.parents if n in counted]  # ties go by an action's first result
        ranked.sort(key=lambda n: -counted[n].mean(0))
        assert [action["n"] for action in search.top_k(CAPACITY + 3)["action"]] == ranked[: CAPACITY + 3]
        if self.has_objectives:
            assert {action["n"] for action in search.pareto()["action"]} == model.front()
            assert model.front() <= held.keys() or search.version != list(self.models)[-1]
        if counted:
            leaders, elites = {}, search.elites()
            for result in sorted(counted.values(), key=lambda result: result.mean(0)):
                leaders[result.fields["cell"]] = result.mean(0)
            assert dict(zip(elites["cell"], elites["score"], strict=True)) == leaders

    def compare_history(self, db, search):
        model, mine = self.model, ["coalesce(version, '') = ?", [search.version or ""]]
        rows = list(search.history(*mine).rows())
        assert [repr(row["action"]) for row in rows] == [repr(action_of(n)) for n in model.results]
        for row, result in zip(rows, model.results.values(), strict=True):
            assert {name: row[name] for name in ("cell", "note") if name in row} == result.fields
            assert (row["repeats"], row["status"]) == (len(result.draws), "failed" if result.failed else "done")
            assert (row.get("version"), row["feasible"]) == (search.version, result.feasible)
            if len(result.draws) > 1 and not result.failed:
                assert row["spread"] == pytest.approx(statistics.stdev(draw[0] for draw in result.draws))
        every = self.models.values()
        for n in list(model.parents)[-3:]:
            assert [action["n"] for action in search.lineage(action_of(n))["action"]] == model.lineage(n, every)
        links = {(child, n) for each in every for child in each.results for n in each.parents[child]}
        shown = db.sql(f"SELECT params.n, score, children FROM history.s WHERE {mine[0]} ORDER BY _seq", mine[1])
        assert [tuple(row.values()) for row in shown.to_pylist()] == [
            (n, None if r.failed else r.mean(0), sum(parent == n for _, parent in links))
            for n, r in model.results.items()
        ]
        withdrawn = db.sql(f"FROM meta.attempts WHERE status = 'withdrawn' AND {mine[0]}", mine[1])
        assert withdrawn.num_rows == model.withdrawn_attempts

    def handles(self, db):
        return {version: db.search("s", version=version, **self.settings) for version in self.models}

    def compare_all(self, db):
        for version, search in self.handles(db).items():
            self.model = self.models[version]
            self.compare(search)
            if self.model.results:
                self.compare_history(db, search)

    def run(self, db, steps):
        calls = [self.record, self.record_many, self.evaluate, self.evaluate_many]
        calls += [self.invalidate, self.use_queue, self.annotate, self.pin]
        handles = self.handles(db)
        for call in self.random.choices(calls, [4, 2, 4, 2, 1, 1, 2, 1], k=steps):
            version = self.random.choice([*handles, list(handles)[-1]])
            self.model = self.models[version]
            call(handles[version])
            self.compare(handles[version])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_search_agrees_with_the_model(tmp_path, seed):
    trial = Trial(seed, has_objectives=seed % 2 == 0)
    for run in range(3):
        with replaydb.open(tmp_path / "store.duckdb", in_process=True) as db:
            trial.compare_all(db)
            trial.models |= {"v2": Model()} if run == 1 else {}
            trial.run(db, 60)
            trial.compare_all(db)
            assert db.check() == []
    replaydb.merge(tmp_path / "merged.duckdb", [tmp_path / "store.duckdb"])
    with replaydb.open(tmp_path / "merged.duckdb", in_process=True) as db:
        trial.compare_all(db)


@pytest.mark.slow
def test_it_agrees_across_kills_of_the_owner(tmp_path):
    trial = Trial(7, has_objectives=True)
    with replaydb.open(path := tmp_path / "store.duckdb") as db:
        for _ in range(2):
            trial.run(db, 60)
            kill(owner_pid(path))
            trial.compare_all(db)
            trial.models.setdefault("v2", Model())
        assert db["s"].stats().evicted > 0 and db.check() == []


@pytest.mark.slow
def test_a_withdrawal_covers_a_running_job_across_a_kill_of_the_owner(tmp_path):
    with replaydb.open(path := tmp_path / "store.duckdb") as db:
        job = (search := db.search("s")).claim("a")
        search.invalidate(where="score > ?", params=[5])
        kill(owner_pid(path))
        with pytest.raises(replaydb.ClaimLost, match="invalidate"):
            job.done(9)
        assert search.evaluate("a", len) == 1
