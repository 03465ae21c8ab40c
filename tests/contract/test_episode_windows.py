"""Windows across the ends of episodes, conditions on every step, and hindsight goals."""

import pickle

import numpy as np
import pytest

import replaydb
from frequencies import follows


def add_counted(episodes, lengths, stream="default", first=0):
    """Actions count up through the stream. Observations are 10 * action, and a final one ends in 5."""
    for length in lengths:
        actions = np.arange(first, first := first + length)
        episodes.add_episode(np.append(10 * actions, 10 * actions[-1] + 5), actions, np.ones(length), stream=stream)


@pytest.mark.also_on("ray")
def test_windows_across_episodes_start_uniformly(site):
    add_counted(site.db.episodes("e"), [10, 10, 10, 100])
    for _ in range(2):
        eps = site.db.episodes("e")
        batch = eps.sequences(3000, 16, rng=0, across=True)
        actions = batch["action"]
        assert follows(actions[:, 0], np.ones(130 - 15)) and (np.diff(actions) == 1).all()
        assert (batch["is_first"] == np.isin(actions, [0, 10, 20, 30])).all()
        assert (batch["terminated"] == np.isin(actions, [9, 19, 29, 129])).all()
        assert (batch["obs"] == 10 * actions).all()
        assert (batch["next_obs"] == 10 * actions + np.where(batch["terminated"], 5, 10)).all()
        assert (batch.step_ids == eps.ids()[actions]).all() and (batch.ids == batch.step_ids[:, 0]).all()
        site.reopen()


@pytest.mark.parametrize("names", [("env-0", "env-1"), ("env", "env")])
def test_windows_keep_to_their_stream_as_it_grows(db, names):
    eps = db.episodes("e")
    writers = [eps.writer(name) for name in names]
    for n in range(24):
        for writer in writers:
            if writer.episode is None:
                writer.reset(0.0)
        for number, writer in enumerate(writers):
            writer.step(100 * number + n, 0.0, 0.0, truncated=n % (3 + 3 * number) == 2)
        if n >= 6 and n % 4 == 3:
            actions = eps.sequences(1000, 7, across=True, replace=False)["action"]
            assert sorted(actions[:, 0]) == [*range(n - 5), *range(100, 95 + n)] and (np.diff(actions) == 1).all()


@pytest.mark.also_on("tcp")
def test_a_stream_goes_on_after_an_interruption_and_a_restart(site):
    for first in (0, 2):
        writer = site.db.episodes("e").writer("env")
        writer.reset(0.0)  # an episode with no step is passed over
        writer.reset(0.0)
        writer.step(first, 0.0, 0.0), writer.step(first + 1, 0.0, 0.0)
        site.reopen()
    batch = site.db["e"].sequences(1, 4, across=True)
    assert (batch["action"].tolist(), batch["is_first"].tolist()) == ([[0, 1, 2, 3]], [[True, False, True, False]])
    with pytest.raises(replaydb.Empty, match="no run of 5 steps"):
        site.db["e"].sequences(1, 5, across=True)


@pytest.mark.also_on("tcp", "ray")
def test_windows_across_take_padding_priorities_and_conditions(db):
    eps = db.episodes("e", alpha=1)
    add_counted(eps, [2, 2], "env-0")
    add_counted(eps, [1, 2], "env-1", first=4)
    batch = pickle.loads(pickle.dumps(eps.sequences(1, 5, across=True, pad=True, where="action = 1", every_step=False)))
    assert batch["action"].tolist() == [[1, 2, 3, 0, 0]] and batch["is_first"].tolist() == [[0, 1, 0, 0, 0]]
    assert batch.step_ids.tolist() == [[*eps.ids()[1:4], -1, -1]] and batch.present("obs").sum() == 3
    eps.set_priorities(eps.ids(), [1, 2, 9, 9, 3, 9, 9])
    batch = eps.sequences(3000, 3, rng=0, across=True, prioritized=True)
    assert follows(batch["action"][:, 0], [1, 2, 0, 0, 3]) and (np.diff(batch["action"]) == 1).all()
    batch = eps.sequences(50, 3, across=True, where="action != 3")
    assert set(batch["action"][:, 0]) == {0, 4}
    assert eps.sequences(0, 3, across=True).step_ids.shape == (0, 3)


def test_stacks_are_rebuilt_on_both_sides_of_an_end(db):
    eps = db.episodes("e", frame_stack=3)
    stacks = np.lib.stride_tricks.sliding_window_view(np.arange(100), 3)
    for first in (0, 20, 40):
        eps.add_episode(stacks[first : first + 3], [first, first + 1], [0, 0])
    batch = eps.sequences(20, 4, across=True)
    assert (batch["obs"] == stacks[batch["action"]]).all() and (batch["next_obs"] == batch["obs"] + 1).all()


def test_step_ids_are_on_every_batch_of_sequences_and_no_field_is_added(db):
    eps = db.episodes("e")
    eps.add_episode([0, 1, 2], [0, 1], [0, 0])
    batch = eps.sequences(1, 2)
    assert batch.step_ids.tolist() == [eps.ids().tolist()] and "is_first" not in batch
    assert eps.sequences(1, 2, pad=True, where="step = 1").step_ids.tolist() == [[eps.ids()[1], -1]]
    assert eps.sample(1).step_ids is None


