"""Models and buffers that releases 0.1.0 and 0.2.0 saved still load, sample and learn."""

import pytest

pytest.importorskip("stable_baselines3")

import gymnasium
import numpy as np
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.save_util import load_from_pkl

import replaydb
from frozen import sb3_actions, sb3_saves
from replaydb.sb3 import ReplayBuffer

STEPS = sb3_actions.STEPS


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", sb3_saves.KINDS)
def test_a_saved_model_and_its_saved_buffer_carry_on(kind, tmp_path, monkeypatch):
    sb3_saves.unpack_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    first_obs, _ = gymnasium.make("CartPole-v1").reset(seed=0)

    model = DQN.load(kind, gymnasium.make("CartPole-v1"), learning_starts=0)
    assert model.replay_buffer.size() == sb3_saves.STEPS
    model.load_replay_buffer(kind)
    episodes = model.replay_buffer.episodes
    assert episodes.get(episodes.ids()[:1])["obs"].tolist() == [first_obs.tolist()]

    model.learn(25, reset_num_timesteps=False).save_replay_buffer("again")
    again = load_from_pkl("again")
    assert (again.size(), again.pos, again.episodes.name) == (50, 5, kind)
    assert again.sample(4).rewards.tolist() == [[1]] * 4 and again.store.check() == []
    for buffer in (again, model.replay_buffer):
        buffer.store.close()


@pytest.fixture(params=sb3_actions.RUNS)
def runs(request, tmp_path, monkeypatch):
    """Each run's name, bounds and actions as its algorithm had them. The folder is the current one."""
    sb3_saves.unpack_to(tmp_path, sb3_actions.archive_of(request.param))
    monkeypatch.chdir(tmp_path)
    with np.load("actions.npz") as actions:
        return [(name, low, high, actions[name]) for name, (low, high, _) in sb3_actions.RUNS[request.param].items()]


def assert_holds(buffer, name, low, high, actions, more=0):
    recorded = np.full((sb3_actions.RECORDED * (name == "mixed"), 1), 0.4)
    expected, ids = np.concatenate([recorded, actions]), buffer.episodes.ids()
    assert len(ids) == len(expected) + more
    np.testing.assert_allclose(buffer._get_samples(np.arange(len(expected))).actions, expected, atol=1e-6)
    stored = buffer.episodes.get(ids[: len(expected)])["action"]
    np.testing.assert_allclose(stored, low + (expected + 1) / 2 * (high - low), atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_continuous_actions_train_as_they_did_and_move_to_the_environments_units_once(runs):
    with replaydb.open(sb3_actions.STORE) as db:
        db.backup("before.duckdb")
        for name, low, high, actions in runs:
            for _ in range(2):
                model = SAC.load(name, sb3_actions.pendulum(low, high))
                assert_holds(model.replay_buffer, name, low, high, actions)
            db.restore("before.duckdb", names=[name])
            model = SAC.load(name, sb3_actions.pendulum(low, high))
            model.load_replay_buffer(name)
            model.learn(5, reset_num_timesteps=False).save("again")
            assert_holds(SAC.load("again").replay_buffer, name, low, high, actions, more=5)
        assert db.check() == []


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_new_model_takes_an_old_saved_buffer_or_resumes_an_old_set(runs):
    def new_model(low, high, **buffer):
        options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"path": db, **buffer}}
        return SAC("MlpPolicy", sb3_actions.pendulum(low, high), policy_kwargs={"net_arch": []}, **options)

    with replaydb.open(sb3_actions.STORE) as db:
        for name, low, high, actions in runs:
            alone = load_from_pkl(name)._get_samples(np.arange(STEPS)).actions
            np.testing.assert_allclose(alone[-1], actions[-1 - sb3_actions.RECORDED * (name == "mixed")], atol=1e-6)
            (model := new_model(low, high, name=f"{name}_copy")).load_replay_buffer(name)
            assert_holds(model.replay_buffer, name, low, high, actions)
            assert_holds(new_model(low, high, name=name, resume=True).replay_buffer, name, low, high, actions)


@pytest.mark.slow
def test_an_old_model_finds_its_file_from_another_folder_and_evicts_its_own_old_steps(runs, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    buffer = SAC.load("../wide", sb3_actions.pendulum(-2, 2)).learn(25, reset_num_timesteps=False).replay_buffer
    assert (len(buffer.episodes), buffer.episodes.stats().evicted) == (50, 5) and not list(elsewhere.iterdir())
    assert buffer.n_steps == load_from_pkl("../wide").n_steps
    buffer.close()


@pytest.mark.slow
def test_an_old_buffer_that_only_points_to_its_set_still_loads_once_the_run_has_moved_on(tmp_path, monkeypatch):
    sb3_saves.unpack_to(tmp_path, sb3_actions.archive_of("0.2"))
    monkeypatch.chdir(tmp_path)
    model = SAC.load("wide", sb3_actions.pendulum(-2, 2)).learn(5)
    with pytest.warns(UserWarning, match="what the set holds now"):
        model.load_replay_buffer("wide")
    assert model.replay_buffer.size() == STEPS + 5
    model.replay_buffer.close()


@pytest.mark.slow
@pytest.mark.parametrize("converted", [False, True])
def test_a_merge_keeps_the_units_of_old_and_new_episodes(tmp_path, monkeypatch, converted):
    sb3_saves.unpack_to(tmp_path, sb3_actions.archive_of("0.1"))
    monkeypatch.chdir(tmp_path)
    env = sb3_actions.pendulum(0, 0.4)  # whose actions could be scaled ones
    with replaydb.open("new.duckdb") as db:
        obs, actions, rewards = np.zeros((2, 3), "f4"), np.float32([[0.3]]), np.float32([1])
        db.episodes("narrow", capacity=50).add_episode(obs, actions, rewards, stream="env-0")
    if converted:
        (buffer := SAC.load("narrow", env).replay_buffer).size()
        buffer.close()
    replaydb.merge("all.duckdb", ["new.duckdb", "run.duckdb"][:: 1 if converted else -1])
    buffer = SAC.load("narrow", env, replay_buffer_kwargs={"path": "all.duckdb", "name": "narrow"}).replay_buffer
    with np.load("actions.npz") as old:
        expected = np.sort([*old["narrow"].ravel(), 0.5])
    np.testing.assert_allclose(np.sort(buffer._get_samples(np.arange(STEPS + 1)).actions.ravel()), expected, atol=1e-6)
    buffer.close()
