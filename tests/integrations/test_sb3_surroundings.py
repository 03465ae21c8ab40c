"""The adapter among other writers' data, other training loops and Stable-Baselines3's own wrappers."""

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import replaydb
from integrations.sb3_models import collector, stock_collector
from replaydb.gym import RecordEpisodes, RecordVectorEpisodes
from replaydb.sb3 import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:`n_steps=")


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
    return collector(db, {"resume": True, **buffer}, "Pendulum-v1", algorithm=SAC, buffer_size=buffer_size)


def own_and_others(episodes, others):
    ids = episodes.ids()
    return len(ids) - np.isin(others, ids).sum(), np.isin(others, ids).sum()


@pytest.mark.parametrize("limit", [{}, {"capacity": 230}, {"budget": 18_000}])
def test_a_buffer_makes_room_among_its_own_steps_and_keeps_those_of_others(db, offline, limit):
    recorded, model = offline.ids(), sac(db, 1000 if limit else 40)
    db.episodes("replay", **limit)
    for _ in range(6):
        own, others = own_and_others(model.learn(25, reset_num_timesteps=False).replay_buffer.episodes, recorded)
        assert 10 <= own <= (1000 if "budget" in limit else 40) and others == 200
    assert own < 150 and offline.get(offline.ids()[-1:])["next_obs"].tolist() == model._last_obs.tolist()


def test_others_steps_go_only_when_that_is_asked_for(db, offline):
    db.episodes("replay", capacity=200)
    with pytest.raises(replaydb.InvalidInput, match=r'200 steps that others wrote.*"evict_others": True'):
        sac(db, 20).learn(1)
    with pytest.raises(replaydb.InvalidInput, match='"shrink": True'):
        sac(db, 20, evict_others=True).learn(1)
    assert len(offline) == 200
    sac(db, 205, evict_others=True).learn(10)
    assert (len(offline), offline.stats().evicted) == (205, 5)


def test_steps_that_a_recorder_adds_later_are_kept_too_even_through_a_save(db, tmp_path):
    model = sac(db, 40).learn(50)
    before, envs = db["replay"].ids(), RecordVectorEpisodes(gymnasium.make_vec("Pendulum-v1", 1), db["replay"])
    envs.reset(seed=0)
    for _ in range(5):
        envs.step(np.float32([[0.8]]))
    recorded = np.setdiff1d(db["replay"].ids(), before)
    model.learn(60).save_replay_buffer(tmp_path / "buffer")
    own, others = own_and_others(db["replay"], recorded)
    assert own <= 40 and others == 5
    model.learn(1).load_replay_buffer(tmp_path / "buffer")
    buffer = model.learn(60).replay_buffer
    assert (buffer.episodes.get(buffer.episodes.ids())["action"] == np.float32(0.8)).sum() == 5
    assert 0.4 in buffer.sample(500).actions.numpy()


@pytest.mark.parametrize(("size", "limit"), [(10, {}), (300, {"budget": 1000})])
def test_a_limit_below_what_is_held_needs_shrink(db, size, limit):
    collector(db).learn(30)
    with pytest.raises(replaydb.InvalidInput, match=r'holds 30 steps.*"shrink": True'):
        collector(db, {"resume": True, **limit}, buffer_size=size).learn(1)
    assert len(db["replay"]) == 30 and db["replay"].stats().capacity == 300
    collector(db, {"resume": True, "shrink": True, **limit}, buffer_size=size).learn(1)
    assert 0 < len(db["replay"]) < 15


def test_more_environments_may_round_the_capacity_down(db):
    collector(db, buffer_size=20).learn(20)
    collector(db, {"resume": True}, make_vec_env("CartPole-v1", 3), buffer_size=20).learn(3)
    assert len(db["replay"]) == 18


def test_the_set_has_the_environments_units_and_the_algorithm_its_own(db, offline):
    recorded = offline.get(offline.ids())["action"]
    buffer = sac(db, 1000).learn(30).replay_buffer
    stock = stock_collector("Pendulum-v1", algorithm=SAC).learn(30).replay_buffer
    scaled = np.concatenate([recorded / 2, stock.actions[:30, 0]])
    np.testing.assert_array_equal(buffer._get_samples(np.arange(230)).actions, scaled)
    np.testing.assert_array_equal(offline.get(offline.ids())["action"], 2 * scaled)
    assert set(buffer.sample(500).actions.ravel().tolist()) <= set(scaled.ravel().tolist())


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("n_envs", [1, 2])
def test_the_set_holds_what_the_environment_took(db, n_envs, by_hand):
    def make():
        env = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32([3]), np.float32([10]))
        return gymnasium.wrappers.TransformAction(env, lambda a: taken.append(a.copy()) or a, env.action_space)

    taken, envs = [], make_vec_env(make, n_envs)
    model = stock_collector(envs, algorithm=SAC) if by_hand else collector(db, {}, envs, algorithm=SAC)
    if by_hand:
        model.replay_buffer = ReplayBuffer(100, envs.observation_space, envs.action_space, "cpu", n_envs, path=db)
    buffer = model.learn(10).replay_buffer
    np.testing.assert_allclose(buffer.episodes.get(buffer.episodes.ids())["action"], taken, rtol=1e-6)
    assert buffer.sample(20).actions.abs().max() <= 1


def test_a_loop_of_ones_own_has_the_environments_units_throughout(db):
    env = gymnasium.make("Pendulum-v1")
    buffer = ReplayBuffer(9, env.observation_space, env.action_space, "cpu", path=db)
    buffer.add(np.zeros((1, 3)), np.ones((1, 3)), [[1.5]], [0], [False], [{}])
    assert buffer.sample(1).actions.item() == db["replay"].sample(1)["action"].item() == 1.5


@pytest.mark.parametrize(("buffer", "options"), [({"n_steps": 3}, {}), ({}, {"n_steps": 3})])
def test_n_step_returns_follow_the_algorithm_and_its_save(db, tmp_path, buffer, options):
    def first(model):
        sample = model.replay_buffer._get_samples(np.arange(1))
        model.replay_buffer.close()
        return sample.rewards.item(), sample.discounts.item()

    (model := collector(db, buffer, gamma=0.5, **options).learn(5)).save(tmp_path / "model")
    assert first(model) == first(DQN.load(tmp_path / "model")) == (1.75, 0.125)
    assert first(DQN.load(tmp_path / "model", n_steps=2, gamma=0.25)) == (1.25, 0.0625)


@pytest.mark.parametrize("buffer", [{"gamma": 0.9}, {"n_steps": 2}, {"scale_actions": True}, {"resmue": True}])
def test_an_option_that_is_unknown_or_contradicts_the_algorithm_is_refused(db, buffer):
    with pytest.raises(replaydb.InvalidInput, match=next(iter(buffer))):
        collector(db, buffer, n_steps=3)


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
