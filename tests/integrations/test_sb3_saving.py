"""Saving and loading never costs another run its transitions, and says where the model writes."""

import gc
import pickle
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import SimpleMultiObsEnv
from stable_baselines3.common.save_util import load_from_pkl

import replaydb
from integrations.sb3_models import collector, rows_of, stock_collector
from replaydb.sb3 import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.slow
def test_loading_another_runs_buffer_copies_it_and_leaves_it_whole(db, path, tmp_path):
    first = collector(db, buffer_size=300).learn(300)
    first.save_replay_buffer(tmp_path / "A.pkl")
    ids, rows = db["replay"].ids(), rows_of(first.replay_buffer)

    second = collector(path, buffer_size=300, seed=1)
    with pytest.warns(UserWarning, match=f"now writes to 'replay' in {path}.* 300 steps"):
        second.load_replay_buffer(tmp_path / "A.pkl")
    assert rows_of(second.replay_buffer) == rows
    second.learn(300)
    assert not set(rows_of(second.replay_buffer)) & set(rows)
    second.replay_buffer.close()
    assert db["replay"].ids().tolist() == ids.tolist() and rows_of(first.replay_buffer) == rows


def test_a_model_with_a_stock_buffer_is_told_that_it_now_writes_to_the_saved_ones_file(db, store_path, tmp_path):
    collector(db).learn(10).save_replay_buffer(tmp_path / "A.pkl")
    model = stock_collector()
    with pytest.warns(UserWarning, match=f"now writes to 'replay' in {store_path}"):
        model.load_replay_buffer(tmp_path / "A.pkl")
    assert model.learn(5).replay_buffer.size() == len(db["replay"]) == 15


@pytest.mark.parametrize("name", ["replay", "branch"])
def test_a_snapshot_gives_the_checkpoints_own_rows_as_the_stock_buffer_does(db, tmp_path, name):
    for model, folder in ((collector(db, {"snapshot": True}, buffer_size=300), "ours"), (stock_collector(), "stock")):
        model.learn(400, callback=CheckpointCallback(100, tmp_path / folder, "m", save_replay_buffer=True))
    latest = db["replay"].ids().tolist()
    expected = rows_of(load_from_pkl(tmp_path / "stock/m_replay_buffer_100_steps.pkl"))

    options = {"replay_buffer_kwargs": {"path": db, "name": name}}
    model = DQN.load(tmp_path / "ours/m_100_steps", gymnasium.make("CartPole-v1"), **options)
    written = {"replay": "replay_restored_1", "branch": "branch"}[name]
    with pytest.warns(UserWarning, match=f"now writes to '{written}'.* the snapshot: 99 steps"):
        model.load_replay_buffer(tmp_path / "ours/m_replay_buffer_100_steps.pkl")
    assert rows_of(model.replay_buffer) == expected

    model.learn(10, reset_num_timesteps=False).save(tmp_path / "later")
    assert DQN.load(tmp_path / "later").replay_buffer.size() == 109
    assert db["replay"].ids().tolist() == latest


def test_a_snapshot_that_is_still_current_is_not_copied(db, tmp_path):
    model = collector(db, {"snapshot": True}).learn(20)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(5).replay_buffer.size() == 25 and list(db) == ["replay"]


def test_a_snapshot_needs_no_file(db, path, tmp_path):
    def build(where):
        return collector(where, {"snapshot": True}, SimpleMultiObsEnv(), "MultiInputPolicy")

    model = build(path).learn(20)
    model.save_replay_buffer(tmp_path / "buffer")
    rows = rows_of(model.replay_buffer)
    model.replay_buffer.close()
    path.unlink()
    with pytest.warns(UserWarning, match="the snapshot: 20 steps"):
        (model := build(db)).load_replay_buffer(tmp_path / "buffer")
    assert rows_of(model.replay_buffer) == rows and not path.exists()


def test_a_checkpoint_without_a_snapshot_says_that_the_run_has_moved_on(db, tmp_path):
    model = collector(db).learn(10)
    model.save_replay_buffer(tmp_path / "buffer")
    model.learn(7)
    with pytest.warns(UserWarning, match='7 steps since.*"snapshot": True'):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 17


@pytest.mark.parametrize("name", ["replay", "other"])
def test_a_buffer_of_one_environment_loads_into_a_model_of_two(db, tmp_path, name, recwarn):
    collector(db, buffer_size=50).learn(30).save_replay_buffer(tmp_path / "buffer")
    model = collector(db, {"name": name}, make_vec_env("CartPole-v1", 2), buffer_size=50)
    model.load_replay_buffer(tmp_path / "buffer")
    assert len(model.learn(10).replay_buffer.episodes) == 40
    assert len(model.learn(40).replay_buffer.episodes) == 50
    assert model.replay_buffer.sample(3).observations.shape == (3, 4)


