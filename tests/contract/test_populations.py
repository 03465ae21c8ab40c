"""Whole populations and asyncio tasks pay once, lose no result, and leave no claim behind."""

import asyncio
import functools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaydb
from replaydb import Result


def statuses(db):
    return sorted(db.sql("SELECT status FROM meta.attempts")[0].to_pylist())


def scores(search, actions):
    return [result and result.score for result in search.lookup_many(actions)]


@pytest.mark.also_on("ray", "tcp")
def test_a_population_pays_once_for_each_unknown_action(site):
    search, calls = site.db.search("s"), []

    def fn(unknown):
        calls.append(unknown)
        return [
            Result(10.0 * a["x"], {"odd": [1] * a["x"]} if a["x"] % 2 else None, feasible=a["x"] < 5) for a in unknown
        ]

    search.record({"x": 2, "a": 0}, math.nan)
    population = [{"x": x, "a": 0} for x in (5, 2, 1, 5, 4, 3)]
    parents = [[population[1]]] + [None] * 5
    first = search.evaluate_many(population, fn, state={"round": 1}, parents=parents, on_policy=True)
    assert first == pytest.approx([50, math.nan, 10, 50, 40, 30], nan_ok=True)
    assert [[action["x"] for action in call] for call in calls] == [[5, 1, 4, 3]] and calls[0][0] is population[0]
    db = site.reopen()
    search = db["s"]
    assert db.state["round"] == 1 and search.stats().best == 40 and len(search.recent(9)) == 6
    assert search.evaluate_many(population[2:], pytest.fail, state={"round": 2}) == first[2:] and db.state["round"] == 2
    five, nothing, four, again = search.lookup_many([population[0], "new", population[4], population[0]])
    assert (len(five.fields["odd"]), five.feasible, nothing, four, again.score) == (5, False, None, Result(40), 50)
    assert len(search.lineage(population[0])) == 2
    assert search.evaluate_many([], pytest.fail) == search.lookup_many([]) == []


@pytest.mark.also_on("ray")
def test_arrays_objectives_and_repeats(db):
    search, sizes = db.search("s", goal={"loss": "min", "ms": "min"}), []

    def fn(xs):
        sizes.append(len(xs))
        return {"loss": np.sum(xs, axis=1), "ms": np.full(len(xs), len(sizes))}

    population = np.arange(12.0).reshape(6, 2)
    assert search.evaluate_many(population[:2], fn)[1] == {"loss": 5, "ms": 1}
    means = search.evaluate_many(population, fn, repeats=2, state={"k": 1})
    assert [mean["ms"] for mean in means] == [1.5] * 2 + [2.5] * 4 and sizes == [2, 6, 4] and db.state["k"] == 1


@pytest.mark.parametrize(
    ("bad", "error", "kept"),
    [(None, replaydb.InvalidType, None), (KeyError("x"), KeyError, None), (Result(7, {"x": {1}}), ValueError, 7)],
)
@pytest.mark.also_on("ray")
def test_one_bad_result_costs_none_of_the_others(db, bad, error, kept):
    search = db.search("s")
    with pytest.raises(error):
        search.evaluate_many("a b c".split(), lambda _: [1, bad, Result(3, {"n": 1})], state={"k": 1})
    assert scores(search, ["a", "b", "c"]) == [1, kept, 3] and search.stats().running == 0 and "k" not in db.state


@pytest.mark.also_on("ray")
def test_a_population_that_goes_wrong_keeps_what_it_can_and_holds_nothing(db):
    search = db.search("s")

    def interrupted(actions):
        yield from actions[:2]
        raise KeyboardInterrupt

    with pytest.raises(replaydb.InvalidInput, match=r"3 actions .* got 2"):
        search.evaluate_many([1, 2, 3], lambda _: [0.25, 0.5])
    assert db.sql("FROM meta.attempts WHERE contains(error, '[0.25, 0.5]')").num_rows == 3
    with pytest.raises(KeyboardInterrupt):
        search.evaluate_many([1, 2, 3], interrupted)
    with pytest.raises(replaydb.InvalidInput, match="wait for itself"):
        search.evaluate_many([3, 4], lambda actions: [search.evaluate(4, float)] * 2)
    assert scores(search, [1, 2, 3, 4]) == [1, 2, None, None]
    assert statuses(db) == ["done"] * 2 + ["failed"] * 5 + ["released"]


@pytest.mark.also_on("ray")
def test_a_withdrawal_during_a_population_takes_only_its_own(db):
    search = db.search("s")
    with pytest.raises(replaydb.ClaimLost):
        search.evaluate_many([1, 2, 3], lambda actions: [search.invalidate([2])] * 0 + actions)
    assert scores(search, [1, 2, 3]) == [1, None, 3]


@pytest.mark.also_on("ray")
def test_overlapping_populations_neither_deadlock_nor_pay_twice(db):
    search, paid = db.search("s"), []

    def run(seed):
        population = np.random.default_rng(seed).permutation(60)[:30].tolist()
        return search.evaluate_many(population, lambda xs: paid.extend(xs) or time.sleep(0.05) or xs) == population

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(run, range(6)))
    assert len(paid) == len(set(paid)) == search.stats().evaluated


@pytest.mark.also_on("ray")
def test_the_state_waits_for_the_results_that_others_hold(db):
    search, job = db.search("s"), db["s"].claim(2)
    with pytest.raises(replaydb.Timeout):
        search.evaluate_many([1, 2], list, state={"k": 1}, timeout=0.05)
    assert scores(search, [1, 2]) == [1, None] and "k" not in db.state
    threading.Timer(0.1, job.release).start()
    assert search.evaluate_many([1, 2, 3], list, state={"k": 1}) == [1, 2, 3] and db.state["k"] == 1


