"""A saved buffer holds its transitions, a saved model finds its own, and loading costs no run any."""

import io
import json
import os
import pickle
import shutil
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import SimpleMultiObsEnv
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.vec_env import VecNormalize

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
    second.load_replay_buffer(tmp_path / "A.pkl")
    assert rows_of(second.replay_buffer) == rows
    second.learn(300)
    assert not set(rows_of(second.replay_buffer)) & set(rows)
    second.replay_buffer.close()
    assert db["replay"].ids().tolist() == ids.tolist() and rows_of(first.replay_buffer) == rows


@pytest.mark.parametrize("snapshot", [True, False])
def test_a_model_with_a_stock_buffer_leaves_the_saved_ones_set_alone(db, tmp_path, snapshot):
    collector(db, {"snapshot": snapshot}, buffer_size=10).learn(10).save_replay_buffer(tmp_path / "A.pkl")
    ids, model = db["replay"].ids().tolist(), stock_collector()
    model.load_replay_buffer(tmp_path / "A.pkl")
    assert model.learn(5).replay_buffer.size() == 10 and db["replay"].ids().tolist() == ids
    model.replay_buffer.close()


@pytest.mark.parametrize("name", ["replay", "branch"])
def test_a_checkpoint_gives_its_own_rows_as_the_stock_buffer_does(db, tmp_path, name):
    for model, folder in ((collector(db, buffer_size=300), "ours"), (stock_collector(), "stock")):
        model.learn(400, callback=CheckpointCallback(100, tmp_path / folder, "m", save_replay_buffer=True))
    latest = db["replay"].ids().tolist()
    expected = rows_of(load_from_pkl(tmp_path / "stock/m_replay_buffer_100_steps.pkl"))

    options = {"replay_buffer_kwargs": {"path": db, "name": name}}
    model = DQN.load(tmp_path / "ours/m_100_steps", gymnasium.make("CartPole-v1"), **options)
    written = {"replay": "replay_restored_1", "branch": "branch"}[name]
    model.load_replay_buffer(tmp_path / "ours/m_replay_buffer_100_steps.pkl")
    assert rows_of(model.replay_buffer) == expected and model.replay_buffer.episodes.name == written

    model.learn(10, reset_num_timesteps=False).save(tmp_path / "later")
    assert DQN.load(tmp_path / "later").replay_buffer.size() == 109
    assert DQN.load(tmp_path / "later", **options).replay_buffer.size() == 109
    assert db["replay"].ids().tolist() == latest


def test_a_snapshot_that_is_still_current_is_not_copied(db, tmp_path):
    model = collector(db).learn(20)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(5).replay_buffer.size() == 25 and list(db) == ["replay"]


def test_a_snapshot_needs_no_file(db, path, tmp_path):
    def build(where):
        return collector(where, {}, SimpleMultiObsEnv(), "MultiInputPolicy")

    model = build(path).learn(20)
    model.save_replay_buffer(tmp_path / "buffer")
    rows = rows_of(model.replay_buffer)
    model.replay_buffer.close()
    path.unlink()
    (model := build(db)).load_replay_buffer(tmp_path / "buffer")
    assert rows_of(model.replay_buffer) == rows and not path.exists()


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_a_full_checkpoint_of_continuous_actions_under_vec_normalize_is_the_stock_buffers(db, tmp_path, algorithm):
    def loaded(build, folder):
        env = VecNormalize(make_vec_env("Pendulum-v1", seed=0, env_kwargs={"max_episode_steps": 9}))
        saving = CheckpointCallback(28, tmp_path / folder, "m", save_replay_buffer=True, save_vecnormalize=True)
        build(env, algorithm=algorithm, buffer_size=20).learn(50, callback=saving)
        model = algorithm.load(tmp_path / folder / "m_28_steps", env)
        model.load_replay_buffer(tmp_path / folder / "m_replay_buffer_28_steps.pkl")
        return model.replay_buffer

    ours, stock = loaded(lambda *a, **o: collector(db, {}, *a, **o), "ours"), loaded(stock_collector, "stock")
    assert (ours.pos, ours.full) == (stock.pos, stock.full) == (7, True)
    torch.testing.assert_close(*(buffer._get_samples(np.arange(20))[:5] for buffer in (ours, stock)))
    ours.close()


