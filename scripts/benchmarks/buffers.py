"""Adding and sampling at a million rows, beside the in-memory buffers."""

import logging
from functools import partial
from itertools import count
from pathlib import Path

import cpprb
import gymnasium
import numpy as np
import rlox
import torch
from stable_baselines3.common.buffers import ReplayBuffer as Sb3Buffer
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import replaydb
from benchmarks.timing import Results, Scale, race
from benchmarks.transitions import (
    BATCH,
    RNG,
    ROW,
    add_then_sample,
    filled,
    full_cpprb,
    priorities,
    prioritized_step,
    transitions,
)


def full_sb3(data: dict[str, np.ndarray]) -> Sb3Buffer:
    spaces = (gymnasium.spaces.Box(-1, 1, (size,)) for size in (17, 6))
    buffer = Sb3Buffer(len(data["done"]), *spaces, device="cpu")
    arrays = (buffer.observations, buffer.actions, buffer.rewards, buffer.next_observations, buffer.dones)
    for array, column in zip(arrays, data.values(), strict=True):
        array[:, 0] = column
    buffer.timeouts[:] = 0
    buffer.full = True
    return buffer


def full_rlox(data: dict[str, np.ndarray]) -> rlox.ReplayBuffer:
    buffer, dones = rlox.ReplayBuffer(len(data["done"]), 17, 6), data["done"].astype(np.uint8)
    columns = (data[name].reshape(-1) for name in ("obs", "next_obs", "action", "reward"))
    buffer.push_batch(*columns, dones, np.zeros_like(dones))
    return buffer


def run(folder: Path, scale: Scale) -> None:
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.ERROR)  # it writes among the tables
    rows, results = scale(1_000_000), Results()
    data = transitions(rows)
    plain, weighted = full_cpprb(cpprb.ReplayBuffer, data), full_cpprb(cpprb.PrioritizedReplayBuffer, data)
    sb3, compiled, seeds = full_sb3(data), full_rlox(data), count()
    rlox_row = (ROW["obs"], ROW["action"], ROW["reward"], ROW["done"], False, ROW["next_obs"])
    sb3_row = (*(np.array([ROW[name]]) for name in ("obs", "next_obs", "action", "reward", "done")), [{}])
    torchrl = TensorDictReplayBuffer(storage=LazyTensorStorage(rows), batch_size=BATCH)
    torchrl.extend(tensors := TensorDict({name: torch.from_numpy(column) for name, column in data.items()}, [rows]))

    def cpprb_prioritized() -> None:
        weighted.update_priorities(weighted.sample(BATCH)["indexes"], priorities())

    with replaydb.open(folder / "a.duckdb", in_process=True) as local, replaydb.open(folder / "b.duckdb") as served:
        stores = {"in process": local, "through the owner": served}
        ours = {name: filled(db, "steps", rows, capacity=rows) for name, db in stores.items()}
        settle = [db.flush for db in stores.values()]

        def contest(work: str, own: object, peers: dict, calls: int) -> tuple[dict, dict]:
            times = race({name: partial(own, buf) for name, buf in ours.items()} | peers, scale(calls), settle=settle)
            return results.add(work, times), times

        peers = {"cpprb": partial(plain.sample, BATCH), "SB3": partial(sb3.sample, BATCH), "TorchRL": torchrl.sample}
        peers["rlox"] = lambda: compiled.sample(BATCH, next(seeds))
        median, _ = contest("`sample(256)`", lambda buf: buf.sample(BATCH), peers, 500)
        for name in stores:
            results.target(f"`sample`, {name} / cpprb", median[name] / median["cpprb"], at_most=0.6)
            results.target(f"`sample`, {name} / rlox", median[name] / median["rlox"], at_most=0.8)
        contest("`sample(256, rng)`", lambda buf: buf.sample(BATCH, RNG), {}, 500)

        peers = {"SB3": lambda: (sb3.add(*sb3_row), sb3.sample(BATCH))}
        peers["rlox"] = lambda: (compiled.push(*rlox_row), compiled.sample(BATCH, next(seeds)))
        median, times = contest("`add` then `sample(256)`, evicting", add_then_sample, peers, 2000)
        own = times["through the owner"]
        results.target("`add` then `sample`, owner / SB3, means", own.mean() / times["SB3"].mean(), at_most=1.2)
        results.target("the same / rlox, means", own.mean() / times["rlox"].mean(), at_most=1.5)
        results.target("the same, our p99 / our median", np.quantile(own, 0.99) / np.median(own), at_most=10)

        one = tensors[0]
        peers = {
            "cpprb": lambda: plain.add(**ROW),
            "SB3": lambda: sb3.add(*sb3_row),
            "rlox": lambda: compiled.push(*rlox_row),
            "TorchRL": lambda: torchrl.add(one),
        }
        median, _ = contest("`add`, evicting", lambda buf: buf.add(ROW), peers, 5000)
        results.target("`add` through the owner / cpprb", median["through the owner"] / median["cpprb"], at_most=0.5)

        for buf in ours.values():  # as late in a run, when no two rows have the same
            buf.set_priorities(buf.ids(), RNG.random(rows))
        weighted.update_priorities(np.arange(rows), RNG.random(rows))
        median, times = contest("prioritized sample and update", prioritized_step, {"cpprb": cpprb_prioritized}, 500)
        for name, bound in zip(stores, (1, 0.8), strict=True):
            results.target(f"prioritized, {name} / cpprb", median[name] / median["cpprb"], at_most=bound)
        own = times["through the owner"]
        results.target("the same, means", own.mean() / times["cpprb"].mean(), at_most=0.8)
    results.show()
