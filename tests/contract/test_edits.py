"""Updating and deleting rows, and giving them priorities as they arrive."""

import math
import shutil

import numpy as np
import pytest

import replaydb


def column(db, query):
    return db.sql(query).column(0).to_pylist()


@pytest.mark.also_on("tcp", "ray")
def test_an_update_changes_only_the_given_values(site):
    buf = site.db.buffer("b", score="r")
    ids = buf.extend({"r": [1.0, 2, 3], "obs": np.ones((3, 2), "float32"), "note": ["a", "b", "c"]})
    buf.set_priorities(ids, [5, 6, 7])
    kept = "SELECT _id, _seq, _time, _priority, _recency FROM b ORDER BY _id"
    before = site.db.sql(kept)
    assert buf.update([ids[0], 10**12, ids[1], ids[0]], {"r": [0, 0, None, 9], "note": ["", "", "long", "é"]}) == 3
    assert buf.update(ids[2], {"obs": [4, 5], "new": 1}) == 1
    assert buf.update(ids[:2], {"new": 0.5}) == 2
    assert site.db.sql(kept) == before
    for db in (site.db, None):
        db = db or site.reopen()
        batch = db["b"].get(ids)
        assert batch.filled("r", 0).tolist() == [9, 0, 3] and batch.present("r").tolist() == [True, False, True]
        assert batch["note"].tolist() == ["é", "long", "c"] and batch["new"].tolist() == [0.5, 0.5, 1]
        assert batch["obs"].tolist() == [[1, 1], [1, 1], [4, 5]]
        assert db["b"].top_k(3).ids.tolist() == [ids[0], ids[2]]
        assert column(db, "SELECT r FROM b ORDER BY _id") == [9, None, 3]
        assert db["b"].sample(20, where="r > 5").ids.tolist() == [ids[0]] * 20


BAD_UPDATES = [
    ({"r": [7.0, 7.0], "n": [1, 300]}, "'n'"),
    ({"r": [7.0]}, "'r'"),
    ({"r": np.zeros((2, 3))}, "'r'"),
    ({"r": ["x", "y"]}, "'r'"),
    ({"r": [7.0, 7.0], "note": ["", "x" * 9000]}, "budget"),
    ({"_id": [1, 2]}, "'_id'"),
    ({}, "nothing to update"),
]


@pytest.mark.also_on("ray")
def test_a_bad_update_names_its_fault_and_changes_nothing(db):
    buf = db.buffer("b", budget=6000)
    ids = buf.extend({"r": [1.0, 2.0], "n": np.zeros(2, "uint8"), "note": ["a", "b"]})
    for columns, named in BAD_UPDATES:
        with pytest.raises(replaydb.InvalidInput, match=named):
            buf.update(ids, columns)
    assert list(buf) == [{"r": 1.0, "n": 0, "note": "a"}, {"r": 2.0, "n": 0, "note": "b"}]


def test_none_makes_a_whole_dict_of_fields_absent(db):
    buf = db.buffer("b")
    buf.update(buf.add({"x": 1, "info": {"a": 1, "b": "c"}}), {"info": None})
    assert list(buf) == [{"x": 1}]


def test_rows_that_grow_stay_within_the_budget(db):
    buf = db.buffer("b", budget=6000, evict="fifo")
    ids = buf.extend({"a": ["x" * 100] * 30, "b": [""] * 30})
    assert buf.update(ids[-3:], {"b": "y" * 1000}) == 3
    stats = buf.stats()
    assert 6000 - 3 * 132 < stats.bytes <= 6000 and stats.evicted == 30 - stats.rows
    assert buf.update(ids[0], {"b": "evicted"}) == 0
    with pytest.raises(replaydb.InvalidInput, match=r"'a'.*budget"):
        buf.update(ids[-1], {"a": "z" * 5000})  # it would fit alone, but not beside b
    assert buf.get(ids[-1:])["a"][0] == "x" * 100


