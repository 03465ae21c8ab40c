"""add_episode writes what a writer would, all of it or nothing."""

import numpy as np
import pytest

import replaydb

RNG = np.random.default_rng(0)


def contents(episodes):
    rows = [plain(row | {"episode": None}) for row in episodes]
    return rows, episodes.stats().bytes, episodes.fields


def plain(value):
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in sorted(value.items())}
    return repr(np.asarray(value).tolist())


@pytest.mark.parametrize("steps", [1, 40])
@pytest.mark.also_on("ray")
def test_it_stores_what_a_writer_stores(site, steps):
    screens = RNG.integers(4, size=(steps + 1, 32, 32), dtype="uint8")
    obs = [{"screen": screen, "note": f"n{n}"} for n, screen in enumerate(screens)]
    actions, rewards = RNG.random((steps, 2), "float32"), RNG.random(steps, "float32")
    notes = [None if n % 3 else "said" for n in range(steps)]
    with site.db.episodes("stepwise").writer("env") as writer:
        writer.reset(obs[0])
        for n in range(steps):
            writer.step(
                actions[n], rewards[n], obs[n + 1], n == steps - 1, fields={"said": notes[n], "seen": screens[n]}
            )
    fields = {"said": notes, "seen": screens[:-1]}
    episode = site.db.episodes("listed").add_episode(obs, actions, rewards, fields=fields, stream="env")
    columns = {"screen": screens, "note": [row["note"] for row in obs]}
    site.db.episodes("columns").add_episode(columns, list(actions), rewards[:, None], fields=fields, stream="env")
    db = site.reopen()
    for name in ("listed", "columns"):
        assert contents(db[name]) == contents(db["stepwise"])
    assert set(db["listed"].sample(5)["episode"]) == {episode}
    assert db.sql("SELECT DISTINCT stream, status, length, round(return, 9) FROM meta.episodes").num_rows == 1


def test_every_kind_of_end(db):
    eps = db.episodes("e")
    ends = [{}, {"terminated": False}, {"terminated": False, "truncated": False}, {"terminated": np.array([0, 1])}]
    for end in ends:
        eps.add_episode([0, 1, 2], [5, 6], [1, 2], **end)
    recorded = db.sql("SELECT status, length, return FROM meta.episodes ORDER BY episode").to_pydict()
    assert recorded["status"] == ["terminated", "truncated", "interrupted", "terminated"]
    assert (recorded["length"], recorded["return"], eps.stats().episodes) == ([2] * 4, [3] * 4, 4)
    steps = eps.get(eps.ids())
    assert (np.flatnonzero(steps["terminated"]).tolist(), np.flatnonzero(steps["truncated"]).tolist()) == ([1, 7], [3])


@pytest.mark.parametrize("axis", [0, -1])
def test_frame_stacks_are_taken_apart(db, axis):
    eps = db.episodes("e", frame_stack=3, stack_axis=axis)
    frames = RNG.random((33, 2, 2))
    stacks = np.array([np.concatenate(frames[n : n + 3], axis) for n in range(31)])
    with pytest.raises(replaydb.InvalidInput, match="frame_stack"):
        eps.add_episode(stacks[::-1], range(30), np.zeros(30))
    eps.add_episode(stacks, range(30), np.zeros(30))
    batch = eps.get(eps.ids())
    assert (batch["obs"] == stacks[:-1]).all() and (batch["next_obs"] == stacks[1:]).all()


BAD_EPISODES = [
    ({"obs": np.zeros((2, 3))}, "3 entries; got 2. The last is the final observation"),
    ({"obs": [np.zeros(3), None, np.zeros(3)]}, "Each entry of obs"),
    ({"obs": [np.zeros(4), np.zeros(3), np.zeros(3)]}, "shape"),
    ({"actions": [1, 2, 3]}, "actions must have 2 entries"),
    ({"actions": 1}, "array or a list"),
    ({"rewards": []}, "at least one step"),
    ({"rewards": np.zeros((2, 2))}, "one number for each"),
    ({"terminated": [True, False]}, "at step 0, before the last"),
    ({"terminated": "yes"}, "True, False"),
    ({"fields": {"step": [1, 2]}}, "'step'"),
    ({"fields": {"discount": [1, 2]}}, "'discount'"),
    ({"fields": {"logp": [1.0]}}, "fields must have 2 entries"),
]


@pytest.mark.also_on("ray")
def test_a_bad_episode_leaves_nothing(db, subtests):
    eps = db.episodes("e")
    for change, message in BAD_EPISODES:
        with subtests.test(message):
            with pytest.raises(replaydb.InvalidInput, match=message):
                eps.add_episode(**{"obs": np.zeros((3, 3)), "actions": [1, 2], "rewards": [0, 1]} | change)
            assert (eps.stats().episodes, eps.stats().bytes, len(eps.fields)) == (0, 0, 4)


@pytest.mark.parametrize("flags", [True, np.array([False, True])])
def test_an_episode_that_is_said_to_be_truncated_is_not_terminated(db, flags):
    eps = db.episodes("e")
    eps.add_episode([0, 1, 2], [0, 0], [0, 0], truncated=flags)
    last = eps.sample(1, where="step = 1")
    assert (last["terminated"][0], last["truncated"][0]) == (False, True)
    assert db.sql("SELECT status FROM meta.episodes")["status"].to_pylist() == ["truncated"]
