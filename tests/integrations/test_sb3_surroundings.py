"""The adapter among other writers' data, other training loops and Stable-Baselines3's own wrappers."""

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from integrations.sb3_models import collector, stock_collector
from replaydb.gym import RecordEpisodes
from replaydb.sb3 import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def offline(db):
    """Pendulum's steps with torques in [-2, 2], as the environment takes them."""
    env = RecordEpisodes(gymnasium.make("Pendulum-v1", max_episode_steps=1000), db.episodes("replay"))
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(200):
        env.step(env.action_space.sample())
    env.close()
    return db["replay"]


def sac(db, buffer_size, **buffer):
    return collector(db, buffer, "Pendulum-v1", algorithm=SAC, buffer_size=buffer_size)


def test_a_small_buffer_size_deletes_nothing_that_others_wrote(db, offline):
    with pytest.warns(UserWarning, match="200 steps that others wrote, so buffer_size=20 is not applied"):
        sac(db, 20, scale_actions=True).learn(1)
    assert len(offline) == 201
    sac(db, 20, scale_actions=True, evict_others=False).learn(1)
    assert len(offline) == 202
    sac(db, 20, scale_actions=True, evict_others=True).learn(1)
    assert len(offline) == 20


def test_nor_does_a_small_budget(db, offline):
    with pytest.warns(UserWarning, match="others wrote, so the budget of 2,000 bytes is not applied"):
        sac(db, 1000, scale_actions=True, budget=2000).learn(1)
    assert len(offline) == 201
    sac(db, 1000, scale_actions=True, budget="2KB", evict_others=True).learn(1)
    assert 0 < offline.stats().bytes <= 2000


def test_others_steps_that_fit_are_evicted_later_and_that_is_said_at_the_start(db, offline):
    with pytest.warns(UserWarning, match="They go first once buffer_size=205 is reached"):
        sac(db, 205, scale_actions=True).learn(10)
    assert len(offline) == 205


def test_a_smaller_buffer_size_for_the_buffers_own_steps_applies_and_says_so(db):
    collector(db).learn(30)
    with pytest.warns(UserWarning, match="deletes the oldest 20"):
        collector(db, {"resume": True}, buffer_size=10).learn(1)
    assert len(db["replay"]) == 10


def test_actions_in_the_environments_units_are_warned_of(db, offline):
    with pytest.warns(UserWarning, match='outside \\[-1, 1\\].*"scale_actions": True'):
        sac(db, 1000).replay_buffer.sample(64)
    with pytest.warns(UserWarning, match='actions that others wrote.*"scale_actions": True'):
        sac(db, 1000, evict_others=False).learn(1)


def test_scale_actions_keeps_the_environments_units_in_the_set_and_gives_the_algorithm_its_own(db, offline):
    recorded = offline.get(offline.ids())["action"]
    buffer = sac(db, 1000, scale_actions=True, evict_others=False).learn(30).replay_buffer
    stock = stock_collector("Pendulum-v1", algorithm=SAC).learn(30).replay_buffer
    scaled = np.concatenate([recorded / 2, stock.actions[:30, 0]])
    np.testing.assert_allclose(buffer._get_samples(np.arange(230)).actions, scaled, atol=1e-6)
    np.testing.assert_allclose(offline.get(offline.ids())["action"], 2 * scaled, atol=1e-6)
    assert set(buffer.sample(500).actions.ravel().tolist()) <= set(
        buffer._get_samples(np.arange(230))[1].ravel().tolist()
    )


def test_n_step_returns_take_the_algorithms_gamma(db):
    first = collector(db, {"n_steps": 3}, gamma=0.5).learn(5).replay_buffer._get_samples(np.arange(1))
    assert (first.rewards.item(), first.discounts.item()) == (1.75, 0.125)


def test_a_gamma_of_the_buffers_own_is_kept_and_warned_of(db):
    with pytest.warns(UserWarning, match=r"gamma=0\.99, but the algorithm has gamma=0\.5"):
        model = collector(db, {"n_steps": 3, "gamma": 0.99}, gamma=0.5)
    assert model.learn(5).replay_buffer._get_samples(np.arange(1)).rewards.item() == pytest.approx(2.9701)


def test_cleanrls_loop_passes_gymnasiums_dict_of_infos(db):
    envs = gymnasium.make_vec("CartPole-v1", 2, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    arguments = (200, envs.single_observation_space, envs.single_action_space, "cpu", 2)
    stock = buffers.ReplayBuffer(*arguments, handle_timeout_termination=False)
    ours = ReplayBuffer(*arguments, handle_timeout_termination=False, path=db)
    obs, _ = envs.reset(seed=0)
    for _ in range(40):
        next_obs, rewards, terminated, _, infos = envs.step(actions := np.array([0, 1]))
        for buffer in (stock, ours):
            buffer.add(obs, next_obs, actions, rewards, terminated, infos)
        obs = next_obs
    np.random.seed(0)
    expected = stock._get_samples(np.arange(40))
    np.random.seed(0)
    assert all(map(torch.equal, ours._get_samples(np.arange(40))[:5], expected[:5])) and expected.dones.any()


def test_stacked_frames_under_vec_normalize_are_the_stock_buffers(db):
    def env():
        return VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 1, seed=0), 4))

    stock = stock_collector(env()).learn(100).replay_buffer._get_samples(np.arange(100))
    ours = collector(db, {"frame_stack": 4}, env()).learn(100).replay_buffer._get_samples(np.arange(100))
    assert torch.equal(ours.observations, stock.observations) and stock.dones.sum() > 1
    assert torch.equal(ours.next_observations[:, -4:], stock.next_observations[:, -4:])
    torch.testing.assert_close(ours.next_observations, stock.next_observations)
    assert db["replay"].fields["obs"].shape == (4,)
