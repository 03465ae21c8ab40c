"""Models and buffers as release 0.2.0 saved them, with the store that they point to.

That release wrote sb3_saves.tar.xz by running this script. The archive is never written again.
"""

import io
import socket
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path, PosixPath

from stable_baselines3 import DQN

import replaydb
from replaydb.sb3 import ReplayBuffer

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
STORE = "run.duckdb"
STEPS = 30
# Each is the name of an episode set, of a model's zip and of a buffer's pickle, and says what `path` was.
KINDS = ("path", "store", "in_process")


def unpack_to(folder, path=ARCHIVE):
    with tarfile.open(path) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())


class _Here(PosixPath):
    """Unpickles as an absolute path in the current folder, so that the files work wherever they are unpacked."""

    def __reduce__(self):
        return Path.resolve, (Path(STORE),)


def _save(kind):
    with replaydb.open(STORE, in_process=kind == "in_process") as db:
        buffer = {"path": STORE if kind == "path" else db, "name": kind}
        model = DQN(
            "MlpPolicy", "CartPole-v1", buffer_size=50, train_freq=1, policy_kwargs={"net_arch": [2]}, seed=0,
            replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=buffer,
        ).learn(STEPS)  # fmt: skip
        model.replay_buffer.close()
        object.__setattr__(db._connection.address, "path", _Here(STORE))
        if kind == "path":
            model.replay_buffer._location = _Here(STORE)
        model.save(kind)
        model.save_replay_buffer(kind)


if __name__ == "__main__":
    socket.gethostname = lambda: "host"  # the record of episodes names the worker's machine
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "x:xz") as archive, chdir(scratch):
        for kind in KINDS:
            _save(kind)
        for name in [STORE, *(kind + suffix for kind in KINDS for suffix in (".zip", ".pkl"))]:
            member, data = tarfile.TarInfo(name), Path(name).read_bytes()
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
