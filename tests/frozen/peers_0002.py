"""Optuna's studies and TorchRL's saved buffers as release 0.2.0 stored them.

That release wrote peers_0002.tar.xz by running this script. The archive is never written again.
"""

import io
import pickle
import socket
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import optuna
import torch
from tensordict import TensorDict

import replaydb
from replaydb.torchrl import ReplayBuffer

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
STORE = "run.duckdb"
FOLDER = b"/FOLDER"  # stands for the one that the saves point to
LAYERS = [(8,), (8, 8)]


def evolve(storage, name, trials, seed=0):
    def objective(trial):
        return trial.suggest_float("x", 0, 1) + trial.suggest_categorical("n", np.arange(3)) / 9 + 2 * trial.number

    sampler = optuna.samplers.NSGAIISampler(population_size=2, seed=seed)
    study = optuna.create_study(storage=storage, study_name=name, sampler=sampler, load_if_exists=True)
    study.optimize(objective, n_trials=trials)
    return study


def grid(storage, trials):
    sampler = optuna.samplers.GridSampler({"layers": LAYERS, "n": [0, 1]})
    study = optuna.create_study(storage=storage, study_name="grid", sampler=sampler, load_if_exists=True)
    study.optimize(
        lambda trial: len(trial.suggest_categorical("layers", LAYERS)) + trial.suggest_int("n", 0, 1), trials
    )
    return study


def write():
    def plain(trial):
        return trial.suggest_float("x", 0, 1) + trial.suggest_categorical("n", [0, 1, 2]) / 9 + 2 * trial.number

    source = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("source.log"))
    optuna.create_study(storage=source, study_name="other").optimize(plain, n_trials=3)
    sampler = optuna.samplers.NSGAIISampler(population_size=2, seed=0)
    optuna.create_study(storage=source, study_name="imported", sampler=sampler).optimize(plain, n_trials=7)
    with replaydb.open(STORE) as db:
        storage = replaydb.optuna.Storage(db)
        evolve(storage, "kept", 7), evolve(storage, "restored", 7)
        grid(storage, 2).enqueue_trial({"layers": (8, 8), "n": 1})
        db.import_file("source.log", study="imported")
        db.backup("backup.duckdb")
        db.restore("backup.duckdb", names=["restored"])
        buffer = ReplayBuffer(db, slice_len=2, batch_size=4)
        buffer.extend(TensorDict({"x": torch.arange(6), "episode": torch.arange(6) // 3}, [6]))
        buffer.dumps("dumped")
        Path("state.pkl").write_bytes(pickle.dumps(buffer.state_dict(), 0))
        Path("buffer.pkl").write_bytes(pickle.dumps(buffer, 0))  # this protocol's texts can change their length


def unpack_to(folder):
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            data = archive.extractfile(member).read()
            (path := folder / member.name).parent.mkdir(exist_ok=True)
            path.write_bytes(data if member.name == STORE else data.replace(FOLDER, bytes(folder)))


if __name__ == "__main__":
    socket.gethostname = lambda: "host"
    with tempfile.TemporaryDirectory() as folder, chdir(folder), tarfile.open(ARCHIVE.resolve(), "x:xz") as archive:
        write()
        for path in [Path(STORE), *Path().glob("*.pkl"), *Path().glob("dumped/*")]:
            data = path.read_bytes()
            if path.name != STORE:  # a Path is pickled in parts, and an absolute part starts it anew
                data = data.replace(folder.encode(), FOLDER).replace(Path(folder).name.encode(), FOLDER)
            (member := tarfile.TarInfo(str(path))).size = len(data)
            archive.addfile(member, io.BytesIO(data))
