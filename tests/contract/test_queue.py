"""Groups of any size, `having=`, moves between buffers, dropping, splitting and asyncio."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaydb

MIXED = "min(reward) < max(reward)"
ROLLOUTS = {"tokens": ("int32", (None,)), "reward": "float32"}


def add(queue, *groups, **same):
    """Each group is given as its rewards."""
    return [queue.add_group({"reward": g} | {k: [v] * len(g) for k, v in same.items()}).tolist() for g in groups]


def groups_of(batch):
    pairs = zip(batch.groups, batch.ids.tolist(), strict=True)
    return [[row_id for _, row_id in rows] for _, rows in itertools.groupby(pairs, lambda pair: pair[0])]


def stored_groups(db, name):
    return db.sql(f"SELECT list(_id ORDER BY _seq) FROM {name} GROUP BY _group ORDER BY min(_seq)")[0].to_pylist()


def taken(queue, n=1, **options):
    with queue.take(n, timeout=0, **options) as lease:
        return groups_of(lease.batch)


def column(db, query):
    return db.sql(query)[0].to_pylist()


def test_groups_of_any_size_outlast_a_restart(site):
    queue = site.db.buffer("q")
    single = queue.add({"reward": 9.0})
    groups = [[single], *add(queue, [1.0, 2.0, 3.0], [4.0]), *([row] for row in queue.extend({"reward": [5.0, 6.0]}))]
    groups.append(queue.add_group({"reward": [7.0, 8.0]}, state={"cursor": 3}).tolist())
    db = site.reopen()
    assert stored_groups(db, "q") == taken(db["q"], 6) == groups and db.state["cursor"] == 3
    assert column(db, "SELECT DISTINCT _group FROM q ORDER BY 1") == sorted(group[0] for group in groups)
    assert sorted(groups_of(db["q"].sample(9, groups=True, replace=False))) == sorted(groups)
    assert db["q"].delete(groups[1][2]) == 3 and groups_of(db["q"].get(groups[-1])) == groups[-1:]


def test_a_group_of_another_size_is_complete_among_those_made_by_key(db):
    queue = db.buffer("q", group_by="p", group_size=3, capacity=9)
    waiting = queue.extend({"p": ["a"], "reward": [0.0]}).tolist()
    groups = add(queue, [0.0, 1.0], [0.0] * 4, p="a")
    db.buffer("q", capacity=10)  # which loads it again
    assert taken(queue, 2) == groups
    waiting += queue.extend({"p": ["a", "a"], "reward": [0.0, 1.0]}).tolist()
    assert taken(queue, 3) == [waiting, *groups]
    with pytest.raises(replaydb.InvalidInput, match="'p'"):
        queue.add_group({"p": [None]})
    queue.delete(waiting)
    with pytest.raises(replaydb.InvalidInput, match=r"'p'.*same value"):
        queue.add_group({"p": ["a", "b"]})


def test_groups_are_evicted_and_weighed_whole(db):
    queue = db.buffer("q", capacity=6, evict="fifo", alpha=1)
    groups = add(queue, [0.0] * 3, [0.0] * 2, [0.0], [0.0] * 2)
    assert stored_groups(db, "q") == groups[1:]
    with pytest.raises(replaydb.InvalidInput, match="capacity=6"):
        add(queue, [0.0] * 7)
    heavy = queue.add_group({"reward": [1.0]}, priorities=5)
    batch = queue.sample(2000, rng=0, prioritized=True, groups=True)
    assert np.sum(batch.ids == heavy[0]) == pytest.approx(1000, abs=80)


def test_answers_of_different_lengths_need_no_declaration(db):
    queue = db.buffer("q")
    queue.add_group({"tokens": [np.arange(3, dtype="int32"), np.arange(1, dtype="int32")], "pair": [[1, 2], [3, 4]]})
    assert queue.fields == {"tokens": replaydb.Field("int32", (None,)), "pair": replaydb.Field("int64", (2,))}


def test_having_judges_each_group_though_a_prompt_comes_twice(db):
    queue = db.buffer("q")
    with pytest.raises(replaydb.Timeout):
        queue.take(having=MIXED, timeout=0)
    ones, zeros, mixed = add(queue, [1.0, 1.0], [0.0] * 3, [0.0, 1.0], prompt="p", version=1)
    (newer,) = add(queue, [0.0, 0.5, 0.0], prompt="p", version=2)
    assert taken(queue, 2, having=MIXED) == [mixed, newer]
    assert taken(queue, where="version > ?", having="max(reward) > ? AND count(*) > 1", params=[1, 0.1]) == [newer]
    assert taken(queue, where="version = $v", having="sum(reward) = $v", params={"v": 1}) == [mixed]
    assert set(queue.sample(99, having=MIXED, where="reward > 0").ids) == {mixed[1], newer[1]}
    assert groups_of(queue.sample(5, groups=True, replace=False, having="count(*) = 3 AND max(reward) = 0")) == [zeros]
    queue.update(ones[1], {"reward": 0.0})
    queue.update(mixed[0], {"reward": 1.0})
    assert taken(queue, 2, having=MIXED) == [ones, newer]
    assert taken(queue, having="avg(reward) > (SELECT avg(reward) + 0.5 FROM q)") == [mixed]
    assert queue.delete(having="min(reward) = max(reward)", where="reward = 0", state={"k": 1}) == 3
    assert stored_groups(db, "q") == [ones, mixed, newer] and db.state["k"] == 1


def test_having_waits_for_a_group_to_be_complete(db):
    queue = db.buffer("q", group_by="g", group_size=3)
    first = queue.extend({"g": [1, 2, 1], "reward": [0.0, 0.0, 1.0]}).tolist()
    assert queue.delete(having="min(reward) = max(reward)") == 0
    with pytest.raises(replaydb.Empty):
        queue.sample(1, having=MIXED)
    last = queue.add({"g": 1, "reward": 0.0})
    assert taken(queue, having=MIXED) == [[first[0], first[2], last]]


def test_a_field_named_group_keeps_its_name(db):
    queue = db.buffer("q")
    groups = add(queue, [0.0], [1.0], [0.0, 1.0], _group=7)
    assert column(db, "SELECT DISTINCT _group FROM q") == [7] and taken(queue, having=MIXED) == groups[2:]


@pytest.mark.also_on("tcp")
def test_done_moves_the_rows_with_their_ids_and_groups(site):
    queue, archive = site.db.buffer("q", fields=ROLLOUTS), site.db.buffer("archive", capacity=4)
    groups = [queue.add_group({"tokens": [[n] * n] * n, "reward": [0.5] * n}).tolist() for n in (2, 1, 3)]
    queue.take(2).done(into=archive, fields={"step": 1, "advantage": [1, -1, 0.5]}, state={"step": 1})
    db = site.reopen()
    batch = db["archive"].get(groups[0] + groups[1])
    assert [tokens.tolist() for tokens in batch["tokens"]] == [[2, 2], [2, 2], [1]] and db.state["step"] == 1
    assert (batch["step"].tolist(), batch["advantage"].tolist()) == ([1, 1, 1], [1, -1, 0.5])
    db["q"].take().done(into=db["archive"], fields={"step": 2, "tokens": None, "info": {"rank": 3}})
    assert stored_groups(db, "archive") == groups[1:] and len(db["q"]) == 0
    assert list(db["archive"])[-1] == {"reward": 0.5, "step": 2, "info": {"rank": 3}}


@pytest.mark.also_on("tcp")
def test_two_scorers_hand_each_group_on_once(db):
    raw, scored = db.buffer("raw"), db.buffer("scored", evict="none", capacity=4)
    groups = [raw.add_group({"x": [n, n]}).tolist() for n in range(8)]

    def score(name):
        for _ in range(4):
            with raw.take(timeout=30) as lease:
                lease.done(into=scored, fields={"reward": lease.batch["x"] / 2, "by": name}, timeout=30)

    with ThreadPoolExecutor() as pool:
        scorers, seen = [pool.submit(score, name) for name in "ab"], []
        for _ in groups:
            with scored.take(timeout=30) as lease:
                assert len(scored) <= 4 and (lease.batch["reward"] * 2 == lease.batch["x"]).all()
                seen += groups_of(lease.batch)
                lease.done()
    assert sorted(seen) == groups and [scorer.result() for scorer in scorers]


def test_a_refused_move_changes_nothing_and_keeps_the_lease(db, tmp_path):
    queue, fresh = db.buffer("q"), db.buffer("fresh")
    (ids,) = add(queue, [0.5, 1.0], text="t")
    typed, full = db.buffer("typed"), db.buffer("full", evict="none", capacity=2)
    typed.add({"reward": np.int8(1), "step": np.int8(1)})
    full.add({"reward": 0.0})
    lease = queue.take()
    with replaydb.open(tmp_path / "other.duckdb", in_process=True) as other:
        mistakes = {
            "'reward' is int8": {"into": typed},
            "'step' is int8": {"into": typed, "fields": {"step": 300, "reward": 1}},
            "'text' is not one of": {"into": db.buffer("declared", fields={"reward": float})},
            "'step'": {"into": fresh, "fields": {"step": [1, 2, 3]}},
            "'odd'": {"into": fresh, "fields": {"odd": object()}},
            "'_id'": {"into": fresh, "fields": {"_id": 1}},
            "capacity=1": {"into": db.buffer("small", capacity=1)},
            "keep_best": {"into": db.buffer("best", score="reward", keep_best=1)},
            "needs into=": {"fields": {"step": 1}},
            "itself": {"into": queue},
            "must be a buffer": {"into": db.search("s")},
            "same store": {"into": other.buffer("fresh")},
        }
        for named, options in mistakes.items():
            with pytest.raises(replaydb.InvalidInput, match=named):
                lease.done(state={"step": 1}, **options)
    with pytest.raises(replaydb.Timeout, match="room in 'full'"):
        lease.done(into=full, state={"step": 1}, timeout=0.01)
    assert (dict(db.state), fresh.fields, db["small"].fields, list(typed.fields)) == ({}, {}, {}, ["reward", "step"])
    lease.done(into=db["declared"], fields={"text": None})
    assert stored_groups(db, "declared") == [ids] and len(queue) == 0


def test_a_move_converts_values_as_extend_would(db):
    queue = db.buffer("q", fields={"tokens": ("int64", (None,)), "v": ("float64", (8,)), "n": int, "chat": "json"})
    wanted = {"tokens": replaydb.Field("int16", (None,), compress=True), "v": ("float32", (8,)), "n": float}
    archive = db.buffer("a", fields=wanted | {"chat": "json", "note": "json"}, embedding="v")
    ids = queue.add_group({"tokens": [[1, 2], None], "v": np.eye(8)[:2], "n": [None, 3], "chat": [{"a": 1}, [2]]})
    queue.take().done(into=archive, fields={"note": {"k": [1]}})
    first, second = archive
    assert (first["tokens"].dtype, first["chat"], first["note"], second["n"]) == ("int16", {"a": 1}, {"k": [1]}, 3)
    assert "n" not in first and "tokens" not in second and archive.nearest(np.eye(8)[1], 1).ids == ids[1]


def test_a_large_move_is_one_transaction(db):
    queue, archive = db.buffer("q"), db.buffer("a", fields={"data": bytes, "n": "int8"})
    groups = [queue.add_group({"data": [bytes([n]) * 2**20] * 3, "n": [60 * (n // 2)] * 3}).tolist() for n in range(7)]
    with pytest.raises(replaydb.InvalidInput, match="180"):
        queue.delete(where="true", into=archive)
    assert (len(queue), len(archive)) == (21, 0)
    assert queue.delete(where="n < 128", into=archive) == 18 and stored_groups(db, "a") == groups[:6]
    assert archive.get(groups[5])["data"][2] == b"\5" * 2**20


def test_delete_into_leaves_leased_groups_to_their_holder(db):
    queue, archive = db.buffer("q"), db.buffer("a")
    first, second, third = add(queue, [0.0, 1.0], [0.0, 2.0], [0.0, 3.0])
    lease = queue.take(2)
    assert queue.delete(where="reward > 0", into=archive, fields={"reason": "stale"}, state={"k": 1}) == 2
    with pytest.raises(replaydb.InvalidInput, match="whole groups"):
        queue.delete(second[:1], into=archive, fields={"reason": ["bad"]})
    assert queue.delete(second[::-1], into=archive, fields={"reason": ["b", "a"]}) == 2
    assert archive.delete(second, into=queue) == 2  # under new ids, since the lease still names the old ones
    lease.done(into=archive, fields={"reason": "trained"})
    assert stored_groups(db, "a") == [third, first] and queue.to_dict()["reason"].tolist() == ["a", "b"]
    assert archive.to_dict()["reason"].tolist() == ["stale"] * 2 + ["trained"] * 2 and db.state["k"] == 1


def test_groups_survive_a_restore_and_a_merge(db, tmp_path):
    queue, archive = db.buffer("q"), db.buffer("a")
    add(queue, [0.0, 1.0], [2.0])
    db.backup(tmp_path / "one.duckdb")
    for _ in range(2):
        queue.take(2).done(into=archive)
        db.restore(tmp_path / "one.duckdb", names=["q"])
    assert list(map(len, stored_groups(db, "a"))) == [2, 1, 2, 1]
    with replaydb.open(tmp_path / "two.duckdb", in_process=True) as plain:
        plain.buffer("q").extend({"reward": [3.0, 4.0]})
    replaydb.merge(tmp_path / "both.duckdb", [tmp_path / "two.duckdb", tmp_path / "one.duckdb"])
    with replaydb.open(tmp_path / "both.duckdb", in_process=True) as both:
        assert list(map(len, groups := taken(both["q"], 4))) == [1, 1, 2, 1] and stored_groups(both, "q") == groups


def test_stale_groups_are_named_and_dropped(db):
    queue, archive = db.buffer("q", evict="none", capacity=8), db.buffer("a")
    (stale,), (flat, unscored, half) = (
        add(queue, [0.0, 1.0], version=1),
        add(queue, [1, 1], [None] * 2, [1, None], version=2),
    )
    options = {"require": ["reward"], "where": "version >= ?", "having": MIXED, "params": [2]}
    with pytest.raises(replaydb.Timeout, match=r"full.*4 do not pass.*drop=True"):
        queue.take(timeout=0, **options)
    with pytest.raises(replaydb.Timeout, match=r"passed over 4 groups.*drop=True"):
        queue.add_group({"reward": [0.0]}, timeout=0, state={"cursor": 1})
    writer = threading.Thread(target=add, args=(queue, [0, 0], [0, 0], [0, 1]), kwargs={"version": 2})
    writer.start()
    with queue.take(drop=archive, fields={"step": 7}, timeout=30, **options) as lease:
        assert lease.batch["reward"].tolist() == [0, 1] and lease.dropped == 4
        lease.done()
    writer.join()
    assert stored_groups(db, "a")[:2] == [stale, flat] and stored_groups(db, "q") == [unscored, half]
    assert archive.to_dict()["reason"][::2].tolist() == ["where: version >= ?"] + [f"having: {MIXED}"] * 3
    assert set(archive.to_dict()["step"]) == {7} and dict(db.state) == {}
    with pytest.raises(replaydb.Timeout, match="dropped 1"):
        queue.take(having=MIXED, drop=True, timeout=0)
    assert stored_groups(db, "q") == [unscored]  # for which the condition is NULL


def test_split_deals_whole_groups_evenly(db):
    queue = db.buffer("q", fields=ROLLOUTS)
    lengths = [[1, 2], [3], [1, 1], [2], [1, 0, 1]]  # which the largest-first rule alone splits into 7 and 5
    groups = [queue.add_group({"tokens": [[0] * n for n in group]}).tolist() for group in lengths]
    with queue.take(5) as lease:
        parts = [queue.get(ids) for ids in lease.split(2, by="tokens")]
        assert [part.padded("tokens")[1].sum() for part in parts] == [6, 6]
        assert sorted(group for part in parts for group in groups_of(part)) == groups
        assert sorted(map(len, lease.split(3))) == [3, 3, 3] and sorted(map(len, lease.split(5, by="reward")))[0]
        assert sorted(map(len, lease.split(6))) == [0, 1, 1, 2, 2, 3]
        with pytest.raises(replaydb.NotFound, match="typo"):
            lease.split(2, by="typo")


def test_padding(db):
    rows = db.buffer("b", fields={"a": {"b": ("uint8", (None, 2))}, "fixed": ("float32", (2,)), "text": str})
    batch = rows.get(rows.extend({"a": {"b": [[[1, 2]], None, [[3, 4], [5, 6]]]}, "fixed": [[1, 2], [3, 4], None]}))
    array, mask = batch.padded(("a", "b"), -100, side="left")
    assert array[..., 0].tolist() == [[-100, 1], [-100, -100], [3, 5]] and (mask == (array[..., 1] > 0)).all()
    assert batch.padded(("a", "b"))[0].dtype == np.uint8 and rows.get([]).padded(("a", "b"))[0].shape == (0, 0, 2)
    assert [part[1:].tolist() for part in batch.padded("fixed", 9)] == [[[3, 4], [9, 9]], [[True] * 2, [False] * 2]]
    for named, arguments in {"'text'": ["text"], "dict": ["a"], "number": ["fixed", "x"]}.items():
        with pytest.raises(replaydb.InvalidInput, match=named):
            batch.padded(*arguments)


@pytest.mark.also_on("in_process", "tcp")
def test_many_waiting_tasks_do_not_starve_the_consumer(db):
    queue, archive = db.buffer("q", evict="none", capacity=4), db.buffer("a")

    async def consume():
        for step in range(20):
            async with await queue.take_async(2, timeout=60) as lease:
                await lease.done_async(into=archive, fields={"step": step}, state={"step": step})

    async def run():
        await asyncio.gather(*(queue.add_group_async({"x": [n, n]}, timeout=60) for n in range(40)), consume())

    asyncio.run(run())
    assert sorted(archive.to_dict()["x"][::2]) == list(range(40)) and db.state["step"] == 19


@pytest.mark.also_on("in_process", "tcp")
def test_a_cancelled_task_holds_nothing(db):
    queue = db.buffer("q", evict="none", capacity=2)
    groups = add(queue, [0.0, 1.0])

    async def cancel(call, after):
        task = asyncio.create_task(call)
        await asyncio.sleep(after)
        task.cancel()
        (outcome,) = await asyncio.gather(task, return_exceptions=True)
        if isinstance(outcome, replaydb.Lease):
            outcome.release()

    async def run():
        for after in np.linspace(0, 0.004, 20):
            await cancel(queue.take_async(), after)
            assert taken(queue) == groups
        await cancel(queue.add_group_async({"reward": [0.0]}), 0.02)

    asyncio.run(run())
    queue.take().done()
    queue.add_group({"reward": [0.0, 0.0]}, timeout=0)


@pytest.mark.also_on("tcp")
def test_a_read_only_handle_changes_nothing(site):
    add(site.db.buffer("q"), [0.0, 1.0])
    site.db.buffer("a")
    db = site.reopen(readonly=True)
    queue = db["q"]
    for call in (
        lambda: add(queue, [0.0]), lambda: queue.delete(having=MIXED), lambda: queue.take(having=MIXED, drop=True),
        lambda: queue.delete(where="true", into=db["a"]), lambda: asyncio.run(queue.take_async()),
        lambda: asyncio.run(queue.add_group_async({"new": [0]})),
    ):  # fmt: skip
        with pytest.raises(replaydb.AccessDenied):
            call()
    assert len(queue.sample(1, groups=True, having=MIXED)) == 2


def test_mistakes_are_named(db):
    queue = db.buffer("q")
    add(queue, [0.0, 1.0])
    mistakes = {
        "at least one row": lambda: queue.add_group({"reward": []}),
        "'reward'": lambda: queue.add_group({"reward": ["x"]}, state={"k": 1}),
        "needs one of them": lambda: queue.take(drop=True),
        "drop= must be a buffer": lambda: queue.take(having=MIXED, drop="archive"),
        "one number or text": lambda: queue.delete(where="true", into=db.buffer("a"), fields={"x": [1, 2]}),
        "either ids": lambda: queue.delete([1], having=MIXED),
        "weight=": lambda: queue.sample(1, weight="reward", having=MIXED),
        "aggregates such as": lambda: queue.take(having="reward > 0"),
        "rewrd": lambda: queue.delete(having="max(rewrd) > 0"),
        "blank": lambda: queue.sample(1, having=" "),
    }
    for named, call in mistakes.items():
        with pytest.raises((replaydb.InvalidInput, replaydb.QueryFailed), match=named):
            call()
    assert len(queue) == 2 and dict(db.state) == {}


@pytest.mark.only_on("ray")
def test_shards_refuse_each_call_by_name(db):
    rows = db.buffer("b")
    calls = {
        "add_group": lambda: rows.add_group({"x": [1]}),
        "into=": lambda: rows.delete([1], into=db.buffer("a")),
        "having=": lambda: rows.sample(1, having="true"),
    }
    for named, call in calls.items():
        with pytest.raises(replaydb.InvalidInput, match=named):
            call()


def test_a_full_queue_holds_writers_back_unless_a_policy_was_chosen(db):
    queue, chosen = db.buffer("q", capacity=4), db.buffer("chosen", capacity=4, evict="lru")
    for buffer in (queue, queue, chosen, chosen, chosen):
        buffer.add_group({"n": [1, 2]})
    with pytest.raises(replaydb.Timeout):
        queue.add_group({"n": [3, 4]}, timeout=0)
    assert (queue.stats().evicted, chosen.stats().evicted) == (0, 2)
