"""Nothing is deleted that the user did not ask to delete."""

import numpy as np
import pytest

import replaydb


def vectors(count):
    return np.random.default_rng(0).normal(size=(count, 16))


def refused(match):
    return pytest.raises(replaydb.InvalidInput, match=match)


FILLS = {
    "buffer": lambda db, **limits: db.buffer("c", **limits).extend({"x": np.arange(60)}),
    "search": lambda db, **limits: db.search("c", **limits).record_many(list(range(60)), np.arange(60)),
    "episodes": lambda db, **limits: db.episodes("c", **limits).add_episode(range(61), range(60), np.ones(60)),
}


@pytest.mark.parametrize("limit", [{"capacity": 9}, {"budget": "1kB"}])
@pytest.mark.parametrize("opener", FILLS)
@pytest.mark.also_on("ray")
def test_a_limit_below_what_is_held_needs_shrink(db, opener, limit):
    FILLS[opener](db, budget="2GB")
    reopen, before = getattr(db, opener), db["c"].stats()
    with refused("shrink=True"):
        reopen("c", **limit)
    with pytest.raises(TypeError, match="positional"):
        reopen("c", 1000)
    assert db["c"].stats() == before
    assert len(reopen("c", budget="1MB", capacity=1000)) == 60
    assert 0 < len(reopen("c", shrink=True, **limit)) < 60


@pytest.mark.parametrize(
    ("limit", "total"),
    [({"max_codes": 3}, "compressed"), ({"keep_codes": 0}, "compressed"), ({"pool_capacity": 3}, "staged")],
)
@pytest.mark.also_on("ray")
def test_so_does_a_limit_on_codes_or_staged_rows(db, limit, total):
    buffer = db.buffer("b", capacity=9, embedding="e", max_codes=99)
    buffer.extend({"e": vectors(60)})
    buffer.stage({"e": vectors(30)})
    before = buffer.stats()
    with refused("shrink=True"):
        db.buffer("b", **limit)
    assert buffer.stats() == before
    assert getattr(db.buffer("b", shrink=True, **limit).stats(), total) <= 3


def test_a_buffer_of_groups_holds_its_writers_unless_told_to_evict(db):
    queue = db.buffer("q", group_by="g", group_size=2, capacity=4)
    queue.extend({"g": [1, 1, 2, 2]})
    with pytest.raises(replaydb.Timeout, match="evict='fifo'"):
        queue.extend({"g": [3, 3]}, timeout=0)
    assert db.buffer("q", capacity=3, shrink=True).to_dict()["g"].tolist() == [2, 2]
    db.buffer("q", evict="fifo").extend({"g": [3, 3]})
    assert db.buffer("q", group_by="g", group_size=2).to_dict()["g"].tolist() == [3, 3]


def test_a_nan_does_not_satisfy_require(db):
    queue = db.buffer("q", fields={"r": float, "v": (float, (2,)), "w": (float, (None,))})
    ids = queue.extend({"r": [np.nan, 1], "v": [[0, np.nan], [0, 0]], "w": [[np.nan], []]})
    for name in "rvw":
        with queue.take(1, require=[name], timeout=0) as lease:
            assert lease.batch.ids == ids[1]
    queue.update(ids[0], {"r": 0.0})
    with queue.take(1, require=["r"], timeout=0) as lease:
        assert lease.batch.ids == ids[0]


NEW_FIELDS = {
    "number": 1.5,
    "vector": np.ones(16, "float32"),
    "matrix": np.ones((20, 20), "float16"),
    "whole numbers": [1] * 100,
    "image": np.ones((84, 84, 3), "uint8"),
}


@pytest.mark.parametrize("by_update", [False, True])
@pytest.mark.parametrize("new", NEW_FIELDS)
def test_a_new_field_costs_only_the_rows_that_have_it(site, new, by_update):
    value, buffer = NEW_FIELDS[new], site.db.buffer("b", budget="100kB")
    ids = buffer.extend({"x": np.arange(300)})
    if by_update:
        buffer.update(last := buffer.add({"x": 0}), {"new": value})
    else:
        last = buffer.add({"x": 0, "new": value})
    buffer.add({"x": 1})
    expected = 302 * 40 + np.asarray(value).nbytes
    assert (buffer.stats().bytes, len(buffer)) == (expected, 302) and site.db.check() == []
    buffer = site.reopen()["b"]
    assert buffer.stats().bytes == site.db.sql("SELECT sum(_bytes) FROM b")[0][0].as_py() == expected
    assert np.array_equal(buffer.get([last])["new"][0], value) and not buffer.get(ids).present("new").any()
    buffer.update([last, ids[0]], {"new": [None, value]})
    assert buffer.stats().bytes == expected and buffer.ids("new IS NOT NULL").tolist() == [ids[0]]