def test_saves_that_are_checkpoints_load_in_any_order(db, tmp_path):
    model, saved = collector(db, {"snapshot": False, "keep_saves": 3}, buffer_size=20), {}
    for name in "abcd":
        model.learn(8).save_replay_buffer(tmp_path / name)
        saved[name] = rows_of(model.replay_buffer), model.replay_buffer.pos
    assert (tmp_path / "d.pkl").stat().st_size < 10_000 and len(db.checkpoints()) == 3
    for name in "dbcd":
        model.learn(3).load_replay_buffer(tmp_path / name)
        assert (rows_of(model.replay_buffer), model.replay_buffer.pos) == saved[name] and list(db) == ["replay"]
    with pytest.raises(replaydb.NotFound, match="no longer has its checkpoint"):
        model.load_replay_buffer(tmp_path / "a")
    assert rows_of(model.replay_buffer) == saved["d"][0]


def test_a_checkpoint_is_copied_for_another_model_and_its_run_goes_on(db, store_path, tmp_path):
    model = collector(store_path, {"snapshot": False}).learn(10)
    model.save_replay_buffer(tmp_path / "buffer")
    rows = rows_of(model.replay_buffer)
    model.learn(3)
    others = [collector(tmp_path / "other.duckdb"), collector(store_path, {"resume": True}), stock_collector()]
    for other in others:
        other.load_replay_buffer(tmp_path / "buffer")
    for buffer in (*(other.replay_buffer for other in others), load_from_pkl(tmp_path / "buffer")):
        assert rows_of(buffer) == rows and len(db["replay"]) == 13
        buffer.close()
    model.replay_buffer.close()


def test_unpickling_touches_no_store_and_the_copy_is_its_own(db):
    model = collector(db).learn(10)
    saved, rows = pickle.dumps(model.replay_buffer), rows_of(model.replay_buffer)
    model.learn(5)
    copy = pickle.loads(saved)
    assert copy.size() == 10 and list(db) == ["replay"]
    assert rows_of(copy) == rows and len(db["replay"]) == 15
    copy.close()


def test_a_larger_save_loses_nothing_in_a_smaller_model(db, tmp_path):
    collector(db, buffer_size=50).learn(40).save_replay_buffer(tmp_path / "buffer")
    (model := collector(db, {"name": "small"}, buffer_size=10)).load_replay_buffer(tmp_path / "buffer")
    model.learn(2).save(tmp_path / "model")
    buffer = DQN.load(tmp_path / "model", gymnasium.make("CartPole-v1")).learn(2).replay_buffer
    assert buffer.size() == 44
    buffer.close()


def test_a_load_that_fails_halfway_leaves_no_part_of_the_save(db, tmp_path):
    stock = stock_collector().learn(20)
    stock.replay_buffer.rewards = stock.replay_buffer.rewards[:10]
    stock.save_replay_buffer(tmp_path / "cut")
    model = collector(db).learn(5)
    with pytest.raises(IndexError):
        model.load_replay_buffer(tmp_path / "cut")
    assert model.learn(1).replay_buffer.size() == 6 and list(db) == ["replay"]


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
    with pytest.raises(replaydb.InvalidInput, match=r"observation_space has shape \(4,\)"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(3).replay_buffer.size() == 6


def test_a_new_model_on_a_set_with_steps_needs_resume(db, tmp_path):
    early = collector(db)
    collector(db).learn(12)
    stock_collector().learn(3).save(tmp_path / "stock")
    moved = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"path": db}}
    for use in (lambda: early.learn(1), lambda: early.replay_buffer.sample(1)):
        with pytest.raises(replaydb.InvalidInput, match=r'holds 12 steps.*"resume": True'):
            use()
    with pytest.raises(replaydb.InvalidInput, match='"resume": True'):
        DQN.load(tmp_path / "stock", **moved).replay_buffer.sample(1)
    assert collector(db, {"resume": True}).learn(1).replay_buffer.size() == 13


