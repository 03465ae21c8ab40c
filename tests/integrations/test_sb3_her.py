"""Hindsight replay, with Stable-Baselines3's own HerReplayBuffer as the reference."""

import pickle

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import replaydb
from frequencies import follows
from integrations.sb3_models import stock_collector
from replaydb.sb3 import HerReplayBuffer

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The last trajectory")

torch.set_num_threads(1)

KEYS = ("achieved_goal", "desired_goal", "observation")
STEPS = 24  # of two walks, which leaves an episode open


class Walk(gymnasium.Env):
    """No two steps achieve the same goal. Episodes differ in length, and in whether they terminate or time out."""

    observation_space = spaces.Dict({key: spaces.Box(-np.inf, np.inf, (1,)) for key in KEYS})

    def __init__(self, start):
        self.place, self.episodes = start, start // 100
        self.action_space = spaces.Discrete(3)

    def observe(self):
        return dict(zip(KEYS, np.float32([[self.place], [-self.episodes], [self.left]]), strict=True))

    def reset(self, *, seed=None, options=None):
        self.place, self.episodes = self.place + 1, self.episodes + 1
        self.left = 1 + self.episodes * 3 % 5
        return self.observe(), {}

    def step(self, action):
        self.place, self.left = self.place + 1, self.left - 1
        info = {"costs": {"toll": np.float32([self.place, 0.5])}} if self.place % 3 else {}
        ended, odd = self.left == 0, self.episodes % 2 == 1
        return self.observe(), 0.25, ended and odd, ended and not odd, info

    def compute_reward(self, achieved, desired, infos):
        tolls = [info["costs"]["toll"].sum() if "costs" in info else 0 for info in infos]
        return (1000 * desired - achieved)[:, 0] + tolls


def walks(count=2):
    return DummyVecEnv([lambda start=100 * number: Walk(start) for number in range(count)])


def model_of(kind, env, buffer, **options):
    return stock_collector(env, "MultiInputPolicy", replay_buffer_class=kind, replay_buffer_kwargs=buffer, **options)


def stock(env=None, **buffer):
    return model_of(stable_baselines3.HerReplayBuffer, env or walks(), buffer)


def ours(db, env=None, **buffer):
    return model_of(HerReplayBuffer, env or walks(), {"path": db, **buffer})


def tensors(samples):
    observations = [part[key] for part in (samples.observations, samples.next_observations) for key in KEYS]
    return [*observations, samples.actions, samples.dones, samples.rewards]


def draw(model, n):
    np.random.seed(0)
    return torch.cat(tensors(model.replay_buffer.sample(n, model.get_vec_normalize_env())), dim=1).numpy()


def same_distribution(model, reference):
    """Over whole transitions, so a wrong value anywhere counts. The reference's far larger sample is the truth."""
    found, expected = draw(model, 1500), draw(reference, 15_000)
    numbers = {}
    kinds = [numbers.setdefault(row.tobytes(), len(numbers)) for row in (*found, *expected)]
    return follows(kinds[: len(found)], np.bincount(kinds[len(found) :]))


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_goals_and_rewards_are_distributed_as_the_stock_buffers(db, strategy):
    model = ours(db, goal_selection_strategy=strategy).learn(STEPS)
    assert db.sql("SELECT * FROM meta.episodes WHERE status = 'open'").num_rows  # which neither may draw from
    for other in ("future", "final", "episode"):
        assert same_distribution(model, stock(goal_selection_strategy=other).learn(STEPS)) == (other == strategy)


@pytest.mark.parametrize(
    "buffer", [{"n_sampled_goal": 1}, {"n_sampled_goal": 0}, {"handle_timeout_termination": False}]
)
def test_options_mean_what_they_mean_to_the_stock_buffer(db, buffer):
    model = ours(db, **buffer).learn(STEPS)
    assert not same_distribution(model, stock().learn(STEPS))
    assert same_distribution(model, stock(**buffer).learn(STEPS))


def test_infos_reach_compute_reward_with_the_keys_of_their_own_step(db):
    model = ours(db, copy_info_dict=True).learn(STEPS)
    assert same_distribution(model, stock(copy_info_dict=True).learn(STEPS))
    assert not same_distribution(model, stock().learn(STEPS))
    assert db.sql("SELECT max(info.costs.toll[2]) AS toll FROM replay")["toll"].to_pylist() == [0.5]


def test_under_vec_normalize_new_rewards_come_from_raw_goals(db):
    def env():
        return VecNormalize(walks(), clip_reward=1e9)

    assert same_distribution(ours(db, env()).learn(STEPS), stock(env()).learn(STEPS))


