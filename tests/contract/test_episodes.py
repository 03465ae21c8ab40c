"""Nothing sampled crosses an episode's edge or an evicted gap."""

import numpy as np
import pytest

import replaydb
from frequencies import follows


def play(writer, first, steps, end=None):
    """Observations count up from `first`, and each reward is the observation that its step started from."""
    writer.reset(np.float32(first))
    for n in range(steps):
        last = n == steps - 1
        writer.step(
            n, float(first + n), np.float32(first + n + 1), last and end == "terminated", last and end == "truncated"
        )


def by_obs(batch, *names):
    return {float(row["obs"]): tuple(row[name].item() for name in names) for row in batch.rows()}


@pytest.mark.also_on("tcp", "ray")
def test_ends_are_kept_apart_and_final_observations_are_true(site):
    eps = site.db.episodes("e")
    writer = eps.writer("env-0")
    for first, end in [(1, "truncated"), (100, "terminated"), (200, None), (300, None)]:
        play(writer, first, 2, end)
    query = "SELECT status, length, return FROM meta.episodes ORDER BY episode"
    assert site.db.sql(query)["status"].to_pylist() == ["truncated", "terminated", "interrupted", "open"]
    eps = site.reopen().episodes("e")
    assert site.db.sql(query).to_pylist()[3] == {"status": "interrupted", "length": 2, "return": 601}
    steps = by_obs(eps.sample(400, rng=0), "next_obs", "terminated", "truncated")
    assert (steps[2], steps[101], steps[201], len(steps)) == (
        (3, False, True),
        (102, True, False),
        (202, False, False),
        8,
    )
    assert site.db.sql("SELECT obs, next_obs, step FROM e WHERE truncated").to_pylist() == [
        {"obs": 2, "next_obs": 3, "step": 1}
    ]
    assert (len(eps), eps.stats().episodes) == (8, 4)


@pytest.mark.also_on("ray")
def test_interleaved_streams_stay_apart(db):
    eps = db.episodes("e")
    a, b = eps.writer("a"), eps.writer("b")
    a.reset(0)
    b.reset(10)
    for n in (1, 2):
        a.step(0, 0, n)
        b.step(0, 0, 10 + n)
    batch = eps.sequences(100, length=2, rng=0)
    assert {tuple(run) for run in batch["obs"].tolist()} == {(0, 1), (10, 11)}
    assert (batch["next_obs"] == batch["obs"] + 1).all() and batch["reward"].shape == (100, 2)
    with pytest.raises(replaydb.Empty):
        eps.sequences(1, length=3)


@pytest.mark.also_on("ray")
def test_n_step_returns_stop_at_the_end_of_the_episode(db):
    eps = db.episodes("e")
    play(eps.writer(), 1, 4, "terminated")
    play(eps.writer(), 10, 2)
    assert by_obs(eps.sample(300, n_step=3, gamma=0.5, rng=0), "reward", "next_obs", "discount", "terminated") == {
        1: (1 + 2 / 2 + 3 / 4, 4, 0.125, False),
        2: (2 + 3 / 2 + 4 / 4, 5, 0.125, True),
        3: (3 + 4 / 2, 5, 0.25, True),
        4: (4, 5, 0.5, True),
        10: (10 + 11 / 2, 12, 0.25, False),
        11: (11, 12, 0.5, False),
    }


def test_eviction_is_exact_and_leaves_only_whole_steps(site):
    eps = site.db.episodes("e", capacity=12)
    writer = eps.writer()
    for first in range(0, 50, 10):
        play(writer, first, 5, "truncated")
    for _ in range(2):
        batch = eps.sample(24_000, rng=0)
        held = [23, 24, *range(30, 35), *range(40, 45)]
        assert follows(batch["obs"], np.bincount(held)) and (batch["next_obs"] == batch["obs"] + 1).all()
        assert (len(eps), eps.stats().evicted, eps.get(eps.ids())["obs"].tolist()) == (12, 13, held)
        assert follows(eps.sequences(6000, 4, rng=1)["obs"][:, 0], np.bincount([30, 31, 40, 41]))
        eps = site.reopen().episodes("e")
    assert site.db.sql("FROM meta.episodes").num_rows == 5


