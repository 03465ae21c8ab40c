"""Given the same transitions, the adapter's samples are the stock buffer's."""

from copy import deepcopy
from itertools import count, islice

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import replaydb
from replaydb.sb3 import ReplayBuffer

BOX = spaces.Box(-9, 9, (3,), np.float32)
SPACES = {
    "box": (BOX, spaces.Box(-1, 1, (2,), np.float64)),
    "float64": (spaces.Box(-9, 9, (2, 2), np.float64), spaces.Discrete(4)),
    "discrete": (spaces.Discrete(7), spaces.MultiDiscrete([3, 4])),
    "binary": (spaces.MultiBinary([2, 3]), spaces.MultiBinary(3)),
    "image": (spaces.Box(0, 255, (3, 24, 24), np.uint8), spaces.Box(-1, 1, (2, 2), np.float32)),
    "dict": (spaces.Dict(at=BOX, Room=spaces.Discrete(5), room=spaces.Box(0, 255, (40, 40), np.uint8)), BOX),
}


def stacked(space, n):
    if isinstance(space, spaces.Dict):
        return {key: stacked(part, n) for key, part in space.items()}
    return np.stack([space.sample() for _ in range(n)])


def mixed(keep, old, new):
    if isinstance(old, dict):
        return {key: mixed(keep, old[key], new[key]) for key in old}
    return np.where(keep.reshape(-1, *[1] * (old.ndim - 1)), old, new)


def transitions(obs_space, action_space, n_envs, steps, chaining):
    """Each goes on from the last with the chance `chaining`."""
    rng = np.random.default_rng(0)
    obs_space.seed(0), action_space.seed(0)
    obs = stacked(obs_space, n_envs)
    for _ in range(steps):
        next_obs, done = stacked(obs_space, n_envs), rng.random(n_envs) < 0.2
        infos = [{"TimeLimit.truncated": rng.random() < (0.5 if ended else 0.05)} for ended in done]
        yield obs, next_obs, stacked(action_space, n_envs), rng.normal(0, 5, n_envs), done, infos
        obs = mixed(~done & (rng.random(n_envs) < chaining), next_obs, stacked(obs_space, n_envs))


def pair(db, kind, n_envs, size=24, **options):
    obs_space, action_space = SPACES[kind]
    stock = buffers.DictReplayBuffer if kind == "dict" else buffers.ReplayBuffer
    stock = buffers.NStepReplayBuffer if "n_steps" in options else stock
    arguments = (size, obs_space, action_space, "cpu", n_envs)
    return stock(*arguments, **options), ReplayBuffer(*arguments, path=db, **options)


def columns(samples):
    for name, value in samples._asdict().items():
        if value is not None:
            yield from ((f"{name}.{k}", v) for k, v in value.items()) if isinstance(value, dict) else [(name, value)]


def form(samples):
    return type(samples), [(name, tensor.dtype, tensor.shape, tensor.device) for name, tensor in columns(samples)]


def distinct_rows(samples):
    tensors = [tensor.numpy() for _, tensor in columns(samples)]
    return {tuple(tensor[row].tobytes() for tensor in tensors) for row in range(len(tensors[0]))}


def assert_same_samples(stock, ours, env=None):
    np.random.seed(0)
    expected, found = stock.sample(600, env), ours.sample(600, env)
    assert form(found) == form(expected)
    assert distinct_rows(found) == distinct_rows(expected)
    places = np.arange(stock.size())
    np.random.seed(1)
    expected = stock._get_samples(places, env)
    np.random.seed(1)
    found = ours._get_samples(places, env)
    assert form(found) == form(expected)
    assert all(torch.equal(a, b) for (_, a), (_, b) in zip(columns(found), columns(expected), strict=True))


def feed_and_compare(stock, ours, chaining, env=None):
    given = transitions(stock.observation_space, stock.action_space, stock.n_envs, 61, chaining)
    for number, transition in enumerate(given):
        ours.add(*transition)
        stock.add(*deepcopy(transition))  # it reshapes dicts in place
        if number in (0, 5, 23, 40, 60):
            assert (ours.size(), ours.pos, ours.full) == (stock.size(), stock.pos, stock.full)
            assert_same_samples(stock, ours, env)
    assert ours.buffer_size == stock.buffer_size


@pytest.mark.parametrize(("n_envs", "chaining"), [(1, 1.0), (5, 0.7), (3, 0.0)])
@pytest.mark.parametrize("kind", SPACES)
def test_samples_equal_the_stock_buffers(db, kind, n_envs, chaining):
    feed_and_compare(*pair(db, kind, n_envs), chaining)


@pytest.mark.parametrize(("n_envs", "chaining"), [(1, 1.0), (3, 1.0), (3, 0.6), (1, 0.0)])
@pytest.mark.parametrize("timeouts", [True, False])
def test_n_step_samples_equal_the_stock_buffers(db, n_envs, chaining, timeouts):
    feed_and_compare(*pair(db, "box", n_envs, n_steps=4, gamma=0.9, handle_timeout_termination=timeouts), chaining)