def test_a_buffer_of_other_spaces_is_refused_and_the_model_keeps_its_own(db, tmp_path):
    collector(db).learn(5).save_replay_buffer(tmp_path / "buffer")
    model = collector(db, {"name": "swing"}, "Pendulum-v1", algorithm=SAC).learn(3)
    with pytest.raises(replaydb.InvalidInput, match=r"observation_space has shape \(3,\)"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(3).replay_buffer.size() == 6


def test_a_fresh_model_on_an_old_path_is_told_what_it_inherits(db):
    collector(db).learn(12)
    with pytest.warns(UserWarning, match="starts with the 12 steps"):
        collector(db).learn(1)
    assert collector(db, {"resume": True}).learn(1).replay_buffer.size() == 14


@pytest.mark.slow
def test_a_model_loaded_from_another_folder_is_told_that_its_buffer_is_not_there(tmp_path, template, monkeypatch):
    for folder in ("here", "there"):
        (tmp_path / folder).mkdir()
        shutil.copy(template, tmp_path / folder / "run.duckdb")
    monkeypatch.chdir(tmp_path / "here")
    (model := collector("run.duckdb").learn(9)).save(tmp_path / "model")
    model.replay_buffer.close()
    monkeypatch.chdir(tmp_path / "there")
    buffer = DQN.load(tmp_path / "model").replay_buffer
    with pytest.warns(UserWarning, match="trained for 9 steps, but there is no 'replay' in .*there"):
        assert buffer.size() == 0
    buffer.close()


def test_loading_a_stock_buffers_pickle_says_that_nothing_more_is_stored(db, tmp_path):
    stock_collector().learn(5).save_replay_buffer(tmp_path / "stock")
    fresh, trained = collector(db), collector(db).learn(5)
    with pytest.warns(UserWarning, match="nothing more is written.*copy_from"):
        fresh.load_replay_buffer(tmp_path / "stock")
    with pytest.warns(UserWarning, match="nothing more is written.*copy_from"):
        trained.load_replay_buffer(tmp_path / "stock")
        gc.collect()  # the callback of `learn` holds the old buffer in a cycle


@pytest.mark.parametrize("steps", [40, 130])
@pytest.mark.parametrize("n_envs", [1, 2])
def test_a_stock_buffer_is_copied_in_oldest_first(db, steps, n_envs):
    env = make_vec_env("CartPole-v1", n_envs, env_kwargs={"max_episode_steps": 15})
    stock = stock_collector(env, buffer_size=100).learn(steps).replay_buffer
    ours = collector(db).replay_buffer
    assert ours.copy_from(stock) == min(steps, 100)
    held = ours.episodes.get(ours.episodes.ids())
    order = (np.arange(stock.size()) + stock.pos * stock.full) % stock.buffer_size
    for name, column in (("obs", stock.observations), ("next_obs", stock.next_observations)):
        np.testing.assert_array_equal(held[name], column[order].reshape(-1, 4))
    assert held["truncated"].tolist() == stock.timeouts[order].ravel().tolist() and held["truncated"].any()
    assert (held["terminated"] | held["truncated"]).tolist() == stock.dones[order].ravel().tolist()


def test_a_stock_buffer_that_shares_its_observations_is_copied_without_the_overwritten_step(db):
    options = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    stock = stock_collector(buffer_size=20, **options).learn(33).replay_buffer
    ours = collector(db).replay_buffer
    assert ours.copy_from(stock) == 19
    expected = stock._get_samples((np.arange(1, 20) + stock.pos) % 20)
    assert all(map(torch.equal, ours._get_samples(np.arange(19))[:5], expected[:5]))


def test_copy_from_takes_one_of_ours_and_names_mistakes(db):
    source, target = collector(db).learn(30).replay_buffer, collector(db, {"name": "copy"}).replay_buffer
    assert target.copy_from(source) == 30 and rows_of(target) == rows_of(source)
    with pytest.raises(replaydb.InvalidInput, match="nothing to copy"):
        source.copy_from(pickle.loads(pickle.dumps(source)))
    with pytest.raises(replaydb.InvalidType, match="load_from_pkl"):
        target.copy_from("buffer.pkl")
    assert isinstance(target, ReplayBuffer) and target.size() == 30