@pytest.mark.parametrize("size", [1, 5, 7, 100])
def test_the_same_rows_of_a_batch_are_relabelled(db, size):
    found, expected = (draw(model.learn(STEPS), size)[:, 1] >= 0 for model in (ours(db), stock()))
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("kind", [None, "continuous", "discrete_obs_space", "image_obs_space"])
def test_each_kind_of_bit_flipping_gives_the_stock_buffers_dtypes_and_shapes(db, kind):
    def sampled(buffer_class, buffer):
        env = make_vec_env(lambda: BitFlippingEnv(3, **{kind: True} if kind else {}), 2)
        options = {"algorithm": SAC, "learning_starts": 16} if kind == "continuous" else {}
        samples = model_of(buffer_class, env, buffer, **options).learn(20).replay_buffer.sample(50)
        reached = samples.next_observations["achieved_goal"] == samples.observations["desired_goal"]
        assert (samples.rewards[:, 0] == 0).tolist() == reached.flatten(1).all(dim=1).tolist()
        return [(tensor.dtype, tensor.shape) for tensor in tensors(samples)]

    assert sampled(HerReplayBuffer, {"path": db, "copy_info_dict": True}) == sampled(
        stable_baselines3.HerReplayBuffer, {}
    )


def test_a_saved_buffer_loads_with_its_open_episodes_ended_as_the_stock_buffer_does(db, tmp_path):
    models = [ours(db, copy_info_dict=True), stock(copy_info_dict=True)]
    for model, name in zip(models, ("ours", "stock"), strict=True):
        model.learn(STEPS).save_replay_buffer(tmp_path / name)
        model.learn(10, reset_num_timesteps=False)
    models[0].load_replay_buffer(tmp_path / "ours")
    models[1].load_replay_buffer(tmp_path / "stock")
    assert same_distribution(*models)


def test_a_loaded_model_finds_its_transitions_and_takes_the_new_environment(db, tmp_path):
    (model := ours(db).learn(STEPS)).save(tmp_path / "model")
    model.replay_buffer.close()
    (reference := stock().learn(STEPS)).replay_buffer.truncate_last_trajectory()
    assert same_distribution(DQN.load(tmp_path / "model", walks()), reference)


def test_a_stock_buffer_is_copied_in_with_its_infos(db):
    model, reference = ours(db, copy_info_dict=True), stock(copy_info_dict=True).learn(STEPS)
    assert model.replay_buffer.copy_from(reference.replay_buffer) == STEPS
    reference.replay_buffer.truncate_last_trajectory()
    assert same_distribution(model, reference)


def test_a_stock_buffers_pickle_is_loaded_with_its_infos(db, tmp_path):
    model, reference = ours(db, copy_info_dict=True), stock(copy_info_dict=True).learn(STEPS)
    reference.save_replay_buffer(tmp_path / "stock")
    for loader in (model, reference):
        loader.load_replay_buffer(tmp_path / "stock")
    assert same_distribution(model, reference) and len(db["replay"]) == STEPS


def test_no_goal_is_taken_from_an_evicted_step(db):
    model = model_of(HerReplayBuffer, walks(1), {"path": db, "goal_selection_strategy": "episode"}, buffer_size=7)
    held = model.learn(20).replay_buffer.episodes.get(db["replay"].ids())["next_obs"]["achieved_goal"]
    model.replay_buffer.truncate_last_trajectory()
    assert set(draw(model, 500)[100:, 1]) == set(held[:, 0]) and len(held) == 7


def test_mistakes_are_named(db):
    with pytest.raises(replaydb.InvalidInput, match="'achieved_goal' and 'desired_goal'"):
        stock_collector(replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs={"path": db})
    for buffer in ({"goal_selection_strategy": "last"}, {"n_sampled_goal": -1}, {"n_steps": 3}):
        with pytest.raises(replaydb.InvalidInput, match=next(iter(buffer))):
            ours(db, **buffer)
    with pytest.warns(UserWarning), pytest.raises(replaydb.InvalidInput, match="no n-step returns"):
        model_of(HerReplayBuffer, walks(), {"path": db}, n_steps=3)
    model = ours(db, walks(1)).learn(2)
    with pytest.raises(replaydb.Empty, match="learning_starts"):
        model.replay_buffer.sample(5)
    model.learn(5, reset_num_timesteps=False)
    with pytest.raises(replaydb.InvalidInput, match="set_env"):
        pickle.loads(pickle.dumps(model.replay_buffer)).sample(5)
    model.env.envs[0].compute_reward = lambda achieved, desired, infos: -np.linalg.norm(achieved - desired)
    with pytest.raises(replaydb.InvalidInput, match="must return 4 numbers"):
        model.replay_buffer.sample(5)