def test_a_stream_carries_on_after_its_earlier_steps_are_evicted(db):
    eps = db.episodes("e", capacity=3)
    slow = eps.writer("env")
    slow.reset(np.float32(500))
    slow.step(0, 0.0, np.float32(501))
    play(eps.writer("env"), 0, 9)
    slow.step(0, 0.0, np.float32(502))
    slow.step(0, 0.0, np.float32(503))
    assert by_obs(eps.sample(200, n_step=2), "next_obs") == {7: (9,), 8: (9,), 502: (503,)}


@pytest.mark.also_on("ray")
def test_priorities_and_filters_choose_among_steps(db):
    eps = db.episodes("e", alpha=1)
    for first in (0, 3):
        play(eps.writer(), first, 3, "terminated")
    eps.set_priorities(eps.ids(), [1, 2, 3, 4, 0, 6])
    batch = eps.sample(30_000, rng=0, prioritized=True, beta=1)
    assert follows(batch["obs"], [1, 2, 3, 4, 0, 6]) and np.allclose(batch.weights, 1 / (batch["obs"] + 1))
    assert follows(eps.sequences(9000, 2, rng=0, prioritized=True)["obs"][:, 0], [1, 2, 0, 4, 0, 0])
    assert follows(eps.sample(3000, rng=0, where="reward > ?", params=[2])["obs"], [0, 0, 0, 1, 1, 1])
    assert sorted(eps.sample(9, replace=False)["obs"]) == list(range(6))


def test_dict_observations_and_extra_fields(db):
    eps = db.episodes("e")
    writer = eps.writer()
    writer.reset({"pos": np.zeros(2, "float32"), "note": "start"})
    writer.step({"move": 1}, 1, {"pos": np.ones(2, "float32"), "note": "end"}, True, fields={"logp": -0.5})
    batch = eps.sample(1)
    assert (batch["obs"]["note"][0], batch["next_obs"]["pos"].tolist()) == ("start", [[1, 1]])
    assert (batch["action"]["move"][0], batch["logp"][0]) == (1, -0.5)
    assert db.sql("SELECT obs.note AS a, next_obs.note AS b FROM e").to_pylist() == [{"a": "start", "b": "end"}]


@pytest.mark.parametrize("axis", [0, -1])
def test_frame_stacks_are_stored_a_frame_at_a_time_and_rebuilt(site, axis):
    eps = site.db.episodes("e", frame_stack=4, stack_axis=axis, capacity=15)
    frames = [np.zeros((40, 40), "uint8")] * 3 + [np.full((40, 40), n, "uint8") for n in range(1, 22)]
    stacks = [np.stack(frames[n : n + 4], axis) for n in range(21)]
    writer = eps.writer()
    writer.reset(stacks[0])
    for n in range(20):
        writer.step(n, 0.0, stacks[n + 1])
    with pytest.raises(replaydb.InvalidInput, match="frame_stack"):
        writer.step(0, 0.0, stacks[3])
    eps = site.reopen().episodes("e")
    assert len(eps) == 15 and eps.stats().bytes < 19 * 200
    for row in eps.sample(60, n_step=2, rng=0).rows():
        assert (row["obs"] == stacks[row["action"]]).all()
        assert (row["next_obs"] == stacks[min(row["action"] + 2, 20)]).all()
    runs = eps.sequences(5, 3, rng=0)
    assert (runs["obs"] == np.array(stacks)[runs["action"]]).all()


def test_a_bad_step_writes_nothing_and_the_episode_goes_on(db):
    eps = db.episodes("e")
    writer = eps.writer()
    with pytest.raises(replaydb.InvalidInput, match="reset"):
        writer.step(0, 0.0, np.zeros(2))
    writer.reset(np.zeros(2))
    for bad in [(0, 0.0, np.zeros(3)), (0, "x", np.zeros(2)), (0, 0.0, None), (0, 0.0, np.zeros(2), 0, 0, {"step": 1})]:
        with pytest.raises(replaydb.InvalidInput):
            writer.step(*bad)
    writer.step(0, 0.0, np.ones(2), True)
    assert len(eps) == 1
    with pytest.raises(replaydb.InvalidInput, match="reset"):
        writer.step(0, 0.0, np.zeros(2))
