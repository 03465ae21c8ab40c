"""The TorchRL buffer beside TorchRL's own on a LazyMemmapStorage, on rows shaped as a collector gives them."""

import logging
from functools import partial
from pathlib import Path

import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, SliceSampler, TensorDictReplayBuffer

import replaydb
from benchmarks.timing import Results, Scale, race
from benchmarks.transitions import BATCH
from replaydb.torchrl import ReplayBuffer

STOCK = "LazyMemmapStorage"
TRAJECTORY, SLICE = 200, 32
TRAJECTORY_IDS = ("collector", "traj_ids")


def collected(start: int, count: int, shape: tuple[int, ...], dtype: torch.dtype) -> TensorDict:
    steps = torch.arange(start, start + count)
    observations = (torch.rand(count + 1, *shape) * 255).to(dtype)
    ended, never = (steps % TRAJECTORY == TRAJECTORY - 1)[:, None], torch.zeros(count, 1, dtype=torch.bool)
    after = {"observation": observations[1:], "reward": torch.rand(count, 1)}
    entries = {
        "observation": observations[:-1],
        "action": torch.rand(count, 6),
        **dict.fromkeys(["done", "terminated", "truncated"], never),
        "next": after | {"done": ended, "terminated": never, "truncated": ended},
        TRAJECTORY_IDS: steps // TRAJECTORY,
    }
    return TensorDict(entries, [count])


def contest(folder: Path, scale: Scale, results: Results, kind: str, rows: int, make: partial) -> None:
    rows, chunk = max(scale(rows), 1000), 1000
    storage = LazyMemmapStorage(rows, scratch_dir=folder / kind)
    with replaydb.open(folder / f"{kind}.duckdb") as db:
        ours = ReplayBuffer(db, capacity=rows, batch_size=BATCH)
        stock = TensorDictReplayBuffer(storage=storage, batch_size=BATCH)
        for start in range(0, rows, chunk):
            ours.extend(data := make(start, chunk))
            stock.extend(data)
        db.flush()

        def compare(work: str, own: object, peer: object, calls: int) -> float:
            times = race({"replaydb": own, STOCK: peer}, scale(calls), rounds=10, settle=[db.flush])
            median = results.add(f"{work}, {rows:,} {kind}", times)
            return median["replaydb"] / median[STOCK]

        calls = 300 if kind == "vectors" else 20
        ratio = compare(f"`sample({BATCH})`", ours.sample, stock.sample, calls)
        results.target(f"`sample` of {kind} / {STOCK}", ratio, at_most=1)

        sampler = SliceSampler(slice_len=SLICE, traj_key=TRAJECTORY_IDS)
        sliced = TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=BATCH)
        own = ReplayBuffer(db, batch_size=BATCH, slice_len=SLICE)
        ratio = compare(f"{BATCH // SLICE} slices of {SLICE}", own.sample, sliced.sample, 10)
        results.target(f"slices of {kind} / {STOCK} with SliceSampler", ratio, at_most=1)

        data = make(rows, TRAJECTORY)
        compare(f"`extend` by {TRAJECTORY}", partial(ours.extend, data), partial(stock.extend, data), calls // 4)


def run(folder: Path, scale: Scale) -> None:
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.ERROR)  # it writes among the tables
    results = Results()
    contest(folder, scale, results, "vectors", 1_000_000, partial(collected, shape=(17,), dtype=torch.float32))
    contest(folder, scale, results, "images", 10_000, partial(collected, shape=(84, 84), dtype=torch.uint8))
    results.show()
