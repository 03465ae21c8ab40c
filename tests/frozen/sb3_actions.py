"""Models, buffers and sets with continuous actions, as releases 0.1.0 and 0.2.0 saved them.

Each release wrote its archive by running this script with its number. The archives are never written again.
"""

import io
import socket
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path, PosixPath

import gymnasium
import numpy as np
from stable_baselines3 import SAC

import replaydb
from replaydb.gym import RecordVectorEpisodes
from replaydb.sb3 import ReplayBuffer

STORE = "run.duckdb"
STEPS, RECORDED = 30, 10
# The bounds of each set's actions, and its buffer's options. Each name is also that of a model and of a saved buffer.
RUNS = {
    "0.1": {"wide": (-2, 2, {}), "narrow": (0, 0.4, {}), "store": (-2, 2, {})},
    "0.2": {
        "wide": (-2, 2, {"n_steps": 2}),
        "snapshot": (0, 0.4, {"snapshot": True}),
        "unscaled": (-0.1, 1, {"scale_actions": True, "snapshot": True}),
        "mixed": (-2, 2, {"evict_others": False, "resume": True}),
    },
}


def archive_of(release):
    return Path(__file__).with_name(f"sb3_actions_{release}.tar.xz")


def pendulum(low, high):
    env = gymnasium.make("Pendulum-v1", max_episode_steps=7)
    return gymnasium.wrappers.RescaleAction(env, np.float32([low]), np.float32([high]))


class _Here(PosixPath):
    """Unpickles as an absolute path in the current folder, so that the files work wherever they are unpacked."""

    def __reduce__(self):
        return Path.resolve, (Path(STORE),)


def _save(db, name, low, high, options):
    """Returns the actions that the algorithm had, oldest first."""
    if name == "mixed":  # in streams that are named as the buffer's were
        envs = RecordVectorEpisodes(gymnasium.vector.SyncVectorEnv([lambda: pendulum(low, high)]), db.episodes(name))
        envs.reset(seed=0)
        while len(db[name]) < RECORDED:
            envs.step(np.float32([[0.8]]))
        envs.close()
    model = SAC(
        "MlpPolicy", pendulum(low, high), buffer_size=50, policy_kwargs={"net_arch": []}, seed=0,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"path": db if name == "store" else STORE, "name": name, **options},
    ).learn(STEPS)  # fmt: skip
    buffer = model.replay_buffer
    actions = buffer._get_samples(np.arange(buffer.size())).actions.numpy()[-STEPS:]
    for address in (db._connection.address, buffer.store._connection.address):
        object.__setattr__(address, "path", _Here(STORE))
    if name != "store":
        buffer._location = _Here(STORE)
    model.save(name, exclude=["lr_schedule"])
    model.save_replay_buffer(name)
    buffer.close()
    return actions


if __name__ == "__main__":
    socket.gethostname = lambda: "host"  # the record of episodes names the worker's machine
    runs, target = RUNS[sys.argv[1]], archive_of(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(target, "x:xz") as archive, chdir(scratch):
        actions = {}
        for name, run in runs.items():
            with replaydb.open(STORE) as db:
                actions[name] = _save(db, name, *run)
        np.savez("actions.npz", **actions)
        for name in [STORE, "actions.npz", *(name + suffix for name in runs for suffix in (".zip", ".pkl"))]:
            member, data = tarfile.TarInfo(name), Path(name).read_bytes()
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
