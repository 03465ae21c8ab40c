"""The adapter inside Stable-Baselines3's own algorithms."""

import pickle
import tracemalloc

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import SimpleMultiObsEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import replaydb
from replaydb.gym import RecordEpisodes
from replaydb.sb3 import ReplayBuffer

torch.set_num_threads(1)


def build(algorithm, env, path, buffer=None, policy="MlpPolicy", **options):
    return algorithm(
        policy, env, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"path": path, **(buffer or {})},
        learning_starts=20, batch_size=8, train_freq=4, policy_kwargs={"net_arch": [8]}, seed=0, **options,
    )  # fmt: skip


def cartpole_buffer(path, size=100, **options):
    env = gymnasium.make("CartPole-v1")
    return ReplayBuffer(size, env.observation_space, env.action_space, path=path, **options)


@pytest.mark.parametrize("algorithm", [SAC, TD3])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_training_under_vec_normalize_stores_whole_raw_episodes(db, algorithm, n_steps):
    env = VecNormalize(make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 20}))
    build(algorithm, env, db, {"n_steps": n_steps}).learn(80)
    found = db.sql("SELECT status, length, return FROM meta.episodes").to_pydict()
    assert (found["status"], found["length"]) == (["truncated"] * 4, [20] * 4)
    returns = np.ravel(env.env_method("get_episode_rewards"))
    np.testing.assert_allclose(sorted(found["return"]), sorted(returns), rtol=1e-5)


def test_dqn_trains_on_dict_observations(db):
    model = build(DQN, SimpleMultiObsEnv(), db, policy="MultiInputPolicy").learn(40)
    assert model.replay_buffer.sample(3).observations["img"].shape == (3, 1, 64, 64)


def test_stacked_frames_are_stored_once_and_come_back_as_the_stock_buffer_has_them(db):
    def env():
        return VecFrameStack(DummyVecEnv([lambda: gymnasium.make("CartPole-v1")]), 4)

    options = {"learning_starts": 100, "buffer_size": 100, "seed": 0}
    stock = DQN("MlpPolicy", env(), **options).learn(60).replay_buffer
    buffer = {"path": db, "frame_stack": 4}
    ours = DQN("MlpPolicy", env(), replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=buffer, **options).learn(60)
    found, expected = (b._get_samples(np.arange(60))[:5] for b in (ours.replay_buffer, stock))
    assert all(map(torch.equal, found, expected)) and expected[3].any()
    assert db["replay"].fields["obs"].shape == (4,)


def test_a_seed_repeats_a_whole_run(db):
    first, second = (build(DQN, "CartPole-v1", db, {"name": name}).learn(100) for name in "ab")
    assert all(map(torch.equal, first.policy.parameters(), second.policy.parameters()))


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_save_and_load_carry_on_with_the_same_transitions(db, store_path, tmp_path):
    model = build(DQN, "CartPole-v1", store_path, optimize_memory_usage=True).learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    assert len(db["replay"]) == 40
    model.replay_buffer.close()

    smaller = DQN.load(tmp_path / "model", buffer_size=10).replay_buffer
    assert smaller.sample(2).rewards.tolist() == [[1], [1]] and len(db["replay"]) == 40  # only looking evicts nothing
    smaller.close()

    loaded = DQN.load(tmp_path / "model", gymnasium.make("CartPole-v1"))
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert loaded.replay_buffer.size() == 40
    assert loaded.learn(20).learn(20).replay_buffer.size() == 80
    loaded.replay_buffer.close()
    assert db.sql("SELECT sum(length) AS steps FROM meta.episodes WHERE status != 'open'")["steps"][0].as_py() == 80


def test_a_learner_samples_what_others_record(db):
    buffer = cartpole_buffer(db)
    assert buffer.size() == 0
    env = RecordEpisodes(gymnasium.make("CartPole-v1"), db.episodes("replay"))
    obs, _ = env.reset(seed=0)
    env.step(1)
    found = buffer.sample(1)
    assert (found.observations.tolist(), found.actions.tolist()) == ([obs.tolist()], [[1]])
    assert found.rewards.dtype == torch.float32


def test_nothing_is_allocated_or_opened_until_it_is_used(tmp_path):
    def peak(size):
        tracemalloc.start()
        try:
            ReplayBuffer(
                size, spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6), path=tmp_path / "run.duckdb"
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(10)
    assert peak(10**9) - small < 2**20 and not list(tmp_path.iterdir())


def test_a_saved_buffer_whose_file_is_gone_does_not_pass_for_empty(tmp_path):
    buffer = cartpole_buffer(path := tmp_path / "run.duckdb", snapshot=False)
    buffer.size()
    saved = pickle.dumps(buffer)
    buffer.close()
    path.unlink()
    with pytest.raises(replaydb.FileMissing, match="only points to its file"):
        pickle.loads(saved).size()


def test_mistakes_are_named_and_lose_nothing(db):
    with pytest.raises(replaydb.InvalidInput, match="replay_buffer_kwargs"):
        DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer)
    buffer = build(DQN, "CartPole-v1", db).learn(8).replay_buffer
    with pytest.raises(replaydb.InvalidInput, match=r"obs of shape \(4,\), but this environment's is \(3,\)"):
        build(SAC, "Pendulum-v1", db, buffer_size=1).learn(1)
    with pytest.raises(replaydb.InvalidInput, match="next_obs must have shape"):
        buffer.add(np.zeros((1, 4)), np.zeros((1, 5)), [0], [0], [False], [{}])
    with pytest.raises(replaydb.InvalidInput, match="reset"):
        buffer.pos = 0
    assert buffer.size() == 8
