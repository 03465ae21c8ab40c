"""The integrations that lean on locks, state and SQL, on every kind of connection."""

import numpy as np
import pytest

import replaydb

gymnasium = pytest.importorskip("gymnasium")

from replaydb.gym import MemoryBounded, RecordEpisodes  # noqa: E402


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_two_memory_bounded_environments_have_a_buffer_each(db):
    first, second = (MemoryBounded(gymnasium.make("CartPole-v1"), db, "1MB") for _ in range(2))
    with first, second:
        first.reset()
        first.step(0)
        second.reset()
        assert (len(first.memory), len(second.memory)) == (1, 0)
        with pytest.raises(replaydb.Busy):
            MemoryBounded(gymnasium.make("CartPole-v1"), db, "1MB", name="memory")


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_a_model_keeps_recorded_steps_through_a_checkpoint(db, tmp_path):
    algorithms = pytest.importorskip("stable_baselines3")
    from integrations.sb3_models import collector

    with RecordEpisodes(gymnasium.make("Pendulum-v1"), db.episodes("replay")) as env:
        env.reset()
        env.step(np.float32([0.8]))
    model = collector(db, {"resume": True}, "Pendulum-v1", algorithm=algorithms.SAC, buffer_size=12).learn(8)
    model.save_replay_buffer(tmp_path / "buffer")
    model.learn(1).load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 9
    buffer = model.learn(8).replay_buffer
    assert len(buffer.episodes) <= 13 and np.float32(0.4) in buffer.sample(500).actions.numpy()
    buffer.close()