@pytest.mark.also_on("ray")
def test_a_late_field_still_widens_and_can_be_declared(db):
    buffer = db.buffer("b")
    ids = [buffer.add(row) for row in ({"x": 1}, {"n": 1, "v": [1] * 100}, {"n": 0.5, "v": [0.5] * 100})]
    assert buffer.get(ids[1:])["v"].sum() == 150 and buffer.stats().bytes == 3 * 40 + 2 * 808
    fields = buffer.fields | {"image": ("uint8", (84, 84))}
    assert db.buffer("b", fields=fields).stats().bytes == 3 * 40 + 2 * 808


@pytest.mark.parametrize("keep_exact", [True, False])
def test_so_does_an_embedding_that_comes_later(db, keep_exact):
    buffer = db.buffer("b", budget="6kB", embedding="e", keep_exact=keep_exact)
    ids = buffer.extend({"x": np.arange(120)})
    buffer.update(ids[-3:], {"e": vectors(3)})
    assert len(buffer) == 120 and buffer.nearest(vectors(3)[2], 1).ids == ids[-1]
    buffer.extend({"x": np.arange(200), "e": vectors(200)})
    assert buffer.stats().compressed and buffer.stats().bytes <= 6000


@pytest.mark.parametrize("opener", ["search", "episodes"])
def test_so_does_a_new_field_of_a_result_or_a_step(db, opener):
    FILLS[opener](db, budget="50kB")
    if opener == "search":
        db["c"].record("new", 1.0, {"curve": np.ones(64)})
    else:
        db["c"].add_episode([0, 1], [0], [0.0], fields={"curve": np.ones((1, 64))})
    assert len(db["c"]) == 61 and db["c"].stats().bytes < 6000


@pytest.mark.parametrize(
    ("typo", "fix"),
    [
        ({"score": "rewrad", "evict": "worst"}, {"score": "reward"}),
        ({"score": "rewrad", "keep_best": 1}, {"score": "reward"}),
        ({"score": "reward", "keep_best": 1, "niche": "cel"}, {"niche": "cell"}),
    ],
)
def test_nothing_is_evicted_by_a_field_that_no_row_has(db, typo, fix):
    buffer = db.buffer("b", capacity=3, **typo)
    buffer.extend({"reward": [99.0, 1.0, 2.0], "cell": [0, 0, 0]})
    row = {"reward": 3.0, "cell": 0}
    for evicting in (lambda: buffer.add(row), lambda: db.buffer("b", capacity=1, shrink=True)):
        with refused("'rewrad'.*'reward'|'cel'.*'cell'"):
            evicting()
    assert buffer.to_dict()["reward"].tolist() == [99, 1, 2]
    db.buffer("b", **fix).add(row)
    assert buffer.to_dict()["reward"].tolist() == [99, 2, 3]


def test_a_search_keeps_its_best_whatever_its_niche_is_called(db):
    search = db.search("s", capacity=3, keep_best=1, niche="cel")
    search.record_many(list(range(30)), -np.arange(30), {"cell": [0] * 30})
    assert len(search.ids("score = 0")) == 1


def test_a_setting_that_can_never_match_a_field_is_refused_at_once(db):
    for fields in ({"fields": {"r": float}}, {"fields": ["r"]}, {"only": ["r"]}):
        for typo in ({"score": "rr"}, {"embedding": "rr"}, {"score": "r", "niche": "rr"}):
            with refused("'rr'"):
                db.buffer("b", **fields, **typo)
    with refused("misspelling of the field 'vector'"):
        db.buffer("b", embedding="vetcor").extend({"vector": vectors(2)})


def test_sampling_leaves_the_latest_rows_in_a_buffer(db):
    buffer = db.buffer("b", capacity=21)
    for step in range(60):
        buffer.add({"step": step})
        buffer.sample(8)
    assert sorted(buffer.to_dict()["step"]) == list(range(39, 60))