@pytest.mark.parametrize("keep_exact", [True, False])
def test_codes_follow_updates_and_deletions(db, keep_exact):
    buf = db.buffer("b", capacity=6, evict="fifo", embedding="v", keep_exact=keep_exact, keep_codes=1)
    basis = np.eye(32, dtype="float32")
    ids = buf.extend({"v": basis[:9], "x": np.zeros(9)})
    assert buf.nearest(basis[8], 1).ids == ids[8]
    buf.update(ids[8], {"v": basis[20]})
    buf.update(ids[7], {"x": 1})
    assert [batch.ids[0] for batch in buf.nearest(basis[[20, 7, 0]], 1)] == [ids[8], ids[7], ids[0]]
    with pytest.raises(replaydb.InvalidInput, match="all zeros"):
        buf.update(ids[8], {"v": np.zeros(32)})
    assert buf.delete(ids[[0, 7]]) == 1  # the first had been evicted, and only its code was left
    assert set(buf.nearest(basis[0], 20).ids) == set(ids) - {ids[0], ids[7]}


@pytest.mark.also_on("tcp", "ray")
def test_deleted_rows_are_gone_from_every_read(site):
    buf = site.db.buffer("b", score="x")
    ids = buf.extend({"x": np.arange(10)})
    buf.set_priorities(ids, ids % 3 + 1)
    assert buf.sample(9, prioritized=True) and buf.top_k(2) and buf.sample(9, where="x > 1")
    assert buf.delete([ids[9], ids[0], ids[9], 10**12]) == 2
    assert buf.delete(where="x % ? = 1", params=[2]) == 4
    assert buf.delete([]) == buf.delete(where="false") == 0
    for db in (site.db, None):
        buf = (db or site.reopen())["b"]
        assert buf.top_k(9)["x"].tolist() == [8, 6, 4, 2] and buf.stats().evicted == 0
        for options in ({}, {"prioritized": True}, {"where": "x > 1"}):
            assert set(buf.sample(300, **options)["x"]) == {2, 4, 6, 8}
    assert buf.add({"x": 0}) > ids[9]


def test_delete_needs_ids_or_a_condition(db):
    buf = db.buffer("b")
    ids = buf.extend({"x": [1, 2]})
    for arguments in (
        {},
        {"ids": ids, "where": "true"},
        {"ids": ids, "params": [1]},
        {"ids": "x > 1"},
        {"ids": ids > 0},
    ):
        with pytest.raises(replaydb.InvalidInput):
            buf.delete(**arguments)
    with pytest.raises(replaydb.QueryFailed, match="nope"):
        buf.delete(where="nope > 1")
    assert len(buf) == 2


@pytest.mark.also_on("ray")
def test_staged_rows_can_be_updated_and_deleted(db):
    buf = db.buffer("b")
    ids = buf.stage({"x": [1, 2]})
    assert buf.update(ids[0], {"x": 5}) == buf.delete(ids[1]) == buf.refresh() == 1
    assert list(buf) == [{"x": 5}]


@pytest.mark.also_on("tcp", "ray")
def test_a_readonly_handle_cannot_edit(site):
    ids = site.db.buffer("b").extend({"x": [1, 2]})
    buf = site.reopen(readonly=True)["b"]
    for edit in (lambda: buf.update(ids, {"x": 0}), lambda: buf.delete(ids), lambda: buf.delete(where="true")):
        with pytest.raises(replaydb.AccessDenied):
            edit()
    assert buf.to_dict()["x"].tolist() == [1, 2]


@pytest.mark.also_on("ray")
def test_rows_arrive_with_their_priorities(site):
    buf = site.db.buffer("b")
    buf.add({"x": 0}, priority=0)
    buf.add({"x": 1}, priority=0.5)
    buf.extend({"x": [2, 3, 4, 5]}, priorities=[0, 9, 9, 9])  # so each of three shards has seen a 9
    buf.add({"x": 6})
    buf.extend({"x": [7, 8]}, priorities=2)
    for wrong in (-1, math.nan, "high", [1, 2, 3]):
        with pytest.raises(replaydb.InvalidInput, match="priorit"):
            buf.extend({"x": [9, 9]}, priorities=wrong)
    assert set(buf.sample(2000, prioritized=True)["x"]) == {1, 3, 4, 5, 6, 7, 8}
    assert column(site.reopen(), "SELECT _priority FROM b ORDER BY x") == [0, 0.5, 0, 9, 9, 9, 9, 2, 2]


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_restore_works_on_this_host_and_is_refused_by_name_elsewhere(db, kind, tmp_path, template):
    db.buffer("b").add({"x": 1})
    if kind in ("tcp", "ray"):
        shutil.copy(template, tmp_path / "copy.duckdb")
        with pytest.raises(replaydb.AccessDenied if kind == "tcp" else replaydb.InvalidInput, match="restore"):
            db.restore(tmp_path / "copy.duckdb")
    else:
        db.backup(tmp_path / "copy.duckdb")
        db["b"].add({"x": 2})
        db.restore(tmp_path / "copy.duckdb")
    assert list(db["b"]) == [{"x": 1}]


