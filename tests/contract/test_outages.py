"""A time in which everything fails costs no action its attempts, and a bad action still uses up its own."""

import asyncio
import time
from collections import Counter

import pytest

import replaydb

pytestmark = pytest.mark.slow


def work(search, fn, way, **options):
    async def awaited(action):
        result = fn(action)
        await asyncio.sleep(0.02)
        return result

    return search.work(fn, **options) if way == "plain" else asyncio.run(search.work_async(awaited, **options))


@pytest.mark.parametrize("way", ["plain", "async"])
@pytest.mark.also_on("ray")
def test_every_action_outlasts_an_outage(db, way):
    search, ends, calls = db.search("s", max_attempts=1), time.monotonic() + 1.5, []
    search.enqueue(range(20))

    def limited(action):
        calls.append(action)
        if time.monotonic() < ends:
            raise ConnectionError("429")
        return action

    assert work(search, limited, way) == 20 and len(calls) < 70
    excused = db.sql("SELECT excused FROM meta.attempts WHERE status = 'failed'")[0].to_pylist()
    assert excused.count(True) == len(excused) == search.stats().failures == len(calls) - 20


@pytest.mark.parametrize("way", ["plain", "async"])
def test_a_function_that_always_fails_ends_with_the_queue_intact(site, way):
    search = site.db.search("s", max_attempts=2)
    search.enqueue(range(6))
    with pytest.raises(replaydb.GaveUp, match=r"Every evaluation.*ZeroDivisionError.*intact") as raised:
        work(search, lambda action: 1 / 0, way, patience=0.3)
    search = site.reopen()["s"]
    stats = search.stats()
    assert (stats.queued, stats.given_up, stats.running) == (6, 0, 0) and isinstance(
        raised.value.__cause__, ArithmeticError
    )
    assert search.work(float) == 6


@pytest.mark.parametrize("way", ["plain", "async"])
@pytest.mark.parametrize("bad", [range(5), range(0, 20, 2), [18, 19]], ids=["first", "every other", "last"])
def test_bad_actions_among_good_ones_are_given_up(db, way, bad):
    search, calls = db.search("s", max_attempts=2), Counter()
    search.enqueue(range(20))
    assert work(search, lambda n: calls.update([n]) or 1 / (n not in bad), way, patience=5) == 20 - len(bad)
    queue = db.sql("SELECT action_str::INT, failures, given_up FROM meta.queue ORDER BY 1").to_pylist()
    assert [tuple(row.values()) for row in queue] == [(n, 2, True) for n in bad] and search.stats().given_up == len(bad)


def test_the_last_action_rests_between_its_attempts(db):
    search, ends = db.search("s", max_attempts=3), time.monotonic() + 2
    search.enqueue([1])
    assert search.work(lambda action: 1 / (time.monotonic() > ends), timeout=0) == 1


def test_a_limit_that_lets_a_few_calls_through_costs_no_action(db):
    search, used = db.search("s", max_attempts=2), Counter()
    search.enqueue(range(12))

    async def limited(action):
        used[window := int(time.monotonic() / 0.7)] += 1
        if used[window] > 3:
            raise ConnectionError(f"429 for request {used.total()}")
        await asyncio.sleep(0.05)
        return action

    assert asyncio.run(search.work_async(limited)) == 12