def test_a_field_named_is_first_stays_the_users(db):
    eps = db.episodes("e")
    eps.add_episode([0, 1, 2], [0, 1], [0, 0], fields={"is_first": [7, 8]})
    assert eps.sequences(1, 2, across=True)["is_first"].tolist() == [[7, 8]]


@pytest.mark.also_on("ray")
def test_a_condition_can_be_required_of_every_step(db):
    eps = db.episodes("e")
    eps.add_episode(np.arange(5), np.arange(4), [1, np.nan, 1, 1])
    options = {"where": "isfinite(reward)", "replace": False}
    assert np.isnan(eps.sample(9, n_step=3, every_step=False, **options)["reward"]).sum() == 1
    batch = eps.sample(9, n_step=3, gamma=0.5, **options)
    assert dict(zip(batch["action"], batch["reward"], strict=True)) == {2: 1.5, 3: 1}
    assert eps.sequences(9, 2, **options)["action"].tolist() == [[2, 3]]
    assert sorted(eps.sequences(9, 2, pad=True, **options)["action"][:, 0]) == [2, 3]
    assert follows(eps.sample(999, n_step=2, where=options["where"], prioritized=True)["action"], [0, 0, 1, 1])
    with pytest.raises(replaydb.Empty, match="every_step=False"):
        eps.sequences(1, 3, where="isfinite(reward)")


def test_a_second_positional_argument_is_neither_a_seed_nor_n_step(db):
    with pytest.raises(TypeError, match="positional"):
        db.episodes("e").sample(32, 42)


def goal(achieved):
    return {"achieved_goal": np.float32(achieved), "desired_goal": np.float32(-1)}


def distance(achieved, desired):
    return desired - achieved


def reach(episodes):
    """Steps 0-3 and 4-6 are two interleaved episodes, and step n achieves n + 1. A third is still open."""
    a, b, still_open = (episodes.writer(f"env-{n}") for n in range(3))
    a.reset(goal(0)), b.reset(goal(4)), still_open.reset(goal(7))
    for writer, n in [(a, 0), (b, 4), (a, 1), (still_open, 7), (a, 2), (b, 5), (b, 6), (a, 3)]:
        writer.step(n, 100.0, goal(n + 1), terminated=n == 3, truncated=n == 6)
    return still_open


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_hindsight_goals_follow_their_strategy(db, strategy):
    eps = db.episodes("e")
    with reach(eps):
        batch = eps.sample(10_000, rng=0, hindsight=replaydb.Hindsight(distance, strategy=strategy))
    steps, goals = batch["action"], batch["obs"]["desired_goal"].astype(int)
    assert (goals[:2000] == -1).all() and (batch["reward"][:2000] == 100).all()
    assert (batch["next_obs"]["desired_goal"] == goals).all() and (batch["terminated"] == (steps == 3)).all()
    assert (batch["reward"][2000:] == (goals - steps - 1)[2000:]).all()
    chances = np.zeros((7, 8))
    for first, last in [(0, 3), (4, 6)]:
        for step in range(first, last + 1):
            earliest = {"future": step, "final": last, "episode": first}[strategy]
            chances[step, earliest + 1 : last + 2] = 1 / (last + 1 - earliest)
    assert follows((8 * steps + goals)[2000:], chances.ravel()) and follows(steps[:2000], np.ones(7))


@pytest.mark.also_on("ray")
def test_hindsight_takes_an_episode_once_it_ends_and_sums_new_rewards(db):
    eps, final = db.episodes("e"), replaydb.Hindsight(distance, strategy="final", share=1)
    writer = reach(eps)
    assert sorted(eps.sample(9, replace=False, hindsight=final)["action"]) == list(range(7))
    writer.close()
    batch = eps.sample(9, n_step=2, gamma=0.5, replace=False, hindsight=final)
    assert dict(zip(batch["action"], batch["reward"], strict=True)) == {
        0: 4,
        1: 2.5,
        2: 1,
        3: 0,
        4: 2.5,
        5: 1,
        6: 0,
        7: 0,
    }
    same = [eps.sample(50, rng=1, hindsight=replaydb.Hindsight(distance))["reward"].tolist() for _ in range(2)]
    assert same[0] == same[1] and len(eps.sample(0, hindsight=final)) == 0


def test_mistakes_with_hindsight_are_named(db):
    eps, hindsight = db.episodes("e"), replaydb.Hindsight(distance)
    writer = eps.writer()
    writer.reset(goal(0)), writer.step(0, 0.0, goal(1))
    with pytest.raises(replaydb.Empty, match="none of its episodes has ended"):
        eps.sample(5, hindsight=hindsight)
    writer.close()
    with pytest.raises(replaydb.InvalidInput, match="must return 4 numbers"):
        eps.sample(5, hindsight=replaydb.Hindsight(lambda achieved, desired: 0.0))
    with pytest.raises(replaydb.InvalidType, match="Hindsight"):
        eps.sample(5, hindsight=distance)
    add_counted(plain := db.episodes("plain"), [2])
    with pytest.raises(replaydb.InvalidInput, match="achieved_goal"):
        plain.sample(5, hindsight=hindsight)
    for bad in [{"reward_fn": None}, {"strategy": "past"}, {"share": 2}]:
        with pytest.raises(replaydb.InvalidInput):
            replaydb.Hindsight(**{"reward_fn": distance} | bad)