# Episodes


def test_priorities_take_the_shape_of_step_ids(db):
    eps = db.episodes("e")
    add_episode(eps, 0)
    ids = eps.sequences(1, 4).step_ids.reshape(2, 2)
    assert eps.set_priorities(ids, [[0, 0], [1, 0]]) == 4
    assert set(eps.sample(20, prioritized=True).ids.tolist()) == {ids[1, 0]}
    with pytest.raises(replaydb.InvalidInput, match="shape"):
        eps.set_priorities(ids, np.ones((1, 4)))
    with pytest.raises(replaydb.QueryFailed, match="blank"):
        eps.delete(where=" ")


def add_episode(eps, first, steps=4):
    return eps.add_episode(np.arange(first, first + steps + 1.0), np.arange(first, first + steps), np.ones(steps))


@pytest.mark.also_on("ray")
def test_returns_follow_relabelled_rewards(site):
    eps = site.db.episodes("e")
    add_episode(eps, 0), add_episode(eps, 10)
    site.db.flush()
    totals = 'SELECT "return" FROM meta.episodes ORDER BY episode'
    steps = eps.ids()
    assert eps.update(steps[:3], {"reward": [0, 10, math.nan], "action": [7, 7, 7]}) == 3
    assert eps.update(steps[7], {"reward": 1e30}) == 1
    assert eps.update(steps[[2, 7]], {"reward": [100, 2]}) == 2
    for db in (site.db, None):
        db = db or site.reopen()
        assert column(db, totals) == [111, 5]
        batch = db["e"].sample(1, n_step=3, gamma=0.5, where="_id = ?", params=[steps[0]], every_step=False)
        assert (batch["reward"][0], batch["action"][0]) == (0 + 5 + 25, 7)


def test_latents_are_written_back_by_step_ids(db):
    eps = db.episodes("e")
    add_episode(eps, 0), add_episode(eps, 10)
    batch = eps.sequences(8, 3, pad=True, replace=False)
    latents = np.stack([batch["action"], -batch["action"]], axis=-1).astype("float32")
    assert eps.update(batch.step_ids, {"latent": latents}) == (batch.step_ids >= 0).sum() == 18
    held = eps.get(eps.ids())
    assert held["latent"].tolist() == [[action, -action] for action in held["action"]]
    for name in ("obs", "next_obs", "step", "terminated"):
        with pytest.raises(replaydb.InvalidInput, match=f"'{name}' cannot be updated"):
            eps.update(held.ids, {name: held[name]})
    with pytest.raises(replaydb.InvalidInput, match=r"'latent'.*\(8, 3\)"):
        eps.update(batch.step_ids, {"latent": latents.swapaxes(0, 1)})
    with pytest.raises(replaydb.InvalidInput, match="'reward'"):
        eps.update(held.ids, {"reward": None})


@pytest.mark.also_on("ray")
def test_whole_episodes_are_deleted(site):
    eps = site.db.episodes("e")
    episodes = [add_episode(eps, first) for first in (0, 10, 20, 30)]
    writer = eps.writer()
    writer.reset(40.0)
    running = writer.step(40, 1.0, 41.0)
    assert eps.delete(episodes[0]) == 4
    assert eps.delete(where="action = 22") == 4
    assert eps.delete([running]) == 1
    for action in range(41, 44):  # the rest of a deleted episode is a new one
        episodes.append(writer.step(action, 1.0, action + 1.0, terminated=action == 43))
    episodes.append(writer.reset(50.0))
    writer.step(50, 1.0, 51.0, terminated=True)
    for db in (site.db, None):
        db = db or site.reopen()
        assert set(db["e"].sample(500)["action"]) == {10, 11, 12, 13, 30, 31, 32, 33, 41, 42, 43, 50}
        assert column(db, "SELECT episode FROM meta.episodes ORDER BY 1") == [episodes[n] for n in (1, 3, 4, 7)]
        assert db["e"].stats().episodes == 4