@pytest.mark.slow
def test_a_model_finds_its_own_file_wherever_it_is_loaded_or_moved(tmp_path, template, monkeypatch):
    def found(source, **options):
        buffer = DQN.load(source, **options).replay_buffer
        size, folder = buffer.size(), os.path.relpath(buffer.store._connection.address.path.parent, tmp_path)
        buffer.close()
        return size, folder

    for folder, steps in (("here", 9), ("there", 4)):
        (tmp_path / folder / "saves").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / folder)
        shutil.copy(template, "run.duckdb")
        (model := collector("run.duckdb").learn(steps)).save("saves/model")
        model.replay_buffer.close()
    saved = tmp_path / "here/saves/model.zip"
    shutil.copytree(tmp_path / "here", tmp_path / "copy")
    shutil.copy(saved, "saves/stray.zip")  # beside another run's file
    assert found(saved) == found("saves/stray") == found(io.BytesIO(saved.read_bytes())) == (9, "here")
    assert found(tmp_path / "copy/saves/model") == (9, "copy")

    shutil.rmtree(tmp_path / "here")
    assert DQN.load("saves/stray").predict(np.zeros(4))[0] in (0, 1)
    with pytest.raises(replaydb.FileMissing, match=r"another run's.*replay_buffer_kwargs"):
        found("saves/stray")
    assert found("saves/stray", replay_buffer_kwargs={"path": "../copy/run.duckdb"}) == (9, "copy")


@pytest.mark.slow
def test_a_checkpoint_carries_on_where_its_file_never_was(tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    monkeypatch.chdir(tmp_path / "first")
    (model := collector("run.duckdb").learn(9)).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.replay_buffer.close()
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("first")
    (model := DQN.load("model", gymnasium.make("CartPole-v1"))).load_replay_buffer("buffer")
    assert model.learn(1).replay_buffer.size() == 10 and (tmp_path / "run.duckdb").exists()
    model.replay_buffer.close()


def test_saves_name_no_private_class_and_keep_no_leave_to_shrink(db, tmp_path):
    (model := collector(db, {"shrink": True}).learn(9)).save(tmp_path / "model")
    data = zipfile.ZipFile(tmp_path / "model.zip").read("data")
    assert json.loads(data)["replay_buffer_kwargs"].keys() == {"path"}
    for saved in (data, pickle.dumps(model.replay_buffer)):
        assert b"replaydb._" not in saved and b"sb3._" not in saved


@pytest.mark.parametrize(
    "task", [("CartPole-v1", "MlpPolicy", DQN), ("Pendulum-v1", "MlpPolicy", SAC), (None, "MultiInputPolicy", DQN)]
)
@pytest.mark.parametrize("before", [0, 5])
def test_a_stock_buffers_pickle_is_loaded_into_the_store(db, tmp_path, task, before):
    task = (task[0] or SimpleMultiObsEnv(), *task[1:])
    (stock := stock_collector(*task).learn(20)).save_replay_buffer(tmp_path / "stock")
    (model := collector(db, {}, *task, seed=1).learn(before)).load_replay_buffer(tmp_path / "stock")
    assert rows_of(model.replay_buffer) == rows_of(stock.replay_buffer)
    model.learn(3)
    assert [stats.rows for stats in db.stats()] == [5] * bool(before) + [23]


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
        source.copy_from(collector(db).replay_buffer)
    with pytest.raises(replaydb.InvalidType, match="load_from_pkl"):
        target.copy_from("buffer.pkl")
    assert isinstance(target, ReplayBuffer) and target.size() == 30
