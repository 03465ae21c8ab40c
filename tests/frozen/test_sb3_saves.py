"""Models and buffers that release 0.2.0 saved still load, sample and learn."""

import pytest

pytest.importorskip("stable_baselines3")

import gymnasium
from stable_baselines3 import DQN
from stable_baselines3.common.save_util import load_from_pkl

from frozen import sb3_saves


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