@pytest.mark.also_on("ray")
def test_enqueue_commits_its_state(site, kind):
    search = site.db.search("s")
    if kind == "ray":
        with pytest.raises(replaydb.InvalidInput, match="state="):
            search.enqueue([1], state={"cursor": 1})
        return
    assert search.enqueue(range(5000), state={"cursor": 5000}) == 5000 and search.enqueue([], state={"more": 1}) == 0
    with pytest.raises(replaydb.InvalidInput):
        search.enqueue([-1], state={"cursor": object()})
    db = site.reopen()
    assert (dict(db.state), db["s"].stats().queued) == ({"cursor": 5000, "more": 1}, 5000)


async def square(action):
    await asyncio.sleep(0.01)
    return action**2


class Judge:
    async def __call__(self, action):
        return 1


@pytest.mark.parametrize("fn", [square, functools.partial(square), lambda action: square(action), Judge()])
def test_a_coroutine_function_is_refused_before_an_attempt_is_spent(db, fn):
    search = db.search("s", max_attempts=1)
    search.enqueue([1, 2])
    for call in (search.work, functools.partial(search.evaluate, 1), functools.partial(search.evaluate_many, [1])):
        with pytest.raises(replaydb.InvalidType, match="_async"):
            call(fn)
    with pytest.raises(replaydb.InvalidType, match="must be a function"):
        search.work(None)
    assert set(statuses(db)) <= {"released"} and search.work(float) == 2


@pytest.mark.also_on("ray", "tcp", "in_process")
def test_many_tasks_wait_with_no_thread_each(db, kind):
    search, paid, count = db.search("s"), [], 1000 if kind == "owner" else 100

    async def main():
        release = asyncio.Event()

        async def fn(action):
            paid.append(action)
            await release.wait()
            return Result(action, state={f"saw {action}": 1})

        before = threading.active_count()
        tasks = [asyncio.create_task(search.evaluate_async(n % 10, fn)) for n in range(count)]
        while len(paid) < 10:
            await asyncio.sleep(0.01)
        with pytest.raises(replaydb.Timeout):
            await search.evaluate_async(0, fn, timeout=0.05)
        assert threading.active_count() - before < 40
        release.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [n % 10 for n in range(count)] and len(paid) == len(db.state) == 10


@pytest.mark.also_on("in_process")
def test_a_task_cancelled_at_any_moment_loses_no_result_and_no_claim(db):
    search, returned = db.search("s"), []

    async def fn(action):
        await asyncio.sleep(0.001)
        returned.append(action)
        if action % 5 == 0:
            asyncio.current_task().cancel()
        return action

    async def main():
        for n in range(40):
            task = asyncio.create_task(search.evaluate_async(n, fn))
            await asyncio.sleep(n * 0.0002 if n % 5 else 0.5 * (n == 0))
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    asyncio.run(main())
    assert search.stats().running == 0 and sorted(search.history()["score"]) == returned and 0 in returned
    assert set(statuses(db)) == {"done", "released"}


@pytest.mark.also_on("ray")
def test_work_async_keeps_to_its_concurrency_and_gives_back_what_is_cancelled(db):
    search, running, most = db.search("s"), set(), []
    search.enqueue(range(30))

    async def fn(action):
        running.add(action)
        most.append(len(running))
        await asyncio.sleep(0.02 if len(most) <= 20 else 60)
        running.remove(action)
        return action

    async def main():
        task = asyncio.create_task(search.work_async(fn, concurrency=4))
        while len(most) < 24:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        assert max(most) == 4 and statuses(db) == ["done"] * 20 + ["released"] * 4
        return await search.work_async(square)

    assert asyncio.run(main()) == 10 and search.stats().queued == 0


@pytest.mark.parametrize("lazily", [False, True])
def test_results_are_not_matched_to_a_list_that_fn_has_reordered(db, lazily):
    search, prompts = db.search("s"), ["three", "a", "to"]

    def by_length(unknown):
        unknown.sort(key=len)
        yield from map(len, unknown[:2])
        if lazily:
            raise OSError("the server went away")
        yield len(unknown[2])

    with pytest.raises(OSError if lazily else replaydb.InvalidInput, match=r"went away|reordered"):
        search.evaluate_many(prompts, by_length)
    assert scores(search, prompts) == [None] * 3
    assert search.evaluate_many(prompts, lambda unknown: [len(unknown.pop(0)) for _ in range(3)]) == [5, 1, 2]


def test_a_set_of_scores_is_refused(db):
    search = db.search("s")
    with pytest.raises(replaydb.InvalidType, match="no order"):
        search.evaluate_many([2, 1], lambda unknown: {float(x) for x in unknown})
    with pytest.raises(replaydb.InvalidType, match="no order"):
        search.record_many([2, 1], {2.0, 1.0})
    with pytest.raises(replaydb.InvalidType, match="no order"):
        search.record_many([2, 1], [2.0, 1.0], feasible={True, False})
    assert scores(search, [2, 1]) == [None, None]


def test_scores_that_pandas_has_grouped_go_by_their_labels(db):
    pandas = pytest.importorskip("pandas")
    search = db.search("s")

    def mean_length(prompts):
        return pandas.DataFrame({"prompt": prompts * 2, "n": list(map(len, prompts * 2))}).groupby("prompt").n.mean()

    assert search.evaluate_many(["zzz", "a"], mean_length) == [3, 1]
    search.record_many(["yyyy", "bb"], mean_length(["yyyy", "bb"]))
    search.record_many([1.0, 0.0], pandas.Series([5, 6]))
    assert scores(search, ["zzz", "a", "yyyy", "bb", 1.0, 0.0]) == [3, 1, 4, 2, 5, 6]