def test_timeouts_can_count_as_ends_and_sql_still_tells_them_apart(db):
    feed_and_compare(*pair(db, "box", 2, handle_timeout_termination=False), 1.0)
    assert {"terminated", "truncated"} <= set(db.sql("SELECT status FROM meta.episodes")["status"].to_pylist())


@pytest.mark.parametrize(("kind", "options"), [("box", {}), ("dict", {}), ("box", {"n_steps": 3})])
def test_vec_normalize_is_applied_when_sampling_and_clips_each_reward(db, kind, options):
    env = gymnasium.Env()
    env.observation_space, env.action_space = SPACES[kind]
    keys = ["at"] if kind == "dict" else None
    env = VecNormalize(DummyVecEnv([lambda: env]), clip_obs=2, clip_reward=1.5, norm_obs_keys=keys)
    env.ret_rms.var, (env.obs_rms["at"] if keys else env.obs_rms).var = 9.0, np.array([4.0, 9.0, 16.0])
    feed_and_compare(*pair(db, kind, 2, **options), 0.8, env)


def test_reset_empties_the_buffer_and_restarts_its_counters(db):
    stock, ours = pair(db, "box", 2)
    for _ in range(2):
        feed_and_compare(stock, ours, 1.0)
        stock.reset(), ours.reset()
        assert (ours.size(), ours.pos, ours.full) == (0, 0, False)


def test_n_step_returns_work_for_dict_observations(db):
    obs_space = spaces.Dict(at=spaces.Box(0, 99, (1,)))
    ours = ReplayBuffer(9, obs_space, spaces.Discrete(2), "cpu", path=db, n_steps=2, gamma=0.5)
    for before, after in ((1, 2), (2, 3), (7, 8)):
        ours.add({"at": [[before]]}, {"at": [[after]]}, np.array([0]), np.array([before]), np.array([after == 8]), [{}])
    found = ours.sample(100)
    parts = (found.observations["at"], found.next_observations["at"], found.rewards, found.discounts, found.dones)
    assert set(map(tuple, torch.cat(parts, 1).tolist())) == {
        (1, 3, 2, 0.25, 0),
        (2, 8, 5.5, 0.25, 1),
        (7, 8, 7, 0.5, 1),
    }


def counting_buffer(db, size):
    """A buffer, and a function that adds steps whose observations count them."""
    buffer, numbers = ReplayBuffer(size, spaces.Box(0, 1e9, (1,)), spaces.Discrete(2), "cpu", path=db), count()
    obs = np.zeros((1, 1), np.float32)  # reused, as by a caller who fills one array

    def add(steps):
        for number in islice(numbers, steps):
            obs[:] = number
            buffer.add(obs, obs + 1, np.array([number % 2]), np.array([-number]), np.array([number % 50 == 49]), [{}])

    return buffer, add


def test_draws_made_ahead_are_uniform_over_exactly_the_steps_held_now(db):
    np.random.seed(0)
    (buffer, add), ages = counting_buffer(db, 1200), []
    add(1100)
    for added in range(1110, 5100, 10):
        add(10)
        found = buffer.sample(128)
        numbers = found.observations
        assert torch.equal(found.next_observations, numbers + 1) and torch.equal(found.rewards, -numbers)
        assert torch.equal(found.actions, numbers.long() % 2) and torch.equal(found.dones.bool(), numbers % 50 == 49)
        assert added - 1200 <= numbers.min() and numbers.max() < added
        ages += (added - 1 - numbers).flatten().long().tolist() if added >= 1200 else []
    counts, expected = np.bincount(ages), len(ages) / 1200
    assert len(counts) == 1200 and counts.min() > 0
    assert ((counts - expected) ** 2 / expected).sum() < 1200 + 4 * np.sqrt(2 * 1200)


def test_drawing_ahead_stops_once_another_writer_is_seen_and_at_reset(db):
    buffer, add = counting_buffer(db, 2000)
    add(1100)
    for _ in range(10):
        buffer.sample(64)
    writer = db.episodes("replay").writer()
    writer.reset(np.full(1, -1, np.float32))
    for _ in range(64):
        writer.step(0, 0.0, np.full(1, -1, np.float32))
        buffer.sample(64)
    for _ in range(2000):
        writer.step(0, 0.0, np.full(1, -1, np.float32))
    assert (buffer.sample(64).observations == -1).all()
    for _ in range(10):
        buffer.sample(64)
    buffer.reset()
    add(1)
    assert (buffer.sample(64).observations == 1100).all()


@pytest.mark.parametrize("edit", ["update", "delete", "clear"])
def test_drawing_ahead_serves_nothing_that_another_client_has_changed(path, edit):
    with replaydb.open(path) as db, replaydb.open(path) as other:
        buffer, add = counting_buffer(db, 2000)
        add(1100)
        steps = other["replay"]
        for _ in range(10):
            buffer.sample(64)
        if edit == "update":
            steps.update(steps.ids(), {"reward": np.float32(1)})
        elif edit == "delete":
            steps.delete(where="reward > -1000")
        else:
            steps.clear()
            add(1)
        for _ in range(100):
            found = buffer.sample(64)
            assert (found.rewards == 1).all() if edit == "update" else (found.observations >= 1000).all()
